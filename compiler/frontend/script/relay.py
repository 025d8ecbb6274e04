"""Small Relay scripts. A Relay expression is simply the tensor that it computes."""

import inspect
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from compiler.findings import Code, Origin
from compiler.frontend import fixes
from compiler.frontend.script import (
    arrays,
    drivers,
    operators,
    scalars,
    te,
    topi,
    topi_conv,
    topi_nn,
    topi_pool,
    versions,
)
from compiler.frontend.script.scalars import dtype_of, whole, wholes
from compiler.frontend.script.session import current
from compiler.frontend.script.signatures import named, reordered
from compiler.frontend.script.topi import TOPI, Operators, as_tensor, mapped, one_of
from compiler.frontend.script.topi_nn import NN, along
from compiler.frontend.script.values import Failure, Record, leaves, unsupported
from compiler.frontend.script.windows import SPATIAL, in_layout, is_channels_last, per_axis
from compiler.ir import arith
from compiler.ir.dtype import DType
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor, located, topological
from compiler.ops import elementwise, shape
from compiler.ops import reduce as reductions

RELAY = Operators("relay")
# Most are topi's, with the first parameter called `data`. These have other names.
_PARAMETERS = {"clip": "a", "where": "condition", "prelu": "data alpha"}
for _name, _operator in {**TOPI, **NN}.items():
    if not _name.startswith(("get_", "full")):
        _spelling = (
            "lhs" if "lhs" in inspect.signature(_operator.function).parameters else _PARAMETERS.get(_name, "data")
        )
        RELAY.add(_name, named(_operator.function, _spelling), _operator.kind)


@dataclass(eq=False)
class Unshaped(operators.Pending):
    """`relay.var("weight")`, whose shape and type Relay infers from the operator that uses it."""

    label = "variable"

    name: str
    dtype: str | None
    line: int
    tensor: Tensor | None = None

    def resolve(self, shape: tuple[int, ...] | None = None, dtype: DType | None = None) -> Tensor:
        if self.tensor is None:
            if shape is None:
                hint = "Write its shape in relay.var, or give it with the run."
                fix = fixes.set_shape(self.name, "1x128")
                raise Failure(f"the variable {self.name} has no shape", hint, Code.UNBOUND_DIMENSION, self.line, fix)
            with located(Origin(self.line)):
                self.tensor = te.placeholder(shape, self.dtype or (dtype and dtype.value), self.name)
        return self.tensor


@RELAY.define("var Var")
def _var(name_hint: Any, type_annotation: Any = None, shape: Any = None, dtype: Any = None, span: Any = None) -> Any:
    session, name = current(), te.given_name(name_hint, "input")
    session.relay = True
    if isinstance(type_annotation, Record):
        shape, dtype = type_annotation.fields["shape"], type_annotation.fields["dtype"]
    elif isinstance(type_annotation, str):
        shape, dtype = (), type_annotation
    shape = session.options.shapes.get(name) if shape is None else shape
    return (
        Unshaped(name, dtype and dtype_of(dtype).value, session.line)
        if shape is None
        else te.placeholder(shape, dtype, name)
    )


RELAY.add("TensorType", lambda shape, dtype="float32": Record({"shape": shape, "dtype": dtype}), "pure")
RELAY["Any"] = te.TE["Any"]
RELAY.add("const Constant", arrays.constant)
RELAY.add("Tuple", lambda fields, span=None: tuple(fields), "pure")
RELAY.add("TupleGetItem", lambda tuple_value, index, span=None: tuple_value[index], "pure")


@RELAY.define("Function", "tolerant")
def _function(params: Any, body: Any, *_more: Any, **_keywords: Any) -> Any:
    return drivers.lowered([params, body])


@RELAY.define("free_vars", "pure")
def _free_vars(expr: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in topological(map(as_tensor, leaves(expr))) if x.body is None and x.data is None)


@RELAY.define("build", "tolerant")
def _build(ir_mod: Any = None, target: Any = None, target_host: Any = None, *_more: Any, **_keywords: Any) -> Any:
    return drivers.TVM["build"].function(ir_mod, None, target, target_host)


def _dense(data: Any, weight: Any, units: Any = None, out_dtype: Any = "") -> Tensor:
    return _matmul(data, weight, units, out_dtype, False, True)


def _matmul(
    tensor_a: Any,
    tensor_b: Any,
    units: Any = None,
    out_dtype: Any = "",
    transpose_a: Any = False,
    transpose_b: Any = False,
) -> Tensor:
    a = as_tensor(tensor_a)
    expected = units and (a.shape[-2 if transpose_a else -1], whole(units))[:: -1 if transpose_b else 1]
    result = topi_nn.matmul(a, as_tensor(tensor_b, expected, a.dtype), None, out_dtype, transpose_a, transpose_b)
    _agree("units", units and whole(units), result.shape[-1] if result.shape else None)
    return result


def _agree(what: str, stated: Any, actual: Any) -> None:
    if stated and stated != actual:
        raise ValueError(f"{what} is {stated}, but the weights' shape makes it {actual}")


def _batch_matmul(
    tensor_a: Any, tensor_b: Any, out_dtype: Any = "", transpose_a: Any = False, transpose_b: Any = True
) -> Tensor:
    return topi_nn.matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b)


def _conv(
    rank: int,
    data: Any,
    weight: Any,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: Any = "",
    kernel_layout: Any = "",
    out_layout: Any = "",
    out_dtype: Any = "",
) -> Tensor:
    x, letters = as_tensor(data), SPATIAL[rank]
    data_layout, kernel_layout = data_layout or f"NC{letters}", kernel_layout or f"OI{letters}"
    depth = x.shape[data_layout.find("C")] // whole(groups)
    filters, taps = channels and whole(channels), kernel_size and per_axis(kernel_size, rank, "kernel_size")
    expected = None
    if filters and taps:
        sizes = {"O": filters, "I": depth, **dict(zip(letters, taps))}
        expected = tuple(sizes[letter] for letter in kernel_layout)
    plain = in_layout(as_tensor(weight, expected, x.dtype), kernel_layout, f"OI{letters}")
    if depth == 1 and groups != 1 and plain.shape[1] != 1:  # depthwise, written as (channels, multiplier)
        plain = shape.reshape(plain, (-1, 1, *plain.shape[2:]))
    _agree("channels", filters, plain.shape[0])
    _agree("kernel_size", taps, plain.shape[2:])
    result = topi_conv.convolve(x, plain, strides, padding, dilation, groups, data_layout, f"OI{letters}", out_dtype)
    return in_layout(result, data_layout, out_layout or data_layout)


@RELAY.define("deformable_conv2d")
def _deformable(
    data: Any,
    offset: Any,
    weight: Any,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    deformable_groups: Any = 1,
    groups: Any = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: Any = "NCHW",
    kernel_layout: Any = "OIHW",
    out_layout: Any = "",
    out_dtype: Any = "",
) -> Tensor:
    plain = in_layout(as_tensor(weight), kernel_layout, "OIHW")
    _agree("channels", channels and whole(channels), plain.shape[0])
    _agree("kernel_size", kernel_size and per_axis(kernel_size, 2, "kernel_size"), plain.shape[2:])
    settings = strides, padding, dilation, deformable_groups, groups, out_dtype
    result = topi_conv.deformable(data_layout, "OIHW", data, offset, plain, *settings)
    return in_layout(result, data_layout, out_layout or data_layout)


def _conv_transpose(
    rank: int,
    data: Any,
    weight: Any,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    channels: Any = None,
    kernel_size: Any = None,
    data_layout: Any = "",
    kernel_layout: Any = "",
    out_layout: Any = "",
    output_padding: Any = 0,
    out_dtype: Any = "",
) -> Tensor:
    x, letters = as_tensor(data), SPATIAL[rank]
    if set(per_axis(dilation, rank, "the dilation")) != {1}:
        raise unsupported("a transposed convolution with a dilation", "TVM has none either; dilate the weights.")
    data_layout, order = data_layout or f"NC{letters}", kernel_layout or f"IO{letters}"
    x, filters = in_layout(x, data_layout, f"NC{letters}"), channels and whole(channels)
    taps, expected = kernel_size and per_axis(kernel_size, rank, "kernel_size"), None
    if kernel_layout and not _names_input_channels_i(rank, weight, order, x.shape[1]):
        order = order.translate(str.maketrans("IO", "OI"))
    if filters and taps:
        sizes = {"I": x.shape[1], "O": filters // whole(groups), **dict(zip(letters, taps))}
        expected = tuple(sizes[letter] for letter in order)
    plain = in_layout(as_tensor(weight, expected, x.dtype), order, f"IO{letters}")
    _agree("channels", filters, plain.shape[1] * whole(groups))
    _agree("kernel_size", taps, plain.shape[2:])
    result = topi_conv.transposed(rank, x, plain, strides, padding, out_dtype, output_padding, groups)
    return in_layout(result, f"NC{letters}", out_layout or data_layout)


def _names_input_channels_i(rank: int, weight: Any, layout: str, channels: int) -> bool:
    """Older versions call the axis of the input's channels O. The weights' shape usually tells which is meant."""
    sizes = dict(zip(layout, weight.shape)) if isinstance(weight, Tensor) else {}
    if sizes.get("I") != sizes.get("O"):
        return sizes.get("I") == channels
    subject = "in the kernel_layout of a transposed convolution, I"
    change = versions.Change(8 if rank == 2 else 12, subject, "is the output's channels", "is the input's")
    return versions.follows(change, only=True if layout.startswith("IO") else None)


def _pool(
    rank: int,
    op: str,
    data: Any,
    pool_size: Any = 1,
    strides: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    layout: Any = "",
    out_layout: Any = "",
    ceil_mode: Any = False,
    count_include_pad: Any = False,
) -> Tensor:
    _keeps_layout(layout or f"NC{SPATIAL[rank]}", out_layout)
    return topi_pool.pool(rank, data, pool_size, strides, dilation, padding, op, ceil_mode, layout, count_include_pad)


def _keeps_layout(layout: Any, out_layout: Any) -> None:
    if out_layout and out_layout != layout:
        hint = "TVM's pools keep their input's layout. Leave out_layout out, and use relay.transpose."
        raise unsupported("a pool whose out_layout differs from its layout", hint)


def _adaptive_pool(op: str, data: Any, output_size: Any = None, layout: Any = "NCHW", out_layout: Any = "") -> Tensor:
    _keeps_layout(layout, out_layout)
    x = as_tensor(data)
    if output_size is None or not wholes(output_size):
        output_size = x.shape[1:3] if is_channels_last(layout, 2) else x.shape[2:]
    return topi_pool.adaptive_pool(x, output_size, op, layout)


def _global_pool(op: str, data: Any, layout: Any = "NCHW", out_layout: Any = "") -> Tensor:
    return _adaptive_pool(op, data, 1, layout, out_layout)


_UNDILATED = "data pool_size strides padding layout ceil_mode count_include_pad"
RELAY.add("dense", _dense)
RELAY.add("matmul", _matmul)
RELAY.add("batch_matmul", named(_batch_matmul, "tensor_a tensor_b", "x y"))
for _rank in SPATIAL:
    RELAY.add(f"conv{_rank}d", partial(_conv, _rank))
    RELAY.add(f"conv{_rank}d_transpose", partial(_conv_transpose, _rank))
for _op in ("max", "avg"):
    for _rank in SPATIAL:
        RELAY.add(f"{_op}_pool{_rank}d", reordered(partial(_pool, _rank, _op), 8, _UNDILATED))
    RELAY.add(f"adaptive_{_op}_pool2d", partial(_adaptive_pool, _op))
    RELAY.add(f"global_{_op}_pool2d", partial(_global_pool, _op))


@RELAY.define("bias_add")
def _bias_add(data: Any, bias: Any, axis: Any = 1) -> Tensor:
    return mapped(partial(scalars.binary, "add"), "bias_add", data, along(bias, as_tensor(data), axis))


@RELAY.define("batch_norm")
def _batch_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    axis: Any = 1,
    epsilon: Any = 1e-5,
    center: Any = True,
    scale: Any = True,
) -> tuple[Tensor, ...]:
    def normalise(v: Any, g: Any, b: Any, mean: Any, variance: Any) -> Any:
        return (v - mean) * ((g if scale else 1) / arith.apply("sqrt", variance + epsilon)) + (b if center else 0)

    x = as_tensor(data)
    vectors = [along(vector, x, axis) for vector in (gamma, beta, moving_mean, moving_var)]
    return mapped(normalise, "batch_norm", x, *vectors), as_tensor(moving_mean), as_tensor(moving_var)


@RELAY.define("layer_norm")
def _layer_norm(
    data: Any, gamma: Any, beta: Any, axis: Any = -1, epsilon: Any = 1e-5, center: Any = True, scale: Any = True
) -> Tensor:
    return topi_nn.layer_norm(data, gamma if scale else None, beta if center else None, axis, epsilon)


@RELAY.define("reshape")
def _reshape(data: Any, newshape: Any, allowzero: Any = False) -> Tensor:
    """0 keeps an axis, -2 keeps the rest, -3 joins two, and -4 splits one into the next two sizes."""
    x, sizes = as_tensor(data), list[int]()
    given, old = list(wholes(newshape)), list(x.shape)
    while given:
        size = given.pop(0)
        count = len(old) if size == -2 else 2 if size == -3 else 1
        taken, old = old[:count], old[count:]
        if isinstance(size, Size) or size > 0 or size == -1 or (size == 0 and allowzero):
            sizes.append(size)
        elif size < -4 or len(taken) < count or (size == -4 and len(given) < 2):
            raise ValueError(f"the {size} in {wholes(newshape)} does not fit the shape {x.shape}")
        elif size == -4:
            pair, given = given[:2], given[2:]
            sizes += [taken[0] // max(*pair, 1) if part == -1 else part for part in pair]
        else:
            sizes += [prod(taken)] if size == -3 else taken
    return shape.reshape(x, sizes)


@RELAY.define("pad")
def _pad(data: Any, pad_width: Any, pad_value: Any = 0, pad_mode: Any = "constant") -> Tensor:
    before, after = zip(*[wholes(pair) for pair in pad_width])
    mode = one_of(pad_mode, "pad_mode", "constant", "edge", "reflect")
    return shape.pad(as_tensor(data), before, after, scalars.operand(pad_value), mode)


@RELAY.define("mirror_pad")
def _mirror_pad(data: Any, pad_width: Any, mode: Any = "SYMMETRIC") -> Tensor:
    before, after = zip(*[wholes(pair) for pair in pad_width])
    return topi_nn.mirror_pad(data, before, after, mode)


def _reduced_axes(x: Tensor, axis: Any, exclude: Any) -> tuple[int, ...] | None:
    if exclude and axis is None:
        raise ValueError("exclude needs the axes to keep")
    if not (given := topi.axes_of(axis)):
        return None
    axes = shape.normal_axes(given, len(x.shape))
    return tuple(a for a in range(len(x.shape)) if a not in axes) if exclude else axes


def _reduce(op: str, data: Any, axis: Any = None, keepdims: Any = False, exclude: Any = False) -> Tensor:
    x = as_tensor(data)
    axes = _reduced_axes(x, axis, exclude)
    return reductions.mean(x, axes, bool(keepdims)) if op == "mean" else topi.reduce_over(op, x, axes, keepdims)


def _arg_reduce(
    op: str, data: Any, axis: Any = None, keepdims: Any = False, exclude: Any = False, select_last_index: Any = False
) -> Tensor:
    x = as_tensor(data)
    return reductions.arg_reduce(op, x, _reduced_axes(x, axis, exclude), bool(keepdims), bool(select_last_index))


def _filled(value: int, shape: Any, dtype: Any) -> Tensor:
    return elementwise.full(wholes(shape), value, dtype_of(dtype))


for _op in ("sum", "prod", "max", "min", "mean", "all", "any"):
    RELAY.add(_op, partial(_reduce, _op))
for _op in ("max", "min"):
    RELAY.add(f"arg{_op}", partial(_arg_reduce, _op))
RELAY.add("squeeze", lambda data, axis=None: shape.squeeze(as_tensor(data), topi.axes_of(axis)))
RELAY.add("zeros", partial(_filled, 0))
RELAY.add("ones", partial(_filled, 1))
RELAY.add("dropout", lambda data, rate=0.5: data)
RELAY["batch_flatten"] = NN["flatten"]
