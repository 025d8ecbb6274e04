"""Prints the rows of `ir.words`."""

from collections.abc import Callable
from functools import partial

from compiler.codegen.gpu.spellings import NARROW_FLOATS
from compiler.codegen.gpu.writer import Writer
from compiler.ir import words
from compiler.ir.dtype import DType
from compiler.ir.intrinsics import Signature
from compiler.ir.loop import Intrinsic


def _load_words(writer: Writer, call: Intrinsic) -> None:
    to, source = (writer.address(region.buffer, region.offset) for region in call.regions)
    count = call.regions[0].count
    if writer.dialect.cuda:
        word = f"uint{count}" if count > 1 else "unsigned int"
        writer.line(f"*({word} *){to} = *(const {word} *){source};")
    elif count > 1:
        writer.line(f"vstore{count}(*(const __global uint{count} *){source}, 0, {to});")
    else:
        writer.line(f"*{to} = *(const __global uint *){source};")


def _fma_pairs(dtype: DType, writer: Writer, call: Intrinsic) -> None:
    to, *operands = (writer.address(region.buffer, region.offset).removeprefix("&") for region in call.regions)
    asm = f'asm("fma.rn.{NARROW_FLOATS[dtype].ptx}x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));'
    parameters = ", ".join(f"unsigned int {name}" for name in "abc")
    function = writer.dialect.define(call.name, "unsigned int", parameters, "unsigned int pair;", asm, "return pair;")
    writer.line(f"{to} = {function}({', '.join(operands)});")


PRINTERS: dict[Signature, Callable[[Writer, Intrinsic], None]] = {
    words.LOAD_WORDS: _load_words,
    **{words.fma_pairs(dtype): partial(_fma_pairs, dtype) for dtype in NARROW_FLOATS},
}
