"""Which points of the file's own schedule or AutoTVM template are valid on a target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.compilation.lowering import Lowered, lower_and_verify
from compiler.findings import Code, Finding, Origin, Rejected, finding
from compiler.ir.manual import Template
from compiler.ir.unfused import Unfused
from compiler.schedule import Candidate, manual
from compiler.targets import Target


@dataclass(frozen=True)
class Survey:
    best: Lowered  # the best valid point; failing that, the first that lowers
    estimate: float  # its seconds
    pruned: dict[str, str]  # by schedule id. A search never meets points that exceed a limit, so they are counted here.
    notes: tuple[Finding, ...]  # for a template, how many points are valid


def survey(kernel: Unfused, candidates: Sequence[Candidate], target: Target) -> Survey:
    """Raises Rejected if no point can even be lowered."""
    points = [(lower_and_verify(kernel, one.schedule, target), one.estimate) for one in candidates]
    pruned: dict[str, str] = {one.schedule.id: one.errors[0].code for one, _ in points if one.errors}
    notes = _counts(kernel, target, len(points), Counter(pruned.values()))
    lowered = [point for point in points if point[0].program]
    if not lowered:
        raise Rejected([*points[0][0].findings, *notes])
    return Survey(*next((point for point in lowered if not point[0].errors), lowered[0]), pruned, notes)


def _counts(kernel: Unfused, target: Target, examined: int, reasons: Counter[str]) -> tuple[Finding, ...]:
    if not isinstance(kernel.manual, Template):
        return ()
    total = manual.size(kernel)
    among = (
        f"the template's {total:,} points" if examined == total else f"{examined:,} examined, of its {total:,} points,"
    )
    why = ", ".join(f"{count:,} for {code}" for code, count in reasons.most_common())
    message = (
        f"{examined - reasons.total():,} of {among} are valid on {target.name}{f'; pruned: {why}' if why else ''}."
    )
    hint = "Only valid points are measured. A filter in define_split keeps the others out of the space."
    return (finding(Code.TEMPLATE, message, hint, Origin(kernel.manual.line), "note"),)
