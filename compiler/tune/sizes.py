"""Times by combination of sizes. A call of the workload runs the tasks of one, so no sum takes in two."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from compiler.records import Record


def size_text(dims: Mapping[str, int | str]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sorted(dims.items()))


def total_ms(parts: Iterable[tuple[int, float | None]]) -> float | None:
    """The sum over tasks, from each one's calls and time. None unless every task that is called has a time."""
    called = [(count, ms) for count, ms in parts if count]
    return sum(count * (ms or 0) for count, ms in called) if called and all(ms for _, ms in called) else None


@dataclass(frozen=True)
class Times(Record):
    """One call of a workload at one combination of sizes. `dims` is empty if it has no dimensions."""

    dims: dict[str, int] = field(default_factory=dict)
    latency_ms: float | None = None  # measured on the artifact
    tasks_ms: float | None = None  # the sum of the tasks' own times
    default_ms: float | None = None  # the same, with default schedules
    reference_ms: float | None = None  # ONNX Runtime's, on the CPU
    # Of a rung: the least and the most that it serves of each range, timed at `dims`, and its flags' values
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    flags: dict[str, bool] = field(default_factory=dict)

    @property
    def size(self) -> str:
        return size_text(self.dims | self.flags)

    @property
    def serves(self) -> str:
        spans = {name: f"{least}..{most}" if least < most else most for name, (least, most) in self.ranges.items()}
        return size_text(self.dims | spans | self.flags)
