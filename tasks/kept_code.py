"""The text of an ended run's kernels, loop IR, source and verification, which later compilers cannot change."""

import json
import logging
import zlib

from django.utils import timezone

from compiler import pipeline
from compiler.inspection import Inspection, inspect
from compiler.schedule import Schedule
from compiler.tune.task import kernel_in_blob
from tasks import kernels
from tasks.models import KeptCode, Run, Task
from tasks.storable import storable

log = logging.getLogger(__name__)


def inspection(task: Task, schedule: Schedule, assemble: bool = False) -> Inspection:
    """As it was kept, or else from the kernel that the run had. Assembly is not kept. Raises KernelGone."""
    if not assemble and (kept := task.kept_code.filter(schedule_id=schedule.id).first()):
        return Inspection.from_json(json.loads(zlib.decompress(kept.text)))
    return inspect(_as_it_was_built(task), task.run.placed_target, schedule, assemble=assemble)


def make(run: Run, task: Task) -> list[KeptCode]:
    """Unsaved rows for the schedule in use and for those with comments on their lines, unless they are kept already.

    A build makes the code anew, so what was kept before it is replaced.
    """
    anchors = task.comments.filter(anchor__startswith="ir:").values_list("anchor", flat=True)
    numbers = [int(anchor.split(":")[2] or 0) for anchor in anchors]
    schedules = {task.schedule, *task.trials.filter(number__in=numbers).values_list("schedule", flat=True)}
    current = task.kept_code.filter(created__gte=run.artifact.created) if run.artifact else task.kept_code.all()
    known = set(current.values_list("schedule_id", flat=True))
    if not (missing := [schedule for schedule in schedules if schedule.id not in known]):
        return []
    try:
        source = _as_it_was_built(task)
    except kernels.KernelGone:
        log.warning("Run %s: the code of %s cannot be kept, since its kernel is gone", run.pk, task.name)
        return []
    return [
        KeptCode(task=task, schedule_id=one.id, text=_packed(inspect(source, run.placed_target, one)))
        for one in missing
    ]


def save(rows: list[KeptCode]) -> None:
    for row in rows:
        values = {"text": row.text, "created": timezone.now()}
        KeptCode.objects.update_or_create(task=row.task, schedule_id=row.schedule_id, defaults=values)


def _as_it_was_built(task: Task) -> pipeline.Task:
    """For a run of an earlier release, the cached kernel is the only trace of how that compiler split the workload."""
    kernel = kernel_in_blob(kernels.cached_blob(task))
    return pipeline.Task(task.info, kernel) if kernel else kernels.load(task)


def _packed(inspection: Inspection) -> bytes:
    return zlib.compress(json.dumps(storable(inspection.to_json())).encode())
