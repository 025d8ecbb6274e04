"""The launch of a wgmma contraction: a producer keeps a ring of tiles full, and groups of four warps multiply.

The producer is one thread that drives the tensor copy engine, or a whole group where an operand must be gathered.
Blocks are persistent, so the next tile's operands arrive while this tile's sums are stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import TRUE, ZERO, Expr
from compiler.ir.loop import Launch, Loop, Region
from compiler.ir.tensor_cores import WARP, WARP_GROUP, MatrixInstruction
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.accumulation import Split
from compiler.schedule.gpu.contract.boxes import LINE, STRIP, Boxes, output_boxes
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.contract.loaders import Loader, Ring, warm_tile
from compiler.schedule.gpu.contract.matrix import Matrix, Problem
from compiler.schedule.gpu.contract.output import Epilogue, Tile, locate
from compiler.schedule.gpu.contract.tiling import Feed, Tiling
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def shared_bytes(tiling: Tiling) -> int:
    strips = 2 * tiling.block_m * LINE if tiling.tensor_store else 0
    return tiling.stages * (tiling.block_m + tiling.block_n) * LINE + strips + 16 * tiling.stages + 64


def launch(problem: Problem, target: Target, tiling: Tiling, a: Matrix, b: Matrix, split: Split | None) -> Launch:
    builder, blocks = Builder(), min(tiling.tiles(problem), target.cores * tiling.resident)
    lacking = cost.spreading_bytes(target, blocks) - shared_bytes(tiling)
    spare = (lacking // 1024 + 1) * 1024 if lacking > 0 else 0
    instruction = tiling.matrix_instruction(problem, target)
    consumers = tiling.block_m // instruction.m * instruction.threads
    with (
        builder.loop("block", blocks, Loop.BLOCK_X) as block,
        builder.loop("thread", tiling.threads, Loop.THREAD_X) as thread,
    ):
        roles = _Roles(builder, problem, tiling, instruction, (a, b), block, thread, split, spare)
        with builder.either(thread < consumers) as sides:
            for multiplies in sides:
                if multiplies:
                    if roles.steps > tiling.stages:
                        warm_tile(builder, target, tiling, roles.first_tile, (a, b), thread % consumers)
                    roles.consume()
                else:
                    with builder.when(TRUE if tiling.gathered else thread <= consumers):
                        roles.produce()
    return builder.finish("contract", [found.tensor_map for found in roles.maps.values()], tiling.resident)


class _Roles:
    """`full` counts a slot's bytes as they arrive, and `empty` the groups that have finished reading it.

    Operands are numbered 0 and 1, and the output 2.
    """

    def __init__(
        self,
        builder: Builder,
        problem: Problem,
        tiling: Tiling,
        instruction: MatrixInstruction,
        matrices: Sequence[Matrix],
        block: Expr,
        thread: Expr,
        split: Split | None,
        spare: int,
    ) -> None:
        self.builder, self.problem, self.tiling, self.matrices = builder, problem, tiling, matrices
        self.instruction, self.block, self.thread, self.split = instruction, block, thread, split
        self.depth, operand = tiling.block_k, instruction.operand  # a tile is one line deep
        self.steps, self.rows = tiling.steps(problem), (tiling.block_m, tiling.block_n)
        self.first_tile = locate(problem, tiling, block, split)
        self.gathered = [side for side in (0, 1) if "ab"[side] in tiling.gathered]
        self.copied = [side for side in (0, 1) if side not in self.gathered]
        found = {side: addressed(matrices[side], self.rows[side], self.depth) for side in self.copied}
        found[2] = output_boxes(problem) if tiling.tensor_store else None
        self.maps: dict[int, Boxes] = {side: each for side, each in found.items() if each is not None}
        self.rings = [
            builder.allocate(
                f"{name}_ring", operand, (tiling.stages * rows * LINE + more) // operand.bytes, Scope.SHARED, 8 * LINE
            )
            for name, rows, more in zip("ab", self.rows, (0, spare))
        ]
        dtype = problem.contraction.kernel.writes[0].buffer.dtype
        size = 2 * tiling.block_m * LINE // dtype.bytes
        self.strips = builder.allocate("strips", dtype, size, Scope.SHARED, 8 * LINE)
        self.full, self.empty = (
            builder.allocate(name, DType.UINT64, tiling.stages, Scope.SHARED, 8) for name in ("full", "empty")
        )
        with builder.when(thread < 1):
            for number in range(len(self.maps)):
                builder.intrinsic(intrinsics.TENSOR_PREFETCH, args=[number])
            with builder.loop("slot", tiling.stages, Loop.UNROLL) as slot:
                producers = bool(self.copied) + WARP_GROUP * bool(self.gathered)
                self._signal(intrinsics.MBARRIER_INIT, self.full, slot, producers)
                self._signal(intrinsics.MBARRIER_INIT, self.empty, slot, tiling.block_m // instruction.m)
            builder.intrinsic(intrinsics.ASYNC_FENCE)
        builder.barrier()

    def _signal(self, signature: intrinsics.Signature, barriers: Buffer, turn: Expr, *args: Expr | int) -> None:
        self.builder.intrinsic(signature, [Region(barriers, turn % self.tiling.stages, 1)], args)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Tile, Expr]]:
        """Loops over this block's tiles, and yields each with how many came before it."""
        count, blocks = self.tiling.tiles(self.problem), self.block.hi + 1
        with self.builder.loop("round", ceil_div(count, blocks)) as earlier:
            number = earlier * blocks + self.block
            with self.builder.when(number < count):
                yield locate(self.problem, self.tiling, number, self.split), earlier

    def produce(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        leader = self.thread % WARP_GROUP < 1 if self.gathered else TRUE
        # Constants do not depend on the kernel before this one, so their first tiles set out while it still runs.
        constants = [side for side in self.copied if self.matrices[side].constant]
        early = min(stages, self.steps) if constants else 0
        with builder.when(leader), builder.loop("step", early) as step:
            self._copy(self.first_tile, step, step, constants, announce=True)
        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with self._tiles() as (tile, earlier):
            loaders = [self._loader(tile, side) for side in self.gathered]
            with builder.loop("step", self.steps) as step:
                turn = earlier * self.steps + step
                self._signal(intrinsics.MBARRIER_WAIT, self.empty, turn, (turn // stages + 1) % 2)
                with builder.when(leader), builder.either(turn < early) as sides:
                    for begun in sides:
                        rest = [side for side in self.copied if not (begun and side in constants)]
                        self._copy(tile, step, turn, rest, announce=not begun)
                for loader in loaders:
                    loader.start(tile.first_step + step, turn % stages, self.steps * self.tiling.split * self.depth)
                if loaders:
                    self._signal(intrinsics.COPY_ARRIVE, self.full, turn)
        if self.gathered:
            builder.intrinsic(intrinsics.COPY_COMMIT)
            builder.intrinsic(intrinsics.COPY_WAIT, args=[0])

    def _loader(self, tile: Tile, side: int) -> Loader:
        rows, depth, dtype = self.rows[side], self.depth, self.instruction.operand
        feed = Feed(rows, depth, dtype, False, True, True, 16 // dtype.bytes, True, depth, rows * depth, swizzled=True)
        ring, first = Ring(self.rings[side], feed, 0), (tile.row, tile.column)[side]
        return Loader(self.builder, self.matrices[side], ring, self.thread % WARP_GROUP, tile.batch, first)

    def _copy(self, tile: Tile, step: Expr, turn: Expr, sides: Sequence[int], announce: bool) -> None:
        builder, slot = self.builder, turn % self.tiling.stages
        if announce and self.copied:
            expected = sum(self.rows[side] for side in self.copied) * LINE
            self._signal(intrinsics.MBARRIER_EXPECT, self.full, turn, expected)
        for side in sides:
            source, rows, first = self.maps[side], self.rows[side], (tile.row, tile.column)[side]
            tall = rows if source.matrix.along_k else self.depth
            with builder.loop("box", rows // tall, Loop.UNROLL) as box:
                place = Region(self.rings[side], (slot * rows + box * tall) * self.depth, tall * self.depth)
                at = source.coordinates(tile.batch, first + box * tall, (tile.first_step + step) * self.depth)
                builder.intrinsic(source.load, [place, Region(self.full, slot, 1)], [self.copied.index(side), *at])

    def consume(self) -> None:
        builder, stages, thread = self.builder, self.tiling.stages, self.thread
        instruction = self.instruction
        sums = builder.allocate("sums", instruction.accumulator, instruction.sums(self.tiling.block_n))
        everything = Region(sums, ZERO, sums.size)
        pitches = [0 if matrix.along_k else self.depth * LINE for matrix in self.matrices]

        def release(turn: Expr, needed: Expr) -> None:
            with builder.when(needed & (thread % WARP_GROUP < 1)):
                self._signal(intrinsics.MBARRIER_ARRIVE, self.empty, turn)

        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with self._tiles() as (tile, earlier):
            epilogue = Epilogue(builder, tile, sums.size // 2, 2, self._place)
            epilogue.prefetch()
            with builder.loop("step", self.steps) as step:
                turn = earlier * self.steps + step
                self._signal(intrinsics.MBARRIER_WAIT, self.full, turn, turn // stages % 2)
                if self.gathered:
                    builder.intrinsic(intrinsics.ASYNC_FENCE)
                builder.intrinsic(intrinsics.WGMMA_FENCE)
                with builder.loop("k", self.depth // instruction.k, Loop.UNROLL) as k:
                    regions = [self._operand(side, turn % stages, k * instruction.k) for side in (0, 1)]
                    builder.intrinsic(intrinsics.multiply(instruction), [everything, *regions], [step + k, *pitches])
                builder.intrinsic(intrinsics.WGMMA_COMMIT)
                builder.intrinsic(intrinsics.WGMMA_WAIT, args=[1])
                release(turn + stages - 1, step > 0)
            builder.intrinsic(intrinsics.WGMMA_WAIT, [everything], [0])
            release(earlier * self.steps + self.steps - 1, TRUE)
            if self.tiling.tensor_store:
                self._store_strips(tile, epilogue, sums)
            else:
                epilogue.store(lambda item, at: sums[item * 2 + at])
        if self.tiling.tensor_store:
            builder.intrinsic(intrinsics.TENSOR_STORE_WAIT, args=[0])

    def _operand(self, side: int, slot: Expr, k: Expr) -> Region:
        """Where this group's part of a shared tile starts, from `k` on."""
        first = ZERO if side else self.thread // WARP_GROUP * self.instruction.m
        start = (slot * self.rows[side] + first) * self.depth + k * (1 if self.matrices[side].along_k else self.depth)
        return Region(self.rings[side], start, self.instruction.k)

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        lane = self.thread % WARP
        return self.thread // WARP * STRIP + item % 2 * 8 + lane // 4, item // 2 * 8 + lane % 4 * 2

    def _store_strips(self, tile: Tile, epilogue: Epilogue, sums: Buffer) -> None:
        """Each warp fills two strips in turn, and the engine writes one out while the other fills."""
        builder, (write,) = self.builder, tile.writes
        warp, line, unit = self.thread // WARP, LINE // write.buffer.dtype.bytes, 16 // write.buffer.dtype.bytes
        runs = line // 4
        with epilogue.batches(runs) as strip:
            start = (warp * 2 + strip % 2) * STRIP * line
            with builder.either(strip < self.tiling.block_n // line % 2) as sides:
                for same_as_last in sides:
                    builder.intrinsic(intrinsics.TENSOR_STORE_WAIT, args=[0 if same_as_last else 1])
            builder.intrinsic(intrinsics.WARP_BARRIER)
            with builder.loop("item", runs, Loop.UNROLL) as within:
                item, (row, column) = strip * runs + within, self._place(within)
                place = start + row % STRIP * line + ((column // unit) ^ (row % 8)) * unit + column % unit
                with builder.when(tile.inside(*self._place(item))), builder.loop("lane", 2, Loop.VECTOR) as at:
                    builder.store(
                        self.strips, place + at, epilogue.finished(write.value, item, at, sums[item * 2 + at])
                    )
            builder.intrinsic(intrinsics.ASYNC_FENCE)
            builder.intrinsic(intrinsics.WARP_BARRIER)
            with builder.when(arith.equal(self.thread % WARP, 0)):
                corner = tile.row + warp * STRIP, tile.column + strip * line
                inside = tile.inside(warp * STRIP, strip * line)
                regions = [
                    Region(self.strips, start, STRIP * line),
                    Region(write.buffer, tile.at(write.index, *corner), unit, inside),
                ]
                builder.intrinsic(
                    intrinsics.TENSOR_STORE, regions, [len(self.copied), *self.maps[2].coordinates(tile.batch, *corner)]
                )
                builder.intrinsic(intrinsics.TENSOR_STORE_COMMIT)
