"""An analytic guess at the time of attention: the steps of the busiest core, and what one step costs it."""

from compiler.ir.rewrite import loads
from compiler.schedule.family import Estimate
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.attention import hopper, pipeline
from compiler.schedule.gpu.attention.tiling import Problem, Tiling, rounded_up
from compiler.schedule.gpu.contract.boxes import boxes
from compiler.schedule.gpu.contract.matrix import element_count
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def estimate(problem: Problem, target: Target, tiling: Tiling) -> Estimate:
    if tiling.tiles(problem) > target.max_grid[0]:
        return cost.IMPOSSIBLE
    seconds, features = (_wgmma if tiling.instruction == "wgmma" else _pipelined)(problem, target, tiling)
    memory = cost.memory_seconds(target, problem.attention.chain.traffic)
    features |= {"blocks": tiling.tiles(problem), "threads": tiling.threads, "steps": _steps(problem, tiling)[0]}
    return Estimate(cost.LAUNCH + max(seconds, memory) + 0.1 * min(seconds, memory), features)


def _steps(problem: Problem, tiling: Tiling) -> tuple[float, float]:
    """Of the average tile, and of the longest."""
    attention, keys = problem.attention, problem.sizes[2]
    most = ceil_div(keys, tiling.block_n)
    edges = (tiling.block_m + tiling.block_n) / 2 * attention.is_banded
    mean = min((attention.density * keys + edges) / tiling.block_n, most) if attention.is_banded else most
    return mean, min(2 * mean, most)


def _softmax_cost(problem: Problem) -> float:
    """Instructions for each score."""
    score = problem.attention.score
    return 5.5 if problem.attention.scale else 6.5 + cost.instructions(score) + 4 * len(loads(score))


def _pipelined(problem: Problem, target: Target, tiling: Tiling) -> tuple[float, dict[str, float]]:
    rate, threads, area = cost.instruction_rate(target), tiling.threads, tiling.block_m * tiling.block_n
    (depth, columns), feeds = pipeline.padded(problem, tiling), pipeline.feeds(problem, target, tiling)
    fetching = sum(feed.rows * feed.depth / feed.width * (5 if feed.direct else 9) for feed in feeds[1:])
    issued = area * _softmax_cost(problem) + tiling.block_m * (columns + 24 * tiling.lanes) + fetching + 30 * threads
    if tiling.instruction == "fma":
        rows, keys, own = tiling.tile_m, tiling.block_n // tiling.lanes, columns // tiling.lanes
        reading = 2.2 * threads * ((rows + keys) * depth + (rows + own) * tiling.block_n)
        issued += 1.5 * max(area * (depth + columns) + reading / 6, reading)
    else:
        reading = tiling.block_m / tiling.tile_m * tiling.block_n * (depth + columns) * 2
        issued = 0.9 * issued + max(area * (depth + columns) / _mma_speedup(problem, target), reading)
    needs = pipeline.registers(problem, target, tiling), pipeline.shared_bytes(problem, target, tiling)
    per_core = ceil_div(tiling.tiles(problem), target.cores)
    resident = min(cost.resident_blocks(target, threads, *needs), per_core)
    warps = resident * threads / 32
    busy = min(warps / 4, 1) / (1 + 0.9 / max(warps / 4, 1))
    waiting = (1.5 * cost.BARRIER + cost.LATENCY * (tiling.stages == 1)) / resident
    mean, longest = _steps(problem, tiling)
    step = issued / rate / busy + waiting
    seconds = max(per_core * mean, longest * resident**0.5) * step + 4 * cost.LATENCY * per_core / resident
    return seconds * (1 + 0.2 * (needs[0] > 248)), {"registers": needs[0], "shared_kb": needs[1] / 1024, "warps": warps}


def _mma_speedup(problem: Problem, target: Target) -> float:
    instruction = problem.matrix_instruction("mma", target)
    return instruction.speedup_on(target) if instruction else 1.0


def _wgmma(problem: Problem, target: Target, tiling: Tiling) -> tuple[float, dict[str, float]]:
    cycle, shapes = 128 / cost.instruction_rate(target), hopper.shapes(problem, tiling)
    (count, paired), (mean, longest) = hopper.blocks(problem, target, tiling), _steps(problem, tiling)
    groups, columns = tiling.block_m // tiling.tile_m * ceil_div(count, target.cores), shapes[2][1]
    # Cycles of one group's step: on the tensor cores, and in the softmax, where an exponential takes eight slots.
    multiplying = max(tiling.block_n, 32 + tiling.block_n * 0.75) * (rounded_up(problem.sizes[3], 16) + columns) / 32
    weighing = 0.75 * tiling.block_n * max(_softmax_cost(problem) + 2, 8) + columns / 2 + 50
    step = max(groups * (max(multiplying, weighing) + 0.7 * min(multiplying, weighing)), multiplying + weighing + 230)
    rounds = ceil_div(tiling.tiles(problem), count * (1 + paired)) * (1 + paired)
    seconds = ((rounds * mean if rounds > 1 else longest) * step + rounds * (1100 + 4 * groups * columns)) * cycle
    seconds *= 1 + 0.02 * (tiling.stages == 2) + 0.03 * (rounds > 1 == hopper.query_slots(problem, target, tiling))
    copied = sum(element_count(matrix) for matrix, *sides in shapes if boxes(matrix, *sides) is None)
    extra = 2.2 * cost.LAUNCH + cost.memory_seconds(target, 8 * copied) if copied else 0.0
    features = {"warps": 4.0 * groups, "waves": rounds, "step_us": 1e6 * step * cycle, "extra_us": 1e6 * extra}
    return seconds + extra + 4 * cost.LATENCY, features
