"""Scalar expressions as TVM types them.

TVM's loop variables and integer literals are int32. Ours are exact indices, which count as int32 when types meet.
"""

from dataclasses import dataclass
from typing import Any

from compiler.findings import Code, Origin
from compiler.frontend.script import varying
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Failure, Host, Record, Unknown, describe, unsupported
from compiler.ir import arith, sizes
from compiler.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, DType
from compiler.ir.expr import TRUE, Const, Expr, Op, Read, Var
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

_ALIASES = {"float": "float32", "int": "int32", "uint": "uint32", "uint1": "bool", "double": "float64"}
_WIDEST_INDEX = 2**62


@dataclass(eq=False)
class Axis(Host):
    """TVM's IterVar: `start + loop`, where `inside` holds."""

    label = "axis"
    exposed = frozenset({"var", "dom", "name"})

    loop: Var
    start: Expr | int = 0
    inside: Expr = TRUE
    reduces: bool = False

    @property
    def var(self) -> Expr:
        return self.loop if isinstance(self.start, int) and not self.start else self.loop + self.start

    @property
    def dom(self) -> Record:
        return Record({"min": self.start, "extent": self.loop.extent})

    @property
    def name(self) -> str:
        return self.loop.name


@dataclass(frozen=True, eq=False)
class Row(Host):
    """A tensor with some of its indices, as in `a[j]` on the way to `a[j][i]`."""

    label = "partly indexed tensor"

    tensor: Tensor
    indices: tuple[Any, ...]

    def item(self, key: Any) -> Any:
        return subscript(self.tensor, (*self.indices, *(key if isinstance(key, tuple) else (key,))))


def dtype_of(value: Any) -> DType:
    """The type that a string such as "float32", or NumPy's np.float32, names."""
    name = value.name.rpartition(".")[2] if isinstance(value, Builtin) else value
    if not isinstance(name, str):
        raise TypeError(f'a type is a string such as "float32", not {describe(value)}')
    name = _ALIASES.get(name, name)
    if name not in DType.__members__.values() or name == INDEX:
        kinds = "bool, int8 to int64, uint8 to uint64, float16, bfloat16, float32 or float64"
        raise unsupported(f"the type {name[:40]!r}", f"Use {kinds}.")
    return DType(name)


def stored(dtype: DType) -> DType:
    return INT32 if dtype is INDEX else dtype


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Expr | Axis | Row)


def operand(value: Any) -> Expr | int | float:
    """An expression, or a number whose type is still open."""
    match value:
        case Size():
            return value.expr
        case Expr() | int() | float():
            return value
        case Axis():
            return value.var
        case Unknown():
            raise value.needed()
        case Tensor(shape=()):
            return element(value, ())
        case Row():
            return element(value.tensor, value.indices)
        case Tensor():
            raise Failure(f"{describe(value)} is used where one element is needed", f"Index it: {value.name}[i, ...].")
    raise TypeError(f"an expression or a number is needed, not {describe(value)}")


def type_of(value: Expr | int | float) -> DType:
    if isinstance(value, Expr):
        return value.dtype
    if isinstance(value, bool | float):
        return BOOL if isinstance(value, bool) else FLOAT32
    if abs(value) >= 2**64:
        raise OverflowError(f"{str(value)[:30]} does not fit in 64 bits")
    return INDEX if -(2**31) <= value < 2**31 else INT64 if value < 2**63 else DType.UINT64


def expression(value: Any) -> Expr:
    value = operand(value)
    return arith.cast(value, type_of(value))


def promote(a: DType, b: DType) -> DType:
    """The wider type; a float wins over an integer, and at equal widths unsigned wins over signed."""
    if a is b:
        return a
    if BOOL in (a, b):
        return b if a is BOOL else a
    if a.is_narrow_float and b.is_narrow_float:  # neither holds the other
        return FLOAT32
    return max(stored(a), stored(b), key=lambda dtype: (dtype.is_float, dtype.bits, not dtype.is_signed))


def unify(*values: Any) -> list[Expr]:
    operands = [operand(value) for value in values]
    dtype = type_of(operands[0])
    for other in operands[1:]:
        dtype = promote(dtype, type_of(other))
    return [arith.cast(value, dtype) for value in operands]


def convert(value: Any, dtype: DType) -> Expr:
    value = operand(value)
    if dtype is INT32 and type_of(value) is INDEX and arith.holds(INT32, index := expression(value)):
        return index
    return arith.cast(value, dtype)


def floating(value: Any) -> Expr:
    value = expression(value)
    return value if value.dtype.is_float else arith.cast(value, FLOAT32)


def condition(value: Any) -> Expr:
    return arith.cast(expression(value), BOOL)


def select(test: Any, a: Any, b: Any) -> Expr:
    return arith.select(condition(test), *unify(a, b))


def binary(op: str, left: Any, right: Any) -> Expr:
    """One of `arith.OPERATIONS`, or gt, ge or truediv, after promotion."""
    if op in ("gt", "ge"):
        return binary("lt" if op == "gt" else "le", right, left)
    if op == "pow":
        return _power(left, right)
    a, b = unify(left, right)
    if a.dtype is BOOL and op not in ("and", "or", "xor", "eq", "ne", "min", "max"):
        if op == "mul":
            return a & b
        a, b = arith.cast(a, INT32), arith.cast(b, INT32)
    if op == "truediv":
        op = "div" if a.dtype.is_float else _integer_division(a, b)
    if op in ("div", "rem", "floordiv", "floormod") and b.dtype.is_integer and b.lo == b.hi == 0:
        raise ZeroDivisionError("division by zero")
    result = arith.apply(op, a, b)
    if result.dtype is INDEX and max(-result.lo, result.hi) > _WIDEST_INDEX:
        return arith.apply(op, arith.cast(a, INT32), arith.cast(b, INT32))
    return result


def _integer_division(a: Expr, b: Expr) -> str:
    hint = 'Write // or te.truncdiv for a whole result, or cast an operand with .astype("float32").'
    if a.dtype is not INDEX or a.lo < 0 or b.lo < 0:
        raise Failure("/ between integers could floor, truncate or give a float", hint)
    current().warn(Code.INVALID, "/ between indices is read as //, as old versions of TVM did", hint)
    return "floordiv"


def _power(base: Any, exponent: Any) -> Expr:
    value = expression(base)
    if isinstance(exponent, int) and 0 <= exponent <= (4 if value.dtype.is_float else 16):
        result = arith.cast(1, value.dtype)
        for _ in range(exponent):
            result = binary("mul", result, value)
        return result
    return arith.apply("pow", *map(floating, unify(base, exponent)))


def whole(value: Any, what: str = "a size") -> int:
    """A whole number that is known now, or a Size."""
    if isinstance(value, Unknown):
        raise value.needed()
    if isinstance(value, Const) and value.dtype.is_integer:
        return value.lo
    if isinstance(value, int | Size):
        return value
    if (varies := varying.varies(value)) and value.dtype.is_integer:
        return sizes.of(as_index(value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    hint = 'Use a number, or te.var("n") for a size given later.'
    hint = "Use // rather than /." if varies or isinstance(value, float) else hint
    raise Failure(f"{what} must be a whole number, not {describe(value)}", hint)


def wholes(value: Any, what: str = "a size") -> tuple[int, ...]:
    return tuple(whole(item, what) for item in (value if isinstance(value, list | tuple | range) else [value]))


def as_index(value: Any) -> Expr:
    if isinstance(value, slice):
        raise unsupported("slicing a tensor with :", "Use topi.strided_slice, or te.compute with shifted indices.")
    index = expression(value)
    if index.dtype.is_float:
        raise Failure(f"an index has type {index.dtype}", 'Use // rather than /, or cast it with .astype("int32").')
    return _exact(index, 12)


def _exact(value: Expr, depth: int) -> Expr:
    """Index arithmetic that was spelled in int64 or int32, as an index again, so that its range stays known."""
    match value:
        case Op("add" | "sub" | "mul" | "floordiv" | "floormod" | "min" | "max" as op, args) if (
            value.dtype in (INT32, INT64) and depth
        ):
            current().spend(4)
            result = arith.apply(op, *[_exact(arg, depth - 1) for arg in args])
            if arith.holds(value.dtype, result):
                return result
    return arith.cast(value, INDEX)


def element(tensor: Tensor, indices: tuple[Any, ...]) -> Expr:
    if len(indices) != len(tensor.shape):
        message = f"{tensor.name} has shape {tensor.shape}, but is read with {len(indices)} indices"
        raise Failure(message, f"Give it {len(tensor.shape)} indices.")
    return current().checked(Read(tensor, tuple(map(as_index, indices)), Origin(current().line)))


def subscript(tensor: Tensor, key: Any) -> Any:
    indices = tuple(key) if isinstance(key, tuple | list) else (key,)
    if len(indices) < len(tensor.shape):
        return Row(tensor, tuple(map(as_index, indices)))
    return element(tensor, indices)
