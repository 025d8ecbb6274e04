"""Random inputs at which a kernel's answer depends on all that it computes.

Drawn blindly, a quantised kernel's scales and bounds would saturate every result, and any code would pass. So the
operands that act as scales, offsets and bounds are fitted to the values that they meet, producers first.
"""

import math
from collections.abc import Sequence

import numpy as np

from compiler.ir.buffer import Buffer
from compiler.ir.dtype import INT32, UINT8
from compiler.ir.expr import Const, Expr, Load, Op, Var
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, nodes, ordered
from compiler.ir.unfused import Computation, Unfused, parts_of
from compiler.measure.answers import BLOCK, random_array
from compiler.reference.evaluator import Evaluator

STEPS = 40  # the typical size of a value that is rounded: a byte holds three times that on either side
CLIPPED = 0.05  # the share of values beyond each bound
_POINTS, _FEWEST_POINTS, _MOST_TERMS = 256, 16, 1 << 19
_POOLED = 16  # terms of an average that are not 0
_LOWER, _UPPER = ("max", "loose_max"), ("min", "loose_min")
_HOMOGENEOUS = ("add", "sub", "neg", "abs", "select", "cast", *_LOWER, *_UPPER)


def draw(kernel: Computation, rng: np.random.Generator, positive: bool = False) -> dict[Buffer, np.ndarray]:
    """A flat array for each input. `positive` is as in `random_array`."""
    arrays = {buffer: random_array(buffer.dtype.numpy, buffer.size, rng, positive) for buffer in kernel.inputs}
    if not isinstance(kernel, Unfused):
        fitter = _Fitter(arrays, rng)
        for part in parts_of(kernel):
            if not part.chooses and any(map(_has_parameter, nodes(*part.expressions))):
                with np.errstate(all="ignore"):
                    fitter.fit(part)
    return arrays


def _has_parameter(node: Expr) -> bool:
    if not isinstance(node, Op):
        return False
    return node.op == "round" or _is_dequantised(node) or (node.op in _LOWER + _UPPER and any(map(_scalar, node.args)))


def _is_dequantised(node: Expr) -> bool:
    match node:
        case Op("mul", factors) if node.dtype.is_float:
            return any(isinstance(one, Op) and one.op == "cast" and one.args[0].dtype.is_integer for one in factors)
    return False


def _loaded(value: Expr) -> Buffer | None:
    match value:
        case Op("cast", (inner,)):
            return _loaded(inner)
    return value.buffer if isinstance(value, Load) else None


def _scalar(value: Expr) -> Buffer | None:
    buffer = _loaded(value)
    return buffer if buffer and buffer.constant and buffer.size == 1 else None


def _offsets(value: Expr) -> list[Buffer]:
    """The constants among the terms of a sum."""
    if isinstance(value, Op) and value.op == "add":
        return [one for term in value.args for one in _offsets(term)]
    return [buffer] if (buffer := _loaded(value)) and buffer.constant and buffer.dtype.is_float else []


class _Fitter:
    def __init__(self, arrays: dict[Buffer, np.ndarray], rng: np.random.Generator) -> None:
        self._arrays, self._rng = arrays, rng
        self._settled: set[Buffer] = set()  # a rounding depends on them as they are
        self._points: dict[Var, np.ndarray] = {}
        self._evaluator = Evaluator(self._fetch)

    def fit(self, kernel: Kernel) -> None:
        terms = sum(volume(reduction.axes) for reduction in kernel.reductions) or 1
        count = max(_FEWEST_POINTS, min(_POINTS, _MOST_TERMS // terms))
        axes = ordered(frozenset[Var]().union(*[one.vars for one in kernel.expressions]))
        self._points = {axis: self._rng.integers(0, max(axis.extent, 1), count) for axis in axes}
        sums: set[Var] = set()
        self._thin(kernel, terms)
        for reduction in kernel.reductions:
            self._fit_all(reduction.sources, sums)
            totals = self._evaluator.reduce(reduction.reducer, reduction.sources, reduction.axes, self._points)
            self._points.update(zip(reduction.results, totals))
            sums.update(reduction.results)
        self._fit_all([write.value for write in kernel.writes], sums)

    def _thin(self, kernel: Kernel, terms: int) -> None:
        """Averages of many random bytes all round to one number, so most of what is pooled becomes 0."""
        sources = [source for one in kernel.reductions if one.reducer.name == "sum" for source in one.sources]
        match [buffer for buffer in buffers_in(*sources) if buffer.size > 1 and not buffer.sizes]:
            case [pooled] if pooled.dtype is UINT8 and pooled in self._arrays and terms > _POOLED:
                kept = np.resize(self._rng.random(min(pooled.size, BLOCK)) < _POOLED / terms, pooled.size)
                self._arrays[pooled] = self._arrays[pooled] * kept

    def _fit_all(self, roots: Sequence[Expr], sums: set[Var]) -> None:
        for node in nodes(*roots):
            match node:
                case Op("round", (steps,)):
                    self._fit_steps(steps)
                case Op("mul") if _is_dequantised(node):
                    self._rescale(node, 1)
                case Op(op) if op in _LOWER + _UPPER and node.dtype.is_float:
                    self._bound(node)
                case Op("cast", (Op("add", pair),)) if node.dtype.bits == 8 and pair[0].dtype is INT32:
                    for value, zero in (pair, pair[::-1]):
                        self._centre(value, _scalar(zero), sum(node.dtype.limits) / 2)
                case Op("add" | "sub", pair) if node.dtype is INT32:
                    for value, table in (pair, pair[::-1]):
                        self._spread(value, _loaded(table) if isinstance(value, Var) and value in sums else None)

    def _fit_steps(self, value: Expr) -> None:
        """A value that is rounded is spread about the middle of its fixed bounds, or else about 0."""
        clamps, ends = list[Op](), list[float]()
        while isinstance(value, Op) and value.op in _LOWER + _UPPER:
            clamps.append(value)
            ends += [one.value for one in value.args if isinstance(one, Const)]
            value = max(value.args, key=lambda one: len(one.vars))
        offsets = [one for one in _offsets(value) if one in self._arrays and one not in self._settled]
        for offset in offsets[:1]:
            self._arrays[offset] -= self._finite(value).mean().astype(offset.dtype.numpy)
        self._settled |= self._rescale(value, STEPS)
        for offset in offsets[:1] if len(ends) == 2 else ():
            self._arrays[offset] += offset.dtype.numpy.type(sum(ends) / 2)
        for clamp in reversed(clamps):
            self._bound(clamp)

    def _rescale(self, value: Expr, size: float) -> set[Buffer]:
        powers, found = self._powers(value), self._size(value)
        for buffer, power in powers.items() if found else ():
            self._arrays[buffer] = (self._arrays[buffer] * (size / found) ** power).astype(buffer.dtype.numpy)
        return set(powers)

    def _powers(self, value: Expr, depth: int = 16) -> dict[Buffer, int]:
        """The inputs to multiply (1) or divide (-1) by a number, so that `value` grows by it."""
        if not (value.dtype.is_float and depth):
            return {}
        match value:
            case Load(buffer) if buffer in self._arrays and buffer not in self._settled:
                return {buffer: 1}
            case Op("mul" | "div" as op, pair):
                a, b = (self._powers(one, depth - 1) for one in pair)
                b = {buffer: -power for buffer, power in b.items()} if op == "div" else b
                return min(filter(None, (a, b)), key=lambda found: sum(one.size for one in found), default={})
            case Op(op, operands) if op in _HOMOGENEOUS:
                return {buffer: power for one in operands for buffer, power in self._powers(one, depth - 1).items()}
        return {}

    def _bound(self, clamp: Op) -> None:
        for value, bound in zip(clamp.args, map(_scalar, clamp.args[::-1])):
            if bound and bound.dtype.is_float and bound not in self._settled and np.ptp(values := self._finite(value)):
                self._arrays[bound][0] = np.quantile(values, CLIPPED if clamp.op in _LOWER else 1 - CLIPPED)

    def _centre(self, value: Expr, zero: Buffer | None, middle: float) -> None:
        if zero and zero.dtype.is_integer:
            values = self._finite(value)
            self._arrays[zero][0] = int(np.clip(middle - (values.min() + values.max()) / 2, *zero.dtype.limits))

    def _spread(self, total: Expr, table: Buffer | None) -> None:
        """Beside a long sum, small corrections would not show if the wrong ones were read."""
        if table and table.constant and table.dtype is INT32 and (size := int(self._size(total))):
            self._arrays[table] = self._rng.integers(-size // 2, size // 2, table.size, np.int32, endpoint=True)

    def _size(self, value: Expr) -> float:
        return math.sqrt(np.square(self._finite(value)).mean())

    def _finite(self, value: Expr) -> np.ndarray:
        values = self._evaluator.values([value], self._points)[0].astype(np.float64)
        return values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)

    def _fetch(self, load: Load, indices: list[np.ndarray]) -> np.ndarray:
        """What an earlier link of a chain would have written is taken for noise."""
        if load.buffer in self._arrays and load.buffer.size:
            return self._arrays[load.buffer].take(indices[0], mode="clip")
        return random_array(load.dtype.numpy, indices[0].size, self._rng).reshape(indices[0].shape)
