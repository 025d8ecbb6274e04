"""What few queries attend to, and how its keys are divided among blocks."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile

from compiler.graph.few_rows import is_elementwise
from compiler.graph.traits import FEW_ROWS
from compiler.ir import arith, rewrite
from compiler.ir.chain import Chain
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.index import bind, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, substitute
from compiler.schedule import attention
from compiler.schedule.attention import Attention
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


@dataclass(frozen=True)
class Side:
    """The keys or the values. `width` neighbours along `axes` are fetched together."""

    name: str
    value: Expr
    axes: tuple[Var, ...]
    width: int
    copies: tuple[tuple[Load, Expr], ...]  # where an output of the chain keeps an element, and that element

    @property
    def runs(self) -> int:
        return volume(self.axes) // self.width

    @property
    def pitch(self) -> int:
        """Odd in runs, so that threads that each read a key of their own meet no bank twice."""
        return (self.runs | 1) * self.width


@dataclass(frozen=True, eq=False)
class Problem:
    """`core` has the elementwise links substituted into its score and its writes, as have `q` and `sides`."""

    chain: Chain
    core: Attention
    q: Expr
    sides: tuple[Side, Side]
    others: tuple[Kernel, ...]  # for the outputs that no side copies

    @cached_property
    def cached_keys(self) -> int:
        """How many of the first keys and values come from the workload's inputs and constants alone."""
        (key,) = self.core.keys
        values = [value for side in self.sides for value in (side.value, *dict(side.copies).values())]

        def waits(count: int) -> bool:
            read = loads(*[substitute(value, {key: arith.minimum(key, count)}) for value in values])
            return not all(load.buffer.constant or load.buffer in self.chain.given for load in read)

        return bisect_left(range(key.extent), True, key=waits)


@lru_cache(maxsize=64)
def analyse(chain: Chain, target: Target) -> Problem | None:
    makers = {part.outputs[0]: with_rough_maths(part, target) for part in takewhile(is_elementwise, chain.parts[:-1])}
    core = attention.describe(chain.after(len(makers)))
    if core is None or core.sizes[1] > FEW_ROWS or core.chain.outputs != chain.links[-1].outputs:
        return None

    def inlined(value: Expr) -> Expr:
        def element(node: Expr) -> Expr:
            if not isinstance(node, Load) or (maker := makers.get(node.buffer)) is None:
                return node
            return substitute(inlined(maker.writes[0].value), bind(maker.axes + maker.writes[0].axes, node.index))

        return rewrite.transform(value, element)

    leaving, sides = [buffer for buffer in makers if buffer in chain.outputs], []
    for name, operand, axes in (("key", core.k, core.depth), ("value", core.v, core.columns)):
        whole = {load.buffer: load for load in loads(operand.value) if _covers(load, core.batch + core.keys + axes)}
        copies = tuple((whole[buffer], inlined(whole[buffer])) for buffer in leaving if buffer in whole)
        leaving = [buffer for buffer in leaving if buffer not in whole]
        value = inlined(operand.narrow)
        width = math.gcd(axes[-1].extent if axes else 1, 16 // max(value.dtype.bytes, 2))
        sides.append(Side(name, value, axes, width, copies))
    others = tuple(_reading(makers[buffer].changed(inlined)) for buffer in leaving)
    writes = tuple(replace(write, value=inlined(write.value)) for write in core.writes)
    core = replace(core, score=inlined(core.score), writes=writes)
    return Problem(chain, core, inlined(core.q.value), (sides[0], sides[1]), others)


def _covers(load: Load, axes: Sequence[Var]) -> bool:
    """Whether it meets each element of its buffer at one point of `axes`."""
    size = 1
    for step, extent in sorted((stride(load.index, axis) or 0, axis.extent) for axis in axes):
        size = size * extent if step == size else -1
    return size == load.buffer.size and load.index.lo == 0 and load.index.hi == size - 1


def _reading(kernel: Kernel) -> Kernel:
    return replace(kernel, inputs=tuple(dict.fromkeys(load.buffer for load in loads(*kernel.expressions))))


@dataclass(frozen=True)
class Plan:
    """A block takes `rows` queries through `steps` tiles of keys, with a thread for each query and key of a tile."""

    problem: Problem
    rows: int
    tile: int
    steps: int

    @property
    def threads(self) -> int:
        return self.rows * self.tile

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.core.sizes[2], self.tile)

    @property
    def parts(self) -> int:
        return ceil_div(self.tiles, self.steps)

    @property
    def grid(self) -> list[int]:
        batch, queries, *_ = self.problem.core.sizes
        return [batch, self.parts, ceil_div(queries, self.rows)]

    def items(self, side: Side) -> int:
        """The runs of a tile that one thread fetches."""
        return ceil_div(self.tile * side.runs, self.threads)

    @property
    def held_bytes(self) -> int:
        return sum(self.items(side) * side.width * side.value.dtype.bytes for side in self.problem.sides)

    @property
    def shared_bytes(self) -> int:
        tiles = sum(self.tile * side.pitch * side.value.dtype.bytes for side in self.problem.sides)
        return tiles + 4 * self.rows * self.problem.core.sizes[3] + 20 * self.threads + 1024
