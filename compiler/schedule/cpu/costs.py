"""A rough model of a CPU core, which the families' estimates share. Work is counted in cycles of one thread."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import lcm, prod

from compiler.ir import dots
from compiler.ir.arith import MATHS
from compiler.ir.dtype import BOOL, FLOAT32, INDEX, DType
from compiler.ir.expr import Expr, Load, Op, Var
from compiler.ir.index import bind, parts, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, nodes, substitute, transform
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

HERTZ = 3e9
LATENCY = 4  # of a multiply-add, and so of each step of one accumulator
CACHE_LINE = 64
L2_RATE, L3_RATE = 24.0, 12.0  # bytes a cycle, for one core
_FORK, _TASK = 3000, 60  # to wake and join the threads; to hand out one task
_OPERATIONS = {"div": 3.0, "sqrt": 5.0, "floor": 1.0, "ceil": 1.0, "trunc": 1.0, "round": 1.0}
_INLINE_MATHS = {"exp": 7.0, "erf": 9.0, "tanh": 8.0, "log": 12.0, "exp2": 7.0, "log2": 12.0, "log10": 12.0}


def lanes_of(target: Target, dtypes: Iterable[DType]) -> int:
    return target.vector_bytes // max([4, *[dtype.bytes for dtype in dtypes]])


def kernel_lanes(kernel: Kernel, target: Target) -> int:
    results = [result.dtype for reduction in kernel.reductions for result in reduction.results]
    return lanes_of(target, [buffer.dtype for buffer in kernel.outputs] + results)


def operation_cycles(node: Expr, lanes: int) -> float:
    """Of one node, for one vector."""
    if not isinstance(node, Op):
        return 0.0
    if node.op in ("div", "rem", "floordiv", "floormod") and not node.dtype.is_float:
        return 2.0 if node.dtype is INDEX else 4.0 * lanes
    if node.op in _INLINE_MATHS and node.dtype is FLOAT32:
        return _INLINE_MATHS[node.op]
    return _OPERATIONS.get(node.op, 30.0 * lanes if node.op in MATHS or node.op in ("pow", "atan2", "rem") else 0.3)


def gather_cycles(step: int, lanes: int) -> float:
    """Of a vector whose lanes are `step` elements apart. Large powers of two crowd into one set of the cache."""
    return lanes * (4.0 if step % 512 == 0 else 1.2)


def transposing_saves(values: Sequence[Expr], along: Var, across: Var, lanes: int) -> float:
    """Cycles a vector, from the loads that are strided in the lanes but contiguous along an unrolled axis."""
    steps = [stride(load.index, along) or 0 for load in loads(*values) if stride(load.index, across) == 1]
    return sum(gather_cycles(step, lanes) - 2 for step in steps if step > 4)


def access_cycles(index: Expr, lane: Var, lanes: int) -> float:
    """Of a load or store of one vector, where `lane` numbers the lanes."""
    step = stride(index, lane)
    if step is not None:
        return 0.5 if step in (0, 1) else float(abs(step)) if abs(step) <= 4 else gather_cycles(step, lanes)
    if index.hi - index.lo < 256 and loads(index):  # a table
        return 1.0 * lanes
    fixed_pattern = all(atom.vars == {lane} for atom, _ in parts(index)[0] if lane in atom.vars)
    return 1.5 if fixed_pattern else 4.0 * lanes


def period(axes: Sequence[Var], lanes: int) -> int:
    """After how many elements of the axes' product the lanes fall on the inner axes as they did at first."""
    return lcm(volume(axes[1:]), lanes)


def _whole_word(node: Expr) -> Expr:
    """Neighbours that make a word are one access."""
    if (first := dots.neighbours(node)) is None:
        return node
    return replace(first.buffer, dtype=node.dtype)[first.index // len(node.args)]


def vector_cycles(
    values: Sequence[Expr], stores: Sequence[Expr], axes: Sequence[Var], lanes: int, span: int = 0
) -> float:
    """To evaluate `values` and store at the indices `stores`, for one vector along the product of `axes`.

    Vectors start at multiples of `lanes`, and `span` elements' worth of them are unrolled together.
    """
    lane = Var("lane", span or lanes)
    point = bind(axes, Var("piece", max(volume(axes) // lane.extent, 2)) * lane.extent + lane)
    total = 0.0
    for node in nodes(*[transform(value, _whole_word) for value in values]):
        if isinstance(node, Load):
            total += access_cycles(substitute(node.index, point), lane, lanes) + 3 * node.dtype.is_nibble
        elif not node.vars.isdisjoint(axes):
            total += operation_cycles(node, lanes)
        elif node.dtype not in (INDEX, BOOL):
            total += operation_cycles(node, 1)
    for index in stores:
        cycles = access_cycles(substitute(index, point), lane, lanes)
        total += 1.0 if cycles < 1 else max(cycles, 1.5 * lanes)
    return total


def memory_cycles(target: Target, traffic: float) -> float:
    """For all threads together to move that many bytes from wherever data of that size lives."""
    if traffic <= target.l2_bytes * target.threads // 2:
        return traffic / (L2_RATE * target.threads)
    if traffic <= target.l3_bytes // 2:
        return traffic / (L3_RATE * target.threads)
    return cold_cycles(target, traffic)


def cold_cycles(target: Target, traffic: float) -> float:
    """The same from main memory, which is where a model's weights are by the time that they are needed again."""
    return traffic / min(target.bandwidth, 16.0 * target.threads) * HERTZ / 1e9


def far_cycles(target: Target, traffic: float) -> float:
    """For one thread to fetch that many bytes from beyond its core. The caches that many cores share are far away."""
    return traffic / L3_RATE * max(target.threads / 4, 1)


def shared_out_bytes(threads: float, outer: tuple[int, float], inner: tuple[int, float]) -> float:
    """What all threads fetch if each takes a run of a grid. For each side: its blocks, and the bytes of one."""
    busy = max(min(threads, outer[0] * inner[0]), 1)
    run = outer[0] * inner[0] / busy
    return busy * (max(run / inner[0], 1) * outer[1] + min(run, inner[0]) * inner[1])


def worth_streaming(kernel: Kernel, target: Target) -> bool:
    """Whether the outputs are so large that the caches could not keep them for whoever reads them next."""
    least = prod(limit.lo / axis.extent for axis, limit in kernel.limits.items())
    return least * sum(buffer.bytes for buffer in kernel.outputs) >= max(target.l3_bytes // 2, 8 << 20)


def launch_cycles(target: Target, work: float, tasks: int) -> float:
    """From fork to join, for `work` cycles in equal tasks. Threads never finish quite together."""
    if tasks <= 1 or target.threads == 1:
        return work + tasks * _TASK
    return (ceil_div(tasks, target.threads) + 0.1) * (work / tasks + _TASK) + _FORK


def task_counts(target: Target, most: int) -> list[int]:
    """How many tasks are worth trying."""
    return sorted({min(most, count) for count in (1, *[target.threads * each for each in (1, 4, 16)])})


def overlap(compute: float, memory: float) -> float:
    return max(compute, memory) + 0.3 * min(compute, memory)
