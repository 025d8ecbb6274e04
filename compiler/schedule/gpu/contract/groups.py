"""What follows from a wgmma tiling for its groups of four warps: threads, registers, and the order of the columns."""

from dataclasses import dataclass
from functools import cached_property

from compiler.ir.expr import Expr
from compiler.ir.rewrite import loads
from compiler.ir.tensor_cores import WARP, WARP_GROUP
from compiler.schedule.gpu.contract.boxes import LINE, STRIP
from compiler.schedule.gpu.contract.engine import registers_of
from compiler.schedule.gpu.contract.matrix import Problem
from compiler.schedule.gpu.contract.tiling import Tiling
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

OVERHEAD = 32  # registers for addresses, counters and the epilogue's own values


@dataclass(frozen=True)
class Groups:
    problem: Problem
    tiling: Tiling

    @property
    def count(self) -> int:
        """Of the groups that multiply."""
        return self.tiling.block_m // self.tiling.tile_m * self.tiling.teams

    @property
    def width(self) -> int:
        """The columns that one instruction takes: a tile's own, for each of the products."""
        return self.tiling.block_n * self.problem.products

    @property
    def sums(self) -> int:
        """In each thread."""
        return self.tiling.tile_m * self.width // WARP_GROUP

    @property
    def stage_bytes(self) -> int:
        return (self.tiling.block_m + self.width) * self.tiling.block_k * self.problem.a.stored.dtype.bytes

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        strips = 2 * self.count * WARP_GROUP // WARP * STRIP * LINE if tiling.tensor_store else 0
        return tiling.stages * self.stage_bytes + strips + 16 * tiling.stages + 64

    def steady_blocks(self, target: Target) -> int | None:
        """A number of blocks with which each keeps to the same columns for several tiles, and none takes more."""
        problem, tiling, room = self.problem, self.tiling, target.cores * self.tiling.resident
        if problem.sizes[0] > 1 or tiling.split > 1 or problem.contraction.kernel.limits or tiling.gathered:
            return None
        across = ceil_div(problem.sizes[2], tiling.block_n) * tiling.band(problem)
        blocks, tiles = room - room % across, tiling.tiles(problem)
        return blocks if blocks and 1 < ceil_div(tiles, room) == ceil_div(tiles, blocks) else None

    def keeps_weights(self, target: Target) -> bool:
        """Whether each slot of the ring always takes the same tile of `b`, which is then fetched only once."""
        return self.tiling.stages % self.tiling.steps(self.problem) == 0 and self.steady_blocks(target) is not None

    def keeps_columns(self, target: Target) -> bool:
        """Whether the columns' scales and offsets stay in registers: they take longer to fetch than to use."""
        is_bytes = self.problem.contraction.dtype.is_integer
        return is_bytes and self.fetched_ahead == 1 and self.steady_blocks(target) is not None

    def blocks(self, target: Target) -> int:
        steady = self.steady_blocks(target) if self.keeps_weights(target) or self.keeps_columns(target) else None
        return steady or min(self.tiling.tiles(self.problem), target.cores * self.tiling.resident)

    @cached_property
    def run(self) -> int:
        """How many neighbouring columns a thread holds.

        The instruction gives it two. Weights are packed in an order that gives it more, for accesses of 16 bytes.
        """
        problem, tiling = self.problem, self.tiling
        if not problem.b.constant or problem.out_vector < 4 or tiling.block_n % 32 or problem.sizes[2] % 8:
            return 2
        if tiling.tensor_store:
            return LINE // problem.out_bytes // 4
        return 16 if problem.out_vector == 16 and tiling.block_n % 64 == 0 else 8

    def column(self, position: Expr) -> Expr:
        """The column whose weights are packed at a position."""
        span = 4 * self.run
        return position // span * span + position // 2 % 4 * self.run + position % span // 8 * 2 + position % 2

    @cached_property
    def extras(self) -> float:
        """The registers that a thread would need to hold all that its epilogue loads."""
        found, tiling = self.problem.contraction, self.tiling
        wanted = loads(*[write.value for write in found.kernel.writes]) if tiling.split == 1 else []
        rows = (1 if load.vars.isdisjoint(found.m) else tiling.tile_m // 32 for load in wanted)
        columns = (1 if load.vars.isdisjoint(found.n) else tiling.block_n // 4 for load in wanted)
        return sum(down * across * load.dtype.bytes / 4 for load, down, across in zip(wanted, rows, columns))

    @cached_property
    def _even_share(self) -> int:
        """A thread's registers if the producer keeps as many. A core's four schedulers each have 512."""
        threads = self.count * WARP_GROUP + (WARP_GROUP if self.tiling.gathered else WARP)
        return min(512 // ceil_div(self.tiling.resident * threads, WARP_GROUP), 255)

    @cached_property
    def shares_registers(self) -> bool:
        """Only where needed, since a block that takes all of a core's keeps the next kernel from starting beside it."""
        shares = registers_of(self.count, self.tiling.resident)
        gains = not self.tiling.gathered and shares.multiplying > self._even_share and shares.allow(self.width)
        return gains and self.sums + self.extras + OVERHEAD > self._even_share

    @property
    def registers(self) -> int:
        return registers_of(self.count, self.tiling.resident).multiplying if self.shares_registers else self._even_share

    @property
    def threads(self) -> int:
        return self.count * WARP_GROUP + (WARP_GROUP if self.tiling.gathered or self.shares_registers else WARP)

    @property
    def fetched_ahead(self) -> float:
        """The share of what the epilogue loads that can wait in registers through the main loop."""
        spare = self.registers // 8 * 8 - self.sums - OVERHEAD - 8
        return min(max(spare, 0) / self.extras, 1.0) if self.extras else 1.0
