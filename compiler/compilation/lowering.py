"""One kernel under one schedule, lowered and verified."""

from dataclasses import dataclass

from compiler import schedule as schedules
from compiler.findings import Finding, Rejected, errors
from compiler.ir.loop import Program
from compiler.ir.unfused import Computation
from compiler.schedule import Schedule
from compiler.targets import Target
from compiler.verify import Check, verify


@dataclass(frozen=True)
class Lowered:
    schedule: Schedule
    program: Program | None  # None if the schedule is none of this kernel's
    checks: tuple[Check, ...]
    findings: tuple[Finding, ...]

    @property
    def errors(self) -> list[Finding]:
        """What keeps it from running."""
        return errors(self.findings)


def lower_and_verify(kernel: Computation, schedule: Schedule, target: Target, thorough: bool = False) -> Lowered:
    """Raises nothing for a bad schedule. `thorough` takes longer, and leaves fewer checks undecided."""
    try:
        program = schedules.lower(kernel, schedule, target)
    except Rejected as rejected:
        return Lowered(schedule, None, (), rejected.findings)
    verification = verify(program, target, quick=not thorough)
    return Lowered(schedule, program, verification.checks, verification.findings)
