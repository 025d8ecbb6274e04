"""A kernel that is a greedy choice, as the `choose` family of every target sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from compiler.ir import arith
from compiler.ir.choice import Choice, Terms, rank_axes
from compiler.ir.dtype import INDEX, INT32, INT64
from compiler.ir.expr import FALSE, TRUE, Expr, Reducer, Var
from compiler.ir.index import bind, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import combine, substitute

NAME = "choose"
_LAST = INT32.limits[1]

# An item's key and position as int64 words, such that the better item has the greater words. No two items' are equal.
Entry = Sequence[Expr]
Row = Mapping[Var, Expr]


@dataclass(frozen=True)
class Selection:
    kernel: Kernel
    reducer: Choice
    terms: Terms[Expr]
    items: tuple[Var, ...]
    rows: tuple[Var, ...]
    ranks: tuple[Var, ...]

    @property
    def capacity(self) -> int:
        return volume(self.items)

    @property
    def room(self) -> int:
        """The most items that are ever wanted of a row."""
        return max(min(self.terms.rank.hi + 1, self.terms.most.hi, self.capacity), 1)

    @property
    def only_sorts(self) -> bool:
        return self.reducer.conflict is FALSE and self.terms.present is TRUE

    @cached_property
    def nothing(self) -> Entry:
        """Worse than every item's entry."""
        lowest = arith.lowest(INT64)
        return (lowest,) if self.terms.key.dtype is INT32 else (lowest, arith.const(0, INT64))

    @cached_property
    def best(self) -> Reducer:
        left, right = (tuple(Var(f"{side}{n}", dtype=INT64) for n in range(len(self.nothing))) for side in "lr")
        return Reducer("best", left, right, tuple(best_of([left, right])), tuple(self.nothing))

    def length(self, row: Row) -> Expr:
        """An int32: how many items the row has. One past the true extent of its axes has none."""
        live = arith.all_of(*[axis < self.kernel.limit(axis) for axis in self.rows])
        return substitute(arith.select(live, arith.clamp(self.terms.length, 0, self.capacity), 0), row)

    def wanted(self, row: Row, length: Expr) -> Expr:
        """An int32: at most how many of them are chosen."""
        return arith.clamp(arith.minimum(substitute(self.terms.most, row), length), 0, self.room)

    def entry(self, row: Row, item: Expr) -> Entry:
        """Of an item within the row's length."""
        point = {**row, **bind(self.items, item)}
        key, early = arith.cast(substitute(self.terms.key, point), INT64), arith.cast(_LAST - item, INT64)
        words = (arith.apply("shl", key, 32) | early,) if len(self.nothing) == 1 else (key, early)
        return either(substitute(self.terms.present, point), words, self.nothing)

    def position(self, entry: Entry) -> Expr:
        """The int32 position of an item's entry."""
        return _LAST - arith.cast(entry[-1], INT32)

    def features(self, row: Row, item: Expr) -> list[Expr]:
        return [substitute(feature, {**row, **bind(self.items, item)}) for feature in self.terms.features]

    def conflict(self, chosen: Sequence[Expr], later: Sequence[Expr]) -> Expr:
        return combine(self.reducer, chosen, later)[0]

    @property
    def result(self) -> Var:
        return self.kernel.reductions[0].results[0]


def describe(kernel: Kernel) -> Selection | None:
    if len(kernel.reductions) != 1 or not isinstance(reducer := kernel.reductions[0].reducer, Choice):
        return None
    sources, items = kernel.reductions[0].sources, kernel.reductions[0].axes
    rows = tuple(axis for axis in kernel.axes if axis not in rank_axes(sources))
    ranks = tuple(axis for axis in kernel.axes if axis not in rows)
    return Selection(kernel, reducer, Terms.of(sources), items, rows, ranks)


def is_better(a: Entry, b: Entry) -> Expr:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (arith.equal(a[0], b[0]) & (a[1] > b[1]))


def either(condition: Expr, a: Entry, b: Entry) -> Entry:
    return tuple(arith.select(condition, x, y) for x, y in zip(a, b))


def best_of(entries: Sequence[Entry]) -> Entry:
    def better(a: Entry, b: Entry) -> Entry:
        return (arith.maximum(a[0], b[0]),) if len(a) == 1 else either(is_better(a, b), a, b)

    half = len(entries) // 2
    return reduce(better, entries) if half < 2 else better(best_of(entries[:half]), best_of(entries[half:]))


def up_to(count: Expr, most: int) -> Expr:
    """An int32 as an index, which is then known to lie from 0 to `most`."""
    return arith.cast(arith.clamp(count, 0, most), INDEX)
