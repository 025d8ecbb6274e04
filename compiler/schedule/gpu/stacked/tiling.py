"""The knobs of two stacked products, and what follows from them."""

from dataclasses import dataclass
from functools import lru_cache

from compiler.graph.stacked import is_stacked
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT32
from compiler.ir.expr import Var
from compiler.ir.index import bind
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, replace, substitute
from compiler.ir.tensor_cores import WARP, WARP_GROUP
from compiler.schedule.gpu.contract.engine import registers_of
from compiler.schedule.gpu.contract.matrix import Problem, analyse
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

HEIGHT = 64  # rows that one group takes
RUN = 8  # neighbouring columns that a thread holds, since the weights are packed in that order
SPAN = 4 * RUN  # and that four threads do
BESIDE = Var("beside", dtype=FLOAT32)
_OVERHEAD = 36  # registers for addresses, counters and the epilogues' own values


@dataclass(frozen=True, eq=False)
class Stack:
    """`ups` are the first product and any that it is combined with. The first's epilogue is that of them all."""

    chain: Chain
    ups: tuple[Problem, ...]
    second: Problem

    @property
    def first(self) -> Problem:
        return self.ups[0]

    @property
    def leaves(self) -> bool:
        """Whether something else reads the first product's result, so that it is stored as well."""
        return self.first.contraction.kernel.writes[0].buffer in self.chain.outputs


@lru_cache(maxsize=64)
def stack_of(chain: Chain, target: Target) -> Stack | None:
    if not is_stacked(chain):
        return None
    *beside, first, second = chain.parts
    for other in beside:
        first = _combined(first, other)
    found = [analyse(with_rough_maths(part, target)) for part in (first, *beside, second)]
    problems = [one for one in found if one is not None and one.matrix_instruction("wgmma", target) is not None]
    return Stack(chain, tuple(problems[:-1]), problems[-1]) if len(problems) == len(found) else None


def _combined(first: Kernel, other: Kernel) -> Kernel:
    """With the other's epilogue in place of its result, and `BESIDE` for its sum."""
    (write,), (own,) = other.writes, first.writes
    point = {**bind(other.axes[:-1], own.index // first.axes[-1].extent), other.axes[-1]: first.axes[-1]}
    value = substitute(write.value, {**point, other.reductions[0].results[0]: BESIDE})
    return first.changed(lambda root: replace(root, {write.buffer[own.index]: value}))


def extra_words(problem: Problem, columns: int) -> float:
    """The registers that hold what an epilogue loads for so many columns."""
    found = problem.contraction
    return sum(
        (1 if load.vars.isdisjoint(found.m) else 2)
        * (1 if load.vars.isdisjoint(found.n) else columns / 4)
        * load.dtype.bytes
        / 4
        for load in loads(found.kernel.writes[0].value)
    )


@dataclass(frozen=True)
class Tiling:
    """A block's `groups` each take 64 rows, through `chunk` columns of the first product's result at a time."""

    stack: Stack
    groups: int
    chunk: int
    stages: int  # chunks of both weights in shared memory at once
    resident: int

    @property
    def rows(self) -> int:
        return self.groups * HEIGHT

    @property
    def depths(self) -> list[int]:
        return [ceil_div(problem.sizes[3], 64) * 64 for problem in self.stack.ups]

    @property
    def depth(self) -> int:
        return sum(self.depths)

    @property
    def width(self) -> int:
        return ceil_div(self.stack.second.sizes[2], SPAN) * SPAN

    @property
    def steps(self) -> int:
        return ceil_div(self.stack.first.sizes[2], self.chunk)

    @property
    def tiles(self) -> int:
        return ceil_div(self.stack.first.sizes[1], self.rows)

    def blocks(self, target: Target) -> int:
        return min(self.tiles, target.cores * self.resident)

    def slots(self, target: Target) -> int:
        """For tiles of the first operand."""
        return 1 + (self.tiles > self.blocks(target))

    def shared_bytes(self, target: Target) -> int:
        elements = self.slots(target) * self.rows * self.depth + self.stages * self.chunk * (self.depth + self.width)
        return elements * self.stack.first.a.stored.dtype.bytes + 256

    @property
    def needed(self) -> float:
        """Registers: the sums, the chunk that is being multiplied and the next, and that one's loads."""
        sums = (self.width + self.chunk * len(self.stack.ups)) / 2
        return sums + self.chunk / 2 + extra_words(self.stack.first, self.chunk) + _OVERHEAD

    @property
    def _even_share(self) -> int:
        return min(512 // ceil_div(self.resident * (self.groups * WARP_GROUP + WARP), WARP_GROUP) // 8 * 8, 255)

    @property
    def shares_registers(self) -> bool:
        return self._even_share < min(self.needed + 16, registers_of(self.groups, self.resident)[0])

    @property
    def registers(self) -> int:
        return registers_of(self.groups, self.resident)[0] if self.shares_registers else self._even_share

    @property
    def threads(self) -> int:
        return self.groups * WARP_GROUP + (WARP_GROUP if self.shares_registers else WARP)
