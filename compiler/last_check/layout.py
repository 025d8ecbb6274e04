"""What the last check's child must know of a graph to look inside its artifact, without the kernels or the weights."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from compiler.graph import Graph
from compiler.graph.model import Call, Stored
from compiler.graph.traits import is_contraction
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import FLOAT16
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Workload, topological
from compiler.ir.unfused import Computation, parts_of
from compiler.link import MemoryPlan


@dataclass(frozen=True)
class Slot:
    """Where in the arena a node's result lies, once call number `call` has ended."""

    call: int
    offset: int
    dtype: np.dtype
    tensor: Stored
    main_node: str | None  # of the kernel that writes it


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    computed: frozenset[str]  # the nodes that some kernel computes
    rounding: frozenset[str]  # the nodes whose operands are rounded to float16
    writers: dict[str, str | None]  # for each output, the main node of its kernel


def nodes_of(call: Call[Computation]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin.node for origin in call.kernel.origins if origin.node))


def describe(workload: Workload, graph: Graph, plan: MemoryPlan) -> Layout:
    downstream: dict[Buffer, set[str]] = defaultdict(set)
    for call in graph.calls:
        names = nodes_of(call)
        for buffer in call.inputs:
            downstream[buffer].update(names)
    slots, writers = [], {}
    for number, call in enumerate(graph.calls):
        for buffer in call.outputs:
            writers[buffer] = call.kernel.origin.node
            tensor = graph.stored.get(buffer)
            # If a reader goes on with the same node, this is one of its inner tensors, which the model does not have.
            if tensor and tensor.node and tensor.node not in downstream[buffer] and buffer in plan.blocks:
                slots.append(Slot(number, plan.blocks[buffer].offset, buffer.dtype.numpy, tensor, writers[buffer]))
    rounding = {node for call in graph.calls if _sums_halves(call.kernel) for node in nodes_of(call)}
    if rounding:
        rounding &= {tensor.origin.node for tensor in topological(workload.outputs) if is_contraction(tensor)}
    computed = frozenset(node for call in graph.calls for node in nodes_of(call))
    outputs = {port.name: writers.get(port.buffer) for port in graph.outputs}
    return Layout(tuple(slots), computed, frozenset(rounding), outputs)


def _sums_halves(kernel: Computation) -> bool:
    sources = [source for part in parts_of(kernel) for reduction in part.reductions for source in reduction.sources]
    return any(node.dtype is FLOAT16 for node in nodes(*sources))
