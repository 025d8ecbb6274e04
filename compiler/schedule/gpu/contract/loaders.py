"""Moves an operand's tiles from global to shared memory: by asynchronous copies, or through registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, ZERO, Expr
from compiler.ir.index import unflatten, volume
from compiler.ir.loop import Loop, Region
from compiler.schedule.gpu.contract.matrix import Matrix
from compiler.schedule.gpu.contract.output import Tile
from compiler.schedule.gpu.contract.tiling import Feed, Tiling
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


@dataclass(frozen=True)
class Ring:
    """One operand's stages within the block's pool, whose elements may each hold several of the operand's."""

    pool: Buffer
    feed: Feed
    start: int

    def region(self, slot: Expr, row: Expr, k: Expr, count: int) -> Region:
        ratio = self.pool.dtype.bytes // self.feed.dtype.bytes
        return Region(self.pool, self.index(slot, row, k) // ratio, count // ratio)

    def index(self, slot: Expr, row: Expr, k: Expr) -> Expr:
        return slot * self.feed.size + self.feed.offset(row, k) + self.start


class Loader:
    """`start` sets a tile on its way, and `finish` completes the thread's part once other work has hidden the wait."""

    def __init__(
        self,
        builder: Builder,
        matrix: Matrix,
        ring: Ring,
        thread: Expr,
        batch: Expr,
        first_row: Expr,
        dense: InUse | None = None,
    ) -> None:
        self.builder, self.matrix, self.ring, self.feed = builder, matrix, ring, ring.feed
        self.thread, self.batch, self.first_row, self.dense = thread, batch, first_row, dense
        self.chunks = self.feed.rows * self.feed.depth // self.feed.width
        self.items = ceil_div(self.chunks, thread.hi + 1)
        self.held = builder.allocate("fetched", matrix.stored.dtype, self.items * self.feed.width)

    def _chunk(self, item: Expr) -> Expr:
        return item * (self.thread.hi + 1) + self.thread

    def _place(self, item: Expr) -> tuple[Expr, Expr]:
        """The row and k, within the tile, of a chunk's first element."""
        feed, chunk = self.feed, self._chunk(item)
        if not feed.along_k:
            k, run = unflatten(chunk, [feed.depth, feed.rows // feed.width])
            return run * feed.width, k
        runs = feed.depth // feed.width
        # When transposing, a warp that spanned more of k would store to the same banks several times.
        most = 8 if feed.width == 1 else 4
        span = most if not feed.k_major and runs % most == 0 else runs
        outer, row, inner = unflatten(chunk, [runs // span, feed.rows, span])
        return row, (inner if span == runs else outer * span + inner) * feed.width

    def _element(self, step: Expr, item: Expr, lane: Expr, reach: int) -> tuple[Expr, Expr]:
        """An element, and the condition without which it is zero and must not be read."""
        row, k = self._place(item)
        row, k = (row, k + lane) if self.feed.along_k else (row + lane, k)
        row, k = self.first_row + row, step * self.feed.depth + k
        row = self.dense.place(row) if self.dense else row
        value, mask = (self.matrix.at(part, self.batch, row, k) for part in (self.matrix.stored, self.matrix.mask))
        inside = (row < volume(self.matrix.rows)) & (
            k < volume(self.matrix.k) if reach > volume(self.matrix.k) else TRUE
        )
        return value, inside & mask

    def start(self, step: Expr, slot: Expr, reach: int) -> None:
        """The tile ends at or before `reach` along k, in every step that this call stands for."""
        builder, width = self.builder, self.feed.width
        with builder.loop("item", self.items, Loop.UNROLL) as item, builder.when(self._chunk(item) < self.chunks):
            first, inside = self._element(step, item, ZERO, reach)
            if self.feed.direct:
                source = Region(self.matrix.main.buffer, first.args[0], width, when=inside)
                builder.intrinsic(intrinsics.COPY_ASYNC, [self.ring.region(slot, *self._place(item), width), source])
            elif self.matrix.vector == 1 < width:
                with builder.loop("lane", width, Loop.UNROLL) as lane:
                    value, wanted = self._element(step, item, lane, reach)
                    builder.store(self.held, item * width + lane, arith.select(wanted, value, 0))
            else:
                self._fetch_vectors(step, item, reach)

    def _fetch_vectors(self, step: Expr, item: Expr, reach: int) -> None:
        builder, width = self.builder, min(self.feed.width, self.matrix.vector)
        with (
            builder.loop("piece", self.feed.width // width, Loop.UNROLL) as piece,
            builder.either(self._element(step, item, piece * width, reach)[1]) as sides,
        ):
            for wanted in sides:
                with builder.loop("lane", width, Loop.VECTOR) as lane:
                    at = piece * width + lane
                    value = self._element(step, item, at, reach)[0]
                    builder.store(self.held, item * self.feed.width + at, value if wanted else 0)

    def finish(self, slot: Expr) -> None:
        builder, feed, ring = self.builder, self.feed, self.ring
        if feed.direct:
            return
        with builder.loop("item", self.items, Loop.UNROLL) as item, builder.when(self._chunk(item) < self.chunks):
            row, k = self._place(item)
            if feed.dtype is not ring.pool.dtype:
                source = Region(self.held, item * feed.width, feed.width)
                builder.intrinsic(intrinsics.COPY, [ring.region(slot, row, k, feed.width), source])
                return
            with builder.loop("lane", feed.width, Loop.VECTOR) as lane:
                index = ring.index(slot, row, k + lane) if feed.along_k else ring.index(slot, row + lane, k)
                builder.store(ring.pool, index, arith.cast(self.held[item * feed.width + lane], feed.dtype))


def warm_tile(
    builder: Builder, target: Target, tiling: Tiling, tile: Tile, matrices: Sequence[Matrix], thread: Expr
) -> None:
    """Ask the shared cache for all that a tile will read of packed constants.

    In a model, weights come from main memory, and the kernel before this one may still be running meanwhile.
    """
    depth, threads = tiling.steps(tile.problem) * tiling.block_k, thread.hi + 1
    sides = zip(matrices, (tiling.block_m, tiling.block_n), (tile.row, tile.column), reversed(tile.own))
    for matrix, rows, first, other in sides:
        buffer = matrix.main.buffer
        if not intrinsics.AWAIT_INPUTS.runs_on(target) or not matrix.constant or buffer.bytes > target.l2_bytes // 4:
            continue
        line = 1024 // buffer.dtype.bits
        lines, across = (rows, ceil_div(depth, line)) if matrix.along_k else (depth, ceil_div(rows, line))
        with builder.when(other < 1), builder.loop("line", ceil_div(lines * across, threads)) as item:
            number = item * threads + thread
            row, k = (number // across, number % across * line)[:: 1 if matrix.along_k else -1]
            index = matrix.at(matrix.main.index, tile.batch, first + row, tile.first_step * tiling.block_k + k)
            with builder.when(number < lines * across):
                builder.intrinsic(intrinsics.PREFETCH, [Region(buffer, index, 1)])
