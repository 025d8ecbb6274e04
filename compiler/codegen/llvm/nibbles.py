"""Loads of 4-bit integers. They travel as i32, already extended."""

import operator
from dataclasses import replace

from compiler.codegen.llvm.function import Value, constant
from compiler.codegen.llvm.indices import Index, lanewise, materialise
from compiler.codegen.llvm.memory import Memory
from compiler.codegen.llvm.operations import nibble
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import UINT8, DType


def load(memory: Memory, buffer: Buffer, index: Index, guard: Value | None) -> Value:
    """From the word or the byte that holds each. Steps that share a word share its load."""
    f = memory.f
    for holder in (DType.UINT32, UINT8):
        count = holder.bits // 4
        if (holder is UINT8 or buffer.size % count == 0) and all(weight % count == 0 for _, weight in index.terms):
            terms = tuple((value, weight // count) for value, weight in index.terms)
            place = Index(terms, lanewise(operator.floordiv, index.offsets, (count,)))
            shift = constant("i32", *[offset % count * 4 for offset in index.offsets])
            break
    else:
        whole = materialise(f, index)
        place = Index(((f.binary("ashr", whole, 1), 1),))
        shift = f.binary("shl", f.binary("and", f.resize(whole, "i32", signed=True), 1), 2)
    held = memory.load(replace(buffer, dtype=holder, size=buffer.bytes // holder.bytes), place, guard)
    return nibble(f, f.resize(held, "i32", signed=False), buffer.dtype, shift)
