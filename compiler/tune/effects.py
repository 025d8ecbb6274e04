"""What each contender costs inside a whole workload, from runs in which every task's contender is drawn at random.

Every run then tells about all tasks at once. Drift cannot favour a contender, since all of a task's take a turn within
any few runs, and a robust regression tells their effects from each other's and from the machine's.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

SPARE_RUNS = 8  # beyond the unknowns, to tell how large the noise is
HUBER = 1.5  # deviations, beyond which a run counts for less
REWEIGHTINGS = 8
INTERRUPTED = 1.2  # times as slow as the rest of its run
Mixture = Mapping[str, int]  # each task's contender, where 0 is the incumbent


@dataclass(frozen=True)
class Effect:
    """The milliseconds that one run of the workload takes longer with a contender than with the incumbent."""

    ms: float
    error: float  # its standard error


def mixtures(sizes: Mapping[str, int], count: int) -> list[Mixture]:
    """`sizes` says how many contenders each task has."""
    chance = random.Random(0)
    turns = {
        key: [pick for _ in range(math.ceil(count / size)) for pick in chance.sample(range(size), size)]
        for key, size in sizes.items()
    }
    return [{key: picks[run] for key, picks in turns.items()} for run in range(count)]


def effects(
    calls: Sequence[str], sizes: Mapping[str, int], runs: Sequence[Mixture], times: np.ndarray
) -> dict[str, list[Effect]]:
    """Each contender's, for the tasks that these runs are enough for. `calls` has the task of each call.

    A row of `times` has the time of each call in one run. It ends with that of a whole run without timestamps where
    those keep kernels from overlapping, and otherwise with 0. A whole run is then all that counts. Elsewhere a task
    is charged for its calls and for those that follow them, which find its results in some cache or in none.
    """
    each, whole = times[:, :-1].astype(np.float64), times[:, -1].astype(np.float64)
    if whole.all():
        return _fitted(whole, np.empty((len(runs), 0)), sizes, runs)
    # The other calls show how fast the machine was during a run, unless one of them was interrupted.
    usual = np.maximum(np.median(each, axis=0), 1e-9)
    found, steady = {}, np.minimum(each, INTERRUPTED * usual * np.median(each / usual, axis=1, keepdims=True))
    for key in sizes:
        own = np.array([call == key for call in calls])
        charged = own | np.append(False, own[:-1])
        involved = {call: sizes[call] for call, counts in zip(calls, charged) if counts and call in sizes}
        pace = steady[:, ~charged].sum(1, keepdims=True) if not charged.all() else np.empty((len(runs), 0))
        if fitted := _fitted(each[:, charged].sum(1), pace, involved, runs):
            found[key] = fitted[key]
    return found


def _fitted(
    times: np.ndarray, known: np.ndarray, sizes: Mapping[str, int], runs: Sequence[Mixture]
) -> dict[str, list[Effect]]:
    unknowns = [(key, pick) for key, size in sizes.items() for pick in range(1, size)]
    ran = np.array([[run[key] == pick for key, pick in unknowns] for run in runs], np.float64)
    design = np.column_stack([ran, np.ones(len(runs)), (known - known.mean(0)) / (known.std(0) + 1e-12)])
    if (spare := len(runs) - design.shape[1]) < SPARE_RUNS:
        return {}
    weights = np.ones(len(runs))
    for _ in range(REWEIGHTINGS):
        inverse = np.linalg.pinv(design.T @ (design * weights[:, None]))
        solution = inverse @ (design.T @ (weights * times))
        residuals = times - design @ solution
        usual = max(1.4826 * float(np.median(np.abs(residuals))) * math.sqrt(len(runs) / spare), 1e-12)
        weights = HUBER * usual / np.maximum(np.abs(residuals), HUBER * usual)
    noise = math.sqrt(np.sum((weights * residuals) ** 2) / spare) / np.mean(weights == 1)
    found = {key: [Effect(0.0, 0.0)] for key in sizes}
    for (key, _), ms, variance in zip(unknowns, solution, np.diag(inverse)):
        found[key].append(Effect(float(ms), float(noise * math.sqrt(max(variance, 0)))))
    return found
