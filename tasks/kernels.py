"""A task's kernel, from the cache or else from the upload."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from django.conf import settings

from compiler import pipeline
from compiler.findings import Rejected, UsageError
from compiler.tune import reuse
from compiler.tune.schedules_file import Entry
from tasks import files
from tasks.models import CachedKernel, Run, Task


class KernelGone(UsageError):
    def __init__(self) -> None:
        super().__init__("This version of Tuneyard splits the workload into other kernels. Submit it again.")


def cached_blob(task: Task) -> bytes:
    return bytes(CachedKernel.objects.filter(task=task).values_list("blob", flat=True).first() or b"")


def load(task: Task) -> pipeline.Task:
    """The task as today's compiler makes it. Raises KernelGone."""
    if cached := pipeline.Task.from_blob(cached_blob(task)):
        return cached
    with tempfile.TemporaryDirectory(dir=settings.SCRATCH_DIR) as folder:
        try:
            fresh = pipeline.prepare(*files.fetch_inputs(task.run, Path(folder)), task.run.placed_target).tasks
        except Rejected:
            fresh = ()
    if (found := cache(task.run, fresh).get(task.pk)) is None:
        raise KernelGone
    return found


def cache(run: Run, fresh: Sequence[pipeline.Task]) -> dict[int, pipeline.Task]:
    """Store today's kernel for each of the run's tasks that still has one. Returns them by the task's id."""
    found = {}
    for row in run.tasks.only("info", "run"):
        info = row.info
        entry = Entry(name=info.name, signature=info.signature, schedule=info.default, compiler=info.compiler)
        if task := reuse.task_for(entry, fresh, run.placed_target):
            found[row.pk] = task
            CachedKernel.objects.update_or_create(task=row, defaults={"blob": task.to_blob()})
    return found
