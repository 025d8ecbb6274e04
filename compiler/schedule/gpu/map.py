"""The `map` family: a thread computes whole outputs by itself. It takes every kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from math import gcd, prod

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, Expr, Var
from compiler.ir.index import bind, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import substitute
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.accumulation import accumulate, start_totals
from compiler.schedule.gpu.walk import Extent, Tiled, Walk, blocks, extents
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_UNROLLED = 2048  # instructions that the unrolled part of a reduction may take


@lru_cache(maxsize=256)
def _crossing_axis(kernel: Kernel) -> Var | None:
    """An outer axis along which some input is contiguous while it is scattered along the innermost: a transpose."""
    for nest in cost.loop_nests(kernel):
        for access in nest.accesses:
            if kernel.axes and access.steps.get(kernel.axes[-1], 0) * access.bytes >= cost.SECTOR:
                for axis in kernel.axes[:-1]:
                    if access.steps.get(axis) == 1 and axis.extent % 2 == 0:
                        return axis
    return None


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    """`vector` neighbours and `unroll` such vectors go to a thread; `patch` threads lie along the crossing axis."""
    nests = cost.loop_nests(kernel)
    narrowest = min((access.bytes for nest in nests for access in nest.accesses), default=4)
    inner = kernel.axes[-1].extent if kernel.axes else 1
    vectors = [width for width in (1, 2, 4, 8, 16) if inner % width == 0 and width * narrowest <= 16]
    crossing = _crossing_axis(kernel)
    patches = [1] if crossing is None else sorted({gcd(crossing.extent, size) for size in (1, 8, 16)})
    simple = not kernel.reductions and not any(nest.axes for nest in nests)
    for threads in cost.block_sizes(target, (64, 128, 256, 512)):
        for vector in vectors:
            for unroll in (1, 2, 4) if simple else (1,):
                if unroll == 1 or volume(kernel.axes) >= target.cores * threads * vector * unroll:
                    for patch in patches:
                        yield {"threads": threads, "vector": vector, "unroll": unroll, "patch": patch}


def _depth(nest: cost.LoopNest, vector: int) -> int:
    """How many of a reduction's innermost axes are unrolled."""
    extents = [axis.extent for axis in nest.axes]
    most = min(_UNROLLED // (vector * (nest.instructions + len(nest.accesses))), 64)
    return next(n for n in range(len(extents), -1, -1) if not n or prod(extents[-n:]) <= most)


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    vector, unroll, threads = knobs["vector"], knobs["unroll"], knobs["threads"]
    crossing = _crossing_axis(kernel)
    across = [*kernel.axes[-1:], *([crossing] if crossing is not None and knobs["patch"] > 1 else [])]
    issued, moved, chain = 10.0 + 4 * len(kernel.axes) * unroll, 0.0, cost.LATENCY
    for nest in cost.loop_nests(kernel):
        each, size = cost.element_cost(nest, across, vector)
        issued += each * nest.count * vector * unroll
        moved += size * nest.count * vector * unroll
        chain += cost.LATENCY * nest.count * 0.044 if nest.axes else 0
    count = max(ceil_div(volume(kernel.axes), threads * vector * unroll), 1)
    return cost.streaming(
        target, kernel.traffic, blocks=count, threads=threads, issued=issued, moved=moved, chain=chain
    )


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return Program(kernel, (launch("map", [kernel], target, knobs),))


def best_knobs(kernel: Kernel, target: Target) -> Knobs:
    """For the launches that other families add around their own."""
    return min(space(kernel, target), key=lambda knobs: estimate(kernel, target, knobs).seconds)


def launch(name: str, kernels: Sequence[Kernel], target: Target, knobs: Knobs) -> Launch:
    """One launch for independent kernels, each on its own row of the grid. `knobs` must suit them all."""
    threads, vector, unroll = knobs["threads"], knobs["vector"], knobs["unroll"]
    if len(kernels) == 1 and kernels[0].limits and volume(kernels[0].axes):
        return _limited(name, kernels[0], target, knobs)
    needed = max(ceil_div(max(volume(kernel.axes) for kernel in kernels) // vector, threads * unroll), 1)
    rounds = ceil_div(needed, target.max_grid[0])
    builder = Builder()
    with ExitStack() as stack:
        row = stack.enter_context(builder.loop("job", len(kernels), Loop.BLOCK_Y if kernels[1:] else Loop.SERIAL))
        block = stack.enter_context(builder.loop("block", ceil_div(needed, rounds), Loop.BLOCK_X))
        thread = stack.enter_context(builder.loop("thread", threads, Loop.THREAD_X))
        tile = block * rounds + stack.enter_context(builder.loop("round", rounds))
        for number, kernel in enumerate(kernels):
            chunk = tile * unroll * threads + thread
            with builder.when((row <= number) & (row >= number) & (chunk < volume(kernel.axes) // vector)):
                _compute_chunks(builder, kernel, chunk, knobs)
    return builder.finish(name)


def _limited(name: str, kernel: Kernel, target: Target, knobs: Knobs) -> Launch:
    builder, size, runs = Builder(), knobs["threads"] * knobs["unroll"], _runs(kernel, knobs["vector"], knobs["patch"])
    nest = [extent.tiled(runs.get(axis, 1)) for axis, extent in zip(kernel.axes, extents(kernel.axes, kernel.limits))]
    walk = Walk(kernel.limits, Tiled([*nest, Extent.whole(knobs["patch"])], size))
    with blocks(builder, target, walk, knobs["threads"]) as (tile, thread):
        chunk = tile * size + thread
        with builder.when(chunk < volume(kernel.axes) // knobs["vector"]):
            _compute_chunks(builder, kernel, chunk, knobs)
    return builder.finish(name)


def _compute_chunks(builder: Builder, kernel: Kernel, first: Expr, knobs: Knobs) -> None:
    if knobs["unroll"] > 1:
        _compute_several(builder, kernel, first, knobs)
    else:
        _compute(builder, kernel, _first_point(kernel, first, knobs["vector"], knobs["patch"]), knobs["vector"])


def _compute_several(builder: Builder, kernel: Kernel, first: Expr, knobs: Knobs) -> None:
    """An elementwise kernel's vectors, all computed before any is stored, so that their loads overlap."""
    vector, unroll, chunks = knobs["vector"], knobs["unroll"], volume(kernel.axes) // knobs["vector"]
    held = [builder.allocate("value", write.value.dtype, unroll * vector) for write in kernel.writes]
    for storing in (False, True):
        with builder.loop("item", unroll, Loop.UNROLL) as item:
            chunk = first + item * knobs["threads"]
            point = _first_point(kernel, chunk if storing else arith.minimum(chunk, chunks - 1), vector, knobs["patch"])
            with builder.when(chunk < chunks if storing else TRUE), builder.loop("lane", vector, Loop.VECTOR) as lane:
                point[kernel.axes[-1]] += lane
                for write, values in zip(kernel.writes, held):
                    if storing:
                        builder.store(write.buffer, substitute(write.index, point), values[item * vector + lane])
                    else:
                        builder.store(values, item * vector + lane, substitute(write.value, point))


def _runs(kernel: Kernel, vector: int, patch: int) -> dict[Var, int]:
    """How far neighbouring patches of chunks lie apart along some axes."""
    crossing = _crossing_axis(kernel) if patch > 1 else None
    return dict.fromkeys(kernel.axes[-1:], vector) | ({} if crossing is None else {crossing: patch})


def _first_point(kernel: Kernel, chunk: Expr, vector: int, patch: int) -> dict[Var, Expr]:
    crossing = _crossing_axis(kernel) if patch > 1 else None
    if crossing is None:
        return dict(bind(kernel.axes, chunk * vector))
    runs = _runs(kernel, vector, patch)
    *digits, within = unflatten(chunk, [*[axis.extent // runs.get(axis, 1) for axis in kernel.axes], patch])
    point = {axis: digit * runs.get(axis, 1) for axis, digit in zip(kernel.axes, digits)}
    point[crossing] += within
    return point


def _compute(builder: Builder, kernel: Kernel, first: Mapping[Var, Expr], vector: int) -> None:
    results: dict[Var, Buffer] = {}

    def point(lane: Expr) -> dict[Var, Expr]:
        moved = {axis: first[axis] + lane for axis in kernel.axes[-1:]}
        return {**first, **moved, **{result: total[lane] for result, total in results.items()}}

    def open_loops(stack: ExitStack, axes: Sequence[Var], unrolled: int = 0) -> dict[Var, Expr]:
        kinds = [Loop.SERIAL] * (len(axes) - unrolled) + [Loop.UNROLL] * unrolled
        stops = [kernel.limits.get(axis) if kind is Loop.SERIAL else None for axis, kind in zip(axes, kinds)]
        loops = [builder.loop("r", axis.extent, kind, stop) for axis, kind, stop in zip(axes, kinds, stops)]
        return dict(zip(axes, map(stack.enter_context, loops)))

    for reduction, nest in zip(kernel.reductions, cost.loop_nests(kernel)):
        totals = start_totals(builder, reduction.reducer, vector)
        with ExitStack() as stack:
            inner = open_loops(stack, reduction.axes, _depth(nest, vector))
            with builder.loop("lane", vector, Loop.VECTOR) as lane:
                values = [substitute(source, point(lane) | inner) for source in reduction.sources]
                accumulate(builder, reduction.reducer, totals, lane, values)
        results.update(zip(reduction.results, totals))
    for axes in dict.fromkeys(write.axes for write in kernel.writes):
        with ExitStack() as stack:
            inner = open_loops(stack, axes)
            with builder.loop("lane", vector, Loop.VECTOR) as lane:
                for write in kernel.writes:
                    if write.axes == axes:
                        emit_write(builder, write, point(lane) | inner)


FAMILY = Family("map", space, estimate, lower)
