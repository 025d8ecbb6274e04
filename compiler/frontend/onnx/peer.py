"""The uploaded model in ONNX Runtime: the answers and the speed that an artifact is compared with."""

import statistics
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, numpy_helper

from compiler.frontend.onnx import cut, files, lookalikes, stand_ins, stepping
from compiler.frontend.onnx.model import Model, dtype_of, uses
from compiler.frontend.onnx.roles import Cache, Usage
from compiler.frontend.onnx.stepping import IR_VERSION, is_native
from compiler.ir.arrays import is_float, kind, saved_type
from compiler.options import Options

SLOW_SECONDS = 2.0  # Beside a run this long, what a first run pays for warming up does not count.
# By default it rounds the activations that meet quantised weights, and lets sums of byte products saturate.
_UNROUNDED, _UNSATURATED = {"session.qdq_matmulnbits_accuracy_level": "1"}, {"session.x64quantprecision": "1"}


@dataclass(frozen=True)
class _Run:
    inputs: Mapping[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    seconds: float


class PeerError(Exception):
    """ONNX Runtime cannot load or run the model. The text is its own."""


class Peer:
    """`outputs` names inner tensors to compute in place of the model's own outputs.

    A quantised model is timed as it is, but answers as exactly as ONNX Runtime can. Where it lacks the kernels, as it
    does for most of bfloat16, the model runs node by node and has no time.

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
        self.is_quantized = any(_rounds(node) and node.output[0] in live for node in model.graph.node)
        self.has_bfloat16 = _computes_in_bfloat16(model, live)
        self.model, self.usage = model, Usage(model)
        self.constants = {name: _constant(model, name, file) for name, file in options.constants.items()}
        self._threads, self._has_shortcuts = threads, any(map(_has_shortcut, model.graph.node))
        self._session = None if self.has_bfloat16 else self._exact_session()
        self._latest: _Run | None = None

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Inputs that the model does not take are ignored."""
        if self._has_shortcuts and self._session is not None:
            with suppress(PeerError):
                return self._in(self._session, inputs)
            # Its rewrite against saturation breaks some models, and it lacks kernels for some mixes of signs.
            results = self._in(None, inputs)
            self._session = None
            return results
        return self._in(self._session, inputs)

    def _exact_session(self) -> Any:
        if not self._has_shortcuts:
            return _session(self.model, self._threads)
        has_bytes = self.is_quantized or any(node.op_type in stand_ins.BYTE_PRODUCTS for node in self.model.graph.node)
        with suppress(PeerError):
            return _session(self.model, self._threads, _UNROUNDED | (_UNSATURATED if has_bytes else {}))
        return None

    def _in(self, session: Any, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        given = {name: array for name, array in {**inputs, **self.constants}.items() if name in self.inputs}
        try:
            if session is not None:
                return dict(zip(self.outputs, session.run(self.outputs, given)))
            found = {**self.model.weights, **given}
            for results in stepping.steps(self.model, given):
                found |= {name: value for name, value in results.items() if name in self.outputs}
            return {name: found[name] for name in self.outputs}
        except Exception as error:  # its exceptions share no other base
            raise PeerError(str(error)) from None

    @cached_property
    def _usual_session(self) -> Any:
        return _session(self.model, self._threads) if self._has_shortcuts else self._session

    def _seconds(self, inputs: Mapping[str, np.ndarray]) -> float:
        session, start = self._usual_session, time.perf_counter()
        self._in(session, inputs)
        return time.perf_counter() - start

    def _run(self, inputs: Mapping[str, np.ndarray]) -> _Run:
        start = time.perf_counter()
        self._latest = _Run(dict(inputs), self.run(inputs), time.perf_counter() - start)
        return self._latest

    def timed(
        self, inputs: Mapping[str, np.ndarray], seconds: float, runs: int = 3
    ) -> tuple[dict[str, np.ndarray], float | None]:
        """The outputs, and the median milliseconds of at least `runs` runs after one to warm up.

        A slow model runs only once, and not at all if `generate` has just run it on these very arrays.
        """
        first = self._latest
        if first is None or any(first.inputs.get(name) is not array for name, array in inputs.items()):
            first = self._run(inputs)
        if self.has_bfloat16 or (self._has_shortcuts and not runs):
            return first.outputs, None
        try:
            warming = self._seconds(inputs) if self._has_shortcuts else first.seconds
        except PeerError:
            return first.outputs, None
        if warming > SLOW_SECONDS or not runs:
            return first.outputs, warming * 1000
        times: list[float] = []
        while len(times) < runs or (sum(times) < seconds and len(times) < 1000):
            times.append(self._seconds(inputs))
        return first.outputs, statistics.median(times) * 1000

    def sample(self, name: str, shape: Sequence[int], dtype: str, random: np.random.Generator) -> np.ndarray:
        """A value that the model could meet in use."""
        return lookalikes.draw(self.usage.role(name, kind(dtype)), shape, np.dtype(dtype), random)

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
        roles = {name: self.usage.role(name, kind(array.dtype)) for name, array in inputs.items()}
        inputs |= given or {}
        outputs = self._run(inputs).outputs
        if lost := _count_nan(outputs):
            # Between 0.25 and 1, logarithms, roots and inverse sines are defined.
            plain = [name for name, role in roles.items() if is_float(inputs[name]) and role is None]
            positive = {name: np.asarray(random.uniform(0.25, 1, ports[name][0]), ports[name][1]) for name in plain}
            if _count_nan(others := self.run(inputs | positive)) < lost:
                inputs, outputs = inputs | positive, others
        caches = {name: role for name, role in roles.items() if isinstance(role, Cache) and inputs[name].size}
        return inputs | {
            name: lookalikes.refilled(cache, inputs[name], outputs[cache.output]) for name, cache in caches.items()
        }


def _count_nan(outputs: Mapping[str, np.ndarray]) -> int:
    return sum(int(np.count_nonzero(values != values)) for values in outputs.values())


def _rounds(node: NodeProto) -> bool:
    """Whether it quantises what it reads or computes."""
    return node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm", "DynamicQuantize"))


def _has_shortcut(node: NodeProto) -> bool:
    is_rough = any(one.name == "accuracy_level" and one.i > 1 for one in node.attribute)
    return is_rough or node.op_type == "DequantizeLinear" or node.op_type in stand_ins.BYTE_PRODUCTS


def _computes_in_bfloat16(model: Model, live: Container[str]) -> bool:
    """Weights that are cast before they are used do not count."""
    for node in model.graph.node:
        if any(one.name in ("to", "output_dtype") and one.i == TensorProto.BFLOAT16 for one in node.attribute):
            return True
        is_cast = node.op_type == "Cast" and node.output[0] not in live
        if not is_cast and any(stand_ins.is_bfloat16(model.weights.get(name)) for name in uses(node)):
            return True
    ports = (*model.graph.input, *model.graph.output)
    return any(port.type.tensor_type.elem_type == TensorProto.BFLOAT16 for port in ports)


def _constant(model: Model, name: str, file: Path) -> np.ndarray:
    array: np.ndarray = np.load(file)
    declared = (dtype_of(port.type.tensor_type.elem_type) for port in model.graph.input if port.name == name)
    return array.view(saved_type(array.dtype, dtype)) if (dtype := next(declared, None)) else array


def _session(model: Model, threads: int | None, exactly: Mapping[str, str] | None = None) -> Any:
    proto = model.skeleton()
    proto.ir_version = min(proto.ir_version, IR_VERSION)
    for value in proto.graph.output:
        value.ClearField("type")  # exporters declare shapes that hold only for their example
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads or 0, 4
    if exactly:
        for node in proto.graph.node:
            stand_ins.drop_accuracy_level(node)
        for key, setting in exactly.items():
            settings.add_session_config_entry(key, setting)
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
