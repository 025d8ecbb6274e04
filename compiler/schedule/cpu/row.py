"""The `row` family: lanes run along the reductions, and a row goes through all its stages while it is in cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from compiler.ir import intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import ZERO, Expr, Load, Op, Var
from compiler.ir.index import as_index, flatten, stride, volume
from compiler.ir.kernel import Kernel, Reduction, Write
from compiler.ir.loop import Launch, Program
from compiler.schedule.cpu import costs, loops
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.in_use import InUse, pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_MOST_KEPT = 1 << 16  # elements of a row that may be kept in scratch space
_WORTH_KEEPING = 1.5  # cycles a vector


def takes(kernel: Kernel) -> bool:
    """Lanes combine elements out of order, which only a commutative reducer allows."""
    stages = kernel.reductions
    return bool(stages and volume(kernel.axes)) and all(
        r.reducer.commutative and r.axes and volume(r.axes) for r in stages
    )


@lru_cache(maxsize=1024)
def _vector_axis(
    axes: tuple[Var, ...], values: tuple[Expr, ...], stores: tuple[Expr, ...], lanes: int
) -> tuple[Var, float]:
    """The cheapest of a stage's axes to run lanes along, and the cycles of one vector."""
    scored = [(axis, costs.vector_cycles(values, stores, [axis], lanes)) for axis in reversed(axes)]
    return min(scored, key=lambda pair: pair[1] * ceil_div(pair[0].extent, lanes) / pair[0].extent)


def _reusable(source: Expr, later: set[Expr], axes: Sequence[Var]) -> list[Expr]:
    """The largest costly parts of `source` that a later stage needs too. None is taken from under a select's guard."""
    found: list[Expr] = []
    stack, seen = [source], set()
    while stack:
        node = stack.pop()
        if node in seen or not isinstance(node, Op) or node.dtype is INDEX or not node.vars.issuperset(axes):
            continue
        seen.add(node)
        if node in later and node.dtype is not BOOL and costs.vector_cycles([node], (), (), 1) >= _WORTH_KEEPING:
            found.append(node)
        else:
            stack += node.args[:1] if node.op == "select" else node.args
    return found


Kept = tuple[tuple[Load, Expr], ...]


@lru_cache(maxsize=256)
def _keeping(kernel: Kernel) -> tuple[Kernel, tuple[Kept, ...]]:
    """The kernel with repeated work read back from scratch space, and what each reduction must store there."""
    reductions, writes, kept = list(kernel.reductions), list(kernel.writes), []
    for n in range(len(reductions)):
        axes = reductions[n].axes
        later = [source for r in reductions[n + 1 :] for source in r.sources] + [write.value for write in writes]
        # Stages with their lanes along different axes would skip different points.
        may_keep = volume(axes) <= _MOST_KEPT and (len(axes) == 1 or kernel.limits.keys().isdisjoint(axes))
        needed = set(rewrite.nodes(*later)) if may_keep else set()
        values = dict.fromkeys(part for source in reductions[n].sources for part in _reusable(source, needed, axes))
        place = flatten(axes, [axis.extent for axis in axes])
        slots = {v: Buffer(f"kept{n}_{m}", v.dtype, volume(axes), Scope.SHARED)[place] for m, v in enumerate(values)}
        kept.append(tuple((load, value) for value, load in slots.items()))
        for m in range(n + 1, len(reductions)):
            sources = tuple(rewrite.replace(source, slots) for source in reductions[m].sources)
            reductions[m] = replace(reductions[m], sources=sources)
        writes = [replace(write, value=rewrite.replace(write.value, slots)) for write in writes]
    return replace(kernel, reductions=tuple(reductions), writes=tuple(writes)), tuple(kept)


def _stages(kernel: Kernel, knobs: Knobs) -> tuple[Kernel, tuple[Kept, ...]]:
    return _keeping(kernel) if knobs.get("keep") else (kernel, ((),) * len(kernel.reductions))


def _lane_axis(reduction: Reduction, lanes: int) -> tuple[Var, float]:
    return _vector_axis(reduction.axes, (*reduction.sources, *reduction.reducer.combine), (), lanes)


def _write_axis(write: Write, lanes: int) -> tuple[Var, float]:
    return _vector_axis(write.axes, (write.value,), (write.index,), lanes)


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if not takes(kernel) or (len(kernel.reductions) == 1 and not any(write.axes for write in kernel.writes)):
        return
    for unroll in (1, 2, 4, 8):
        for keep in (False, True)[: 1 + any(_keeping(kernel)[1])]:
            for tasks in costs.task_counts(target, volume(kernel.axes)):
                for stream in (False, True)[: 1 + costs.worth_streaming(kernel, target)]:
                    for prefetch in (False, True)[: 1 + bool(kernel.axes)]:
                        yield {"unroll": unroll, "keep": keep, "tasks": tasks, "stream": stream, "prefetch": prefetch}


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    staged, kept = _stages(kernel, knobs)
    lanes, unroll, rows = costs.kernel_lanes(kernel, target), knobs["unroll"], knobs.get("rows", 1)
    each = 10.0 / rows
    for reduction, stores in zip(staged.reductions, kept):
        axis, step = _lane_axis(reduction, lanes)
        chains = rows * max(min(unroll, axis.extent // lanes), 1)
        step = step * (0.8 + 0.2 / rows) * (1 + step * chains / 2000) + len(stores) + 0.5 / chains
        count = volume(reduction.axes) // axis.extent * (ceil_div(axis.extent, lanes) + bool(axis.extent % lanes))
        each += count * max(step, costs.LATENCY / chains) + 8 + 12 / rows + unroll
    for write in staged.writes:
        axis, step = _write_axis(write, lanes) if write.axes else (Var("one", 1), 3.0)
        each += volume(write.axes) // axis.extent * ceil_div(axis.extent, lanes) * step
    work = each * volume(kernel.axes)
    memory = costs.memory_cycles(target, kernel.traffic) * (0.8 if knobs.get("stream") else 1)
    memory *= target.threads / min(target.threads, knobs["tasks"])
    if knobs.get("prefetch"):
        memory *= 0.9 if kernel.traffic > target.l3_bytes // 2 else 1.02
    cycles = costs.overlap(costs.launch_cycles(target, work, knobs["tasks"]), memory)
    return Estimate(cycles / costs.HERTZ, {"work": work, "memory": memory, "cells": unroll * rows})


def _sweep(
    b: Builder, kernel: Kernel, axes: Sequence[Var], axis: Var, lanes: int, unroll: int
) -> Iterator[tuple[Expr, loops.Point]]:
    """Covers the axes with tiles along `axis`. Yields, inside each run's loops, the place in the tile and the point."""
    width = lanes * unroll
    whole, rest = divmod(axis.extent, width)
    used = as_index(pieces(kernel.limit(axis), width))
    with loops.nest(b, [other for other in axes if other is not axis], 1, kernel.limits) as outer:
        with b.loop("tile", whole, stop=used) as tile, loops.vectors(b, unroll, lanes, abreast=True) as slot:
            yield slot, {**outer, axis: tile * width + slot}
        for start, count, short in loops.spans(rest, lanes):
            with b.when(used > whole), loops.vectors(b, count, short) as slot:
                yield start + slot, {**outer, axis: whole * width + start + slot}


def _reduce(
    b: Builder,
    kernel: Kernel,
    reduction: Reduction,
    kept: Kept,
    rows: list[loops.Point],
    lanes: int,
    unroll: int,
    ahead: list[Load],
) -> None:
    """Adds the reduction's results to each row's point."""
    axis, reducer = _lane_axis(reduction, lanes)[0], reduction.reducer
    while lanes * unroll > axis.extent:
        lanes, unroll = (lanes, unroll // 2) if unroll > 1 else (lanes // 2, 1)
    totals = [[b.allocate("acc", var.dtype, lanes * unroll) for var in reduction.results] for _ in rows]
    with loops.vectors(b, unroll, lanes, abreast=True) as slot:
        for buffers in totals:
            b.assign(buffers, slot, reducer.identity)
    for slot, inner in _sweep(b, kernel, reduction.axes, axis, lanes, unroll):
        for row, buffers in zip(rows, totals):
            point = row | inner
            for load in ahead:
                loops.prefetch(b, load.buffer, rewrite.substitute(load.index, point))
            values = {value: b.let("value", rewrite.substitute(value, point)) for _, value in kept}
            for load, value in kept:
                b.store(load.buffer, rewrite.substitute(load.index, point), values[value])
            sources = [rewrite.substitute(rewrite.replace(source, values), point) for source in reduction.sources]
            b.assign(buffers, slot, rewrite.combine(reducer, [acc[slot] for acc in buffers], sources))
    half = lanes * unroll
    while half := half // 2:
        with loops.vectors(b, max(half // lanes, 1), min(half, lanes)) as slot:
            for buffers in totals:
                low, high = [acc[slot] for acc in buffers], [acc[slot + half] for acc in buffers]
                b.assign(buffers, slot, rewrite.combine(reducer, low, high))
    for row, buffers in zip(rows, totals):
        row.update({var: b.let("total", acc[0]) for var, acc in zip(reduction.results, buffers)})


def _next_row(kernel: Kernel, reduction: Reduction, lanes: int) -> list[Load]:
    """The next row's elements of the inputs that rows do not share, in the axes of `reduction`."""
    last, axis = kernel.axes[-1], _lane_axis(reduction, lanes)[0]
    own = {*kernel.axes, *reduction.axes}
    streams = [load for load in rewrite.loads(*kernel.expressions) if load.buffer.scope is Scope.GLOBAL]
    streams = [load for load in streams if load.vars <= own and stride(load.index, axis) == 1]
    return [load.buffer[load.index + step] for load in streams if (step := stride(load.index, last))]


def launch(kernel: Kernel, target: Target, knobs: Knobs, name: str) -> Launch:
    staged, kept = _stages(kernel, knobs)
    b, lanes, together = Builder(), costs.kernel_lanes(kernel, target), knobs.get("rows", 1)
    # The costliest stage leaves memory idle, so it is the one that fetches the next row.
    busiest = max(staged.reductions, key=lambda reduction: _lane_axis(reduction, lanes)[1])
    last = kernel.axes[-1] if kernel.axes else Var("row", 1)
    grid = [*InUse.of(kernel.axes[:-1], kernel.limit).extents, pieces(kernel.limit(last), together)]
    with loops.shared_out(b, grid, knobs["tasks"]) as position:
        if knobs.get("stream"):
            b.intrinsic(intrinsics.STREAM_STORES)
        for first, count in loops.tiles(b, position[-1], together, last.extent):
            rows = [{**dict(zip(kernel.axes, position)), last: first + n} for n in range(count)]
            for reduction, stores in zip(staged.reductions, kept):
                ahead = _next_row(staged, reduction, lanes) if knobs.get("prefetch") and reduction is busiest else []
                _reduce(b, kernel, reduction, stores, rows, lanes, knobs["unroll"], ahead)
            for row in rows:
                _write(b, staged, row, lanes)
    done = b.finish(name)
    return replace(done, allocations=(*done.allocations, *[load.buffer for stores in kept for load, _ in stores]))


def _write(b: Builder, kernel: Kernel, row: loops.Point, lanes: int) -> None:
    for axes in dict.fromkeys(write.axes for write in kernel.writes):
        group = [write for write in kernel.writes if write.axes == axes]
        points = _sweep(b, kernel, axes, _write_axis(group[0], lanes)[0], lanes, 2) if axes and volume(axes) else []
        for _, inner in points if axes else [(ZERO, {})]:
            for write in group:
                emit_write(b, write, row | inner)


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return Program(kernel, (launch(kernel, target, knobs, "row"),))


FAMILY = Family("row", space, estimate, lower)
