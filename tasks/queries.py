"""What pages and the API ask about work. Only downloads read a run's trials, so pages do not slow as those grow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from django.conf import settings
from django.utils.text import slugify

from compiler import pipeline
from compiler.report import Report, TaskReport
from compiler.targets.profiles import parse_target
from compiler.tune.progress import with_shares
from compiler.tune.schedules_file import Reproducer, SchedulesFile
from tasks import files, jobs, trials
from tasks.models import Anatomy, Device, Job, Promotion, Run, Task, Trial, Workload
from tasks.models.fleet import online_since


@dataclass(frozen=True)
class Offer:
    """Interchangeable devices that are ready for work. `value` is the target to submit for them."""

    value: str
    kind: str
    name: str
    devices: int


def offered_targets() -> list[Offer]:
    pools: dict[str, list[Device]] = {}
    for device in jobs.ready_devices().order_by("kind", "name"):
        pools.setdefault(device.pool, []).append(device)
    kinds = [first.kind for first, *_ in pools.values()]
    return [
        Offer(first.kind if kinds.count(first.kind) == 1 else pool, first.kind, first.name, 1 + len(others))
        for pool, (first, *others) in pools.items()
    ]


def task_reports(run: Run, rows: Sequence[Task]) -> tuple[TaskReport, ...]:
    """One for each row, in order. Once the run has ended, with what its build found."""
    built = {task.key: task for task in run.report.tasks} if run.report and not run.active else {}
    tasks = []
    for row in rows:
        task = replace(row.report, trials=row.trial_count, failed=row.failed_count, checks=())
        if as_built := built.get(row.kernel_hash):
            task = replace(task, checks=as_built.checks, profiled_ms=as_built.profiled_ms)
        tasks.append(task)
    return with_shares(tasks)


def report(run: Run) -> Report:
    """The report that `tuneyard tune --json` prints, as far as the run has come."""
    built = run.report if run.report and not run.active else Report()
    if not run.active and (anatomy := Anatomy.objects.filter(run=run).defer("nodes").first()):
        built = replace(built, profile=anatomy.profile, tensors=anatomy.tensors)
    tasks = task_reports(run, list(run.tasks.defer("state", "schedule", "progress", "info")))
    return replace(built, tasks_ms=run.best_ms, tasks=tasks, findings=run.findings)


def waiting_reason(run: Run) -> str | None:
    """Why the run's next job cannot start, if it is not just a matter of taking turns."""
    if run.phase == Run.Phase.ASKING:
        return "It waits for answers to the questions on its page."
    if run.active and not settings.SHARED and files.data_disk_is_full():
        return "The server's disk is full. Free some space and the run goes on; no saved trial is lost."
    pending = list(run.jobs.exclude(step=Job.Step.KEEP).values_list("lease", "needs_device"))
    if not pending or any(lease for lease, _ in pending):
        return None
    any_will_do = not all(needs_device for _, needs_device in pending)
    online = Device.objects.filter(last_seen__gte=online_since()).select_related("node")
    suitable = [device for device in online if any_will_do or jobs.matches(run, device)]
    if any(device.status == "ready" for device in suitable):
        return None
    for device in suitable:
        if device.problem:
            return f"{device} failed its self-test and takes no work until it is repaired: {device.problem}"
    if suitable:
        return f"{suitable[0].node.name} could run it but is draining. It starts when a matching node takes work."
    if any_will_do:
        return "No worker is attached. It starts when one joins: run `tuneyard worker`."
    causes = {device.node.name: device.node.missing[run.kind] for device in online if run.kind in device.node.missing}
    return " ".join(
        [
            f"No attached node has a device that matches {run.target_name or run.target_text}.",
            "It starts when one joins. To build without a device, submit it for a profile with 0 trials.",
            *(f"On {node}: {cause}" for node, cause in list(causes.items())[:3]),
        ]
    )


def schedules_file(run: Run) -> SchedulesFile:
    """What a build would use now. The run must have tasks."""
    return SchedulesFile.of(trials.progress(run.tasks.all()), run.placed_target)


def reproducer(trial: Trial) -> Reproducer:
    """A file for `tuneyard replay`."""
    task = trial.task
    record = trials.to_record({column: getattr(trial, column) for column in trials.WHOLE})
    return pipeline.reproducer(task.info, record, task.run.options, task.run.placed_target)


def target_slug(run: Run) -> str:
    """Names a run's target in a stable URL. A node's device goes by its model, since `cuda` can mean several."""
    on_device = parse_target(run.target_text)[0] is None
    return slugify(f"{run.kind} {run.target_name}" if on_device else run.target_text.replace("=", " "))[:120]


def current_promotion(workload: Workload, target: str) -> Promotion | None:
    standing = workload.promotions.filter(target=target, rolled_back=None)
    return standing.select_related("artifact").order_by("-pk").first()
