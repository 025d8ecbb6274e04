"""The `stacked` family: two narrow products in one launch, with the first's result passing through registers."""

from collections.abc import Iterator
from itertools import product

from compiler.ir.chain import Chain
from compiler.ir.loop import Program
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.stacked.hopper import program
from compiler.schedule.gpu.stacked.tiling import Tiling, stack_of
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def _space(chain: Chain, target: Target) -> Iterator[Knobs]:
    if (stack := stack_of(chain, target)) is None:
        return
    for groups, chunk, stages, resident in product((1, 2, 3, 4), (64, 128), (2, 3, 4), (1, 2)):
        tiling = Tiling(stack, groups, chunk, stages, resident)
        room = min(target.shared_bytes, target.shared_bytes_per_core // resident - 1024)
        fits = tiling.shared_bytes(target) <= room and tiling.threads <= cost.most_threads(target)
        is_idle = chunk >= 2 * stack.first.sizes[2] > 64 or (resident > 1 and tiling.tiles <= target.cores)
        is_copied = all(addressed(problem.a, tiling.rows, 64) for problem in stack.ups)
        if fits and is_copied and not is_idle and tiling.needed <= tiling.registers + 8:
            yield {"groups": groups, "chunk": chunk, "stages": stages, "resident": resident}


def _tiling(chain: Chain, target: Target, knobs: Knobs) -> Tiling:
    stack = stack_of(chain, target)
    assert stack is not None, "the space of any other chain is empty"
    return Tiling(stack, **knobs)


def _estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    tiling = _tiling(chain, target, knobs)
    first, second, rate = tiling.stack.first, tiling.stack.second, cost.instruction_rate(target)
    instruction = first.matrix_instruction("wgmma", target)
    assert instruction is not None
    area, side_by_side = tiling.rows * tiling.chunk, tiling.groups * tiling.resident
    multiplying = (
        area * (sum(up.sizes[3] for up in tiling.stack.ups) + tiling.width) / (instruction.speedup_on(target) * rate)
    )
    finishing = area * 0.5 * first.epilogue / rate
    fetching = tiling.chunk * (tiling.depth + tiling.width) * 2 / (1.4 * cost.cache_rate(target))
    pipes = multiplying, finishing, fetching
    step = max(pipes) + (sum(pipes) - max(pipes)) * 0.4 / side_by_side + cost.LATENCY / (tiling.stages * side_by_side)
    storing = tiling.rows * tiling.width * (second.epilogue / rate + 4 / cost.cache_rate(target))
    per_core = ceil_div(tiling.tiles, target.cores)
    seconds = per_core * (tiling.steps * step + storing + 2 * cost.LATENCY / tiling.resident) + 4 * cost.LATENCY
    memory = cost.memory_seconds(target, chain.traffic)
    features = {
        "blocks": tiling.tiles,
        "threads": tiling.threads,
        "registers": tiling.needed,
        "memory_us": 1e6 * memory,
    }
    features |= {
        name: 1e6 * part * tiling.steps * per_core
        for name, part in zip(("compute_us", "storing_us", "cache_us"), pipes)
    }
    return Estimate(cost.LAUNCH + max(seconds, memory) + 0.2 * min(seconds, memory), features)


def _lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    return program(_tiling(chain, target, knobs), target)


FAMILY = Family("stacked", _space, _estimate, _lower, takes=Chain)
