"""Softmax and the normalisations. Their statistics are taken in float32 or wider."""

import math

import numpy as np

from compiler.frontend.onnx.node import Node, converts
from compiler.ir import arith, tensor
from compiler.ir.arith import apply
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32, DType
from compiler.ir.expr import Expr
from compiler.ir.sizes import all_agree, most
from compiler.ir.tensor import Tensor, compute
from compiler.ops import nn
from compiler.ops.along import along
from compiler.ops.elementwise import broadcast_shapes, cast, elementwise
from compiler.ops.reduce import arg_reduce, moments, over
from compiler.ops.shape import along_axis, normal_axis, reshape


def from_axis(node: Node, x: Tensor) -> list[int]:
    return list(range(normal_axis(node["axis"], len(x.shape)), len(x.shape)))


def _softmax_axes(node: Node, x: Tensor) -> list[int]:
    """Before opset 13 these operators worked on all the axes from `axis` on."""
    return from_axis(node, x)[: 1 if node.version >= 13 else None]


@converts("Softmax")
def softmax(node: Node, x: Tensor) -> Tensor:
    axes = _softmax_axes(node, x)
    if x.dtype is not FLOAT16 or most(math.prod(x.shape[axis] for axis in axes)) > np.finfo(np.float16).max:
        return nn.softmax(x, axes, name=node.name)
    # ONNX defines it step by step in the input's type. That is followed wherever the sum cannot overflow.
    _, raised, total = nn.exponentials(x, axes, node.name)
    return elementwise(lambda value, whole: value / whole, raised, total, name=node.name)


@converts("LogSoftmax")
def log_softmax(node: Node, x: Tensor) -> Tensor:
    return nn.log_softmax(x, _softmax_axes(node, x), node.name)


@converts("Hardmax")
def hardmax(node: Node, x: Tensor) -> Tensor:
    axes = _softmax_axes(node, x)
    rows = reshape(x, (math.prod(x.shape[: axes[0]]), math.prod(x.shape[a] for a in axes), -1), node.name)
    best = arg_reduce("max", rows, [1], name=node.name)
    hot = compute(rows.shape, lambda i, j, k: arith.equal(best[i, k], arith.cast(j, INT32)), node.name)
    return reshape(cast(hot, x.dtype, node.name), x.shape, node.name)


def affine(x: Tensor, scale: Tensor, shift: Tensor | None, dtype: DType, name: str) -> Tensor:
    """`x * scale + shift` in the type of `x`, rounded to `dtype`."""
    operands = [x, scale] if shift is None else [x, scale, shift]
    if not all_agree(broadcast_shapes(*[operand.shape for operand in operands]), x.shape):
        raise ValueError("the scale or the bias does not broadcast to the input")

    def element(*values: Expr) -> Expr:
        value, factor, *rest = (arith.cast(v, x.dtype) for v in values)
        return arith.cast(value * factor + sum(rest), dtype)

    return elementwise(element, *operands, name=name)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector shaped to broadcast along axis 1 of `x`. A tensor of one dimension has one channel."""
    channels = x.shape[1] if len(x.shape) > 1 else 1
    if not all_agree(vector.shape, (channels,)):
        raise ValueError(f"{vector.name!r} must hold one number for each of the {channels} channels")
    return along_axis(vector, (channels, *x.shape[2:]), 0, vector.name)


@converts("BatchNormalization")
def batch_norm(node: Node, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    name, wide = node.name, x.dtype.working
    scale, bias, centre, variance = (cast(_by_channel(vector, x), wide, name) for vector in vectors)
    running = []
    if node["training_mode"]:
        seen = [reshape(m, centre.shape, name) for m in moments(x, [a for a in range(len(x.shape)) if a != 1], name)]
        keep = node["momentum"]
        for old, new, given in zip((centre, variance), seen, vectors[2:]):
            mixed = elementwise(lambda a, b: a * keep + b * (1 - keep), old, new, name=name)
            running.append(reshape(cast(mixed, given.dtype, name), given.shape, name))
        centre, variance = seen
    factor = elementwise(lambda s, v: s / apply("sqrt", v + node["epsilon"]), scale, variance, name=f"{name}_scale")
    shift = elementwise(lambda b, m, f: b - m * f, bias, centre, factor, name=f"{name}_shift")
    return [affine(cast(x, wide, name), factor, shift, x.dtype, name), *running]


@converts("LayerNormalization")
def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, name = from_axis(node, x), node.name
    result = affine(nn.standardize(x, axes, node["epsilon"], name), scale, bias, x.dtype, name)
    if len(node.proto.output) == 1:
        return [result]
    centre, variance = moments(x, axes, name)
    inverse = elementwise(lambda v: 1 / apply("sqrt", v + node["epsilon"]), variance, name=name)
    return [result, *(cast(x, node.dtype("stash_type", FLOAT32), name) for x in (centre, inverse))]


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    standard = nn.standardize(x, range(2, len(x.shape)), node["epsilon"], node.name)
    return affine(standard, _by_channel(scale, x), _by_channel(bias, x), x.dtype, node.name)


@converts("GroupNormalization")
def group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    name, groups = node.name, node["num_groups"]
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]), name)
    standard = nn.standardize(grouped, range(2, len(grouped.shape)), node["epsilon"], name)
    if node.version >= 21:  # before, the scale and bias were by group, not by channel
        standard = reshape(standard, x.shape, name)
    result = affine(standard, _by_channel(scale, standard), _by_channel(bias, standard), x.dtype, name)
    return reshape(result, x.shape, name)


@converts("LpNormalization")
def lp_norm(node: Node, x: Tensor) -> Tensor:
    if node["p"] not in (1, 2):
        raise ValueError("p must be 1 or 2")

    def length(at: list[Expr], inner: list) -> Expr:
        value = arith.cast(x[at], x.dtype.working)
        total = tensor.reduce("sum", apply("abs", value) if node["p"] == 1 else value * value, inner)
        return total if node["p"] == 1 else apply("sqrt", total)

    def divided(value: Expr, norm: Expr) -> Expr:
        return arith.cast(arith.select(arith.equal(norm, 0), 0, arith.cast(value, norm.dtype) / norm), x.dtype)

    return elementwise(divided, x, over(x.shape, [node["axis"]], True, length, node.name), name=node.name)


@converts("LRN")
def local_response_norm(node: Node, x: Tensor) -> Tensor:
    size, wide = node["size"], x.dtype.working
    if size < 1:
        raise ValueError("its size must be at least 1")
    neighbour = tensor.axis("neighbour", size)

    def element(*at: Expr) -> Expr:
        channel = at[1] + neighbour - (size - 1) // 2
        value = arith.cast(x[along(at, 1, channel)], wide)
        squares = tensor.reduce("sum", value * value, [neighbour], (channel >= 0) & (channel < x.shape[1]))
        base = squares * (node["alpha"] / size) + node["bias"]
        root = apply("sqrt", base)
        # Nearly every model has beta = 3/4, for which two square roots are far quicker than pow.
        divisor = root * apply("sqrt", root) if node["beta"] == 0.75 else apply("pow", base, node["beta"])
        return arith.cast(arith.cast(x[at], wide) / divisor, x.dtype)

    return compute(x.shape, element, node.name)
