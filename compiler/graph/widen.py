"""Moves float16 arithmetic to float32, so that later stages only load, store, select and cast float16."""

from dataclasses import replace

from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.expr import Const, Expr, Op, Reduce, Reducer, Var
from compiler.ir.rewrite import nodes, rebuild, transform


def widen(body: Expr) -> Expr:
    """`body` with float32 wherever it had float16, rounding only at its explicit casts."""
    wide: dict[Expr, Expr] = {}
    for node in nodes(body):
        args = [wide[arg] for arg in node.args]
        match node:
            case Reduce(reducer, _, axes, which):
                value: Expr = Reduce(widen_reducer(reducer), tuple(args), axes, which)
            case Var(name) if node.dtype is FLOAT16:
                value = Var(name, dtype=FLOAT32, uid=node.uid)
            case Op("cast"):
                value = narrow(args[0]) if node.dtype is FLOAT16 else arith.cast(args[0], node.dtype)
            case Op("bitcast", (source,)):
                value = arith.bitcast(arith.cast(args[0], source.dtype), node.dtype)
            case _:
                value = rebuild(node, args)
        wide[node] = arith.cast(value, node.dtype.working)
    return wide[body]


def widen_reducer(reducer: Reducer) -> Reducer:
    fields = ("left", "right", "combine", "identity")
    return replace(reducer, **{name: tuple(map(widen, getattr(reducer, name))) for name in fields})  # type: ignore[arg-type]


def narrow(value: Expr) -> Expr:
    """A cast to float16 that leaves a choice among float16 values visible as one."""
    match value:
        case Op("select", (condition, a, b)) if _is_half(value):
            return arith.select(condition, narrow(a), narrow(b))
    return arith.cast(value, FLOAT16)


def unrounded(value: Expr) -> Expr:
    """A float32 value without the roundings to float16 on the way to it."""

    def change(node: Expr) -> Expr:
        is_widening = isinstance(node, Op) and node.op == "cast" and node.dtype is FLOAT32
        return _wide(node.args[0]) if is_widening and node.args[0].dtype is FLOAT16 else node

    return transform(value, change)


def _wide(half: Expr) -> Expr:
    match half:
        case Op("select", (condition, a, b)):
            return arith.select(condition, _wide(a), _wide(b))
        case Op("cast", (inner,)) if inner.dtype is FLOAT32:
            return inner
    return arith.cast(half, FLOAT32)


def _is_half(value: Expr) -> bool:
    match value:
        case Op("select", (_, a, b)):
            return _is_half(a) and _is_half(b)
        case Op("cast", (inner,)):
            return inner.dtype is FLOAT16
    return isinstance(value, Const)
