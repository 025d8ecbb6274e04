"""The `reduce` family: a team of threads shares each output, and a long reduction may be split across blocks."""

from collections.abc import Iterator, Mapping, Sequence
from math import gcd

from compiler.ir import arith
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, Expr, Var
from compiler.ir.index import bind, volume
from compiler.ir.kernel import Kernel, Reduction, Write
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import substitute
from compiler.ir.tensor_cores import WARP
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import accumulation, cost, walk
from compiler.schedule.gpu.accumulation import Team
from compiler.schedule.gpu.walk import Extent, Tiled, Walk, extents, span
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_BATCH = 4  # vectors that a thread loads before it waits for any


def vector_widths(nests: Sequence[cost.LoopNest]) -> list[int]:
    """The widths that divide every nest's innermost axis and fill at most 16 bytes."""
    inner = [nest for nest in nests if nest.axes]
    narrowest = min((access.bytes for nest in inner for access in nest.accesses), default=4)
    common = gcd(*[nest.axes[-1].extent for nest in inner])
    return [width for width in (1, 2, 4, 8) if common % width == 0 and width * narrowest <= 16]


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    """`lanes` threads to an output, lying `across` outputs or along the reduction; `split` blocks to an output."""
    outputs = volume(kernel.axes)
    length = max((volume(reduction.axes) for reduction in kernel.reductions), default=0)
    if length < 4 or not outputs:
        return
    can_split = len(kernel.reductions) == 1 and not any(write.axes for write in kernel.writes)
    layouts = [(False, width) for width in vector_widths(cost.loop_nests(kernel))] + [(True, 1)] * (outputs >= 8)
    for threads in cost.block_sizes(target, (64, 128, 256, 512, 1024)):
        for across, vector in layouts:
            for lanes in (1 << bits for bits in range(1, threads.bit_length())):
                groups = threads // lanes
                if lanes * vector >= 2 * length or (across and groups < 8) or (groups >= 2 * outputs and threads > 64):
                    continue
                blocks = ceil_div(outputs, groups)
                for split in (1, 2, 4, 8, 16, 64, 256, 1024) if can_split else (1,):
                    if split == 1 or (blocks * split <= 16 * target.cores and split * lanes * vector * 2 <= length):
                        yield {"threads": threads, "lanes": lanes, "across": across, "vector": vector, "split": split}


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    threads, lanes, vector, split = knobs["threads"], knobs["lanes"], knobs["vector"], knobs["split"]
    blocks = ceil_div(volume(kernel.axes), threads // lanes) * split
    if blocks > target.max_grid[0] or accumulation.shared_bytes(kernel, threads) > target.shared_bytes:
        return cost.IMPOSSIBLE
    ordered = not all(reduction.reducer.commutative for reduction in kernel.reductions)
    issued, moved, chain = 20.0, 0.0, 0.0
    for nest in cost.loop_nests(kernel):
        steps = ceil_div(nest.count, lanes * vector * split)
        spread = kernel.axes if knobs["across"] or not nest.axes else nest.axes
        each, size = cost.element_cost(nest, spread[-1:], vector)
        if nest.accesses and nest.axes and not knobs["across"]:
            together = vector if ordered else vector * lanes
            size *= max(cost.SECTOR / (together * nest.accesses[0].bytes), 1)
        elif nest.accesses and nest.axes:
            size *= max(128 / (threads // lanes * nest.accesses[0].bytes), 1)  # the cache serves one line a cycle
        issued += steps * (vector * each + 4 * len(nest.axes))
        moved += steps * vector * size if nest.axes else size / lanes
        chain += 0.62 * cost.LATENCY * ceil_div(steps, _BATCH)
    sharing, waiting = sharing_cost(target, lanes, knobs["across"])
    issued += len(kernel.reductions) * sharing
    chain += len(kernel.reductions) * waiting
    main = cost.streaming(
        target, kernel.traffic, blocks=blocks, threads=threads, issued=issued, moved=moved, chain=chain
    )
    return Estimate(main.seconds + finishing_seconds(target, split, 4 * volume(kernel.axes)), main.features)


def sharing_cost(target: Target, lanes: int, across: bool = False) -> tuple[float, float]:
    """Instructions and seconds of waiting for `accumulation.share_totals`."""
    if target.warp_size == WARP and not across:
        return 3 * lanes.bit_length() + lanes / 16, cost.BARRIER * (2 + (lanes > WARP))
    return 4 * lanes**0.5 + 10, cost.BARRIER * (2 + 2 * (lanes > 16))


def finishing_seconds(target: Target, split: int, output_bytes: int) -> float:
    """What the launch that ends a split reduction adds."""
    return 0.0 if split == 1 else 1.4 * cost.LAUNCH + cost.memory_seconds(target, (split + 1) * output_bytes) * 0.7


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    if knobs["split"] == 1:
        return Program(kernel, (_launch("reduce", kernel, target, knobs),))
    split = accumulation.split_reduction(kernel, knobs["split"])
    threads = cost.block_sizes(target, (128,))[0]
    lanes = min(knobs["split"], threads if volume(kernel.axes) < 8 else max(threads // 32, 1))
    finish = {"threads": threads, "lanes": lanes, "across": volume(kernel.axes) >= 8, "vector": 1, "split": 1}
    launches = _launch("reduce", kernel, target, knobs, split), _launch("finish", split.finish, target, finish)
    return Program(kernel, launches, split.workspaces)


def _launch(name: str, kernel: Kernel, target: Target, knobs: Knobs, split: accumulation.Split | None = None) -> Launch:
    threads, lanes, vector = knobs["threads"], knobs["lanes"], knobs["vector"]
    groups, outputs, builder = threads // lanes, volume(kernel.axes), Builder()
    tiles = Walk(
        kernel.limits, Tiled(extents(kernel.axes, kernel.limits), groups), Tiled([Extent.whole(knobs["split"])])
    )
    with walk.blocks(builder, target, tiles, threads, shares=True) as (block, thread):
        team, part = Team(thread, groups, lanes, knobs["across"]), block % knobs["split"]
        output = block // knobs["split"] * groups + team.group
        # Teams past the last output repeat it, so that they reach every barrier; they store nothing.
        point = dict(bind(kernel.axes, arith.minimum(output, outputs - 1)))
        for reduction in kernel.reductions:
            length = span(reduction.axes, kernel.limits)
            point |= _reduce(builder, target, team, reduction, length, point, vector, part, knobs["split"])
        with builder.when(output < outputs):
            for write in kernel.writes if split is None else split.writes_of(part):
                _write(builder, team, write, span(write.axes, kernel.limits), point, vector)
    return builder.finish(name)


def _reduce(
    builder: Builder,
    target: Target,
    team: Team,
    reduction: Reduction,
    length: Expr,
    point: Mapping[Var, Expr],
    vector: int,
    part: Expr,
    parts: int,
) -> dict[Var, Expr]:
    reducer, vector = reduction.reducer, vector if reduction.axes else 1
    chunks = volume(reduction.axes) // vector
    steps = ceil_div(chunks, team.lanes * parts)
    used = Extent(volume(reduction.axes), length).tiled(vector * team.lanes * parts).used
    totals = accumulation.start_totals(builder, reducer)

    def visit(step: Expr) -> None:
        if reducer.commutative:
            chunk = (step * parts + part) * team.lanes + team.lane
        else:
            chunk = (part * team.lanes + team.lane) * used + step

        def sources(lane: Expr) -> list[Expr]:
            here = {**point, **bind(reduction.axes, chunk * vector + lane)}
            return [substitute(source, here) for source in reduction.sources]

        with builder.when((chunk < chunks) & (TRUE if reducer.commutative else step < used)):
            accumulation.accumulate_vector(builder, reducer, totals, vector, sources)

    # Steps that every lane takes come in batches with no condition, so that their loads overlap.
    batches = (chunks // (team.lanes * parts) if reducer.commutative else steps) // _BATCH
    with (
        builder.loop("batch", batches, stop=(used + _BATCH - 1) // _BATCH) as batch,
        builder.loop("item", _BATCH, Loop.UNROLL) as item,
    ):
        visit(batch * _BATCH + item)
    with builder.when(used > batches * _BATCH), builder.loop("item", steps - batches * _BATCH, Loop.UNROLL) as item:
        visit(batches * _BATCH + item)
    accumulation.share_totals(builder, target, team, reducer, totals)
    return {result: total[0] for result, total in zip(reduction.results, totals)}


def _write(builder: Builder, team: Team, write: Write, length: Expr, point: Mapping[Var, Expr], vector: int) -> None:
    vector = vector if write.axes else 1
    chunks = volume(write.axes) // vector
    items = Extent(volume(write.axes), length).tiled(vector * team.lanes)
    with builder.loop("item", items.count, stop=items.used) as item:
        chunk = item * team.lanes + team.lane
        with builder.when(chunk < chunks), builder.loop("lane", vector, Loop.VECTOR) as lane:
            emit_write(builder, write, {**point, **bind(write.axes, chunk * vector + lane)})


FAMILY = Family("reduce", space, estimate, lower)
