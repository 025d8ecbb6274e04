"""Python's operators on a script's values, within the limits."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compiler.findings import Code
from compiler.frontend.script import scalars, varying
from compiler.frontend.script.session import current
from compiler.frontend.script.values import (
    MAX_INTEGER_BITS,
    MAX_ITEMS,
    Data,
    Failure,
    Host,
    Unknown,
    describe,
    leaves,
    too_large,
)
from compiler.ir import arith
from compiler.ir.dtype import BOOL, DType
from compiler.ir.expr import Const, Expr
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor
from compiler.ops.elementwise import elementwise

_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "truediv", "floordiv", "pow", "xor")},
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "eq", "ne")},
    "floormod": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


class Pending(Host):
    """Stands for a tensor whose shape its first use settles."""

    def resolve(self, shape: tuple[int, ...] | None = None, dtype: DType | None = None) -> Tensor:
        raise NotImplementedError


def first_unknown(value: Any) -> Unknown | None:
    """Also charges for the value's size, which bounds the time that comparing, hashing or printing it takes."""
    size = 0
    for leaf in leaves(value):
        if isinstance(leaf, Unknown):
            current().spend(size // 4)
            return leaf
        size += 1 + len(leaf) // 64 if isinstance(leaf, str) else 1
    current().spend(size // 4)
    return None


def bounded(value: Any) -> Any:
    if isinstance(value, int):
        _check_bits(value.bit_length())
    elif isinstance(value, str | list | tuple | dict):
        check_length(len(value))
        current().spend(len(value) // 64)
    elif isinstance(value, complex):
        raise ValueError("the result is not a real number")
    return value


def check_length(length: int) -> None:
    if length > MAX_ITEMS:
        raise too_large(f"a string or a list would hold {length:,} items", MAX_ITEMS)


def _check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise too_large("a number has too many bits", MAX_INTEGER_BITS)


def binary(op: str, a: Any, b: Any) -> Any:
    if isinstance(a, int | float) and isinstance(b, int | float):
        if isinstance(a, int) and isinstance(b, int) and b > 0 and op in ("pow", "shl"):
            _check_bits((a.bit_length() - 1) * b if op == "pow" else b)
        return bounded(_PYTHON[op](a, b))
    if isinstance(a, str) and op == "floormod":
        return first_unknown(b) or _percent(a, b)
    sides = (a, b)
    if any(isinstance(side, Size) for side in sides) and all(isinstance(side, int | float | Size) for side in sides):
        return _on_sizes(op, a, b)
    tensors = any(isinstance(side, Tensor | Pending) for side in sides)
    symbolic = any(map(scalars.is_symbolic, sides))
    if op in ("eq", "ne") and (tensors or (symbolic and not all(map(_is_scalar, sides)))):
        return (a is b) == (op == "eq")
    if tensors and not (symbolic and any(scalars.expression(s).vars for s in sides if scalars.is_symbolic(s))):
        if adapts := current().exporting:
            a, b = adapted(a, b), adapted(b, a)
        op = "div" if op == "truediv" and (adapts or current().relay) else op  # there, / truncates integers
        return on_tensors(lambda x, y: scalars.binary(op, x, y), a, b, name=op)
    if tensors or symbolic:
        return current().checked(scalars.binary(op, a, b))
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return a if isinstance(a, Unknown) else b
    if isinstance(array := a if isinstance(a, Data) else b, Data):
        return array.operate(op, a, b)
    return _on_data(op, a, b)


def _on_sizes(op: str, a: Any, b: Any) -> Any:
    is_whole = not isinstance(a, float) and not isinstance(b, float)
    if is_whole and (result := varying.whole_result(op, a, b)) is not None:
        current().checked(scalars.expression(result))
        return result
    if op == "truediv":
        a, b = varying.fraction(a), varying.fraction(b)
    return current().checked(scalars.binary(op, a, b))


def adapted(value: Any, beside: Any) -> Any:
    """A Python number as a constant of the type of the tensor beside it."""
    if not (isinstance(value, int | float) or varying.varies(value)) or not isinstance(beside, Tensor | Pending):
        return value
    return arith.cast(value, (beside.resolve() if isinstance(beside, Pending) else beside).dtype)


def _is_scalar(value: Any) -> bool:
    return scalars.is_symbolic(value) or isinstance(value, int | float | Size | Unknown)


def _on_data(op: str, a: Any, b: Any) -> Any:
    if op in ("eq", "ne", "lt", "le", "gt", "ge") and (unknown := first_unknown((a, b))):
        return unknown
    if op in ("eq", "ne") and _holds_sizes(a, b):
        return _same(a, b) == (op == "eq")
    if op == "mul":
        a, b = (int(side) if isinstance(side, Size) else side for side in (a, b))
        for sequence, count in ((a, b), (b, a)):
            if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                check_length(len(sequence) * count)
    if op == "add" and isinstance(a, list | tuple) and isinstance(b, list | tuple):
        b = list(b) if isinstance(a, list) else tuple(b)  # TVM's own arrays, such as shapes, join with either
    try:
        return bounded(_PYTHON[op](a, b))
    except TypeError:
        raise TypeError(f"{describe(a)} and {describe(b)} cannot be combined with this operator") from None


def _holds_sizes(*values: Any) -> bool:
    return any(isinstance(leaf, Size) for leaf in leaves(values))


def _same(a: Any, b: Any) -> bool:
    """`==` at every size. That of a Size compares formulas, and would miss the sizes at which two others meet."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return isinstance(a, list) == isinstance(b, list) and len(a) == len(b) and all(map(_same, a, b))
    numbers = all(isinstance(side, int | float | Size) for side in (a, b))
    return a == b or (numbers and truth(binary("eq", a, b)))


def on_tensors(function: Callable[..., Expr], *operands: Any, name: str) -> Any:
    """`function` with broadcasting, where some operands may be scalars."""
    resolved = [x.resolve() if isinstance(x, Pending) else x for x in operands]
    tensors = [x for x in resolved if isinstance(x, Tensor)]
    if not tensors:
        return current().checked(function(*resolved))

    def at(*elements: Expr) -> Expr:
        remaining = iter(elements)
        return function(*[next(remaining) if isinstance(x, Tensor) else x for x in resolved])

    result = elementwise(at, *tensors, name=current().hint or name)
    if result.body is not None and not result.body.vars.issubset(result.axes):
        raise Failure("a whole tensor is combined with one element of another", "Index both, or neither.")
    return current().add(result, name)


def unary(op: str, value: Any) -> Any:
    """`op` is neg, pos or not, the last being Python's ~."""
    if isinstance(value, Unknown):
        return value
    if isinstance(value, Data):
        return value.operate("mul" if op == "neg" else op, value, -1)
    if isinstance(value, Size):
        return -value if op == "neg" else value if op == "pos" else -value - 1
    if isinstance(value, int | float):
        return -value if op == "neg" else +value if op == "pos" else operator.invert(value)  # type: ignore[arg-type]
    return value if op == "pos" else on_tensors(lambda x: arith.apply(op, scalars.expression(x)), value, name=op)


def truth(value: Any) -> bool:
    if isinstance(value, Unknown):
        raise value.needed()
    if isinstance(value, Const):
        return bool(value.value)
    if varying.varies(value):
        return varying.truth(value)
    if isinstance(value, Expr | scalars.Row):
        kind = "condition" if isinstance(value, Expr) and value.dtype is BOOL else "value"
        hint = "Use te.if_then_else(c, a, b) for if, te.all for and or a < i < b, te.any for or, te.max for max."
        raise Failure(f"Python cannot branch on a {kind} that differs from element to element", hint, Code.UNSUPPORTED)
    return bool(value)


def contains(container: Any, item: Any) -> Any:
    if unknown := first_unknown((container, item)):
        return unknown
    if isinstance(container, list | tuple | dict | range) and _holds_sizes(container, item):
        return any(_same(one, item) for one in items(container))
    if isinstance(container, range):
        return isinstance(item, int) and int(item) in container
    if not isinstance(container, str | list | tuple | dict):
        raise TypeError(f"`in` does not apply to {describe(container)}")
    return item in container


def iterate(value: Any) -> Any:
    """Something that a loop can run over. A range stays lazy."""
    if isinstance(value, Unknown):
        raise value.needed()
    if not isinstance(value, str | list | tuple | dict | range):
        raise TypeError(f"{describe(value)} is not a sequence")
    return value


def items(value: Any) -> list[Any]:
    sequence = iterate(value)
    check_length(len(sequence[: MAX_ITEMS * 10**6] if isinstance(sequence, range) else sequence))
    current().spend(len(sequence) // 8)
    return list(sequence)


def subscript(container: Any, key: Any) -> Any:
    if isinstance(container, Unknown):
        current().data_uses += container.about != "schedule"
        return replace(container, stage=key) if container.about == "schedule" else container
    if isinstance(container, Tensor):
        return scalars.subscript(container, key)
    if isinstance(container, Host):
        return container.item(key)
    if unknown := first_unknown(key):
        return unknown
    if isinstance(key, Const):
        key = key.value
    elif varying.varies(key):
        key = int(scalars.whole(key, "an index"))
    elif scalars.is_symbolic(key) and not isinstance(container, dict):
        hint = "Pass the table in as a te.placeholder, or choose with te.if_then_else."
        raise Failure("a Python list cannot be indexed with a loop variable", hint, Code.UNSUPPORTED)
    if not isinstance(container, str | list | tuple | dict | range):
        raise TypeError(f"{describe(container)} cannot be indexed")
    return bounded(container[key]) if isinstance(key, slice) else container[key]


def text(value: Any) -> str:
    """What `str` gives, except that an object of ours is only named."""
    first_unknown(value)
    if isinstance(value, list | tuple):
        inner = bounded(", ".join(repr(item) if isinstance(item, str) else text(item) for item in value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    if isinstance(value, Host) and "text" in value.exposed:
        return value.attribute("text")
    return str(value) if isinstance(value, str | int | float | None) else describe(value)


def printable(value: Any) -> str | int | float:
    return int(value) if isinstance(value, Size) else value if isinstance(value, int | float) else text(value)


def formatted(value: Any, spec: str) -> str:
    _check_widths(spec)
    return bounded(format(printable(value), spec))


def _percent(template: str, given: Any) -> str:
    _check_widths("".join(re.findall(r"%(?:\([^()]*\))?[-+ #0-9.*]*", template)))
    if isinstance(given, dict):
        check_length(template.count("%") * max([len(text(value)) for value in given.values()], default=0))
        return bounded(template % {key: printable(value) for key, value in given.items()})
    return bounded(template % tuple(map(printable, given if isinstance(given, tuple) else (given,))))


def _check_widths(spec: str) -> None:
    if re.search(r"\d{4}|\*", spec):
        raise too_large("a format asks for too wide a field", 999)
