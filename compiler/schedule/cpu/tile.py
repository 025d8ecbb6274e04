"""The register tile at the heart of a matrix product: `rows` broadcast values times a few vectors, at every step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr
from compiler.ir.loop import MOST_LANES, Loop
from compiler.schedule.cpu import costs, loops
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_MANY_ROWS = 2520  # which every height of tile divides
_ABREAST = 6  # vectors; any more would leave too few of 16 registers for each


@dataclass(frozen=True)
class Tile:
    rows: int
    width: int
    lanes: int
    multiply: Callable[[Expr, Expr], Expr] = arith.mul

    @property
    def vectors(self) -> int:
        return ceil_div(self.width, self.lanes)

    @property
    def size(self) -> int:
        return self.rows * self.vectors * self.lanes

    def slot(self, row: Expr, column: Expr) -> Expr:
        return row * (self.vectors * self.lanes) + column

    def cells(self, b: Builder, kind: Loop = Loop.UNROLL, stop: Expr | None = None) -> Iterator[tuple[Expr, Expr]]:
        """Yields the row and column inside the loops over the tile, once for each run of vectors."""
        with b.loop("row", self.rows, kind, stop) as row:
            for start, count, lanes in loops.spans(self.width, self.lanes):
                with loops.vectors(b, count, lanes) as column:
                    yield row, start + column

    def cells_abreast(self, b: Builder, most_rows: int = MOST_LANES) -> Iterator[tuple[Expr, Expr]]:
        """The same with a few rows as one wide vector, whose instructions alternate and so hide long latencies."""
        if (most := min(_ABREAST * self.lanes, MOST_LANES) // self.width) < 1 or self.width % self.lanes:
            yield from self.cells(b, Loop.SERIAL)
            return
        height = unroll_factor(self.rows, min(most, most_rows))
        with b.loop("row", self.rows // height) as rows, b.loop("lane", height * self.width, Loop.VECTOR) as lane:
            yield rows * height + lane // self.width, lane % self.width

    def step(self, b: Builder, sums: Buffer, left: Callable[[Expr], Expr], right: Callable[[Expr], Expr]) -> None:
        """Adds `left(row) * right(column)` to every sum. The shorter side is innermost, and stays in registers."""

        def add(row: Expr, column: Expr) -> None:
            slot = self.slot(row, column)
            b.store(sums, slot, sums[slot] + self.multiply(left(row), right(column)))

        if self.rows >= self.vectors:
            for row, column in self.cells(b):
                add(row, column)
            return
        for start, count, lanes in loops.spans(self.width, self.lanes):
            with loops.vectors(b, count, lanes) as column, b.loop("row", self.rows, Loop.UNROLL) as row:
                add(row, start + column)


def even_block(total: int, size: int, multiple: int = 1) -> int:
    """A block size near `size` that leaves the last block as full as can be."""
    even = ceil_div(total, ceil_div(total, max(size, 1)))
    return min(ceil_div(even, multiple) * multiple, total)


def unroll_factor(extent: int, most: int) -> int:
    return max(factor for factor in range(1, most + 1) if extent % factor == 0)


def step_cycles(rows: int, vectors: int, unroll: int = 1) -> float:
    """Two multiply-adds and two loads a cycle, from a front end that issues about five instructions."""
    products, loads = rows * vectors, rows + vectors
    return max(products / 2 + 0.02 * loads, loads / 2 + 0.3, costs.LATENCY + 0.3, (products + loads + 3 / unroll) / 4.5)


def sweep_cycles(m: int, n: int, rows: int, vectors: int, lanes: int, unroll: int = 1) -> float:
    """For one step of every tile of an `m` by `n` product, the short ones at its edges included."""
    heights = ((rows, m // rows), (m % rows, 1))
    widths = ((vectors, n // (vectors * lanes)), (ceil_div(n % (vectors * lanes), lanes), 1))
    return sum(down * along * step_cycles(h, w, unroll) for h, down in heights for w, along in widths if h and w)


def _registers(target: Target, rows: int, vectors: int, fused: bool) -> int:
    if "neon" in target.features:
        return rows * vectors + rows + vectors  # it multiplies by a register's element, so both operands stay
    early = 2 * (target.vector_registers > 16)  # with AVX-512, LLVM starts some of the next step's loads early
    return rows * vectors + min(rows, vectors) + 1 + (not fused) + early


def shapes(target: Target, m: int, n: int, dtype: DType, count: int) -> list[tuple[int, int]]:
    """The most promising (rows, vectors) that fit in registers. Each row may also need a register for its address."""
    lanes, fused = costs.lanes_of(target, [dtype]), dtype.is_float and "fma" in target.features
    options = set()
    for vectors in {min(vectors, ceil_div(n, lanes)) for vectors in (1, 2, 3, 4, 6, 8)}:
        fitting = [rows for rows in range(1, 11) if _registers(target, rows, vectors, fused) <= target.vector_registers]
        fitting = fitting or [1]
        options |= {(min(rows, m), vectors) for rows in fitting[-2:]}
    return sorted(options, key=lambda shape: (sweep_cycles(m, n, shape[0], shape[1], lanes), shape))[:count]


def shared_shape(target: Target, m: int, n: int, dtype: DType) -> tuple[int, int]:
    """For weights that products of other heights use too: the best for many rows, cut to these.

    Of equally good ones it is the tallest, since few rows then pass over the weights least often.
    """
    lanes, best = costs.lanes_of(target, [dtype]), shapes(target, _MANY_ROWS, n, dtype, 4)
    cycles = {shape: sweep_cycles(_MANY_ROWS, n, *shape, lanes) for shape in best}
    rows, vectors = max(shape for shape in best if cycles[shape] <= 1.001 * cycles[best[0]])
    return min(rows, m), vectors
