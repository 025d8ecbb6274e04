"""Takes a product of quantised tensors in integers, with the scales and the zero points after the sum.

    sum((a - x) * (b - y)) = sum(a * b) - x * sum(b - y) - y * sum(a)

For constant weights `b`, the second sum is a constant, and `y` is usually 0.
"""

from collections.abc import Container
from dataclasses import replace
from enum import StrEnum

from compiler.findings import Origin
from compiler.graph.passes.borders import by_border
from compiler.graph.passes.editing import apart, known_tensors, with_replacements
from compiler.graph.passes.quantised import NO_ZERO, Quantised, as_quantised, is_byte, is_known, values_of
from compiler.graph.passes.signs import best_type, flipped, offset
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, FLOAT64, INT8, INT32, DType
from compiler.ir.expr import ZERO, Expr, Op, Read, Reduce, Reducer, Var
from compiler.ir.index import volume
from compiler.ir.rewrite import nodes, substitute
from compiler.ir.tensor import Tensor, Workload, reduce, topological
from compiler.targets import Target

_MOST_TERMS = (2**31 - 1) // 255**2
_SMALL_TABLE = 2048  # corrections


class Fallback(StrEnum):
    """Why a product of quantised tensors is taken in floats."""

    WEIGHTS_ONLY = "only its weights are quantised"
    ONE_OPERAND = "only one of its operands is quantised"
    WIDTH = "integer products take operands of 8 bits"
    SCALE = "an operand's scale varies along the summed axis"
    ZERO = "an operand's zero point varies along the summed axis"
    LENGTH = f"a sum of more than {_MOST_TERMS:,} products may overflow 32 bits"


def integer_products(workload: Workload, target: Target) -> Workload:
    order = topological(workload.outputs)
    known = known_tensors(order)
    replacements, flips = {}, dict[Tensor, Tensor]()
    for tensor in order:
        a, b = _operands(tensor)
        if a is None or b is None or tensor in known or _obstacle(tensor, a, b):
            continue
        a, b = (b, a) if a.values.tensor in known else (a, b)
        is_plain = tensor.dtype is INT32 and a.zero is b.zero is NO_ZERO and b.values.tensor not in known
        if not is_plain:
            replacements[tensor] = _Product(tensor, known, target, flips).of(a, b)
    return with_replacements(workload, replacements)


def fallbacks(workload: Workload) -> dict[Origin, str]:
    """For each product that stays in floats though activations are quantised: why."""
    order, found = topological(workload.outputs), {}
    known = known_tensors(order)
    if not any(_is_quantising(tensor) for tensor in order if tensor not in known):
        return {}
    for tensor in order:
        a, b = _operands(tensor) if tensor.dtype.is_float else (None, None)
        if a is not None and b is not None:
            found[tensor.origin] = _obstacle(tensor, a, b)
        elif (one := a or b) is not None:
            found[tensor.origin] = Fallback.WEIGHTS_ONLY if one.values.tensor in known else Fallback.ONE_OPERAND
    return found


def _is_quantising(tensor: Tensor) -> bool:
    rounds = tensor.body is not None and any(isinstance(node, Op) and node.op == "round" for node in nodes(tensor.body))
    return rounds and tensor.dtype.is_narrow_integer


def _operands(product: Tensor) -> tuple[Quantised | None, Quantised | None]:
    match product.body:
        case Reduce(Reducer("sum"), (Op("mul", factors),), axes) if product.size and volume(axes):
            if product.dtype is INT32 or (product.dtype.is_float and product.dtype is not FLOAT64):
                units = {axis: ZERO for axis in axes if axis.extent == 1}
                a, b = (as_quantised(substitute(factor, units)) for factor in factors)
                return a, b
    return None, None


def _obstacle(product: Tensor, *operands: Quantised) -> str:
    assert isinstance(product.body, Reduce)
    summed = product.body.axes
    if not all(is_byte(one.values.dtype) for one in operands):
        return Fallback.WIDTH
    if any(one.scale is not None and not one.scale.vars.isdisjoint(summed) for one in operands):
        return Fallback.SCALE
    if any(not one.zero.vars.isdisjoint(summed) for one in operands):
        return Fallback.ZERO
    if product.dtype.is_float and volume(summed) > _MOST_TERMS:
        return Fallback.LENGTH
    return ""


class _Product:
    def __init__(self, tensor: Tensor, known: Container[Tensor], target: Target, flips: dict[Tensor, Tensor]) -> None:
        assert isinstance(tensor.body, Reduce)
        self.tensor, self.summed, self.known, self.target, self.flips = tensor, tensor.body.axes, known, target, flips

    def of(self, a: Quantised, b: Quantised) -> Tensor:
        tensor = self.tensor
        a, b = self._with_plain_zero(a), self._with_plain_zero(b)
        if (total := self._hoisted(a, b)) is None:
            total = self._total(a.centred * b.centred)
        if tensor.dtype is INT32:
            return replace(tensor, body=total)
        value = arith.cast(replace(tensor, dtype=INT32, body=total)[tensor.axes], FLOAT32)
        if scales := [one.scale for one in (a, b) if one.scale is not None]:
            scale = scales[0] * scales[1] if scales[1:] else scales[0]
            value *= apart(scale, tensor) if volume(scale.vars) < tensor.size or is_known(scale, self.known) else scale
        return replace(tensor, body=arith.cast(value, tensor.dtype))

    def _total(self, term: Expr) -> Expr:
        return replace(self.tensor, dtype=INT32, body=reduce("sum", term, self.summed))[self.tensor.axes]

    def _with_plain_zero(self, operand: Quantised) -> Quantised:
        if is_known(operand.zero, self.known) and not values_of(operand.zero, self.tensor).any():
            return replace(operand, zero=NO_ZERO)
        return operand

    def _signed_as(self, operand: Quantised, dtype: DType) -> Quantised:
        source = operand.values.tensor
        if source.dtype is dtype:
            return operand
        if source not in self.flips:
            axes = source.axes or tuple(Var(f"flip{dim}", extent) for dim, extent in enumerate(source.shape))
            self.flips[source] = replace(source, dtype=dtype, axes=axes, body=flipped(source[axes]), data=None)
        values = Read(self.flips[source], operand.values.args, operand.values.origin)
        return self._with_plain_zero(replace(operand, values=values, zero=operand.zero - offset(source.dtype)))

    def _hoisted(self, a: Quantised, b: Quantised) -> Expr | None:
        """None if a correction would cost about as much as the product."""
        tensor, weights = self.tensor, b.values.tensor
        a = self._signed_as(a, best_type(a.values.dtype, a.zero, tensor, self.known, self.target))
        b = self._signed_as(
            b, best_type(weights.dtype, b.zero, tensor, self.known, self.target) if self.target.is_gpu else INT8
        )
        # Past a run-time size a term must be 0. Padding is the zero point, so that no correction varies with it.
        tests = arith.conjuncts(a.mask & b.mask)
        live = arith.all_of(*[test for test in tests if test.vars.isdisjoint(tensor.axes)])
        left, right = self._filled(a, live), self._filled(b, live)
        corrections = []
        if a.zero is not NO_ZERO:
            term, room = arith.select(live, b.centred, 0), max(weights.size // 2, _SMALL_TABLE)
            if weights not in self.known:
                sums = self._sums(term, tensor.size // 4)
            elif self.target.is_gpu and (table := by_border(a.mask, term, tensor, room)) is not None:
                sums, left = table, arith.cast(arith.select(a.mask & live, a.values, 0), INT32)
            else:
                sums = self._sums(term, room)
            if sums is None:
                return None
            is_table = weights in self.known and is_known(a.zero, self.known) and not a.zero.vars
            corrections.append(self._scaled(sums, a.zero) if is_table else a.zero * sums)
        if b.zero is not NO_ZERO:
            if (sums := self._sums(left, tensor.size // 4)) is None:
                return None
            corrections.append(b.zero * sums)
        total = self._total(left * right)
        return total - sum(corrections[1:], corrections[0]) if corrections else total

    def _filled(self, operand: Quantised, live: Expr) -> Expr:
        inside = arith.all_of(*[test for test in arith.conjuncts(operand.mask) if test not in arith.conjuncts(live)])
        if operand.zero is NO_ZERO:
            return arith.cast(arith.select(live & inside, operand.values, 0), INT32)
        padding = apart(arith.cast(operand.zero, operand.values.dtype), self.tensor)
        return arith.cast(arith.select(live, arith.select(inside, operand.values, padding), 0), INT32)

    def _sums(self, term: Expr, most: int) -> Read | None:
        total = reduce("sum", term, self.summed)
        return apart(total, self.tensor) if volume(total.vars) <= max(most, 1) else None

    @staticmethod
    def _scaled(sums: Read, factor: Expr) -> Read:
        """One constant table, and not two."""
        table = sums.tensor
        return Read(replace(table, body=factor * table[table.axes]), sums.args, sums.origin)
