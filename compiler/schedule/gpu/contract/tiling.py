"""The knobs of a contraction, and what follows from them: threads, shared layouts and how each tile is fetched."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from compiler.ir import arith, intrinsics
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr
from compiler.ir.index import as_index
from compiler.ir.tensor_cores import WARP, MatrixInstruction
from compiler.schedule.gpu.contract.matrix import Matrix, Problem
from compiler.schedule.gpu.walk import Extent, Tiled, Walk, extents, span
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


class Tiling(NamedTuple):
    instruction: str  # "fma", "mma" or "wgmma"
    block_m: int
    block_n: int
    block_k: int
    tile_m: int  # what one thread (fma), warp (mma) or group of four warps (wgmma) sums
    tile_n: int
    slices: int  # teams within a block that each take part of `block_k`
    split: int  # blocks that each take part of k
    stages: int  # tiles in shared memory at once
    transposed: str  # the operands ("a", "b") that lie along k in memory but along their rows once shared
    repacked: str  # the operands that a first launch copies into an aligned and padded workspace
    asynchronous: bool = True  # fma: single elements too are copied without passing through registers
    gathered: str = ""  # wgmma: the operands that threads copy, since the copy engine cannot address them
    resident: int = 0  # wgmma: the persistent blocks on each core
    tensor_store: bool = False  # wgmma: the copy engine writes the output
    teams: int = 1  # wgmma: sets of groups that take the block's tiles in turn

    @property
    def threads(self) -> int:
        """Of an fma or mma block."""
        tiles = self.block_m // self.tile_m * (self.block_n // self.tile_n) * self.slices
        return tiles if self.instruction == "fma" else WARP * tiles

    def matrix_instruction(self, problem: Problem, target: Target) -> MatrixInstruction:
        found = problem.matrix_instruction(self.instruction, target)
        assert found is not None, "the space offers only the instructions that there are"
        return found

    def operand_types(self, problem: Problem, target: Target) -> tuple[DType, DType]:
        """What the operands' tiles hold."""
        if self.instruction == "fma":
            return problem.contraction.dtype, problem.contraction.dtype
        instruction = self.matrix_instruction(problem, target)
        return instruction.operand, instruction.right

    def view(self, problem: Problem) -> Problem:
        return problem if self.instruction == "fma" else problem.on_tensor_cores

    def steps(self, problem: Problem) -> int:
        return ceil_div(problem.sizes[3], self.block_k * self.split)

    def steps_used(self, problem: Problem) -> Expr:
        """Of each part, at the run-time sizes. It takes those that fill a ring in any case."""
        found, size = problem.contraction, self.block_k * self.split
        least = 1 if self.instruction == "wgmma" else min(max(self.stages - 1, 1), self.steps(problem))
        return arith.maximum((span(found.k, found.kernel.limits) + size - 1) // size, least)

    def dense_rows(self, problem: Problem) -> InUse | None:
        """The rows that fill the tiles with no gaps. The copy engine takes only rows that are neighbours."""
        by_threads = self.instruction != "wgmma" or ("a" in self.gathered and not self.tensor_store)
        return problem.rows_in_use if by_threads and "a" not in self.repacked else None

    def walk(self, problem: Problem) -> Walk:
        found, limits = problem.contraction, problem.contraction.kernel.limits
        groups = (found.batch, 1), (found.m, self.block_m), (found.n, self.block_n)
        nests = [Tiled(extents(axes, limits), size) for axes, size in groups]
        if rows := self.dense_rows(problem):
            nests[1] = Tiled([Extent(problem.sizes[1], as_index(rows.count))], self.block_m)
        return Walk(limits, Tiled([Extent.whole(self.split)]), *nests)

    def band(self, problem: Problem) -> int:
        """Tiles go down so far before they go across: blocks that run together then share more of both operands."""
        down, across = ceil_div(problem.sizes[1], self.block_m), ceil_div(problem.sizes[2], self.block_n)
        return gcd(down, 8) if across > 8 and not problem.contraction.kernel.limits else 1

    def tiles(self, problem: Problem) -> int:
        batch, m, n, _ = problem.sizes
        return batch * ceil_div(m, self.block_m) * ceil_div(n, self.block_n) * self.split


@dataclass(frozen=True)
class Feed:
    """How one operand's tile of `rows` by `depth` gets into shared memory, and how it lies there."""

    rows: int
    depth: int
    dtype: DType
    packed: bool  # it is read from a dense copy
    along_k: bool  # in memory
    k_major: bool  # in shared memory
    width: int  # elements that a thread fetches at once
    direct: bool  # copied asynchronously, without passing through registers
    pitch: int
    size: int
    swizzled: bool = False  # in place of padding, a line's units of 16 bytes are permuted by its number

    def offset(self, row: Expr, k: Expr) -> Expr:
        if self.swizzled:
            unit = 16 // self.dtype.bytes
            units = self.pitch // unit
            k = ((k // unit) ^ (row // (8 // units) % units)) * unit + k % unit
        return row * self.pitch + k if self.k_major else k * self.pitch + row


def fragment_depth(instruction: MatrixInstruction) -> int:
    """Elements along k in a fragment that one `ldmatrix` fills, which is 32 bytes deep."""
    return 256 // instruction.operand.bits


def feeds(problem: Problem, target: Target, tiling: Tiling) -> tuple[Feed, Feed]:
    narrowest = 32 if not intrinsics.COPY_ASYNC.runs_on(target) else 4 if tiling.asynchronous else 16
    (a, b), common = tiling.operand_types(problem, target), (tiling.block_k, tiling.instruction != "fma", narrowest)
    return (
        _feed(problem.a, tiling.block_m, "a" in tiling.repacked, "a" in tiling.transposed, a, *common),
        _feed(problem.b, tiling.block_n, "b" in tiling.repacked, "b" in tiling.transposed, b, *common),
    )


def lies_along_k(matrix: Matrix, tensor_cores: bool) -> bool:
    """A constant is packed as the main loop likes it. A copy made at run time keeps its source's direction."""
    return tensor_cores if matrix.constant else matrix.along_k


def packed_type(matrix: Matrix, dtype: DType) -> DType:
    """Of a dense copy for tiles of `dtype`. Weights stay as narrow as they are, and are widened as they are fetched."""
    stored = matrix.stored.dtype
    return stored if matrix.constant and stored.bits < dtype.bits else dtype


@lru_cache(maxsize=4096)
def _feed(
    matrix: Matrix,
    rows: int,
    repacked: bool,
    transposed: bool,
    dtype: DType,
    depth: int,
    tensor_cores: bool,
    narrowest: int,
) -> Feed:
    """`narrowest` is the fewest bytes to copy asynchronously, which is possible for 4, 8 and 16."""
    is_packed, along_k = repacked or matrix.constant, lies_along_k(matrix, tensor_cores)
    k_major = along_k and not transposed
    most = 16 // dtype.bytes if tensor_cores else min(16 // dtype.bytes, 4)
    width = gcd(most, most if is_packed else matrix.vector, depth if along_k else rows)
    copied = packed_type(matrix, dtype) is dtype if is_packed else matrix.plain and matrix.stored.dtype is dtype
    direct = copied and width * dtype.bytes >= narrowest and (k_major == along_k or width == 1)
    if tensor_cores and dtype.bytes < 4 and not direct:
        width = most
    # Lines are padded so that those which a warp reads or writes together start in different banks.
    if tensor_cores:
        pitch = depth + 16 // dtype.bytes if k_major else rows + 8
    else:
        pitch = depth + 4 * (depth % 8 == 0) if k_major else rows + 4 * along_k
    size = pitch * (rows if k_major else depth)
    return Feed(rows, depth, dtype, is_packed, along_k, k_major, width, direct, pitch, size + -size % 8)


class Footprint(NamedTuple):
    shared: int  # bytes
    staged: bool  # the sums pass through shared memory, to be added across slices and stored in whole lines
    registers: int


def fetches_early(outputs: int, loads: int) -> bool:
    """Whether a thread can hold what its epilogue loads throughout the main loop."""
    return outputs <= 32 and outputs * loads <= 96


def staging_pitch(tiling: Tiling) -> int:
    return tiling.block_n + (4 if tiling.instruction == "fma" else 8)


def footprint(problem: Problem, target: Target, tiling: Tiling, a: Feed, b: Feed) -> Footprint:
    """Of an fma or mma block."""
    words, threads = max(problem.contraction.dtype.bytes // 4, 1), tiling.threads
    pipeline = tiling.stages * (a.size + b.size) * a.dtype.bytes
    staging = tiling.slices * tiling.block_m * staging_pitch(tiling) * problem.contraction.dtype.bytes
    if tiling.instruction == "fma":
        wanted = problem.out_vector < 4 or b.k_major
        fragments = tiling.tile_m * (5 if a.k_major else 2) + tiling.tile_n * (5 if b.k_major else 2)
        registers = words * (tiling.tile_m * tiling.tile_n + fragments) + 22
    else:
        wanted = problem.out_vector != 4 or problem.out_bytes < 2
        registers = tiling.tile_m * tiling.tile_n // WARP + (tiling.tile_m + tiling.tile_n) // 2 + 28
    for feed in (a, b):
        chunks = ceil_div(feed.rows * feed.depth, feed.width * threads)
        registers += chunks + (0 if feed.direct else chunks * ceil_div(feed.width * feed.dtype.bytes, 4))
    outputs = ceil_div(tiling.block_m * tiling.block_n, threads)
    if tiling.split == 1 and fetches_early(outputs, problem.extras):
        registers += outputs * problem.extras // 2
    staged = tiling.slices > 1 or (wanted and staging <= max(pipeline, target.shared_bytes // 2))
    return Footprint(max(pipeline, staging * staged), staged, registers + -registers % 8)
