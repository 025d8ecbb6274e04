"""Which points of the file's own schedule are valid on a target."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from compiler import schedule as schedules
from compiler.findings import Code, Finding, Origin, Rejected, errors, finding
from compiler.ir.kernel import Kernel
from compiler.ir.plan import Template, Unfused
from compiler.schedule import Candidate, manual
from compiler.targets import Target
from compiler.tune.records import schedule_id
from compiler.verify import Verification, verify


@dataclass(frozen=True)
class Survey:
    default: Candidate  # the best valid point; failing that, the first
    verification: Verification  # the default's
    pruned: dict[str, str]  # as in TaskState
    findings: tuple[Finding, ...]  # for a template, how many points are valid


@lru_cache(maxsize=8)
def survey(kernel: Unfused, target: Target) -> Survey:
    """Raises Rejected if no point can even be lowered."""
    candidates = schedules.candidates(kernel, target)
    lowered: list[tuple[Candidate, Verification]] = []
    faults: dict[str, list[Finding]] = {}
    for one in candidates:
        try:
            program = schedules.lower(kernel, one.schedule, target)
            lowered.append((one, verify(program, target, quick=True)))
            found = errors(lowered[-1][1].findings)
        except Rejected as rejected:
            found = list(rejected.findings)
        if found:
            faults[schedule_id(one.schedule.to_json())] = found
    codes: dict[str, str] = {key: found[0].code for key, found in faults.items()}
    counted = _counts(kernel, target, len(candidates), Counter(codes.values()))
    if not lowered:
        raise Rejected([*next(iter(faults.values())), *counted])
    default, verification = next((pair for pair in lowered if pair[1].ok), lowered[0])
    return Survey(default, verification, codes, counted)


def remarks(kernel: Kernel, target: Target) -> tuple[Finding, ...]:
    return survey(kernel, target).findings if isinstance(kernel, Unfused) else ()


def pruned(kernel: Kernel, target: Target) -> dict[str, str]:
    """A search never meets the points that exceed a limit, so they are counted before it starts."""
    return dict(survey(kernel, target).pruned) if isinstance(kernel, Unfused) else {}


def _counts(kernel: Unfused, target: Target, examined: int, reasons: Counter[str]) -> tuple[Finding, ...]:
    if not isinstance(kernel.own, Template):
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
    return (finding(Code.TEMPLATE, message, hint, Origin(kernel.own.line), "note"),)
