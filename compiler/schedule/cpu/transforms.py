"""Winograd's minimal filtering for three taps, with 2 or 4 outputs at a time (interpolating at 0, ±1, ±2 and infinity).

Along one dimension, `outputs = to_outputs(from_inputs(inputs) * from_taps(taps))`, with the product taken pointwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir import arith
from compiler.ir.expr import Expr
from compiler.schedule.cpu.exact_transforms import Exact, Strided

TAPS = 3


@dataclass(frozen=True)
class Rounded:
    """On floats."""

    points: int

    def from_inputs(self, d: Sequence[Expr]) -> list[Expr]:
        if self.points == 4:
            return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
        even_1, odd_1 = d[4] + d[2] * -4.0, d[3] + d[1] * -4.0
        even_2, odd_2 = d[4] - d[2], d[3] - d[1]
        ends = [d[n] * 4.0 + (d[n + 2] * -5.0 + d[n + 4]) for n in (0, 1)]
        return [ends[0], even_1 + odd_1, even_1 - odd_1, even_2 + odd_2 * 2.0, even_2 + odd_2 * -2.0, ends[1]]

    def from_taps(self, g: Sequence[Expr]) -> list[Expr]:
        even = g[0] + g[2]
        if self.points == 4:
            return [g[0], (even + g[1]) * 0.5, (even - g[1]) * 0.5, g[2]]
        even_2 = g[0] * (1 / 24) + g[2] * (1 / 6)
        at_1 = [(even + g[1]) * (-1 / 6), (even - g[1]) * (-1 / 6)]
        return [g[0] * 0.25, *at_1, even_2 + g[1] * (1 / 12), even_2 + g[1] * (-1 / 12), g[2]]

    def to_outputs(self, m: Sequence[Expr]) -> list[Expr]:
        even_1, odd_1 = m[1] + m[2], m[1] - m[2]
        if self.points == 4:
            return [m[0] + even_1, odd_1 - m[3]]
        even_2, odd_2 = m[3] + m[4], m[3] - m[4]
        return [m[0] + even_1 + even_2, odd_1 + odd_2 * 2.0, even_1 + even_2 * 4.0, odd_1 + odd_2 * 8.0 + m[5]]


Transform: TypeAlias = Rounded | Exact | Strided


def from_filter(taps: Sequence[Sequence[Expr]], down: Transform, across: Transform) -> list[Expr]:
    """A 3 x 3 filter at every point of the plane, row by row."""
    columns = [down.from_taps(column) for column in zip(*taps)]
    return [value for row in zip(*columns) for value in across.from_taps(row)]


def unscaled(total: Expr, down: Transform, across: Transform) -> Expr:
    """An output, after both dimensions' `to_outputs`."""
    if isinstance(down, Rounded) or isinstance(across, Rounded):
        return total
    return arith.apply("shr", total, down.shift + across.shift)
