"""Products of narrow values, several steps at a time.

x86 multiplies and adds pairs of int16 in one instruction, which cannot saturate as that for pairs of bytes can. VNNI
and Arm's dot products take four bytes, and AVX-512 BF16 two bfloat16.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from compiler.ir import arith, dots
from compiler.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.expr import TRUE, Expr, Op, Var
from compiler.ir.rewrite import substitute
from compiler.schedule.contraction import Contraction, Operand
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

Multiply = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Grouping:
    """The steps along `axis` that fill a word of each operand are one step along `words`."""

    axis: Var
    types: tuple[DType, DType]
    multiply: Multiply

    @property
    def count(self) -> int:
        return 32 // self.types[0].bits

    @property
    def words(self) -> Var:
        return Var("word", ceil_div(self.axis.extent, self.count))

    def word(self, value: Expr, dtype: DType, is_padded: bool = False) -> Expr:
        """An operand that `is_padded` may be read up to the end of its last word."""
        if isinstance(value, Op) and value.op == "cast" and arith.holds(value.dtype, value.args[0]):
            return self.word(value.args[0], dtype, is_padded)
        if isinstance(value, Op) and value.op == "select" and self.axis not in value.args[0].vars:
            return arith.select(value.args[0], *[self.word(arm, dtype, is_padded) for arm in value.args[1:]])
        steps = [self.words * self.count + number for number in range(self.count)]
        parts = [arith.cast(substitute(value, {self.axis: step}), dtype) for step in steps]
        inside = [TRUE if is_padded else step < self.axis.extent for step in steps]
        return arith.apply("word", *[arith.select(test, part, 0) for test, part in zip(inside, parts)])

    def applied(self, c: Contraction) -> Contraction:
        a, b = (self.word(one.value, dtype) for one, dtype in zip((c.a, c.b), self.types))
        k = tuple(self.words if axis is self.axis else axis for axis in c.k)
        return replace(c, k=k, a=Operand(a, a, TRUE), b=Operand(b, b, TRUE))


def grouping(c: Contraction, axis: Var, target: Target) -> Grouping | None:
    """None unless the operands are narrow enough for one of the target's instructions."""
    a, b = c.a.value, c.b.value
    # On cores with AMX, the instruction for pairs of bfloat16 is slower than widening them.
    has_pairs = "avx512bf16" in target.features and "amx-bf16" not in target.features
    if c.dtype is FLOAT32 and has_pairs and c.a.stored.dtype is c.b.stored.dtype is BFLOAT16:
        return None if c.a.decoded or c.b.decoded else Grouping(axis, (BFLOAT16, BFLOAT16), dots.of_bfloats)
    if c.dtype is not INT32:
        return None
    for types in _byte_types(target) if axis.extent > 2 else ():
        if arith.holds(types[0], a) and arith.holds(types[1], b):
            return Grouping(axis, types, partial(dots.of_bytes, types=types))
    if "sse2" in target.features and arith.holds(DType.INT16, a) and arith.holds(DType.INT16, b):
        return Grouping(axis, (DType.INT16, DType.INT16), dots.of_pairs)
    return None


def _byte_types(target: Target) -> list[tuple[DType, DType]]:
    mixed = bool(target.byte_dot_lanes) or "i8mm" in target.features
    return [(UINT8, INT8), (INT8, UINT8)] * mixed + [(INT8, INT8), (UINT8, UINT8)] * ("dotprod" in target.features)
