"""Matrix products."""

from compiler.ir import arith, sizes, tensor
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.elementwise import broadcast_index, broadcast_shapes


def product(a: Expr, b: Expr, dtype: DType | None) -> Expr:
    """One term of a contraction that sums in `dtype`, or else in the operands' type."""
    return a * b if dtype is None else arith.cast(a, dtype) * arith.cast(b, dtype)


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DType | None = None,
    name: str = "matmul",
) -> Tensor:
    """NumPy's `matmul`: batches broadcast, and a vector's missing dimension is left out of the result."""
    if not a.shape or not b.shape:
        raise ValueError("a matrix product needs operands of at least one dimension")
    # Each operand's last dimensions, as (depth) for a vector and (free, depth) for a matrix.
    a_step, b_step = -1 if transpose_a else 1, 1 if transpose_b else -1
    *rows, depth = a.shape[-2:][::a_step]
    *columns, other_depth = b.shape[-2:][::b_step]
    if not sizes.agree(depth, other_depth):
        raise ValueError(f"shapes {a.shape} and {b.shape} disagree on the summed dimension: {depth} and {other_depth}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    k = tensor.axis("k", other_depth if isinstance(depth, sizes.Size) else depth)

    def element(*at: Expr) -> Expr:
        outer, free = at[: len(batch)], at[len(batch) :]
        left = a[(*broadcast_index(a.shape[:-2], outer), *(*free[: len(rows)], k)[::a_step])]
        right = b[(*broadcast_index(b.shape[:-2], outer), *(*free[len(rows) :], k)[::b_step])]
        return tensor.reduce("sum", product(left, right, dtype), [k])

    return compute((*batch, *rows, *columns), element, name)
