"""The operators that ONNX Runtime's quantiser writes, and those that its optimiser makes of quantised models."""

import math
from collections.abc import Callable
from dataclasses import replace

import onnx

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node
from compiler.frontend.onnx.operators import quantization, recurrent, windows
from compiler.frontend.onnx.operators.contrib_attention import ATTENTION, ATTENTION_LIMITS, attention_of_projection
from compiler.frontend.onnx.operators.contrib_fused import CONV, channels_first, channels_last
from compiler.frontend.onnx.operators.contrib_norms import embed_layer_norm
from compiler.frontend.onnx.operators.elementwise import PLAIN
from compiler.frontend.onnx.operators.quantization import matmul_integer, real, real_bias, requantized
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Expr
from compiler.ir.sizes import all_agree
from compiler.ir.tensor import Tensor
from compiler.ops import nn
from compiler.ops.elementwise import broadcast_shapes, cast, elementwise, leaky_relu, sigmoid
from compiler.ops.linalg import matmul
from compiler.ops.reduce import mean
from compiler.ops.shape import concat, normal_axis, reshape, transpose

contributes("QuantizeLinear", attributes={"axis": 1})(quantization.quantize_linear)
contributes("DequantizeLinear", attributes={"axis": 1})(quantization.dequantize_linear)


def _like(node: Node, x: Tensor, result: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`result`, quantised to the type of `x`."""
    return requantized(node, result, scale, zero or node.constant(0, x.dtype))


def _spreading(x: Tensor, product: Tensor) -> Tensor:
    if not all_agree(broadcast_shapes(x.shape, product.shape), product.shape):
        raise ValueError(f"{x.name!r} does not broadcast to the product's shape, {list(product.shape)}")
    return x


def _in_layout(node: Node, x: Tensor, operator: Callable[[Tensor], Tensor]) -> Tensor:
    """An operator on images with their channels first, applied to the node's own layout."""
    return channels_last(operator(channels_first(x, node.name)), node.name) if node["channels_last"] else operator(x)


@contributes("QLinearAdd", "QLinearMul")
def binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
) -> Tensor:
    function = PLAIN[node.proto.op_type.removeprefix("QLinear")]
    result = elementwise(function, real(a, a_scale, a_zero), real(b, b_scale, b_zero), name=node.name)
    return _like(node, a, result, scale, zero)


@contributes("QLinearWhere")
def where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
) -> Tensor:
    result = elementwise(arith.select, condition, real(a, a_scale, a_zero), real(b, b_scale, b_zero), name=node.name)
    return _like(node, a, result, scale, zero)


@contributes("QLinearConcat", attributes={"axis": int})
def concatenate(node: Node, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    if not parts or len(parts) % 3 or node["axis"] is None:
        raise ValueError("it needs an axis, and a scale and a zero point after each part")
    reals = [real(x, step, centre) for x, step, centre in zip(parts[::3], parts[1::3], parts[2::3])]
    return requantized(node, concat(reals, node["axis"], node.name), scale, zero)


def _unary(op_type: str, operator: Callable[[Node, Tensor], Tensor], **attributes: object) -> None:
    @contributes(op_type, attributes=attributes)
    def convert(
        node: Node, x: Tensor, step: Tensor, centre: Tensor | None, scale: Tensor, zero: Tensor | None
    ) -> Tensor:
        return _in_layout(node, x, lambda one: _like(node, x, operator(node, real(one, step, centre)), scale, zero))


def _softmax(node: Node, x: Tensor) -> Tensor:
    """Before opset 13 it works on all the axes from `axis` on."""
    is_old = node["opset"] < 13
    axis = normal_axis((1 if is_old else -1) if node["axis"] is None else node["axis"], len(x.shape))
    return nn.softmax(x, range(axis, len(x.shape) if is_old else axis + 1), name=node.name)


def _average_pool(node: Node, x: Tensor) -> Tensor:
    """Where padding counts, ONNX Runtime counts a window's overhang too, though its AveragePool does not."""
    if not (node["ceil_mode"] and node["count_include_pad"]):
        return windows.average_pool(node, x)
    return elementwise(lambda v: v / math.prod(node["kernel_shape"]), windows.pool("sum", node, x), name=node.name)


_POOL = {"auto_pad": "NOTSET", "ceil_mode": 0} | dict.fromkeys(("kernel_shape", "pads", "strides"), list[int])
_unary("QLinearSigmoid", lambda node, x: elementwise(sigmoid, x, name=node.name))
_unary(
    "QLinearLeakyRelu",
    lambda node, x: elementwise(lambda v: leaky_relu(v, node["alpha"]), x, name=node.name),
    alpha=0.01,
)
_unary("QLinearSoftmax", _softmax, axis=int, opset=13)
_unary("QLinearAveragePool", _average_pool, **_POOL, count_include_pad=0, channels_last=0)
_unary("QLinearGlobalAveragePool", windows.global_average_pool, channels_last=0)
_unary(
    "QLinearReduceMean",
    lambda node, x: mean(x, node["axes"] or None, bool(node["keepdims"]), node.name),
    axes=list[int],
    keepdims=1,
)


@contributes("NhwcMaxPool", attributes=_POOL | {"dilations": list[int]})
def channels_last_max_pool(node: Node, x: Tensor) -> Tensor:
    return channels_last(windows.max_pool(node, channels_first(x, node.name))[0], node.name)


@contributes("QLinearConv", attributes=CONV | {"channels_last": 0})
def convolution(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None,
) -> Tensor:
    rest = (x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias)
    return _in_layout(node, x, lambda image: quantization.quantized_conv(node, image, *rest))


@contributes("QGemm", attributes={"alpha": 1.0, "transA": 0, "transB": 0})
def gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    zero: Tensor | None,
) -> Tensor:
    """Its result is a float unless it has a scale."""
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ValueError("A and B must be matrices")
    name, flips = node.name, (bool(node["transA"]), bool(node["transB"]))
    if node["alpha"] != 1:
        b_scale = node.constants.fold(elementwise(lambda s: s * node["alpha"], b_scale, name=b_scale.name))
    result = matmul(real(a, a_scale, a_zero), real(b, b_scale, b_zero, 0 if flips[1] else 1), *flips, name=name)
    if bias is not None:
        result = elementwise(arith.add, result, _spreading(real_bias(node, bias, a_scale, b_scale), result), name=name)
    return result if scale is None else _like(node, a, result, scale, zero)


@contributes("MatMulIntegerToFloat")
def matmul_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The scales multiply the integer sums, since that of `a` usually comes from the data."""
    total, name = matmul_integer(node, a, b, a_zero, b_zero), node.name
    step = elementwise(arith.mul, cast(a_scale, FLOAT32, name), cast(b_scale, FLOAT32, name), name=f"{name}_step")

    def element(value: Expr, factor: Expr, *shift: Expr) -> Expr:
        terms = [arith.cast(value, FLOAT32) * factor, *(arith.cast(one, FLOAT32) for one in shift)]
        return arith.cast(PLAIN["Sum"](*terms), a_scale.dtype)

    return elementwise(element, total, *(_spreading(x, total) for x in (step, bias) if x), name=name)


@contributes("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    a, a_scale, a_zero = quantization.dynamic_quantize(node, x)
    return matmul_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@contributes(
    "DynamicQuantizeLSTM",
    attributes={"activation_alpha": list[float], "activation_beta": list[float], "activations": list[str]}
    | {"clip": float, "direction": "forward", "hidden_size": int, "input_forget": 0},
    limits="as LSTM",
)
def dynamic_lstm(node: Node, x: Tensor, w: Tensor, r: Tensor, *others: Tensor | None) -> list[Tensor]:
    """Its weights are transposed, and have their scales and zero points after LSTM's inputs.

    The whole sequence is quantised at once, and the hidden state at each step.
    """
    if len(parameters := list(filter(None, others[5:]))) != 4:
        raise ValueError("both weights need a scale and a zero point")

    def weights(steps: Tensor, *each: Tensor) -> Tensor:
        scale, zero = (reshape(one, (steps.shape[0], 1, -1), one.name) for one in each)
        return transpose(real(steps, scale, zero), (0, 2, 1), steps.name)

    def rounded(value: Tensor) -> Tensor:
        steps, scale, zero = quantization.dynamic_quantize(node, value)
        return real(steps, scale, zero)

    lstm = replace(node, schema=onnx.defs.get_schema("LSTM", 14))
    return recurrent.unrolled(lstm, rounded(x), weights(w, *parameters[:2]), weights(r, *parameters[2:]), rounded)


@contributes("QAttention", attributes=ATTENTION, limits=ATTENTION_LIMITS)
def attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    weight_zero: Tensor | None,
    past: Tensor | None,
) -> list[Tensor]:
    """Only its projection is quantised."""
    projected = matmul_to_float(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention_of_projection(node, projected, mask, past, None)


@contributes("QEmbedLayerNormalization", attributes={"epsilon": 1e-12})
def embedding(node: Node, ids: Tensor, segment_ids: Tensor | None, *inputs: Tensor | None) -> list[Tensor]:
    """After five tables and the mask come the tables' scales, and then their zero points."""
    if len(inputs) != 16:
        raise ValueError("it takes 18 inputs")
    tables = [x and scale and real(x, scale, zero) for x, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:])]
    words, positions, segments, gain, shift = tables
    if not (words and positions and gain and shift):
        raise ValueError("only the segments' table and scale may be left out")
    return embed_layer_norm(node, ids, segment_ids, words, positions, segments, gain, shift, inputs[5], None)[:2]
