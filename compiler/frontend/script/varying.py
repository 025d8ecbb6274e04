"""Python's arithmetic on dimensions that have a range.

Whole numbers stay `Size`s. Conditions and fractions become expressions, as they do in TVM.
"""

import operator
from typing import Any

from compiler.ir import arith, sizes
from compiler.ir.dtype import BOOL, FLOAT32, INDEX
from compiler.ir.expr import Const, Expr, Op, Read
from compiler.ir.prove import opened
from compiler.ir.rewrite import nodes
from compiler.ir.sizes import Size

_WHOLE = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv")},
    "floormod": operator.mod,
}
_MOST_FACTORS = 4


def varies(value: Any) -> bool:
    """Whether it would be a plain number if every dimension had one size."""
    if not isinstance(value, Expr) or value.vars:
        return isinstance(value, Size)
    (rest,), variables = opened([value])
    return bool(variables) and not any(isinstance(node, Read) for node in nodes(rest))


def extent(index: Expr) -> int:
    """The index itself if the dimensions alone decide it, and otherwise the most that it can be. Never negative."""
    return sizes.maximum(sizes.of(index) if varies(index) else index.hi, 0)


def whole_result(op: str, a: Any, b: Any) -> Any:
    """`op` of two whole numbers, of which one is a Size. None if the result is no whole number."""
    if op in _WHOLE:
        if op.startswith("floor") and b == 0:
            raise ZeroDivisionError("division by zero")
        return _WHOLE[op](a, b)
    if isinstance(b, Size) or not 0 <= b < 31:
        return None
    if op == "pow" and b <= _MOST_FACTORS:
        return a * whole_result(op, a, b - 1) if b else 1
    return a * 2**b if op == "shl" else a // 2**b if op == "shr" else None


def fraction(value: Any) -> Any:
    return arith.cast(value, FLOAT32) if isinstance(value, Size) else value


def truth(value: Size | Expr) -> bool:
    """Raises Undecided unless it is the same at every size."""
    return sizes.decided(arith.cast(value, BOOL))


def rounded(how: str, value: Size | Expr) -> int:
    """The "floor", "ceil" or "trunc" of a size, or of a size over a whole number. Raises Undecided for others."""
    if isinstance(value, Size):
        return value
    if value.dtype.is_integer:
        return sizes.of(arith.cast(value, INDEX))
    match value:
        case Op("div", (Op("cast", (above,)), Const(below))) if above.dtype is INDEX and below >= 1 and not below % 1:
            size = sizes.of(above)
            if how == "ceil" or (how == "trunc" and size < 0):
                return -(-size // int(below))
            return size // int(below)
    raise sizes.Undecided(value)
