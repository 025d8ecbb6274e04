"""Recognises bytes less their zero point, and drops a zero point that is 0."""

from dataclasses import dataclass, replace

from compiler import reference
from compiler.graph.passes.editing import is_broadcast, known_tensors, reads_at, with_replacements
from compiler.ir import arith
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr, Op, Read
from compiler.ir.rewrite import transform
from compiler.ir.tensor import Tensor, Workload, topological


@dataclass(frozen=True)
class Centred:
    """`values - zero`, in a type that holds the difference. `zero` broadcasts to `values`."""

    values: Tensor
    zero: Tensor


def as_centred(tensor: Tensor) -> Centred | None:
    match tensor.body:
        case Op("sub", (Op("cast", (Read() as value,)), Op("cast", (Read() as zero,)))) if tensor.dtype is DType.INT16:
            if is_byte(value.dtype) and is_byte(zero.dtype) and value.tensor.shape == tensor.shape:
                fits = reads_at(value, tensor.axes) and is_broadcast(zero, tensor)
                return Centred(value.tensor, zero.tensor) if fits else None
    return None


def is_byte(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bytes == 1


def drop_zero_points(workload: Workload) -> Workload:
    """Readers take the bytes themselves, which is what instructions for byte products need."""
    order = topological(workload.outputs)
    known = known_tensors(order)
    plain = {
        tensor: centred.values
        for tensor in order
        if (centred := as_centred(tensor)) and centred.zero in known and not reference.evaluate([centred.zero])[0].any()
    }

    def direct(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor in plain:
            return arith.cast(Read(plain[node.tensor], node.args, node.origin), node.dtype)
        return node

    replacements = {
        tensor: replace(tensor, body=transform(tensor.body, direct))
        for tensor in order
        if tensor.body is not None and any(producer in plain for producer in tensor.producers)
    }
    return with_replacements(workload, replacements)
