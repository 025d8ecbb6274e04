"""The `split_attention` family: attention for few queries, as in decoding, with the keys divided among blocks.

A block brings tiles of keys and values into shared memory for all the queries that share them, and has a team of
threads for each query. A second launch weighs the blocks' sums against each other. The elementwise links that a chain
may begin with, such as a rotary embedding or the appending to a cache, are computed as the operands are fetched.
What a state gains is also stored by a few more blocks of the first launch.
"""

import math
from collections.abc import Iterator
from itertools import product

from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.loop import Loop, Program
from compiler.ir.tensor_cores import WARP
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, map
from compiler.schedule.gpu.split_attention.launches import attend, finish
from compiler.schedule.gpu.split_attention.plan import Plan, analyse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_MOST_PARTS = 256


def space(chain: Chain, target: Target) -> Iterator[Knobs]:
    if (problem := analyse(chain, target)) is None:
        return
    queries, keys = problem.core.sizes[1:3]
    heights = sorted({ceil_div(queries, groups) for groups in (1, 2, 4, queries)}, reverse=True)
    for rows, tile in product(heights, (8, 16, WARP, 2 * WARP)):
        tiles = ceil_div(keys, tile)
        plan = Plan(problem, rows, tile, 1)
        wide = Plan(problem, rows, 2 * tile, 1)
        # A team narrower than a warp is only for a device that cannot hold the next size.
        if not _fits(plan, target) or (tile < WARP and _fits(wide, target)) or (tile > WARP and keys <= WARP):
            continue
        counts = [parts for parts in (1, 2, 4, 6, 9, 12, 17, 24, 33, 48, 66, 132, _MOST_PARTS) if parts <= tiles]
        for steps in sorted({ceil_div(tiles, parts) for parts in (*counts, min(tiles, _MOST_PARTS))}):
            yield {"rows": rows, "tile": tile, "steps": steps}


def _fits(plan: Plan, target: Target) -> bool:
    registers = min(target.registers_per_core // plan.threads, 255)
    fits_block = plan.threads <= cost.most_threads(target) and plan.shared_bytes <= target.shared_bytes
    return fits_block and plan.held_bytes // 4 + 48 <= registers


def _plan(chain: Chain, target: Target, knobs: Knobs) -> Plan:
    problem = analyse(chain, target)
    assert problem is not None, "the space of any other chain is empty"
    return Plan(problem, **knobs)


def estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    plan = _plan(chain, target, knobs)
    batch, queries, _, depth, columns = plan.problem.core.sizes
    if math.prod(plan.grid) > target.max_grid[0]:
        return cost.IMPOSSIBLE
    sums = 0 if plan.parts == 1 else 4 * batch * queries * plan.parts * (columns + 2)
    main = cost.streaming(
        target,
        chain.traffic + sums,
        blocks=math.prod(plan.grid),
        threads=plan.threads,
        issued=60 + plan.steps * (60 + 2.5 * (depth + max(columns, plan.tile)) + plan.held_bytes / 2),
        moved=plan.steps * plan.held_bytes,
        chain=cost.LATENCY * (1 + plan.steps) + plan.steps * cost.BARRIER * (4 + (plan.tile > WARP)),
        registers=plan.held_bytes // 4 + 48,
    )
    finishing = cost.LAUNCH + 2 * cost.LATENCY + cost.memory_seconds(target, 2 * sums) if sums else 0.0
    others = sum(map.estimate(one, target, map.best_knobs(one, target)).seconds for one in plan.problem.others)
    return Estimate(main.seconds + finishing + others, {**main.features, "parts": plan.parts})


def lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    plan, builder = _plan(chain, target, knobs), Builder()
    batch, queries, _, _, columns = plan.problem.core.sizes
    count = batch * queries * plan.parts
    sizes = {"tops": count, "totals": count, "weighted": count * columns}
    partials = tuple(Buffer(f"partial_{name}", FLOAT32, size) for name, size in sizes.items() if plan.parts > 1)
    with (
        builder.loop("block", math.prod(plan.grid) + sum(plan.appending_blocks), Loop.BLOCK_X) as block,
        builder.loop("thread", plan.threads, Loop.THREAD_X) as thread,
    ):
        attend(builder, target, plan, block, thread, partials)
    launches = [builder.finish("attend"), *([finish(plan, target, partials)] if partials else [])]
    for number, other in enumerate(plan.problem.others):
        launches.append(map.launch(f"copy{number}", [other], target, map.best_knobs(other, target)))
    return Program(chain, tuple(launches), partials)


FAMILY = Family("split_attention", space, estimate, lower, takes=Chain)
