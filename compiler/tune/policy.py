"""The decisions that a run takes in the same way on the command line and on a server's workers."""

import math
from collections.abc import Sequence

from compiler.options import MAX_TRIALS, Options
from compiler.targets.profiles import parse_target
from compiler.tune import judging
from compiler.tune.progress import Progress
from compiler.tune.schedules_file import Entry

ATTEMPTS = 3  # at a step that fails through the node's fault
TRIALS_FOR_ONE_TASK = 64
TRIALS_FOR_EACH_OTHER = 16
RETIME_SHARE = 0.1  # of a budget in minutes, kept for timing the leaders again
LEAST_JUDGING_SECONDS = 1.0  # that a budget in trials gets for it
AUTOMATIC_TRIALS, AUTOMATIC_MINUTES = 32, 0.3  # the most that is spent to show our best beside the file's own schedule


def needs_device(options: Options) -> bool:
    """A budget can only be spent on a device. With none given, a profile is tuned if it can be, and else only built."""
    if options.trials is not None:
        return options.trials > 0
    return options.minutes is not None or parse_target(options.target)[0] is None


def trial_budget(options: Options, tasks: int, has_device: bool = True) -> int:
    """The trials of the whole run. The caller watches options.minutes."""
    if not (has_device or needs_device(options)):
        return 0
    if options.trials is not None:
        return options.trials
    if options.minutes is not None:
        return MAX_TRIALS
    return min(MAX_TRIALS, TRIALS_FOR_ONE_TASK + TRIALS_FOR_EACH_OTHER * max(tasks - 1, 0))


def search_seconds(seconds: float) -> float:
    """How much of a budget in time goes to the search. Re-timing gets the rest, and stops when that is spent."""
    return seconds * (1 - RETIME_SHARE)


def affordable(left: int, seconds_left: float, spent: int, seconds_spent: float) -> int:
    """How many of the trials that are left there is time for, at the pace so far. Slices are sized by it."""
    if seconds_left <= 0 or left <= 0:
        return 0
    return math.ceil(min(left, seconds_left * spent / seconds_spent)) if spent and seconds_spent else left


def judges(progress: Sequence[Progress]) -> bool:
    """Whether the leaders are timed again inside the whole workload. If not, or if that fails, they are timed alone."""
    return sum(task.info.count for task in progress) > 1 and any(judging.contenders(task)[1:] for task in progress)


def judging_seconds(seconds_left: float, seconds_spent: float) -> float:
    """The rest of a budget in time, or else as much of the search's time as that would have been."""
    return seconds_left if math.isfinite(seconds_left) else max(RETIME_SHARE * seconds_spent, LEAST_JUDGING_SECONDS)


def to_retime(progress: Sequence[Progress]) -> list[str]:
    """The keys of the tasks whose leaders are timed again, those that weigh most first."""
    contested = [task for task in progress if task.spent > 1]
    return [task.info.key for task in sorted(contested, key=lambda task: -task.info.count * (task.best_ms or 0))]


def recalls(options: Options) -> bool:
    """Whether remembered schedules are used. With 0 trials, an artifact depends only on what was submitted."""
    return options.trials != 0


def remembers(task: Progress, known: Entry | None) -> bool:
    """Whether a task's best schedule takes the place of what is remembered for its kernel."""
    # The file's own schedule belongs to its file, and a pin to its run.
    if task.best_ms is None or task.schedule.family == "manual" or task.state.pinned:
        return False
    if known is None:
        return True
    # A task that has timed the remembered schedule too has compared them more fairly than an old time could.
    compared = not task.state.excluded and known.schedule.id in task.times
    unfit = any(trial.condemns and trial.schedule.id == known.schedule.id for trial in task.trials)
    return compared or unfit or (known.time_ms is not None and task.best_ms < known.time_ms)


def automatic_trials(options: Options, progress: Sequence[Progress]) -> int:
    """The trials for a search among our schedules, to set beside a measured run of the file's own. Otherwise 0."""
    measured = options.schedule == "own" and progress and all(task.best_ms for task in progress)
    return max(min(sum(task.spent for task in progress), AUTOMATIC_TRIALS), 1) if measured else 0
