"""Weights that stay narrower than the type that they are multiplied in: their panels, and how they are read.

Each buffer behind the operand gets panels of its own, so a block's scale is stored once. The steps of one column that
an instruction widens together lie together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from compiler.graph.tied import NIBBLES
from compiler.graph.widen import unrounded
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import ZERO, Expr, Load, Op, Var
from compiler.ir.index import bind, flatten, parts, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import largest_load, loads, replace, substitute, transform
from compiler.schedule.contraction import Contraction
from compiler.schedule.cpu import windows
from compiler.schedule.cpu.tile import Tile
from compiler.schedule.stages import ceil_div

_LARGEST_BLOCK = 256  # over more steps, the zero point's share of a sum would drown the rest


@dataclass(frozen=True)
class Blocks:
    """Weights that are `codes * scale + offset`, where only the codes vary along the summed axes from `first` on."""

    first: int
    codes: Expr
    scale: Expr
    offset: Expr | None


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
    value = unrounded(c.b.value) if sources[0].dtype.is_integer and c.a.stored.dtype.is_narrow_float else c.b.value
    value = replace(value, {load: place for load, (_, place) in packed.items()})
    return Panels(tuple(kernel for kernel, _ in packed.values()), transform(value, _with_offsets))


def in_blocks(value: Expr, k: Sequence[Var]) -> Blocks | None:
    """Of the value that `panels` gives."""
    if not isinstance(value, Op) or value.op not in ("fma", "mul"):
        return None
    codes, scale, *offset = value.args
    first = max(
        (number + 1 for number, axis in enumerate(k) for part in (scale, *offset) if axis in part.vars), default=0
    )
    fits = first and NIBBLES <= volume(k[first:]) <= _LARGEST_BLOCK
    return Blocks(first, codes, scale, offset[0] if offset else None) if fits else None


class BlockSums:
    """With few rows, scaling each block's sums takes less than scaling its weights.

    `weights(part, column)` reads one part of `blocks`.
    """

    def __init__(self, b: Builder, tile: Tile, totals: Buffer, blocks: Blocks) -> None:
        self.b, self.tile, self.totals, self.blocks = b, tile, totals, blocks
        self.sums = b.allocate("block", FLOAT32, tile.size)
        self.rows = Tile(tile.rows * (blocks.offset is not None), tile.lanes, tile.lanes)
        self.row_sums = b.allocate("row_sums", FLOAT32, self.rows.size)  # the same in every lane

    @contextmanager
    def block(self, weights: Callable[[Expr, Expr], Expr]) -> Iterator[None]:
        b, tile = self.b, self.tile
        for buffer, shape in ((self.sums, tile), (self.row_sums, self.rows)):
            for row, column in shape.cells(b):
                b.store(buffer, shape.slot(row, column), 0)
        yield
        for row, column in tile.cells(b):
            slot = tile.slot(row, column)
            total = self.totals[slot] + self.sums[slot] * weights(self.blocks.scale, column)
            if self.blocks.offset is not None:
                total += self.row_sums[self.rows.slot(row, column % tile.lanes)] * weights(self.blocks.offset, column)
            b.store(self.totals, slot, total)

    def step(self, left: Callable[[Expr], Expr], weights: Callable[[Expr, Expr], Expr]) -> None:
        self.tile.step(self.b, self.sums, left, partial(weights, self.blocks.codes))
        for row, lane in self.rows.cells(self.b):
            slot = self.rows.slot(row, lane)
            self.b.store(self.row_sums, slot, self.row_sums[slot] + left(row))


def is_packable(c: Contraction) -> bool:
    """Whether no weight is looked up by another, as those of a table of levels are."""
    return not loads(largest_load(c.b.value).index)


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
            if steps.dtype.is_narrow_integer and (steps.lo, steps.hi) != steps.dtype.limits:
                return arith.apply("fma", arith.cast(stored, FLOAT32), scale, -(arith.cast(zero, FLOAT32) * scale))
    return node
