"""A softmax over keys that arrive a tile at a time. What was summed so far is scaled down whenever a maximum grows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32, DType
from compiler.ir.expr import ZERO, Expr, Reducer, Var
from compiler.ir.index import as_index
from compiler.ir.intrinsics import COPY
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads, replace, substitute
from compiler.ir.tensor_cores import WARP
from compiler.schedule.attention import DOT, WEIGHTED
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.accumulation import Team, share_totals
from compiler.schedule.gpu.attention.tiling import Tile
from compiler.schedule.rough import LOG2_E
from compiler.targets import Target

_CHAINS = 2  # partial results for each row, so that an operation need not wait for the one before


@dataclass(frozen=True)
class Fragment:
    """One thread's `rows` by `columns` sums of a tile, in runs of `run` neighbours along a row."""

    sums: Buffer
    rows: int
    columns: int
    run: int
    slot: Callable[[Expr, Expr], Expr]
    row: Callable[[Expr], Expr]  # within the tile
    column: Callable[[Expr], Expr]

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        return self.sums[self.slot(*at)]

    @contextmanager
    def each(self, builder: Builder) -> Iterator[tuple[Expr, Expr]]:
        with builder.loop("j", self.columns, Loop.UNROLL) as j, builder.loop("i", self.rows, Loop.UNROLL) as i:
            yield i, j

    def store(self, builder: Builder, at: tuple[Expr, Expr], value: Expr | float) -> None:
        builder.store(self.sums, self.slot(*at), value)

    def clear(self, builder: Builder) -> None:
        with self.each(builder) as at:
            self.store(builder, at, 0.0)


def matrix_fragment(builder: Builder, name: str, thread: Expr, height: int, width: int) -> Fragment:
    """As tensor cores leave a warp's `height` by `width` sums: four for each tile of 16 by 8."""
    lane, first = thread % WARP, thread // WARP * height
    return Fragment(
        builder.allocate(name, FLOAT32, height * width // WARP),
        height // 8,
        width // 4,
        2,
        lambda i, j: (i // 2 * (width // 8) + j // 2) * 4 + i % 2 * 2 + j % 2,
        lambda i: first + i * 8 + lane // 4,
        lambda j: j // 2 * 8 + lane % 4 * 2 + j % 2,
    )


def round_weights(builder: Builder, scores: Fragment, weights: Buffer, dtype: DType) -> None:
    """A matrix fragment in a narrow float. Each run of four registers is then a left operand over 16 keys."""
    halves = builder.allocate("halves", dtype, 8)
    with builder.loop("run", weights.size // 4, Loop.UNROLL) as run:
        with builder.loop("at", 8, Loop.UNROLL) as at:
            builder.store(halves, at, arith.cast(scores.sums[run * 8 + at], dtype))
        builder.intrinsic(COPY, [Region(weights, run * 4, 4), Region(halves, ZERO, 8)])


def weight_registers(builder: Builder, scores: Fragment) -> Buffer:
    return builder.allocate("weights", DType.UINT32, scores.sums.size // 2)


class Softmax:
    """For one tile of queries. `team` shares each of a thread's rows; `height` rows from `first_row` decide together
    whether a step needs the band's mask.
    """

    def __init__(
        self, builder: Builder, target: Target, tile: Tile, team: Team, scores: Fragment, first_row: Expr, height: int
    ) -> None:
        self.builder, self.target, self.tile, self.team, self.scores = builder, target, tile, team, scores
        self.problem, self.attention = tile.problem, tile.problem.attention
        self.edges = tile.band(tile.row + first_row + height - 1)[0], tile.band(tile.row + first_row)[1]
        self.top, self.total, self.factor = (
            builder.allocate(name, FLOAT32, scores.rows) for name in ("top", "total", "factor")
        )
        early = [load for load in loads(self.attention.score) if always_safe(load)]
        self.held = {load: builder.allocate("extra", load.dtype, scores.sums.size) for load in early}
        with builder.loop("i", scores.rows, Loop.UNROLL) as i:
            builder.store(self.top, i, -math.inf)
            builder.store(self.total, i, 0.0)

    @contextmanager
    def _scored(self, first_key: Expr, kind: Loop) -> Iterator[tuple[tuple[Expr, Expr], Callable[[Expr], Expr]]]:
        """Loops over the scores, and gives a function that puts each one's query and key in. Both stay in range."""
        builder, scores, tile, keys = self.builder, self.scores, self.tile, self.problem.sizes[2]
        width = gcd(scores.run, keys)
        with (
            builder.loop("run", scores.columns // width, Loop.UNROLL) as run,
            builder.loop("i", scores.rows, Loop.UNROLL) as i,
            builder.loop("lane", width, kind) as lane,
        ):
            key = arith.minimum((first_key + scores.column(run * width)) // width, keys // width - 1) * width + lane
            query = tile.query(tile.row + scores.row(i))
            yield (i, run * width + lane), lambda value: self.problem.at(value, tile.batch, query, keys=key)

    def fetch(self, first_key: Expr) -> None:
        """Sets out the loads of masks and biases, for a product to hide."""
        with self._scored(first_key, Loop.VECTOR) as (at, placed):
            for load, held in self.held.items():
                self.builder.store(held, self.scores.slot(*at), placed(load))

    def update(self, first_key: Expr) -> None:
        """Turns a step's products into weights."""
        builder, scores, scale = self.builder, self.scores, self.attention.scale
        if scale is None:
            with self._scored(first_key, Loop.UNROLL) as (at, placed):
                slot = Var("slot", scores.sums.size, uid=1)
                score = placed(replace(self.attention.score, {load: held[slot] for load, held in self.held.items()}))
                scores.store(builder, at, substitute(score, {DOT: scores[at], slot: scores.slot(*at)}))
        self._mask(first_key)
        rate = LOG2_E * (scale or 1)
        tops = self._shared("loose_max", self._folded("loose_max", lambda at: scores[at]))
        bases = builder.allocate("base", FLOAT32, scores.rows)
        for row, top in enumerate(tops):
            top = builder.let("highest", arith.apply("loose_max", self.top[row], top))
            builder.store(bases, row, arith.select(arith.equal(top, -math.inf), 0.0, top))
            builder.store(self.factor, row, arith.apply("rough_exp2", (self.top[row] - bases[row]) * rate))
            builder.store(self.top, row, top)
        with scores.each(builder) as at:
            # One instruction, where no score can be so large that its product with the rate overflows or loses units.
            is_small = scale is not None and self.problem.operand_type is FLOAT16
            power = scores[at] * rate - bases[at[0]] * rate if is_small else (scores[at] - bases[at[0]]) * rate
            scores.store(builder, at, arith.apply("rough_exp2", power))
        for row, total in enumerate(self._folded("add", lambda at: scores[at])):
            builder.store(self.total, row, self.total[row] * self.factor[row] + total)

    def _mask(self, first_key: Expr) -> None:
        builder, scores, tile = self.builder, self.scores, self.tile
        partial = (first_key < self.edges[0]) | (first_key + tile.width > self.edges[1])
        with builder.when(partial), builder.loop("i", scores.rows, Loop.UNROLL) as i:
            origin = first_key + scores.column(ZERO)
            first, stop = tile.band(tile.row + scores.row(i))
            low, high = (builder.let("edge", arith.cast(edge - origin, INT32)) for edge in (first, stop))
            with builder.loop("j", scores.columns, Loop.UNROLL) as j:
                ahead = arith.cast(scores.column(j) - scores.column(ZERO), INT32)
                seen = ahead < high if first is ZERO else (ahead < high) & (ahead >= low)
                scores.store(builder, (i, j), arith.select(seen, scores[i, j], -math.inf))

    def _folded(self, op: str, term: Callable[[tuple[Expr, Expr]], Expr]) -> list[Expr]:
        """Over the thread's own part of each row."""
        builder, scores, chains = self.builder, self.scores, gcd(_CHAINS, self.scores.columns)
        parts = builder.allocate("parts", FLOAT32, scores.rows * chains)
        with scores.each(builder) as (i, j):
            place = i * chains + j % chains
            with builder.either(j < chains) as sides:
                for begins in sides:
                    builder.store(parts, place, term((i, j)) if begins else arith.apply(op, parts[place], term((i, j))))
        ends = [(parts[row * chains], parts[(row + 1) * chains - 1]) for row in range(scores.rows)]
        return [a if a is b else arith.apply(op, a, b) for a, b in ends]

    def _shared(self, op: str, values: list[Expr]) -> list[Expr]:
        """Each value over the whole team. Without shuffles all go together, which takes fewer barriers."""
        builder, held = self.builder, [self.builder.allocate("shared", FLOAT32, 1) for _ in values]
        for buffer, value in zip(held, values):
            builder.store(buffer, 0, value)
        for some in [[one] for one in held] if self.target.kind == "cuda" else [held]:
            left, right = (tuple(Var(f"{side}{n}", dtype=FLOAT32) for n in range(len(some))) for side in "lr")
            combine = tuple(arith.apply(op, a, b) for a, b in zip(left, right))
            share_totals(builder, self.target, self.team, Reducer(op, left, right, combine, ()), some)
        return [buffer[0] for buffer in held]

    def rescale(self, results: Fragment) -> None:
        with results.each(self.builder) as at:
            results.store(self.builder, at, results[at] * self.factor[at[0]])

    def write(self, results: Fragment) -> None:
        builder, tile, (_, queries, _, _, columns) = self.builder, self.tile, self.problem.sizes
        width = gcd(results.run, columns)
        totals = self._shared("add", [self.total[row] for row in range(results.rows)])
        for number, total in enumerate(totals):
            inverse, i = builder.let("inverse", arith.apply("rough_reciprocal", total)), as_index(number)
            row = tile.row + results.row(i)
            with builder.when(row < queries), builder.loop("run", results.columns // width, Loop.UNROLL) as run:
                column = results.column(run * width)
                with builder.when(column < columns), builder.loop("lane", width, Loop.VECTOR) as lane:
                    weighted = self.attention.normalised(results[i, run * width + lane], total, inverse)
                    for write in self.attention.writes:
                        index, value = (
                            self.problem.at(part, tile.batch, row, columns=column + lane)
                            for part in (write.index, write.value)
                        )
                        builder.store(write.buffer, index, substitute(value, {WEIGHTED: weighted}))
