"""The `attention` family: scores, softmax and weighted sum for a block of keys at a time, with a running maximum.

Lanes run along the queries. So a softmax never combines lanes, and keys and values are only ever broadcast, from
whatever layout they have. This is its space and its estimate; `queries.py` lowers it. With AMX, the knob
`tiles` takes the products of bfloat16 operands on its tiles.
"""

from collections.abc import Iterator

from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.index import as_index, volume
from compiler.ir.loop import Program
from compiler.schedule.attention import Attention, describe
from compiler.schedule.cpu import costs, queries, tile
from compiler.schedule.cpu.amx import attention as on_tiles
from compiler.schedule.cpu.amx.estimates import turns
from compiler.schedule.cpu.queries import AttentionTiling
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_SOFTMAX = 7.5  # cycles for a vector of scores


def _attention(chain: Chain, lanes: int) -> Attention | None:
    """Heads that share their keys share a tile only if one head's queries would leave its lanes idle."""
    found = describe(chain)
    if found is None or 0 in found.sizes:
        return None
    return found.along_last() if found.is_banded or found.limits or volume(found.queries[-1:]) >= lanes else found


def space(chain: Chain, target: Target) -> Iterator[Knobs]:
    lanes = costs.lanes_of(target, [FLOAT32])
    if (found := _attention(chain, lanes)) is None:
        return
    _, count, keys, _, columns = found.sizes
    shapes = tile.shapes(target, max(columns, 8), count, FLOAT32, 12)
    # At least half of a tile is computed, however few of its queries are in use.
    least = as_index(InUse.of(found.queries, found.limit).count).lo
    for rows, vectors in [
        shape for shape in shapes if least == count or shape[1] <= max(2, min(least // lanes // 2, 4))
    ][:5]:
        tiles = ceil_div(count, vectors * lanes)
        for block_q in sorted({tile.even_block(tiles, size) for size in (1, 2, 3, 4, 6, 8, 16)}):
            for block_k in sorted({tile.even_block(ceil_div(keys, rows), size // rows) for size in (64, 136, 256)}):
                yield {"rows": rows, "vectors": vectors, "block_q": block_q, "block_k": block_k}
    if "amx-bf16" in target.features and (found := _attention(chain, on_tiles.LANES)) and on_tiles.fits(found):
        tiles, groups = (ceil_div(extent, on_tiles.SIDE) for extent in found.sizes[1:3])
        shape = {"rows": on_tiles.SIDE, "vectors": 2, "tiles": True}
        for block_q in sorted({tile.even_block(tiles, size) for size in (1, 2, 3, 4, 6, 8, 16)}):
            for block_k in sorted({tile.even_block(groups, size) for size in (4, 8, 16)}):
                yield {**shape, "block_q": block_q, "block_k": block_k}


def _tiling(chain: Chain, target: Target, knobs: Knobs) -> AttentionTiling:
    lanes = on_tiles.LANES if knobs.get("tiles") else costs.lanes_of(target, [FLOAT32])
    found = _attention(chain, lanes)
    assert found is not None
    return AttentionTiling(found, lanes, **{name: value for name, value in knobs.items() if name != "tiles"})


def estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(chain, target, knobs)
    found, lanes, rows, vectors = tiling.attention, tiling.lanes, tiling.rows, tiling.vectors
    batches, count, keys, depth, columns = found.sizes
    across, blocks = ceil_div(count, lanes), ceil_div(tiling.tiles, tiling.block_q)
    seen = min(keys * found.density + tiling.width / 2 * found.is_banded, ceil_div(keys, rows) * rows)
    inner = depth * seen / rows * tile.sweep_cycles(rows, count, rows, vectors, lanes, 4)
    inner += seen * tile.sweep_cycles(columns, count, rows, vectors, lanes, 4)
    if knobs.get("tiles"):
        inner = tiling.tiles * on_tiles.product_cycles(tiling, seen)
    score = 0.0
    if found.scale is None:
        score = costs.vector_cycles([found.score], (), found.queries, lanes)
        if found.queries:
            saved = costs.transposing_saves([found.score], found.queries[-1], found.keys[0], lanes)
            score -= saved * (rows // 4 * 4) / rows
    ends = across * seen * (_SOFTMAX + score + 1.5 * columns / tiling.span) + across * 4 * (depth + columns)
    ends += 15 * tiling.tiles * seen * (1 / rows + columns / rows / tiling.span)
    crowded = 4 * tiling.span * (tiling.width + lanes) > 0.8 * target.l1_bytes
    staging = blocks * seen * (depth + columns) * (4 / costs.L3_RATE + 1 / lanes)
    units, uneven = batches * blocks, blocks * tiling.block_q * vectors / across
    work = batches * (inner * (1.05 if crowded else 1.02) + ends + staging)
    work *= 1 + (uneven / found.density - 1) * min(1, target.threads / units)
    if knobs.get("tiles"):
        work *= turns(units, target) / ceil_div(units, target.threads)
    cycles = costs.overlap(costs.launch_cycles(target, work, units), costs.memory_cycles(target, chain.traffic))
    return Estimate(cycles / costs.HERTZ, {"inner": inner, "ends": ends, "packing": staging, "units": units})


def lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    unit = on_tiles.TileUnit if knobs.get("tiles") else queries.VectorUnit
    return Program(chain, (queries.launch(_tiling(chain, target, knobs), target, unit),))


FAMILY = Family("attention", space, estimate, lower, takes=Chain)
