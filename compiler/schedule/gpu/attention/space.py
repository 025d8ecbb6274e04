"""The tilings worth trying for attention."""

from collections.abc import Iterator
from itertools import product

from compiler.schedule.attention import Attention
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.attention import hopper, pipeline
from compiler.schedule.gpu.attention.tiling import Problem, Tiling, analyse
from compiler.schedule.gpu.contract.engine import registers_of
from compiler.targets import Target


def tilings(attention: Attention, target: Target) -> Iterator[Tiling]:
    problem = analyse(attention, False)
    has_mma, has_wgmma = (problem.matrix_instruction(kind, target) for kind in ("mma", "wgmma"))
    if has_wgmma:
        yield from _wgmma(analyse(attention, True), target)
    on_tensor_cores = _fitting(problem, target, _mma(problem)) if has_mma else []
    yield from on_tensor_cores or _fitting(problem, target, _fma(problem, target))


def _sides(size: int, sides: tuple[int, ...]) -> list[int]:
    return [side for side in sides if side < 2 * size or side == sides[0]]


def _fitting(problem: Problem, target: Target, offered: Iterator[Tiling]) -> list[Tiling]:
    return [
        tiling
        for tiling in offered
        if tiling.threads <= cost.most_threads(target)
        and tiling.stages <= -(-problem.sizes[2] // tiling.block_n)
        and pipeline.shared_bytes(problem, target, tiling) <= target.shared_bytes
        and pipeline.registers(problem, target, tiling) <= min(272, target.registers_per_core // tiling.threads)
    ]


def _fma(problem: Problem, target: Target) -> Iterator[Tiling]:
    _, queries, keys, _, _ = problem.sizes
    shapes = product(_sides(queries, (8, 16, 32, 64, 128)), _sides(keys, (8, 16, 32, 64, 128)))
    for (block_m, block_n), rows, lanes, stages in product(shapes, (1, 2, 4, 8), (8, 16), (1, 2)):
        tiling = Tiling("fma", block_m, block_n, rows, stages, lanes)
        if 32 <= tiling.threads <= 256 and lanes <= block_n <= 8 * lanes and block_m <= 4 * block_n:
            yield tiling


def _mma(problem: Problem) -> Iterator[Tiling]:
    _, queries, keys, _, _ = problem.sizes
    shapes = product(_sides(queries, (16, 32, 64, 128)), _sides(keys, (16, 32, 64, 128)))
    for (block_m, block_n), rows, stages in product(shapes, (16, 32), (1, 2)):
        if rows == 16 or block_m >= 64:
            yield Tiling("mma", block_m, block_n, rows, stages)


def _wgmma(problem: Problem, target: Target) -> Iterator[Tiling]:
    _, queries, keys, _, _ = problem.sizes
    # A tile that lies along the keys in memory must be whole lines.
    widths = (64, 96, 128, 160, 192) if problem.k.along_k and not problem.v.along_k else (64, 128, 192)
    shapes = product(_sides(queries, (64, 128, 192, 256)), _sides(keys, widths)) if queries >= 16 else ()
    for (block_m, block_n), resident, stages in product(shapes, (1, 2, 3), (2, 3, 4)):
        tiling = Tiling("wgmma", block_m, block_n, 64, stages, resident=resident)
        groups, columns = block_m // 64, hopper.shapes(problem, tiling)[2][1]
        needed = block_n * 3 // 4 + columns // 2 + 30 + (0 if problem.attention.scale else block_n // 4)
        is_useful = tiling.tiles(problem) > target.cores * (resident - 1) and tiling.threads <= cost.most_threads(
            target
        )
        registers = registers_of(groups, resident)
        fits = needed <= registers.multiplying and registers.allow(max(block_n, columns))
        if is_useful and fits and hopper.query_slots(problem, target, tiling):
            yield tiling
