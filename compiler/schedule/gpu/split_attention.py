"""The `split_attention` family: attention for few queries, as in decoding, with the keys divided among blocks.

A block brings tiles of keys and values into shared memory for all the queries that share them, and has a team of
threads for each query. A second launch weighs the blocks' sums against each other. The elementwise links that a chain
may begin with, such as a rotary embedding or the appending to a cache, are computed as the operands are fetched.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product, takewhile

from compiler.graph.few_rows import is_elementwise
from compiler.graph.traits import FEW_ROWS
from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.index import bind, stride, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor import reducer
from compiler.ir.tensor_cores import WARP
from compiler.schedule import attention
from compiler.schedule.attention import DOT, WEIGHTED, Attention
from compiler.schedule.contraction import Operand
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, map
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.accumulation import Team, share_totals, start_totals
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_MOST_PARTS = 256
_MAX, _SUM = reducer("max", FLOAT32), reducer("sum", FLOAT32)


@dataclass(frozen=True)
class _Side:
    """The keys or the values. `width` neighbours along `axes` are fetched together."""

    name: str
    value: Expr
    axes: tuple[Var, ...]
    width: int
    copies: tuple[tuple[Load, Expr], ...]  # where an output of the chain keeps an element, and that element

    @property
    def runs(self) -> int:
        return volume(self.axes) // self.width

    @property
    def pitch(self) -> int:
        """Odd in runs, so that threads that each read a key of their own meet no bank twice."""
        return (self.runs | 1) * self.width


@dataclass(frozen=True, eq=False)
class _Problem:
    """`core` has the elementwise links substituted into its score and its writes, as have `q` and `sides`."""

    chain: Chain
    core: Attention
    q: Expr
    sides: tuple[_Side, _Side]
    others: tuple[Kernel, ...]  # for the outputs that no side copies

    @cached_property
    def cached_keys(self) -> int:
        """How many of the first keys and values come from the workload's inputs and constants alone."""
        (key,) = self.core.keys
        values = [value for side in self.sides for value in (side.value, *dict(side.copies).values())]

        def waits(count: int) -> bool:
            read = loads(*[substitute(value, {key: arith.minimum(key, count)}) for value in values])
            return not all(load.buffer.constant or load.buffer in self.chain.given for load in read)

        return bisect_left(range(key.extent), True, key=waits)


@lru_cache(maxsize=64)
def _analyse(chain: Chain, target: Target) -> _Problem | None:
    makers = {part.outputs[0]: with_rough_maths(part, target) for part in takewhile(is_elementwise, chain.parts[:-1])}
    core = attention.describe(chain.after(len(makers)))
    if core is None or core.sizes[1] > FEW_ROWS or core.chain.outputs != chain.links[-1].outputs:
        return None

    def inlined(value: Expr) -> Expr:
        def element(node: Expr) -> Expr:
            if not isinstance(node, Load) or (maker := makers.get(node.buffer)) is None:
                return node
            return substitute(inlined(maker.writes[0].value), bind(maker.axes + maker.writes[0].axes, node.index))

        return rewrite.transform(value, element)

    leaving, sides = [buffer for buffer in makers if buffer in chain.outputs], []
    for name, operand, axes in (("key", core.k, core.depth), ("value", core.v, core.columns)):
        whole = {load.buffer: load for load in loads(operand.value) if _covers(load, core.batch + core.keys + axes)}
        copies = tuple((whole[buffer], inlined(whole[buffer])) for buffer in leaving if buffer in whole)
        leaving = [buffer for buffer in leaving if buffer not in whole]
        value = inlined(_narrow(operand))
        width = math.gcd(axes[-1].extent if axes else 1, 16 // max(value.dtype.bytes, 2))
        sides.append(_Side(name, value, axes, width, copies))
    others = tuple(_reading(makers[buffer].changed(inlined)) for buffer in leaving)
    writes = tuple(replace(write, value=inlined(write.value)) for write in core.writes)
    core = replace(core, score=inlined(core.score), writes=writes)
    return _Problem(chain, core, inlined(core.q.value), (sides[0], sides[1]), others)


def _narrow(operand: Operand) -> Expr:
    return arith.select(operand.mask, operand.stored, 0)


def _covers(load: Load, axes: Sequence[Var]) -> bool:
    """Whether it meets each element of its buffer at one point of `axes`."""
    size = 1
    for step, extent in sorted((stride(load.index, axis) or 0, axis.extent) for axis in axes):
        size = size * extent if step == size else -1
    return size == load.buffer.size and load.index.lo == 0 and load.index.hi == size - 1


def _reading(kernel: Kernel) -> Kernel:
    return replace(kernel, inputs=tuple(dict.fromkeys(load.buffer for load in loads(*kernel.expressions))))


@dataclass(frozen=True)
class _Plan:
    """A block takes `rows` queries through `steps` tiles of keys, with a thread for each query and key of a tile."""

    problem: _Problem
    rows: int
    tile: int
    steps: int

    @property
    def threads(self) -> int:
        return self.rows * self.tile

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.core.sizes[2], self.tile)

    @property
    def parts(self) -> int:
        return ceil_div(self.tiles, self.steps)

    @property
    def grid(self) -> list[int]:
        batch, queries, *_ = self.problem.core.sizes
        return [batch, self.parts, ceil_div(queries, self.rows)]

    def items(self, side: _Side) -> int:
        """The runs of a tile that one thread fetches."""
        return ceil_div(self.tile * side.runs, self.threads)

    @property
    def held_bytes(self) -> int:
        return sum(self.items(side) * side.width * side.value.dtype.bytes for side in self.problem.sides)

    @property
    def shared_bytes(self) -> int:
        tiles = sum(self.tile * side.pitch * side.value.dtype.bytes for side in self.problem.sides)
        return tiles + 4 * self.rows * self.problem.core.sizes[3] + 20 * self.threads + 1024


def space(chain: Chain, target: Target) -> Iterator[Knobs]:
    if (problem := _analyse(chain, target)) is None:
        return
    queries, keys = problem.core.sizes[1:3]
    heights = sorted({ceil_div(queries, groups) for groups in (1, 2, 4, queries)}, reverse=True)
    for rows, tile in product(heights, (8, 16, WARP, 2 * WARP)):
        tiles = ceil_div(keys, tile)
        plan = _Plan(problem, rows, tile, 1)
        wide = _Plan(problem, rows, 2 * tile, 1)
        # A team narrower than a warp is only for a device that cannot hold the next size.
        if not _fits(plan, target) or (tile < WARP and _fits(wide, target)) or (tile > WARP and keys <= WARP):
            continue
        counts = [parts for parts in (1, 2, 4, 6, 9, 12, 17, 24, 33, 48, 66, 132, _MOST_PARTS) if parts <= tiles]
        for steps in sorted({ceil_div(tiles, parts) for parts in (*counts, min(tiles, _MOST_PARTS))}):
            yield {"rows": rows, "tile": tile, "steps": steps}


def _fits(plan: _Plan, target: Target) -> bool:
    registers = min(target.registers_per_core // plan.threads, 255)
    fits_block = plan.threads <= cost.most_threads(target) and plan.shared_bytes <= target.shared_bytes
    return fits_block and plan.held_bytes // 4 + 48 <= registers


def _plan(chain: Chain, target: Target, knobs: Knobs) -> _Plan:
    problem = _analyse(chain, target)
    assert problem is not None, "the space of any other chain is empty"
    return _Plan(problem, **knobs)


def estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    plan = _plan(chain, target, knobs)
    batch, queries, _, depth, columns = plan.problem.core.sizes
    if math.prod(plan.grid) > target.max_grid[0]:
        return cost.IMPOSSIBLE
    sums = 0 if plan.parts == 1 else 4 * batch * queries * plan.parts * (columns + 2)
    main = cost.streaming(
        target,
        chain.traffic + sums,
        blocks=math.prod(plan.grid),
        threads=plan.threads,
        issued=60 + plan.steps * (60 + 2.5 * (depth + max(columns, plan.tile)) + plan.held_bytes / 2),
        moved=plan.steps * plan.held_bytes,
        chain=cost.LATENCY * (1 + plan.steps) + plan.steps * cost.BARRIER * (4 + (plan.tile > WARP)),
        registers=plan.held_bytes // 4 + 48,
    )
    finishing = cost.LAUNCH + 2 * cost.LATENCY + cost.memory_seconds(target, 2 * sums) if sums else 0.0
    others = sum(map.estimate(one, target, map.best_knobs(one, target)).seconds for one in plan.problem.others)
    return Estimate(main.seconds + finishing + others, {**main.features, "parts": plan.parts})


def lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    plan, builder = _plan(chain, target, knobs), Builder()
    batch, queries, _, _, columns = plan.problem.core.sizes
    count = batch * queries * plan.parts
    sizes = {"tops": count, "totals": count, "weighted": count * columns}
    partials = tuple(Buffer(f"partial_{name}", FLOAT32, size) for name, size in sizes.items() if plan.parts > 1)
    with (
        builder.loop("block", math.prod(plan.grid), Loop.BLOCK_X) as block,
        builder.loop("thread", plan.threads, Loop.THREAD_X) as thread,
    ):
        _Block(builder, target, plan, block, thread).run(partials)
    launches = [builder.finish("attend"), *([_finish(plan, target, partials)] if partials else [])]
    for number, other in enumerate(plan.problem.others):
        launches.append(map.launch(f"copy{number}", [other], target, map.best_knobs(other, target)))
    return Program(chain, tuple(launches), partials)


def _finite(top: Expr) -> Expr:
    """What to subtract from the scores: where all are minus infinity, each must still get a weight of zero."""
    return arith.select(arith.equal(top, -math.inf), 0.0, top)


def _write(builder: Builder, core: Attention, point: Mapping[Var, Expr], weighted: Expr, total: Expr) -> None:
    for write in core.writes:
        emit_write(builder, write, {**point, WEIGHTED: core.normalised(weighted, total, 1.0 / total)})


class _Block:
    """Writes the work of one block. Past the last query or key it repeats that one, and stores nothing of it."""

    def __init__(self, builder: Builder, target: Target, plan: _Plan, block: Expr, thread: Expr) -> None:
        self.builder, self.target, self.plan, self.thread = builder, target, plan, thread
        self.problem, self.core, self.team = plan.problem, plan.problem.core, Team(thread, plan.rows, plan.tile)
        _, self.queries, self.keys, self.depth, self.columns = self.core.sizes
        self.batch, self.part, self.group = unflatten(block, plan.grid)
        self.row = self.group * plan.rows + self.team.group
        self.point = self.core.at(batch=self.batch, queries=arith.minimum(self.row, self.queries - 1))
        self.cached_tiles = (
            plan.tiles if self.problem.cached_keys == self.keys else self.problem.cached_keys // plan.tile
        )
        self.held = {
            (side, value): builder.allocate(f"{side.name}_run", value.dtype, plan.items(side) * side.width)
            for side in self.problem.sides
            for value in dict.fromkeys([side.value, *dict(side.copies).values()])
        }
        self.tiles = {
            side: builder.allocate(f"{side.name}_tile", side.value.dtype, plan.tile * side.pitch, Scope.SHARED)
            for side in self.problem.sides
        }
        self.query = builder.allocate("query", FLOAT32, plan.rows * self.depth, Scope.SHARED)
        self.weights = builder.allocate("weights", FLOAT32, plan.threads, Scope.SHARED)
        biases = [load for load in loads(self.core.score) if always_safe(load)]
        self.biases = {load: builder.allocate("bias", load.dtype, 1) for load in biases}
        self.span = math.gcd(self.problem.sides[1].width, 1 << (ceil_div(self.columns, plan.tile) - 1).bit_length())
        self.spans = ceil_div(self.columns, self.span * plan.tile)  # runs of `span` columns that a thread sums

    def run(self, partials: Sequence[Buffer]) -> None:
        builder, plan, first = self.builder, self.plan, self.part * self.plan.steps
        overlaps = intrinsics.AWAIT_INPUTS.runs_on(self.target)
        if overlaps:
            builder.intrinsic(intrinsics.START_NEXT)
        with builder.when(first < self.cached_tiles):  # no other launch touches the copies, which leave the workload
            self._fetch(self._known(first, cached=True))
            self._share_tile(self._known(first, cached=True))
        if overlaps:
            builder.intrinsic(intrinsics.AWAIT_INPUTS)
        self._fetch_biases(first)
        with builder.either(first < self.cached_tiles) as sides:
            for cached in sides:  # the query is in both, so that all their loads set out together
                if not cached:
                    self._fetch(self._known(first, cached))
                self._share_query()
                if not cached:
                    self._share_tile(self._known(first, cached))
        (top,), (total,) = start_totals(builder, _MAX), start_totals(builder, _SUM)
        (sums,) = start_totals(builder, _SUM, self.spans * self.span)
        with builder.loop("step", plan.steps, stop=plan.tiles - first if plan.steps > 1 else None) as step:
            builder.barrier()
            score, following = builder.let("score", self._score(first + step)), first + step + 1
            goes_on = (step + 1 < plan.steps) & (following < plan.tiles)
            with builder.when(goes_on):
                self._fetch_biases(following)
                with builder.either(following < self.cached_tiles) as sides:
                    for cached in sides:
                        self._fetch(self._known(following, cached))
            self._weigh(score, top, total, sums)
            builder.barrier()
            self._add_values(sums)
            if plan.steps > 1:  # outside the condition, where PoCL miscompiles it
                builder.barrier()
            with builder.when(goes_on):
                self._share_tile(following)
        share_totals(builder, self.target, self.team, _SUM, [total])
        with builder.when(self.row < self.queries):
            self._store(partials, top[0], total[0], sums)

    def _runs(self, side: _Side, tile: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Opens the loop over the thread's runs of a tile: each one's register, key, place in the tile and offset."""
        items = self.plan.items(side)
        with self.builder.loop("item", items, self._inner if items > 2 else Loop.UNROLL) as item:
            place, run = unflatten(item * self.plan.threads + self.thread, [self.plan.tile, side.runs])
            yield (
                item * side.width,
                tile * self.plan.tile + arith.minimum(place, self.plan.tile - 1),
                place,
                run * side.width,
            )

    def _at(self, value: Expr, side: _Side, key: Expr, offset: Expr) -> Expr:
        return substitute(value, {**self.point, **self.core.at(keys=key), **bind(side.axes, offset)})

    def _known(self, tile: Expr, cached: bool) -> Expr:
        """With a tile's number clamped to what is known of it, the choice between the cache and new keys folds."""
        if cached:
            return arith.minimum(tile, max(self.cached_tiles - 1, 0))
        return arith.maximum(tile, self.cached_tiles)

    def _fetch(self, tile: Expr) -> None:
        for (side, value), held in self.held.items():
            for register, key, _, offset in self._runs(side, tile):
                with self.builder.loop("lane", side.width, Loop.VECTOR) as lane:
                    element = self._at(value, side, arith.minimum(key, self.keys - 1), offset + lane)
                    self.builder.store(held, register + lane, element)

    def _key(self, tile: Expr) -> Expr:
        return tile * self.plan.tile + self.team.lane

    def _of_key(self, value: Expr, tile: Expr) -> Expr:
        return substitute(value, self.point | self.core.at(keys=arith.minimum(self._key(tile), self.keys - 1)))

    def _fetch_biases(self, tile: Expr) -> None:
        for load, held in self.biases.items():
            self.builder.store(held, 0, self._of_key(load, tile))

    def _share_query(self) -> None:
        builder, lanes = self.builder, self.plan.tile
        width = math.gcd(self.depth, 4, 1 << (ceil_div(self.depth, lanes) - 1).bit_length())
        with builder.loop("item", ceil_div(self.depth, lanes * width), Loop.UNROLL) as item:
            first = (item * lanes + self.team.lane) * width
            with builder.when(first < self.depth), builder.loop("lane", width, Loop.VECTOR) as lane:
                element = substitute(self.problem.q, self.point | self.core.at(depth=first + lane))
                builder.store(self.query, self.team.group * self.depth + first + lane, element)

    def _share_tile(self, tile: Expr) -> None:
        builder = self.builder
        for side in self.problem.sides:
            for register, key, place, offset in self._runs(side, tile):
                with builder.when(place < self.plan.tile), builder.either(key < self.keys) as sides:
                    for inside in sides:
                        with builder.loop("lane", side.width, Loop.VECTOR) as lane:
                            element = self.held[side, side.value][register + lane] if inside else 0
                            builder.store(self.tiles[side], place * side.pitch + offset + lane, element)
                        for kept, value in side.copies if inside else ():
                            with builder.when(self.group < 1), builder.loop("lane", side.width, Loop.VECTOR) as lane:
                                index = self._at(kept.index, side, tile * self.plan.tile + place, offset + lane)
                                builder.store(kept.buffer, index, self.held[side, value][register + lane])

    def _score(self, tile: Expr) -> Expr:
        builder, side, key = self.builder, self.problem.sides[0], self._key(tile)
        (dots,) = start_totals(builder, _SUM, side.width)
        with builder.loop("run", side.runs, self._inner) as run, builder.loop("lane", side.width, Loop.VECTOR) as lane:
            at = run * side.width + lane
            element = arith.cast(self.tiles[side][self.team.lane * side.pitch + at], FLOAT32)
            builder.store(dots, lane, dots[lane] + self.query[self.team.group * self.depth + at] * element)
        score = rewrite.replace(self.core.score, {load: held[0] for load, held in self.biases.items()})
        score = substitute(self._of_key(score, tile), {DOT: _added([dots[n] for n in range(side.width)])})
        first, stop = (substitute(limit, self.point) for limit in (self.core.first, self.core.stop))
        return arith.select((first <= key) & (key < stop), score, -math.inf)

    @property
    def _inner(self) -> Loop:
        """OpenCL compilers are slow on long straight code."""
        return Loop.UNROLL if self.target.kind == "cuda" else Loop.SERIAL

    def _weigh(self, score: Expr, top: Buffer, total: Buffer, sums: Buffer) -> None:
        """Post this key's weight, and bring the sums so far to the scale of the greatest score so far."""
        builder, before = self.builder, self.builder.let("before", top[0])
        builder.store(top, 0, arith.maximum(before, score))
        share_totals(builder, self.target, self.team, _MAX, [top])
        if self.plan.steps > 1:
            shrink = builder.let("shrink", arith.apply("exp", before - _finite(top[0])))
            builder.store(total, 0, total[0] * shrink)
            with builder.loop("at", sums.size, Loop.UNROLL) as at:
                builder.store(sums, at, sums[at] * shrink)
        weight = builder.let("weight", arith.apply("exp", score - _finite(top[0])))
        builder.store(total, 0, total[0] + weight)
        builder.store(self.weights, self.thread, weight)

    def _column(self, item: Expr) -> Expr:
        return (item * self.plan.tile + self.team.lane) * self.span

    def _add_values(self, sums: Buffer) -> None:
        builder, side, span = self.builder, self.problem.sides[1], self.span
        weights = builder.allocate("four_weights", FLOAT32, 4)
        with builder.loop("keys", self.plan.tile // 4, self._inner) as keys:
            with builder.loop("key", 4, Loop.VECTOR) as key:
                builder.store(weights, key, self.weights[self.team.group * self.plan.tile + keys * 4 + key])
            with (
                builder.loop("key", 4, Loop.UNROLL) as key,
                builder.loop("item", self.spans, Loop.UNROLL) as item,
                builder.loop("lane", span, Loop.VECTOR) as lane,
            ):
                column = arith.minimum(self._column(item) // span, self.columns // span - 1) * span + lane
                element = arith.cast(self.tiles[side][(keys * 4 + key) * side.pitch + column], FLOAT32)
                builder.store(sums, item * span + lane, sums[item * span + lane] + weights[key] * element)

    def _store(self, partials: Sequence[Buffer], top: Expr, total: Expr, sums: Buffer) -> None:
        builder, slot = self.builder, (self.batch * self.queries + self.row) * self.plan.parts + self.part
        with builder.when(self.team.lane < 1):
            for buffer, value in zip(partials, (top, total)):
                builder.store(buffer, slot, value)
        with (
            builder.loop("item", self.spans, Loop.UNROLL) as item,
            builder.when(self._column(item) < self.columns),
            builder.loop("lane", self.span, Loop.VECTOR) as lane,
        ):
            column, weighted = self._column(item) + lane, sums[item * self.span + lane]
            if partials:
                builder.store(partials[2], slot * self.columns + column, weighted)
            else:
                point = self.core.at(batch=self.batch, queries=self.row, columns=column)
                _write(builder, self.core, point, weighted, total)


def _added(terms: Sequence[Expr]) -> Expr:
    return terms[0] if len(terms) == 1 else _added(terms[::2]) + _added(terms[1::2])


def _finish(plan: _Plan, target: Target, partials: Sequence[Buffer]) -> Launch:
    """A team for each element of the result, whose threads each take a few of the parts."""
    core, builder, threads = plan.problem.core, Builder(), cost.block_sizes(target, (128,))[0]
    batch, queries, _, _, columns = core.sizes
    outputs = batch * queries * columns
    each = 5 if outputs < 32 * target.cores else 12
    lanes = min(1 << (ceil_div(plan.parts, each) - 1).bit_length(), WARP, threads)
    items = ceil_div(plan.parts, lanes)
    with (
        builder.loop("block", ceil_div(outputs * lanes, threads), Loop.BLOCK_X) as block,
        builder.loop("thread", threads, Loop.THREAD_X) as thread,
    ):
        if intrinsics.START_NEXT.runs_on(target):
            builder.intrinsic(intrinsics.START_NEXT)
            builder.intrinsic(intrinsics.AWAIT_INPUTS)
        team = Team(thread, threads // lanes, lanes)
        output = block * team.groups + team.group
        row, column = unflatten(arith.minimum(output, outputs - 1), [batch * queries, columns])
        tops, totals, sums = held = [builder.allocate("of_part", FLOAT32, items) for _ in partials]
        (top,) = start_totals(builder, _MAX)
        with builder.loop("item", items, Loop.UNROLL) as item:
            slot = row * plan.parts + arith.minimum(item * lanes + team.lane, plan.parts - 1)
            for registers, buffer, index in zip(held, partials, (slot, slot, slot * columns + column)):
                builder.store(registers, item, buffer[index])
            builder.store(top, 0, arith.maximum(top[0], tops[item]))
        share_totals(builder, target, team, _MAX, [top])
        (total,), (weighted,) = start_totals(builder, _SUM), start_totals(builder, _SUM)
        with builder.loop("item", items, Loop.UNROLL) as item:
            share = builder.let("share", arith.apply("exp", tops[item] - _finite(top[0])))
            for result, terms in ((total, totals), (weighted, sums)):
                term = arith.select(item * lanes + team.lane < plan.parts, share * terms[item], 0.0)
                builder.store(result, 0, result[0] + term)
        for result in (total, weighted):
            share_totals(builder, target, team, _SUM, [result])
        with builder.when((output < outputs) & (team.lane < 1)):
            at = unflatten(output, [batch, queries, columns])
            _write(builder, core, core.at(batch=at[0], queries=at[1], columns=at[2]), weighted[0], total[0])
    return builder.finish("finish")


FAMILY = Family("split_attention", space, estimate, lower, takes=Chain)
