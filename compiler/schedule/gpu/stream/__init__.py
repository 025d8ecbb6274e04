"""The `stream` family: a product of few rows with constant weights, which it reads once, at the memory's rate.

The weights go straight to registers. They are packed in the order of the threads that use them, unless other sizes'
kernels share them. A block asks for them before it waits for its inputs, so that they arrive while the kernels ahead of
it run. A chain may put a norm of the rows first, which each block computes for itself, and may have several products
of the same rows, as a gated pair does. Quantised weights are streamed as their codes, and decoded in the registers.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from compiler.ir import arith, rewrite
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.ir.rewrite import substitute
from compiler.ir.tensor_cores import WARP
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.stream.block import Block
from compiler.schedule.gpu.stream.coding import run_length
from compiler.schedule.gpu.stream.plan import BYTES, COLUMNS, QUAD, Plan, Problem, analyse
from compiler.schedule.stages import ceil_div, packing
from compiler.targets import Target

_MOST_HELD = 40  # loads in a thread's registers


def space(whole: Kernel | Chain, target: Target) -> Iterator[Knobs]:
    if (problem := analyse(whole, target)) is None:
        return
    count = ceil_div(problem.n.extent, COLUMNS)
    spans = {1, 2, 4, *(8, 16) * bool(problem.codings)} | {ceil_div(count, target.cores * waves) for waves in (1, 2)}
    shapes = {(ceil_div(span, groups), groups) for span in spans for groups in (1, 2, 4) if groups <= span <= count}
    loads = (4, 8, 16) if problem.codings else (8, 16, _MOST_HELD)
    for (tiles, groups), slices in product(sorted(shapes), (1, 2, 4, 8, 16)):
        threads, turns = groups * slices * WARP, ceil_div(problem.steps, slices)
        if threads > min(cost.most_threads(target), 512) or slices > problem.steps or (threads < 128 and turns > 4):
            continue
        most = [held // (tiles * len(problem.weights)) for held in loads[: len(loads) if target.kind == "cuda" else 1]]
        depths = {ceil_div(turns, ceil_div(turns, depth)) for depth in most if depth}
        for depth, staged in product(sorted(depths), (True,) if problem.norm else (False, True)):
            plan = Plan(problem, tiles, groups, slices, depth, staged)
            registers = min(target.registers_per_core // threads, 255)
            is_short = plan.norm_elements <= (128 if target.kind == "cuda" else 32)
            if is_short and plan.registers(target) <= registers and plan.shared_bytes(target) <= target.shared_bytes:
                yield {"tiles": tiles, "groups": groups, "slices": slices, "depth": depth, "staged": staged}


def _plan(whole: Kernel | Chain, target: Target, knobs: Knobs) -> Plan:
    problem = analyse(whole, target)
    assert problem is not None, "the space of any other kernel is empty"
    return Plan(problem, **knobs)


def _instructions(problem: Problem, target: Target) -> tuple[float, float]:
    """For 16 bytes of weights, and the reads of the rows that go with them."""
    rows, vector, on_cores = problem.m.extent, problem.vector, problem.instruction(target) is not None
    reads = (ceil_div(rows, 8) if on_cores else rows) * vector / problem.run
    if not problem.codings:
        return 3.0 if on_cores else vector * (rows + (vector > 4)) + 1, reads
    coding = problem.codings[0]
    in_place = len(rewrite.loads(coding.value)) - 1 - len(coding.parameters)
    decoding = 1.7 if on_cores and coding.scale is not None else 3.5 + 3 * in_place
    return 8 + vector * (decoding + (0.25 if on_cores else rows)), reads * (3 if on_cores else 1)


def estimate(whole: Kernel | Chain, target: Target, knobs: Knobs) -> Estimate:
    plan = _plan(whole, target, knobs)
    problem, rows = plan.problem, plan.problem.m.extent
    if plan.blocks > target.max_grid[0]:
        return cost.IMPOSSIBLE
    turns = plan.rounds * plan.depth
    each, reads = _instructions(problem, target)
    issued = 40 + turns * (plan.width * each + 2 * reads) + plan.posts(target) * len(problem.weights)
    chain = cost.LATENCY * (1 + plan.rounds + (0 if plan.staged else turns / 16)) + cost.BARRIER * (1 + plan.staged)
    if problem.codings:  # A slot is refilled only once it is decoded, and only other slots hide the wait.
        chain += cost.LATENCY * (plan.rounds - 1) * (2 + 3 / plan.depth**2)
        # A block that must wait for room has fetched nothing while the launch before it ran.
        chain += 5 * cost.LATENCY * (plan.least_resident(target) * target.cores < plan.blocks)
    if problem.norm:
        issued += plan.norm_elements * 12
        chain += plan.norm_passes * len(problem.norm.reductions) * 3 * cost.BARRIER
    moved = turns * plan.width * BYTES + rows * problem.k.extent * problem.a.dtype.bytes / plan.threads
    guess = cost.streaming(
        target,
        whole.traffic,
        blocks=plan.blocks,
        threads=plan.threads,
        issued=issued,
        moved=moved,
        chain=chain,
        registers=plan.registers(target),
    )
    # Products that would each fit in the shared cache gain nothing by running apart: in a model none is there.
    count = max(len(problem.codings), 1)
    unfair = cost.memory_seconds(target, whole.traffic) - count * cost.memory_seconds(target, whole.traffic / count)
    return replace(guess, seconds=guess.seconds - unfair)


def lower(whole: Kernel | Chain, target: Target, knobs: Knobs) -> Program:
    plan, builder = _plan(whole, target, knobs), Builder()
    packings, sources = zip(*[_source(plan.problem, number) for number in range(len(plan.problem.weights))])
    with (
        builder.loop("block", plan.blocks, Loop.BLOCK_X) as block,
        builder.loop("thread", plan.threads, Loop.THREAD_X) as thread,
    ):
        Block(builder, target, plan, sources, block, thread).run()
    launch = builder.finish("stream", min_blocks=plan.least_resident(target))
    return Program(whole, (launch,), (), tuple(filter(None, packings)))


def _source(problem: Problem, number: int) -> tuple[Kernel | None, Load | None]:
    """How one product's weights are packed, if they are, and a load of what is then streamed."""
    name, n, k = f"packed{number}", problem.n, problem.k
    if not problem.codings:
        if not problem.is_packed:
            return None, None
        packed = _packing(problem, name, problem.weights[number])
        return packed, packed.outputs[0][0]
    code = problem.codings[number].code
    # Columns are padded to whole accesses, which are narrower where that would otherwise add much.
    length = next((size for size in (problem.vector, problem.vector // 2) if 8 * (-k.extent % size) <= k.extent), None)
    length, is_repeated = length or problem.piece, code.buffer.size < n.extent * k.extent
    if code.buffer.shared or is_repeated or run_length(code, k) >= length:
        return None, code
    column, depth = Var("i0", n.extent), Var("i1", ceil_div(k.extent, length) * length)
    packed = packing(name, [column, depth], substitute(code, {n: column, k: arith.minimum(depth, k.hi)}))
    return packed, packed.outputs[0][n * depth.extent + k]


def _packing(problem: Problem, name: str, weights: Expr) -> Kernel:
    """By tile, step and thread, with zeros past the edges. It is the same for all knobs."""
    extents = [ceil_div(problem.n.extent, COLUMNS), problem.steps, COLUMNS, QUAD * problem.vector]
    tile, step, column, offset = axes = [Var(f"i{number}", extent) for number, extent in enumerate(extents)]
    n, k = tile * COLUMNS + column, step * offset.extent + offset
    element = substitute(weights, {problem.n: n, problem.k: k})
    return packing(name, axes, arith.select((n < problem.n.extent) & (k < problem.k.extent), element, 0))


FAMILY = Family[Any]("stream", space, estimate, lower, takes=(Kernel, Chain))
