"""The model of a GPU that every family's estimate shares, so that their times can be compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from compiler.ir import intrinsics
from compiler.ir.arith import MATHS
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Expr, Load, Op, Var
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, nodes
from compiler.ir.saturation import saturated_source
from compiler.schedule.family import Estimate
from compiler.schedule.gpu.access import FAR, step_of
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

LAUNCH = 0.56e-6  # seconds that one more kernel adds to a stream
LATENCY = 0.18e-6  # of a load that misses the first cache
BARRIER = 0.046e-6
SECTOR = 32  # bytes that a cache moves at once
IMPOSSIBLE = Estimate(inf)


def instruction_rate(target: Target) -> float:
    """Instructions a second that one core runs, summed over its threads."""
    return target.gflops * 0.5e9 / target.cores


def cache_rate(target: Target) -> float:
    """Bytes a second that one core gets from the shared cache."""
    return target.bandwidth * 2.0e9 / target.cores


def memory_seconds(target: Target, traffic: float) -> float:
    return traffic / (target.bandwidth * (1.4e9 if traffic < target.l2_bytes / 2 else 0.88e9))


def resident_blocks(target: Target, threads: int, registers: int, shared: int = 0) -> int:
    """How many blocks one core holds at once."""
    reserved = 1024 if target.sm >= 80 else 0
    by_shared = target.shared_bytes_per_core // max(shared + reserved, 1)
    by_registers = target.registers_per_core // (threads * registers)
    return max(min(target.threads_per_core // threads, by_registers, by_shared, 32), 1)


def allotted(registers: int) -> int:
    """What a thread that needs so many takes in effect: each of a core's four schedulers has 512 for whole warps."""
    return 512 // max(512 // (registers + -registers % 8), 1) // 8 * 8


def spreading_bytes(target: Target, blocks: int) -> int:
    """The shared memory that a block must claim so that no core can take more than its share of `blocks`.

    A kernel that starts before its predecessor ends would otherwise crowd onto the cores that come free first.
    """
    share = ceil_div(blocks, target.cores)
    wanted = target.shared_bytes_per_core // (share + 1) // 1024 * 1024
    overlaps = intrinsics.AWAIT_INPUTS.runs_on(target)
    return min(wanted, target.shared_bytes) if overlaps and share <= 6 and 2 * blocks > target.cores else 0


def most_threads(target: Target) -> int:
    return min(target.max_threads, target.max_block[0], 1024)


def block_sizes(target: Target, wanted: Sequence[int]) -> list[int]:
    """Those of `wanted`, all powers of two, that the target allows, or else the largest that it does."""
    most = most_threads(target)
    return [size for size in wanted if size <= most] or [1 << most.bit_length() - 1]


def instructions(*roots: Expr) -> int:
    """Roughly how many it takes to evaluate `roots` once, leaving out loads and the sums in their indices."""
    operations = [node for node in nodes(*roots) if isinstance(node, Op)]
    slow = {**dict.fromkeys(MATHS, 16), "pow": 60, "atan2": 40, "div": 8, "rem": 20, "floordiv": 3, "floormod": 4}
    # One instruction does the work of a clamp, a rounding and the casts to a byte.
    saturated = sum(saturated_source(node) is not None for node in operations)
    return sum(slow.get(node.op, 1) for node in operations) - (slow["round"] + 2) * saturated


@dataclass(frozen=True)
class Access:
    bytes: int  # of one element
    steps: Mapping[Var, int]


@dataclass(frozen=True)
class LoopNest:
    """The work of one reduction or write of a kernel, at one point of the kernel's axes."""

    axes: tuple[Var, ...]
    count: int
    instructions: int
    accesses: tuple[Access, ...]


@lru_cache(maxsize=256)
def loop_nests(kernel: Kernel) -> tuple[LoopNest, ...]:
    def access(buffer: Buffer, index: Expr) -> Access:
        return Access(buffer.dtype.bytes, {var: step_of(index, var) for var in index.vars if var.dtype is INDEX})

    def nest(axes: tuple[Var, ...], values: Sequence[Expr], stored: Sequence[Load] = ()) -> LoopNest:
        touched = tuple(access(load.buffer, load.index) for load in [*loads(*values), *stored])
        return LoopNest(axes, volume(axes), instructions(*values) + 1, touched)

    reductions = [nest(reduction.axes, reduction.sources) for reduction in kernel.reductions]
    return (*reductions, *[nest(write.axes, [write.value], [write.buffer[write.index]]) for write in kernel.writes])


def element_cost(nest: LoopNest, across: Sequence[Var], vector: int) -> tuple[float, float]:
    """Instructions and cache bytes for one element, when a warp spreads over `across`, the first in vectors."""
    issued, moved = float(nest.instructions), 0.0
    for access in nest.accesses:
        steps = [access.steps.get(axis, 0) for axis in across] or [FAR]
        issued += 2 / vector if steps[0] <= 1 else 2
        nearest = min([step for step in steps if step], default=0)
        moved += min(nearest * access.bytes, SECTOR) if nearest else access.bytes / 8
    return issued, moved


def streaming(
    target: Target,
    traffic: float,
    *,
    blocks: int,
    threads: int,
    issued: float,
    moved: float,
    chain: float,
    registers: int = 32,
) -> Estimate:
    """A launch whose threads each run `issued` instructions, move `moved` bytes and wait for `chain` seconds."""
    per_core = ceil_div(blocks, target.cores)
    resident = min(resident_blocks(target, threads, registers), per_core)
    waves = max(per_core / resident, 1)
    compute = per_core * threads * issued / instruction_rate(target)
    cache = per_core * threads * moved / (4.4 * cache_rate(target))
    memory = memory_seconds(target, traffic)
    # A lone warp issues one instruction in about four cycles, and a core starts a block in about a hundred.
    waiting = waves * (chain + issued * 0.74e-9) + per_core * 0.13e-6
    tail = threads * issued * 0.27 / instruction_rate(target)  # the last blocks leave most cores idle
    limits = (compute, cache, memory, waiting)
    features = {"blocks": blocks, "threads": threads, "waves": waves, "registers": registers}
    features |= {name: 1e6 * part for name, part in zip(("compute_us", "cache_us", "memory_us", "waiting_us"), limits)}
    return Estimate(LAUNCH + max(limits) + 0.32 * (sum(limits) - max(limits)) + tail, features)
