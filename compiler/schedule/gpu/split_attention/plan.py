"""What few queries attend to, and how its keys are divided among blocks."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import takewhile

from compiler.graph.appending import appends
from compiler.graph.few_rows import is_elementwise
from compiler.graph.traits import FEW_ROWS
from compiler.ir import arith, rewrite
from compiler.ir.chain import Chain
from compiler.ir.expr import TRUE, Expr, Load, Op, Var
from compiler.ir.index import as_index, bind, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, loads, nodes, substitute
from compiler.schedule import attention
from compiler.schedule.attention import Attention
from compiler.schedule.gpu.walk import span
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
    appending: tuple[Kernel, ...]  # the same, for states that grow in place

    @cached_property
    def _values(self) -> list[Expr]:
        return [value for side in self.sides for value in (side.value, *dict(side.copies).values())]

    def _is_ready(self, *values: Expr) -> bool:
        return all(buffer.constant or buffer in self.chain.given for buffer in buffers_in(*values))

    @cached_property
    def stored_keys(self) -> Expr | None:
        """As `cached_keys`, where a run-time size tells the state's keys from the new ones."""
        (key,) = self.core.keys
        tests = (node.args[0] for node in nodes(*self._values) if isinstance(node, Op) and node.op == "select")
        for test in tests:
            is_stop, limit = attention.key_limit(test, key, ()) or (False, key)
            is_size = is_stop and not limit.vars and limit.lo < limit.hi
            if is_size and self._is_ready(*[rewrite.replace(value, {key < limit: TRUE}) for value in self._values]):
                return limit
        return None

    @cached_property
    def cached_keys(self) -> int:
        """How many of the first keys and values come from the workload's inputs and constants alone."""
        (key,) = self.core.keys

        def waits(count: int) -> bool:
            return not self._is_ready(*[substitute(value, {key: arith.minimum(key, count)}) for value in self._values])

        return bisect_left(range(key.extent), True, key=waits)


@lru_cache(maxsize=64)
def analyse(chain: Chain, target: Target) -> Problem | None:
    before = takewhile(lambda part: is_elementwise(part) or appends(part), chain.parts[:-1])
    simple = [with_rough_maths(part, target) for part in before]
    makers = {part.outputs[0]: part for part in simple if not appends(part)}
    core = attention.describe(chain.after(len(simple)))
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
    appending = tuple(_reading(part.changed(inlined)) for part in simple if appends(part))
    return Problem(chain, core, inlined(core.q.value), (sides[0], sides[1]), others, appending)


def _covers(load: Load, axes: Sequence[Var]) -> bool:
    """Whether it meets each element of its buffer at one point of `axes`."""
    size = 1
    for step, extent in sorted((stride(load.index, axis) or 0, axis.extent) for axis in axes):
        size = size * extent if step == size else -1
    return size == load.buffer.size and load.index.lo == 0 and load.index.hi == size - 1


def _reading(kernel: Kernel) -> Kernel:
    return replace(kernel, inputs=tuple(buffers_in(*kernel.expressions, *kernel.limits.values())))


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
    def tiles_used(self) -> Expr:
        """At the run-time sizes. These are shared out, so that a short cache too has all the parts that it can use."""
        core = self.problem.core
        return arith.maximum((span(core.keys, dict(core.limits)) + self.tile - 1) // self.tile, 1)

    @property
    def steps_used(self) -> Expr:
        return (
            as_index(self.steps)
            if self.tiles_used.lo == self.tiles
            else (self.tiles_used + self.parts - 1) // self.parts
        )

    def is_used(self, part: Expr) -> Expr:
        return part * self.steps_used < self.tiles_used

    @property
    def appending_blocks(self) -> list[int]:
        """They follow those of the grid, and have a thread for each new element."""
        return [ceil_div(volume(kernel.axes), self.threads) for kernel in self.problem.appending]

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
