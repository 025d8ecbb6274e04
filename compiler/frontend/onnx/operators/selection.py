"""Operators that pick some of their input's elements, by value. The data may decide how many."""

import numpy as np

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.frontend.onnx.operators.shape import scalar
from compiler.ir import arith, sizes
from compiler.ir.dtype import BOOL, FLOAT32, INT64
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor
from compiler.ops import compaction
from compiler.ops.shape import normal_axis, reshape, take
from compiler.ops.sorting import top_k
from compiler.ops.suppression import suppress
from compiler.ops.unique import unique


@converts("TopK")
def top(node: Node, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis = normal_axis(node["axis"], len(x.shape))
    try:
        k = node.number("k")
    except Unsupported:
        assert given is not None
        k = compaction.count_of(scalar(given), x.shape[axis], f"{node.name}_k")
    return top_k(x, k, axis, node["largest"] != 0, node.name)


@converts("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    x = x if x.shape else reshape(x, (1,), node.name)  # as ONNX Runtime takes a scalar
    if (known := node.constants.value(x)) is not None:
        return node.constant(np.nonzero(known), INT64)
    return compaction.non_zero(x, node.name)


@converts("Compress")
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    if len(condition.shape) != 1 or condition.dtype is not BOOL:
        raise ValueError("the condition must be a vector of bool")
    x = reshape(x, (x.size,), node.name) if node["axis"] is None else x
    axis = normal_axis(node["axis"] or 0, len(x.shape))
    known = node.constants.value(condition)
    if known is None or isinstance(x.shape[axis], sizes.Size):
        return compaction.compress(x, condition, axis, node.name)
    return take(x, node.constant(np.flatnonzero(known[: x.shape[axis]]), INT64), axis, name=node.name)


@converts("Unique", limits="with `axis`, the input must be a vector")
def distinct(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    if node["axis"] is not None and len(x.shape) != 1:
        raise Unsupported("it compares whole slices along `axis`, and only single elements can be compared")
    return unique(reshape(x, (x.size,), node.name), bool(node["sorted"]), node.name)


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
) -> Tensor:
    if node["center_point_box"] not in (0, 1):
        raise ValueError("`center_point_box` must be 0 or 1")
    count: int | Expr = 0
    if most is not None:
        count = scalar(most)
        count = count if (known := node.constants.value(most)) is None else known.item()
    threshold = arith.const(0, FLOAT32) if overlap is None else scalar(overlap)
    if overlap is not None and (known := node.constants.value(overlap)) is not None and not 0 <= known.item() <= 1:
        raise ValueError(f"`iou_threshold` is {known.item():g}, but must be from 0 to 1")
    floor = None if least_score is None else scalar(least_score)
    return suppress(boxes, scores, count, threshold, floor, bool(node["center_point_box"]), node.name)
