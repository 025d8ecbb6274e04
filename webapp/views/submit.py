"""The new-run page, and the preview that reads a script while it is being written."""

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import transaction
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from compiler import pipeline
from compiler.findings import NodeFault, UsageError
from compiler.options import SPECS, Options
from compiler.targets.profiles import parse_target, runs_on, target_kind
from tasks import jobs, queries, services
from tasks.files import CONSTANT, is_samples
from tasks.models import Role, Run
from tasks.services import Refused
from webapp import access, listings
from webapp.access import Request
from webapp.forms.runs import NewRunForm
from webapp.views.common import render_unstored, whole

EXAMPLE_FOLDERS = {"definitions": "Definitions", "schedules": "Hand-written schedules"}


def _examples() -> dict[str, dict[str, Path]]:
    return {
        label: {path.stem: path for path in sorted(Path(settings.EXAMPLES_DIR, folder).glob("*.py"))}
        for folder, label in EXAMPLE_FOLDERS.items()
    }


def _earlier(request: Request) -> Run | None:
    pk = whole(request.GET, "from")
    return None if pk is None else access.run(request, pk, Role.MEMBER)


def _gpu_for(example: str) -> dict[str, str]:
    """An example that binds GPU threads should show its point even on a site that has no GPU."""
    gpus = [offer.value for offer in queries.offered_targets() if offer.kind == "cuda"]
    return {"target": [*gpus, "t4"][0]} if "thread_axis" in example else {}


def _initial(request: Request, earlier: Run | None) -> dict[str, Any]:
    """From an earlier run, then an example, then the link's own fields."""
    initial: dict[str, Any] = {}
    if earlier:
        initial = {"project": earlier.project.slug, "name": earlier.workload.name, "keep": True}
        initial |= earlier.options.to_strings()
        if script := listings.script(earlier.version):
            initial |= {"source": script, "filename": earlier.version.filename}
    for examples in _examples().values():
        if path := examples.get(request.GET.get("example", "")):
            initial |= {"source": path.read_text(encoding="utf-8"), "filename": path.name}
            if path.parent.name == "schedules":
                initial |= {"schedule": "own"} | _gpu_for(initial["source"])
    names = ("source", "filename", "project", *(spec.name for spec in SPECS))
    return initial | {name: request.GET[name] for name in names if name in request.GET}


def _has_device(target: str) -> bool:
    devices = list(jobs.ready_devices())
    if any(target in (device.kind, device.pool) for device in devices):
        return True
    profile = parse_target(target)[0]
    if profile is None:
        return any(device.kind == target_kind(target) for device in devices)
    return any(runs_on(profile, device.target) for device in devices)


def _submit(request: Request, form: NewRunForm, options: Options) -> Run:
    data, earlier, upload = form.cleaned_data, form.earlier, form.upload()
    kept = earlier.attachments if earlier and data["keep"] else {}
    if earlier and upload is None:
        unchanged = (data["project"], data["name"], kept) == (
            earlier.project,
            earlier.workload.name,
            earlier.attachments,
        )
        if unchanged and not request.FILES:
            return services.resubmit(earlier, request.user, options)
    with ExitStack() as opened:

        def stored(key: str, name: str) -> File:
            return File(opened.enter_context(default_storage.open(key)), name)

        if upload is None:
            assert earlier is not None
            upload = stored(earlier.version.file_key, earlier.version.filename)
        old = {role: stored(key, role) for role, key in kept.items()}
        constants = {role.removeprefix(CONSTANT): file for role, file in old.items() if role.startswith(CONSTANT)}
        attachments = services.Attachments(
            data["schedules"] or old.get("schedules"),
            data["samples"] or [file for role, file in sorted(old.items()) if is_samples(role)],
            constants | data["constants"],
        )
        [run] = services.submit(
            data["project"], request.user, upload, options, attachments=attachments, name=data["name"], interactive=True
        )
    return run


def _start(request: Request, form: NewRunForm) -> HttpResponse:
    first, *others = (replace(form.options, target=target) for target in form.cleaned_data["all_targets"])
    run = _submit(request, form, first)
    if not others:
        return redirect("run", run.pk)
    try:
        with transaction.atomic():
            for options in others:
                services.resubmit(run, request.user, options)
    except Refused as refusal:
        messages.error(request, f"Only the run for {first.target} started. {refusal}")
    else:
        messages.success(request, f"Started {1 + len(others)} runs, one for each target.")
    return redirect("workload", run.workload_id)


def new_run(request: Request) -> HttpResponse:
    earlier, projects = _earlier(request), access.projects(request, Role.MEMBER)
    initial = {} if request.method == "POST" else _initial(request, earlier)
    if request.method == "POST":
        form = NewRunForm(request.POST, request.FILES, projects=projects, earlier=earlier)
        if form.is_valid():
            try:
                return _start(request, form)
            except Refused as refusal:
                form.add_error(None, str(refusal))
    else:
        form = NewRunForm(projects=projects, earlier=earlier, initial=dict(initial))
    context = {
        "form": form,
        "earlier": earlier,
        "examples": _examples(),
        "has_project": projects.exists(),
        # A form that comes back, or starts from a run, has settings that a script's suggestions must not replace.
        "settled": form.is_bound or "target" in initial,
    }
    return render(request, "runs/new.html", context)


@require_POST
def preview(request: Request) -> HttpResponse:
    """What reading the form's script gives. It is read as a worker would, in a capped child, and nothing is kept."""
    projects = access.projects(request, Role.MEMBER)
    form = NewRunForm(request.POST, request.FILES, projects=projects, earlier=None)
    form.is_valid()
    upload = form.upload()
    if upload is None or upload.size > listings.LARGEST_SCRIPT or not projects.exists():
        return HttpResponse()
    with tempfile.TemporaryDirectory(dir=settings.SCRATCH_DIR) as folder:
        path = Path(folder, "upload" + Path(upload.name or "").suffix[:10])
        path.write_bytes(b"".join(upload.chunks()))
        try:
            reading = pipeline.read(path, form.options)
        except NodeFault as fault:
            return render(request, "runs/preview.html", {"problem": str(fault)})
    context: dict[str, Any] = {
        "reading": reading,
        "findings": listings.by_severity(reading.findings),
        "typed": form.options.to_strings(),
        "trials": reading.suggested.get("trials"),
    }
    if target := str(reading.suggested.get("target", "")):
        with suppress(UsageError):
            profile = parse_target(target)[0]
            context |= {"target": target if profile else target_kind(target), "attached": _has_device(target)}
    return render_unstored(request, "runs/preview.html", context)
