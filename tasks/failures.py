"""Files each failure under its cause, so that the inbox has one line a cause however often it strikes."""

import hashlib
import json
import re
from typing import Any

from django.utils import timezone

from tasks import history
from tasks.models import Failure, Occurrence, Run, Task, Trial
from tasks.storable import one_line, storable


def file_trial(run: Run, task: Task, trial: Trial) -> Failure:
    return _file(
        run,
        task,
        cause=["trial", run.kind, trial.cause or _without_numbers(trial.summary)],
        node=trial.node,
        knobs={"family": trial.family, **trial.schedule.knobs},
        kind=Failure.Kind.TRIAL,
        blame=trial.blame or Failure.Blame.BUG,
        code=trial.stage,
        title=one_line(trial.summary or trial.error, 300),
        text=trial.error,
        hint=trial.hint,
    )


def file_findings(run: Run) -> None:
    """The errors of a failed run. In a later version of the workload, the same error on another line is one cause."""
    tasks = {task.name: task for task in run.tasks.only("name", "run")}
    for finding in run.findings:
        if finding.severity == "error":
            _file(
                run,
                tasks.get(storable(finding.task)),
                cause=["finding", run.workload_id, finding.code, _without_numbers(storable(finding.message))],
                kind=Failure.Kind.WORKLOAD,
                blame=Failure.Blame.USER,
                code=finding.code,
                title=one_line(finding.message, 300),
                text=storable(finding.message),
                hint=storable(finding.advice),
                finding=finding,
            )


def file_error(run: Run, task: Task | None, error: str, blame: str, node: str = "", text: str = "") -> None:
    """A fault of a whole step, such as a full disk. `text` is the traceback, if there is one."""
    _file(
        run,
        task,
        cause=["error", run.workload_id if blame == Failure.Blame.USER else None, _without_numbers(error)],
        node=node,
        kind=Failure.Kind.WORKLOAD,
        blame=blame,
        code=run.phase,
        title=one_line(error, 300),
        text=text or error,
    )


def _without_numbers(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d[\d,.]*", "#", text)


def _file(
    run: Run, task: Task | None, cause: list[Any], node: str = "", knobs: dict | None = None, **latest: Any
) -> Failure:
    signature = hashlib.sha256(json.dumps(cause).encode()).hexdigest()
    failure, _ = Failure.objects.select_for_update().get_or_create(project_id=run.project_id, signature=signature)
    for name, value in {**latest, "workload_id": run.workload_id, "run": run, "task": task}.items():
        setattr(failure, name, value)
    if failure.state == Failure.State.RESOLVED:
        failure.state = Failure.State.OPEN
        history.record(None, f"reopened it: the cause came back in run {run.pk}", failure)
    occurrence, _ = Occurrence.objects.get_or_create(failure=failure, run=run, task=task)
    for group in (failure, occurrence):
        earlier = group.shared_knobs if group.count else knobs or {}
        group.shared_knobs = {name: value for name, value in (knobs or {}).items() if earlier.get(name) == value}
        group.nodes = sorted({*group.nodes, node} - {""})
        group.count += 1
        group.last_seen = timezone.now()
        group.save()
    return failure
