"""Evaluates expressions at many points at once: every variable is an array, and the arrays broadcast."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np

from compiler.ir.choice import NONE, Choice, Terms
from compiler.ir.expr import FALSE, Const, Expr, Linear, Load, Op, Read, Reduce, Reducer, Var
from compiler.reference.choices import chosen
from compiler.reference.operations import operate

Points: TypeAlias = Mapping[Var, np.ndarray]
Fetch: TypeAlias = Callable[[Any, list[np.ndarray]], np.ndarray]

# Elements in one temporary array. Larger jobs are cut into pieces, which also keeps them in cache.
PIECE = 1 << 19
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def spread(points: Points, axes: Sequence[Var], extents: Mapping[Var, int] | None = None) -> dict[Var, np.ndarray]:
    """`points` and every value of `axes`, which become new leading dimensions. `extents` cuts some of them short."""
    rank, ends = rank_of(points) + len(axes), [(extents or {}).get(axis, axis.extent) for axis in axes]
    ranges = {axis: np.arange(ends[n]).reshape([ends[n]] + [1] * (rank - n - 1)) for n, axis in enumerate(axes)}
    return {**points, **ranges}


def rank_of(points: Points) -> int:
    return max((array.ndim for array in points.values()), default=0)


def shape_of(points: Points) -> tuple[int, ...]:
    return np.broadcast_shapes(*[array.shape for array in points.values()])


def pieces(points: Points, size: Callable[[Points], int]) -> Iterator[tuple[tuple[slice, ...], Points]]:
    """Halve `points` until `size` of each part is small. Yields each with its place in the whole."""
    shape = shape_of(points)
    pending = [tuple(slice(0, extent) for extent in shape)]
    while pending:
        box = pending.pop()
        part = {var: _cut(array, box) for var, array in points.items()}
        extents = [side.stop - side.start for side in box]
        if prod(extents) <= 1 or size(part) <= PIECE:
            yield box, part
            continue
        dim = extents.index(max(extents))
        middle = box[dim].start + extents[dim] // 2
        halves = slice(middle, box[dim].stop), slice(box[dim].start, middle)
        pending += [(*box[:dim], half, *box[dim + 1 :]) for half in halves]


def _cut(array: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
    sides = box[len(box) - array.ndim :]
    return np.asarray(array[tuple(side if extent > 1 else slice(None) for side, extent in zip(sides, array.shape))])


class Evaluator:
    """`fetch(node, indices)` supplies a read or load. It is also called for guarded-off indices, out of range."""

    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch

    def values(self, roots: Sequence[Expr], points: Points) -> list[np.ndarray]:
        known: dict[Expr, np.ndarray] = dict(points.items())
        pending = list(roots)
        with np.errstate(all="ignore"):
            while pending:
                node = pending[-1]
                missing = [] if isinstance(node, Reduce) else [arg for arg in node.args if arg not in known]
                if node in known:
                    pending.pop()
                elif missing:
                    pending += missing
                else:
                    known[node] = self._value(node, known, points)
        return [known[root] for root in roots]

    def _value(self, node: Expr, known: Mapping[Expr, np.ndarray], points: Points) -> np.ndarray:
        match node:
            case Const(value):
                return np.asarray(value, node.dtype.working.numpy)
            case Linear(terms, offset):
                # Small arrays are added first, so that only the last addition is full size.
                scaled = sorted((known[atom] * weight for atom, weight in terms), key=np.size)
                return np.asarray(sum(scaled, np.int64(offset)))
            case Op(op, args):
                return operate(op, [known[arg] for arg in args], args[0].dtype, node.dtype)
            case Read() | Load():
                return np.asarray(self.fetch(node, [known[arg] for arg in node.args]), node.dtype.working.numpy)
            case Reduce(reducer, sources, axes, which):
                return self.reduce(reducer, sources, axes, points)[which]
        raise ValueError(f"{node} has no value")

    def reduce(self, how: Reducer, sources: Sequence[Expr], axes: Sequence[Var], points: Points) -> list[np.ndarray]:
        used = frozenset().union(*[source.vars for source in sources]).difference(axes)
        points = {var: array for var, array in points.items() if var in used}
        length = prod(axis.extent for axis in axes)
        results = [np.empty(shape_of(points), source.dtype.working.numpy) for source in sources]
        match sources:
            case _ if not length:
                return self.values(how.identity, {})
            case _ if isinstance(how, Choice):
                return [self._choose(how, sources, axes, points)]
            case [Op("mul", factors) as product] if how.name == "sum" and product.dtype.is_float:
                terms: Sequence[Expr] = factors
            case _:
                terms = sources

        def size(part: Points) -> int:
            if terms is sources:
                return length * prod(shape_of(part))
            return length * max(prod(shape_of({v: a for v, a in part.items() if v in t.vars})) for t in terms)

        for box, part in pieces(points, size):
            everywhere = spread(part, axes)
            values, shape = self.values(terms, everywhere), shape_of(everywhere)
            with np.errstate(all="ignore"):
                if terms is sources:
                    rows = [np.broadcast_to(value, shape).reshape(length, *shape[len(axes) :]) for value in values]
                    totals = self._combine(how, rows)
                else:
                    totals = [_dot(values, shape, len(axes))]
                for result, total in zip(results, totals):
                    result[box] = total
        return results

    def _choose(self, how: Choice, sources: Sequence[Expr], axes: Sequence[Var], points: Points) -> np.ndarray:
        """Row by row. Points that differ only in their rank share a row."""
        row_vars = [var for var in points if any(var in source.vars for source in sources[1:])]
        places = np.broadcast_arrays(np.zeros((), np.int64), *[points[var] for var in row_vars])
        rows, which = np.unique(np.stack(places, -1).reshape(-1, len(places)), axis=0, return_inverse=True)
        ranks = np.broadcast_to(self.values(sources[:1], points)[0], shape_of(points))
        table = np.full((len(rows), max(int(ranks.max(initial=0)), 0) + 1), NONE, np.int32)

        def conflict(taken: Sequence[np.ndarray], later: Sequence[np.ndarray]) -> np.ndarray:
            return self.values(how.combine, dict(zip(how.left + how.right, [*taken, *later])))[0]

        for row, positions in zip(rows, table):
            items = spread({var: np.asarray(at) for var, at in zip(row_vars, row[1:])}, axes)
            values = [np.broadcast_to(value, shape_of(items)).reshape(-1) for value in self.values(sources[1:], items)]
            taken = chosen(
                Terms.of([np.array(len(positions) - 1), *values]), None if how.conflict is FALSE else conflict
            )
            positions[: len(taken)] = taken
        return np.where(ranks < 0, NONE, table[which.reshape(places[0].shape), np.maximum(ranks, 0)])

    def _combine(self, how: Reducer, rows: list[np.ndarray]) -> list[np.ndarray]:
        if how.name in _UFUNCS:
            wide = np.float64 if rows[0].dtype.kind == "f" and how.name in ("sum", "prod") else rows[0].dtype
            return [_UFUNCS[how.name].reduce(rows[0], axis=0, dtype=wide)]

        def step(left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> list[np.ndarray]:
            values = self.values(how.combine, dict(zip(how.left + how.right, [*left, *right])))
            return [np.broadcast_to(value, right[0].shape) for value in values]

        while (count := len(rows[0])) > 1:  # neighbours in pairs, which keeps their order
            even = count - count % 2
            paired = step([row[0:even:2] for row in rows], [row[1:even:2] for row in rows])
            rows = [np.concatenate([pairs, row[even:]]) for pairs, row in zip(paired, rows)]
        return [row[0] for row in step(self.values(how.identity, {}), rows)]


def _dot(factors: list[np.ndarray], shape: tuple[int, ...], summed: int) -> np.ndarray:
    """The sum of a product over the leading dimensions, without forming the product."""
    operands: list[Any] = []
    for factor in factors:
        padded = factor.astype(np.float64).reshape((1,) * (len(shape) - factor.ndim) + factor.shape)
        full = np.broadcast_to(padded, shape[:summed] + padded.shape[summed:])
        operands += [full.squeeze(), [dim for dim, extent in enumerate(full.shape) if extent > 1]]
    kept = [dim for dim in range(summed, len(shape)) if shape[dim] > 1]
    return np.einsum(*operands, kept, optimize=prod(shape) > PIECE).reshape(shape[summed:])
