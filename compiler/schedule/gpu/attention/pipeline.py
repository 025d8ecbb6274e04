"""Attention with plain arithmetic or `mma.sync`: all threads fetch the next keys and values, and all multiply."""

from math import gcd

from compiler.ir import intrinsics
from compiler.ir.buffer import Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import ZERO, Expr
from compiler.ir.index import unflatten
from compiler.ir.loop import Program
from compiler.schedule.gpu import cost, walk
from compiler.schedule.gpu.accumulation import Team
from compiler.schedule.gpu.attention.multiply import RUN, Fma, Mma
from compiler.schedule.gpu.attention.softmax import Softmax
from compiler.schedule.gpu.attention.tiling import Problem, Tile, Tiling, rounded_up
from compiler.schedule.gpu.contract.loaders import Loader, Ring
from compiler.schedule.gpu.contract.matrix import Matrix
from compiler.schedule.gpu.contract.tiling import Feed
from compiler.targets import Target


def padded(problem: Problem, tiling: Tiling) -> tuple[int, int]:
    """The depth and the columns that tiles have."""
    depth, columns = problem.sizes[3:]
    if tiling.instruction == "mma":
        return rounded_up(depth, 16), rounded_up(columns, 16)
    return rounded_up(depth, RUN), rounded_up(columns, RUN * tiling.lanes)


def feeds(problem: Problem, target: Target, tiling: Tiling) -> list[Feed]:
    """Of the queries, keys and values. Plain arithmetic reads the first two along the depth, and values across it."""
    depth, columns = padded(problem, tiling)
    shapes = [
        (problem.q, tiling.block_m, depth),
        (problem.k, tiling.block_n, depth),
        (problem.v, columns, tiling.block_n),
    ]
    on_tensor_cores = tiling.instruction == "mma"
    dtype = problem.operand_type if on_tensor_cores else FLOAT32
    return [
        _feed(matrix, rows, deep, matrix.along_k if on_tensor_cores else matrix is not problem.v, dtype, target)
        for matrix, rows, deep in shapes
    ]


def _feed(matrix: Matrix, rows: int, depth: int, k_major: bool, dtype: DType, target: Target) -> Feed:
    unit, (line, lines) = 16 // dtype.bytes, (depth, rows) if k_major else (rows, depth)
    width = gcd(unit, matrix.vector, depth if matrix.along_k else rows)
    as_stored = matrix.plain and matrix.stored.dtype is dtype and k_major == matrix.along_k
    direct = as_stored and width * dtype.bytes >= 4 and intrinsics.COPY_ASYNC.runs_on(target)
    pitch = line + unit * (line // unit % 2 == 0)  # so that eight lines start in different banks
    return Feed(rows, depth, dtype, False, matrix.along_k, k_major, width, direct, pitch, pitch * lines)


def shared_bytes(problem: Problem, target: Target, tiling: Tiling) -> int:
    q, k, v = feeds(problem, target, tiling)
    tiles = (q.size + tiling.stages * (k.size + v.size)) * q.dtype.bytes + 256
    if tiling.instruction == "mma":
        return tiles
    posted = 0 if target.kind == "cuda" else 2 * (tiling.threads * FLOAT32.bytes + 64) * tiling.tile_m
    return tiles + tiling.block_m * (tiling.block_n + tiling.lanes) * FLOAT32.bytes + posted


def registers(problem: Problem, target: Target, tiling: Tiling) -> int:
    sums = tiling.block_m * (tiling.block_n + padded(problem, tiling)[1]) // tiling.threads
    fetched = sum(feed.rows * feed.depth for feed in feeds(problem, target, tiling)[1:] if not feed.direct)
    fetched //= tiling.threads * (2 if tiling.instruction == "mma" else 1)
    extras = 0 if problem.attention.scale else tiling.block_m * tiling.block_n // tiling.threads // 2
    return rounded_up(sums + fetched + extras + (64 if tiling.instruction == "mma" else 48 + 7 * tiling.tile_m), 8)


def program(problem: Problem, target: Target, tiling: Tiling) -> Program:
    builder, down, stages = Builder(), tiling.down(problem), tiling.stages
    rings = [
        Ring(builder.allocate(f"{name}_tiles", feed.dtype, feed.size * count, Scope.SHARED), feed, 0)
        for name, feed, count in zip("qkv", feeds(problem, target, tiling), (1, stages, stages))
    ]
    asynchronous = any(ring.feed.direct for ring in rings)
    # Backwards, so that under a causal mask the longest start first.
    grid = walk.blocks(builder, target, tiling.walk(problem), tiling.threads, shares=True, backwards=True)
    with grid as (place, thread):
        batch, number = unflatten(place, [problem.sizes[0], down])
        tile = Tile(problem, tiling, batch, number)
        core = (Mma if tiling.instruction == "mma" else Fma)(builder, target, tiling, thread, *rings)
        team = Team(thread, tiling.threads // tiling.lanes, tiling.lanes)
        softmax = Softmax(builder, target, tile, team, core.scores, ZERO, tiling.block_m)

        def start(step: Expr) -> list[Loader]:
            keys = Loader(builder, problem.k, rings[1], thread, tile.shared_batch, tile.key(step))
            values = Loader(builder, problem.v, rings[2], thread, tile.shared_batch, ZERO)
            keys.start(ZERO, step % stages, keys.feed.depth)
            values.start(tile.key(step) // tiling.block_n, step % stages, tile.most_steps * tiling.block_n)
            if asynchronous:
                builder.intrinsic(intrinsics.COPY_COMMIT)
            return [keys, values]

        def finish(loaders: list[Loader], step: Expr) -> None:
            for loader in loaders:
                loader.finish(step % stages)

        queries = Loader(builder, problem.q, rings[0], thread, batch, tile.row)
        queries.start(ZERO, ZERO, queries.feed.depth)
        if stages > 1:
            finish(start(ZERO), ZERO)
        queries.finish(ZERO)
        core.results.clear(builder)
        with builder.loop("step", tile.most_steps, stop=tile.steps) as step:
            if stages == 1:
                finish(start(step), step)
            if asynchronous:
                builder.intrinsic(intrinsics.COPY_WAIT, args=[0])
            builder.barrier()
            softmax.fetch(tile.key(step))
            if stages > 1:
                with builder.when(step + 1 < tile.steps):
                    coming = start(step + 1)
            core.multiply_keys(step % stages)
            softmax.update(tile.key(step))
            softmax.rescale(core.results)
            core.multiply_values(step % stages)
            if stages == 1:
                builder.barrier()
            else:
                with builder.when(step + 1 < tile.steps):
                    finish(coming, step + 1)
        softmax.write(core.results)
    needs = registers(problem, target, tiling), shared_bytes(problem, target, tiling)
    resident = cost.resident_blocks(target, tiling.threads, *needs)
    return Program(problem.attention.chain, (builder.finish("attention", min_blocks=resident),))
