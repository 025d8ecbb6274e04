"""The C text of one operation, given its operands' text."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.codegen.gpu import maths
from compiler.codegen.gpu.dialect import Dialect
from compiler.codegen.gpu.spellings import NARROW_FLOATS
from compiler.ir.arith import COMPARISONS
from compiler.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from compiler.ir.expr import Expr, Linear, Op

LOOSE, SUM, PRODUCT, TIGHT = range(4)
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SYMBOLS = _ARITHMETIC | _BITWISE | {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_DIVISIONS = ("div", "rem", "floordiv", "floormod")


class Text(NamedTuple):
    code: str
    binding: int = TIGHT

    def within(self, least: int = TIGHT) -> str:
        return self.code if self.binding >= least else f"({self.code})"


def machine_type(node: Expr) -> DType:
    """The type that holds a value. An index takes 32 bits unless its range needs 64."""
    if node.dtype is not INDEX:
        return node.dtype
    return INT32 if max(-node.lo, node.hi) < 2**31 else INT64


def linear(dialect: Dialect, node: Linear, terms: Sequence[tuple[Expr, int, Text]]) -> Text:
    """Signed, since only then may the compiler fold a constant term into an address."""
    reach = abs(node.offset) + sum(abs(weight) * max(-atom.lo, atom.hi) for atom, weight, _ in terms)
    working = INT32 if reach < 2**31 else INT64
    pieces = []
    for atom, weight, text in terms:
        piece = text.within(PRODUCT) if machine_type(atom) is working else f"({dialect.type(working)}){text.within()}"
        pieces.append((weight, piece if abs(weight) == 1 else f"{piece} * {abs(weight)}"))
    pieces += [(node.offset, str(abs(node.offset)))] if node.offset else []
    code = "".join(f" {'+' if weight > 0 else '-'} {piece}" for weight, piece in pieces)
    total = Text(code[3:] if pieces[0][0] > 0 else f"0{code}", SUM)
    return total if working is machine_type(node) else _convert(dialect, total, working, machine_type(node))


def operation(dialect: Dialect, node: Op, args: Sequence[Text]) -> Text:
    source = node.args[-1].dtype
    match node.op:
        case "select":
            return choice(*args)
        case "cast":
            return _convert(dialect, args[0], machine_type(node.args[0]), machine_type(node))
        case "size":
            return _call("min", [_call("max", args[:2]), args[2]])
        case "bitcast":
            return Text(dialect.bitcast(args[0].within(), source, node.dtype))
    if source is INDEX:
        return _on_indices(dialect, node, args)
    if source.is_narrow_float and (function := maths.narrow_function(dialect, node.op, source)):
        return _call(function, args)
    if source.working is not source:
        wide = [_convert(dialect, arg, source, source.working) for arg in args]
        result = (_on_floats if source.is_float else _on_integers)(dialect, node.op, source.working, wide)
        return result if node.dtype is BOOL else _convert(dialect, result, source.working, source)
    if source is BOOL:
        return _on_conditions(node.op, args)
    return (_on_floats if source.is_float else _on_integers)(dialect, node.op, source, args)


def choice(condition: Text, a: Text, b: Text) -> Text:
    return Text(f"{condition.within(SUM)} ? {a.within(SUM)} : {b.within(SUM)}", LOOSE)


def _infix(op: str, a: Text, b: Text) -> Text:
    if op in COMPARISONS:
        return Text(f"{a.within(SUM)} {_SYMBOLS[op]} {b.within(SUM)}", LOOSE)
    if binding := {"add": SUM, "sub": SUM, "mul": PRODUCT, "div": PRODUCT}.get(op):
        return Text(f"{a.within(binding)} {_SYMBOLS[op]} {b.within(binding + 1)}", binding)
    return Text(f"{a.within()} {_SYMBOLS[op]} {b.within()}", LOOSE)


def _call(function: str, args: Sequence[Text]) -> Text:
    return Text(f"{function}({', '.join(arg.code for arg in args)})")


def _convert(dialect: Dialect, value: Text, source: DType, dtype: DType) -> Text:
    if source is dtype:
        return value
    if source.is_narrow_float:
        return _convert(dialect, Text(dialect.widen(value.code, source)), source.working, dtype)
    if dtype.is_narrow_float:
        exact = source if source.is_float and NARROW_FLOATS[dtype].rounds_doubles else dtype.working
        return Text(dialect.narrow(_convert(dialect, value, source, exact).code, exact, dtype))
    if dtype is BOOL:
        return Text(f"{value.within(SUM)} != 0", LOOSE)
    if dtype.is_nibble:
        return Text(dialect.nibble(_convert(dialect, value, source, INT32).code, dtype))
    if source.is_float and dtype.is_integer and dtype not in (INT32, INT64, DType.UINT64):
        # A GPU saturates where a CPU wraps; through a wider integer, both wrap.
        value = _convert(dialect, value, source, INT64 if dtype.bytes == 4 else INT32)
    return Text(f"({dialect.type(dtype)}){value.within()}")


def _on_floats(dialect: Dialect, op: str, dtype: DType, args: Sequence[Text]) -> Text:
    if op in _SYMBOLS:
        return _infix(op, *args)
    return Text(f"(-{args[0].within()})") if op == "neg" else _call(maths.function(dialect, op, dtype), args)


def _on_conditions(op: str, args: Sequence[Text]) -> Text:
    if op == "not":
        return Text(f"(!{args[0].within()})")
    symbol = {"and": "&", "or": "|", "eq": "=="}.get(op, "!=")  # && and || would become branches between loads
    return Text(f"{args[0].within()} {symbol} {args[1].within()}", LOOSE)


def _on_integers(dialect: Dialect, op: str, dtype: DType, args: Sequence[Text]) -> Text:
    if op in COMPARISONS:
        return _infix(op, *args)
    if op in _DIVISIONS:
        return _call(dialect.division(op, dtype), args)
    if op in ("min", "max"):
        return _extreme(dialect, op, dtype, args)
    name, first = dialect.type(dtype), args[0].within()
    wrapping = [Text(f"({dialect.unsigned(dtype)}){arg.within()}") for arg in args]
    match op:
        case "neg":
            result = f"0 - {wrapping[0].code}"
        case "abs":
            result = f"{first} < 0 ? 0 - {wrapping[0].code} : {wrapping[0].code}" if dtype.is_signed else first
        case "not":
            result = f"~{first}"
        case "shl" | "shr":
            count = Text(f"{args[1].within()} & {dtype.bits - 1}", LOOSE)
            result = _infix(op, wrapping[0] if op == "shl" else args[0], count).code
        case _:
            result = _infix(op, *wrapping).code
    return Text(f"({name})({result})")


def _extreme(dialect: Dialect, op: str, dtype: DType, args: Sequence[Text]) -> Text:
    name = dialect.type(dtype)
    result = f"return a {'<' if op == 'min' else '>'} b ? a : b;"
    return _call(dialect.define(f"{op}_{dtype}", name, f"{name} a, {name} b", result), args)


def _on_indices(dialect: Dialect, node: Op, args: Sequence[Text]) -> Text:
    if node.op in COMPARISONS:
        return _infix(node.op, *args)
    a, b = node.args
    working = INT64 if INT64 in map(machine_type, (node, a, b)) else INT32
    if node.op in _DIVISIONS:
        natural = a.lo >= 0 and b.lo > 0
        result = _call((dialect.natural_division if natural else dialect.division)(node.op, working), args)
    elif node.op in ("min", "max"):
        result = _extreme(dialect, node.op, working, args)
    else:
        result = _infix(node.op, _convert(dialect, args[0], machine_type(a), working), args[1])
    return _convert(dialect, result, working, machine_type(node))
