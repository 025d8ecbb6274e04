"""The parts of Python's built-ins, its standard library and NumPy that scripts work out their sizes with."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import ml_dtypes

from compiler.frontend.script import attributes, operators, scalars, te, varying
from compiler.frontend.script.functions import Function, Partial, call
from compiler.frontend.script.operators import items, truth
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, NamedTuple, Namespace, Record, Unknown
from compiler.ir import arith, sizes
from compiler.ir.dtype import INDEX, DType
from compiler.ir.expr import Const, Expr
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

BUILTINS, MATH, NUMPY = Namespace(""), Namespace("math"), Namespace("np")
FUNCTOOLS, OPERATOR, ITERTOOLS = Namespace("functools"), Namespace("operator"), Namespace("itertools")
COLLECTIONS = Namespace("collections")

# What `isinstance` means by each name.
_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float, str, list, tuple, dict)},
    "Integral": int,
    "Number": int | float,
    "Array": list | tuple,
    "Tensor": Tensor,
    "IntImm": int | Const,
    "PrimExpr": Expr,
    "Var": Expr,
    "IterVar": scalars.Axis,
}


def _number(value: Any) -> Any:
    if isinstance(value, Const):
        return value.value
    if varying.varies(value):
        raise sizes.Undecided(scalars.expression(value))
    if scalars.is_symbolic(value) or isinstance(value, Tensor):
        raise TypeError("it works on Python's numbers; on expressions use te's functions and .astype")
    return value


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    name = "trunc" if function is int else function.__name__

    def apply(*args: Any) -> Any:
        if name == "slice" and any(isinstance(arg, Size) for arg in args):
            return slice(*args)
        if name == "divmod" and any(map(varying.varies, args)):
            return tuple(operators.binary(op, *args) for op in ("floordiv", "floormod"))
        if len(args) == 1 and varying.varies(args[0]):
            if name in ("floor", "ceil", "trunc"):
                return varying.rounded(name, args[0])
            if name == "float" or name in arith.MATHS:
                return scalars.floating(args[0]) if name == "float" else arith.apply(name, scalars.floating(args[0]))
        return function(*map(_number, args))

    return apply


def _reduction(op: str, start: Any) -> Callable[..., Any]:
    return lambda values, start=start: reduce(partial(operators.binary, op), items(values), start)


def _extreme(op: str) -> Callable[..., Any]:
    def pick(*args: Any, key: Any = None) -> Any:
        given = items(args[0]) if len(args) == 1 else list(args)
        if any(map(scalars.is_symbolic, given)):
            return reduce(lambda a, b: current().checked(scalars.binary(op, a, b)), given)
        if key is None and any(isinstance(one, Size) for one in given):
            return reduce(sizes.maximum if op == "max" else sizes.minimum, scalars.wholes(given))
        return (max if op == "max" else min)(given, key=key and (lambda item: call(key, [item])))

    return pick


@BUILTINS.define("isinstance")
def _isinstance(value: Any, kinds: Any) -> bool:
    names = [kind.name.rpartition(".")[2] for kind in (kinds if isinstance(kinds, tuple) else (kinds,))]
    if isinstance(value, te.Operation):
        return ("PlaceholderOp" if value.outputs[0].body is None else "ComputeOp") in names
    value = 0 if isinstance(value, Size) else value  # as it is with one size
    return any(isinstance(value, _TYPES.get(name, ())) for name in names)


@BUILTINS.define("sorted")
def _sorted(values: Any, key: Any = None, reverse: bool = False) -> list[Any]:
    attributes.sort(result := items(values), key, reverse)
    return result


@BUILTINS.define("dict", "tolerant")
def _dict(pairs: Any = (), **more: Any) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    attributes.update(result, pairs, **more)
    return result


@BUILTINS.define("getattr", "tolerant")
def _getattr(value: Any, name: str, *default: Any) -> Any:
    found = attributes.attribute(value, operators.text(name))
    return default[0] if default and isinstance(found, Unknown) and found is not value else found


@BUILTINS.define("print", "tolerant")
def _print(*_args: Any, **_keywords: Any) -> None:
    current().skipped.add(current().line)


@BUILTINS.define("round")
def _round(value: Any, digits: int | None = None) -> Any:
    return round(_number(value), digits and max(-300, min(digits, 300)))


_NUMERIC: dict[str, Callable[..., Any]] = {"int": int, "float": float, "range": range, "divmod": divmod, "slice": slice}
for _name, _function in _NUMERIC.items():
    BUILTINS.add(_name, _on_numbers(_function))
BUILTINS.add("bool", truth)
BUILTINS.add("str repr", operators.text)
BUILTINS.add("abs", lambda value: abs(value) if isinstance(value, int | float | Size) else call(te.TE["abs"], [value]))
BUILTINS.add("pow", partial(operators.binary, "pow"))
BUILTINS.add("sum", _reduction("add", 0))
BUILTINS.add("min", _extreme("min"))
BUILTINS.add("max", _extreme("max"))
BUILTINS.add("all", lambda values: all(map(truth, items(values))))
BUILTINS.add("any", lambda values: any(map(truth, items(values))))
BUILTINS.add("set", lambda values=(): list(dict.fromkeys(items(values))))
BUILTINS.add("len", lambda values: len(operators.iterate(values)), "tolerant")
BUILTINS.add("list", lambda values=(): items(values), "tolerant")
BUILTINS.add("tuple", lambda values=(): tuple(items(values)), "tolerant")
BUILTINS.add("reversed", lambda values: items(values)[::-1], "tolerant")
BUILTINS.add("enumerate", lambda values, start=0: list(enumerate(items(values), start)), "tolerant")
BUILTINS.add("zip", lambda *columns, strict=False: list(zip(*map(items, columns), strict=strict)), "tolerant")
BUILTINS.add("map", lambda function, *columns: [call(function, row) for row in zip(*map(items, columns))], "tolerant")
BUILTINS.add("filter", lambda test, values: [x for x in items(values) if truth(call(test, [x]) if test else x)])
BUILTINS.add("callable", lambda value: isinstance(value, Function | Builtin | Partial))
BUILTINS.add("staticmethod", lambda function: Partial(function, ()))
BUILTINS["xrange"] = BUILTINS["range"]

for _name in ("ceil", "floor", "trunc", "sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "gcd", "fabs"):
    MATH.add(_name, _on_numbers(getattr(math, _name)))
    NUMPY.add(_name, _on_numbers(getattr(math, _name)))
for _module in (MATH, NUMPY):
    _module.update(pi=math.pi, e=math.e, inf=math.inf, nan=math.nan)
    _module.add("prod", _reduction("mul", 1))
MATH.add("pow", _on_numbers(math.pow))


def _scalar_type(dtype: DType, value: Any) -> Any:
    return arith.cast(value, dtype) if varying.varies(value) else arith.const(_number(value), dtype).value


for _dtype in set(DType) - {INDEX}:
    NUMPY.add(_dtype.value, partial(_scalar_type, _dtype))
NUMPY.add("dtype", lambda name: scalars.dtype_of(name).value)


@NUMPY.define("finfo iinfo")
def _limits(name: Any) -> Record:
    dtype = scalars.dtype_of(name)
    if not dtype.is_float:
        return Record(dict(zip(("min", "max"), dtype.limits)))
    return Record({key: float(getattr(ml_dtypes.finfo(dtype.numpy), key)) for key in ("min", "max", "eps", "tiny")})


@FUNCTOOLS.define("reduce")
def _reduce(function: Any, values: Any, *start: Any) -> Any:
    return reduce(lambda a, b: call(function, [a, b]), items(values), *start)


FUNCTOOLS.add("partial", lambda function, *args, **keywords: Partial(function, args, keywords), "tolerant")
for _name in ("add", "sub", "mul", "floordiv", "truediv", "and_", "or_"):
    OPERATOR.add(_name, partial(operators.binary, _name.rstrip("_")))


@ITERTOOLS.define("product")
def _product(*columns: Any, repeat: int = 1) -> list[tuple[Any, ...]]:
    lists = operators.binary("mul", [items(column) for column in columns], repeat)
    count = len(lists)
    for column in lists:
        operators.check_length(count := count * max(len(column), 1))
    current().spend(count // 8)
    return list(itertools.product(*lists))


ITERTOOLS.add("chain", lambda *parts: [item for part in parts for item in items(part)])
COLLECTIONS["OrderedDict"] = BUILTINS["dict"]


@COLLECTIONS.define("namedtuple")
def _namedtuple(typename: str, field_names: Any) -> Builtin:
    names = tuple(field_names.replace(",", " ").split() if isinstance(field_names, str) else items(field_names))

    def make(*args: Any, **keywords: Any) -> NamedTuple:
        if len(args) + len(keywords) != len(names):
            raise TypeError(f"it has {len(names)} fields")
        result = NamedTuple([*args, *[keywords[name] for name in names[len(args) :]]])
        result.names = names
        return result

    return Builtin(operators.text(typename), make, "tolerant")
