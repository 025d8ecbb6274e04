"""Conversions between the bits of each narrow float and its working type."""

import math
from collections.abc import Callable
from typing import NamedTuple

from compiler.codegen.llvm.function import Function, Value
from compiler.ir.dtype import BFLOAT16, FLOAT16
from compiler.targets import Target


class Conversions(NamedTuple):
    widen: Callable[[Function, Target, Value], Value]
    narrow: Callable[[Function, Target, Value], Value]  # to the nearest, ties to even


def _converts_half(target: Target) -> bool:
    """Elsewhere LLVM would call a support library that the artifact is not linked with."""
    return "f16c" in target.features or target.triple.startswith(("aarch64", "arm64"))


def _from_half(f: Function, target: Target, bits: Value) -> Value:
    if _converts_half(target):
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    wide = f.resize(bits, "i32", signed=False)
    size = f.binary("and", wide, 0x7FFF)
    moved = f.binary("shl", size, 13)
    tiny = f.convert("bitcast", f.binary("fmul", f.convert("sitofp", size, "float"), 2.0**-24), "i32")
    result = f.select(f.binary("icmp slt", size, 0x0400), tiny, f.binary("add", moved, (127 - 15) << 23))
    result = f.select(f.binary("icmp slt", size, 0x7C00), result, f.binary("or", moved, 0x7F800000))
    return f.convert("bitcast", f.binary("or", result, f.binary("shl", f.binary("xor", wide, size), 16)), "float")


def _to_half(f: Function, target: Target, value: Value) -> Value:
    if _converts_half(target):
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
    size = f.intrinsic("fabs", value)
    bits = f.convert("bitcast", size, "i32")
    odd = f.binary("and", f.binary("lshr", bits, 13), 1)
    normal = f.binary("lshr", f.binary("add", f.binary("add", bits, 0x0FFF - ((127 - 15) << 23)), odd), 13)
    # The last place of 0.5 is 2 ** -24, a subnormal half's step, so this sum does the rounding.
    tiny = f.binary("and", f.convert("bitcast", f.binary("fadd", size, 0.5), "i32"), 0x07FF)
    result = f.select(f.binary("fcmp olt", size, 2.0**-14), tiny, normal)
    result = f.select(f.binary("fcmp olt", size, 2.0**16), result, 0x7C00)
    result = f.select(f.binary("fcmp ole", size, math.inf), result, 0x7E00)
    sign = f.binary("and", f.binary("lshr", f.convert("bitcast", value, "i32"), 16), 0x8000)
    return f.resize(f.binary("or", result, sign), "i16", signed=False)


def _from_bfloat(f: Function, target: Target, bits: Value) -> Value:
    return f.convert("bitcast", f.binary("shl", f.resize(bits, "i32", signed=False), 16), "float")


def _to_bfloat(f: Function, target: Target, value: Value) -> Value:
    if "avx512bf16" in target.features and value.lanes % 16 == 0:  # It takes subnormal numbers as zero.
        return f.convert("bitcast", f.convert("fptrunc", value, "bfloat"), "i16")
    bits = f.convert("bitcast", value, "i32")
    odd = f.binary("and", f.binary("lshr", bits, 16), 1)
    rounded = f.binary("lshr", f.binary("add", f.binary("add", bits, 0x7FFF), odd), 16)
    return f.resize(f.select(f.binary("fcmp uno", value, value), 0x7FC0, rounded), "i16", signed=False)


CONVERSIONS = {FLOAT16: Conversions(_from_half, _to_half), BFLOAT16: Conversions(_from_bfloat, _to_bfloat)}
