"""Describes attention for the families of every target: its operands, its scores, and which keys each query sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from compiler.graph.attention import DOT, WEIGHTED, Flattened, flattened
from compiler.graph.widen import unrounded
from compiler.ir import arith, rewrite
from compiler.ir.arith import factors
from compiler.ir.chain import Chain
from compiler.ir.dtype import INDEX
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Op, Var
from compiler.ir.index import as_index, bind, parts, stride, volume
from compiler.ir.kernel import Write
from compiler.ir.prove import PROVED, is_static, opened, tabulate, within
from compiler.ir.rewrite import loads, nodes, ordered, sizes_in, substitute
from compiler.schedule.contraction import Operand, operand

__all__ = ["DOT", "WEIGHTED", "Attention", "describe"]

_MASKING = -1e4  # a score lowered this far has no weight beside one that is not
_MOST_TABULATED = 1 << 22


@dataclass(frozen=True)
class Attention:
    """For each of `batch` and `queries`, and each key from `first` up to `stop`:

        DOT = sum over depth of q * k
        WEIGHTED = sum over keys of softmax(score) * v, for each of `columns`

    and then the writes. Only `batch` reaches `k` and `v`, so heads that share their keys are among the `queries`.
    Any group but `keys` and `depth` may be empty. A row with no score above minus infinity, or with a NaN among
    them, is NaN; `normalised` sees to that.
    """

    chain: Chain
    batch: tuple[Var, ...]
    queries: tuple[Var, ...]
    keys: tuple[Var]
    depth: tuple[Var]
    columns: tuple[Var, ...]
    q: Operand
    k: Operand
    v: Operand
    score: Expr  # of DOT, rounded where the graph rounds it. Its loads are in range for every key, seen or not.
    first: Expr  # these two lie between 0 and the number of keys, and never fall along the last of `queries`
    stop: Expr  # it may load, once for each of the batch
    density: float  # about what share of the scores is seen
    writes: tuple[Write, ...]
    clears_nan: bool
    limits: tuple[tuple[Var, Expr], ...] = ()  # as in Kernel, of the keys too. Past theirs, `v` is masked.

    def limit(self, axis: Var) -> Expr:
        return dict(self.limits).get(axis, as_index(axis.extent))

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """Of batch, queries, keys, depth and columns."""
        return volume(self.batch), volume(self.queries), self.keys[0].extent, self.depth[0].extent, volume(self.columns)

    @cached_property
    def scale(self) -> float | None:
        """The positive factor by which the score is DOT, if that is all that it is."""
        terms = factors(_as_product(unrounded(self.score)))
        scale = math.prod(term.value for term in terms if isinstance(term, Const))
        is_plain = [term for term in terms if not isinstance(term, Const)] == [DOT]
        return scale if is_plain and 1e-6 < scale < 1e6 else None

    @property
    def is_banded(self) -> bool:
        return self.first is not ZERO or self.stop.lo < self.keys[0].extent

    def along_last(self) -> "Attention":
        """With all of `queries` but the last in the batch: a run of queries then sees one run of keys."""
        return replace(self, batch=self.batch + self.queries[:-1], queries=self.queries[-1:])

    def at(self, **flat: Expr | int) -> dict[Var, Expr]:
        """The axes' values at flat positions of some groups: `at(batch=b, queries=row, keys=j)`."""
        return {var: value for group, where in flat.items() for var, value in bind(getattr(self, group), where).items()}

    def normalised(self, weighted: Expr, total: Expr, inverse: Expr) -> Expr:
        """WEIGHTED, from the sums of exp(score - top) with and without `v`, and one over the second."""
        return arith.select(total > 0, weighted * inverse, 0) if self.clears_nan else weighted * inverse


@lru_cache(maxsize=64)
def describe(chain: Chain) -> Attention | None:
    if (found := flattened(chain)) is None:
        return None
    found = _split(replace(found, score=rewrite.transform(found.score, _on_indices)))
    q, k = (operand([f for f in factors(found.product) if (found.key in f.vars) == side]) for side in (False, True))
    v = operand(factors(found.value))
    if (live := found.key < found.keys) is not TRUE:
        v = operand([arith.select(live, v.value, 0)])
    rows = [axis for axis in found.axes if axis in found.product.vars | found.score.vars]
    batch = tuple(axis for axis in rows if axis in k.value.vars | v.value.vars)
    queries = tuple(sorted((axis for axis in rows if axis not in batch), key=lambda axis: axis.extent))
    columns = tuple(axis for axis in found.axes if axis not in rows)
    score, first, stop, density = _band(found.score, found.key, queries[-1:])
    band = score, first, stop if live is TRUE else arith.minimum(stop, found.keys), density
    limits = found.limits + (() if live is TRUE else ((found.key, found.keys),))
    groups = batch, queries, (found.key,), (found.depth,), columns
    return Attention(chain, *groups, q, k, v, *band, found.writes, found.clears_nan, limits)


def _as_product(value: Expr) -> Expr:
    def change(node: Expr) -> Expr:
        match node:
            case Op("div", (a, Const(divisor))) if divisor:
                return a * (1 / divisor)
        return node

    return rewrite.transform(value, change)


def _on_indices(node: Expr) -> Expr:
    """A comparison of positions that a model makes in int64, as one of indices."""
    if isinstance(node, Op) and node.op in arith.COMPARISONS:
        a, b = map(_index, node.args)
        return node if a is None or b is None else arith.apply(node.op, a, b)
    return node


def _index(value: Expr) -> Expr | None:
    found = None
    match value:
        case Const(number) if value.dtype.is_integer:
            found = as_index(number)
        case Op("cast", (inner,)) if value.dtype.is_integer:
            found = inner if inner.dtype is INDEX else _index(inner)
        case Op("add" | "sub" | "mul" as op, args) if value.dtype.is_integer:
            a, b = map(_index, args)
            found = None if a is None or b is None else arith.apply(op, a, b)
    return found if found is not None and arith.holds(value.dtype, found) else None


def _split(found: Flattened) -> Flattened:
    """Splits the axes that the last link had merged, such as heads and queries, wherever an index divides them."""
    for node in nodes(found.product, found.score, found.value):
        if isinstance(node, Op) and node.op in ("floordiv", "floormod") and node.dtype is INDEX:
            divisor = node.args[1].lo if isinstance(node.args[1], Const) else 0
            for axis, weight in parts(node.args[0])[0]:
                size = divisor // weight if divisor % weight == 0 else 0
                if isinstance(axis, Var) and axis in found.axes and 1 < size < axis.extent and axis.extent % size == 0:
                    return _split(_with_halves(found, axis, size))
    return found


def _with_halves(found: Flattened, axis: Var, size: int) -> Flattened:
    halves = Var(f"{axis.name}o", axis.extent // size), Var(f"{axis.name}i", size)

    def put(value: Expr) -> Expr:
        return substitute(value, {axis: halves[0] * size + halves[1]})

    axes = tuple(new for old in found.axes for new in (halves if old is axis else (old,)))
    writes = tuple(Write(write.buffer, put(write.index), put(write.value)) for write in found.writes)
    limits = tuple((halves[0], (n + size - 1) // size) if old is axis else (old, n) for old, n in found.limits)
    found = replace(found, product=put(found.product), score=put(found.score), value=put(found.value))
    return replace(found, axes=axes, writes=writes, limits=limits)


def _band(score: Expr, key: Var, along: tuple[Var, ...]) -> tuple[Expr, Expr, Expr, float]:
    """The score of the keys that conditions on indices leave unmasked, the first of them, their end and their share."""
    everything: tuple[Expr, Expr, Expr, float] = score, ZERO, as_index(key.extent), 1.0
    inner, first, stop, _ = everything
    fills: list[float] = []
    for condition, holds in _choices(score, key):
        seen, hidden = (rewrite.replace(inner, {condition: side}) for side in (TRUE, FALSE)[:: 1 if holds else -1])
        limits = [key_limit(one, key, along) for one in arith.conjuncts(condition if holds else ~condition)]
        # Out of its select, a load might be out of range.
        is_safe = all(load.index.lo >= 0 and load.index.hi < load.buffer.size for load in loads(seen))
        if (fill := _fill(unrounded(hidden)) - _fill(unrounded(seen))) <= _MASKING and None not in limits and is_safe:
            inner, fills = seen, [*fills, fill]
            for is_stop, limit in filter(None, limits):
                first, stop = (first, arith.minimum(stop, limit)) if is_stop else (arith.maximum(first, limit), stop)
    first, stop = arith.minimum(first, key.extent), arith.maximum(stop, 0)
    some = ordered(first.vars | stop.vars)
    if volume(some) > _MOST_TABULATED:
        return everything
    largest = rewrite.replace(stop - first, {size: as_index(size.hi) for size in sizes_in(stop - first)})
    counts = tabulate(largest, dict(zip(some, np.ix_(*[np.arange(axis.extent) for axis in some]))))
    share = float(counts.clip(0).mean()) / key.extent
    sees_some = counts.min() > 0 and (largest is stop - first or within(stop - first, 1, key.extent) is PROVED)
    if all(fill == -math.inf for fill in fills) or (sees_some and inner.vars == {DOT} and not loads(inner)):
        return inner, first, stop, share
    # Where every key is lowered by a finite amount, as padding may do, all of them count again. None of a batch's rows
    # is like that if all see the first key.
    foremost = substitute(inner, {key: ZERO, DOT: arith.lift(0.0)})
    if sees_some and first is ZERO and foremost.vars.isdisjoint(along):
        return score, first, arith.select(foremost > _MASKING / 2, stop, key.extent), share
    return everything


def _choices(score: Expr, key: Var) -> Iterator[tuple[Expr, bool]]:
    """Each condition on the key's index that a select tests, and either outcome as the one that leaves a key seen."""
    selects = [node for node in nodes(score) if isinstance(node, Op) and node.op == "select"]
    tests = dict.fromkeys(part for node in selects for part in (node.args[0], *arith.conjuncts(node.args[0])))
    return ((test, holds) for test in tests if key in test.vars and _is_of_indices(test) for holds in (True, False))


def _is_of_indices(test: Expr) -> bool:
    return is_static(opened([test])[0][0])


def _fill(score: Expr) -> float:
    """The constant that a score is, or is lowered by."""
    match score:
        case Const(value):
            return value
        case Op("add", (a, b)):
            return _fill(a) + _fill(b)
        case Op("sub", (a, Const(value))):
            return _fill(a) - value
        case Op("mul", (a, Const(value))) | Op("mul", (Const(value), a)) if value > 0:
            return _fill(a) * value
        case Op("div", (a, Const(value))) if value > 0:
            return _fill(a) / value
    return 0.0


def key_limit(condition: Expr, key: Var, along: tuple[Var, ...]) -> tuple[bool, Expr] | None:
    """A condition as `key < limit` (True) or `key >= limit` (False), if the limit never falls `along` the queries."""
    if not isinstance(condition, Op) or condition.op not in ("lt", "le"):
        return None
    excess = condition.args[0] - condition.args[1] + int(condition.op == "lt")  # at most 0 where it holds
    if (step := stride(excess, key)) not in (1, -1):
        return None
    limit = key + 1 - excess if step == 1 else excess + key
    slopes = [stride(limit, axis) for axis in along]
    return (step == 1, limit) if all(slope is not None and slope >= 0 for slope in slopes) else None
