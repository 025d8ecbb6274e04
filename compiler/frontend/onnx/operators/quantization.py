"""Linear quantisation, and products of integers.

A quantised operator is its float operator between `dequantize` and `quantize`. The graph passes make integer products
of those.
"""

from compiler.frontend.onnx.node import Node, converts
from compiler.frontend.onnx.operators.windows import conv, sliding
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT32, UINT8
from compiler.ir.tensor import Tensor
from compiler.ops import nn
from compiler.ops.elementwise import cast, elementwise
from compiler.ops.linalg import matmul
from compiler.ops.quantization import centred, dequantize, quantize, saturated
from compiler.ops.reduce import reduce

WIDTHS = "to and from integers of 4 bits or more"
ROWS, COLUMNS = -2, -1  # the axes along which a product's first and second operands may have their scales


def _integers(x: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        raise ValueError(f"{x.name!r} must hold integers, not {x.dtype}")
    return x


def real(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1) -> Tensor:
    """What an operand of a quantised operator stands for, in float32."""
    return dequantize(_integers(x), scale, zero, axis, dtype=FLOAT32, name=f"{x.name}_real")


def real_bias(node: Node, bias: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """A bias counts in steps of the product of both operands' scales."""
    scales = (cast(scale, FLOAT32, scale.name) for scale in (x_scale, w_scale))
    step = elementwise(arith.mul, *scales, name=f"{node.name}_step")
    return elementwise(lambda b, s: arith.cast(b, FLOAT32) * s, _integers(bias), step, name=f"{bias.name}_real")


def requantized(node: Node, x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    """The result of a quantised operator."""
    return quantize(x, scale, _integers(zero), axis, precision=FLOAT32, name=node.name)


def _layout(node: Node) -> tuple[int, int | None]:
    return 1 if node["axis"] is None else node["axis"], node["block_size"]


@converts("QuantizeLinear", limits=WIDTHS)
def quantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    zero = zero or node.constant(0, node.dtype("output_dtype", UINT8))
    precision = node.dtype("precision") if node["precision"] else None
    return quantize(x, scale, _integers(zero), *_layout(node), precision, node.name)


@converts("DequantizeLinear", limits=WIDTHS)
def dequantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return dequantize(_integers(x), scale, zero, *_layout(node), node.dtype("output_dtype", scale.dtype), node.name)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    name = node.name
    low = elementwise(lambda v: arith.minimum(v, 0), reduce("min", x, name=f"{name}_min"), name=f"{name}_low")
    high = elementwise(lambda v: arith.maximum(v, 0), reduce("max", x, name=f"{name}_max"), name=f"{name}_high")
    scale = elementwise(lambda a, b: arith.select(arith.equal(a, b), 1, (b - a) / 255), low, high, name=f"{name}_scale")
    zero = elementwise(lambda a, s: saturated(-a / s, arith.const(0, UINT8)), low, scale, name=f"{name}_zero")
    return [quantize(x, scale, zero, name=name), scale, zero]


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    operands = centred(_integers(a), a_zero, ROWS), centred(_integers(b), b_zero, COLUMNS)
    return matmul(*operands, dtype=INT32, name=node.name)


@converts("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    operands = centred(_integers(x), x_zero, 1), centred(_integers(w), w_zero, 0)
    return nn.conv(*operands, sliding(node, x, w.shape[2:]), node["group"], dtype=INT32, name=node.name)


@converts("QLinearMatMul", limits="on integers")
def quantized_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    product = matmul(real(a, a_scale, a_zero, ROWS), real(b, b_scale, b_zero, COLUMNS), name=node.name)
    return requantized(node, product, scale, zero, ROWS)


@converts("QLinearConv")
def quantized_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    shift = bias and real_bias(node, bias, x_scale, w_scale)
    return requantized(node, conv(node, real(x, x_scale, x_zero), real(w, w_scale, w_zero, 0), shift), scale, zero)
