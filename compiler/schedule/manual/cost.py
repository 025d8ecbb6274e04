"""A rough time for any program, read off its loops. It only has to order a template's points."""

import math
from collections import Counter
from collections.abc import Iterator

from compiler.ir import index
from compiler.ir.buffer import Scope
from compiler.ir.expr import Load
from compiler.ir.loop import BLOCK, GRID, Barrier, Body, For, If, Launch, Loop, Program, Store, walk
from compiler.ir.rewrite import loads
from compiler.schedule.family import Estimate
from compiler.targets import Target

_CYCLE = 5e-10
_LAUNCH = 3e-6
_CYCLES = {"operations": 1.0, "shared": 1.0, "near": 2.0, "far": 8.0, "barriers": 4.0, "iterations": 0.5}


def estimate(program: Program, target: Target) -> Estimate:
    features: Counter[str] = Counter()
    seconds = 0.0
    for launch in program.launches:
        work: Counter[str] = Counter()
        for name, count in _work(launch.body, [], target):
            work[name] += count  # type: ignore[assignment]
        seconds += _LAUNCH + _CYCLE * sum(_CYCLES[name] * count for name, count in work.items()) / _width(
            launch, target
        )
        local = sum(buffer.bytes for buffer in launch.allocations if buffer.scope is Scope.LOCAL)
        shape = {"threads": launch.threads, "blocks": math.prod(launch.grid), "tasks": launch.tasks}
        features.update({**work, **shape, "shared_bytes": launch.shared_bytes, "local_bytes": local})
        if not _fits(launch, local, target):
            seconds = math.inf
    return Estimate(seconds, {name: float(value) for name, value in features.items()})


def _fits(launch: Launch, local: int, target: Target) -> bool:
    if not target.is_gpu:
        return local <= target.local_bytes
    bound = {(s.kind, s.var.extent) for s in walk(launch.body) if isinstance(s, For) and s.kind in GRID + BLOCK}
    used = (local, launch.threads, launch.shared_bytes, *launch.block, *launch.grid)
    allowed = (target.local_bytes, target.max_threads, target.shared_bytes, *target.max_block, *target.max_grid)
    return 0 < len(bound) == len(dict(bound)) and all(a <= b for a, b in zip(used, allowed))


def _width(launch: Launch, target: Target) -> float:
    """How many of its threads make progress at once."""
    if not target.is_gpu:
        return launch.tasks / math.ceil(launch.tasks / target.threads)
    warps = math.ceil(launch.threads / target.warp_size)
    busy = min(math.prod(launch.grid), target.cores)
    resident = min(math.prod(launch.grid) / busy, target.shared_bytes_per_core / max(launch.shared_bytes, 1), 16)
    lanes = min(warps * max(resident, 1) * target.warp_size / 8, 128)
    return busy * lanes * launch.threads / (warps * target.warp_size)


def _work(body: Body, loops: list[For], target: Target) -> Iterator[tuple[str, float]]:
    lanes = target.vector_bytes // 4
    times = math.prod(max(loop.var.extent / (lanes if loop.kind is Loop.VECTOR else 1), 1) for loop in loops)
    for statement in body:
        match statement:
            case For(var, inner, kind):
                yield "iterations", times * var.extent * (kind is Loop.SERIAL)
                yield from _work(inner, [*loops, statement], target)
            case If(_, inner):
                yield "operations", times
                yield from _work(inner, loops, target)
            case Barrier():
                yield "barriers", times
            case Store(buffer, place, value):
                yield "operations", times
                for access in [buffer[place], *loads(value)]:
                    if access.buffer.scope is not Scope.LOCAL:
                        yield _distance(access, loops, target), times


def _distance(access: Load, loops: list[For], target: Target) -> str:
    """Whether neighbouring threads, or on a CPU successive iterations, touch neighbouring elements."""
    if access.buffer.scope is Scope.SHARED:
        return "shared"
    fastest = [loop.var for loop in loops if not target.is_gpu or loop.kind is Loop.THREAD_X]
    return "near" if not fastest or index.stride(access.index, fastest[-1]) in (0, 1) else "far"
