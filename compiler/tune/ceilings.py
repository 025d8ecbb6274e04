"""The least time that a kernel could take: its arithmetic at the device's peak, or a copy of as many bytes.

`stated` goes by the target's nominal figures. The other functions run in the measuring child and time the device.
"""

import math
from contextlib import ExitStack

import numpy as np

from compiler import codegen, graph, link, runtime, schedule
from compiler.ir import tensor
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.targets import Target
from compiler.tune.child import enter
from compiler.tune.records import Json

# How many times the float32 peak the tensor cores reach, by the least compute capability: (float16, TF32).
TENSOR_CORES = {90: (14.8, 7.4), 86: (4.0, 2.0), 80: (16.0, 8.0), 75: (8.0, 1.0)}
CHAINS = 12  # hide the latency of two multiply-add units, and fit in sixteen registers
SPIN_SECONDS = 2e-3  # of one run of multiply-adds, at the nominal peak
MOST_COPIED = 256 << 20
LEAST_COPIED = 4 << 10


def ceiling(kernel: Kernel, target: Target, gflops: float, bandwidth: float) -> Json:
    """From the float32 peak, and the GB/s at which this kernel's bytes could move."""
    halves, tf32 = next((rates for sm, rates in TENSOR_CORES.items() if target.sm >= sm), (1.0, 1.0))
    if kernel.reductions and (target.precision == "fp16" or any(b.dtype is FLOAT16 for b in kernel.inputs)):
        gflops *= halves
    elif kernel.reductions and target.precision == "tf32":
        gflops *= tf32
    times = {"compute": kernel.flops / gflops / 1e6, "bandwidth": kernel.traffic / bandwidth / 1e6}
    bound = max(times, key=times.__getitem__)
    rate = gflops if bound == "compute" else bandwidth
    return {"bound": bound, "rate": round(rate, 1), "ms": times[bound]}


def stated(kernel: Kernel, target: Target) -> Json:
    # Timing repeats a kernel, so data that fits the last cache comes from there, several times as fast.
    cached = kernel.traffic <= max(target.l2_bytes, target.l3_bytes)
    return ceiling(kernel, target, _nominal_gflops(target), target.bandwidth * (4 if cached else 1))


def _nominal_gflops(target: Target) -> float:
    return target.gflops if target.is_gpu else target.gflops * min(target.threads / target.cores, 1)


def copy_size(kernel: Kernel) -> int:
    """The bytes of the copy that stands for a kernel. Sizes go in half octaves, so that tasks share them."""
    steps = round(2 * math.log2(min(max(kernel.traffic, LEAST_COPIED), MOST_COPIED) / LEAST_COPIED))
    return (LEAST_COPIED << steps // 2) * (2 + steps % 2) // 2


def bandwidth(device: runtime.Device, target: Target, size: int) -> float:
    """GB/s read and written by a copy that moves `size` bytes in all."""
    kernel = _increment(size // 8, target)
    program = schedule.lower(kernel, schedule.default(kernel, target), target)
    return size / _best_ms(device, target, program) / 1e6


def gflops(device: runtime.Device, target: Target) -> float:
    """Of independent float32 multiply-adds on values in registers."""
    if target.is_gpu:
        outer, inner = (8 * target.cores, Loop.BLOCK_X), (min(target.max_threads, 256), Loop.THREAD_X)
    else:
        outer, inner = (8 * target.threads, Loop.PARALLEL), (target.vector_bytes // 4, Loop.VECTOR)
    size, lanes = outer[0] * CHAINS * inner[0], 1 if target.is_gpu else inner[0]
    steps = max(int(SPIN_SECONDS * _nominal_gflops(target) * 1e9 / (16 * size)), 1)
    kernel, b = _increment(size, target), Builder()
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
    return 16 * size * steps / _best_ms(device, target, Program(kernel, (b.finish("spin"),))) / 1e6


def _increment(size: int, target: Target) -> Kernel:
    x = tensor.placeholder([size], FLOAT32, "x")
    y = tensor.compute(x.shape, lambda i: x[i] + 1.0, "y")
    return graph.build(tensor.Workload("ceiling", (x,), (y,), ("y",)), target).calls[0].kernel


def _best_ms(device: runtime.Device, target: Target, program: Program) -> float:
    enter("load")
    binary, kernel = link.assemble(codegen.emit(program, target), target), program.kernel
    values = np.full(kernel.inputs[0].size, 0.5, np.float32)
    with runtime.Bench(device, kernel, [values], target.threads) as bench, bench.load(program, binary) as candidate:
        enter("time")
        return max(min(candidate.time(seconds=0.03)), 1e-6)
