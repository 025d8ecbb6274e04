"""The uploaded model in ONNX Runtime: the answers and the speed that an artifact is compared with."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, numpy_helper

from compiler.frontend.onnx import cut, files, lookalikes
from compiler.frontend.onnx.model import Model
from compiler.frontend.onnx.roles import Cache, Usage
from compiler.frontend.onnx.stepping import IR_VERSION, is_native
from compiler.options import Options

SLOW_SECONDS = 2.0  # Beside a run this long, what a first run pays for warming up does not count.


@dataclass(frozen=True)
class _Run:
    inputs: Mapping[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    seconds: float


class PeerError(Exception):
    """ONNX Runtime cannot load or run the model. The text is its own."""


class Peer:
    """`outputs` names inner tensors to compute in place of the model's own outputs.

    Raises Rejected for an upload that cannot be read, and PeerError.
    """

    def __init__(
        self, path: Path, options: Options, threads: int | None = None, outputs: Sequence[str] | None = None
    ) -> None:
        model = cut.cut(files.load(path), replace(options, outputs=tuple(outputs)) if outputs else options)
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        live = cut.live_tensors(model)
        self.tensors = [(node.name, name) for node in model.graph.node for name in node.output if name in live]
        self.is_quantized = any("Quantize" in node.op_type or "QLinear" in node.op_type for node in model.graph.node)
        self.model, self.usage = model, Usage(model)
        self.constants = {name: np.load(file) for name, file in options.constants.items()}
        self._session = _session(model, threads)
        self._latest: _Run | None = None

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Inputs that the model does not take are ignored."""
        given = {**inputs, **self.constants}
        try:
            results = self._session.run(self.outputs, {name: given[name] for name in self.inputs if name in given})
        except Exception as error:  # its exceptions share no other base
            raise PeerError(str(error)) from None
        return dict(zip(self.outputs, results))

    def _run(self, inputs: Mapping[str, np.ndarray]) -> _Run:
        start = time.perf_counter()
        self._latest = _Run(dict(inputs), self.run(inputs), time.perf_counter() - start)
        return self._latest

    def timed(
        self, inputs: Mapping[str, np.ndarray], seconds: float, runs: int = 3
    ) -> tuple[dict[str, np.ndarray], float]:
        """The outputs, and the median milliseconds of at least `runs` runs after one to warm up.

        A slow model runs only once, and not at all if `generate` has just run it on these very arrays.
        """
        first = self._latest
        if first is None or any(first.inputs.get(name) is not array for name, array in inputs.items()):
            first = self._run(inputs)
        if first.seconds > SLOW_SECONDS or not runs:
            return first.outputs, first.seconds * 1000
        times: list[float] = []
        while len(times) < runs or (sum(times) < seconds and len(times) < 1000):
            times.append(self._run(inputs).seconds)
        return first.outputs, statistics.median(times) * 1000

    def sample(self, name: str, shape: Sequence[int], dtype: str, random: np.random.Generator) -> np.ndarray:
        """A value that the model could meet in use."""
        return lookalikes.draw(self.usage.role(name, np.dtype(dtype).kind), shape, np.dtype(dtype), random)

    def generate(
        self,
        ports: Mapping[str, tuple[Sequence[int], str]],
        given: Mapping[str, np.ndarray] | None = None,
        seed: int = 0,
    ) -> dict[str, np.ndarray]:
        """Inputs of these shapes and types, and those that are `given`.

        Caches hold the model's own entries, and NaN is avoided if it can be.
        """
        random = np.random.default_rng(seed)
        inputs = {name: self.sample(name, shape, dtype, random) for name, (shape, dtype) in ports.items()}
        roles = {name: self.usage.role(name, array.dtype.kind) for name, array in inputs.items()}
        inputs |= given or {}
        outputs = self._run(inputs).outputs
        if lost := _count_nan(outputs):
            # Between 0.25 and 1, logarithms, roots and inverse sines are defined.
            plain = [name for name, role in roles.items() if inputs[name].dtype.kind == "f" and role is None]
            positive = {name: np.asarray(random.uniform(0.25, 1, ports[name][0]), ports[name][1]) for name in plain}
            if _count_nan(others := self.run(inputs | positive)) < lost:
                inputs, outputs = inputs | positive, others
        caches = {name: role for name, role in roles.items() if isinstance(role, Cache) and inputs[name].size}
        return inputs | {
            name: lookalikes.refilled(cache, inputs[name], outputs[cache.output]) for name, cache in caches.items()
        }


def _count_nan(outputs: Mapping[str, np.ndarray]) -> int:
    return sum(int(np.count_nonzero(values != values)) for values in outputs.values())


def _session(model: Model, threads: int | None) -> Any:
    proto = model.skeleton()
    proto.ir_version = min(proto.ir_version, IR_VERSION)
    for value in proto.graph.output:
        value.ClearField("type")  # exporters declare shapes that hold only for their example
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads or 0, 4
    external = [tensor for tensor in proto.graph.initializer if tensor.data_location == TensorProto.EXTERNAL]
    names = [tensor.name for tensor in external if is_native(model.weights[tensor.name].dtype)]
    # It takes no array of a type that NumPy lacks, so such a weight is given as the content of a file.
    contents = {
        tensor.external_data[0].value: numpy_helper.from_array(model.weights[tensor.name]).raw_data
        for tensor in external
        if not is_native(model.weights[tensor.name].dtype)
    }
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(model.weights[name]) for name in names]
    try:
        if names:
            settings.add_external_initializers(names, weights)
        if contents:
            buffers = list(contents.values())
            settings.add_external_initializers_from_files_in_memory(list(contents), buffers, list(map(len, buffers)))
        return onnxruntime.InferenceSession(proto.SerializeToString(), settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise PeerError(str(error)) from None
