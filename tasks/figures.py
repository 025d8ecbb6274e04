"""A run's times. Each belongs to one build or to the search, to one combination of sizes, and to one device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.graph import Graph
from compiler.measure import rungs
from compiler.report import Report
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
    def charted(self) -> Times:
        """What the search's chart follows. A ladder's first rung is its smallest, where tuning changes least."""
        return self.sizes[-1] if self.first.ranges else self.first

    @property
    def in_brief(self) -> tuple[Times, ...]:
        """Each of a list of sizes, but only the ends of a ladder."""
        return (self.first, self.sizes[-1]) if self.first.ranges and self.sizes[1:] else self.sizes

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
    """The search's times, with those of the last check of the artifact that was built from it."""
    checked, left = [], list(report.comparisons)
    for times in sizes:
        if one := next((one for one in left if one.dims.items() <= times.dims.items()), None):
            times = replace(times, latency_ms=one.latency_ms, reference_ms=one.reference_ms)
            if times.flags:  # The rung for the flag's other value has the same sizes.
                left.remove(one)
        checked.append(times)
    return tuple(checked)
