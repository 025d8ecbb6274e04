"""The list of runs, and the tabs of one run."""

from collections import Counter
from typing import Any

from django.contrib import messages
from django.db.models import Q, QuerySet
from django.http import Http404, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render

from compiler.findings import USE_OUR_SCHEDULES, Code, Finding
from compiler.report import Report
from compiler.tune.progress import calls_at, first_size
from compiler.tune.sizes import total_ms
from tasks import figures, jobs, queries, questions, standing
from tasks.files import CONSTANT
from tasks.models import Run
from tasks.services import Refused, filing, promotion, removal
from webapp import access, charts, discussion, downloads, findings, listings, size_chart
from webapp.access import Request
from webapp.forms.runs import AnswersForm, WeightsForm
from webapp.views.common import PAGE_SIZE, page_of, seen

# Columns that grow with a model, and that no list shows.
BULKY = ("reading", "report", "findings", "start_findings", "progress", "attachments")
DOWNLOADS = {
    "schedules": downloads.schedules,
    "trials": downloads.trials_csv,
    "upload": lambda run: downloads.upload(run.version),
}


def for_table(runs: QuerySet[Run]) -> QuerySet[Run]:
    related = runs.select_related("workload", "version", "project", "created_by", "artifact")
    return related.defer(*BULKY, "artifact__manifest").order_by("-pk")


def index(request: Request) -> HttpResponse:
    projects = list(access.projects(request))
    chosen = [project for project in projects if request.GET.get("project", "") in ("", project.slug)]
    runs = Run.objects.filter(project__in=chosen)
    if state := request.GET.get("state"):
        runs = runs.filter(state=state)
    if words := request.GET.get("q", "").strip()[:200]:
        runs = runs.filter(
            Q(workload__name__icontains=words) | Q(target_text__icontains=words) | Q(target_name__icontains=words)
        )
    page = page_of(request, for_table(runs))
    standing.attach(page)
    context = {
        "page": page,
        "projects": projects,
        "states": Run.State.values,
        "filtered": any(request.GET.get(name) for name in ("project", "state", "q")),
        "live": any(run.active for run in page),
    }
    return render(request, "runs/list_table.html" if request.htmx else "runs/list.html", context)


def frame(run: Run) -> dict[str, Any]:
    """What the heading and the tabs need."""
    causes = run.occurrences.values("failure").distinct().count()
    return _heading(run) | {"fixable": run, "causes": causes}


def _heading(run: Run) -> dict[str, Any]:
    now = standing.of(run)
    return {"run": run, "standing": now, "live": run.active and now.status is not standing.Status.ASKING}


def heading(request: Request, pk: int) -> HttpResponse:
    """What keeps a tab up to date when its own content is too large to poll, or holds a draft."""
    return render(request, "runs/heading_live.html", _heading(access.run(request, pk)))


def _task_rows(run: Run) -> list[Any]:
    """Tasks with their share of the time at their size. Once the rows hold still, the largest of each comes first."""
    tasks: list[Any] = list(run.tasks.defer("state", "schedule", "progress", "built"))
    busy = set(run.jobs.exclude(lease="").values_list("task_id", flat=True))
    for task, report in zip(tasks, queries.task_reports(run, tasks)):
        task.busy, task.share, task.profiled_ms = task.pk in busy, report.share, report.profiled_ms
        task.compute_type, task.why_floats = report.compute_type, report.why_floats
        task.size = first_size(report)
        task.calls = calls_at(report, task.size)
        task.size_text = run.sizes[task.size].serves if len(run.sizes) > 1 and report.calls else ""
    return sorted(tasks, key=lambda task: (task.size, 0 if run.active else -(task.share or 0)))


def _findings(run: Run, tasks: list[Any]) -> list[tuple[Finding, findings.Links]]:
    # The form of questions and the notice of an artifact that never ran say these already.
    told = (Code.AMBIGUOUS, Code.UNBOUND_DIMENSION) if run.phase == Run.Phase.ASKING else (Code.NEVER_RUN,)
    untold = [finding for finding in run.findings if finding.code not in told]
    return findings.of_run(run, untold, {task.name: task.pk for task in tasks})


def _counterpart(run: Run) -> Run | None:
    """Beside the file's own schedule, Tuneyard's best for the same upload on the same device."""
    alike = run.version.runs.filter(target_key=run.target_key, pool=run.pool, best_ms__isnull=False)
    stored = run.options.to_json()
    same = {f"options__{name}": stored[name] for name in ("dims", "shapes", "args", "function") if stored[name]}
    return alike.filter(options__schedule="auto", **same).defer(*BULKY).order_by("best_ms").first()


def typed_answers_key(run: Run) -> str:
    """Where the session keeps answers that were refused, until the page that follows shows them with their errors."""
    return f"answers-{run.pk}-{run.revision}"


def overview(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    tasks, asking, own = _task_rows(run), run.phase == Run.Phase.ASKING, run.options.schedule == "own"
    counterpart = _counterpart(run) if own else None
    shown, at_first_size = _findings(run, tasks), [task for task in tasks if task.size == 0]
    charted = figures.of_search(run).charted
    has_button = any(finding.fix == USE_OUR_SCHEDULES for finding in run.findings)
    context = frame(run) | {
        "answers": AnswersForm(run, request.session.pop(typed_answers_key(run), None)) if asking else None,
        "doubt": (doubt := questions.doubt(run)),
        "free_name": filing.free_name(run.workload) if doubt else "",
        "figures": figures.of(run),
        "search": figures.of_search(run),
        "tasks": tasks,
        "findings": shown,
        "findings_first": any(found.severity != "note" for found, _ in shown),
        "has_device": not run.active and bool(jobs.devices_for(run)),
        "chart": charts.trial_chart(
            run.progress, run.trial_count, charted.default_ms if charted.ranges else run.default_ms
        ),
        "size_charts": size_chart.draw(run.report.curve) if run.report and run.report.ok and not run.active else [],
        "pruned": dict(sum((Counter(task.report.pruned) for task in tasks), Counter())),
        "has_types": any(task.compute_type for task in tasks),
        "fallbacks": sum(task.origin == "fallback" for task in tasks),
        "estimate_ms": sum(task.calls * task.info.estimate_ms for task in at_first_size) or None,
        # Until a task has been timed on its own, the artifact's profile stands in for estimates.
        "profiled_ms": None if run.trial_count else total_ms((task.calls, task.profiled_ms) for task in at_first_size),
        "comparisons": run.report.comparisons if run.report and not run.active else None,
        "offer_ours": own and not (run.active or counterpart or has_button),
        "counterpart": counterpart,
    }
    return render(request, "runs/overview.html", context)


def source(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    text = listings.read_text(run)
    context = frame(run) | {
        "listing": listings.script_listing(text, run.findings) if text else None,
        "options": run.options.to_strings(),
        "attached": [role.replace(CONSTANT, "constant ") for role in run.attachments],
    }
    return render(request, "runs/source.html", context)


def failures(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    groups = run.occurrences.select_related("failure", "task").order_by("-count", "pk")
    pruned = [task for task in run.tasks.only("name", "info", "report", "run") if task.report.pruned]
    return render(request, "runs/failures.html", frame(run) | {"page": page_of(request, groups), "pruned": pruned})


def build(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    # After a rebuild that failed, the report is of that attempt, and not of the artifact that is shown here.
    report = run.report if run.report and (run.report.ok or not run.artifact) else Report()
    proposal = promotion.propose(run) if run.artifact else None
    memory = report.memory
    blocks = [(b.name, b.offset, b.bytes, b.first, b.last) for b in memory.blocks] if memory else []
    context = frame(run) | {
        "comparisons": report.comparisons,
        "figures": figures.of_build(run.artifact) if run.artifact else None,
        "ranges": run.artifact.manifest.get("ranges", {}).items() if run.artifact else (),
        "memory": memory,
        "unshared_bytes": sum(size for _, _, size, _, _ in blocks),
        "chart": charts.memory_chart(blocks),
        "proposal": proposal,
        "promoted": proposal and proposal.current and proposal.current.artifact_id == run.artifact_id,
        "weights": WeightsForm(run=run),
    }
    return render(request, "runs/build.html", context)


def activity(request: Request, pk: int) -> HttpResponse:
    run = access.run(request, pk)
    anchor = request.GET.get("finding")
    context = frame(run) | {
        "comments": discussion.latest(run.comments.all()),
        "about": next((found for found in run.findings if discussion.finding_anchor(found) == anchor), None),
        "events": run.events.select_related("actor").order_by("-pk")[:PAGE_SIZE],
        "deletion": removal.consequences(run),
    }
    return render(request, "runs/activity.html", context)


def download(request: Request, pk: int, what: str) -> HttpResponseBase:
    run = access.run(request, pk)
    if what not in (*DOWNLOADS, "artifact"):
        raise Http404
    try:
        return downloads.latest_artifact(run, seen(request)) if what == "artifact" else DOWNLOADS[what](run)
    except Refused as refusal:
        messages.error(request, str(refusal))
        return redirect("run", pk)
