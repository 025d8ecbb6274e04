"""Words of narrow values, and the instructions for their dot products."""

from collections.abc import Sequence

from compiler.codegen.llvm.function import Function, Value, vector_type
from compiler.ir.dtype import INT8, UINT8, DType
from compiler.targets import Target

_ON_ARM = {(INT8, INT8): "sdot", (UINT8, UINT8): "udot", (UINT8, INT8): "usdot"}


def recast(f: Function, value: Value, element: str, lanes: int) -> Value:
    """The same bits as other lanes."""
    return f.define(element, lanes, f"bitcast {value} to {vector_type(element, lanes)}", value)


def word(f: Function, parts: Sequence[Value]) -> Value:
    """The first part is the lowest."""
    total = f.resize(parts[0], "i32", signed=False)
    for number, part in enumerate(parts[1:], 1):
        total = f.binary("or", total, f.binary("shl", f.resize(part, "i32", signed=False), 32 // len(parts) * number))
    return total


def of_pairs(f: Function, target: Target, a: Value, b: Value) -> Value:
    """Each int32 as two int16, multiplied and summed."""
    most = 16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4

    def multiply(*words: Value) -> Value:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes := words[0].lanes]
        halves = [recast(f, one, "i16", 2 * lanes) for one in words]
        return f.define("i32", lanes, f.call_text(words[0].type, f"llvm.x86.{name}", *halves), *halves)

    return f.in_registers(most, multiply, a, b)


def takes_bytes(target: Target, types: tuple[DType, DType]) -> bool:
    if types[0] is types[1]:
        return "dotprod" in target.features
    return bool(target.byte_dot_lanes) or "i8mm" in target.features


def add_bytes(f: Function, target: Target, types: tuple[DType, DType], total: Value, a: Value, b: Value) -> Value:
    """A total, plus the products of one int32's bytes with another's."""
    if types == (INT8, UINT8):
        return add_bytes(f, target, (UINT8, INT8), total, b, a)

    def add(sums: Value, *words: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{32 * sums.lanes}"
        name = name if target.byte_dot_lanes else f"aarch64.neon.{_ON_ARM[types]}.v4i32.v16i8"
        parts = [recast(f, one, "i8", 4 * sums.lanes) for one in words]
        return f.define("i32", sums.lanes, f.call_text(sums.type, f"llvm.{name}", sums, *parts), sums, *parts)

    return f.in_registers(target.byte_dot_lanes or 4, add, total, a, b)


def add_bfloats(f: Function, total: Value, a: Value, b: Value) -> Value:
    """A total, plus the products of one word's two bfloat16 with another's. Subnormal numbers count as zero."""

    def add(sums: Value, *words: Value) -> Value:
        parts = [recast(f, one, "bfloat", 2 * sums.lanes) for one in words]
        text = f.call_text(sums.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}", sums, *parts)
        return f.define("float", sums.lanes, text, sums, *parts)

    return f.in_registers(16, add, total, a, b)
