"""Attention with `wgmma`: a producer drives the copy engine, and each group of four warps takes 64 queries.

A group multiplies the last step's weights with their values while it works out this step's. Blocks are persistent, so
the next tile's queries and keys arrive while this one's results are stored.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.ir import arith, intrinsics
from compiler.ir.builder import Builder
from compiler.ir.dtype import INDEX, DType
from compiler.ir.expr import TRUE, ZERO, Expr
from compiler.ir.index import as_index, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.tensor_cores import WARP_GROUP
from compiler.schedule.gpu.accumulation import Team
from compiler.schedule.gpu.attention.softmax import Softmax, matrix_fragment, round_weights, weight_registers
from compiler.schedule.gpu.attention.tiling import Problem, Tile, Tiling, rounded_up
from compiler.schedule.gpu.contract.boxes import LINE, boxes
from compiler.schedule.gpu.contract.engine import Slots, Tiles, share_registers
from compiler.schedule.gpu.contract.matrix import Matrix, packed
from compiler.schedule.gpu.contract.repacking import with_copies
from compiler.schedule.gpu.walk import span
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

RUN = LINE // 2  # narrow floats in a line of a tile


def shapes(problem: Problem, tiling: Tiling) -> list[tuple[Matrix, int, int]]:
    """The queries, keys and values, each with the rows and the depth of its tiles."""
    depth, columns = (rounded_up(size, RUN) for size in problem.sizes[3:])
    return [
        (problem.q, tiling.block_m, depth),
        (problem.k, tiling.block_n, depth),
        (problem.v, columns, tiling.block_n),
    ]


def blocks(problem: Problem, target: Target, tiling: Tiling) -> tuple[int, bool]:
    """How many there are, and whether each takes tiles in pairs: under a band, a long one and then a short one."""
    room, tiles = target.cores * tiling.resident, tiling.tiles(problem)
    paired = problem.attention.is_banded and tiles > room and tiling.down(problem) > 1
    items = problem.sizes[0] * ceil_div(tiling.down(problem), 2) if paired else tiles
    return min(items, room) if problem.attention.limits else ceil_div(items, ceil_div(items, room)), paired


def query_slots(problem: Problem, target: Target, tiling: Tiling) -> int:
    """0 if the tiles do not fit."""
    q, k, v = (rows * depth * problem.operand_type.bytes for _, rows, depth in shapes(problem, tiling))
    room = min(target.shared_bytes, target.shared_bytes_per_core // tiling.resident - 1024) - 512
    wanted = 1 + (tiling.tiles(problem) > blocks(problem, target, tiling)[0])
    return max(min((room - tiling.stages * (k + v)) // q, wanted), 0)


def _needed(problem: Problem, tiling: Tiling, name: str) -> list[Expr]:
    """Of an operand's copy, as `packed` takes it. The values need their zeros to the end of the last tile of keys."""
    attention, limits = problem.attention, dict(problem.attention.limits)
    batch, keys = span(getattr(problem, name).batch, limits), span(attention.keys, limits)
    if name != "v":
        return [batch, keys if name == "k" else span(attention.queries, limits)]
    return [batch, as_index(problem.sizes[4]), (arith.maximum(keys - 1, 0) // tiling.block_n + 1) * tiling.block_n]


def program(problem: Problem, target: Target, tiling: Tiling) -> Program:
    builder, copies, matrices = Builder(), list[Kernel](), []
    for name, (matrix, rows, depth) in zip("qkv", shapes(problem, tiling)):
        if boxes(matrix, rows, depth) is None:
            tall, deep = (rounded_up(volume(axes), RUN) for axes in (matrix.rows, matrix.k))
            matrix, filler = packed(
                matrix, f"{name}_packed", problem.operand_type, tall, deep, name != "v", _needed(problem, tiling, name)
            )
            copies.append(filler)
        matrices.append((matrix, rows, depth))
    consumers = tiling.threads - WARP_GROUP
    with (
        builder.loop("block", blocks(problem, target, tiling)[0], Loop.BLOCK_X) as block,
        builder.loop("thread", tiling.threads, Loop.THREAD_X) as thread,
    ):
        roles = _Roles(builder, problem, target, tiling, matrices, block, thread)
        with builder.either(thread < consumers) as sides:
            for multiplies in sides:
                share_registers(builder, consumers // WARP_GROUP, tiling.resident, multiplies)
                with builder.when(TRUE if multiplies else thread <= consumers):
                    builder.intrinsic(intrinsics.AWAIT_INPUTS)
                    (roles.consume if multiplies else roles.produce)()
    launch = builder.finish("attention", [found.tensor_map for found in roles.maps], tiling.resident)
    return with_copies(Program(problem.attention.chain, (launch,)), copies, target)


class _Roles:
    """Queries, keys and values are numbered 0, 1 and 2. Each has its own ring."""

    def __init__(
        self,
        builder: Builder,
        problem: Problem,
        target: Target,
        tiling: Tiling,
        matrices: list[tuple[Matrix, int, int]],
        block: Expr,
        thread: Expr,
    ) -> None:
        self.builder, self.problem, self.target, self.tiling = builder, problem, target, tiling
        self.block, self.thread = block, thread
        counts = query_slots(problem, target, tiling), tiling.stages, tiling.stages
        self.tiles = [
            Tiles(builder, f"{name}_ring", matrix, rows, depth, count)
            for name, (matrix, rows, depth), count in zip("qkv", matrices, counts)
        ]
        self.maps = [found for shape in matrices if (found := boxes(*shape)) is not None]
        self.slots = [Slots(builder, f"{name}_", count) for name, count in zip("qkv", counts)]
        with builder.when(thread < 1):
            for number, slots in enumerate(self.slots):
                builder.intrinsic(intrinsics.TENSOR_PREFETCH, args=[number])
                slots.initialise(1, tiling.block_m // tiling.tile_m)
            builder.intrinsic(intrinsics.ASYNC_FENCE)
        builder.barrier()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Tile, Expr, Expr]]:
        """Loops over this block's tiles, and yields each with how many tiles and how many steps came before it."""
        builder, problem, tiling = self.builder, self.problem, self.tiling
        (count, paired), down = blocks(problem, self.target, tiling), tiling.down(problem)
        batches, most = tiling.walk(problem, whole_batches=True), problem.sizes[0] * ceil_div(down, 1 + paired)
        used = (span(problem.attention.queries, dict(problem.attention.limits)) + tiling.block_m - 1) // tiling.block_m
        each = (used + int(paired)) // (1 + paired)
        items = batches.used * each
        # Under a band the steps differ from tile to tile, so they are counted, up to the period of the barriers.
        counted = problem.attention.is_banded and tiling.tiles(problem) > count
        counts, period = builder.allocate("counts", DType.UINT16, 2), 4 * tiling.stages
        for at in range(2 * counted):
            builder.store(counts, at, 0)
        rounds = (items + count - 1) // count * (1 + paired)
        with builder.loop("round", ceil_div(most, count) * (1 + paired), stop=rounds) as turn:
            item, is_short = turn // (1 + paired) * count + self.block, turn % (1 + paired)
            batch, number = batches.at(item // arith.maximum(each, 1)), item % arith.maximum(each, 1)
            with builder.when((item < items) & (2 * number + is_short < used if paired else TRUE)):
                tile = Tile(
                    problem, tiling, batch, arith.select(is_short < 1, arith.maximum(used - 1 - number, 0), number)
                )
                if not counted:
                    yield tile, turn, turn * tile.most_steps
                    return
                tiles, steps = (arith.cast(builder.let("before", counts[at]), INDEX) for at in range(2))
                yield tile, tiles, steps
                for at, total in enumerate((tiles + 1, steps + tile.steps)):
                    builder.store(counts, at, arith.cast(total % period, counts.dtype))

    def produce(self) -> None:
        def load(side: int, turn: Expr, batch: Expr, row: Expr, k: Expr) -> None:
            self.slots[side].acquire(turn)
            self.slots[side].expect(turn, self.tiles[side].bytes)
            self.tiles[side].load(self.maps[side], side, self.slots[side], turn, batch, row, k)

        with self._tiles() as (tile, tiles, steps):
            load(0, tiles, tile.batch, tile.row, ZERO)
            load(1, steps, tile.shared_batch, tile.key(ZERO), ZERO)
            with self.builder.loop("step", tile.most_steps - 1, stop=tile.steps - 1) as step:
                load(1, steps + step + 1, tile.shared_batch, tile.key(step + 1), ZERO)
                load(2, steps + step, tile.shared_batch, ZERO, tile.key(step))
            load(2, steps + tile.steps - 1, tile.shared_batch, ZERO, tile.key(tile.steps - 1))

    def consume(self) -> None:
        builder, tiling, thread, (q, k, v) = self.builder, self.tiling, self.thread, self.tiles
        instruction = self.problem.matrix_instruction("wgmma", self.target)
        assert instruction is not None, "the space offers only the instructions that there are"
        scores = matrix_fragment(builder, "scores", thread, 16, tiling.block_n)
        results = matrix_fragment(builder, "results", thread, 16, v.rows)
        weights, first_row = weight_registers(builder, scores), thread // WARP_GROUP * tiling.tile_m
        all_scores, all_results = (Region(one.sums, ZERO, one.sums.size) for one in (scores, results))

        def multiply_keys(tile_turn: Expr, turn: Expr) -> None:
            self.slots[1].wait(turn)
            builder.intrinsic(intrinsics.WGMMA_FENCE)
            with builder.loop("k", ceil_div(self.problem.sizes[3], instruction.k), Loop.UNROLL) as at:
                regions = [
                    all_scores,
                    q.at(tile_turn, first_row, at * instruction.k),
                    k.at(turn, ZERO, at * instruction.k),
                ]
                builder.intrinsic(intrinsics.multiply(instruction), regions, [at, q.pitch, k.pitch])
            builder.intrinsic(intrinsics.WGMMA_COMMIT)

        def multiply_values(turn: Expr) -> None:
            softmax.rescale(results)
            builder.intrinsic(intrinsics.WGMMA_FENCE)
            with builder.loop("k", tiling.block_n // instruction.k, Loop.UNROLL) as at:
                regions = [all_results, Region(weights, at * 4, 4), v.at(turn, ZERO, at * instruction.k)]
                builder.intrinsic(intrinsics.multiply(instruction, from_registers=True), regions, [1, v.pitch])
            builder.intrinsic(intrinsics.WGMMA_COMMIT)

        def finish(sums: Region, pending: int, side: int, turn: Expr) -> None:
            builder.intrinsic(intrinsics.WGMMA_WAIT, [sums], [pending])
            self.slots[side].release(turn, thread)

        with self._tiles() as (tile, tiles, steps):
            team = Team(thread, tiling.threads // tiling.lanes, tiling.lanes)
            softmax = Softmax(builder, self.target, tile, team, scores, first_row, tiling.tile_m)
            softmax.fetch(tile.key(ZERO))
            self.slots[0].wait(tiles)
            multiply_keys(tiles, steps)
            results.clear(builder)
            finish(all_scores, 0, 1, steps)
            softmax.update(tile.key(ZERO))
            self.slots[2].wait(steps)
            round_weights(builder, scores, weights, instruction.operand)
            with builder.loop("step", tile.most_steps - 1, stop=tile.steps - 1) as step:
                softmax.fetch(tile.key(step + 1))
                multiply_keys(tiles, steps + step + 1)
                multiply_values(steps + step)
                finish(all_scores, 1, 1, steps + step + 1)
                softmax.update(tile.key(step + 1))
                # The assembler moves nothing across this wait. It would put the next one ahead of the softmax.
                self.slots[2].wait(steps + step + 1)
                finish(all_results, 0, 2, steps + step)
                round_weights(builder, scores, weights, instruction.operand)
            self.slots[0].release(tiles, thread)
            multiply_values(steps + tile.steps - 1)
            finish(all_results, 0, 2, steps + tile.steps - 1)
            softmax.write(results)
