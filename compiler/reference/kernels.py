"""The values of fused kernels."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from compiler.ir.buffer import Buffer
from compiler.ir.expr import Load
from compiler.ir.kernel import Kernel
from compiler.ir.unfused import Computation, Unfused
from compiler.reference.evaluator import Evaluator, Points, pieces, shape_of, spread
from compiler.reference.tensors import sample_tensor


def _written(
    kernel: Kernel, inputs: Sequence[np.ndarray], points: Points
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
        for _, part in pieces(spread(known, write.axes), lambda part: prod(shape_of(part))):
            index, value = np.broadcast_arrays(*evaluator.values([write.index, write.value], part))
            with np.errstate(all="ignore"):
                yield write.buffer, index.reshape(-1), value.reshape(-1).astype(write.buffer.dtype.numpy, copy=False)


def run_kernel(kernel: Kernel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A flat array for each of the kernel's outputs, from an array for each of its inputs."""
    outputs = {buffer: np.zeros(buffer.size, buffer.dtype.numpy) for buffer in kernel.outputs}
    for buffer, index, value in _written(kernel, inputs, spread({}, kernel.axes)):
        outputs[buffer][index] = value
    return list(outputs.values())


def sample_kernel(
    kernel: Computation, inputs: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each output, about `count` flat positions and their values; all of them if it has no more.

    Half the samples lie near the ends of axes, where tails and padding go wrong.
    """
    if isinstance(kernel, Unfused):
        given = {tensor: np.reshape(array, tensor.shape) for tensor, array in zip(kernel.manual.inputs, inputs)}
        outputs = kernel.workload.outputs
        drawn = [np.arange(t.size) if t.size <= count else _draw(t.size, count, rng) for t in outputs]
        return [(positions, sample_tensor(t, given, positions)) for t, positions in zip(outputs, drawn)]
    extents = [axis.extent for axis in kernel.axes]
    rows = max(count // max(prod(axis.extent for axis in write.axes) for write in kernel.writes), 16)
    if prod(extents) <= rows:
        points = spread({}, kernel.axes)
    else:
        points = {axis: _draw(axis.extent, rows, rng) for axis in kernel.axes}
    written = list(_written(kernel, inputs, points))
    parts = [[(index, value) for buffer, index, value in written if buffer == output] for output in kernel.outputs]
    return [(np.concatenate([i for i, _ in part]), np.concatenate([v for _, v in part])) for part in parts]


def _draw(extent: int, count: int, rng: np.random.Generator) -> np.ndarray:
    near_end = rng.integers(-4, 2, count) % extent
    drawn = np.where(rng.random(count) < np.linspace(-1, 1, count), near_end, rng.integers(0, extent, count))
    drawn[:2] = 0, extent - 1
    return drawn
