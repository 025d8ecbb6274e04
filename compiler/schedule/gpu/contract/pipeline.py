"""The launch of an fma or mma contraction: all threads fetch tiles ahead into a ring, and all multiply."""

from collections.abc import Sequence
from functools import reduce

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.expr import ZERO, Expr
from compiler.ir.index import as_index, unflatten
from compiler.ir.loop import Launch, Loop
from compiler.schedule.gpu import cost, walk
from compiler.schedule.gpu.accumulation import Split
from compiler.schedule.gpu.contract.decoding import loader_for
from compiler.schedule.gpu.contract.loaders import Loader, Ring, warm_tile
from compiler.schedule.gpu.contract.matrix import Matrix, Problem
from compiler.schedule.gpu.contract.multiply import Fma, Mma
from compiler.schedule.gpu.contract.output import Epilogue, Tile, locate
from compiler.schedule.gpu.contract.tiling import Tiling, feeds, footprint, staging_pitch
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def launch(problem: Problem, target: Target, tiling: Tiling, a: Matrix, b: Matrix, split: Split | None) -> Launch:
    builder, dtype = Builder(), problem.contraction.dtype
    a_feed, b_feed = feeds(problem, target, tiling)
    needs = footprint(problem, target, tiling, a_feed, b_feed)
    blocks, steps = tiling.tiles(problem), tiling.steps(problem)
    shared = max(needs.shared, cost.spreading_bytes(target, blocks))
    pool = builder.allocate("pool", dtype, shared // dtype.bytes, Scope.SHARED)
    rings = Ring(pool, a_feed, 0), Ring(pool, b_feed, tiling.stages * a_feed.size)
    tiles = tiling.walk(problem)
    with walk.blocks(builder, target, tiles, tiling.threads, shares=True) as (block, thread):
        shifted = "a" * (not a_feed.packed and not tiling.dense_rows(problem)) + "b" * (not b_feed.packed)
        tile = locate(problem, tiling, block, split, shifted)
        loaders = [
            loader_for(matrix, ring.feed)(builder, matrix, ring, thread, tile.batch, first, dense)
            for matrix, ring, first, dense in zip((a, b), rings, (tile.row, tile.column), (tile.dense, None))
        ]
        core: Fma | Mma
        if tiling.instruction == "fma":
            core = Fma(builder, target, tiling, thread, *rings)
        else:
            core = Mma(builder, tiling.matrix_instruction(problem, target), tiling, thread, *rings)
        pipeline = _Pipeline(builder, tiling, tile, loaders)
        pipeline.start_constants()
        if steps >= tiling.stages and tiling.instruction == "mma":  # plain arithmetic hides the wait by itself
            warm_tile(builder, target, tiling, tile, (a, b), thread)
        if not tiles.is_limited:
            walk.await_inputs(builder, target)
        pipeline.fill()
        if needs.staged:
            staging = _Staging(builder, tiling, tile, pool, thread)
            staging.epilogue.prefetch()
            pipeline.run(core)
            staging.store(core)
        else:
            epilogue = Epilogue(builder, tile, core.sums.size // core.run, core.run, core.place)
            epilogue.prefetch()
            pipeline.run(core)
            epilogue.store(lambda item, at: [core.sums[item * core.run + at]])
    resident = cost.resident_blocks(target, tiling.threads, needs.registers, needs.shared)
    return builder.finish("contract", min_blocks=min(resident, ceil_div(blocks, target.cores)))


class _Pipeline:
    """One barrier a turn: it publishes this turn's tile, and frees the last turn's slot for the tile furthest ahead."""

    def __init__(self, builder: Builder, tiling: Tiling, tile: Tile, loaders: Sequence[Loader]) -> None:
        self.builder, self.stages, self.loaders, self.first = builder, tiling.stages, loaders, tile.first_step
        self.steps, self.ahead = tiling.steps(tile.problem), max(tiling.stages - 1, 1)
        self.constants = [loader for loader in loaders if loader.matrix.constant and loader.feed.direct]
        self.asynchronous = any(loader.feed.direct for loader in loaders)
        self.reach = self.steps * tiling.split * tiling.block_k
        # Where only the last step can overhang k, it goes first, so that the loop itself needs no mask.
        self.used = tiling.steps_used(tile.problem)
        self.rotated = self.used.lo == self.steps and 0 < self.reach - tile.problem.sizes[3] <= tiling.block_k
        self.loop_reach = self.reach - tiling.block_k * self.rotated

    def _start(self, loaders: Sequence[Loader], turn: Expr) -> None:
        last = self.rotated and turn is ZERO
        step = self.first + (self.steps - 1 if last else turn - int(self.rotated))
        for loader in loaders:
            loader.start(step, turn % self.stages, self.reach if last else self.loop_reach)

    def _commit(self) -> None:
        if self.asynchronous:
            self.builder.intrinsic(intrinsics.COPY_COMMIT)

    def start_constants(self) -> None:
        for turn in range(min(self.ahead, self.steps)):
            self._start(self.constants, as_index(turn))

    def fill(self) -> None:
        others = [loader for loader in self.loaders if loader not in self.constants]
        for turn in range(self.ahead):
            if turn < self.steps:
                self._start(others, as_index(turn))
                for loader in others:
                    loader.finish(as_index(turn))
            self._commit()

    def run(self, core: Fma | Mma) -> None:
        builder = self.builder
        with builder.loop("turn", self.steps, stop=self.used) as turn:
            if self.asynchronous:
                builder.intrinsic(intrinsics.COPY_WAIT, args=[self.ahead - 1])
            builder.barrier()
            coming = turn + self.ahead
            goes_on = (coming < self.steps) & (coming < self.used)
            with builder.when(goes_on):
                self._start(self.loaders, coming)
            self._commit()
            core.multiply(turn % self.stages)
            with builder.when(goes_on):
                for loader in self.loaders:
                    loader.finish(coming % self.stages)


class _Staging:
    """Passes the sums through the pool, which adds up the slices and lets each warp store whole lines."""

    def __init__(self, builder: Builder, tiling: Tiling, tile: Tile, pool: Buffer, thread: Expr) -> None:
        self.builder, self.tiling, self.pool, self.thread = builder, tiling, pool, thread
        self.width = min(tile.problem.out_vector, tiling.block_n)
        while self.width > 2 and tiling.block_m * tiling.block_n < self.width * tiling.threads:
            self.width //= 2
        self.chunks = tiling.block_m * tiling.block_n // self.width
        self.epilogue = Epilogue(builder, tile, ceil_div(self.chunks, tiling.threads), self.width, self._place)

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        chunk = (item * self.tiling.threads + self.thread) % self.chunks
        row, run = unflatten(chunk, [self.tiling.block_m, self.tiling.block_n // self.width])
        return row, run * self.width

    def _index(self, team: Expr | int, row: Expr, column: Expr) -> Expr:
        return (row + team * self.tiling.block_m) * staging_pitch(self.tiling) + column

    def _total(self, item: Expr, at: Expr) -> list[Expr]:
        parts = [self.pool[self._index(team, *self._place(item)) + at] for team in range(self.tiling.slices)]
        return [reduce(arith.add, parts[1:], arith.lift(parts[0]))]

    def store(self, core: Fma | Mma) -> None:
        builder = self.builder
        builder.barrier()
        with (
            builder.loop("item", core.sums.size // core.run, Loop.UNROLL) as item,
            builder.loop("lane", core.run, Loop.VECTOR) as lane,
        ):
            builder.store(
                self.pool, self._index(core.slice, *core.place(item)) + lane, core.sums[item * core.run + lane]
            )
        builder.barrier()
        self.epilogue.store(self._total, Loop.SERIAL, self.thread < self.chunks)
