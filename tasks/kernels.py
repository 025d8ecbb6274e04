"""A task's kernel, from the cache or else from the upload."""

import tempfile
from pathlib import Path

from django.conf import settings

from compiler import pipeline
from compiler.findings import Rejected, UsageError
from compiler.targets import Target
from tasks import files
from tasks.models import CachedKernel, Task

OUTDATED = "This version of Tuneyard splits the workload into other kernels. Submit it again."


def load(task: Task) -> pipeline.Task:
    """Raises UsageError if this version of Tuneyard no longer makes that kernel from the upload."""
    blob = CachedKernel.objects.filter(task=task).values_list("blob", flat=True).first()
    if blob is not None and (cached := pipeline.Task.from_blob(bytes(blob))):
        return cached
    run = task.run
    with tempfile.TemporaryDirectory(dir=settings.SCRATCH_DIR) as folder:
        try:
            fresh = pipeline.prepare(*files.fetch_inputs(run, Path(folder)), Target.from_json(run.target)).tasks
        except Rejected:
            fresh = ()
    by_hash = {kernel.info.key: kernel for kernel in fresh}
    for sibling in run.tasks.filter(kernel_hash__in=by_hash).only("kernel_hash", "run"):
        CachedKernel.objects.update_or_create(task=sibling, defaults={"blob": by_hash[sibling.kernel_hash].to_blob()})
    if task.kernel_hash not in by_hash:
        raise UsageError(OUTDATED)
    return by_hash[task.kernel_hash]
