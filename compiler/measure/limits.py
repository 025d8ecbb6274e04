"""A kernel at some run-time sizes: how much of its work is needed there, and which elements that work touches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from compiler import reference
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Expr, Var
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, loads, ordered
from compiler.ir.unfused import Computation, parts_of
from compiler.reference.evaluator import spread
from compiler.schedule import contraction

CAPACITY = 1 << 30  # as a size, it is clamped to the most of its range
_MOST_TABULATED = 1 << 24

Sizes = Mapping[Buffer, np.ndarray]  # for each of a kernel's inputs that holds sizes
Values = tuple[tuple[int, ...], ...]  # the same as plain data, in order. An input that has none gets the capacities.


def filled(kernel: Computation, values: Values = ()) -> dict[Buffer, np.ndarray]:
    buffers = [buffer for buffer in kernel.inputs if buffer.sizes]
    given = dict(zip(buffers, values))
    return {buffer: np.resize(np.array(given.get(buffer) or CAPACITY, np.int32), buffer.size) for buffer in buffers}


def needs(kernel: Computation, values: Values = ()) -> tuple[int, int]:
    """Its flops and its traffic at these sizes."""
    parts, sizes = parts_of(kernel), filled(kernel, values)
    if not sizes:
        return sum(map(_flops, parts)), kernel.traffic
    flops, touched = 0.0, dict.fromkeys(kernel.inputs + kernel.outputs, 0.0)
    for part in parts:
        extents = reference.extents(part, sizes)
        nests = [one.axes for one in part.reductions] + [one.axes for one in part.writes]
        inner = max(nests, key=lambda axes: _volume(axes, {}))
        flops += _flops(part) * _share((*part.axes, *inner), extents)
        for buffer, index in _accesses(part):
            axes = [axis for axis in index.vars if axis.dtype is INDEX]
            whole = min(_volume(axes, {}), buffer.size)
            touched[buffer] = max(touched.get(buffer, 0.0), whole * _share(axes, extents))
    bits = sum(touched[buffer] * buffer.dtype.bits for buffer in kernel.inputs + kernel.outputs)
    return round(flops), round(bits / 8)


def _flops(kernel: Kernel) -> int:
    """A product's operands are dequantised once, and not again for each term that they are in."""
    found = contraction.recognise(kernel)
    return 2 * prod(found.sizes) + replace(kernel, reductions=()).flops if found else kernel.flops


def most_written(kernel: Computation, values: Values) -> int:
    """The bytes of the largest tensor that it computes, whether or not a family stores that."""
    sizes = filled(kernel, values)
    return max(
        _volume((*part.axes, *write.axes), reference.extents(part, sizes)) * write.buffer.dtype.bytes
        for part in parts_of(kernel)
        for write in part.writes
    )


def read(kernel: Computation, buffer: Buffer, sizes: Sizes) -> np.ndarray | None:
    """The positions in an input that are needed. None if they follow from data, or are too many to list."""
    accesses = [
        (part, one.index) for part in parts_of(kernel) for one in loads(*part.expressions) if one.buffer == buffer
    ]
    return _positions(accesses, buffer, sizes)


def written(kernel: Computation, buffer: Buffer, sizes: Sizes) -> np.ndarray | None:
    """The same for an output."""
    accesses = [(part, write.index) for part in parts_of(kernel) for write in part.writes if write.buffer == buffer]
    return _positions(accesses, buffer, sizes)


def _positions(accesses: Sequence[tuple[Kernel, Expr]], buffer: Buffer, sizes: Sizes) -> np.ndarray | None:
    touched = np.zeros(buffer.size, bool)
    for part, index in accesses:
        axes, extents = ordered(index.vars), reference.extents(part, sizes)
        results = {result for reduction in part.reductions for result in reduction.results}
        is_known = sizes.keys() >= set(buffers_in(index, *part.limits.values())) and results.isdisjoint(axes)
        if not is_known or _volume(axes, extents) > _MOST_TABULATED:
            return None
        if 0 not in (extents.get(axis) for axis in part.axes):
            places = reference.at_sizes(index, sizes, spread({}, axes, extents)).reshape(-1)
            touched[places[(places >= 0) & (places < buffer.size)]] = True
    return np.flatnonzero(touched)


def _accesses(kernel: Kernel) -> list[tuple[Buffer, Expr]]:
    loaded = [(load.buffer, load.index) for load in loads(*kernel.expressions)]
    return loaded + [(write.buffer, write.index) for write in kernel.writes]


def _volume(axes: Sequence[Var], extents: Mapping[Var, int]) -> int:
    return prod(extents.get(axis, axis.extent) for axis in axes)


def _share(axes: Sequence[Var], extents: Mapping[Var, int]) -> float:
    return prod(extents[axis] / axis.extent for axis in axes if axis in extents)
