"""One device with the children that build for it and measure on it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from compiler.runtime import Device
from compiler.targets import Target
from compiler.tune import builder, ceilings, injection, locks, measure
from compiler.tune.builder import Builders, Built, Outcome
from compiler.tune.child import Child, Fault
from compiler.tune.records import Json, Trial
from compiler.tune.task import Task

SEARCH_SECONDS = 0.03  # of timing, for each candidate
CAREFUL_SECONDS = 0.06  # for a leader, a default or a schedule that the user asked for
LEAST_DEADLINE = 10.0
CPU_PROBES = 4  # of each peak, at different times, since a neighbour may have had the cores for one
LOAD_DEADLINE = 300.0  # inputs, packed weights and OpenCL's own compiler


def exclusive(device: Device) -> AbstractContextManager[None]:
    return locks.timing(None if device.is_cpu else device.uuid or device.id)


class Station:
    def __init__(self, target: Target, device: Device) -> None:
        self.target, self.device = target, device
        self._faults = injection.planned()
        self._builders = Builders()
        self._timer = Child()
        self._streak: list[Trial] = []
        self._peaks: dict[tuple[Any, ...], list[float]] = {}
        self.batch = max(4, self._builders.width)  # candidates chosen and built together

    def build(self, task: Task, schedules: Sequence[Json]) -> Iterable[Outcome]:
        self._timer.start()
        outcomes = self._builders.map(builder.build, [(task.kernel, one, self.target) for one in schedules])
        # A GPU measures each as it arrives; cores cannot be timed until all are built.
        return list(outcomes) if self.device.is_cpu else outcomes

    def measure(
        self, task: Task, built: Built, best_ms: float | None, cut_off_ms: float | None, number: int | None
    ) -> float | measure.Wrong | Fault:
        """`number` is the trial's within its task, if it is paid for from the budget."""
        fault = self._faults.get(str(number), self._faults.get("*"))
        # Without a time to go by, allow for an estimate that is wrong by a wide margin.
        expected = 50 * best_ms if best_ms else 1000 * task.info.estimate_ms
        deadline = LEAST_DEADLINE + (expected + task.info.traffic / 1e5) / 1e3
        deadlines = {"load": LOAD_DEADLINE, "run": deadline, "compare": LOAD_DEADLINE, "time": 3 * deadline}
        if fault == "hang":
            deadlines["run"] = injection.HANG_DEADLINE
        seconds = SEARCH_SECONDS if cut_off_ms else CAREFUL_SECONDS
        try:
            self._timer.start()
            if self._timer.holds != task.info.key:
                with locks.computing():
                    self._timer.call(measure.set_up, self.device, task.kernel, self.target, deadlines=deadlines)
                self._timer.holds = task.info.key
            with exclusive(self.device):
                request = (built, seconds, cut_off_ms, task.info.cold, fault)
                result = self._timer.call(measure.measure, *request, deadlines=deadlines)
        except Fault as failure:
            return failure
        if isinstance(result, measure.Wrong):
            self._timer.close()  # code that writes wrong answers may have written over the inputs too
        return result

    def ceiling(self, task: Task) -> Json | None:
        """None if the device's peaks cannot be measured now, which is no reason to stop a search."""
        try:
            rates = self._peak(ceilings.gflops), self._peak(ceilings.bandwidth, ceilings.copy_size(task.kernel))
        except Fault:
            return None
        return ceilings.ceiling(task.kernel, self.target, *rates)

    def _peak(self, probe: Callable[..., float], *args: int) -> float:
        seen = self._peaks.setdefault((probe, *args), [])
        if len(seen) < (CPU_PROBES if self.target.kind == "cpu" else 1):
            deadlines = {"load": LOAD_DEADLINE, "time": 3 * LEAST_DEADLINE}
            with exclusive(self.device):
                seen.append(self._timer.call(probe, self.device, self.target, *args, deadlines=deadlines))
        return max(seen)

    def count(self, trial: Trial) -> Sequence[Trial]:
        """The failures in a row that end with this trial, across tasks."""
        self._streak = [] if trial.ok else [*self._streak, trial]
        return self._streak

    def self_test(self) -> str | None:
        try:
            with exclusive(self.device):
                return self._timer.call(measure.self_test, self.device, deadlines={"run": 60.0})
        except Fault as fault:
            return fault.summary

    def close(self) -> None:
        self._builders.close()
        self._timer.close()
