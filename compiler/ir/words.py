"""Intrinsics on 32-bit words of narrow values, with which a GPU decodes weights several at a time."""

from functools import cache

from compiler.ir.buffer import Scope
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.ir.intrinsics import Operand, Signature, Use
from compiler.ir.tensor_cores import NEWEST

_LOCAL = (Scope.LOCAL,)
_LEAST_SM = {FLOAT16: 53, BFLOAT16: 80}

# 1, 2 or 4 words as they lie in memory, whatever the source's type. They are aligned to their length.
LOAD_WORDS = Signature(
    "load_words",
    (Operand("to", Use.WRITE, _LOCAL), Operand("from", Use.READ, (Scope.GLOBAL,))),
    kinds=("cuda", "opencl"),
)


@cache
def fma_pairs(dtype: DType) -> Signature:
    """`a * b + c`, rounded once, on words that each hold two floats of this type."""
    operands = (Operand("to", Use.WRITE, _LOCAL), *[Operand(name, Use.READ, _LOCAL) for name in "abc"])
    return Signature(f"fma_{dtype}_pairs", operands, architectures=range(_LEAST_SM[dtype], NEWEST))
