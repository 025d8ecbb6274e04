"""Computes only the part of a tensor that is read, and so on back through its sources.

A classifier reads one token of its last layer, and a strided convolution one pixel in four.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import gcd

from compiler.graph.passes.editing import with_replacements
from compiler.ir.expr import Expr, Read, Var
from compiler.ir.index import parts
from compiler.ir.rewrite import nodes, substitute, transform
from compiler.ir.tensor import Tensor, Workload, topological

_MOST_KEPT = 0.5  # of an axis. Cutting off less would spoil round extents for little gain.


def trim_unread(workload: Workload) -> Workload:
    order, outputs = topological(workload.outputs), set(workload.outputs)
    reads: dict[Tensor, list[Read]] = defaultdict(list)
    kept: dict[Tensor, tuple[range, ...]] = {}
    smaller: dict[Tensor, Tensor] = {}
    for tensor in reversed(order):
        if tensor.body is None or not tensor.size or not (tensor in outputs or reads[tensor]):
            continue
        if tensor not in outputs:
            spans = tuple(_span([read.args[dim] for read in reads[tensor]], n) for dim, n in enumerate(tensor.shape))
            if tuple(map(len, spans)) != tensor.shape:
                kept[tensor], smaller[tensor] = spans, _part(tensor, spans)
        body = smaller.get(tensor, tensor).body
        assert body is not None
        for node in nodes(body):
            if isinstance(node, Read):
                reads[node.tensor].append(node)
    return with_replacements(workload, _rewritten(order, smaller, kept))


def _span(indices: Sequence[Expr], extent: int) -> range:
    """Evenly spaced positions among which are all that the indices take within an axis."""
    forms = [parts(index) for index in indices]
    start = forms[0][1]
    step = gcd(*(weight for terms, _ in forms for _, weight in terms), *(offset - start for _, offset in forms)) or 1
    low, high = max(min(index.lo for index in indices), 0), min(max(index.hi for index in indices), extent - 1)
    span = range(low + (start - low) % step, high + 1, step)
    return span if 0 < len(span) <= _MOST_KEPT * extent else range(extent)


def _part(tensor: Tensor, spans: Sequence[range]) -> Tensor:
    assert tensor.body is not None
    # The results of one reduction must still have the same axes, to share a kernel.
    axes = tuple(Var(old.name, len(span), uid=old.uid) for old, span in zip(tensor.axes, spans))
    point = {old: new * span.step + span.start for old, new, span in zip(tensor.axes, axes, spans)}
    return replace(tensor, shape=tuple(map(len, spans)), axes=axes, body=substitute(tensor.body, point))


def _rewritten(
    order: Sequence[Tensor], smaller: Mapping[Tensor, Tensor], kept: Mapping[Tensor, Sequence[range]]
) -> dict[Tensor, Tensor]:
    """What stands for each tensor that shrinks, or that reads one that does."""
    new: dict[Tensor, Tensor] = {}

    def change(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.tensor not in kept:
            return node
        return Read(new[node.tensor], tuple(map(_within, node.args, kept[node.tensor])), node.origin)

    for old in order:
        tensor = smaller.get(old, old)
        if tensor.body is not None and (old in kept or not kept.keys().isdisjoint(tensor.producers)):
            new[old] = replace(tensor, body=transform(tensor.body, change))
    return new


def _within(index: Expr, span: range) -> Expr:
    return (index - span.start) // span.step
