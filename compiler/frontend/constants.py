"""Inputs whose values are known at build time."""

from collections.abc import Container, Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from compiler.findings import Action, Code, Fix, Rejected, finding
from compiler.frontend.exhaustion import reraise_if_exhausted
from compiler.frontend.reading import Reading
from compiler.ir.arrays import saved_type
from compiler.ir.ports import Role
from compiler.ir.tensor import Tensor, Workload


def bind(reading: Reading, files: Mapping[str, Path]) -> Reading:
    """Raises Rejected."""
    if not files or not reading.workloads:
        return reading
    arrays: dict[str, np.ndarray] = {}
    for workload in reading.workloads:
        inputs = {x.name: x for x in workload.inputs if not x.sizes}
        forms = dict(zip(inputs, workload.sizing.inputs if workload.sizing else ()))
        for name, path in files.items():
            if name not in inputs:
                hint = f"Its inputs are: {', '.join(list(inputs)[:20])}."
                message = f"values are given for {name}, which is not an input"
                example = {"constant": f"{next(iter(inputs), 'NAME')}={path.name}"}
                raise Rejected(finding(Code.INVALID, message, hint, fix=Fix("Name an input", example, Action.ASK)))
            if name in forms and (forms[name].role is Role.STATE or forms[name].extents != forms[name].capacity):
                why = "is state" if forms[name].role is Role.STATE else "has a dimension with a range"
                hint = "A constant has one shape and one value: leave it an input, or give its dimensions one size."
                raise Rejected(finding(Code.INVALID, f"values are given for {name}, which {why}", hint))
            if name not in arrays or arrays[name].shape != inputs[name].shape:
                arrays[name] = _load(path, inputs[name])
            # Nothing else holds the tensor yet, and this spares rebuilding all that reads it.
            object.__setattr__(inputs[name], "data", arrays[name])
    return replace(
        reading,
        workloads=tuple(_without(workload, files) for workload in reading.workloads),
        inputs=tuple(x for x in reading.inputs if x.name not in files),
    )


def _without(workload: Workload, names: Container[str]) -> Workload:
    kept = [x.name not in names for x in workload.inputs]
    sizing = workload.sizing and replace(workload.sizing, inputs=tuple(compress(workload.sizing.inputs, kept)))
    return replace(workload, inputs=tuple(compress(workload.inputs, kept)), sizing=sizing)


def _load(path: Path, tensor: Tensor) -> np.ndarray:
    hint = f"Save a {tensor.dtype} array of shape {tensor.shape} with numpy.save."
    if tensor.dtype.is_nibble:
        low, high = tensor.dtype.limits
        hint = f"Save integers from {low} to {high}, in an array of shape {tensor.shape}, with numpy.save."
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        reraise_if_exhausted(error)
        raise Rejected(
            finding(Code.INVALID, f"{path.name} cannot be read as a .npy file: {error}", hint, tensor.origin)
        ) from None
    array = array.view(saved_type(array.dtype, tensor.dtype))
    if tensor.dtype.is_nibble and array.dtype.kind in "iu" and np.array_equal(array, array.clip(*tensor.dtype.limits)):
        array = array.astype(tensor.dtype.numpy)
    if array.shape != tensor.shape or array.dtype.name != tensor.dtype:
        message = f"{path.name} holds {array.dtype.name}{list(array.shape)}, but the input is {tensor!r}"
        raise Rejected(finding(Code.INVALID, message, hint, tensor.origin))
    return np.asarray(array, tensor.dtype.numpy, order="C")
