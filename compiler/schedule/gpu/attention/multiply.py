"""Attention's two products, from shared tiles into registers: with plain arithmetic, or with `mma.sync`."""

from collections.abc import Callable

from compiler.ir import intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import ZERO, Expr
from compiler.ir.loop import Loop, Region
from compiler.ir.tensor_cores import WARP, find_instruction
from compiler.schedule.gpu.attention.softmax import Fragment, matrix_fragment, round_weights, weight_registers
from compiler.schedule.gpu.attention.tiling import Tiling
from compiler.schedule.gpu.contract.loaders import Ring
from compiler.targets import Target

RUN = 4  # elements in one shared read of plain arithmetic


class Fma:
    """A thread takes every `lanes`th key and run of columns. The weights reach the second product through memory."""

    def __init__(
        self, builder: Builder, target: Target, tiling: Tiling, thread: Expr, q: Ring, k: Ring, v: Ring
    ) -> None:
        self.builder, self.q, self.k, self.v = builder, q, k, v
        rows, lanes = tiling.tile_m, tiling.lanes
        team, lane = thread // lanes, thread % lanes

        def fragment(name: str, width: int, run: int) -> Fragment:
            own = width // lanes
            return Fragment(
                builder.allocate(name, FLOAT32, rows * own),
                rows,
                own,
                run,
                lambda i, j: i * own + j,
                lambda i: i * (tiling.block_m // rows) + team,
                lambda j: (j // run * lanes + lane) * run + j % run,
            )

        self.scores, self.results = fragment("scores", tiling.block_n, 1), fragment("results", v.feed.rows, RUN)
        self.pitch = tiling.block_n + lanes
        self.weights = builder.allocate("weights", FLOAT32, tiling.block_m * self.pitch, Scope.SHARED)

    def _read(self, name: str, count: int, pool: Buffer, start: Callable[[Expr], Expr]) -> Buffer:
        builder, held = self.builder, self.builder.allocate(name, FLOAT32, count * RUN)
        with builder.loop("run", count, Loop.UNROLL) as run, builder.loop("lane", RUN, Loop.VECTOR) as lane:
            builder.store(held, run * RUN + lane, pool[start(run) + lane])
        return held

    def multiply_keys(self, slot: Expr) -> None:
        builder, scores, q, k = self.builder, self.scores, self.q, self.k
        scores.clear(builder)
        with builder.loop("k", q.feed.depth // RUN) as step:
            a = self._read("q_part", scores.rows, q.pool, lambda i: q.index(ZERO, scores.row(i), step * RUN))
            b = self._read("k_part", scores.columns, k.pool, lambda j: k.index(slot, scores.column(j), step * RUN))
            with builder.loop("k", RUN, Loop.UNROLL) as at, scores.each(builder) as (i, j):
                scores.store(builder, (i, j), scores[i, j] + a[i * RUN + at] * b[j * RUN + at])

    def multiply_values(self, slot: Expr) -> None:
        builder, scores, results, v = self.builder, self.scores, self.results, self.v
        with scores.each(builder) as (i, j):
            builder.store(self.weights, scores.row(i) * self.pitch + scores.column(j), scores[i, j])
        builder.barrier()
        with builder.loop("k", v.feed.depth // RUN) as step:
            a = self._read(
                "weight_part", results.rows, self.weights, lambda i: results.row(i) * self.pitch + step * RUN
            )
            with builder.loop("k", RUN, Loop.UNROLL) as at:
                key = step * RUN + at
                b = self._read(
                    "v_part", results.columns // RUN, v.pool, lambda j: v.index(slot, results.column(j * RUN), key)
                )
                with results.each(builder) as (i, j):
                    results.store(builder, (i, j), results[i, j] + a[i * RUN + at] * b[j])


class Mma:
    """A warp takes all the keys and columns for its queries, so the weights stay in its registers."""

    def __init__(
        self, builder: Builder, target: Target, tiling: Tiling, thread: Expr, q: Ring, k: Ring, v: Ring
    ) -> None:
        instruction = find_instruction("mma", q.feed.dtype, FLOAT32, target)
        assert instruction is not None, "the space offers only the instructions that there are"
        self.builder, self.instruction, self.q, self.k, self.v = builder, instruction, q, k, v
        self.lane, self.first_row, self.down = thread % WARP, thread // WARP * tiling.tile_m, tiling.tile_m // 16
        self.scores = matrix_fragment(builder, "scores", thread, tiling.tile_m, tiling.block_n)
        self.results = matrix_fragment(builder, "results", thread, tiling.tile_m, v.feed.rows)

    def _read(self, to: Region, ring: Ring, slot: Expr, row: Expr, k: Expr, is_left: bool) -> None:
        """A fragment of 16 by 16, whose quarters go down first in a left operand, and along k first in a right one."""
        low, high, line = self.lane // 8 % 2 * 8, self.lane // 16 * 8, self.lane % 8
        row, k = (row + low, k + high) if is_left else (row + high, k + low)
        if ring.feed.k_major:
            self.builder.intrinsic(intrinsics.LDMATRIX, [to, ring.region(slot, row + line, k, 8)])
        else:
            self.builder.intrinsic(intrinsics.LDMATRIX_TRANS, [to, ring.region(slot, row, k + line, 8)])

    def _multiply(
        self, sums: Fragment, a: Buffer, first: Callable[[Expr], Expr], ring: Ring, slot: Expr, k: Expr
    ) -> None:
        """Over 16 of k. `first` says where in `a` each 16 rows start."""
        builder, instruction = self.builder, self.instruction
        b = builder.allocate("b_part", DType.UINT32, 4)
        with builder.loop("pair", ring.feed.rows // 16, Loop.UNROLL) as pair:
            self._read(Region(b, ZERO, 4), ring, slot, pair * 16, k, is_left=False)
            with (
                builder.loop("piece", 16 // instruction.k, Loop.UNROLL) as piece,
                builder.loop("i", self.down, Loop.UNROLL) as i,
                builder.loop("j", 2, Loop.UNROLL) as j,
            ):
                regions = [
                    Region(sums.sums, sums.slot(i * 2, (pair * 2 + j) * 2), 4),
                    Region(a, first(i) + piece * instruction.a_registers, instruction.a_registers),
                    Region(b, j * 2 + piece * instruction.b_registers, instruction.b_registers),
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions)

    def multiply_keys(self, slot: Expr) -> None:
        builder, a = self.builder, self.builder.allocate("q_part", DType.UINT32, 4 * self.down)
        self.scores.clear(builder)
        with builder.loop("k", self.q.feed.depth // 16, Loop.UNROLL) as k:
            with builder.loop("i", self.down, Loop.UNROLL) as i:
                self._read(Region(a, i * 4, 4), self.q, ZERO, self.first_row + i * 16, k * 16, is_left=True)
            self._multiply(self.scores, a, lambda i: i * 4, self.k, slot, k * 16)

    def multiply_values(self, slot: Expr) -> None:
        builder, weights, runs = self.builder, weight_registers(self.builder, self.scores), self.v.feed.depth // 16
        round_weights(builder, self.scores, weights, self.instruction.operand)
        with builder.loop("k", runs, Loop.UNROLL) as k:
            self._multiply(self.results, weights, lambda i: (i * runs + k) * 4, self.v, slot, k * 16)
