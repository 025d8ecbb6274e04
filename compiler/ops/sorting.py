"""The largest or smallest elements along an axis, in order."""

from compiler.ir import arith, sizes, tensor
from compiler.ir.choice import choose
from compiler.ir.dtype import INDEX, INT32, INT64
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import elementwise, full, is_nan


def top_k(x: Tensor, k: int, axis: int, largest: bool = True, name: str = "top_k") -> tuple[Tensor, Tensor]:
    """The values and their int64 indices. Of equal values the earlier comes first; a NaN is above infinity.

    Where only the data tells that there are fewer than `k`, all are given.
    """
    extent = x.shape[axis]
    if sizes.most(k) < 0 or sizes.least(k - extent) > 0:
        raise ValueError(f"k is {k}, but axis {axis} has {extent} elements")
    k = sizes.maximum(k, 0)
    k = k if sizes.agree(fewer := sizes.minimum(k, extent), k) else fewer
    shape = along(x.shape, axis, k)
    if 0 in shape:
        return full(shape, 0, x.dtype, name), full(shape, 0, INT64, name)
    item = tensor.axis("item", sizes.most(extent))

    def position(*at: Expr) -> Expr:
        key = order_key(x[along(at, axis, item)])
        return choose(item, key if largest else ~key, at[axis], sizes.expression(k), sizes.expression(extent))

    chosen = compute(shape, position, f"{name}_order")

    def value(*at: Expr) -> Expr:
        return x[along(at, axis, arith.clamp(arith.cast(chosen[at], INDEX), 0, item.extent - 1))]

    return compute(shape, value, name), elementwise(lambda i: arith.cast(i, INT64), chosen, name=f"{name}_index")


def order_key(x: Expr) -> Expr:
    """An int32 or int64 in the order of the values, with NaN at the top and both zeros equal."""
    whole = INT64 if x.dtype.bits > 32 else INT32
    if x.dtype.is_float:
        x = arith.cast(x, x.dtype.working)
        size = arith.bitcast(x, whole) & arith.highest(whole)
        return arith.select(is_nan(x), arith.highest(whole), arith.select(x < 0, -size, size))
    return arith.cast(x, whole) if arith.holds(whole, x) else arith.bitcast(x, whole) ^ arith.lowest(whole)
