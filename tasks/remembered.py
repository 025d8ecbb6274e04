"""A project's best schedules, which its later runs start from. The caller of `remember` holds the run's lock."""

from typing import Any

from django.db.models import Q

from compiler.pipeline import TaskInfo
from compiler.tune import policy
from compiler.tune.schedules_file import Entry
from tasks import trials
from tasks.models import Remembered, Run, Task


def _entry(row: Remembered) -> Entry:
    return Entry(signature=row.signature, schedule=row.schedule, time_ms=row.ms, compiler=row.compiler)


def remember(run: Run, task: Task) -> None:
    place: dict[str, Any] = {"project_id": run.project_id, "target_key": run.target_key, "pool": run.pool}
    known = Remembered.objects.filter(**place, kernel_hash=task.kernel_hash).first()
    [progress] = trials.progress([task])
    if policy.remembers(progress, _entry(known) if known else None):
        best = Entry.of(progress)
        values = {"schedule": best.schedule, "ms": best.time_ms, "signature": best.signature, "compiler": best.compiler}
        Remembered.objects.update_or_create(**place, kernel_hash=task.kernel_hash, defaults=values)


def recall(run: Run, target_key: str, task: TaskInfo) -> list[Entry]:
    """Those of the run's own pool come first. Others are only a place to start."""
    alike = Q(kernel_hash=task.key) | Q(signature=task.signature)
    known = Remembered.objects.filter(alike, project_id=run.project_id, target_key=target_key)
    return [_entry(row) for row in sorted(known, key=lambda row: (row.pool != run.pool, -row.pk))]
