"""Folds all the scales between integers and the next quantised tensor into one factor for each, and one offset.

That serves a product's bias and ReLU, a residual addition and an average. Where nothing is left, as around a reshape or
a maximum, the bytes pass as they are.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from compiler.graph.passes.editing import apart, known_tensors, with_replacements
from compiler.graph.passes.quantised import as_quantised, as_rounding, element, is_byte, is_known, values_of
from compiler.graph.traits import decoded_tensors, is_dequantised, is_view
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, FLOAT64, INT32
from compiler.ir.expr import Expr, Op, Read, Reduce, Reducer
from compiler.ir.index import volume
from compiler.ir.tensor import Tensor, Workload, reduce, topological

_DEEPEST = 32
_FINEST = 1 << 12  # with factors that are no multiples of its inverse, ties are as rare as errors of rounding
_LARGEST_TABLE = 1 << 16  # of factors or offsets
_LARGEST_OFFSET = 1 << 16  # steps. Cancelling a larger zero point in float32 would leave a part of a step.
_MOST_SUMMED = 2**31 // 256
_NOTHING, _ONE = arith.const(0, FLOAT64), arith.const(1, FLOAT64)
_LOWEST, _HIGHEST = arith.lowest(FLOAT64), arith.highest(FLOAT64)


@dataclass(frozen=True)
class _Affine:
    """The sum of integers times their factors and of an offset, between bounds. All but the integers are constants."""

    factors: Mapping[Expr, Expr]
    offset: Expr = _NOTHING
    low: Expr = _LOWEST
    high: Expr = _HIGHEST
    is_maximum: bool = False  # of bytes, which is the lowest byte where that of floats is minus infinity

    @property
    def is_bounded(self) -> bool:
        return self.low is not _LOWEST or self.high is not _HIGHEST

    def scaled(self, change: Callable[[Expr], Expr]) -> "_Affine":
        low, high = (change(end) if self.is_bounded else end for end in (self.low, self.high))
        factors = {term: change(factor) for term, factor in self.factors.items()}
        return replace(self, factors=factors, offset=change(self.offset), low=low, high=high)

    def plus(self, other: "_Affine") -> "_Affine":
        terms = {**self.factors, **other.factors}
        factors = {term: self.factors.get(term, _NOTHING) + other.factors.get(term, _NOTHING) for term in terms}
        return _Affine(factors, self.offset + other.offset, is_maximum=self.is_maximum or other.is_maximum)

    def bounded(self, op: str, bound: Expr) -> "_Affine":
        return replace(self, low=arith.apply(op, self.low, bound), high=arith.apply(op, self.high, bound))


def fold_requantisation(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    decoded = decoded_tensors(order)  # these stay quantised, and so are terms
    known = known_tensors(order) - decoded - {one for t in decoded for one in t.producers if one.size == t.size}
    readers = Counter([*workload.outputs, *(source for tensor in order for source in tensor.producers)])
    replacements = {}
    for tensor in order:
        rounding = as_rounding(tensor) if tensor.size and tensor not in known else None
        if rounding and (body := _Folding(tensor, known, readers).requantised(*rounding)) is not None:
            replacements[tensor] = replace(tensor, body=body)
    return with_replacements(workload, replacements)


class _Folding:
    def __init__(self, tensor: Tensor, known: Container[Tensor], readers: Mapping[Tensor, int]) -> None:
        self.tensor, self.known, self.readers = tensor, known, readers

    def requantised(self, steps: Expr, zero: Expr) -> Expr | None:
        dtype, form = self.tensor.dtype, self._form(steps, _DEEPEST)
        if form is None or not form.factors or not self._is_parameter(zero):
            return None
        shift = arith.cast(zero, FLOAT64)
        form = form.bounded("max", dtype.limits[0] - shift).bounded("min", dtype.limits[1] - shift)
        parameters = [*form.factors.values(), form.offset, form.low, form.high]
        if not all(self._is_parameter(one) and np.isfinite(self._values(one)).all() for one in parameters):
            return None
        if any(is_byte(term.dtype) for term in form.factors) and abs(self._values(form.offset)).max() > _LARGEST_OFFSET:
            return None
        if (same := self._unchanged(form, shift)) is not None or form.is_maximum:
            return same
        ends = [self._values(end + shift) for end in (form.low, form.high)]
        is_whole = all((end == limit).all() for end, limit in zip(ends, dtype.limits))
        if is_whole and not self._may_tie(form, zero):
            form, zero = replace(form, offset=form.offset + shift), arith.const(0, dtype)
        terms = [arith.cast(term, FLOAT32) * self._table(factor) for term, factor in form.factors.items()]
        value = sum(terms, self._table(form.offset)) if self._values(form.offset).any() else sum(terms[1:], terms[0])
        # Hardware saturates to a type's own limits as it converts.
        low, high = (
            dtype.limits
            if is_whole and not self._values(zero).any()
            else (self._table(form.low), self._table(form.high))
        )
        whole = arith.cast(arith.apply("round", arith.clamp(value, low, high)), INT32)
        return arith.cast(
            whole + apart(arith.cast(zero, INT32), self.tensor) if self._values(zero).any() else whole, dtype
        )

    def _may_tie(self, form: _Affine, zero: Expr) -> bool:
        """Whether halves are common, as between equal scales, and an odd zero point would round them otherwise."""
        is_round = ((self._values(factor) * _FINEST % 1 == 0).any() for factor in form.factors.values())
        return bool((self._values(zero) % 2).any()) and all(is_round)

    def _unchanged(self, form: _Affine, shift: Expr) -> Expr | None:
        (term, factor), *others = form.factors.items()
        low, high = self.tensor.dtype.limits
        wanted = [(factor, 1), (form.offset + shift, 0), (form.low + shift, low), (form.high + shift, high)]
        is_same = all(np.allclose(self._values(value), number, 0, 1e-6) for value, number in wanted)
        return term if is_same and not others and term.dtype is self.tensor.dtype else None

    def _values(self, parameter: Expr) -> np.ndarray:
        return values_of(parameter, self.tensor)

    def _table(self, parameter: Expr) -> Expr:
        """Evaluated now, so that no float64 reaches a device."""
        read = apart(parameter, self.tensor)
        data = np.asarray(self._values(parameter), np.float32)
        return Read(replace(read.tensor, dtype=FLOAT32, axes=(), body=None, data=data), read.args, read.origin)

    def _is_parameter(self, value: Expr) -> bool:
        is_small = volume(value.vars) <= _LARGEST_TABLE and value.vars.issubset(self.tensor.axes)
        return is_small and is_known(value, self.known)

    def _form(self, value: Expr, depth: int) -> _Affine | None:
        if self._is_parameter(value):
            return _Affine({}, arith.cast(value, FLOAT64))
        if not depth or value.dtype.is_narrow_float:
            return None
        match value:
            case Read() if value.dtype.is_integer:
                return _Affine({value: _ONE})
            case Read(source, at) if source.body is not None and self._may_dissolve(source):
                return self._form(element(source, at), depth - 1)
            case Reduce(Reducer("sum" | "max")):
                return self._pooled(value)
            case Op("cast", (inner,)) if value.dtype.is_float or arith.holds(value.dtype, inner):
                return self._form(inner, depth - 1)
            case Op(op, (a, b)) if value.dtype.is_float or (value.lo, value.hi) != value.dtype.limits:
                left = self._form(a, depth - 1)
                right = left and self._form(b, depth - 1)
                return self._combined(op, left, right) if left and right else None
        return None

    def _may_dissolve(self, source: Tensor) -> bool:
        """Whether computing it here as well costs nothing."""
        is_own = source.size == self.tensor.size and self.readers[source] == 1
        return is_own or is_view(source) or is_dequantised(source)

    def _combined(self, op: str, a: _Affine, b: _Affine) -> _Affine | None:
        if op in ("add", "sub") and not (a.is_bounded or b.is_bounded):
            return a.plus(b if op == "add" else b.scaled(lambda part: -part))
        if op in ("mul", "min", "max") and not a.factors:
            a, b = b, a
        if b.factors or b.is_bounded or not self._is_parameter(b.offset):
            return None
        if op in ("min", "max"):
            return a.bounded(op, b.offset)
        if op in ("mul", "div") and (not a.is_bounded or (self._values(b.offset) > 0).all()):
            return a.scaled(lambda part: arith.apply(op, part, b.offset))
        return None

    def _pooled(self, pool: Reduce) -> _Affine | None:
        """The sum or the maximum, of the bytes themselves."""
        is_sum = pool.reducer.name == "sum"
        found = as_quantised(pool.args[0], 0 if is_sum else -math.inf)
        if found is None or found.scale is None or not is_byte(found.values.dtype) or volume(pool.axes) > _MOST_SUMMED:
            return None
        if not (self._is_parameter(found.scale) and self._is_parameter(found.zero)):
            return None
        scale = arith.cast(found.scale, FLOAT64)
        if is_sum:
            return _Affine({self._whole(reduce("sum", found.centred, pool.axes)): scale})
        if not (self._values(scale) > 0).all():
            return None
        most = self._whole(reduce("max", found.values, pool.axes, found.mask))
        return _Affine({most: scale}, -arith.cast(found.zero, FLOAT64) * scale, is_maximum=True)

    def _whole(self, total: Expr) -> Expr:
        return replace(self.tensor, dtype=total.dtype, body=total)[self.tensor.axes]
