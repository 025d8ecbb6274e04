"""Recognises indices that only count. Exporters write an assignment to a slice as a scatter with a grid of them."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from compiler.ir import arith, index, sizes, tensor
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Expr, Op, Read, Reduce
from compiler.ir.rewrite import nodes, substitute, transform
from compiler.ir.tensor import Tensor
from compiler.ops.scatter import Run


class _Irregular(Exception):
    """The indices depend on data, or do not rise evenly."""


def runs_of(indices: Tensor, extents: Sequence[int]) -> list[Run] | None:
    """A run for each coordinate of the last axis, if each counts along another axis of its own or stays."""
    axes = [tensor.axis("i", extent) for extent in indices.shape[:-1]]
    at, runs = [index.as_index(0) if a.extent == 1 else a for a in axes], []
    for coordinate, extent in enumerate(extents):
        try:
            value = arith.cast(_inlined(indices, (*at, index.as_index(coordinate))), INDEX)
        except (_Irregular, RecursionError):
            return None
        along = next((n for n, a in enumerate(axes) if a in value.vars), None)
        step = 1 if along is None else index.stride(value, axes[along]) or 0
        first = value if along is None else value - axes[along] * step
        if step < 1 or not sizes.is_formula(first):
            return None
        start = sizes.of(first)
        if along is None and sizes.most(start) < 0:
            start += extent
        elif sizes.least(start) < 0:
            return None
        runs.append(Run(start, step, along))
    used = sorted(run.axis for run in runs if run.axis is not None)
    return runs if used == [n for n, a in enumerate(axes) if a.extent != 1] else None


def _inlined(root: Tensor, place: tuple[Expr, ...]) -> Expr:
    @cache
    def element(x: Tensor, at: tuple[Expr, ...]) -> Expr:
        if x.data is not None:
            return _progression(x, x.data, at)
        if x.body is None or any(isinstance(node, Reduce) for node in nodes(x.body)):
            raise _Irregular
        return transform(substitute(x.body, dict(zip(x.axes, at))), change)

    def change(node: Expr) -> Expr:
        if isinstance(node, Read) and not node.tensor.sizes:
            return element(node.tensor, node.args)
        if isinstance(node, Op) and node.op in ("add", "sub", "mul") and node.dtype.is_integer:
            value = arith.apply(node.op, *[arith.cast(arg, INDEX) for arg in node.args])
            return arith.cast(value, node.dtype) if arith.holds(node.dtype, value) else node
        return node

    return element(root, place)


def _progression(x: Tensor, data: np.ndarray, at: Sequence[Expr]) -> Expr:
    """An element of a constant, as a formula in those of its indices that vary."""
    if not x.dtype.is_integer or any(i.lo == i.hi and not 0 <= i.lo < n for i, n in zip(at, data.shape)) or not x.size:
        raise _Irregular
    part = np.asarray(data[tuple(i.lo if i.lo == i.hi else slice(None) for i in at)], np.int64)
    first = int(part.flat[0])
    steps = [int(part.take(min(1, n - 1), dim).flat[0]) - first for dim, n in enumerate(part.shape)]
    if any((np.diff(part, axis=dim) != step).any() for dim, step in enumerate(steps)):
        raise _Irregular
    return arith.cast(index.linear(zip([i for i in at if i.lo != i.hi], steps), first), x.dtype)
