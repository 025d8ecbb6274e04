"""The IR explorer: every form of one schedule, its verification report, edits to it, and the diff of two."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import Http404, HttpResponse
from django.shortcuts import redirect
from django.utils.http import urlencode
from django.views.decorators.http import require_POST

from compiler import pipeline
from compiler.findings import Finding, UsageError, errors
from compiler.inspection import Inspection, Line, inspect
from compiler.schedule import Schedule
from compiler.targets import Target
from compiler.targets.profiles import PROFILES
from compiler.verify import Check
from tasks import kept_code, kernels, services
from tasks.models import Role, Task, Trial
from tasks.services import Refused
from tasks.storable import storable
from webapp import access, discussion, listings
from webapp.access import Request
from webapp.findings import Links
from webapp.forms import knobs
from webapp.views import tasks
from webapp.views.common import outcome, render_unstored, whole, wholes

FORMS = {"kernel": "Fused kernel", "ir": "Loop IR", "source": "Generated source", "assembly": "Assembly"}


@dataclass(frozen=True)
class Subject:
    """What an address asks for: a trial's schedule or the one in use, perhaps edited or for another target."""

    trial: Trial | None
    base: Schedule
    target: Target
    inspection: Inspection
    followed: dict[str, Any]  # knobs that moved to go with the one that was changed

    @property
    def edited(self) -> bool:
        return not self.inspection.schedule.extends(self.base)


def _current_trial(task: Task) -> Trial | None:
    timed = task.trials.filter(ms=task.best_ms).defer("error", "details") if task.best_ms else ()
    return next((trial for trial in timed if trial.schedule == task.schedule), None)


def _subject(request: Request, task: Task, assemble: bool) -> Subject:
    """Raises UsageError for a target that is none, or a kernel that this version no longer makes."""
    number = whole(request.GET, "trial")
    trial = access.trial(request, task.pk, number) if number else None
    base, run, edited = trial.schedule if trial else task.schedule, task.run, bool(request.GET.get("family"))
    target = run.placed_target
    if text := request.GET.get("target"):
        target, _ = pipeline.resolve_target(replace(run.options, target=text[:300], target_host=None))
    elif not edited:
        return Subject(trial, base, target, kept_code.inspection(task, base, assemble), {})
    loaded, followed = kernels.load(task), {}
    schedule = knobs.read(request.GET, base, target.kind) if edited else base if target.kind == run.kind else None
    if edited and schedule and (changed := request.GET.get("changed")):
        asked, schedule = schedule, knobs.fitted(schedule, changed, loaded.kernel, target)
        followed = {name: value for name, value in schedule.knobs.items() if asked.knobs.get(name) != value}
    return Subject(trial, base, target, inspect(loaded, target, schedule, assemble=assemble), followed)


def _language(form: str, inspection: Inspection) -> str:
    if form == "assembly":
        return "ptx" if inspection.language == "cuda" else "asm"
    return inspection.language if form == "source" else "python"


def _lines(form: str, inspection: Inspection) -> Sequence[Line]:
    return getattr(inspection, form)


def _panes(request: Request, task: Task, subject: Subject, findings: list[Finding]) -> dict[str, Any]:
    """The loop IR, and the form that is shown beside it."""
    inspection, script = subject.inspection, listings.read_text(task.run)
    beside = {"definition": "Definition"} if script else {}
    beside |= {"kernel": FORMS["kernel"], "source": FORMS["source"]}
    if subject.target.kind != "opencl":
        beside["assembly"] = "PTX" if subject.target.kind == "cuda" else "Assembly"
    view = request.GET["view"] if request.GET.get("view") in beside else next(iter(beside))
    if script and view == "definition":
        companion = listings.script_listing(script, findings)
    else:
        companion = listings.listing(view, _lines(view, inspection), _language(view, inspection))
    # Lines of an edit or of another target's code have no lasting address to hang a comment on.
    lasting = not subject.edited and not request.GET.get("target")
    ir = listings.listing(
        "ir",
        inspection.ir,
        "python",
        listings.by_line(findings, "ir_line"),
        discussion.on_lines(task, subject.base) if lasting else None,
        discuss=lasting and request.membership.allows(Role.MEMBER),
    )
    regenerated = lasting and inspection.compiler != task.info.compiler
    panes = {"ir": ir, "companion": companion, "view": view, "beside": beside}
    return panes | {"lasting": lasting, "regenerated": regenerated}


def _checks(task: Task, subject: Subject) -> list[Check]:
    """The build has assembled its schedule and verified it at length, so it decides more than a quick look does."""
    checks, built = subject.inspection.checks, tasks.as_built(task)
    if built and tasks.was_built(built, subject.inspection.schedule) and subject.target.key == task.run.target_key:
        thorough = {check.name: check for check in built.checks}
        checks = tuple(thorough.get(c.name, c) if c.status == "undecided" else c for c in checks)
    return sorted(checks, key=lambda check: check.status == "skipped")


def _failure(task: Task, subject: Subject) -> Trial | None:
    """The trial on show if it failed; with none on show, the schedule's latest trial if that did."""
    if subject.edited or subject.target.key != task.run.target_key:
        return None
    trial = subject.trial or next(
        (one for one in task.trials.defer("error", "details").order_by("-number") if one.schedule == subject.base), None
    )
    return trial if trial and trial.ms is None else None


def explore(request: Request, pk: int) -> HttpResponse:
    task = access.task(request, pk)
    if "trial" not in request.GET and not request.htmx and (trial := _current_trial(task)):
        # The best schedule can change, and a link to one of its lines must not.
        return redirect(f"{request.path}?trial={trial.number}&{request.GET.urlencode()}".rstrip("&"))
    template = "tasks/explorer_live.html" if request.htmx else "tasks/explorer.html"
    try:
        subject = _subject(request, task, assemble=request.GET.get("view") == "assembly")
    except UsageError as error:
        return render_unstored(request, template, tasks.frame(task) | {"problem": str(error)})
    inspection, schedule = subject.inspection, subject.inspection.schedule
    findings = listings.by_severity(inspection.findings)
    kept = {name: request.GET[name] for name in ("trial", "target", "view", "wide") if request.GET.get(name)}
    checks = _checks(task, subject)
    context = {
        "subject": subject,
        "schedule": schedule,
        "findings": [(found, Links(ir_url=f"#ir-{found.ir_line}" if found.ir_line else "")) for found in findings],
        "blocked": bool(errors(findings)),
        "failed": _failure(task, subject),
        "checks": checks,
        "statuses": Counter(check.status for check in checks),
        "families": list(dict.fromkeys([*inspection.choices, schedule.family])),
        "knobs": knobs.controls(schedule, inspection.choices.get(schedule.family, {}), subject.base),
        "fields": knobs.as_fields(schedule),
        "profiles": PROFILES,
        "reset_query": urlencode({name: value for name, value in kept.items() if name != "target"}),
        "nearest_query": inspection.nearest and urlencode(kept | knobs.as_fields(inspection.nearest)),
    }
    return render_unstored(request, template, tasks.frame(task) | context | _panes(request, task, subject, findings))


def plain(request: Request, pk: int, form: str) -> HttpResponse:
    task = access.task(request, pk)
    if form not in FORMS:
        raise Http404
    try:
        lines = _lines(form, _subject(request, task, assemble=form == "assembly").inspection)
    except UsageError as error:
        raise BadRequest(str(error)) from None
    return HttpResponse(storable("".join(line.text + "\n" for line in lines)), content_type="text/plain; charset=utf-8")


@require_POST
def measure(request: Request, pk: int) -> HttpResponse:
    task = access.task(request, pk, Role.MEMBER)
    with outcome(request):
        if request.POST.get("target"):
            raise Refused("A schedule for another target cannot be measured in this run. Start a run for that target.")
        try:
            edit = knobs.read(request.POST, task.schedule, task.run.kind) if request.POST.get("family") else None
            if (asked := edit) and (changed := request.POST.get("changed")):
                edit = knobs.fitted(asked, changed, kernels.load(task).kernel, task.run.placed_target)
                if moved := [f"{name}={value}" for name, value in edit.knobs.items() if asked.knobs.get(name) != value]:
                    messages.info(request, f"To go with your change, other knobs moved: {', '.join(moved)}.")
            services.measure(task, request.user, edit or task.info.default)
        except UsageError as error:
            raise Refused(str(error)) from None
    return tasks.to_latest_trials(pk)


def _pair(request: Request, task: Task) -> list[Trial]:
    """The trials that were ticked. One alone is set against the schedule in use."""
    chosen = [access.trial(request, task.pk, number) for number in wholes(request.GET, "trial")[:3]]
    if len(chosen) == 1 and (current := _current_trial(task)):
        return [current, *chosen]
    return chosen


def diff(request: Request, pk: int) -> HttpResponse:
    task = access.task(request, pk)
    pair = _pair(request, task)
    if len(pair) != 2:
        messages.error(request, "Tick two trials to compare them.")
        return redirect("task", pk)
    view = request.GET["view"] if request.GET.get("view") in ("source", "assembly") else "ir"
    try:
        old, new = (kept_code.inspection(task, trial.schedule, assemble=view == "assembly") for trial in pair)
    except UsageError as error:
        raise BadRequest(str(error)) from None
    settings = [{"family": trial.family, **trial.schedule.knobs} for trial in pair]
    context = {
        "pair": pair,
        "view": view,
        "views": {name: label for name, label in FORMS.items() if name != "kernel"},
        "knobs": [(name, settings[0].get(name), settings[1].get(name)) for name in settings[0] | settings[1]],
        "listing": listings.difference(_lines(view, old), _lines(view, new), _language(view, new)),
    }
    return render_unstored(request, "tasks/diff.html", tasks.frame(task) | context)
