"""A workload's time across its versions. Only builds that were timed under the same conditions are compared."""

from dataclasses import dataclass, field
from typing import Any

from django.db.models import F

from compiler.options import Options
from tasks import figures
from tasks.models import Run, Workload

REGRESSION = 1.1  # times the version before; less may be noise
LEAST_MS = 0.002  # of a difference that is more than the timer's noise
MOST_RUNS = 500  # the newest


@dataclass(frozen=True)
class Point:
    """A version's fastest build."""

    version: int
    run_id: int
    ms: float
    trials: int
    disturbed: bool


@dataclass(frozen=True)
class Step:
    point: Point
    before: Point | None  # the version before, or if that was disturbed, the last that was not

    @property
    def ratio(self) -> float | None:
        return self.point.ms / self.before.ms if self.before and not self.point.disturbed else None

    @property
    def regressed(self) -> bool:
        return bool(self.before and (self.ratio or 0) > REGRESSION and self.point.ms - self.before.ms > LEAST_MS)


@dataclass
class Series:
    target: str
    conditions: tuple[str, ...]
    points: dict[int, Point] = field(default_factory=dict)

    def steps(self) -> list[Step]:
        steps, before = [], None
        for _, point in sorted(self.points.items()):
            steps.append(Step(point, before))
            before = before if point.disturbed else point
        return steps


def of(workload: Workload) -> list[Series]:
    """Those that two versions or more have a point in, the most recently added to first."""
    runs = workload.runs.filter(artifact__latency_ms__isnull=False).select_related("artifact")
    runs = runs.only("workload", "options", "pool", "target", "target_key", "target_text", "artifact")
    found: dict[Any, Series] = {}
    annotated = runs.defer("artifact__manifest").annotate(
        number=F("version__number"), variants=F("artifact__manifest__variants")
    )
    for run in annotated.order_by("-pk")[:MOST_RUNS]:
        assert run.artifact is not None
        shown = figures.of_build(run.artifact)
        for times in (times for times in shown.in_brief if times.latency_ms):
            variants = [one for one in run.variants or () if one["dims"] == times.dims] or (run.variants or ())[:1]
            inputs = tuple((port["dtype"], *port["shape"]) for one in variants for port in one["inputs"])
            conditions = tuple(filter(None, (shown.device, times.size or _shapes(inputs), *_settings(run))))
            key = (run.target_key, run.pool, inputs, conditions)
            series = found.setdefault(key, Series(run.target_text, conditions))
            point = Point(run.number, run.pk, times.latency_ms or 0, shown.trials, shown.disturbed is not None)
            known = series.points.get(point.version, point)
            series.points[point.version] = min(known, point, key=lambda one: (one.disturbed, one.ms))
    return [series for series in found.values() if len(series.points) > 1]


def _shapes(inputs: tuple[tuple[Any, ...], ...]) -> str:
    shown = [f"{dtype}[{', '.join(map(str, shape))}]" for dtype, *shape in inputs[:3]]
    return ", ".join(shown + ["…"] * (len(inputs) > 3))


def _settings(run: Run) -> list[str]:
    target = run.placed_target
    threads = "" if target.is_gpu else f"{target.threads} thread{'s' * (target.threads != 1)}"
    return [target.precision or "", threads, *_part(run.options)]


def _part(options: Options) -> list[str]:
    """Which of the file's computations was built, and by whose schedule."""
    cuts = [
        f"{word} {', '.join(names)}" for word, names in (("from", options.inputs), ("to", options.outputs)) if names
    ]
    ranges = ", ".join(f"{name} in {least}..{most}" for name, (least, most) in sorted(options.ranges.items()))
    return [
        options.function or "",
        *cuts,
        ranges,
        "with state" * bool(options.state),
        "the file's own schedule" * (options.schedule == "own"),
    ]
