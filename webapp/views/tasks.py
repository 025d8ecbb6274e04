"""A task with its trials and failures, one trial, and the overrides of what the search chose."""

import shlex
from contextlib import suppress
from typing import Any

from django.db.models import F
from django.db.models.functions import Mod
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from compiler.findings import UsageError
from compiler.report import TaskReport
from compiler.schedule import Schedule
from compiler.tune.records import UNPAID
from tasks import kept_code, queries, services, standing
from tasks.models import Job, Role, Task
from tasks.services import steering
from webapp import access, charts, downloads
from webapp.access import Request
from webapp.views.common import outcome, page_of, seen, whole

# Fewer operations or a warm cache can beat the ceiling by a little, and Winograd's method by a lot.
BEYOND_CEILING = 1.5
ORDERS = {"fastest": (F("ms").asc(nulls_last=True), "number"), "latest": ("-number",)}


def as_built(task: Task) -> TaskReport | None:
    """The task's part of the latest build's report, with the family, knobs and checks of what was built."""
    report = task.run.report
    return next((row for row in report.tasks if row.key == task.kernel_hash), None) if report else None


def was_built(built: TaskReport, schedule: Schedule) -> bool:
    return (built.family, built.knobs) == (schedule.family, schedule.knobs)


def frame(task: Task) -> dict[str, Any]:
    """What the heading and the tabs need."""
    run = task.run
    built = as_built(task)
    profiled_ms = built.profiled_ms if built and task.is_built and not run.active else None
    return {
        "task": task,
        "run": run,
        "standing": standing.of(run),
        "fixable": run,
        "causes": task.occurrences.count(),
        "profiled_ms": profiled_ms,
        "time_ms": task.best_ms or profiled_ms,
    }


def _estimate_ms(task: Task) -> float | None:
    """Of the schedule in use."""
    if task.schedule == task.info.default:
        return task.info.estimate_ms
    timed = task.trials.filter(ms=task.best_ms).values_list("schedule", "details") if task.best_ms else []
    for schedule, details in timed:
        if schedule == task.schedule:
            return details.get("estimate_ms")
    with suppress(UsageError):
        return None if task.run.active else kept_code.inspection(task, task.schedule).estimate_ms
    return None


def _chart(task: Task) -> charts.TrialChart | None:
    """Single trials are sampled in the database, so the page does not slow as they grow."""
    stride = task.last_number // charts.MOST_DOTS + 1
    sample = task.trials.alias(rest=Mod("number", stride)).filter(rest=0) if stride > 1 else task.trials.all()
    rows = sample.exclude(purpose__in=UNPAID).order_by("number").values_list("number", "ms")
    # Re-timings are numbered too, so numbers can run past the count that the curve is drawn against.
    measured = [(min(number, task.trial_count), ms) for number, ms in rows]
    return charts.trial_chart(task.progress, task.trial_count, task.default_ms, measured)


def task(request: Request, pk: int) -> HttpResponse:
    found = access.task(request, pk)
    measuring = list(found.jobs.filter(step=Job.Step.MEASURE).order_by("pk").values_list("pk", flat=True))
    order = request.GET["order"] if request.GET.get("order") in ORDERS else "fastest"
    context = frame(found) | {
        "page": page_of(request, found.trials.defer("error", "details").order_by(*ORDERS[order])),
        "order": order,
        "report": queries.task_reports(found.run, [found])[0],
        "chart": _chart(found),
        "measuring": measuring,
        "estimate_ms": _estimate_ms(found),
        "disturbed": (found.report.ceiling_share or 0) > BEYOND_CEILING and found.family != "winograd",
        "live": found.run.active or measuring,
    }
    return render(request, "tasks/task_live.html" if request.htmx else "tasks/task.html", context)


def failures(request: Request, pk: int) -> HttpResponse:
    found = access.task(request, pk)
    context = frame(found) | {
        "groups": found.occurrences.select_related("failure", "task").order_by("-count", "pk"),
        "page": page_of(request, found.trials.filter(ms=None).defer("error", "details").order_by("number")),
    }
    return render(request, "tasks/failures.html", context)


def trial(request: Request, pk: int, number: int) -> HttpResponse:
    found = access.trial(request, pk, number)
    command = shlex.join(["tuneyard", "replay", f"trial-{number}.json", found.task.run.version.filename])
    return render(request, "tasks/trial.html", frame(found.task) | {"trial": found, "command": command})


def reproducer(request: Request, pk: int, number: int) -> HttpResponseBase:
    return downloads.reproducer(access.trial(request, pk, number))


@require_POST
def rerun(request: Request, pk: int, number: int) -> HttpResponse:
    found = access.trial(request, pk, number, Role.MEMBER)
    with outcome(request):
        services.rerun(found, request.user)
    return to_latest_trials(pk)


@require_POST
def cancel_measurements(request: Request, pk: int) -> HttpResponse:
    found = access.task(request, pk, Role.MEMBER)
    with outcome(request):
        steering.cancel_measurements(found, request.user, whole(request.POST, "seen"))
    return redirect("task", pk)


def to_latest_trials(pk: int) -> HttpResponse:
    response = redirect("task", pk)
    response["Location"] += "?order=latest"
    return response


@require_POST
def pin(request: Request, pk: int, number: int) -> HttpResponse:
    found = access.trial(request, pk, number, Role.MEMBER)
    with outcome(request, f"Trial {number} is pinned: builds use its schedule whatever else is measured."):
        services.pin(found.task, request.user, found, seen(request))
    return redirect("task", pk)


@require_POST
def unpin(request: Request, pk: int) -> HttpResponse:
    found = access.task(request, pk, Role.MEMBER)
    with outcome(request):
        services.pin(found, request.user, None, seen(request))
    return redirect("task", pk)


@require_POST
def exclude(request: Request, pk: int) -> HttpResponse:
    found = access.task(request, pk, Role.MEMBER)
    with outcome(request):
        services.exclude(found, request.user, request.POST.get("family", ""), "allow" not in request.POST)
    return redirect("task", pk)
