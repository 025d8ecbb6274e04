"""Choosing items greedily, the best first: the one sequential step, on which sorting and suppression are built.

A choice is written as a reduction over the items, whose result is the position of the item that is chosen `rank`-th.
So it is a function of its point like any other element, and passes need not know it. Only the `choose` family takes
its kernel, and makes all the ranks of a row together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from compiler.ir import arith
from compiler.ir.dtype import BOOL, INT32, INT64
from compiler.ir.expr import FALSE, TRUE, Expr, Reduce, Reducer, Value, Var

NONE = -1  # the position at a rank for which nothing was chosen
Term = TypeVar("Term")


@dataclass(frozen=True)
class Choice(Reducer):
    """`combine` is one condition: that a chosen item, with the features `left`, rules out one with `right`."""

    @property
    def conflict(self) -> Expr:
        return self.combine[0]


@dataclass(frozen=True)
class Terms(Generic[Term]):
    """A choice's sources by name. The first three are int32, and the same for every item."""

    rank: Term
    most: Term  # no more are chosen
    length: Term  # items from this position on are absent
    present: Term  # and so are those for which this is false
    key: Term  # int32 or int64. The greatest comes first, and of equal ones the earlier.
    features: Sequence[Term]

    @staticmethod
    def of(sources: Sequence[Term]) -> "Terms[Term]":
        rank, most, length, present, key, *features = sources
        return Terms(rank, most, length, present, key, features)


class Rivalry(NamedTuple):
    """What is known of each item, and whether a chosen item's features rule out a later one's."""

    features: Sequence[Expr] = ()
    conflict: Callable[[Sequence[Expr], Sequence[Expr]], Expr] = lambda chosen, later: FALSE


def choose(
    item: Var, key: Expr, rank: Value, most: Value, length: Value, present: Expr = TRUE, rivalry: Rivalry | None = None
) -> Expr:
    """The int32 position along `item` of what is chosen `rank`-th, or NONE. It must be a tensor's whole body."""
    features, conflict = rivalry or Rivalry()
    if key.dtype not in (INT32, INT64) or present.dtype is not BOOL:
        raise TypeError(f"a choice takes an int32 or int64 key and a condition, not {key.dtype} and {present.dtype}")
    if item.extent >= INT32.limits[1]:
        raise ValueError(f"it would order {item.extent:,} elements, and the limit is {INT32.limits[1] - 1:,}")
    left, right = (tuple(Var(f"{side}{n}", dtype=f.dtype) for n, f in enumerate(features)) for side in "lr")
    sources = (*[arith.cast(count, INT32) for count in (rank, most, length)], present, key, *features)
    identity = (arith.const(NONE, INT32), *[arith.const(0, source.dtype) for source in sources[1:]])
    return Reduce(Choice("choose", left, right, (conflict(left, right),), identity, False), sources, (item,))


def is_choice(body: Expr | None) -> bool:
    return isinstance(body, Reduce) and isinstance(body.reducer, Choice)


def rank_axes(sources: Sequence[Expr]) -> frozenset[Var]:
    """The axes along which only the rank changes, so that one row's choices serve them all."""
    return sources[0].vars.difference(*[source.vars for source in sources[1:]])
