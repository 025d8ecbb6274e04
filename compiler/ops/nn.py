"""Convolution, pooling, softmax and normalisation, in any number of spatial dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from compiler.ir import arith, tensor
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr, Value
from compiler.ir.sizes import Size, falls_short, maximum, minimum, most
from compiler.ir.tensor import Tensor, compute
from compiler.ops.elementwise import cast, elementwise
from compiler.ops.linalg import product
from compiler.ops.logarithm import log
from compiler.ops.reduce import moments, reduce
from compiler.ops.shape import pad


@dataclass(frozen=True)
class Window:
    """How a window slides along one spatial dimension."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise ValueError("a window's size, stride and dilation must be at least 1")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: int, ceil_mode: bool = False) -> int:
        """How many places it takes. With `ceil_mode` the last may overhang, if it starts before the right padding."""
        room = self.before + extent + self.after - self.span
        count = (room + (self.stride - 1 if ceil_mode else 0)) // self.stride + 1
        if falls_short(count, 1):
            raise ValueError(f"a window that spans {self.span} does not fit in a padded size of {room + self.span}")
        starting = (self.before + extent - 1) // self.stride + 1
        return minimum(count, maximum(starting, maximum(count - 1, 1))) if ceil_mode else count

    def same(self, extent: int, upper: bool = True) -> "Window":
        """Padded to take ceil(extent / stride) places, with the odd element after (`upper`) or before."""
        total = maximum((-(-extent // self.stride) - 1) * self.stride + self.span - extent, 0)
        before = total // 2 if upper else total - total // 2
        return Window(self.size, self.stride, self.dilation, before, total - before)


def _spatial(x: Tensor, rank: int, channels_last: bool) -> tuple[int, ...]:
    if len(x.shape) != rank + 2:
        raise ValueError(f"{x.name} has shape {x.shape}; a {rank}-D window needs {rank + 2} dimensions")
    return x.shape[1:-1] if channels_last else x.shape[2:]


def _arrange(batch: Value, channel: Value, spatial: Sequence[Value], channels_last: bool) -> list:
    return [batch, *spatial, channel] if channels_last else [batch, channel, *spatial]


def _parts(at: Sequence, channels_last: bool) -> tuple:
    """The inverse of `_arrange`."""
    return (at[0], at[-1], at[1:-1]) if channels_last else (at[0], at[1], at[2:])


def _padded(x: Tensor, before: list[int], after: list[int], value: Value, channels_last: bool, name: str) -> Tensor:
    if not any(before + after):
        return x
    low, high = _arrange(0, 0, before, channels_last), _arrange(0, 0, after, channels_last)
    return pad(x, low, high, value, name=f"{name}_pad")


def conv(
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    groups: int = 1,
    channels_last: bool = False,
    dtype: DType | None = None,
    name: str = "conv",
) -> Tensor:
    """NCHW with OIHW weights, or with `channels_last` NHWC with HWIO weights. Transpose weights of other layouts."""
    extents, taps = _spatial(x, len(windows), channels_last), tuple(window.size for window in windows)
    _spatial(weight, len(windows), channels_last)
    batch, channels, _ = _parts(x.shape, channels_last)
    filters, depth = weight.shape[:-3:-1] if channels_last else weight.shape[:2]
    if taps != (weight.shape[:-2] if channels_last else weight.shape[2:]):
        raise ValueError(f"weights of shape {weight.shape} do not hold a kernel of {taps}")
    if groups < 1 or depth * groups != channels or filters % groups:
        raise ValueError(
            f"the input has {channels} channels, but weights of shape {weight.shape} in {groups} "
            f"group{'s' * (groups != 1)} take {depth * groups} and give {filters}"
        )
    padded = _padded(x, [w.before for w in windows], [w.after for w in windows], 0, channels_last, name)
    c, offsets = tensor.axis("rc", depth), [tensor.axis(f"r{dim}", size) for dim, size in enumerate(taps)]

    def element(*at: Expr) -> Expr:
        n, f, place = _parts(at, channels_last)
        source = [i * w.stride + r * w.dilation for i, r, w in zip(place, offsets, windows)]
        value = padded[_arrange(n, f // (filters // groups) * depth + c, source, channels_last)]
        tap = weight[(*offsets, c, f) if channels_last else (f, c, *offsets)]
        return tensor.reduce("sum", product(value, tap, dtype), [*offsets, c] if channels_last else [c, *offsets])

    sizes = [window.positions(extent) for window, extent in zip(windows, extents)]
    return compute(_arrange(batch, filters, sizes, channels_last), element, name)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    groups: int = 1,
    dtype: DType | None = None,
    name: str = "conv_transpose",
) -> Tensor:
    """NCHW with IOHW weights. Padding crops the result; for output padding, subtract it from `after`."""
    extents = _spatial(x, len(windows), False)
    if _spatial(weight, len(windows), False) != tuple(window.size for window in windows):
        raise ValueError(f"weights of shape {weight.shape} do not hold a kernel of {[w.size for w in windows]}")
    channels, width = weight.shape[:2]
    if groups < 1 or channels != x.shape[1] or channels % groups:
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights have {channels}, in {groups} groups")
    sizes = [(extent - 1) * w.stride + w.span - w.before - w.after for w, extent in zip(windows, extents)]
    if any(falls_short(size, 0) for size in sizes):
        raise ValueError("the padding is larger than the result")
    c = tensor.axis("rc", channels // groups)
    # Undilated, only every stride-th tap meets an input, so only those are visited.
    steps = [w.stride if w.dilation == 1 else 1 for w in windows]
    offsets = [tensor.axis(f"r{dim}", -(-w.size // step)) for dim, (w, step) in enumerate(zip(windows, steps))]

    def element(n: Expr, f: Expr, *place: Expr) -> Expr:
        taps = [(i + w.before) % step + r * step for i, r, w, step in zip(place, offsets, windows, steps)]
        source, meets = [], []
        for i, r, tap, w, extent in zip(place, offsets, taps, windows, extents):
            gap = i + w.before - tap * w.dilation
            source.append((i + w.before) // w.stride - r if w.dilation == 1 else gap // w.stride)
            meets += [source[-1] >= 0, source[-1] < extent]
            meets += [] if w.dilation == 1 else [arith.equal(gap % w.stride, 0)]
        channel = f // width * c.extent + c
        real = arith.all_of(*[tap < w.size for tap, w in zip(taps, windows)])
        # A tap past the kernel's end masks the input too, since a NaN there would survive a weight of zero.
        value = arith.select(arith.all_of(*meets) & real, x[(n, channel, *source)], 0)
        factor = arith.select(real, weight[(channel, f % width, *taps)], 0)
        return tensor.reduce("sum", product(value, factor, dtype), [c, *offsets])

    # Only in whole strides do the outputs that share their taps make a matrix product.
    whole = [size if isinstance(size, Size) else size + -size % step for size, step in zip(sizes, steps)]
    result = compute((x.shape[0], width * groups, *whole), element, name)
    return result if whole == sizes else compute((*result.shape[:2], *sizes), lambda *at: result[at], name)


def pool(
    op: str,
    x: Tensor,
    windows: Sequence[Window],
    ceil_mode: bool = False,
    count_padding: bool = False,
    channels_last: bool = False,
    name: str = "pool",
) -> Tensor:
    """`op` is max, sum or avg."""
    extents = _spatial(x, len(windows), channels_last)
    sizes = [window.positions(extent, ceil_mode) for window, extent in zip(windows, extents)]
    # A window may be far larger than the image. Taps past its end are never inside.
    met = [replace(w, size=min(w.size, max(-(-most(w.before + e) // w.dilation), 1))) for w, e in zip(windows, extents)]
    after = [maximum((n - 1) * w.stride + w.span - w.before - e, 0) for n, w, e in zip(sizes, met, extents)]
    nothing = arith.lowest(x.dtype) if op == "max" else 0
    padded = _padded(x, [w.before for w in windows], after, nothing, channels_last, name)
    offsets = [tensor.axis(f"r{dim}", window.size) for dim, window in enumerate(met)]

    def element(*at: Expr) -> Expr:
        n, c, place = _parts(at, channels_last)
        source = [i * w.stride + r * w.dilation for i, r, w in zip(place, offsets, windows)]
        value = padded[_arrange(n, c, source, channels_last)]
        if op != "avg":
            return tensor.reduce(op, value, offsets)
        counts = [_taps_counted(i, w, extent, count_padding) for i, w, extent in zip(place, windows, extents)]
        return _average(value, offsets, prod(counts, start=arith.lift(1)))

    return compute(_arrange(x.shape[0], x.shape[-1 if channels_last else 1], sizes, channels_last), element, name)


def _taps_counted(i: Expr, window: Window, extent: int, count_padding: bool) -> Expr:
    low, high = (-window.before, extent + window.after) if count_padding else (0, extent)
    start = i * window.stride - window.before
    first = arith.maximum((low - start + window.dilation - 1) // window.dilation, 0)
    end = arith.minimum((high - start + window.dilation - 1) // window.dilation, window.size)
    return arith.maximum(end - first, 1)


def _average(value: Expr, axes: Sequence, count: Expr) -> Expr:
    wide = value.dtype.working
    return arith.cast(tensor.reduce("sum", arith.cast(value, wide), axes) / arith.cast(count, wide), value.dtype)


def adaptive_pool(op: str, x: Tensor, sizes: Sequence[int], channels_last: bool = False, name: str = "pool") -> Tensor:
    """The max or avg over windows that divide each spatial dimension into `sizes` parts."""
    extents = _spatial(x, len(sizes), channels_last)
    if any(falls_short(size, 1) for size in (*sizes, *extents)):
        raise ValueError(f"sizes {extents} cannot be pooled to {tuple(sizes)}")
    # A part starts at most (size - gcd) / size into an element, so one more than the quotient's ceiling is enough.
    offsets = [tensor.axis("r", e // n if e % n == 0 else minimum(e // n + 2, e)) for e, n in zip(extents, sizes)]

    def element(*at: Expr) -> Expr:
        n, c, place = _parts(at, channels_last)
        starts = [i * extent // size for i, extent, size in zip(place, extents, sizes)]
        lengths = [((i + 1) * e + size - 1) // size - start for i, e, size, start in zip(place, extents, sizes, starts)]
        source = [arith.minimum(start + r, extent - 1) for start, r, extent in zip(starts, offsets, extents)]
        inside = arith.all_of(*[r < length for r, length in zip(offsets, lengths)])
        value = x[_arrange(n, c, source, channels_last)]
        if op == "max":
            return tensor.reduce("max", value, offsets, inside)
        return _average(arith.select(inside, value, 0), offsets, prod(lengths, start=arith.lift(1)))

    return compute(_arrange(x.shape[0], x.shape[-1 if channels_last else 1], sizes, channels_last), element, name)


def softmax(x: Tensor, axes: Sequence[int] = (-1,), name: str = "softmax") -> Tensor:
    wide = cast(x, x.dtype.working, f"{name}_wide")
    top = reduce("max", wide, axes, True, f"{name}_max")
    raised = elementwise(lambda value, most: arith.apply("exp", value - most), wide, top, name=f"{name}_exp")
    total = reduce("sum", raised, axes, True, f"{name}_sum")
    return elementwise(lambda value, whole: arith.cast(value / whole, x.dtype), raised, total, name=name)


def exponentials(x: Tensor, axes: Sequence[int], name: str) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its maximum, the exponential of that, and their sum, each rounded to the type of `x`."""
    shifted = elementwise(arith.sub, x, reduce("max", x, axes, True, f"{name}_max"), name=f"{name}_shifted")
    raised = elementwise(lambda value: arith.apply("exp", value), shifted, name=f"{name}_exp")
    return shifted, raised, reduce("sum", raised, axes, True, f"{name}_sum")


def log_softmax(x: Tensor, axes: Sequence[int] = (-1,), name: str = "log_softmax") -> Tensor:
    shifted, _, total = exponentials(cast(x, x.dtype.working, name), axes, name)
    return elementwise(lambda value, whole: arith.cast(value - whole, x.dtype), shifted, log(total), name=name)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float, name: str = "norm") -> Tensor:
    """(x − mean) / sqrt(variance + epsilon) over `axes`, in the working type: scale it, then cast it back."""
    centre, variance = moments(x, axes, name)
    scale = elementwise(lambda v: 1 / arith.apply("sqrt", v + epsilon), variance, name=f"{name}_scale")
    return elementwise(lambda v, m, s: (arith.cast(v, m.dtype) - m) * s, x, centre, scale, name=name)
