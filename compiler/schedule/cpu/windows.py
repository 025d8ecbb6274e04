"""Finds the sliding windows in an operand, so that it can be copied once with its padding, and never as im2col."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd

from compiler.ir import arith, rewrite
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import INDEX
from compiler.ir.expr import ZERO, Expr, Linear, Var
from compiler.ir.index import as_index, flatten, linear, stride, volume
from compiler.ir.kernel import Kernel, Write
from compiler.schedule.stages import ceil_div


@dataclass(frozen=True)
class Window:
    """The operand depends on `position` and `tap` only through `stride * position + dilation * tap`, named `source`."""

    position: Var
    tap: Var
    stride: int
    dilation: int
    source: Var

    @property
    def index(self) -> Expr:
        return self.position * self.stride + self.tap * self.dilation


def _window(value: Expr, position: Var, tap: Var) -> Window | None:
    ratios = set()
    for node in rewrite.nodes(value):
        if position in node.args or tap in node.args:
            weights = dict(node.terms) if isinstance(node, Linear) else {}
            step, gap = weights.get(position, 0), weights.get(tap, 0)
            if step * gap <= 0:
                return None
            ratios.add((abs(step) // gcd(step, gap), abs(gap) // gcd(step, gap)))
    if len(ratios) != 1:
        return None
    ((step, gap),) = ratios
    extent = step * (position.extent - 1) + gap * (tap.extent - 1) + 1
    # Overlapping windows with one unit step leave no holes, so the copy reads nothing that the operand would not.
    if min(step, gap) > 1 or extent >= position.extent * tap.extent:
        return None
    return Window(position, tap, step, gap, Var(f"{position.name}{tap.name}", extent))


def _in_source(value: Expr, window: Window) -> Expr:
    def change(node: Expr) -> Expr:
        if not isinstance(node, Linear) or window.position not in node.args:
            return node
        others = [term for term in node.terms if term[0] not in (window.position, window.tap)]
        return linear([*others, (window.source, dict(node.terms)[window.position] // window.stride)], node.offset)

    return rewrite.transform(value, change)


@lru_cache(maxsize=256)
def find_windows(value: Expr, positions: tuple[Var, ...], taps: tuple[Var, ...]) -> tuple[Expr, tuple[Window, ...]]:
    """The operand in terms of its windows' sources, and those windows."""
    found: list[Window] = []
    for position in positions:
        for tap in taps:
            if position in value.vars and tap in value.vars and (window := _window(value, position, tap)):
                value = _in_source(value, window)
                found.append(window)
    return value, tuple(found)


def memory_order(value: Expr, axes: Sequence[Var]) -> list[Var]:
    """The axes from outermost to innermost in the largest buffer that `value` reads."""
    largest = max(rewrite.loads(value), key=lambda load: load.buffer.size, default=None)
    return sorted(axes, key=lambda axis: -abs(stride(largest.index, axis) or 0) if largest is not None else 0)


def copying(name: str, axes: Sequence[Var], value: Expr) -> Kernel:
    """Fills a new buffer with `value`, row-major over `axes`. The buffer is constant if all that it reads is."""
    sources = tuple(rewrite.buffers_in(value))
    copy = Buffer(name, value.dtype, volume(axes), constant=all(source.constant for source in sources))
    write = Write(copy, flatten(axes, [axis.extent for axis in axes]), value)
    return Kernel(name, sources, (copy,), tuple(axes), (), (write,))


@lru_cache(maxsize=256)
def stage(
    name: str, whole: Kernel, value: Expr, positions: tuple[Var, ...], taps: tuple[Var, ...], vector: Var | None
) -> tuple[Kernel, Expr]:
    """A kernel that evaluates an operand of `whole` once at each distinct element, and the load that stands for it.

    The copy is contiguous along `vector`: a strided window is dealt out into one row for each remainder.
    """
    value, windows = find_windows(value, positions, taps)
    free = [var for var in rewrite.ordered(value.vars) if var.dtype is INDEX]
    places: dict[Var, Expr] = {axis: axis for axis in memory_order(value, free)}
    places.update({window.source: window.index for window in windows if window.source in places})
    for window in windows:
        if window.position is vector and window.source in places:
            del places[window.source]
            phase, step = Var("phase", window.stride), Var("step", ceil_div(window.source.extent, window.stride))
            source = step * window.stride + (phase if window.stride > 1 else ZERO)
            inside = source < window.source.extent
            value = arith.select(inside, rewrite.substitute(value, {window.source: source}), 0)
            places.update({phase: window.index % window.stride, step: window.index // window.stride})
    if vector in places:
        places[vector] = places.pop(vector)
    places = {axis: place for axis, place in places.items() if axis.extent > 1}
    kernel = copying(name, list(places), value)
    # A sum's masked steps are copied too, as zeros.
    limits = {axis: limit for axis, limit in whole.limits.items() if axis in whole.axes}
    for window in windows:
        last = rewrite.substitute(window.index, {window.position: whole.limit(window.position) - 1})
        limits[window.source] = rewrite.substitute(last, {window.tap: as_index(window.tap.extent - 1)}) + 1
    used = {axis: arith.maximum(n, 0) for axis, n in limits.items() if axis in places and n.lo < axis.extent}
    kernel = kernel if kernel.outputs[0].constant or not used else replace(kernel, limits=used)
    return kernel, kernel.outputs[0][flatten(list(places.values()), [axis.extent for axis in places])]
