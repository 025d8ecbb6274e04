"""Questions about how an index moves through memory."""

from collections.abc import Sequence

from compiler.ir.dtype import INDEX
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import alignment, as_index, bind, stride, volume
from compiler.ir.prove import is_static
from compiler.ir.rewrite import replace, sizes_in, substitute

FAR = 1 << 20  # stands for the stride of an index that depends on data


def always_safe(load: Load) -> bool:
    """Whether it may be evaluated anywhere, even ahead of the select that guards it."""
    return is_static(load.index) and load.index.lo >= 0 and load.index.hi < load.buffer.size


def step_of(index: Expr, axis: Var) -> int:
    """The distance in elements between neighbours along `axis`: exact if constant, else a typical one."""
    if (exact := stride(index, axis)) is not None:
        return abs(exact)
    index = replace(index, {size: as_index(size.hi) for size in sizes_in(index)})
    middle = {var: as_index(var.extent // 2) for var in index.vars if var.dtype is INDEX}
    first, second = (substitute(index, {**middle, axis: as_index(axis.extent // 2 - back)}) for back in (0, 1))
    gap = first - second
    return FAR if gap.lo != gap.hi else 1 if gap is ZERO else abs(gap.lo)


def at_flat(value: Expr, groups: Sequence[Sequence[Var]], positions: Sequence[Expr]) -> Expr:
    """`value` at a flat position in each group of axes.

    It goes by way of one variable for each group, where the algebra can still see the digits join up again.
    """
    flats = [Var("flat", volume(axes), uid=-n - 1) for n, axes in enumerate(groups)]
    joined = substitute(value, {axis: at for axes, flat in zip(groups, flats) for axis, at in bind(axes, flat).items()})
    return substitute(joined, dict(zip(flats, positions)))


def vector_width(access: Load, mask: Expr, axes: Sequence[Var]) -> int:
    """How many neighbours along the flattened `axes` one aligned access of up to 16 bytes can take."""
    width = 16 // access.dtype.bytes
    while width > 1:
        if volume(axes) % width == 0:
            lane = Var("lane", width, uid=1)
            position = Var("chunk", volume(axes) // width, uid=1) * width + lane
            index = at_flat(access.index, [axes], [position])
            aligned = alignment(substitute(index, {lane: ZERO}), width) == width
            if stride(index, lane) == 1 and aligned and lane not in at_flat(mask, [axes], [position]).vars:
                break
        width //= 2
    return width
