"""The `map` family: lanes run along an output axis, and each runs its own reductions in order. It takes any kernel.

A tile is `unroll` vectors along the `vector` axis, by `rows` steps along another. Unrolled rows let a window's taps
share loads, and let the code generator turn strided loads into a transposition.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.builder import Builder
from compiler.ir.expr import FALSE, TRUE, ZERO, Expr, Load, Var
from compiler.ir.index import as_index, bind, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Launch, Loop, Program
from compiler.schedule.cpu import costs, loops
from compiler.schedule.cpu.product import shared_product
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.in_use import Count, InUse, count_of, pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_SEGMENT = 2048  # elements along the vector axis that always stay in one task
_MOST_TAPS = 9  # iterations of a reduction's inner axes that are unrolled


@dataclass(frozen=True)
class _MapTiling:
    along: tuple[Var, ...]  # the vector axis is the product of these
    across: Var | None
    lanes: int
    unroll: int
    rows: int

    @property
    def width(self) -> int:
        return self.lanes * self.unroll

    @property
    def segment(self) -> int:
        """In tiles."""
        whole = volume(self.along) // self.width
        return max(ceil_div(whole, max(ceil_div(whole * self.width, _SEGMENT), 1)), 1)

    def grid(self, kernel: Kernel) -> dict[Var | None, int]:
        """The extents of the outer loops by axis, and under None the number of segments."""
        outer = [axis for axis in kernel.axes if axis not in self.along]
        extents: dict[Var | None, int] = {
            axis: ceil_div(axis.extent, self.rows if axis is self.across else 1) for axis in outer
        }
        return {**extents, None: max(ceil_div(volume(self.along) // self.width, self.segment), 1)}

    def grid_in_use(self, kernel: Kernel) -> list[Count]:
        *outer, segments = self.grid(kernel)
        extents = [
            pieces(kernel.limit(axis), self.rows if axis is self.across else 1) for axis in outer if axis is not None
        ]
        used = pieces(self.length(kernel), self.segment * self.width)
        return [*extents, count_of(arith.minimum(as_index(used), self.grid(kernel)[segments]))]

    def length(self, kernel: Kernel) -> Count:
        """How much of the vector axis is in use."""
        return InUse.of(self.along, kernel.limit).with_gaps.count


def _tiling(kernel: Kernel, target: Target, knobs: Knobs) -> _MapTiling:
    named = {axis.name: axis for axis in kernel.axes}
    along = tuple(named[name] for name in knobs["vector"].split("*") if name != "none")
    lanes = costs.kernel_lanes(kernel, target) if along else 1
    return _MapTiling(along, named.get(knobs["across"]), lanes, knobs["unroll"], knobs["rows"])


def _vector_choices(kernel: Kernel, lanes: int) -> Iterator[tuple[tuple[Var, ...], list[int]]]:
    """Vector axes, with their unroll factors. A short innermost axis is also tried together with its neighbours."""
    axes = kernel.axes
    yield (), [1]
    accesses = rewrite.loads(*kernel.expressions)
    for axis in axes:
        if axis in axes[-2:] or any(stride(load.index, axis) == 1 for load in accesses):
            yield (axis,), [unroll for unroll in (1, 2, 3, 4, 8) if unroll == 1 or unroll * lanes <= axis.extent]
    for count in (2, 3):
        if (
            len(axes) >= count
            and kernel.limits.keys().isdisjoint(axes[1 - count :])
            and (least := costs.period(axes[-count:], lanes) // lanes) <= 7
            and axes[-1].extent % lanes
        ):
            yield axes[-count:], [unroll for unroll in (least, 2 * least, 4 * least) if unroll <= 8]


def _row_choices(kernel: Kernel, along: tuple[Var, ...]) -> Iterator[tuple[Var | None, int]]:
    yield None, 1
    others = [axis for axis in kernel.axes if axis not in along] if along else []
    for axis in others:
        if costs.transposing_saves(kernel.expressions, along[-1], axis, 4) > 0:
            yield from ((axis, rows) for rows in (4, 8, 16) if rows <= axis.extent)
        elif kernel.reductions and axis is others[-1]:
            yield from ((axis, rows) for rows in (2, 3, 4, 7) if rows <= axis.extent)


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if shared_product(kernel, target):
        return
    lanes = costs.kernel_lanes(kernel, target)
    for along, unrolls in _vector_choices(kernel, lanes):
        for across, rows in _row_choices(kernel, along):
            for unroll in unrolls:
                if rows > 1 and unroll * rows > (target.vector_registers - 4 if kernel.reductions else 16):
                    continue
                tiling = _MapTiling(along, across, lanes if along else 1, unroll, rows)
                vector = "*".join(axis.name for axis in along) or "none"
                shape = {
                    "vector": vector,
                    "unroll": unroll,
                    "across": across.name if across is not None else "none",
                    "rows": rows,
                }
                for tasks in costs.task_counts(target, max(prod(tiling.grid(kernel).values()), 1)):
                    for stream in (False, True)[: 1 + costs.worth_streaming(kernel, target)]:
                        yield {**shape, "tasks": tasks, "stream": stream}


@lru_cache(maxsize=1024)
def _tile_cycles(kernel: Kernel, tiling: _MapTiling) -> tuple[float, float]:
    """For one vector of a tile, and the same counted once for each statement, as a measure of the code's size."""
    along, lanes, cells = tiling.along, tiling.lanes, tiling.unroll * tiling.rows
    span = tiling.width if len(along) > 1 else 0
    saved = (
        0.0 if tiling.across is None else costs.transposing_saves(kernel.expressions, along[-1], tiling.across, lanes)
    )
    saved = max(saved - 16 / tiling.rows, saved / 4)  # with few rows, each cache line is fetched several times
    cycles = size = 0.0
    for reduction in kernel.reductions:
        inside = dict.fromkeys(loops.bounds_tests(reduction.sources), TRUE)
        sources = [rewrite.replace(source, inside) for source in reduction.sources]
        step = costs.vector_cycles([*sources, *reduction.reducer.combine], (), along, lanes, span) + 0.1 * bool(inside)
        shared = 0.2 * (1 - 1 / tiling.rows) + 0.35 * (1 - 1 / tiling.unroll)
        misses = 16 * len(loops.far_loads(reduction.sources, reduction.axes)) / cells
        cycles += volume(reduction.axes) * (max(step * (1 - shared) + 0.5 / cells, costs.LATENCY / cells) + misses)
        size += step * min(volume(reduction.axes), _MOST_TAPS)
    for write in kernel.writes:
        step = costs.vector_cycles([write.value], [write.index], along, lanes, span)
        cycles, size = cycles + volume(write.axes) * step, size + step
    return max(cycles - saved, 0.1 * cycles) + 1 / cells, size * cells


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(kernel, target, knobs)
    each, size = _tile_cycles(kernel, tiling)
    extent, grid = volume(tiling.along), tiling.grid(kernel)
    lines = volume(kernel.axes) // max(extent, 1)
    ragged = _tile_cycles(kernel, replace(tiling, unroll=1))[0] * ceil_div(extent % tiling.width, tiling.lanes)
    work = lines * (extent // tiling.width * tiling.unroll * each + 1.2 * ragged) + prod(grid.values()) * 3 * len(grid)
    spilling = 0.08 * max(tiling.unroll * tiling.rows - target.vector_registers // 2, 0) if kernel.reductions else 0
    compute = costs.launch_cycles(target, work * (1 + size / 4000 + spilling), knobs["tasks"])
    memory = costs.memory_cycles(target, kernel.traffic) * (0.8 if knobs["stream"] else 1)
    memory *= target.threads / min(target.threads, knobs["tasks"])
    features = {"work": work, "memory": memory, "code": size, "cells": tiling.unroll * tiling.rows}
    return Estimate(costs.overlap(compute, memory) / costs.HERTZ, features)


@dataclass(frozen=True)
class _Tile:
    """`count` vectors of `lanes` from `start`, in each of `rows` rows. `point` places its first row."""

    tiling: _MapTiling
    point: loops.Point
    rows: int
    start: Expr
    count: int
    lanes: int

    def at(self, row: Expr, column: Expr) -> loops.Point:
        point = {**self.point, **bind(self.tiling.along, self.start + column)}
        if self.tiling.across is not None:
            point[self.tiling.across] += row
        return point

    @contextmanager
    def cells(self, b: Builder) -> Iterator[tuple[Expr, loops.Point]]:
        """Yields each element's place in an accumulator, and its point."""
        abreast = self.tiling.across is None and len(self.tiling.along) == 1
        with b.loop("row", self.rows, Loop.UNROLL) as row, loops.vectors(b, self.count, self.lanes, abreast) as column:
            yield row * (self.count * self.lanes) + column, self.at(row, column)


def _emit_tile(b: Builder, kernel: Kernel, tile: _Tile) -> None:
    """Away from the borders, a tile runs a copy of the kernel that has no bounds tests."""
    row, column = Var("row", tile.rows), Var("column", tile.count * tile.lanes)
    inner = {row, column}.union(*[r.axes for r in kernel.reductions], *[write.axes for write in kernel.writes])
    point = tile.at(row, column)
    safe = {test: loops.throughout(test, point, inner) for test in loops.bounds_tests(kernel.expressions)}
    safe = {test: condition for test, condition in safe.items() if condition is not FALSE}
    with b.either(arith.all_of(*safe.values())) as sides:
        for interior in sides:
            _emit_stages(b, kernel, tile, dict.fromkeys(safe, TRUE) if interior else {})


def _emit_stages(b: Builder, kernel: Kernel, tile: _Tile, known: dict[Expr, Expr]) -> None:
    size = tile.rows * tile.count * tile.lanes
    totals = {var: b.allocate("acc", var.dtype, size) for r in kernel.reductions for var in r.results}

    def with_results(slot: Expr, point: loops.Point) -> loops.Point:
        return {**point, **{var: Load(buffer, slot) for var, buffer in totals.items()}}

    for reduction in kernel.reductions:
        buffers = [totals[var] for var in reduction.results]
        with tile.cells(b) as (slot, _):
            b.assign(buffers, slot, reduction.reducer.identity)
        cheap = len(rewrite.nodes(*reduction.sources)) <= 40
        unrolled = _MOST_TAPS if cheap else 1
        with loops.nest(b, reduction.axes, unrolled, kernel.limits) as inner, tile.cells(b) as (slot, point):
            point = with_results(slot, point | inner)
            for load in loops.far_loads(reduction.sources, reduction.axes):
                loops.prefetch(b, load.buffer, rewrite.substitute(load.index, point))
            sources = [rewrite.substitute(rewrite.replace(source, known), point) for source in reduction.sources]
            b.assign(buffers, slot, rewrite.combine(reduction.reducer, [acc[slot] for acc in buffers], sources))
    for axes in dict.fromkeys(write.axes for write in kernel.writes):
        with loops.nest(b, axes, 1, kernel.limits) as inner, tile.cells(b) as (slot, point):
            for write in kernel.writes:
                if write.axes == axes:
                    simpler = replace(write, value=rewrite.replace(write.value, known))
                    emit_write(b, simpler, with_results(slot, point | inner))


def launch(kernel: Kernel, target: Target, knobs: Knobs, name: str) -> Launch:
    tiling, b = _tiling(kernel, target, knobs), Builder()
    grid, extent = tiling.grid(kernel), volume(tiling.along)
    whole, rest = divmod(extent, tiling.width)
    length = as_index(tiling.length(kernel))
    used = count_of(arith.minimum(as_index(pieces(length, tiling.width)), whole))
    with loops.shared_out(b, tiling.grid_in_use(kernel), knobs["tasks"]) as (*position, segment):
        if knobs["stream"]:
            b.intrinsic(intrinsics.STREAM_STORES)
        point = {axis: at for axis, at in zip(grid, position) if axis is not None}
        across = tiling.across
        for first, rows in (
            loops.tiles(b, point[across], tiling.rows, across.extent) if across is not None else [(ZERO, 1)]
        ):
            corner = {**point, across: first} if across is not None else point
            with loops.block(b, "tile", segment, tiling.segment, used) as tile:
                _emit_tile(b, kernel, _Tile(tiling, corner, rows, tile * tiling.width, tiling.unroll, tiling.lanes))
            with b.when((segment >= grid[None] - 1) & (length > extent - rest)):
                for start, count, lanes in loops.spans(rest, tiling.lanes):
                    _emit_tile(b, kernel, _Tile(tiling, corner, rows, as_index(extent - rest + start), count, lanes))
    return b.finish(name)


@lru_cache(maxsize=256)
def best(kernel: Kernel, target: Target) -> tuple[Knobs, float]:
    """The knobs and cycles of the best guess, for another family's copying and finishing steps."""
    scored = [(knobs, estimate(kernel, target, knobs)) for knobs in space(kernel, target) if not knobs["stream"]]
    # These steps are compiled with every candidate and take little of its time, so short code counts for more.
    knobs, guess = min(scored, key=lambda pair: pair[1].seconds * (1 + pair[1].features["code"] / 1000))
    return knobs, guess.seconds * costs.HERTZ


def default_launch(kernel: Kernel, target: Target, name: str) -> Launch:
    return launch(kernel, target, best(kernel, target)[0], name)


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return Program(kernel, (launch(kernel, target, knobs, "map"),) if volume(kernel.axes) else ())


FAMILY = Family("map", space, estimate, lower)
