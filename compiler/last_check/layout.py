"""What the last check's child must know of a graph to look inside its artifact, without the kernels or the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from compiler.graph import Graph
from compiler.graph.model import Call, Stored
from compiler.graph.traits import is_contraction
from compiler.ir.arrays import kind
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import FLOAT16
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Workload, topological
from compiler.ir.unfused import Computation, parts_of
from compiler.link import MemoryPlan

if TYPE_CHECKING:
    from compiler.frontend.onnx.model import Model


@dataclass(frozen=True)
class Slot:
    """Where in the arena a node's result lies, once call number `call` has ended."""

    call: int
    offset: int
    dtype: np.dtype
    tensor: Stored
    main_node: str | None  # of the kernel that writes it
    is_inner: bool  # a reader goes on with the same node, so the model may have no such tensor

    @property
    def bytes(self) -> int:
        joined = self.tensor.joined
        return (joined.buffer.size if joined else math.prod(self.tensor.shape)) * self.dtype.itemsize

    def values(self, read: Callable[[int, int], np.ndarray]) -> np.ndarray:
        """In the tensor's own shape. `read` gives the arena's bytes, by offset and count."""
        shape, order, joined = self.tensor.shape, self.tensor.order, self.tensor.joined
        held = read(self.offset, self.bytes).view(self.dtype)
        held = held.reshape(-1, joined.row)[:, joined.start : joined.stop] if joined else held
        return held.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    computed: frozenset[str]  # the nodes that some kernel computes
    rounding: frozenset[str]  # the nodes whose operands are rounded to float16
    writers: dict[str, str | None]  # for each output, the main node of its kernel


def is_byte(dtype: np.dtype) -> bool:
    return dtype in (np.int8, np.uint8)


def is_alike(a: np.dtype, b: np.dtype) -> bool:
    """Whether the artifact may store a tensor of one type in the other."""
    return kind(a) == kind(b) or (is_byte(a) and is_byte(b))


def signed_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Quantised values are stored with the sign that suits the target, 128 from those of the other sign."""
    is_flipped = is_byte(array.dtype) and is_byte(dtype) and array.dtype != dtype
    return np.asarray(array.view(np.uint8) ^ np.uint8(128)).view(dtype) if is_flipped else array


def results_of(model: "Model", names: Iterable[str], computed: Container[str]) -> dict[str, list[str]]:
    """By node, its results and those of the nodes after it that were folded into it, as a batch norm is."""
    by_name, readers = {node.name: node for node in model.graph.node}, defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    found: dict[str, list[str]] = {name: [] for name in names}
    for name, results in found.items():
        node = by_name.get(name)
        while node is not None:
            results += node.output
            after = readers[node.output[0]]
            node = after[0] if len(after) == 1 and after[0].name not in computed else None
    return found


def nodes_of(call: Call[Computation]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.node for origin in call.kernel.origins if origin.node))


def describe(workload: Workload, graph: Graph, plan: MemoryPlan) -> Layout:
    downstream: dict[Buffer, set[str]] = defaultdict(set)
    for call in graph.calls:
        names = nodes_of(call)
        for buffer in call.inputs:
            downstream[buffer].update(names)
    held: dict[Buffer, list[Stored]] = defaultdict(list)
    for buffer, tensor in graph.stored.items():
        held[tensor.joined.buffer if tensor.joined else buffer].append(tensor)
    slots, writers = [], {}
    for number, call in enumerate(graph.calls):
        for buffer in call.outputs:
            writers[buffer] = call.kernel.origin.node
            for tensor in (one for one in held[buffer] if one.node and buffer in plan.blocks):
                offset, is_inner = plan.blocks[buffer].offset, tensor.node in downstream[buffer]
                slots.append(Slot(number, offset, buffer.dtype.numpy, tensor, writers[buffer], is_inner))
    rounding = {node for call in graph.calls if _sums_halves(call.kernel) for node in nodes_of(call)}
    if rounding:
        rounding &= {tensor.origin.node for tensor in topological(workload.outputs) if is_contraction(tensor)}
    computed = frozenset(node for call in graph.calls for node in nodes_of(call))
    outputs = {port.name: writers.get(port.buffer) for port in graph.outputs}
    return Layout(tuple(slots), computed, frozenset(rounding), outputs)


def _sums_halves(kernel: Computation) -> bool:
    sources = [source for part in parts_of(kernel) for reduction in part.reductions for source in reduction.sources]
    return any(node.dtype is FLOAT16 for node in nodes(*sources))
