"""Lowers a planned product on tiles. A unit of work is one block of the output, taken in squares of 2 x 2 tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product as combinations

from compiler.ir import amx, arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import INT32
from compiler.ir.expr import FALSE, TRUE, Expr, Load
from compiler.ir.index import as_index, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.ir.rewrite import substitute
from compiler.schedule.cpu import costs, loops
from compiler.schedule.cpu.amx import copies
from compiler.schedule.cpu.amx.layout import Rows, TileProduct
from compiler.schedule.in_use import Count, pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_PITCH = 2 * amx.ROW_BYTES // amx.WORD  # of a square's sums


@dataclass(frozen=True)
class Tiling:
    """Blocks are counted in tiles."""

    product: TileProduct
    slide: bool  # as in `Rows`
    a: str  # "direct"; or copied by each "task", or "staged" by a launch before
    b: str  # packed by each "task", or once into "panels"
    rows: int  # of a tile
    block_m: int
    block_n: int
    major: str  # whether consecutive squares share their rows ("m") or their columns ("n")
    order: str  # the same for consecutive blocks, of which each thread starts on a run
    prefetch: bool  # the next squares' weights

    @property
    def layout(self) -> Rows:
        return self.product.rows(self.slide)

    @property
    def height(self) -> int:
        return self.block_m * self.rows

    @property
    def width(self) -> int:
        return self.block_n * self.product.columns


@dataclass(frozen=True)
class _Square:
    """By its position in the block."""

    down: Expr
    across: Expr


class _Unit:
    def __init__(
        self, b: Builder, tiling: Tiling, operands: tuple[Buffer | None, Buffer | None], at: tuple[Expr, Expr, Expr]
    ) -> None:
        self.b, self.tiling, self.product, self.layout = b, tiling, tiling.product, tiling.layout
        self.batch, self.top, self.panel = at[0], at[1] * tiling.height, at[2] * tiling.block_n
        product = self.product
        self.shape = amx.Shape(tiling.rows, product.columns, product.words)
        panels = pieces(product.in_use("n").with_gaps.count, product.columns)
        self.height = self._part(self.layout.count, self.top, tiling.height)  # in rows
        self.panels = self._part(panels, self.panel, tiling.block_n)
        # The last tile of rows that are not the task's own ends with them, so its sums start before its place.
        self.spare = 0 if tiling.a == "task" or self.layout.capacity % tiling.rows == 0 else tiling.rows
        self.sums = b.allocate("sums", product.sum.dtype, (self.spare + 2 * tiling.rows) * _PITCH, Scope.SHARED)
        self.left = operands[0] or self._copy_rows()
        self.right = operands[1] or self._pack_panels()
        self.tile_size = product.words * product.columns * amx.WORD // self.right.dtype.bytes

    @staticmethod
    def _part(total: Count, start: Expr, size: int) -> Expr:
        return arith.minimum(total - start, size)

    def _copy_rows(self) -> Buffer:
        b, layout, entries = self.b, self.layout, self.tiling.height + self.layout.halo
        copy = b.allocate("rows", self.product.a.dtype, layout.planes * entries * layout.pitch, Scope.SHARED)
        with b.loop("plane", layout.planes) as plane:
            corner, start = (self.batch, plane, self.top), plane * entries * layout.pitch
            copies.copy_entries(b, layout, corner, entries, self.height + layout.halo, copy, start)
        return copy

    def _pack_panels(self) -> Buffer:
        b, product = self.b, self.product
        size = product.steps * product.words * product.columns
        packed = b.allocate("panels", INT32, self.tiling.block_n * size, Scope.SHARED)
        with b.loop("panel", self.tiling.block_n, stop=self.panels) as panel:
            copies.pack_panel(b, product, self.batch, self.panel + panel, packed, panel * size)
        return packed

    def emit(self) -> None:
        b, tiling = self.b, self.tiling
        order = 1 if tiling.major == "m" else -1
        down = ceil_div(tiling.block_m, 2), as_index(pieces(self.height, 2 * tiling.rows))
        across = ceil_div(tiling.block_n, 2), as_index(pieces(self.panels, 2))
        (lines, lines_used), (length, used) = (down, across)[::order]
        self.shape.configure(b)
        with b.loop("line", lines, stop=lines_used) as line, b.loop("square", length, stop=used) as turn:
            square = _Square(*(line, turn)[::order])
            for tiles in self._shapes(square):
                self._multiply(square, *tiles)
            self._finish(square)
        b.intrinsic(amx.RELEASE)

    def _shapes(self, square: _Square) -> Iterator[tuple[int, int]]:
        """Inside the branches: how many tiles the square has, down and across."""
        b, tiling = self.b, self.tiling
        count = self.layout.count
        is_even = isinstance(count, int) and tiling.block_m % 2 == 0 and ceil_div(count, tiling.rows) % 2 == 0
        with b.either(TRUE if is_even else (2 * square.down + 1) * tiling.rows < self.height) as heights:
            for is_tall in heights:
                with b.either(self._is_wide(square)) as widths:
                    for is_wide in widths:
                        yield 1 + is_tall, 1 + is_wide

    def _is_wide(self, square: _Square) -> Expr:
        if self.tiling.block_n == 1:
            return FALSE
        if self.tiling.block_n % 2 == self.product.panels % 2 == 0:
            return TRUE
        return 2 * square.across + 1 < self._part(self.product.panels, self.panel, self.tiling.block_n)

    def _first_row(self, square: _Square, tile: int) -> Expr:
        row = self.top + (2 * square.down + tile) * self.tiling.rows
        return arith.minimum(row, self.layout.capacity - self.tiling.rows) if self.spare else row

    def _rows_at(self, row: Expr, step: Expr) -> tuple[Expr, int]:
        """Where a step's tile starts in `left`, and its pitch."""
        layout, product = self.layout, self.product
        if self.tiling.a == "direct":
            assert isinstance(product.a, Load) and layout.in_place is not None
            first = substitute(product.a.index, product.sum.at(batch=self.batch, m=0, k=step * product.depth))
            return first + row * layout.in_place, layout.in_place
        plane, offset = layout.place(step)
        if self.tiling.a == "task":
            entry = plane * (self.tiling.height + layout.halo) + row - self.top
        else:
            entry = (self.batch * layout.planes + plane) * (layout.capacity + layout.halo) + row
        return entry * layout.pitch + offset, layout.pitch

    def _panel_at(self, panel: Expr, step: Expr | int) -> Expr:
        """By the panel's number in the block."""
        first = 0 if self.tiling.b == "task" else self.batch * self.product.panels + self.panel
        return ((first + panel) * self.product.steps + step) * self.tile_size

    def _multiply(self, square: _Square, down: int, across: int) -> None:
        b, product, move = self.b, self.product, partial(self.shape.move, self.b)
        tiles, top = list(combinations(range(down), range(across))), self.top + 2 * square.down * self.tiling.rows
        for i, j in tiles:
            b.intrinsic(amx.ZERO, (), [amx.SUMS + 2 * i + j])
        with b.loop("step", product.steps, stop=as_index(product.steps_in_use)) as step:
            if self.tiling.prefetch:
                self._prefetch_weights(square, step)
            for i, j in tiles:
                if not j:
                    move(amx.LOAD, amx.LEFT + i, self.left, *self._rows_at(self._first_row(square, i), step))
                if not i:
                    start = self._panel_at(2 * square.across + j, step)
                    move(amx.LOAD, amx.RIGHT + j, self.right, start, self.tile_size // product.words)
                registers = amx.SUMS + 2 * i + j, amx.LEFT + i, amx.RIGHT + j
                b.intrinsic(amx.PRODUCTS[product.a.dtype, product.b.dtype], (), registers)
        for i, j in tiles:
            start = (self._first_row(square, i) - top + self.spare) * _PITCH + j * product.columns
            move(amx.STORE, amx.SUMS + 2 * i + j, self.sums, start, _PITCH)

    def _prefetch_weights(self, square: _Square, step: Expr) -> None:
        """A model's weights come from far away. The squares that use two panels in a row share out the next two."""
        b, tiling, line = self.b, self.tiling, costs.CACHE_LINE // self.right.dtype.bytes
        least = min(max(as_index(self.layout.count).lo, 1), tiling.height)
        turns = ceil_div(least, 2 * tiling.rows) if tiling.major == "n" else 1
        share = ceil_div(2 * self.tile_size, turns * line) * line
        offset = (square.down * self.product.steps + step) * share
        # The next block is most often this thread's too.
        ahead = self.product.panels - self.panel if tiling.order == "m" else self.panels
        following = arith.minimum(2 * square.across + 2, tiling.block_n)
        end = arith.minimum(ahead - following, 2) * (self.product.steps * self.tile_size)
        with b.when(offset < end), b.loop("line", share // line, Loop.UNROLL) as each:
            loops.prefetch(b, self.right, self._panel_at(following, 0) + offset + each * line)

    def _widths(self, square: _Square) -> Iterator[tuple[Expr, int]]:
        """Inside the branches: the square's first column, and how many it has."""
        b, columns, n = self.b, self.product.columns, volume(self.product.sum.n)
        with b.either(self._is_wide(square)) as sides:
            for is_wide in sides:
                last = self.panel + 2 * square.across + is_wide
                for start, width in loops.tiles(b, last, columns, n):
                    yield start - is_wide * columns, is_wide * columns + width

    def _finish(self, square: _Square) -> None:
        """On an Emerald Rapids, it was no quicker to do this between the next square's steps."""
        b, c, height = self.b, self.product.sum, 2 * self.tiling.rows
        abreast = len(c.n) == 1 or (self.tiling.block_n % 2 == 0 and c.n[-1].extent % _PITCH == 0)
        for first, width in self._widths(square):
            with b.loop("row", height, stop=self.height - square.down * height) as row:
                is_used, point = self.layout.output(self.top + square.down * height + row)
                with b.when(is_used):
                    for start, count, lanes in loops.spans(width, self.product.columns):
                        with loops.vectors(b, count, lanes, abreast) as lane:
                            total = self.sums[(self.spare + row) * _PITCH + start + lane]
                            at = {**point, **c.at(batch=self.batch, n=first + start + lane)}
                            for write in c.kernel.writes:
                                emit_write(b, write, {**at, c.kernel.reductions[0].results[0]: total})


def most_tasks(target: Target) -> int:
    return 32 * target.threads


def lower(kernel: Kernel, target: Target, tiling: Tiling) -> Program:
    product, before, packings = tiling.product, [], []
    left = product.a.buffer if tiling.a == "direct" and isinstance(product.a, Load) else None
    right = None
    if tiling.a == "staged":
        before.append(copies.staging(tiling.layout, target))
        left = before[-1][0]
    if product.sum.b.constant:
        packings.append(product.packing())
        (right,) = packings[0].outputs
    elif tiling.b == "panels":
        before.append(copies.packing(product, target))
        right = before[-1][0]
    b, batches = Builder(), product.in_use("batch")
    down, across = pieces(tiling.layout.count, tiling.height), pieces(product.in_use("n").with_gaps.count, tiling.width)
    order = 1 if tiling.order == "m" else -1
    with loops.shared_out(b, [batches.count, *[down, across][::order]], most_tasks(target)) as (batch, *block):
        top, panel = block[::order]
        _Unit(b, tiling, (left, right), (batches.place(batch), top, panel)).emit()
    launches = (*[launch for _, launch in before], b.finish("tiles"))
    return Program(kernel, launches, tuple(buffer for buffer, _ in before), tuple(packings))
