"""What a schedule family provides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from compiler.findings import Finding
from compiler.ir.chain import Chain
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.unfused import Unfused
from compiler.schedule.record import Knobs, Schedule
from compiler.targets import Target

__all__ = ["Candidate", "Estimate", "Family", "Knobs"]

Subject = TypeVar("Subject", Kernel, Chain, Unfused)


@dataclass(frozen=True)
class Estimate:
    """An analytic guess at a schedule's time, and the quantities behind it, which the cost model learns from.

    `seconds` is comparable across a target's families. It is infinite for knobs that exceed one of the target's limits.
    """

    seconds: float
    features: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    estimate: float  # seconds; infinite when the knobs exceed one of the target's limits
    features: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Family(Generic[Subject]):
    """Three pure functions. `space` is empty for a kernel that the family does not take.

    Every point of a space lowers to a correct program. A space holds a few thousand points at most, and scoring them
    all takes a few tens of milliseconds, since every task of a model is scored to pick its default.
    """

    name: str
    space: Callable[[Subject, Target], Iterable[Knobs]]
    estimate: Callable[[Subject, Target, Knobs], Estimate]
    lower: Callable[[Subject, Target, Knobs], Program]
    # Knobs that a released schedule may lack, each with the value that gives the code from before the knob.
    added_knobs: Knobs = field(default_factory=dict)
    caveat: Finding | None = None  # said once by a run that builds any kernel with this family
    takes: type | tuple[type, ...] = Kernel  # or Chain, or Unfused
    is_sampled: bool = False  # `space` is only a sample, and `lower` raises Rejected for knobs that do not fit
