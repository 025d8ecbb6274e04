"""Inputs whose values are known at build time."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from compiler.findings import Action, Code, Fix, Rejected, finding
from compiler.frontend.exhaustion import reraise_if_exhausted
from compiler.frontend.reading import Reading
from compiler.ir.tensor import Tensor


def bind(reading: Reading, files: Mapping[str, Path]) -> Reading:
    """Raises Rejected."""
    if not files or not reading.workloads:
        return reading
    arrays: dict[str, np.ndarray] = {}
    for workload in reading.workloads:
        inputs = {x.name: x for x in workload.inputs}
        for name, path in files.items():
            if name not in inputs:
                hint = f"Its inputs are: {', '.join(list(inputs)[:20])}."
                message = f"values are given for {name}, which is not an input"
                example = {"constant": f"{next(iter(inputs), 'NAME')}={path.name}"}
                raise Rejected(finding(Code.INVALID, message, hint, fix=Fix("Name an input", example, Action.ASK)))
            if name not in arrays or arrays[name].shape != inputs[name].shape:
                arrays[name] = _load(path, inputs[name])
            # Nothing else holds the tensor yet, and this spares rebuilding all that reads it.
            object.__setattr__(inputs[name], "data", arrays[name])
    return replace(
        reading,
        workloads=tuple(
            replace(w, inputs=tuple(x for x in w.inputs if x.name not in files)) for w in reading.workloads
        ),
        inputs=tuple(x for x in reading.inputs if x.name not in files),
    )


def _load(path: Path, tensor: Tensor) -> np.ndarray:
    hint = f"Save a {tensor.dtype} array of shape {tensor.shape} with numpy.save."
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        reraise_if_exhausted(error)
        raise Rejected(
            finding(Code.INVALID, f"{path.name} cannot be read as a .npy file: {error}", hint, tensor.origin)
        ) from None
    if array.shape != tensor.shape or array.dtype.name != tensor.dtype:
        message = f"{path.name} holds {array.dtype.name}{list(array.shape)}, but the input is {tensor!r}"
        raise Rejected(finding(Code.INVALID, message, hint, tensor.origin))
    return np.asarray(array, tensor.dtype.numpy, order="C")
