"""Stores quantised activations with the sign that the target multiplies fastest. The zero point moves with them."""

from collections.abc import Container
from dataclasses import replace

from compiler.graph.passes.editing import apart, known_tensors, with_replacements
from compiler.graph.passes.quantised import as_rounding, is_known, values_of
from compiler.ir import arith
from compiler.ir.dtype import INT8, INT32, UINT8, DType
from compiler.ir.expr import Expr, Read
from compiler.ir.rewrite import transform
from compiler.ir.tensor import Tensor, Workload, topological
from compiler.ops.quantization import saturated
from compiler.targets import Target
from compiler.targets.cpus import ARM


def offset(dtype: DType) -> int:
    """What a byte of this type loses on the way to the other sign."""
    return 128 if dtype is UINT8 else -128


def flipped(byte: Expr) -> Expr:
    return arith.cast(arith.cast(byte, INT32) - offset(byte.dtype), INT8 if byte.dtype is UINT8 else UINT8)


def best_type(dtype: DType, zero: Expr, tensor: Tensor, known: Container[Tensor], target: Target) -> DType:
    """For activations. x86 multiplies unsigned bytes by signed weights and Arm signed ones; a GPU pads with zeros."""
    if not target.is_gpu:
        return INT8 if target.triple == ARM else UINT8
    vanishes = is_known(zero, known) and (values_of(zero, tensor) == offset(dtype)).all()
    return (INT8 if dtype is UINT8 else UINT8) if vanishes else dtype


def choose_signs(workload: Workload, target: Target) -> Workload:
    order, outputs = topological(workload.outputs), set(workload.outputs)
    known = known_tensors(order)
    twins: dict[Tensor, Tensor] = {}  # with the other sign
    replacements = {}

    def from_twin(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor in twins:
            return flipped(Read(twins[node.tensor], node.args, node.origin))
        return node

    for tensor in order:
        if (body := tensor.body) is None:
            continue
        if not twins.keys().isdisjoint(tensor.producers):
            replacements[tensor] = replace(tensor, body=transform(body, from_twin))
        if tensor in outputs or tensor in known:
            continue
        if isinstance(body, Read) and body.tensor in twins:
            twin = twins[body.tensor]
            twins[tensor] = replace(tensor, dtype=twin.dtype, body=transform(Read(twin, body.args), from_twin))
        elif rounding := as_rounding(replacements.get(tensor, tensor)):
            steps, zero = rounding
            if (dtype := best_type(tensor.dtype, zero, tensor, known, target)) is not tensor.dtype:
                twins[tensor] = replace(tensor, dtype=dtype, body=saturated(steps, _held(flipped(zero), tensor)))
    return with_replacements(workload, replacements)


def _held(zero: Expr, tensor: Tensor) -> Expr:
    return apart(zero, tensor) if zero.args else zero
