"""Recognises windows that slide: an output axis and a reduction's axis that an operand sees only through their sum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from compiler.ir import arith
from compiler.ir.expr import Const, Expr, Linear, Op, Var
from compiler.ir.index import linear, parts, stride
from compiler.ir.rewrite import nodes

NO_TAP = Var("only", 1, uid=1)  # of a window that is one element wide


@dataclass(frozen=True)
class Slide:
    """The position is `stride * axis + dilation * tap`. The two steps have no common factor."""

    axis: Var
    tap: Var
    stride: int
    dilation: int

    @property
    def reach(self) -> Expr:
        return self.tap * self.dilation

    @property
    def position(self) -> Expr:
        return self.axis * self.stride + self.reach

    @property
    def overlaps(self) -> bool:
        """Whether some outputs share an element."""
        return self.stride < self.tap.extent and self.dilation < self.axis.extent


STILL = Slide(Var("still", 1, uid=1), NO_TAP, 1, 1)  # stands for the rows of a window that has no such axis


def weights_in(root: Expr) -> Iterator[dict[Expr, int]]:
    """The weights in every index of `root`. A variable that stands alone has a weight of 1."""
    if isinstance(root, Var):
        yield {root: 1}
    for node in nodes(root):
        if isinstance(node, Linear):
            yield dict(node.terms)
        else:
            for arg in node.args:
                if isinstance(arg, Var):
                    yield {arg: 1}


def slides(roots: Sequence[Expr], axes: Sequence[Var], taps: Sequence[Var]) -> list[Slide]:
    """The pairs of `axes` and `taps` along which all of `roots` slide, in the order of `axes`.

    Without padding, any two axes of one index would do. So the pairs with the smallest steps are taken first.
    """
    sums, found = [terms for root in roots for terms in weights_in(root)], list[Slide]()
    for axis in axes:
        for tap in taps:
            weights = [(terms.get(axis, 0), terms.get(tap, 0)) for terms in sums if axis in terms or tap in terms]
            ratios = {(abs(a) // gcd(a, b), abs(b) // gcd(a, b)) if a * b > 0 else None for a, b in weights}
            if len(ratios) == 1 and (ratio := ratios.pop()) is not None:
                found.append(Slide(axis, tap, *ratio))
    chosen: list[Slide] = []
    for slide in sorted(found, key=lambda slide: slide.stride + slide.dilation):
        if not any(slide.axis is other.axis or slide.tap is other.tap for other in chosen):
            chosen.append(slide)
    return [slide for slide in found if slide in chosen]


@dataclass(frozen=True)
class Dimension:
    """Of an image: `extent` elements that lie `pitch` apart, and start at position `before` of the slide."""

    slide: Slide
    before: int
    extent: int
    pitch: int

    @property
    def is_plain(self) -> bool:
        return self.slide.tap is NO_TAP and self.before == 0 and self.extent == self.slide.axis.extent


@dataclass(frozen=True)
class Image:
    """A strided array, whose first element is at `start`, with zeros around it."""

    start: int
    dimensions: tuple[Dimension, ...]


def image(index: Expr, mask: Expr, axes: Sequence[Var], taps: Sequence[Var]) -> Image | None:
    """What an access reads, with a dimension for each of `axes`. None unless it is windows over a padded array."""
    paired = {slide.axis: slide for slide in slides([index, mask], axes, taps)}
    if len(paired) < len(taps):
        return None
    conditions, dimensions = arith.conjuncts(mask), []
    for axis in axes:
        slide = paired.get(axis, Slide(axis, NO_TAP, 1, 1))
        low, high = 0, slide.position.hi + 1
        for condition in list(conditions):
            match condition:
                case Op("le", (Const(bound), position)) if position is slide.position:
                    low = max(low, int(bound))
                case Op("lt", (position, Const(bound))) if position is slide.position:
                    high = min(high, int(bound))
                case _:
                    continue
            conditions.remove(condition)
        dimensions.append(Dimension(slide, low, high - low, (stride(index, axis) or 0) // slide.stride))
    rest, start = parts(index - linear((each.slide.position - each.before, each.pitch) for each in dimensions))
    if conditions or rest or any(each.extent <= 0 or each.pitch <= 0 for each in dimensions):
        return None
    return Image(start, tuple(dimensions))
