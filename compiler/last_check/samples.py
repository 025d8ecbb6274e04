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


def problems(path: Path, graphs: Sequence[Graph]) -> list[Finding]:
    """An error unless the file fits one of the graphs. Found before tuning, so that no tuning is lost to it."""
    try:
        mismatches = [_read(path, graph) for graph in graphs]
    except _UNREADABLE as error:
        return [finding(Code.INVALID, f"The sample inputs are not a readable .npz file: {error}"[:400], HINT)]
    if all(isinstance(one, str) for one in mismatches):
        return [finding(Code.INVALID, f"The sample inputs do not fit: {mismatches[0]}", HINT)]
    return []


def load(path: Path, graph: Graph) -> dict[str, np.ndarray] | None:
    """None if the file is for another combination of sizes."""
    arrays = _read(path, graph)
    return None if isinstance(arrays, str) else arrays


def _read(path: Path, graph: Graph) -> dict[str, np.ndarray] | str:
    """The arrays, or why they do not fit. Headers are checked first, so a file cannot ask for more memory."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        for port in graph.inputs:
            if f"{port.name}.npy" not in archive.namelist():
                return f"{port.name} is missing; the file has {', '.join(held)[:400] or 'nothing'}."
            with archive.open(f"{port.name}.npy") as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
                if mismatch := _mismatch(port, shape, dtype):
                    return mismatch
                file.seek(0)
                arrays[port.name] = np.lib.format.read_array(file).astype(port.buffer.dtype.numpy, order="C")
    return arrays


def _mismatch(port: Port, shape: tuple[int, ...], dtype: np.dtype) -> str | None:
    wanted = port.buffer.dtype.numpy
    if shape == port.shape and dtype.kind in "biuf" and np.can_cast(dtype, wanted, "same_kind"):
        return None
    return f"{port.name} is {str(dtype)[:40]}{list(shape)}, and the workload takes {wanted}{list(port.shape)}."
