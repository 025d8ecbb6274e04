"""From graphs and schedules to verified programs: the one path behind `check`, artifacts and the ONNX backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from compiler.compilation.defaults import choose_default
from compiler.compilation.lowering import Lowered, lower_and_verify
from compiler.findings import Rejected, errors
from compiler.graph import Graph
from compiler.ir.loop import Program
from compiler.schedule import Schedule
from compiler.targets import Target

__all__ = ["Compiled", "Lowered", "choose_default", "compile", "lower_and_verify"]


@dataclass(frozen=True)
class Compiled:
    kernels: Mapping[str, Lowered]  # by hash, in order of first call

    @property
    def programs(self) -> dict[str, Program]:
        """By kernel hash, as linking takes them. Raises Rejected if any must not run."""
        if faults := errors(found for one in self.kernels.values() for found in one.findings):
            raise Rejected(faults)
        return {key: one.program for key, one in self.kernels.items() if one.program}


def compile(
    graphs: Sequence[Graph],
    target: Target,
    schedules: Mapping[str, Schedule] = MappingProxyType({}),
    *,
    thorough: bool = False,
    earlier: Mapping[str, Lowered] = MappingProxyType({}),
) -> Compiled:
    """Lower and verify each distinct kernel of one workload's graphs, with its schedule or else its default.

    `schedules` and `earlier` are by kernel hash. What was lowered `earlier` with the same schedule is not done again.
    """
    kernels: dict[str, Lowered] = {}
    for kernel in (call.kernel for graph in graphs for call in graph.calls):
        if kernel.hash in kernels:
            continue
        schedule, known = schedules.get(kernel.hash), earlier.get(kernel.hash)
        if schedule is None:
            known = choose_default(kernel, target).lowered
            schedule = known.schedule
        if known is None or known.schedule.id != schedule.id or thorough:
            known = lower_and_verify(kernel, schedule, target, thorough)
        kernels[kernel.hash] = known
    return Compiled(kernels)
