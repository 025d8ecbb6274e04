"""The launch of a wgmma contraction: a producer keeps a ring of tiles full, and groups of four warps multiply.

The producer is one thread that drives the tensor copy engine, or a whole group where an operand must be gathered.
Blocks are persistent, so the next tile's operands arrive while this tile's sums are stored. With several teams of
groups, the teams take tiles in turn, and one's epilogue runs beside the next one's products.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.expr import FALSE, TRUE, ZERO, Expr
from compiler.ir.loop import Launch, Loop, Region
from compiler.ir.tensor_cores import WARP_GROUP
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.accumulation import Split
from compiler.schedule.gpu.contract.boxes import Boxes, output_boxes
from compiler.schedule.gpu.contract.engine import Slots, Tiles, share_registers
from compiler.schedule.gpu.contract.groups import Groups
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.contract.loaders import Loader, Ring, warm_tile
from compiler.schedule.gpu.contract.matrix import Matrix, Problem
from compiler.schedule.gpu.contract.output import Tile, locate, warm_epilogue
from compiler.schedule.gpu.contract.sums import Sums
from compiler.schedule.gpu.contract.tiling import Feed, Tiling
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def launch(problem: Problem, target: Target, tiling: Tiling, a: Matrix, b: Matrix, split: Split | None) -> Launch:
    builder, groups = Builder(), Groups(problem, tiling)
    blocks = groups.blocks(target)
    lacking = cost.spreading_bytes(target, blocks) - groups.shared_bytes
    spare = (lacking // 1024 + 1) * 1024 if lacking > 0 else 0
    consumers = groups.count * WARP_GROUP
    with (
        builder.loop("block", blocks, Loop.BLOCK_X) as block,
        builder.loop("thread", groups.threads, Loop.THREAD_X) as thread,
    ):
        roles = _Roles(builder, groups, target, (a, b), block, thread, split, spare)
        with builder.either(thread < consumers) as sides:
            for multiplies in sides:
                if groups.shares_registers:
                    share_registers(builder, groups.count, tiling.resident, multiplies)
                if multiplies:
                    roles.warm(thread % consumers)
                    roles.consume()
                else:
                    with builder.when(TRUE if tiling.gathered else thread <= consumers):
                        roles.produce()
    return builder.finish("contract", [found.tensor_map for found in roles.maps.values()], tiling.resident)


class _Roles:
    """Operands are numbered 0 and 1, and the output 2."""

    def __init__(
        self,
        builder: Builder,
        groups: Groups,
        target: Target,
        matrices: Sequence[Matrix],
        block: Expr,
        thread: Expr,
        split: Split | None,
        spare: int,
    ) -> None:
        problem, tiling = groups.problem, groups.tiling
        self.builder, self.groups, self.target, self.problem, self.tiling = builder, groups, target, problem, tiling
        self.matrices, self.block, self.thread, self.split = matrices, block, thread, split
        self.depth, self.steps = tiling.block_k, tiling.steps(problem)  # a tile is one line deep
        self.walk, self.used = tiling.walk(problem), tiling.steps_used(problem)
        self.first_tile = locate(problem, tiling, block, split)
        self.gathered = [side for side in (0, 1) if "ab"[side] in tiling.gathered]
        self.copied = [side for side in (0, 1) if side not in self.gathered]
        self.tiles = [
            Tiles(builder, f"{name}_ring", matrix, rows, self.depth, tiling.stages, more)
            for name, matrix, rows, more in zip("ab", matrices, (tiling.block_m, groups.width), (0, spare))
        ]
        found = {side: addressed(matrices[side], self.tiles[side].rows, self.depth) for side in self.copied}
        found[2] = output_boxes(problem) if tiling.tensor_store else None
        self.maps: dict[int, Boxes] = {side: each for side, each in found.items() if each is not None}
        self.sums = Sums(builder, groups, thread)
        self.slots, self.order = Slots(builder, "", tiling.stages), Slots(builder, "order_", tiling.teams)
        with builder.when(thread < 1):
            for number in range(len(self.maps)):
                builder.intrinsic(intrinsics.TENSOR_PREFETCH, args=[number])
            readers = groups.count // tiling.teams
            self.slots.initialise(bool(self.copied) + WARP_GROUP * bool(self.gathered), readers)
            with builder.loop("team", tiling.teams * (tiling.teams > 1), Loop.UNROLL) as team:
                self.order.signal(intrinsics.MBARRIER_INIT, self.order.full, team, readers)
            builder.intrinsic(intrinsics.ASYNC_FENCE)
        builder.barrier()

    @contextmanager
    def _tiles(self, team: Expr | None = None) -> Iterator[tuple[Tile, Expr]]:
        """Loops over this block's tiles, or one team's, and yields each with how many came before it in the block."""
        walk, blocks = self.walk, self.block.hi + 1
        with self.builder.loop("round", ceil_div(walk.count, blocks), stop=walk.turns(ZERO, blocks)) as earlier:
            number = earlier * blocks + self.block
            is_ours = TRUE if team is None else arith.equal(earlier % self.tiling.teams, team)
            with self.builder.when((number < walk.used) & is_ours):
                yield locate(self.problem, self.tiling, walk.at(number), self.split), earlier

    def _first_row(self, tile: Tile, side: int) -> Expr:
        return tile.column * self.problem.products if side else tile.row

    def warm(self, thread: Expr) -> None:
        if self.steps > self.tiling.stages and not self.walk.is_limited:
            tile = replace(self.first_tile, column=self._first_row(self.first_tile, 1))
            wide = self.tiling._replace(block_n=self.groups.width)
            warm_tile(self.builder, self.target, wide, tile, self.matrices, thread)

    def produce(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        leader = self.thread % WARP_GROUP < 1 if self.gathered else TRUE
        # Constants do not depend on the kernel before this one, so their first tiles set out while it still runs.
        constants = [side for side in self.copied if self.matrices[side].constant and not self.walk.is_limited]
        early = min(stages, self.steps) if constants else 0
        with builder.when(leader), builder.loop("step", early) as step:
            self._copy(self.first_tile, step, step, constants, self.copied)
        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with self._tiles() as (tile, earlier):
            loaders = [self._loader(tile, side) for side in self.gathered]
            with builder.loop("step", self.steps, stop=self.used) as step:
                turn = earlier * self.used + step
                self.slots.acquire(turn)
                is_kept = turn >= stages if self.groups.keeps_weights(self.target) else FALSE
                with builder.when(leader & is_kept):
                    self._copy(tile, step, turn, self.copied[:1], self.copied[:1])
                with builder.when(leader & ~is_kept), builder.either(turn < early) as sides:
                    for begun in sides:
                        rest = [side for side in self.copied if not (begun and side in constants)]
                        self._copy(tile, step, turn, rest, () if begun else self.copied)
                for loader in loaders:
                    loader.start(tile.first_step + step, turn % stages, self.steps * self.tiling.split * self.depth)
                if loaders:
                    self.slots.signal(intrinsics.COPY_ARRIVE, self.slots.full, turn)
        if self.gathered:
            builder.intrinsic(intrinsics.COPY_COMMIT)
            builder.intrinsic(intrinsics.COPY_WAIT, args=[0])

    def _loader(self, tile: Tile, side: int) -> Loader:
        tiles, depth = self.tiles[side], self.depth
        rows, dtype = tiles.rows, tiles.ring.dtype
        feed = Feed(rows, depth, dtype, False, True, True, 16 // dtype.bytes, True, depth, rows * depth, swizzled=True)
        ring, first = Ring(tiles.ring, feed, 0), self._first_row(tile, side)
        thread, dense = self.thread % WARP_GROUP, None if side else tile.dense
        return Loader(self.builder, self.matrices[side], ring, thread, tile.batch, first, dense)

    def _copy(self, tile: Tile, step: Expr, turn: Expr, sides: Sequence[int], announced: Sequence[int]) -> None:
        if announced:
            self.slots.expect(turn, sum(self.tiles[side].bytes for side in announced))
        for side in sides:
            place = tile.batch, self._first_row(tile, side), (tile.first_step + step) * self.depth
            self.tiles[side].load(self.maps[side], self.copied.index(side), self.slots, turn, *place)

    def consume(self) -> None:
        builder, tiling, thread = self.builder, self.tiling, self.thread
        kept = self.sums.epilogue(self.first_tile).keep_columns() if self.groups.keeps_columns(self.target) else {}
        builder.intrinsic(intrinsics.AWAIT_INPUTS)
        with self._tiles(thread // (self.groups.count // tiling.teams * WARP_GROUP) % tiling.teams) as (tile, earlier):
            epilogue = self.sums.epilogue(tile)
            epilogue.prefetch(kept)
            self._warm_residual(earlier + tiling.teams)
            if tiling.teams > 1:
                with builder.when(earlier > 0):
                    self.order.wait(earlier + 2 * tiling.teams - 1)
            with builder.loop("step", self.steps, stop=self.used) as step:
                turn = earlier * self.used + step
                self.slots.wait(turn)
                self._multiply(turn, step)
                if tiling.teams > 1:
                    with builder.when((step >= self.used - 1) & (thread % WARP_GROUP < 1)):
                        self.order.signal(intrinsics.MBARRIER_ARRIVE, self.order.full, earlier)
                builder.intrinsic(intrinsics.WGMMA_WAIT, args=[1])
                with builder.when(step > 0):
                    self.slots.release(turn + tiling.stages - 1, thread)
            builder.intrinsic(intrinsics.WGMMA_WAIT, [Region(self.sums.buffer, ZERO, self.sums.buffer.size)], [0])
            self.slots.release(earlier * self.used + self.used - 1, thread)
            if tiling.tensor_store:
                self.sums.store_strips(epilogue, self.maps[2], len(self.copied))
            else:
                epilogue.store(self.sums.totals)
        if tiling.tensor_store:
            builder.intrinsic(intrinsics.TENSOR_STORE_WAIT, args=[0])

    def _warm_residual(self, earlier: Expr) -> None:
        """For the team's next tile. Bytes are multiplied too quickly to hide a wait for main memory."""
        tiling, number = self.tiling, earlier * (self.block.hi + 1) + self.block
        if self.problem.contraction.dtype.is_integer and not self.walk.is_limited:
            with self.builder.when(number < self.walk.count):
                tile = locate(self.problem, tiling, number, self.split)
                thread = self.thread % (self.groups.count // tiling.teams * WARP_GROUP)
                warm_epilogue(self.builder, tile, thread, tiling.block_m, tiling.block_n)

    def _multiply(self, turn: Expr, step: Expr) -> None:
        builder, (a, b), instruction = (
            self.builder,
            self.tiles,
            self.tiling.matrix_instruction(self.problem, self.target),
        )
        first_row = self.thread // WARP_GROUP % (self.groups.count // self.tiling.teams) * self.tiling.tile_m
        each = instruction.sums(self.groups.width)
        if self.gathered:
            builder.intrinsic(intrinsics.ASYNC_FENCE)
        builder.intrinsic(intrinsics.WGMMA_FENCE)
        with (
            builder.loop("k", self.depth // instruction.k, Loop.UNROLL) as k,
            builder.loop("i", self.tiling.tile_m // instruction.m, Loop.UNROLL) as i,
        ):
            operands = a.at(turn, first_row + i * instruction.m, k * instruction.k), b.at(turn, ZERO, k * instruction.k)
            regions = [Region(self.sums.buffer, i * each, each), *operands]
            builder.intrinsic(intrinsics.multiply(instruction, line=a.line), regions, [step + k, a.pitch, b.pitch])
        builder.intrinsic(intrinsics.WGMMA_COMMIT)
