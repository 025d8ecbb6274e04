"""The tilings worth trying for a contraction. Tiles come from the hardware, and tails are masked."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from compiler.ir import intrinsics
from compiler.ir.tensor_cores import MatrixInstruction
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.contract.boxes import LINE, SHORT_LINE, output_boxes
from compiler.schedule.gpu.contract.groups import OVERHEAD, Groups
from compiler.schedule.gpu.contract.im2col import addressed
from compiler.schedule.gpu.contract.matrix import Matrix, Problem, element_count
from compiler.schedule.gpu.contract.tiling import Tiling, fragment_depth, lies_along_k
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_THREAD_TILES = {4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16)}
_WARP_TILES = {256: (16, 16), 512: (16, 32), 1024: (32, 32), 2048: (32, 64), 4096: (64, 64)}
# Of wgmma: a tile's rows, those of one group, and the teams.
_GROUPINGS = (
    *((rows, 64, 1) for rows in (64, 128, 192)),
    *((rows, 128, 1) for rows in (128, 256)),
    *((rows, height, 2) for rows, height in ((64, 64), (128, 64), (128, 128))),
    *((rows, rows, 3) for rows in (64, 128)),
)
_MOST_REPACKED = 1 << 28  # elements
_MOST_PARTIAL = 1 << 24  # sums of a split at the capacity, which small sizes ask for and do not fill


def tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    offers = (("mma", _mma), ("wgmma", _wgmma)) if problem.twin is None else (("wgmma", _wgmma),)
    found = [(offer, problem.matrix_instruction(kind, target)) for kind, offer in offers]
    for offer, instruction in found:
        if instruction is not None:
            yield from offer(problem.on_tensor_cores, target, instruction)
    # Plain arithmetic can compete only with an instruction that must round its operands first, or transpose its bytes.
    if problem.twin is None and all(one is None or one.operand.bits != 16 for _, one in found):
        yield from _fma(problem, target)


def _blocks(problem: Problem, target: Target, sides: Sequence[int], area: int) -> list[tuple[int, int, int]]:
    """Block shapes with how many each needs at small sizes, but for those far too large, too small or too thin."""
    _, m, n, _ = problem.sizes
    down, across = ([side for side in sides if side < 2 * size] or [sides[0]] for size in (m, n))
    shapes = [
        (rows, columns, _few_blocks(problem, rows, columns))
        for rows, columns in product(down, across)
        if rows * columns <= area and rows >= min(columns // 4, down[-1]) and columns >= min(rows // 4, across[-1])
    ]
    fewest = min(count for _, _, count in shapes)
    return [shape for shape in shapes if shape[2] <= max(8 * target.cores, 8 * fewest)]


def _few_blocks(problem: Problem, rows: int, columns: int) -> int:
    batch, m, n = problem.small_sizes
    return batch * ceil_div(m, rows) * ceil_div(n, columns)


def _splits(problem: Problem, target: Target, blocks: int, depth: int, waves: Sequence[int] = (1, 2)) -> list[int]:
    """No split, and those that just fill the cores. Every part gets some of k."""
    steps = ceil_div(problem.sizes[3], depth)
    room = _MOST_PARTIAL // prod(problem.sizes[:3]) if problem.contraction.kernel.limits else 64
    wanted = [min(target.cores * wave // blocks, steps // 2, 64, room) for wave in waves]
    return sorted({1, *[ceil_div(steps, ceil_div(steps, parts)) for parts in wanted if parts > 1]})


def _stages(problem: Problem, depth: int, split: int, wanted: Sequence[int]) -> list[int]:
    steps = ceil_div(problem.sizes[3], depth * split)
    return [1] if steps == 1 else sorted({min(stages, steps + 1) for stages in wanted})


def _repackings(problem: Problem, full: int) -> list[str]:
    """A copy pays for an operand that is awkward to fetch and fetched many times."""

    def awkward(matrix: Matrix, reuse: int) -> bool:
        slow = matrix.vector < full or not matrix.plain
        return slow and not matrix.constant and reuse >= 256 // full and element_count(matrix) <= _MOST_REPACKED

    names = "a" * awkward(problem.a, problem.sizes[2]) + "b" * awkward(problem.b, problem.sizes[1])
    return sorted({"", names})


def _fma(problem: Problem, target: Target) -> Iterator[Tiling]:
    along = "".join(name for name, matrix in zip("ab", (problem.a, problem.b)) if lies_along_k(matrix, False))
    copies_async = intrinsics.COPY_ASYNC.runs_on(target)
    depths, routes = _fma_depths(problem), _fma_routes(problem, target)
    for (rows, columns, blocks), tile, slices in _fma_shapes(problem, target):
        for depth in depths:
            work = depth // slices * tile[0] * tile[1]
            if depth % slices or work > 2048 or (work < 256 and depth < depths[-1]):
                continue
            # Lines along k are read four at a time. Two operands that both lie so clash in the register banks.
            layouts = {"b" if along == "ab" else "", along} if depth % (4 * slices) == 0 else {along}
            splits = _splits(problem, target, blocks, depth)
            for split, transposed, (repacked, asynchronous) in product(splits, sorted(layouts), routes):
                deep = copies_async and asynchronous and transposed != "ab"
                for stages in _stages(problem, depth, split, (2, 4) if deep else (2,)):
                    shape = (rows, columns, depth, *tile, slices, split)
                    yield Tiling("fma", *shape, stages, transposed, repacked, asynchronous)


def _fma_depths(problem: Problem) -> list[int]:
    """Powers of two, and for a convolution whole windows, so that each thread keeps to the same taps."""
    k = problem.sizes[3]
    depths = {depth for depth in (8, 16, 32, 64) if depth < 2 * k or depth == 8}
    for matrix in (problem.a, problem.b):
        if not matrix.constant and matrix.periods and matrix.periods[-1] % 8:
            whole = {period * times for period in matrix.periods for times in (1, 4, 8)}
            depths = (depths - {8, 64}) | {size for size in whole if 16 < size <= min(k, 72)} or depths
    return sorted(depths)


def _fma_routes(problem: Problem, target: Target) -> list[tuple[str, bool]]:
    """Which operands to repack, and whether to copy single elements asynchronously."""
    full = min(16 // problem.contraction.dtype.bytes, 4)
    repackings = _repackings(problem, full) if min(problem.sizes[1:3]) >= 256 else [""]
    narrow = any(matrix.plain and not matrix.constant and matrix.vector < full for matrix in (problem.a, problem.b))
    has_choice = narrow and intrinsics.COPY_ASYNC.runs_on(target)
    return [(repacked, True) for repacked in repackings] + [("", False)] * has_choice


def _fma_shapes(problem: Problem, target: Target) -> Iterator[tuple[tuple[int, int, int], tuple[int, int], int]]:
    """Blocks, each with a thread's tile and the number of slices."""
    cuda = target.kind == "cuda"
    most = 32 if problem.contraction.dtype.bytes > 4 else 128 if cuda else 64
    sides = (8, 16, 32, 64, 128, 256)[min(problem.sizes[1:3]) > 8 :]
    sizes = cost.block_sizes(target, (16, 32, 64, 128, 256))
    for block, threads, slices in product(_blocks(problem, target, sides, 128 * 256), sizes, (1, 2, 4)):
        rows, columns, blocks = block
        outputs, area = rows * columns, rows * columns * slices // threads
        fewest = min(outputs // 16, 128 if cuda and outputs > 4096 else 64, sizes[-1])
        if area not in _THREAD_TILES or not min(16, outputs // 64) <= area <= most:
            continue
        if threads < max(fewest, 32 * (outputs > 64)):
            continue
        if slices > 1 and (blocks > 3 * target.cores or area > 64 or threads < 64):
            continue
        short, long = _THREAD_TILES[area]
        tile = (long, short) if rows > columns and area > 8 else (short, long)
        if tile[0] <= rows and tile[1] <= columns:
            yield block, tile, slices


def _mma(problem: Problem, target: Target, instruction: MatrixInstruction) -> Iterator[Tiling]:
    unit = fragment_depth(instruction)
    stage_counts = (3, 5) if intrinsics.COPY_ASYNC.runs_on(target) else (2,)
    shapes = _blocks(problem, target, (16, 32, 64, 128, 256), 128 * 256)
    depths = [unit * n for n in (1, 2, 4, 8) if unit * n < 2 * problem.sizes[3] or n == 1][-3:]
    repackings = _repackings(problem, unit // 2)
    for (rows, columns, blocks), warps, slices in product(shapes, (1, 2, 4, 8), (1, 2, 4)):
        area = rows * columns * slices // warps
        too_many = warps * instruction.threads > cost.most_threads(target)
        if area not in _WARP_TILES or warps < min(rows * columns // 256, 4) or too_many:
            continue
        short, long = _WARP_TILES[area]
        tile = (long, short) if rows > columns else (short, long)
        if tile[0] > rows or tile[1] > columns or (slices > 1 and (blocks > 2 * target.cores or area > 1024)):
            continue
        for depth in (depth for depth in depths if depth >= unit * slices):
            for split, repacked in product(_splits(problem, target, blocks, depth), repackings):
                for stages in _stages(problem, depth, split, stage_counts):
                    yield Tiling("mma", rows, columns, depth, *tile, slices, split, stages, "", repacked)


def _wgmma(problem: Problem, target: Target, instruction: MatrixInstruction) -> Iterator[Tiling]:
    batch, m, n, _ = problem.sizes
    sink, widths = output_boxes(problem), (16, 32, 64, 96, 128, 160, 192, 224, 256)
    for depth, (rows, height, teams), width in product(_line_depths(problem, instruction), _GROUPINGS, widths):
        columns = width // problem.products
        blocks = batch * ceil_div(m, rows) * ceil_div(n, columns)
        few = _few_blocks(problem, rows, columns)
        if rows >= max(2 * m, 128) or columns >= max(2 * n, 32) or (width < 64 and few > 4 * target.cores):
            continue
        if columns % depth and not lies_along_k(problem.b, True):
            continue
        is_plain = (height, teams) == (64, 1)
        if not is_plain and (width < 64 or blocks <= target.cores * (teams - 1) or blocks < target.cores // 2):
            continue
        splits = _splits(problem, target, few, depth, (1,)) if is_plain and problem.twin is None else [1]
        for (repacked, gathered), split, resident in product(_routes(problem, rows, columns, depth), splits, (1, 2)):
            if (resident > 1 and (blocks <= target.cores or teams > 1)) or (gathered and not is_plain):
                continue
            by_engine = sink is not None and split == 1 and columns % sink.tensor_map.box[0] == 0
            by_engine &= not ("a" in gathered and problem.rows_in_use and addressed(problem.a, rows, depth))
            for tensor_store in (False, True)[: 1 + by_engine]:
                shape = (rows, columns, depth, height, columns, 1, split)
                yield from _staged(
                    problem,
                    target,
                    Tiling("wgmma", *shape, 2, "", repacked, True, gathered, resident, tensor_store, teams),
                )


def _line_depths(problem: Problem, instruction: MatrixInstruction) -> list[int]:
    """A tile is one line deep. Bytes take short lines where long ones would be half empty, or would span taps."""
    if instruction.operand.bits > 8:
        return [LINE // instruction.operand.bytes]
    is_ragged = any(0 < matrix.merged.k[-1].extent % LINE <= SHORT_LINE for matrix in (problem.a, problem.b))
    return [LINE] * (problem.sizes[3] > SHORT_LINE) + [SHORT_LINE] * (is_ragged or problem.sizes[3] <= SHORT_LINE)


def _staged(problem: Problem, target: Target, tiling: Tiling) -> Iterator[Tiling]:
    """A wgmma tiling with some depths of its ring, if its registers and threads fit."""
    groups, resident = Groups(problem, tiling), tiling.resident
    if groups.sums + OVERHEAD > groups.registers or groups.threads > cost.most_threads(target):
        return
    room = min(target.shared_bytes, target.shared_bytes_per_core // resident - 1024)
    turns = tiling.steps(problem) * ceil_div(tiling.tiles(problem), target.cores * resident)
    each = Groups(problem, tiling._replace(stages=3)).shared_bytes - groups.shared_bytes
    most = 2 + (room - groups.shared_bytes) // each
    wanted = (4, 8, 12) if (tiling.tile_m, tiling.teams) == (64, 1) else (6,)
    depths = {min(stages, max(turns, 2), most) for stages in wanted if most >= 2}
    if problem.contraction.dtype.is_integer and groups.steady_blocks(target):  # a ring of whole tiles keeps the weights
        steps = tiling.steps(problem)
        depths |= {stages for stages in [max(6 // steps, 1) * steps] if 2 < stages <= min(most, 12)}
    for stages in sorted(depths):
        yield tiling._replace(stages=stages)


def _routes(problem: Problem, rows: int, columns: int, depth: int) -> list[tuple[str, str]]:
    """Which operands to repack and which to gather, of those that are not whole arrays to the copy engine.

    Gathering also closes the gaps between rows in use.
    """
    routes = [("", "")]
    for name, matrix, side in (("a", problem.a, rows), ("b", problem.b, columns)):
        direct = addressed(matrix, side, depth)
        is_awkward = direct is None or direct.tensor_map.walks or direct.tensor_map.offset
        if not matrix.constant and (is_awkward or (name == "a" and problem.rows_in_use)):
            ways = [(name, "")] * (bool(is_awkward) and element_count(matrix) <= _MOST_REPACKED)
            ways += [("", name)] * (matrix.plain and matrix.along_k and matrix.vector * matrix.stored.dtype.bytes == 16)
            ways += [("", "")] * (direct is not None)
            routes = [(route[0] + way[0], route[1] + way[1]) for route in routes for way in ways]
    return routes
