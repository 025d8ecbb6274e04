"""Moves a broadcast after the elementwise work on it, so that a tensor holds no axis along which it only repeats.

Models widen a padding mask to every query before they turn it into a bias. Attention then reads one row, not a square.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from compiler.graph.passes.editing import with_replacements
from compiler.graph.traits import is_view
from compiler.ir import arith
from compiler.ir.dtype import BOOL
from compiler.ir.expr import ZERO, Expr, Read, Reduce
from compiler.ir.rewrite import transform
from compiler.ir.tensor import Tensor, Workload, topological


def delay_broadcasts(workload: Workload) -> Workload:
    repeated: dict[Tensor, Set[int]] = {}  # the axes along which nothing changes
    replacements = {}
    for tensor in topological(workload.outputs):
        if tensor.data is not None and tensor.dtype is BOOL and tensor.size and tensor.data.min() == tensor.data.max():
            repeated[tensor] = set(range(len(tensor.shape)))
        elif tensor.body is not None and tensor.size and not isinstance(tensor.body, Reduce):
            body = _reading_firsts(tensor.body, repeated)
            idle = {dim for dim, axis in enumerate(tensor.axes) if axis.extent > 1 and axis not in body.vars}
            repeated[tensor] = idle
            if idle and not is_view(tensor):
                replacements[tensor] = _as_view(replace(tensor, body=body), idle)
    return with_replacements(workload, replacements)


def _reading_firsts(body: Expr, repeated: Mapping[Tensor, Set[int]]) -> Expr:
    def change(node: Expr) -> Expr:
        if not isinstance(node, Read) or not (dims := repeated.get(node.tensor)):
            return node
        if node.tensor.data is not None:
            return arith.const(bool(node.tensor.data.flat[0]), BOOL)
        return Read(node.tensor, tuple(ZERO if dim in dims else at for dim, at in enumerate(node.args)), node.origin)

    return transform(body, change)


def _as_view(tensor: Tensor, idle: Set[int]) -> Tensor:
    axes = tuple(axis for dim, axis in enumerate(tensor.axes) if dim not in idle)
    smaller = replace(tensor, shape=tuple(axis.extent for axis in axes), axes=axes)
    return replace(tensor, body=Read(smaller, axes, tensor.origin))
