"""Tunes and compiles ONNX models and tensor definitions. docs/python.md describes what is offered here."""

from compiler import __version__
from compiler.findings import Action, Code, Finding, Fix, UsageError
from compiler.link.shipped.model import Model, ModelError
from compiler.report import Report, TaskReport
from tuneyard.local import BuildFailed, check, load, tune

__all__ = [
    "Action",
    "BuildFailed",
    "Code",
    "Finding",
    "Fix",
    "Model",
    "ModelError",
    "Report",
    "TaskReport",
    "UsageError",
    "__version__",
    "check",
    "load",
    "tune",
]
