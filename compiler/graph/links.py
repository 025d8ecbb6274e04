"""What the kinds of chain share: telling a product, and following a load back into the link that wrote it."""

from collections.abc import Sequence

from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Expr, Var
from compiler.ir.index import stride, volume
from compiler.ir.kernel import Kernel


class Mismatch(Exception):
    """The chain is not of the kind that was looked for."""


def is_product(kernel: Kernel) -> bool:
    match kernel.reductions:
        case [one] if one.reducer.name == "sum" and one.sources[0].dtype is FLOAT32:
            return volume(one.axes) > 1 and volume(kernel.axes) > 1 and not any(w.axes for w in kernel.writes)
    return False


def point_at(index: Expr, axes: Sequence[Var], wanted: Expr) -> dict[Var, Expr]:
    """The point at which a dense layout's `index` is `wanted`. Raises Mismatch if `wanted` may lie outside it."""
    steps = {axis: stride(index, axis) or 0 for axis in axes}
    if any(step <= 0 for step in steps.values()) or wanted.lo < 0 or wanted.hi >= volume(axes):
        raise Mismatch
    return {axis: wanted // step % axis.extent for axis, step in steps.items()}
