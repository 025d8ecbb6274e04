"""A contraction's operands as matrices: which way each lies in memory, and copies of them that lie better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any

from compiler.ir import arith
from compiler.ir.dtype import BOOL, DType
from compiler.ir.expr import TRUE, ZERO, Expr, Load, Var
from compiler.ir.index import bind, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, loads, substitute
from compiler.ir.sliding import weights_in
from compiler.ir.tensor_cores import MatrixInstruction, find_instruction
from compiler.schedule.contraction import Contraction, Operand, is_enlarged, recognise
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.access import FAR, at_flat, step_of, vector_width
from compiler.schedule.gpu.walk import at_height, extents
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import packing
from compiler.targets import Target


@dataclass(frozen=True, eq=False)
class Matrix:
    """`stored` where `mask` holds, and zero elsewhere. `rows` are the contraction's m or n axes."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    k: tuple[Var, ...]
    stored: Expr
    mask: Expr = TRUE
    deep: bool = False  # it is fetched along k, whichever way it lies

    def at(self, value: Expr, batch: Expr, row: Expr, k: Expr) -> Expr:
        return at_flat(value, (self.batch, self.rows, self.k), (batch, row, k))

    @cached_property
    def main(self) -> Load:
        """The access that moves the most data."""
        return max(loads(self.stored), key=lambda load: (len(load.vars), load.buffer.bytes))

    @cached_property
    def plain(self) -> bool:
        """Whether elements are copied as they are, from addresses that do not depend on data."""
        return isinstance(self.stored, Load) and not loads(self.stored.index) and not self.stored.dtype.is_nibble

    @cached_property
    def constant(self) -> bool:
        """Whether it is packed at build time.

        Weights that other sizes' kernels share are read as they lie instead, and so are those that decoding enlarges.
        """
        is_own = all(buffer.constant and not buffer.shared for buffer in buffers_in(self.stored, self.mask))
        return is_own and not is_enlarged(self.stored)

    @cached_property
    def prologue(self) -> int:
        """Instructions for each element."""
        return 0 if self.plain else cost.instructions(self.stored) + len(loads(self.stored))

    @cached_property
    def along_k(self) -> bool:
        """Whether neighbouring threads should fetch neighbours along k, rather than along the rows."""
        if self.deep:
            return True
        by_k, by_rows = (vector_width(self.main, self.mask, axes) for axes in (self.k, self.rows))
        return by_k > by_rows if by_k != by_rows else self._step(self.rows) > max(self._step(self.k), 2)

    @cached_property
    def vector(self) -> int:
        return vector_width(self.main, self.mask, self.k if self.along_k else self.rows)

    @cached_property
    def scatter(self) -> float:
        """How many times more bytes its fetches move than they use."""
        return min(self._step(self.k if self.along_k else self.rows), cost.SECTOR / self.main.dtype.bytes)

    @cached_property
    def periods(self) -> tuple[int, ...]:
        """The volumes of k's inner axes, if addresses must divide by them. A tile that fits one avoids that."""
        flat = Var("flat", volume(self.k), uid=1)
        if self.mask.vars.isdisjoint(self.k) and stride(substitute(self.main.index, bind(self.k, flat)), flat):
            return ()
        return tuple(volume(self.k[first:]) for first in range(1, len(self.k)))

    @cached_property
    def merged(self) -> "Matrix":
        """With neighbouring axes as one, where only the contraction's other tensors tell them apart."""
        sums = [*weights_in(self.stored), *weights_in(self.mask)]
        for name in ("batch", "rows", "k"):
            axes: tuple[Var, ...] = getattr(self, name)
            for at, (outer, inner) in enumerate(pairwise(axes)):
                if all(terms.get(outer, 0) == terms.get(inner, 0) * inner.extent for terms in sums):
                    both = Var(f"{outer.name}_{inner.name}", outer.extent * inner.extent)
                    stored, mask = (substitute(part, {outer: ZERO, inner: both}) for part in (self.stored, self.mask))
                    joined: dict[str, Any] = {name: (*axes[:at], both, *axes[at + 2 :])}
                    return replace(self, stored=stored, mask=mask, **joined).merged
        return self

    def _step(self, axes: Sequence[Var]) -> int:
        return step_of(self.main.index, axes[-1]) or FAR


@dataclass(frozen=True, eq=False)
class Problem:
    contraction: Contraction
    a: Matrix
    b: Matrix
    sizes: tuple[int, int, int, int]  # of batch, m, n and k
    out_vector: int  # how many neighbours along n one store takes
    out_scatter: float
    epilogue: int  # instructions for each output
    extras: int  # and loads
    twin: tuple[Expr, Var] | None = None  # of a gated pair: the second product's `b.stored`, and its result

    @property
    def products(self) -> int:
        return 1 if self.twin is None else 2

    @property
    def out_bytes(self) -> int:
        return self.contraction.kernel.writes[0].buffer.dtype.bytes

    @cached_property
    def rows_in_use(self) -> InUse | None:
        """Where unused rows lie between them, as in a batch of short sequences, and each row is fetched by itself."""
        found = self.contraction
        used = {axis: one.used for axis, one in zip(found.m, extents(found.m, found.kernel.limits))}
        rows = InUse.of(found.m, used.__getitem__)
        return rows if rows.varies and rows.has_gaps and self.a.along_k and not self.a.constant else None

    @cached_property
    def small_sizes(self) -> tuple[int, int, int]:
        """Of batch, m and n, low in the ranges of the run-time sizes."""
        found = self.contraction
        batch, m, n = (
            prod(max(at_height(one.used, 0.15), 1) for one in extents(axes, found.kernel.limits))
            for axes in (found.batch, found.m, found.n)
        )
        return batch, m, n

    def matrix_instruction(self, kind: str, target: Target) -> MatrixInstruction | None:
        """The one of this kind that takes the operands as they are stored, or else widened to the sums' type."""
        dtype = self.contraction.dtype
        as_stored = find_instruction(kind, self.a.stored.dtype, dtype, target, self.b.stored.dtype)
        return as_stored or find_instruction(kind, dtype, dtype, target)

    @cached_property
    def on_tensor_cores(self) -> "Problem":
        """They transpose no bytes, so those are fetched along k."""
        if self.contraction.dtype.is_float:
            return self
        return replace(self, a=replace(self.a, deep=True), b=replace(self.b, deep=True))


@lru_cache(maxsize=256)
def analyse(kernel: Kernel) -> Problem | None:
    """None unless tiles would reuse both operands."""
    found = recognise(kernel)
    if found is None or min(found.sizes[1:]) < 2 or not found.sizes[0] or found.dtype is BOOL:
        return None
    if not loads(found.a.stored) or not loads(found.b.stored):
        return None
    a, b = _matrix(found, found.m, found.a), _matrix(found, found.n, found.b)
    k = _summation_order(found.k, [matrix for matrix in (a, b) if not matrix.constant] or [a])
    stores = [write.buffer[write.index] for write in kernel.writes]
    values = [write.value for write in kernel.writes]
    return Problem(
        found,
        replace(a, k=k),
        replace(b, k=k),
        found.sizes,
        min(vector_width(store, TRUE, found.n) for store in stores),
        max(min(step_of(store.index, found.n[-1]), 8) for store in stores),
        cost.instructions(*values) + len(loads(*values)) + len(stores),
        len(loads(*values)),
    )


@lru_cache(maxsize=256)
def analyse_merged(kernel: Kernel) -> Problem | None:
    """Limits keep a kernel's axes apart, and so may one operand those of shared weights, which are read in place."""
    if (problem := analyse(kernel)) is None or not any(buffer.sizes or buffer.shared for buffer in kernel.inputs):
        return problem
    return replace(problem, a=problem.a.merged, b=problem.b.merged)


@lru_cache(maxsize=64)
def analyse_pair(kernel: Kernel) -> Problem | None:
    """For two sums that differ only in their constant right operands."""
    first, second = (analyse(replace(kernel, reductions=(one,))) for one in kernel.reductions)
    if first is None or second is None or not first.b.constant or first.a.stored is not second.a.stored:
        return None
    alike = first.b.mask is second.b.mask and first.b.stored.dtype is second.b.stored.dtype
    return replace(first, twin=(second.b.stored, kernel.reductions[1].results[0])) if alike else None


def _matrix(found: Contraction, rows: tuple[Var, ...], operand: Operand) -> Matrix:
    if loads(operand.mask):  # it could not be tested ahead of the tile's own bounds
        return Matrix(found.batch, rows, found.k, operand.narrow)
    return Matrix(found.batch, rows, found.k, operand.stored, operand.mask)


def _summation_order(axes: tuple[Var, ...], varying: Sequence[Matrix]) -> tuple[Var, ...]:
    """The order of k that suits the operands which are not packed at build time."""
    lead = min(varying, key=lambda matrix: (not matrix.main.buffer.shared, matrix.mask is not TRUE, len(matrix.rows)))

    def rank(axis: Var) -> tuple[bool, int]:
        # With channels innermost, a whole tile of a convolution shares one tap, and so one mask and one offset.
        whole_tiles = len(varying) == 1 and axis.extent % 8 == 0 and axis not in lead.mask.vars
        return whole_tiles, -step_of(lead.main.index, axis)

    return tuple(sorted(axes, key=rank))


def packed(
    matrix: Matrix, name: str, dtype: DType, rows: int, depth: int, along_k: bool, needed: Sequence[Expr] = ()
) -> tuple[Matrix, Kernel]:
    """A dense copy, padded with zeros to `rows` by `depth`, and the kernel that fills it.

    A copy that is made in each run need only have the `needed` numbers of batches, of rows and of steps along k.
    """
    batch, row, k = Var("p0", volume(matrix.batch)), Var("p1", rows), Var("p2", depth)
    inside = (row < volume(matrix.rows)) & (k < volume(matrix.k)) & matrix.at(matrix.mask, batch, row, k)
    value = arith.select(inside, arith.cast(matrix.at(matrix.stored, batch, row, k), dtype), 0)
    batches = (batch,) if matrix.batch else ()
    kernel = packing(name, (*batches, row, k) if along_k else (*batches, k, row), value, matrix.constant)
    limits = {axis: used for axis, used in zip((batch, row, k), needed) if axis in kernel.axes and used.lo < used.hi}
    (write,) = kernel.writes
    copy = Matrix(batches, (row,), (k,), write.buffer[write.index])
    return copy, kernel if matrix.constant else replace(kernel, limits=limits)


def element_count(matrix: Matrix) -> int:
    return prod(volume(axes) for axes in (matrix.batch, matrix.rows, matrix.k))
