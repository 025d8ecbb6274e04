"""Lengthens the chains of a GPU's products and attention over few rows, as in decoding.

There a launch costs more than the small kernels around the weights and the cache do. So a product, or a gated pair,
takes in the norm before it, and attention the elementwise kernels that make its operands or append them to a state.
"""

from collections.abc import Sequence
from dataclasses import replace

from compiler.graph import attention
from compiler.graph.appending import appends, growing, reading_apart
from compiler.graph.chains import Wiring, chained
from compiler.graph.model import Call, Graph
from compiler.graph.traits import FEW_ROWS, MOST_OPERANDS
from compiler.ir.buffer import Buffer
from compiler.ir.chain import Chain
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads
from compiler.ir.unfused import Computation
from compiler.targets import Target

_MOST_ABSORBED = 8
_LEAST_WEIGHTS = 1 << 12


def join_few_rows(graph: Graph, target: Target) -> Graph:
    """A chain runs where its last link did."""
    if not target.is_gpu:
        return graph
    finder, made = _Finder(graph), dict[int, Call[Computation] | None]()
    for position in reversed(range(len(graph.calls))):
        positions = [] if position in made else finder.group(position)
        if not positions[1:] or not made.keys().isdisjoint(positions):
            continue
        members = reading_apart([link for at in positions for link in _links(graph.calls[at])], finder.states)
        call = chained(members, graph.constants, leaving=finder.wiring.ports)
        # Only attention gains by knowing these, and a first layer's product would become a task of its own.
        early = finder.given if _attends_with_few_rows(graph.calls[position].kernel) else set()
        given = (own for own, theirs in zip(call.kernel.inputs, call.inputs) if theirs in early)
        if len(call.inputs) + len(call.outputs) <= MOST_OPERANDS:
            chain = replace(call.kernel, name=graph.calls[position].kernel.name, given=tuple(given))
            made |= dict.fromkeys(positions) | {position: replace(call, kernel=chain)}
    return replace(graph, calls=tuple(filter(None, (made.get(at, call) for at, call in enumerate(graph.calls)))))


def is_elementwise(kernel: Computation) -> bool:
    """Whether it computes each element of one buffer by itself, and stores them in the order of its axes."""
    return isinstance(kernel, Kernel) and not kernel.reductions and _is_dense(kernel)


def _is_dense(kernel: Kernel) -> bool:
    axes = kernel.axes + kernel.writes[0].axes
    in_order = kernel.writes[0].index is flatten(axes, [axis.extent for axis in axes])
    return len(kernel.writes) == 1 and in_order and volume(axes) == kernel.outputs[0].size


def _links(call: Call[Computation]) -> list[Call[Kernel]]:
    """A chain's calls, with names for its inner buffers that no other chain's have."""
    if isinstance(call.kernel, Kernel):
        return [Call(call.kernel, call.inputs, call.outputs)]
    assert isinstance(call.kernel, Chain)
    outer = dict(zip(call.kernel.inputs + call.kernel.outputs, call.inputs + call.outputs))
    outer |= {buffer: replace(buffer, name=f"{call.outputs[0].name}_{buffer.name}") for buffer in call.kernel.inner}
    return [
        Call(link.kernel, tuple(outer[b] for b in link.inputs), tuple(outer[b] for b in link.outputs))
        for link in call.kernel.links
    ]


def _operand(call: Call[Kernel]) -> Buffer | None:
    """The one buffer of activations that it multiplies, if it is a product of few rows with constant weights."""
    kernel, theirs = call.kernel, dict(zip(call.kernel.inputs, call.inputs))
    if len(kernel.reductions) != 1 or kernel.reductions[0].reducer.name != "sum" or any(w.axes for w in kernel.writes):
        return None
    read = loads(*kernel.reductions[0].sources)
    varying = {theirs[load.buffer] for load in read if not load.buffer.constant}
    weights = [load for load in read if load.buffer.constant and load.buffer.size >= _LEAST_WEIGHTS]
    if len(varying) != 1 or not weights:
        return None
    rows = {axis for load in read if not load.buffer.constant for axis in kernel.axes if axis in load.vars}
    return varying.pop() if all(rows.isdisjoint(load.vars) for load in weights) and volume(rows) <= FEW_ROWS else None


def _attends_with_few_rows(kernel: Computation) -> bool:
    if not isinstance(kernel, Chain) or attention.flattened(kernel) is None:
        return False
    first, last = kernel.parts[0], kernel.parts[-1]
    keys = volume(last.reductions[0].axes)
    rows = volume(first.axes) * volume(first.reductions[0].axes) // max(_factor_sizes(first))
    return rows <= FEW_ROWS and rows < keys


def _factor_sizes(product: Kernel) -> list[int]:
    return [volume(load.vars) for load in loads(*product.reductions[0].sources)]


class _Finder:
    """Calls are known by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.calls, self.wiring = graph.calls, Wiring(graph)
        self.given = {port.buffer for port in graph.inputs}
        self.states = growing(graph)
        self.makers = {buffer: at for at, call in enumerate(graph.calls) for buffer in call.outputs}

    def group(self, last: int) -> list[int]:
        """The calls that should run as one with the last of them, in order."""
        if _attends_with_few_rows(self.calls[last].kernel):
            return self._with_elementwise([last])
        operands = {_operand(link) for link in _links(self.calls[last]) if link.kernel.reductions}
        if len(operands) != 1 or (operand := operands.pop()) is None:
            return []
        norm = self.makers.get(operand)
        return [norm, last] if norm in self._feeding([last]) and self._is_prologue(norm, last) else []

    def _feeding(self, group: Sequence[int], leaving: bool = False) -> list[int]:
        """The kernels whose results only the group reads; with `leaving`, those may be outputs of the workload too."""
        makers = {self.makers[b] for at in group for b in self.calls[at].inputs if b in self.makers}.difference(group)
        return [
            at
            for at in sorted(makers)
            if isinstance(self.calls[at].kernel, Kernel)
            and all(set(self.wiring.readers[buffer]).issubset(group) for buffer in self.calls[at].outputs)
            and (leaving or self.wiring.ports.isdisjoint(self.calls[at].outputs))
        ]

    def _with_elementwise(self, group: list[int]) -> list[int]:
        more = [at for at in self._feeding(group, leaving=True) if self._is_absorbed(self.calls[at])]
        return self._with_elementwise(sorted(more + group)) if more and len(more + group) <= _MOST_ABSORBED else group

    def _is_absorbed(self, call: Call[Computation]) -> bool:
        return is_elementwise(call.kernel) or (appends(call.kernel) and call.outputs[0] in self.states)

    def _is_prologue(self, position: int, reader: int) -> bool:
        """Whether it is a norm of the products' rows, which their epilogues do not read."""
        (norm,) = _links(self.calls[position])
        if not norm.kernel.reductions or not norm.kernel.writes[0].axes or not _is_dense(norm.kernel):
            return False
        for product in (link for link in _links(self.calls[reader]) if norm.outputs[0] in link.inputs):
            kernel = product.kernel
            own = kernel.inputs[product.inputs.index(norm.outputs[0])]
            in_epilogue = any(load.buffer == own for load in loads(*[write.value for write in kernel.writes]))
            if in_epilogue or volume(kernel.reductions[0].axes) != volume(norm.kernel.writes[0].axes):
                return False
        return True
