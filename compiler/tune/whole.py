"""What the last check runs in a child: a whole workload, in ONNX Runtime, in NumPy or as an artifact."""

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from compiler import graph, reference, runtime
from compiler.ir.tensor import Workload
from compiler.options import Options
from compiler.targets import Target
from compiler.tune import answers, space
from compiler.tune.child import enter
from compiler.tune.records import Json
from compiler.tune.task import uses

Arrays: TypeAlias = dict[str, np.ndarray]
PEER = "ONNX Runtime"
SAMPLES = 1024  # of each output of a definition
TIMING_SECONDS = 0.3
PROBES = 24  # tensors compared in each round of the search for a first difference
_inputs: Arrays = {}  # those of the latest reference. They stay in the child, since they can be gigabytes.


@dataclass(frozen=True)
class Expected:
    source: str
    uploaded: bool
    outputs: dict[str, tuple[np.ndarray | None, np.ndarray]]  # flat positions, or None for all, and the values there
    time_ms: float | None = None
    quantised: bool = False


def ask_peer(path: Path, options: Options, threads: int, ports: Sequence[graph.Port], given: Arrays | None) -> Expected:
    from compiler.frontend.onnx.peer import Peer

    enter("reference")
    peer, rng = Peer(path, options, threads), np.random.default_rng(0)
    inputs = given or {port.name: peer.sample(port.name, port.shape, port.buffer.dtype.value, rng) for port in ports}
    outputs = {name: (None, values.reshape(-1)) for name, values in peer.run(inputs).items()}
    _keep(inputs)
    return Expected(PEER, bool(given), dict(outputs), peer.time(inputs, TIMING_SECONDS), peer.is_quantized)


def ask_reference(workload: Workload, given: Arrays | None) -> Expected:
    enter("reference")
    for positive in (False, True):
        rng = np.random.default_rng(1)
        inputs = given or {
            t.name: answers.random_array(t.dtype.numpy, t.size, rng, positive).reshape(t.shape) for t in workload.inputs
        }
        values, outputs = {tensor: inputs[tensor.name] for tensor in workload.inputs}, {}
        for name, tensor in zip(workload.output_names, workload.outputs):
            where = np.arange(min(tensor.size, SAMPLES))
            if tensor.size > SAMPLES:
                where = np.concatenate([[0, tensor.size - 1], rng.integers(0, tensor.size, SAMPLES)])
            outputs[name] = (where, reference.sample_tensor(tensor, values, where))
        if given or all(np.isfinite(found).all() for _, found in outputs.values()):
            break
    _keep(inputs)
    return Expected("NumPy", bool(given), dict(outputs))


def _keep(inputs: Arrays) -> None:
    _inputs.clear()
    _inputs.update({name: np.require(array, None, ["C", "A"]) for name, array in inputs.items()})


def run(folder: Path, device: runtime.Device, positions: Mapping[str, np.ndarray | None]) -> tuple[Arrays, float]:
    """The artifact's outputs for the reference's inputs at some flat positions, and its latency in milliseconds."""
    enter("load")
    with runtime.open_artifact(folder, device=device) as model, ExitStack() as stack:
        enter("run")
        outputs = model.run(_inputs)
        # The second run, into poisoned outputs, is the one that is judged: it also meets what the first left behind.
        for array in outputs.values():
            array.reshape(-1).view(np.uint8).fill(0xFF)
        model.run(_inputs, outputs)
        flat = {name: array.reshape(-1) for name, array in outputs.items()}
        got = {name: flat[name].copy() if where is None else flat[name][where] for name, where in positions.items()}
        enter("time")
        if device.target.kind == "cuda":
            return got, latency_ms(model, *_on_device(device, stack, _inputs, outputs))
        return got, latency_ms(model, _inputs, outputs)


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


def first_difference(
    path: Path,
    options: Options,
    target: Target,
    schedules: Mapping[str, Json],
    device: runtime.Device,
    rule: answers.Rule,
) -> str | None:
    """The first node whose output disagrees with ONNX Runtime's, in a model whose own outputs do.

    An exposed tensor cannot be fused away, and exposing all would hide a fault of fusion. So each round exposes a few,
    and the next looks between the last that agreed and the first that did not.
    """
    from compiler.frontend import read
    from compiler.frontend.onnx.peer import Peer

    enter("compare")
    peer = Peer(path, options)
    suspects, finals, culprit = peer.tensors, peer.outputs, None
    del peer
    while suspects:
        probes = sorted({*range(len(suspects) - 1, -1, -max(1, len(suspects) // PROBES))})
        names = tuple(dict.fromkeys([*(suspects[i][1] for i in probes), *finals]))
        (workload,) = read(path, replace(options, outputs=names)).workloads
        ours = _run_graph(graph.build(workload, target), target, schedules, device, _inputs)
        theirs = Peer(path, options, outputs=names).run(_inputs)
        wrong = (i for i in probes if not rule.judge("", ours[suspects[i][1]], theirs[suspects[i][1]])["ok"])
        if (first := next(wrong, None)) is None:
            agreed = len(suspects)
        else:
            culprit, agreed = suspects[first][0], max((i + 1 for i in probes if i < first), default=0)
        suspects = suspects[agreed:first]
    return culprit


def _run_graph(
    built: graph.Graph, target: Target, schedules: Mapping[str, Json], device: runtime.Device, inputs: Arrays
) -> Arrays:
    programs = {}
    for use in uses([built]):
        schedule = schedules.get(use.kernel.hash) or space.make_task(use, target)[0].info.default
        programs[use.kernel.hash] = space.lower(use.kernel, schedule, target)
    with runtime.Executable(built, programs, target, device) as executable:
        results = executable.run([inputs[port.name] for port in built.inputs])
    return {port.name: result for port, result in zip(built.outputs, results)}
