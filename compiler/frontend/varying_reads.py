"""Keeps reads in bounds where sizes vary: within the true sizes for the answer, and within capacities for safety."""

from collections.abc import Container

from compiler.findings import NOWHERE, Code, Rejected, finding
from compiler.frontend.ladder import Rung
from compiler.ir import arith, sizes
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.prove import PROVED, Verdict, opened, within
from compiler.ir.rewrite import guarded, nodes, ordered, sizes_in, transform
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

_ANY = 1 << 62


def clamped(body: Expr, varying: Container[Var]) -> Expr:
    """A kernel may compute points past the true sizes, where an index can leave even its tensor's capacity."""
    doubts: dict[tuple[Tensor, int], set[Expr]] = {}
    for read, facts in guarded(body):
        assert isinstance(read, Read)
        for dim, (at, extent) in enumerate(zip(read.args, read.tensor.shape)):
            varies = sizes_in(at) or any(var in varying for var in at.vars)
            if varies and extent and within(at, 0, extent - 1, facts) is not PROVED:
                doubts.setdefault((read.tensor, dim), set()).add(at)

    def change(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        at = [
            arith.clamp(i, 0, extent - 1) if i in doubts.get((node.tensor, dim), ()) else i
            for dim, (i, extent) in enumerate(zip(node.args, node.tensor.shape))
        ]
        return Read(node.tensor, tuple(at), node.origin)

    return transform(body, change) if doubts else body


def guarded_at_true_sizes(tensor: Tensor, rung: Rung) -> Expr:
    """A definition's body, with 0 for a read that may turn out past a true size. Raises Rejected if one surely does."""
    assert tensor.body is not None
    axes = [*tensor.axes, *[a for node in nodes(tensor.body) if isinstance(node, Reduce) for a in node.axes]]
    live = tuple(a < a.extent for a in dict.fromkeys(axes) if isinstance(a.extent, Size))
    doubtful = set()
    for read, facts in guarded(tensor.body, live):
        assert isinstance(read, Read)
        for dim, (at, extent) in enumerate(zip(read.args, read.tensor.shape)):
            if isinstance(extent, Size) or sizes_in(at) or any(isinstance(var.extent, Size) for var in at.vars):
                for margin in (at, extent - 1 - at):
                    (free, *known), variables = opened([margin, *facts])
                    verdict = within(free, 0, _ANY, known)
                    if verdict.status == "refuted":
                        raise _out_of_bounds(tensor, read, dim, verdict, rung, variables)
                    if verdict is not PROVED:
                        doubtful.add((read.tensor, read.origin))

    def change(node: Expr) -> Expr:
        if not isinstance(node, Read) or (node.tensor, node.origin) not in doubtful:
            return node
        inside = [(at >= 0) & (at < extent) for at, extent in zip(node.args, node.tensor.shape)]
        return arith.select(arith.all_of(*inside), node, arith.const(0, node.dtype))

    return transform(tensor.body, change)


def _out_of_bounds(
    tensor: Tensor, read: Read, dim: int, verdict: Verdict, rung: Rung, variables: dict[Expr, Var]
) -> Rejected:
    leaves = {name: sizes.expression(rung.sizes[name]) for name in rung.ranges}
    where = [
        f"{name} = {leaf.lo + (verdict.example.get(variables[leaf], 0) if leaf in variables else 0)}"
        for name, leaf in leaves.items()
    ]
    where += [f"{var.name} = {verdict.example[var]}" for var in ordered(read.args[dim].vars) if var in verdict.example]
    message = f"{tensor.name} reads {read.tensor.name} out of bounds: at {', '.join(where)}, the index of axis {dim}"
    hint = f"Check the order of the indices and the shape of {tensor.name}, or guard the read with te.if_then_else."
    origin = tensor.origin if read.origin == NOWHERE else read.origin
    return Rejected(finding(Code.OUT_OF_BOUNDS, f"{message} is outside it.", hint, origin))
