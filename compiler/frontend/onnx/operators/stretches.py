"""What Resize does to each axis, and where in the input each element of its result lies."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from compiler.frontend.onnx.node import Node, Unsupported
from compiler.ir import arith, sizes
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, expression, least, maximum, most
from compiler.ir.tensor import Tensor
from compiler.ops.shape import normal_axes

_DENOMINATOR = 1 << 16
_MOST_COMPARED = 1 << 24


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. `start` and `end` are the region of interest, as fractions."""

    axis: int
    before: int
    after: int
    factor: float | tuple[int, int]  # the scale; where it follows run-time sizes, as one over another
    start: float = 0.0
    end: float = 1.0

    @property
    def scale(self) -> float:
        return self.factor[0] / self.factor[1] if isinstance(self.factor, tuple) else self.factor

    @property
    def ratio(self) -> tuple[int, int]:
        if isinstance(self.factor, tuple):
            return self.factor
        return Fraction(self.factor).limit_denominator(_DENOMINATOR).as_integer_ratio()

    @property
    def varies(self) -> bool:
        return isinstance(self.before, Size) or isinstance(self.after, Size) or isinstance(self.factor, tuple)


def mapping(node: Node) -> str:
    return node["coordinate_transformation_mode"] or "asymmetric"


def stretches(node: Node, x: Tensor) -> list[Stretch]:
    axes = normal_axes(node["axes"], len(x.shape))
    extents = [x.shape[axis] for axis in axes]
    if wanted := node.ints("sizes"):
        pairs = list(zip(wanted, extents, strict=True))
        if (policy := node["keep_aspect_ratio_policy"] or "stretch") != "stretch":
            pairs = [_extreme(pairs, {"not_larger": False, "not_smaller": True}[policy])] * len(axes)
            wanted = [(2 * top * n + below) // (2 * maximum(below, 1)) for (top, below), n in zip(pairs, extents)]
        factors = [_factor(*pair) for pair in pairs]
    elif (given := node.known("scales")) is not None and given.size == len(axes):
        factors = list(map(float, given.flat))
        wanted = [_scaled(extent, float(scale)) for scale, extent in zip(given.flat, extents)]
    else:
        raise ValueError(f"it needs `scales` or `sizes` for {len(axes)} axes")
    region = node.known("roi") if mapping(node) == "tf_crop_and_resize" else None
    bounds = [] if region is None or not region.size else region.reshape(2, len(axes)).tolist()
    return [Stretch(*row) for row in zip(axes, extents, wanted, factors, *bounds)]


def _factor(after: int, before: int) -> float | tuple[int, int]:
    top, below = most(after), max(most(before), 1)
    is_constant = after * below == before * top or not (isinstance(after, Size) or isinstance(before, Size))
    return top / below if is_constant else (maximum(after, 1), maximum(before, 1))


def _extreme(ratios: list[tuple[int, int]], largest: bool) -> tuple[int, int]:
    top, below = ratios[0]
    for other_top, other_below in ratios[1:]:
        keeps = expression((top * other_below - other_top * below) * (1 if largest else -1)) >= 0
        top = sizes.of(arith.select(keeps, expression(top), expression(other_top)))
        below = sizes.of(arith.select(keeps, expression(below), expression(other_below)))
    return top, below


def _scaled(extent: int, scale: float) -> int:
    """In float32, as runtimes do it: 0.7 is stored as a little less, but 10 elements still become 7."""
    if isinstance(extent, Size) and scale > 0:
        every = np.arange(least(extent), min(most(extent), least(extent) + _MOST_COMPARED) + 1)
        rounded = np.floor(np.float32(scale) * every.astype(np.float32))
        for fraction in (Fraction(scale).limit_denominator(1 << 10), Fraction(scale)):
            if scale == 1 or np.array_equal(every * fraction.numerator // fraction.denominator, rounded):
                return extent * fraction.numerator // fraction.denominator
    return math.floor(np.float32(scale) * np.float32(int(extent)))


def places(node: Node, s: Stretch) -> np.ndarray | None:
    """For each element that the result may have. None if they move with run-time sizes."""
    is_moved = mapping(node) in ("align_corners", "half_pixel_symmetric", "tf_crop_and_resize")
    is_moved |= mapping(node) == "pytorch_half_pixel" and least(s.after) <= 1
    if s.varies and (is_moved or isinstance(s.factor, tuple)):
        return None
    out = np.arange(most(s.after), dtype=np.float64)
    match mapping(node):
        case "asymmetric":
            return out / s.scale
        case "align_corners":
            return out * (s.before - 1) / max(s.after - 1, 1)
        case "pytorch_half_pixel" if s.after == 1:
            return out
        case "half_pixel" | "pytorch_half_pixel":
            return (out + 0.5) / s.scale - 0.5
        case "half_pixel_symmetric":
            return (out + 0.5) / s.scale - 0.5 + (s.before - s.after / s.scale) / 2
        case "tf_half_pixel_for_nn":
            return (out + 0.5) / s.scale if s.scale != 1 else out
        case "tf_crop_and_resize":
            fraction = out / (s.after - 1) if s.after > 1 else out + 0.5
            return (s.start + fraction * (s.end - s.start)) * (s.before - 1)
        case other:
            raise Unsupported(f"it maps coordinates by {other!r}")


def place(node: Node, s: Stretch, out: Expr) -> tuple[Expr, Expr]:
    """One of `places` at run time, as a whole number over a positive one, so that no rounding decides a tie."""
    top, below, before, after = map(expression, (*s.ratio, s.before, s.after))
    centre, gaps = (2 * out + 1) * below, arith.maximum(after - 1, 1)
    match mapping(node):
        case "asymmetric":
            return out * below, top
        case "align_corners":
            return out * (before - 1), gaps
        case "pytorch_half_pixel":
            return arith.select(after > 1, centre - top, 0), 2 * top
        case "half_pixel":
            return centre - top, 2 * top
        case "half_pixel_symmetric":
            return centre - top + before * top - after * below, 2 * top
        case "tf_half_pixel_for_nn":
            return arith.select(arith.equal(top, below), centre - below, centre), 2 * top
        case "tf_crop_and_resize":
            start, end = (Fraction(bound).limit_denominator(_DENOMINATOR) for bound in (s.start, s.end))
            whole, halves = math.lcm(start.denominator, end.denominator), arith.select(after > 1, 2 * out, 1)
            return (2 * gaps * int(start * whole) + halves * int((end - start) * whole)) * (
                before - 1
            ), 2 * gaps * whole
        case other:
            raise Unsupported(f"it maps coordinates by {other!r}")
