"""The operations of `ir.arith` on values that are already evaluated."""

import math

from compiler.codegen.llvm import maths
from compiler.codegen.llvm.function import Function, Value, constant, element_type, vector_type
from compiler.codegen.llvm.narrow_floats import CONVERSIONS
from compiler.ir.arith import COMPARISONS
from compiler.ir.dtype import BOOL, FLOAT64, INT32, DType
from compiler.targets import Target

# Subtraction never fuses: in `x * s - max(x * s)` the product must round as it did for the maximum.
_FLOAT = {
    "add": "fadd contract",
    "mul": "fmul contract",
    "sub": "fsub",
    "div": "fdiv",
    "rem": "frem",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    "round": "rint",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc")},
}


def operate(f: Function, target: Target, op: str, dtype: DType, args: list[Value]) -> Value:
    """`op` on operands of type `dtype`."""
    if dtype.is_narrow_float:
        widen, narrow = CONVERSIONS[dtype]
        result = _on_floats(f, target, op, [widen(f, target, arg) for arg in args])
        return result if op in COMPARISONS else narrow(f, target, result)
    if dtype is BOOL and op in ("and", "or", "not"):
        return logic(f, op, *args)
    return _on_floats(f, target, op, args) if dtype.is_float else on_integers(f, op, dtype.is_signed, *args)


def logic(f: Function, op: str, a: Value, b: Value | None = None) -> Value:
    """And, or and not of conditions, folded where unrolling has made one constant."""
    if b is None:
        return constant("i1", *[not lane for lane in a.known]) if a.known else f.binary("xor", a, True)
    for first, second in ((a, b), (b, a)):
        if first.known and first.lanes == 1:
            return second if bool(first.known[0]) == (op == "and") else first
    return f.joined(op, a, b)


def _on_floats(f: Function, target: Target, op: str, args: list[Value]) -> Value:
    a, b = args[0], args[-1]
    if op in _FLOAT:
        return f.binary(_FLOAT[op], a, b)
    if op in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op in maths.INLINE and a.element == "float":
        is_wide = "avx512dq" in target.features and target.vector_bytes == 64
        return (maths.INLINE_AVX512 if is_wide else maths.INLINE)[op](f, a)
    match op:
        case "neg":
            return f.define(a.element, a.lanes, f"fneg {a}", a)
        case "min" | "max":
            return _extreme(f, target, op, a, b)
        case "bound_min" | "bound_max":
            return _extreme(f, target, op.removeprefix("bound_"), a, b, bounded=True)
        case "loose_min" | "loose_max":
            return f.select(f.binary("fcmp olt" if op == "loose_min" else "fcmp ogt", a, b), a, b)
        case "pow" if b.known in ((2,), (3,), (4,)):
            square = f.binary("fmul", a, a)
            return square if b.known == (2,) else f.binary("fmul", square, a if b.known == (3,) else square)
    name = op + "f" * (a.element == "float")
    lanes = [[f.extract(arg, lane) for arg in args] for lane in range(max(a.lanes, b.lanes))]
    return f.pack([f.define(a.element, 1, f.call_text(a.element, name, *lane), *lane) for lane in lanes])


def _extreme(f: Function, target: Target, op: str, a: Value, b: Value, bounded: bool = False) -> Value:
    """Arm has an instruction that keeps a NaN. That of x86 keeps only its second operand's.

    With `bounded`, `a` is never NaN.
    """
    if target.triple.startswith(("aarch64", "arm64")):
        return f.intrinsic(f"{op}imum", a, b)
    beats = "fcmp olt" if op == "min" else "fcmp ogt"
    for first, second in ((a, b), (b, a)):
        if bounded or (first.known and not any(map(math.isnan, first.known))):
            return f.select(f.binary(beats, first, second), first, second)
    # A reduction's running value is `a`, so testing `b` keeps the test out of its chain.
    return f.select(f.binary("fcmp uno", b, b), b, f.select(f.binary(beats, b, a), b, a))


def on_integers(f: Function, op: str, signed: bool, *args: Value) -> Value:
    a, b = args[0], args[-1]
    sign = "s" if signed else "u"
    match op:
        case "lt" | "le":
            return f.binary(f"icmp {sign}{op}", a, b)
        case "eq" | "ne":
            return f.binary(f"icmp {op}", a, b)
        case "min" | "max":
            return f.intrinsic(sign + op, a, b)
        case "neg":
            return f.binary("sub", 0, a)
        case "abs":
            return f.intrinsic("smax", a, f.binary("sub", 0, a)) if signed else a
        case "not":
            return f.binary("xor", a, -1)
        case "shl" | "shr":
            opcode = "shl" if op == "shl" else "ashr" if signed else "lshr"
            return f.binary(opcode, a, f.binary("and", b, int(a.element[1:]) - 1))
        case "div" | "rem" | "floordiv" | "floormod":
            return _divide(f, op, signed, a, b)
    return f.binary(op, a, b)


def _divide(f: Function, op: str, signed: bool, a: Value, b: Value) -> Value:
    sign, quotient = "s" if signed else "u", op.endswith("div")
    safe = b.known is not None and min(b.known) > 0
    divisor = b
    if not safe:
        # The instruction traps on 0, and on -1 under the lowest integer. Divide by 1 instead; mend the result below.
        traps = f.binary("icmp ule", f.binary("add", b, 1), 1) if signed else f.binary("icmp eq", b, 0)
        divisor = f.select(traps, 1, b)
    result = f.binary(sign + ("div" if quotient else "rem"), a, divisor)
    if signed and op.startswith("floor"):
        rest = f.binary("srem", a, divisor)
        across = f.binary("icmp slt", rest if safe else f.binary("xor", rest, divisor), 0)
        across = across if safe else f.binary("and", across, f.binary("icmp ne", rest, 0))
        result = f.select(across, f.binary("add", result, -1 if quotient else divisor), result)
    return f.select(traps, f.binary("mul", a, b), result) if quotient and not safe else result


def cast(f: Function, target: Target, value: Value, source: DType, dtype: DType) -> Value:
    if source.is_narrow_float:
        return cast(f, target, CONVERSIONS[source].widen(f, target, value), source.working, dtype)
    if dtype.is_narrow_float:
        single = _round_to_odd(f, value) if source is FLOAT64 else cast(f, target, value, source, dtype.working)
        return CONVERSIONS[dtype].narrow(f, target, single)
    if dtype.is_nibble:
        return nibble(f, cast(f, target, value, source, INT32), dtype)
    source, element = INT32 if source.is_nibble else source, element_type(dtype)
    if dtype is BOOL:
        return f.binary("fcmp une" if source.is_float else "icmp ne", value, 0)
    if dtype.is_float:
        if source.is_float:
            return f.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, element)
        return f.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if source.is_float:
        wide = "i32" if dtype.limits[1] < 2**31 else "i64"
        whole = f.convert("fptosi", value, wide)
        if dtype is DType.UINT64:
            whole = f.select(f.binary("fcmp olt", value, 0.0), whole, f.convert("fptoui", value, wide))
        value = f.define(wide, whole.lanes, f"freeze {whole}", whole)  # out of range, it would be poison
    return f.resize(value, element, source.is_signed)


def nibble(f: Function, word: Value, dtype: DType, shift: Value | None = None) -> Value:
    """The four bits of an i32 that start at `shift`."""
    shift = shift or constant("i32", 0)
    if dtype.is_signed:
        return f.binary("ashr", f.binary("shl", word, f.binary("sub", 28, shift)), 28)
    return f.binary("and", f.binary("lshr", word, shift), 15)


def nearest_integer(f: Function, value: Value) -> Value:
    """An x86 rounds a float32 as it converts it. NaN and all that is out of range give the lowest int32."""

    def convert(part: Value) -> Value:
        text = f.call_text(vector_type("i32", part.lanes), f"llvm.lrint.v{part.lanes}i32.{part.suffix}", part)
        return f.define("i32", part.lanes, text, part)

    return f.in_registers(16, convert, value)


def saturated(f: Function, value: Value, dtype: DType) -> Value:
    """A float32, rounded to the nearest of a narrow integer type, in the form that x86 does as it packs lanes."""
    low, high = dtype.limits

    def pack(part: Value) -> Value:
        whole = nearest_integer(f, f.select(f.binary("fcmp olt", high, part), high, part))
        return f.resize(f.intrinsic("smin", f.intrinsic("smax", whole, low), high), element_type(dtype), signed=True)

    return f.in_registers(16 if value.lanes % 32 else 32, pack, value)


def _round_to_odd(f: Function, double: Value) -> Value:
    """As a float32 that rounds to a narrow float as the original would have."""
    single = f.convert("fptrunc", double, "float")
    before, after = f.intrinsic("fabs", double), f.intrinsic("fabs", f.convert("fpext", single, "double"))
    bits = f.convert("bitcast", single, "i32")
    bits = f.binary("sub", bits, f.resize(f.binary("fcmp ogt", after, before), "i32", signed=False))
    inexact = f.resize(f.binary("fcmp one", after, before), "i32", signed=False)
    return f.convert("bitcast", f.binary("or", bits, inexact), "float")
