"""The names of `T` that give a value. Most are te's, with TVMScript's own order of arguments for the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from compiler.frontend.script import scalars, te
from compiler.frontend.script.functions import call
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Failure, Host, Namespace, leaves, unsupported
from compiler.frontend.tvmscript.buffers import Buffer, Memory, Symbol, all_of, lane, lane_in, vector_type
from compiler.frontend.tvmscript.builder import builder
from compiler.ir import arith, blocks, sizes
from compiler.ir.dtype import FLOAT32, INDEX, INT32, INT64, DType
from compiler.ir.expr import Const, Expr, Op, Read
from compiler.ir.rewrite import nodes, substitute
from compiler.ir.sizes import Size

OPERATIONS = Namespace("T", "builder")
_ON_INDICES = frozenset({"add", "sub", "mul", "neg", "div", "rem", "floordiv", "floormod", "min", "max", "select"})
_SHARED_WITH_TE = """if_then_else Select min_value max_value infinity ceildiv likely IntImm FloatImm Not all any const
    Add Sub Mul Div Mod Min Max FloorDiv FloorMod EQ NE LT LE GT GE And Or pow div truncdiv truncmod fmod shift_left
    shift_right floordiv floormod indexdiv indexmod Range"""


@dataclass(frozen=True, eq=False)
class Address(Host):
    label = "address"

    region: blocks.Region


def exact(value: Any) -> Any:
    """Arithmetic on int64 indices and constants as an index again, so that its range stays known."""
    if not isinstance(value, Op) or not (value.op in _ON_INDICES or value.op in arith.COMPARISONS):
        return value
    operands = value.args[value.op == "select" :]
    indices = [arith.cast(arg, INDEX) for arg in operands if arg.dtype in (INT32, INT64) and _is_index(arg)]
    if len(indices) < len(operands):
        return value
    result = arith.select(value.args[0], *indices) if value.op == "select" else arith.apply(value.op, *indices)
    return arith.cast(result, value.dtype) if arith.holds(value.dtype, result) else value


def _is_index(value: Expr) -> bool:
    inner = value.args[0] if isinstance(value, Op) and value.op == "cast" else None
    return isinstance(value, Const) or (inner is not None and inner.dtype is INDEX and arith.holds(value.dtype, inner))


def typed(name: str, expr: Any = None, **_more: Any) -> Any:
    """`T.float32(1)` is a constant, and `T.int64()` declares a size."""
    dtype = vector_type(name)[0]
    if expr is None or (isinstance(expr, str) and dtype.is_integer):
        if not dtype.is_integer:
            raise unsupported(f"a variable of type {dtype} with no value", "Make it a parameter, or give it a value.")
        return Symbol(te.given_name(expr, "n"))
    if isinstance(expr, str):
        return arith.const(float(expr), dtype)
    stays = dtype is INT32 and isinstance(expr, int | Size) and sizes.most(abs(expr)) < 2**31
    return expr if stays else scalars.convert(expr, dtype)


def type_named(name: str) -> Builtin | None:
    """A type that we lack is found too, and refused where it is used."""
    known = name.startswith(("float", "int", "uint", "bfloat")) and name[-1].isdigit()
    if known or name.startswith("float8") or name.partition("x")[0] in ("bool", "boolean"):
        name = name.replace("boolean", "bool")
        return Builtin(f"T.{name}", partial(typed, name), "builder")
    return None


def _without_dtype(function: Builtin) -> Callable[..., Any]:
    """Up to TVM 0.10 a call also stated the type of its result."""

    def forward(*args: Any, dtype: Any = None, **keywords: Any) -> Any:
        if dtype is not None and function.name.endswith(("_value", "infinity", "const")):
            keywords["dtype"] = dtype
        return function.function(*args, **keywords)

    return forward


for _name in [*te.SCALAR, *_SHARED_WITH_TE.split()]:
    OPERATIONS.add(_name, _without_dtype(te.TE[_name]))
OPERATIONS["fabs"] = OPERATIONS["abs"]
for _name, _op in {"min": "min", "max": "max", "LShift": "shl", "RShift": "shr"}.items():
    OPERATIONS.add(_name, partial(lambda op, a, b, dtype=None: scalars.binary(op, a, b), _op))
for _name in ("And", "Or", "Xor", "Not"):
    OPERATIONS[f"Bitwise{_name}"] = OPERATIONS[f"bitwise_{_name.lower()}"]
OPERATIONS.add("var", lambda dtype, name=None: Memory("handle", current().line) if dtype == "handle" else typed(dtype))
OPERATIONS.add("Cast", lambda dtype, value, span=None: scalars.convert(value, vector_type(dtype)[0]))
OPERATIONS.add("cast", lambda value, dtype, span=None: scalars.convert(value, vector_type(dtype)[0]))
OPERATIONS.add("fma", lambda x, y, z, dtype=None: scalars.binary("add", scalars.binary("mul", x, y), z))
OPERATIONS.add("ldexp", lambda x, n, dtype=None: scalars.binary("mul", x, te.SCALAR["exp2"](n)))
OPERATIONS.add("tvm_thread_invariant ignore_loop_partition", lambda cond: cond)
OPERATIONS.add("Broadcast broadcast", lambda value, lanes: scalars.expression(value))


@OPERATIONS.define("Ramp ramp")
def _ramp(base: Any, stride: Any, lanes: Any) -> Expr:
    first = scalars.expression(base)
    if lane_in(first) is not None:
        raise unsupported("a ramp of vectors", "Give the function as it is before vectorising.")
    return exact(scalars.binary("add", first, exact(scalars.binary("mul", stride, lane(lanes)))))


@OPERATIONS.define("Shuffle shuffle")
def _shuffle(vectors: Sequence[Any], indices: Sequence[Any]) -> Expr:
    elements: list[Expr] = []
    for vector in map(scalars.expression, vectors):
        var = lane_in(vector)
        if var is None and max(map(scalars.whole, indices)) >= len(vectors):
            raise unsupported("a shuffle of a broadcast", "Give the function as it is before vectorising.")
        current().spend(1 if var is None else var.extent * vector.depth)
        elements += [vector] if var is None else [substitute(vector, {var: arith.lift(n)}) for n in range(var.extent)]
    result = elements[scalars.whole(indices[-1])]
    for n, at in enumerate(indices[:-1]):
        result = current().checked(
            arith.select(arith.equal(lane(len(indices)), n), elements[scalars.whole(at)], result)
        )
    return result


@OPERATIONS.define("reinterpret")
def _reinterpret(*args: Any, dtype: Any = None, value: Any = None) -> Any:
    dtype, value = (*([] if dtype is None else [dtype]), *args, value)[:2]
    if dtype == "handle":
        return None
    source = scalars.expression(value)
    return arith.bitcast(arith.cast(source, scalars.stored(source.dtype)), vector_type(dtype)[0])


@OPERATIONS.define("address_of")
def _address_of(element: Any, dtype: Any = None) -> Any:
    if not isinstance(element, Read):
        return element
    return Address(blocks.Region(element.tensor, element.args, (1,) * len(element.args)))


OPERATIONS.add("type_annotation", lambda dtype: dtype)
OPERATIONS.add("tvm_access_ptr", lambda ptype, data, *_args, **_more: data)


def opaque(name: str, *args: Any, dtype: Any = None, **keywords: Any) -> Expr:
    """An intrinsic that we do not know may read what it is handed, and write it unless its block only reads it."""
    given, line = list(leaves([args, list(keywords.values())])), current().line
    touched = [x.region() if isinstance(x, Buffer) else all_of(x) for x in given if isinstance(x, Buffer | Memory)]
    touched += [x.region for x in given if isinstance(x, Address)]
    values = [x for x in given if isinstance(x, Expr) and lane_in(x) is None]
    loaded = [blocks.Region(n.tensor, n.args, (1,) * len(n.args)) for n in nodes(*values) if isinstance(n, Read)]
    stated = [x for x in (dtype, *args[:1]) if isinstance(x, str) and x in DType.__members__.values() and x != INDEX]
    kind = DType(stated[0]) if stated else next((x.dtype for x in values if x.dtype.is_float), FLOAT32)
    memory = Memory(name, line, (1,), kind, "local")
    builder().allocate(memory, False)
    written = [region for region in touched if not builder().only_reads(region.buffer)]
    builder().add(blocks.Opaque(name, (*touched, *loaded), (*written, all_of(memory)), line))
    return Buffer(name, (1,), kind, memory).item(0)


def _external(*args: Any, dtype: Any = None, **more: Any) -> Any:
    """A function of the same module, one of C's maths functions, or else an opaque call."""
    names = [arg for arg in args[:2] if isinstance(arg, str)]
    if not names:
        return opaque("call", *args, dtype=dtype)
    name, rest, dtype = names[-1], args[len(names) :], dtype or (names[0] if len(names) > 1 else None)
    if builder().call(name, rest):
        return 0
    try:
        return call(te.TE["call_pure_extern"], [vector_type(dtype)[0].value, name, *rest])
    except (Failure, TypeError):
        return opaque(te.given_name(name, ""), *rest, dtype=dtype)


OPERATIONS.add(
    """call_extern call_pure_extern call_intrin call_packed tvm_call_packed call_cpacked tvm_call_cpacked
    call_ffi_kernel""",
    _external,
)
