"""What runs in the measuring child: one task's inputs and answers, then each candidate's check and time."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import numpy as np

from compiler import reference, runtime
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.runtime.session import aligned_empty
from compiler.targets import Target
from compiler.tune import answers, injection
from compiler.tune.builder import Built
from compiler.tune.child import enter

MOST_SAMPLES = 4096
SAMPLED_TERMS = 1 << 21  # bounds the reference's work on long sums
CUT_OFF = 2.0  # a candidate this many times slower than the best is not timed further
FAR_OFF = 20.0  # and one this much slower, and slow enough for a wall clock, is not run a second time
WALL_CLOCK_MS = 200.0
LONG_MS = 3000.0  # next to a run this long, what a first run pays for warming up does not count


@dataclass(frozen=True)
class Wrong:
    text: str


class _Rig:
    """One task's inputs on the device, and samples of the right answer."""

    def __init__(self, device: runtime.Device, kernel: Kernel, target: Target) -> None:
        self.target = target
        terms = sum(volume(reduction.axes) for reduction in kernel.reductions) or 1
        count = max(64, min(MOST_SAMPLES, SAMPLED_TERMS // terms))
        for positive in (False, True):
            rng = np.random.default_rng(0)
            inputs = [answers.random_array(b.dtype.numpy, b.size, rng, positive) for b in kernel.inputs]
            self.samples = reference.sample_kernel(kernel, inputs, count, rng)
            if all(np.isfinite(values).all() for _, values in self.samples):
                break
        self.tolerances = [answers.kernel_tolerance(kernel, target, b.dtype.numpy) for b in kernel.outputs]
        self.names = [kernel.labels.get(b.name, (b.name,))[0] for b in kernel.outputs]
        self.bench = _open.enter_context(runtime.Bench(device, kernel, inputs, threads=target.threads))

    def check(self, outputs: list[np.ndarray]) -> Wrong | None:
        for name, got, (positions, expected), tolerance in zip(self.names, outputs, self.samples, self.tolerances):
            if text := answers.mismatch(positions, got[positions], expected, tolerance) or _unwritten(got):
                return Wrong(f"{text}\nin the output {name}")
        return None


def _unwritten(output: np.ndarray) -> str | None:
    """Samples can miss a hole, so a float output is searched whole for the poison: a NaN that no arithmetic makes."""
    if output.dtype.kind != "f" or not output.size:
        return None
    bits = output.view(f"u{output.itemsize}")
    if bits.max() != np.iinfo(bits.dtype).max:
        return None
    return f"element {bits.argmax()} was never written, or was computed from memory that was never written"


_open = ExitStack()
_rig: _Rig | None = None


def set_up(device: runtime.Device, kernel: Kernel, target: Target) -> None:
    global _rig
    enter("load")
    _rig = None
    _open.close()
    _rig = _Rig(device, kernel, target)


def measure(built: Built, seconds: float, best_ms: float | None, cold: bool, fault: str | None) -> float | Wrong:
    """The time in milliseconds, if the answer is right."""
    assert _rig is not None
    enter("load")
    with _rig.bench.load(built.program, injection.binary(built, fault, _rig.target)) as candidate:
        enter("run")
        injection.strike(fault, _rig.target)
        outputs, first_ms = candidate.run(), candidate.run_ms or 0.0
        enter("compare")
        if wrong := _rig.check(injection.outputs(outputs, fault)):
            return wrong
        enter("time")
        hopeless = best_ms and _rig.target.kind == "cpu" and first_ms > max(WALL_CLOCK_MS, FAR_OFF * best_ms)
        if hopeless or first_ms > LONG_MS:
            return first_ms
        if cold:
            candidate.chill(_beyond_cache(_rig.target.l3_bytes))
        samples = candidate.time(seconds=seconds, cutoff_ms=best_ms and best_ms * CUT_OFF)
    # Noise only ever adds time, but the very least can be a fluke of the clock.
    return max(sorted(samples)[len(samples) // 5], 1e-6)


@cache
def _beyond_cache(l3_bytes: int) -> np.ndarray:
    return aligned_empty(min(max(2 * l3_bytes, 32 << 20), 256 << 20))


def self_test(device: runtime.Device) -> str | None:
    enter("run")
    return runtime.self_test(device)
