"""Lowers planned attention. A unit of work takes one block of queries through all the keys that it sees."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from compiler.ir import arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, INT32, DType
from compiler.ir.expr import TRUE, ZERO, Const, Expr
from compiler.ir.index import as_index, stride
from compiler.ir.loop import Launch, Loop
from compiler.ir.rewrite import loads, substitute
from compiler.schedule.attention import DOT, WEIGHTED, Attention
from compiler.schedule.cpu import loops
from compiler.schedule.cpu.product import PACK_GROUP
from compiler.schedule.cpu.tile import Tile, unroll_factor
from compiler.schedule.in_use import Count, InUse, pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_LOWEST = float(np.finfo(np.float32).min)  # the first maximum: minus infinity would make NaN of a masked first block
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float32's biased exponent in the low bits
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647272)  # within 1e-7 from -1/2 to 1/2


@dataclass(frozen=True)
class AttentionTiling:
    """A tile is `rows` keys, or columns of the result, by `vectors` of queries. Blocks are counted in tiles."""

    attention: Attention
    lanes: int
    rows: int
    vectors: int
    block_q: int
    block_k: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def tiles(self) -> int:
        """Of queries."""
        return ceil_div(self.attention.sizes[1], self.width)

    @property
    def queries_in_use(self) -> Count:
        return InUse.of(self.attention.queries, self.attention.limit).with_gaps.count

    @property
    def tiles_in_use(self) -> Count:
        return pieces(self.queries_in_use, self.width)

    @property
    def span(self) -> int:
        """Of a block, in keys."""
        return self.block_k * self.rows


def weight_of(b: Builder, excess: Expr, scale: float) -> Expr:
    """exp(excess * scale), for an excess that is not positive. It is 0 below 2^-126.5, since subnormals are slow."""
    rate = float(np.float32(scale * math.log2(math.e)))
    excess = b.let("excess", arith.maximum(excess, -127 / rate))
    shifted = b.let("shifted", arith.apply("fma", excess, rate, _ROUNDER))
    fraction = b.let("fraction", arith.apply("fma", excess, rate, _ROUNDER - shifted))
    total: Expr = arith.lift(_EXP2[-1])
    for coefficient in reversed(_EXP2[:-1]):
        total = arith.apply("fma", total, fraction, coefficient)
    return b.let("weight", total * arith.bitcast(arith.apply("shl", arith.bitcast(shifted, INT32), 23), FLOAT32))


class _Staged:
    """A block of keys or of values as float32 in scratch space, laid out along whichever axis its source is."""

    def __init__(self, b: Builder, tiling: AttentionTiling, name: str, value: Expr, group: str, size: int) -> None:
        self.b, self.tiling, self.value, self.group, self.size = b, tiling, value, group, size
        self.along_keys = any(stride(load.index, tiling.attention.keys[0]) == 1 for load in loads(value))
        lines, length = (size, tiling.span) if self.along_keys else (tiling.span, size)
        self.pitch = loops.odd_lines(length)
        self.buffer = b.allocate(name, FLOAT32, lines * self.pitch, Scope.SHARED)

    def place(self, key: Expr, element: Expr) -> Expr:
        return element * self.pitch + key if self.along_keys else key * self.pitch + element

    def fill(self, batch: Expr, block: Expr) -> None:
        """Keys past the last, which fill up a tile, are zero."""
        b, tiling, found = self.b, self.tiling, self.tiling.attention
        keys = found.sizes[2]

        used = as_index(pieces(found.limit(found.keys[0]), tiling.rows)) * tiling.rows - block * tiling.span
        stop = None if self.along_keys or isinstance(found.limit(found.keys[0]), Const) else used

        def copy(count: int, first: Expr | int, value: Callable[[Expr, Expr], Expr | float]) -> None:
            shape = (self.size, count) if self.along_keys else (count, self.size)
            for cell in Tile(*shape, tiling.lanes).cells(b, Loop.SERIAL, stop):
                key, element = cell[::-1] if self.along_keys else cell
                b.store(self.buffer, self.place(first + key, element), value(key, element))

        def source(key: Expr, element: Expr) -> Expr:
            return substitute(self.value, found.at(batch=batch, keys=start + key, **{self.group: element}))

        for start, count in loops.tiles(b, block, tiling.span, keys):  # noqa: B007
            copy(count, 0, source)
            if count % tiling.rows:
                copy(-count % tiling.rows, count, lambda *_: 0.0)


class Unit(ABC):
    """Each of its tiles of queries keeps, by lane: the queries, their largest score, and the sums so far.

    This is the softmax. A subclass takes the two products.
    """

    def __init__(
        self, b: Builder, tiling: AttentionTiling, batch: Expr, block: Expr, dtype: DType, depth: int, columns: int
    ) -> None:
        """A query takes `depth` elements of that type, and its sums `columns`."""
        self.b, self.tiling, self.found, self.batch, self.block = b, tiling, tiling.attention, batch, block
        _, self.count, self.keys, self.depth, self.columns = self.found.sizes
        self.scores = b.allocate("scores", FLOAT32, tiling.span * tiling.width, Scope.SHARED)
        self.peak, self.decay = (b.allocate(name, FLOAT32, tiling.width, Scope.SHARED) for name in ("peak", "decay"))
        self.q = b.allocate("queries", dtype, tiling.block_q * depth * tiling.width, Scope.SHARED)
        self.sums, self.top, self.total = (
            b.allocate(name, FLOAT32, tiling.block_q * lines * tiling.width, Scope.SHARED)
            for name, lines in (("sums", columns), ("top", 1), ("total", 1))
        )

    @abstractmethod
    def _stage_queries(self, tile: "Queries") -> None: ...

    @abstractmethod
    def _stage_block(self, block: Expr) -> None:
        """Its keys and values. Those past the last, which fill up a group, are zero."""

    @abstractmethod
    def _score(self, tile: "Queries", base: Expr, groups: Expr) -> None:
        """Takes the dot products with so many groups of keys, and passes each to `_take_dots`."""

    @abstractmethod
    def _weigh_keys(self, tile: "Queries", groups: Expr, total: Buffer) -> None:
        """Keeps the weight of each score, and adds it to `total`."""

    @abstractmethod
    def _weigh_values(self, tile: "Queries", groups: Expr) -> None:
        """Adds the weighted values to the decayed sums."""

    def emit(self) -> None:
        b, tiling = self.b, self.tiling
        for tile in self._tiles():
            self._begin(tile)
        start = self.block * tiling.block_q * tiling.width
        first = self._at(self.found.first, start)
        stop = self._at(self.found.stop, start + tiling.block_q * tiling.width - 1)
        with (
            b.loop("block", ceil_div(self.keys, tiling.span), stop=(stop + tiling.span - 1) // tiling.span) as block,
            b.when(first < (block + 1) * tiling.span),
        ):
            self._stage_block(block)
            for tile in self._tiles():
                self._advance(tile, block * tiling.span)
        for tile in self._tiles():
            self._finish(tile)

    def _tiles(self) -> Iterator["Queries"]:
        """Where the number of queries varies, a last tile that is at most half full is half as wide."""
        tiling, used = self.tiling, self.tiling.queries_in_use
        with loops.block(self.b, "tile", self.block, tiling.block_q, tiling.tiles_in_use) as which:
            for start, count in loops.tiles(self.b, which, tiling.width, self.count):
                half = 0 if isinstance(used, int) else count // 2 // tiling.lanes * tiling.lanes
                with self.b.either(used - start > half if half else TRUE) as sides:
                    for is_full in sides:
                        yield Queries(tiling, which - self.block * tiling.block_q, start, count if is_full else half)

    def _at(self, value: Expr, query: Expr, **others: Expr) -> Expr:
        """Lanes past the last query repeat it."""
        return substitute(value, self.found.at(batch=self.batch, queries=self._clamped(query), **others))

    def _clamped(self, query: Expr) -> Expr:
        return arith.minimum(query, self.count - 1)

    def _in_lane(self, value: Expr, tile: "Queries", lane: Expr, **others: Expr) -> Expr:
        query = tile.start + lane if tile.count == tile.width else self._clamped(tile.start + lane)
        return substitute(value, self.found.at(batch=self.batch, queries=query, **others))

    def _begin(self, tile: "Queries") -> None:
        b = self.b
        self._stage_queries(tile)
        for buffer, lines, initial in ((self.sums, self.columns, 0.0), (self.top, 1, _LOWEST), (self.total, 1, 0.0)):
            for line, lane in tile.of(lines).cells(b, Loop.SERIAL):
                b.store(buffer, tile.place(buffer, line, lane), initial)

    def _advance(self, tile: "Queries", base: Expr) -> None:
        """Takes in the block of keys from `base`, as far as the tile sees it."""
        b, tiling, rows = self.b, self.tiling, self.tiling.rows
        first = self._at(self.found.first, tile.start)
        stop = self._at(self.found.stop, tile.start + tile.count - 1)
        groups = (stop - base + rows - 1) // rows
        with b.when((first < base + tiling.span) & (base < stop)):
            with tile.lanes(b) as lane:
                b.store(self.peak, lane, self.top[tile.place(self.top, ZERO, lane)])
            self._score(tile, base, groups)
            self._exponentiate(tile, groups)
            self._weigh_values(tile, groups)

    def _take_dots(self, tile: "Queries", base: Expr, key: Expr, dots: Callable[[Expr, Expr], Expr]) -> None:
        """Stores the scores of a group from `dots(row, lane)`, and keeps their maximum."""
        b, found, cells, width = self.b, self.found, tile.of(self.tiling.rows), self.tiling.width

        def score(dot: Expr, lane: Expr, position: Expr) -> Expr:
            if found.scale is not None:
                return dot
            return substitute(self._in_lane(found.score, tile, lane, keys=position), {DOT: dot})

        inside = self._at(found.first, tile.start + tile.count - 1) <= base + key
        if found.is_banded or self.keys % cells.rows:
            inside &= base + key + cells.rows <= self._at(found.stop, tile.start)
        elif self.keys % self.tiling.span:
            inside &= base + key + cells.rows <= self.keys
        with b.either(inside) as sides:
            for is_inside in sides:
                if is_inside:
                    peak = b.allocate("acc", FLOAT32, tile.width)
                    with tile.lanes(b) as lane:
                        b.store(peak, lane, self.peak[lane])
                        with b.loop("row", cells.rows, Loop.UNROLL) as row:
                            value = b.let("score", score(dots(row, lane), lane, base + key + row))
                            b.store(self.scores, (key + row) * width + lane, value)
                            b.store(peak, lane, arith.apply("loose_max", peak[lane], value))
                        b.store(self.peak, lane, peak[lane])
                    continue
                for row, lane in cells.cells(b):
                    b.store(self.scores, (key + row) * width + lane, dots(row, lane))
                for row, lane in cells.cells(b, Loop.SERIAL):
                    position, slot = base + key + row, (key + row) * width + lane
                    first, stop = (self._in_lane(limit, tile, lane) for limit in (found.first, found.stop))
                    value = b.let("score", score(self.scores[slot], lane, arith.minimum(position, self.keys - 1)))
                    value = b.let("score", arith.select((first <= position) & (position < stop), value, -math.inf))
                    b.store(self.scores, slot, value)
                    b.store(self.peak, lane, arith.apply("loose_max", self.peak[lane], value))

    def _exponentiate(self, tile: "Queries", groups: Expr) -> None:
        """Turns the scores into weights. A NaN that the maximum lost still reaches the total."""
        b, scale = self.b, self.found.scale or 1.0
        total = b.allocate("acc", FLOAT32, tile.width)
        with tile.lanes(b) as lane:
            slot = tile.place(self.top, ZERO, lane)
            b.store(self.decay, lane, weight_of(b, self.top[slot] - self.peak[lane], scale))
            b.store(self.top, slot, self.peak[lane])
            b.store(total, lane, 0)
        self._weigh_keys(tile, groups, total)
        with tile.lanes(b) as lane:
            slot = tile.place(self.total, ZERO, lane)
            b.store(self.total, slot, self.total[slot] * self.decay[lane] + total[lane])

    def _finish(self, tile: "Queries") -> None:
        """The writes have their lanes along the columns, unless the output runs along the queries."""
        b, found, lanes = self.b, self.found, self.tiling.lanes
        with tile.lanes(b) as lane:
            total = self.total[tile.place(self.total, ZERO, lane)]
            b.store(self.decay, lane, 1.0 / total)

        def write(column: Expr, lane: Expr) -> None:
            weighted, total = (
                self.sums[tile.place(self.sums, column, lane)],
                self.total[tile.place(self.total, ZERO, lane)],
            )
            point = found.at(batch=self.batch, queries=tile.start + lane, columns=column)
            point[WEIGHTED] = b.let("weighted", found.normalised(b.let("sum", weighted), total, self.decay[lane]))
            for each in found.writes:
                emit_write(b, each, point)

        if any(stride(found.writes[0].index, axis) == 1 for axis in found.queries[-1:]):
            for column, lane in Tile(self.columns, tile.count, lanes).cells(b, Loop.SERIAL):
                write(column, lane)
            return
        with (
            b.loop("group", ceil_div(tile.count, PACK_GROUP)) as group,
            b.loop("vec", ceil_div(self.columns, lanes)) as vec,
        ):
            for first, count in loops.tiles(b, group, PACK_GROUP, tile.count):
                for start, length in loops.tiles(b, vec, lanes, self.columns):
                    for row, column in Tile(count, length, lanes).cells(b):
                        write(start + column, first + row)


class VectorUnit(Unit):
    """Takes the products in float32, with keys and values broadcast."""

    def __init__(self, b: Builder, tiling: AttentionTiling, batch: Expr, block: Expr) -> None:
        found = tiling.attention
        self.k = _Staged(b, tiling, "keys", found.k.value, "depth", found.sizes[3])
        self.v = _Staged(b, tiling, "values", found.v.value, "columns", found.sizes[4])
        super().__init__(b, tiling, batch, block, FLOAT32, *found.sizes[3:])

    def _stage_queries(self, tile: "Queries") -> None:
        b = self.b
        with b.loop("group", ceil_div(self.depth, PACK_GROUP)) as group:
            for first, count in loops.tiles(b, group, PACK_GROUP, self.depth):
                for step, lane in tile.of(count).cells(b):
                    value = self._in_lane(self.found.q.value, tile, lane, depth=first + step)
                    b.store(self.q, tile.place(self.q, first + step, lane), value)

    def _stage_block(self, block: Expr) -> None:
        self.k.fill(self.batch, block)
        self.v.fill(self.batch, block)

    def _score(self, tile: "Queries", base: Expr, groups: Expr) -> None:
        with self.b.loop("group", self.tiling.block_k, stop=groups) as group:
            self._score_group(tile, base, group * self.tiling.rows)

    def _score_group(self, tile: "Queries", base: Expr, key: Expr) -> None:
        b, cells = self.b, tile.of(self.tiling.rows)
        acc, factor = b.allocate("acc", FLOAT32, cells.size), unroll_factor(self.depth, 4)
        for row, lane in cells.cells(b):
            b.store(acc, cells.slot(row, lane), 0)
        with b.loop("k", self.depth // factor) as outer, b.loop("k", factor, Loop.UNROLL) as inner:
            step = outer * factor + inner
            cells.step(
                b,
                acc,
                lambda row: self.k.buffer[self.k.place(key + row, step)],
                lambda lane: self.q[tile.place(self.q, step, lane)],
            )
        self._take_dots(tile, base, key, lambda row, lane: acc[cells.slot(row, lane)])

    def _weigh_keys(self, tile: "Queries", groups: Expr, total: Buffer) -> None:
        b, tiling, scale = self.b, self.tiling, self.found.scale or 1.0
        with b.loop("key", tiling.span, stop=groups * tiling.rows) as key, tile.lanes(b, abreast=True) as lane:
            weight = weight_of(b, self.scores[key * tiling.width + lane] - self.peak[lane], scale)
            b.store(self.scores, key * tiling.width + lane, weight)
            b.store(total, lane, total[lane] + weight)

    def _weigh_values(self, tile: "Queries", groups: Expr) -> None:
        with self.b.loop("group", ceil_div(self.columns, self.tiling.rows)) as group:
            for column, count in loops.tiles(self.b, group, self.tiling.rows, self.columns):
                self._weigh(tile, tile.of(count), column, groups)

    def _weigh(self, tile: "Queries", cells: Tile, column: Expr, groups: Expr) -> None:
        b, tiling = self.b, self.tiling
        acc, factor = b.allocate("acc", FLOAT32, cells.size), unroll_factor(tiling.rows, 5)
        for row, lane in cells.cells(b):
            b.store(acc, cells.slot(row, lane), self.sums[tile.place(self.sums, column + row, lane)] * self.decay[lane])
        with (
            b.loop("k", tiling.span // factor, stop=groups * (tiling.rows // factor)) as outer,
            b.loop("k", factor, Loop.UNROLL) as inner,
        ):
            key = outer * factor + inner
            cells.step(
                b,
                acc,
                lambda row: self.v.buffer[self.v.place(key, column + row)],
                lambda lane: self.scores[key * tiling.width + lane],
            )
        for row, lane in cells.cells(b):
            b.store(self.sums, tile.place(self.sums, column + row, lane), acc[cells.slot(row, lane)])


@dataclass(frozen=True)
class Queries:
    """`count` queries from `start`, the unit's tile of that `number`."""

    tiling: AttentionTiling
    number: Expr
    start: Expr
    count: int

    @property
    def width(self) -> int:
        """In whole vectors."""
        return ceil_div(self.count, self.tiling.lanes) * self.tiling.lanes

    def of(self, rows: int) -> Tile:
        return Tile(rows, self.width, self.tiling.lanes)

    @contextmanager
    def lanes(self, b: Builder, abreast: bool = False) -> Iterator[Expr]:
        with loops.vectors(b, self.width // self.tiling.lanes, self.tiling.lanes, abreast) as lane:
            yield lane

    def place(self, buffer: Buffer, line: Expr, lane: Expr) -> Expr:
        """In a buffer of [tile][line][lane]."""
        return self.number * (buffer.size // self.tiling.block_q) + line * self.tiling.width + lane


def launch(
    tiling: AttentionTiling, target: Target, unit: Callable[[Builder, AttentionTiling, Expr, Expr], Unit]
) -> Launch:
    b, batches = Builder(), InUse.of(tiling.attention.batch, tiling.attention.limit)
    with loops.shared_out(b, [batches.count, pieces(tiling.tiles_in_use, tiling.block_q)], 64 * target.threads) as at:
        unit(b, tiling, batches.place(at[0]), at[1]).emit()
    return b.finish("attention")
