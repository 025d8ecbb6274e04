"""Operators whose indices come from data. An index counts from the end if negative, and is then clamped."""

import math

import numpy as np

from compiler.frontend.onnx.grids import runs_of
from compiler.frontend.onnx.node import Node, converts
from compiler.frontend.onnx.operators.shape import KNOWN
from compiler.ir import arith
from compiler.ir.dtype import INDEX, INT64
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, agree, all_agree, least, minimum, whole
from compiler.ir.tensor import Tensor, compute
from compiler.ops import shape as ops
from compiler.ops.along import along
from compiler.ops.elementwise import elementwise
from compiler.ops.scatter import scatter, scatter_known, scatter_runs
from compiler.ops.shape import normal_axis, safe_index

SCATTER_COST = "with indices from data, its time is the number of updates times the number of places they may go"


def _require_indices(indices: Tensor, extents: tuple[int, ...]) -> None:
    if not indices.dtype.is_integer:
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    if (indices.size and 0 in extents) or (least(indices.size) and any(map(ops.is_empty, extents))):
        raise ValueError("it indexes an empty axis")


@converts("Gather")
def gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = normal_axis(node["axis"], len(x.shape))
    _require_indices(indices, (x.shape[axis],))
    if (run := _as_run(indices, x.shape[axis])) is None:
        return ops.take(x, indices, axis, name=node.name)
    part = ops.strided_slice(x, [*[slice(None)] * axis, run], node.name)
    return ops.reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), node.name)


def _as_run(indices: Tensor, extent: int) -> slice | None:
    """Constant indices that rise evenly, as a slice: it is then read in vectors, or is just a view."""
    if indices.data is None or not indices.size or isinstance(extent, Size):
        return None
    flat = indices.data.reshape(-1).astype(np.int64)
    flat = np.where(flat < 0, flat + extent, flat)
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if step < 1 or flat[0] < 0 or flat[-1] >= extent or (np.diff(flat) != step).any():
        return None
    return slice(int(flat[0]), int(flat[-1]) + 1, step)


def _element_axis(node: Node, x: Tensor, indices: Tensor) -> int:
    axis = normal_axis(node["axis"], len(x.shape))
    _require_indices(indices, (x.shape[axis],))
    if any(
        a != axis and not agree(minimum(n, m), n) for a, (n, m) in enumerate(zip(indices.shape, x.shape, strict=True))
    ):
        raise ValueError("the indices are larger than the data outside the axis")
    return axis


@converts("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = _element_axis(node, x, indices)
    return compute(
        indices.shape, lambda *at: x[(*at[:axis], safe_index(indices[at], x.shape[axis]), *at[axis + 1 :])], node.name
    )


@converts("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch, (*outer, depth) = node["batch_dims"] or 0, indices.shape
    if not 0 <= batch <= min(len(outer), len(x.shape) - depth) or not all_agree(outer[:batch], x.shape[:batch]):
        raise ValueError(f"indices of {depth} coordinates after {batch} batch dimensions do not fit the data")
    extents = x.shape[batch : batch + depth]
    _require_indices(indices, extents)

    def element(*at: Expr) -> Expr:
        place = [safe_index(indices[(*at[: len(outer)], axis)], extent) for axis, extent in enumerate(extents)]
        return x[(*at[:batch], *place, *at[len(outer) :])]

    return compute((*outer, *x.shape[batch + depth :]), element, node.name)


def _scatter(node: Node, data: Tensor, places: Tensor, updates: Tensor, axis: int) -> Tensor:
    reduction = node["reduction"] or "none"
    if reduction == "none" and not isinstance(data.size, Size) and (known := node.constants.value(places)) is not None:
        return scatter_known(data, known, updates, axis, node.name)
    return scatter(data, places, updates, axis, reduction, node.name)


@converts("ScatterElements", "Scatter", limits=SCATTER_COST)
def scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = _element_axis(node, x, indices)
    if not all_agree(indices.shape, updates.shape):
        raise ValueError("the indices and the updates differ in shape")
    if not updates.size:
        return x
    places = elementwise(lambda i: arith.cast(safe_index(i, x.shape[axis]), INT64), indices, name=node.name)
    missing = [0 if a == axis else m - n for a, (n, m) in enumerate(zip(indices.shape, x.shape))]
    if any(missing):
        places = ops.pad(places, [0] * len(missing), missing, -1, name=node.name)
        updates = ops.pad(updates, [0] * len(missing), missing, name=node.name)
    return _scatter(node, x, places, updates, axis)


@converts("ScatterND", limits=SCATTER_COST)
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    *outer, depth = indices.shape
    extents, inner = x.shape[:depth], x.shape[depth:]
    _require_indices(indices, extents)
    if depth > len(x.shape) or not all_agree(updates.shape, (*outer, *inner)):
        raise ValueError(f"the updates must have the shape {[*outer, *inner]}")
    if not updates.size:
        return x
    if any(isinstance(t.size, Size) for t in (x, indices)) and (runs := runs_of(indices, extents)) is not None:
        return scatter_runs(x, runs, updates, node["reduction"] or "none", node.name)
    rows = ops.reshape(indices, (math.prod(outer), depth), node.name)

    def place(row: Expr, _: Expr) -> Expr:
        terms = [safe_index(rows[row, axis], n) * math.prod(extents[axis + 1 :]) for axis, n in enumerate(extents)]
        return arith.cast(sum(terms), INT64)

    places = compute((rows.shape[0], 1), place, node.name)
    data, slices = (ops.reshape(t, (-1, math.prod(inner)), node.name) for t in (x, updates))
    return ops.reshape(_scatter(node, data, places, slices, 0), x.shape, node.name)


@converts("TensorScatter")
def tensor_scatter(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = normal_axis(node["axis"], len(cache.shape))
    if not all_agree(along(cache.shape, axis, 0), along(update.shape, axis, 0)):
        raise ValueError("the cache and the update differ outside the axis")
    if starts is not None and not all_agree(starts.shape, cache.shape[:1]):
        raise ValueError("it needs one write index for each item of the batch")
    extent, length = cache.shape[axis], update.shape[axis]

    def element(*at: Expr) -> Expr:
        start = arith.const(0, INT64) if starts is None else starts[at[0]]
        if node["mode"] == "circular":
            source = (at[axis] - safe_index(start, extent, "wrap")) % extent
        else:
            source = at[axis] - safe_index(start, extent + 1, "clip")
        fresh = update[(*at[:axis], arith.clamp(source, 0, length - 1), *at[axis + 1 :])]
        return arith.select((source >= 0) & (source < length), fresh, cache[at])

    return compute(cache.shape, element, node.name) if update.size else cache


@converts("OneHot", limits=KNOWN("depth"))
def one_hot(node: Node, indices: Tensor, _: Tensor, values: Tensor) -> Tensor:
    depth, axis = whole(node.number("depth")), normal_axis(node["axis"], len(indices.shape) + 1)
    if values.shape != (2,):
        raise ValueError("`values` must hold two numbers")

    def element(*at: Expr) -> Expr:
        chosen = arith.cast(indices[(*at[:axis], *at[axis + 1 :])], INT64)
        hot = arith.equal(arith.select(chosen < 0, chosen + depth, chosen), arith.cast(at[axis], INT64))
        return arith.select(hot, values[1], values[0])

    return compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element, node.name)


@converts("ReverseSequence")
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    batch, time = ops.normal_axes([node["batch_axis"], node["time_axis"]], len(x.shape))
    if not all_agree(lengths.shape, (x.shape[batch],)):
        raise ValueError("it needs one length for each item of the batch")

    def element(*at: Expr) -> Expr:
        length = arith.clamp(arith.cast(lengths[at[batch]], INDEX), 0, x.shape[time])
        step = arith.select(at[time] < length, arith.maximum(length - 1 - at[time], 0), at[time])
        return x[(*at[:time], step, *at[time + 1 :])]

    return compute(x.shape, element, node.name)
