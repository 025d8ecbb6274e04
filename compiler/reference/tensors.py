"""The values of tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from compiler.ir.expr import Read
from compiler.ir.tensor import Tensor, topological
from compiler.reference.evaluator import Evaluator, Points, pieces, shape_of, spread
from compiler.reference.simulation import Simulated, simulate

# A producer this small is computed whole. A larger one may be, as an im2col is, far larger than what is asked of it.
_WHOLE = 1 << 16
_DEEPEST = 24  # tensors computed on demand inside one another


class _Values:
    def __init__(self, given: Mapping[Tensor, np.ndarray]) -> None:
        self.arrays = {tensor: np.asarray(array) for tensor, array in given.items()}
        self.asked: Counter[Tensor] = Counter()
        self.evaluator = Evaluator(self.fetch)
        self.depth = 0

    def whole(self, wanted: Tensor) -> np.ndarray:
        if wanted not in self.arrays:
            if wanted.data is not None:
                self.arrays[wanted] = wanted.data
            elif isinstance(wanted, Simulated) and wanted.function and wanted.result:
                given = {buffer: self.whole(source) for buffer, source in wanted.sources}
                self.arrays[wanted] = simulate(wanted.function, given)[wanted.result]
            elif wanted.body is None:
                raise ValueError(f"no value was given for {wanted.name}")
            elif wanted.size:
                self.arrays[wanted] = self.at(wanted, spread({}, wanted.axes))
            else:
                self.arrays[wanted] = np.empty(wanted.shape, wanted.dtype.numpy)
        return self.arrays[wanted]

    def at(self, tensor: Tensor, points: Points) -> np.ndarray:
        assert tensor.body is not None
        if self.depth >= _DEEPEST:
            depth, self.depth = self.depth, 0
            for producer in topological(tensor.producers):
                self.whole(producer)
            self.depth = depth
        result = np.empty(shape_of(points), tensor.dtype.numpy)
        self.depth += 1
        with np.errstate(all="ignore"):
            for box, part in pieces(points, lambda part: prod(shape_of(part)) // 4):
                result[box] = self.evaluator.values([tensor.body], part)[0]
        self.depth -= 1
        return result

    def fetch(self, read: Read, indices: list[np.ndarray]) -> np.ndarray:
        tensor = read.tensor
        if not tensor.size:
            return np.zeros((), tensor.dtype.numpy)
        inside = [np.asarray(np.clip(index, 0, extent - 1)) for index, extent in zip(indices, tensor.shape)]
        points = dict(zip(tensor.axes, inside))
        self.asked[tensor] += prod(shape_of(points))
        if tensor in self.arrays or tensor.body is None or tensor.size <= max(_WHOLE, self.asked[tensor]):
            values = self.whole(tensor)[tuple(inside)]
        else:
            values = self.at(tensor, points)
        for index, clipped in zip(indices, inside):
            if (outside := index != clipped).any():  # a read out of range gives zero
                values = np.where(outside, tensor.dtype.numpy.type(0), values)
        return values


def evaluate(tensors: Sequence[Tensor], given: Mapping[Tensor, np.ndarray] | None = None) -> list[np.ndarray]:
    """Whole tensors, from arrays for the inputs (or for any other tensor, which is then not computed)."""
    values = _Values(given or {})
    return [values.whole(tensor) for tensor in tensors]


def sample_tensor(tensor: Tensor, given: Mapping[Tensor, np.ndarray], positions: np.ndarray) -> np.ndarray:
    """The elements at some row-major positions, computing no more of the producers than it pays to.

    The positions in one row of a matrix of them share what depends only on the indices that they agree in.
    """
    values = _Values(given)
    if tensor.body is None or isinstance(tensor, Simulated) or not tensor.shape or not tensor.size:
        return values.whole(tensor).reshape(-1)[positions]
    indices = np.unravel_index(positions, tensor.shape)
    shared = [index[:, :1] if index.ndim == 2 and (index == index[:, :1]).all() else index for index in indices]
    return np.broadcast_to(values.at(tensor, dict(zip(tensor.axes, shared))), positions.shape).copy()
