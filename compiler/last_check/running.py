"""Runs and times a finished artifact as its users will, in the last check's child."""

import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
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
    with runtime.open_artifact(folder, device=device) as model:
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
        case.results = {name: got[name].reshape(outputs[name].shape) for name in got if case.model}
        enter("time")
        return got, latency(model, device, case.inputs, outputs, TIMING_SECONDS)


@contextmanager
def opened(case: Case, folder: Path, device: runtime.Device) -> Iterator[Any]:
    """The artifact, with the state that the case starts from."""
    with runtime.open_artifact(folder, device=device) as model:
        for inputs in case.earlier:
            model.run(inputs)
        yield model


def profile(case: Case, folder: Path, device: runtime.Device) -> list[float]:
    """The milliseconds of each kernel call, timed in place."""
    with opened(case, folder, device) as model:
        return list(model.profile(case.given, TIMING_SECONDS))


def latency(model: Any, device: runtime.Device, inputs: Arrays, outputs: Arrays, seconds: float) -> float:
    """In milliseconds. On CUDA the arrays are on the device."""
    with ExitStack() as stack:
        arrays = _on_device(device, stack, inputs, outputs) if device.target.kind == "cuda" else [inputs, outputs]
        return latency_ms(model, arrays[0], arrays[1], seconds)


def latency_ms(
    model: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], seconds: float = TIMING_SECONDS
) -> float:
    """The median time of one run among several in a row, as a caller that keeps the device busy sees it."""
    run = model.bind(inputs, outputs, wait=False)

    def sample(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            run()
        model.wait()
        return (time.perf_counter() - began) / count

    once = sample(1)
    if once > seconds:
        return once * 1e3
    count = max(1, min(100, int(seconds / 15 / once)))
    return statistics.median(sample(count) for _ in range(max(3, min(15, int(seconds / once))))) * 1e3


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
