"""The sizes at which the last check runs an artifact with ranges or state.

Every rung is run at its typical sizes, and each range at its ends while the others are at their least. Odd sizes
between, and the corners of each rung, are added as far as they are cheap.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compiler.last_check.journeys import Journey, Step, joined
from compiler.measure.rungs import Cost, Rung, Sizes

CHEAP = Cost(5e10, 64 << 20)  # a run that may be added
DEAREST = Cost(4e12, 1 << 30)  # a run at the end of a range
ADDED_WORK, MOST_ADDED = 2e11, 96  # of all that are added
LINE_POINTS, LINE_RATIO = 7, 2.0


def plan(rungs: Sequence[Rung], sampled: Sequence[Step]) -> tuple[list[Journey], list[Step]]:
    """The journeys, and the steps that are needed but out of reach."""
    needed = [Step(n, rung.typical, timed=True) for n, rung in enumerate(rungs) if rung.least is not None]
    families: dict[object, list[int]] = defaultdict(list)
    for number, rung in enumerate(rungs):
        families[tuple(size for name, size in rung.graph.dims.items() if name not in rung.ranges)].append(number)
    added = [step for number, rung in enumerate(rungs) for step in _corners(number, rung)]
    missed = [Step(number, rung.typical) for number, rung in enumerate(rungs) if rung.least is None]
    for family in families.values():
        for flags in dict.fromkeys(tuple(rungs[number].sizing.flags.items()) for number in family):
            alike = [number for number in family if tuple(rungs[number].sizing.flags.items()) == flags]
            for step, is_end in _lines(rungs, alike):
                is_dear = not rungs[step.rung].cost(step.sizes).within(DEAREST)
                (added if not is_end else missed if is_dear else needed).append(step)
    steps = _merged([*needed, *_affordable(rungs, added)])
    journeys = []
    for family in families.values():
        own, unreached = joined(rungs, family, [step for step in (*steps, *sampled) if step.rung in family])
        journeys += own
        missed += [step for step in unreached if any(step.is_at(other) for other in needed)]
    return journeys, missed


def _corners(number: int, rung: Rung) -> Iterator[Step]:
    if not rung.least:
        return
    tops = {name: high for name, (_, high) in rung.ranges.items()}
    for wanted in (rung.least, tops, *(rung.least | {name: high} for name, high in tops.items())):
        if sizes := rung.near(wanted):
            yield Step(number, sizes)


def _lines(rungs: Sequence[Rung], numbers: Sequence[int]) -> Iterator[tuple[Step, bool]]:
    """Along each range, with the others at their least. Each step comes with whether it is an end."""
    spans = {name: [end for n in numbers for end in rungs[n].ranges[name]] for name in rungs[numbers[0]].ranges}
    base = {name: min(ends) for name, ends in spans.items()}
    for name, ends in spans.items():
        low, high = min(ends), max(ends)
        ratio = high / max(low, 1)
        count = min(math.ceil(math.log(ratio, LINE_RATIO)), LINE_POINTS) if ratio > 1 else 0
        between = [min(round(max(low, 1) * ratio ** (n / count)) | 1, high) for n in range(1, count)]
        for size in dict.fromkeys([low, high, *between]) if low < high else ():
            if step := _nearest(rungs, numbers, base | {name: size}, name):
                yield replace(step, timed=True, along=(name,)), size in (low, high)


def _nearest(rungs: Sequence[Rung], numbers: Sequence[int], wanted: Sizes, name: str) -> Step | None:
    """As close as can be in the size that is named, and then in the others."""
    if exact := next((Step(n, wanted) for n in numbers if rungs[n].takes(wanted)), None):
        return exact

    def distance(step: Step) -> list[int]:
        return [abs(step.sizes[one] - wanted[one]) for one in (name, *wanted)]

    found = [(n, rungs[n].near(wanted, [name]) or rungs[n].near(wanted)) for n in numbers]
    return min((Step(n, sizes) for n, sizes in found if sizes), key=distance, default=None)


def _affordable(rungs: Sequence[Rung], steps: Sequence[Step]) -> Iterator[Step]:
    """The points of lines first, since they are also timed, and then the cheapest."""
    costs = [(step, rungs[step.rung].cost(step.sizes)) for step in _merged(steps)]
    cheap = sorted(
        (pair for pair in costs if pair[1].within(CHEAP)), key=lambda pair: (not pair[0].along, pair[1].work)
    )
    left = ADDED_WORK
    for step, cost in cheap[:MOST_ADDED]:
        if cost.work <= left:
            left -= cost.work
            yield step


def _merged(steps: Sequence[Step]) -> list[Step]:
    found: dict[object, Step] = {}
    for step in steps:
        first = found.setdefault(key := (step.rung, *step.sizes.items()), step)
        found[key] = replace(first, timed=first.timed or step.timed, along=tuple(sorted({*first.along, *step.along})))
    return list(found.values())
