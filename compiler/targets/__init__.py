"""The hardware that code is built for: the Target record, known CPUs, and the profiles that need no device."""

from compiler.targets.target import Kind, Precision, Target

__all__ = ["Kind", "Precision", "Target"]
