"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.ir import arith, index, tensor
from compiler.ir.arith import apply
from compiler.ir.dtype import INT64
from compiler.ir.expr import Expr
from compiler.ir.sizes import all_agree
from compiler.ir.tensor import Tensor, compute
from compiler.ops import nn
from compiler.ops.elementwise import cast, elementwise, is_nan
from compiler.ops.nn import Window
from compiler.ops.reduce import mean, reduce


def _declared(node: Node, x: Tensor, kernel: Sequence[int]) -> list[Window]:
    """The windows with the padding that `pads` gives."""
    rank = len(kernel)
    if not rank or len(x.shape) != rank + 2 or list(node["kernel_shape"] or kernel) != list(kernel):
        raise ValueError(f"a kernel of {list(node['kernel_shape'] or kernel)} does not fit")
    if node["auto_pad"] not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"{node['auto_pad']!r} is not a kind of auto_pad")
    pads = node["pads"] if node["pads"] and node["auto_pad"] in ("", "NOTSET") else [0] * 2 * rank
    columns = (kernel, node["strides"] or [1] * rank, node["dilations"] or [1] * rank, pads[:rank], pads[rank:])
    if any(len(column) != rank for column in columns):
        raise ValueError(f"its strides, dilations and pads are not those of {rank} spatial dimensions")
    return [Window(*row) for row in zip(*columns)]


def sliding(node: Node, x: Tensor, kernel: Sequence[int]) -> list[Window]:
    windows = _declared(node, x, kernel)
    if not node["auto_pad"].startswith("SAME"):
        return windows
    return [window.same(extent, node["auto_pad"] == "SAME_UPPER") for window, extent in zip(windows, x.shape[2:])]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    if not all_agree(bias.shape, x.shape[1:2]):
        raise ValueError(f"the bias must hold one number for each of the {x.shape[1]} channels")
    return compute(x.shape, lambda *at: x[at] + bias[at[1]], x.name)


@converts("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    windows = sliding(node, x, weight.shape[2:])
    return with_bias(nn.conv(x, weight, windows, node["group"], name=node.name), bias)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    declared = _declared(node, x, weight.shape[2:])
    rank, mode = len(declared), node["auto_pad"]
    sizes = (node["output_shape"] or [None] * rank)[-rank:]
    windows = []
    for window, extent, extra, size in zip(
        declared, x.shape[2:], node["output_padding"] or [0] * rank, sizes, strict=True
    ):
        if size is not None or mode.startswith("SAME"):
            whole = (extent - 1) * window.stride + window.span + extra
            total = max(whole - extent * window.stride, 0) if size is None else whole - size
            before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            window = replace(window, before=before, after=total - before)
        windows.append(replace(window, after=window.after - extra))
    return with_bias(nn.conv_transpose(x, weight, windows, node["group"], name=node.name), bias)


def pool(op: str, node: Node, x: Tensor) -> Tensor:
    windows = sliding(node, x, node["kernel_shape"])
    return nn.pool(op, x, windows, bool(node["ceil_mode"]), bool(node["count_include_pad"]), name=node.name)


@converts("AveragePool", limits="not with dilations, `ceil_mode` and `count_include_pad` if a window overhangs")
def average_pool(node: Node, x: Tensor) -> Tensor:
    # Undilated, an overhang is not counted, as in PyTorch and ONNX Runtime. No exporter settles the dilated case.
    if node["ceil_mode"] and node["count_include_pad"]:
        for window, extent in zip(sliding(node, x, node["kernel_shape"]), x.shape[2:]):
            if window.dilation > 1 and window.positions(extent, True) > window.positions(extent):
                raise Unsupported("ONNX and ONNX Runtime disagree on the divisor of a dilated window that overhangs")
    return pool("avg", node, x)


@converts("MaxPool")
def max_pool(node: Node, x: Tensor) -> list[Tensor]:
    top = pool("max", node, x)
    return [top, _positions(node, x, top)] if node.wants(1) else [top]


def _positions(node: Node, x: Tensor, top: Tensor) -> Tensor:
    """Where in `x`, counted flat, each window first meets its maximum."""
    windows, extents = sliding(node, x, node["kernel_shape"]), x.shape[2:]
    offsets = [tensor.axis("r", window.size) for window in windows]

    def first(n: Expr, c: Expr, *place: Expr) -> Expr:
        # Clamping would turn padding into neighbours that a dilated window skips, so those taps are masked too.
        taps = [i * w.stride + r * w.dilation - w.before for i, r, w in zip(place, offsets, windows)]
        safe = [arith.clamp(tap, 0, extent - 1) for tap, extent in zip(taps, extents)]
        inside = arith.all_of(*[(tap >= 0) & (tap < extent) for tap, extent in zip(taps, extents)])
        value = x[(n, c, *safe)]
        found = inside & (arith.equal(value, top[(n, c, *place)]) | is_nan(value))
        return tensor.reduce("min", arith.cast(index.flatten([n, c, *safe], x.shape), INT64), offsets, found)

    flat = compute(top.shape, first, node.name)
    if not node["storage_order"]:
        return flat

    def by_columns(position: Expr) -> Expr:
        result: Expr = arith.const(0, INT64)
        for extent in reversed(extents):
            result, position = result * extent + position % extent, position // extent
        return position * (x.size // (x.shape[0] * x.shape[1])) + result

    return elementwise(by_columns, flat, name=node.name)


@converts("LpPool", "GlobalLpPool")
def lp_pool(node: Node, x: Tensor) -> Tensor:
    name, p = node.name, node["p"]
    wide = cast(x, x.dtype.working, name)
    powers = elementwise(lambda v: v * v if p == 2 else apply("pow", apply("abs", v), p), wide, name=name)
    is_global = node["kernel_shape"] is None
    total = reduce("sum", powers, _spatial_axes(x), True, name) if is_global else pool("sum", node, powers)
    root = elementwise(lambda v: apply("sqrt", v) if p == 2 else apply("pow", v, 1 / p), total, name=name)
    return cast(root, x.dtype, name)


def _spatial_axes(x: Tensor) -> range:
    return range(2, len(x.shape))


@converts("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean(x, _spatial_axes(x), True, node.name)


@converts("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return reduce("max", x, _spatial_axes(x), True, node.name)
