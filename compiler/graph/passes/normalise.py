"""Rewrites tensors into the form that fusion expects.

Afterwards a body is either one reduction or has none, every read is safe, arithmetic on narrow types is gone, and equal
tensors are one. Each output is computed, and distinct from the others.
"""

from dataclasses import replace

from compiler.findings import NOWHERE
from compiler.graph.bounds import guard, without_empty_reductions
from compiler.graph.passes.editing import apart, redirected
from compiler.graph.widen import narrow, widen
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.rewrite import substitute, transform
from compiler.ir.tensor import Tensor, Workload, topological


def normalise(workload: Workload) -> Workload:
    new: dict[Tensor, Tensor] = {}
    seen: dict[object, Tensor] = {}
    for tensor in topological(workload.outputs):
        if tensor.body is None or not tensor.size:
            new[tensor] = tensor
            continue
        rewritten = _rewrite(tensor, tensor.body, new)
        new[tensor] = seen.setdefault((_structure(rewritten), _use(tensor, workload)), rewritten)
    outputs: list[Tensor] = []
    for tensor in (new[output] for output in workload.outputs):
        outputs.append(_copy(tensor) if tensor.body is None or tensor in outputs else tensor)
    return replace(workload, outputs=tuple(outputs))


def _rewrite(tensor: Tensor, body: Expr, new: dict[Tensor, Tensor]) -> Tensor:
    body = widen(redirected(guard(without_empty_reductions(body)), new))
    body = body if tensor.dtype is tensor.dtype.working else narrow(body, tensor.dtype)
    lifted: dict[Expr, Expr] = {}

    def lift(node: Expr) -> Expr:
        return lifted.setdefault(node, apart(node, tensor)) if isinstance(node, Reduce) else node

    if isinstance(body, Reduce):
        sources = tuple(transform(source, lift) for source in body.args)
        return replace(tensor, body=Reduce(body.reducer, sources, body.axes, body.which))
    return replace(tensor, body=transform(body, lift))


def _use(tensor: Tensor, workload: Workload) -> object:
    """Equal tensors are not one if different parts of them are computed."""
    return tensor.sizes, tuple((workload.limits.get(axis), workload.appended.get(axis)) for axis in tensor.axes)


def _structure(tensor: Tensor) -> object:
    assert tensor.body is not None
    body = substitute(tensor.body, {axis: Var(f"axis{dim}", axis.extent) for dim, axis in enumerate(tensor.axes)})
    unplaced = transform(body, lambda node: Read(node.tensor, node.args, NOWHERE) if isinstance(node, Read) else node)
    return tensor.shape, unplaced


def _copy(tensor: Tensor) -> Tensor:
    axes = tensor.axes or tuple(Var(f"copy{dim}", extent) for dim, extent in enumerate(tensor.shape))
    return replace(tensor, axes=axes, body=Read(tensor, axes, tensor.origin), data=None)
