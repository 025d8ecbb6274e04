"""Weights that stay narrower than the type that they are multiplied in: their panels, and how they are read.

Each buffer behind the operand gets panels of its own, so a block's scale is stored once. The steps of one column that
an instruction widens together lie together.
"""

from dataclasses import dataclass

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import ZERO, Expr, Load, Op, Var
from compiler.ir.index import bind, flatten, parts, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, replace, substitute, transform
from compiler.schedule.contraction import Contraction
from compiler.schedule.cpu import windows
from compiler.schedule.stages import ceil_div

NIBBLES = 8  # in a lane


@dataclass(frozen=True)
class Panels:
    packings: tuple[Kernel, ...]  # the weights' own comes first
    value: Expr  # the operand, in the same axes


def panels(c: Contraction, width: int, axis: Var, together: int) -> Panels:
    """Of `c.b`. `together` steps along `axis` are neighbours, and the last of them are padded with zeros."""
    sources = sorted(loads(c.b.value), key=lambda load: -load.buffer.size)
    packed = {
        load: _packed(c, load, f"packed_b{number or ''}", width, axis, 1 if number else together)
        for number, load in enumerate(sources)
        if not number or (not load.vars.isdisjoint(c.n) and not loads(load.index))
    }
    value = replace(c.b.value, {load: place for load, (_, place) in packed.items()})
    return Panels(tuple(kernel for kernel, _ in packed.values()), transform(value, _with_offsets))


def is_packable(c: Contraction) -> bool:
    """Whether no weight is looked up by another, as those of a table of levels are."""
    return not loads(max(loads(c.b.value), key=lambda load: load.buffer.size).index)


def _packed(c: Contraction, load: Load, name: str, width: int, axis: Var, together: int) -> tuple[Kernel, Load]:
    """[batch][panel][steps][column], and innermost the steps that lie together."""
    index, column = load.index, flatten(c.n, [one.extent for one in c.n])
    places: dict[Var, Expr] = {one: one for one in c.batch if one in load.vars}
    panel, within, last = Var("panel", ceil_div(volume(c.n), width)), Var("within", width), Var("last", together)
    places[panel] = column // width
    inside = panel * width + within < volume(c.n)
    for step in (one for one in c.k if one in load.vars):
        atoms = [atom for atom, _ in parts(index)[0] if step in atom.vars]
        if step is axis and together > 1:
            group = Var("group", ceil_div(step.extent, together))
            index, places[group] = substitute(index, {step: group * together + last}), step // together
            inside &= group * together + last < step.extent
        elif len(atoms) == 1 and atoms[0].vars == {step} and atoms[0].lo == 0 and atoms[0].hi < step.extent - 1:
            block = Var(f"block_{step.name}", atoms[0].hi + 1)  # of a depth that is no multiple of the block
            index, places[block] = replace(index, {atoms[0]: block}), atoms[0]
        else:
            places[step] = step
    places |= {within: column % width, last: axis % together if together > 1 else ZERO}
    index = substitute(index, bind(c.n, panel * width + within))
    inside &= (index >= 0) & (index < load.buffer.size)
    kernel = windows.copying(name, list(places), arith.select(inside, load.buffer[index], 0))
    return kernel, kernel.outputs[0][flatten(list(places.values()), [one.extent for one in places])]


def _with_offsets(node: Expr) -> Expr:
    """`(q - z) * s` as `q * s - z * s`, which takes one instruction for each weight."""
    match node:
        case Op("mul", (Op("cast", (Op("sub", (stored, zero)) as steps,)), scale)) if node.dtype is FLOAT32:
            if steps.dtype.is_integer and (steps.lo, steps.hi) != steps.dtype.limits and steps.dtype.bits <= 16:
                return arith.apply("fma", arith.cast(stored, FLOAT32), scale, -(arith.cast(zero, FLOAT32) * scale))
    return node
