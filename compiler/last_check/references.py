"""The right answers of a workload with ranges or state, one run at a time, in the last check's child.

Neither reference knows of ranges: each takes the upload as it is, with its state among its inputs and outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from compiler import reference
from compiler.frontend import upload
from compiler.ir.arrays import kind
from compiler.ir.ports import Role
from compiler.ir.tensor import Workload
from compiler.last_check import cases
from compiler.last_check.cases import Arrays, Expected
from compiler.measure.rungs import shape
from compiler.options import Options

if TYPE_CHECKING:
    from compiler.frontend.onnx.model import Model

Ports: TypeAlias = Mapping[str, tuple[tuple[int, ...], str]]  # shapes and types


class Refused(Exception):
    """The reference has no answer at these sizes. The text is its own."""


@dataclass(frozen=True)
class Question:
    """One run, as plain data."""

    dims: Mapping[str, int]
    arrays: Ports  # that the caller gives
    flags: Mapping[str, bool]
    state: Ports
    becomes: Mapping[str, str]  # for each output that is state, its input
    counted: Mapping[str, int]  # for each output whose size depends on the data, an axis that does
    timed: bool
    samples: Path | None  # the inputs, or if their sizes are others, what the inputs are cut or repeated from


@dataclass(frozen=True)
class Answer:
    inputs: Arrays  # with the state
    expected: Expected  # without it
    shapes: dict[str, tuple[int, ...]]
    state: Arrays  # by output


def at_fixed_sizes(options: Options, dims: Mapping[str, int]) -> Options:
    """The options that read the upload for one run, with nothing kept between runs."""
    exact = {name: (dims[name],) if name in dims else sizes[:1] for name, sizes in options.dims.items()}
    exact |= {name: (dims[name],) for name in options.ranges if name in dims}
    return replace(options, dims=exact, ranges={}, state={})


class FromPeer:
    def __init__(self, path: Path, options: Options, threads: int) -> None:
        from compiler.frontend.onnx.peer import Peer

        self._peer = Peer(path, options, threads)
        self.model: Model | None = self._peer.model
        self.constants = self._peer.constants

    def answer(self, question: Question, known: Arrays, seed: int, seconds: float) -> Answer:
        from compiler.frontend.onnx.peer import PeerError
        from compiler.frontend.onnx.roles import Mask

        peer, ports = self._peer, {name: port for name, port in question.arrays.items() if name not in known}
        # Padding hides a sequence's end, where sizes go wrong, and some operators take the state's length from a mask.
        for name, (extents, dtype) in list(ports.items()) if question.state or seed % 2 else ():
            role = peer.usage.role(name, kind(dtype))
            if isinstance(role, Mask) and len(extents) <= 2:
                known = known | {name: np.full(ports.pop(name)[0], role.shown, dtype)}
        try:
            inputs = peer.generate(ports, known, seed) if ports else known
            results, time_ms = peer.timed(inputs, seconds * question.timed, runs=int(question.timed))
        except PeerError as error:
            raise Refused(str(error).rpartition("Status Message: ")[2]) from None
        state = {name: results[name] for name in question.becomes}
        outputs = {name: (None, values.reshape(-1)) for name, values in results.items() if name not in state}
        expected = Expected(cases.PEER, dict(outputs), time_ms, peer.is_quantized, peer.has_bfloat16)
        return Answer(inputs, expected, {name: results[name].shape for name in outputs}, state)


class FromNumpy:
    """The upload is read again for each run. It has been read under caps before, at larger sizes."""

    def __init__(self, path: Path, options: Options, threads: int) -> None:
        self._path, self._options = path, options
        self.model: Model | None = None
        self.constants: Arrays = {}

    def answer(self, question: Question, known: Arrays, seed: int, seconds: float) -> Answer:
        reading = upload.read(self._path, at_fixed_sizes(self._options, question.dims))
        if not reading.ready:
            raise Refused(next(found.message for found in reading.findings if found.severity == "error"))
        workload = next(
            w for w in reading.workloads if not w.sizing or w.sizing.flags.items() <= question.flags.items()
        )
        case = cases.from_numpy(workload, known, 1 + seed)
        tensors = dict(zip(workload.output_names, workload.outputs))
        whole = _whole(workload, case.inputs, list(tensors if workload.sizing else question.becomes))
        state = {name: whole.pop(name) for name in question.becomes}
        shown = [name for name in (whole if workload.sizing else tensors) if name not in state]
        outputs = {n: (None, whole[n].reshape(-1)) if n in whole else case.expected.outputs[n] for n in shown}
        shapes = {name: whole.get(name, tensors[name]).shape for name in shown}
        ports = {**question.arrays, **question.state}
        inputs = {name: case.inputs[name].reshape(extents) for name, (extents, _) in ports.items()}
        return Answer(inputs, replace(case.expected, outputs=outputs), shapes, state)


def _whole(workload: Workload, inputs: Arrays, names: list[str]) -> Arrays:
    """Some outputs. Those whose size depends on the data are cut to it, and the counts are left out."""
    tensors = dict(zip(workload.output_names, workload.outputs))
    given = {tensor: inputs[tensor.name] for tensor in workload.inputs}
    values = dict(zip(names, reference.evaluate([tensors[name] for name in names], given)))
    if workload.sizing is None:
        return values
    forms = dict(zip(workload.output_names, workload.sizing.outputs))
    counts = {name: int(values.pop(name).item()) for name, form in forms.items() if form.role is Role.COUNT}
    shapes = {name: shape(forms[name], {**workload.dims, **counts}) for name in values}
    return {
        name: array.reshape(-1)[: int(np.prod(shapes[name]))].reshape(shapes[name]) for name, array in values.items()
    }
