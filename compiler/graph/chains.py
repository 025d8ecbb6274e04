"""Groups calls into chains, where a family may run them as one launch and measurement decides whether it should."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.findings import Origin
from compiler.graph import attention, gated, stacked, windows
from compiler.graph.model import Call, Graph
from compiler.graph.traits import MOST_OPERANDS
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.chain import Chain, Link
from compiler.ir.expr import Expr, Load
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import transform
from compiler.ir.unfused import Computation
from compiler.targets import Target

_LONGEST, _LONGEST_LINE = 8, 3  # kernels in a chain


class Wiring:
    """Which calls read each buffer. Calls are known by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.calls, self.ports = graph.calls, {port.buffer for port in graph.outputs}
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        for position, call in enumerate(graph.calls):
            for buffer in dict.fromkeys(call.inputs):
                self.readers[buffer].append(position)

    def funnels(self, first: int) -> Iterator[list[Call[Kernel]]]:
        """The ever longer runs of calls that follow from the first, and of which only the last one's result leaves."""
        members: list[Call[Kernel]] = []
        pending = {first}
        while pending and len(members) < _LONGEST:
            position = min(pending)
            call = self.calls[position]
            if not isinstance(call.kernel, Kernel) or call.kernel.chooses:
                return
            members.append(Call(call.kernel, call.inputs, call.outputs))
            pending.remove(position)
            if members[1:] and not pending:
                yield list(members)
            if self.ports.intersection(call.outputs):
                return
            pending.update(reader for buffer in call.outputs for reader in self.readers[buffer])

    def lines(self, first: int) -> Iterator[list[Call[Kernel]]]:
        """The ever longer runs in which each call is the next to read the last one's result. Others may read it too."""
        members: list[Call[Kernel]] = []
        pending = [first]
        while pending and len(members) < _LONGEST_LINE:
            call = self.calls[min(pending)]
            if not isinstance(call.kernel, Kernel) or call.kernel.chooses:
                return
            members.append(Call(call.kernel, call.inputs, call.outputs))
            if members[1:]:
                yield list(members)
            pending = [reader for buffer in call.outputs for reader in self.readers[buffer]]

    def leaving(self, members: Sequence[Call[Kernel]]) -> set[Buffer]:
        """Those of their results that something else needs."""
        own = {member.outputs[0] for member in members}
        return {
            buffer
            for member in members
            for buffer in member.outputs
            if buffer in self.ports or any(self.calls[at].outputs[0] not in own for at in self.readers[buffer])
        }


class _Kind(NamedTuple):
    may_begin: Callable[[Kernel], bool]  # a cheap test of the first link
    holds: Callable[[Chain, Target], bool]
    runs: Callable[[Wiring, int], Iterator[list[Call[Kernel]]]] = Wiring.funnels


_KINDS = (
    _Kind(attention.may_begin, lambda chain, _: attention.flattened(chain) is not None),
    _Kind(gated.may_begin, gated.holds),
    _Kind(windows.may_begin, windows.holds),
    _Kind(stacked.may_begin, stacked.holds, Wiring.lines),
)


def join_chains(graph: Graph, target: Target) -> Graph:
    """A chain runs where its last link did."""
    for may_begin, holds, runs in _KINDS:
        wiring, verdicts = Wiring(graph), dict[str, bool]()
        made: dict[Buffer, Call[Computation] | None] = {}  # by each link's first output
        for first, call in enumerate(graph.calls):
            if not isinstance(call.kernel, Kernel) or call.outputs[0] in made or not may_begin(call.kernel):
                continue
            for members in runs(wiring, first):
                joined = chained(members, graph.constants, wiring.leaving(members))
                if len(joined.inputs) > MOST_OPERANDS or any(member.outputs[0] in made for member in members):
                    break
                if (key := joined.kernel.hash) not in verdicts:
                    verdicts[key] = holds(joined.kernel, target)
                if verdicts[key]:
                    made |= {member.outputs[0]: None for member in members} | {joined.outputs[0]: joined}
                    break
        graph = replace(graph, calls=tuple(filter(None, (made.get(call.outputs[0], call) for call in graph.calls))))
    return graph


def chained(
    members: Sequence[Call[Kernel]], constants: Mapping[Buffer, np.ndarray], leaving: Container[Buffer] = ()
) -> Call[Chain]:
    made = [buffer for member in members[:-1] for buffer in member.outputs]
    inputs = tuple(dict.fromkeys(buffer for member in members for buffer in member.inputs if buffer not in made))
    outputs = (*members[-1].outputs, *(buffer for buffer in made if buffer in leaving))
    roles = (("in", inputs), ("part", [buffer for buffer in made if buffer not in leaving]), ("out", outputs))
    own = {buffer: replace(buffer, name=f"{role}{n}") for role, buffers in roles for n, buffer in enumerate(buffers)}
    links = [
        Link(_with_scalars(member, constants), *(tuple(map(own.__getitem__, side)) for side in sides))
        for member in members
        for sides in [(member.inputs, member.outputs)]
    ]
    labels: dict[str, tuple[str, Origin]] = {}
    for link in links:
        known = link.kernel.labels
        labels = {ours.name: known[its.name] for its, ours in link.buffers.items() if its.name in known} | labels
    origins = tuple(dict.fromkeys(origin for member in members for origin in member.kernel.origins))
    chain = Chain(
        members[0].kernel.name,
        tuple(own[b] for b in inputs),
        tuple(own[b] for b in outputs),
        tuple(links),
        origins,
        labels,
    )
    return Call(chain, inputs, outputs)


def _with_scalars(call: Call[Kernel], constants: Mapping[Buffer, np.ndarray]) -> Kernel:
    """With the values of its scalar constants written in: a family needs a scale's sign and the size of a mask."""
    values = {
        own: arith.const(constants[given].item(), given.dtype)
        for own, given in zip(call.kernel.inputs, call.inputs)
        if given.constant and given.size == 1
    }

    def change(node: Expr) -> Expr:
        return values.get(node.buffer, node) if isinstance(node, Load) else node

    return call.kernel.changed(lambda value: transform(value, change)) if values else call.kernel
