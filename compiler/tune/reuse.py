"""Applies stored schedules to today's tasks: those of a schedules file, remembered ones, and an earlier run's."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from compiler import schedule as schedules
from compiler.compilation import lower_and_verify
from compiler.findings import Code, Finding, finding
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16
from compiler.ir.expr import Expr, Op
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import transform
from compiler.schedule import separate
from compiler.targets import Target
from compiler.tune.progress import Progress
from compiler.tune.records import TaskState, Trial
from compiler.tune.schedules_file import Entry, SchedulesFile
from compiler.tune.sizes import total_ms
from compiler.tune.task import Task, TaskInfo, link_tasks

Item = TypeVar("Item")
Recall = Callable[[TaskInfo], Sequence[Entry]]  # what is remembered under a task's key or its signature

RETUNE = "Tune again to get a schedule for it, or give the file that came with this workload and target."
TARGET_FIELDS = ("kind", "name", "arch", "triple", "features", "threads", "precision")


def _distance(entry: Entry, task: TaskInfo) -> int | None:
    """How far an entry is from being the task's; None if it is not.

    Within one compiler, another hash is another computation. Another compiler may hash the same one differently, or
    fuse more or less into it, so its entries also match by signature, or by name and size of loops.
    """
    if entry.schedule.workload == task.key:
        return 0
    if entry.compiler == task.compiler:
        return None
    if entry.signature == task.signature:
        return 1 if entry.name == task.name else 2
    return 3 if entry.name == task.name and _work(entry.signature) == _work(task.signature) else None


def _work(signature: str) -> object:
    """How many points its loops have, and its sums, however their axes are ordered or split."""
    loops = signature.partition(":")[0]
    if not re.fullmatch(r"[\dx]{1,200}(?: over [\dx]{1,200})?", loops):
        return loops
    return [math.prod(int(extent or 0) for extent in group.split("x")) for group in loops.split(" over ")]


def _nearest(pairs: Iterable[tuple[int | None, Item]]) -> Item | None:
    matching = [(distance, item) for distance, item in pairs if distance is not None]
    return min(matching, key=lambda pair: pair[0])[1] if matching else None


def entry_for(task: TaskInfo, entries: Sequence[Entry]) -> Entry | None:
    return _nearest((_distance(entry, task), entry) for entry in entries)


def task_for(entry: Entry, tasks: Sequence[Task], target: Target) -> Task | None:
    """It may be a link of one of them."""
    links = [link for task in tasks for link in link_tasks(task, target)]
    return _nearest((_distance(entry, task.info), task) for task in (*tasks, *links))


def _fitted(task: Task, target: Target, recall: Recall) -> Entry | None:
    """Where another compiler laid the kernel out otherwise, its knobs may not exist now, so the nearest stand in."""
    entry = entry_for(task.info, recall(task.info))
    if entry is None or entry.schedule.workload == task.info.key or entry.schedule.family in ("manual", separate.NAME):
        return entry
    if (entry.schedule.version, entry.schedule.target) != (schedules.VERSION, target.key):
        return entry
    stored = schedules.applied(task.kernel, entry.schedule, target)
    closest = next(iter(schedules.nearest(task.kernel, stored, target)), stored)
    return entry if closest.knobs == stored.knobs else replace(entry, schedule=closest, time_ms=None)


def _found(task: Task, target: Target, recall: Recall) -> Entry | None:
    """The task's entry. A chain that has none gets one that runs its links apart, if each of those has one."""
    if entry := _fitted(task, target, recall):
        return entry
    links = link_tasks(task, target)
    entries = [entry for link in links if (entry := _fitted(link, target, recall))]
    if not links or len(entries) < len(links):
        return None
    own = [schedules.applied(link.kernel, entry.schedule, target) for link, entry in zip(links, entries)]
    schedule = replace(separate.joined(task.kernel, target, own), version=max(one.schedule.version for one in entries))
    return Entry(
        schedule=schedule,
        time_ms=total_ms((1, one.time_ms) for one in entries),
        pinned=any(one.pinned for one in entries),
        excluded=tuple({family for one in entries for family in one.excluded} - schedule.families),
    )


def recalled(task: Task, target: Target, recall: Recall) -> TaskState:
    entry = _found(task, target, recall)
    if entry is None and target.precision == "fp16" and isinstance(task.kernel, Kernel):
        former = replace(task.info, key=_saturating(task.kernel).hash)
        entry = entry_for(former, recall(former))
    if entry is None or _problem(task, entry, target):
        return TaskState()
    return TaskState(schedules.applied(task.kernel, entry.schedule, target), "remembered")


def _saturating(kernel: Kernel) -> Kernel:
    """As the compiler of version 1 entries stored float16. They have no signature, so only that hash finds them."""

    def saturated(node: Expr) -> Expr:
        match node:
            case Op("cast", (wide,)) if node.dtype is FLOAT16:
                return arith.cast(arith.clamp(wide, -FLOAT16.largest, FLOAT16.largest), FLOAT16)
        return node

    return replace(kernel, writes=tuple(replace(one, value=transform(one.value, saturated)) for one in kernel.writes))


def given(tasks: Sequence[Task], target: Target, file: SchedulesFile) -> tuple[dict[str, TaskState], list[Finding]]:
    """Each task's state by its key, and a warning for whatever does not fit."""
    states, findings = {}, []
    differences = [
        f"{field} {_shown(getattr(file.target, field))} there and {_shown(getattr(target, field))} here"
        for field in TARGET_FIELDS
        if getattr(file.target, field) != getattr(target, field)
    ]
    if differences and any(entry.schedule.target != target.key for entry in file.tasks):
        message = f"The schedules were made for another target: {'; '.join(differences)}. Those that fit are used."
        hint = "They may be slower here than they were there. Tune again to be sure."
        findings.append(finding(Code.SCHEDULE_MISMATCH, message, hint, severity="warning"))
    for task in tasks:
        entry = _found(task, target, lambda _: file.tasks)
        excluded = task.info.exclusions(entry.excluded if entry else ())
        reason = _problem(task, entry, target) if entry else _absence(task.info, file.tasks)
        if entry and not reason:
            schedule = schedules.applied(task.kernel, entry.schedule, target)
            states[task.info.key] = TaskState(schedule, "given", schedule if entry.pinned else None, excluded)
        else:
            states[task.info.key] = TaskState(origin="fallback", excluded=excluded)
            findings += _falls_back(task, reason, RETUNE)
    return states, findings


def continued(
    tasks: Sequence[Task], target: Target, stored: Sequence[Progress]
) -> tuple[list[Progress], list[Finding]]:
    """A stored run's progress for each of the tasks that today's compiler makes of its upload."""
    by_key, entries = {one.info.key: one for one in stored}, [Entry.of(one) for one in stored]
    progress, findings = [], []
    for task in tasks:
        earlier = by_key.get(task.info.key)
        if earlier and earlier.info.compiler == task.info.compiler:
            progress.append(earlier)
            continue
        entry = _found(task, target, lambda _: entries)
        reason = _problem(task, entry, target) if entry else "the run was tuned when the workload was split otherwise."
        if not entry or reason:
            progress.append(Progress(task.info, TaskState(origin="fallback")))
            findings += _falls_back(task, reason, "Submit the workload again to tune it.")
        elif earlier := by_key.get(entry.schedule.workload):
            # The earlier default stays, since that is the one that was timed.
            progress.append(replace(earlier, info=replace(task.info, default=earlier.info.default)))
        else:
            progress.append(_from_entry(task.info, entry))
    return progress, findings


def _from_entry(task: TaskInfo, entry: Entry) -> Progress:
    """For a chain, the sum of its links' times stands for a trial."""
    schedule = entry.schedule
    state = TaskState(schedule, "tuned" if entry.time_ms else "given", schedule if entry.pinned else None)
    return Progress(task, state, [Trial(schedule, "ok", "time", entry.time_ms, "retime")] if entry.time_ms else [])


def original_target(file: SchedulesFile, local: Target) -> Target:
    """`local` with the cores, threads and cache sizes of the file's target, which shape a kernel's space."""
    sizes = {name: getattr(file.target, name) for name in local.to_json() if type(getattr(local, name)) is int}
    sane = all(min(getattr(local, name), 1) <= size < 2**50 for name, size in sizes.items())
    same = all(getattr(file.target, name) == getattr(local, name) for name in ("kind", "arch", "triple", "features"))
    return replace(local, **sizes) if sane and same else local


def _problem(task: Task, entry: Entry, target: Target) -> str:
    """Why the entry's schedule cannot be the task's; empty if it can."""
    if (version := entry.schedule.version) != schedules.VERSION:
        return f"its record has version {version}, and this Tuneyard reads version {schedules.VERSION}."
    faults = lower_and_verify(task.kernel, entry.schedule, target).errors
    return f"{faults[0].message} {faults[0].advice}"[:600] if faults else ""


def _absence(task: TaskInfo, entries: Sequence[Entry]) -> str:
    namesake = next((entry for entry in entries if entry.name == task.name), None)
    if namesake is None:
        return "the file has no schedule for it."
    if namesake.signature != task.signature:
        return f"the file's is for {namesake.signature[:400]}, and this workload has {task.signature}."
    return "the file's is for buffers of the same sizes, but another computation or layout."


def _falls_back(task: Task, reason: str, hint: str) -> list[Finding]:
    message = f"{task.info.name} falls back to its default schedule: {reason}"
    return task.info.named([finding(Code.SCHEDULE_MISMATCH, message, hint, task.kernel.origin, "warning")])


def _shown(value: object) -> str:
    text = " ".join(value) if isinstance(value, tuple) else str(value or "")
    return text[:200] or "none"
