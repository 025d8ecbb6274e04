"""Folds a constant scale and shift for each channel, as in a batch norm, into the convolution before them."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary, ref

import numpy as np

from compiler import reference
from compiler.graph.passes.editing import is_broadcast, known_tensors, reads_at, with_replacements
from compiler.ir import arith
from compiler.ir.dtype import FLOAT64
from compiler.ir.expr import Expr, Op, Read, Reduce, Reducer
from compiler.ir.rewrite import nodes, transform
from compiler.ir.rewrite import replace as replace_nodes
from compiler.ir.tensor import Tensor, Workload, constant, define, located, topological

_CHANNEL = 1  # the axis of a convolution's result that its filters run along

# Each size of a model is a workload of its own. They share their weights, and through this their scaled weights.
_scaled_weights: WeakValueDictionary[tuple[ref[Tensor], tuple[bytes, ...]], np.ndarray] = WeakValueDictionary()


@dataclass(frozen=True)
class _Step:
    """`result` is `x * scale + shift`, with float64 vectors that have one number, or one for each channel."""

    result: Tensor
    scale: np.ndarray | None
    shift: np.ndarray | None


def fold_batch_norms(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    readers, known = _sole_readers(order, workload.outputs), known_tensors(order)
    replacements = {}
    for tensor in order:
        if (weight := _weight(tensor)) is not None:
            biased, bias = _bias(tensor, readers.get(tensor))
            if folded := _fold(tensor, weight, bias, _steps(biased, readers, known)):
                replacements[folded[0]] = folded[1]
    return with_replacements(workload, replacements)


def _sole_readers(order: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Tensor, Tensor | None]:
    """None for an output, and for a tensor with several readers."""
    readers: dict[Tensor, Tensor | None] = dict.fromkeys(outputs)
    for tensor in order:
        for producer in tensor.producers:
            readers[producer] = None if producer in readers else tensor
    return readers


def _weight(conv: Tensor) -> Read | None:
    """The read of constant filters, if `conv` sums over a channel and a tap for each of its spatial axes."""
    match conv.body:
        case Reduce(Reducer("sum"), (Op("mul", (Read(data), Read(filters) as weight)),), summed):
            if not conv.dtype.is_float or filters.data is None or not filters.size:
                return None
            if len(data.shape) == len(filters.shape) == len(conv.shape) > 2:
                return weight if reads_at(weight, (conv.axes[_CHANNEL], *summed)) else None
    return None


def _bias(conv: Tensor, reader: Tensor | None) -> tuple[Tensor, np.ndarray]:
    """The convolution with its own bias, which is already in the form that folding gives, and that bias."""
    if reader is not None:
        match reader.body:
            case Op("add", (Read(source) as x, Read(Tensor(data=np.ndarray() as bias)) as term)) if source is conv:
                if reader.shape == conv.shape and reads_at(x, reader.axes) and reads_at(term, [reader.axes[_CHANNEL]]):
                    return reader, bias.astype(np.float64)
    return conv, np.zeros(conv.shape[_CHANNEL])


def _steps(x: Tensor, readers: Mapping[Tensor, Tensor | None], known: Container[Tensor]) -> Iterator[_Step]:
    """The scales and shifts that follow `x` one after another, as long as nothing else reads what lies between."""
    while (reader := readers.get(x)) is not None:
        source = x
        match reader.body:
            case Op("cast", (Read() as value,)) if reader.dtype is x.dtype.working and _is_whole(value, x, reader):
                source, reader = reader, readers.get(reader)  # a float16 batch norm works on a float32 copy
        if reader is None or reader.dtype is not x.dtype or (step := _step(source, reader, known)) is None:
            return
        yield step
        x = reader


def _is_whole(read: Read, x: Tensor, reader: Tensor) -> bool:
    return read.tensor is x and reader.shape == x.shape and reads_at(read, reader.axes)


def _step(x: Tensor, reader: Tensor, known: Container[Tensor]) -> _Step | None:
    def is_by_channel(read: Read) -> bool:
        is_flat = all(axis.extent == 1 or axis is reader.axes[_CHANNEL] for axis in read.vars)
        return read.tensor in known and is_flat and is_broadcast(read, reader)

    body = reader.body
    if reader.shape != x.shape:
        return None
    if isinstance(body, Op) and body.op == "cast" and reader.dtype is not x.dtype:
        body = body.args[0]
    match body:
        case Op("add", (Op("mul", (Read() as value, Read() as scale)), Read() as shift)):
            if _is_whole(value, x, reader) and is_by_channel(scale) and is_by_channel(shift):
                return _Step(reader, *_vectors(_in_float64([scale.tensor, shift.tensor])))
        case Op("add" | "mul" as op, (Read() as a, Read() as b)):
            value, operand = (a, b) if a.tensor is x else (b, a)
            if _is_whole(value, x, reader) and is_by_channel(operand):
                (vector,) = _vectors([operand.tensor])
                return _Step(reader, vector, None) if op == "mul" else _Step(reader, None, vector)
    return None


def _vectors(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [values.astype(np.float64).reshape(-1) for values in reference.evaluate(tensors)]


def _in_float64(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A batch norm's shift is a difference that can cancel, so it and the scale that it reads are not rounded."""
    wide: dict[Tensor, Tensor] = {}

    def widened(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor in wide:
            node = Read(wide[node.tensor], node.args)
        return arith.cast(node, FLOAT64) if node.dtype.is_float else node

    for tensor in tensors:
        if tensor.body is not None and not any(map(_depends_on_width, nodes(tensor.body))):
            wide[tensor] = replace(tensor, dtype=FLOAT64, body=transform(tensor.body, widened))
    return [wide.get(tensor, tensor) for tensor in tensors]


def _depends_on_width(node: Expr) -> bool:
    return isinstance(node, Reduce) or (isinstance(node, Op) and node.op == "bitcast")


def _fold(conv: Tensor, weight: Read, bias: np.ndarray, steps: Iterator[_Step]) -> tuple[Tensor, Tensor] | None:
    """The last step that leaves the weights and the bias finite, and the convolution that replaces it."""
    assert conv.body is not None and weight.tensor.data is not None
    filters, dtype = weight.tensor.data, conv.dtype.numpy
    taken: list[_Step] = []
    for step in steps:
        new_filters, new_bias = filters, bias
        with np.errstate(all="ignore"):
            if step.scale is not None:
                factors = step.scale.astype(conv.dtype.working.numpy).reshape(-1, *[1] * (filters.ndim - 1))
                new_filters, new_bias = (filters * factors).astype(dtype, copy=False), bias * step.scale
            new_bias = new_bias + (0 if step.shift is None else step.shift)
            if not np.isfinite(new_bias.astype(dtype)).all() or not np.isfinite(new_filters).all():
                break
        filters, bias = new_filters, new_bias
        taken.append(step)
    if not taken:
        return None
    if scales := tuple(step.scale.tobytes() for step in taken if step.scale is not None):
        filters = _scaled_weights.setdefault((ref(weight.tensor), scales), filters)
    last = taken[-1].result
    with located(last.origin):
        weights, shifts = constant(filters, f"{last.name}_weight"), constant(bias.astype(dtype), f"{last.name}_bias")
    total = replace(conv, body=replace_nodes(conv.body, {weight: Read(weights, weight.args, weight.origin)}))
    # A model's task is named after its convolution, and a script's after the last tensor that it computes.
    name = conv.name if conv.origin.node else last.name
    with located(conv.origin):
        return last, define(conv.axes, total[conv.axes] + shifts[conv.axes[_CHANNEL]], name)
