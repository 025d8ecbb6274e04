"""Attention's two products on tiles. Queries are the columns of both, so the softmax still never combines lanes."""

from collections.abc import Callable
from functools import partial
from itertools import product as combinations

from compiler.ir import amx, arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import BFLOAT16, INT32
from compiler.ir.expr import ZERO, Expr
from compiler.ir.index import as_index
from compiler.ir.intrinsics import Signature
from compiler.ir.loop import Loop
from compiler.ir.rewrite import substitute
from compiler.schedule.attention import Attention
from compiler.schedule.contraction import Operand
from compiler.schedule.cpu import loops
from compiler.schedule.cpu.amx import copies
from compiler.schedule.cpu.amx.layout import GROUP
from compiler.schedule.cpu.queries import AttentionTiling, Queries, Unit, weight_of
from compiler.schedule.cpu.tile import Tile
from compiler.schedule.in_use import pieces
from compiler.schedule.stages import ceil_div

LANES = amx.ROWS
SIDE = 2 * LANES  # of a square of tiles, and the terms of one step
_SHAPE = amx.Shape()
_Rows = tuple[Buffer, Expr, int]  # where the first starts, and their pitch


def fits(found: Attention) -> bool:
    return found.sizes[1] >= LANES // 2 and all(one.stored.dtype is BFLOAT16 for one in (found.q, found.k, found.v))


def product_cycles(tiling: AttentionTiling, keys: float) -> float:
    """For one tile of queries. A step takes 64 cycles, and the sums take as long as three to leave the tiles."""
    depth, columns = (ceil_div(size, SIDE) for size in tiling.attention.sizes[3:])
    return 64 * keys / SIDE * (depth + 3 + columns * (1 + 4 / tiling.block_k))


class TileUnit(Unit):
    def __init__(self, b: Builder, tiling: AttentionTiling, batch: Expr, block: Expr) -> None:
        depth, columns = tiling.attention.sizes[3:]
        self.padded, self.height = ceil_div(depth, SIDE) * SIDE, ceil_div(columns, LANES) * LANES
        super().__init__(b, tiling, batch, block, INT32, self.padded // 2, self.height)
        self.pitch = loops.odd_lines(tiling.span // 2)
        self.k = b.allocate("keys", BFLOAT16, tiling.span * self.padded, Scope.SHARED)
        self.pairs = b.allocate("pairs", INT32, LANES * self.height, Scope.SHARED)
        self.v = b.allocate("values", INT32, self.height * self.pitch, Scope.SHARED)  # [column][pair of keys]
        self.weights = b.allocate("weights", INT32, tiling.span // 2 * SIDE, Scope.SHARED)

    def emit(self) -> None:
        _SHAPE.configure(self.b)
        super().emit()
        self.b.intrinsic(amx.RELEASE)

    def _stage_queries(self, tile: Queries) -> None:
        def value(group: Expr, first: int, term: Expr, lane: Expr) -> Expr:
            step = group * GROUP + term
            return arith.select(
                step < self.depth, self._in_lane(self.found.q.narrow, tile, first + lane, depth=step), 0
            )

        b, whole = self.b, self.depth // GROUP
        for first in range(0, tile.width, LANES):
            for start, count in ((0, whole), (whole, self.padded // GROUP - whole)):
                with b.loop("group", count) as group:
                    place = tile.place(self.q, (start + group) * (GROUP // 2), as_index(first))
                    copies.pack_group(b, partial(value, start + group, first), LANES, self.q, place, SIDE)

    def _of_key(self, operand: Operand, key: Expr, **others: Expr) -> Expr:
        value = substitute(operand.narrow, self.found.at(batch=self.batch, keys=key, **others))
        return value if self.keys % SIDE == 0 else arith.select(key < self.keys, value, 0)

    def _stage_block(self, block: Expr) -> None:
        def value(key: Expr, column: Expr, term: Expr, lane: Expr) -> Expr:
            return self._of_key(self.found.v, key + term, columns=column + lane)

        b, found = self.b, self.found
        with loops.block(b, "group", block, self.tiling.block_k, pieces(found.limit(found.keys[0]), SIDE)) as group:
            within = group - block * self.tiling.block_k
            with b.loop("key", SIDE) as key:
                start = (within * SIDE + key) * self.padded
                for lane in copies.lines(b, self.depth, SIDE):
                    b.store(self.k, start + lane, self._of_key(found.k, group * SIDE + key, depth=lane))
                for lane in copies.lines(b, self.padded - self.depth, SIDE):
                    b.store(self.k, start + self.depth + lane, 0)
            with b.loop("keys", SIDE // GROUP) as keys, b.loop("vec", self.height // LANES) as vector:
                for column, width in loops.tiles(b, vector, LANES, self.columns):
                    source = partial(value, group * SIDE + keys * GROUP, column)
                    copies.pack_group(
                        b, source, width, self.pairs, keys * (GROUP // 2) * self.height + column, self.height
                    )
            with b.loop("columns", ceil_div(self.columns, GROUP)) as columns:
                for row, pair in Tile(GROUP, LANES, LANES).cells(b):
                    column = columns * GROUP + row
                    b.store(
                        self.v, column * self.pitch + within * LANES + pair, self.pairs[pair * self.height + column]
                    )

    def _square(
        self,
        tile: Queries,
        down: int,
        sums: _Rows,
        adds: bool,
        steps: Expr,
        operands: Callable[[Expr], tuple[_Rows, _Rows]],
    ) -> None:
        """`down` tiles of sums by those of the queries."""
        b = self.b

        def move(how: Signature, number: int, rows: _Rows, i: int, j: int) -> None:
            _SHAPE.move(b, how, number, rows[0], rows[1] + (i * rows[2] + j) * LANES, rows[2])

        cells = list(combinations(range(down), range(tile.width // LANES)))
        for i, j in cells:
            if adds:
                move(amx.LOAD, amx.SUMS + 2 * i + j, sums, i, j)
            else:
                b.intrinsic(amx.ZERO, (), [amx.SUMS + 2 * i + j])
        with b.loop("step", steps.hi, stop=steps) as step:
            left, right = operands(step)
            for i, j in cells:
                if not j:
                    move(amx.LOAD, amx.LEFT + i, left, i, 0)
                if not i:
                    move(amx.LOAD, amx.RIGHT + j, right, 0, j)
                b.intrinsic(amx.PRODUCTS[BFLOAT16, BFLOAT16], (), [amx.SUMS + 2 * i + j, amx.LEFT + i, amx.RIGHT + j])
        for i, j in cells:
            move(amx.STORE, amx.SUMS + 2 * i + j, sums, i, j)

    def _score(self, tile: Queries, base: Expr, groups: Expr) -> None:
        """All products come first, so that nothing waits for a tile's store."""

        def operands(step: Expr) -> tuple[_Rows, _Rows]:
            keys = self.k, (group * self.padded + step) * SIDE, self.padded
            return keys, (self.q, tile.place(self.q, step * LANES, ZERO), SIDE)

        with self.b.loop("group", self.tiling.block_k, stop=groups) as group:
            self._square(
                tile, 2, (self.scores, group * SIDE * SIDE, SIDE), False, as_index(self.padded // SIDE), operands
            )
        with self.b.loop("group", self.tiling.block_k, stop=groups) as group:
            self._take_dots(tile, base, group * SIDE, lambda row, lane: self.scores[(group * SIDE + row) * SIDE + lane])

    def _weigh_keys(self, tile: Queries, groups: Expr, total: Buffer) -> None:
        """Weights lie between 0 and 1, so adding half a place rounds them. A NaN among them reaches the total."""
        b, scale = self.b, self.found.scale or 1.0
        with b.loop("pair", self.tiling.span // 2, stop=groups * LANES) as pair, tile.lanes(b, abreast=True) as lane:
            both = [weight_of(b, self.scores[(2 * pair + n) * SIDE + lane] - self.peak[lane], scale) for n in (0, 1)]
            low, high = (arith.bitcast(weight, INT32) + 0x8000 for weight in both)
            b.store(self.weights, pair * SIDE + lane, arith.apply("shr", low, 16) & 0xFFFF | high & -0x10000)
            b.store(total, lane, total[lane] + (both[0] + both[1]))

    def _weigh_values(self, tile: Queries, groups: Expr) -> None:
        def operands(column: Expr, step: Expr) -> tuple[_Rows, _Rows]:
            return (self.v, column * self.pitch + step * LANES, self.pitch), (self.weights, step * LANES * SIDE, SIDE)

        b, steps = self.b, arith.minimum(groups, self.tiling.block_k)
        for column, lane in tile.of(self.columns).cells(b, Loop.SERIAL):
            place = tile.place(self.sums, column, lane)
            b.store(self.sums, place, self.sums[place] * self.decay[lane])
        with b.loop("group", ceil_div(self.height, SIDE)) as group:
            for column, count in loops.tiles(b, group, SIDE, self.height):
                sums = self.sums, tile.place(self.sums, column, ZERO), SIDE
                self._square(tile, count // LANES, sums, True, steps, partial(operands, column))
