"""Reading an image between its pixels, at places that are data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from compiler.ir import arith, sizes, tensor
from compiler.ir.arith import apply, select
from compiler.ir.dtype import INDEX, INT32, DType
from compiler.ir.expr import TRUE, Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.shape import is_empty, safe_index

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
PADDINGS = ("zeros", "border", "reflection")
_UNROLLED_TAPS = 16
_FAR = float(1 << 24)  # places are clamped to this, so that any converts to an index
_CUBIC = -0.75  # Keys' parameter
_SPARE_SAMPLES = 6


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool, name: str) -> Tensor:
    """`x` is (N, C, ...). The last axis of `grid` holds a place from -1 to 1 for each of its others, last first."""
    extents = x.shape[2:]
    if mode not in TAPS or padding not in PADDINGS:
        raise ValueError(f"{mode!r} and {padding!r} are not a mode and a padding")
    if len(grid.shape) != len(x.shape) or grid.shape[-1] != len(extents) or not sizes.agree(grid.shape[0], x.shape[0]):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit shape {list(x.shape)}")
    if any(map(is_empty, extents)):
        raise ValueError("there is nothing to sample")
    wide = DType.FLOAT64 if DType.FLOAT64 in (x.dtype, grid.dtype) else DType.FLOAT32

    def place(n: Expr, at: Sequence[Expr], dim: int) -> Expr:
        unit, extent = arith.cast(grid[n, *at, len(extents) - 1 - dim], wide) + 1, extents[dim]
        return arith.clamp(unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2, -_FAR, _FAR)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def term(offsets: Sequence[Expr | int]) -> Expr:
            taps = [_tap(place(n, at, dim), offset, mode) for dim, offset in enumerate(offsets)]
            pixels = [_padded(pixel, extent, padding, align_corners) for (pixel, _), extent in zip(taps, extents)]
            value = x[n, c, *[pixel for pixel, _ in pixels]]
            if mode != "nearest":
                value = arith.cast(value, wide) * prod(weight for _, weight in taps)
            return select(arith.all_of(*[inside for _, inside in pixels]), value, 0)

        if TAPS[mode] ** len(extents) > _UNROLLED_TAPS:
            axes = [tensor.axis("tap", TAPS[mode]) for _ in extents]
            return arith.cast(tensor.reduce("sum", term(axes), axes), x.dtype)
        first, *rest = map(term, product(range(TAPS[mode]), repeat=len(extents)))
        return arith.cast(sum(rest, first), x.dtype)

    return compute((*x.shape[:2], *grid.shape[1:-1]), element, name)


def _tap(place: Expr, offset: Expr | int, mode: str) -> tuple[Expr, Expr]:
    """One of the pixels around a place, and its weight."""
    low = apply("round" if mode == "nearest" else "floor", place)
    step = offset - (mode == "cubic")
    gap = apply("abs", place - low - arith.cast(step, place.dtype))
    weight = 1 - gap
    if mode == "cubic":
        near, far = (_CUBIC + 2, -_CUBIC - 3, 0, 1), (_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
        is_near = (arith.lift(step) >= 0) & (arith.lift(step) <= 1)
        weight = select(is_near, arith.polynomial(near, gap), arith.polynomial(far, gap))
    return arith.cast(arith.cast(low, INT32), INDEX) + step, weight


def _padded(pixel: Expr, extent: int, padding: str, align_corners: bool) -> tuple[Expr, Expr]:
    """The pixel that stands for one which may lie outside, and whether any does."""
    inside = (pixel >= 0) & (pixel < extent) if padding == "zeros" else TRUE
    if padding == "reflection":
        period = sizes.maximum(2 * extent - 2, 1) if align_corners else 2 * extent
        pixel = arith.minimum(pixel % period, period - (not align_corners) - pixel % period)
    return safe_index(pixel, extent, "clip"), inside


@dataclass(frozen=True)
class Bins:
    """How regions are cut up. With `samples` of 0, a bin has about one for each pixel along an axis."""

    height: int
    width: int
    samples: int
    scale: float
    half_pixel: bool


@dataclass(frozen=True)
class _Taps:
    """Along one axis, by region, bin, sample and side. A pixel of -1 is a sample outside the image, which reads 0."""

    pixels: Tensor
    weights: Tensor
    counts: Tensor  # of each region's samples in a bin, as a float


def roi_align(x: Tensor, regions: Tensor, images: Tensor, op: str, bins: Bins, name: str) -> Tensor:
    """The "avg" of each bin's bilinear samples, or the "max" of their weighted corners, as ONNX defines that."""
    if len(x.shape) != 4 or len(images.shape) != 1 or not sizes.all_agree(regions.shape, (images.shape[0], 4)):
        raise ValueError("it needs images of (N, C, H, W), regions of (R, 4) and R indices")
    is_void = 0 in x.shape or any(map(is_empty, x.shape[2:]))
    if op not in ("avg", "max") or min(bins.height, bins.width) < 1 or bins.samples < 0 or is_void:
        raise ValueError("its mode must be avg or max, and its images and results must not be empty")
    wide = x.dtype.working
    rows = _taps(regions, 1, x.shape[2], bins.height, bins, wide, f"{name}_rows")
    columns = _taps(regions, 0, x.shape[3], bins.width, bins, wide, f"{name}_columns")
    down, across = (tensor.axis("sample", taps.pixels.shape[2]) for taps in (rows, columns))

    def element(r: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        def corner(lower: int, right: int) -> Expr:
            row, column = rows.pixels[r, i, down, lower], columns.pixels[r, j, across, right]
            at = zip((images[r], row, column), (x.shape[0], *x.shape[2:]))
            image, *place = (safe_index(index, extent, "clip") for index, extent in at)
            weight = rows.weights[r, i, down, lower] * columns.weights[r, j, across, right]
            return select((row >= 0) & (column >= 0), weight * arith.cast(x[image, c, *place], wide), 0)

        a, b, d, e = (corner(*sides) for sides in product((0, 1), repeat=2))
        high, broad = rows.counts[r], columns.counts[r]
        taken = TRUE if bins.samples else (arith.cast(down, wide) < high) & (arith.cast(across, wide) < broad)
        if op == "avg":
            total = tensor.reduce("sum", a + b + d + e, [down, across], taken)
            return arith.cast(total / arith.maximum(high * broad, 1), x.dtype)
        top = tensor.reduce("max", arith.maximum(arith.maximum(a, b), arith.maximum(d, e)), [down, across], taken)
        return arith.cast(select((high > 0) & (broad > 0), top, 0), x.dtype)

    return compute((regions.shape[0], x.shape[1], bins.height, bins.width), element, name)


def _taps(regions: Tensor, column: int, extent: int, parts: int, bins: Bins, wide: DType, name: str) -> _Taps:
    def edge(r: Expr, which: int) -> Expr:
        return arith.cast(regions[r, which], wide) * bins.scale - 0.5 * bins.half_pixel

    def bin_size(r: Expr) -> Expr:
        length = edge(r, column + 2) - edge(r, column)
        return (length if bins.half_pixel else arith.maximum(length, 1)) / parts

    def count(r: Expr) -> Expr:
        needed = apply("ceil", bin_size(r))
        return arith.const(bins.samples, wide) if bins.samples else select(needed > 0, needed, 0)

    counts = compute(regions.shape[:1], count, name)
    # Samples lie about a pixel apart, so however large a region is, no more than these meet the image or border on it.
    room = sizes.most(extent) + _SPARE_SAMPLES
    samples = bins.samples or _most(counts, room)

    def place(r: Expr, part: Expr, sample: Expr) -> Expr:
        start, number = edge(r, column) + arith.cast(part, wide) * bin_size(r), arith.cast(sample, wide)
        if not bins.samples:
            before = apply("floor", (-1 - start) * counts[r] / bin_size(r)) - 1
            number += select(counts[r] > room, arith.clamp(before, 0, counts[r] - room), 0)
        return start + (number + 0.5) * bin_size(r) / counts[r]

    def table(entry: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
        def element(r: Expr, part: Expr, sample: Expr, side: Expr) -> Expr:
            exact = place(r, part, sample)
            return entry(arith.clamp(exact, 0, extent - 1), (exact >= -1) & (exact <= extent), side)

        return compute((regions.shape[0], parts, samples, 2), element, name)

    pixels = table(lambda at, inside, side: select(inside, arith.cast(at, INT32) + arith.cast(side, INT32), -1))
    weights = table(lambda at, _, side: select(side < 1, 1 - (at - apply("floor", at)), at - apply("floor", at)))
    return _Taps(pixels, weights, counts)


def _most(counts: Tensor, room: int) -> int:
    """The largest count, as a size, so that time follows the regions and not the image."""
    r = tensor.axis("region", counts.shape[0])
    largest = compute(
        (), lambda: tensor.reduce("max", arith.cast(arith.minimum(counts[r], room), INT32), [r]), counts.name
    )
    return sizes.counted(largest, room)
