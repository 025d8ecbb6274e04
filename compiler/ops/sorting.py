"""The largest or smallest elements along an axis, in order."""

from compiler.ir import arith, sizes, tensor
from compiler.ir.choice import choose
from compiler.ir.dtype import INDEX, INT32, INT64
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import elementwise, full, is_nan

_SHORT = 32  # elements. Comparing all their pairs in vectors is quicker than choosing them one by one.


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

    def key(*at: Expr) -> Expr:
        return order_key(x[at]) if largest else ~order_key(x[at])

    def position(*at: Expr) -> Expr:
        return choose(item, key(*along(at, axis, item)), at[axis], sizes.expression(k), sizes.expression(extent))

    if item.extent <= max(_SHORT, min(4 * sizes.most(k), 4 * _SHORT)):
        chosen = _ranked(compute(x.shape, key, f"{name}_key"), k, axis, name)
    else:
        chosen = compute(shape, position, f"{name}_order")

    def value(*at: Expr) -> Expr:
        return x[along(at, axis, arith.clamp(arith.cast(chosen[at], INDEX), 0, item.extent - 1))]

    return compute(shape, value, name), elementwise(lambda i: arith.cast(i, INT64), chosen, name=f"{name}_index")


def _ranked(keys: Tensor, k: int, axis: int, name: str) -> Tensor:
    other, source = tensor.axis("other", keys.shape[axis]), tensor.axis("source", keys.shape[axis])

    def rank(*at: Expr) -> Expr:
        mine, theirs = keys[at], keys[along(at, axis, other)]
        ahead = (theirs > mine) | (arith.equal(theirs, mine) & (other < at[axis]))
        return tensor.reduce("sum", arith.cast(ahead, INT32), [other])

    ranks = compute(keys.shape, rank, f"{name}_rank")

    def holder(*at: Expr) -> Expr:
        holds = arith.equal(ranks[along(at, axis, source)], arith.cast(at[axis], INT32))
        return tensor.reduce("max", source, [source], holds)

    return compute(along(keys.shape, axis, k), holder, f"{name}_position")


def order_key(x: Expr) -> Expr:
    """An int32 or int64 in the order of the values, with NaN at the top and both zeros equal."""
    whole = INT64 if x.dtype.bits > 32 else INT32
    if x.dtype.is_float:
        x = arith.cast(x, x.dtype.working)
        size = arith.bitcast(x, whole) & arith.highest(whole)
        return arith.select(is_nan(x), arith.highest(whole), arith.select(x < 0, -size, size))
    return arith.cast(x, whole) if arith.holds(whole, x) else arith.bitcast(x, whole) ^ arith.lowest(whole)
