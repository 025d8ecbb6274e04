"""Inputs that a user gives for the last check: an .npz file with an array for each input, by name."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from compiler.findings import Code, Finding, finding
from compiler.graph import Graph, Port

HINT = "Save one array for each input: numpy.savez(file, **{name: array})."
_UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, SyntaxError, zipfile.BadZipFile, zlib.error)


class _Unfit(Exception):
    """Why a file is not for a graph."""


def problems(path: Path, graphs: Sequence[Graph]) -> list[Finding]:
    """An error unless the file fits one of the graphs. Found before tuning, so that no tuning is lost to it."""
    reasons = []
    try:
        for graph in graphs:
            try:
                return _changed_by_cast(path, _read(path, graph), graph)
            except _Unfit as reason:
                reasons.append(str(reason))
    except _UNREADABLE as error:
        return [refusal(path, f"are not a readable .npz file: {error}"[:400])]
    if len(graphs) == 1:
        return [refusal(path, f"do not fit: {reasons[0]}")]
    sizes = [", ".join(f"{name}={size}" for name, size in graph.dims.items()) for graph in graphs]
    listed = "; ".join(sizes[:8]) + ("; ..." if len(sizes) > 8 else "")
    return [refusal(path, f"do not fit any of the sizes ({listed}). At {sizes[0]}, {reasons[0]}")]


def load(path: Path, graph: Graph) -> dict[str, np.ndarray] | None:
    """None if the file is for another combination of sizes."""
    try:
        arrays = _read(path, graph)
    except _Unfit:
        return None
    return {port.name: arrays[port.name].astype(port.buffer.dtype.numpy, "C", copy=False) for port in graph.inputs}


def refusal(path: Path, predicate: str, hint: str = HINT) -> Finding:
    return finding(Code.INVALID, f"The sample inputs in {path.name} {predicate}", hint)


def _read(path: Path, graph: Graph) -> dict[str, np.ndarray]:
    """The arrays in the file's own types. Headers are checked first, so a file cannot ask for more memory."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        for port in graph.inputs:
            if f"{port.name}.npy" not in archive.namelist():
                raise _Unfit(f"{port.name} is missing; the file has {', '.join(held)[:400] or 'nothing'}.")
            with archive.open(f"{port.name}.npy") as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
                _require_fit(port, shape, dtype)
                file.seek(0)
                arrays[port.name] = np.lib.format.read_array(file)
    return arrays


def _require_fit(port: Port, shape: tuple[int, ...], dtype: np.dtype) -> None:
    wanted = port.buffer.dtype.numpy
    if dtype.hasobject:
        raise _Unfit(f"{port.name} holds Python objects, as a ragged list or a dict is saved, and not numbers.")
    if shape != port.shape or dtype.kind not in ("biuf" if wanted.kind == "f" else "biu"):
        raise _Unfit(
            f"{port.name} is {str(dtype)[:40]}{list(shape)}, and the workload takes {wanted}{list(port.shape)}."
        )


def _changed_by_cast(path: Path, arrays: dict[str, np.ndarray], graph: Graph) -> list[Finding]:
    """Floats may be rounded, but must stay finite. Integers must keep their values."""
    for port in graph.inputs:
        array, wanted = arrays[port.name], port.buffer.dtype.numpy
        with np.errstate(all="ignore"):
            cast = array.astype(wanted, copy=False)
        lost = np.isfinite(array) & ~np.isfinite(cast) if wanted.kind == "f" else cast != array
        if lost.any():
            cause = f"{port.name} holds {array[lost][0]}, which becomes {cast[lost][0]} as {wanted}."
            return [refusal(path, f"do not survive the cast: {cause}", f"Save values that {wanted} can hold.")]
    return []
