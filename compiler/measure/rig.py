"""What runs in the measuring child: one task's inputs and answers, then each candidate's check and time."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from compiler import reference, runtime
from compiler.child import enter
from compiler.ir.index import volume
from compiler.ir.unfused import Computation, parts_of
from compiler.measure import answers, injection
from compiler.measure.builder import Built
from compiler.runtime.session import aligned_empty
from compiler.targets import Target

MOST_SAMPLES = 4096
SAMPLED_TERMS = 1 << 21  # bounds the reference's work on long sums


@dataclass(frozen=True)
class Wrong:
    text: str


class Rig:
    """One task's inputs on the device, and samples of the right answer."""

    def __init__(self, device: runtime.Device, kernel: Computation, target: Target) -> None:
        self.target = target
        terms = sum(volume(reduction.axes) for part in parts_of(kernel) for reduction in part.reductions) or 1
        count = max(64, min(MOST_SAMPLES, SAMPLED_TERMS // terms))
        for positive in (False, True):
            rng = np.random.default_rng(0)
            inputs = [answers.random_array(b.dtype.numpy, b.size, rng, positive) for b in kernel.inputs]
            self.samples = reference.sample_kernel(kernel, inputs, count, rng)
            if all(np.isfinite(values).all() for _, values in self.samples):
                break
        self.tolerances = [answers.kernel_tolerance(kernel, target, b.dtype.numpy) for b in kernel.outputs]
        self.names = [kernel.labels.get(b.name, (b.name,))[0] for b in kernel.outputs]
        self.timer = runtime.KernelTimer(device, kernel, inputs, threads=target.threads)

    def measure(
        self, built: Built, seconds: float, best_ms: float | None, cold: bool, fault: str | None
    ) -> float | Wrong:
        """The time in milliseconds, if the answer is right."""
        with self.timer.load(built.program, injection.binary(built, fault, self.target)) as candidate:
            enter("run")
            injection.strike(fault, self.target)
            outputs = candidate.run()
            enter("compare")
            if wrong := self._check(injection.outputs(outputs, fault)):
                return wrong
            enter("time")
            samples = candidate.time(seconds, best_ms, _beyond_cache(self.target.l3_bytes) if cold else None)
        # Noise only ever adds time, but the very least can be a fluke of the clock.
        return max(sorted(samples)[len(samples) // 5], 1e-6)

    def close(self) -> None:
        self.timer.close()

    def _check(self, outputs: list[np.ndarray]) -> Wrong | None:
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


@cache
def _beyond_cache(l3_bytes: int) -> np.ndarray:
    return aligned_empty(min(max(2 * l3_bytes, 32 << 20), 256 << 20))
