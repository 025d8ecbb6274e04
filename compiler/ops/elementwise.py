"""Operators that map elements to elements, with NumPy's broadcasting, and the scalar functions they apply."""

import math
from collections.abc import Callable, Sequence
from itertools import permutations

from compiler.ir import arith, sizes
from compiler.ir.dtype import DType
from compiler.ir.expr import ZERO, Expr, Value
from compiler.ir.rewrite import sizes_in
from compiler.ir.tensor import Tensor, compute


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        found = dict.fromkeys(shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1)
        first, *others = sorted(found, key=lambda size: (isinstance(size, sizes.Size), sizes.most(size))) or [1]
        for pair in permutations(found, 2):
            _require_known_spread(*pair)
        if not all(sizes.agree(first, other) for other in others):
            raise ValueError(f"shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
        result.append(first)
    return tuple(result)


def _require_known_spread(size: int, other: int) -> None:
    """Raises Undecided if one run-time size decides whether `size` is a 1 that spreads over `other`."""
    is_one, other_is_one = (arith.equal(sizes.expression(extent), 1) for extent in (size, other))
    if (
        isinstance(size, sizes.Size)
        and len(leaves := sizes_in(is_one, other_is_one)) == 1
        and sizes.is_given(leaves[0])
    ):
        sizes.decided(is_one & ~other_is_one)


def broadcast_index(shape: Sequence[int], at: Sequence[Expr]) -> list[Expr]:
    """Where a tensor of `shape` is read for the element `at` of a larger one."""
    return [ZERO if size == 1 else i for size, i in zip(shape, at[len(at) - len(shape) :])]


def elementwise(function: Callable[..., Value], *operands: Tensor, name: str) -> Tensor:
    """`function` of the operands' matching elements."""
    shape = broadcast_shapes(*[x.shape for x in operands])
    return compute(shape, lambda *at: function(*[x[broadcast_index(x.shape, at)] for x in operands]), name)


def broadcast_to(x: Tensor, shape: Sequence[int], name: str = "broadcast_to") -> Tensor:
    if not sizes.all_agree(broadcast_shapes(x.shape, shape), shape):
        raise ValueError(f"shape {x.shape} does not broadcast to {tuple(shape)}")
    return compute(shape, lambda *at: x[broadcast_index(x.shape, at)], name)


def cast(x: Tensor, dtype: DType, name: str = "cast") -> Tensor:
    """`x` itself if it has the type already."""
    return x if x.dtype is dtype else elementwise(lambda value: arith.cast(value, dtype), x, name=name)


def full(shape: Sequence[int], value: float, dtype: DType, name: str = "full") -> Tensor:
    return compute(shape, lambda *_: arith.const(value, dtype), name)


def relu(x: Expr) -> Expr:
    return arith.maximum(x, 0)


def leaky_relu(x: Expr, slope: Value) -> Expr:
    return arith.select(x < 0, x * slope, x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + arith.apply("exp", -x))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + arith.apply("erf", x * math.sqrt(0.5)))


def sign(x: Expr) -> Expr:
    """Zero and NaN stay as they are."""
    return arith.select(x > 0, 1, arith.select(x < 0, -1, x))


def is_nan(x: Expr) -> Expr:
    return arith.apply("ne", x, x)


def is_infinite(x: Expr) -> Expr:
    return arith.equal(arith.apply("abs", x), math.inf)
