"""The geometry of a run's charts of time against size, in percent of the plot as in `charts`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.report import Timing
from compiler.tune.sizes import size_text
from webapp import units
from webapp.charts import Ticks, _across, _round_step, _up

MOST_CHARTS = 12


@dataclass(frozen=True)
class SizeChart:
    """Along one dimension, with the others held."""

    dimension: str
    held: str
    x_ticks: Ticks
    y_ticks: Ticks
    curve: str
    reference: str  # empty if it was not timed
    marks: list[tuple[float, float, int, Timing]]  # each with its size


def draw(curve: Sequence[Timing]) -> list[SizeChart]:
    lines: dict[tuple[str, str], dict[int, Timing]] = {}
    for point in curve:
        for name in point.dims.keys() & point.along:
            held = size_text({other: size for other, size in point.dims.items() if other != name})
            lines.setdefault((name, held), {})[point.dims[name]] = point
    drawn = [_chart(name, held, points) for (name, held), points in lines.items() if len(points) > 1]
    return sorted(drawn[:MOST_CHARTS], key=lambda chart: chart.dimension)


def _chart(name: str, held: str, points: dict[int, Timing]) -> SizeChart:
    last, ordered = max(points), sorted(points.items())
    span = 1.05 * max(1e-6, *(max(point.latency_ms, point.reference_ms or 0) for point in points.values()))
    rule = _round_step(span, 4)
    rules = math.ceil(span / rule)

    def path(times: list[tuple[int, float | None]]) -> str:
        corners = [f"{_across(size, last)} {_up(ms, rule * rules)}" for size, ms in times if ms is not None]
        return "M" + "L".join(corners) if corners[1:] else ""

    return SizeChart(
        name,
        held,
        x_ticks=[(_across(size, last), f"{size:,}") for size in range(0, last + 1, max(1, int(_round_step(last, 6))))],
        y_ticks=[(_up(index, rules), units.duration(index * rule) if index else "0") for index in range(rules + 1)],
        curve=path([(size, point.latency_ms) for size, point in ordered]),
        reference=path([(size, point.reference_ms) for size, point in ordered]),
        marks=[(_across(size, last), _up(point.latency_ms, rule * rules), size, point) for size, point in ordered],
    )
