"""What Hopper's kernels share: rings of tiles that the copy engine fills, their barriers, and the roles' registers."""

from typing import NamedTuple

from compiler.ir import intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr
from compiler.ir.loop import Loop, Region
from compiler.ir.tensor_cores import WARP_GROUP
from compiler.schedule.gpu.contract.boxes import LINE, Boxes, line_of
from compiler.schedule.gpu.contract.matrix import Matrix

_REGISTERS = 512  # that each of a core's four schedulers has, for one thread of each of its warps
_MOST_REGISTERS, _PRODUCER_REGISTERS, _BESIDE_SUMS = 240, 32, 30


class Slots:
    """The barriers of a ring, whose slots are used in turns.

    `full` counts a slot's bytes as they arrive, and `empty` the groups that have finished reading it.
    """

    def __init__(self, builder: Builder, prefix: str, count: int) -> None:
        self.builder, self.count = builder, count
        self.full, self.empty = (
            builder.allocate(prefix + name, DType.UINT64, count, Scope.SHARED, 8) for name in ("full", "empty")
        )

    def signal(self, signature: intrinsics.Signature, barriers: Buffer, turn: Expr, *args: Expr | int) -> None:
        self.builder.intrinsic(signature, [Region(barriers, turn % self.count, 1)], args)

    def initialise(self, producers: int, readers: int) -> None:
        with self.builder.loop("slot", self.count, Loop.UNROLL) as slot:
            self.signal(intrinsics.MBARRIER_INIT, self.full, slot, producers)
            self.signal(intrinsics.MBARRIER_INIT, self.empty, slot, readers)

    def acquire(self, turn: Expr) -> None:
        self.signal(intrinsics.MBARRIER_WAIT, self.empty, turn, (turn // self.count + 1) % 2)

    def expect(self, turn: Expr, size: int) -> None:
        self.signal(intrinsics.MBARRIER_EXPECT, self.full, turn, size)

    def wait(self, turn: Expr) -> None:
        self.signal(intrinsics.MBARRIER_WAIT, self.full, turn, turn // self.count % 2)

    def release(self, turn: Expr, thread: Expr) -> None:
        with self.builder.when(thread % WARP_GROUP < 1):
            self.signal(intrinsics.MBARRIER_ARRIVE, self.empty, turn)


class Tiles:
    """A ring of `count` tiles of `rows` by `depth`, and `spare` bytes. A tile is boxes, each one swizzled line wide."""

    def __init__(
        self, builder: Builder, name: str, matrix: Matrix, rows: int, depth: int, count: int, spare: int = 0
    ) -> None:
        self.builder, self.matrix, self.rows, self.depth, self.count = builder, matrix, rows, depth, count
        dtype, self.line = matrix.stored.dtype, line_of(matrix, depth)
        self.bytes, self.run = rows * depth * dtype.bytes, self.line // dtype.bytes
        self.pitch = 0 if matrix.along_k else depth * LINE  # as `intrinsics.multiply` takes it
        self.ring = builder.allocate(name, dtype, (count * self.bytes + spare) // dtype.bytes, Scope.SHARED, 8 * LINE)

    def _start(self, turn: Expr, row: Expr, k: Expr) -> Expr:
        along, across, lines = (k, row, self.rows) if self.matrix.along_k else (row, k, self.depth)
        return (
            turn % self.count * self.rows * self.depth
            + (along // self.run * lines + across) * self.run
            + along % self.run
        )

    def at(self, turn: Expr, row: Expr, k: Expr) -> Region:
        """Where the operand of a `wgmma` starts."""
        return Region(self.ring, self._start(turn, row, k), 16)

    def load(self, source: Boxes, number: int, slots: Slots, turn: Expr, batch: Expr, row: Expr, k: Expr) -> None:
        """`number` is that of the source's map in the launch."""
        along, lines = (self.depth, self.rows) if self.matrix.along_k else (self.rows, self.depth)
        with self.builder.loop("box", along // self.run, Loop.UNROLL) as box:
            down, deeper = (box * 0, box * self.run) if self.matrix.along_k else (box * self.run, box * 0)
            regions = [Region(self.ring, self._start(turn, down, deeper), lines * self.run)]
            regions.append(Region(slots.full, turn % slots.count, 1))
            self.builder.intrinsic(source.load, regions, [number, *source.coordinates(batch, row + down, k + deeper)])


class Registers(NamedTuple):
    """Of a thread: at the start, and in each role once the producer has given up its spare."""

    start: int
    multiplying: int
    producing: int

    def allow(self, width: int) -> bool:
        """The assembler holds each instruction, of so many columns, to the count at the start."""
        return width // 2 + _BESIDE_SUMS <= self.start


def registers_of(groups: int, resident: int) -> Registers:
    each = min(_REGISTERS // ((groups + 1) * resident) // 8 * 8, _MOST_REGISTERS)
    most = min((each * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8, _MOST_REGISTERS)
    return Registers(each, most, each * (groups + 1) - most * groups)


def share_registers(builder: Builder, groups: int, resident: int, multiplies: bool) -> None:
    """The first thing that each role does. The launch must ask for `resident` blocks on a core."""
    _, most, least = registers_of(groups, resident)
    if most > least:
        row = intrinsics.CLAIM_REGISTERS if multiplies else intrinsics.RELEASE_REGISTERS
        builder.intrinsic(row, args=[most if multiplies else least])
