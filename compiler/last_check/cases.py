"""Inputs for a whole workload, with the reference's outputs. A case stays in the child: it can be gigabytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from compiler import graph, reference
from compiler.ir.tensor import Tensor, Workload, topological
from compiler.last_check.exact import Exact
from compiler.measure import answers
from compiler.options import Options

if TYPE_CHECKING:
    from compiler.frontend.onnx.model import Model

Arrays: TypeAlias = dict[str, np.ndarray]
MODEL_FORMATS = ("onnx", "tensorflow")
PEER = "ONNX Runtime"
SAMPLES = 1024  # of each output of a definition
_HUGE, _FEWER_ROWS = 1 << 24, 64
TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Expected:
    source: str
    outputs: dict[str, tuple[np.ndarray | None, np.ndarray]]  # flat positions, or None for all, and the values there
    time_ms: float | None = None
    quantised: bool = False  # its activations, and not only its weights
    bfloat16: bool = False  # the model itself rounds to it


class Case:
    """`model` is there if ONNX Runtime is the reference, with the `constants` that stand for some of its inputs."""

    def __init__(
        self, inputs: Arrays, expected: Expected, model: "Model | None" = None, constants: Arrays | None = None
    ) -> None:
        self.inputs = {name: np.require(array, None, ["C", "A"]) for name, array in inputs.items()}
        self.expected, self.model, self.fed = expected, model, self.inputs | (constants or {})
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the reference's outputs
        # With run-time sizes or state:
        self.is_cut = False  # tensors fill only a corner of their room
        self.given = self.inputs  # those that the artifact takes
        self.earlier: list[Arrays] = []  # the inputs of the runs since a reset
        self.counted: dict[str, int] = {}  # for each output whose size depends on the data, an axis that does
        self.becomes: dict[str, str] = {}  # for each output that is state, its input
        # Later steps leave these:
        self.got: Arrays = {}  # the artifact's outputs, where they are expected
        self.results: Arrays = {}  # and whole, if they are a model's
        self.exact: Exact | None = None
        self.writers: dict[str, str | None] = {}  # for each stored tensor, the main node of its kernel


def from_peer(path: Path, options: Options, threads: int, ports: Sequence[graph.Port], given: Arrays | None) -> Case:
    from compiler.frontend.onnx.peer import Peer

    peer = Peer(path, options, threads)
    inputs = given or peer.generate({port.name: (port.shape, port.buffer.dtype.value) for port in ports})
    results, time_ms = peer.timed(inputs, TIMING_SECONDS)
    outputs = {name: (None, values.reshape(-1)) for name, values in results.items()}
    expected = Expected(PEER, dict(outputs), time_ms, peer.is_quantized, peer.has_bfloat16)
    case = Case(inputs, expected, peer.model, peer.constants)
    case.shapes = {name: values.shape for name, values in results.items()}
    return case


def _positions(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Both ends and random ones. Behind a huge intermediate, such as attention's scores, they lie in fewer rows."""
    if tensor.size <= SAMPLES:
        return np.arange(tensor.size)
    drawn = np.concatenate([[0, tensor.size - 1], rng.integers(0, tensor.size, SAMPLES)])
    largest = max((one.size for one in topological([tensor]) if one.body is not None), default=0)
    if len(tensor.shape) < 2 or largest < max(_HUGE, 4 * tensor.size):
        return drawn
    columns = drawn[2:].reshape(_FEWER_ROWS, -1) % tensor.shape[-1]
    columns[:, 0] = drawn[:_FEWER_ROWS] % tensor.shape[-1]
    return drawn[:_FEWER_ROWS, None] // tensor.shape[-1] * tensor.shape[-1] + columns


def from_numpy(workload: Workload, given: Arrays | None, seed: int = 1) -> Case:
    """The inputs that are not given are drawn."""
    drawn = [tensor for tensor in workload.inputs if tensor.name not in (given or {})]
    for positive in (False, True):
        rng = np.random.default_rng(seed)
        inputs = {t.name: answers.random_array(t.dtype.numpy, t.size, rng, positive).reshape(t.shape) for t in drawn}
        inputs |= given or {}
        values, outputs = {tensor: inputs[tensor.name] for tensor in workload.inputs}, {}
        for name, tensor in zip(workload.output_names, workload.outputs):
            where = _positions(tensor, rng)
            outputs[name] = (where.reshape(-1), reference.sample_tensor(tensor, values, where).reshape(-1))
        if not drawn or all(np.isfinite(found).all() for _, found in outputs.values()):
            break
    return Case(inputs, Expected("NumPy", dict(outputs)))
