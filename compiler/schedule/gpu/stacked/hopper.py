"""The launch of two stacked products. A tile's rows stay in shared memory, while both weights stream past in chunks.

A group finishes one chunk of the first product while the tensor cores add the chunk before it to the second.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import TRUE, ZERO, Expr, Var
from compiler.ir.index import as_index, bind, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor_cores import WARP, WARP_GROUP
from compiler.schedule.gpu.contract.boxes import LINE, STRIP
from compiler.schedule.gpu.contract.engine import Slots, Tiles, share_registers
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.contract.matrix import Matrix, Problem, packed
from compiler.schedule.gpu.contract.output import Epilogue, Tile, warm_epilogue
from compiler.schedule.gpu.stacked.tiling import BESIDE, HEIGHT, RUN, SPAN, Tiling, extra_words
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_AHEAD = 3  # chunks by which the shared cache is asked ahead for what the first epilogue loads


def program(tiling: Tiling, target: Target) -> Program:
    stack, builder, hidden = tiling.stack, Builder(), tiling.steps * tiling.chunk
    ups = [_packed(one.b, f"up{n}", hidden, tiling.depths[n], is_passed=False) for n, one in enumerate(stack.ups)]
    down, down_filler = _packed(stack.second.b, "down", tiling.width, hidden, is_passed=True)
    matrices = [one.a for one in stack.ups], [up for up, _ in ups], [down]
    consumers = tiling.groups * WARP_GROUP
    with (
        builder.loop("block", tiling.blocks(target), Loop.BLOCK_X) as block,
        builder.loop("thread", tiling.threads, Loop.THREAD_X) as thread,
    ):
        roles = _Roles(builder, target, tiling, matrices, block, thread)
        with builder.either(thread < consumers) as sides:
            for multiplies in sides:
                if tiling.shares_registers:
                    share_registers(builder, tiling.groups, tiling.resident, multiplies)
                with builder.when(TRUE if multiplies else thread <= consumers):
                    (roles.consume if multiplies else roles.produce)()
    launch = builder.finish("stacked", [found.tensor_map for found in roles.maps.values()], tiling.resident)
    return Program(stack.chain, (launch,), (), (*[filler for _, filler in ups], down_filler))


def _column(position: Expr) -> Expr:
    """The column whose weights are packed at a position. The instruction gives a thread two of every eight."""
    return position // SPAN * SPAN + position // 2 % 4 * RUN + position % SPAN // 8 * 2 + position % 2


def _packed(b: Matrix, name: str, rows: int, depth: int, is_passed: bool) -> tuple[Matrix, Kernel]:
    """The second product's depth is the first's columns, and so has their order."""
    row, k = Var("position", rows, uid=1), Var("deep", depth, uid=1)
    column, term = _column(row), _column(k) if is_passed else k
    values = {**bind(b.rows, column), **bind(b.k, term)}
    inside = (column < volume(b.rows)) & (term < volume(b.k))
    reordered = replace(b, rows=(row,), k=(k,), stored=substitute(b.stored, values), mask=inside)
    return packed(reordered, name, b.stored.dtype, rows, depth, along_k=True)


class _Roles:
    """The rows and the two weights are numbered 0, 1 and 2. Each has its own barriers, and a ring for each product."""

    def __init__(
        self,
        builder: Builder,
        target: Target,
        tiling: Tiling,
        matrices: Sequence[list[Matrix]],
        block: Expr,
        thread: Expr,
    ) -> None:
        self.builder, self.target, self.tiling, self.stack = builder, target, tiling, tiling.stack
        self.block, self.thread = block, thread
        names, counts = ("rows", "up", "down"), (tiling.slots(target), tiling.stages, tiling.stages)
        shapes = (tiling.rows, tiling.depths), (tiling.chunk, tiling.depths), (tiling.width, [tiling.chunk])
        self.tiles = [
            [Tiles(builder, f"{name}_ring", matrix, rows, depth, count) for matrix, depth in zip(each, depths)]
            for name, each, (rows, depths), count in zip(names, matrices, shapes, counts)
        ]
        found = {ring: addressed(ring.matrix, ring.rows, ring.run) for rings in self.tiles for ring in rings}
        self.maps = {ring: source for ring, source in found.items() if source is not None}
        self.slots = [Slots(builder, f"{name}_", count) for name, count in zip(names, counts)]
        self.sums = [
            builder.allocate("sums", FLOAT32, columns // 2)
            for columns in (tiling.chunk * len(self.stack.ups), tiling.width)
        ]
        # Chunks take these in turn. With one and a copy, the assembler would run every product on its own.
        self.passed = [builder.allocate("passed", DType.UINT32, tiling.chunk // 4) for _ in range(2)]
        with builder.when(thread < 1):
            for number in range(len(self.maps)):
                builder.intrinsic(intrinsics.TENSOR_PREFETCH, args=[number])
            for slots in self.slots:
                slots.initialise(1, tiling.groups)
            builder.intrinsic(intrinsics.ASYNC_FENCE)
        builder.barrier()

    def _first_row(self, earlier: Expr) -> Expr:
        return (earlier * self.tiling.blocks(self.target) + self.block) * self.tiling.rows

    @contextmanager
    def _tiles(self) -> Iterator[Expr]:
        """Loops over this block's tiles, and yields how many came before each."""
        count, blocks = self.tiling.tiles, self.tiling.blocks(self.target)
        with (
            self.builder.loop("round", ceil_div(count, blocks)) as earlier,
            self.builder.when(earlier * blocks + self.block < count),
        ):
            yield earlier

    def produce(self) -> None:
        builder, tiling = self.builder, self.tiling
        early = min(tiling.stages, tiling.steps)

        def load(side: int, turn: Expr, row: Expr, k: Expr) -> None:
            self.slots[side].acquire(turn)
            self.slots[side].expect(turn, sum(ring.bytes for ring in self.tiles[side]))
            for ring in self.tiles[side]:
                ring.load(self.maps[ring], list(self.maps).index(ring), self.slots[side], turn, ZERO, row, k)

        def load_weights(turn: Expr, step: Expr) -> None:
            load(1, turn, step * tiling.chunk, ZERO)
            load(2, turn, ZERO, step * tiling.chunk)

        with builder.loop("step", early) as step:
            load_weights(step, step)
        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with self._tiles() as earlier:
            load(0, earlier, self._first_row(earlier), ZERO)
            with builder.loop("step", tiling.steps) as step, builder.when(earlier * tiling.steps + step >= early):
                load_weights(earlier * tiling.steps + step, step)

    def consume(self) -> None:
        builder, tiling, thread, steps = self.builder, self.tiling, self.thread, self.tiling.steps
        self._warm_constants()
        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with builder.loop("step", min(_AHEAD, steps), Loop.UNROLL) as step:
            self._warm(self.stack.first, self._first_row(ZERO), step * tiling.chunk, tiling.chunk)
        with self._tiles() as earlier:
            row, turns = self._first_row(earlier), earlier * steps
            self._warm(self.stack.second, row, ZERO, tiling.width)
            chunk = self._begin_chunk(earlier, ZERO)
            self.slots[0].wait(earlier)
            self._multiply_up(earlier, turns)
            self._await(0, turns, pending=0)
            self._finish_chunk(chunk, self.passed[0])
            self.slots[2].wait(turns)
            with builder.loop("pair", (steps - 1) // 2) as pair:
                self._step(earlier, pair * 2)
                self._step(earlier, pair * 2 + 1)
            if steps % 2 == 0:
                self._step(earlier, arith.lift(steps - 2))
            self.slots[0].release(earlier, thread)
            self._multiply_down(turns + steps - 1, arith.lift(steps - 1))
            spare = tiling.registers - tiling.needed + tiling.chunk * 0.75 + extra_words(self.stack.first, tiling.chunk)
            share = min(spare / max(extra_words(self.stack.second, tiling.width), 1), 1)
            epilogue = self._epilogue(self.stack.second, row, ZERO, tiling.width, share)
            self._await(1, turns + steps - 1, pending=0)
            epilogue.store(lambda item, at: [self.sums[1][self._slot(item, at)]])

    def _step(self, earlier: Expr, step: Expr) -> None:
        """Adds one chunk to the second product, and makes the next."""
        turn, chunk = earlier * self.tiling.steps + step, self._begin_chunk(earlier, step + 1)
        self._multiply_up(earlier, turn + 1)
        self._multiply_down(turn, step)
        self._await(0, turn + 1, pending=1)
        self._finish_chunk(chunk, self.passed[1 - (step % 2).lo])
        # The assembler moves nothing across this wait. It would put the next one ahead of the epilogue.
        self.slots[2].wait(turn + 1)
        self._await(1, turn, pending=0)

    def _multiply_up(self, earlier: Expr, turn: Expr) -> None:
        builder, count = self.builder, self.tiling.chunk // 2
        self.slots[1].wait(turn)
        builder.intrinsic(intrinsics.WGMMA_FENCE)
        for number, (problem, rows, up) in enumerate(zip(self.stack.ups, *self.tiles[:2])):
            instruction = problem.matrix_instruction("wgmma", self.target)
            assert instruction is not None
            with builder.loop("k", ceil_div(problem.sizes[3], instruction.k), Loop.UNROLL) as k:
                left = rows.at(earlier, self.thread // WARP_GROUP % self.tiling.groups * HEIGHT, k * instruction.k)
                regions = [
                    Region(self.sums[0], as_index(number * count), count),
                    left,
                    up.at(turn, ZERO, k * instruction.k),
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions, [k, rows.pitch, up.pitch])
        builder.intrinsic(intrinsics.WGMMA_COMMIT)

    def _multiply_down(self, turn: Expr, step: Expr) -> None:
        builder, down, instruction = (
            self.builder,
            self.tiles[2][0],
            self.stack.second.matrix_instruction("wgmma", self.target),
        )
        assert instruction is not None
        passed = self.passed[(step % 2).lo]
        builder.intrinsic(intrinsics.WGMMA_FENCE, [Region(passed, ZERO, passed.size)])
        with builder.loop("k", self.tiling.chunk // instruction.k, Loop.UNROLL) as k:
            regions = [
                Region(self.sums[1], ZERO, self.sums[1].size),
                Region(passed, k * 4, 4),
                down.at(turn, ZERO, k * instruction.k),
            ]
            builder.intrinsic(intrinsics.multiply(instruction, from_registers=True), regions, [step + k, down.pitch])
        builder.intrinsic(intrinsics.WGMMA_COMMIT)

    def _await(self, product: int, turn: Expr, pending: int) -> None:
        sums = self.sums[product]
        self.builder.intrinsic(intrinsics.WGMMA_WAIT, [Region(sums, ZERO, sums.size)], [pending])
        self.slots[product + 1].release(turn, self.thread)

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        """A thread's runs are numbered by span, and then upper or lower row."""
        lane = self.thread % WARP
        return self.thread // WARP * STRIP + item % 2 * 8 + lane // 4, item // 2 * SPAN + lane % 4 * RUN

    def _slot(self, item: Expr, at: Expr) -> Expr:
        return (item // 2 * 4 + at // 2) * 4 + item % 2 * 2 + at % 2

    def _epilogue(self, problem: Problem, row: Expr, column: Expr, columns: int, share: float = 1) -> Epilogue:
        """With this `share` of its loads on their way."""
        tile, count = (
            Tile(problem, ZERO, row, column, (row, column), ZERO, problem.contraction.kernel.writes),
            columns // SPAN * 2,
        )
        epilogue = Epilogue(self.builder, tile, count, RUN, self._place, int(count * share), lambda item: item // 2 * 2)
        epilogue.prefetch()
        return epilogue

    def _begin_chunk(self, earlier: Expr, step: Expr) -> Epilogue:
        tiling, later = self.tiling, step + min(_AHEAD, self.tiling.steps)
        epilogue = self._epilogue(self.stack.first, self._first_row(earlier), step * tiling.chunk, tiling.chunk)
        row = self._first_row(earlier + later // tiling.steps)
        self._warm(self.stack.first, row, later % tiling.steps * tiling.chunk, tiling.chunk)
        return epilogue

    def _finish_chunk(self, epilogue: Epilogue, to: Buffer) -> None:
        """Each run of four registers of `to` is then the left operand of a product over 16 columns."""
        builder, tile = self.builder, epilogue.tile
        (write,), values = tile.writes, builder.allocate("values", self.stack.second.a.stored.dtype, RUN)
        with builder.loop("item", epilogue.count, Loop.UNROLL) as item:
            row, column = self._place(item)
            # Columns past the last must be zeros. Rows past the last harm nothing, unless they would be loaded from.
            inside = tile.inside(row, column)
            wanted = tile.column + column < tile.problem.sizes[2] if epilogue.holds_all else inside
            with builder.loop("at", RUN, Loop.UNROLL) as at:
                value = epilogue.finished(write.value, item, at, [self.sums[0][self._slot(item, at)]])
                if self.stack.ups[1:]:
                    value = substitute(value, {BESIDE: self.sums[0][self._slot(item, at) + self.tiling.chunk // 2]})
                builder.store(values, at, arith.select(wanted, value, 0))
            if self.stack.leaves:
                with builder.when(inside), builder.loop("lane", RUN, Loop.VECTOR) as lane:
                    builder.store(
                        write.buffer, tile.at(write.index, tile.row + row, tile.column + column + lane), values[lane]
                    )
            with builder.loop("pair", RUN // 2, Loop.UNROLL) as pair:
                builder.intrinsic(
                    intrinsics.COPY, [Region(to, self._slot(item, pair * 2) // 2, 1), Region(values, pair * 2, 2)]
                )

    def _warm(self, problem: Problem, row: Expr, column: Expr, columns: int) -> None:
        tile = Tile(problem, ZERO, row, column, (row, column), ZERO, problem.contraction.kernel.writes)
        warm_epilogue(self.builder, tile, self.thread % (self.tiling.groups * WARP_GROUP), self.tiling.rows, columns)

    def _warm_constants(self) -> None:
        """In a model they come from main memory. The blocks share the asking, while the kernel before still runs."""
        builder, threads, blocks = self.builder, self.tiling.groups * WARP_GROUP, self.tiling.blocks(self.target)
        written = [problem.contraction.kernel.writes[0].value for problem in (self.stack.first, self.stack.second)]
        buffers = [*(ring.matrix.main.buffer for ring in self.maps), *(load.buffer for load in loads(*written))]
        for buffer in dict.fromkeys(buffers):
            if buffer.constant and buffer.bytes <= threads * blocks * LINE:
                first = (self.thread % threads * blocks + self.block) * (LINE // buffer.dtype.bytes)
                with builder.when(first < buffer.size):
                    builder.intrinsic(intrinsics.PREFETCH, [Region(buffer, first, 1)])
