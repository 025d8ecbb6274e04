"""The `tiles` family: products of bfloat16 or of bytes on AMX. This is its space."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product as combinations

from compiler.ir import amx
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.cpu.amx import lowering
from compiler.schedule.cpu.amx.estimates import estimate_of
from compiler.schedule.cpu.amx.layout import Rows, TileProduct, product_of
from compiler.schedule.cpu.amx.lowering import Tiling
from compiler.schedule.cpu.product import shared_product
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def _layouts(product: TileProduct) -> Iterator[tuple[Rows, str]]:
    slides = bool(product.windows) and not product.in_use("m").has_gaps
    if slides:
        yield from ((product.rows(True), mode) for mode in ("task", "staged"))
    rows = product.rows(False)
    if not slides or product.rows(True).capacity > 1.5 * rows.capacity:
        yield rows, "task"
    if not product.windows:  # All rows at once would be as many images as there are taps.
        yield rows, "staged" if rows.in_place is None else "direct"


def _blocks(rows: Rows, target: Target) -> Iterator[tuple[int, int, int]]:
    """A tile's rows, and the tiles of a block. Each thread gets one block or a few, which fit in its cache."""
    product, total, size = rows.product, rows.capacity, rows.product.a.dtype.bytes
    batches, room = product.in_use("batch").typical, target.l2_bytes // 3
    most_rows = max(room // (rows.planes * rows.pitch * size) // (2 * amx.ROWS), 1) * 2 * amx.ROWS
    most_panels = max(room // (product.steps * product.depth * product.columns * size) // 2, 1) * 2
    for units in {ceil_div(target.threads * each, batches) for each in (1, 2, 4, 8)} | {1}:
        for across in (count for count in range(1, units + 1) if units % count == 0):
            panels = ceil_div(product.panels, across)
            down = units // min(across, product.panels)
            height = ceil_div(total, down * ceil_div(total, down * most_rows))
            tiles = ceil_div(height, amx.ROWS)
            for block_n in {panels, min(panels + panels % 2, product.panels), min(panels, most_panels)}:
                if block_n > most_panels and not product.sum.b.constant:
                    continue
                if not isinstance(rows.count, int):
                    heights = {min(each, ceil_div(total, amx.ROWS), most_rows // amx.ROWS) for each in (tiles, 2, 4, 8)}
                    yield from ((min(total, amx.ROWS), block_m, block_n) for block_m in heights)
                    continue
                for block_m in {tiles, tiles + tiles % 2 * (tiles > 1)}:
                    yield ceil_div(height, block_m), block_m, block_n


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (product := product_of(kernel, target)) is None:
        return
    rights = ["panels"] if product.sum.b.constant else ["task", "panels"]
    for layout, a in _layouts(product):
        for rows, block_m, block_n in sorted(set(_blocks(layout, target))):
            block = {"slide": layout.slides, "a": a, "rows": rows, "block_m": block_m, "block_n": block_n}
            majors = ("m", "n") if min(block_m, block_n) > 2 else ("n",) if block_m > 2 else ("m",)
            is_grid = block_m * rows < layout.capacity and block_n < product.panels
            for b, major, order in combinations(rights, majors, ("m", "n")[: 1 + is_grid]):
                has_next = product.panels > min(block_n, 2) if order == "m" else block_n > 2
                for prefetch in (False, True)[: 1 + (has_next and product.sum.b.constant)]:
                    yield {**block, "b": b, "major": major, "order": order, "prefetch": prefetch}


def _tiling(kernel: Kernel, target: Target, knobs: Knobs) -> Tiling:
    product = product_of(kernel, target)
    assert product is not None
    return Tiling(product, **knobs)


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    return estimate_of(_tiling(kernel, target, knobs), target)


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return lowering.lower(kernel, target, _tiling(kernel, target, knobs))


def yielding(family: Family) -> Family:
    """The family, out of the search's reach where it would store a second copy of weights that `tiles` shares.

    Its stored schedules still apply, and its best comes first for a run that excludes `tiles`.
    """

    def yields(kernel: Kernel, target: Target) -> bool:
        return product_of(kernel, target) is not None and shared_product(kernel, target) is not None

    def ordered(kernel: Kernel, target: Target) -> Iterator[Knobs]:
        points = family.space(kernel, target)
        if yields(kernel, target):
            points = sorted(points, key=lambda knobs: family.estimate(kernel, target, knobs).seconds)
        return iter(points)

    def unless_shared(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
        return Estimate(math.inf) if yields(kernel, target) else family.estimate(kernel, target, knobs)

    return replace(family, space=ordered, estimate=unless_shared)


FAMILY = Family("tiles", space, estimate, lower)
