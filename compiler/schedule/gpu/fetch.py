"""Moves a few neighbouring values into a thread's registers, ahead of their use."""

from collections.abc import Callable

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.dtype import INT8, INT32, UINT8
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Load, Var
from compiler.ir.index import alignment, stride
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads
from compiler.targets import Target


def fetch(
    builder: Builder,
    target: Target,
    to: Region,
    value: Callable[[Expr], Expr],
    wanted: Expr = TRUE,
    padding: Const | None = None,
) -> None:
    """Fill `to` with the `value` of each lane. Unless `wanted`, nothing is read and it gets `padding`, or zeros."""
    dtype, first = to.buffer.dtype, value(ZERO)
    padding = arith.const(0, dtype) if padding is None else padding
    if (
        wanted is not FALSE
        and isinstance(first, Load)
        and intrinsics.FETCH.runs_on(target)
        and _is_one_access(first, value, to.count)
    ):
        bits = dtype.bit_pattern(padding.value)
        fill = sum(bits << shift for shift in range(0, 32, dtype.bits))
        builder.intrinsic(intrinsics.FETCH, [to, Region(first.buffer, first.index, to.count, wanted)], [fill])
        return
    with builder.loop("lane", to.count, Loop.VECTOR) as lane:
        builder.store(to.buffer, to.offset + lane, arith.select(wanted, value(lane), padding))


def _is_one_access(first: Load, value: Callable[[Expr], Expr], count: int) -> bool:
    lane = Var("lane", count, uid=1)
    is_plain = first.dtype.bytes <= 4 if first.dtype.is_float else first.dtype in (INT8, UINT8, INT32)
    if not is_plain or count * first.dtype.bytes not in (2, 4, 8, 16) or loads(first.index):
        return False
    return count == 1 or (stride(value(lane).args[0], lane) == 1 and alignment(first.index, count) == count)
