"""The `manual` family: the schedule, PrimFunc or AutoTVM template written in the user's file, lowered as it stands.

A plain schedule is one point, whose only knob lists its primitives. A template's knobs are its own.
"""

import itertools
import math
import random
from functools import lru_cache

from compiler.findings import Code, Rejected
from compiler.ir.blocks import BlockProgram
from compiler.ir.loop import Program
from compiler.ir.manual import ManualSchedule, Template
from compiler.ir.unfused import Unfused
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.manual import blocks, cost, emit
from compiler.schedule.manual.nests import refuse
from compiler.targets import Target

MOST_POINTS = 512  # of a larger template: half are drawn at random, and half are neighbours of the best so far
_PARENTS = 16

Point = tuple[tuple[str, int | bool | str], ...]


def size(kernel: Unfused) -> int:
    """How many points there are, of which `space` may hold only some."""
    return math.prod(map(len, choices(kernel).values()))


def choices(kernel: Unfused) -> dict[str, list[int | bool | str]]:
    if isinstance(kernel.manual, Template):
        return {name: list(values) for name, values in kernel.manual.knobs.items()}
    listed = "; ".join(text for text, _ in kernel.manual.primitives)
    return {"primitives": [listed or "as written" if isinstance(kernel.manual, BlockProgram) else listed]}


def lower(kernel: Unfused, target: Target, knobs: Knobs) -> Program:
    """Any point, also one that `space` leaves out. Raises Rejected."""
    known, line = choices(kernel), kernel.manual.line
    for name in {**known, **knobs}:
        if name not in knobs or knobs[name] not in known.get(name, ()):
            hint = f"It can be: {', '.join(map(str, known[name][:12]))}." if name in known else "Leave it out."
            message = f"The file's schedule has no point where {name[:80]} is {str(knobs.get(name))[:200]}."
            raise refuse(Code.SCHEDULE_MISMATCH, message, hint, line)
    try:
        return _program(kernel, target, tuple((name, knobs[name]) for name in known))
    except RecursionError:
        raise refuse(Code.LIMIT, "The schedule nests too deeply.", "Inline or attach fewer stages.", line) from None


@lru_cache(maxsize=MOST_POINTS)
def _program(kernel: Unfused, target: Target, point: Point) -> Program:
    if isinstance(kernel.manual, BlockProgram):
        return blocks.lower(kernel, kernel.manual, target)
    plan = kernel.manual if isinstance(kernel.manual, ManualSchedule) else _point(kernel, kernel.manual, dict(point))
    return emit.lower(kernel, plan, target)


def _point(kernel: Unfused, template: Template, knobs: Knobs) -> ManualSchedule:
    from compiler.frontend.definition import instantiate

    plan = instantiate(template, knobs)
    ours, theirs = template.inputs + kernel.workload.outputs, plan.inputs + plan.outputs
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        hint = "Let knobs shape only the tensors in between."
        raise refuse(Code.UNSUPPORTED, "These knobs change the shape of an input or an output.", hint, template.line)
    return plan


@lru_cache(maxsize=16)
def _estimates(_kernel: str, _target: Target) -> dict[Point, Estimate]:
    """Kept by the kernel's hash, since a page loads its task anew for every edit."""
    return {}


def estimate(kernel: Unfused, target: Target, knobs: Knobs) -> Estimate:
    known, point = _estimates(kernel.hash, target), tuple(knobs.items())
    if point not in known:
        try:
            known[point] = cost.estimate(lower(kernel, target, knobs), target)
        except Rejected:
            known[point] = Estimate(math.inf)
    return known[point]


def space(kernel: Unfused, target: Target) -> list[Knobs]:
    known = choices(kernel)
    if size(kernel) <= MOST_POINTS:
        return [dict(zip(known, values)) for values in itertools.product(*known.values())]
    rng = random.Random(0)
    varied = [name for name, values in known.items() if len(values) > 1]
    seconds: dict[tuple[int | bool | str, ...], float] = {}
    for attempt in range(8 * MOST_POINTS):
        point = {name: rng.choice(values) for name, values in known.items()}
        if attempt % 8 and len(seconds) >= MOST_POINTS // 2:
            parent = rng.choice(sorted(seconds, key=seconds.__getitem__)[:_PARENTS])
            changed = rng.choices(varied, k=2)
            point = {name: point[name] if name in changed else value for name, value in zip(known, parent)}
        seconds[tuple(point.values())] = estimate(kernel, target, point).seconds
        if len(seconds) == MOST_POINTS:
            break
    return [dict(zip(known, values)) for values in seconds]


FAMILY = Family("manual", space, estimate, lower, takes=Unfused, is_sampled=True)
