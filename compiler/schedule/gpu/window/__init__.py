"""The `window` family: depthwise convolutions and pools. A thread takes a tile of outputs, and loads inputs once."""

from collections.abc import Iterator
from itertools import product
from math import prod

from compiler.ir.builder import Builder
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, walk
from compiler.schedule.gpu.window.analysis import analyse
from compiler.schedule.gpu.window.tile import Tile
from compiler.schedule.gpu.window.tiling import Tiling, tilings
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def _space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (windows := analyse(kernel)) is not None:
        for tiling, threads in product(tilings(windows, target), cost.block_sizes(target, (64, 128, 256))):
            yield {"threads": threads, **tiling.knobs}


def _tiling(kernel: Kernel, knobs: Knobs) -> Tiling:
    windows = analyse(kernel)
    assert windows is not None, "the space of any other kernel is empty"
    return Tiling.of(windows, knobs)


def _estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling, threads = _tiling(kernel, knobs), knobs["threads"]
    return tiling.estimate(target, kernel.traffic, ceil_div(prod(tiling.counts), threads), threads)


def _lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    tiling, threads, builder = _tiling(kernel, knobs), knobs["threads"], Builder()
    blocks = ceil_div(prod(tiling.counts), threads)
    with walk.blocks(builder, target, tiling.walk(threads), threads) as (block, thread):
        number = block * threads + thread
        with builder.when(number < prod(tiling.counts)):
            tile = Tile(builder, target, tiling, number)
            tile.reduce()
            tile.write()
    return Program(kernel, (builder.finish("window", min_blocks=tiling.resident(target, blocks, threads)),))


FAMILY = Family("window", _space, _estimate, _lower)
