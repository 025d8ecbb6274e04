"""The `winograd` family: a 3 x 3 convolution with unit stride, in 2.25 or 4 times fewer multiplications.

The image is cut into patches that give `patch` x `patch` outputs. Transformed, each of a patch's points is one matrix
product of patches by channels with channels by filters. Rounding errors are about 1e-5 of the largest output.
"""

from collections.abc import Iterator
from itertools import product as combinations

from compiler.findings import Code, Fix, finding
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.cpu import costs, patches, tile
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.convolution import WinogradTiling, convolution_of
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (conv := convolution_of(kernel, target)) is None:
        return
    for patch in (2, 4):
        count = volume(conv.images) * conv.grid(patch)[0] * conv.grid(patch)[1]
        for rows, vectors in tile.shapes(target, count, conv.filters, conv.sum.dtype, 4):
            down, across = ceil_div(count, rows), ceil_div(conv.filters, vectors * conv.lanes)
            heights = {tile.even_block(down, size) for size in (1, 2, 3, 4, 8, 16, 32, ceil_div(down, target.threads))}
            widths = {tile.even_block(across, size) for size in (1, 2, 4)}
            for block_m, block_n, fused in combinations(sorted(heights), sorted(widths), (False, True)):
                shape = {"patch": patch, "rows": rows, "vectors": vectors}
                knobs: Knobs = {**shape, "block_m": block_m, "block_n": block_n, "fused": fused}
                tiling = WinogradTiling(conv, **knobs)
                if tiling.scratch_bytes <= 2 * target.l2_bytes or (block_m == block_n == 1 and not fused):
                    yield knobs


def _tiling(kernel: Kernel, target: Target, knobs: Knobs) -> WinogradTiling:
    conv = convolution_of(kernel, target)
    assert conv is not None
    return WinogradTiling(conv, **knobs)


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(kernel, target, knobs)
    conv, area, count = tiling.conv, tiling.points**2, tiling.count
    down, across = tiling.blocks
    sweep = tile.sweep_cycles(count, tiling.panels * tiling.width, tiling.rows, tiling.vectors, conv.lanes, 4)
    inner = area * (
        conv.channels * sweep + ceil_div(count, tiling.rows) * tiling.panels * (12 + tiling.rows * tiling.vectors)
    )
    inputs = area * count * ceil_div(conv.channels, conv.lanes) * 4.0
    outputs = count * tiling.panels * (area * 2.5 * tiling.vectors + tiling.patch**2 * 12 / tiling.block_n)
    weight_bytes, patch_bytes = 4 * area * conv.channels * conv.filters, 4 * area * conv.channels * count
    room = 0.7 * target.l2_bytes
    far = weight_bytes * (down if weight_bytes + tiling.scratch_bytes > room else 1) * conv.sum.b.constant
    far += 0 if tiling.fused else patch_bytes * (across if patch_bytes / down + tiling.scratch_bytes > room else 1)
    far += area * 4 * count * conv.filters * 3 * (tiling.scratch_bytes > room)
    weights = 0 if conv.sum.b.constant else down * weight_bytes / target.vector_bytes * 2.5
    work = inner + outputs + weights + 0.4 * far / costs.L3_RATE + inputs * tiling.fused
    units = down * (1 if tiling.fused else across)
    uneven = down * tiling.block_m * tiling.rows / count
    cycles = costs.launch_cycles(target, work * (1 + (uneven - 1) * min(1, target.threads / units)), units)
    cycles = costs.overlap(cycles, costs.cold_cycles(target, weight_bytes * conv.sum.b.constant))
    if not tiling.fused:
        cycles += costs.launch_cycles(target, inputs + 0.5 * patch_bytes / costs.L3_RATE, 4 * target.threads)
    cycles += sum(mapping.best(copy, target)[1] for copy in conv.copies)
    features = {"inner": inner, "far": far, "ends": outputs, "packing": inputs + weights, "units": units}
    return Estimate(cycles / costs.HERTZ, {**features, "block": tiling.scratch_bytes})


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return patches.lower(kernel, target, _tiling(kernel, target, knobs))


CAVEAT = finding(
    Code.WINOGRAD,
    "Winograd's method mixes the inputs of a patch of up to 6 x 6, so a NaN, an infinity or a huge outlier also spoils "
    "neighbouring outputs that never read it.",
    "That is harmless for finite data of one scale. Otherwise leave the method out, at some cost in speed.",
    severity="note",
    fix=Fix("Build without Winograd", {"exclude": "winograd"}),
)
FAMILY = Family("winograd", space, estimate, lower, caveat=CAVEAT)
