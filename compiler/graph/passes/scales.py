"""Moves constant factors from the operands of a product of two activations to its result.

Exporters scale attention's queries and keys. Scaled, they would be stored again, and the keys transposed and repeated.
"""

from collections import Counter
from dataclasses import replace

from compiler.graph.passes.editing import known_tensors, reads_at, with_replacements
from compiler.graph.traits import is_contraction
from compiler.ir import arith
from compiler.ir.expr import Const, Expr, Op, Read, Reduce
from compiler.ir.tensor import Tensor, Workload, topological

_LARGEST = 256.0  # a factor beyond this, or below its inverse, may be there to keep the operand in range


def hoist_scales(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    known = known_tensors(order)
    readers = Counter([*workload.outputs, *(source for tensor in order for source in tensor.producers)])
    hoisted = {}
    for tensor in order:
        match tensor.body:
            case Reduce(how, (Op("mul", (Read() as a, Read() as b)),), axes) if is_contraction(tensor):
                if a.tensor in known or b.tensor in known or not tensor.dtype.is_float:
                    continue
                (left, first), (right, second) = _unscaled(a.tensor, readers), _unscaled(b.tensor, readers)
                body: Expr = Reduce(how, (Read(left, a.args, a.origin) * Read(right, b.args, b.origin),), axes)
                for op, factor in first + second:
                    body = arith.apply(op, body, factor)
                if first or second:
                    hoisted[tensor] = replace(tensor, body=body)
    return with_replacements(workload, hoisted)


def _unscaled(tensor: Tensor, readers: Counter[Tensor]) -> tuple[Tensor, list[tuple[str, Const]]]:
    """The tensor without the multiplications and divisions that only it needs, and those."""
    views, steps = list[tuple[Tensor, Read]](), list[tuple[str, Const]]()
    source = tensor
    while readers[source] == 1:
        if isinstance(source.body, Read):
            views.append((source, source.body))
            source = source.body.tensor
        elif (scaling := _scaling(source)) is not None:
            source, step = scaling
            steps.append(step)
        else:
            break
    for view, read in reversed(views):
        source = replace(view, body=Read(source, read.args, read.origin))
    return (source, steps) if steps else (tensor, [])


def _scaling(tensor: Tensor) -> tuple[Tensor, tuple[str, Const]] | None:
    if isinstance(tensor.body, Op) and tensor.body.op in ("mul", "div"):
        a, b = tensor.body.args
        for operand, other in [(a, b), (b, a)][: 1 + (tensor.body.op == "mul")]:
            factor = _scalar(other)
            if isinstance(operand, Read) and reads_at(operand, tensor.axes) and 1 / _LARGEST <= factor <= _LARGEST:
                return operand.tensor, (tensor.body.op, arith.const(factor, tensor.dtype))
    return None


def _scalar(value: Expr) -> float:
    """Zero unless it is a constant."""
    if isinstance(value, Read) and value.tensor.data is not None and value.tensor.size == 1:
        return value.tensor.data.item()
    return value.value if isinstance(value, Const) else 0.0
