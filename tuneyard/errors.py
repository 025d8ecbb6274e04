"""What goes wrong between a client and a server, or with a run on one."""

from compiler.findings import UsageError
from tuneyard.local import BuildFailed
from tuneyard.schemas import RunReport


class Unreachable(UsageError):
    """The server did not answer, which may pass."""


class RequestRefused(UsageError):
    """The server answered with the HTTP `status`. `fields` says what is wrong with each field that is at fault."""

    def __init__(self, message: str, status: int = 0, fields: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.fields = status, fields or {}


class RunFailed(BuildFailed):
    """A run on a server failed or was cancelled. If no finding is the cause, `report.state` and `report.error` are."""

    report: RunReport

    def __str__(self) -> str:
        return super().__str__() or self.report.error or f"the run was {self.report.state}."
