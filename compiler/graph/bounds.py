"""Checks every read of a definition against its tensor's shape, before fusion hides which axis is which."""

from collections.abc import Iterator

from compiler.findings import NOWHERE, Code, Finding, finding
from compiler.ir import arith
from compiler.ir.expr import Expr, Read, Reduce
from compiler.ir.printer import format_expr
from compiler.ir.prove import PROVED, Verdict, within
from compiler.ir.rewrite import guarded, ordered, transform
from compiler.ir.tensor import Tensor, Workload, topological


def without_empty_reductions(body: Expr) -> Expr:
    def change(node: Expr) -> Expr:
        if isinstance(node, Reduce) and any(axis.extent <= 0 for axis in node.axes):
            return node.reducer.identity[node.which]
        return node

    return transform(body, change)


def _doubts(body: Expr) -> Iterator[tuple[Read, int, Verdict]]:
    """Each read and axis that is not proved to be in range."""
    for read, facts in guarded(body):
        if isinstance(read, Read):
            for dim, (index, extent) in enumerate(zip(read.args, read.tensor.shape)):
                if (verdict := within(index, 0, extent - 1, facts)) is not PROVED:
                    yield read, dim, verdict


def guard(body: Expr) -> Expr:
    """`body`, with 0 in place of any read that turns out to be out of range when it runs."""
    doubtful = {(read.tensor, read.origin) for read, _, _ in _doubts(body)}

    def change(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        zero = arith.const(0, node.dtype)
        if not node.tensor.size:
            return zero
        if (node.tensor, node.origin) not in doubtful:
            return node
        inside = [(index >= 0) & (index < extent) for index, extent in zip(node.args, node.tensor.shape)]
        return arith.select(arith.all_of(*inside), node, zero)

    return transform(body, change)


def check_reads(workload: Workload) -> list[Finding]:
    """An error for each tensor that a definition reads out of bounds, and a note where only a run can tell."""
    findings = []
    for tensor in topological(workload.outputs):
        if tensor.body is not None and tensor.size:
            worst: dict[Tensor, tuple[Read, int, Verdict]] = {}
            for doubt in _doubts(without_empty_reductions(tensor.body)):
                source = doubt[0].tensor
                if source not in worst or (doubt[2].status == "refuted" and worst[source][2].status != "refuted"):
                    worst[source] = doubt
            findings += [_describe(tensor, *doubt) for doubt in worst.values()]
    return findings


def _describe(tensor: Tensor, read: Read, dim: int, verdict: Verdict) -> Finding:
    source, index = read.tensor, read.args[dim]
    origin = tensor.origin if read.origin == NOWHERE else read.origin
    if verdict.status != "refuted":
        message = f"{tensor.name} reads axis {dim} of {source.name} at an index that cannot be checked before it runs."
        hint = "The read is guarded, and gives 0 when out of range. Clamp the index with min and max to drop the guard."
        return finding(Code.OUT_OF_BOUNDS, message, hint, origin, "note")
    where = ", ".join(f"{var.name} = {verdict.example[var]}" for var in ordered(verdict.example))
    message = (
        f"{tensor.name} reads {source.name} out of bounds: {f'at {where}, ' if where else ''}the index "
        f"{format_expr(index)} of axis {dim} is {verdict.value}, but {source.name} has shape {list(source.shape)}."
    )
    hint = (
        f"Keep that index from 0 to {source.shape[dim] - 1}: check the order of the indices and the shape of "
        f"{tensor.name}, or guard the read with te.if_then_else."
    )
    return finding(Code.OUT_OF_BOUNDS, message, hint, origin)
