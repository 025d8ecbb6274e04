"""What a run does next: read, prepare, tune in slices, re-time, build, end. The caller holds the run's lock."""

from collections.abc import Sequence

from django.utils import timezone

from compiler import pipeline
from compiler.findings import Finding
from compiler.tune import policy
from tasks import failures, history, jobs, trials
from tasks.models import Job, Run


def enter(run: Run, phase: str) -> None:
    """Start a phase, and its first jobs."""
    run.phase = phase
    run.save(update_fields=["phase"])
    match phase:
        case Run.Phase.READING:
            jobs.enqueue(run, Job.Step.READ, needs_device=False)
        case Run.Phase.PREPARING:
            # A profile takes its thread count from the device that times it. With none, any worker verifies the run.
            on_device = (run.target is None or run.options.trials != 0) and bool(jobs.devices_for(run))
            jobs.enqueue(run, Job.Step.PREPARE, needs_device=on_device)
        case Run.Phase.RETIMING:
            progress = trials.run_progress(run, list(run.tasks.defer("report", "progress")))
            if policy.judges(progress):
                jobs.enqueue(run, Job.Step.RETIME, needs_device=True)
            else:
                retime_alone(run)
            if policy.automatic_trials(run.options, progress):
                jobs.enqueue(run, Job.Step.COMPARE, needs_device=True)
        case Run.Phase.BUILDING:
            # An artifact is checked on a device if there is one, and waits for the kind that timed its tasks.
            on_device = bool(jobs.devices_for(run) or (run.pool and not run.without_device))
            jobs.enqueue(run, Job.Step.BUILD, needs_device=on_device)
    advance(run)


def retime_alone(run: Run) -> None:
    """A job for each task whose leaders are timed again. One with no task times them all inside the workload."""
    tasks = {task.kernel_hash: task for task in run.tasks.defer("report", "progress")}
    for key in policy.to_retime(trials.run_progress(run, list(tasks.values()))):
        jobs.enqueue(run, Job.Step.RETIME, needs_device=True, task=tasks[key])


def advance(run: Run) -> None:
    """Plan what follows from the jobs that are left, and call devices for it."""
    if run.phase == Run.Phase.TUNING:
        _plan_slices(run)
    if run.phase in (Run.Phase.TUNING, Run.Phase.RETIMING) and not run.jobs.exclude(step__in=Job.ASIDE).exists():
        enter(run, Run.Phase.RETIMING if run.phase == Run.Phase.TUNING else Run.Phase.BUILDING)
    else:
        jobs.wake_for(run)


def budget_columns(spent: float, minutes: float | None) -> dict[str, float | None]:
    """The limits of a run that has tuned for `spent` seconds, and may go on for `minutes`."""
    if not minutes:
        return {"seconds_budget": None, "search_seconds": None}
    return {"seconds_budget": spent + 60 * minutes, "search_seconds": spent + policy.search_seconds(60 * minutes)}


def seconds_left(run: Run) -> float:
    """For the search, or once that is over, for re-timing."""
    limit = run.search_seconds if run.phase == Run.Phase.TUNING else run.seconds_budget
    return float("inf") if limit is None else limit - run.seconds_spent


def _plan_slices(run: Run) -> None:
    slices = run.jobs.filter(step=Job.Step.TUNE)
    if seconds_left(run) <= 0:
        slices.filter(lease="").delete()
    promised = dict(slices.values_list("task_id", "payload"))
    # With no device yet, one slice waits in line so that the run starts when a node joins.
    room = max(1, len(jobs.devices_for(run))) - len(promised)
    if room <= 0:
        return
    tasks = list(run.tasks.defer("report", "progress"))
    busy = [task for task in tasks if task.pk in promised]
    left = (run.trial_budget or 0) - run.trial_count
    left -= sum(promised[task.pk].until - task.trial_count for task in busy)
    # With nothing left, a task that has no working schedule yet is still given trials.
    left = policy.affordable(left, seconds_left(run), run.trial_count, run.seconds_spent)
    allotted = pipeline.allot(trials.run_progress(run, tasks), left, [task.kernel_hash for task in busy])
    by_hash = {task.kernel_hash: task for task in tasks}
    for key, count in list(allotted.items())[:room]:
        # A slice names the count to reach, not a number to add, so one that is taken up again does not overspend.
        task = by_hash[key]
        jobs.enqueue(run, Job.Step.TUNE, needs_device=True, task=task, until=task.trial_count + count)


def restart(run: Run, phase: str) -> None:
    """Put a run that has ended, or that waits, back to work. Its errors were about the attempt before."""
    run.state, run.finished, run.error, run.revision = Run.State.QUEUED, None, "", run.revision + 1
    run.findings = tuple(found for found in run.findings if found.severity != "error")
    run.save(update_fields=["state", "finished", "error", "revision", "findings"])
    run.jobs.filter(step=Job.Step.KEEP).delete()
    enter(run, phase)


def end(run: Run, state: str) -> None:
    run.state, run.phase, run.finished = state, Run.Phase.DONE, timezone.now()
    run.save()
    pending = run.jobs.all()
    (pending.exclude(step=Job.Step.MEASURE) if state == Run.State.SUCCEEDED else pending).delete()
    if run.tasks.exists():
        jobs.enqueue(run, Job.Step.KEEP, needs_device=False)
        jobs.wake_for(run)
    if state != Run.State.CANCELLED:
        history.record(None, f"finished run {run.pk}: it {state}", run)
        history.email_run_ended(run)


def reject(run: Run, findings: Sequence[Finding]) -> None:
    """End a run because of errors in its workload. What reading it found is kept."""
    said = {(found.code, found.line) for found in findings}
    read = run.reading.findings if run.reading else ()
    run.findings = (*findings, *(found for found in read if (found.code, found.line) not in said))
    failures.file_findings(run)
    end(run, Run.State.FAILED)


def abort(run: Run, error: str, blame: str, node: str = "", text: str = "") -> None:
    """End a run for a cause that is not a finding. Its trials are kept, and it can be rebuilt or continued."""
    run.error = error
    failures.file_error(run, None, error, blame, node, text)
    end(run, Run.State.FAILED)
