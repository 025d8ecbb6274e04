"""Extents that are known only at run time, as front ends and operators compute with them.

A `Size` stands wherever a shape has an int, and whatever is asked of it is either right for its whole range or raises
`Undecided`. The exception is `==`, which asks whether two sizes are the same formula. Sizes never leave the front end:
`frontend.bounding` turns them into capacities and masks.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import pairwise
from math import gcd, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.ir import arith
from compiler.ir.dtype import INT32
from compiler.ir.expr import Const, Expr, Op, Read, Symbolic
from compiler.ir.index import as_index, linear, parts
from compiler.ir.prove import is_static, opened, tabulate
from compiler.ir.rewrite import sizes_in
from compiler.ir.tensor import Tensor, compute

_MOST_TABULATED = 1 << 21
_assumed: ContextVar[list[tuple[int, int]] | None] = ContextVar("assumed", default=None)


class Undecided(Exception):
    """Compiling needs `value`, a number or a condition, but it varies over the range of the sizes in it."""

    def __init__(self, value: Expr) -> None:
        super().__init__("it needs a fixed size where this one varies")
        self.value = value

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """If it follows from one size: the first and last of each stretch of that size where it is constant."""
        if len(leaves := sizes_in(self.value)) != 1 or (table := _table(self.value)) is None:
            return []
        starts = [0, *(np.flatnonzero(table[1:] != table[:-1]) + 1).tolist(), len(table)]
        return [(leaves[0].lo + start, leaves[0].lo + stop - 1) for start, stop in pairwise(starts)]


def _arithmetic(op: str, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, float | np.floating):
            return getattr(float(int(self)), f"__{'r' * reflected}{'mod' if op == 'floormod' else op}__")(other)
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        a, b = (expression(whole(other)), self.expr)[:: 1 if reflected else -1]
        if op in ("floordiv", "floormod") and b.hi > 0 and (exact := _quotient(a, b)) is not None:
            return of(exact) if op == "floordiv" else 0
        return of(arith.apply(op, a, b))

    return method


def _ordering(op: str, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, Expr):
            return NotImplemented
        if not isinstance(other, Size | int | np.integer):
            return getattr(float(int(self)), f"__{op.replace('l', 'g') if reflected else op}__")(other)
        return decided(arith.apply(op, *(self.expr, expression(whole(other)))[:: -1 if reflected else 1]))

    return method


if TYPE_CHECKING:
    _Whole = int
else:
    _Whole = Symbolic


class Size(_Whole):
    """Made by `of`, which gives an int for what does not vary. It is true, like any size that is not always zero."""

    __array_ufunc__ = None

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", True)
    __mod__, __rmod__ = _arithmetic("floormod"), _arithmetic("floormod", True)
    __lt__, __gt__ = _ordering("lt"), _ordering("lt", True)
    __le__, __ge__ = _ordering("le"), _ordering("le", True)

    def __neg__(self) -> int:
        return of(-self.expr)

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Expr) else int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __index__(self) -> int:
        if least(self) != most(self):
            raise Undecided(self.expr)
        return least(self)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and _polynomial(self.expr) == _polynomial(other.expr)

    def __hash__(self) -> int:
        return hash(_polynomial(self.expr))

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.expr,)

    def __repr__(self) -> str:
        return f"{least(self)}..{most(self)}"

    @property
    def capacity(self) -> int:
        return most(self)


def of(index: Expr) -> int:
    return index.lo if index.lo == index.hi else Size(index)


def expression(size: int) -> Expr:
    return size.expr if isinstance(size, Size) else as_index(size)


def whole(size: Any) -> int:
    """As `int`, but a Size stays one."""
    return size if isinstance(size, Size) else int(size)


def stored(source: Tensor, at: Sequence[int], low: int, high: int) -> int:
    """The size that an element of an int32 tensor holds."""
    return of(arith.size(Read(source, tuple(map(as_index, at))), low, high))


def counted(count: Tensor, limit: int) -> int:
    """A size that depends on the data: the value of an integer tensor of one element, from 0 to `limit`."""
    own = compute((), lambda: arith.cast(count[(0,) * len(count.shape)], INT32), count.name)
    return stored(replace(own, sizes=True), (), 0, most(limit))


def least(size: int) -> int:
    return _span(size.expr)[0] if isinstance(size, Size) else size


def most(size: int) -> int:
    return _span(size.expr)[1] if isinstance(size, Size) else size


def minimum(a: int, b: int) -> int:
    gap = a - b
    return a if most(gap) <= 0 else b if least(gap) >= 0 else of(arith.minimum(expression(a), expression(b)))


def maximum(a: int, b: int) -> int:
    gap = a - b
    return b if most(gap) <= 0 else a if least(gap) >= 0 else of(arith.maximum(expression(a), expression(b)))


def decided(condition: Expr) -> bool:
    """Raises Undecided unless a condition on sizes is the same over their whole range."""
    low, high = _span(condition)
    if low != high:
        raise Undecided(condition)
    return bool(low)


def agree(a: int, b: int) -> bool:
    """Whether two extents that an operator needs to be equal can be. If they need not be, a run must check that."""
    if a == b or (isinstance(b, Size) and _quotient(expression(a), b.expr) is as_index(1)):
        return True
    if least(gap := a - b) == most(gap) == 0:
        return True
    if not least(gap) <= 0 <= most(gap) or (pairs := _assumed.get()) is None:
        return False
    if any(not is_given(leaf) for leaf in sizes_in(expression(gap))):
        return False
    if (table := _table(expression(gap))) is not None and table.all():
        return False
    if (a, b) not in pairs and (b, a) not in pairs:
        pairs.append((a, b))
    return True


def falls_short(extent: int, bound: int) -> bool:
    """Whether an extent is below what an operator needs. Raises Undecided, to have the range of one size split.

    Where only some combinations of several sizes make it so, it is the run that is refused.
    """
    try:
        return extent < bound
    except Undecided as undecided:
        leaves = sizes_in(undecided.value)
        if len(leaves) == 1 or not all(map(is_given, leaves)):
            raise
        return not agree(extent, maximum(extent, bound))


def all_agree(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(agree, a, b))


@contextmanager
def assuming() -> Iterator[list[tuple[int, int]]]:
    """Collects the pairs that `agree` took to be equal."""
    pairs: list[tuple[int, int]] = []
    token = _assumed.set(pairs)
    try:
        yield pairs
    finally:
        _assumed.reset(token)


def is_formula(value: Expr) -> bool:
    """Whether an index or a condition follows from sizes alone."""
    return not value.vars and is_static(opened([value])[0][0])


def is_given(leaf: Op) -> bool:
    """Whether one of `sizes_in` comes with the inputs' shapes, and not from their data."""
    source = leaf.args[0]
    return isinstance(source, Read) and source.tensor.body is None


@lru_cache(maxsize=1 << 12)
def _span(value: Expr) -> tuple[int, int]:
    """Intervals are exact for a sum of distinct sizes; anything else is enumerated if it can be."""
    is_plain = isinstance(value, Const) or {atom for atom, _ in parts(value)[0]} == set(sizes_in(value))
    table = None if is_plain else _table(value)
    return (value.lo, value.hi) if table is None else (int(table.min()), int(table.max()))


def _table(value: Expr) -> np.ndarray | None:
    """At every combination of its sizes, with a dimension for each."""
    (free,), variables = opened([value])
    if not is_static(free) or prod(var.extent for var in variables.values()) > _MOST_TABULATED:
        return None
    grid = np.indices([var.extent for var in variables.values()], sparse=True)
    return np.broadcast_arrays(tabulate(free, dict(zip(variables.values(), grid))), *grid)[0]


@lru_cache(maxsize=1 << 12)
def _polynomial(index: Expr) -> frozenset[tuple[frozenset[tuple[Expr, int]], int]]:
    """Multiplied out: each product of atoms, with their powers, and its weight."""
    terms, offset = parts(index)
    total = Counter({frozenset[tuple[Expr, int]](): offset})
    for atom, weight in terms:
        if isinstance(atom, Op) and atom.op == "mul":
            for left, a in _polynomial(atom.args[0]):
                for right, b in _polynomial(atom.args[1]):
                    total[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += weight * a * b
        else:
            total[frozenset([(atom, 1)])] += weight
    return frozenset(term for term in total.items() if term[1])


def _factors(index: Expr) -> tuple[int, list[Expr]]:
    terms, offset = parts(index)
    if not terms:
        return offset, []
    common = gcd(offset, *[weight for _, weight in terms]) * (1 if terms[0][1] > 0 else -1)
    rest = linear([(atom, weight // common) for atom, weight in terms], offset // common)
    if not (isinstance(rest, Op) and rest.op == "mul"):
        return common, [rest]
    (a, left), (b, right) = map(_factors, rest.args)
    return common * a * b, left + right


def _quotient(a: Expr, b: Expr) -> Expr | None:
    """`a / b`, if every factor of `b` is one of `a`."""
    (weight, above), (divisor, below) = _factors(a), _factors(b)
    scale = Fraction(weight, divisor)
    for factor in below:
        same = next(((n, ratio) for n, other in enumerate(above) if (ratio := _proportion(other, factor))), None)
        if same is None:
            return None
        scale *= same[1]
        del above[same[0]]
    return None if scale.denominator > 1 else prod(above, start=as_index(scale.numerator))


def _proportion(a: Expr, b: Expr) -> Fraction | None:
    """`a / b`, if it is constant. Models spell one count in many ways, so formulas of one size are enumerated."""
    if _polynomial(a) == _polynomial(b):
        return Fraction(1)
    if len(sizes_in(a, b)) != 1 or not (below := max(_span(b), key=abs)):
        return None
    ratio = Fraction(max(_span(a), key=abs), below)
    return ratio if _span(a * ratio.denominator - b * ratio.numerator) == (0, 0) else None
