"""Inputs that a user gives for the last check: an .npz file with an array for each input, by name."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from compiler.findings import Code, Finding, finding
from compiler.graph import Graph, Port
from compiler.ir import formula
from compiler.ir.arrays import kind, saved_type
from compiler.ir.dtype import DType
from compiler.measure import rungs
from compiler.measure.rungs import Rung, Sizes
from compiler.tune.sizes import size_text

HINT = "Save one array for each input: numpy.savez(file, **{name: array})."
_NOT_BUILT = "nothing is built for"
_UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, SyntaxError, zipfile.BadZipFile, zlib.error)


class _Unfit(Exception):
    """Why a file is not for a graph."""


@dataclass(frozen=True)
class Placed:
    """A file of samples in the graph that it fits."""

    file: Path
    number: int  # of the graph
    dims: dict[str, int]
    inputs: dict[str, np.ndarray]  # with the state as a reset leaves it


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
    if graphs[0].sizing:
        telling = min(reasons, key=lambda reason: reason.startswith(_NOT_BUILT))
        return [refusal(path, f"do not fit: {_outside_ranges(path, graphs) or telling}")]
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
    return {p.name: arrays[p.name].astype(p.buffer.dtype.numpy, "C", copy=False) for p in rungs.arrays(graph)}


def placed(files: Sequence[Path], graphs: Sequence[Graph]) -> Iterator[Placed]:
    """Each file in the first of a ladder's rungs that takes it."""
    for file in files:
        for number, rung in enumerate(rungs.ladder(graphs)):
            if (arrays := load(file, rung.graph)) is not None:
                sizes = _sizes(rung, {name: array.shape for name, array in arrays.items()})
                types = {port.name: port.buffer.dtype.numpy for port in rung.graph.inputs}
                state = {
                    name: np.zeros(shape, types[name])
                    for name, shape in rung.shapes(sizes).items()
                    if name not in arrays
                }
                yield Placed(file, number, rung.dims(sizes), arrays | state)
                break


def resized(path: Path, ports: Mapping[str, tuple[tuple[int, ...], str]]) -> dict[str, np.ndarray]:
    """The arrays of a file that `load` has taken, cut or repeated to these shapes. One that is empty is left out."""
    with np.load(path) as file:
        arrays = {name: _typed(file[name], DType(dtype)).astype(dtype) for name, (_, dtype) in ports.items()}
    return {
        name: array[np.ix_(*[np.arange(n) % held for n, held in zip(ports[name][0], array.shape)])]
        if array.ndim
        else array
        for name, array in arrays.items()
        if array.size
    }


def refusal(path: Path, predicate: str, hint: str = HINT) -> Finding:
    return finding(Code.INVALID, f"The sample inputs in {path.name} {predicate}", hint)


def _read(path: Path, graph: Graph) -> dict[str, np.ndarray]:
    """The arrays in the file's own types. Headers are checked first, so a file cannot ask for more memory."""
    arrays, headers, ports = {}, _headers(path, graph), rungs.arrays(graph)
    for rung in rungs.ladder([graph]):
        sizes = _sizes(rung, {name: shape for name, (shape, _) in headers.items()})
        if not rung.holds(sizes):
            raise _Unfit(f"{_NOT_BUILT} {size_text(sizes)}.")
        ports = [replace(port, shape=rungs.shape(rung.inputs[port.name], sizes)) for port in ports]
    for port in ports:
        _require_fit(port, *headers[port.name])
    with zipfile.ZipFile(path) as archive:
        for port in ports:
            with archive.open(f"{port.name}.npy") as file:
                arrays[port.name] = _typed(np.lib.format.read_array(file), port.buffer.dtype)
    for name, value in graph.sizing.flags.items() if graph.sizing else ():
        if bool(arrays[name].item()) != value:
            raise _Unfit(f"{_NOT_BUILT} {name}={not value} at these sizes.")
    return arrays


def _typed(array: np.ndarray, wanted: DType) -> np.ndarray:
    return array.view(saved_type(array.dtype, wanted))


def _headers(path: Path, graph: Graph) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    headers = {}
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        for port in rungs.arrays(graph):
            if f"{port.name}.npy" not in archive.namelist():
                raise _Unfit(f"{port.name} is missing; the file has {', '.join(held)[:400] or 'nothing'}.")
            with archive.open(f"{port.name}.npy") as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
                headers[port.name] = shape, saved_type(dtype, port.buffer.dtype)
    return headers


def _sizes(rung: Rung, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
    """As the arrays' shapes give them. Samples are a first run, so those of the state alone are 0."""
    sizes = dict.fromkeys(rung.ranges, 0)
    for name, shape in reversed(list(shapes.items())):
        extents = rung.inputs[name].extents
        if len(shape) != len(extents):
            raise _Unfit(
                f"{name} has the shape {list(shape)}, and the workload takes [{', '.join(map(formula.text, extents))}]."
            )
        sizes |= {extent: size for extent, size in zip(extents, shape) if isinstance(extent, str)}
    return sizes


def _outside_ranges(path: Path, graphs: Sequence[Graph]) -> str:
    ladder = rungs.ladder(graphs)
    with suppress(_Unfit):
        sizes = _sizes(ladder[0], {name: shape for name, (shape, _) in _headers(path, graphs[0]).items()})
        for name, size in sizes.items():
            ends = [end for rung in ladder for end in rung.ranges[name]]
            if not min(ends) <= size <= max(ends):
                return f"{name} is {size}, and its range is {min(ends)}..{max(ends)}."
    return ""


def _require_fit(port: Port, shape: tuple[int, ...], dtype: np.dtype) -> None:
    wanted = port.buffer.dtype.numpy
    if dtype.hasobject:
        raise _Unfit(f"{port.name} holds Python objects, as a ragged list or a dict is saved, and not numbers.")
    if shape != port.shape or kind(dtype) not in ("biuf" if kind(wanted) == "f" else "biu"):
        raise _Unfit(
            f"{port.name} is {str(dtype)[:40]}{list(shape)}, and the workload takes {wanted}{list(port.shape)}."
        )


def _changed_by_cast(path: Path, arrays: dict[str, np.ndarray], graph: Graph) -> list[Finding]:
    """Floats may be rounded, but must stay finite. Integers must keep their values."""
    for port in rungs.arrays(graph):
        array, wanted = arrays[port.name], port.buffer.dtype.numpy
        with np.errstate(all="ignore"):
            cast = array.astype(wanted, copy=False)
        lost = np.isfinite(array) & ~np.isfinite(cast) if kind(wanted) == "f" else cast != array
        if lost.any():
            cause = f"{port.name} holds {array[lost][0]}, which becomes {cast[lost][0]} as {wanted}."
            return [refusal(path, f"do not survive the cast: {cause}", f"Save values that {wanted} can hold.")]
    return []
