"""Finds two narrow products of which the second multiplies the first's result: an MLP, or two 1 x 1 convolutions."""

from collections.abc import Sequence

from compiler.graph.links import is_product
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Expr, Load, Op, Var
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads
from compiler.ir.tensor_cores import find_instruction
from compiler.targets import Target

WIDEST = 256  # the first product's depth and the second's width: a tile of each stays on the chip
_ROWS_A_CORE = 32  # with fewer, too few blocks would each read all the weights


def _operand(kernel: Kernel) -> Load | None:
    """What a product multiplies by its weights, which give the innermost axis, if both are in one narrow float.

    The family packs the weights in an order of its own, and takes every row: so the sizes must be fixed.
    """
    if any(buffer.shared or buffer.sizes for buffer in kernel.inputs):
        return None
    if not is_product(kernel) or len(kernel.writes) != 1 or len(kernel.axes) < 2 or kernel.axes[-1].extent % 8:
        return None
    match kernel.reductions[0].sources[0]:
        case Op("mul", (Op("cast", (Load() as left,)), Op("cast", (Load() as right,)))):
            data, weight = sorted((left, right), key=lambda load: load.buffer.constant)
            by_columns = weight.vars.intersection(kernel.axes) == set(kernel.axes) - data.vars == {kernel.axes[-1]}
            is_half = data.dtype is weight.dtype and data.dtype.is_narrow_float
            return data if by_columns and is_half and weight.buffer.constant and not data.buffer.constant else None
    return None


def may_begin(kernel: Kernel) -> bool:
    return _operand(kernel) is not None and volume(kernel.reductions[0].axes) <= min(WIDEST, kernel.axes[-1].extent)


def is_stacked(chain: Chain) -> bool:
    """Whether each row of the last link is the product of the same row of the one before, and needs no more of it.

    Ahead of those there may be one more product, such as a shortcut's, which the first only combines with its own.
    """
    if len(chain.parts) not in (2, 3) or not all(map(may_begin, chain.parts[:-1])):
        return False
    *beside, first, second = chain.parts
    if (read := _operand(second)) is None or second.axes[-1].extent > WIDEST:
        return False
    depth, (write,) = second.reductions[0].axes, first.writes
    same_rows = volume(depth) == first.axes[-1].extent and volume(second.axes[:-1]) == volume(first.axes[:-1])
    is_passed = read.buffer == write.buffer and read.index is _dense((*second.axes[:-1], *depth))
    made = {part.writes[0].buffer for part in chain.parts}
    elsewhere = loads(second.writes[0].value, *first.reductions[0].sources)
    if not same_rows or not is_passed or write.index is not _dense(first.axes) or made & {x.buffer for x in elsewhere}:
        return False
    return all(_is_combined(other, first) and other.writes[0].buffer in chain.inner for other in beside)


def _dense(axes: Sequence[Var]) -> Expr:
    return flatten(axes, [axis.extent for axis in axes])


def _is_combined(other: Kernel, first: Kernel) -> bool:
    (write,) = other.writes
    same_shape = other.axes[-1].extent == first.axes[-1].extent and volume(other.axes) == volume(first.axes)
    reads = {load.index for load in loads(first.writes[0].value) if load.buffer == write.buffer}
    return same_shape and write.index is _dense(other.axes) and reads == {_dense(first.axes)}


def holds(chain: Chain, target: Target) -> bool:
    if not is_stacked(chain):
        return False
    if find_instruction("wgmma", chain.parts[-2].writes[0].buffer.dtype, FLOAT32, target) is None:
        return False
    depths = [volume(part.reductions[0].axes) for part in chain.parts[:-1]]
    is_tall = volume(chain.parts[0].axes[:-1]) >= _ROWS_A_CORE * target.cores
    return is_tall and sum(depths) <= WIDEST and all(depth % 8 == 0 for depth in depths)
