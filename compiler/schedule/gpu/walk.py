"""Which of a launch's tiles are in use at the run-time sizes, and how blocks share those out.

A launch has the same grid at every size. Tiles in use are numbered densely, so that they spread over all the cores.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import prod

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.expr import TRUE, Const, Expr, Var
from compiler.ir.index import as_index, flatten, unflatten, volume
from compiler.ir.loop import Loop
from compiler.ir.rewrite import replace, sizes_in
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_BLOCKS_A_CORE = 16  # each takes about 0.1 microseconds to start, even if it then has nothing to do


@dataclass(frozen=True)
class Extent:
    count: int
    used: Expr

    @classmethod
    def whole(cls, count: int) -> "Extent":
        return cls(count, as_index(count))

    @property
    def varies(self) -> bool:
        return self.used.lo < self.count

    def tiled(self, size: int) -> "Extent":
        return Extent(ceil_div(self.count, size), (self.used + size - 1) // size)

    def times(self, count: int) -> "Extent":
        return Extent(self.count * count, self.used * count)


def extents(axes: Sequence[Var], limits: Mapping[Var, Expr]) -> list[Extent]:
    return [Extent(axis.extent, arith.clamp(limits.get(axis, as_index(axis.extent)), 0, axis.extent)) for axis in axes]


def span(axes: Sequence[Var], limits: Mapping[Var, Expr]) -> Expr:
    """How far the part in use reaches along the flattened axes."""
    return _joined(extents(axes, limits)).used if limits.keys() & {*axes} else as_index(volume(axes))


def _joined(nest: Sequence[Extent]) -> Extent:
    last = flatten([one.used - 1 for one in nest], [one.count for one in nest])
    return Extent(prod(one.count for one in nest), arith.maximum(last + 1, 0))


@dataclass(frozen=True)
class Tiled:
    """Tiles of `size` points of a flattened nest."""

    nest: Sequence[Extent] = ()
    size: int = 1

    @property
    def count(self) -> int:
        return ceil_div(prod(one.count for one in self.nest), self.size)

    @property
    def _cut(self) -> int:
        """No tile spans two steps of the axes before this one."""
        volumes = [prod(one.count for one in self.nest[at:]) for at in range(len(self.nest) + 1)]
        return max((at for at, points in enumerate(volumes) if points % self.size == 0), default=0)

    @property
    def digits(self) -> list[Extent]:
        return [*self.nest[: self._cut], _joined(self.nest[self._cut :]).tiled(self.size)]

    @property
    def gaps(self) -> list[Extent]:
        """The periods whose unused ends may hold whole tiles, though `digits` count those."""
        tails = [self.nest[at:] for at in range(self._cut + 1, len(self.nest))]
        periods = [first.times(prod(one.count for one in rest)) for first, *rest in tails]
        return [period for period in periods if period.count - period.used.lo >= self.size]


class Walk:
    """Tiles numbered row-major over some nests. `limits` are all of the kernel's, of its inner axes too."""

    def __init__(self, limits: Mapping[Var, Expr], *nests: Tiled) -> None:
        self.nests, self.is_limited, self.count = nests, bool(limits), prod(nest.count for nest in nests)
        self.digits = [Extent.whole(1)]
        for digit in (digit for nest in nests for digit in nest.digits):
            if digit.varies and self.digits[-1].count > 1:
                self.digits.append(digit)
            else:
                outer = self.digits[-1]
                self.digits[-1] = Extent(outer.count * digit.count, outer.used * digit.used)
        self.used: Expr = reduce(arith.mul, [digit.used for digit in self.digits])

    @property
    def varies(self) -> bool:
        return not isinstance(self.used, Const) or any(nest.gaps for nest in self.nests)

    def at(self, number: Expr) -> Expr:
        """The place among all tiles of one that is numbered among those in use."""
        if not self.is_limited:
            return number
        outermost, *inner = self.digits
        place, step = as_index(0), 1
        for digit in reversed(inner):
            radix = arith.maximum(digit.used, 1)
            place, step, number = place + number % radix * step, step * digit.count, number // radix
        return place + arith.minimum(number, outermost.count - 1) * step

    def is_needed(self, place: Expr) -> Expr:
        """Whether a tile reaches out of the gaps that its numbering leaves in."""
        conditions = []
        for nest, tile in zip(self.nests, unflatten(place, [nest.count for nest in self.nests])):
            for period in nest.gaps:
                first = tile * nest.size % period.count
                conditions.append((first < period.used) | (first + nest.size > period.count))
        return arith.all_of(*conditions)

    def share(self, height: float, skips_gaps: bool = True) -> float:
        """About what part of the tiles is taken, with each size this far up its range, in proportion."""
        share = at_height(self.used, height) / max(self.count, 1)
        for nest in self.nests if skips_gaps else ():
            share *= prod(min((at_height(gap.used, height) + nest.size - 1) / gap.count, 1) for gap in nest.gaps)
        return share

    def turns(self, block: Expr, blocks: int) -> Expr:
        """How many tiles in use one of so many blocks takes."""
        return (self.used + blocks - 1 - block) // blocks


def at_height(value: Expr, height: float) -> int:
    """With each size this far up its range, in proportion. Of a wide range, only the upper part counts."""
    sizes: dict[Expr, Expr] = {
        size: as_index(round(max(size.lo, size.hi / 16, 1) ** (1 - height) * size.hi**height))
        for size in sizes_in(value)
    }
    return replace(value, sizes).hi


def await_inputs(builder: Builder, target: Target) -> None:
    """No run-time size may be read before this, since the launch before may be the one that counts it."""
    if intrinsics.AWAIT_INPUTS.runs_on(target):
        builder.intrinsic(intrinsics.AWAIT_INPUTS)


@contextmanager
def blocks(
    builder: Builder, target: Target, walk: Walk, threads: int, shares: bool = False, backwards: bool = False
) -> Iterator[tuple[Expr, Expr]]:
    """Opens the grid, and yields a tile's place and the thread. Under limits, the inputs have been waited for.

    A block may then take several tiles, with a barrier between if its threads use shared memory, as `shares` says.
    """
    most = target.cores * max(_BLOCKS_A_CORE, target.threads_per_core // threads) if walk.varies else walk.count
    count = min(walk.count, most, target.max_grid[0]) if walk.is_limited else walk.count
    with builder.loop("block", count, Loop.BLOCK_X) as block, builder.loop("thread", threads, Loop.THREAD_X) as thread:
        if not walk.is_limited:
            yield count - 1 - block if backwards else block, thread
            return
        await_inputs(builder, target)
        rounds = ceil_div(walk.count, max(count, 1))
        with builder.loop("round", rounds, stop=walk.turns(block, count) if rounds > 1 else None) as earlier:
            number = earlier * count + block
            place = walk.at(arith.maximum(walk.used - 1 - number, 0) if backwards else number)
            with builder.when((TRUE if rounds > 1 else block < walk.used) & walk.is_needed(place)):
                yield place, thread
                # PoCL miscompiles a branch that has barriers in it, unless it ends with one.
                if shares and (rounds > 1 or target.kind == "opencl"):
                    builder.barrier()
