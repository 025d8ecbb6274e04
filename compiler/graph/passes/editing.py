"""What passes share: questions about a workload's tensors, and putting new ones in their place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from compiler.graph.bounds import guard
from compiler.ir.expr import ZERO, Expr, Read
from compiler.ir.rewrite import ordered, transform
from compiler.ir.tensor import Tensor, Workload
from compiler.ops.elementwise import broadcast_index

_MOST_EVALUATED = 1 << 26  # elements of one tensor


def known_tensors(order: Iterable[Tensor]) -> set[Tensor]:
    """Those that `reference.evaluate` can compute now: constants, and what follows from them. Producers come first."""
    known: set[Tensor] = set()
    for tensor in order:
        is_computable = tensor.body is not None and tensor.size <= _MOST_EVALUATED
        if tensor.data is not None or (is_computable and known.issuperset(tensor.producers)):
            known.add(tensor)
    return known


def reads_at(read: Read, indices: Sequence[Expr]) -> bool:
    """Whether `read` is at these indices and they span its tensor. An axis of extent 1 is as good as 0."""

    def plain(index: Expr) -> Expr:
        return ZERO if index.lo == index.hi == 0 else index

    spans = read.tensor.shape == tuple(index.hi + 1 for index in indices)
    return spans and all(plain(ours) is plain(theirs) for ours, theirs in zip(read.args, indices))


def is_broadcast(read: Read, reader: Tensor) -> bool:
    """Whether `reader` takes `read` as an elementwise operator takes an operand."""
    shape = read.tensor.shape
    return len(shape) <= len(reader.shape) and reads_at(read, broadcast_index(shape, reader.axes))


def redirected(body: Expr, new: Mapping[Tensor, Tensor]) -> Expr:
    """`body`, reading `new[tensor]` wherever it read `tensor`."""
    return transform(body, lambda n: Read(new[n.tensor], n.args, n.origin) if isinstance(n, Read) else n)


def apart(part: Expr, tensor: Tensor) -> Read:
    """A part of `tensor`'s body, as a read of a new tensor that holds it."""
    axes = (*[axis for axis in tensor.axes if axis in part.vars], *ordered(part.vars.difference(tensor.axes)))
    shape = tuple(axis.extent for axis in axes)
    # Out of its enclosing selects, it may need guards of its own.
    return Read(Tensor(tensor.name, shape, part.dtype, axes, guard(part), origin=tensor.origin), axes, tensor.origin)


def with_replacements(workload: Workload, replacements: Mapping[Tensor, Tensor]) -> Workload:
    """The workload with some tensors replaced, and all that follows from them rebuilt.

    A replacement is written in terms of the old tensors, but must not depend on the one that it replaces.
    """
    if not replacements:
        return workload
    new: dict[Tensor, Tensor] = {}
    pending = list(workload.outputs)
    while pending:
        old = pending.pop()
        if old in new:
            continue
        tensor = replacements.get(old, old)
        if missing := [producer for producer in tensor.producers if producer not in new]:
            pending += [old, *missing]
        elif tensor.body is None or all(new[producer] is producer for producer in tensor.producers):
            new[old] = tensor
        else:
            new[old] = replace(tensor, body=redirected(tensor.body, new))
    return replace(workload, outputs=tuple(new[output] for output in workload.outputs))
