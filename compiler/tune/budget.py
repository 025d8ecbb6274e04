"""How a run's trials are shared among its tasks: each slice goes where the most time is left to win."""

from collections.abc import Sequence

from compiler.tune.progress import Progress

SMALL_SHARE = 0.005  # a task with less of the estimated total only has its default measured at first


def allot(progress: Sequence[Progress], left: int, busy: Sequence[str] = (), width: int = 8) -> dict[str, int]:
    """The next slices, as task key -> trials, most urgent first, in all at most `left`; none for `busy` keys.

    Take as many as there are free devices, and ask again when one ends. Empty with none busy: tuning is over.
    A task whose every trial failed gets more even when none are left, so that it ends with a schedule that works.
    `width` is how many candidates a node builds at once.
    """
    waiting = [task for task in progress if task.info.key not in busy and task.is_open]
    fresh = sorted((task for task in waiting if not task.spent), key=_estimate, reverse=True)
    started = sorted((task for task in waiting if task.spent), key=_promise, reverse=True)
    total = sum(map(_estimate, progress))
    # Every task is measured before any gets a second slice, and half of the budget is kept for choosing among them.
    wanted = [(task, _first_slice(_estimate(task) / total if total else 1, left, width)) for task in fresh]
    later = max(min(width, 4), min(2 * width, left // (2 * len(waiting) or 1)))
    wanted += [(task, later) for task in started]

    slices = {}
    for task, trials in wanted:
        if left > 0:
            slices[task.info.key] = min(trials, left)
            left -= trials
        elif task.spent and task.best_ms is None:
            slices[task.info.key] = 1
    return slices


def _first_slice(share: float, left: int, width: int) -> int:
    if share < SMALL_SHARE:
        return 1
    return width if share == 1 else max(1, min(width, round(share * left / 2)))


def _estimate(task: Progress) -> float:
    return task.info.count * task.info.estimate_ms


def _promise(task: Progress) -> float:
    """The time that one more trial may be expected to win from the whole workload."""
    best = task.best_ms
    if best is None:
        return float("inf")  # nothing works yet
    measured = [trial.time_ms for trial in task.trials if trial.counts]
    found_at = min(range(len(measured)), key=lambda i: not 0 < (measured[i] or 0) <= best * 1.02)
    # Fewer operations or a lucky cache can beat the ceiling, so some room always remains.
    room = max(best - task.floor_ms, 0.1 * best)
    return task.info.count * room / (8 + len(measured) + 2 * (len(measured) - found_at))
