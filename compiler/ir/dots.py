"""Dot products of the narrow values packed in two words, in forms that a code generator can find again."""

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.expr import Const, Expr, Load, Op


def of_pairs(a: Expr, b: Expr) -> Expr:
    """Each holds two int16."""
    low = [arith.cast(arith.cast(pair, DType.INT16), INT32) for pair in (a, b)]
    high = [arith.apply("shr", pair, 16) for pair in (a, b)]
    return low[0] * low[1] + high[0] * high[1]


def find_pairs(node: Expr) -> tuple[Expr, Expr] | None:
    match node:
        case Op("add", (_, Op("mul", (Op("shr", (a, Const(16))), Op("shr", (b, Const(16))))))):
            return (a, b) if node.dtype is INT32 and node is of_pairs(a, b) else None
    return None


def of_bytes(a: Expr, b: Expr, types: tuple[DType, DType] = (UINT8, INT8)) -> Expr:
    """Each holds four bytes, of its type."""

    def term(shift: int) -> Expr:
        words = (arith.apply("shr", word, shift) if shift else word for word in (a, b))
        left, right = (arith.cast(arith.cast(word, dtype), INT32) for word, dtype in zip(words, types))
        return left * right

    return term(0) + term(8) + term(16) + term(24)


def find_bytes(node: Expr) -> tuple[Expr, Expr, tuple[DType, DType]] | None:
    match node:
        case Op("add", (_, Op("mul", (Op("cast", (left,)), Op("cast", (right,)))))) if node.dtype is INT32:
            match left, right:
                case Op("cast", (Op("shr", (a, Const(24))),)), Op("cast", (Op("shr", (b, Const(24))),)):
                    types = left.dtype, right.dtype
                    is_same = (
                        a.dtype is b.dtype is INT32 and {*types} <= {INT8, UINT8} and node is of_bytes(a, b, types)
                    )
                    return (a, b, types) if is_same else None
    return None


def of_bfloats(a: Expr, b: Expr) -> Expr:
    """Each holds two bfloat16."""
    words = [arith.bitcast(pair, INT32) for pair in (a, b)]
    low = [arith.bitcast(arith.apply("shl", word, 16), FLOAT32) for word in words]
    high = [arith.bitcast(word & -1 << 16, FLOAT32) for word in words]
    return low[0] * low[1] + high[0] * high[1]


def find_bfloats(node: Expr) -> tuple[Expr, Expr] | None:
    match node:
        case Op("add", (_, Op("mul", (Op("bitcast", (Op("and", (a, _)),)), Op("bitcast", (Op("and", (b, _)),)))))):
            pairs = [word.args[0] for word in (a, b) if isinstance(word, Op) and word.op == "bitcast"]
            is_same = [pair.dtype for pair in pairs] == [FLOAT32] * 2 and node is of_bfloats(*pairs)
            return (pairs[0], pairs[1]) if is_same else None
    return None


def neighbours(node: Expr) -> Load | None:
    """The first load of a word whose parts follow each other in one buffer, as they are or widened."""
    if not isinstance(node, Op) or node.op != "word":
        return None
    part = node.args[0]
    first = part.args[0] if isinstance(part, Op) and part.op == "cast" and part.dtype.is_integer else part
    if not isinstance(first, Load) or first.dtype.is_nibble or not arith.holds(part.dtype, first):
        return None
    following = (arith.cast(first.buffer[first.index + step], part.dtype) for step in range(len(node.args)))
    return first if tuple(following) == node.args else None
