"""A workload as a sequence of kernel calls on flat buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from compiler.findings import Finding
from compiler.ir.buffer import Buffer
from compiler.ir.ports import Sizing
from compiler.ir.unfused import Computation

Called = TypeVar("Called", bound=Computation, covariant=True)


@dataclass(frozen=True)
class Port:
    """An input or output of the whole workload, stored row-major."""

    name: str  # the user's text
    shape: tuple[int, ...]
    buffer: Buffer


@dataclass(frozen=True)
class Call(Generic[Called]):
    """`inputs` and `outputs` are the graph's buffers that stand for `kernel.inputs` and `kernel.outputs`."""

    kernel: Called
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True)
class Columns:
    """Where a product lies that was joined with its siblings: in these columns of each row of their buffer."""

    buffer: Buffer
    row: int
    start: int
    stop: int


@dataclass(frozen=True)
class Stored:
    """The workload's tensor that an intermediate buffer holds."""

    name: str  # the user's text. A node's inner tensors may share the name of its result, which comes last.
    node: str | None
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the tensor's axes, outermost in memory first
    joined: Columns | None = None


@dataclass(frozen=True)
class Graph:
    """Every buffer is a port's, a constant, or an intermediate that exactly one call writes. None is two of these.

    An output with no elements has no call. Calls whose kernels have one hash can share their code.
    """

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    calls: tuple[Call[Computation], ...]
    constants: Mapping[Buffer, np.ndarray]  # of any shape and strides; the buffer holds `array.reshape(-1)`
    findings: tuple[Finding, ...] = ()  # with an error among them there are no calls
    dims: Mapping[str, int] = field(default_factory=dict)
    stored: Mapping[Buffer, Stored] = field(default_factory=dict)  # some of these buffers may not be written after all
    weight_shapes: Mapping[Buffer, tuple[int, ...]] = field(default_factory=dict)  # before their axes were reordered
    sizing: Sizing | None = None  # with run-time sizes or state: a form for each port. `dims` are then capacities.
