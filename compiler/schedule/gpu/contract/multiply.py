"""The main loops that multiply two shared tiles into registers: with plain arithmetic, or with `mma.sync`."""

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr, Load
from compiler.ir.index import unflatten
from compiler.ir.loop import Loop, Region
from compiler.ir.tensor_cores import MatrixInstruction
from compiler.schedule.gpu.contract.loaders import Ring
from compiler.schedule.gpu.contract.tiling import Tiling, fragment_depth
from compiler.targets import Target


def _zeros(builder: Builder, dtype: DType, count: int) -> Buffer:
    sums = builder.allocate("sums", dtype, count)
    with builder.loop("at", count, Loop.UNROLL) as at:
        builder.store(sums, at, 0)
    return sums


def multiply_piece(builder: Builder, instruction: MatrixInstruction, piece: Expr, sums: Load, a: Load, b: Load) -> None:
    """Adds one instruction's depth of a product of 16 rows, 32 bytes and 8 columns. The loads name first registers."""
    halves, count = 16 // instruction.m, instruction.sums(instruction.n)
    with builder.loop("half", halves, Loop.UNROLL) as half:
        regions = [
            Region(sums.buffer, sums.index + half * count, count),
            Region(a.buffer, a.index + (piece * halves + half) * instruction.a_registers, instruction.a_registers),
            Region(b.buffer, b.index + piece * instruction.b_registers, instruction.b_registers),
        ]
        builder.intrinsic(intrinsics.multiply(instruction), regions)


class Fma:
    """Each thread sums `tile_m` by `tile_n` outputs, spread so that a warp's shared reads meet no bank twice."""

    def __init__(self, builder: Builder, target: Target, tiling: Tiling, thread: Expr, a: Ring, b: Ring) -> None:
        self.builder, self.tiling, self.rings = builder, tiling, (a, b)
        self.counts = tiling.tile_m, tiling.tile_n
        self.spans = down, across = tiling.block_m // tiling.tile_m, tiling.block_n // tiling.tile_n
        wide = min(across, 8)
        tall = min(down, 32 // wide)
        # Two lanes of every four share each address, on both sides, which halves the cycles of a 16-byte shared read.
        pair = min(tall, 2)
        digits = [tiling.slices, down // tall, across // wide, tall // pair, wide, pair]
        self.slice, y, x, middle_y, low_x, low_y = unflatten(thread, digits)
        self.places = y * tall + middle_y * pair + low_y, x * wide + low_x
        self.runs = [1 if ring.feed.k_major else min(count, 4) for ring, count in zip(self.rings, self.counts)]
        self.run = self.runs[1]
        # OpenCL compilers are slow on long straight code, and their devices gain little from it.
        self.outer = Loop.UNROLL if target.kind == "cuda" else Loop.SERIAL
        self.sums = _zeros(builder, a.pool.dtype, tiling.tile_m * tiling.tile_n)

    def _row(self, side: int, number: Expr) -> Expr:
        run = self.runs[side]
        return (number // run * self.spans[side] + self.places[side]) * run + number % run

    def multiply(self, slot: Expr) -> None:
        builder, depth = self.builder, self.tiling.block_k // self.tiling.slices
        group = 4 if any(ring.feed.k_major for ring in self.rings) else 1
        deep = [4 if ring.feed.k_major else 1 for ring in self.rings]
        held = [
            builder.allocate(f"{name}_part", self.sums.dtype, self.counts[n] * deep[n]) for n, name in enumerate("ab")
        ]

        def read(side: int, k: Expr) -> None:
            ring, width = self.rings[side], deep[side] * self.runs[side]
            with (
                builder.loop("run", held[side].size // width, Loop.UNROLL) as run,
                builder.loop("lane", width, Loop.VECTOR) as lane,
            ):
                at = run * width + lane
                index = ring.index(slot, self._row(side, at // deep[side]), k + at % deep[side])
                builder.store(held[side], at, ring.pool[index])

        with builder.loop("k", depth // group, self.outer) as outer:
            first = self.slice * depth + outer * group
            for side in (side for side in (0, 1) if deep[side] > 1):
                read(side, first)
            with builder.loop("k", group, Loop.UNROLL) as k:
                for side in (side for side in (0, 1) if deep[side] == 1):
                    read(side, first + k)
                with (
                    builder.loop("i", self.counts[0], Loop.UNROLL) as i,
                    builder.loop("j", self.counts[1], Loop.UNROLL) as j,
                ):
                    product = held[0][i * deep[0] + k % deep[0]] * held[1][j * deep[1] + k % deep[1]]
                    builder.store(self.sums, i * self.counts[1] + j, self.sums[i * self.counts[1] + j] + product)

    def place(self, item: Expr) -> tuple[Expr, Expr]:
        """The row and column in the block at which the thread's `item`th run of `run` sums starts."""
        i, j = unflatten(item, [self.counts[0], self.counts[1] // self.run])
        return self._row(0, i), self._row(1, j * self.run)


class Mma:
    """Each warp sums `tile_m` by `tile_n` outputs on tensor cores, from fragments of 16 rows by 32 bytes."""

    run = 2

    def __init__(
        self, builder: Builder, instruction: MatrixInstruction, tiling: Tiling, thread: Expr, a: Ring, b: Ring
    ) -> None:
        self.builder, self.instruction, self.tiling, self.rings = builder, instruction, tiling, (a, b)
        warps = [tiling.slices, tiling.block_m // tiling.tile_m, tiling.block_n // tiling.tile_n, instruction.threads]
        self.slice, y, x, self.lane = unflatten(thread, warps)
        self.firsts = y * tiling.tile_m, x * tiling.tile_n
        self.counts = tiling.tile_m // 16, tiling.tile_n // 16  # of fragments
        self.grid = self.counts[0], tiling.tile_n // instruction.n  # of products
        self.depth = fragment_depth(instruction)
        self.sums = _zeros(builder, instruction.accumulator, tiling.tile_m * tiling.tile_n // instruction.threads)

    def _read(self, side: int, held: Buffer, slot: Expr, k: Expr) -> None:
        builder, ring, lane = self.builder, self.rings[side], self.lane
        can_transpose = self.instruction.operand.bits == 16
        with builder.loop("fragment", self.counts[side], Loop.UNROLL) as fragment:

            def corner(quarter: Expr) -> tuple[Expr, Expr]:
                down, deeper = (quarter // 2, quarter % 2) if side else (quarter % 2, quarter // 2)
                return self.firsts[side] + fragment * 16 + down * 8, k + deeper * (self.depth // 2)

            row, at = corner(lane // 8)
            registers = Region(held, fragment * 4, 4)
            if ring.feed.k_major:
                builder.intrinsic(
                    intrinsics.LDMATRIX, [registers, ring.region(slot, row + lane % 8, at, self.depth // 2)]
                )
            elif can_transpose:
                builder.intrinsic(intrinsics.LDMATRIX_TRANS, [registers, ring.region(slot, row, at + lane % 8, 8)])
            with builder.loop("quarter", 4, Loop.UNROLL) as quarter:
                if not ring.feed.k_major and not can_transpose:
                    row, at = corner(quarter)
                    value = ring.pool[ring.index(slot, row + lane // 4, at + lane % 4)]
                    builder.store(held, fragment * 4 + quarter, arith.bitcast(value, held.dtype))
                if self.instruction.precision == "tf32":
                    builder.intrinsic(intrinsics.ROUND_TF32, [Region(held, fragment * 4 + quarter, 1)])

    def multiply(self, slot: Expr) -> None:
        builder, depth = self.builder, self.tiling.block_k // self.tiling.slices
        instruction, (down, across) = self.instruction, self.grid
        a, b = (builder.allocate(f"{name}_part", DType.UINT32, 4 * count) for name, count in zip("ab", self.counts))
        with builder.loop("k", depth // self.depth, Loop.UNROLL) as k:
            for side, held in enumerate((a, b)):
                self._read(side, held, slot, self.slice * depth + k * self.depth)
            with (
                builder.loop("piece", self.depth // instruction.k, Loop.UNROLL) as piece,
                builder.loop("i", down, Loop.UNROLL) as i,
                builder.loop("j", across, Loop.UNROLL) as j,
            ):
                multiply_piece(builder, instruction, piece, self.sums[(i * across + j) * 4], a[i * 4], b[j * 2])

    def place(self, item: Expr) -> tuple[Expr, Expr]:
        i, j, lower = unflatten(item, [*self.grid, 2])
        row, column = self.firsts[0] + i * 16, self.firsts[1] + j * self.instruction.n
        return row + lower * 8 + self.lane // 4, column + self.lane % 4 * 2
