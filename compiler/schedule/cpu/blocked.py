"""Lowers a planned matrix product: the loops over blocks and tiles, and the epilogue."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from math import prod

from compiler.ir import arith, dots
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, ZERO, Expr, Load
from compiler.ir.index import as_index, bind, flatten, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import loads, substitute
from compiler.schedule.cpu import costs, decoding, loops
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.operands import Side, pack, pack_launch, steps_in_use
from compiler.schedule.cpu.product import PACK_GROUP, ProductTiling
from compiler.schedule.cpu.tile import Tile
from compiler.schedule.in_use import Count, count_of, most, pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

Enclosure = Callable[[list[Expr]], AbstractContextManager[None]]
_LIGHT_EPILOGUE = 5.0  # cycles a vector; a heavier one is not unrolled over a tile's rows


class _Unit:
    """Emits one block of the output."""

    def __init__(
        self,
        b: Builder,
        tiling: ProductTiling,
        sides: list[Side],
        batch: Expr,
        down: Expr,
        across: Expr,
        height: Count,
    ) -> None:
        self.b, self.tiling, self.product = b, tiling, tiling.product
        self.batch, self.down, self.across = batch, down, across
        self.rows, self.height = tiling.rows_in_use, height  # of the block, in tiles
        self.columns = self.product.in_use("n").with_gaps.count
        self.left, self.right = sides
        self.dtype = self.product.sum.dtype
        self.k_blocks = ceil_div(tiling.digits[0][0], tiling.depth)
        self.sums = b.allocate(
            "sums", self.dtype, tiling.block_n * tiling.block_m * tiling.rows * tiling.width, Scope.SHARED
        )
        if tiling.b == "task":
            packed = b.allocate("panels", self.dtype, tiling.block_n * tiling.steps * tiling.width, Scope.SHARED)
            self.right = replace(self.right, packed=packed)
        self.pitch = loops.odd_lines(tiling.steps)
        self.own_rows = b.allocate("rows", self.dtype, tiling.block_m * tiling.rows * self.pitch, Scope.SHARED)

    def emit(self) -> None:
        b, tiling = self.b, self.tiling
        n = self.product.sizes[2]
        with b.loop("depth", self.k_blocks) as depth:
            if tiling.b == "task":

                def place(panel: Expr, step: Expr) -> Expr:
                    return self._panel_place(self.right, depth, panel, step)

                pack(b, tiling, self.right, self.batch, (self.across, tiling.block_n), (depth, tiling.steps), place)
            if tiling.a == "task":
                self._stage_rows(depth)
            with (
                loops.block(b, "tile_m", self.down, self.height, pieces(self.rows.count, tiling.rows)) as tile_m,
                loops.block(b, "tile_n", self.across, tiling.block_n, pieces(self.columns, tiling.width)) as tile_n,
            ):
                for top, rows in self._heights(tile_m):
                    for first, width in loops.tiles(b, tile_n, tiling.width, n):
                        tile = Tile(rows, width, self.product.lanes, self.product.multiply)
                        self._tile(tile, depth, (tile_m, tile_n), (top, first))
        if self.product.transposed:
            self._finish_transposed()

    def _row_place(self, row: Expr, depth: Expr, step: Expr) -> Expr:
        return (row - self.down * self.height * self.tiling.rows) * self.pitch + step - depth * self.tiling.steps

    def _stage_rows(self, depth: Expr) -> None:
        """The block's part of `a`, which has one summed axis."""
        b, tiling, c, lanes = self.b, self.tiling, self.product.sum, self.product.lanes
        rows = pieces(self.rows.count, tiling.rows) * tiling.rows if tiling.follows_rows else self.rows.count
        with (
            loops.block(b, "row", self.down, self.height * tiling.rows, rows) as row,
            loops.block(b, "vec", depth, ceil_div(tiling.steps, lanes), ceil_div(volume(c.k), lanes)) as vector,
        ):
            for first, length in loops.tiles(b, vector, lanes, volume(c.k)):
                with b.loop("lane", length, Loop.VECTOR) as lane:
                    value = substitute(c.a.value, c.at(batch=self.batch, m=self._row(row), k=first + lane))
                    b.store(self.own_rows, self._row_place(row, depth, vector * lanes + lane), value)

    def _heights(self, which: Expr) -> Iterator[tuple[Expr, int]]:
        """As `loops.tiles`. A short last tile is half as high if that is enough, and its spare rows repeat the last."""
        rows = self.tiling.rows
        if not self.tiling.follows_rows:
            yield from loops.tiles(self.b, which, rows, self.product.sizes[1])
            return
        with self.b.either(self.rows.count - which * rows > rows // 2 if rows > 2 else TRUE) as sides:
            for is_whole in sides:
                yield which * rows, rows if is_whole else rows // 2

    def _row(self, number: Expr) -> Expr:
        """The place of a tile's row along `m`."""
        if not self.tiling.follows_rows:
            return number
        return self.rows.place(arith.minimum(number, arith.maximum(as_index(self.rows.count), 1) - 1))

    def _panel_place(self, side: Side, depth: Expr, panel: Expr, step: Expr) -> Expr:
        tiling, (batches, _, _, total) = self.tiling, self.product.sizes
        if side.packed is not None and side.packed.scope is Scope.SHARED:
            return ((panel - self.across * tiling.block_n) * tiling.steps + step - depth * tiling.steps) * side.width
        return flatten([self.batch, panel, step], [batches, side.panels, total]) * side.width

    def _sum_place(self, tiles: tuple[Expr, Expr], row: Expr, column: Expr) -> Expr:
        tiling = self.tiling
        within = [tiles[1] - self.across * tiling.block_n, tiles[0] - self.down * self.height, row, column]
        return flatten(within, [tiling.block_n, tiling.block_m, tiling.rows, tiling.width])

    @contextmanager
    def _steps(self, depth: Expr, tiles: tuple[Expr, Expr], around: Mapping[int, Enclosure]) -> Iterator[list[Expr]]:
        """`around` encloses the loops from some levels on, and is given the digits so far."""
        b, tiling, (extents, unrolled) = self.b, self.tiling, self.tiling.digits
        rolled = len(extents) - unrolled
        lines = rolled - tiling.by_lines
        is_dense = prod(extents[rolled:]) * tiling.width * self.dtype.bytes >= self._turns(tiles)[0] * costs.CACHE_LINE
        with ExitStack() as stack:
            digits = [stack.enter_context(loops.block(b, "k", depth, tiling.depth, steps_in_use(tiling)))]
            for level, extent in enumerate(extents[1:], 1):
                if level in around:
                    stack.enter_context(around[level]([*digits, *[ZERO] * (len(extents) - level)]))
                if level == (rolled if is_dense else lines):
                    self._prefetch_weights(depth, tiles, digits)
                if level == lines and tiling.prefetch and tiling.unroll > 1:
                    self._prefetch_rows(tiles, [*digits, *[ZERO] * (len(extents) - level)])
                digits.append(stack.enter_context(b.loop("k", extent, Loop.SERIAL if level < rolled else Loop.UNROLL)))
            yield digits

    def _turns(self, tiles: tuple[Expr, Expr]) -> tuple[int, Expr]:
        """How many tiles in a row use one piece of a panel, and which of them this is."""
        tiling = self.tiling
        if self.rows.varies:
            least = pieces(as_index(self.rows.count).lo, tiling.rows)
            return min(max(most(least), 2), tiling.block_m), tiles[0] - self.down * self.height
        if tiling.major == "n" and self.k_blocks == 1:
            return tiling.tiles[0], tiles[0]
        return tiling.block_m, tiles[0] - self.down * tiling.block_m

    def _prefetch_weights(self, depth: Expr, tiles: tuple[Expr, Expr], digits: list[Expr]) -> None:
        """A model's weights come from main memory. The tiles that use a piece of a panel share out the next piece."""
        tiling, total = self.tiling, self.product.sizes[3]
        packed = self.right.packed if self.right.weights is None else self.right.weights.buffer
        if packed is None or not tiling.fetches_weights or (self.product.decodes and self.product.is_shared):
            return
        each = self.product.grouping.count if self.product.grouping and self.product.decodes else 1
        extents, (turns, turn) = tiling.digits[0], self._turns(tiles)
        iteration, iterations = flatten(digits, extents[: len(digits)]), tiling.steps // prod(extents[len(digits) :])
        share = ceil_div(tiling.steps * tiling.width, iterations * turns)
        step = arith.select(depth < self.k_blocks - 1, (depth + 1) * tiling.steps, as_index(tiling.block_n * total))
        following = self._panel_place(replace(self.right, packed=packed), depth, tiles[1], step)
        first = following + ((turn - depth) * iterations + iteration) * share
        if self.rows.varies:  # A lone tile streams its own weights at the full rate, and is only slowed by these.
            first = arith.select(as_index(self.rows.count) > tiling.rows, first, 0)
        for offset in range(0, share * each, 8 * costs.CACHE_LINE // packed.dtype.bits):
            loops.prefetch(self.b, packed, first * each + offset)

    def _prefetch_rows(self, tiles: tuple[Expr, Expr], digits: list[Expr]) -> None:
        """The tiles along a block share out the rows that the next line of tiles will read."""
        tiling, rows = self.tiling, self.left.value
        rows, step = (rows, 1) if (first := dots.neighbours(rows)) is None else (first, len(rows.args))
        if (
            tiling.a in ("direct", "staged")
            and isinstance(rows, Load)
            and stride(rows.index, self.product.k[-1]) == step
        ):
            share = ceil_div(tiling.rows, tiling.block_n)
            top = (tiles[0] + 1) * tiling.rows + (tiles[1] - self.across * tiling.block_n) * share
            for row in range(share):
                point = {**self.product.sum.at(batch=self.batch, m=self._row(top + row)), **tiling.k_point(digits)}
                loops.prefetch(self.b, rows.buffer, substitute(rows.index, point))

    def _prefetch_epilogue(self, tile: Tile, corner: tuple[Expr, Expr]) -> None:
        """What the epilogue reads and writes arrives while the sums are taken."""
        c, writes = self.product.sum, self.product.sum.kernel.writes
        for access in loads(*[write.buffer[write.index] for write in writes], *[write.value for write in writes]):
            whole = access.buffer.size >= volume(c.kernel.axes) and access.vars.issubset(c.kernel.axes)
            if whole and stride(access.index, c.n[-1]) == 1 and not loads(access.index):
                with self.b.loop("row", tile.rows, Loop.UNROLL) as row:
                    for column in range(0, tile.width, costs.CACHE_LINE // access.dtype.bytes):
                        point = c.at(batch=self.batch, m=self._row(corner[0] + row), n=corner[1] + column)
                        loops.prefetch(self.b, access.buffer, substitute(access.index, point))

    def _tile(self, tile: Tile, depth: Expr, tiles: tuple[Expr, Expr], corner: tuple[Expr, Expr]) -> None:
        b, tiling = self.b, self.tiling
        acc = b.allocate("acc", self.dtype, tile.size)
        if tiling.prefetch:
            with b.when(depth >= self.k_blocks - 1):
                self._prefetch_epilogue(tile, corner)
        with b.either(depth < 1) as sides:
            for fresh in sides:
                for row, column in tile.cells(b):
                    b.store(acc, tile.slot(row, column), 0 if fresh else self.sums[self._sum_place(tiles, row, column)])
        self._multiply(tile, acc, depth, tiles, corner)
        with b.either(depth < self.k_blocks - (not self.product.transposed)) as sides:
            for unfinished in sides:
                if unfinished:
                    for row, column in tile.cells(b):
                        b.store(self.sums, self._sum_place(tiles, row, column), acc[tile.slot(row, column)])
                else:
                    self._finish(tile, acc, corner)

    def _multiply(
        self, tile: Tile, acc: Buffer, depth: Expr, tiles: tuple[Expr, Expr], corner: tuple[Expr, Expr]
    ) -> None:
        b, tiling = self.b, self.tiling

        def reader(side: Side, which: int, digits: list[Expr]) -> Callable[[Expr], Expr]:
            point, step = (
                {**self.product.sum.at(batch=self.batch), **tiling.k_point(digits)},
                flatten(digits, tiling.digits[0]),
            )

            def read(within: Expr) -> Expr:
                if not which and tiling.a == "task":
                    return self.own_rows[self._row_place(tiles[0] * tiling.rows + within, depth, step)]
                if side.packed is not None:
                    return side.packed[self._panel_place(side, depth, tiles[which], step) + within]
                place = corner[1] + within if which else self._row(corner[0] + within)
                return substitute(side.value, point | dict(bind(side.group, place)))

            return read

        blocks = decoding.in_blocks(self.right.value, self.product.k) if tiling.scales_sums else None
        if blocks is None:
            with self._steps(depth, tiles, {}) as digits:
                tile.step(b, acc, reader(self.left, 0, digits), reader(self.right, 1, digits))
            return
        sums = decoding.BlockSums(b, tile, acc, blocks)

        def weights(digits: list[Expr]) -> Callable[[Expr, Expr], Expr]:
            return lambda part, column: reader(replace(self.right, value=part), 1, digits)(column)

        with self._steps(depth, tiles, {blocks.first: lambda digits: sums.block(weights(digits))}) as digits:
            sums.step(reader(self.left, 0, digits), weights(digits))

    def _write(self, row: Expr, column: Expr, total: Expr) -> None:
        c = self.product.sum
        point = {**c.at(batch=self.batch, m=self._row(row), n=column), c.kernel.reductions[0].results[0]: total}
        for write in c.kernel.writes:
            emit_write(self.b, write, point)

    def _finish(self, tile: Tile, acc: Buffer, corner: tuple[Expr, Expr]) -> None:
        b, cells = self.b, tile.cells(self.b)
        if self.product.epilogue_cycles > _LIGHT_EPILOGUE:
            spilled = b.allocate("finished", self.dtype, tile.size)
            for row, column in tile.cells(b):
                b.store(spilled, tile.slot(row, column), acc[tile.slot(row, column)])
            acc, cells = spilled, tile.cells(b, Loop.SERIAL)
            if self.tiling.follows_rows and len(self.product.sum.n) == 1:
                cells = tile.cells_abreast(b, most_rows=1)
            elif self.product.has_plain_epilogue and not self.tiling.follows_rows:
                cells = tile.cells_abreast(b)
        for row, column in cells:
            self._write(corner[0] + row, corner[1] + column, acc[tile.slot(row, column)])

    def _finish_transposed(self) -> None:
        """The epilogue with its lanes along `m`. Blocks start on whole vectors, so only the last has a ragged end."""
        b, tiling, lanes = self.b, self.tiling, self.product.lanes
        _, m, n, _ = self.product.sizes
        height, group = tiling.block_m * tiling.rows, min(PACK_GROUP, lanes)
        with (
            loops.block(b, "panel", self.across, tiling.block_n, pieces(self.columns, tiling.width)) as panel,
            loops.block(b, "group", panel, tiling.width // group, ceil_div(n, group)) as columns,
            loops.block(b, "piece", self.down, ceil_div(height, lanes), pieces(self.rows.count, lanes)) as piece,
        ):
            start = (panel - self.across * tiling.block_n) * height * tiling.width - panel * tiling.width
            for _, count in loops.tiles(b, columns, group, n):
                for _, length in loops.tiles(b, piece, lanes, m):
                    for within, lane in Tile(count, length, lanes).cells(b):
                        row, column = piece * lanes + lane, columns * group + within
                        self._write(row, column, self.sums[start + (row - self.down * height) * tiling.width + column])


def lower(kernel: Kernel, target: Target, tiling: ProductTiling) -> Program:
    product, c = tiling.product, tiling.product.sum
    launches: list[Launch] = []
    copies: list[Kernel] = []
    sides = []
    for name, mode, side in (
        ("a", tiling.a, Side(c.a.value, c.m, tiling.rows)),
        ("b", tiling.b, Side(c.b.value, c.n, tiling.width)),
    ):
        if name == "b" and product.decodes:
            narrow = product.decoded(side.width)
            copies += narrow.packings
            weights = next(load for load in loads(narrow.value) if load.buffer in narrow.packings[0].outputs)
            sides.append(Side(narrow.value, side.group, side.width, weights=weights))
            continue
        if mode == "staged":
            copy, value = product.staged(name)
            side = Side(value, side.group, side.width)
        elif mode == "panels":
            copy = product.panels(name, side.width)
            side = Side(side.value, side.group, side.width, copy.outputs[0])
        sides.append(side)
        if mode in ("staged", "panels"):
            copies.append(copy)
            if not copy.outputs[0].constant:
                staged = mode == "staged"
                launches.append(
                    mapping.default_launch(copy, target, f"stage_{name}")
                    if staged
                    else pack_launch(tiling, side, target)
                )
    b = Builder()
    across = pieces(product.in_use("n").with_gaps.count, tiling.block_n * tiling.width)
    (down, height), batches = _row_blocks(tiling, target, most(across)), product.in_use("batch")
    order = 1 if tiling.major == "m" else -1
    with loops.shared_out(b, [batches.count, *[down, across][::order]], most_tasks(target)) as (batch, *position):
        top, left = position[::order]
        _Unit(b, tiling, sides, batches.place(batch), top, left, height).emit()
    workspaces = tuple(copy.outputs[0] for copy in copies if not copy.outputs[0].constant)
    packings = tuple(copy for copy in copies if copy.outputs[0].constant)
    return Program(kernel, (*launches, b.finish("contract")), workspaces, packings)


def _row_blocks(tiling: ProductTiling, target: Target, across: int) -> tuple[Count, Count]:
    """The number of blocks of rows, and their tiles. At run time they are made equal, and enough for all threads."""
    tiles = pieces(tiling.rows_in_use.count, tiling.rows)
    if not tiling.follows_rows:
        return pieces(tiles, tiling.block_m), tiling.block_m
    least = ceil_div(target.threads, across * tiling.product.sizes[0])
    blocks = arith.maximum(as_index(pieces(tiles, tiling.block_m)), least)
    return count_of(blocks), count_of(arith.minimum(as_index(pieces(tiles, blocks)), tiling.block_m))


def most_tasks(target: Target) -> int:
    return 32 * target.threads
