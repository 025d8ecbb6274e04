"""The launch of a wgmma contraction: a producer keeps a ring of tiles full, and groups of four warps multiply.

The producer is one thread that drives the tensor copy engine, or a whole group where an operand must be gathered.
Blocks are persistent, so the next tile's operands arrive while this tile's sums are stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compiler.ir import arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT16, FLOAT32, DType
from compiler.ir.expr import TRUE, ZERO, Expr
from compiler.ir.loop import Launch, Loop, Region
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.accumulation import Split
from compiler.schedule.gpu.contract.boxes import DEPTH, LINE, STRIP, Boxes, boxes, output_boxes
from compiler.schedule.gpu.contract.loaders import Loader, Ring, warm_tile
from compiler.schedule.gpu.contract.matrix import Matrix, Problem
from compiler.schedule.gpu.contract.output import Epilogue, Tile, locate
from compiler.schedule.gpu.contract.tiling import Feed, Tiling
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

GROUP = 128  # threads


def shared_bytes(tiling: Tiling) -> int:
    strips = 2 * tiling.block_m * LINE if tiling.tensor_store else 0
    return tiling.stages * (tiling.block_m + tiling.block_n) * LINE + strips + 16 * tiling.stages + 64


def launch(problem: Problem, target: Target, tiling: Tiling, a: Matrix, b: Matrix, split: Split | None) -> Launch:
    builder, blocks = Builder(), min(tiling.tiles(problem), target.cores * tiling.resident)
    lacking = cost.spreading_bytes(target, blocks) - shared_bytes(tiling)
    spare = (lacking // 1024 + 1) * 1024 if lacking > 0 else 0
    consumers = tiling.block_m // 64 * GROUP
    with (
        builder.loop("block", blocks, Loop.BLOCK_X) as block,
        builder.loop("thread", tiling.threads, Loop.THREAD_X) as thread,
    ):
        roles = _Roles(builder, problem, tiling, (a, b), block, thread, split, spare)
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
        matrices: Sequence[Matrix],
        block: Expr,
        thread: Expr,
        split: Split | None,
        spare: int,
    ) -> None:
        self.builder, self.problem, self.tiling, self.matrices = builder, problem, tiling, matrices
        self.block, self.thread, self.split = block, thread, split
        self.steps, self.rows = tiling.steps(problem), (tiling.block_m, tiling.block_n)
        self.first_tile = locate(problem, tiling, block, split)
        self.gathered = [side for side in (0, 1) if "ab"[side] in tiling.gathered]
        self.copied = [side for side in (0, 1) if side not in self.gathered]
        found = {side: boxes(matrices[side], self.rows[side], DEPTH) for side in self.copied}
        found[2] = output_boxes(problem) if tiling.tensor_store else None
        self.maps: dict[int, Boxes] = {side: each for side, each in found.items() if each is not None}
        self.rings = [
            builder.allocate(f"{name}_ring", FLOAT16, tiling.stages * rows * DEPTH + more // 2, Scope.SHARED, 8 * LINE)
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
                builder.intrinsic("tensor_prefetch", args=[number])
            with builder.loop("slot", tiling.stages, Loop.UNROLL) as slot:
                self._signal("mbarrier_init", self.full, slot, bool(self.copied) + GROUP * bool(self.gathered))
                self._signal("mbarrier_init", self.empty, slot, tiling.block_m // 64)
            builder.intrinsic("async_fence")
        builder.barrier()

    def _signal(self, name: str, barriers: Buffer, turn: Expr, *args: Expr | int) -> None:
        self.builder.intrinsic(name, [Region(barriers, turn % self.tiling.stages, 1, writes=True)], args)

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
        leader = self.thread % GROUP < 1 if self.gathered else TRUE
        # Constants do not depend on the kernel before this one, so their first tiles set out while it still runs.
        constants = [side for side in self.copied if self.matrices[side].constant]
        early = min(stages, self.steps) if constants else 0
        with builder.when(leader), builder.loop("step", early) as step:
            self._copy(self.first_tile, step, step, constants, announce=True)
        builder.intrinsic("await_inputs")
        with self._tiles() as (tile, earlier):
            loaders = [self._loader(tile, side) for side in self.gathered]
            with builder.loop("step", self.steps) as step:
                turn = earlier * self.steps + step
                self._signal("mbarrier_wait", self.empty, turn, (turn // stages + 1) % 2)
                with builder.when(leader), builder.either(turn < early) as sides:
                    for begun in sides:
                        rest = [side for side in self.copied if not (begun and side in constants)]
                        self._copy(tile, step, turn, rest, announce=not begun)
                for loader in loaders:
                    loader.start(tile.first_step + step, turn % stages, self.steps * self.tiling.split * DEPTH)
                if loaders:
                    self._signal("copy_arrive", self.full, turn)
        if self.gathered:
            builder.intrinsic("copy_commit")
            builder.intrinsic("copy_wait", args=[0])

    def _loader(self, tile: Tile, side: int) -> Loader:
        rows = self.rows[side]
        feed = Feed(rows, DEPTH, FLOAT16, False, True, True, 8, True, DEPTH, rows * DEPTH, swizzled=True)
        ring, first = Ring(self.rings[side], feed, 0), (tile.row, tile.column)[side]
        return Loader(self.builder, self.matrices[side], ring, self.thread % GROUP, tile.batch, first)

    def _copy(self, tile: Tile, step: Expr, turn: Expr, sides: Sequence[int], announce: bool) -> None:
        builder, slot = self.builder, turn % self.tiling.stages
        if announce and self.copied:
            self._signal("mbarrier_expect", self.full, turn, sum(self.rows[side] for side in self.copied) * LINE)
        for side in sides:
            source, rows, first = self.maps[side], self.rows[side], (tile.row, tile.column)[side]
            tall = rows if source.matrix.along_k else DEPTH
            with builder.loop("box", rows // tall, Loop.UNROLL) as box:
                place = Region(self.rings[side], (slot * rows + box * tall) * DEPTH, tall * DEPTH, True)
                at = source.coordinates(tile.batch, first + box * tall, (tile.first_step + step) * DEPTH)
                builder.intrinsic(
                    "tensor_load", [place, Region(self.full, slot, 1, True)], [self.copied.index(side), *at]
                )

    def consume(self) -> None:
        builder, stages, thread = self.builder, self.tiling.stages, self.thread
        sums = builder.allocate("sums", FLOAT32, self.tiling.block_n // 2)
        everything = Region(sums, ZERO, sums.size, writes=True)
        pitches = [0 if matrix.along_k else DEPTH * LINE for matrix in self.matrices]

        def release(turn: Expr, needed: Expr) -> None:
            with builder.when(needed & (thread % GROUP < 1)):
                self._signal("mbarrier_arrive", self.empty, turn)

        builder.intrinsic("await_inputs")
        with self._tiles() as (tile, earlier):
            epilogue = Epilogue(builder, tile, sums.size // 2, 2, self._place)
            epilogue.prefetch()
            with builder.loop("step", self.steps) as step:
                turn = earlier * self.steps + step
                self._signal("mbarrier_wait", self.full, turn, turn // stages % 2)
                if self.gathered:
                    builder.intrinsic("async_fence")
                builder.intrinsic("wgmma_fence")
                with builder.loop("k", DEPTH // 16, Loop.UNROLL) as k:
                    regions = [
                        Region(ring, (turn % stages * rows + first) * DEPTH + k * 16 * (DEPTH if pitch else 1), 16)
                        for ring, rows, first, pitch in zip(
                            self.rings, self.rows, (thread // GROUP * 64, ZERO), pitches
                        )
                    ]
                    builder.intrinsic("wgmma", [everything, *regions], [step + k, *pitches])
                builder.intrinsic("wgmma_commit")
                builder.intrinsic("wgmma_wait", args=[1])
                release(turn + stages - 1, step > 0)
            builder.intrinsic("wgmma_wait", [everything], [0])
            release(earlier * self.steps + self.steps - 1, TRUE)
            if self.tiling.tensor_store:
                self._store_strips(tile, epilogue, sums)
            else:
                epilogue.store(lambda item, at: sums[item * 2 + at])
        if self.tiling.tensor_store:
            builder.intrinsic("tensor_store_wait", args=[0])

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        lane = self.thread % 32
        return self.thread // 32 * STRIP + item % 2 * 8 + lane // 4, item // 2 * 8 + lane % 4 * 2

    def _store_strips(self, tile: Tile, epilogue: Epilogue, sums: Buffer) -> None:
        """Each warp fills two strips in turn, and the engine writes one out while the other fills."""
        builder, (write,) = self.builder, tile.writes
        warp, line, unit = self.thread // 32, LINE // write.buffer.dtype.bytes, 16 // write.buffer.dtype.bytes
        runs = line // 4
        with epilogue.batches(runs) as strip:
            start = (warp * 2 + strip % 2) * STRIP * line
            with builder.either(strip < self.tiling.block_n // line % 2) as sides:
                for same_as_last in sides:
                    builder.intrinsic("tensor_store_wait", args=[0 if same_as_last else 1])
            builder.intrinsic("warp_barrier")
            with builder.loop("item", runs, Loop.UNROLL) as within:
                item, (row, column) = strip * runs + within, self._place(within)
                place = start + row % STRIP * line + ((column // unit) ^ (row % 8)) * unit + column % unit
                with builder.when(tile.inside(*self._place(item))), builder.loop("lane", 2, Loop.VECTOR) as at:
                    builder.store(
                        self.strips, place + at, epilogue.finished(write.value, item, at, sums[item * 2 + at])
                    )
            builder.intrinsic("async_fence")
            builder.intrinsic("warp_barrier")
            with builder.when(arith.equal(self.thread % 32, 0)):
                corner = tile.row + warp * STRIP, tile.column + strip * line
                inside = tile.inside(warp * STRIP, strip * line)
                regions = [
                    Region(self.strips, start, STRIP * line),
                    Region(write.buffer, tile.at(write.index, *corner), unit, True, inside),
                ]
                builder.intrinsic(
                    "tensor_store", regions, [len(self.copied), *self.maps[2].coordinates(tile.batch, *corner)]
                )
                builder.intrinsic("tensor_store_commit")
