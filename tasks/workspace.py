"""What a worker keeps between jobs to make the next one start quickly. All of it is bounded and can be dropped."""

from collections import deque

from compiler import pipeline, runtime
from compiler.targets import Target
from compiler.tune import records
from tasks import kernels, trials
from tasks.local_copy import LocalCopy
from tasks.models import Device, Run, Task, Trial

PRIOR_TRIALS = 2000
PRIOR_RUNS = 10


class Workspace:
    """A device, as its row and as the compiler knows it, with the measuring child that is running on it."""

    def __init__(self, device: Device, hardware: runtime.Device) -> None:
        self.device, self.hardware = device, hardware
        self._tuner: pipeline.Tuner | None = None
        self._serves: tuple[int, Target | None] | None = None
        self._prior: deque[tuple[int, records.Trial]] = deque(maxlen=PRIOR_TRIALS)
        self._newest = 0
        self._copy: LocalCopy | None = None

    def local_copy(self, run: Run) -> LocalCopy:
        if self._copy is None or not self._copy.holds(run):
            self.drop_copy()
            self._copy = LocalCopy(run)
        return self._copy

    def tuner(self, run: Run) -> pipeline.Tuner:
        # Projects share nothing, not even what their cost models learn from.
        if self._tuner is None or self._serves != (run.project_id, run.target):
            self.drop_tuner()
            self._tuner = pipeline.Tuner(run.placed_target, self.hardware)
            self._serves = (run.project_id, run.target)
        return self._tuner

    def search(self, run: Run, task: Task) -> pipeline.Search:
        if self._copy and not self._copy.is_small:
            self.drop_copy()
        tuner = self.tuner(run)
        self._read_new_trials(run)
        prior = [trial for task_id, trial in self._prior if task_id != task.pk]
        return tuner.search(kernels.load(task), task.state, trials.history(task), prior)

    def clear(self) -> None:
        self.drop_copy()
        self.drop_tuner()

    def drop_copy(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.close()

    def drop_tuner(self) -> None:
        tuner, self._tuner, self._newest = self._tuner, None, 0
        self._prior.clear()
        if tuner is not None:
            tuner.close()

    def _read_new_trials(self, run: Run) -> None:
        alike = Run.objects.filter(project_id=run.project_id, target_key=run.target_key, pool=run.pool)
        recent = [run.pk, *alike.filter(trial_count__gt=0).order_by("-pk").values_list("pk", flat=True)[:PRIOR_RUNS]]
        new = Trial.objects.filter(task__run__in=recent, pk__gt=self._newest).order_by("-pk")
        for row in reversed(list(new.values("pk", "task_id", "details", *trials.OUTCOME)[:PRIOR_TRIALS])):
            self._prior.append((row["task_id"], trials.to_record(row)))
            self._newest = row["pk"]
