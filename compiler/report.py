"""The report of a run: what `--json` prints and the API returns. Times are None where nothing was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from compiler.findings import Finding
from compiler.tune.records import Json, Origin, Record

VERSION = 1


@dataclass(frozen=True)
class TaskReport(Record):
    name: str
    key: str
    family: str
    knobs: Json
    origin: Origin  # where the schedule that is built came from
    count: int  # calls in one run of the workload
    nodes: tuple[str, ...]
    trials: int = 0
    failed: int = 0
    pruned: dict[str, int] = field(default_factory=dict)
    default_ms: float | None = None
    best_ms: float | None = None
    estimate_ms: float | None = None  # analytic
    flops: int = 0  # of one call
    gflops: float | None = None
    share: float | None = None  # of the sum over all tasks, 0 to 1
    ceiling: Json | None = None  # measured: {bound: compute or bandwidth, rate: in GFLOP/s or GB/s, ms}
    ceiling_share: float | None = None  # the ceiling's time over the best time
    failures: tuple[Json, ...] = ()  # by cause: {cause, count, stage, blame, summary, hint}
    checks: tuple[Json, ...] = ()  # the verification of the schedule that is built


@dataclass(frozen=True)
class Comparison(Record):
    """The artifact's outputs beside a reference's, for one combination of sizes."""

    reference: str  # "ONNX Runtime" or "NumPy"
    dims: dict[str, int]
    inputs: str  # "generated" or "uploaded"
    outputs: tuple[Json, ...]  # {name, error, tolerance, ok}; error is relative, and None when it is not finite
    latency_ms: float | None = None
    reference_ms: float | None = None  # ONNX Runtime's, on this machine's CPU
    first_difference: str | None = None  # the first node that disagrees

    @property
    def ok(self) -> bool:
        return all(output["ok"] for output in self.outputs)


@dataclass(frozen=True)
class Report:
    tasks: tuple[TaskReport, ...] = ()
    findings: tuple[Finding, ...] = ()
    latency_ms: float | None = None  # of the artifact, at its first combination of sizes
    tasks_ms: float | None = None  # the sum of the tasks' own times
    automatic_ms: float | None = None  # with --schedule own, `tasks_ms` of Tuneyard's schedules for the same workload
    ran: bool = False  # whether the artifact was run and checked
    comparisons: tuple[Comparison, ...] = ()
    memory: Json | None = None  # {arena_bytes, weight_bytes, steps, blocks: [{name, offset, bytes, first, last}]}

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> Json:
        return {
            "version": VERSION,
            "latency_ms": self.latency_ms,
            "tasks_ms": self.tasks_ms,
            "automatic_ms": self.automatic_ms,
            "ran": self.ran,
            "tasks": [task.to_json() for task in self.tasks],
            "findings": [finding.to_json() for finding in self.findings],
            "comparisons": [comparison.to_json() for comparison in self.comparisons],
            "memory": self.memory,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Report":
        return cls(
            tasks=tuple(map(TaskReport.from_json, data["tasks"])),
            findings=tuple(map(Finding.from_json, data["findings"])),
            latency_ms=data.get("latency_ms"),
            tasks_ms=data.get("tasks_ms"),
            automatic_ms=data.get("automatic_ms"),
            ran=data.get("ran", False),
            comparisons=tuple(map(Comparison.from_json, data.get("comparisons", ()))),
            memory=data.get("memory"),
        )
