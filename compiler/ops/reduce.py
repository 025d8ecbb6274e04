"""Reductions over whole dimensions. Axes of None mean all of them."""

from collections.abc import Callable, Sequence
from math import prod

from compiler.ir import arith, index, sizes, tensor
from compiler.ir.dtype import BOOL, INT32, DType
from compiler.ir.expr import ZERO, Expr, Reducer, Var
from compiler.ir.tensor import Tensor, compute
from compiler.ops.elementwise import cast
from compiler.ops.shape import is_empty, normal_axes


def over(
    shape: Sequence[int],
    axes: Sequence[int] | None,
    keepdims: bool,
    element: Callable[[list[Expr], list[Var]], Expr],
    name: str,
) -> Tensor:
    """The tensor of `element(indices into shape, the reduced axes among them)`."""
    inner = {a: tensor.axis(f"k{a}", shape[a]) for a in sorted(normal_axes(axes, len(shape)))}
    kept = [a for a in range(len(shape)) if keepdims or a not in inner]

    def at_output(*at: Expr) -> Expr:
        place = {**dict(zip(kept, at)), **inner}
        return element([place[a] for a in range(len(shape))], list(inner.values()))

    return compute([1 if a in inner else shape[a] for a in kept], at_output, name)


def reduce(op: str, x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False, name: str = "") -> Tensor:
    """`op` is sum, prod, max or min."""
    return over(x.shape, axes, keepdims, lambda at, inner: tensor.reduce(op, x[at], inner), name or op)


def mean(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False, name: str = "mean") -> Tensor:
    def element(at: list[Expr], inner: list[Var]) -> Expr:
        total = tensor.reduce("sum", arith.cast(x[at], x.dtype.working), inner)
        return arith.cast(total / index.volume(inner), x.dtype)

    return over(x.shape, axes, keepdims, element, name)


def moments(x: Tensor, axes: Sequence[int] | None, name: str = "moments") -> tuple[Tensor, Tensor]:
    """The mean and variance in the working type, with the dimensions kept. Two passes, since E[x²] − E[x]² cancels."""
    wide = cast(x, x.dtype.working, f"{name}_wide")
    centre = mean(wide, axes, True, f"{name}_mean")

    def spread(at: list[Expr], inner: list[Var]) -> Expr:
        gap = wide[at] - centre[[ZERO if i in inner else i for i in at]]
        return tensor.reduce("sum", gap * gap, inner) / index.volume(inner)

    return centre, over(x.shape, axes, True, spread, f"{name}_variance")


def arg_reducer(op: str, dtype: DType, index_type: DType, last: bool = False) -> Reducer:
    """Reduces (index, value) to the max or min. Ties go by index, so the order of the terms does not matter."""
    i, a = Var("left_index", dtype=index_type), Var("left", dtype=dtype)
    j, b = Var("right_index", dtype=index_type), Var("right", dtype=dtype)
    keep = (a > b if op == "max" else a < b) | (arith.equal(a, b) & (i > j if last else i < j))
    if dtype.is_float:  # as in NumPy, a NaN wins
        keep |= arith.apply("ne", a, a) & (arith.equal(b, b) | (i > j if last else i < j))
    nothing = arith.const(-1, index_type) if last else arith.highest(index_type)
    worst = arith.lowest(dtype) if op == "max" else arith.highest(dtype)
    combine = (arith.select(keep, i, j), arith.select(keep, a, b))
    return Reducer(f"arg{op}", (i, a), (j, b), combine, (nothing, worst))


def arg_reduce(
    op: str,
    x: Tensor,
    axes: Sequence[int] | None = None,
    keepdims: bool = False,
    last: bool = False,
    dtype: DType = INT32,
    name: str = "",
) -> Tensor:
    """The first (or `last`) position of the "max" or "min", flat within `axes`."""
    count = prod(x.shape[a] for a in normal_axes(axes, len(x.shape)))
    if any(is_empty(x.shape[a]) for a in normal_axes(axes, len(x.shape))):
        raise ValueError(f"arg{op} of nothing: shape {x.shape} is empty along the axis")
    value_type, index_type = (
        INT32 if x.dtype is BOOL else x.dtype.working,
        INT32 if sizes.most(count) < 2**31 else dtype,
    )

    def element(at: list[Expr], inner: list[Var]) -> Expr:
        position = arith.cast(index.flatten(inner, [axis.extent for axis in inner]), index_type)
        how = arg_reducer(op, value_type, index_type, last)
        return arith.cast(tensor.reduce_with(how, [position, arith.cast(x[at], value_type)], inner)[0], dtype)

    return over(x.shape, axes, keepdims, element, name or f"arg{op}")
