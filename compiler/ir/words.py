"""Intrinsics on 32-bit words of narrow values, with which a GPU decodes weights several at a time."""

from functools import cache

from compiler.ir.buffer import Scope
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.ir.intrinsics import Argument, Operand, Signature, Use
from compiler.ir.tensor_cores import NEWEST

_RESULT = Operand("to", Use.WRITE, (Scope.LOCAL,))
_LEAST_SM = {FLOAT16: 53, BFLOAT16: 80}

# 1, 2 or 4 words as they lie in memory, whatever the source's type. They are aligned to their length.
LOAD_WORDS = Signature("load_words", (_RESULT, Operand("from", Use.READ, (Scope.GLOBAL,))), kinds=("cuda", "opencl"))
# The same, but that it stays on its side of a wait for the launch before.
FETCH_WORDS = Signature("fetch_words", LOAD_WORDS.operands)
# `(word & mask) ^ flipped`, which the compiler takes two instructions for where the last two are constants.
MASK_AND_FLIP = Signature("mask_and_flip", (_RESULT,), tuple(map(Argument, ("word", "mask", "flipped"))))


@cache
def fma_pairs(dtype: DType) -> Signature:
    """`a * b + c`, rounded once, on words that each hold two floats of this type."""
    architectures = range(_LEAST_SM[dtype], NEWEST)
    return Signature(f"fma_{dtype}_pairs", (_RESULT,), tuple(map(Argument, "abc")), architectures=architectures)
