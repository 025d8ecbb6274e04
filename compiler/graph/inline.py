"""Expands stored tensors into one expression each, over the other stored tensors."""

from collections.abc import Container, Sequence
from dataclasses import replace

from compiler.graph.traits import is_contraction
from compiler.ir.expr import Expr, Read, Reduce, Reducer, Var
from compiler.ir.kernel import Reduction
from compiler.ir.rewrite import substitute, transform
from compiler.ir.tensor import Tensor


class Inliner:
    """Collects the reductions that it meets in `reductions`, and the tensors that it expands in `members`."""

    def __init__(self, stored: Container[Tensor]) -> None:
        self.stored = stored
        self.reductions: list[Reduction] = []
        self.members: dict[Tensor, None] = {}
        self.sources: dict[Var, Var] = {}  # the tensors' axis that each of the reductions' stands for
        self._values: dict[tuple[Tensor, tuple[Expr, ...]], Expr] = {}
        self._results: dict[object, tuple[Var, ...]] = {}
        self._axes = 0

    @property
    def contracts(self) -> bool:
        return any(is_contraction(member) for member in self.members)

    def value(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Expr:
        if (tensor, indices) not in self._values:
            assert tensor.body is not None
            self.members[tensor] = None
            point = dict(zip(tensor.axes, indices))
            if isinstance(tensor.body, Reduce):
                self._values[tensor, indices] = self._reduce(tensor.body, point)[tensor.body.which]
            else:
                self._values[tensor, indices] = self._expand(substitute(tensor.body, point))
        return self._values[tensor, indices]

    def _expand(self, body: Expr) -> Expr:
        def change(node: Expr) -> Expr:
            if isinstance(node, Read) and node.tensor.body is not None and node.tensor not in self.stored:
                return self.value(node.tensor, node.args)
            return node

        return transform(body, change)

    def _reduce(self, body: Reduce, point: dict[Var, Expr]) -> tuple[Var, ...]:
        key = (body.reducer, body.args, body.axes, tuple(point.items()))
        if key not in self._results:
            axes = [Var(f"k{self._axes + n}", axis.extent) for n, axis in enumerate(body.axes)]
            self._axes += len(axes)
            self.sources.update(zip(axes, body.axes))
            sources = tuple(self._expand(substitute(s, point | dict(zip(body.axes, axes)))) for s in body.args)
            first = sum(len(reduction.results) for reduction in self.reductions)
            self._results[key] = tuple(Var(f"t{first + n}", dtype=s.dtype) for n, s in enumerate(sources))
            self.reductions.append(Reduction(_renamed(body.reducer), tuple(axes), sources, self._results[key]))
        return self._results[key]


def _renamed(reducer: Reducer) -> Reducer:
    """With our names for its variables, so that none of the user's reaches a hash or generated code."""

    def names(side: str, old: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(Var(f"{side}{n}", dtype=var.dtype) for n, var in enumerate(old))

    left, right = names("left", reducer.left), names("right", reducer.right)
    values = dict(zip(reducer.left + reducer.right, left + right))
    return replace(reducer, left=left, right=right, combine=tuple(substitute(e, values) for e in reducer.combine))
