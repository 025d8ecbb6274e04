"""Random windowed kernels, and a check of their schedules on inputs with a few NaNs and infinities."""

import math
import random

import numpy as np

from compiler import codegen, link, reference, runtime, schedule
from compiler.ir import arith, tensor
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32, DType
from compiler.ops import nn
from compiler.verify import verify
from tests.families_gpu.kernels import depthwise, kernels_of, normalised, operand, random_inputs, windowed, with_bias


def _windows(rng, rank, strides=(1, 1, 2, 3), dilations=(1, 1, 1, 2, 3)):
    """Their fields, and extents that they fit in."""
    fields = [
        (rng.randint(2, 4), rng.choice(strides), rng.choice(dilations), *rng.choices(range(3), k=2))
        for _ in range(rank)
    ]
    return fields, [nn.Window(*one).span + rng.randint(1, 24 // rank) for one in fields]


def _mirrored(x):
    """Its second axis with a reflection at each end."""
    last = x.shape[1] - 1
    shape = (x.shape[0], last + 3, *x.shape[2:])
    return tensor.compute(
        shape,
        lambda n, i, *rest: x[(n, last - arith.apply("abs", last - arith.apply("abs", i - 1)), *rest)],
        "mirrored",
    )


def draw_window(rng):
    (fields, extents), last = _windows(rng, rng.choice([1, 2, 2, 3])), rng.random() < 0.7
    batch, channels, dtype = rng.randint(1, 3), rng.choice([1, 3, 4, 8, 10]), rng.choice([FLOAT16, FLOAT32])
    shape = (batch, *extents, channels) if last else (batch, channels, *extents)
    windows = [nn.Window(*one) for one in fields]
    match rng.choice(["depthwise", "multiplied", "max", "avg", "mirrored", "bytes"]):
        case "depthwise":
            return with_bias(depthwise((batch, *extents), channels, fields, dtype, last))
        case "multiplied":
            return windowed((batch, *extents), channels, 2 * channels, fields, dtype, last=last, groups=channels)
        case "mirrored":
            return nn.pool("sum", _mirrored(operand(shape, dtype)), windows, channels_last=last)
        case "bytes":
            taps = [window.size for window in windows]
            w = operand((*taps, 1, channels) if last else (channels, 1, *taps), DType.INT8, name="w")
            return nn.conv(operand(shape, DType.INT8), w, windows, channels, last, INT32)
        case kind:
            return nn.pool(kind, operand(shape, dtype), windows, rng.random() < 0.5, channels_last=last)


def draw_window_rows(rng):
    fields, extents = _windows(rng, rng.choice([1, 2, 2]))
    dtype = rng.choice([FLOAT16, FLOAT32])
    return normalised(depthwise((rng.randint(1, 3), *extents), rng.choice([6, 24, 40, 67, 96]), fields, dtype))


def draw_patch(rng):
    fields, extents = _windows(rng, rng.choice([1, 2, 2]), (1, 2), (1,))
    extents = (rng.randint(1, 3), *[3 * extent for extent in extents])
    return with_bias(
        windowed(extents, rng.choice([1, 3, 4, 6, 13]), rng.choice([8, 21, 32, 100]), fields, last=rng.random() < 0.5)
    )


DRAWS = {"window": draw_window, "window_rows": draw_window_rows, "patch": draw_patch}


def check_drawn(family, seed, target, device, most_outputs=math.inf):
    """One random schedule of the first kernel from `seed` on that the family takes."""
    rng, records = random.Random(seed), []
    while not records:
        kernel = kernels_of(DRAWS[family](rng), target)[0]
        offered = [c.schedule for c in schedule.candidates(kernel, target) if math.isfinite(c.estimate)]
        records = [
            one
            for one in offered
            if one.family == family and max(one.knobs.get("rows", 1), 1) * one.knobs["columns"] <= most_outputs
        ]
    record, inputs = rng.choice(records), random_inputs(kernel)
    largest = max(inputs, key=len)
    if largest.dtype.kind == "f":
        largest[rng.choices(range(len(largest)), k=2)] = math.nan, math.inf
    program = schedule.lower(kernel, record, target)
    assert verify(program, target, quick=True).ok, (seed, record.knobs)
    binary = link.assemble(codegen.emit(program, target), device.target)
    with runtime.KernelTimer(device, kernel, inputs) as timer, timer.load(program, binary) as candidate:
        (got,), (wanted,) = candidate.run(), reference.run_kernel(kernel, inputs)
    share = 0 if got.dtype.kind != "f" else 4e-3 if got.dtype == np.float16 else 1e-4
    scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    np.testing.assert_allclose(got, wanted, 0, share * scale, err_msg=f"{seed} {record.knobs}")
