"""ONNX's standard backend interface: `prepare(model, device).run(inputs)`.

A model is compiled, with default schedules, when it first runs, and again for other input shapes or other values of
the small inputs that decide a shape. A model that cannot be compiled raises `Refused`.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from compiler import graph, runtime
from compiler.compilation import compile
from compiler.findings import Code, Finding, Rejected, UsageError, errors
from compiler.frontend.onnx import bundle, cut, dimensions, read_model
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.importer import import_graph
from compiler.frontend.onnx.model import unpack
from compiler.options import Options

KEPT_BUILDS = 8


class Refused(Rejected):
    """`findings` has every cause; its `code` is `unsupported` for a valid model that Tuneyard cannot compile."""

    def __str__(self) -> str:
        return "\n".join(f"{found.code}: {found.message}" for found in self.findings)


@dataclass(frozen=True)
class _Build:
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, np.ndarray]  # of the inputs that it was specialised on
    executable: runtime.Executable

    def fits(self, inputs: Mapping[str, np.ndarray]) -> bool:
        same_shapes = all(inputs[name].shape == shape for name, shape in self.shapes.items())
        return same_shapes and all(np.array_equal(inputs[name], value) for name, value in self.values.items())


class Prepared(base.BackendRep):
    def __init__(self, proto: ModelProto, device: runtime.Device) -> None:
        own = ModelProto()
        own.CopyFrom(proto)
        try:
            no_files = functools.partial(bundle.Bundle({}).beside, "")
            self._model = cut.cut(unpack(proto.graph.name or "model", own, no_files), Options())
        except Rejected as rejection:
            raise Refused(rejection.findings) from None
        interface = dimensions.interface(self._model, self._model, Options())
        found = [*interface.findings, *import_graph(self._model, [], Constants()).findings]
        _require([one for one in found if one.code != Code.UNBOUND_DIMENSION])
        self._types = {signature.name: signature.dtype for signature in interface.inputs}
        self._order = [value.name for value in proto.graph.output]  # which may repeat a name
        self._results = base.namedtupledict("Outputs", self._order)
        self._device = device
        self._builds: list[_Build] = []
        self._lock = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs by name or in the model's order. The outputs can be indexed by position or by name."""
        given = self._named(inputs)
        with self._lock:
            build = next((one for one in self._builds if one.fits(given)), None) or self._build(given)
            arrays = build.executable.run([given[port.name] for port in build.executable.inputs])
        by_name = dict(zip([value.name for value in self._model.graph.output], arrays))
        return self._results(*[by_name[name] for name in self._order])

    def _named(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            if len(listed) != len(self._types):
                raise ValueError(f"The model takes {len(self._types)} inputs, {list(self._types)}, not {len(listed)}.")
            inputs = dict(zip(self._types, listed))
        if inputs.keys() != self._types.keys():
            raise ValueError(f"The model takes the inputs {list(self._types)}, not {list(inputs)}.")
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        for name, array in arrays.items():
            if array.dtype.name != self._types[name]:
                raise TypeError(f"The input {name!r} must be {self._types[name]}, not {array.dtype.name}.")
        return arrays

    def _build(self, inputs: Mapping[str, np.ndarray]) -> _Build:
        shapes, constants = {name: array.shape for name, array in inputs.items()}, Constants(inputs)
        reading = read_model(self._model, Options(shapes=shapes), constants)
        _require(reading.findings)
        target = self._device.target
        built = [graph.build(workload, target) for workload in reading.workloads]  # one for each value of a flag
        _require([found for one in built for found in one.findings])
        compiled = compile(built, target)
        _require([found for kernel in compiled.kernels.values() for found in kernel.findings])
        values = {name: inputs[name].copy() for name in constants.consulted}
        self._builds.append(_Build(shapes, values, runtime.Executable(built, compiled.programs, target, self._device)))
        if len(self._builds) > KEPT_BUILDS:
            self._builds.pop(0).executable.close()
        return self._builds[-1]


def _require(findings: Sequence[Finding]) -> None:
    if problems := errors(findings):
        raise Refused(problems)


@functools.cache
def _find_device(name: str) -> runtime.Device | None:
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "opencl"):
        return None
    return next((one for one in runtime.probe([kind]).devices if str(one.index) == (index or "0")), None)


class Backend(base.Backend):
    """Devices are CPU, CUDA and OPENCL, with an optional index: CUDA:1."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if (found := _find_device(device)) is None:
            raise UsageError(f"This machine has no device {device!r}.")
        return Prepared(model, found)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` may be given; by default it is the newest."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
        given = [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in arrays.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", given, results), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _find_device(device) is not None


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
