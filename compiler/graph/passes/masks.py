"""Replaces a constant that is one value within a diagonal band and another outside it by a test of its indices.

Causal and sliding masks then take no memory, and attention can skip the keys that they hide.
"""

from dataclasses import replace

import numpy as np

from compiler import reference
from compiler.graph.passes.editing import known_tensors, with_replacements
from compiler.ir import arith
from compiler.ir.dtype import BOOL
from compiler.ir.expr import Reduce
from compiler.ir.tensor import Tensor, Workload, axis, topological

_SMALLEST = 16  # rows, and columns


def build_masks(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    known = known_tensors(order)
    readers = [tensor for tensor in order if tensor not in known]
    summed = {source for tensor in readers if isinstance(tensor.body, Reduce) for source in tensor.producers}
    used = dict.fromkeys(source for tensor in readers for source in tensor.producers if source in known)
    built = {tensor: _built(tensor) for tensor in used if tensor not in summed and _may_be_mask(tensor)}
    return with_replacements(workload, {old: new for old, new in built.items() if new is not None})


def _may_be_mask(tensor: Tensor) -> bool:
    if len(tensor.shape) < 2 or min(tensor.shape[-2:]) < _SMALLEST or not tensor.size:
        return False
    if not (tensor.dtype.is_float or tensor.dtype is BOOL):
        return False
    if tensor.data is None:
        return len(np.unique(reference.sample_tensor(tensor, {}, np.arange(_SMALLEST)))) <= 2
    return len(np.unique(tensor.data.flat[:_SMALLEST])) <= 2


def _built(tensor: Tensor) -> Tensor | None:
    data = reference.evaluate([tensor])[0].reshape(-1, *tensor.shape[-2:])
    rows = data.shape[1]
    diagonals = np.concatenate([data[0, :0:-1, 0], data[0, 0]])  # by column less row, from 1 - rows on
    edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(edges) > 2 or (len(edges) == 2 and diagonals[0] != diagonals[-1]):
        return None
    if not (data == np.lib.stride_tricks.sliding_window_view(diagonals, data.shape[2])[::-1]).all():
        return None
    axes = tensor.axes or tuple(axis(f"i{dim}", extent) for dim, extent in enumerate(tensor.shape))
    diagonal = axes[-1] - axes[-2] + (rows - 1)
    within = arith.all_of(*[test(int(edge)) for test, edge in zip((diagonal.__ge__, diagonal.__lt__), edges)])
    inside, outside = (arith.const(diagonals[at].item(), tensor.dtype) for at in (edges[0] if len(edges) else 0, 0))
    if tensor.dtype is BOOL and len(edges):
        return replace(tensor, axes=axes, body=within if inside.value else ~within, data=None)
    return replace(tensor, axes=axes, body=arith.select(within, inside, outside), data=None)
