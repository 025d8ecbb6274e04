"""A product of few rows with constant weights, and how its columns and its depth are divided among warps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from compiler.graph import gated
from compiler.graph.traits import FEW_ROWS
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Expr, Var
from compiler.ir.index import bind, flatten, unflatten, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.rewrite import buffers_in, largest_load, loads, substitute
from compiler.ir.tensor_cores import WARP, MatrixInstruction, find_instruction
from compiler.ir.unfused import parts_of
from compiler.schedule.contraction import Contraction, is_enlarged, operand, recognise
from compiler.schedule.gpu import accumulation, cost, row
from compiler.schedule.gpu.access import step_of
from compiler.schedule.gpu.stream.coding import Coding, coding_of
from compiler.schedule.gpu.walk import span
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

# In one step a warp takes a tile of 8 columns, each with 4 threads that hold 16 bytes of it: a tensor core's fragment.
COLUMNS, QUAD, BYTES, WORDS = 8, 4, 16, 4
_LEAST_WEIGHTS = 1 << 12


@dataclass(frozen=True, eq=False)
class Problem:
    """The products' operands and writes are in terms of three flat axes: `m`, `n` and `k`."""

    norm: Kernel | None  # it makes `a`
    m: Var
    n: Var
    k: Var
    a: Expr
    weights: tuple[Expr, ...]
    results: tuple[Var, ...]
    writes: tuple[Write, ...]
    rows_used: Expr  # at the run-time sizes
    codings: tuple[Coding, ...]  # one for each product, or none

    @property
    def is_packed(self) -> bool:
        """Weights are read as they lie if other sizes' kernels share them, or if packing would enlarge them."""
        return not any(buffer.shared for buffer in buffers_in(*self.weights)) and not any(
            map(is_enlarged, self.weights)
        )

    @property
    def vector(self) -> int:
        """The weights in 16 bytes."""
        return 8 * BYTES // (self.codings[0].code if self.codings else self.weights[0]).dtype.bits

    @property
    def piece(self) -> int:
        """The weights that are multiplied together: a word of codes, or all 16 bytes of floats."""
        return self.vector // WORDS if self.codings else self.vector

    def pairing(self, lane: Expr) -> Expr:
        """The order in which tensor cores take a piece. Two codes that lie 16 bits apart are decoded together."""
        return lane // 2 + lane % 2 * (self.piece // 2) if self.codings else lane

    @property
    def steps(self) -> int:
        return ceil_div(self.k.extent, QUAD * self.vector)

    @property
    def pitch(self) -> int:
        """Of the rows in shared memory. Odd in quads' runs, so that two rows' quads meet no bank twice."""
        return (self.steps * self.vector // self.run | 1) * QUAD * self.run

    @property
    def run(self) -> int:
        """The neighbours in a row that stay together in shared memory."""
        return BYTES // self.a.dtype.bytes if self.codings else self.vector

    def place(self, row: Expr, k: Expr) -> Expr:
        """In shared memory, where the runs that a quad reads at once lie side by side."""
        step, member, number, lane = unflatten(k, [self.steps, QUAD, self.vector // self.run, self.run])
        permuted = flatten([step, number, member, lane], [self.steps, self.vector // self.run, QUAD, self.run])
        return row * self.pitch + (permuted if self.codings else k)

    def is_transposed(self, target: Target) -> bool:
        """Whether the weights are the instruction's larger operand, which then takes two pieces of a tile at once."""
        return bool(self.codings) and self.m.extent <= QUAD and self.instruction(target) is not None

    def instruction(self, target: Target) -> MatrixInstruction | None:
        halves = self.a.dtype.is_narrow_float and self.a.dtype is self.weights[0].dtype
        return find_instruction("mma", self.a.dtype, FLOAT32, target) if halves else None


@lru_cache(maxsize=256)
def analyse(whole: Kernel | Chain, target: Target) -> Problem | None:
    parts = parts_of(whole)
    norm = with_rough_maths(parts[0], target) if parts[1:] and row.analyse(parts[0]) else None
    first = int(norm is not None)
    kernel = gated.merged(whole.after(first)) if isinstance(whole, Chain) and parts[first + 1 :] else parts[first]
    if kernel is None or kernel.outputs != whole.outputs or any(write.axes for write in kernel.writes):
        return None
    results = tuple(result for reduction in kernel.reductions for result in reduction.results)
    products = [found for one in kernel.reductions if (found := _of_few_rows(replace(kernel, reductions=(one,))))]
    kinds = {(one.m, one.n, one.k, one.a.value, one.b.stored.dtype) for one in products}
    if len(products) != len(results) or len(kinds) != 1 or any(one.b.value.vars & {*results} for one in products):
        return None
    m, n, k = (Var(name, extent, uid=1) for name, extent in zip("mnk", products[0].sizes[1:]))
    first_product, lying = products[0], largest_load(products[0].b.value)
    if lying.buffer.shared:
        order = sorted(first_product.k, key=lambda axis: -step_of(lying.index, axis))
        first_product = replace(first_product, k=tuple(order))
    point = first_product.at(m=m, n=n, k=k)
    a, *weights = (substitute(one.narrow, point) for one in (products[0].a, *(one.b for one in products)))
    writes = with_rough_maths(kernel, target).changed(lambda value: substitute(value, point)).writes
    if norm and not _makes(norm, a, m, k, writes):
        return None
    codings = [coding for one in weights if (coding := coding_of(one, k, a.dtype))]
    if len(codings) < len(weights) or len({(one.code.dtype.bits, one.value.dtype) for one in codings}) > 1:
        codings = []
    values = tuple([one.value for one in codings] or weights)
    return Problem(norm, m, n, k, a, values, results, writes, span(first_product.m, kernel.limits), tuple(codings))


def _of_few_rows(kernel: Kernel) -> Contraction | None:
    if (found := recognise(kernel)) is None or found.batch or found.dtype is not FLOAT32:
        return None
    found = found.swapped() if found.a.constant else found
    # A scale for the whole tensor stays with its codes, so that the rows are still those that a norm makes.
    written = gated.operands(kernel.reductions[0].sources[0])
    if found.b.decoded and written and written[1].vars.isdisjoint(found.m) and written[0].vars.isdisjoint(found.n):
        found = replace(found, a=operand([written[0]]), b=operand([written[1]]))
    _, m, n, k = found.sizes
    is_float = found.a.stored.dtype.is_float and found.b.stored.dtype.is_float
    return found if found.b.constant and is_float and 0 < m <= FEW_ROWS and n * k >= _LEAST_WEIGHTS else None


def _makes(norm: Kernel, a: Expr, m: Var, k: Var, writes: Sequence[Write]) -> bool:
    """Whether the rows that the norm writes are those of the operand, and are needed for nothing else."""
    write, *others = norm.writes
    is_needed = any(load.buffer == write.buffer for load in loads(*[later.value for later in writes]))
    if others or is_needed or (volume(norm.axes), volume(write.axes)) != (m.extent, k.extent):
        return False
    return a is write.buffer[substitute(write.index, {**bind(norm.axes, m), **bind(write.axes, k)})]


@dataclass(frozen=True)
class Plan:
    """A block has `groups` by `slices` warps. A group has `tiles` tiles of each product, and its warps take turns at
    the steps along k, each with `depth` steps of weights on their way. `staged` rows go through shared memory."""

    problem: Problem
    tiles: int
    groups: int
    slices: int
    depth: int
    staged: bool

    @property
    def threads(self) -> int:
        return self.groups * self.slices * WARP

    @property
    def columns(self) -> int:
        return self.groups * self.tiles * COLUMNS

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.n.extent, self.columns)

    @property
    def width(self) -> int:
        """The loads of one thread in one step."""
        return self.tiles * len(self.problem.weights)

    @property
    def rounds(self) -> int:
        return ceil_div(self.problem.steps, self.slices * self.depth)

    @property
    def norm_lanes(self) -> int:
        most = max(self.threads >> (self.problem.m.extent - 1).bit_length(), min(WARP, self.threads))
        return min(most, 1 << (ceil_div(self.problem.k.extent, self.problem.run) - 1).bit_length())

    @property
    def norm_passes(self) -> int:
        """Each takes as many rows as there are teams."""
        return ceil_div(self.problem.m.extent * self.norm_lanes, self.threads) if self.problem.norm else 0

    @property
    def norm_elements(self) -> int:
        """Of one thread."""
        return self.norm_passes * ceil_div(self.problem.k.extent, self.norm_lanes)

    def posts(self, target: Target) -> int:
        """The partial sums of one element."""
        return self.slices * (1 if self.problem.instruction(target) else QUAD)

    def shared_bytes(self, target: Target) -> int:
        problem, rows = self.problem, self.problem.m.extent
        sums = 4 * self.posts(target) * rows * self.columns * len(problem.weights)
        norm = self.norm_passes * accumulation.shared_bytes(problem.norm, self.threads) if problem.norm else 0
        return sums + norm + self.staged * rows * problem.pitch * problem.a.dtype.bytes + 128

    def registers(self, target: Target) -> int:
        problem, rows = self.problem, self.problem.m.extent
        on_cores = problem.instruction(target) is not None
        sums, operand = (4, 4 * ceil_div(rows, 8)) if on_cores else (rows, min(rows, 4) * problem.piece)
        norm = 2 * ceil_div(problem.k.extent, self.norm_lanes) if problem.norm else 0
        main = max(self.width, 4) * sums + operand * (2 if self.staged else min(self.depth, 8))
        fetched = self.tiles * sum(sum(one.parameters.values()) for one in problem.codings) + WORDS * self.width
        decoding = 8 + 4 * self.width if problem.codings else 0
        return 24 + fetched * self.depth + max(main + decoding, norm)

    def least_resident(self, target: Target) -> int:
        """The blocks that a core must be able to hold. Left to itself, the assembler decodes far ahead of the products,
        in so many registers that a core's share of the blocks no longer runs at once."""
        fitting = cost.resident_blocks(target, self.threads, cost.allotted(self.registers(target)))
        return min(fitting, ceil_div(self.blocks, target.cores)) if self.problem.codings else 1
