"""What a timer needs of a device."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from compiler.graph.model import Port
from compiler.link.plan import FIRST_PORT, ExecutionPlan, Module, Place, Step, Variant, used_buffers
from compiler.targets import Target

POISON = 0xFF  # in every byte: NaN in each float type


class Runner(Protocol):
    """A module that is bound to memory."""

    def run(self) -> float:
        """One run, waited for. Returns roughly its seconds."""

    def seconds(self, count: int) -> float:
        """How long `count` runs in a row take."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Memory is whatever `allocate` returns. Arrays are flat bytes, and `size` is never 0."""

    most_repeats: int  # of one timing sample

    def allocate(self, size: int) -> Any: ...
    def release(self, memory: Any) -> None: ...
    def write(self, memory: Any, data: np.ndarray) -> None: ...
    def read(self, memory: Any, size: int) -> np.ndarray: ...
    def poison(self, memory: Any, size: int) -> None: ...

    def bind(self, module: Module, memory: Sequence[Any]) -> Runner:
        """`memory` stands for `used_buffers(module.program)`."""

    def close(self) -> None: ...


def single_plan(module: Module, target: Target) -> ExecutionPlan:
    """The plan of one module, which takes each of its buffers from the caller."""
    buffers = used_buffers(module.program)
    places = {buffer: Place(FIRST_PORT + number, 0, buffer.bytes) for number, buffer in enumerate(buffers)}
    ports = [Port(buffer.name, (buffer.size,), buffer) for buffer in buffers]
    return ExecutionPlan(target, [module], [Variant(ports, (), [Step(module, places)])])
