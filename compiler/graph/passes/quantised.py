"""Recognises what `ops.quantization` writes: integers that stand for floats, and floats that are rounded to them."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from compiler import reference
from compiler.graph.passes.editing import apart
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.expr import TRUE, Const, Expr, Op, Read, Reduce
from compiler.ir.rewrite import nodes, substitute
from compiler.ir.tensor import Tensor
from compiler.ops.quantization import saturated

NO_ZERO = arith.const(0, INT32)
_DEEPEST = 24  # operations and views between an integer and its reader


@dataclass(frozen=True)
class Quantised:
    """`(values - zero) * scale` where `mask` holds. `zero` is an int32 and `scale` a float32."""

    values: Read
    zero: Expr = NO_ZERO
    scale: Expr | None = None
    mask: Expr = TRUE

    @property
    def centred(self) -> Expr:
        return arith.select(self.mask, arith.cast(self.values, INT32) - self.zero, 0)


def is_byte(dtype: DType) -> bool:
    return dtype in (INT8, UINT8)


def as_quantised(value: Expr, padding: float = 0, depth: int = _DEEPEST) -> Quantised | None:
    """Looks through views and scalings. Where the mask fails, `value` is `padding`."""

    def inner(part: Expr) -> Quantised | None:
        return as_quantised(part, padding, depth - 1) if depth else None

    match value:
        case Read(tensor, at):
            is_stored = tensor.dtype.is_narrow_integer
            is_open = tensor.body is not None and not isinstance(tensor.body, Reduce)
            if is_open and not is_byte(tensor.dtype) and (found := inner(element(tensor, at))):
                return found
            return Quantised(value) if is_stored else None
        case Op("select", (condition, part, Const(fill))) if fill == padding and (found := inner(part)):
            return replace(found, mask=condition & found.mask)
        case Op("cast", (part,)) if value.dtype.is_float or arith.holds(value.dtype, part):
            return inner(part)
        case Op("sub", (part, zero)) if _is_exact(value) and (found := inner(part)) and found.mask is TRUE:
            return replace(found, zero=found.zero + arith.cast(zero, INT32))
        case Op("mul", (a, b)) if value.dtype.is_float:
            for part, factor in sorted([(a, b), (b, a)], key=lambda pair: -len(pair[0].vars)):
                if (found := inner(part)) and found.mask is TRUE:
                    scale = arith.cast(factor, FLOAT32)
                    return replace(found, scale=scale if found.scale is None else found.scale * scale)
    return None


def _is_exact(difference: Expr) -> bool:
    """Whether it is of integers, and cannot have wrapped."""
    return difference.dtype.is_integer and (difference.lo, difference.hi) != difference.dtype.limits


def element(tensor: Tensor, at: tuple[Expr, ...]) -> Expr:
    assert tensor.body is not None
    return substitute(tensor.body, dict(zip(tensor.axes, at)))


def as_rounding(tensor: Tensor) -> tuple[Expr, Expr] | None:
    """If the tensor is a float that is quantised to a byte: that float, in steps, and the zero point."""
    if tensor.body is None or not is_byte(tensor.dtype):
        return None
    for node in nodes(tensor.body):
        match node:
            case Op("round", (steps,)) if tensor.body is saturated(steps, nought := arith.const(0, tensor.dtype)):
                return steps, nought
            case Op("add", (Op("round", (steps,)), Op("cast", (zero,)) | (Const() as zero))):
                if tensor.body is saturated(steps, zero := arith.cast(zero, tensor.dtype)):
                    return steps, zero
    return None


def is_known(value: Expr, known: Container[Tensor]) -> bool:
    return all(node.tensor in known for node in nodes(value) if isinstance(node, Read))


def values_of(value: Expr, tensor: Tensor) -> np.ndarray:
    """Of a known part of a tensor's body, along the axes that it varies with."""
    return reference.evaluate([apart(value, tensor).tensor])[0]
