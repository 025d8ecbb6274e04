"""Prints the rows of `ir.words`."""

from collections.abc import Callable
from functools import partial

from compiler.codegen.gpu.spellings import NARROW_FLOATS
from compiler.codegen.gpu.writer import Writer
from compiler.ir import words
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


def _fetch_words(writer: Writer, call: Intrinsic) -> None:
    count, to = call.regions[0].count, ", ".join(f'"=r"(to[{n}])' for n in range(call.regions[0].count))
    registers, shape = ", ".join(f"%{n}" for n in range(count)), f".v{count}" * (count > 1)
    asm = f'asm volatile("ld.global{shape}.b32 {{{registers}}}, [%{count}];" : {to} : "l"(from) : "memory");'
    function = writer.dialect.define(f"{call.name}{count}", "void", "unsigned int *to, const void *from", asm)
    writer.line(f"{function}({', '.join(writer.address(region.buffer, region.offset) for region in call.regions)});")


def _of_three_words(ptx: str, writer: Writer, call: Intrinsic) -> None:
    (to,), operands = call.regions, ", ".join(map(writer.value, call.args))
    asm = f'asm("{ptx};" : "=r"(word) : "r"(a), "r"(b), "r"(c));'
    parameters = ", ".join(f"unsigned int {name}" for name in "abc")
    function = writer.dialect.define(call.name, "unsigned int", parameters, "unsigned int word;", asm, "return word;")
    writer.line(f"{writer.name(to.buffer)}[{writer.value(to.offset)}] = {function}({operands});")


PRINTERS: dict[Signature, Callable[[Writer, Intrinsic], None]] = {
    words.LOAD_WORDS: _load_words,
    words.FETCH_WORDS: _fetch_words,
    words.MASK_AND_FLIP: partial(_of_three_words, "lop3.b32 %0, %1, %2, %3, 0x6a"),
    **{
        words.fma_pairs(dtype): partial(_of_three_words, f"fma.rn.{narrow.ptx}x2 %0, %1, %2, %3")
        for dtype, narrow in NARROW_FLOATS.items()
    },
}
