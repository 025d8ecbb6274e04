"""Which of the tensors that a narrow build rounds overflow, or cost too much accuracy, on some inputs."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from compiler import graph
from compiler.findings import Origin
from compiler.ir.tensor import Workload
from compiler.measure import answers
from compiler.precision.simulation import Arrays, Simulation
from compiler.targets import Target

HEADROOM = 2  # other inputs will reach further than these did
GOAL = 0.7  # of the tolerance: the device sums in another order, and the last check has its own reference
MOST_WORK, LEAST_RUNS, MOST_RUNS = 4e12, 12, 200  # bound the search by operations, so that its outcome never varies


@dataclass(frozen=True)
class Damage:
    name: str
    origin: Origin
    largest: float | None  # its magnitude, if it overflows; None if rounding it costs accuracy


def find(
    workload: Workload, target: Target, keep: Sequence[str], cases: Sequence[Arrays], tolerance: float
) -> list[Damage]:
    """Producers first. With these kept in float32 as well as `keep`, the outputs are within the tolerance."""
    rewritten, rounded, dtype = graph.rounded_tensors(workload, target, keep)
    if not rounded or dtype is None:
        return []
    with closing(Simulation(rewritten, rounded, dtype)) as simulation:
        exact = [simulation.run(case) for case in cases]
        largest = np.max([ranges for _, ranges in exact], axis=0)
        rule = answers.Rule(tolerance)

        def error(narrow: Sequence[int]) -> float:
            runs = (zip(simulation.run(case, set(narrow))[0], right) for case, (right, _) in zip(cases, exact))
            errors = [rule.judge("", got, wanted).error for pairs in runs for got, wanted in pairs]
            return max((math.inf if one is None else one for one in errors), default=0.0)

        fitting = [number for number, size in enumerate(largest) if size * HEADROOM <= dtype.largest]
        runs = int(np.clip(MOST_WORK / max(simulation.flops * len(cases), 1), LEAST_RUNS, MOST_RUNS))
        inaccurate = _Search(error, runs).culprits(fitting, GOAL * tolerance)
    harmless = set(fitting) - inaccurate
    return [
        Damage(tensor.name, tensor.origin, None if number in inaccurate else float(largest[number]))
        for number, tensor in enumerate(rounded)
        if number not in harmless
    ]


class _Search:
    """Rounds halves of the tensors on their own, and looks into those that cost much."""

    def __init__(self, error: Callable[[Sequence[int]], float], runs: int) -> None:
        self._error, self._runs = error, runs

    def culprits(self, suspects: Sequence[int], goal: float) -> set[int]:
        found: set[int] = set()
        much = goal
        while (rest := [one for one in suspects if one not in found]) and self._measure(rest) > goal:
            much /= 2  # no few tensors explain it, so look for smaller shares
            found |= self._within(rest, much)
        return found

    def _measure(self, group: Sequence[int]) -> float:
        self._runs -= 1
        return self._error(group)

    def _within(self, group: Sequence[int], much: float) -> set[int]:
        """`group` costs more than `much`. When the runs are spent, what is still suspect is kept whole."""
        suspect, found = [group], set[int]()
        while suspect:
            group = suspect.pop(0)
            if len(group) == 1 or self._runs <= 0:
                found.update(group)
                continue
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            suspect += [half for half in halves if self._measure(half) > much]
        return found
