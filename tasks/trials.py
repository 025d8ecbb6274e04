"""Between the tuner's records and their rows: saving trials, and reading a search's progress back.

Functions that write expect the caller to hold the run's lock.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from django.db.models import QuerySet

from compiler import pipeline
from compiler.ir.compute_type import ComputeType
from compiler.tune import records
from compiler.tune.sizes import Times, total_ms
from tasks import failures, figures
from tasks.models import Run, Task, Trial
from tasks.storable import storable

CHART_POINTS = 200
# What choosing, budgeting and reporting read; error texts and features are much larger, and stay in the database.
OUTCOME = ("schedule", "purpose", "status", "stage", "ms", "summary", "cause", "blame", "hint")
WHOLE = (*OUTCOME, "error", "details")
DETAILS = ("seconds", "estimate_ms", "features")
COMPUTE_TYPE = "details__compute_type"  # the one detail that reports need


def to_record(row: dict[str, Any]) -> records.Trial:
    """From a row's values, by column."""
    outcome = {name: row[name] for name in (*OUTCOME, "error") if name in row and name not in ("ms", "blame")}
    details = {name: value for name, value in row.get("details", {}).items() if name in DETAILS}
    if computes := row.get(COMPUTE_TYPE) or row.get("details", {}).get("compute_type"):
        details["compute_type"] = ComputeType.from_json(computes)
    return records.Trial(**outcome, **details, time_ms=row["ms"], blame=row["blame"] or None)


def to_row(record: records.Trial, **columns: Any) -> Trial:
    texts = {name: storable(getattr(record, name)) for name in ("summary", "error", "cause", "hint")}
    computes = {"compute_type": record.compute_type.to_json()} if record.compute_type else {}
    return Trial(
        family=record.schedule.family,
        schedule=record.schedule,
        purpose=record.purpose,
        status=record.status,
        stage=record.stage,
        ms=storable(record.time_ms),
        blame=record.blame or "",
        details={name: storable(getattr(record, name)) for name in DETAILS} | computes,
        **texts,
        **columns,
    )


def history(task: Task) -> list[records.Trial]:
    """All that a search needs to resume."""
    return [to_record(row) for row in task.trials.order_by("number").values(*OUTCOME, "details")]


def progress(tasks: QuerySet[Task] | list[Task]) -> list[pipeline.Progress]:
    trials = defaultdict(list)
    rows = Trial.objects.filter(task__in=[task.pk for task in tasks]).order_by("task_id", "number")
    for row in rows.values("task_id", *OUTCOME, COMPUTE_TYPE):
        trials[row["task_id"]].append(to_record(row))
    return [pipeline.Progress(task.info, task.state, trials[task.pk]) for task in tasks]


_recent: dict[tuple, pipeline.Progress] = {}


def run_progress(run: Run, tasks: list[Task]) -> list[pipeline.Progress]:
    """`progress`, reading only the tasks that changed since the last call. Every slice ends by asking for it."""
    global _recent
    keys = {task: (run.created, task.pk, task.last_number, repr(task.state)) for task in tasks}
    known = dict(_recent)
    changed = [task for task in tasks if keys[task] not in known]
    known.update(zip([keys[task] for task in changed], progress(changed)))
    _recent = {key: known[key] for key in keys.values()}
    return [known[key] for key in keys.values()]


def save(run: Run, task: Task, record: records.Trial, node: str) -> Trial:
    task.last_number += 1
    row = to_row(record, task=task, number=task.last_number, node=node)
    if not record.ok:
        row.failure = failures.file_trial(run, task, row)
    row.save()
    if record.counts:
        for counted in (run, task):
            counted.trial_count += 1
            counted.failed_count += not record.ok
    run.save(update_fields=["trial_count", "failed_count"])
    improves = row.ms is not None and (task.best_ms is None or row.ms < task.best_ms)
    if improves or record.purpose != "search":
        refresh(run, task)
    else:
        task.save(update_fields=["last_number", "trial_count", "failed_count", "state"])
    return row


def end_search(run: Run, task: Task) -> None:
    """The task gets no more trials, and keeps its best schedule or its default."""
    task.state = replace(task.state, exhausted=True)
    refresh(run, task)


def describe(task: Task, current: pipeline.Progress) -> None:
    """Set the columns that follow from a task's progress."""
    [report] = pipeline.summarise([current]).tasks
    task.schedule, task.report = current.schedule, report
    task.is_built = task.built == task.schedule
    task.family, task.origin = report.family, report.origin
    task.default_ms, task.best_ms = report.default_ms, report.best_ms
    task.progress = _charted(task.progress, task.trial_count, task.best_ms)


def refresh(run: Run, task: Task) -> None:
    """Save a task with its best schedule worked out again, and the run's totals with it."""
    describe(task, *progress([task]))
    task.save()
    tasks = list(run.tasks.only("count", "counts", "default_ms", "best_ms", "is_built", "run"))
    first = _sum(tasks, 0, Times())
    run.sizes, run.best_ms, run.default_ms = sums(run, tasks), first.tasks_ms, first.default_ms
    run.outdated = run.artifact_id is not None and not all(task.is_built for task in tasks)
    charted = figures.of_search(run).charted
    run.progress = _charted(run.progress, run.trial_count, charted.tasks_ms if charted.ranges else run.best_ms)
    run.save(update_fields=["default_ms", "best_ms", "sizes", "outdated", "progress"])


def mark_built(run: Run, used: list[Task]) -> None:
    """The run's artifact is new, and has the schedules of `used`. A pin made while it was built outdates it at once."""
    now = dict(run.tasks.values_list("pk", "schedule"))
    for task in used:
        task.built, task.is_built = task.schedule, task.schedule == now[task.pk]
    Task.objects.bulk_update(used, ["built", "is_built"], batch_size=100)
    run.outdated = not all(task.is_built for task in used)


def sums(run: Run, tasks: list[Task]) -> tuple[Times, ...]:
    """The tasks' times at each of the run's sizes. A released run did not store which of several call each task."""
    if len(run.sizes) > 1 and not all(task.counts for task in tasks):
        return run.sizes
    return tuple(_sum(tasks, size, times) for size, times in enumerate(run.sizes))


def _sum(tasks: list[Task], size: int, times: Times) -> Times:
    calls = [task.counts[size] if task.counts else task.count for task in tasks]
    best, default = [task.best_ms for task in tasks], [task.default_ms for task in tasks]
    return replace(times, tasks_ms=total_ms(zip(calls, best)), default_ms=total_ms(zip(calls, default)))


def _charted(points: list[list[float]], trials: int, ms: float | None) -> list[list[float]]:
    if ms is None or (points and points[-1][1] == ms):
        return points
    points = [point for point in points if point[0] != trials]
    if len(points) >= CHART_POINTS:
        points = points[::2]
    return [*points, [trials, ms]]
