"""Runs and times a finished artifact as its users will, in the last check's child."""

import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from compiler import runtime
from compiler.child import enter
from compiler.last_check.cases import TIMING_SECONDS, Arrays, Case


def run(case: Case, folder: Path, device: runtime.Device) -> tuple[Arrays, float]:
    """The artifact's outputs at the positions where the case expects values, and its latency in milliseconds."""
    enter("load")
    with runtime.open_artifact(folder, device=device) as model, ExitStack() as stack:
        enter("run")
        outputs = model.run(case.inputs)
        # The second run, into poisoned outputs, is the one that is judged: it also meets what the first left behind.
        for array in outputs.values():
            array.reshape(-1).view(np.uint8).fill(0xFF)
        model.run(case.inputs, outputs)
        flat = {name: array.reshape(-1) for name, array in outputs.items()}
        got = case.got = {
            name: flat[name].copy() if where is None else flat[name][where]
            for name, (where, _) in case.expected.outputs.items()
        }
        enter("time")
        if device.target.kind == "cuda":
            return got, latency_ms(model, *_on_device(device, stack, case.inputs, outputs))
        return got, latency_ms(model, case.inputs, outputs)


def profile(case: Case, folder: Path, device: runtime.Device) -> list[float]:
    """The milliseconds of each kernel call, timed in place."""
    with runtime.open_artifact(folder, device=device) as model:
        return list(model.profile(case.inputs, TIMING_SECONDS))


def latency_ms(model: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> float:
    """The median time of one run among several in a row, as a caller that keeps the device busy sees it."""
    run = model.bind(inputs, outputs, wait=False)

    def sample(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            run()
        model.wait()
        return (time.perf_counter() - began) / count

    once = sample(1)
    if once > TIMING_SECONDS:
        return once * 1e3
    count = max(1, min(100, int(TIMING_SECONDS / 15 / once)))
    return statistics.median(sample(count) for _ in range(max(3, min(15, int(TIMING_SECONDS / once))))) * 1e3


def _on_device(device: runtime.Device, stack: ExitStack, *groups: Arrays) -> list[dict[str, Any]]:
    """Copies in the GPU's memory, so that the latency leaves out the transfers."""
    from compiler.runtime.cuda import CudaBackend

    backend = stack.enter_context(closing(CudaBackend(device)))

    def copy(array: np.ndarray) -> SimpleNamespace:
        address = backend.allocate(max(array.nbytes, 1))
        stack.callback(backend.release, address)
        if array.size:
            backend.write(address, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        interface = {"version": 3, "shape": array.shape, "typestr": array.dtype.str, "data": (int(address), False)}
        return SimpleNamespace(__cuda_array_interface__=interface)

    return [{name: copy(array) for name, array in group.items()} for group in groups]
