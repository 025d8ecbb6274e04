"""How much is left to learn about each schedule, given those already measured.

Trees give no error bars. This is the deviation of a Gaussian process over the same features, which depends only on
where it was sampled: a schedule like several measured ones is known, and one with untried knob values is not.
"""

import numpy as np

SPREAD = 0.1  # of the estimate's error within one task, in log time
NOISE = 0.01  # of one measurement


def positions(table: np.ndarray) -> np.ndarray:
    """The features as ranks with unit deviation, so that none counts for more because of its units."""
    columns = []
    for column in table.T:
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        if len(counts) > 1:
            ranks = (counts.cumsum() - counts / 2)[inverse]
            columns.append(ranks / ranks.std())
    return np.array(columns or [np.zeros(len(table))], np.float32)


class Uncertainty:
    def __init__(self, places: np.ndarray, most: int) -> None:
        """`places` is from `positions`. At most `most` schedules will be measured."""
        self._places, self._count = places, 0
        self._factors = np.empty((most, places.shape[1]))
        # The 1 stands for the error that all of a task's schedules share, which the first measurement settles.
        self._variance = np.full(places.shape[1], SPREAD**2 + 1)

    def measured(self, index: int) -> None:
        distance = np.abs(self._places - self._places[:, index, None]).mean(axis=0, dtype=np.float64)
        known = self._factors[: self._count]
        shared = SPREAD**2 * np.exp(-distance) + 1 - np.einsum("i,ij->j", known[:, index], known)
        self._factors[self._count] = shared / np.sqrt(max(shared[index], 0) + NOISE**2)
        self._variance -= self._factors[self._count] ** 2
        self._count += 1

    @property
    def deviations(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._variance, 0))
