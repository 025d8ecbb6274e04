"""`tvm.topi`: broadcasting arithmetic, reductions and shape operations."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from compiler.frontend.script import operators, scalars, te
from compiler.frontend.script.scalars import binary, dtype_of, whole, wholes
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Namespace, describe, unsupported
from compiler.ir import arith, tensor
from compiler.ir.dtype import BOOL
from compiler.ir.tensor import Tensor
from compiler.ops import elementwise, linalg, shape
from compiler.ops import reduce as reductions


class Operators(Namespace):
    """Functions whose results are tensors of the script, named after the variable they are assigned to."""

    def add(self, names: str, function: Callable[..., Any], kind: Any = None) -> None:
        for name in names.split():
            self[name] = Builtin(f"{self.title}.{name}", _recorded(name, function), kind or "builder")


def _recorded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def operator(*args: Any, **keywords: Any) -> Any:
        session = current()
        hint = session.hint

        def keep(result: Any) -> Any:
            if not isinstance(result, Tensor) or result in session.tensors:
                return result
            session.spend(200)
            return session.add(replace(result, name=hint or name), name)

        result = function(*args, **keywords)
        return [keep(part) for part in result] if isinstance(result, list) else keep(result)

    return operator


def as_tensor(value: Any, expected: tuple[int, ...] | None = None) -> Tensor:
    """`expected` is the shape that an input takes if it was declared without one."""
    if isinstance(value, operators.Pending):
        return value.resolve(expected)
    if not isinstance(value, Tensor):
        raise TypeError(f"a tensor is needed, not {describe(value)}")
    return value


def axes_of(axis: Any) -> tuple[int, ...] | None:
    return None if axis is None else wholes(axis, "an axis")


def mapped(function: Callable[..., Any], name: str, *operands: Any) -> Any:
    return operators.on_tensors(function, *operands, name=name)


TOPI = Operators("topi")

_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "mod": "rem",
    "floor_mod": "floormod",
    "maximum": "max",
    "minimum": "min",
    "left_shift": "shl",
    "right_shift": "shr",
    "greater": "gt",
    "less": "lt",
    "greater_equal": "ge",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "logical_and": "and",
    "logical_or": "or",
    "logical_xor": "xor",
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **te.SCALAR,
    **{name: partial(binary, op) for name, op in _BINARY.items()},
    **{f"fast_{name}": te.SCALAR[name] for name in ("exp", "tanh", "erf")},
    "identity": scalars.expression,
    "negative": lambda x: -scalars.expression(x),
    "sign": lambda x: elementwise.sign(scalars.expression(x)),
    "logical_not": lambda x: ~scalars.condition(x),
    "where": scalars.select,
}
for _name, _function in _ELEMENTWISE.items():
    TOPI.add(_name, partial(mapped, _function, _name))


@TOPI.define("clip")
def _clip(x: Any, a_min: Any, a_max: Any) -> Tensor:
    dtype = as_tensor(x).dtype
    return mapped(lambda v: arith.clamp(v, arith.cast(a_min, dtype), arith.cast(a_max, dtype)), "clip", x)


TOPI.add("cast", lambda x, dtype: te.cast(dtype, x))
TOPI.add("elemwise_sum", lambda xs: mapped(lambda *vs: reduce(partial(operators.binary, "add"), vs), "sum", *xs))
TOPI.add("full", lambda shape, dtype, fill_value: _full(shape, dtype, fill_value))
TOPI.add("full_like", lambda x, fill_value: _full(as_tensor(x).shape, as_tensor(x).dtype.value, fill_value))


def _full(sizes: Any, dtype: Any, value: Any) -> Tensor:
    return tensor.compute(wholes(sizes), lambda *_: scalars.convert(value, dtype_of(dtype)), "full")


def _reduce(op: str, data: Any, axis: Any = None, keepdims: Any = False) -> Tensor:
    x = as_tensor(data)
    if op in ("all", "any"):
        x, op = elementwise.cast(x, BOOL), "min" if op == "all" else "max"
    return reductions.reduce(op, x, axes_of(axis) or None, bool(keepdims))


def _arg_reduce(op: str, data: Any, axis: Any = None, keepdims: Any = False, select_last_index: Any = False) -> Tensor:
    return reductions.arg_reduce(op, as_tensor(data), axes_of(axis), bool(keepdims), bool(select_last_index))


for _name in ("sum", "prod", "max", "min", "all", "any"):
    TOPI.add(_name, partial(_reduce, _name))
for _name in ("max", "min"):
    TOPI.add(f"arg{_name}", partial(_arg_reduce, _name))

TOPI.add("broadcast_to", lambda data, shape: elementwise.broadcast_to(as_tensor(data), wholes(shape)))
TOPI.add("reshape", lambda a, newshape: shape.reshape(as_tensor(a), wholes(newshape)))
TOPI.add("transpose", lambda a, axes=None: shape.transpose(as_tensor(a), axes_of(axes) or None))
TOPI.add("squeeze", lambda a, axis=None: shape.squeeze(as_tensor(a), axes_of(axis)))
TOPI.add("concatenate", lambda a_tuple, axis=0: shape.concat([as_tensor(x) for x in a_tuple], whole(axis)))


@TOPI.define("expand_dims")
def _expand_dims(a: Any, axis: Any, num_newaxis: Any = 1) -> Tensor:
    first = shape.normal_axis(whole(axis), len(as_tensor(a).shape) + 1)
    return shape.unsqueeze(as_tensor(a), range(first, first + min(whole(num_newaxis), 100)))


TOPI.add("stack", lambda a, axis=0: shape.stack([as_tensor(x) for x in a], whole(axis)))


@TOPI.define("split")
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    x = as_tensor(ary)
    extent = x.shape[shape.normal_axis(whole(axis), len(x.shape))]
    if isinstance(indices_or_sections, list | tuple):
        sizes = [end - start for start, end in pairwise([0, *wholes(indices_or_sections), extent])]
    else:
        sizes = operators.binary("mul", [extent // whole(indices_or_sections)], whole(indices_or_sections))
    current().spend(50 * len(sizes))
    return shape.split(x, sizes, whole(axis))


@TOPI.define("strided_slice")
def _strided_slice(
    a: Any, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: Any = "end"
) -> Tensor:
    x = as_tensor(a)
    slices = [slice(None)] * len(x.shape)
    for n, axis in enumerate(range(max(len(begin), len(end))) if axes is None else wholes(axes)):
        low, high, step = (None if n >= len(v) or v[n] is None else whole(v[n]) for v in (begin, end, strides or ()))
        if slice_mode == "size":
            low = (low or 0) % max(x.shape[axis], 1)
            high, step = None if high is None or high < 0 else low + high, None
        slices[axis] = slice(low, high, step)
    return shape.strided_slice(x, slices)


@TOPI.define("flip")
def _flip(a: Any, axis: Any = 0) -> Tensor:
    before = shape.normal_axis(whole(axis), len(as_tensor(a).shape))
    return shape.strided_slice(as_tensor(a), [*[slice(None)] * before, slice(None, None, -1)])


@TOPI.define("tile")
def _tile(a: Any, reps: Any) -> Tensor:
    x, counts = as_tensor(a), wholes(reps)
    x = shape.unsqueeze(x, range(len(counts) - len(x.shape))) if len(counts) > len(x.shape) else x
    return shape.tile(x, (1,) * (len(x.shape) - len(counts)) + counts)


@TOPI.define("repeat")
def _repeat(a: Any, repeats: Any, axis: Any) -> Tensor:
    x, count = as_tensor(a), whole(repeats)
    along = shape.normal_axis(whole(axis), len(x.shape))
    sizes = [size * count if n == along else size for n, size in enumerate(x.shape)]
    return tensor.compute(sizes, lambda *at: x[[i // count if n == along else i for n, i in enumerate(at)]], "repeat")


@TOPI.define("take")
def _take(a: Any, indices: Any, axis: Any = None, batch_dims: Any = 0, mode: Any = "clip") -> Tensor:
    if batch_dims:
        raise unsupported("take with batch_dims", "Write it with te.compute.")
    x = shape.reshape(as_tensor(a), [-1]) if axis is None else as_tensor(a)
    return shape.take(x, as_tensor(indices), whole(axis or 0), "wrap" if mode == "wrap" else "clip")


def product_type(a: Tensor, b: Tensor, out_dtype: Any = None) -> Any:
    return dtype_of(out_dtype) if out_dtype else scalars.promote(a.dtype, b.dtype)


@TOPI.define("matmul")
def _matmul(a: Any, b: Any, transp_a: Any = False, transp_b: Any = False) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    return linalg.matmul(a, b, bool(transp_a), bool(transp_b), product_type(a, b))


TOPI.add("get_const_tuple", lambda in_tuple: wholes(in_tuple), "pure")
TOPI.add("get_const_int", lambda expr: whole(expr), "pure")
TOPI.add("simplify", lambda expr: expr, "pure")
