"""Attention as three matrices, the knobs that tile it, and the keys that one tile of queries goes through."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from compiler.graph.links import is_product
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import Expr, Var
from compiler.ir.index import volume
from compiler.ir.rewrite import loads
from compiler.ir.tensor_cores import WARP, WARP_GROUP, MatrixInstruction, find_instruction
from compiler.schedule.attention import Attention
from compiler.schedule.contraction import Operand, recognise
from compiler.schedule.gpu.access import at_flat
from compiler.schedule.gpu.contract.matrix import Matrix
from compiler.schedule.gpu.walk import Tiled, Walk, extents
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_UNIT = (Var("unit", 1, uid=1),)


@dataclass(frozen=True, eq=False)
class Problem:
    """The rows of `q`, `k` and `v` are the queries, the keys and the columns. `sharing` batches use one `k` and `v`."""

    attention: Attention
    q: Matrix
    k: Matrix
    v: Matrix
    sharing: int

    @cached_property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.attention.sizes

    @cached_property
    def operand_type(self) -> DType:
        """The narrow float that both products take, as the softmax's weights too, or else float32."""
        second = recognise(next(filter(is_product, reversed(self.attention.chain.parts))))
        operands = [self.q, self.k, self.v, *((second.a, second.b) if second else ())]
        first, *others = {one.stored.dtype for one in operands}
        return first if second is not None and first.is_narrow_float and not others else FLOAT32

    def matrix_instruction(self, kind: str, target: Target) -> MatrixInstruction | None:
        dtype = self.operand_type
        return find_instruction(kind, dtype, FLOAT32, target) if dtype.is_narrow_float else None

    def at(self, value: Expr, batch: Expr, row: Expr, **others: Expr) -> Expr:
        """`value` at a flat position in the batch, in the queries, and in the `keys` or the `columns`."""
        groups = [getattr(self.attention, name) for name in ("batch", "queries", *others)]
        return at_flat(value, groups, [batch, row, *others.values()])


@lru_cache(maxsize=64)
def analyse(attention: Attention, along_one_axis: bool) -> Problem:
    """A tile's queries run over several axes, such as the heads that share keys, unless it must follow a band."""
    tiled = attention.along_last() if along_one_axis or attention.is_banded else attention
    q = _matrix(attention.q, tiled.batch, tiled.queries, tiled.depth)
    k = _matrix(attention.k, attention.batch, tiled.keys, tiled.depth)
    v = _matrix(attention.v, attention.batch, tiled.columns, tiled.keys)
    return Problem(tiled, q, k, v, volume(tiled.batch) // volume(attention.batch))


def _matrix(operand: Operand, batch: tuple[Var, ...], rows: tuple[Var, ...], k: tuple[Var, ...]) -> Matrix:
    if loads(operand.mask):
        return Matrix(batch, rows or _UNIT, k, operand.narrow)
    return Matrix(batch, rows or _UNIT, k, operand.stored, operand.mask)


class Tiling(NamedTuple):
    instruction: str  # "fma", "mma" or "wgmma"
    block_m: int  # queries
    block_n: int  # keys at a step
    tile_m: int  # the queries of one thread (fma), warp (mma) or group of four warps (wgmma)
    stages: int  # tiles of keys and of values in shared memory at once
    lanes: int = 4  # threads that share a query
    resident: int = 0  # wgmma: the persistent blocks on each core

    @property
    def threads(self) -> int:
        teams = self.block_m // self.tile_m
        return {"fma": teams * self.lanes, "mma": teams * WARP, "wgmma": (teams + 1) * WARP_GROUP}[self.instruction]

    def down(self, problem: Problem) -> int:
        """The tiles in one batch."""
        return ceil_div(problem.sizes[1], self.block_m)

    def walk(self, problem: Problem, whole_batches: bool = False) -> Walk:
        attention, limits = problem.attention, dict(problem.attention.limits)
        batch, queries = (extents(axes, limits) for axes in (attention.batch, attention.queries))
        return Walk(limits, Tiled(batch), *[] if whole_batches else [Tiled(queries, self.block_m)])

    def tiles(self, problem: Problem) -> int:
        return problem.sizes[0] * self.down(problem)


def rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


class Tile:
    """`block_m` queries from `row` on, and the `steps` tiles of keys from `first_step` on that any of them sees.

    There is at least one step, so that a row which sees nothing ends as any fully masked one does.
    """

    def __init__(self, problem: Problem, tiling: Tiling, batch: Expr, number: Expr) -> None:
        self.problem, self.batch, self.row, self.width = problem, batch, number * tiling.block_m, tiling.block_n
        self.shared_batch = batch // problem.sharing
        self.most_steps = ceil_div(problem.sizes[2], self.width)
        first, stop = self.band(self.row)[0], self.band(self.row + tiling.block_m - 1)[1]
        last_step = arith.maximum(stop - 1, 0) // self.width
        self.first_step = arith.minimum(first // self.width, last_step)
        self.steps = arith.maximum(last_step + 1 - self.first_step, 1)

    def query(self, row: Expr) -> Expr:
        """Rows past the last query repeat it."""
        return arith.minimum(row, self.problem.sizes[1] - 1)

    def band(self, row: Expr) -> tuple[Expr, Expr]:
        """The first key that a row sees, and their end."""
        attention, query = self.problem.attention, self.query(row)
        return self.problem.at(attention.first, self.batch, query), self.problem.at(attention.stop, self.batch, query)

    def key(self, step: Expr) -> Expr:
        return arith.minimum(self.first_step + step, self.most_steps - 1) * self.width
