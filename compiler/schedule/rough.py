"""Makes a CUDA kernel's arithmetic cheaper where its result is about to be rounded to a narrow float.

The hardware's approximate functions are good to about 2^-22, against the 2^-11 of float16's rounding, and take one
instruction rather than ten to thirty. Its 16-bit instructions round exactly as float32 and a cast do, two at a time.
"""

import math
from dataclasses import replace
from functools import lru_cache

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import Const, Expr, Op
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import nodes, rebuild
from compiler.targets import Target

LOG2_E = math.log2(math.e)
# An error passes through these as a small error. Through a comparison or `floor` it could become a whole step.
_SMOOTH = frozenset({"add", "sub", "mul", "div", "neg", "abs", "min", "max", "select", "exp", "exp2", "erf"})
# log2(erfc(a)) / a, highest power first: it gives erf within 4e-5 of its value, and exactly 1 at the reach.
_ERFC, _ERFC_REACH = (0.0213936926, -0.142119843, -0.919991781, -1.6278541), 4.25


def with_rough_maths(kernel: Kernel, target: Target) -> Kernel:
    return _roughened(kernel) if target.kind == "cuda" else kernel


@lru_cache(maxsize=256)
def _roughened(kernel: Kernel) -> Kernel:
    values = [write.value for write in kernel.writes]
    order = nodes(*values)
    summed = set(nodes(*[source for reduction in kernel.reductions for source in reduction.sources]))
    exact = {*values, *summed}
    for node in reversed(order):
        if not _is_rounding(node) and (node in exact or not isinstance(node, Op) or node.op not in _SMOOTH):
            exact.update(node.args)
    new: dict[Expr, Expr] = {}
    for node in order:
        rebuilt = rebuild(node, [new[arg] for arg in node.args])
        if _is_rounding(rebuilt) and node not in summed:
            new[node] = _in_halves(rebuilt)
        else:
            new[node] = rebuilt if node in exact or node.dtype is not FLOAT32 else _rough(rebuilt)
    if all(new[value] is value for value in values):
        return kernel
    return replace(kernel, writes=tuple(replace(write, value=new[write.value]) for write in kernel.writes))


def _is_rounding(node: Expr) -> bool:
    return isinstance(node, Op) and node.op == "cast" and node.dtype.is_narrow_float and node.args[0].dtype is FLOAT32


def _in_halves(rounding: Expr) -> Expr:
    half = _half(rounding.args[0], rounding.dtype, ("add", "sub", "mul", "min", "max"))
    return rounding if half is None else half


def _half(value: Expr, dtype: DType, operations: tuple[str, ...] = ("min", "max")) -> Expr | None:
    """A float32 value in a narrow type, if it is one of the operations on values that the type holds exactly."""
    match value:
        case Op("cast", (inner,)) if inner.dtype is dtype:
            return inner
        case Const(number) if arith.const(number, dtype).value == number:
            return arith.const(number, dtype)
        case Op(op, (left, right)) if op in operations:
            a, b = _half(left, dtype), _half(right, dtype)
            return None if a is None or b is None else arith.apply(op, a, b)
    return None


def _rough(node: Expr) -> Expr:
    match node:
        case Op("exp2", (x,)):
            return arith.apply("rough_exp2", x)
        case Op("exp", (x,)):
            return arith.apply("rough_exp2", x * LOG2_E)
        case Op("div", (Const(1), x)):
            return arith.apply("rough_reciprocal", x)
        case Op("div", (x, Const(divisor))) if 1e-30 < abs(divisor) < 1e30 and not float(divisor).is_integer():
            return x * (1 / divisor)
        case Op("erf", (x,)):
            size = arith.minimum(arith.apply("abs", x), _ERFC_REACH)
            value = 1 - arith.apply("rough_exp2", arith.polynomial(_ERFC, size) * size)
            return arith.select(x < 0, -value, value)
    return node
