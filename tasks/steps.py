"""The work behind each kind of job: the compiler's pipeline on one side, rows on the other.

A step computes outside any transaction and writes under its lease. Its last write deletes its job and plans the next
in one transaction, so a step that dies at any point is simply done again.
"""

import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from django.core.files import File
from django.utils import timezone

from compiler import pipeline
from compiler.findings import Code, Finding, UsageError
from compiler.report import Report
from compiler.targets import Target
from compiler.tune import records
from tasks import files, jobs, kernels, lifecycle, trials
from tasks.bench import Bench
from tasks.models import Artifact, CachedKernel, Job, Run, Task
from tasks.storable import storable

SLICE_SECONDS = 10.0
COMPRESS_UP_TO = 4 * 2**20


def perform(job: Job, bench: Bench) -> None:
    match job.step:
        case Job.Step.READ:
            _read(job, bench)
        case Job.Step.PREPARE:
            _prepare(job, bench)
        case Job.Step.BUILD:
            _build(job, bench)
        case Job.Step.TUNE:
            _tune(job, bench)
        case Job.Step.RETIME | Job.Step.MEASURE:
            _measure(job, bench)


@contextmanager
def finishing(job: Job) -> Iterator[Run]:
    with jobs.holding(job) as run:
        Job.objects.filter(pk=job.pk).delete()
        yield run


def as_json(findings: Iterable[Finding]) -> list[dict]:
    return [storable(finding.to_json()) for finding in findings]


def _read(job: Job, bench: Bench) -> None:
    description = bench.stage(job.run).describe()
    with finishing(job) as run:
        run.description, run.findings = storable(description.to_json()), as_json(description.findings)
        can_ask = run.interactive and not description.ready and (description.questions or description.choices)
        faults = {finding.code for finding in description.findings if finding.severity == "error"}
        if description.ready:
            run.save()
            lifecycle.enter(run, Run.Phase.PREPARING)
        elif can_ask and faults <= {Code.AMBIGUOUS, Code.UNBOUND_DIMENSION}:
            run.state, run.phase = Run.State.QUEUED, Run.Phase.ASKING
            run.save()
        else:
            lifecycle.reject(run, run.findings)


def _prepare(job: Job, bench: Bench) -> None:
    stage = bench.stage(job.run)
    options = stage.options
    target, notes = pipeline.resolve_target(options, bench.hardware.target if job.needs_device else None)
    prepared = stage.prepare(target)
    # With 0 trials the artifact depends only on what was submitted, as on the command line.
    states, found = pipeline.starting_states(
        prepared, lambda key: None if options.trials == 0 else lifecycle.recall(job.run, target.key, key)
    )
    rows = [_task_row(job.run, index, task, states[task.info.key]) for index, task in enumerate(prepared.tasks)]
    blobs = [task.to_blob() for task in prepared.tasks]
    with finishing(job) as run:
        Task.objects.bulk_create(rows)
        CachedKernel.objects.bulk_create(CachedKernel(task=row, blob=blob) for row, blob in zip(rows, blobs))
        run.target, run.target_key, run.target_name = target.to_json(), target.key, target.name[:200]
        run.start_findings = as_json([*notes, *found])
        run.findings = as_json(prepared.findings) + run.start_findings
        if any(finding["severity"] == "error" for finding in run.findings):
            lifecycle.reject(run, run.findings)
        else:
            run.trial_budget = pipeline.trial_budget(options, len(rows))
            run.save()
            lifecycle.enter(run, Run.Phase.TUNING)


def _task_row(run: Run, index: int, task: pipeline.Task, state: records.TaskState) -> Task:
    info = task.info
    row = Task(run=run, index=index, name=storable(info.name), kernel_hash=info.key, count=info.count)
    row.info, row.state = storable(info.to_json()), storable(state.to_json())
    trials.describe(row, pipeline.Progress(info, state))
    return row


def _task(job: Job) -> Task:
    return Task.objects.get(pk=job.task_id or 0)


def _tune(job: Job, bench: Bench) -> None:
    """One slice of a task's search. Each trial is saved as it comes."""
    started, before = timezone.now(), _task(job)
    search = bench.search(job.run, before)
    seconds = min(SLICE_SECONDS, lifecycle.seconds_left(job.run))
    for trial in search.run(job.payload["until"] - before.trial_count, seconds, stop=lambda: not jobs.is_held(job)):
        with jobs.holding(job) as run:
            trials.save(run, _with_search_state(job, search), trial, bench.device.node.name)
            _charge_time(run, started)
            Job.objects.filter(pk=job.pk, lost__gt=0).update(lost=0)
    with finishing(job) as run:
        task = _with_search_state(job, search)
        trials.refresh(run, task)
        _charge_time(run, started)
        lifecycle.remember(run, task)
        lifecycle.advance(run)


def _with_search_state(job: Job, search: pipeline.Search) -> Task:
    """The task with what its search has learnt. A pin or an exclusion made meanwhile is kept."""
    task, learnt = _task(job), search.state
    state = trials.state_of(task)
    exhausted = learnt.exhausted and tuple(learnt.excluded) == state.excluded
    task.state = replace(learnt, pinned=state.pinned, excluded=state.excluded, exhausted=exhausted).to_json()
    return task


def _charge_time(run: Run, started: datetime) -> None:
    """A budget in minutes counts time during which any node was tuning the run, but not time spent in line."""
    now, since = timezone.now(), max(started, run.spent_until or started)
    if now > since:
        run.seconds_spent, run.spent_until = run.seconds_spent + (now - since).total_seconds(), now
        run.save(update_fields=["seconds_spent", "spent_until"])


def _measure(job: Job, bench: Bench) -> None:
    """A task's leaders again, or one schedule on request. Saved with the job's end, so none is ever saved twice."""
    search = bench.search(job.run, _task(job))
    measured = list(search.retime()) if job.step == Job.Step.RETIME else [search.measure(job.payload["schedule"])]
    with finishing(job) as run:
        task = _task(job)
        for trial in measured:
            trials.save(run, task, trial, bench.device.node.name)
        lifecycle.remember(run, task)
        lifecycle.advance(run)


def _build(job: Job, bench: Bench) -> None:
    run = job.run
    bench.drop_tuner()  # The artifact may need the memory that the measuring child holds.
    prepared = bench.stage(run).prepare(Target.from_json(run.target))
    progress = trials.progress(run.tasks.all())
    if {task.info.key for task in progress} != {task.info.key for task in prepared.tasks}:
        raise UsageError(kernels.OUTDATED)
    with tempfile.TemporaryDirectory() as folder:
        out, hardware = Path(folder, "artifact"), bench.hardware if job.needs_device else None
        report = pipeline.build(prepared, progress, out, hardware, [*map(Finding.from_json, run.start_findings)])
        artifact = _store_artifact(run, out, report) if report.ok else None
    bench.drop_stage()
    try:
        with finishing(job) as run:
            run.report, run.findings = storable(report.to_json()), as_json(report.findings)
            if artifact is None:
                lifecycle.reject(run, run.findings)
                return
            replaced = run.artifacts.filter(promotions=None)
            unused = list(replaced.values_list("file_key", flat=True))
            replaced.delete()
            artifact.save()
            run.artifact, run.latency_ms = artifact, report.latency_ms
            lifecycle.end(run, Run.State.SUCCEEDED)
    except jobs.LeaseLost:
        unused = [artifact.file_key] if artifact else []
    files.delete(unused)


def _store_artifact(run: Run, out: Path, report: Report) -> Artifact:
    """The row for a zip of `out` that is now in the file store; not yet saved."""
    manifest = storable(json.loads((out / "manifest.json").read_text()))
    packed = out.with_suffix(".zip")
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for path in sorted(path for path in out.rglob("*") if path.is_file() and "__pycache__" not in path.parts):
            # Large files are weights, which barely shrink and would take most of the build's time to try.
            method = zipfile.ZIP_STORED if path.stat().st_size > COMPRESS_UP_TO else zipfile.ZIP_DEFLATED
            archive.write(path, path.relative_to(out), method)
    with packed.open("rb") as source:
        stored = files.save(files.run_folder(run), File(source))
    return Artifact(
        run=run,
        file_key=stored.key,
        size=stored.size,
        sha256=stored.sha256,
        manifest=manifest,
        latency_ms=report.latency_ms,
        tested=report.ran,
    )
