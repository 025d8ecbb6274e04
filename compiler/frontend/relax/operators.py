"""Relax's operators on tensors, with its parameters' names, order and defaults. The layers are in `layers`."""

from functools import partial
from typing import Any

from compiler.frontend.script import operators, relay, scalars, topi, varying
from compiler.frontend.script.scalars import dtype_of, whole, wholes
from compiler.frontend.script.signatures import named
from compiler.frontend.script.topi import TOPI, Operators, as_tensor, axes_of, mapped
from compiler.frontend.script.topi_nn import result_type
from compiler.ir import arith, sizes, tensor
from compiler.ir.dtype import INT64
from compiler.ir.expr import Const
from compiler.ir.tensor import Tensor
from compiler.ops import einsum, elementwise, linalg, scan, shape
from compiler.ops import reduce as reductions

RELAX = Operators("R")

_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp floor isfinite isinf isnan log
    logical_not negative round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
_BINARY = """add atan2 bitwise_and bitwise_or bitwise_xor equal floor_divide floor_mod greater greater_equal left_shift
    less less_equal logical_and logical_or logical_xor maximum minimum mod multiply not_equal power right_shift
    subtract"""
for _name in _UNARY.split():
    RELAX.add(_name, TOPI[_name].function)
for _name in _BINARY.split():
    RELAX.add(_name, named(TOPI[_name].function, "x1 x2"))
for _name, _parameters in {
    "broadcast_to": "x shape",
    "clip": "x min max",
    "stack": "tensors axis",
    "tile": "data repeats",
    "where": "condition x1 x2",
}.items():
    RELAX.add(_name, named(TOPI[_name].function, _parameters))

RELAX.add("divide", named(relay.RELAY["divide"].function, "x1 x2"))
RELAX.add("square", lambda x: mapped(lambda v: v * v, "square", x))
RELAX.add("ewise_fma", lambda x1, x2, x3: mapped(lambda a, b, c: a * b + c, "fma", x1, x2, x3))
RELAX.add("masked_fill", lambda x, mask, value: mapped(scalars.select, "masked_fill", mask, value, x))
RELAX.add("astype", lambda x, dtype: elementwise.cast(as_tensor(x), dtype_of(dtype)))
RELAX.add("wrap_param", lambda data, dtype="float32": elementwise.cast(as_tensor(data), dtype_of(dtype)))

# Products


def stated(out_dtype: Any) -> Any:
    """Until 0.20, TVM prints a type that was left out as "void"."""
    return None if out_dtype == "void" else out_dtype


@RELAX.define("matmul")
def matmul(x1: Any, x2: Any, out_dtype: Any = None) -> Tensor:
    return linalg.matmul(as_tensor(x1), as_tensor(x2), dtype=result_type(as_tensor(x1), stated(out_dtype)))


@RELAX.define("linear")
def _linear(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None) -> Tensor:
    product = matmul(data, shape.transpose(as_tensor(weight)), out_dtype)
    return product if bias is None else mapped(partial(scalars.binary, "add"), "linear", product, bias)


RELAX.add("einsum", lambda operands, subscripts: einsum.einsum(subscripts, _tensors(operands)))
RELAX.add("outer", lambda x1, x2: einsum.einsum("i,j->ij", _tensors([x1, x2])))


def _tensors(values: Any) -> list[Tensor]:
    return [as_tensor(one) for one in (values if isinstance(values, list | tuple) else [values])]


# Reductions


def _reduce(op: str, x: Any, axis: Any = None, keepdims: Any = False) -> Tensor:
    source, axes = as_tensor(x), axes_of(axis)
    if op == "mean":
        return reductions.mean(source, axes, bool(keepdims))
    if op not in ("variance", "std"):
        return topi.reduce_over(op, source, axes, keepdims)
    spread = reductions.moments(source, axes)[1]
    spread = spread if keepdims else shape.squeeze(spread, shape.normal_axes(axes, len(source.shape)))
    return elementwise.cast(
        spread if op == "variance" else mapped(partial(arith.apply, "sqrt"), op, spread), source.dtype
    )


def _arg_reduce(op: str, x: Any, axis: Any = None, keepdims: Any = False) -> Tensor:
    return elementwise.cast(reductions.arg_reduce(op, as_tensor(x), axes_of(axis), bool(keepdims), False), INT64)


def _cumulative(op: str, data: Any, axis: Any = None, dtype: Any = None, exclusive: Any = False) -> Tensor:
    x = shape.reshape(as_tensor(data), [-1]) if axis is None else as_tensor(data)
    along = shape.normal_axis(whole(axis or 0), len(x.shape))
    return scan.cumulative(op, elementwise.cast(x, result_type(x, stated(dtype))), along, bool(exclusive))


for _name in ("sum", "prod", "max", "min", "mean", "variance", "std"):
    RELAX.add(_name, partial(_reduce, _name))
for _name in ("max", "min"):
    RELAX.add(f"arg{_name}", partial(_arg_reduce, _name))
for _name in ("sum", "prod"):
    RELAX.add(f"cum{_name}", partial(_cumulative, _name))

# Shapes

RELAX.add("permute_dims", lambda x, axes=None: shape.transpose(as_tensor(x), axes_of(axes)))
RELAX.add("reshape", named(relay.RELAY["reshape"].function, "x shape"))
RELAX.add("flatten", lambda x: shape.reshape(as_tensor(x), [-1]))
RELAX.add("expand_dims", lambda x, axis: shape.unsqueeze(as_tensor(x), wholes(axis, "an axis")))
RELAX.add("take", lambda x, indices, axis=None, mode="fast": _take(x, indices, axis, mode))
RELAX.add("shape_of", lambda expr: as_tensor(expr).shape, "pure")


def _take(x: Any, indices: Any, axis: Any, mode: Any) -> Tensor:
    places = indices if isinstance(indices, Tensor) else _full((), whole(indices), "int64")
    return TOPI["take"].function(x, places, axis=axis, mode=mode)


@RELAX.define("split")
def _split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    """Unlike topi's, its sections need not divide the axis: the last is shorter."""
    cuts, extent = indices_or_sections, as_tensor(x).shape[whole(axis)]
    if not isinstance(cuts, list | tuple):
        step = -(-extent // whole(cuts))
        cuts = [n * step for n in operators.items(range(1, whole(cuts)))]
    return TOPI["split"].function(x, [sizes.minimum(cut, extent) for cut in wholes(cuts)], axis)


@RELAX.define("concat")
def _concat(tensors: Any, axis: Any = 0) -> Tensor:
    parts = _tensors(tensors)
    return shape.concat([shape.reshape(x, [-1]) for x in parts] if axis is None else parts, whole(axis or 0))


@RELAX.define("squeeze")
def _squeeze(x: Any, axis: Any = None) -> Tensor:
    source, axes = as_tensor(x), axes_of(axis)
    return shape.squeeze(source, [a for a in shape.normal_axes(axes, len(source.shape)) if source.shape[a] == 1])


@RELAX.define("strided_slice")
def _strided_slice(x: Any, axes: Any, begin: Any, end: Any, strides: Any = None, assume_inbound: Any = False) -> Tensor:
    return TOPI["strided_slice"].function(x, begin, end, strides, axes=axes) if axes else as_tensor(x)


@RELAX.define("repeat")
def _repeat(data: Any, repeats: Any, axis: Any = None) -> Tensor:
    x = shape.reshape(as_tensor(data), [-1]) if axis is None else data
    return TOPI["repeat"].function(x, repeats, axis or 0)


@RELAX.define("flip")
def _flip(data: Any, axis: Any) -> Tensor:
    x = as_tensor(data)
    flipped = shape.normal_axes(axes_of(axis), len(x.shape))
    return shape.strided_slice(x, [slice(None, None, -1 if a in flipped else 1) for a in range(len(x.shape))])


def _triangle(lower: bool, x: Any, k: Any = 0) -> Tensor:
    source, offset = as_tensor(x), whole(k)

    def element(*at: Any) -> Any:
        kept = at[-1] - at[-2] <= offset if lower else at[-1] - at[-2] >= offset
        return arith.select(kept, source[at], arith.const(0, source.dtype))

    return tensor.compute(source.shape, element, "triangle")


RELAX.add("tril", partial(_triangle, True))
RELAX.add("triu", partial(_triangle, False))

# New tensors


@RELAX.define("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    value = fill_value[()] if isinstance(fill_value, Tensor) else scalars.expression(fill_value)
    kind = dtype_of(dtype) if stated(dtype) else value.dtype
    return tensor.compute(wholes(shape), lambda *_: arith.cast(value, kind), "full")


def _like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return _full(as_tensor(x).shape, fill_value, stated(dtype) or as_tensor(x).dtype.value)


RELAX.add("full_like", _like)
for _name, _value in (("zeros", 0), ("ones", 1)):
    RELAX.add(_name, lambda shape, dtype, value=_value: _full(shape, value, dtype))
    RELAX.add(f"{_name}_like", lambda x, dtype=None, value=_value: _like(x, value, dtype))


@RELAX.define("arange")
def _arange(start: Any, end: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    first, last, step = map(number, (0, start, step) if end is None else (start, end, step))
    kind = dtype_of(stated(dtype) or ("float32" if any(isinstance(v, float) for v in (first, last, step)) else "int64"))
    count = sizes.maximum(0, -sizes.whole((first - last) // step))
    return tensor.compute(
        [count], lambda i: arith.cast(i, kind) * arith.cast(step, kind) + arith.cast(first, kind), "arange"
    )


def number(value: Any) -> int | float:
    """A Python number, or a constant that holds one, as `T.float32(0.5)` does."""
    if isinstance(value, int | float):
        return value
    if varying.varies(value) and scalars.expression(value).dtype.is_integer:
        return whole(value)
    if not isinstance(constant := scalars.expression(value), Const):
        raise TypeError("a number is needed, not a value that is only known when it runs")
    return constant.value
