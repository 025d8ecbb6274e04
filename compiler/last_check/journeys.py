"""Puts the last check's runs in order. State cannot be given, so its sizes are reached by runs that lead there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from compiler.ir import formula
from compiler.measure.rungs import Cost, Rung, Sizes, shape

LEADING_WORK = 1.5e12  # of all the runs that only fill the state
LEAST_WORK = 3e8  # that any run counts as
LEADING = Cost(1e11, 64 << 20)  # one such run, unless none is cheaper
SINGLE_STEPS = 3  # after the first prompt


@dataclass(frozen=True)
class Step:
    """One run."""

    rung: int
    sizes: Sizes
    timed: bool = False
    along: tuple[str, ...] = ()  # as in a report's Timing
    samples: Path | None = None

    def is_at(self, other: "Step") -> bool:
        return (self.rung, self.sizes) == (other.rung, other.sizes)


Journey: TypeAlias = tuple[Step, ...]  # from a reset


def joined(rungs: Sequence[Rung], family: Sequence[int], steps: Sequence[Step]) -> tuple[list[Journey], list[Step]]:
    """Journeys through these steps, and the steps that none reaches. `family` are the rungs that share their state."""
    if not rungs[family[0]].state:
        return [(step,) for step in steps], []
    router = _Router(rungs, family)
    journeys: list[Journey] = [(step,) for step in steps if step.samples]
    missed = []
    for step in sorted((step for step in steps if not step.samples), key=router.length):
        behind = [journey for journey in journeys if router.leads_to(journey, step)]
        start = max(behind, key=lambda journey: router.length(router.after(journey, step)), default=())
        if longer := router.extended(start, step) or (start and router.extended((), step)):
            journeys = [*(journey for journey in journeys if journey is not start or longer[0] is not start[0]), longer]
        else:
            missed.append(step)
    # What a run wrote to the state shows only in the next.
    counts = [SINGLE_STEPS, *[1] * len(journeys)]
    return [router.with_single_steps(journey, count) for journey, count in zip(journeys, counts)], missed


class _Router:
    def __init__(self, rungs: Sequence[Rung], family: Sequence[int]) -> None:
        self._rungs, self._family, self._left = rungs, family, LEADING_WORK
        self._axes: dict[str, tuple[str, int]] = {}  # for each size of the state, an output and an axis that give it
        self._growing, self._appended = set[str](), set[str]()  # those that runs change, and that they add to
        for rung in (rungs[number] for number in family):
            for output, form in rung.state.items():
                for axis, (name, then) in enumerate(zip(rung.inputs[form.becomes].extents, form.extents)):
                    if isinstance(name, str):
                        self._axes.setdefault(name, (output, axis))
                        self._growing.update([name] * (then != name))
                        self._appended.update([name] * (then != name and name in formula.names(then)))

    def length(self, step: Step) -> int:
        return sum(step.sizes[name] for name in self._appended)

    def after(self, journey: Journey, step: Step) -> Step:
        """The step, with the sizes of the state that the journey leaves."""
        if not journey:
            return replace(step, sizes=step.sizes | dict.fromkeys(self._growing, 0))
        state, sizes = self._rungs[journey[-1].rung].state, journey[-1].sizes
        left = {name: shape(state[output], sizes)[axis] for name, (output, axis) in self._axes.items()}
        return replace(step, sizes=step.sizes | left)

    def leads_to(self, journey: Journey, step: Step) -> bool:
        now, wanted = self.after(journey, step).sizes, step.sizes
        same = all(now[name] == wanted[name] for name in self._axes.keys() - self._growing)
        return same and all(now[name] <= wanted[name] for name in self._appended)

    def extended(self, journey: Journey, goal: Step) -> Journey | None:
        """A flag that is set usually says that there is state, so a journey starts without one if it can."""
        if not journey and self._is_flagged(goal):
            openings = (step for step in self._shortest((), goal) if not self._is_flagged(step))
            if (opening := next(openings, None)) and (found := self.extended((opening,), goal)):
                return found
        steps, left = list(journey), self._left
        while left > 0 and (step := self._leading(tuple(steps[-1:]), goal)):
            steps.append(step)
            left -= max(self._cost(step).work, LEAST_WORK)
        sizes = self._rungs[goal.rung].near(self.after(tuple(steps[-1:]), goal).sizes, list(self._axes))
        if sizes is None or left <= 0:
            return None
        self._left = left
        return (*steps, replace(goal, sizes=sizes))

    def with_single_steps(self, journey: Journey, count: int) -> Journey:
        for _ in range(count):
            steps = sorted(self._shortest(journey, journey[-1]), key=lambda step: not self._is_flagged(step))
            journey = (*journey, *steps[:1])
        return journey

    def _is_flagged(self, step: Step) -> bool:
        return any(self._rungs[step.rung].sizing.flags.values())

    def _shortest(self, journey: Journey, goal: Step) -> list[Step]:
        """For each rung that can follow the journey, its least run. The least of all comes first."""
        held = {name: size for name, size in self.after(journey, goal).sizes.items() if name in self._axes}
        found = [(n, self._rungs[n].near(dict.fromkeys(goal.sizes, 0) | held, list(held))) for n in self._family]
        return sorted((Step(n, sizes) for n, sizes in found if sizes is not None), key=lambda s: sum(s.sizes.values()))

    def _leading(self, journey: Journey, goal: Step) -> Step | None:
        """The run that brings the state closest to the goal's without passing it, if any brings it closer."""
        now = self.length(self.after(journey, goal))
        if (gap := self.length(goal) - now) <= 0:
            return None
        tries = [step for least in self._shortest(journey, goal) for step in self._longer(least, gap)]
        gains = [(self.length(self.after((step,), goal)) - now, step) for step in tries if self.leads_to((step,), goal)]
        gains.sort(key=lambda pair: (self._is_flagged(pair[1]) != bool(journey), -pair[0]))
        useful = [step for gain, step in gains if gain > 0]
        return next((step for step in useful if self._cost(step).within(LEADING)), useful[-1] if useful else None)

    def _longer(self, least: Step, gap: int) -> Iterator[Step]:
        yield least
        rung = self._rungs[least.rung]
        for name in least.sizes.keys() - self._axes.keys():
            low, high = rung.ranges[name]
            for size in sorted({top >> n for top in (min(gap, high), high) for n in range(top.bit_length())}):
                if size > low and (sizes := rung.near(least.sizes | {name: size}, list(self._axes))):
                    yield Step(least.rung, sizes)

    def _cost(self, step: Step) -> Cost:
        """With the state at a round size, so that a long journey needs few estimates."""
        rounded = {name: 1 << step.sizes[name].bit_length() for name in self._appended}
        return self._rungs[step.rung].cost(step.sizes | rounded)
