"""The `tiles` family's estimate. Its constants were fitted to models' layers on 2 and 16 Emerald Rapids cores."""

from functools import lru_cache
from itertools import product as combinations
from math import prod, sqrt

from compiler.ir import amx
from compiler.ir.expr import ZERO, Var
from compiler.ir.index import as_index, volume
from compiler.ir.rewrite import largest_load
from compiler.schedule.cpu import costs
from compiler.schedule.cpu.amx.layout import Rows
from compiler.schedule.cpu.amx.lowering import Tiling
from compiler.schedule.family import Estimate
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_PRODUCT, _LEAST_STEP, _STORE, _PREFETCH = 16, 28, 12, 5  # cycles, for one tile
_BLOCK, _LAUNCH = 700, 9000  # cycles, with the wait for the first data
_NEAR = 0.025  # cycles for a byte from the core's second cache
_ROWS, _WEIGHTS, _OUTPUT, _STAGED = 0.11, 0.06, 0.24, 0.36  # and from or to beyond the core
_SLACK = 0.55  # of a block
_LANES = amx.ROW_BYTES // amx.WORD


def turns(units: int, target: Target) -> float:
    """How many blocks' time it takes. Some thread is always slow, and others take only what it has not begun."""
    slack = _SLACK * (1 - 1 / min(units, target.threads))
    return max(max(units / target.threads, 1) + slack, ceil_div(units, target.threads))


@lru_cache(maxsize=256)
def _entry(rows: Rows) -> tuple[float, int]:
    """The cycles of copying one entry in every plane, and the bytes that this reads."""
    product, size = rows.product, rows.product.a.dtype.bytes
    value, last = rows.element(ZERO, Var("entry", rows.capacity), ZERO)[1], product.channels[-1:]
    pixels, channels, lanes = rows.planes * rows.pixels, volume(product.channels), min(volume(last), _LANES)
    vector = costs.vector_cycles([value], (), last, lanes)
    pixel = max(vector * (size / 4 if vector <= 1 else 1), 0.5 * size) * channels / lanes + 6
    source = largest_load(product.a)
    return 1.3 * pixels * pixel / (4 if rows.run > 1 else 1), pixels * channels * source.dtype.bytes


@lru_cache(maxsize=256)
def _vector_cycles(rows: Rows) -> tuple[float, float]:
    """Of packing one term of a panel, and of the epilogue of one row of a tile."""
    c, b = rows.product.sum, rows.product.b
    term = costs.vector_cycles([b], (), c.n, _LANES) - costs.transposing_saves([b], c.n[-1], c.k[-1], _LANES)
    values, indices = zip(*[(write.value, write.index) for write in c.kernel.writes])
    return 1.3 * max(term, 0.5) + 1.5, costs.vector_cycles(values, indices, c.n, _LANES) + 0.5


@lru_cache(maxsize=1024)
def _sweep_cycles(steps: int, shape: tuple[int, int], left: float, right: float) -> float:
    """For a block of so many tiles, whose operands' tiles each take that many bytes from the second cache."""
    return sum(
        down * across * (steps * (max(i * j * _PRODUCT, _LEAST_STEP) + (i * left + j * right) * _NEAR) + i * j * _STORE)
        for (i, down), (j, across) in combinations(*[((2, count // 2), (1, count % 2)) for count in shape])
    )


def _fresh(target: Target, units: int, blocks: int, size: float) -> tuple[float, float]:
    """The shares of a thread's blocks that must fetch each operand.

    `blocks` in a row have the first in common, and each has `size` bytes of the second.
    """
    run = max(units / target.threads, 1)
    return max(1 / blocks, 1 / run), min(blocks / run, 1) if blocks * size <= target.l2_bytes // 2 else 1


def _output_bytes(tiling: Tiling, width: int, is_own: bool) -> float:
    """For a row of a block. Each short piece costs a miss, and threads that split a cache line fight over it."""
    product = tiling.product
    size = product.sum.kernel.writes[0].buffer.dtype.bytes * product.columns
    piece = width if tiling.major == "m" else min(width, 2)
    is_split = width < product.panels and not is_own and width * size % costs.CACHE_LINE > 0
    return width * size + costs.CACHE_LINE * (0.2 * width / piece * (piece < product.panels) + 0.55 * is_split)


def _cycles(tiling: Tiling, target: Target, count: int) -> tuple[float, dict[str, float]]:
    """With `count` rows in use."""
    product, layout, size = tiling.product, tiling.layout, tiling.product.a.dtype.bytes
    (entry_cycles, entry_bytes), (term, epilogue) = _entry(layout), _vector_cycles(layout)
    batches, steps, panels = product.typical
    height, width = min(tiling.height, count), min(tiling.block_n, panels)
    down, across, lines = ceil_div(count, height), ceil_div(panels, width), ceil_div(height, 2 * tiling.rows)
    units, entries, panel_bytes = (
        batches * down * across,
        height + layout.halo,
        steps * product.words * product.columns * amx.WORD,
    )
    row_bytes = amx.ROW_BYTES * tiling.rows * (1 if product.depth * size == amx.ROW_BYTES else 1.5)
    kept = tiling.major if 2 * panel_bytes <= 0.6 * target.l1_bytes else None
    passing = row_bytes * (kept != "m"), panel_bytes / steps * (kept != "n")
    inner, ends = _sweep_cycles(steps, (ceil_div(height, tiling.rows), width), *passing), height * width * epilogue
    pack = steps * product.depth * term
    packing = entries * entry_cycles * (tiling.a == "task") + width * pack * (tiling.b == "task")

    left, right = (
        entries * (entry_bytes if tiling.a == "task" else layout.planes * layout.pitch * size),
        width * panel_bytes,
    )
    if tiling.order == "m":
        fresh_left, fresh_right = _fresh(target, units, across, right)
    else:
        fresh_right, fresh_left = _fresh(target, units, down, left)
    weights = _WEIGHTS * right * (fresh_right if batches == 1 else max(fresh_right, 1 / down))
    if tiling.prefetch:
        stretch = ceil_div(width, 2) * (min(ceil_div(units, target.threads), across) if tiling.order == "m" else 1)
        meanwhile = (inner + ends) / (lines if tiling.major == "m" else 1)
        weights += _PREFETCH * steps * width - 0.5 * min(weights, meanwhile) * (1 - 1 / stretch)
    if tiling.major == "m" and left + right > target.l2_bytes // 2:
        weights += 0.25 * _WEIGHTS * right * (lines - 1)
    # Threads that take runs of rows find many of them in their own cache, from the layer before.
    is_own = batches * down >= target.threads and (tiling.order == "m" or across == 1)
    far = weights + (_ROWS * left * fresh_left + _OUTPUT * height * _output_bytes(tiling, width, is_own)) / (1 + is_own)

    features = {"inner": inner, "ends": ends, "far": far, "packing": packing}
    features = {name: cycles * turns(units, target) for name, cycles in features.items()}
    total = sum(features.values()) + _BLOCK * turns(units, target) + _LAUNCH * (min(units, target.threads) > 1)
    if tiling.a == "staged":
        work = batches * (count + layout.halo) * (entry_cycles + _STAGED * entry_bytes)
        total += costs.launch_cycles(target, work, 4 * target.threads)
    if tiling.b == "panels" and not product.sum.b.constant:
        work = batches * panels * (pack + _STAGED * panel_bytes)
        total += costs.launch_cycles(target, work, min(batches * panels, 4 * target.threads))
    return total, {**features, "units": units}


def estimate_of(tiling: Tiling, target: Target) -> Estimate:
    """One schedule serves all the sizes of a rung, so it is judged at three, and then scaled to the capacity."""
    rows, product = as_index(tiling.layout.count), tiling.product
    counts = sorted({max(rows.lo, 1), round(sqrt(max(rows.lo, 1) * rows.hi)), rows.hi})
    found = [_cycles(tiling, target, count) for count in counts]
    cycles = prod(one * rows.hi / count for (one, _), count in zip(found, counts)) ** (1 / len(counts))
    cycles *= volume(product.sum.batch) / product.typical[0]
    cycles = costs.overlap(cycles, costs.memory_cycles(target, product.sum.kernel.traffic))
    return Estimate(cycles / costs.HERTZ, found[len(found) // 2][1])
