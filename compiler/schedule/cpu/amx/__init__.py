"""The `tiles` family: products of bfloat16 or of bytes on AMX. This is its space and its estimate."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product as combinations

from compiler.ir import amx
from compiler.ir.expr import ZERO, Var
from compiler.ir.index import as_index, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.rewrite import loads
from compiler.schedule.cpu import costs
from compiler.schedule.cpu.amx import lowering
from compiler.schedule.cpu.amx.layout import Rows, TileProduct, product_of
from compiler.schedule.cpu.amx.lowering import Tiling
from compiler.schedule.cpu.product import shared_product
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_FAR_RATE, _NEAR_RATE = 5.0, 40.0  # bytes a cycle, from beyond a core and from its second cache
_PRODUCT, _LATENCY = 16, 52  # cycles between two products of tiles, and between two that add to the same sums


def _layouts(product: TileProduct) -> Iterator[tuple[Rows, str]]:
    slides = bool(product.windows) and not product.in_use("m").has_gaps
    if slides:
        yield from ((Rows(product, True), mode) for mode in ("task", "staged"))
    rows = Rows(product, False)
    if not slides or Rows(product, True).capacity > 1.5 * rows.capacity:
        yield from ((rows, mode) for mode in ("task", "staged" if rows.in_place is None else "direct"))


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
            prefetches = (False, True) if block_n > 2 and product.sum.b.constant else (False,)
            for b, major, prefetch in combinations(rights, majors, prefetches):
                yield {**block, "b": b, "major": major, "prefetch": prefetch}


def _tiling(kernel: Kernel, target: Target, knobs: Knobs) -> Tiling:
    product = product_of(kernel, target)
    assert product is not None
    return Tiling(product, **knobs)


@lru_cache(maxsize=256)
def _unit_costs(rows: Rows) -> tuple[float, float, float, float]:
    """The cycles and bytes of an entry's copy; and the cycles of packing a panel, and of a vector's epilogue."""
    product, c, size = rows.product, rows.product.sum, rows.product.a.dtype.bytes
    value, last = rows.element(ZERO, Var("entry", rows.capacity), ZERO)[1], product.channels[-1:]
    lanes = min(volume(last), 16)
    line = costs.vector_cycles([value], (), last, lanes)
    line = max(line * (size / 4 if line <= 1 else 1), 0.5 * size) * volume(product.channels) / lanes
    pixels, widest = (
        rows.planes * rows.pixels,
        max(load.dtype.bytes for load in loads(product.a) if load.vars or len(loads(product.a)) == 1),
    )
    term = costs.vector_cycles([product.b], (), c.n, 16) - costs.transposing_saves([product.b], c.n[-1], c.k[-1], 16)
    writes = c.kernel.writes
    epilogue = 1.6 * costs.vector_cycles([w.value for w in writes], [w.index for w in writes], c.n, 16) + 1
    pack = (max(term, 0.5) + 1.2) * product.steps * product.depth
    return pixels * (line + 6) / (4 if rows.run > 1 else 1), pixels * volume(product.channels) * widest, pack, epilogue


@lru_cache(maxsize=4096)
def _block_cycles(tiling: Tiling, target: Target, count: int) -> tuple[float, dict[str, float]]:
    product, layout, size = tiling.product, tiling.layout, tiling.product.a.dtype.bytes
    entry_cycles, entry_bytes, pack, epilogue = _unit_costs(layout)
    batches, steps = product.in_use("batch").typical, as_index(product.steps_in_use)
    steps = math.sqrt(max(steps.lo, 1) * steps.hi)
    panels = ceil_div(product.in_use("n").with_gaps.typical, product.columns)
    height, width = min(tiling.height, count), min(tiling.block_n, panels)
    tiles, across = ceil_div(height, tiling.rows), ceil_div(panels, width)
    units = batches * ceil_div(count, height) * across
    tile_bytes = product.depth * product.columns * size
    row_bytes = amx.ROW_BYTES * tiling.rows * (1 if product.depth * size == amx.ROW_BYTES else 1.5)
    is_kept = 2 * steps * tile_bytes <= 0.6 * target.l1_bytes
    inner = 0.0
    for (i, downs), (j, acrosses) in combinations(*[((2, n // 2), (1, n % 2)) for n in (tiles, width)]):
        near = i * row_bytes * (not is_kept or tiling.major == "n") + j * tile_bytes * (
            not is_kept or tiling.major == "m"
        )
        step = max(i * j * _PRODUCT, _LATENCY, near / _NEAR_RATE) + 0.1 * near / _NEAR_RATE
        inner += downs * acrosses * (steps * step + 60 + i * j * 2 * tiling.rows)
    ends = height * width * epilogue
    copying = (height + layout.halo) * entry_cycles * (tiling.a == "task") + width * pack * (tiling.b == "task")
    left = (height + layout.halo) * (entry_bytes if tiling.a == "task" else layout.planes * layout.pitch * size)
    right = width * steps * tile_bytes
    line = width * product.columns * product.sum.kernel.writes[0].buffer.dtype.bytes
    # Threads that split only the rows find their own from the layer before. Those that split a line fight over it.
    output = height * (line + (across > 1) * costs.CACHE_LINE * (4 if line % costs.CACHE_LINE else 0.5))
    turns = ceil_div(units, target.threads)
    stays = right * across <= target.l2_bytes // 2
    far = (left + output) * (0.5 if across == 1 else 1) + right * (
        min(across / turns, 1) if stays and batches == 1 else 1
    )
    near_work = inner + ends
    work = max(near_work, far / _FAR_RATE) + 0.6 * min(near_work, far / _FAR_RATE) + copying + 400
    cycles = costs.launch_cycles(target, work * units, min(units, lowering.most_tasks(target)))
    if tiling.a == "staged":
        each = entry_cycles + 1.5 * entry_bytes / _FAR_RATE
        cycles += costs.launch_cycles(target, batches * (count + layout.halo) * each, 4 * target.threads)
    if tiling.b == "panels" and not product.sum.b.constant:
        each = pack + 2 * steps * tile_bytes / _FAR_RATE
        cycles += costs.launch_cycles(target, batches * panels * each, min(batches * panels, 4 * target.threads))
    return cycles, {
        "inner": inner * turns,
        "ends": ends * turns,
        "far": far * turns,
        "packing": copying * turns,
        "units": units,
    }


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(kernel, target, knobs)
    plain = replace(tiling, prefetch=False)
    rows, batches = as_index(Rows(tiling.product, tiling.slide).count), tiling.product.in_use("batch")
    counts = sorted({max(rows.lo, 1), round(math.sqrt(max(rows.lo, 1) * rows.hi)), rows.hi})
    found = [_block_cycles(plain, target, count) for count in counts]
    # Other families are estimated at the capacity. One schedule serves all sizes, so none may suffer much.
    cycles = math.prod(one * rows.hi / count for (one, _), count in zip(found, counts)) ** (1 / len(counts))
    cycles *= volume(batches.axes) / batches.typical
    cycles *= (1 + 0.01 * tiling.prefetch) * (1 + 0.02 * (tiling.major == "n"))
    return Estimate(cycles / costs.HERTZ, found[len(found) // 2][1])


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
