"""Takes the zero point out of a product of bytes with a constant matrix: (a − z) · w becomes a · w − z · sum(w).

CPUs multiply unsigned bytes by signed ones fastest, so signed activations move up by 128, and their zero point too.
"""

from collections.abc import Container

import numpy as np

from compiler import reference
from compiler.graph.passes.editing import known_tensors, reads_at, with_replacements
from compiler.graph.passes.zero_points import Centred, as_centred, is_byte
from compiler.ir import arith
from compiler.ir.dtype import INT32, DType
from compiler.ir.expr import Op, Read, Reduce, Reducer
from compiler.ir.tensor import Tensor, Workload, constant, located, topological
from compiler.ops.elementwise import elementwise
from compiler.ops.linalg import matmul


def hoist_zero_points(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    known = known_tensors(order)
    replacements = {}
    for tensor in order:
        if (operands := _operands(tensor)) is None:
            continue
        with located(tensor.origin):
            if (weights := _signed_bytes(operands[1], known)) is not None:
                replacements[tensor] = _hoisted(operands[0], weights, tensor.name)
    return with_replacements(workload, replacements)


def _operands(product: Tensor) -> tuple[Centred, Tensor] | None:
    """Those of an int32 product of centred bytes and a matrix, if the zero point is the same all along the sum."""
    match product.body:
        case Reduce(Reducer("sum"), (Op("mul", (Op("cast", (Read() as a,)), Op("cast", (Read() as b,)))),), (k,)):
            if product.dtype is not INT32 or len(product.shape) < 2 or not product.size or not k.extent:
                return None
            *rows, column = product.axes
            if reads_at(a, (*rows, k)) and reads_at(b, (k, column)) and (centred := as_centred(a.tensor)):
                return (centred, b.tensor) if centred.zero.shape[-1:] in ((), (1,)) else None
    return None


def _signed_bytes(matrix: Tensor, known: Container[Tensor]) -> Tensor | None:
    """A constant matrix of bytes less its zero points, if that fits in int8."""
    centred = as_centred(matrix)
    stored = centred.values if centred else matrix
    if stored.data is None or not is_byte(stored.dtype) or (centred and centred.zero not in known):
        return None
    values = stored.data.astype(np.int16) - reference.evaluate([centred.zero])[0] if centred else stored.data
    if int(values.min()) < -128 or int(values.max()) > 127:
        return None
    return constant(values.astype(np.int8, copy=False), stored.name)


def _hoisted(activations: Centred, weights: Tensor, name: str) -> Tensor:
    assert weights.data is not None
    a, shift = activations.values, -activations.values.dtype.limits[0]
    if shift:
        a = elementwise(lambda v: arith.cast(arith.cast(v, INT32) + shift, DType.UINT8), a, name=f"{a.name}_unsigned")
    total = matmul(a, weights, dtype=INT32, name=name)
    sums = constant(weights.data.sum(0, np.int32), f"{weights.name}_sums")
    return elementwise(lambda t, z, s: t - (arith.cast(z, INT32) + shift) * s, total, activations.zero, sums, name=name)
