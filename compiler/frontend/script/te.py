"""`tvm.te` and `tvm.tir`: tensors, reductions and scalar functions."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from compiler.frontend.script import operators, scalars, varying, versions
from compiler.frontend.script.functions import Function, call
from compiler.frontend.script.scalars import Axis, binary, condition, dtype_of, expression, floating, stored
from compiler.frontend.script.session import check_shape, current
from compiler.frontend.script.signatures import named
from compiler.frontend.script.values import (
    MAX_ELEMENTS,
    MAX_NAME,
    Builtin,
    Failure,
    Host,
    Namespace,
    describe,
    too_large,
    unsupported,
)
from compiler.ir import arith, tensor
from compiler.ir.dtype import BOOL, FLOAT32, DType
from compiler.ir.expr import TRUE, Const, Expr, Op, Read, Reduce, Reducer, Var
from compiler.ir.rewrite import combine, nodes, ordered
from compiler.ir.tensor import Tensor
from compiler.ops import elementwise

TE = Namespace("te", "builder")
ONLY_TE = Namespace("te", "builder")  # what differs from the same name in tir


@dataclass(eq=False)
class Operation(Host):
    """What `tensor.op` gives: one stage, with all its outputs."""

    label = "operation"
    exposed = frozenset({"axis", "reduce_axis", "input_tensors", "name", "tag", "output", "num_outputs"})

    outputs: tuple[Tensor, ...]
    name: str
    tag: str = ""
    block: str = ""  # what TVM calls it, if that is not `name`

    @property
    def axis(self) -> list[Axis]:
        return [axis_of(var) for var in self.outputs[0].axes]

    @property
    def reduce_axis(self) -> list[Axis]:
        body = self.outputs[0].body
        reductions = [] if body is None else [node for node in nodes(body) if isinstance(node, Reduce)]
        return [axis_of(var, True) for var in reductions[-1].axes] if reductions else []

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(producer for output in self.outputs for producer in output.producers))

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> Tensor:
        return self.outputs[index]


def operation(of: Tensor) -> Operation:
    return current().operations.setdefault(of, Operation((of,), of.name))


def axis_of(var: Var, reduces: bool = False) -> Axis:
    return current().axes.setdefault(var, Axis(var, reduces=reduces))


def given_name(name: Any, default: str) -> str:
    """The name given, or else that of the variable which the result is assigned to."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a name is a string, not {describe(name)}")
    text = name or current().hint or default
    return "".join(c if c.isprintable() else "_" for c in text[:MAX_NAME])


@TE.define("placeholder")
def placeholder(shape: Any, dtype: Any = None, name: Any = None) -> Tensor:
    sizes = scalars.wholes(shape)
    check_shape(sizes)
    result = tensor.placeholder(sizes, FLOAT32 if dtype is None else dtype_of(dtype), given_name(name, "placeholder"))
    current().declared[result] = sizes
    return current().add(result, "placeholder")


@TE.define("var size_var Var SizeVar")
def _var(name: Any = None, dtype: Any = "int32", span: Any = None) -> Any:
    """A named dimension, or with a float type a scalar input."""
    if dtype_of(dtype).is_float:
        return scalars.element(placeholder((), dtype, name), ())
    return current().dim(given_name(name, "n"))


@TE.define("compute")
def compute(
    shape: Any, fcompute: Any, name: Any = None, tag: Any = "", attrs: Any = None, varargs_names: Any = None
) -> Any:
    sizes, title = scalars.wholes(shape), given_name(name, "compute")
    check_shape(sizes)
    axes = [tensor.axis(axis_name, size) for axis_name, size in zip(_index_names(fcompute, sizes), sizes)]
    result = call(fcompute, axes)
    if result is None:
        raise Failure(f"the function that computes {title} returns nothing", "Return the element's value.")
    several = isinstance(result, list | tuple)
    bodies = [current().checked(expression(body)) for body in (result if several else [result])]
    if stray := ordered(frozenset().union(*[body.vars for body in bodies]).difference(axes)):
        hint = f"Reduce over it, as in te.sum(..., axis={stray[0].name}), or make it an index of the result."
        raise Failure(f"{title} uses the axis {stray[0].name}, which is neither its index nor reduced over", hint)
    outputs = [
        tensor.define(axes, body, f"{title}.v{n}" if len(bodies) > 1 else title) for n, body in enumerate(bodies)
    ]
    op = Operation(tuple(outputs), title, operators.text(tag), "" if name else "compute")
    for output in outputs:
        current().operations[current().add(output, "compute")] = op
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _index_names(function: Any, shape: Sequence[int]) -> list[str]:
    spare = [f"i{dim}" for dim in range(len(shape))]
    if not isinstance(function, Function):
        return spare
    parameters = function.signature.parameters.values()
    names = [p.name for p in parameters if p.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    starred = any(p.kind is inspect.Parameter.VAR_POSITIONAL for p in parameters)
    if len(function.required) > len(shape) or (len(names) < len(shape) and not starred):
        message = f"the shape {tuple(shape)} has {len(shape)} dimensions, but the function takes {len(names)} indices"
        raise Failure(message, "Give it one index for each dimension.")
    return names + spare[len(names) :]


@TE.define("reduce_axis")
def _reduce_axis(dom: Any, name: Any = None, thread_tag: Any = "", span: Any = None) -> Axis:
    if not isinstance(dom, list | tuple) or len(dom) != 2:
        raise Failure(f"a reduction's range is a pair, not {describe(dom)}", "Write te.reduce_axis((0, size)).")
    start, end = (scalars.as_index(b if scalars.is_symbolic(b) else scalars.whole(b, "a bound")) for b in dom)
    extent = end - start
    if extent.hi > 2**20 and any(isinstance(node, Read) for node in nodes(extent)):
        hint = "Reduce over the largest range, and mask the rest with te.sum(..., where=condition)."
        raise unsupported("a reduction whose range is read from a tensor", hint)
    if extent.hi > MAX_ELEMENTS:
        raise too_large(f"a reduction runs over {extent.hi:,} values", MAX_ELEMENTS)
    loop = tensor.axis(given_name(name, "rv"), varying.extent(extent))
    inside = TRUE if isinstance(extent, Const) or varying.varies(extent) else loop < extent
    return current().axes.setdefault(loop, Axis(loop, start.lo if isinstance(start, Const) else start, inside, True))


def _reduce(
    make: Callable[[list[DType]], Reducer], expr: Any, axis: Any, *more: Any, where: Any = None, init: Any = None
) -> Any:
    """A reducer's call: over axes, or of two or more values."""
    several = isinstance(expr, list | tuple)
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    if not several and not isinstance(axis, Axis | list | tuple):
        return reduce(partial(_combine, make), [axis, *more], expr)
    if not all(isinstance(one, Axis) and one.reduces for one in axes) or len(set(axes)) < len(axes):
        raise Failure("`axis` must list distinct reduction axes", "Make each with te.reduce_axis((0, size)).")
    where, init = (*more, *(where, init)[len(more) :])
    sources = [_sized(source) for source in (expr if several else [expr])]
    how = make([source.dtype for source in sources])
    mask = arith.all_of(*[one.inside for one in axes], TRUE if where is None else condition(where))
    results = tensor.reduce_with(how, sources, [one.loop for one in axes], mask)
    if init is not None:
        first = [scalars.convert(x, r.dtype) for x, r in zip(init if several else [init], results, strict=True)]
        results = _step(how, first, results)
    return tuple(map(current().checked, results)) if several else results[0]


def _sized(value: Any) -> Expr:
    return arith.cast(expression(value), stored(expression(value).dtype))


def _step(how: Reducer, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    return combine(how, [arith.cast(x, var.dtype) for x, var in zip(left, how.left)], right)


def _combine(make: Callable[[list[DType]], Reducer], left: Any, right: Any) -> Expr:
    a, b = scalars.unify(left, right)
    how = make([stored(a.dtype)])
    if how.name in ("sum", "max", "min"):
        return current().checked(binary("add" if how.name == "sum" else how.name, a, b))
    return current().checked(_step(how, [a], [_sized(b)])[0])


def _standard(name: str, types: list[DType]) -> Reducer:
    if len(types) != 1:
        raise Failure(f"te.{name} reduces one value", "Use te.comm_reducer to reduce several together.")
    return tensor.reducer(name, types[0])


for _name in ("sum", "max", "min"):
    TE.add(_name, partial(_reduce, partial(_standard, _name)))


@TE.define("comm_reducer")
def _comm_reducer(fcombine: Any, fidentity: Any, name: Any = "reduce") -> Builtin:
    def make(types: list[DType]) -> Reducer:
        def merge(left: Sequence[Var], right: Sequence[Var]) -> Any:
            return call(fcombine, [left, right] if len(types) > 1 else [left[0], right[0]])

        return reducer_of(merge, call(fidentity, [t.value for t in types]), types)

    return Builtin(operators.text(name), partial(_reduce, make), "builder")


def reducer_of(merge: Callable[[Sequence[Var], Sequence[Var]], Any], start: Any, types: Sequence[DType]) -> Reducer:
    """The reducer whose step is `merge(left, right)` and whose identity is `start`."""
    left, right = (tuple(Var(f"{side}{n}", dtype=t) for n, t in enumerate(types)) for side in ("left", "right"))
    combined, identity = _typed(merge(left, right), types), _typed(start, types)
    if any(isinstance(node, Read | Reduce) for node in nodes(*combined, *identity)) or any(
        part.vars.difference(left + right) for part in combined + identity
    ):
        raise unsupported("a reducer that reads tensors or indices", "Pass them in with the reduced values.")
    for known in ("sum", "prod", "max", "min") if len(types) == 1 and types[0] is not BOOL else ():
        plain = tensor.reducer(known, types[0])
        if plain.identity == identity and combined in (combine(plain, left, right), combine(plain, right, left)):
            return plain
    # A tie goes to one side, so such a reducer gives TVM's answer only if the order is kept.
    ordered_ties = any(isinstance(node, Op) and node.op == "select" for node in nodes(*combined))
    return Reducer("custom", left, right, combined, identity, commutative=not ordered_ties)


def _typed(result: Any, types: Sequence[DType]) -> tuple[Expr, ...]:
    parts = result if isinstance(result, list | tuple) else [result]
    if len(parts) != len(types):
        message = f"the reducer is given {len(types)} values, but its functions return {len(parts)}"
        raise Failure(message, "Return one result and one identity for each value.")
    return tuple(current().checked(arith.cast(scalars.operand(part), dtype)) for part, dtype in zip(parts, types))


@TE.define("const")
def const(value: Any, dtype: Any = None, span: Any = None) -> Expr:
    return expression(value) if dtype is None else scalars.convert(value, dtype_of(dtype))


@ONLY_TE.define("const")
def _integer_const(value: Any, dtype: Any = None, span: Any = None) -> Expr:
    if dtype is None and isinstance(value, bool | float) and versions.follows(versions.CONST_TYPE):
        dtype = "int32"
    return const(value, dtype)


@TE.define("Cast")
def cast(dtype: Any, value: Any, span: Any = None) -> Any:
    return operators.on_tensors(lambda x: scalars.convert(x, dtype_of(dtype)), value, name="cast")


def limit(highest: bool, dtype: Any, span: Any = None) -> Expr:
    kind = dtype_of(dtype)
    if kind.is_float:
        return arith.const(kind.largest * (1 if highest else -1), kind)
    return scalars.convert(kind.limits[highest], kind)


def _rounding(op: str, x: Any) -> Expr:
    value = expression(x)
    return arith.apply(op, value) if value.dtype.is_float else value


def _round(x: Any) -> Expr:
    to_even = expression(x).dtype.is_float and versions.follows(versions.ROUND)
    return _rounding("round", x) if to_even else round_away(x)


def round_away(x: Any) -> Expr:
    """C's `round`: halves go away from zero."""
    value = expression(x)
    if not value.dtype.is_float:
        return value
    whole = arith.apply("trunc", value)
    return arith.select(arith.apply("abs", value - whole) >= 0.5, whole + elementwise.sign(value), whole)


def _copysign(x: Any, y: Any) -> Expr:
    a, b = map(floating, scalars.unify(x, y))
    return arith.select((b < 0) | (1 / b < 0), -arith.apply("abs", a), arith.apply("abs", a))


def _popcount(x: Any) -> Expr:
    value = expression(x)
    bits = arith.cast(value, DType(f"uint{8 * stored(value.dtype).bytes}"))
    width = 8 * bits.dtype.bytes
    for shift in (1 << level for level in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**shift + 1)
        bits = (bits & mask) + (arith.apply("shr", bits, shift) & mask)
    return arith.cast(bits, stored(value.dtype))


def _maths(op: str, x: Any) -> Expr:
    return arith.apply(op, floating(x))


# Shared with topi and Relay, which apply them to whole tensors.
SCALAR: dict[str, Callable[..., Expr]] = {
    **{op: partial(_maths, op) for op in arith.MATHS},
    **{op: partial(_rounding, op) for op in ("floor", "ceil", "trunc")},
    "round": _round,
    "nearbyint": partial(_rounding, "round"),
    "abs": lambda x: arith.apply("abs", expression(x)),
    "rsqrt": lambda x: 1 / _maths("sqrt", x),
    "sigmoid": lambda x: elementwise.sigmoid(floating(x)),
    "exp10": lambda x: arith.apply("pow", *scalars.unify(10, floating(x))),
    "isnan": lambda x: elementwise.is_nan(floating(x)),
    "isinf": lambda x: elementwise.is_infinite(floating(x)),
    "isfinite": lambda x: arith.apply("abs", floating(x)) < math.inf,
    "popcount": _popcount,
    "bitwise_not": lambda x: ~expression(x),
    "atan2": lambda y, x: arith.apply("atan2", *map(floating, scalars.unify(y, x))),
    "hypot": lambda x, y: _maths("sqrt", binary("add", binary("mul", x, x), binary("mul", y, y))),
    "copysign": _copysign,
    "power": partial(binary, "pow"),
    **{f"bitwise_{op}": partial(binary, op) for op in ("and", "or", "xor")},
}
_BINARY = {
    "add": "add Add",
    "sub": "subtract Sub",
    "mul": "multiply Mul",
    "pow": "pow",
    "min": "Min",
    "max": "Max",
    "div": "div truncdiv Div",
    "rem": "truncmod fmod Mod",
    "shl": "shift_left",
    "shr": "shift_right",
    "floordiv": "floordiv indexdiv FloorDiv",
    "floormod": "floormod indexmod FloorMod",
    "eq": "EQ",
    "ne": "NE",
    "lt": "LT",
    "le": "LE",
    "gt": "GT",
    "ge": "GE",
    "and": "And",
    "or": "Or",
}
for _name, _function in SCALAR.items():
    TE.add(_name, named(_function, "x1 x2" if _name in ("atan2", "hypot", "copysign") else "x y span"))
for _name, _spellings in _BINARY.items():
    TE.add(_spellings, named(partial(binary, _name), "a b span", "lhs rhs", "x y"))
TE.add("if_then_else", named(scalars.select, "cond t f span"))
TE.add("Select select", named(scalars.select, "condition true_value false_value span", "cond t f"))


@TE.define("call_pure_extern call_extern call_intrin call_pure_intrin")
def _call_extern(dtype: Any, func_name: str, *args: Any, span: Any = None) -> Expr:
    name = func_name.removeprefix("tirx.").removeprefix("tir.").removeprefix("__")
    name = name.removeprefix("f" * func_name.startswith("fabs"))
    known = SCALAR if func_name.startswith("tir") else {**SCALAR, "round": round_away}
    if not (function := known.get(name) or known.get(name.removesuffix("f"))):
        raise unsupported(f"the external function {func_name[:40]!r}", "Write it with te's maths functions.")
    return scalars.convert(function(*args), dtype_of(dtype))


def _connect(op: str, *conditions: Any, span: Any = None) -> Expr:
    return reduce(lambda a, b: current().checked(binary(op, a, b)), map(condition, conditions))


TE.add("all", partial(_connect, "and"))
TE.add("any", partial(_connect, "or"))
TE.add("Not", lambda a, span=None: ~condition(a))
TE.add("ceildiv", lambda lhs, rhs, span=None: binary("floordiv", binary("sub", binary("add", lhs, rhs), 1), rhs))
TE.add("IntImm FloatImm", lambda dtype, value, span=None: const(value, dtype))
TE.add("cast", lambda src, dtype, span=None: cast(dtype, src))
TE.add("reinterpret", lambda dtype, value, span=None: arith.bitcast(_sized(value), dtype_of(dtype)))
TE.add("min_value", partial(limit, False))
TE.add("max_value", partial(limit, True))
TE.add("infinity", lambda dtype, span=None: arith.highest(dtype_of(dtype)))
TE.add("likely convert", named(lambda value: value, "value span", "cond", "expr"), "pure")
TE.add("Any", lambda span=None: current().dim(f"any{len(current().dim_names)}"))
TE.add("Range", lambda begin, end: (begin, end), "pure")
TE.add("tag_scope", lambda tag: Builtin("tag_scope", lambda function: function), "pure")


def _only_a_type(*_args: Any) -> None:
    raise TypeError("it can only be used with isinstance")


TE.add("Tensor ComputeOp PlaceholderOp PrimExpr IterVar Array Integral Number", _only_a_type)
