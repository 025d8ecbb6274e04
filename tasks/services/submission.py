"""Starting runs: from an upload, or from an earlier run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.files import File
from django.core.files.base import ContentFile
from django.db import transaction

from compiler import pipeline
from compiler.findings import Fix, UsageError, is_disk_full
from compiler.options import MAX_SAMPLES, OptionError, Options, parse, with_fix
from compiler.targets import Target
from compiler.targets.profiles import parse_target, target_kind
from tasks import files, history, jobs, lifecycle, queries
from tasks.models import Device, Project, Run, Version, Workload
from tasks.services.errors import Refused
from tasks.storable import one_line

MAX_TARGETS = 16
ANSWERS = ("shapes", "dims", "function", "args", "inputs", "outputs")


@dataclass(frozen=True)
class Attachments:
    """The files that `--schedules`, `--samples` and `--constant` name."""

    schedules: File | None = None
    samples: Sequence[File] = ()
    constants: Mapping[str, File] = field(default_factory=dict)

    def by_role(self) -> dict[str, File]:
        if len(self.samples) > MAX_SAMPLES:
            raise Refused(f"{len(self.samples)} files of samples are given; the limit is {MAX_SAMPLES}.")
        named = {"schedules": self.schedules, **{files.samples_role(n): file for n, file in enumerate(self.samples)}}
        named |= {files.CONSTANT + name: file for name, file in self.constants.items()}
        return {role: file for role, file in named.items() if file is not None}


def submit(
    project: Project,
    user: User | None,
    file: File,
    options: Options,
    *,
    targets: Sequence[str] = (),
    attachments: Attachments | None = None,
    name: str = "",
    interactive: bool = False,
) -> list[Run]:
    """Start one run for each of `targets`, or for `options.target`.

    The file becomes the next version of the workload called `name`, by default the file's own name. An `interactive`
    run waits for `answer` if a dimension or argument is missing; any other fails with a finding.
    """
    wanted = list(dict.fromkeys(targets)) or [options.target]
    if len(wanted) > MAX_TARGETS:
        raise Refused(f"One submission can go to {MAX_TARGETS} targets, not {len(wanted)}.")
    placements = [_placement(replace(options, target=target)) for target in wanted]
    with _stored(project, {"upload": file, **(attachments or Attachments()).by_role()}) as stored:
        upload, filename = stored.pop("upload"), _filename(file)
        workload, _ = Workload.objects.get_or_create(project=project, name=one_line(name, 200) or filename)
        version = _version(workload, user, filename, upload)
        keys = {role: attachment.key for role, attachment in stored.items()}
        return [_start(version, user, attachments=keys, interactive=interactive, **placed) for placed in placements]


def answer(run: Run, user: User, options: Options) -> Run:
    """Read a waiting run again with `options`. Runs that wait on the same file get the same answers."""
    placement = _placement(options, like=run)
    with jobs.locked(run.pk) as current:
        if current.phase != Run.Phase.ASKING:
            raise Refused("This run is no longer waiting for answers.")
        for column, value in placement.items():
            setattr(current, column, value)
        current.save()
        history.record(user, f"answered the questions of run {run.pk}", current)
        lifecycle.restart(current, Run.Phase.READING)
    answers = {name: getattr(options, name) for name in ANSWERS}
    for sibling in run.version.runs.filter(phase=Run.Phase.ASKING, created_by=run.created_by).exclude(pk=run.pk):
        with jobs.locked(sibling.pk) as other:
            alike = all(getattr(other.options, name) == getattr(run.options, name) for name in ANSWERS)
            if other.phase == Run.Phase.ASKING and alike:
                other.options = replace(other.options, **answers)
                other.save(update_fields=["options"])
                lifecycle.restart(other, Run.Phase.READING)
    return current


@transaction.atomic
def resubmit(run: Run, user: User, options: Options) -> Run:
    """A new run of the same files with other options: another target, a cut, another workload of a log."""
    placement = _placement(options, like=run)
    return _start(run.version, user, parent=run, attachments=run.attachments, interactive=True, **placement)


@transaction.atomic
def apply_fix(run: Run, user: User, fix: Fix) -> Run:
    """A new run of the same files with a fix's options. Given schedules do not outlast a change of whose are used."""
    try:
        options = parse(with_fix(run.options.to_strings(), fix))
    except (OptionError, ValueError) as error:
        raise Refused(str(error)) from None
    kept = {role: key for role, key in run.attachments.items() if role != "schedules" or "schedule" not in fix.options}
    return _start(run.version, user, parent=run, attachments=kept, interactive=True, **_placement(options, like=run))


def with_weights(run: Run, user: User, file: File | None = None, constants: Mapping[str, File] | None = None) -> Run:
    """A new run that builds another export of the model, or other constants, from this run's schedules."""
    if file is None and not constants:
        raise Refused("Give the model with its new weights, or new constants.")
    if run.trial_budget is None:
        raise Refused("This run has no schedules to build from.")
    placement = _placement(replace(run.options, trials=0, minutes=None), like=run)
    schedules = ContentFile(json.dumps(queries.schedules_file(run).to_json()).encode())
    given = Attachments(schedules, constants=constants or {}).by_role()
    with _stored(run.project, given if file is None else {"upload": file, **given}) as stored:
        version = run.version if file is None else _version(run.workload, user, _filename(file), stored.pop("upload"))
        keys = run.attachments | {role: attachment.key for role, attachment in stored.items()}
        return _start(version, user, parent=run, attachments=keys, interactive=True, **placement)


def _placement(options: Options, like: Run | None = None) -> dict[str, Any]:
    """The columns that say what a run is for. Besides the usual targets, a pool's name picks one kind of device."""
    pool = like.pool if like and options.target == like.options.target else ""
    name = like.target_name if like and pool else ""
    if device := Device.objects.filter(pool=options.target).first():
        options, pool, name = replace(options, target=device.kind), device.pool, device.name
    if len(options.target) > 300:
        raise Refused("A target has at most 300 characters.")
    try:
        profile = _profile(options)
    except UsageError as error:
        raise Refused(str(error)) from None
    return {
        "options": options,
        "target_text": options.target,
        "kind": target_kind(options.target),
        "pool": "" if profile and options.trials == 0 else pool,
        "target": profile,
        "target_name": profile.name[:200] if profile else name,
        **lifecycle.budget_columns(0, options.minutes),
    }


def _profile(options: Options) -> Target | None:
    """None for a target that stands for a node's device."""
    if parse_target(options.target, options.target_host)[0] is None:
        return None
    return pipeline.resolve_target(options)[0]


def _filename(file: File) -> str:
    """Safe as one part of a path on any worker, and still with its suffix, which tells formats apart."""
    name = re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", "_", re.split(r"[/\\]", file.name or "")[-1]).strip()
    if not name.strip("."):
        return "upload"
    if len(name.encode()) <= 200:
        return name
    suffix = PurePosixPath(name).suffix[:10]
    return name.encode()[:150].decode(errors="ignore") + suffix


@contextmanager
def _stored(project: Project, given: Mapping[str, File]) -> Iterator[dict[str, files.Stored]]:
    """Store files, then open a transaction. If anything fails, neither files nor rows remain."""
    size = sum(file.size for file in given.values())
    if size > settings.MAX_UPLOAD_BYTES:
        raise Refused(f"The upload has {size:,} bytes; the limit is {settings.MAX_UPLOAD_BYTES // 2**20:,} MB.")
    stored: dict[str, files.Stored] = {}
    try:
        for role, file in given.items():
            stored[role] = files.save(files.upload_folder(project.pk), file)
        with transaction.atomic():
            yield dict(stored)
    except Exception as error:
        files.delete(file.key for file in stored.values())
        if is_disk_full(error):
            raise Refused("The server's disk is full. Free some space, or delete old runs, and try again.") from error
        if isinstance(error, files.StorageError):
            raise Refused(f"{error}. Nothing was submitted.") from error
        raise


def _version(workload: Workload, user: User | None, filename: str, upload: files.Stored) -> Version:
    """The same bytes again are the same version."""
    Workload.objects.select_for_update(no_key=True).get(pk=workload.pk)
    latest = workload.versions.order_by("-number").first()
    if latest and (latest.sha256, latest.filename) == (upload.sha256, filename):
        transaction.on_commit(lambda: files.delete([upload.key]))
        return latest
    number = latest.number + 1 if latest else 1
    history.record(user, f"uploaded version {number} of {workload.name}", workload)
    return workload.versions.create(
        number=number, filename=filename, file_key=upload.key, size=upload.size, sha256=upload.sha256, created_by=user
    )


def _start(version: Version, user: User | None, **columns: Any) -> Run:
    workload = version.workload
    run = Run.objects.create(project=workload.project, workload=workload, version=version, created_by=user, **columns)
    history.record(user, f"started run {run.pk} for {run.target_text}", run)
    lifecycle.enter(run, Run.Phase.READING)
    return run
