"""A run's times. Each belongs to one build or to the search, to one combination of sizes, and to one device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.graph import Graph
from compiler.measure import rungs
from compiler.report import Comparison, Report, Timing
from compiler.tune.sizes import Times
from tasks.models import Artifact, Run

# An artifact's kernels share caches, which slows them, and launches, which speeds them; but not by this much.
SLOWER, FASTER, SLACK_MS = 2.5, 5.0, 0.05


@dataclass(frozen=True)
class Figures:
    sizes: tuple[Times, ...]  # never empty
    device: str  # empty if nothing was measured
    trials: int
    build: Artifact | None = None  # None: they are the search's, as far as it has come

    @property
    def first(self) -> Times:
        return self.sizes[0]

    @property
    def in_brief(self) -> tuple[Times, ...]:
        """Each of a list of sizes, but only the ends of a ladder."""
        if not self.first.ranges or len(self.sizes) < 3:
            return self.sizes
        return self.first, max(
            self.sizes[1:], key=lambda times: (math.prod(times.dims.values()), times.latency_ms or 0)
        )

    @property
    def disturbed(self) -> Times | None:
        """Sizes at which the artifact and its tasks disagree so far that something else must have used the device."""
        for times in self.sizes:
            whole, parts = times.latency_ms, times.tasks_ms
            if whole and parts and (whole > SLOWER * parts + SLACK_MS or parts > FASTER * whole + SLACK_MS):
                return times
        return None


def of(run: Run) -> Figures:
    """Those of the artifact that the run offers, or while it is at work or has none, those of its search."""
    return of_build(run.artifact) if run.artifact and not run.active else of_search(run)


def of_build(artifact: Artifact) -> Figures:
    sizes = artifact.sizes or (Times(latency_ms=artifact.latency_ms),)
    return Figures(sizes, artifact.device, artifact.trial_count, artifact)


def of_search(run: Run) -> Figures:
    return Figures(run.sizes or (Times(),), run.device_name, run.trial_count)


def untimed(graphs: Sequence[Graph]) -> tuple[Times, ...]:
    return tuple(
        Times(dims, ranges=dict(graph.sizing.ranges), flags=dict(graph.sizing.flags)) if graph.sizing else Times(dims)
        for graph, dims in zip(graphs, rungs.typical(graphs))
    )


def with_check(sizes: Sequence[Times], report: Report) -> tuple[Times, ...]:
    """The search's times, with those of the last check of the artifact that was built from it.

    A rung's are those at its typical sizes, as its tasks' are.
    """
    checked = []
    timed: list[Timing | Comparison] = [*report.curve, *report.comparisons]
    for times in sizes:
        if one := next((one for one in timed if one.dims.items() <= times.dims.items()), None):
            times = replace(times, latency_ms=one.latency_ms, reference_ms=one.reference_ms)
        checked.append(times)
    return tuple(checked)
