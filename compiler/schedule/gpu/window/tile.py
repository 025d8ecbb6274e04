"""One thread's tile of windows, as loop IR."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import product

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import as_index, bind, unflatten, volume
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import replace, substitute
from compiler.ir.sliding import STILL
from compiler.schedule.gpu.accumulation import accumulate, start_totals
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.window.tiling import Tiling
from compiler.targets import Target

_AHEAD = 2  # rows of inputs that are on their way while one is used


class Tile:
    """Each row of inputs is fetched and widened once, and added to every sum that it is in."""

    def __init__(self, builder: Builder, target: Target, tiling: Tiling, number: Expr) -> None:
        windows = tiling.windows
        self.builder, self.target, self.kernel, self.windows = builder, target, windows.kernel, windows
        self.vector, self.reduction = tiling.vector, self.kernel.reductions[0]
        self.rows, self.columns = self.sides = tiling.sides
        self.digits = {STILL.axis: ZERO, **dict(zip(self.kernel.axes, unflatten(number, tiling.counts)))}
        self.outer: dict[Var, Expr] = {}  # the taps that are not unrolled
        self.totals = start_totals(builder, self.reduction.reducer, tiling.pixels * self.vector)
        self.taps = tiling.taps * self.vector
        self.weights = {load: builder.allocate("weights", load.dtype, self.taps) for load in windows.weights}
        self.extras = {load: builder.allocate("extra", load.dtype, self.vector) for load in windows.extras}
        self.line = builder.allocate("line", windows.operand.dtype, self.columns.span * self.vector)
        self.fetched = builder.allocate("fetched", windows.stored.dtype, self.rows.span * self.line.size)

    def _at(self, value: Expr, place: Mapping[Var, Expr], lane: Expr) -> Expr:
        channel = self.windows.channel
        moved = {} if channel is None else {channel: self.digits[channel] * self.vector + lane}
        return substitute(value, {**self.digits, **self.outer, **moved, **place})

    def reduce(self) -> None:
        builder = self.builder
        for load, held in self.extras.items():
            fetch(builder, self.target, Region(held, ZERO, self.vector), partial(self._at, load, {}))
        with ExitStack() as stack:
            for tap in self.reduction.axes:
                if all(tap is not side.slide.tap for side in self.sides):
                    self.outer[tap] = stack.enter_context(builder.loop("tap", tap.extent))
            self._fetch_weights()
            early = not self.outer and all(load.buffer.constant for load in self.weights)
            if early and intrinsics.AWAIT_INPUTS.runs_on(self.target):
                builder.intrinsic(intrinsics.AWAIT_INPUTS)
            for row in range(-_AHEAD, self.rows.span):
                if row + _AHEAD < self.rows.span:
                    self._fetch(row + _AHEAD)
                if row >= 0:
                    self._add(row)

    def _fetch_weights(self) -> None:
        taps = [side.slide.tap for side in self.sides]
        for number, (load, held) in product(range(volume(taps)), self.weights.items()):
            to = Region(held, as_index(number * self.vector), self.vector)
            fetch(self.builder, self.target, to, partial(self._at, load, bind(taps, number)))

    def _fetch(self, row: int) -> None:
        """Each input has its own statement, so that those on one side of the tile are seen to share a condition."""
        windows = self.windows
        for column in range(self.columns.span):
            at: dict[Var, Expr] = {}
            for side, number in zip(self.sides, (row, column)):
                at |= side.input(self.digits[side.slide.axis], number)
            # A tile that overhangs the outputs reaches inputs that no window does.
            reached = [substitute(side.slide.position, at) <= side.slide.position.hi for side in self.sides]
            wanted = arith.all_of(*reached, self._at(windows.mask, at, ZERO))
            to = Region(self.fetched, as_index(row * self.line.size + column * self.vector), self.vector)
            fetch(self.builder, self.target, to, partial(self._at, windows.stored, at), wanted, windows.padding)

    def _add(self, row: int) -> None:
        builder, rows, columns, vector = self.builder, self.rows, self.columns, self.vector
        with builder.loop("at", self.line.size, Loop.UNROLL) as at:
            builder.store(self.line, at, arith.cast(self.fetched[row * self.line.size + at], self.line.dtype))
        weight, element = Var("weight", self.taps, uid=1), Var("element", self.line.size, uid=1)
        held = {load: buffer[weight] for load, buffer in self.weights.items()}
        sources = [replace(s, held | {self.windows.operand: self.line[element]}) for s in self.reduction.sources]
        with builder.loop("i", rows.size, Loop.UNROLL) as i:
            y = row - i * rows.slide.stride
            with (
                builder.when((y >= 0) & (y < rows.slide.tap.extent)),
                builder.loop("x", columns.slide.tap.extent, Loop.UNROLL) as x,
                builder.loop("j", columns.size, Loop.UNROLL) as j,
                builder.loop("lane", vector, Loop.UNROLL) as lane,
            ):
                place = {rows.slide.tap: y, columns.slide.tap: x}
                place[weight] = (y * columns.slide.tap.extent + x) * vector + lane
                place[element] = (j * columns.slide.stride + x) * vector + lane
                terms = [self._at(source, place, lane) for source in sources]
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
