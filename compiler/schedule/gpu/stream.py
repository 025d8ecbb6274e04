"""The `stream` family: a product of few rows with constant weights, which it reads once, at the memory's rate.

The weights are packed in the order of the threads that use them, and go straight to registers. A block asks for them
before it waits for its inputs, so that they arrive while the kernels ahead of it run. A chain may put a norm of the
rows first, which each block computes for itself, and may have several products of the same rows, as a gated pair does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import product
from typing import Any

from compiler.graph import gated
from compiler.graph.traits import FEW_ROWS
from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT16, FLOAT32, DType
from compiler.ir.expr import ZERO, Expr, Var
from compiler.ir.index import bind, flatten, unflatten, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor import reducer
from compiler.ir.tensor_cores import WARP, MatrixInstruction, find_instruction
from compiler.ir.unfused import parts_of
from compiler.schedule.contraction import Contraction, Operand, recognise
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import accumulation, cost, row
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.accumulation import Team, start_totals
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.reduce import vector_widths
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div, emit_write, packing
from compiler.targets import Target

# In one step a warp takes a tile of 8 columns, each with 4 threads that hold 16 bytes of it: a tensor core's fragment.
_COLUMNS, _QUAD, _BYTES = 8, 4, 16
_LEAST_WEIGHTS = 1 << 12
_MOST_NORM_WORDS = 32  # registers for a norm's scale and bias
_MOST_HELD = 40  # loads in a thread's registers


@dataclass(frozen=True, eq=False)
class _Problem:
    """The products' operands and writes are in terms of three flat axes: `m`, `n` and `k`."""

    norm: Kernel | None  # it makes `a`
    m: Var
    n: Var
    k: Var
    a: Expr
    weights: tuple[Expr, ...]
    results: tuple[Var, ...]
    writes: tuple[Write, ...]

    @property
    def vector(self) -> int:
        return _BYTES // self.weights[0].dtype.bytes

    @property
    def steps(self) -> int:
        return ceil_div(self.k.extent, _QUAD * self.vector)

    @property
    def pitch(self) -> int:
        """Of the rows in shared memory. Odd in steps, so that two rows' quads meet no bank twice."""
        return (self.steps | 1) * _QUAD * self.vector

    def instruction(self, target: Target) -> MatrixInstruction | None:
        halves = self.a.dtype is self.weights[0].dtype is FLOAT16
        return find_instruction("mma", FLOAT16, FLOAT32, target) if halves else None


@lru_cache(maxsize=256)
def _analyse(whole: Kernel | Chain, target: Target) -> _Problem | None:
    parts = parts_of(whole)
    norm = with_rough_maths(parts[0], target) if parts[1:] and row.analyse(parts[0]) else None
    first = int(norm is not None)
    kernel = gated.merged(whole.after(first)) if isinstance(whole, Chain) and parts[first + 1 :] else parts[first]
    if kernel is None or kernel.outputs != whole.outputs or any(write.axes for write in kernel.writes):
        return None
    results = tuple(result for reduction in kernel.reductions for result in reduction.results)
    products = [found for one in kernel.reductions if (found := _of_few_rows(replace(kernel, reductions=(one,))))]
    kinds = {(one.m, one.n, one.k, one.a.value, one.b.stored.dtype) for one in products}
    if len(products) != len(results) or len(kinds) != 1 or any(one.b.value.vars & {*results} for one in products):
        return None
    m, n, k = (Var(name, extent, uid=1) for name, extent in zip("mnk", products[0].sizes[1:]))
    point = products[0].at(m=m, n=n, k=k)
    a, *weights = (substitute(_narrow(one), point) for one in (products[0].a, *(one.b for one in products)))
    writes = with_rough_maths(kernel, target).changed(lambda value: substitute(value, point)).writes
    if norm and not _makes(norm, a, m, k, writes):
        return None
    return _Problem(norm, m, n, k, a, tuple(weights), results, writes)


def _of_few_rows(kernel: Kernel) -> Contraction | None:
    if (found := recognise(kernel)) is None or found.batch or found.dtype is not FLOAT32:
        return None
    found = found.swapped() if found.a.constant else found
    _, m, n, k = found.sizes
    is_float = found.a.stored.dtype.is_float and found.b.stored.dtype.is_float
    return found if found.b.constant and is_float and 0 < m <= FEW_ROWS and n * k >= _LEAST_WEIGHTS else None


def _narrow(operand: Operand) -> Expr:
    return arith.select(operand.mask, operand.stored, 0)


def _makes(norm: Kernel, a: Expr, m: Var, k: Var, writes: Sequence[Write]) -> bool:
    """Whether the rows that the norm writes are those of the operand, and are needed for nothing else."""
    write, *others = norm.writes
    is_needed = any(load.buffer == write.buffer for load in loads(*[later.value for later in writes]))
    if others or is_needed or (volume(norm.axes), volume(write.axes)) != (m.extent, k.extent):
        return False
    return a is write.buffer[substitute(write.index, {**bind(norm.axes, m), **bind(write.axes, k)})]


@dataclass(frozen=True)
class _Plan:
    """A block has `groups` by `slices` warps. A group has `tiles` tiles of each product, and its warps take turns at
    the steps along k, each with `depth` steps of weights on their way. `staged` rows go through shared memory."""

    problem: _Problem
    tiles: int
    groups: int
    slices: int
    depth: int
    staged: bool

    @property
    def threads(self) -> int:
        return self.groups * self.slices * WARP

    @property
    def columns(self) -> int:
        return self.groups * self.tiles * _COLUMNS

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.n.extent, self.columns)

    @property
    def width(self) -> int:
        """The loads of one thread in one step."""
        return self.tiles * len(self.problem.weights)

    @property
    def rounds(self) -> int:
        return ceil_div(self.problem.steps, self.slices * self.depth)

    @property
    def norm_lanes(self) -> int:
        most = max(self.threads >> (self.problem.m.extent - 1).bit_length(), min(WARP, self.threads))
        return min(most, 1 << (ceil_div(self.problem.k.extent, self.problem.vector) - 1).bit_length())

    @property
    def norm_passes(self) -> int:
        """Each takes as many rows as there are teams."""
        return ceil_div(self.problem.m.extent * self.norm_lanes, self.threads) if self.problem.norm else 0

    @property
    def norm_elements(self) -> int:
        """Of one thread."""
        return self.norm_passes * ceil_div(self.problem.k.extent, self.norm_lanes)

    def posts(self, target: Target) -> int:
        """The partial sums of one element."""
        return self.slices * (1 if self.problem.instruction(target) else _QUAD)

    def shared_bytes(self, target: Target) -> int:
        problem, rows = self.problem, self.problem.m.extent
        sums = 4 * self.posts(target) * rows * self.columns * len(problem.weights)
        norm = self.norm_passes * accumulation.shared_bytes(problem.norm, self.threads) if problem.norm else 0
        return sums + norm + self.staged * rows * problem.pitch * problem.a.dtype.bytes + 128

    def registers(self, target: Target) -> int:
        problem, rows = self.problem, self.problem.m.extent
        on_cores = problem.instruction(target) is not None
        sums, operand = (4, 4 * ceil_div(rows, 8)) if on_cores else (rows, min(rows, 4) * problem.vector)
        norm = 2 * ceil_div(problem.k.extent, self.norm_lanes) if problem.norm else 0
        main = max(self.width, 4) * sums + operand * (2 if self.staged else min(self.depth, 8))
        return 24 + 4 * self.width * self.depth + max(main, norm)


def space(whole: Kernel | Chain, target: Target) -> Iterator[Knobs]:
    if (problem := _analyse(whole, target)) is None:
        return
    count = ceil_div(problem.n.extent, _COLUMNS)
    spans = {1, 2, 4} | {ceil_div(count, target.cores * waves) for waves in (1, 2)}
    shapes = {(ceil_div(span, groups), groups) for span in spans for groups in (1, 2, 4) if groups <= span <= count}
    for (tiles, groups), slices in product(sorted(shapes), (1, 2, 4, 8, 16)):
        threads, turns = groups * slices * WARP, ceil_div(problem.steps, slices)
        if threads > min(cost.most_threads(target), 512) or slices > problem.steps or (threads < 128 and turns > 4):
            continue
        most = [
            held // (tiles * len(problem.weights)) for held in (8, 16, _MOST_HELD)[: 1 + 2 * (target.kind == "cuda")]
        ]
        depths = {ceil_div(turns, ceil_div(turns, depth)) for depth in most if depth}
        for depth, staged in product(sorted(depths), (True,) if problem.norm else (False, True)):
            plan = _Plan(problem, tiles, groups, slices, depth, staged)
            registers = min(target.registers_per_core // threads, 255)
            is_short = plan.norm_elements <= (128 if target.kind == "cuda" else 32)
            if is_short and plan.registers(target) <= registers and plan.shared_bytes(target) <= target.shared_bytes:
                yield {"tiles": tiles, "groups": groups, "slices": slices, "depth": depth, "staged": staged}


def _plan(whole: Kernel | Chain, target: Target, knobs: Knobs) -> _Plan:
    problem = _analyse(whole, target)
    assert problem is not None, "the space of any other kernel is empty"
    return _Plan(problem, **knobs)


def estimate(whole: Kernel | Chain, target: Target, knobs: Knobs) -> Estimate:
    plan = _plan(whole, target, knobs)
    problem, rows = plan.problem, plan.problem.m.extent
    if plan.blocks > target.max_grid[0]:
        return cost.IMPOSSIBLE
    turns = plan.rounds * plan.depth
    each = 3.0 if problem.instruction(target) else problem.vector * (rows + (problem.vector > 4)) + 1
    reads = ceil_div(rows, 8) if problem.instruction(target) else rows
    issued = 40 + turns * (plan.width * each + 2 * reads) + plan.posts(target) * len(problem.weights)
    chain = cost.LATENCY * (1 + plan.rounds + (0 if plan.staged else turns / 16)) + cost.BARRIER * (1 + plan.staged)
    if problem.norm:
        issued += plan.norm_elements * 12
        chain += plan.norm_passes * len(problem.norm.reductions) * 3 * cost.BARRIER
    moved = turns * plan.width * _BYTES + rows * problem.k.extent * problem.a.dtype.bytes / plan.threads
    return cost.streaming(
        target,
        whole.traffic,
        blocks=plan.blocks,
        threads=plan.threads,
        issued=issued,
        moved=moved,
        chain=chain,
        registers=plan.registers(target),
    )


def lower(whole: Kernel | Chain, target: Target, knobs: Knobs) -> Program:
    plan, builder = _plan(whole, target, knobs), Builder()
    packings = tuple(_packing(plan.problem, f"packed{number}", one) for number, one in enumerate(plan.problem.weights))
    with (
        builder.loop("block", plan.blocks, Loop.BLOCK_X) as block,
        builder.loop("thread", plan.threads, Loop.THREAD_X) as thread,
    ):
        _Block(builder, target, plan, [one.outputs[0] for one in packings], block, thread).run()
    return Program(whole, (builder.finish("stream"),), (), packings)


def _packing(problem: _Problem, name: str, weights: Expr) -> Kernel:
    """By tile, step and thread, with zeros past the edges. It is the same for all knobs."""
    extents = [ceil_div(problem.n.extent, _COLUMNS), problem.steps, _COLUMNS, _QUAD * problem.vector]
    tile, step, column, offset = axes = [Var(f"i{number}", extent) for number, extent in enumerate(extents)]
    n, k = tile * _COLUMNS + column, step * offset.extent + offset
    element = substitute(weights, {problem.n: n, problem.k: k})
    return packing(name, axes, arith.select((n < problem.n.extent) & (k < problem.k.extent), element, 0))


class _Block:
    """Writes the work of one block. Past the last tile or row it repeats that one, and stores nothing of it."""

    def __init__(
        self, builder: Builder, target: Target, plan: _Plan, packed: Sequence[Buffer], block: Expr, thread: Expr
    ) -> None:
        self.builder, self.target, self.plan, self.problem = builder, target, plan, plan.problem
        self.packed, self.block, self.thread = packed, block, thread
        self.group, self.slice, self.lane = unflatten(thread, [plan.groups, plan.slices, WARP])
        self.rows, self.vector = plan.problem.m.extent, plan.problem.vector
        self.instruction = plan.problem.instruction(target)
        self.chains = ceil_div(4, plan.width)  # of sums for one tile, so that an instruction need not wait for the last
        size = plan.depth * plan.tiles * self.vector
        self.held = [self._registers("weights", buffer.dtype, size) for buffer in packed]
        self.staged = builder.allocate("rows", self.problem.a.dtype, self.rows * self.problem.pitch, Scope.SHARED)
        self.items = ceil_div(self.rows * plan.columns, plan.threads)  # the elements that a thread finishes
        self.fetched: dict[Expr, Buffer] = {}

    def _registers(self, name: str, dtype: DType, size: int) -> Buffer:
        """A matrix instruction takes pairs of halves."""
        if self.instruction:
            return self.builder.allocate(name, DType.UINT32, size // 2)
        return self.builder.allocate(name, dtype, size)

    def run(self) -> None:
        builder, plan, overlaps = self.builder, self.plan, intrinsics.AWAIT_INPUTS.runs_on(self.target)
        if overlaps:
            builder.intrinsic(intrinsics.START_NEXT)
        self._fetch_for_writes(constant=True)
        norm = self._start_norm(self.problem.norm) if self.problem.norm else None
        with builder.loop("slot", plan.depth, Loop.UNROLL) as slot:
            self._fetch_weights(ZERO, slot)
        if overlaps:
            builder.intrinsic(intrinsics.AWAIT_INPUTS)
        self._fetch_for_writes(constant=False)
        if plan.staged:
            self._stage(norm)
            builder.barrier()
        each = self.instruction.sums(_COLUMNS) * self.chains if self.instruction else self.rows
        sums = [start_totals(builder, reducer("sum", FLOAT32), plan.tiles * each)[0] for _ in self.packed]
        with builder.loop("round", plan.rounds) as turn, builder.loop("slot", plan.depth, Loop.UNROLL) as slot:
            with builder.when(self._step(turn, slot) < self.problem.steps):
                (self._multiply_on_cores if self.instruction else self._multiply)(sums, self._step(turn, slot), slot)
            self._fetch_weights(turn + 1, slot)
        boards = [self._post(own) for own in sums]
        builder.barrier()
        self._finish(boards)

    def _step(self, turn: Expr, slot: Expr) -> Expr:
        return (turn * self.plan.depth + slot) * self.plan.slices + self.slice

    def _fetch_weights(self, turn: Expr, slot: Expr) -> None:
        builder, plan, step = self.builder, self.plan, self._step(turn, slot)
        last = ceil_div(self.problem.n.extent, _COLUMNS) - 1
        with builder.when(step < self.problem.steps), builder.loop("tile", plan.tiles, Loop.UNROLL) as tile:
            number = arith.minimum((self.block * plan.groups + self.group) * plan.tiles + tile, last)
            index = flatten([number, step, self.lane], [last + 1, self.problem.steps, WARP]) * self.vector
            for held, packed in zip(self.held, self.packed):
                count = _BYTES // held.dtype.bytes
                regions = [Region(held, (slot * plan.tiles + tile) * count, count), Region(packed, index, self.vector)]
                once = intrinsics.LOAD_ONCE
                builder.intrinsic(once if once.runs_on(self.target) else intrinsics.COPY, regions)

    def _start_norm(self, norm: Kernel) -> row.Emitter:
        """It will write to shared memory."""
        (write,), lanes = norm.writes, self.plan.norm_lanes
        number, k = (flatten(axes, [axis.extent for axis in axes]) for axes in (norm.axes, write.axes))
        shared = replace(norm, writes=(replace(write, buffer=self.staged, index=number * self.problem.pitch + k),))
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
            for number in (first + norm.team.group for first in range(0, self.rows, norm.team.groups)):
                norm.run(bind(norm.kernel.axes, arith.minimum(number, self.rows - 1)), number < self.rows)
        # A norm leaves only the zeros after its rows.
        start, width = (problem.k.extent, 1) if norm else (0, self.vector)
        runs = (problem.steps * _QUAD * self.vector - start) // width
        with builder.loop("item", ceil_div(self.rows * runs, threads), Loop.UNROLL) as item:
            number, run = unflatten(item * threads + self.thread, [self.rows, runs])
            with builder.when(number < self.rows), builder.loop("lane", width, Loop.VECTOR) as lane:
                k = start + run * width + lane
                builder.store(self.staged, number * problem.pitch + k, self._element(number, k))

    def _element(self, number: Expr, k: Expr) -> Expr:
        problem = self.problem
        return arith.select(k < problem.k.extent, substitute(problem.a, {problem.m: number, problem.k: k}), 0)

    def _fetch_row(self, number: Expr, step: Expr) -> Buffer:
        """The elements of a row that go with the thread's weights."""
        builder, run = self.builder, self.builder.allocate("run", self.problem.a.dtype, self.vector)
        step = arith.minimum(step, self.problem.steps - 1)
        with builder.loop("lane", self.vector, Loop.VECTOR) as lane:
            k = (step * _QUAD + self.lane % _QUAD) * self.vector + lane
            element = self.staged[number * self.problem.pitch + k] if self.plan.staged else self._element(number, k)
            builder.store(run, lane, element)
        return run

    def _multiply(self, sums: Sequence[Buffer], step: Expr, slot: Expr) -> None:
        builder, tiles = self.builder, self.plan.tiles
        with builder.loop("row", self.rows, Loop.UNROLL) as number:
            run = self._fetch_row(number, step)
            with (
                builder.loop("lane", self.vector, Loop.UNROLL) as lane,
                builder.loop("tile", tiles, Loop.UNROLL) as tile,
            ):
                for own, held in zip(sums, self.held):
                    a, b = (
                        arith.cast(x, FLOAT32) for x in (run[lane], held[(slot * tiles + tile) * self.vector + lane])
                    )
                    builder.store(own, tile * self.rows + number, own[tile * self.rows + number] + a * b)

    def _multiply_on_cores(self, sums: Sequence[Buffer], step: Expr, slot: Expr) -> None:
        """The order of k within a step is free, so both operands' fragments are simply a thread's 16 bytes."""
        builder, tiles, instruction = self.builder, self.plan.tiles, self.instruction
        assert instruction is not None
        words, each = _BYTES // 4, instruction.sums(_COLUMNS)
        halves = [self._registers("pairs", FLOAT16, self.vector) for _ in range(ceil_div(self.rows, 8))]
        for half, pairs in enumerate(halves):
            run = self._fetch_row(arith.minimum(half * 8 + self.lane // _QUAD, self.rows - 1), step)
            builder.intrinsic(intrinsics.COPY, [Region(pairs, ZERO, words), Region(run, ZERO, self.vector)])
        fragments = builder.allocate("fragments", DType.UINT32, 2 * words)
        with builder.loop("word", words, Loop.UNROLL) as word:
            for half in (0, 1):
                builder.store(fragments, word * 2 + half, halves[half][word] if half < len(halves) else 0)
        a, b = instruction.a_registers, instruction.b_registers
        with builder.loop("piece", words // b, Loop.UNROLL) as piece, builder.loop("tile", tiles, Loop.UNROLL) as tile:
            for own, held in zip(sums, self.held):
                weights = Region(held, (slot * tiles + tile) * words + piece * b, b)
                chain = (slot * (words // b) + piece) % self.chains
                regions = [
                    Region(own, (tile * self.chains + chain) * each, each),
                    Region(fragments, piece * a, a),
                    weights,
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions)

    def _post(self, sums: Buffer) -> Buffer:
        """To shared memory, by post, row and column."""
        builder, plan = self.builder, self.plan
        shape = [plan.posts(self.target), self.rows, plan.columns]
        board = builder.allocate("posted", FLOAT32, math.prod(shape), Scope.SHARED)
        quad, member = unflatten(self.lane, [_COLUMNS, _QUAD])
        with builder.loop("tile", plan.tiles, Loop.UNROLL) as tile:
            first = (self.group * plan.tiles + tile) * _COLUMNS
            if self.instruction:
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
                    index = flatten([self.slice * _QUAD + member, number, first + quad], shape)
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


FAMILY = Family[Any]("stream", space, estimate, lower, takes=(Kernel, Chain))
