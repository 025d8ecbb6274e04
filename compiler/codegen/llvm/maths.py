"""float32 functions as straight-line vector code, each within a few units in the last place.

Coefficients run from the constant term up. They are minimax fits for relative error over the stated range.
"""

import math
from collections.abc import Callable, Sequence

from compiler.codegen.llvm.function import Function, Value, constant

_LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG10_2_HIGH = 1233 / 4096
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_DOWNWARDS = 9  # AVX-512's rounding towards minus infinity, with no exception for an inexact result

# exp(r) for |r| <= ln(2) / 2
_EXP = (1.0, 1.0, 0.499999996, 0.166665772, 0.0416668536, 0.00836316214, 0.00139012939)
# 2 ** r for 0 <= r <= 1
_EXP2 = (1.0, 0.693147044, 0.240229306, 0.0554852804, 0.009675452, 0.00124678421, 0.000216129309)
# erf(x) / x as a ratio of polynomials in x * x <= 15.5
_ERF = (
    (1.12837914, 0.191050318, 0.0528197804, 0.00378951573, 0.000284762001, 2.03632125e-06),
    (1.0, 0.50264664, 0.114362455, 0.0150174306, 0.00116711782, 3.79432974e-05),
)
# tanh(x) / x likewise, for x * x <= 81
_TANH = (
    (1.0, 0.133810251, 0.00349558756, 2.06090743e-05, 1.33546524e-08),
    (1.0, 0.467143407, 0.0258769799, 0.000328563395, 7.77655418e-07),
)


def _polynomial(f: Function, x: Value, coefficients: Sequence[float]) -> Value:
    total = f.intrinsic("fmuladd", x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = f.intrinsic("fmuladd", total, x, coefficient)
    return total


def _at_most(f: Function, x: Value, limit: float) -> Value:
    """Written so that NaN passes through."""
    return f.select(f.binary("fcmp olt", limit, x), limit, x)


def _clamp(f: Function, x: Value, low: float, high: float) -> Value:
    return _at_most(f, f.select(f.binary("fcmp ogt", low, x), low, x), high)


def exp(f: Function, x: Value) -> Value:
    # At the lower limit both factors below are 0, so a masked logit costs no underflow, which processors do slowly.
    x = _clamp(f, x, -176.0, 89.0)
    shifted = f.intrinsic("fmuladd", x, math.log2(math.e), _ROUNDER + 2 * 127)
    n = f.binary("fsub", shifted, _ROUNDER + 2 * 127)
    r = f.intrinsic("fmuladd", n, -_LN2_LOW, f.intrinsic("fmuladd", n, -_LN2_HIGH, x))
    return _scaled(f, _polynomial(f, r, _EXP), shifted)


def exp2(f: Function, x: Value) -> Value:
    x = _clamp(f, x, -254.0, 129.0)
    shifted = f.binary("fadd", x, _ROUNDER + 2 * 127)
    fraction = f.binary("fsub", x, f.binary("fsub", shifted, _ROUNDER + 2 * 127))
    return _scaled(f, _polynomial(f, fraction, [c * math.log(2) ** n for n, c in enumerate(_EXP)]), shifted)


def _scaled(f: Function, result: Value, shifted: Value) -> Value:
    """result * 2 ** n, where the low bits of `shifted` hold n + 2 * 127."""
    # 2 ** n as two factors, so that results overflow and become subnormal where they should.
    both = f.convert("bitcast", shifted, "i32")
    first = f.binary("lshr", both, 1)
    for exponent in (first, f.binary("sub", both, first)):
        result = f.binary("fmul", result, f.convert("bitcast", f.binary("shl", exponent, 23), "float"))
    return result


def _avx512(f: Function, name: str, *operands: Value | int) -> Value:
    """An instruction on 16 floats. Any other number of lanes goes through it too, so that all lanes round alike."""
    lanes = max(operand.lanes for operand in operands if isinstance(operand, Value))
    pieces = []
    for first in range(0, lanes, 16):
        picks = [min(first + lane, lanes - 1) for lane in range(16)]
        values = [
            constant("i32", x) if isinstance(x, int) else f.shuffle(x, None, picks) if x.lanes > 1 else f.spread(x, 16)
            for x in operands
        ]
        all_lanes, usual_rounding = constant("i16", -1), constant("i32", 4)
        text = f.call_text(
            values[0].type, f"llvm.x86.avx512.mask.{name}.ps.512", *values, values[0], all_lanes, usual_rounding
        )
        pieces.append(f.define("float", 16, text, *values))
    return f.shuffle(f.concatenate(pieces), None, range(lanes)) if lanes > 1 else f.extract(pieces[0], 0)


def _exp_avx512(f: Function, x: Value) -> Value:
    # At the lower limit the result is too far below the subnormals for the processor to take its slow path.
    x = _clamp(f, x, -700.0, 89.0)
    n = f.binary("fsub", f.intrinsic("fmuladd", x, math.log2(math.e), _ROUNDER), _ROUNDER)
    r = f.intrinsic("fmuladd", n, -_LN2_LOW, f.intrinsic("fmuladd", n, -_LN2_HIGH, x))
    return _avx512(f, "scalef", _polynomial(f, r, _EXP), n)


def _exp2_avx512(f: Function, x: Value) -> Value:
    """`reduce` gives x - floor(x), or 0 for an infinity, and `scalef` multiplies by 2 ** floor(x)."""
    return _avx512(f, "scalef", _polynomial(f, _avx512(f, "reduce", x, _DOWNWARDS), _EXP2), x)


def _saturating(f: Function, x: Value, fit: tuple[Sequence[float], Sequence[float]], reach: float) -> Value:
    """An odd function that tends to 1. Past its reach the ratio stays fixed, so the product is clamped to exactly 1."""
    square = _at_most(f, f.binary("fmul", x, x), reach)
    ratio = f.binary("fdiv", _polynomial(f, square, fit[0]), _polynomial(f, square, fit[1]))
    return _clamp(f, f.binary("fmul", x, ratio), -1.0, 1.0)


def _logarithm(f: Function, x: Value, scale: float, of_two: tuple[float, float]) -> Value:
    """log(x) * scale. `of_two` is its value at 2, as a short high part and the rest."""
    subnormal = f.binary("fcmp olt", x, 2.0**-126)
    bits = f.convert("bitcast", f.select(subnormal, f.binary("fmul", x, 2.0**23), x), "i32")
    exponent = f.binary("ashr", f.binary("sub", bits, 0x3F3504F3), 23)  # leaves a mantissa from sqrt(1/2) to sqrt(2)
    mantissa = f.convert("bitcast", f.binary("sub", bits, f.binary("shl", exponent, 23)), "float")
    n = f.convert("sitofp", f.select(subnormal, f.binary("sub", exponent, 23), exponent), "float")
    # log(m) = 2 atanh(s) with s = (m - 1) / (m + 1), and 2 s = (m - 1) - s (m - 1).
    excess = f.binary("fsub", mantissa, 1.0)
    s = f.binary("fdiv", excess, f.binary("fadd", mantissa, 1.0))
    square = f.binary("fmul", s, s)
    series = f.binary("fmul", square, _polynomial(f, square, (2 / 3, 2 / 5, 2 / 7, 2 / 9)))
    near = f.intrinsic("fmuladd", s, f.binary("fsub", series, excess), excess)
    near = near if scale == 1 else f.binary("fmul", near, scale)
    result = f.intrinsic("fmuladd", n, of_two[0], f.intrinsic("fmuladd", n, of_two[1], near) if of_two[1] else near)
    result = f.select(f.binary("fcmp olt", x, math.inf), result, x)
    result = f.select(f.binary("fcmp olt", x, 0.0), math.nan, result)
    return f.select(f.binary("fcmp oeq", x, 0.0), -math.inf, result)


INLINE: dict[str, Callable[[Function, Value], Value]] = {
    "exp": exp,
    "exp2": exp2,
    "log": lambda f, x: _logarithm(f, x, 1, (_LN2_HIGH, _LN2_LOW)),
    "log2": lambda f, x: _logarithm(f, x, math.log2(math.e), (1, 0)),
    "log10": lambda f, x: _logarithm(f, x, math.log10(math.e), (_LOG10_2_HIGH, math.log10(2) - _LOG10_2_HIGH)),
    "erf": lambda f, x: _saturating(f, x, _ERF, 15.5),
    "tanh": lambda f, x: _saturating(f, x, _TANH, 81.0),
}
INLINE_AVX512 = INLINE | {"exp": _exp_avx512, "exp2": _exp2_avx512}
