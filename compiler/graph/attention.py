"""Finds attention in a chain: a product, a softmax of any function of it, and a product with that softmax.

The links are substituted into each other, so it does not matter how fusion divided the work between them.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, reduce

from compiler.graph.links import Mismatch, is_product, point_at
from compiler.graph.widen import unrounded
from compiler.ir import arith
from compiler.ir.arith import factors
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import TRUE, Const, Expr, Load, Op, Var
from compiler.ir.index import bind, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.rewrite import loads, replace, substitute, transform

WIDEST = 256  # head size: a row of each operand and of the result must stay in registers or shared memory
DOT, WEIGHTED = Var("dot", dtype=FLOAT32, uid=1), Var("weighted", dtype=FLOAT32, uid=1)
_SCORE, _TOP, _TOTAL, _SUM = (Var(name, dtype=FLOAT32, uid=1) for name in ("score", "top", "total", "sum"))
_RAISED = arith.apply("exp", _SCORE - _TOP)


@dataclass(frozen=True)
class Flattened:
    """At each point of `axes`: WEIGHTED, the sum over `key` of softmax(`score`) times `value`, and then the writes.

    `score` is a function of DOT, the sum of `product` over `depth`.
    """

    axes: tuple[Var, ...]
    key: Var
    depth: Var
    product: Expr
    score: Expr
    value: Expr
    writes: tuple[Write, ...]
    clears_nan: bool  # a row whose softmax is NaN, as a fully masked one is, has weights of zero instead
    keys: Expr  # how many there are at run time. Past them, `score` and `value` may be anything.
    limits: tuple[tuple[Var, Expr], ...]  # of `axes`, as in Kernel


def may_begin(kernel: Kernel) -> bool:
    return is_product(kernel) and volume(kernel.reductions[0].axes) <= WIDEST and _has_two_operands(kernel)


def _has_two_operands(kernel: Kernel) -> bool:
    return sum(bool(loads(factor)) for factor in factors(kernel.reductions[0].sources[0])) > 1


@lru_cache(maxsize=64)
def flattened(chain: Chain) -> Flattened | None:
    maxima = [one for part in chain.parts for one in part.reductions if one.reducer.name == "max"]
    if not (may_begin(chain.parts[0]) and maxima and any(map(is_product, chain.parts[1:]))):
        return None
    try:
        return _Substitution(chain, volume(maxima[0].axes)).flattened()
    except Mismatch:
        return None


class _Substitution:
    """Works in the axes of the last link. Each reduction becomes DOT, _TOP, _TOTAL or _SUM."""

    def __init__(self, chain: Chain, keys: int) -> None:
        self.first, self.last = chain.parts[0], chain.parts[-1]
        self.makers = {write.buffer: (part, write) for part in chain.parts[:-1] for write in part.writes}
        self.key, self.depth = Var("key", keys, uid=1), Var("depth", volume(self.first.reductions[0].axes), uid=1)
        self.sources: dict[Var, Expr] = {}
        self.keys: set[Expr] = set()

    def flattened(self) -> Flattened:
        last = self.last
        # Reductions have the same variables as a write over the same extents.
        own = {axis: Var(f"{axis.name}w", axis.extent) for axis in last.writes[0].axes}
        axes, point = (*last.axes, *own.values()), {axis: axis for axis in last.axes} | own
        results = [self._written(last, write, point) for write in last.writes]
        if self.sources.keys() != {DOT, _TOP, _TOTAL, _SUM} or len({write.axes for write in last.writes}) > 1:
            raise Mismatch
        score, product, terms = self.sources[_TOP], self.sources[DOT], factors(self.sources[_SUM])
        weights = [term for term in terms if not term.vars.isdisjoint(self.sources)]
        values = [term for term in terms if term not in weights]
        if not (weights and loads(*values)) or score.vars & self.sources.keys() != {DOT}:
            raise Mismatch
        weight, kept = _without_row_test(self._abstract(reduce(arith.mul, weights)), {self.key, _SCORE, *self.sources})
        weight, clears_nan = _without_nan_test(weight)
        if weight is _RAISED and not clears_nan and kept is TRUE:  # the division comes last
            results = [replace(unrounded(result), dict.fromkeys(_shares(_SUM), WEIGHTED)) for result in results]
        elif weight in _shares(_RAISED):
            results = [substitute(result, {_SUM: arith.select(kept, WEIGHTED, 0)}) for result in results]
        else:
            raise Mismatch
        value, rows = reduce(arith.mul, values), product.vars | score.vars
        is_too_wide = volume(axis for axis in axes if axis not in rows) > WIDEST
        if is_too_wide or any(not result.vars.isdisjoint(self.sources) for result in results):
            raise Mismatch
        if not _separates(product, self.key, value.vars & rows) or len(self.keys) > 1:
            raise Mismatch
        limits = tuple((ours, last.limits[axis]) for axis, ours in point.items() if axis in last.limits)
        writes = tuple(Write(w.buffer, substitute(w.index, own), result) for w, result in zip(last.writes, results))
        (keys,) = self.keys
        return Flattened(axes, self.key, self.depth, product, score, value, writes, clears_nan, keys, limits)

    def _abstract(self, value: Expr) -> Expr:
        return unrounded(replace(value, {self.sources[_TOP]: _SCORE}))

    def _expanded(self, value: Expr) -> Expr:
        return transform(value, lambda n: self._element(n) if isinstance(n, Load) and n.buffer in self.makers else n)

    def _element(self, load: Load) -> Expr:
        part, write = self.makers[load.buffer]
        return self._written(part, write, point_at(write.index, part.axes + write.axes, load.index))

    def _written(self, part: Kernel, write: Write, point: Mapping[Var, Expr]) -> Expr:
        rows = {axis: point[axis] for axis in part.axes}
        over = self.depth if part is self.first else self.key
        for reduction in part.reductions:
            if volume(reduction.axes) != over.extent or any(over in point[axis].vars for axis in part.axes):
                raise Mismatch
            source = substitute(reduction.sources[0], {**rows, **bind(reduction.axes, over)})
            source = self._expanded(source if part is self.first else self._unmasked(source, part, reduction.axes))
            stands_for = DOT if part is self.first else self._role(reduction.reducer.name, source)
            if source.dtype is not FLOAT32 or self.sources.setdefault(stands_for, source) is not source:
                raise Mismatch
            rows[reduction.results[0]] = stands_for
        return self._expanded(substitute(write.value, {**point, **rows}))

    def _unmasked(self, source: Expr, part: Kernel, axes: Sequence[Var]) -> Expr:
        """Within the run-time number of keys."""
        keys = part.limit(axes[0]) * volume(axes[1:]) if axes else arith.lift(1)
        self.keys.add(keys)
        return source if isinstance(keys, Const) else replace(source, {self.key < keys: TRUE})

    def _role(self, reducer: str, source: Expr) -> Var:
        if reducer == "max":
            return _TOP
        if reducer != "sum" or _TOP not in self.sources:
            raise Mismatch
        return _TOTAL if self._abstract(source) is _RAISED else _SUM


def _shares(value: Expr) -> list[Expr]:
    """The spellings of a division by the softmax's total."""
    return [value / _TOTAL, value * (1.0 / _TOTAL), (1.0 / _TOTAL) * value]


def _without_row_test(weight: Expr, within_row: set[Var]) -> tuple[Expr, Expr]:
    """The weight of a row that is not cleared whole, and the condition for that."""
    match weight:
        case Op("select", (cleared, Const(0), inner)) if cleared.vars.isdisjoint(within_row):
            return inner, ~cleared
        case Op("select", (kept, inner, Const(0))) if kept.vars.isdisjoint(within_row):
            return inner, kept
    return weight, TRUE


def _without_nan_test(weight: Expr) -> tuple[Expr, bool]:
    match weight:
        case Op("select", (Op("ne", (a, b)), Const(0), kept)) | Op("select", (Op("eq", (a, b)), kept, Const(0))):
            if a is b is kept:
                return kept, True
    return weight, False


def _separates(product: Expr, key: Var, shared: Set[Var]) -> bool:
    """Whether it is a query, which is the same for all keys, times a key that varies along all of `shared`."""
    keys = [factor for factor in factors(product) if key in factor.vars]
    queries = [factor for factor in factors(product) if key not in factor.vars]
    return bool(loads(*keys) and loads(*queries)) and shared <= frozenset().union(*[factor.vars for factor in keys])
