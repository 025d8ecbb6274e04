"""Constructors for expressions. They check types, fold constants and keep indices canonical.

Operands must have one type; there is no promotion, except that a Python number takes the other operand's type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from compiler.ir import index
from compiler.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from compiler.ir.expr import FALSE, TRUE, Const, Expr, Op, Symbolic, Value

MATHS = frozenset(
    """exp exp2 expm1 log log2 log10 log1p sqrt tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh
    floor ceil trunc round""".split()  # noqa: SIM905
)
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
OPERATIONS = {
    **dict.fromkeys(MATHS, "of one float; round takes halves to even; exp2 and log2 are exact at powers of two"),
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs"), "sized integers wrap; mul and add may be fused"),
    **dict.fromkeys(("div", "rem"), "as C's / and % (fmod); an integer division by zero gives 0, and none traps"),
    **dict.fromkeys(("floordiv", "floormod"), "as Python's // and % on integers; by zero they give 0"),
    **dict.fromkeys(("min", "max"), "NaN if either operand is; of two zeros, either"),
    **dict.fromkeys(("pow", "atan2"), "of two floats"),
    **dict.fromkeys(("and", "or", "xor", "not"), "logical on bool, bitwise on integers; both sides are evaluated"),
    **dict.fromkeys(("shl", "shr"), "the count is taken modulo the width; shr of a signed integer keeps the sign"),
    **dict.fromkeys(COMPARISONS, "false with a NaN operand, except ne"),
    "fma": "a * b + c",
    "select": "select(condition, a, b) loads only in the arm that it picks, so it guards an access",
    "cast": "to the node's type; floats truncate (NaN is 0 in 8 or 16 bits), integers wrap, anything but 0 is true",
    "size": "size(element, low, high) is an int32 element, clamped, as an index. It is the same throughout a kernel.",
    "word": "two or four values side by side in an int32, or in a float32 if they are floats; the first is lowest",
    "bitcast": "the same bits as the node's type",
}
# Cheaper forms for floats, which give either operand if one is NaN. A schedule uses them only where that cannot show,
# so they are printed as what they stand for.
LOOSE_EXTREMES = {"loose_min": "min", "loose_max": "max"}
# A GPU's own approximations for float32, each with the operation that it serves. They take tiny values as zero.
ROUGH = {"rough_exp2": "exp", "rough_reciprocal": "div"}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "min": lambda a, b: b if math.isnan(b) else min(a, b),
    "max": lambda a, b: b if math.isnan(b) else max(a, b),
}


def const(value: float, dtype: DType) -> Const:
    """`value` as `dtype` stores it: rounded if a float, wrapped if a sized integer."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(float(dtype.numpy.type(value)), dtype)
    if dtype is BOOL:
        return TRUE if value else FALSE
    low, high = dtype.limits
    return Const(int(value) if dtype is INDEX else (int(value) - low) % (high - low + 1) + low, dtype)


def lowest(dtype: DType) -> Const:
    return const(-math.inf if dtype.is_float else dtype.limits[0], dtype)


def highest(dtype: DType) -> Const:
    return const(math.inf if dtype.is_float else dtype.limits[1], dtype)


def lift(value: Value, dtype: DType | None = None) -> Expr:
    """An expression as it is, or a number as a constant: of `dtype`, else bool, index or float32."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Symbolic):
        return cast(value.expr, dtype or INDEX)
    is_float = isinstance(value, float | np.floating)
    if dtype is None:
        dtype = BOOL if isinstance(value, bool | np.bool_) else FLOAT32 if is_float else INDEX
    elif is_float and not dtype.is_float:
        raise TypeError(f"{value} is not of type {dtype}")
    return const(value, dtype)


def _operands(*values: Value) -> tuple[Expr, ...]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), None)
    operands = tuple([lift(value, dtype) for value in values])
    if any(operand.dtype is not operands[0].dtype for operand in operands):
        raise TypeError(f"operands of different types: {', '.join(operand.dtype for operand in operands)}")
    return operands


def add(a: Value, b: Value) -> Expr:
    return apply("add", a, b)


def sub(a: Value, b: Value) -> Expr:
    return apply("sub", a, b)


def mul(a: Value, b: Value) -> Expr:
    return apply("mul", a, b)


def minimum(a: Value, b: Value) -> Expr:
    return apply("min", a, b)


def maximum(a: Value, b: Value) -> Expr:
    return apply("max", a, b)


def clamp(value: Value, low: Value, high: Value) -> Expr:
    return minimum(maximum(value, low), high)


def equal(a: Value, b: Value) -> Expr:
    return apply("eq", a, b)


def all_of(*conditions: Expr) -> Expr:
    return reduce(operator.and_, dict.fromkeys(conditions), TRUE)


def any_of(*conditions: Expr) -> Expr:
    return reduce(operator.or_, dict.fromkeys(conditions), FALSE)


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    match condition:
        case Op("and", (a, b)):
            return list(dict.fromkeys(conjuncts(a) + conjuncts(b)))
    return [] if condition is TRUE else [condition]


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """By Horner's rule, with the highest power first."""
    return reduce(lambda total, term: total * x + term, coefficients[1:], lift(coefficients[0], x.dtype))


def factors(product: Expr) -> list[Expr]:
    match product:
        case Op("mul", (a, b)):
            return factors(a) + factors(b)
    return [product]


def select(condition: Expr, a: Value, b: Value) -> Expr:
    if condition.dtype is not BOOL:
        raise TypeError(f"a condition of type {condition.dtype}")
    a, b = _operands(a, b)
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    return Op("select", (condition, a, b), a.dtype, (min(a.lo, b.lo), max(a.hi, b.hi)))


def cast(value: Value, dtype: DType) -> Expr:
    if not isinstance(value, Expr):
        return cast(value.expr, dtype) if isinstance(value, Symbolic) else const(value, dtype)
    source = value.dtype
    if source is dtype:
        return value
    if isinstance(value, Const) and (dtype.is_float or math.isfinite(value.value)):
        return const(value.value, dtype)
    match value:
        case Op("cast", (inner,)) if holds(source, inner) and source.is_float == inner.dtype.is_float:
            return cast(inner, dtype)
    if dtype is INDEX and not holds(INT64, value):
        value = cast(value, INT64)
    exact = not dtype.is_float and holds(dtype, value)
    return Op("cast", (value,), dtype, (value.lo, value.hi) if exact else None)


def size(element: Expr, low: int, high: int) -> Expr:
    if isinstance(element, Const) or low == high:
        return const(min(max(element.lo, low), high), INDEX)
    return Op("size", (element, const(low, INDEX), const(high, INDEX)), INDEX, (low, high))


def holds(dtype: DType, value: Expr) -> bool:
    """Whether a cast to `dtype` certainly leaves `value` as it is."""
    if value.dtype.is_float or dtype.is_float:
        wide_enough = (
            dtype.exponent_bits >= value.dtype.exponent_bits and dtype.fraction_bits >= value.dtype.fraction_bits
        )
        return value.dtype.is_float and dtype.is_float and wide_enough
    return dtype.limits[0] <= value.lo and value.hi <= dtype.limits[1]


def bitcast(value: Expr, dtype: DType) -> Expr:
    if value.dtype.bits != dtype.bits or {value.dtype, dtype} & {INDEX, BOOL}:
        raise TypeError(f"{value.dtype} cannot be reinterpreted as {dtype}")
    return value if value.dtype is dtype else Op("bitcast", (value,), dtype)


def apply(op: str, *values: Value) -> Expr:
    """Any of OPERATIONS but select, size and the casts, which have their own constructors."""
    args = _operands(*values)
    dtype = args[0].dtype
    if dtype is INDEX:
        return _on_indices(op, args)
    _check(op, dtype)
    if op == "word":
        return Op(op, args, FLOAT32 if dtype.is_float else INT32)
    if dtype.is_float and op in ("floordiv", "floormod"):
        quotient = apply("floor", args[0] / args[1])
        return quotient if op == "floordiv" else args[0] - quotient * args[1]
    if op in _FOLDS and all(isinstance(arg, Const) for arg in args):
        folded = _FOLDS[op](*[arg.value for arg in args if isinstance(arg, Const)])
        return const(folded, BOOL if op in COMPARISONS else dtype)
    if dtype is BOOL and (simpler := _on_conditions(op, args)) is not None:
        return simpler
    match op, args:
        case ("mul" | "div", (a, Const(1))) | ("mul", (Const(1), a)) | ("add" | "sub", (a, Const(0))):
            return a
        case "add", (Const(0), a):
            return a
        case "min" | "max", (a, b) if dtype.is_integer:
            pick = min if op == "min" else max
            return Op(op, args, dtype, (pick(a.lo, b.lo), pick(a.hi, b.hi)))
        case "add" | "sub", (a, b) if dtype.is_integer:
            low, high = (a.lo + b.lo, a.hi + b.hi) if op == "add" else (a.lo - b.hi, a.hi - b.lo)
            return Op(op, args, dtype, (low, high) if dtype.limits[0] <= low and high <= dtype.limits[1] else None)
    return Op(op, args, BOOL if op in COMPARISONS else dtype)


def _check(op: str, dtype: DType) -> None:
    if op in MATHS or op in ("pow", "atan2", "fma", *LOOSE_EXTREMES, *ROUGH):
        allowed = dtype.is_float
    elif op in ("and", "or", "xor", "not"):
        allowed = not dtype.is_float
    elif op in ("shl", "shr"):
        allowed = dtype.is_integer
    else:
        allowed = op in OPERATIONS and (dtype is not BOOL or op in ("eq", "ne", "min", "max"))
    if not allowed:
        raise TypeError(f"{op} is not defined on {dtype}")


def _on_conditions(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case "min" | "max", _:
            return apply("and" if op == "min" else "or", *args)
        case "and" | "or", (a, b):
            absorbing = FALSE if op == "and" else TRUE
            if absorbing in args:
                return absorbing
            return b if isinstance(a, Const) or a is b else a if isinstance(b, Const) else None
        case "not", (Const(value),):
            return FALSE if value else TRUE
        case "not", (Op("not", (inner,)),):
            return inner
        case "not", (Op("lt" | "le" as inner_op, (a, b)),) if not a.dtype.is_float:
            return apply("le" if inner_op == "lt" else "lt", b, a)
        case "not", (Op("or", (a, b)),):
            return ~a & ~b
    return None


def _on_indices(op: str, args: tuple[Expr, ...]) -> Expr:
    a, b = args[0], args[-1]
    match op:
        case "add" | "sub":
            return index.linear([(a, 1), (b, 1 if op == "add" else -1)])
        case "neg":
            return index.linear([(a, -1)])
        case "mul" if b.lo == b.hi or a.lo == a.hi:
            return index.linear([(a, b.lo) if b.lo == b.hi else (b, a.lo)])
        case "mul":
            corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return Op(op, args, INDEX, (min(corners), max(corners)))
        case "min" | "max":
            return index.extreme(op, a, b)
        case "abs":
            return maximum(maximum(a, -a), 0) if a.lo < 0 < a.hi else maximum(a, -a)
        case "lt" | "le":
            return index.negative(index.linear([(a, 1), (b, -1)], 0 if op == "lt" else -1))
        case "eq":
            return index.is_zero(a - b)
        case "ne":
            return ~index.is_zero(a - b)
        case "floordiv" | "floormod" | "div" | "rem":
            return _divide_indices(op, a, b)
        case "shl" | "shr" if b.lo == b.hi and 0 <= b.lo < 63:
            return a * (1 << b.lo) if op == "shl" else a // (1 << b.lo)
        case "and" if b.lo == b.hi and b.lo >= 0 and b.lo & (b.lo + 1) == 0:
            return a % (b.lo + 1)
        case "and" | "or" | "xor" if a.lo >= 0 and b.lo >= 0:
            if a.lo == a.hi and b.lo == b.hi:
                return const(_FOLDS[op](a.lo, b.lo), INDEX)
            top = min(a.hi, b.hi) if op == "and" else (1 << max(a.hi, b.hi).bit_length()) - 1
            return Op(op, args, INDEX, (0, top))
    return cast(apply(op, *[cast(arg, INT64) for arg in args]), INDEX)


def _divide_indices(op: str, a: Expr, b: Expr) -> Expr:
    """On indices only floordiv and floormod remain: truncation is written in terms of them."""
    if op == "rem":
        return select(equal(b, 0), 0, a - apply("div", a, b) * b)
    if op == "div":
        size = apply("abs", a) // apply("abs", b)
        return select(equal(a < 0, b < 0), size, -size)
    if b.lo == b.hi and b.lo > 0:
        return index.floordiv(a, b.lo) if op == "floordiv" else index.floormod(a, b.lo)
    if b.lo == b.hi:
        return b if b.lo == 0 else (-a) // -b if op == "floordiv" else -((-a) % -b)
    reach = max(abs(a.lo), abs(a.hi))
    if op == "floordiv":
        return Op(op, (a, b), INDEX, (0 if a.lo >= 0 and b.lo >= 0 else -reach, reach))
    return Op(op, (a, b), INDEX, (min(b.lo + 1, 0), max(b.hi - 1, 0)))
