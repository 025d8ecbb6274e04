"""The `contract` family: sums of products as register tiles within cache blocks. This is its space and its estimate."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product as combinations
from math import gcd, prod

from compiler.graph.tied import NIBBLES, PANEL_VECTORS
from compiler.ir import arith, dots
from compiler.ir.expr import TRUE, Op
from compiler.ir.index import stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.rewrite import loads, nodes
from compiler.schedule.cpu import blocked, costs, tile, windows
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.convolution import convolution_of
from compiler.schedule.cpu.product import Product, ProductTiling, product_of, shared_product, tiling_of
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_FEW_STEPS = 8
_ROOMY_ROWS = 512  # Blocks shrink to fit the rows in use, so they may be planned for this many.
_LAST_RESORT = 4  # makes shared filters go to Winograd's method at every size, unless that is excluded
_DECODING = 0.25  # cycles for each instruction
_IN_PLACE = 2.5  # the most cycles that reading one vector in place may cost


def _placements(product: Product) -> tuple[list[str], list[str]]:
    """Where each operand may be read from."""
    c, (_, m, n, _) = product.sum, product.sizes
    if (load := product.a_in_place) is not None:
        strided = stride(load.index, product.k[-1]) != 4 // min(load.dtype.bytes, 4) and not product.a_slides
        packs = m > 1 and (strided or (n >= 512 and not product.in_use("m").varies))
        left = ["direct", "panels"] if packs else ["direct"]
    else:
        left = ["staged", "direct"] if n <= 4 * product.lanes else ["staged"]
        if product.grouping and len(product.k) == 1 and _staging_cycles(product) <= _IN_PLACE:
            left.append("task")
    if c.b.constant:
        return left, ["panels", "task"][: 1 + (product.decodes and m > 16 and not product.grouping)]
    right = ["task", "panels"] if m > 16 else ["task"]
    if costs.vector_cycles([c.b.value], (), c.n, product.lanes) <= _IN_PLACE and c.b.stored is c.b.load:
        right.append("direct")
    sliding = windows.find_windows(c.b.value, c.n, c.k)[1]
    if sliding and costs.vector_cycles([product.staged("b")[1]], (), c.n, product.lanes) <= _IN_PLACE:
        right = ["staged", "task"]
    return left, right


def _staging_cycles(product: Product) -> float:
    """For one vector along a row of `a`."""
    return costs.vector_cycles([product.sum.a.value], (), product.k, product.lanes) + 1


def _products(kernel: Kernel, target: Target) -> Iterator[tuple[bool, Product]]:
    """Lanes follow the output, or go across it where that leaves them idle or makes packing dear."""
    if shared := shared_product(kernel, target):
        yield shared
        return
    usual, swapped = product_of(kernel, target, False), product_of(kernel, target, True)
    if usual is not None and swapped is not None and swapped.decodes and _is_quantised(swapped):
        yield True, swapped  # only `b` is decoded
        return
    if usual is not None:
        yield False, usual
    if usual is not None and swapped is not None:
        c, (_, m, n, _) = usual.sum, usual.sizes
        narrow = n < m and n < 8 * usual.lanes
        if usual.decodes and _is_quantised(usual):
            return
        if narrow or (c.a.constant and not c.b.constant) or windows.find_windows(c.b.value, c.n, c.k)[1]:
            yield True, swapped


def _is_quantised(product: Product) -> bool:
    return any(load.dtype.is_integer for load in loads(product.plain.b.value))


def _blockings(product: Product, target: Target, rows: int, vectors: int) -> Iterator[tuple[int, int, int, str]]:
    batches, m, n, k = product.typical
    m = min(product.sizes[1], max(m, _ROOMY_ROWS))
    width, size = vectors * product.lanes, product.sum.dtype.bytes
    down, across = ceil_div(m, rows), ceil_div(n, width)
    multiple = product.lanes // gcd(product.lanes, rows) if product.transposed else 1
    shares = [count for count in range(1, target.threads + 1) if target.threads % count == 0]
    heights = [ceil_div(down, count) for count in (*shares, 4 * target.threads, 16 * target.threads)]
    heights.append(target.l2_bytes // 4 // (rows * k * size))
    widths = {tile.even_block(across, panels) for panels in (1, 2, 3, 4, 8, 16, 32)}
    depths = {1, *[min(ceil_div(k, steps), product.k[0].extent) for steps in (256, 1024) if k >= 2 * steps]}
    if m <= 4 * rows and n * size >= 1024 and k >= 8 * _FEW_STEPS:
        # With so few rows `b` is all the traffic, and it streams best a few whole rows at a time.
        for count in {1, target.threads}:
            yield down, ceil_div(across, count), min(ceil_div(k, _FEW_STEPS), product.k[0].extent), "m"
    for block_m in sorted({tile.even_block(down, height, multiple) for height in heights if height >= min(down, 4)}):
        for block_n, k_blocks in combinations(sorted(widths), sorted(depths)):
            panels = block_n * width * size * k // k_blocks
            sums = block_n * width * size * block_m * rows if k_blocks > 1 or product.transposed else 0
            blocks = ceil_div(down, block_m), ceil_div(across, block_n)
            idle = batches * prod(blocks) < min(target.threads, across) and batches * m * n * k > 1 << 22
            if product.in_use("m").varies and product.constant_weights:
                # At few rows, threads must share out the weights.
                idle = batches * blocks[1] % min(target.threads, across) > 0 and block_n > 1
            if (panels <= target.l2_bytes or block_n == 1) and sums <= target.l2_bytes and not idle:
                for major in ("m", "n")[: 1 + (min(blocks) > 1)]:
                    yield block_m, block_n, k_blocks, major


def _shapes(product: Product, target: Target) -> list[tuple[int, int]]:
    """The best tiles, and a narrower one if with those several threads would have to fetch the same weights."""
    _, m, n, _ = product.sizes
    if product.decodes and product.is_shared:
        best = tile.shapes(target, m, n, product.sum.dtype, 32)
        fitting = [shape for shape in best if PANEL_VECTORS % shape[1] == 0][:3]
        # Stored schedules of float16 weights have the shape of other shared weights.
        usual = [] if _is_quantised(product) and fitting else [tile.shared_shape(target, m, n, product.sum.dtype)]
        return list(dict.fromkeys([*fitting, *usual]))
    if shared_product(product.sum.kernel, target):
        return [tile.shared_shape(target, m, n, product.sum.dtype)]
    ranked = tile.shapes(target, m, n, product.sum.dtype, 8)
    narrowest = min(vectors for _, vectors in ranked[:3])
    is_shared = product.constant_weights and ceil_div(n, narrowest * product.lanes) < target.threads
    return ranked[:3] + [shape for shape in ranked[3:] if is_shared and shape[1] < narrowest][:1]


def _unrolls(product: Product) -> list[int]:
    if product.weight_bits == 4 and product.decodes:
        return [NIBBLES]
    if product.sum.dtype.is_float:
        return [9 if product.k[-1].extent <= 9 else 4]
    # LLVM reorders integer sums that are unrolled further, and then runs out of registers.
    return [2, 1] if product.multiply is dots.of_pairs and product.k[-1].extent % 2 == 0 else [1]


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    for swap, product in _products(kernel, target):
        m = product.sizes[1]
        placements = list(combinations(*_placements(product), (False, True)[: 1 + (kernel.traffic > target.l2_bytes)]))
        for rows, vectors in _shapes(product, target):
            for block_m, block_n, k_blocks, major in _blockings(product, target, rows, vectors):
                shape = {"swap": swap, "rows": rows, "vectors": vectors, "block_m": block_m, "block_n": block_n}
                for (a, b, prefetch), unroll in combinations(placements, _unrolls(product)):
                    repacks = b == "task" and block_m * rows < min(m, 64)
                    if not repacks and not (a == "panels" and b == "direct"):
                        order = {"k_blocks": k_blocks, "major": major, "unroll": unroll}
                        yield {**shape, **order, "a": a, "b": b, "prefetch": prefetch}


def _decoding_steps(product: Product) -> int:
    """Instructions for a vector of weights, beside the load, which can widen bytes."""
    if product.grouping:
        return 0
    return 4 if product.weight_bits == 4 else sum(isinstance(node, Op) for node in nodes(product.sum.b.value))


@lru_cache(maxsize=1024)
def _reading(product: Product, target: Target, side: str, mode: str) -> tuple[float, float, float, int]:
    """Cycles to prepare an operand in a launch, to pack one vector of it and to read one in place; and its bytes."""
    c, (batches, m, n, k) = product.sum, product.typical
    operand, group, extent = (c.a, c.m, m) if side == "a" else (c.b, c.n, n)
    full = batches * extent * k * c.dtype.bytes
    if mode == "staged":
        copy = product.staged(side)[0]
        share = batches * extent / (product.sizes[0] * volume(group))
        cycles = 0.0 if operand.constant else mapping.best(copy, target)[1]
        if product.grouping and not operand.constant:  # the widened copy passes between cores
            cycles += costs.far_cycles(target, copy.outputs[0].bytes) / target.threads
        return cycles * share, 0.0, 0.0, round(copy.outputs[0].bytes * share)
    if side == "b" and product.decodes:
        each = _DECODING * _decoding_steps(product)
        size = full * product.weight_bits * (product.grouping.count if product.grouping else 1) // c.dtype.bits
        return 0.0, (each + 1) * (mode == "task"), each * (mode != "task"), size
    accesses = loads(operand.value)
    if side == "a" and mode == "task":
        return 0.0, _staging_cycles(product), 0.0, min(full, sum(load.buffer.bytes for load in accesses))
    if mode == "direct":
        extra = costs.vector_cycles([operand.value], (), group if side == "b" else (), product.lanes) - 0.5
        extra += 1.0 * (operand.mask is not TRUE)
        extra += 0.6 * (side == "a" and product.grouping is not None and product.a_in_place is None)  # it is widened
        # Steps that are a page or more apart defeat the prefetchers, and crowd a few sets of the cache.
        gap = max(abs(stride(load.index, product.k[-1]) or 0) * load.dtype.bytes for load in accesses)
        extra += (
            0.0
            if gap <= costs.CACHE_LINE
            else 0.1
            if gap * k <= target.l1_bytes
            else 0.4
            if gap < 2048
            else 1.5 + 8 / m
        )
        return 0.0, 0.0, extra, min(full, sum(load.buffer.bytes for load in accesses))
    each = costs.vector_cycles([operand.value], (), group, product.lanes) + 2
    each -= costs.transposing_saves([operand.value], group[-1], product.k[-1], product.lanes) if group else 0
    each = max(each, 2.5) + 4 * (len(product.k) > 1 and operand.stored is not operand.value)
    if mode == "task" or operand.constant:
        return 0.0, each if mode == "task" else 0.0, 0.0, full
    work = full / target.vector_bytes * each * (2 if side == "a" else 1)
    alone = costs.overlap(costs.launch_cycles(target, work, 4 * target.threads), costs.memory_cycles(target, 3 * full))
    return alone, 0.0, 0.0, full


@lru_cache(maxsize=4096)
def _tile_work(product: Product, rows: int, vectors: int, unroll: int) -> tuple[float, int]:
    """Cycles in the tiles' inner loops if every load hit the first cache, and how many tiles there are."""
    batches, m, n, k = product.typical
    tiles = batches * ceil_div(m, rows) * ceil_div(n, vectors * product.lanes)
    entries = volume(product.k[:-1]) if product.k[-1].extent > unroll else 0
    dtype, grouped = product.sum.dtype, product.multiply is not arith.mul
    slower = 1 if dtype.is_float else 1.2 if grouped else 2 if dtype.bytes == 4 else 6
    return batches * k * tile.sweep_cycles(
        m, n, rows, vectors, product.lanes, unroll
    ) * slower + 8 * tiles * entries, tiles


@lru_cache(maxsize=256)
def _rows_share_a_set(product: Product) -> bool:
    """Rows a multiple of 4 KiB apart compete for one set of the first cache."""
    steps = [(stride(load.index, product.sum.m[-1]) or 1) * load.dtype.bytes for load in loads(product.sum.a.value)]
    return any(step % 4096 == 0 for step in steps)


def _far_bytes(tiling: ProductTiling, target: Target, a_bytes: float, b_bytes: float) -> float:
    """What one batch reads from beyond a core's own caches."""
    tiles_m = ceil_div(tiling.product.typical[1], tiling.rows)
    down, across = ceil_div(tiles_m, tiling.block_m), ceil_div(tiling.tiles[1], tiling.block_n)
    a_block, b_block = a_bytes / down, b_bytes / across
    room = 0.48 * target.l2_bytes - 0.5 * b_block / tiling.k_blocks * tiling.fetches_weights
    if b_block / tiling.k_blocks > room:
        return a_bytes * across + b_bytes * tiles_m
    passing = b_block / tiling.k_blocks
    a_stays = a_bytes + passing <= room or (tiling.major == "m" and a_block + passing <= room)
    b_stays = b_bytes <= room or (tiling.major == "n" and b_block <= room)
    sides = [(down, a_block), (across, b_block)][:: 1 if tiling.major == "m" else -1]
    each_thread_once = costs.shared_out_bytes(target.threads / tiling.product.typical[0], *sides)
    return max(a_bytes * (1 if a_stays else across) + b_bytes * (1 if b_stays else down), each_thread_once)


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    tiling = tiling_of(kernel, target, knobs)
    product, rows, vectors = tiling.product, tiling.rows, tiling.vectors
    batches, m, n, k = product.typical
    a_launch, a_pack, a_extra, a_bytes = _reading(product, target, "a", tiling.a)
    b_launch, b_pack, b_extra, b_bytes = _reading(product, target, "b", tiling.b)
    if tiling.k_blocks * _FEW_STEPS >= k and not product.decodes:
        b_extra = 0.2 * tiling.prefetch
    if tiling.a == "direct" and rows > 4 and _rows_share_a_set(product):
        a_extra += 0.03
    inner, tiles = _tile_work(product, rows, vectors, tiling.unroll)
    tiles_m, tiles_n = ceil_div(m, rows), tiling.tiles[1]
    down, across = ceil_div(tiles_m, tiling.block_m), ceil_div(tiles_n, tiling.block_n)
    size = product.sum.dtype.bytes
    panel_bytes = tiling.width * size * k / tiling.k_blocks
    near = 0.0 if panel_bytes * tiling.block_n <= 0.6 * target.l1_bytes else tiling.width * size
    near += rows * size / (tiling.block_n if panel_bytes <= 0.5 * target.l1_bytes else 1)
    far = batches * _far_bytes(tiling, target, a_bytes / batches, b_bytes / batches)
    feeding = 0.03 * near / costs.L2_RATE + 0.5 * max(near / costs.L2_RATE - 0.8 * tile.step_cycles(rows, vectors), 0)
    # The rows of a convolution's windows take divisions to find, and registers to hold.
    fetching = tiling.prefetch * (0.1 if product.a_slides else 0.02) * rows / tiling.block_n
    stalls = 0.02 * inner * (tiling.unroll == 1 and product.multiply is dots.of_pairs)
    stalls += tiles * k * (feeding + a_extra * rows + b_extra * vectors + fetching)
    stalls += (0.25 if tiling.prefetch and not (product.decodes and tiles_m == 1) else 0.4) * costs.far_cycles(
        target, far
    )
    # No block before a thread's first has prefetched its weights.
    stalls += (
        0.5 * b_bytes / batches / across / tiling.k_blocks * target.threads / costs.L3_RATE * product.constant_weights
    )
    ends = tiles * (
        tiling.k_blocks * 15 + (tiling.k_blocks - 1) * 3 * rows * vectors + rows * vectors * product.epilogue_cycles
    )
    # Rows of the output that are written in short pieces cost a miss for each piece.
    ends += batches * m * across * (0 if product.transposed or across == 1 else 3 if tiling.prefetch else 6)
    if b_pack and not product.decodes and stride(loads(product.sum.b.value)[0].index, product.sum.n[-1]) == 1:
        b_pack += 20 / (tiling.block_n * vectors) * (b_bytes > target.l2_bytes)  # a miss at the start of each short run
    packing = b_pack * batches * down * k * ceil_div(n, product.lanes)
    packing += a_pack * batches * across * m * (ceil_div(k, product.lanes) + 2 * tiling.k_blocks)
    units = batches * down * across
    height = ceil_div(tiles_m, down) if tiling.follows_rows else min(tiling.block_m, tiles_m)
    uneven = down * height / tiles_m * across * tiling.block_n / tiles_n
    work = (inner + stalls + ends + packing + 50 * units) * (1 + (uneven - 1) * min(1, 2 * target.threads / units))
    compute = costs.launch_cycles(target, work, ceil_div(units, ceil_div(units, blocked.most_tasks(target))))
    share = batches * m / prod(product.sizes[:2])
    cycles = costs.overlap(compute, costs.memory_cycles(target, kernel.traffic * share)) + a_launch + b_launch
    features = {"inner": inner, "near": near, "far": far, "ends": ends, "packing": packing + a_launch + b_launch}
    cycles *= _LAST_RESORT if shared_product(kernel, target) and convolution_of(kernel, target) else 1
    # Other families are estimated at the capacity.
    return Estimate(cycles / share / costs.HERTZ, {**features, "units": units, "block": panel_bytes * tiling.block_n})


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    return blocked.lower(kernel, target, tiling_of(kernel, target, knobs))


FAMILY = Family("contract", space, estimate, lower)
