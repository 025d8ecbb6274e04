"""Rewrites tensors into the form that fusion expects.

Afterwards a body is either one fold or has none, every read is safe, float16 arithmetic is gone, equal tensors are one,
and what depends only on constants is a constant.
"""

from dataclasses import replace

from compiler import reference
from compiler.findings import NOWHERE
from compiler.graph.bounds import guard, without_empty_folds
from compiler.graph.traits import is_view, work
from compiler.graph.widen import narrow, widen
from compiler.ir.dtype import FLOAT16
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.rewrite import ordered, substitute, transform
from compiler.ir.tensor import Tensor, Workload, topological

# Folding runs in NumPy. Beyond these, a constant is cheaper to compute in a kernel than to wait for or to ship.
_MOST_FOLDED_WORK = 1 << 28
_MOST_GROWTH, _ALWAYS_SMALL = 4, 1 << 20


def normalise(workload: Workload) -> list[Tensor]:
    """The outputs, rewritten. Each is computed, and distinct from the others."""
    new: dict[Tensor, Tensor] = {}
    seen: dict[object, Tensor] = {}
    for tensor in topological(workload.outputs):
        if tensor.body is None or not tensor.size:
            new[tensor] = tensor
            continue
        rewritten = _rewrite(tensor, tensor.body, new)
        new[tensor] = seen.setdefault(_structure(rewritten), rewritten)
    outputs: list[Tensor] = []
    for tensor in (new[output] for output in workload.outputs):
        outputs.append(_copy(tensor) if tensor.body is None or tensor in outputs else tensor)
    return _fold_constants(outputs)


def _rewrite(tensor: Tensor, body: Expr, new: dict[Tensor, Tensor]) -> Tensor:
    def redirect(node: Expr) -> Expr:
        return Read(new[node.tensor], node.args, node.origin) if isinstance(node, Read) else node

    body = widen(transform(guard(without_empty_folds(body)), redirect))
    body = narrow(body) if tensor.dtype is FLOAT16 else body
    lifted: dict[Expr, Tensor] = {}

    def lift(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        axes = (*[axis for axis in tensor.axes if axis in node.vars], *ordered(node.vars.difference(tensor.axes)))
        shape = tuple(axis.extent for axis in axes)
        # Out of its enclosing selects, a fold may need guards of its own.
        inner = Tensor(tensor.name, shape, node.dtype, axes, guard(node), origin=tensor.origin)
        return Read(lifted.setdefault(node, inner), axes, tensor.origin)

    if isinstance(body, Reduce):
        sources = tuple(transform(source, lift) for source in body.args)
        return replace(tensor, body=Reduce(body.reducer, sources, body.axes, body.which))
    return replace(tensor, body=transform(body, lift))


def _structure(tensor: Tensor) -> object:
    assert tensor.body is not None
    body = substitute(tensor.body, {axis: Var(f"axis{dim}", axis.extent) for dim, axis in enumerate(tensor.axes)})
    unplaced = transform(body, lambda node: Read(node.tensor, node.args, NOWHERE) if isinstance(node, Read) else node)
    return tensor.shape, unplaced


def _copy(tensor: Tensor) -> Tensor:
    axes = tuple(Var(f"copy{dim}", extent) for dim, extent in enumerate(tensor.shape))
    return replace(tensor, axes=axes, body=Read(tensor, axes, tensor.origin), data=None)


def _fold_constants(outputs: list[Tensor]) -> list[Tensor]:
    order = topological(outputs)
    held: dict[Tensor, int] = {}  # for a tensor that needs no input: the elements of constant data behind it
    cost: dict[Tensor, int] = {}
    for tensor in order:
        if tensor.data is not None:
            held[tensor], cost[tensor] = tensor.size, 0
        elif tensor.body is not None and all(producer in held for producer in tensor.producers):
            held[tensor] = sum(held[producer] for producer in tensor.producers)
            cost[tensor] = max([work(tensor), *[cost[producer] for producer in tensor.producers]])

    def pays(tensor: Tensor) -> bool:
        if tensor not in held or not held[tensor] or tensor.body is None or tensor in outputs or is_view(tensor):
            return False
        return cost[tensor] <= _MOST_FOLDED_WORK and tensor.size <= max(_MOST_GROWTH * held[tensor], _ALWAYS_SMALL)

    needed = set(outputs)
    for tensor in reversed(order):
        if tensor in needed and not pays(tensor):
            needed.update(tensor.producers)
    new: dict[Tensor, Tensor] = {}

    def redirect(node: Expr) -> Expr:
        return Read(new[node.tensor], node.args, node.origin) if isinstance(node, Read) and node.tensor in new else node

    for tensor in order:
        if tensor in needed and pays(tensor):
            new[tensor] = replace(tensor, axes=(), body=None, data=reference.evaluate([tensor])[0])
        elif tensor in needed and tensor.body is not None and any(producer in new for producer in tensor.producers):
            new[tensor] = replace(tensor, body=transform(tensor.body, redirect))
    return [new.get(output, output) for output in outputs]
