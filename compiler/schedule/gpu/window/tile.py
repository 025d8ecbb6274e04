"""One thread's tile of windows, as loop IR."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.expr import FALSE, ZERO, Expr, Load, Var
from compiler.ir.index import as_index, bind, unflatten
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import replace, substitute
from compiler.ir.sliding import STILL
from compiler.schedule.gpu.accumulation import accumulate, start_totals
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.window.tiling import Tiling
from compiler.targets import Target

_AHEAD = 2  # rows of inputs that are on their way while one is used


class Tile:
    """Each row of inputs is fetched and widened once, and added to every sum that it is in.

    The taps that are not unrolled take turns, and one turn's first rows and weights are fetched during the last's.
    """

    def __init__(self, builder: Builder, target: Target, tiling: Tiling, number: Expr) -> None:
        windows = tiling.windows
        self.builder, self.target, self.kernel, self.windows = builder, target, windows.kernel, windows
        self.tiling, self.number, self.vector, self.reduction = tiling, number, tiling.vector, self.kernel.reductions[0]
        self.rows, self.columns = self.sides = tiling.sides
        self.digits = {STILL.axis: ZERO, **dict(zip(self.kernel.axes, unflatten(number, tiling.counts)))}
        self.taps = [side.slide.tap for side in self.sides]
        self.outer = [tap for tap in self.reduction.axes if tap not in self.taps]
        self.totals = start_totals(builder, self.reduction.reducer, tiling.pixels * self.vector)
        count = tiling.taps * self.vector
        self.weights = {load: builder.allocate("weights", load.dtype, count) for load in windows.weights}
        self.factors = {part: builder.allocate("factors", part.dtype, count) for part in windows.factors}
        self.extras = {load: builder.allocate("extra", load.dtype, self.vector) for load in windows.extras}
        self.line = builder.allocate("line", windows.operand.dtype, self.columns.span * self.vector)
        self.fetched = builder.allocate("fetched", windows.stored.dtype, self.rows.span * self.line.size)

    def _at(self, value: Expr, place: Mapping[Var, Expr], lane: Expr) -> Expr:
        channel = self.windows.channel
        moved = {} if channel is None else {channel: self.digits[channel] * self.vector + lane}
        return substitute(value, {**self.digits, **moved, **place})

    def reduce(self) -> None:
        builder, span = self.builder, self.rows.span
        for load, held in self.extras.items():
            fetch(builder, self.target, Region(held, ZERO, self.vector), partial(self._at, load, {}))
        self._fetch_weights(ZERO)
        if all(load.buffer.constant for load in self.weights) and intrinsics.AWAIT_INPUTS.runs_on(self.target):
            self._warm_weights()
            builder.intrinsic(intrinsics.AWAIT_INPUTS)
        ahead = min(_AHEAD, span)
        for row in range(ahead):
            self._fetch(ZERO, row)
        with builder.loop("turn", self.tiling.turns) as turn:
            for row in range(span):
                self._widen(turn, row)
                self._fetch(turn + (row + ahead) // span, (row + ahead) % span)
                if row == self.rows.slide.tap.extent - 1:
                    self._fetch_weights(turn + 1)
                self._add(row)

    def _fetch_weights(self, turn: Expr) -> None:
        wanted = turn < self.tiling.turns
        for number, (load, held) in product(range(self.tiling.taps * (wanted is not FALSE)), self.weights.items()):
            to, place = Region(held, as_index(number * self.vector), self.vector), bind(self.taps, number)
            fetch(self.builder, self.target, to, partial(self._at, load, {**place, **bind(self.outer, turn)}), wanted)

    def _warm_weights(self) -> None:
        """The first threads ask the shared cache for the later turns', since in a model they come from main memory."""
        for buffer in dict.fromkeys(load.buffer for load in self.weights) if self.outer else ():
            first = self.number * (128 // buffer.dtype.bytes)
            with self.builder.when(first < buffer.size):
                self.builder.intrinsic(intrinsics.PREFETCH, [Region(buffer, first, 1)])

    def _fetch(self, turn: Expr, row: int) -> None:
        """Each input has its own statement, so that those on one side of the tile are seen to share a condition."""
        windows, is_left = self.windows, turn < self.tiling.turns
        for column in range(self.columns.span * (is_left is not FALSE)):
            at = dict(bind(self.outer, turn))
            for side, number in zip(self.sides, (row, column)):
                at |= side.input(self.digits[side.slide.axis], number)
            # A tile that overhangs the outputs reaches inputs that no window does.
            reached = [substitute(side.slide.position, at) <= side.slide.position.hi for side in self.sides]
            wanted = arith.all_of(is_left, *reached, self._at(windows.mask, at, ZERO))
            to = Region(self.fetched, as_index(row * self.line.size + column * self.vector), self.vector)
            fetch(self.builder, self.target, to, partial(self._at, windows.stored, at), wanted, windows.padding)

    def _widen(self, turn: Expr, row: int) -> None:
        """A row of inputs, and the row of weights that it is the first to need."""
        builder, (down, across) = self.builder, self.taps
        with builder.loop("at", self.line.size, Loop.UNROLL) as at:
            builder.store(self.line, at, arith.cast(self.fetched[row * self.line.size + at], self.line.dtype))
        with (
            builder.loop("x", across.extent * (row < down.extent), Loop.UNROLL) as x,
            builder.loop("lane", self.vector, Loop.UNROLL) as lane,
        ):
            slot, at = (
                Var("slot", self.tiling.taps * self.vector, uid=1),
                (row * across.extent + x) * self.vector + lane,
            )
            place = {down: as_index(row), across: x, slot: at, **bind(self.outer, turn)}
            for part, held in self.factors.items():
                value = replace(part, {load: buffer[slot] for load, buffer in self.weights.items()})
                builder.store(held, at, self._at(value, place, lane))

    def _add(self, row: int) -> None:
        builder, rows, columns, vector = self.builder, self.rows, self.columns, self.vector
        with builder.loop("i", rows.size, Loop.UNROLL) as i:
            y = row - i * rows.slide.stride
            with (
                builder.when((y >= 0) & (y < rows.slide.tap.extent)),
                builder.loop("x", columns.slide.tap.extent, Loop.UNROLL) as x,
                builder.loop("j", columns.size, Loop.UNROLL) as j,
                builder.loop("lane", vector, Loop.UNROLL) as lane,
            ):
                tap = (y * columns.slide.tap.extent + x) * vector + lane
                held: dict[Expr, Expr] = {part: buffer[tap] for part, buffer in self.factors.items()}
                held[self.windows.operand] = self.line[(j * columns.slide.stride + x) * vector + lane]
                terms = [replace(source, held) for source in self.reduction.sources]
                accumulate(builder, self.reduction.reducer, self.totals, (i * columns.size + j) * vector + lane, terms)

    def write(self, place: Callable[[Expr, Expr], Load] | None = None) -> None:
        """`place` says where else a channel of one of the tile's pixels goes, given both by their numbers."""
        builder = self.builder
        with (
            builder.loop("i", self.rows.size, Loop.UNROLL) as i,
            builder.loop("j", self.columns.size, Loop.UNROLL) as j,
        ):
            at = {s.slide.axis: s.output(self.digits[s.slide.axis], n) for s, n in zip(self.sides, (i, j))}
            with (
                builder.when(arith.all_of(*[place < axis.extent for axis, place in at.items()])),
                builder.loop("lane", self.vector, Loop.VECTOR) as lane,
            ):
                slot = (i * self.columns.size + j) * self.vector + lane
                at |= {result: total[slot] for result, total in zip(self.reduction.results, self.totals)}
                for write in self.kernel.writes:
                    value = replace(write.value, {load: held[lane] for load, held in self.extras.items()})
                    to = write.buffer[self._at(write.index, at, lane)]
                    if place is not None:
                        to = place(i * self.columns.size + j, self._at(self.kernel.axes[-1], at, lane))
                    builder.store(to.buffer, to.index, self._at(value, at, lane))
