"""The values of fused kernels."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from compiler.ir.buffer import Buffer
from compiler.ir.chain import Chain
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.index import stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, loads, ordered
from compiler.ir.unfused import Computation, Unfused, parts_of
from compiler.reference.evaluator import Evaluator, Points, pieces, shape_of, spread
from compiler.reference.tensors import sample_tensor

_FEWEST_ROWS = 24


def at_sizes(index: Expr, arrays: Mapping[Buffer, np.ndarray], points: Points) -> np.ndarray:
    """An index that loads nothing but run-time sizes, at some points."""
    return Evaluator(lambda load, at: arrays[load.buffer].reshape(-1)[at[0]]).values([index], points)[0]


def extents(kernel: Kernel, arrays: Mapping[Buffer, np.ndarray]) -> dict[Var, int]:
    """The true extents of the axes that have limits. One that a chain itself counts is taken at its capacity."""
    known = {axis: limit for axis, limit in kernel.limits.items() if all(b in arrays for b in buffers_in(limit))}
    return {axis: min(max(int(at_sizes(limit, arrays, {})), 0), axis.extent) for axis, limit in known.items()}


def _written(
    kernel: Kernel, inputs: Sequence[np.ndarray], points: Points, ends: Mapping[Var, int] | None = None
) -> Iterator[tuple[Buffer, np.ndarray, np.ndarray]]:
    """The positions and values that the kernel stores at `points` of its axes, piece by piece."""
    arrays = {buffer: np.asarray(array).reshape(-1) for buffer, array in zip(kernel.inputs, inputs, strict=True)}

    def fetch(load: Load, indices: list[np.ndarray]) -> np.ndarray:
        return arrays[load.buffer].take(indices[0], mode="clip")

    evaluator, known = Evaluator(fetch), dict(points)
    for reduction in kernel.reductions:
        totals = evaluator.reduce(reduction.reducer, reduction.sources, reduction.axes, known)
        known.update(zip(reduction.results, totals))
    for write in kernel.writes:
        for _, part in pieces(spread(known, write.axes, ends), lambda part: prod(shape_of(part))):
            index, value = np.broadcast_arrays(*evaluator.values([write.index, write.value], part))
            with np.errstate(all="ignore"):
                yield write.buffer, index.reshape(-1), value.reshape(-1).astype(write.buffer.dtype.numpy, copy=False)


def run_kernel(kernel: Kernel | Chain, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A flat array for each of the kernel's outputs, from an array for each of its inputs."""
    arrays = dict(zip(kernel.inputs, inputs, strict=True))
    for part in parts_of(kernel):
        arrays |= _computed(part, arrays, spread({}, part.axes))
    return [arrays[buffer] for buffer in kernel.outputs]


def _computed(kernel: Kernel, arrays: Mapping[Buffer, np.ndarray], points: Points) -> dict[Buffer, np.ndarray]:
    """The outputs, with zeros where `points` write nothing. Pages of zeros take no memory until they are touched."""
    outputs = {buffer: np.zeros(buffer.size, buffer.dtype.numpy) for buffer in kernel.outputs}
    for buffer, index, value in _written(kernel, [arrays[buffer] for buffer in kernel.inputs], points):
        outputs[buffer][index] = value
    return outputs


def sample_kernel(
    kernel: Computation, inputs: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each output, about `count` flat positions and their values; all of them if it has no more.

    Half the samples lie near the ends of axes, where tails and padding go wrong. None lies past an axis's limit.
    """
    if isinstance(kernel, Unfused):
        given = {tensor: np.reshape(array, tensor.shape) for tensor, array in zip(kernel.manual.inputs, inputs)}
        outputs = kernel.workload.outputs
        drawn = [np.arange(t.size) if t.size <= count else _draw(t.size, count, rng) for t in outputs]
        return [(positions, sample_tensor(t, given, positions)) for t, positions in zip(outputs, drawn)]
    if isinstance(kernel, Chain):
        return _sample_chain(kernel, inputs, count, rng)
    ends = extents(kernel, dict(zip(kernel.inputs, inputs)))
    return _samples(kernel, inputs, _points(kernel.axes, max(count // _row_length(kernel), 16), ends, rng))


def _points(axes: Sequence[Var], count: int, ends: Mapping[Var, int], rng: np.random.Generator) -> Points:
    lengths = [ends.get(axis, axis.extent) for axis in axes]
    if prod(lengths) <= count:
        return spread({}, axes, ends)
    return {axis: _draw(length, count, rng) for axis, length in zip(axes, lengths)}


def _row_length(kernel: Kernel) -> int:
    return max(volume(write.axes) for write in kernel.writes)


def _samples(kernel: Kernel, inputs: Sequence[np.ndarray], points: Points) -> list[tuple[np.ndarray, np.ndarray]]:
    ends = extents(kernel, dict(zip(kernel.inputs, inputs)))
    if any(ends.get(axis) == 0 for axis in kernel.axes):
        return [(np.empty(0, np.int64), np.empty(0, buffer.dtype.numpy)) for buffer in kernel.outputs]
    written = list(_written(kernel, inputs, points, ends))
    parts = [[(index, value) for buffer, index, value in written if buffer == output] for output in kernel.outputs]
    return [(np.concatenate([i for i, _ in part]), np.concatenate([v for _, v in part])) for part in parts]


def _sample_chain(
    chain: Chain, inputs: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Draws points of the last link, and computes only what those need of the others."""
    last, arrays = chain.parts[-1], dict(zip(chain.inputs, inputs, strict=True))
    inner = [load for load in loads(*last.expressions) if load.buffer not in chain.inputs]
    # Along the other axes, more samples need nothing more.
    costly = [axis for axis in last.axes if any(axis in load.vars for load in inner)]
    free = [axis for axis in last.axes if axis not in costly]
    rows = max(count // (volume(free) * _row_length(last)), _FEWEST_ROWS)
    ends = extents(last, arrays)
    points = {last: spread(_points(costly, rows, ends, rng), free, ends)}
    for part in reversed(chain.parts[:-1]):
        points[part] = _needed(part, points, arrays)
    for part in chain.parts[:-1]:
        arrays |= _computed(part, arrays, points[part])
    leaving = [last, *(part for part in chain.parts[:-1] if part.outputs[0] in chain.outputs)]
    return [one for part in leaving for one in _samples(part, [arrays[b] for b in part.inputs], points[part])]


def _needed(
    kernel: Kernel, readers: Mapping[Kernel, Points], arrays: Mapping[Buffer, np.ndarray]
) -> dict[Var, np.ndarray]:
    """The points of a kernel, within its limits, that write what others read at theirs."""
    shape, writes = [axis.extent for axis in kernel.axes], {write.buffer: write for write in kernel.writes}
    ends, wanted = extents(kernel, arrays), []
    for reader, points in readers.items():
        for load in (load for load in loads(*reader.expressions) if load.buffer in writes):
            moves = buffers_in(writes[load.buffer].index)
            if moves or not _follows_from(load.index, reader, arrays):
                return spread({}, kernel.axes, ends)
            everywhere = spread(points, ordered(load.index.vars.difference(points)), extents(reader, arrays))
            index = at_sizes(load.index, arrays, everywhere).reshape(-1)
            digits = [index // (stride(writes[load.buffer].index, axis) or 1) % axis.extent for axis in kernel.axes]
            wanted.append(np.ravel_multi_index(digits, shape).reshape(-1))
    if not shape:
        return {}
    if not wanted:
        return spread({}, kernel.axes, ends)
    found = dict(zip(kernel.axes, np.unravel_index(np.unique(np.concatenate(wanted)), shape)))
    inside = np.all([at < ends.get(axis, axis.extent) for axis, at in found.items()], axis=0)
    return {axis: at[inside] for axis, at in found.items()}


def _follows_from(index: Expr, kernel: Kernel, arrays: Mapping[Buffer, np.ndarray]) -> bool:
    """Whether it depends only on axes and on the sizes among these arrays."""
    results = (result for reduction in kernel.reductions for result in reduction.results)
    return index.vars.isdisjoint(results) and all(buffer.sizes and buffer in arrays for buffer in buffers_in(index))


def _draw(extent: int, count: int, rng: np.random.Generator) -> np.ndarray:
    near_end = rng.integers(-4, 2, count) % extent
    drawn = np.where(rng.random(count) < np.linspace(-1, 1, count), near_end, rng.integers(0, extent, count))
    drawn[:2] = 0, extent - 1
    return drawn
