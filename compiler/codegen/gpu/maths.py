"""Float functions for which the languages' own will not do: they drop a NaN, or need not be exact at powers."""

import math

from compiler.codegen.gpu.dialect import Dialect
from compiler.codegen.gpu.spellings import NARROW_FLOATS
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, DType

# log10(2) as a part short enough that its product with an exponent is exact, and the rest.
_LOG10_2 = (1233 / 4096, 4.605038981195214e-06)
_ROUGH = {"rough_exp2": ("ex2", "exp2(x)"), "rough_reciprocal": ("rcp", "1 / x")}  # in PTX, and in OpenCL C


def function(dialect: Dialect, op: str, dtype: DType) -> str:
    """The name to call for one of the operations on floats."""
    name = dialect.type(dtype)
    if op in ("min", "max"):
        return dialect.define(f"{op}_{dtype}", name, f"{name} a, {name} b", *_extreme(dialect, op, dtype))
    if op in _ROUGH:
        ptx, plain = _ROUGH[op]
        inline = f'float value; asm("{ptx}.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(x)); return value;'
        return dialect.define(op, name, "float x", inline if dialect.cuda else f"return {plain};")
    if op in ("exp2", "log2", "log10"):
        statements = _exp2(dialect, dtype) if op == "exp2" else _logarithm(dialect, op, dtype)
        return dialect.define(f"{op}_{dtype}", name, f"{name} x", *statements)
    return dialect.float_function(op, dtype)


def narrow_function(dialect: Dialect, op: str, dtype: DType) -> str | None:
    """The name to call for an operation that the target has on a narrow float. The assembler pairs such calls."""
    narrow = NARROW_FLOATS[dtype]
    modifier, least = ("NaN", 80) if op in ("min", "max") else ("rn", narrow.computes)
    if not (op in ("add", "sub", "mul", "min", "max") and dialect.cuda and dialect.sm >= least):
        return None
    name, inline = dialect.type(dtype), f'asm("{op}.{modifier}.{narrow.ptx} %0, %0, %1;" : "+h"(a) : "h"(b)); return a;'
    return dialect.define(f"{op}_{dtype}", name, f"{name} a, {name} b", inline)


def _extreme(dialect: Dialect, op: str, dtype: DType) -> list[str]:
    if dialect.sm >= 80 and dtype is FLOAT32:
        return [f'float value; asm("{op}.NaN.f32 %0, %1, %2;" : "=f"(value) : "f"(a), "f"(b));', "return value;"]
    return [f"return ((a {'<' if op == 'min' else '>'} b) | (a != a)) ? a : b;"]


def _exp2(dialect: Dialect, dtype: DType) -> list[str]:
    exp2, ldexp, rint, fabs = (dialect.float_function(op, dtype) for op in ("exp2", "ldexp", "round", "abs"))
    return [f"return x == {rint}(x) && {fabs}(x) < 2048 ? {ldexp}(({dialect.type(dtype)})1, (int)x) : {exp2}(x);"]


def _logarithm(dialect: Dialect, op: str, dtype: DType) -> list[str]:
    """The exponent's share is exact, which leaves the library only a mantissa near 1."""
    own, frexp, fma = (dialect.float_function(each, dtype) for each in (op, "frexp", "fma"))
    root, high, low = (dialect.constant(arith.const(value, dtype)) for value in (math.sqrt(0.5), *_LOG10_2))
    name = dialect.type(dtype)
    return [
        f"int exponent; {name} mantissa = {frexp}(x, &exponent);",
        f"bool small = mantissa < {root};",
        f"{name} n = exponent - small, rest = {own}(small ? 2 * mantissa : mantissa);",
        "return n + rest;" if op == "log2" else f"return {fma}(n, {high}, {fma}(n, {low}, rest));",
    ]
