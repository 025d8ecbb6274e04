"""The outputs that one thread takes, and what they cost it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from compiler.ir.expr import ZERO, Expr, Var
from compiler.ir.index import as_index, volume
from compiler.ir.rewrite import loads
from compiler.ir.sliding import STILL, Slide
from compiler.schedule.family import Estimate, Knobs
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.walk import Tiled, Walk, extents
from compiler.schedule.gpu.window.analysis import Windows
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_UNROLLED = {"cuda": 4096, "opencl": 256}  # terms in one thread's straight code, on which OpenCL's compilers are slow
_MOST_SUMS, _MOST_WEIGHTS = 64, 128  # that one thread holds


class Side(NamedTuple):
    """One side of a thread's tile: `size` outputs that lie `dilation` apart, so that their windows share elements."""

    slide: Slide
    size: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.slide.axis.extent, self.size * self.slide.dilation) * self.slide.dilation

    @property
    def span(self) -> int:
        """How many inputs the tile takes."""
        return (self.size - 1) * self.slide.stride + self.slide.tap.extent

    def output(self, tile: Expr, number: Expr) -> Expr:
        gap = self.slide.dilation
        return (tile // gap * self.size + number) * gap + tile % gap

    def input(self, tile: Expr, number: int) -> dict[Var, Expr]:
        """An input as a tap of the tile's first output, which may be beyond that output's own window."""
        return {self.slide.axis: self.output(tile, ZERO), self.slide.tap: as_index(number)}


@dataclass(frozen=True)
class Tiling:
    """`rows` by `columns` outputs of `vector` neighbouring channels. With no `rows`, only one window is unrolled."""

    windows: Windows
    vector: int
    rows: int
    columns: int

    @classmethod
    def of(cls, windows: Windows, knobs: Knobs) -> "Tiling":
        return cls(windows, knobs["vector"], knobs["rows"], knobs["columns"])

    @property
    def knobs(self) -> Knobs:
        return {"vector": self.vector, "rows": self.rows, "columns": self.columns}

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        found = self.windows.slides
        return Side(found[-2], self.rows) if self.rows else Side(STILL, 1), Side(found[-1], self.columns)

    @cached_property
    def counts(self) -> list[int]:
        """How many threads lie along each of the kernel's axes."""
        tiled, channel = {side.slide.axis: side.tiles for side in self.sides}, self.windows.channel
        return [
            tiled.get(axis, axis.extent // (self.vector if axis is channel else 1)) for axis in self.windows.kernel.axes
        ]

    def walk(self, threads: int) -> Walk:
        """Over blocks in which so many threads have a tile."""
        kernel = self.windows.kernel
        nest = dict(zip(kernel.axes, extents(kernel.axes, kernel.limits)))
        for slide, size in self.sides:
            if slide.axis in nest:
                nest[slide.axis] = nest[slide.axis].tiled(size * slide.dilation).times(slide.dilation)
        if (channel := self.windows.channel) is not None:
            nest[channel] = nest[channel].tiled(self.vector)
        return Walk(kernel.limits, Tiled(list(nest.values()), threads))

    @property
    def pixels(self) -> int:
        return prod(side.size for side in self.sides)

    @property
    def taps(self) -> int:
        """Those that are unrolled."""
        return volume(side.slide.tap for side in self.sides)

    @property
    def turns(self) -> int:
        return volume(self.windows.kernel.reductions[0].axes) // self.taps

    @property
    def registers(self) -> int:
        windows, vector = self.windows, self.vector
        weights = sum(ceil_div(vector * load.dtype.bytes, 4) for load in windows.weights)
        line = ceil_div(vector * windows.operand.dtype.bytes, 4) + ceil_div(vector * windows.stored.dtype.bytes, 4)
        sums = sum(ceil_div(total.dtype.bytes, 4) for total in windows.kernel.reductions[0].results)
        weights += sum(ceil_div(vector * part.dtype.bytes, 4) for part in windows.factors) * (self.turns > 1)
        return 24 + sums * self.pixels * vector + self.taps * weights + self.sides[1].span * line

    @property
    def issued(self) -> float:
        windows, kernel, vector = self.windows, self.windows.kernel, self.vector
        widening = vector * (windows.operand.dtype is not windows.stored.dtype)
        inputs = prod(side.span for side in self.sides) * (1.7 + widening + vector * windows.prologue)
        terms = self.taps * (self.pixels * vector * windows.instructions + len(windows.weights) * (1 + widening))
        finishing = sum(cost.element_cost(nest, kernel.axes[-1:], vector)[0] for nest in cost.loop_nests(kernel)[1:])
        return 60 + self.turns * (inputs + terms) + self.pixels * vector * finishing

    @property
    def moved(self) -> float:
        """Bytes through the first cache, which takes as long over a narrow access as over a word."""
        windows, size, across = self.windows, self.windows.stored.dtype.bytes, self.sides[1]
        scatter = 1 if windows.channel is not None else min(across.size * across.slide.stride, cost.SECTOR / size)
        each, weights = max(self.vector * size * scatter, 4), sum(load.dtype.bytes for load in windows.weights)
        fetched = prod(side.span for side in self.sides) * each + self.taps * self.vector * weights
        return self.turns * fetched + self.pixels * each

    def resident(self, target: Target, blocks: int, threads: int) -> int:
        """How many blocks should share a core. Left to itself, the assembler fills every register with early loads."""
        registers = cost.allotted(self.registers)
        return min(cost.resident_blocks(target, threads, registers), ceil_div(blocks, target.cores))

    def estimate(
        self, target: Target, traffic: int, blocks: int, threads: int, issued: float = 0, waiting: float = 0
    ) -> Estimate:
        """`issued` and `waiting` are for what a thread does besides its tile."""
        if blocks > target.max_grid[0] or self.registers > min(255, target.registers_per_core // threads):
            return cost.IMPOSSIBLE
        return cost.streaming(
            target,
            traffic,
            blocks=blocks,
            threads=threads,
            issued=self.issued + issued,
            moved=self.moved,
            chain=cost.LATENCY * (1 + self.turns) + waiting,
            registers=cost.allotted(self.registers),
        )


def _sizes(slide: Slide, most: int) -> list[int]:
    """Those that cover the axis evenly, or nearly."""
    extent = ceil_div(slide.axis.extent, slide.dilation)
    wanted = (1, 2, 3, 4, 5, 7, 8, 14, 16) if slide.overlaps else (1,)
    even = {ceil_div(extent, ceil_div(extent, size)) for size in wanted if size <= most}
    return sorted(size for size in even if -extent % size <= extent / 7)


def tilings(windows: Windows, target: Target) -> Iterator[Tiling]:
    size = max(load.dtype.bytes for load in loads(windows.stored))
    channels = windows.channel.extent if windows.channel is not None else 1
    vectors = [width for width in (1, 2, 4, 8) if channels % width == 0 and width * size <= 16]
    heights = [0, *(_sizes(windows.slides[-2], 8) if windows.slides[1:] else ())]
    for vector, rows, columns in product(vectors, heights, _sizes(windows.slides[-1], 16)):
        tiling = Tiling(windows, vector, rows, columns)
        sums, weights = vector * tiling.pixels, vector * tiling.taps * max(len(windows.weights), 1)
        if (
            sums <= _MOST_SUMS
            and weights <= _MOST_WEIGHTS
            and sums * tiling.taps * windows.instructions <= _UNROLLED[target.kind]
        ):
            yield tiling
