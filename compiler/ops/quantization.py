"""Linear quantisation: an integer stands for its distance from a zero point, times a scale.

A scale or a zero point is one number, one for each index of `axis`, one for each `block` of that axis, or a tensor that
broadcasts.
"""

from collections.abc import Sequence

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT32, DType
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import broadcast_index, broadcast_shapes
from compiler.ops.shape import along_axis, normal_axis


def saturated(value: Expr, zero: Expr) -> Expr:
    """`value`, rounded and moved by a zero point, in that point's type. NaN gives the lowest, as in ONNX Runtime."""
    shifted = arith.apply("round", value) + arith.cast(zero, value.dtype)
    low, high = zero.dtype.limits
    # A NaN is cast to 0, which is already the lowest of an unsigned type.
    raised = arith.select(shifted > low, shifted, low) if low else arith.maximum(shifted, low)
    return arith.cast(arith.minimum(raised, high), zero.dtype)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int = 1,
    block: int | None = None,
    precision: DType | None = None,
    name: str = "quantize",
) -> Tensor:
    """In the type of `zero`. The division is rounded to `precision`, or else to the scale's type."""
    exact = precision or (scale.dtype if scale.dtype.is_float else FLOAT32)

    def element(*at: Expr) -> Expr:
        operands = x[at], _parameter(scale, x, axis, block, at)
        top, bottom = (arith.cast(arith.cast(one, exact), exact.working) for one in operands)
        ratio = arith.cast(arith.cast(top / bottom, exact), exact.working)
        return saturated(ratio, _parameter(zero, x, axis, block, at))

    return compute(x.shape, element, name)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block: int | None = None,
    dtype: DType | None = None,
    name: str = "dequantize",
) -> Tensor:
    """In `dtype`, or else in the scale's type. The zero point may be a float."""
    result = dtype or scale.dtype

    def element(*at: Expr) -> Expr:
        steps, factor = _distance(x, zero, axis, block, at), _parameter(scale, x, axis, block, at)
        return arith.cast(arith.cast(steps, result.working) * arith.cast(factor, result.working), result)

    return compute(x.shape, element, name)


def centred(x: Tensor, zero: Tensor | None, axis: int = 1, name: str | None = None) -> Tensor:
    """`x` less its zero point, in a type that holds the difference."""
    if _is_nothing(zero):
        return x
    return compute(x.shape, lambda *at: _distance(x, zero, axis, None, at), name or f"{x.name}_centred")


def _is_nothing(zero: Tensor | None) -> bool:
    return zero is None or (zero.data is not None and not zero.data.any())


def _distance(x: Tensor, zero: Tensor | None, axis: int, block: int | None, at: Sequence[Expr]) -> Expr:
    if zero is None or _is_nothing(zero):
        return x[at]
    wide = zero.dtype.working if zero.dtype.is_float else DType.INT16 if x.dtype.bytes == 1 else INT32
    return arith.cast(x[at], wide) - arith.cast(_parameter(zero, x, axis, block, at), wide)


def _parameter(values: Tensor, x: Tensor, axis: int, block: int | None, at: Sequence[Expr]) -> Expr:
    """The scale or zero point of an element of `x`."""
    if all(extent == 1 for extent in values.shape):
        return values[[0] * len(values.shape)]
    axis = normal_axis(axis, len(x.shape))
    if block:
        if values.shape != along(x.shape, axis, -(-x.shape[axis] // block)):
            raise ValueError(f"{values.name!r} does not hold one number for each block of {block}")
        return values[along(at, axis, at[axis] // block)]
    if len(values.shape) == 1:
        values = along_axis(values, x.shape, axis, values.name)
    if len(broadcast_shapes(values.shape, x.shape)) > len(x.shape) or any(
        whole == 1 != part for whole, part in zip(x.shape[::-1], values.shape[::-1])
    ):
        raise ValueError(f"{values.name!r}, of shape {list(values.shape)}, does not broadcast to {list(x.shape)}")
    return values[broadcast_index(values.shape, at)]
