"""The largest or smallest elements along an axis, in order."""

from compiler.ir import arith, tensor
from compiler.ir.dtype import INDEX, INT32, INT64, DType
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import elementwise, full, is_nan
from compiler.ops.shape import pad, reshape

LEAST_BLOCK = 64


def top_k(x: Tensor, k: int, axis: int, largest: bool = True, name: str = "top_k") -> tuple[Tensor, Tensor]:
    """The values and their int64 indices. Of equal values the earlier comes first; a NaN is above infinity."""
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
    shape = along(x.shape, axis, k)
    if 0 in shape:
        return full(shape, 0, x.dtype, name), full(shape, 0, INT64, name)
    keys = elementwise(_key, x, name=f"{name}_key") if x.dtype.is_float else x
    chosen = _positions(keys, k, axis, largest, name)
    return _pick(x, chosen, axis, name), elementwise(lambda i: arith.cast(i, INT64), chosen, name=f"{name}_index")


def _key(x: Expr) -> Expr:
    """An integer in the order of the floats, which leaves room for NaN at the top."""
    whole = DType(f"int{x.dtype.bits}")
    size = arith.bitcast(x, whole) & arith.highest(whole)
    return arith.select(is_nan(x), arith.highest(whole), arith.select(x < 0, -size, size))


def _positions(keys: Tensor, k: int, axis: int, largest: bool, name: str) -> Tensor:
    """Ranking is quadratic, so a long axis first keeps the best k of each block, which shrinks it fourfold or more."""
    extent, block = keys.shape[axis], max(4 * k, LEAST_BLOCK)
    if extent <= 2 * block:
        return _ranked(keys, k, axis, largest, name)
    count = -(-extent // block)
    # The padding is last in value and in position, so it loses every tie.
    worst = arith.lowest(keys.dtype) if largest else arith.highest(keys.dtype)
    nothing = (0,) * len(keys.shape)
    padded = pad(keys, nothing, along(nothing, axis, count * block - extent), worst, name=f"{name}_pad")
    blocks = reshape(padded, (*keys.shape[:axis], count, block, *keys.shape[axis + 1 :]), f"{name}_blocks")
    best = _ranked(blocks, k, axis + 1, largest, name)

    def position(*at: Expr) -> Expr:
        which = at[axis] // k
        return best[(*at[:axis], which, at[axis] % k, *at[axis + 1 :])] + arith.cast(which * block, INT32)

    kept = compute(along(keys.shape, axis, count * k), position, f"{name}_kept")
    return _pick(kept, _positions(_pick(padded, kept, axis, name), k, axis, largest, name), axis, name)


def _ranked(keys: Tensor, k: int, axis: int, largest: bool, name: str) -> Tensor:
    other, source = tensor.axis("other", keys.shape[axis]), tensor.axis("source", keys.shape[axis])

    def rank(*at: Expr) -> Expr:
        mine, theirs = keys[at], keys[along(at, axis, other)]
        ahead = (theirs > mine if largest else theirs < mine) | (arith.equal(theirs, mine) & (other < at[axis]))
        return tensor.reduce("sum", arith.cast(ahead, INT32), [other])

    ranks = compute(keys.shape, rank, f"{name}_rank")

    def holder(*at: Expr) -> Expr:
        holds = arith.equal(ranks[along(at, axis, source)], arith.cast(at[axis], INT32))
        return tensor.reduce("max", source, [source], holds)

    return compute(along(keys.shape, axis, k), holder, f"{name}_position")


def _pick(x: Tensor, positions: Tensor, axis: int, name: str) -> Tensor:
    def element(*at: Expr) -> Expr:
        return x[along(at, axis, arith.clamp(arith.cast(positions[at], INDEX), 0, x.shape[axis] - 1))]

    return compute(positions.shape, element, name)
