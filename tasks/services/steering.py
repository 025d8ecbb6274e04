"""Changing a run that exists: stopping it, giving it more trials, and overriding what the search chose."""

from dataclasses import replace

from django.contrib.auth.models import User

from compiler import inspection
from compiler.options import MAX_MINUTES, MAX_TRIALS
from compiler.schedule import Schedule
from tasks import history, jobs, kernels, lifecycle, remembered, trials
from tasks.models import Job, Run, Task, Trial
from tasks.services.errors import Refused

MAX_WAITING_MEASUREMENTS = 50


def cancel(run: Run, user: User) -> None:
    """Stop a run and keep what was measured. A run that has already ended is left as it is."""
    with jobs.locked(run.pk) as run:
        if run.active:
            for task in run.tasks.filter(jobs__device__isnull=False).distinct():
                trials.refresh(run, task)
                remembered.remember(run, task)
            lifecycle.end(run, Run.State.CANCELLED)
            history.record(user, f"cancelled run {run.pk}", run)


def add_trials(run: Run, user: User, count: int | None = None, minutes: float | None = None) -> None:
    """Go on with the search for `count` more trials or `minutes` more minutes, whichever ends first, then build."""
    if not count and not minutes:
        raise Refused("Give a number of trials or of minutes.")
    if (count or 0) < 0 or not 0 <= (minutes or 0) <= MAX_MINUTES:
        raise Refused(f"Give a positive number of trials, or up to {MAX_MINUTES:,} minutes.")
    with jobs.locked(run.pk) as run:
        _require_ended(run)
        run.trial_budget = run.trial_count + count if count else MAX_TRIALS
        if not run.trial_count < run.trial_budget <= MAX_TRIALS:
            raise Refused(f"A run has at most {MAX_TRIALS:,} trials, and this one has had {run.trial_count:,}.")
        limits = lifecycle.budget_columns(run.seconds_spent, minutes)
        run.seconds_budget, run.search_seconds = limits["seconds_budget"], limits["search_seconds"]
        run.save(update_fields=["trial_budget", *limits])
        added = f"{count:,} trials" if count else f"{minutes:g} minutes"
        history.record(user, f"added {added} to run {run.pk}", run)
        lifecycle.restart(run, Run.Phase.TUNING)


def rebuild(run: Run, user: User) -> None:
    """Build again from the trials, pins and exclusions as they are now."""
    with jobs.locked(run.pk) as run:
        _require_ended(run)
        history.record(user, f"rebuilt run {run.pk}", run)
        lifecycle.restart(run, Run.Phase.BUILDING)


def measure(task: Task, user: User, schedule: Schedule) -> None:
    """Time one schedule. It appears as a trial; until then, as one of `task.jobs`."""
    _request(task, user, _checked(task, schedule), f"asked to measure an edited schedule of {task.name}")


def rerun(trial: Trial, user: User) -> None:
    _request(trial.task, user, trial.schedule, f"reran trial {trial.number} of {trial.task.name}")


def pin(task: Task, user: User, trial: Trial | None) -> None:
    """Have later builds use this trial's schedule whatever else was measured. None removes the pin."""
    if trial and trial.task_id != task.pk:
        raise Refused("That trial belongs to another task.")
    if trial and trial.ms is None:
        raise Refused(f"Trial {trial.number} failed, so it cannot be pinned.")
    with jobs.locked(task.run_id) as run:
        task.refresh_from_db()
        task.state = replace(task.state, pinned=trial.schedule if trial else None)
        trials.refresh(run, task)
        history.record(user, f"pinned trial {trial.number} of {task.name}" if trial else f"unpinned {task.name}", run)


def exclude(task: Task, user: User, family: str, excluded: bool = True) -> None:
    """Keep a family out of this task's search and builds, or with `excluded=False` let it back in."""
    families = task.info.families
    if family not in families:
        raise Refused(f"{task.name} has the families {', '.join(families)}.")
    with jobs.locked(task.run_id) as run:
        task.refresh_from_db()
        chosen = {*task.state.excluded, family} if excluded else {*task.state.excluded} - {family}
        if chosen >= set(families):
            raise Refused(f"{family} is the last family left for {task.name}.")
        if task.state.pinned and task.state.pinned.family in chosen:
            raise Refused(f"A {family} schedule is pinned. Unpin it first.")
        task.state = replace(task.state, excluded=tuple(sorted(chosen)), exhausted=False)
        trials.refresh(run, task)
        history.record(user, f"{'excluded' if excluded else 'allowed'} the {family} family for {task.name}", run)


def _require_ended(run: Run) -> None:
    if run.active:
        raise Refused("This run is still going. Wait for it to end, or cancel it.")
    if run.trial_budget is None:
        raise Refused("This run ended before it had anything to tune or build. Submit the workload again.")


def _checked(task: Task, schedule: Schedule) -> Schedule:
    result = inspection.inspect(kernels.load(task), task.run.placed_target, schedule)
    for finding in result.findings:
        if finding.severity == "error":
            raise Refused(f"This schedule cannot run: {finding.message}")
    return result.schedule


def _request(task: Task, user: User, schedule: Schedule, text: str) -> None:
    with jobs.locked(task.run_id) as run:
        if run.jobs.filter(step=Job.Step.MEASURE).count() >= MAX_WAITING_MEASUREMENTS:
            raise Refused(f"{MAX_WAITING_MEASUREMENTS} measurements are already waiting for a device.")
        jobs.enqueue(run, Job.Step.MEASURE, needs_device=True, task=task, schedule=schedule)
        history.record(user, text, run)
        jobs.wake_for(run)
