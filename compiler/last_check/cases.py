"""Inputs for a whole workload, with the reference's outputs. A case stays in the child: it can be gigabytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from compiler import graph, reference
from compiler.ir.tensor import Workload
from compiler.measure import answers
from compiler.options import Options

Arrays: TypeAlias = dict[str, np.ndarray]
PEER = "ONNX Runtime"
SAMPLES = 1024  # of each output of a definition
TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Expected:
    source: str
    outputs: dict[str, tuple[np.ndarray | None, np.ndarray]]  # flat positions, or None for all, and the values there
    time_ms: float | None = None
    quantised: bool = False


class Case:
    def __init__(self, inputs: Arrays, expected: Expected) -> None:
        self.inputs = {name: np.require(array, None, ["C", "A"]) for name, array in inputs.items()}
        self.expected = expected


def from_peer(path: Path, options: Options, threads: int, ports: Sequence[graph.Port], given: Arrays | None) -> Case:
    from compiler.frontend.onnx.peer import Peer

    peer, rng = Peer(path, options, threads), np.random.default_rng(0)
    inputs = given or {port.name: peer.sample(port.name, port.shape, port.buffer.dtype.value, rng) for port in ports}
    outputs = {name: (None, values.reshape(-1)) for name, values in peer.run(inputs).items()}
    return Case(inputs, Expected(PEER, dict(outputs), peer.time(inputs, TIMING_SECONDS), peer.is_quantized))


def from_numpy(workload: Workload, given: Arrays | None) -> Case:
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
    return Case(inputs, Expected("NumPy", dict(outputs)))
