"""Running sums and products."""

from compiler.ir import arith, tensor
from compiler.ir.expr import Expr
from compiler.ir.sizes import most
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import cast
from compiler.ops.reduce import reduce
from compiler.ops.shape import pad, reshape, strided_slice

BLOCK = 32


def cumulative(
    op: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False, name: str = "cumulative"
) -> Tensor:
    """`op` is sum or prod."""
    backwards = [*[slice(None)] * axis, slice(None, None, -1)]
    wide = cast(strided_slice(x, backwards, name) if reverse else x, x.dtype.working, name)
    result = cast(_forwards(op, wide, axis, exclusive, name), x.dtype, name)
    return strided_slice(result, backwards, name) if reverse else result


def _forwards(op: str, x: Tensor, axis: int, exclusive: bool, name: str) -> Tensor:
    """Each element reduces the earlier ones of its block and the running total of the earlier blocks."""
    extent = x.shape[axis]
    if most(extent) <= 4 * BLOCK:
        k = tensor.axis("k", extent)

        def prefix(*at: Expr) -> Expr:
            return tensor.reduce(op, x[along(at, axis, k)], [k], k < at[axis] if exclusive else k <= at[axis])

        return compute(x.shape, prefix, name)
    count, nothing = -(-extent // BLOCK), (0,) * len(x.shape)
    padded = pad(x, nothing, along(nothing, axis, count * BLOCK - extent), name=f"{name}_pad")
    blocks = reshape(padded, (*x.shape[:axis], count, BLOCK, *x.shape[axis + 1 :]), f"{name}_blocks")
    within = _forwards(op, blocks, axis + 1, exclusive, f"{name}_within")
    earlier = _forwards(op, reduce(op, blocks, [axis + 1], name=f"{name}_totals"), axis, True, f"{name}_earlier")

    def element(*at: Expr) -> Expr:
        block, offset = at[axis] // BLOCK, at[axis] % BLOCK
        own = within[(*at[:axis], block, offset, *at[axis + 1 :])]
        return arith.apply("add" if op == "sum" else "mul", earlier[along(at, axis, block)], own)

    return compute(x.shape, element, name)
