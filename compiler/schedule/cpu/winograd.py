"""The `winograd` family: a 3 x 3 convolution with unit stride, in 2.25 or 4 times fewer multiplications.

The image is cut into patches that give `patch` x `patch` outputs. Transformed, each of a patch's points is one matrix
product of patches by channels with channels by filters. Rounding errors are about 1e-5 of the largest output.
Bytes have none, and gain where a CPU has no dot product for them, at a stride of 2 as well.
"""

from collections.abc import Iterator
from itertools import product as combinations

from compiler.findings import Code, Fix, finding
from compiler.ir.index import as_index, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.cpu import costs, patches, tile
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.convolution import WinogradTiling, convolution_of, shared_patch
from compiler.schedule.cpu.product import shared_product
from compiler.schedule.cpu.transforms import TAPS
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (conv := convolution_of(kernel, target)) is None:
        return
    shared = shared_product(kernel, target)
    for patch in [shared_patch(conv)] if shared else conv.patches:
        count = volume(conv.images) * conv.grid(patch)[0] * conv.grid(patch)[1]
        given = target, count, conv.filters, conv.sum.dtype
        for rows, vectors in [tile.shared_shape(*given)] if shared else tile.shapes(*given, 4):
            down, across = ceil_div(count, rows), ceil_div(conv.filters, vectors * conv.lanes)
            heights = {tile.even_block(down, size) for size in (1, 2, 3, 4, 8, 16, 32, ceil_div(down, target.threads))}
            widths = {tile.even_block(across, size) for size in (1, 2, 4)}
            shape = {"patch": patch, "rows": rows, "vectors": vectors}
            if conv.packs_transformed and not shared and target.threads > 1 and count <= conv.channels + conv.filters:
                yield {**shape, "block_m": down, "block_n": across, "fused": False, "by_points": True}
            for block_m, block_n, fused in combinations(sorted(heights), sorted(widths), (False, True)):
                knobs: Knobs = {**shape, "block_m": block_m, "block_n": block_n, "fused": fused, "by_points": False}
                tiling = WinogradTiling(conv, **knobs)
                least = as_index(tiling.count_in_use).lo
                if (
                    kernel.limits
                    and block_m > 1
                    and tiling.height * target.threads > least * (1 if fused else tiling.blocks[1])
                ):
                    continue  # it would leave threads idle at the low end
                if tiling.scratch_bytes <= 2 * target.l2_bytes or (block_m == block_n == 1 and not fused):
                    yield knobs


def _tiling(kernel: Kernel, target: Target, knobs: Knobs) -> WinogradTiling:
    conv = convolution_of(kernel, target)
    assert conv is not None
    return WinogradTiling(conv, **knobs)


def _bytes(tiling: WinogradTiling) -> tuple[int, int]:
    """Of the weights and of the patches, once they are transformed."""
    each = tiling.conv.operand_type.bytes * tiling.points**2 * tiling.conv.channels
    return each * tiling.conv.filters, each * tiling.count


def _stored_bytes(tiling: WinogradTiling) -> int:
    """Of constant weights."""
    conv = tiling.conv
    return TAPS**2 * conv.channels * conv.filters if conv.is_exact else _bytes(tiling)[0] * conv.sum.b.constant


def _far_bytes(tiling: WinogradTiling, target: Target) -> float:
    """What the products read from beyond a core's own caches."""
    conv, area, (down, across), (weight_bytes, patch_bytes) = (
        tiling.conv,
        tiling.points**2,
        tiling.blocks,
        _bytes(tiling),
    )
    sum_bytes, room = 4 * area * tiling.count * conv.filters, 0.7 * target.l2_bytes - tiling.scratch_bytes
    if tiling.by_points:
        return weight_bytes + patch_bytes * (1 + target.threads / area) + sum_bytes
    weight_bytes = _stored_bytes(tiling)
    weights, patches = weight_bytes, patch_bytes * (not tiling.fused)
    again = weights * (1 if weight_bytes <= room else down) + patches * (1 if patch_bytes / down <= room else across)
    columns = 1 if tiling.fused else across
    each_thread_once = costs.shared_out_bytes(target.threads, (down, patches / down), (columns, weights / columns))
    return max(again, each_thread_once) + 3 * sum_bytes * (room < 0)


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(kernel, target, knobs)
    conv, area, count = tiling.conv, tiling.points**2, tiling.count
    down, across = tiling.blocks
    sweep = tile.sweep_cycles(count, tiling.panels * tiling.width, tiling.rows, tiling.vectors, conv.lanes, 4)
    steps, slower = conv.channels // conv.together, 1.25 if conv.is_exact else 1
    inner = area * (
        steps * sweep * slower + ceil_div(count, tiling.rows) * tiling.panels * (12 + tiling.rows * tiling.vectors)
    )
    inputs = area * count * ceil_div(steps, conv.lanes) * 4.0
    outputs = count * tiling.panels * (area * 2.5 * tiling.vectors + tiling.patch**2 * 12 / tiling.block_n)
    weight_bytes, patch_bytes = _bytes(tiling)
    far, rows = _far_bytes(tiling, target), tiling.rows
    # A short tile waits for the second cache, unless the tile before it has left the weights in the first.
    feeding = max(tiling.width * 4 / costs.L2_RATE - 0.8 * tile.step_cycles(rows, tiling.vectors), 0)
    passes = down if 4 * steps * tiling.width <= 0.6 * target.l1_bytes else ceil_div(count, rows)
    stalls = 0.5 * feeding * area * steps * tiling.panels * passes + 0.4 * costs.far_cycles(target, far)
    weights = 0 if conv.packs_transformed else down * weight_bytes / target.vector_bytes * 2.5
    work = inner + weights + stalls + inputs * tiling.fused + outputs * (not tiling.by_points)
    units = area * tiling.panels if tiling.by_points else down * (1 if tiling.fused else across)
    uneven = 1 if tiling.by_points else down * tiling.block_m * rows / count
    cycles = costs.launch_cycles(target, work * (1 + (uneven - 1) * min(1, target.threads / units)), units)
    cycles = costs.overlap(cycles, costs.cold_cycles(target, _stored_bytes(tiling)))
    if not tiling.fused:
        cycles += costs.launch_cycles(target, inputs + 3 * costs.far_cycles(target, patch_bytes), 4 * target.threads)
    if tiling.by_points:
        cycles += costs.launch_cycles(
            target, outputs + costs.far_cycles(target, 4 * area * count * conv.filters), count
        )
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
FAMILY = Family("winograd", space, estimate, lower, {"by_points": False}, caveat=CAVEAT)
