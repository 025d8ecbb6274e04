"""Numbers the points that are in use of axes whose extents are known only at run time, so that loops skip the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from compiler.ir import arith
from compiler.ir.expr import Const, Expr, Var
from compiler.ir.index import as_index, flatten, unflatten, volume

Count = int | Expr


def count_of(value: Count) -> Count:
    return value.lo if isinstance(value, Const) else value


def most(count: Count) -> int:
    return count if isinstance(count, int) else count.hi


def pieces(count: Count, size: Count) -> Count:
    """How many of that size cover it."""
    return count_of((as_index(count) + size - 1) // size)


def digits(flat: Expr, extents: Sequence[Count]) -> tuple[Expr, ...]:
    """As `unflatten`. Where extents vary, each digit is clamped, which changes none but makes its range provable."""
    if all(isinstance(extent, int) for extent in extents):
        return unflatten(flat, list(map(most, extents)))
    found = []
    for extent in extents[:0:-1]:
        divisor = arith.maximum(as_index(extent), 1)
        found.append(flat % divisor)
        flat //= divisor
    return arith.minimum(flat, most(extents[0]) - 1), *found[::-1]


@dataclass(frozen=True)
class InUse:
    """The points in use of a group of axes, one after another with no gaps."""

    axes: tuple[Var, ...]
    extents: tuple[Count, ...]

    @staticmethod
    def of(axes: tuple[Var, ...], limit: Callable[[Var], Expr]) -> "InUse":
        return InUse(axes, tuple(count_of(limit(axis)) for axis in axes))

    @property
    def count(self) -> Count:
        return count_of(prod(self.extents, start=as_index(1)))

    @property
    def varies(self) -> bool:
        return not isinstance(self.count, int)

    @property
    def has_gaps(self) -> bool:
        """Whether points that are not in use lie among them."""
        return self != self.with_gaps

    @property
    def with_gaps(self) -> "InUse":
        """Up to the last in use of the outermost axis. A point's number is then its place."""
        return InUse(self.axes, (*self.extents[:1], *[axis.extent for axis in self.axes[1:]]))

    def place(self, number: Expr) -> Expr:
        """Where a point lies in the row-major product of the whole axes."""
        if not self.has_gaps:
            return arith.minimum(number, volume(self.axes) - 1) if self.varies else number
        return flatten(digits(number, self.extents), [axis.extent for axis in self.axes])

    @property
    def typical(self) -> int:
        """A count at which to compare schedules: the geometric middle of its range."""
        count = as_index(self.count)
        return round((max(count.lo, 1) * count.hi) ** 0.5)
