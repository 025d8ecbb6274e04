"""The work of one block: its weights, the norm of the rows, the products, and the sums across its warps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import TRUE, ZERO, Expr, Load
from compiler.ir.index import bind, flatten, unflatten
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor import reducer
from compiler.ir.tensor_cores import WARP
from compiler.schedule.gpu import cost, row
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.accumulation import Team, start_totals
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.reduce import vector_widths
from compiler.schedule.gpu.stream.plan import COLUMNS, QUAD, Plan
from compiler.schedule.gpu.stream.weights import Coded, Plain, Weights
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_MOST_NORM_WORDS = 32  # registers for a norm's scale and bias


class Block:
    """Writes the work of one block. Past the last tile or row it repeats that one, and stores nothing of it."""

    def __init__(
        self, builder: Builder, target: Target, plan: Plan, sources: Sequence[Load | None], block: Expr, thread: Expr
    ) -> None:
        self.builder, self.target, self.plan, self.problem = builder, target, plan, plan.problem
        self.block, self.thread = block, thread
        self.group, self.slice, self.lane = unflatten(thread, [plan.groups, plan.slices, WARP])
        self.rows, self.vector = plan.problem.m.extent, plan.problem.vector
        self.instruction = plan.problem.instruction(target)
        self.is_transposed = plan.problem.is_transposed(target)
        self.chains = ceil_div(4, plan.width)  # of sums for one tile, so that an instruction need not wait for the last
        common = builder, target, plan, (block * plan.groups + self.group) * plan.tiles, self.lane
        self.weights: list[Weights] = (
            [Coded(*common, one, cast(Load, source)) for one, source in zip(plan.problem.codings, sources)]
            if plan.problem.codings
            else [Plain(*common, one, source) for one, source in zip(plan.problem.weights, sources)]
        )
        self.staged = builder.allocate("rows", self.problem.a.dtype, self.rows * self.problem.pitch, Scope.SHARED)
        self.items = ceil_div(self.rows * plan.columns, plan.threads)  # the elements that a thread finishes
        self.fetched: dict[Expr, Buffer] = {}

    def run(self) -> None:
        builder, plan, overlaps = self.builder, self.plan, intrinsics.AWAIT_INPUTS.runs_on(self.target)
        if overlaps:
            builder.intrinsic(intrinsics.START_NEXT)
        self._fetch_for_writes(constant=True)
        norm = self._start_norm(self.problem.norm) if self.problem.norm else None
        for weights in self.weights:
            weights.start()
        with builder.loop("slot", plan.depth, Loop.UNROLL) as slot:
            self._fetch_weights(ZERO, slot)
        if overlaps:
            builder.intrinsic(intrinsics.AWAIT_INPUTS)
        self._fetch_for_writes(constant=False)
        if plan.staged:
            self._stage(norm)
            builder.barrier()
        each = self.instruction.sums(COLUMNS) * self.chains if self.instruction else self.rows
        sums = [start_totals(builder, reducer("sum", FLOAT32), plan.tiles * each)[0] for _ in self.weights]
        with builder.loop("round", plan.rounds) as turn, builder.loop("slot", plan.depth, Loop.UNROLL) as slot:
            with builder.when(self._step(turn, slot) < self.problem.steps):
                self._multiply_step(sums, self._step(turn, slot), slot)
            self._fetch_weights(turn + 1, slot)
        boards = [self._post(own) for own in sums]
        builder.barrier()
        self._finish(boards)

    def _step(self, turn: Expr, slot: Expr) -> Expr:
        return (turn * self.plan.depth + slot) * self.plan.slices + self.slice

    def _fetch_weights(self, turn: Expr, slot: Expr) -> None:
        builder, step = self.builder, self._step(turn, slot)
        with builder.when(step < self.problem.steps), builder.loop("tile", self.plan.tiles, Loop.UNROLL) as tile:
            for weights in self.weights:
                weights.fetch(slot, tile, step)

    def _start_norm(self, norm: Kernel) -> row.Emitter:
        """It will write to shared memory."""
        (write,), lanes = norm.writes, self.plan.norm_lanes
        number, k = (flatten(axes, [axis.extent for axis in axes]) for axes in (norm.axes, write.axes))
        shared = replace(norm, writes=(replace(write, buffer=self.staged, index=self.problem.place(number, k)),))
        team = Team(self.thread, self.plan.threads // lanes, lanes)
        emitter = row.Emitter(self.builder, self.target, shared, team, vector_widths(cost.loop_nests(norm))[-1])
        if emitter.constant_words <= _MOST_NORM_WORDS:
            emitter.fetch_constants()
        else:
            emitter.warm_constants(self.block)
        return emitter

    def _stage(self, norm: row.Emitter | None) -> None:
        builder, problem, threads = self.builder, self.problem, self.plan.threads
        if norm:
            for first in range(0, self.rows, norm.team.groups):
                number, may_branch = first + norm.team.group, first > 0 and self.target.kind == "cuda"
                with builder.when(first < problem.rows_used if may_branch else TRUE):
                    norm.run(bind(norm.kernel.axes, arith.minimum(number, self.rows - 1)), number < self.rows)
        # A norm leaves only the zeros after its rows.
        start, width = (problem.k.extent, 1) if norm else (0, problem.run)
        runs = (problem.steps * QUAD * self.vector - start) // width
        with builder.loop("item", ceil_div(self.rows * runs, threads), Loop.UNROLL) as item:
            number, run = unflatten(item * threads + self.thread, [self.rows, runs])
            with builder.when(number < self.rows), builder.loop("lane", width, Loop.VECTOR) as lane:
                k = start + run * width + lane
                builder.store(self.staged, problem.place(number, k), self._element(number, k))

    def _element(self, number: Expr, k: Expr) -> Expr:
        problem = self.problem
        return arith.select(k < problem.k.extent, substitute(problem.a, {problem.m: number, problem.k: k}), 0)

    def _fetch_row(self, number: Expr, step: Expr, piece: Expr) -> Buffer:
        """The elements of a row that go with a piece of the thread's weights."""
        builder, problem = self.builder, self.problem
        run, step = builder.allocate("run", problem.a.dtype, problem.piece), arith.minimum(step, problem.steps - 1)
        length = min(problem.run, problem.piece)
        for first in range(0, problem.piece, length):
            with builder.loop("lane", length, Loop.VECTOR) as lane:
                k = (step * QUAD + self.lane % QUAD) * self.vector + piece * problem.piece + first + lane
                element = self.staged[problem.place(number, k)] if self.plan.staged else self._element(number, k)
                builder.store(run, first + lane, element)
        return run

    def _multiply_step(self, sums: Sequence[Buffer], step: Expr, slot: Expr) -> None:
        multiply = self._multiply_on_cores if self.instruction else self._multiply
        multiply, count = (self._multiply_transposed, 2) if self.is_transposed else (multiply, 1)
        with self.builder.loop("part", self.vector // (count * self.problem.piece), Loop.UNROLL) as part:
            multiply(sums, step, slot, part)

    def _multiply(self, sums: Sequence[Buffer], step: Expr, slot: Expr, piece: Expr) -> None:
        builder, tiles = self.builder, self.plan.tiles
        ready = [weights.floats(slot, step, piece) for weights in self.weights]
        with (
            builder.loop("row", self.rows, Loop.UNROLL) as number,
            builder.when(number // 4 * 4 < self.problem.rows_used),
        ):
            run = self._fetch_row(number, step, piece)
            with (
                builder.loop("lane", run.size, Loop.UNROLL) as lane,
                builder.loop("tile", tiles, Loop.UNROLL) as tile,
            ):
                for own, held in zip(sums, ready):
                    a, b = (
                        arith.cast(x, FLOAT32) for x in (run[lane], held.buffer[held.offset + tile * run.size + lane])
                    )
                    builder.store(own, tile * self.rows + number, own[tile * self.rows + number] + a * b)

    def _multiply_on_cores(self, sums: Sequence[Buffer], step: Expr, slot: Expr, piece: Expr) -> None:
        """The order of k within a step is free, so both operands' fragments are simply a thread's neighbours."""
        builder, problem, tiles, instruction = self.builder, self.problem, self.plan.tiles, self.instruction
        assert instruction is not None
        words, each = problem.piece // 2, instruction.sums(COLUMNS)
        halves = [builder.allocate("pairs", DType.UINT32, words) for _ in range(ceil_div(self.rows, 8))]
        for half, pairs in enumerate(halves):
            self._fetch_pairs(pairs, half * 8 + self.lane // QUAD, step, piece)
        fragments = builder.allocate("fragments", DType.UINT32, 2 * words)
        with builder.loop("word", words, Loop.UNROLL) as word:
            for half in (0, 1):
                builder.store(fragments, word * 2 + half, halves[half][word] if half < len(halves) else 0)
        ready = [weights.pairs(slot, step, piece) for weights in self.weights]
        a, b = instruction.a_registers, instruction.b_registers
        with builder.loop("piece", words // b, Loop.UNROLL) as part, builder.loop("tile", tiles, Loop.UNROLL) as tile:
            for own, held in zip(sums, ready):
                chain = ((slot * (self.vector // problem.piece) + piece) * (words // b) + part) % self.chains
                regions = [
                    Region(own, (tile * self.chains + chain) * each, each),
                    Region(fragments, part * a, a),
                    Region(held.buffer, held.offset + tile * words + part * b, b),
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions)

    def _multiply_transposed(self, sums: Sequence[Buffer], step: Expr, slot: Expr, piece: Expr) -> None:
        """Two pieces, for the instruction's upper and lower rows. Its even and odd columns take what goes with them.

        So of a thread's four sums the first and the last make up one result, and the others mean nothing.
        """
        builder, tiles, instruction = self.builder, self.plan.tiles, self.instruction
        assert instruction is not None
        words, each = self.problem.piece // 2, instruction.sums(COLUMNS)
        a, b, pairs = instruction.a_registers, instruction.b_registers, builder.allocate("pairs", DType.UINT32, words)
        number, side, _ = unflatten(self.lane, [QUAD, 2, QUAD])
        self._fetch_pairs(pairs, number, step, piece * 2 + side)
        for own, weights in zip(sums, self.weights):
            halves = [weights.pairs(slot, step, piece * 2 + half).buffer for half in (0, 1)]
            fragments = builder.allocate("fragments", DType.UINT32, 2 * tiles * words)
            with builder.loop("word", tiles * words, Loop.UNROLL) as word:
                for half, decoded in enumerate(halves):
                    builder.store(fragments, word * 2 + half, decoded[word])
            with builder.loop("tile", tiles, Loop.UNROLL) as tile, builder.loop("piece", words // b, Loop.UNROLL) as n:
                chain = ((slot * 2 + piece) * (words // b) + n) % self.chains
                regions = [
                    Region(own, (tile * self.chains + chain) * each, each),
                    Region(fragments, tile * 2 * words + n * a, a),
                    Region(pairs, n * b, b),
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions)

    def _fetch_pairs(self, pairs: Buffer, number: Expr, step: Expr, piece: Expr) -> None:
        builder = self.builder
        run = lying = self._fetch_row(arith.minimum(number, self.rows - 1), step, piece)
        if self.problem.codings:
            run = builder.allocate("paired", run.dtype, run.size)
            with builder.loop("lane", run.size, Loop.UNROLL) as lane:
                builder.store(run, lane, lying[self.problem.pairing(lane)])
        builder.intrinsic(intrinsics.COPY, [Region(pairs, ZERO, pairs.size), Region(run, ZERO, run.size)])

    def _post(self, sums: Buffer) -> Buffer:
        """To shared memory, by post, row and column."""
        builder, plan = self.builder, self.plan
        shape = [plan.posts(self.target), self.rows, plan.columns]
        board = builder.allocate("posted", FLOAT32, math.prod(shape), Scope.SHARED)
        quad, member = unflatten(self.lane, [COLUMNS, QUAD])
        with builder.loop("tile", plan.tiles, Loop.UNROLL) as tile:
            first = (self.group * plan.tiles + tile) * COLUMNS
            if self.is_transposed:
                with builder.when(member < self.rows):
                    own: list[Expr] = [
                        sums[(tile * self.chains + n) * 4 + at] for n in range(self.chains) for at in (0, 3)
                    ]
                    builder.store(board, flatten([self.slice, member, first + quad], shape), reduce(arith.add, own))
            elif self.instruction:
                with (
                    builder.loop("half", ceil_div(self.rows, 8), Loop.UNROLL) as half,
                    builder.when(half * 8 + quad < self.rows),
                    builder.loop("lane", 2, Loop.VECTOR) as lane,
                ):
                    index = flatten([self.slice, half * 8 + quad, first + member * 2 + lane], shape)
                    terms: list[Expr] = [
                        sums[(tile * self.chains + n) * 4 + half * 2 + lane] for n in range(self.chains)
                    ]
                    builder.store(board, index, reduce(arith.add, terms))
            else:
                with builder.loop("row", self.rows, Loop.UNROLL) as number:
                    index = flatten([self.slice * QUAD + member, number, first + quad], shape)
                    builder.store(board, index, sums[tile * self.rows + number])
        return board

    def _output(self, item: Expr) -> tuple[Expr, Expr]:
        number, column = unflatten(item * self.plan.threads + self.thread, [self.rows, self.plan.columns])
        return number, self.block * self.plan.columns + column

    def _fetch_for_writes(self, constant: bool) -> None:
        """A bias or a residual sets out with the operands, so that nothing is waited for after the product."""
        builder, m, n = self.builder, self.problem.m, self.problem.n
        for load in loads(*[write.value for write in self.problem.writes]):
            if load.buffer.constant == constant and always_safe(load) and self.items * len(self.fetched) < 16:
                self.fetched[load] = builder.allocate("fetched", load.dtype, self.items)
                with builder.loop("item", self.items, Loop.UNROLL) as item:
                    point = {axis: arith.minimum(at, axis.hi) for axis, at in zip((m, n), self._output(item))}
                    self._fetch_one(Region(self.fetched[load], item, 1), substitute(load, point))

    def _fetch_one(self, to: Region, value: Expr) -> None:
        fetch(self.builder, self.target, to, lambda _: value)

    def _finish(self, boards: Sequence[Buffer]) -> None:
        builder, problem, size = self.builder, self.problem, self.rows * self.plan.columns
        with builder.loop("item", self.items, Loop.UNROLL) as item:
            number, column = self._output(item)
            with builder.when((number < self.rows) & (column < problem.n.extent)):
                point = {problem.m: number, problem.n: column}
                for board, result in zip(boards, problem.results):
                    (total,) = start_totals(builder, reducer("sum", FLOAT32))
                    with builder.loop("post", board.size // size, Loop.UNROLL) as post:
                        builder.store(total, 0, total[0] + board[post * size + item * self.plan.threads + self.thread])
                    point[result] = total[0]
                ready = {load: held[item] for load, held in self.fetched.items()}
                for write in problem.writes:
                    emit_write(builder, replace(write, value=rewrite.replace(write.value, ready)), point)
