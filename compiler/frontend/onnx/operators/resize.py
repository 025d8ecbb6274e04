"""Resize and Upsample: one axis at a time, through tables of sources and weights.

The tables are constants. Where they would change with run-time sizes, each run computes them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.frontend.onnx.node import Node, TooLarge, converts
from compiler.frontend.onnx.operators.stretches import Stretch, mapping, place, places, stretches
from compiler.ir import arith, tensor
from compiler.ir.dtype import FLOAT32, INDEX, DType
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, expression, falls_short, least, maximum, most
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import cast, elementwise
from compiler.ops.reduce import reduce
from compiler.ops.shape import is_empty

MAX_TABLE = 1 << 24
UNROLLED_TAPS = 4
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
ROUNDED_QUOTIENTS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "round_prefer_floor": lambda top, below: (2 * top + below - 1) // (2 * below),
    "round_prefer_ceil": lambda top, below: (2 * top + below) // (2 * below),
    "floor": lambda top, below: top // below,
    "ceil": lambda top, below: (top + below - 1) // below,
}


@converts("Resize", "Upsample", limits="`scales`, `sizes` and `roi` must not depend on the data")
def resize(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    is_nearest = node["mode"] == "nearest"
    result = x if is_nearest else cast(x, x.dtype.working if x.dtype.is_float else FLOAT32, node.name)
    outside = []
    for s in stretches(node, x):
        if s.varies and s.before == s.after and s.factor == 1 and (s.start, s.end) == (0, 1):
            continue
        if max(most(s.before), most(s.after)) > MAX_TABLE:
            raise TooLarge(f"it resizes an axis of over {MAX_TABLE:,} elements")
        if (
            falls_short(s.after, 0)
            or (least(s.after) and is_empty(s.before))
            or not (isinstance(s.factor, tuple) or s.scale >= 0)
        ):
            raise ValueError(f"{s.before} elements cannot be resized to {s.after}")
        table = places(node, s)
        if mapping(node) == "tf_crop_and_resize":
            outside += _outside(node, s, table, len(x.shape))
        if table is None or s.varies or not np.array_equal(table, np.arange(s.before)):
            result = (_nearest if is_nearest else _interpolated)(node, result, s, table)
    for flags in outside:
        filler = arith.const(node["extrapolation_value"], result.dtype)
        result = elementwise(lambda f, v, c=filler: arith.select(f, c, v), flags, result, name=node.name)
    if result.dtype.is_float and not x.dtype.is_float:
        result = elementwise(lambda v: arith.clamp(arith.apply("round", v), *x.dtype.limits), result, name=node.name)
    return cast(result, x.dtype, node.name)


def _outside(node: Node, s: Stretch, table: np.ndarray | None, rank: int) -> list[Tensor]:
    """Flags for the elements that lie outside the input, if any may."""
    ones = [1] * (rank - s.axis - 1)
    if table is not None:
        mask = (table < 0) | (table > s.before - 1)
        return [node.constant(mask.reshape(-1, *ones))] if mask.any() else []

    def is_outside(out: Expr, *_: Expr) -> Expr:
        top, below = place(node, s, out)
        return (top < 0) | (top > below * (s.before - 1))

    return [compute([s.after, *ones], is_outside, node.name)]


def _nearest(node: Node, x: Tensor, s: Stretch, table: np.ndarray | None) -> Tensor:
    shape = along(x.shape, s.axis, s.after)
    if table is None:
        sources = compute([s.after], lambda out: _nearest_source(node, s, out), node.name)
    else:
        rounding = ROUNDINGS[node["nearest_mode"] or ("ceil" if s.scale < 1 else "floor")]
        # Rounding error, ours or that of a scale stored in float32, must not decide which way a tie goes.
        known = rounding(table.round(9).astype(np.float32)).clip(0, max(most(s.before) - 1, 0)).astype(np.int32)
        factor = max(len(table) // max(most(s.before), 1), 1)
        if np.array_equal(known, np.arange(len(table)) // factor) and most(s.after - factor * s.before) <= 0:
            return compute(shape, lambda *at: x[along(at, s.axis, at[s.axis] // factor)], node.name)
        sources = node.constant(known)
    return compute(shape, lambda *at: x[along(at, s.axis, _inside(sources[at[s.axis]], s))], node.name)


def _nearest_source(node: Node, s: Stretch, out: Expr) -> Expr:
    top, below = place(node, s, out)
    if node["nearest_mode"]:
        return ROUNDED_QUOTIENTS[node["nearest_mode"]](top, below)
    shrinks = expression(s.ratio[0] - s.ratio[1]) < 0
    return arith.select(shrinks, ROUNDED_QUOTIENTS["ceil"](top, below), top // below)


def _interpolated(node: Node, x: Tensor, s: Stretch, table: np.ndarray | None) -> Tensor:
    if node["mode"] not in ("linear", "bilinear", "cubic"):
        raise ValueError(f"{node['mode']!r} is not a mode")
    if table is None or (s.varies and node["exclude_outside"]):
        first, factors = _computed_taps(node, s, x.dtype)
    else:
        sources, weights = _taps(node, s, table)
        first, factors = node.constant(sources[:, 0], DType.INT32), node.constant(weights.T.copy(), x.dtype)
    tap = tensor.axis("tap", factors.shape[0])

    def element(*at: Expr) -> Expr:
        def term(k: Expr | int) -> Expr:
            return x[along(at, s.axis, _inside(first[at[s.axis]], s, k))] * factors[k, at[s.axis]]

        if isinstance(tap.extent, Size) or tap.extent > UNROLLED_TAPS:
            return tensor.reduce("sum", term(tap), [tap])
        return sum(map(term, range(1, tap.extent)), term(0))

    return compute(along(x.shape, s.axis, s.after), element, node.name)


def _cubics(gap: Any, a: float) -> tuple[Any, Any]:
    """The weights of a neighbour within one element, and within two."""
    return ((a + 2) * gap - (a + 3)) * (gap * gap) + 1, a * (((gap - 5) * gap + 8) * gap - 4)


def _taps(node: Node, s: Stretch, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each output element, a run of neighbours and their weights."""
    squeeze = min(s.scale, 1.0) if node["antialias"] and s.after else 1.0
    reach = math.ceil((2 if node["mode"] == "cubic" else 1) / squeeze)
    _require_room(2 * reach * len(table))
    sources = np.floor(table)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(sources - table[:, None]) * squeeze
    if node["mode"] == "cubic":
        weights = np.select([gap <= 1, gap < 2], _cubics(gap, node["cubic_coeff_a"]))
    else:
        weights = np.maximum(1 - gap, 0)
    if node["exclude_outside"]:
        weights = weights * ((sources >= 0) & (sources < s.before))
    totals = weights.sum(axis=1, keepdims=True)
    return sources.clip(-MAX_TABLE * 4, MAX_TABLE * 4), weights / np.where(totals == 0, 1, totals)


def _computed_taps(node: Node, s: Stretch, dtype: DType) -> tuple[Tensor, Tensor]:
    """As `_taps`: the first neighbours, and the weights with a row for each tap."""
    support, (grown, shrunk) = 2 if node["mode"] == "cubic" else 1, s.ratio if node["antialias"] else (1, 1)
    reach = maximum((support * shrunk + grown - 1) // grown, support)
    _require_room(2 * most(reach) * most(s.after))
    squeeze = arith.minimum(arith.cast(grown, dtype) / arith.cast(shrunk, dtype), 1) if node["antialias"] else 1

    def start(out: Expr) -> Expr:
        top, below = place(node, s, out)
        return top // below + 1 - reach

    def weight(tap: Expr, out: Expr) -> Expr:
        (top, below), source = place(node, s, out), start(out) + tap
        fraction = arith.cast(top % below, dtype) / arith.cast(below, dtype)
        gap = arith.apply("abs", arith.cast(tap + 1 - reach, dtype) - fraction) * squeeze
        value = arith.maximum(1 - gap, 0)
        if node["mode"] == "cubic":
            near, far = _cubics(gap, node["cubic_coeff_a"])
            value = arith.select(gap <= 1, near, arith.select(gap < 2, far, 0))
        return arith.select((source >= 0) & (source < s.before), value, 0) if node["exclude_outside"] else value

    weights = compute([2 * reach, s.after], weight, node.name)
    if node["antialias"] or node["exclude_outside"]:
        totals = reduce("sum", weights, [0], True, node.name)
        weights = elementwise(lambda w, t: w / arith.select(arith.equal(t, 0), 1, t), weights, totals, name=node.name)
    return compute([s.after], start, node.name), weights


def _require_room(elements: int) -> None:
    if elements > MAX_TABLE:
        raise TooLarge(f"its table of weights would have over {MAX_TABLE:,} elements")


def _inside(source: Expr, s: Stretch, offset: Expr | int = 0) -> Expr:
    return arith.clamp(arith.cast(source, INDEX) + offset, 0, s.before - 1)
