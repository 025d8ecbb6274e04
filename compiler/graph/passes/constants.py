"""Constant folding: what depends only on constants is computed now."""

from dataclasses import replace

from compiler import reference
from compiler.graph.passes.editing import with_replacements
from compiler.graph.traits import decoded_tensors, is_view, work
from compiler.ir.tensor import Tensor, Workload, topological

# Folding runs in NumPy. Beyond these, a constant is cheaper to compute in a kernel than to wait for or to ship.
_MOST_FOLDED_WORK = 1 << 28
_MOST_GROWTH, _ALWAYS_SMALL = 4, 1 << 20


def fold_constants(workload: Workload) -> Workload:
    """Outputs stay computed, and a view stays one: fusion reads through it for nothing. Quantised weights stay so."""
    order, outputs = topological(workload.outputs), set(workload.outputs)
    held: dict[Tensor, int] = {}  # for a tensor that needs no input: the elements of constant data behind it
    cost: dict[Tensor, int] = {}
    for tensor in order:
        if tensor.data is not None:
            held[tensor], cost[tensor] = tensor.size, 0
        elif tensor.body is not None and all(producer in held for producer in tensor.producers):
            held[tensor] = sum(held[producer] for producer in tensor.producers)
            cost[tensor] = max([work(tensor), *[cost[producer] for producer in tensor.producers]])

    decoded = decoded_tensors(order)

    def pays(tensor: Tensor) -> bool:
        if tensor in decoded:
            return False
        if tensor not in held or not held[tensor] or tensor.body is None or tensor in outputs or is_view(tensor):
            return False
        return cost[tensor] <= _MOST_FOLDED_WORK and tensor.size <= max(_MOST_GROWTH * held[tensor], _ALWAYS_SMALL)

    needed, folded = set(outputs), {}
    for tensor in reversed(order):
        if tensor in needed and pays(tensor):
            folded[tensor] = replace(tensor, axes=(), body=None, data=reference.evaluate([tensor])[0])
        elif tensor in needed:
            needed.update(tensor.producers)
    return with_replacements(workload, folded)
