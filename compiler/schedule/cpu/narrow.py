"""Products of narrow integers, several steps at a time.

x86 multiplies and adds pairs of int16 in one instruction and, with VNNI, four unsigned bytes by four signed ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_

from compiler.ir import arith, dots
from compiler.ir.dtype import INT32, DType
from compiler.ir.expr import TRUE, Expr, Op, Var
from compiler.ir.rewrite import substitute
from compiler.schedule.contraction import Contraction, Operand
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

Multiply = Callable[[Expr, Expr], Expr]


def _fits_int16(value: Expr) -> bool:
    """As a byte does even after its zero point is subtracted."""
    match value:
        case Op("add" | "sub", terms):
            return sum(max(-term.lo, term.hi) for term in terms) < 2**15
    return arith.holds(DType.INT16, value)


def grouped(c: Contraction, axis: Var, target: Target) -> tuple[Contraction, Multiply]:
    """The same sum with fewer steps along `axis` if its operands are narrow enough, and how to multiply them."""
    if c.dtype is not INT32 or axis.extent < 4 or "sse2" not in target.features:
        return c, arith.mul
    a, b = c.a.value, c.b.value
    if target.byte_dot_lanes and axis.extent >= 8:
        if arith.holds(DType.UINT8, a) and arith.holds(DType.INT8, b):
            return _packed(c, axis, 4), dots.of_bytes
        if arith.holds(DType.INT8, a) and arith.holds(DType.UINT8, b):
            return _packed(c, axis, 4), lambda left, right: dots.of_bytes(right, left)
    return (_packed(c, axis, 2), dots.of_pairs) if _fits_int16(a) and _fits_int16(b) else (c, arith.mul)


def _packed(c: Contraction, axis: Var, count: int) -> Contraction:
    group, bits = Var("word", ceil_div(axis.extent, count)), 32 // count

    def part(operand: Operand, number: int) -> Expr:
        step = group * count + number
        value = arith.select(step < axis.extent, substitute(operand.value, {axis: step}), 0)
        value = value & (1 << bits) - 1 if number < count - 1 else value
        return arith.apply("shl", value, bits * number) if number else value

    def pack(operand: Operand) -> Operand:
        value = reduce(or_, [part(operand, number) for number in range(count)])
        return Operand(value, value, TRUE)

    return replace(c, k=tuple(group if each is axis else each for each in c.k), a=pack(c.a), b=pack(c.b))
