"""The launch in which each block attends to its share of the keys, and the one that combines the shares."""

import math
from collections.abc import Iterator, Mapping, Sequence

from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import TRUE, Expr, Var
from compiler.ir.index import as_index, bind, unflatten, volume
from compiler.ir.loop import Launch, Loop
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor import reducer
from compiler.ir.tensor_cores import WARP
from compiler.schedule.attention import DOT, WEIGHTED, Attention
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.accumulation import Team, share_totals, start_totals
from compiler.schedule.gpu.split_attention.plan import Plan, Side
from compiler.schedule.gpu.walk import await_inputs, span
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_MAX, _SUM = reducer("max", FLOAT32), reducer("sum", FLOAT32)


def _finite(top: Expr) -> Expr:
    """What to subtract from the scores: where all are minus infinity, each must still get a weight of zero."""
    return arith.select(arith.equal(top, -math.inf), 0.0, top)


def _write(builder: Builder, core: Attention, point: Mapping[Var, Expr], weighted: Expr, total: Expr) -> None:
    for write in core.writes:
        emit_write(builder, write, {**point, WEIGHTED: core.normalised(weighted, total, 1.0 / total)})


def attend(builder: Builder, target: Target, plan: Plan, block: Expr, thread: Expr, partials: Sequence[Buffer]) -> None:
    problem, first = plan.problem, math.prod(plan.grid)
    if intrinsics.START_NEXT.runs_on(target):
        builder.intrinsic(intrinsics.START_NEXT)
    if any(buffer.sizes and buffer not in problem.chain.given for buffer in problem.chain.inputs):
        await_inputs(builder, target)
    work = Block(builder, target, plan, arith.minimum(block, first - 1), thread)
    with builder.either(is_needed := (block < first) & work.is_needed) as sides:
        for attends in sides:
            if attends:
                work.run(partials)
                if is_needed is not TRUE and target.kind == "opencl":  # as in `walk.blocks`
                    builder.barrier()
                continue
            await_inputs(builder, target)  # lest the launch end before the one ahead of it
            for kernel, count in zip(problem.appending, plan.appending_blocks):
                element, first = (block - first) * plan.threads + thread, first + count
                with builder.when((element >= 0) & (element < volume(kernel.axes))):
                    emit_write(builder, kernel.writes[0], bind(kernel.axes, arith.maximum(element, 0)))


class Block:
    """Writes the work of one block. Past the last query or key it repeats that one, and stores nothing of it."""

    def __init__(self, builder: Builder, target: Target, plan: Plan, block: Expr, thread: Expr) -> None:
        self.builder, self.target, self.plan, self.thread = builder, target, plan, thread
        self.problem, self.core, self.team = plan.problem, plan.problem.core, Team(thread, plan.rows, plan.tile)
        _, self.queries, self.keys, self.depth, self.columns = self.core.sizes
        self.batch, self.part, self.group = unflatten(block, plan.grid)
        self.row = self.group * plan.rows + self.team.group
        self.point = self.core.at(batch=self.batch, queries=arith.minimum(self.row, self.queries - 1))
        if (stored := self.problem.stored_keys) is not None:
            self.cached_tiles = stored // plan.tile
        else:
            cached = self.problem.cached_keys
            self.cached_tiles = as_index(plan.tiles if cached == self.keys else cached // plan.tile)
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

    @property
    def is_needed(self) -> Expr:
        core, limits = self.core, dict(self.core.limits)
        inside = [self.point[axis] < limits[axis] for axis in core.batch if axis in limits]
        has_rows = self.group * self.plan.rows < span(core.queries, limits)
        return arith.all_of(*inside, (self.group < 1) | has_rows, self.plan.is_used(self.part))

    def run(self, partials: Sequence[Buffer]) -> None:
        builder, plan = self.builder, self.plan
        first, steps, tiles = (
            arith.minimum(self.part * plan.steps_used, plan.tiles - 1),
            plan.steps_used,
            plan.tiles_used,
        )
        with builder.when(first < self.cached_tiles):  # no other launch touches the copies, which leave the workload
            self._fetch(first, cached=True)
            self._share_tile(self._known(first, cached=True))
        await_inputs(builder, self.target)
        self._fetch_biases(first)
        with builder.either(first < self.cached_tiles) as sides:
            for cached in sides:  # the query is in both, so that all their loads set out together
                if not cached:
                    self._fetch(first, cached)
                self._share_query()
                if not cached:
                    self._share_tile(self._known(first, cached))
        (top,), (total,) = start_totals(builder, _MAX), start_totals(builder, _SUM)
        (sums,) = start_totals(builder, _SUM, self.spans * self.span)
        stop = tiles - first if steps.lo == plan.steps else arith.minimum(tiles - first, steps)
        with builder.loop("step", plan.steps, stop=stop if plan.steps > 1 else None) as step:
            builder.barrier()
            score, following = builder.let("score", self._score(first + step)), first + step + 1
            goes_on = (step + 1 < steps) & (following < tiles)
            with builder.when(goes_on):
                self._fetch_biases(following)
                with builder.either(following < self.cached_tiles) as sides:
                    for cached in sides:
                        self._fetch(following, cached)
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

    def _runs(self, side: Side, tile: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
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

    def _at(self, value: Expr, side: Side, key: Expr, offset: Expr) -> Expr:
        return substitute(value, {**self.point, **self.core.at(keys=key), **bind(side.axes, offset)})

    def _known(self, tile: Expr, cached: bool) -> Expr:
        """With a tile's number clamped to what is known of it, the choice between the cache and new keys folds."""
        if cached:
            return arith.minimum(tile, max(self.cached_tiles.hi - 1, 0))
        return arith.maximum(tile, self.cached_tiles.lo)

    def _fetch(self, tile: Expr, cached: bool) -> None:
        tile, (axis,), stored = self._known(tile, cached), self.core.keys, self.problem.stored_keys
        known = {axis < stored: TRUE} if cached and stored is not None else {}
        for (side, whole), held in self.held.items():
            value = rewrite.replace(whole, known)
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


def finish(plan: Plan, target: Target, partials: Sequence[Buffer]) -> Launch:
    """A team for each element of the result, whose threads each take a few of the parts."""
    core, builder, threads = plan.problem.core, Builder(), cost.block_sizes(target, (128,))[0]
    batch, queries, _, _, columns = core.sizes
    outputs = batch * queries * columns
    each = 5 if outputs < 32 * target.cores else 12
    lanes = min(1 << (ceil_div(plan.parts, each) - 1).bit_length(), WARP, threads)
    items, is_whole = ceil_div(plan.parts, lanes), plan.tiles_used.lo == plan.tiles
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
            part = item * lanes + team.lane
            slot = row * plan.parts + arith.minimum(
                part if is_whole else arith.select(plan.is_used(part), part, 0), plan.parts - 1
            )
            for registers, buffer, index in zip(held, partials, (slot, slot, slot * columns + column)):
                builder.store(registers, item, buffer[index])
            builder.store(top, 0, arith.maximum(top[0], tops[item]))
        share_totals(builder, target, team, _MAX, [top])
        (total,), (weighted,) = start_totals(builder, _SUM), start_totals(builder, _SUM)
        with builder.loop("item", items, Loop.UNROLL) as item:
            share = builder.let("share", arith.apply("exp", tops[item] - _finite(top[0])))
            for result, terms in ((total, totals), (weighted, sums)):
                part = item * lanes + team.lane
                term = arith.select(part < plan.parts if is_whole else plan.is_used(part), share * terms[item], 0.0)
                builder.store(result, 0, result[0] + term)
        for result in (total, weighted):
            share_totals(builder, target, team, _SUM, [result])
        with builder.when((output < outputs) & (team.lane < 1)):
            at = unflatten(output, [batch, queries, columns])
            _write(builder, core, core.at(batch=at[0], queries=at[1], columns=at[2]), weighted[0], total[0])
    return builder.finish("finish")
