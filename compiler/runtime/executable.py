"""Runs a whole model in this process: straight from its graph, or from its artifact."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from compiler.graph.model import Graph
from compiler.ir.loop import Program
from compiler.link.linker import link
from compiler.link.shipped import model
from compiler.link.weights import flat
from compiler.runtime.backend import POISON
from compiler.runtime.devices import Device
from compiler.runtime.session import Session, aligned_empty
from compiler.targets import Target


class Executable:
    """The plan and the runtime of an artifact, without the C compiler or a folder. `programs` is by kernel hash."""

    def __init__(
        self, graph: Graph, programs: Mapping[str, Program], target: Target, device: Device | None = None
    ) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch:
            weights = Path(scratch, "weights.bin")
            plan, _ = link([graph], programs, target, weights)
            self._session = Session(plan, device=device.index if device else 0, weights=weights)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Arrays in the order of the graph's inputs, and of its outputs."""
        arrays = [np.require(flat(x, port.buffer), None, "A") for port, x in zip(self.inputs, inputs, strict=True)]
        results = [aligned_empty(port.buffer.bytes) for port in self.outputs]
        for result in results:
            result.fill(POISON)
        self._session.run([array.ctypes.data for array in arrays + results])
        return [data.view(port.buffer.dtype.numpy).reshape(port.shape) for port, data in zip(self.outputs, results)]

    def close(self) -> None:
        self._session.close()


def open_artifact(folder: Path, threads: int | None = None, device: Device | int | None = None) -> model.Model:
    """The artifact as its own model.py loads it."""
    return model.load(folder, threads=threads or 0, device=device.index if isinstance(device, Device) else device or 0)
