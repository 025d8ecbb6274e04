"""Cuts a tensor that no kernel could hold, such as the sum of 600 others, into several. Operations keep their order."""

from dataclasses import replace

from compiler.graph.passes.editing import apart, with_replacements
from compiler.graph.traits import MOST_DEPTH, MOST_OPERANDS
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Expr, Read
from compiler.ir.rewrite import nodes, rebuild
from compiler.ir.tensor import Tensor, Workload, topological


def split_oversized(workload: Workload) -> Workload:
    smaller = {
        tensor: replace(tensor, body=_cut(tensor.body, tensor))
        for tensor in topological(workload.outputs)
        if tensor.body is not None and (tensor.body.depth > MOST_DEPTH or len(tensor.producers) > MOST_OPERANDS)
    }
    return with_replacements(workload, smaller)


def _cut(body: Expr, tensor: Tensor) -> Expr:
    """From the leaves up: where a node would pass a limit, its largest operands become tensors."""
    new: dict[Expr, Expr] = {}
    read: dict[Expr, frozenset[Tensor]] = {}

    def sources(node: Expr) -> frozenset[Tensor]:
        if node not in read:
            read[node] = frozenset([node.tensor] if isinstance(node, Read) else ()).union(*map(sources, node.args))
        return read[node]

    def share(node: Expr) -> float:
        return max(node.depth / MOST_DEPTH, len(sources(node)) / MOST_OPERANDS)

    for node in nodes(body):
        # An index cannot be stored, and the prover must see the conditions on indices.
        movable = [arg for arg in dict.fromkeys(node.args) if arg.dtype is not INDEX and sources(new[arg])]
        movable.sort(key=lambda arg: share(new[arg]))
        while share(result := rebuild(node, [new[arg] for arg in node.args])) > 1 and movable:
            largest = movable.pop()
            new[largest] = apart(new[largest], tensor)
        new[node] = result
    return new[body]
