"""Inputs for a whole workload, with the reference's outputs. A case stays in the child: it can be gigabytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from compiler import graph, reference
from compiler.ir.tensor import Workload
from compiler.last_check.exact import Exact
from compiler.measure import answers
from compiler.options import Options

if TYPE_CHECKING:
    from compiler.frontend.onnx.model import Model

Arrays: TypeAlias = dict[str, np.ndarray]
MODEL_FORMATS = ("onnx", "tensorflow")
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
    """`model` is there if ONNX Runtime is the reference, with the `constants` that stand for some of its inputs."""

    def __init__(
        self, inputs: Arrays, expected: Expected, model: "Model | None" = None, constants: Arrays | None = None
    ) -> None:
        self.inputs = {name: np.require(array, None, ["C", "A"]) for name, array in inputs.items()}
        self.expected, self.model, self.fed = expected, model, self.inputs | (constants or {})
        # Later steps leave these:
        self.got: Arrays = {}  # the artifact's outputs, where they are expected
        self.exact: Exact | None = None
        self.writers: dict[str, str | None] = {}  # for each stored tensor, the main node of its kernel


def from_peer(path: Path, options: Options, threads: int, ports: Sequence[graph.Port], given: Arrays | None) -> Case:
    from compiler.frontend.onnx.peer import Peer

    peer = Peer(path, options, threads)
    inputs = given or peer.generate({port.name: (port.shape, port.buffer.dtype.value) for port in ports})
    results, time_ms = peer.timed(inputs, TIMING_SECONDS)
    outputs = {name: (None, values.reshape(-1)) for name, values in results.items()}
    expected = Expected(PEER, dict(outputs), time_ms, peer.is_quantized)
    return Case(inputs, expected, peer.model, peer.constants)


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
