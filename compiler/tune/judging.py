"""Chooses among each task's leaders by their times inside the whole workload.

Alone, a kernel finds its operands in the caches and has no neighbour to overlap with. The verdict is stored as trials:
the winner's has its time alone, or the incumbent's if that is less, and each other's has that time plus what one of its
calls loses inside the workload.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from compiler.child import Fault
from compiler.graph import Graph
from compiler.measure import rungs
from compiler.measure.builder import Built
from compiler.measure.measurer import Measurer
from compiler.schedule import Schedule, applied
from compiler.tune import effects
from compiler.tune.effects import Effect
from compiler.tune.progress import Progress
from compiler.tune.records import Trial, leaders

LEADERS = 4
MARGIN = 1.3  # A schedule further behind the best than this, alone, does not win inside either.
DEFAULT_MARGIN = 8.0  # The gain over it is reported, and a busy moment alone can double its one time.
LEAST_SHARE = 0.01  # of the workload's time, for a task to be judged
CLEAR = 2.0  # standard errors by which a challenger must beat the incumbent
MIXTURES, LEAST_RUNS, MOST_RUNS = 120, 24, 600
PRECISE = 5e-4  # of the workload's time: once no error is larger, more runs would change nothing
TURN_SECONDS = 0.5  # about as long as the device is held at a time
Verdicts = dict[str, list[Trial]]  # by task key


def contenders(task: Progress) -> list[Schedule]:
    """The incumbent, which would be built now, and then its challengers: the leaders and the default."""
    incumbent, best = task.schedule, task.best_ms
    if task.state.pinned or best is None or task.trials[-1].purpose == "in-model":
        return [incumbent]
    ranked = [trial.schedule for trial in leaders(task.state, task.trials)]
    close = [one for one in ranked if task.times[one.id] <= MARGIN * best][:LEADERS]
    usual = [one for one in ranked if one.id == task.info.default.id and task.times[one.id] <= DEFAULT_MARGIN * best]
    return list({one.id: one for one in (incumbent, *close, *usual)}.values())


def judge(
    measurer: Measurer, graphs: Sequence[Graph], progress: Sequence[Progress], seconds: float, stop: Callable[[], bool]
) -> Verdicts:
    """The new trials of each task that could be judged within `seconds`, at the first sizes that call it."""
    deadline, tasks, verdicts = time.monotonic() + seconds, {task.info.key: task for task in progress}, Verdicts()
    for number, (graph, dims) in enumerate(zip(graphs, rungs.typical(graphs))):
        counts = Counter(call.kernel.hash for call in graph.calls)
        if len(graph.calls) < 2 or stop():
            continue
        costs = {key: count * (tasks[key].best_ms or tasks[key].info.estimate_ms) for key, count in counts.items()}
        total, share = sum(costs.values()), (deadline - time.monotonic()) / (len(graphs) - number)
        fields = {key: contenders(tasks[key])[: 1 if costs[key] < LEAST_SHARE * total else None] for key in counts}
        if all(len(field) == 1 for field in fields.values()) or share < LEAST_RUNS * total / 1e3:
            continue
        heaviest_first = {key: fields[key] for key in sorted(counts, key=costs.__getitem__, reverse=True)}
        try:
            found = _contest(measurer, graph, dims, heaviest_first, total, time.monotonic() + share, stop)
        except Fault:
            continue  # A schedule that fails here has passed alone, so the last check decides about it.
        for key, results in found.items():
            verdicts[key] = list(verdict(tasks[key], results, counts[key]))
            tasks[key] = Progress(tasks[key].info, tasks[key].state, [*tasks[key].trials, *verdicts[key]])
    return verdicts


def _contest(
    measurer: Measurer,
    graph: Graph,
    dims: Mapping[str, int],
    fields: Mapping[str, Sequence[Schedule]],
    total_ms: float,
    deadline: float,
    stop: Callable[[], bool],
) -> dict[str, list[tuple[Schedule, Effect]]]:
    entered = _built(measurer, graph, fields, (time.monotonic() + deadline) / 2)
    sizes = {key: len(field) for key, field in entered.items() if len(field) > 1}
    if not sizes:
        return {}
    calls, mixtures = [call.kernel.hash for call in graph.calls], effects.mixtures(sizes, MIXTURES)
    turns, length = itertools.cycle(range(MIXTURES)), int(np.clip(TURN_SECONDS * 1e3 / total_ms, 6, 40))
    runs, times, found = list[int](), list[np.ndarray](), dict[str, list[Effect]]()
    built = {key: list(field.values()) for key, field in entered.items()}
    with measurer.whole(graph, built, mixtures, dims) as sample:
        while len(runs) < MOST_RUNS and time.monotonic() < deadline and not stop():
            runs += itertools.islice(turns, length)
            times.append(sample(runs[-length:], length * total_ms))
            found = effects.effects(calls, sizes, [mixtures[run] for run in runs], np.concatenate(times))
            errors = (effect.error for each in found.values() for effect in each)
            if len(runs) >= MIXTURES and len(found) == len(sizes) and max(errors) < PRECISE * total_ms:
                break
    return {key: list(zip(entered[key], each)) for key, each in found.items()}


def _built(
    measurer: Measurer, graph: Graph, fields: Mapping[str, Sequence[Schedule]], deadline: float
) -> dict[str, dict[Schedule, Built]]:
    """Every incumbent, and the challengers that are ready by the deadline. Empty if an incumbent cannot be built."""
    kernels = {call.kernel.hash: call.kernel for call in graph.calls}
    wanted = [(key, field[0]) for key, field in fields.items()]
    wanted += [(key, one) for key, field in fields.items() for one in field[1:]]
    jobs = [(kernels[key], applied(kernels[key], one, measurer.target)) for key, one in wanted]
    entered: dict[str, dict[Schedule, Built]] = {key: {} for key in fields}
    for (key, schedule), outcome in zip(wanted, measurer.build_each(jobs)):
        if isinstance(outcome, Built):
            entered[key][schedule] = outcome
        elif not entered[key]:
            return {}
        if time.monotonic() > deadline:
            break
    return entered if all(entered.values()) else {}


def verdict(task: Progress, results: Sequence[tuple[Schedule, Effect]], calls: int) -> Iterator[Trial]:
    """The default only has to beat the incumbent. A challenger that seems to, but not clearly, gets no trial."""
    default = task.info.default.id
    fair = [(one, effect) for one, effect in results if effect.ms + CLEAR * effect.error * (one.id != default) <= 0]
    winner, least = min(fair, key=lambda pair: pair[1].ms)
    best_ms = min(task.times[winner.id], task.times[task.schedule.id])
    for schedule, effect in sorted(results, key=lambda pair: pair[1].ms):
        if schedule is winner or effect.ms > least.ms:
            time_ms = best_ms + (effect.ms - least.ms) / calls
            yield Trial(schedule, "ok", "time", time_ms, "in-model")
