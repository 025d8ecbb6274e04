"""Recognises a float's rounding to the nearest byte that there is, which processors do in one instruction."""

from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8
from compiler.ir.expr import Const, Expr, Op


def saturated_source(node: Expr) -> Expr | None:
    """The float32 that `node` casts to a byte, after a rounding and a clamp to the byte's limits in either order."""
    if not isinstance(node, Op) or node.op != "cast" or node.dtype not in (INT8, UINT8):
        return None
    value = node.args[0]
    if value.dtype is INT32:
        value = _without(value, "cast")
    rounded = _without(value, "round")
    match rounded:
        case Op("min", (Op("max", (inner, Const(low))), Const(high))) if (low, high) == node.dtype.limits:
            source = _without(inner, "round")
            is_rounded = rounded is not value or source is not inner
            return source if is_rounded and source.dtype is FLOAT32 else None
    return None


def _without(node: Expr, op: str) -> Expr:
    return node.args[0] if isinstance(node, Op) and node.op == op else node
