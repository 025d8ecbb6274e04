"""A task's schedules. Searching, building and inspecting all reach the families through this module."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from compiler import schedule as schedules
from compiler.findings import Finding, Rejected, errors
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.plan import Unfused
from compiler.schedule import Candidate, Schedule
from compiler.targets import Target
from compiler.tune import ceilings
from compiler.tune.own import survey
from compiler.tune.ranking import Point, make_point
from compiler.tune.records import Json
from compiler.tune.task import Task, TaskInfo, Use, signature
from compiler.verify import Verification, verify

# The ranks within each family that are tried for a default. Neighbours share their faults, so the steps grow.
DEFAULT_TRIES = (0, 1, 3, 7, 15, 63, 255)
COLD_BYTES = 64 << 10  # fetching fewer weights than this costs less than timing it would


def record(kernel: Kernel, target: Target, family: str, knobs: Mapping[str, Any]) -> Json:
    return Schedule(kernel.hash, target.key, family, knobs).to_json()


def points(kernel: Kernel, target: Target) -> list[Point]:
    """What a search chooses from: every candidate that is not known to exceed the target's limits."""
    fitting = [one for one in schedules.candidates(kernel, target) if math.isfinite(one.estimate)]
    return [make_point(one.schedule.to_json(), one.estimate * 1e3, one.features) for one in fitting]


def lower(kernel: Kernel, schedule: Json, target: Target) -> Program:
    """Raises Rejected if the family and knobs are no schedule of this kernel."""
    return schedules.lower(kernel, Schedule(kernel.hash, target.key, schedule["family"], schedule["knobs"]), target)


def problems(kernel: Kernel, schedule: Json, target: Target) -> tuple[Finding, ...]:
    """The errors that keep a schedule from running."""
    try:
        return tuple(errors(verify(lower(kernel, schedule, target), target, quick=True).findings))
    except Rejected as rejected:
        return rejected.findings


def make_task(use: Use, target: Target, cold: bool = False) -> tuple[Task, Verification]:
    """A task with its default: the best estimate that verifies, or if none does, the best, with its errors."""
    kernel = use.kernel
    by_family: dict[str, list[Candidate]] = {}
    for one in schedules.candidates(kernel, target):
        by_family.setdefault(one.schedule.family, []).append(one)
    spaced = (kin[min(rank, len(kin) - 1)] for kin in by_family.values() for rank in DEFAULT_TRIES)
    tries = sorted({one.schedule: one for one in spaced}.values(), key=lambda one: one.estimate)
    if isinstance(kernel, Unfused):
        default, verification = survey(kernel, target).default, survey(kernel, target).verification
    else:
        default, verification = _first_valid(kernel, tries, target)
    floor = ceilings.stated(kernel, target)["ms"]
    info = TaskInfo(
        key=kernel.hash,
        name=use.name,
        count=use.count,
        nodes=use.nodes,
        signature=signature(kernel),
        flops=kernel.flops,
        traffic=kernel.traffic,
        families=tuple(by_family),
        default=default.schedule.to_json(),
        estimate_ms=default.estimate * 1e3 if math.isfinite(default.estimate) else floor,
        floor_ms=floor,
        defaults=tuple(kin[0].schedule.to_json() for kin in by_family.values()),
        line=kernel.origin.line,
        cold=cold and sum(buffer.bytes for buffer in kernel.inputs if buffer.constant) >= COLD_BYTES,
    )
    return Task(info, kernel), verification


def _first_valid(kernel: Kernel, tries: Iterable[Candidate], target: Target) -> tuple[Candidate, Verification]:
    checked = []
    for one in tries:
        checked.append((one, verify(schedules.lower(kernel, one.schedule, target), target, quick=True)))
        if checked[-1][1].ok:
            return checked[-1]
    return checked[0]


def named(findings: Iterable[Finding], task: TaskInfo) -> list[Finding]:
    return [replace(found, task=task.name) for found in findings]
