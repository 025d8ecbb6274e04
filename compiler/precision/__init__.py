"""Finds the tensors that a narrow precision damages on given inputs, so that they can stay in float32."""

from compiler.precision.findings import diagnose, kept_by_samples, unused_patterns

__all__ = ["diagnose", "kept_by_samples", "unused_patterns"]
