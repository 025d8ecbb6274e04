"""Which schedules to measure next. Knows nothing of devices, so it also replays over stored tables of times."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compiler.ir.unfused import Computation
from compiler.schedule import Schedule, candidates
from compiler.targets import Target
from compiler.tune.records import Trial
from compiler.tune.uncertainty import Uncertainty, positions

FIRST_BATCH = 4  # measured on the analytic estimate alone
RANDOM_EVERY = 8
OPTIMISM = 2.0  # deviations of uncertainty that count in a schedule's favour
REMEMBERED = 96  # trials that lessen uncertainty
PRIOR_WEIGHT = 0.15  # of another task's trial, against one of this task's
SLOW = math.log(4)  # how much slower than the best still matters to the ranking
BOOSTER = {
    "objective": "reg:squarederror",
    "tree_method": "hist",
    "max_bin": 32,
    "max_depth": 4,
    "eta": 0.2,
    "min_child_weight": 0.3,
    "lambda": 10.0,  # a few trials should correct the estimate only a little
    # Few rows fit many columns equally well; sampling spreads the credit among them.
    "colsample_bynode": 0.35,
    "base_score": 0.0,
    "nthread": 1,
    "verbosity": 0,
}
ROUNDS = 50


@dataclass(frozen=True)
class Point:
    """One schedule of a task's space."""

    schedule: Schedule
    estimate_ms: float
    features: dict[str, float]

    @property
    def id(self) -> str:
        return self.schedule.id


def make_point(schedule: Schedule, estimate_ms: float, features: Mapping[str, float]) -> Point:
    """A point whose features are the family's own, its knobs and its estimate."""
    family = schedule.family
    columns = {name: float(value) for name, value in features.items() if math.isfinite(value)}
    columns[f"family={family}"] = 1.0
    for knob, value in schedule.knobs.items():
        for position, part in enumerate(value) if isinstance(value, list | tuple) else [("", value)]:
            if isinstance(part, int | float):
                columns[f"{family}.{knob}{position}"] = float(part)
            else:
                columns[f"{family}.{knob}{position}={part}"] = 1.0
    return Point(schedule, max(estimate_ms, 1e-6), columns)


def points_of(kernel: Computation, target: Target) -> list[Point]:
    """What a search chooses from: every candidate that is not known to exceed the target's limits."""
    fitting = [one for one in candidates(kernel, target) if math.isfinite(one.estimate)]
    return [make_point(one.schedule, one.estimate * 1e3, one.features) for one in fitting]


class Ranker:
    """Ranks one task's space. XGBoost learns how the analytic estimate errs, so with few trials the estimate leads."""

    def __init__(self, points: Sequence[Point], seed: str) -> None:
        self.points = list(points)
        self._seed = seed
        self._columns = {name: i for i, name in enumerate(sorted({n for point in points for n in point.features}))}
        self._estimates = np.log([point.estimate_ms for point in points])
        self._numbers = {point.id: i for i, point in enumerate(points)}

    def find(self, schedule: Schedule) -> Point | None:
        number = self._numbers.get(schedule.id)
        return None if number is None else self.points[number]

    def propose(
        self, count: int, trials: Sequence[Trial], skip: Collection[str], prior: Sequence[Trial] = ()
    ) -> list[Point]:
        """Up to `count` points whose ids are not in `skip`. The same history gives the same answer."""
        working = [trial for trial in trials if trial.time_ms]
        learned = len(working) >= FIRST_BATCH or (len(prior) >= 4 * FIRST_BATCH and bool(working))
        scores = self._predict(trials, prior) if learned else self._estimates
        open_ = np.array([point.id not in skip for point in self.points], bool)
        ranked = [int(i) for i in np.argsort(scores, kind="stable") if open_[i]]
        count = min(count, len(ranked))
        if not count:
            return []
        tried = {trial.schedule.family for trial in trials}
        # An estimate can misjudge a whole family, and when nothing works the plainest family will.
        reach = math.inf if trials and not working else 4 * math.exp(self._estimates.min())
        firsts = {self.points[i].schedule.family: i for i in reversed(ranked)}
        owed = [i for family, i in firsts.items() if family not in tried and self.points[i].estimate_ms < reach]
        owed.sort(key=scores.__getitem__, reverse=True)

        # The fastest trials are the ones near which the next will lie.
        fastest = sorted(trials, key=lambda trial: trial.time_ms or math.inf)[:REMEMBERED]
        uncertainty = Uncertainty(self._places, len(fastest) + count)
        for name in dict.fromkeys(trial.schedule.id for trial in fastest):
            if name in self._numbers:
                uncertainty.measured(self._numbers[name])
        chance, picks = random.Random(f"{self._seed} {len(skip)}"), []
        for turn in range(len(trials) + 1, len(trials) + count + 1):
            if owed:
                pick = owed.pop()
            elif turn > RANDOM_EVERY and turn % RANDOM_EVERY == 0:
                left = [i for i in ranked if open_[i]]
                pick = left[int(len(left) * chance.random() ** 3)]  # anywhere, but mostly among the plausible
            else:
                pick = int(np.where(open_, scores - OPTIMISM * uncertainty.deviations, np.inf).argmin())
            open_[pick] = False
            uncertainty.measured(pick)
            picks.append(self.points[pick])
        return picks

    @cached_property
    def _table(self) -> np.ndarray:
        return self._rows([point.features for point in self.points])

    @cached_property
    def _places(self) -> np.ndarray:
        return positions(self._table)

    def _rows(self, features: Sequence[Mapping[str, float]]) -> np.ndarray:
        table = np.zeros((len(features), len(self._columns)), np.float32)
        for row, values in zip(table, features):
            for name, value in values.items():
                if (column := self._columns.get(name)) is not None:
                    row[column] = max(min(value, 1e30), -1e30)
        return table

    def _predict(self, trials: Sequence[Trial], prior: Sequence[Trial]) -> np.ndarray:
        import xgboost

        by_task = defaultdict(list)
        for trial in prior:
            by_task[trial.schedule.workload].append(trial)
        # However many the other tasks' trials are, they must not drown this task's.
        prior_weight = min(PRIOR_WEIGHT, 24 / max(len(prior), 1))
        examples = [*_examples(trials, 1.0), *(e for g in by_task.values() for e in _examples(g, prior_weight))]
        if not examples:
            return self._estimates
        features, errors, weights = zip(*examples)
        matrix = xgboost.DMatrix(self._rows(features), label=errors, weight=weights, nthread=1)
        booster = xgboost.train({**BOOSTER, "seed": len(trials)}, matrix, ROUNDS)
        return self._estimates + booster.inplace_predict(self._table)


def _examples(trials: Sequence[Trial], weight: float) -> list[tuple[dict[str, float], float, float]]:
    """One task's (features, error of the estimate, weight). Errors are centred: only the order within a task counts."""
    usable = [(t, t.estimate_ms) for t in trials if t.estimate_ms and t.features and t.blame != "node"]
    if not any(trial.time_ms for trial, _ in usable):
        return []
    logs = np.log([trial.time_ms or math.inf for trial, _ in usable])
    behind = np.minimum(logs - logs.min(), SLOW)
    errors = behind - np.log([estimate for _, estimate in usable])
    weights = weight * np.exp(-behind)
    errors -= np.average(errors, weights=weights)
    return [(trial.features, error, share) for (trial, _), error, share in zip(usable, errors, weights)]
