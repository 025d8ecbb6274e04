"""Winograd's minimal filtering for three taps on bytes, with no error.

Transformed bytes fit in int16, and their sums wrap at 32 bits. An odd divisor has an inverse there. A factor of 2 has
none, so the outputs come out times a power of two, which they must leave room for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from compiler.ir.expr import Expr

_LARGEST_PRODUCT = 255 * 128


@dataclass(frozen=True)
class Exact:
    """Along one dimension. Each point of interpolation is a numerator and a denominator."""

    points: tuple[tuple[int, int], ...]
    taps: int = 3

    @cached_property
    def _divisors(self) -> list[int]:
        return [prod(v * x - u * y for u, v in self.points if (u, v) != (x, y)) for x, y in self.points]

    @cached_property
    def shift(self) -> int:
        """The power of two that the outputs carry."""
        return max((divisor & -divisor).bit_length() - 1 for divisor in self._divisors)

    def from_inputs(self, inputs: Sequence[Expr]) -> list[Expr]:
        rows = []
        for point in self.points:
            row = np.ones(1, int)
            for u, v in self.points:
                row = row if (u, v) == point else np.convolve(row, [-u, v])
            rows.append(_weighted(row.tolist(), inputs))
        return rows

    def from_taps(self, taps: Sequence[Expr]) -> list[Expr]:
        return [_weighted([u**n * v ** (self.taps - 1 - n) for n in range(self.taps)], taps) for u, v in self.points]

    def to_outputs(self, sums: Sequence[Expr]) -> list[Expr]:
        twos = [divisor & -divisor for divisor in self._divisors]
        factors = [
            (1 << self.shift) // two * pow(divisor // two, -1, 1 << 32) for divisor, two in zip(self._divisors, twos)
        ]
        scaled, last = [total * factor for total, factor in zip(sums, factors)], len(self.points) - self.taps
        return [_weighted([u**n * v ** (last - n) for u, v in self.points], scaled) for n in range(last + 1)]


@dataclass(frozen=True)
class Strided:
    """With a stride of 2, the outer taps are a filter of two over the even inputs. The odd ones are just multiplied."""

    even: Exact

    @property
    def shift(self) -> int:
        return self.even.shift

    def from_inputs(self, inputs: Sequence[Expr]) -> list[Expr]:
        return [*self.even.from_inputs(inputs[::2]), *inputs[1::2]]

    def from_taps(self, taps: Sequence[Expr]) -> list[Expr]:
        return [*self.even.from_taps(taps[::2]), *[taps[1] * (1 << self.shift)] * (len(self.even.points) - 1)]

    def to_outputs(self, sums: Sequence[Expr]) -> list[Expr]:
        count = len(self.even.points)
        return [even + odd for even, odd in zip(self.even.to_outputs(sums[:count]), sums[count:])]


def _weighted(weights: Sequence[int], values: Sequence[Expr]) -> Expr:
    """Values whose weights differ only in sign meet before they are multiplied."""
    groups: dict[int, list[tuple[int, Expr]]] = {}
    for weight, value in sorted(zip(weights, values), key=lambda pair: pair[0] < 0):
        if weight:
            groups.setdefault(abs(weight), []).append((weight, value))
    return _signed_sum([(group[0][0], _signed_sum(group, group[0][0]) * size) for size, group in groups.items()], 1)


def _signed_sum(terms: Sequence[tuple[int, Expr]], sign: int) -> Expr:
    (first, total), *others = terms
    total = total if first * sign > 0 else -total
    for weight, value in others:
        total = total + value if weight * sign > 0 else total - value
    return total


_FEW = ((0, 1), (1, 1), (-1, 1), (1, 0))
# For each stride and patch, down and across. With ±2 both ways, outputs would lose six bits; with 2 and 1/2 both ways,
# one transformed input would not fit.
PATCHES: dict[tuple[int, int], tuple[Exact | Strided, ...]] = {
    (1, 2): (Exact(_FEW),) * 2,
    (1, 4): (Exact((*_FEW, (2, 1), (-2, 1))), Exact((*_FEW, (2, 1), (1, 2)))),
    (2, 2): (Strided(Exact(((0, 1), (1, 1), (1, 0)), 2)),) * 2,
    (2, 4): (Strided(Exact((*_FEW, (2, 1)), 2)),) * 2,
}


def fits(stride: int, patch: int, channels: int) -> bool:
    return _LARGEST_PRODUCT * 9 * channels << sum(side.shift for side in PATCHES[stride, patch]) < 1 << 31
