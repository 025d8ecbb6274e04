"""The last check: the finished artifact is run, timed and compared with a reference before it is offered."""

from compiler.last_check.verdict import Verdict, examine

__all__ = ["Verdict", "examine"]
