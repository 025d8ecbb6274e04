"""The attributes that a script can read. Each is listed here or in a Host's `exposed`."""

import string
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compiler.frontend.script import operators, scalars, te
from compiler.frontend.script.functions import call
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Host, NamedTuple, Unknown, describe, unsupported
from compiler.ir.expr import Const, Expr, Var
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

_STRING_METHODS = frozenset(
    """count endswith find index isdigit lower lstrip partition rfind rpartition rsplit rstrip split startswith
    strip upper""".split()  # noqa: SIM905
)
TENSOR_METHODS: dict[str, Callable[..., Any]] = {}  # those that relax.frontend.nn adds


def attribute(value: Any, name: str) -> Any:
    if isinstance(value, Unknown):
        if value.stage is not None and name != "op":
            # Scripts take a reduction's axis back from its stage, and use it in their next computation.
            op = te.operation(value.stage) if isinstance(value.stage, Tensor) else value.stage
            known = name == "reduce_axis" and isinstance(op, te.Operation)
            return op.reduce_axis if known else replace(value, stage=None)
        if value.about == "module":
            return replace(value, about=None)
        # A script often asks whether its device exists before it builds anything.
        return True if name == "exist" and value.kind == "driver" else value
    try:
        return _known(value, name)
    except KeyError:
        if isinstance(value, Host) and value.methods == "builder":
            hint = f"It has: {', '.join(sorted(value.exposed))}."
            return Unknown(unsupported(f".{name} of {describe(value)}", hint).finding, "operator")
        return current().unknown(f".{name} of {describe(value)}", "foreign")


def _known(value: Any, name: str) -> Any:
    match value:
        case scalars.Axis() if name in value.exposed:
            return value.attribute(name)
        case operators.Pending():
            return _of_tensor(value.resolve(), name)
        case Tensor():
            return _of_tensor(value, name)
        case Expr() | scalars.Axis() | scalars.Row() | Size() | int() | float():
            return _of_scalar(value, name)
        case Host():
            return value.attribute(name)
        case Builtin():
            return value.members[name]
        case NamedTuple() if name in value.names:
            return value[value.names.index(name)]
        case str() if name in _STRING_METHODS:
            return Builtin(name, getattr(value, name))
        case list() | tuple() if name in ("index", "count"):
            return Builtin(name, partial(_search, value, name))
        case str() | list() | dict():
            methods = next(table for kind, table in _METHODS.items() if isinstance(value, kind))
            return Builtin(name, partial(methods[name], value), "pure" if isinstance(value, str) else "tolerant")
        case range():
            return {"start": value.start, "stop": value.stop, "step": value.step}[name]
    raise KeyError(name)


def _of_tensor(tensor: Tensor, name: str) -> Any:
    if name == "astype":
        return Builtin(name, lambda dtype: te.cast(dtype, tensor), "builder")
    if name in TENSOR_METHODS and current().exporting:
        return Builtin(name, partial(TENSOR_METHODS[name], tensor), "builder")
    if name in ("op", "axis", "value_index"):
        op = te.operation(tensor)
        return op if name == "op" else op.axis if name == "axis" else op.outputs.index(tensor)
    if name in ("checked_type", "type_annotation"):
        return tensor
    shape = current().declared.get(tensor, tensor.shape)
    return {"shape": shape, "ndim": len(shape), "dtype": tensor.dtype.value, "name": tensor.name}[name]


def _of_scalar(value: Any, name: str) -> Any:
    match name:
        case "astype":
            return Builtin(name, lambda dtype: te.cast(dtype, value), "builder")
        case "equal":
            return Builtin(name, lambda other: scalars.binary("eq", value, other), "builder")
        case "asobject":
            return Builtin(name, lambda: value)
        case "dtype":
            return scalars.stored(scalars.expression(value).dtype).value
        case "value" if isinstance(value, Const | Size | int | float):
            return value.value if isinstance(value, Const) else value
        case "name" if isinstance(value, Var):
            return value.name
        case "var" if isinstance(value, Var):
            return value
        case "bit_length" if isinstance(value, int | Size):
            return Builtin(name, lambda: int(value).bit_length())
    raise KeyError(name)


def _search(sequence: Any, method: str, item: Any) -> Any:
    return operators.first_unknown(sequence) or getattr(sequence, method)(item)


def _format(template: str, *args: Any, **keywords: Any) -> str:
    """`str.format`, but for its fields' attribute and item access."""
    result, position = "", 0
    for literal, name, spec, _ in string.Formatter().parse(template):
        result += literal
        if name is not None:
            value = args[int(name)] if name.isdigit() else keywords[name] if name else args[position]
            result, position = operators.bounded(result + operators.formatted(value, spec or "")), position + 1
    return result


def _join(separator: str, parts: Any) -> str:
    pieces = operators.items(parts)
    operators.check_length(sum(len(piece) + len(separator) for piece in pieces))
    return separator.join(pieces)


def _replace(text: str, old: str, new: str) -> str:
    operators.check_length(len(text) + text.count(old) * len(new))
    return text.replace(old, new)


def _extend(target: list[Any], more: Any) -> None:
    target.extend(operators.items(more))
    operators.check_length(len(target))


def _insert(target: list[Any], position: int, value: Any) -> None:
    operators.bounded(target).insert(position, value)


def sort(target: list[Any], key: Any = None, reverse: bool = False) -> None:
    keys = [call(key, [item]) for item in target] if key else target
    if unknown := operators.first_unknown(keys):
        raise unknown.needed()
    target[:] = [target[n] for n in sorted(range(len(keys)), key=keys.__getitem__, reverse=bool(reverse))]


def update(target: dict[Any, Any], other: Any = (), **more: Any) -> None:
    operators.first_unknown(pairs := list(other.items()) if isinstance(other, dict) else operators.items(other))
    target.update(pairs, **more)
    operators.check_length(len(target))


def _keyed(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method whose first argument is hashed or compared."""

    def guarded(container: Any, key: Any, *rest: Any) -> Any:
        if unknown := operators.first_unknown([key, container] if isinstance(container, list) else key):
            raise unknown.needed()
        return method(container, key, *rest)

    return guarded


_METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    str: {"format": _format, "join": _join, "replace": _replace},
    list: {
        "append": list.append,
        "extend": _extend,
        "insert": _insert,
        "remove": _keyed(list.remove),
        "sort": sort,
        "pop": lambda target, position=-1: operators.bounded(target).pop(position),
        "reverse": lambda target: operators.bounded(target).reverse(),
        "copy": operators.items,
    },
    dict: {
        "get": _keyed(dict.get),
        "pop": _keyed(dict.pop),
        "setdefault": _keyed(dict.setdefault),
        "update": update,
        "keys": operators.items,
        "values": lambda entries: operators.items(list(entries.values())),
        "items": lambda entries: operators.items(list(entries.items())),
        "copy": dict.copy,
    },
}
