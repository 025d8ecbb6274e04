"""Linear quantisation to 8 and 16 bits, and products of integers."""

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.frontend.onnx.operators.windows import sliding, with_bias
from compiler.ir import arith
from compiler.ir.arith import apply
from compiler.ir.dtype import FLOAT32, INT32, DType
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops import nn
from compiler.ops.along import along
from compiler.ops.elementwise import cast, elementwise, full
from compiler.ops.linalg import matmul
from compiler.ops.reduce import reduce
from compiler.ops.shape import along_axis, normal_axis, reshape

WIDTHS = "to and from integers of 8 bits or more"


def _spread(parameter: Tensor, x: Tensor, axis: int | None, block: int | None = None) -> Tensor:
    """A scale or zero point for the whole of `x`, for each index of an axis, or for each block, made to broadcast."""
    if parameter.size == 1:
        return reshape(parameter, (), parameter.name)
    axis = normal_axis(1 if axis is None else axis, len(x.shape))
    if block:
        if parameter.shape != along(x.shape, axis, -(-x.shape[axis] // block)):
            raise ValueError(f"{parameter.name!r} does not hold one number for each block of {block}")
        return compute(x.shape, lambda *at: parameter[along(at, axis, at[axis] // block)], parameter.name)
    if len(parameter.shape) > 1:
        return parameter
    return along_axis(parameter, x.shape, axis, parameter.name)


def _saturated(value: Expr, zero: Expr) -> Expr:
    """`value`, rounded and moved by a zero point, in that point's type. NaN gives the lowest, as in ONNX Runtime."""
    shifted = apply("round", value) + arith.cast(zero, value.dtype)
    low, high = zero.dtype.limits
    # A NaN is cast to 0, which is already the lowest of an unsigned type.
    raised = arith.select(shifted > low, shifted, low) if low else arith.maximum(shifted, low)
    return arith.cast(arith.minimum(raised, high), zero.dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int | None, block: int | None = None) -> Tensor:
    """`x` less its zero point, in a type that holds the difference."""
    if not x.dtype.is_integer:
        raise Unsupported(f"it works with the type {x.dtype}")
    if zero is None or (zero.data is not None and not zero.data.any()):
        return x
    return _difference(x, _spread(zero, x, axis, block))


def _difference(x: Tensor, zero: Tensor) -> Tensor:
    wide = DType.INT16 if x.dtype.bytes == 1 else INT32
    return elementwise(lambda v, z: arith.cast(v, wide) - arith.cast(z, wide), x, zero, name=f"{x.name}_centred")


@converts("QuantizeLinear", limits=WIDTHS)
def quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    zero = zero or full((), 0, node.dtype("output_dtype", DType.UINT8), node.name)
    if not zero.dtype.is_integer:
        raise Unsupported(f"it works with the type {zero.dtype}")
    precision = node.dtype("precision", scale.dtype if scale.dtype.is_float else FLOAT32)
    scale, zero = (_spread(parameter, x, node["axis"], node["block_size"]) for parameter in (scale, zero))
    ratio = elementwise(lambda v, s: arith.cast(v, precision) / arith.cast(s, precision), x, scale, name=node.name)
    return elementwise(_saturated, cast(ratio, precision.working, node.name), zero, name=node.name)


@converts("DequantizeLinear", limits=WIDTHS)
def dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype, layout = node.dtype("output_dtype", scale.dtype), (node["axis"], node["block_size"])

    def element(value: Expr, factor: Expr) -> Expr:
        return arith.cast(arith.cast(value, dtype.working) * arith.cast(factor, dtype.working), dtype)

    return elementwise(element, _centred(x, zero, *layout), _spread(scale, x, *layout), name=node.name)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    name = node.name
    low = elementwise(lambda v: arith.minimum(v, 0), reduce("min", x, name=f"{name}_min"), name=f"{name}_low")
    high = elementwise(lambda v: arith.maximum(v, 0), reduce("max", x, name=f"{name}_max"), name=f"{name}_high")
    scale = elementwise(lambda a, b: arith.select(arith.equal(a, b), 1, (b - a) / 255), low, high, name=f"{name}_scale")
    zero = elementwise(lambda a, s: _saturated(-a / s, arith.const(0, DType.UINT8)), low, scale, name=f"{name}_zero")
    return [elementwise(lambda v, s, z: _saturated(v / s, z), x, scale, zero, name=name), scale, zero]


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if a.dtype in (DType.INT8, DType.UINT8):
        # Written out even when it is 0: the graph passes know a quantised product by this subtraction.
        a = _difference(a, _spread(a_zero or full((), 0, a.dtype, node.name), a, -2))
    else:
        a = _centred(a, a_zero, -2)
    return matmul(a, _centred(b, b_zero, -1), dtype=INT32, name=node.name)


@converts("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    windows = sliding(node, x, w.shape[2:])
    return nn.conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), windows, node["group"], dtype=INT32, name=node.name)


def _requantized(total: Tensor, scales: list[Tensor], zero: Tensor) -> Tensor:
    """Sums of products of two quantised operands, in the third scale."""
    wide = [cast(scale, FLOAT32, scale.name) for scale in scales]
    factor = elementwise(lambda a, b, result: a * b / result, *wide, name=f"{total.name}_scale")
    return elementwise(lambda t, f, z: _saturated(arith.cast(t, FLOAT32) * f, z), total, factor, zero, name=total.name)


@converts("QLinearMatMul", limits=WIDTHS)
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = matmul_integer(node, a, b, a_zero, b_zero)
    scales = [_spread(a_scale, total, -2), _spread(b_scale, total, -1), _spread(scale, total, -2)]
    return _requantized(total, scales, _spread(zero, total, -2))


@converts("QLinearConv")
def quantized_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = inputs[:8]
    total = with_bias(conv_integer(node, x, w, x_zero, w_zero), node.input("b"))
    return _requantized(total, [_spread(s, total, 1) for s in (x_scale, w_scale, scale)], _spread(zero, total, 1))
