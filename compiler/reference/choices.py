"""The items that one row of a greedy choice takes."""

from collections.abc import Callable, Sequence

import numpy as np

from compiler.ir.choice import Terms

Conflict = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], np.ndarray]


def chosen(terms: Terms[np.ndarray], conflict: Conflict | None) -> np.ndarray:
    """Their positions in order, as far as the greatest rank. Each term but the rank has one value for each item."""
    most = max(min(int(terms.most[0]), int(terms.rank.max()) + 1), 0)
    waiting = np.flatnonzero(terms.present[: max(int(terms.length[0]), 0)])
    waiting = waiting[np.argsort(~terms.key[waiting], kind="stable")]
    if conflict is None:
        return waiting[:most]
    taken: list[int] = []
    while waiting.size and len(taken) < most:
        best, waiting = waiting[0], waiting[1:]
        taken.append(best)
        ruled_out = conflict([np.asarray(f[best]) for f in terms.features], [f[waiting] for f in terms.features])
        waiting = waiting[~np.broadcast_to(ruled_out, waiting.shape)]
    return np.array(taken, np.int64)
