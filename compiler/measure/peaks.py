"""A device's peak rates, of each type's arithmetic and of copying. Timing them is for the measuring child."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from compiler import codegen, link, runtime
from compiler.child import enter
from compiler.compilation import compile
from compiler.ir import amx, arith, dots, tensor_cores
from compiler.ir.builder import Builder
from compiler.ir.compute_type import TF32, ComputeType, Unit, described, tile_products
from compiler.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.expr import Expr
from compiler.ir.loop import Loop, Program
from compiler.runtime.selftest import plain_graph
from compiler.targets import Target

CHAINS = 12  # hide the latency of two multiply-add units, and fit in sixteen registers
TURNS = 8  # of each chain, between two branches
SPIN_SECONDS = 2e-3  # of one run of multiply-adds, at the nominal peak
TILE_SPEEDUP = 8  # an AMX product of 16 x 16 words takes 16 cycles, in which AVX-512 multiplies 32 x 16 floats


@dataclass(frozen=True)
class Probe:
    """The multiply-add that is timed, and the type of its factors."""

    unit: Unit = Unit.PLAIN
    dtype: DType = FLOAT32

    @property
    def products(self) -> int:
        """In each word."""
        return 32 // self.dtype.bits


@dataclass(frozen=True)
class Peak:
    """How the rate of a type's arithmetic is found."""

    name: str  # for people
    probe: Probe = Probe()
    times_probe: float = 1.0


def of(computes: ComputeType | None, target: Target) -> Peak:
    """Tensor cores go by their nominal ratio to float32, and plain narrow integers by how many more fill a vector."""
    if computes is None or (unit := Unit(computes.unit)) is Unit.NONE:
        return Peak(FLOAT32.value)
    name, dtype = described(computes.dtype, unit, target), FLOAT32 if computes.dtype == TF32 else DType(computes.dtype)
    if unit is Unit.PLAIN:
        return Peak(name, times_probe=32 / dtype.bits) if dtype.bits < 32 else Peak(FLOAT32.value)
    if unit is Unit.TENSOR_CORES:
        return Peak(name, times_probe=tensor_cores.peak_speedup(dtype, target))
    return Peak(name, Probe(unit, DType.INT16 if unit is Unit.PAIRS else dtype))


def nominal(target: Target, probe: Probe) -> float:
    """GFLOP/s, were a dot product as quick as a multiply-add."""
    gflops = target.gflops if target.is_gpu else target.gflops * min(target.threads / target.cores, 1)
    return gflops * probe.products * (TILE_SPEEDUP if probe.unit is Unit.AMX else 1)


def build(target: Target, probe: Probe, size: int) -> None:
    """Ahead of their use, so that the device is not held meanwhile."""
    _spin(target, probe)
    _copy(target, size)


def bandwidth(device: runtime.Device, target: Target, size: int) -> float:
    """GB/s read and written by a copy that moves `size` bytes in all."""
    return size / _best_ms(device, target, *_copy(target, size)) / 1e6


@cache
def _copy(target: Target, size: int) -> tuple[Program, link.Binary]:
    (program,) = compile([plain_graph(size // 8, target)], target).programs.values()
    return program, link.assemble(codegen.emit(program, target), target)


def gflops(device: runtime.Device, target: Target, probe: Probe) -> float:
    """Of independent multiply-adds on values in registers."""
    flops, program, binary = _spin(target, probe)
    return flops / _best_ms(device, target, program, binary) / 1e6


@cache
def _spin(target: Target, probe: Probe) -> tuple[int, Program, link.Binary]:
    flops, program = spin(target, probe)
    return flops, program, link.assemble(codegen.emit(program, target), target)


def spin(target: Target, probe: Probe) -> tuple[int, Program]:
    """A program that does nothing but the probe's instruction, and the operations of one run."""
    if probe.unit is Unit.AMX:
        return _spin_tiles(target, probe)
    if target.is_gpu:
        outer, inner = (8 * target.cores, Loop.BLOCK_X), (min(target.max_threads, 256), Loop.THREAD_X)
    else:
        outer, inner = (8 * target.threads, Loop.PARALLEL), (target.vector_bytes // 4, Loop.VECTOR)
    size, lanes = outer[0] * CHAINS * inner[0], 1 if target.is_gpu else inner[0]
    each = 2 * TURNS * size * probe.products
    steps = max(int(SPIN_SECONDS * nominal(target, probe) * 1e9 / each), 1)
    kernel, b = plain_graph(size, target).calls[0].kernel, Builder()
    (x,), (y,) = kernel.inputs, kernel.outputs
    dtype = INT32 if probe.dtype.is_integer else FLOAT32
    sums = b.allocate("sums", dtype, CHAINS * lanes)
    with ExitStack() as stack:
        group = stack.enter_context(b.loop("group", *outer))
        thread = stack.enter_context(b.loop("thread", *inner)) if target.is_gpu else 0
        scale = b.let("scale", x[group])
        for phase, count in (("load", 1), ("spin", steps), ("store", 1)):
            with (
                b.loop("step", count),
                b.loop("turn", TURNS if phase == "spin" else 1, Loop.UNROLL),
                b.loop("chain", CHAINS, Loop.UNROLL) as chain,
                b.loop("lane", lanes, Loop.VECTOR) as lane,
            ):
                slot, place = chain * lanes + lane, (group * CHAINS + chain) * inner[0] + thread + lane
                if phase == "store":
                    b.store(y, place, arith.bitcast(sums[slot], FLOAT32))
                else:
                    b.store(
                        sums,
                        slot,
                        arith.bitcast(x[place], dtype) if phase == "load" else _turn(target, probe, sums[slot], scale),
                    )
    return each * steps, Program(kernel, (b.finish("spin"),))


def _spin_tiles(target: Target, probe: Probe) -> tuple[int, Program]:
    tasks, b = 8 * target.threads, Builder()
    each = 2 * 4 * tasks * tile_products(probe.dtype)
    steps = max(int(SPIN_SECONDS * nominal(target, probe) * 1e9 / each), 1)
    kernel = plain_graph(tasks, target).calls[0].kernel
    with b.loop("task", tasks, Loop.PARALLEL) as task:
        amx.Shape().configure(b)
        with b.loop("step", steps):
            for i, j in product(range(2), repeat=2):
                tiles = [amx.SUMS + 2 * i + j, amx.LEFT + i, amx.RIGHT + j]
                b.intrinsic(amx.PRODUCTS[probe.dtype, probe.dtype], (), tiles)
        b.intrinsic(amx.RELEASE)
        b.store(kernel.outputs[0], task, kernel.inputs[0][task])
    return each * steps, Program(kernel, (b.finish("spin"),))


def _turn(target: Target, probe: Probe, total: Expr, scale: Expr) -> Expr:
    """The total is a factor too, or the products would be taken out of the loop."""
    if probe.unit is Unit.PLAIN:
        return total * scale + 1.0
    words = total, arith.bitcast(scale, total.dtype)
    if probe.dtype is INT8:
        return total + dots.of_bytes(*words, (UINT8 if target.byte_dot_lanes else INT8, INT8))
    return total + (dots.of_bfloats if probe.dtype is BFLOAT16 else dots.of_pairs)(*words)


def _best_ms(device: runtime.Device, target: Target, program: Program, binary: link.Binary) -> float:
    kernel = program.kernel
    values = np.full(kernel.inputs[0].size, 0.5, np.float32)
    with (
        runtime.KernelTimer(device, kernel, [values], target.threads) as timer,
        timer.load(program, binary) as candidate,
    ):
        enter("time")
        return max(min(candidate.time(seconds=0.03)), 1e-6)
