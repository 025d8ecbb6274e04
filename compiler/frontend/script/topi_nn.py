"""`tvm.topi.nn`."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from compiler.frontend.script import scalars
from compiler.frontend.script.scalars import whole, wholes
from compiler.frontend.script.topi import Operators, as_tensor, mapped, product_type
from compiler.frontend.script.values import describe, unsupported
from compiler.ir import arith, tensor
from compiler.ir.tensor import Tensor
from compiler.ops import elementwise, linalg, nn, shape

NN = Operators("topi.nn")
SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def per_axis(value: Any, rank: int, what: str) -> tuple[int, ...]:
    sizes = wholes(value, what)
    if len(sizes) not in (1, rank):
        raise ValueError(f"{what} has {len(sizes)} values, for {rank} spatial dimensions")
    return sizes * (rank // len(sizes))


def paddings(padding: Any, kernel: Sequence[int]) -> tuple[int, ...]:
    """All the amounts before, then all those after. As in topi, SAME does not look at the stride."""
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f"padding is a number, a tuple, SAME or VALID, not {describe(padding)}")
        totals = [size - 1 if padding.upper() == "SAME" else 0 for size in kernel]
        return (*[(total + 1) // 2 for total in totals], *[total // 2 for total in totals])
    amounts = wholes(padding, "padding")
    return amounts if len(amounts) == 2 * len(kernel) else per_axis(amounts, len(kernel), "padding") * 2


def windows(kernel: Sequence[int], strides: Any, padding: Any, dilation: Any) -> list[nn.Window]:
    rank = len(kernel)
    steps, gaps = per_axis(strides, rank, "the stride"), per_axis(dilation, rank, "the dilation")
    pads = paddings(padding, [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps)])
    return [nn.Window(*values) for values in zip(kernel, steps, gaps, pads[:rank], pads[rank:])]


def is_channels_last(layout: Any, rank: int) -> bool:
    first, last = f"NC{SPATIAL[rank]}", f"N{SPATIAL[rank]}C"
    if layout not in (first, last):
        raise unsupported(f"the layout {describe(layout)}", f"Use {first} or {last}; the compiler packs data itself.")
    return layout == last


def in_layout(x: Tensor, layout: Any, wanted: str) -> Tensor:
    if not isinstance(layout, str) or sorted(layout) != sorted(wanted):
        raise unsupported(f"the layout {describe(layout)}", f"Use {wanted}, or another order of those letters.")
    if len(x.shape) != len(wanted):
        raise ValueError(f"{x.name} has shape {x.shape}, but its layout is {layout}")
    return x if layout == wanted else shape.transpose(x, [layout.index(letter) for letter in wanted])


def convolve(
    rank: int,
    data: Any,
    kernel: Any,
    strides: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    data_layout: Any = "",
    kernel_layout: Any = "",
    out_dtype: Any = None,
) -> Tensor:
    last = is_channels_last(data_layout or f"NC{SPATIAL[rank]}", rank)
    wanted = f"{SPATIAL[rank]}IO" if last else f"OI{SPATIAL[rank]}"
    x, weight = as_tensor(data), in_layout(as_tensor(kernel), kernel_layout or wanted, wanted)
    slides = windows(weight.shape[:-2] if last else weight.shape[2:], strides, padding, dilation)
    return nn.conv(x, weight, slides, whole(groups), last, product_type(x, weight, out_dtype))


def _conv(
    layout: str, Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None, **_: Any
) -> Tensor:
    return convolve(len(layout) - 2, Input, Filter, stride, padding, dilation, 1, layout, "", out_dtype)


def _grouped(
    layout: str, Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any, groups: Any, out_dtype: Any = None
) -> Tensor:
    return convolve(len(layout) - 2, Input, Filter, stride, padding, dilation, groups, layout, "", out_dtype)


def _depthwise(
    layout: str, Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, *more: Any, **keywords: Any
) -> Tensor:
    """The filter is (channels, multiplier, H, W), or for NHWC (H, W, channels, multiplier)."""
    x, weight = as_tensor(Input), as_tensor(Filter)
    words = [*more, keywords.get("kernel_layout"), keywords.get("out_dtype")]
    order = next((word for word in words if isinstance(word, str) and word.isupper()), "HWOI")
    out_dtype = next((word for word in words if word and word != order), None)
    if layout == "NHWC":
        weight = in_layout(weight, order, "HWOI")
        groups, merged = weight.shape[2], (*weight.shape[:2], 1, prod(weight.shape[2:]))
    else:
        groups, merged = weight.shape[0], (prod(weight.shape[:2]), 1, *weight.shape[2:])
    weight = weight if weight.shape == merged else shape.reshape(weight, merged)
    return convolve(2, x, weight, stride, padding, dilation, groups, layout, "", out_dtype)


for _layout in ("NCHW", "NHWC"):
    NN.add(f"conv2d_{_layout.lower()}", partial(_conv, _layout))
    NN.add(f"group_conv2d_{_layout.lower()}", partial(_grouped, _layout))
    NN.add(f"depthwise_conv2d_{_layout.lower()}", partial(_depthwise, _layout))
for _layout in ("NCDHW", "NDHWC"):
    NN.add(f"conv3d_{_layout.lower()}", partial(_grouped, _layout))
for _layout in ("NCW", "NWC"):
    NN.add(f"conv1d_{_layout.lower()}", partial(_conv, _layout))


@NN.define("conv2d")
def _conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    data_layout: Any = "NCHW",
    kernel_layout: Any = "",
    out_dtype: Any = None,
    layout: Any = None,
) -> Tensor:
    if isinstance(kernel_layout, str) and kernel_layout.islower():  # before TVM 0.10 the type came here
        kernel_layout, out_dtype = "", kernel_layout
    return convolve(2, input, filter, strides, padding, dilation, 1, layout or data_layout, kernel_layout, out_dtype)


@NN.define("conv2d_hwcn")
def _conv2d_hwcn(
    Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None
) -> Tensor:
    x = in_layout(as_tensor(Input), "HWCN", "NHWC")
    return in_layout(_conv("NHWC", x, Filter, stride, padding, dilation, out_dtype), "NHWC", "HWCN")


@NN.define("conv2d_transpose_nchw")
def _conv2d_transpose(
    Input: Any, Filter: Any, strides: Any, padding: Any, out_dtype: Any = None, output_padding: Any = 0
) -> Tensor:
    x, weight = as_tensor(Input), as_tensor(Filter)
    slides = zip(windows(weight.shape[2:], strides, padding, 1), per_axis(output_padding, 2, "output_padding"))
    cropped = [nn.Window(w.size, w.stride, 1, w.before, w.after - extra) for w, extra in slides]
    return nn.conv_transpose(x, weight, cropped, 1, product_type(x, weight, out_dtype))


@NN.define("matmul")
def matmul(
    tensor_a: Any,
    tensor_b: Any,
    bias: Any = None,
    out_dtype: Any = None,
    transpose_a: Any = False,
    transpose_b: Any = False,
    **_: Any,
) -> Tensor:
    a, b = as_tensor(tensor_a), as_tensor(tensor_b)
    result = linalg.matmul(a, b, bool(transpose_a), bool(transpose_b), product_type(a, b, out_dtype))
    if bias is None:
        return result
    return elementwise.elementwise(lambda v, c: v + arith.cast(c, v.dtype), result, as_tensor(bias), name="bias")


@NN.define("dense dense_small_batch dense_large_batch dense_nopack dense_pack")
def dense(data: Any, weight: Any, bias: Any = None, out_dtype: Any = None, **_: Any) -> Tensor:
    return matmul(data, weight, bias, out_dtype, False, True)


@NN.define("batch_matmul")
def _batch_matmul(
    tensor_a: Any,
    tensor_b: Any,
    oshape: Any = None,
    out_dtype: Any = None,
    transpose_a: Any = False,
    transpose_b: Any = True,
    **_: Any,
) -> Tensor:
    return matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b)


def pool(
    rank: int,
    data: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    pool_type: Any,
    ceil_mode: Any = False,
    layout: Any = "",
    count_include_pad: Any = True,
) -> Tensor:
    slides = windows(per_axis(kernel, rank, "the kernel"), stride, padding, dilation)
    last = is_channels_last(layout or f"NC{SPATIAL[rank]}", rank)
    return nn.pool(_pool_type(pool_type), as_tensor(data), slides, bool(ceil_mode), bool(count_include_pad), last)


def _pool_type(name: Any) -> str:
    if name not in ("max", "avg"):
        raise ValueError(f'pool_type is "max" or "avg", not {describe(name)}')
    return name


for _rank in SPATIAL:
    NN.add(f"pool{_rank}d", partial(pool, _rank))
NN.add("pool", lambda data, kernel, stride, *more, **keywords: pool(2, data, kernel, stride, 1, *more, **keywords))


@NN.define("adaptive_pool")
def adaptive_pool(data: Any, output_size: Any, pool_type: Any, layout: Any = "NCHW") -> Tensor:
    sizes = per_axis(output_size, 2, "output_size")
    return nn.adaptive_pool(_pool_type(pool_type), as_tensor(data), sizes, is_channels_last(layout, 2))


NN.add("global_pool", lambda data, pool_type, layout="NCHW": adaptive_pool(data, 1, pool_type, layout))


@NN.define("pad")
def pad(
    data: Any, pad_before: Any, pad_after: Any = None, pad_value: Any = 0.0, name: Any = None, attrs: Any = None
) -> Tensor:
    x = as_tensor(data)
    return shape.pad(x, wholes(pad_before), wholes(pad_after or pad_before), scalars.operand(pad_value))


@NN.define("mirror_pad")
def _mirror_pad(data: Any, pad_before: Any, pad_after: Any = None, mode: Any = "SYMMETRIC", name: Any = None) -> Tensor:
    return shape.pad(as_tensor(data), wholes(pad_before), wholes(pad_after or pad_before), mode=mode.lower())


@NN.define("dilate")
def _dilate(data: Any, strides: Any, dilation_value: Any = 0.0, name: Any = None) -> Tensor:
    x = as_tensor(data)
    steps = per_axis(strides, len(x.shape), "strides")

    def element(*at: Any) -> Any:
        kept = arith.all_of(*[arith.equal(i % step, 0) for i, step in zip(at, steps)])
        return arith.select(kept, x[[i // step for i, step in zip(at, steps)]], arith.cast(dilation_value, x.dtype))

    return tensor.compute([(size - 1) * step + 1 for size, step in zip(x.shape, steps)], element, "dilate")


def along(vector: Any, x: Tensor, axis: Any) -> Tensor:
    """A vector, shaped to broadcast along one axis of `x`."""
    place = shape.normal_axis(whole(axis), len(x.shape))
    return shape.along_axis(as_tensor(vector, (x.shape[place],)), x.shape, place)


@NN.define("layer_norm")
def layer_norm(data: Any, gamma: Any, beta: Any, axis: Any, epsilon: Any = 1e-5) -> Tensor:
    x = as_tensor(data)
    axes = shape.normal_axes(wholes(axis), len(x.shape))
    spread, sizes = [n if a in axes else 1 for a, n in enumerate(x.shape)], tuple(x.shape[a] for a in axes)
    result = nn.standardize(x, axes, epsilon)
    for op, factor in (("mul", gamma), ("add", beta)):
        if factor is not None:
            operand = shape.reshape(as_tensor(factor, sizes), spread)
            result = elementwise.elementwise(partial(scalars.binary, op), result, operand, name="layer_norm")
    return elementwise.cast(result, x.dtype)


NN.add("relu", lambda x: mapped(elementwise.relu, "relu", as_tensor(x)))
NN.add("leaky_relu", lambda x, alpha=0.01: mapped(lambda v: elementwise.leaky_relu(v, alpha), "leaky_relu", x))
NN.add("prelu", lambda x, slope, axis=1: mapped(elementwise.leaky_relu, "prelu", x, along(slope, as_tensor(x), axis)))
NN.add("softmax fast_softmax", lambda x, axis=-1: nn.softmax(as_tensor(x), [whole(axis)]))
NN.add("log_softmax", lambda x, axis=-1: nn.log_softmax(as_tensor(x), [whole(axis)]))
NN.add("flatten", lambda data: shape.reshape(as_tensor(data), [as_tensor(data).shape[0], -1]))
NN.add("get_pad_tuple", lambda padding, kernel: paddings(padding, wholes(kernel)), "pure")
