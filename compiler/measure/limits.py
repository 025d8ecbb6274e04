"""A kernel at some run-time sizes: how much of its work is needed there, and which elements that work touches."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from compiler import reference
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Var
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, ordered
from compiler.ir.unfused import Computation, parts_of
from compiler.reference.evaluator import spread

CAPACITY = 1 << 30  # as a size, it is clamped to the most of its range
_MOST_TABULATED = 1 << 24

Sizes = Mapping[Buffer, np.ndarray]  # for each of a kernel's inputs that holds sizes


def filled(kernel: Computation, values: Sequence[Sequence[int]] = ()) -> dict[Buffer, np.ndarray]:
    """`values` are in the order of those inputs. One that has none gets the capacities."""
    buffers = [buffer for buffer in kernel.inputs if buffer.sizes]
    given = dict(zip(buffers, values))
    return {buffer: np.resize(np.array(given.get(buffer) or CAPACITY, np.int32), buffer.size) for buffer in buffers}


def shares(kernel: Computation, sizes: Sizes) -> tuple[float, float]:
    """Of its arithmetic and of its traffic at capacity, what is needed at these sizes."""
    parts = parts_of(kernel)
    if not any(part.limits for part in parts):
        return 1.0, 1.0
    flops, touched = 0.0, dict.fromkeys(kernel.inputs + kernel.outputs, 0.0)
    for part in parts:
        extents = reference.extents(part, sizes)
        inner = max((one.axes for one in (*part.reductions, *part.writes)), key=lambda axes: _volume(axes, {}))
        flops += part.flops * _share((*part.axes, *inner), extents)
        for buffer, index in _accesses(part):
            touched[buffer] = max(touched.get(buffer, 0.0), _share(ordered(index.vars), extents))
    whole = {b: min(sum(part.touched.get(b, 0) for part in parts), b.size) * b.dtype.bytes for b in kernel.inputs}
    whole |= {buffer: buffer.bytes for buffer in kernel.outputs}
    traffic = sum(size * touched[buffer] for buffer, size in whole.items())
    return flops / (kernel.flops or 1), traffic / (sum(whole.values()) or 1)


def most_written(kernel: Computation, sizes: Sizes) -> int:
    """The bytes of the largest tensor that it computes, whether or not a family stores that."""
    return max(
        _volume((*part.axes, *write.axes), reference.extents(part, sizes)) * write.buffer.dtype.bytes
        for part in parts_of(kernel)
        for write in part.writes
    )


def positions(kernel: Computation, buffer: Buffer, sizes: Sizes) -> list[np.ndarray] | None:
    """Where each of the needed accesses to a buffer goes. None if that follows from data, or is slow to list."""
    found = []
    for part in parts_of(kernel):
        extents = reference.extents(part, sizes)
        for index in {index for accessed, index in _accesses(part) if accessed == buffer}:
            axes = ordered(index.vars)
            results = {result for reduction in part.reductions for result in reduction.results}
            if loads(index) or results.intersection(axes) or _volume(axes, extents) > _MOST_TABULATED:
                return None
            places = reference.at_sizes(index, sizes, spread({}, axes, extents)).reshape(-1)
            found.append(places[(places >= 0) & (places < buffer.size)])
    return found


def _accesses(kernel: Kernel) -> list[tuple[Buffer, Expr]]:
    read = [(load.buffer, load.index) for load in loads(*kernel.expressions)]
    return read + [(write.buffer, write.index) for write in kernel.writes]


def _volume(axes: Sequence[Var], extents: Mapping[Var, int]) -> int:
    return prod(extents.get(axis, axis.extent) for axis in axes)


def _share(axes: Sequence[Var], extents: Mapping[Var, int]) -> float:
    return prod(extents[axis] / axis.extent for axis in axes if axis in extents)
