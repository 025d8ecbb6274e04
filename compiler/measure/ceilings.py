"""The least time that a kernel could take: its arithmetic at the device's peak, or a copy of as many bytes.

`stated` goes by the target's nominal figures. The other functions run in the measuring child and time the device.
"""

import math
from contextlib import ExitStack
from functools import cache

import numpy as np

from compiler import codegen, link, runtime
from compiler.child import enter
from compiler.compilation import compile
from compiler.ir import tensor_cores
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.loop import Loop, Program
from compiler.ir.unfused import Computation, parts_of
from compiler.measure import limits
from compiler.report import Ceiling
from compiler.runtime.selftest import plain_graph
from compiler.schedule import attention
from compiler.targets import Target

CHAINS = 12  # hide the latency of two multiply-add units, and fit in sixteen registers
SPIN_SECONDS = 2e-3  # of one run of multiply-adds, at the nominal peak
MOST_COPIED = 256 << 20
LEAST_COPIED = 4 << 10


def ceiling(kernel: Computation, target: Target, gflops: float, bandwidth: float, sizes: limits.Values = ()) -> Ceiling:
    """From the float32 peak, and the GB/s at which this kernel's bytes could move."""
    if any(part.reductions for part in parts_of(kernel)):
        if target.precision == "fp16" or any(buffer.dtype is FLOAT16 for buffer in kernel.inputs):
            gflops *= tensor_cores.peak_speedup(FLOAT16, target)
        elif target.precision == "tf32":
            gflops *= tensor_cores.peak_speedup(FLOAT32, target)
    flops, traffic = limits.needs(kernel, sizes)
    computing = Ceiling("compute", round(gflops, 1), flops * _density(kernel) / gflops / 1e6)
    copying = Ceiling("bandwidth", round(bandwidth, 1), traffic / bandwidth / 1e6)
    return max(computing, copying, key=lambda one: one.ms)


def _density(kernel: Computation) -> float:
    """Attention need not score the keys that it hides."""
    described = attention.describe(kernel) if isinstance(kernel, Chain) else None
    return described.density if described else 1


def stated(kernel: Computation, target: Target, sizes: limits.Values = ()) -> Ceiling:
    # Timing repeats a kernel, so data that fits the last cache comes from there, several times as fast.
    cached = limits.needs(kernel, sizes)[1] <= max(target.l2_bytes, target.l3_bytes)
    return ceiling(kernel, target, _nominal_gflops(target), target.bandwidth * (4 if cached else 1), sizes)


def _nominal_gflops(target: Target) -> float:
    return target.gflops if target.is_gpu else target.gflops * min(target.threads / target.cores, 1)


def copy_size(kernel: Computation, sizes: limits.Values = ()) -> int:
    """The bytes of the copy that stands for a kernel. Sizes go in half octaves, so that tasks share them."""
    steps = round(2 * math.log2(min(max(limits.needs(kernel, sizes)[1], LEAST_COPIED), MOST_COPIED) / LEAST_COPIED))
    return (LEAST_COPIED << steps // 2) * (2 + steps % 2) // 2


def build_probes(target: Target, size: int) -> None:
    """Ahead of their use, so that the device is not held meanwhile."""
    _spin(target)
    _copy(target, size)


def bandwidth(device: runtime.Device, target: Target, size: int) -> float:
    """GB/s read and written by a copy that moves `size` bytes in all."""
    return size / _best_ms(device, target, *_copy(target, size)) / 1e6


@cache
def _copy(target: Target, size: int) -> tuple[Program, link.Binary]:
    (program,) = compile([plain_graph(size // 8, target)], target).programs.values()
    return program, link.assemble(codegen.emit(program, target), target)


def gflops(device: runtime.Device, target: Target) -> float:
    """Of independent float32 multiply-adds on values in registers."""
    flops, program, binary = _spin(target)
    return flops / _best_ms(device, target, program, binary) / 1e6


@cache
def _spin(target: Target) -> tuple[int, Program, link.Binary]:
    if target.is_gpu:
        outer, inner = (8 * target.cores, Loop.BLOCK_X), (min(target.max_threads, 256), Loop.THREAD_X)
    else:
        outer, inner = (8 * target.threads, Loop.PARALLEL), (target.vector_bytes // 4, Loop.VECTOR)
    size, lanes = outer[0] * CHAINS * inner[0], 1 if target.is_gpu else inner[0]
    steps = max(int(SPIN_SECONDS * _nominal_gflops(target) * 1e9 / (16 * size)), 1)
    kernel, b = plain_graph(size, target).calls[0].kernel, Builder()
    (x,), (y,) = kernel.inputs, kernel.outputs
    sums = b.allocate("sums", FLOAT32, CHAINS * lanes)
    with ExitStack() as stack:
        group = stack.enter_context(b.loop("group", *outer))
        thread = stack.enter_context(b.loop("thread", *inner)) if target.is_gpu else 0
        scale = b.let("scale", x[group])
        for phase, count in (("load", 1), ("spin", steps), ("store", 1)):
            with (
                b.loop("step", count),
                b.loop("turn", 8 if phase == "spin" else 1, Loop.UNROLL),
                b.loop("chain", CHAINS, Loop.UNROLL) as chain,
                b.loop("lane", lanes, Loop.VECTOR) as lane,
            ):
                slot, place = chain * lanes + lane, (group * CHAINS + chain) * inner[0] + thread + lane
                if phase == "store":
                    b.store(y, place, sums[slot])
                else:
                    b.store(sums, slot, x[place] if phase == "load" else sums[slot] * scale + 1.0)
    program = Program(kernel, (b.finish("spin"),))
    return 16 * size * steps, program, link.assemble(codegen.emit(program, target), target)


def _best_ms(device: runtime.Device, target: Target, program: Program, binary: link.Binary) -> float:
    kernel = program.kernel
    values = np.full(kernel.inputs[0].size, 0.5, np.float32)
    with (
        runtime.KernelTimer(device, kernel, [values], target.threads) as timer,
        timer.load(program, binary) as candidate,
    ):
        enter("time")
        return max(min(candidate.time(seconds=0.03)), 1e-6)
