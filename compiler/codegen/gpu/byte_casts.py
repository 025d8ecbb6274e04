"""CUDA's quickest conversions between bytes and wider types.

The compiler itself takes a byte from its word in two steps, and converts it on a unit with an eighth of the rate.
"""

from collections.abc import Mapping

from compiler.codegen.gpu.dialect import Dialect, Names
from compiler.codegen.gpu.operations import Text
from compiler.ir.buffer import Scope
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.expr import Expr, Load, Op
from compiler.ir.saturation import saturated_source

_PTX = {INT8: "s8", UINT8: "u8"}


def spell(dialect: Dialect, names: Names, cast: Op, known: Mapping[Expr, Text]) -> Text | None:
    """None for a cast that has no quicker form."""
    (inner,) = cast.args
    if not dialect.cuda:
        return None
    byte = cast if cast.dtype in _PTX else inner
    if (source := saturated_source(byte)) is not None and (byte is cast or cast.dtype in (FLOAT32, INT32)):
        return Text(f"({dialect.type(cast.dtype)}){_rounding(dialect, byte.dtype)}({known[source].code})")
    if isinstance(inner, Load) and inner.dtype in _PTX and cast.dtype in (FLOAT32, INT32):
        buffer = inner.buffer
        if buffer.scope is Scope.LOCAL and buffer.size % 4 == 0:
            widen = _widening(dialect, inner.dtype, cast.dtype)
            return Text(f"{widen}({names.of(buffer, buffer.name)}, {known[inner.index].code})")
    if cast.dtype is FLOAT32 and inner.dtype.is_integer and inner.dtype.bits <= 16:
        result = f"return __int_as_float(0x4b400000 + value) - {3 << 22}.0f;"
        return Text(f"{dialect.define('short_to_float32', 'float', 'int value', result)}({known[inner].code})")
    return None


def packing(dialect: Dialect, dtype: DType) -> str:
    """A function from four floats to a word of bytes. From sm_80 on, the assembler makes two instructions of it."""
    pack = f"cvt.pack.sat.{_PTX[dtype]}.s32.b32"
    return dialect.define(
        f"pack_{dtype}",
        "unsigned int",
        "const float *x",
        "unsigned int word;",
        f'asm("{{ .reg .b32 upper; {pack} upper, %4, %3, 0; {pack} %0, %2, %1, upper; }}" : "=r"(word)',
        "  : " + ", ".join(f'"r"(__float2int_rn(x[{n}]))' for n in range(4)) + ");",
        "return word;",
    )


def _rounding(dialect: Dialect, dtype: DType) -> str:
    convert = f'asm("cvt.rni.sat.{_PTX[dtype]}.f32 %0, %1;" : "=r"(byte) : "f"(x));'
    return dialect.define(f"round_to_{dtype}", "int", "float x", f"int byte; {convert}", "return byte;")


def _widening(dialect: Dialect, source: DType, dtype: DType) -> str:
    """A function that takes one of the bytes in some registers."""
    if dtype is FLOAT32:  # As the low bits of 2^23, a byte is a float already.
        operands = "0x4b000000", "word ^ 0x80808080" if source.is_signed else "word", "0x3104 + (at & 3)"
        result = f"__int_as_float(value) - {2**23 - source.limits[0]}.0f"
    else:  # A selector's top bit repeats the byte's sign.
        operands = "word", "0", "0x8880 + (at & 3) * 0x1111" if source.is_signed else "0x4440 + (at & 3)"
        result = "value"
    inputs = ", ".join(f'"r"({operand})' for operand in operands)
    return dialect.define(
        f"{source}_to_{dtype}",
        dialect.type(dtype),
        "const void *bytes, int at",
        "unsigned int word = ((const unsigned int *)bytes)[at >> 2];",
        f'int value; asm("prmt.b32 %0, %1, %2, %3;" : "=r"(value) : {inputs});',
        f"return {result};",
    )
