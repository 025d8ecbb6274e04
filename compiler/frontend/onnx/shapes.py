"""Evaluates a model's shape arithmetic where sizes vary: small tensors whose elements are formulas in them."""

from collections.abc import Sequence
from fractions import Fraction
from math import gcd, prod

import numpy as np

from compiler import reference
from compiler.ir import arith, index, sizes
from compiler.ir.dtype import BOOL, DType
from compiler.ir.expr import Const, Expr, Op, Read, Reduce
from compiler.ir.prove import opened
from compiler.ir.rewrite import combine, nodes, sizes_in, substitute, transform
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor, compute, define

MOST_ELEMENTS = 64
_EXACT = 1 << 22  # up to here, float32 sums and quotients of whole numbers round to the right side of one
_MOST_DENOMINATOR = 1 << 10
_ROUNDINGS = ("floor", "ceil", "trunc")


class _Opaque(Exception):
    """The element depends on data."""


def is_small(tensor: Tensor) -> bool:
    return not any(isinstance(extent, Size) for extent in tensor.shape) and tensor.size <= MOST_ELEMENTS


def of_elements(elements: Sequence[Expr], shape: Sequence[int], dtype: DType, name: str) -> Tensor:
    def element(*at: Expr) -> Expr:
        flat, value = index.flatten(at, shape), elements[-1] if elements else arith.const(0, dtype)
        for position in reversed(range(len(elements) - 1)):
            value = arith.select(flat <= position, elements[position], value)
        return value

    return compute(shape, element, name)


def elements_of(tensor: Tensor) -> list[Expr] | None:
    """In row-major order, if it is small and follows from constants and sizes alone."""
    if not is_small(tensor):
        return None
    known: dict[tuple[Tensor, tuple[int, ...]], Expr] = {}
    try:
        return [_element(tensor, at, known) for at in np.ndindex(tensor.shape)]
    except (_Opaque, RecursionError):
        return None


def number(element: Expr) -> int | float | None:
    """A whole number may be a Size. None for a fraction that varies."""
    if isinstance(element, Const):
        return element.value
    if (ratio := _ratio(element)) is None or ratio[1] != 1:
        return None
    return sizes.of(ratio[0])


def _element(tensor: Tensor, at: tuple[int, ...], known: dict[tuple[Tensor, tuple[int, ...]], Expr]) -> Expr:
    if tensor.data is not None:
        inside = all(0 <= i < extent for i, extent in zip(at, tensor.shape))
        return arith.const(tensor.data[at].item() if inside else 0, tensor.dtype)
    if tensor.body is None:
        raise _Opaque

    def change(node: Expr) -> Expr:
        if isinstance(node, Read) and not node.tensor.sizes:
            if not all(isinstance(i, Const) for i in node.args):
                raise _Opaque
            return _element(node.tensor, tuple(i.lo for i in node.args), known)
        return _on_indices(node)

    if (tensor, at) not in known:
        body = substitute(tensor.body, dict(zip(tensor.axes, map(index.as_index, at))))
        known[tensor, at] = transform(_written_out(body), change)
    return known[tensor, at]


def _written_out(body: Expr) -> Expr:
    def change(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        extents = [axis.extent for axis in node.axes]
        if any(isinstance(extent, Size) for extent in extents) or prod(extents) > MOST_ELEMENTS:
            raise _Opaque
        total = node.reducer.identity
        for at in np.ndindex(*extents):
            point = dict(zip(node.axes, map(index.as_index, at)))
            total = combine(node.reducer, total, [substitute(source, point) for source in node.args])
        return total[node.which]

    return transform(body, change) if any(isinstance(node, Reduce) for node in nodes(body)) else body


def _on_indices(node: Expr) -> Expr:
    """Whole-number arithmetic moves into the algebra of indices, where it cancels and compares."""
    if not isinstance(node, Op) or node.op == "size" or node.dtype.is_float:
        return node
    if node.op == "cast" and node.args[0].dtype.is_float:
        found = _rounded("trunc", _ratio(node.args[0])) or _fitted(arith.apply("trunc", node.args[0]))
        return node if found is None or node.dtype is BOOL else arith.cast(found[0], node.dtype)
    operands = node.args[1:] if node.op == "select" else node.args
    lifted = [ratio[0] for arg in operands if arg.dtype.is_integer and (ratio := _ratio(arg))]
    if node.op in ("cast", "bitcast") or len(lifted) < len(operands):
        return node
    if node.op == "select":
        value = arith.select(node.args[0], *lifted)
    elif node.op in ("div", "floordiv") and lifted[0].lo >= 0 and lifted[1].lo >= 0:
        value = sizes.expression(sizes.of(lifted[0]) // (sizes.of(lifted[1]) or 1)) if lifted[1].hi else lifted[1]
    elif node.op == "eq" and sizes.of(lifted[0]) == sizes.of(lifted[1]):
        value = arith.const(True, BOOL)
    else:
        value = arith.apply(node.op, *lifted)
    return arith.cast(value, node.dtype)


Ratio = tuple[Expr, int]


def _ratio(value: Expr) -> Ratio | None:
    """An index over a whole number, where that is exactly the value."""
    if value.dtype is DType.INDEX:
        return (value, 1) if sizes.is_formula(value) else None
    found = None
    match value:
        case Const(constant) if np.isfinite(constant):
            exact = Fraction(constant)
            found = index.as_index(exact.numerator), exact.denominator
        case Op("cast", (inner,)) if inner.dtype is BOOL:
            found = _ratio(arith.select(inner, 1, 0))
        case Op("cast", (inner,)) if value.dtype.is_float or not inner.dtype.is_float:
            found = _ratio(inner)
        case Op(op, (inner,)) if op in _ROUNDINGS:
            found = _rounded(op, _ratio(inner)) or _fitted(value)
        case Op("round", _):
            found = _fitted(value)
        case Op(op, (left, right)) if (a := _ratio(left)) and (b := _ratio(right)) and value.dtype.is_float:
            found = _combined(op, a, b)
    if found is None or not value.dtype.is_float:
        return found if found is None or arith.holds(value.dtype, found[0]) else None
    limit = min(_EXACT, 1 << value.dtype.fraction_bits)
    return found if found[1] <= _MOST_DENOMINATOR and max(-found[0].lo, found[0].hi) <= limit else None


def _fitted(value: Expr) -> Ratio | None:
    """A rounded float that follows from one size, such as `floor(n * 0.7)`, if some `(p * n + c) // q` is always it."""
    leaves, ((free,), variables) = sizes_in(value), opened([value])
    if len(leaves) != 1 or value.vars or leaves[0].hi > _EXACT or any(isinstance(node, Read) for node in nodes(free)):
        return None
    (table,) = reference.evaluate([define([variables[leaves[0]]], free, "rounded")])
    if not (abs(table) <= _EXACT).all():
        return None
    wanted, steps = table.astype(np.int64), np.arange(len(table))
    for below in range(1, _MOST_DENOMINATOR + 1):
        top = round((wanted[-1] - wanted[0]) * below / steps[-1])
        if all(np.ptp(wanted[::skip] * below - steps[::skip] * top) < below for skip in (len(steps) // 999 + 1, 1)):
            return ((leaves[0] - leaves[0].lo) * top + int((wanted * below - steps * top).max())) // below, 1
    return None


def _combined(op: str, a: Ratio, b: Ratio) -> Ratio | None:
    # Only the last step before rounding may be inexact in floats.
    if any(below & (below - 1) for _, below in (a, b)):
        return None
    if op in ("add", "sub", "min", "max"):
        top, below = arith.apply(op, a[0] * b[1], b[0] * a[1]), a[1] * b[1]
    elif op == "mul":
        top, below = a[0] * b[0], a[1] * b[1]
    elif op == "div" and isinstance(b[0], Const) and b[0].lo > 0:
        top, below = a[0] * b[1], a[1] * b[0].lo
    else:
        return None
    terms, offset = index.parts(top)
    common = gcd(below, offset, *[weight for _, weight in terms])
    return top // common, below // common


def _rounded(op: str, ratio: Ratio | None) -> Ratio | None:
    if ratio is None:
        return None
    top, below = ratio
    return (top // below if op == "floor" else -(-top // below) if op == "ceil" else arith.apply("div", top, below)), 1
