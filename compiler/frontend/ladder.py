"""Covers ranges of sizes with a few rungs, and reads the upload once for each.

A rung's kernels are right at every size in it, and fastest near its top. Where reading needs to know more than a rung
says, as an `If` on a shape or a flag does, the rung is split.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, product
from math import prod

from compiler.findings import Code, Finding, Rejected, UsageError, finding
from compiler.ir import formula, sizes
from compiler.ir.dtype import INT32
from compiler.ir.formula import Formula
from compiler.ir.rewrite import sizes_in
from compiler.ir.sizes import Undecided
from compiler.ir.tensor import Tensor, Workload
from compiler.targets.profiles import target_kind

MOST_RUNGS = 64
_MOST_PIECES = 16
# Planned rungs. A CPU fits its blocks to the sizes at run time, and a GPU cannot.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 8, 12
# Where good schedules change: one row, the rows of one matrix instruction, rows that fill a cache, and then a device.
_STEPS = (1, 16, 128, 2048)
_ON_SIZES = formula.OPERATIONS | {"min": sizes.minimum, "max": sizes.maximum}

Span = tuple[int, int]


class NeedsFlag(Exception):
    """Reading needs the value of this input of one bool."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


@dataclass(frozen=True)
class Rung:
    fixed: Mapping[str, int]
    ranges: Mapping[str, Span] = field(default_factory=dict)
    formulas: Mapping[str, Formula] = field(default_factory=dict)  # each in names that come before it
    flags: Mapping[str, bool] = field(default_factory=dict)

    @cached_property
    def port(self) -> Tensor:
        """The input that holds the ranges' sizes."""
        return Tensor("run-time sizes", (len(self.ranges),), INT32, sizes=True)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Every dimension, as an int or a Size."""
        known = {name: sizes.stored(self.port, [slot], *span) for slot, (name, span) in enumerate(self.ranges.items())}
        known |= self.fixed
        for name, how in self.formulas.items():
            if known.keys() >= set(formula.names(how)):
                known[name] = formula.evaluate(how, known, _ON_SIZES)
        return known

    def __str__(self) -> str:
        spans = {name: f"{low}..{high}" if low < high else low for name, (low, high) in self.ranges.items()}
        return ", ".join(f"{name}={value}" for name, value in {**self.fixed, **spans, **self.flags}.items())


@dataclass(frozen=True)
class Draft:
    """One rung's workload, whose shapes still hold Sizes, and the pairs of them that it takes to be equal."""

    rung: Rung
    workload: Workload
    equal: Sequence[tuple[int, int]] = ()


def derived(
    names: Sequence[str], given: Container[str], written: Mapping[str, str]
) -> tuple[dict[str, Formula], list[Finding]]:
    """The dimensions that follow from others, by a `written` formula or because their names are formulas in `names`."""
    pending = {name: formula.parse(text) for name, text in written.items()}
    for name in names:
        if name not in given and name not in pending:
            with suppress(ValueError):
                if (own := formula.parse(name)) != name and set(formula.names(own)) <= set(names):
                    pending[name] = own
    ordered: dict[str, Formula] = {}
    while ready := [name for name, how in pending.items() if pending.keys().isdisjoint(formula.names(how))]:
        ordered |= {name: pending.pop(name) for name in ready}
    message = f"The formulas of {', '.join(map(repr, pending))} go round in a circle."
    return ordered, [finding(Code.INVALID, message, "Give one of them a size or a range.")] if pending else []


def sources(names: Iterable[str], formulas: Mapping[str, Formula]) -> list[str]:
    """The dimensions that these are, or follow from."""
    behind = (sources(formula.names(formulas[name]), formulas) if name in formulas else [name] for name in names)
    return list(dict.fromkeys(name for each in behind for name in each))


def rungs(
    variants: Iterable[Mapping[str, int]],
    ranges: Mapping[str, Span],
    formulas: Mapping[str, Formula],
    target: str = "cpu",
) -> list[Rung]:
    """For each combination of exact sizes, the smallest rungs first. `ranges` has a batch's dimension first."""
    most = _MOST_ON_A_CPU if kind_of(target) == "cpu" else _MOST_ON_A_GPU
    # What may be empty is a history, which loops follow without new schedules.
    tops = {name: [top for top in _STEPS if 0 < low <= top and 2 * top < high] for name, (low, high) in ranges.items()}
    for spared in (1, 0):
        for steps in tops.values():
            while len(steps) > spared and prod(len(each) + 1 for each in tops.values()) > most:
                steps.pop()
    spans = [
        list(zip([low, *[top + 1 for top in tops[name]]], [*tops[name], high])) for name, (low, high) in ranges.items()
    ]
    return [Rung(fixed, dict(zip(ranges, box)), formulas) for fixed in variants for box in product(*spans)]


def kind_of(target: str) -> str:
    """A wrong target is reported where it is resolved."""
    with suppress(UsageError):
        return target_kind(target)
    return "cpu"


def can_split(undecided: Undecided) -> bool:
    """Whether `climb` will answer it."""
    return 1 < len(undecided.runs) <= _MOST_PIECES and sizes.is_given(sizes_in(undecided.value)[0])


def climb(planned: Sequence[Rung], read: Callable[[Rung], Workload]) -> tuple[list[Draft], list[Finding]]:
    """`read` may raise Undecided, NeedsFlag or Rejected. Raises Rejected.

    Sizes that the upload itself rules out are left out with a warning, as long as there are others.
    """
    pending, drafts, impossible = list(planned)[::-1], list[Draft](), list[tuple[Rung, Rejected]]()
    while pending:
        if len(pending) + len(drafts) + len(impossible) > MOST_RUNGS:
            message = f"These sizes need more than {MOST_RUNGS} versions of the workload."
            raise Rejected(finding(Code.LIMIT, message, "Give fewer or narrower ranges, or lists of sizes."))
        rung = pending.pop()
        try:
            with sizes.assuming() as equal:
                drafts.append(Draft(rung, _sane(rung, read), equal))
        except Undecided as undecided:
            pending += _pieces(rung, undecided)[::-1]
        except NeedsFlag as flag:
            pending += [replace(rung, flags={**rung.flags, flag.name: value}) for value in (True, False)]
        except Rejected as rejected:
            is_optional = rung.ranges or rung.formulas or rung.flags
            if not is_optional or any(found.code != Code.INVALID for found in rejected.findings):
                raise
            impossible.append((rung, rejected))
    if not drafts:
        raise impossible[-1][1]
    return drafts, _left_out(impossible)


def _sane(rung: Rung, read: Callable[[Rung], Workload]) -> Workload:
    for name in rung.formulas:
        if sizes.most(rung.sizes.get(name, 0)) < 0:
            message = f"The dimension {name!r} would be negative."
            raise Rejected(finding(Code.INVALID, message, "Check its formula and the sizes in it."))
    return read(rung)


def _pieces(rung: Rung, undecided: Undecided) -> list[Rung]:
    if not can_split(undecided):
        raise Rejected(finding(Code.UNSUPPORTED, f"The workload {needs_fixed(undecided, rung)}.", FIXED_ADVICE))
    name = list(rung.ranges)[sizes_in(undecided.value)[0].args[0].args[0].lo]
    return [replace(rung, ranges={**rung.ranges, name: run}) for run in undecided.runs]


FIXED_ADVICE = f"Give that dimension one size, a list of sizes, or a range of at most {_MOST_PIECES}."


def needs_fixed(undecided: Undecided, rung: Rung) -> str:
    leaves = sizes_in(undecided.value)
    if not all(map(sizes.is_given, leaves)):
        return "needs a fixed size where one depends on the data"
    names = [list(rung.ranges)[leaf.args[0].args[0].lo] for leaf in leaves]
    return f"needs a fixed size for {' and '.join(map(repr, names))}"


def _left_out(impossible: Sequence[tuple[Rung, Rejected]]) -> list[Finding]:
    if not impossible:
        return []
    boxes = _joined([rung for rung, _ in impossible])
    where = "; ".join(map(str, boxes[:4])) + "; and more" * (len(boxes) > 4)
    first = impossible[0][1].findings[0]
    message = f"Nothing is built for {where}, and a run there is refused. {first.message}"
    advice = "If no run has those sizes, nothing needs to change."
    return [replace(first, message=message, severity="warning").advised(advice, None)]


def _joined(boxes: list[Rung]) -> list[Rung]:
    """Rungs that touch along one range and are otherwise the same become one."""
    for a, b in permutations(boxes, 2):
        differing = [name for name in a.ranges if a.ranges[name] != b.ranges[name]]
        if (a.fixed, a.flags, len(differing)) == (b.fixed, b.flags, 1):
            (low, end), (start, high) = a.ranges[differing[0]], b.ranges[differing[0]]
            if end + 1 == start:
                both = replace(a, ranges={**a.ranges, differing[0]: (low, high)})
                return _joined([both if box is a else box for box in boxes if box is not b])
    return boxes
