"""The exact reference: every tensor of a model, computed node by node, of which a range and a sample are kept."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from compiler.ir.arrays import is_float, kind

if TYPE_CHECKING:
    from compiler.frontend.onnx.model import Model
    from compiler.frontend.onnx.stepping import Review

ELEMENTS = 1 << 25  # kept of all tensors together
QUICK = 1 << 13  # kept of one tensor, unless a difference is being looked for
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Summary:
    shape: tuple[int, ...]
    low: float | None  # of the finite values
    high: float | None
    not_finite: int
    positions: np.ndarray  # row-major. Tensors of one size share this array.
    values: np.ndarray

    def sample(self, array: np.ndarray) -> np.ndarray:
        """The same elements of another value of this tensor, whatever its strides."""
        return array.flat[self.positions]


@dataclass(frozen=True)
class Exact:
    tensors: dict[str, Summary]  # producers first
    outputs: dict[str, np.ndarray]  # whole


def compute(
    model: "Model", inputs: dict[str, np.ndarray], most: int = ELEMENTS, review: "Review | None" = None
) -> Exact:
    from compiler.frontend.onnx.stepping import steps

    names = [value.name for value in model.graph.output]
    most = min(most, ELEMENTS // (len(inputs) + sum(len(node.output) for node in model.graph.node) + 1))
    tensors: dict[str, Summary] = {}
    outputs = {name: model.weights[name] for name in names if name in model.weights}
    for results in chain([inputs], steps(model, inputs, review)):
        tensors |= {name: summarise(value, most) for name, value in results.items() if is_numeric(value)}
        outputs |= {name: value for name, value in results.items() if name in names}
    return Exact(tensors, {name: outputs[name] for name in names})


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and kind(value.dtype) in "biuf"


def summarise(array: np.ndarray, most: int) -> Summary:
    flat, ends, not_finite = array.reshape(-1), [], 0
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        span, others = _span_of_halves(part) if is_float(part) and part.itemsize == 2 else _span(part)
        not_finite += others
        ends += span
    where = positions(flat.size, most)
    return Summary(array.shape, min(ends, default=None), max(ends, default=None), not_finite, where, flat[where])


def _span(values: np.ndarray) -> tuple[list[float], int]:
    """The least and the greatest of the finite values, and how many others there are."""
    span = [float(values.min()), float(values.max())]
    if np.isfinite(span).all():
        return span, 0
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())] if finite.size else [], values.size - finite.size


def _span_of_halves(values: np.ndarray) -> tuple[list[float], int]:
    """NumPy compares and converts halves slowly, but as integers with their signs they are in the same order."""
    bits = values.view(np.int16)
    sizes, signs = bits & 0x7FFF, bits >> 15
    ranks, finite = (sizes ^ signs) - signs, sizes < np.array(np.inf, values.dtype).view(np.int16)
    if not (count := int(np.count_nonzero(finite))):
        return [], values.size
    if count < values.size:  # one of the finite ones stands in for the others
        ranks = ranks * finite + ranks[finite.argmax()] * ~finite
    ends = np.array([ranks.min(), ranks.max()], np.int16)
    return (np.sign(ends) * np.abs(ends).view(values.dtype).astype(np.float64)).tolist(), values.size - count


@lru_cache(256)
def positions(size: int, most: int) -> np.ndarray:
    """All, or a random sample with both ends, in order."""
    if size <= most:
        return np.arange(size)
    return np.unique(np.concatenate([[0, size - 1], np.random.default_rng(0).integers(0, size, most)]))
