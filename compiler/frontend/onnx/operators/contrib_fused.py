"""ONNX Runtime's products and convolutions with an activation, and its activations."""

import functools
from collections.abc import Sequence

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node, Unsupported
from compiler.frontend.onnx.operators.elementwise import ACTIVATIONS, PLAIN, Scalar
from compiler.frontend.onnx.operators.linalg import gemm
from compiler.frontend.onnx.operators.windows import conv
from compiler.ir import arith
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor
from compiler.ops.elementwise import elementwise
from compiler.ops.linalg import matmul
from compiler.ops.shape import split, transpose

# Each with the number of parameters that follow its operand.
FUSED: dict[str, tuple[Scalar, int]] = {
    **{name: (PLAIN[name], 0) for name in ("Relu", "Sigmoid", "Tanh")},
    **{name: (ACTIVATIONS[name], 0) for name in ("HardSwish", "Softplus", "Softsign")},
    **{name: (ACTIVATIONS[name], 1) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")},
    **{name: (ACTIVATIONS[name], 2) for name in ("HardSigmoid", "Selu")},
    "Clip": (arith.clamp, 2),
}
_gelu, _fast_gelu = (functools.partial(ACTIVATIONS["Gelu"], approximate=how) for how in ("none", "tanh"))


def _activated(node: Node, function: Scalar, *terms: Tensor | None) -> Tensor:
    """`function` of the sum of those present, in the working type."""

    def element(*values: Expr) -> Expr:
        total = functools.reduce(arith.add, values)
        return arith.cast(function(arith.cast(total, total.dtype.working)), total.dtype)

    return elementwise(element, *filter(None, terms), name=node.name)


def _named_activation(node: Node, parameters: Sequence[float | None]) -> Scalar:
    if not (name := node["activation"]):
        return lambda x: x
    if name not in FUSED:
        raise Unsupported(f"its activation is {name}")
    function, count = FUSED[name]
    if len(parameters) < count or None in parameters[:count]:
        raise ValueError(f"the activation {name} needs {count} parameters")
    return lambda x: function(x, *parameters[:count])


@contributes(
    "FusedMatMul",
    "TransposeMatMul",
    attributes={"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def batched(x: Tensor, is_moved: int) -> Tensor:
        """With `transBatch` the first axis is that of the rows."""
        last = len(x.shape) - 1
        return transpose(x, [*range(1, last), 0, last], node.name) if is_moved else x

    a, b = batched(a, node["transBatchA"]), batched(b, node["transBatchB"])
    product = matmul(a, b, bool(node["transA"]), bool(node["transB"]), name=node.name)
    return product if node["alpha"] == 1 else _activated(node, lambda x: x * node["alpha"], product)


@contributes(
    "FusedGemm",
    attributes={"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, "activation": str}
    | dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), float),
)
def fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
    second = node["activation_gamma" if node["activation"] == "Selu" else "activation_beta"]
    return _activated(node, _named_activation(node, [node["activation_alpha"], second]), gemm(node, a, b, c))


CONV = {"auto_pad": "NOTSET", "group": 1} | dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), list[int])


@contributes("FusedConv", attributes=CONV | {"activation": str, "activation_params": list[float]})
def fused_conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    function = _named_activation(node, node["activation_params"] or [])
    return _activated(node, function, conv(node, x, weight, bias), residual)


def channels_first(x: Tensor, name: str) -> Tensor:
    return transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)], name)


def channels_last(x: Tensor, name: str) -> Tensor:
    return transpose(x, [0, *range(2, len(x.shape)), 1], name)


@contributes("NhwcConv", attributes=CONV)
def channels_last_conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return channels_last(conv(node, channels_first(x, node.name), channels_first(weight, node.name), bias), node.name)


@contributes("Gelu", "BiasGelu")
def gelu(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    return _activated(node, _gelu, x, bias)


@contributes("FastGelu")
def fast_gelu(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    return _activated(node, _fast_gelu, x, bias)


@contributes("GemmFastGelu")
def gemm_fast_gelu(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _activated(node, _fast_gelu, matmul(x, weight, name=node.name), bias)


@contributes("QuickGelu", attributes={"alpha": 1.702})
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return _activated(node, functools.partial(ACTIVATIONS["Swish"], alpha=node["alpha"]), x)


@contributes("BiasSplitGelu")
def bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = split(elementwise(arith.add, x, bias, name=node.name), [x.shape[-1] // 2] * 2, -1, node.name)
    return elementwise(arith.mul, value, _activated(node, _gelu, gate), name=node.name)


@contributes("BiasAdd")
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return elementwise(PLAIN["Sum"], x, bias, skip, name=node.name)
