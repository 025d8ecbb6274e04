"""The pools of `tvm.topi.nn`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from compiler.frontend.script import te, versions
from compiler.frontend.script.signatures import reordered
from compiler.frontend.script.topi import Operators, as_tensor, one_of
from compiler.frontend.script.windows import SPATIAL, is_channels_last, per_axis, windows
from compiler.ir import arith, tensor
from compiler.ir.expr import Expr
from compiler.ir.sizes import most
from compiler.ir.tensor import Tensor
from compiler.ops import elementwise, nn
from compiler.ops.gradients import pool_gradient

POOLS = Operators("topi.nn")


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
    x, op = as_tensor(data), one_of(pool_type, "pool_type", "max", "avg")
    slides = windows(per_axis(kernel, rank, "the kernel"), stride, padding, dilation)
    last, counts_padding = is_channels_last(layout or f"NC{SPATIAL[rank]}", rank), bool(count_include_pad)
    result = nn.pool(op, x, slides, bool(ceil_mode), counts_padding, last)
    extents, sizes = _spatial(x.shape, last), _spatial(result.shape, last)
    if ceil_mode:
        # TVM's versions differ in what they take back of that padding.
        longer = _for_ceil_mode(slides)
        all_sizes = tuple(w.positions(extent) for w, extent in zip(longer, extents))
        keeps_last = all_sizes != sizes and not versions.follows(versions.CEIL_MODE)
        sizes = all_sizes if keeps_last else sizes
        overhangs = any(
            most((n - 1) * w.stride + w.span - w.before - e - w.after) > 0 for n, w, e in zip(sizes, slides, extents)
        )
        divides_by_window = op == "avg" and counts_padding
        if divides_by_window and overhangs and versions.follows(versions.POOL_DIVISOR):
            result = _average_without_overhang(x, slides, longer, last) if keeps_last else result
        elif keeps_last or (divides_by_window and overhangs):
            result = nn.pool(op, x, longer, False, counts_padding, last)
    if op == "max" and x.dtype.is_float and any(map(_has_empty_window, slides, extents, sizes)):
        least = te.limit(False, x.dtype.value)  # what TVM pads with
        return elementwise.elementwise(lambda v: arith.select(v < least, least, v), result, name="pool")
    return result


def _for_ceil_mode(slides: Sequence[nn.Window]) -> list[nn.Window]:
    """TVM's ceil_mode is more padding at the end."""
    return [replace(w, after=w.after + w.stride - 1) for w in slides]


def _spatial(sizes: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    return tuple(sizes[1:-1] if channels_last else sizes[2:])


def _has_empty_window(window: nn.Window, extent: int, positions: int) -> bool:
    return window.span <= window.before or most((positions - 1) * window.stride - extent) >= window.before


def _average_without_overhang(
    x: Tensor, slides: Sequence[nn.Window], longer: Sequence[nn.Window], channels_last: bool
) -> Tensor:
    """Counts as TVM does, so a window that starts just past the padding is 0 / 0."""
    total = nn.pool("sum", elementwise.cast(x, x.dtype.working), longer, channels_last=channels_last)

    def taps(i: Expr, w: nn.Window, extent: int) -> Expr:
        reach = arith.minimum(extent + w.after - 1 - (i * w.stride - w.before), w.span - 1)
        return arith.apply("div", reach, w.dilation) + 1

    def element(*at: Expr) -> Expr:
        counts = map(taps, _spatial(at, channels_last), slides, _spatial(x.shape, channels_last))
        return arith.cast(total[at] / arith.cast(prod(counts, start=arith.lift(1)), total.dtype), x.dtype)

    return tensor.compute(total.shape, element, "pool")


def _undilated_pool(
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: Any,
    ceil_mode: Any = False,
    layout: Any = "NCHW",
    count_include_pad: Any = True,
) -> Tensor:
    return pool(2, data, kernel, stride, 1, padding, pool_type, ceil_mode, layout, count_include_pad)


_UNDILATED = "data kernel stride padding pool_type ceil_mode layout count_include_pad"
POOLS.add("pool", _undilated_pool)
POOLS.add("pool2d", partial(pool, 2))
for _rank in (1, 3):
    POOLS.add(f"pool{_rank}d", reordered(partial(pool, _rank), 8, _UNDILATED, dilation=1))


@POOLS.define("pool_grad")
def _pool_grad(
    grads: Any,
    data: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    pool_type: Any,
    ceil_mode: Any = False,
    layout: Any = "NCHW",
    count_include_pad: Any = True,
) -> Tensor:
    op = one_of(pool_type, "pool_type", "max", "avg")
    slides = windows(per_axis(kernel, 2, "the kernel"), stride, padding, 1)
    slides = _for_ceil_mode(slides) if ceil_mode else slides
    last = is_channels_last(layout, 2)
    return pool_gradient(op, as_tensor(grads), as_tensor(data), slides, bool(count_include_pad), last)


@POOLS.define("adaptive_pool")
def adaptive_pool(data: Any, output_size: Any, pool_type: Any, layout: Any = "NCHW") -> Tensor:
    op, sizes = one_of(pool_type, "pool_type", "max", "avg"), per_axis(output_size, 2, "output_size")
    return nn.adaptive_pool(op, as_tensor(data), sizes, is_channels_last(layout, 2))


POOLS.add("global_pool", lambda data, pool_type, layout="NCHW": adaptive_pool(data, 1, pool_type, layout))
