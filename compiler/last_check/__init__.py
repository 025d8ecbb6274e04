"""The last check: the finished artifact is run, timed and compared with a reference before it is offered."""

from compiler.last_check.comparing import Verdict
from compiler.last_check.verdict import examine
from compiler.last_check.vetting import sampled, unusable_samples

__all__ = ["Verdict", "examine", "sampled", "unusable_samples"]
