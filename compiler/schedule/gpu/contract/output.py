"""Where a block's tile lies in the whole product, and the epilogue that stores it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, ZERO, Expr, Load, Var
from compiler.ir.index import unflatten
from compiler.ir.kernel import Write
from compiler.ir.loop import Loop, Region
from compiler.ir.prove import is_static
from compiler.ir.rewrite import guarded, is_constant, loads, replace, substitute
from compiler.schedule.gpu.access import always_safe, at_flat
from compiler.schedule.gpu.accumulation import Split
from compiler.schedule.gpu.contract.matrix import Problem
from compiler.schedule.gpu.contract.tiling import Tiling, fetches_early
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import ceil_div


@dataclass(frozen=True)
class Tile:
    problem: Problem
    batch: Expr
    row: Expr
    column: Expr
    own: tuple[Expr, Expr]  # the first row and column that no earlier tile covers
    first_step: Expr
    writes: tuple[Write, ...]
    dense: InUse | None = None  # rows are numbered among these

    def inside(self, row: Expr, column: Expr) -> Expr:
        sizes = self.dense.count if self.dense else self.problem.sizes[1], self.problem.sizes[2]
        conditions = [
            first + at < size if first is own else first + at >= own
            for at, first, own, size in zip((row, column), (self.row, self.column), self.own, sizes)
        ]
        return arith.all_of(*conditions)

    def at(self, value: Expr, row: Expr, column: Expr) -> Expr:
        """`value` at an element of the whole product."""
        found, place = self.problem.contraction, self.dense.place(row) if self.dense else row
        return at_flat(value, (found.batch, found.m, found.n), (self.batch, place, column))


def locate(problem: Problem, tiling: Tiling, number: Expr, split: Split | None, shifted: str = "") -> Tile:
    """For the operands named in `shifted`, the last tile moves back to end at the edge, and so needs no mask."""
    batches, m, n, _ = problem.sizes
    down, across = ceil_div(m, tiling.block_m), ceil_div(n, tiling.block_n)
    band = tiling.band(problem)
    part, batch, high, x, low = unflatten(number, [tiling.split, batches, down // band, across, band])
    writes = problem.contraction.kernel.writes if split is None else split.writes_of(part)
    own = (high * band + low) * tiling.block_m, x * tiling.block_n
    row, column = (
        _at_most(first, size - side, gcd(size, side)) if name in shifted and size > side else first
        for name, first, size, side in zip("ab", own, (m, n), (tiling.block_m, tiling.block_n))
    )
    return Tile(problem, batch, row, column, own, part * tiling.steps_used(problem), writes, tiling.dense_rows(problem))


def _at_most(position: Expr, limit: int, unit: int) -> Expr:
    """The lesser of two multiples of `unit`, written so that it is seen to be one too."""
    return position if position.hi <= limit else arith.minimum(position // unit, limit // unit) * unit


def warm_epilogue(builder: Builder, tile: Tile, thread: Expr, rows: int, columns: int) -> None:
    """Asks the shared cache for what a tile's epilogue will load of a whole matrix, such as a residual."""
    threads, axes = thread.hi + 1, tile.problem.contraction.kernel.axes
    for load in loads(*[write.value for write in tile.writes]):
        if always_safe(load) and load.vars.issuperset(axes):
            line = 128 // load.dtype.bytes
            lines = ceil_div(columns, line)
            with builder.loop("line", ceil_div(rows * lines, threads), Loop.UNROLL) as item:
                number = item * threads + thread
                down, across = number // lines, number % lines * line
                with builder.when((down < rows) & tile.inside(down, across)):
                    index = tile.at(load.index, tile.row + down, tile.column + across)
                    builder.intrinsic(intrinsics.PREFETCH, [Region(load.buffer, index, 1)])


class Epilogue:
    """Finishes one thread's `count` runs of `run` neighbours; `place` gives a run's row and column in the tile.

    What the writes load, such as a bias, is fetched for many runs at once with no branch between, so that the waits
    overlap. That of the first `ahead` runs is fetched before the main loop; by default all, if registers allow.
    `topmost` gives the first run that has the same columns as another, which then shares what only columns decide.
    """

    def __init__(
        self,
        builder: Builder,
        tile: Tile,
        count: int,
        run: int,
        place: Callable[[Expr], tuple[Expr, Expr]],
        ahead: int | None = None,
        topmost: Callable[[Expr], Expr] = lambda item: item,
    ) -> None:
        self.builder, self.tile, self.count, self.run, self.place = builder, tile, count, run, place
        self.width, self.topmost = gcd(run, tile.problem.sizes[2]), topmost
        conditions: dict[Load, list[Expr]] = {}
        for write in tile.writes:
            for load, facts in guarded(write.value):
                assert isinstance(load, Load)
                conditions.setdefault(load, []).append(arith.all_of(*facts))
        guards = {load: TRUE if always_safe(load) else arith.any_of(*found) for load, found in conditions.items()}
        self.guards = {load: guard for load, guard in guards.items() if is_static(guard) and is_static(load.index)}
        self.holds_all = len(self.guards) == len(guards)
        self.is_unrolled = ahead is not None or fetches_early(count * run, len(self.guards))
        self.ahead = count * self.is_unrolled if ahead is None else ahead
        self.first: Expr = ZERO
        self.held = {load: builder.allocate("extra", load.dtype, count * run) for load in self.guards}
        self.kept: Mapping[Load, Buffer] = {}

    def _by_columns(self, load: Load) -> bool:
        return (load.vars | self.guards[load].vars).isdisjoint(self.tile.problem.contraction.m)

    def _holder(self, load: Load, item: Expr) -> Expr:
        return self.topmost(item) if self._by_columns(load) else item

    def keep_columns(self) -> dict[Load, Buffer]:
        """Fetches the constants that only columns decide, for the epilogues of all the tiles below this one."""
        self.guards = {
            load: guard for load, guard in self.guards.items() if is_constant(load) and self._by_columns(load)
        }
        self._fetch(ZERO, self.count)
        return {load: self.held[load] for load in self.guards}

    def prefetch(self, kept: Mapping[Load, Buffer] | None = None) -> None:
        """`kept` comes from `keep_columns`."""
        self.kept = kept or {}
        self.held |= self.kept
        self._fetch(ZERO, self.ahead)

    def _fetch(self, first: Expr, count: int) -> None:
        builder, tile, width = self.builder, self.tile, self.width
        _, m, n, _ = tile.problem.sizes
        with (
            builder.loop("item", count, Loop.UNROLL) as within,
            builder.loop("piece", self.run // width, Loop.UNROLL) as piece,
        ):
            item = first + within
            row, column = self.place(item)
            at = _at_most(tile.row + row, m - 1, 1), _at_most(tile.column + column + piece * width, n - width, width)
            for load, guard in self.guards.items():
                if load in self.kept:
                    continue
                is_wanted = (item < self.count) & arith.equal(self._holder(load, item), item)
                with builder.when(is_wanted), builder.loop("lane", width, Loop.VECTOR) as lane:
                    value = tile.at(arith.select(guard, load, 0), at[0], at[1] + lane)
                    builder.store(self.held[load], (item - self.first) * self.run + piece * width + lane, value)

    @contextmanager
    def batches(self, size: int, kind: Loop = Loop.UNROLL) -> Iterator[Expr]:
        """Loops over groups of `size` runs, and yields each one's number with its loads in hand."""
        with self.builder.loop("batch", self.count // size, Loop.UNROLL if self.is_unrolled else kind) as batch:
            if not self.is_unrolled:
                self.first = batch * size
            if self.ahead < self.count:
                self._fetch(batch * size + self.ahead, size)
            yield batch

    def finished(self, value: Expr, item: Expr, at: Expr, totals: Sequence[Expr]) -> Expr:
        """A write's index or value for element `at` of a run, whose products have the sums `totals`."""
        problem, (row, column) = self.tile.problem, self.place(item)
        slots = {load: Var(f"slot{n}", self.count * self.run, uid=1) for n, load in enumerate(self.held)}
        value = replace(value, {load: self.held[load][slot] for load, slot in slots.items()})
        value = self.tile.at(value, self.tile.row + row, self.tile.column + column + at)
        results = [problem.contraction.kernel.reductions[0].results[0], *(problem.twin or ())[1:]]
        places = {slot: (self._holder(load, item) - self.first) * self.run + at for load, slot in slots.items()}
        return substitute(value, dict(zip(results, totals)) | places)

    def store(
        self, totals: Callable[[Expr, Expr], Sequence[Expr]], kind: Loop = Loop.UNROLL, active: Expr = TRUE
    ) -> None:
        """`totals` gives the sums for an element of a run."""
        builder, width, size = self.builder, self.width, gcd(self.count, max(16 // self.run, 4))
        with (
            builder.when(active),
            self.batches(size, kind) as batch,
            builder.loop("item", size, Loop.UNROLL) as within,
            builder.loop("piece", self.run // width, Loop.UNROLL) as piece,
        ):
            item = batch * size + within
            row, column = self.place(item)
            with (
                builder.when(self.tile.inside(row, column + piece * width)),
                builder.loop("lane", width, Loop.VECTOR) as lane,
            ):
                at = piece * width + lane
                for write in self.tile.writes:
                    index, value = (self.finished(e, item, at, totals(item, at)) for e in (write.index, write.value))
                    builder.store(write.buffer, index, value)
