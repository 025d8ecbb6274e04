"""schedules.json: written from stored rows, and checked against workload, target and version when it comes back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from compiler import __version__
from compiler import schedule as schedules
from compiler.findings import Code, Finding, Rejected, finding
from compiler.targets import Target
from compiler.tune import space
from compiler.tune.progress import Progress
from compiler.tune.records import Json, TaskState
from compiler.tune.task import Task

FORMAT = "tuneyard-schedules"
VERSION = 1
MAX_BYTES = 32 << 20
RETUNE = "Tune again to get a schedule for it, or give the file that came with this workload and target."
TARGET_FIELDS = ("kind", "name", "arch", "triple", "features", "threads", "precision")


def schedules_file(progress: Sequence[Progress], target: Target) -> Json:
    """schedules.json from stored rows alone, so a cancelled run has one too."""
    tasks = [
        {
            "name": task.info.name,
            "signature": task.info.signature,
            "schedule": task.choice[0],
            "time_ms": task.best_ms,
            "pinned": task.state.pinned is not None,
            "excluded": list(task.state.excluded),
        }
        for task in progress
    ]
    return {"format": FORMAT, "version": VERSION, "tuneyard": __version__, "target": target.to_json(), "tasks": tasks}


@dataclass(frozen=True)
class Entry:
    name: str
    signature: str
    schedule: Json
    pinned: bool
    excluded: tuple[str, ...]


@dataclass(frozen=True)
class Given:
    target: Json
    entries: dict[str, Entry]  # by task key
    document: Json


def load(path: Path) -> Given:
    """Raises Rejected for anything but a schedules file that this version can read."""
    hint = "Give the schedules.json of an artifact or of a run."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Rejected(finding(Code.LIMIT, f"The schedules file is larger than {MAX_BYTES >> 20} MiB.", hint))
        document = json.loads(content, parse_constant=str)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it does not say "format": "{FORMAT}"')
        if (version := document.get("version")) != VERSION:
            hint = "Upgrade Tuneyard, or leave the file out and tune again."
            raise ValueError(f"its version is {str(version)[:20]}, and Tuneyard {__version__} reads version {VERSION}")
        if not isinstance(document.get("tasks"), list) or not isinstance(document.get("target"), dict):
            raise ValueError('"tasks" or "target" is missing')
        entries = [_entry(task) for task in document["tasks"]]
    except (OSError, ValueError, RecursionError) as error:
        raise Rejected(finding(Code.SCHEDULE_MISMATCH, f"The schedules file cannot be read: {error}.", hint)) from None
    return Given(document["target"], {entry.schedule["workload"]: entry for entry in entries}, document)


def _entry(task: object) -> Entry:
    if not isinstance(task, dict) or not isinstance(excluded := task.get("excluded", []), list):
        raise ValueError("a task is not an object with a list of excluded families")
    schedule = schedules.Schedule.from_json(task.get("schedule")).to_json()
    name, signature = (str(task.get(field, ""))[:400] for field in ("name", "signature"))
    return Entry(name, signature, schedule, task.get("pinned") is True, tuple(map(str, excluded)))


def starting_states(
    tasks: Sequence[Task], target: Target, given: Given | None, remembered: Callable[[str], Json | None]
) -> tuple[dict[str, TaskState], list[Finding]]:
    if given is None:
        return {task.info.key: _recalled(task, target, remembered(task.info.key)) for task in tasks}, []
    states, findings = {}, []
    ours = target.to_json()
    differences = [
        f"{field} {_shown(given.target.get(field))} there and {_shown(ours[field])} here"
        for field in TARGET_FIELDS
        if given.target.get(field) != ours[field]
    ]
    if differences and any(entry.schedule["target"] != target.key for entry in given.entries.values()):
        message = f"The schedules were made for another target: {'; '.join(differences)}. Those that fit are used."
        findings.append(_mismatch(message, "They may be slower here than they were there. Tune again to be sure."))
    for task in tasks:
        states[task.info.key], reason = _replayed(task, target, given)
        if reason:
            message = f"{task.info.name} falls back to its default schedule: {reason}"
            findings.append(_mismatch(message, RETUNE, task))
    return states, findings


def _replayed(task: Task, target: Target, given: Given) -> tuple[TaskState, str | None]:
    """The task's state, and the reason if it falls back."""
    entry = given.entries.get(task.info.key)
    if entry is None:
        namesake = next((other for other in given.entries.values() if other.name == task.info.name), None)
        if namesake is None:
            reason = "the file has no schedule for it."
        elif namesake.signature != task.info.signature:
            reason = f"the file's is for {namesake.signature}, and this workload has {task.info.signature}."
        else:
            reason = "the file's is for buffers of the same sizes, but another computation or layout."
        return TaskState(origin="fallback"), reason
    excluded = tuple(family for family in task.info.families if family in entry.excluded)
    excluded = () if excluded == task.info.families else excluded
    if (version := entry.schedule["version"]) != schedules.VERSION:
        reason = f"its record has version {version}, and this Tuneyard reads version {schedules.VERSION}."
        return TaskState(origin="fallback", excluded=excluded), reason
    schedule = space.record(task.kernel, target, entry.schedule["family"], entry.schedule["knobs"])
    if faults := space.problems(task.kernel, schedule, target):
        return TaskState(origin="fallback", excluded=excluded), f"{faults[0].message} {faults[0].hint}"[:600]
    return TaskState(schedule, "given", schedule if entry.pinned else None, excluded), None


def _recalled(task: Task, target: Target, stored: Json | None) -> TaskState:
    try:
        known = schedules.Schedule.from_json(stored)
    except ValueError:
        return TaskState()
    schedule = space.record(task.kernel, target, known.family, known.knobs)
    stale = known.version != schedules.VERSION or space.problems(task.kernel, schedule, target)
    return TaskState() if stale else TaskState(schedule, "remembered")


def _mismatch(message: str, hint: str, task: Task | None = None) -> Finding:
    if task is None:
        return finding(Code.SCHEDULE_MISMATCH, message, hint, severity="warning")
    return space.named([finding(Code.SCHEDULE_MISMATCH, message, hint, task.kernel.origin, "warning")], task.info)[0]


def _shown(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return text[:200] or "none"


def original_target(given: Given, local: Target) -> Target:
    """`local` with the cores, threads and cache sizes of the file's target, which shape a kernel's space."""
    ours = local.to_json()
    sizes = {name: given.target.get(name) for name, value in ours.items() if type(value) is int}
    if any(type(size) is not int or not min(ours[name], 1) <= size < 2**50 for name, size in sizes.items()):
        return local
    same = all(given.target.get(name) == ours[name] for name in ("kind", "arch", "triple", "features"))
    return replace(local, **sizes) if same else local  # type: ignore[arg-type]
