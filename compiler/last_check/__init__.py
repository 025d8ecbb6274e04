"""The last check: the finished artifact is run, timed and compared with a reference before it is offered."""

from compiler.last_check.verdict import Verdict, examine
from compiler.last_check.vetting import unusable_samples

__all__ = ["Verdict", "examine", "unusable_samples"]
