"""Weights that are computed from small integers: which load holds those codes, and what else goes into a weight."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import ZERO, Const, Expr, Load, Op, Var
from compiler.ir.index import alignment, stride
from compiler.ir.rewrite import loads, nodes, substitute, transform
from compiler.schedule.gpu.access import always_safe

_MOST_PARAMETERS = 2  # of one kind, for a thread's 16 bytes of codes. More would crowd the codes out of the registers.


@dataclass(frozen=True, eq=False)
class Coding:
    value: Expr  # a weight, in terms of a column and of `k`
    code: Load
    # The scales and zero points that are fetched with the codes: how many of each 16 bytes take, or 0 if it is the same
    # all along k. Anything else is loaded where it is used.
    parameters: Mapping[Load, int]
    steps: Expr | None  # the part of `value` that is `code - zero`, as a float32
    zero: Expr
    # If `value` is a narrow float in which `steps` and then its product with this can be computed, with equal results.
    scale: Expr | None


def coding_of(weights: Expr, k: Var, dtype: DType) -> Coding | None:
    """`dtype` is that of the other operand, which the weights take if that changes none of them."""
    weights = transform(weights, _by_way_of_float32)
    code = max(loads(weights), key=lambda load: (len(load.vars), load.buffer.size, _is_dense(load, k)))
    if not (code.dtype.is_integer and code.dtype.bits <= 8 and k in code.vars and always_safe(code)):
        return None
    counts = {load: _count(load, k, 128 // code.dtype.bits) for load in loads(weights) if load is not code}
    parameters = {load: count for load, count in counts.items() if count <= _MOST_PARAMETERS and always_safe(load)}
    found = [(node, zero) for node in nodes(weights) if (zero := _zero_of(node, code)) is not None]
    steps, zero = found[0] if found else (None, ZERO)
    is_small = arith.holds(code.dtype, zero) and {*loads(zero)} <= parameters.keys()
    if weights is steps and is_small and dtype.is_narrow_float:
        weights = arith.cast(weights, dtype)
    scale = _scale_of(weights, steps, code) if is_small and code.dtype.bits <= weights.dtype.fraction_bits else None
    is_ready = scale is not None and {*loads(scale)} <= parameters.keys()
    return Coding(weights, code, parameters, steps, zero, scale if is_ready else None)


def _by_way_of_float32(node: Expr) -> Expr:
    """One spelling for a cast of bytes to a narrow float, which holds them all."""
    match node:
        case Op("cast", (inner,)) if node.dtype.is_narrow_float and _is_byte(inner):
            return arith.cast(arith.cast(inner, FLOAT32), node.dtype)
        case Op("cast", (Op("cast", (Op("cast", (inner,)) as wide,)) as narrow,)) if (
            node.dtype is wide.dtype is FLOAT32
        ):
            return wide if narrow.dtype.is_narrow_float and _is_byte(inner) else node
    return node


def _is_byte(value: Expr) -> bool:
    return value.dtype.is_integer and max(-value.lo, value.hi) <= 256


def _is_dense(load: Load, k: Var) -> bool:
    return stride(load.index, k) == 1


def run_length(code: Load, k: Var) -> int:
    """How many codes along `k` one aligned access of up to 16 bytes can take. The last may reach past `k`'s end."""
    length = alignment(substitute(code.index, {k: ZERO}), 128 // code.dtype.bits) if _is_dense(code, k) else 1
    while code.index.hi + -k.extent % length >= code.buffer.size:
        length //= 2
    return length


def _count(load: Load, k: Var, vector: int) -> int:
    if k not in load.vars:
        return 0
    count = 1
    while count < vector:
        lane = Var("lane", vector // count, uid=1)
        if lane not in substitute(load.index, {k: Var("run", k.extent, uid=1) * lane.extent + lane}).vars:
            break
        count *= 2
    return count


def _zero_of(node: Expr, code: Load) -> Expr | None:
    """The integer that `node` subtracts from the code, if that is all that it does."""
    match node:
        case Op("cast", (inner,)) if node.dtype is FLOAT32 and _is_code(inner, code):
            return arith.const(0, code.dtype)
        case Op("cast", (Op("sub", (left, zero)) as difference,)) if node.dtype is FLOAT32 and _is_code(left, code):
            low, high = difference.dtype.limits
            is_exact = max(low, -(2**16)) <= left.lo - zero.hi and left.hi - zero.lo <= min(high, 2**16)
            return zero if is_exact and code not in loads(zero) else None
    return None


def _is_code(node: Expr, code: Load) -> bool:
    is_cast = isinstance(node, Op) and node.op == "cast" and node.args[0] is code
    return node is code or (is_cast and arith.holds(node.dtype, code))


def _scale_of(weights: Expr, steps: Expr | None, code: Load) -> Expr | None:
    dtype = weights.dtype
    match weights:
        case Op("cast", (inner,)) if dtype.is_narrow_float and inner is steps:
            return arith.const(1, dtype)
        case Op("cast", (Op("mul", (a, b)),)) if dtype.is_narrow_float and (a is steps or b is steps):
            wide = b if a is steps else a
            scale = arith.cast(wide, dtype)
            is_exact = arith.cast(scale, FLOAT32) is wide and isinstance(scale, Load | Const)
            return scale if is_exact and code not in loads(scale) else None
    return None
