"""What kernels are told of run-time sizes: how much of each axis is in use, and where state is appended to."""

from collections.abc import Mapping
from dataclasses import replace

from compiler.ir.expr import ZERO, Expr, Read, Var
from compiler.ir.rewrite import nodes, transform
from compiler.ir.tensor import Tensor, Workload


def with_limits_of(before: Workload, after: Workload) -> Workload:
    """`after`, with its limits reading its own counts, which a pass may have rebuilt."""
    counts = {old: new for old, new in zip(before.outputs, after.outputs) if old.sizes and old is not new}
    if not counts:
        return after

    def renewed(value: Expr) -> Expr:
        return transform(value, lambda n: Read(counts.get(n.tensor, n.tensor), n.args) if isinstance(n, Read) else n)

    appended = {axis: (renewed(start), more) for axis, (start, more) in after.appended.items()}
    return replace(after, limits={axis: renewed(limit) for axis, limit in after.limits.items()}, appended=appended)


class Varying:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.ready = workload, set(workload.inputs)  # the tensors that exist so far
        forms = workload.sizing.outputs if workload.sizing else ()
        self.in_place = {tensor for tensor, form in zip(workload.outputs, forms) if form.in_place}

    def points(self, tensor: Tensor) -> tuple[tuple[Var, ...], tuple[Expr, ...]]:
        """The axes that a stored tensor's kernel runs over, and the element that it computes at each point."""
        appended = self.workload.appended if tensor in self.in_place else {}
        steps = [appended.get(axis, (ZERO, axis)) for axis in tensor.axes]
        return tuple(axis for _, axis in steps), tuple(
            start + (axis if axis.extent > 1 else 0) for start, axis in steps
        )

    def limits(self, sources: Mapping[Var, Var]) -> dict[Var, Expr]:
        """Of a kernel's axes, given the tensors' axes that they stand for."""
        found = {axis: self.workload.limits[own] for axis, own in sources.items() if own in self.workload.limits}
        return {axis: limit for axis, limit in found.items() if self._is_ready(limit)}

    def _is_ready(self, limit: Expr) -> bool:
        return all(node.tensor in self.ready for node in nodes(limit) if isinstance(node, Read))
