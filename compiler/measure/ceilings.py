"""The least time that a kernel could take: its arithmetic at the peak of its type, or a copy of as many bytes."""

import math

from compiler.ir.chain import Chain
from compiler.ir.compute_type import ComputeType
from compiler.ir.unfused import Computation
from compiler.measure import limits, peaks
from compiler.report import Ceiling
from compiler.schedule import attention
from compiler.targets import Target

MOST_COPIED = 256 << 20
LEAST_COPIED = 4 << 10


def ceiling(
    kernel: Computation, peak: peaks.Peak, gflops: float, bandwidth: float, sizes: limits.Values = ()
) -> Ceiling:
    """From the rate of the peak's probe, and the GB/s at which this kernel's bytes could move."""
    gflops *= peak.times_probe
    flops, traffic = limits.needs(kernel, sizes)
    computing = Ceiling("compute", round(gflops, 1), flops * _density(kernel) / gflops / 1e6, peak.name)
    copying = Ceiling("bandwidth", round(bandwidth, 1), traffic / bandwidth / 1e6)
    return max(computing, copying, key=lambda one: one.ms)


def _density(kernel: Computation) -> float:
    """Attention need not score the keys that it hides."""
    described = attention.describe(kernel) if isinstance(kernel, Chain) else None
    return described.density if described else 1


def stated(kernel: Computation, computes: ComputeType | None, target: Target, sizes: limits.Values = ()) -> Ceiling:
    """By the target's nominal figures."""
    # Timing repeats a kernel, so data that fits the last cache comes from there, several times as fast.
    cached = limits.needs(kernel, sizes)[1] <= max(target.l2_bytes, target.l3_bytes)
    peak = peaks.of(computes, target)
    return ceiling(kernel, peak, peaks.nominal(target, peak.probe), target.bandwidth * (4 if cached else 1), sizes)


def copy_size(kernel: Computation, sizes: limits.Values = ()) -> int:
    """The bytes of the copy that stands for a kernel. Sizes go in half octaves, so that tasks share them."""
    steps = round(2 * math.log2(min(max(limits.needs(kernel, sizes)[1], LEAST_COPIED), MOST_COPIED) / LEAST_COPIED))
    return (LEAST_COPIED << steps // 2) * (2 + steps % 2) // 2
