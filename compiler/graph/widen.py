"""Moves arithmetic on narrow floats to float32, so that later stages only load, store, select and cast them."""

from dataclasses import replace

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import Const, Expr, Op, Reduce, Reducer, Var
from compiler.ir.rewrite import nodes, rebuild, transform


def widen(body: Expr) -> Expr:
    """`body` with float32 wherever it had a narrow float, rounding only at its explicit casts."""
    wide: dict[Expr, Expr] = {}
    for node in nodes(body):
        args = [wide[arg] for arg in node.args]
        match node:
            case Reduce(reducer, _, axes, which):
                value: Expr = Reduce(widen_reducer(reducer), tuple(args), axes, which)
            case Var(name) if node.dtype is not node.dtype.working:
                value = Var(name, dtype=node.dtype.working, uid=node.uid)
            case Op("cast"):
                value = narrow(args[0], node.dtype)
            case Op("bitcast", (source,)):
                value = arith.bitcast(arith.cast(args[0], source.dtype), node.dtype)
            case _:
                value = rebuild(node, args)
        wide[node] = arith.cast(value, node.dtype.working)
    return wide[body]


def widen_reducer(reducer: Reducer) -> Reducer:
    fields = ("left", "right", "combine", "identity")
    return replace(reducer, **{name: tuple(map(widen, getattr(reducer, name))) for name in fields})  # type: ignore[arg-type]


def narrow(value: Expr, dtype: DType) -> Expr:
    """A cast that leaves a choice among values of a narrow float type visible as one."""
    match value:
        case Op("select", (condition, a, b)) if dtype.is_narrow_float and _is_from(value, dtype):
            return arith.select(condition, narrow(a, dtype), narrow(b, dtype))
    return arith.cast(value, dtype)


def unrounded(value: Expr) -> Expr:
    """A float32 value without the roundings to narrow floats on the way to it."""

    def change(node: Expr) -> Expr:
        is_widening = isinstance(node, Op) and node.op == "cast" and node.dtype is FLOAT32
        return _wide(node.args[0]) if is_widening and node.args[0].dtype.is_narrow_float else node

    return transform(value, change)


def _wide(half: Expr) -> Expr:
    match half:
        case Op("select", (condition, a, b)):
            return arith.select(condition, _wide(a), _wide(b))
        case Op("cast", (inner,)) if inner.dtype is FLOAT32:
            return inner
    return arith.cast(half, FLOAT32)


def _is_from(value: Expr, dtype: DType) -> bool:
    match value:
        case Op("select", (_, a, b)):
            return _is_from(a, dtype) and _is_from(b, dtype)
        case Op("cast", (inner,)):
            return inner.dtype is dtype
    return isinstance(value, Const)
