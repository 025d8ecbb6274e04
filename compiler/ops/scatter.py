"""Scattering along one axis, written from the side of the result, so that no two threads write one element.

`places` says where along the axis each update goes, or -1 for nowhere. Outside the axis it has the data's extents,
or 1 where whole slices go to one place. Of several updates to one place, the last stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir import arith, tensor
from compiler.ir.dtype import INDEX, INT32, INT64
from compiler.ir.expr import ZERO, Expr
from compiler.ir.sizes import most
from compiler.ir.tensor import Tensor, compute, constant
from compiler.ops.along import along
from compiler.ops.elementwise import broadcast_index

REDUCTIONS = {"add": ("sum", "add"), "mul": ("prod", "mul"), "max": ("max", "max"), "min": ("min", "min")}


def scatter(data: Tensor, places: Tensor, updates: Tensor, axis: int, reduction: str, name: str) -> Tensor:
    """`reduction` is none, add, mul, max, min or mean. Every place is compared with every update's."""
    update = tensor.axis("update", updates.shape[axis])

    def lands(at: tuple[Expr, ...]) -> Expr:
        place = places[along(broadcast_index(places.shape, at), axis, update)]
        return arith.equal(place, arith.cast(at[axis], places.dtype))

    if reduction == "none":
        shape = along(places.shape, axis, data.shape[axis])
        number = arith.cast(update, INT32)
        last = compute(shape, lambda *at: tensor.reduce("max", number, [update], lands(at)), f"{name}_source")
        return _replace(data, last, updates, axis, name)
    if reduction != "mean" and reduction not in REDUCTIONS:
        raise ValueError(f"{reduction!r} is not a reduction")

    def element(*at: Expr) -> Expr:
        value = updates[along(at, axis, update)]
        if reduction != "mean":
            reducer, op = REDUCTIONS[reduction]
            return arith.apply(op, data[at], tensor.reduce(reducer, value, [update], lands(at)))
        wide = data.dtype.working if data.dtype.is_float else INT64
        total = arith.cast(data[at], wide) + tensor.reduce("sum", arith.cast(value, wide), [update], lands(at))
        count = tensor.reduce("sum", arith.const(1, wide), [update], lands(at)) + 1
        return arith.cast(total / count if wide.is_float else total // count, data.dtype)

    return compute(data.shape, element, name)


def scatter_known(data: Tensor, places: np.ndarray, updates: Tensor, axis: int, name: str) -> Tensor:
    """Without a reduction, for places that are known now: they are inverted into a table, in linear time."""
    extent = data.shape[axis]
    last = np.full(along(places.shape, axis, extent + 1), -1, np.int32)  # the extra place takes those of -1
    grid = np.indices(places.shape, sparse=True)
    np.maximum.at(last, along(grid, axis, places), grid[axis].astype(np.int32))
    return _replace(data, constant(last.take(range(extent), axis), f"{name}_source"), updates, axis, name)


@dataclass(frozen=True)
class Run:
    """The places along one axis of the data. They follow an axis of the updates; with None there is one."""

    start: int
    step: int
    axis: int | None


def scatter_runs(data: Tensor, runs: Sequence[Run], updates: Tensor, reduction: str, name: str) -> Tensor:
    """To a slice of the leading axes, in linear time. The updates end in the data's other axes."""
    if reduction != "none" and reduction not in REDUCTIONS:
        raise ValueError(f"{reduction!r} is not a reduction")

    def element(*at: Expr) -> Expr:
        source: list[Expr] = [ZERO] * (len(updates.shape) - len(data.shape) + len(runs))
        inside = []
        for i, extent, run in zip(at, data.shape, runs):
            count, offset = 1 if run.axis is None else updates.shape[run.axis], i - run.start
            inside += [offset >= 0, arith.equal(offset % run.step, 0)]
            inside += [offset < count * run.step] * (most(extent - run.start - count * run.step) > 0)
            if run.axis is not None:
                source[run.axis] = offset // run.step
        value = updates[(*source, *at[len(runs) :])]
        value = value if reduction == "none" else arith.apply(REDUCTIONS[reduction][1], data[at], value)
        return arith.select(arith.all_of(*inside), value, data[at])

    return compute(data.shape, element, name)


def _replace(data: Tensor, sources: Tensor, updates: Tensor, axis: int, name: str) -> Tensor:
    def element(*at: Expr) -> Expr:
        source = sources[broadcast_index(sources.shape, at)]
        safe = arith.clamp(arith.cast(source, INDEX), 0, updates.shape[axis] - 1)
        return arith.select(source >= 0, updates[along(at, axis, safe)], data[at])

    return compute(data.shape, element, name)
