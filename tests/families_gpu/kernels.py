"""Small kernels that reach each path of the GPU families, and a check of their schedules on a device."""

import math
import random

import numpy as np

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.ir import arith, arrays, tensor
from compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from compiler.ops import linalg, nn, reduce, shape
from compiler.verify import verify


def operand(extents, dtype=FLOAT32, constant=False, name="x"):
    return (
        tensor.constant(np.ones(extents, dtype.numpy), name) if constant else tensor.placeholder(extents, dtype, name)
    )


def matmul(m, n, k, dtype=FLOAT32, *, batch=(), layout="nn", constant=False, out=None):
    a = operand((*batch, k, m) if layout[0] == "t" else (*batch, m, k), dtype, name="a")
    b = operand((*batch, n, k) if layout[1] == "t" else (*batch, k, n), dtype, constant, "b")
    return linalg.matmul(a, b, layout[0] == "t", layout[1] == "t", out)


def with_bias(y):
    bias = operand(y.shape[-1:], y.dtype, name="bias")
    return tensor.compute(y.shape, lambda *at: arith.maximum(y[at] + bias[at[-1]], 0), "y")


def conv(size, channels, filters, taps, stride=1, dtype=FLOAT32, *, last=False, constant=False, groups=1):
    x = operand((1, size, size, channels) if last else (1, channels, size, size), dtype)
    depth = channels // groups
    w = operand((taps, taps, depth, filters) if last else (filters, depth, taps, taps), dtype, constant, "w")
    return nn.conv(x, w, [nn.Window(taps, stride, 1, taps // 2, taps // 2)] * 2, groups, last)


def windowed(extents, channels, filters, windows, dtype=FLOAT16, *, last=True, groups=1):
    """A convolution with constant filters. `extents` start with the batch, and `windows` are a Window's fields."""
    batch, *spatial = extents
    taps, depth = [window[0] for window in windows], channels // groups
    x = operand((batch, *spatial, channels) if last else (batch, channels, *spatial), dtype)
    w = operand((*taps, depth, filters) if last else (filters, depth, *taps), dtype, True, "w")
    return nn.conv(x, w, [nn.Window(*window) for window in windows], groups, last)


def with_prologue(dtype):
    """exp(0) is 1, so a tail that is zeroed before the prologue gives a wrong sum."""
    a, b, k = operand((45, 52), dtype, name="a"), operand((52, 70), dtype, name="b"), tensor.axis("k", 52)

    def element(i, j):
        return tensor.reduce("sum", arith.apply("exp", a[i, k]) * arith.apply("abs", b[k, j]), [k])

    return tensor.compute((45, 70), element, "y")


def joined(half):
    """Operands that are slices of one tensor, and an epilogue whose loads are each safe only in one arm."""
    both, k = operand((150, 400), half), tensor.axis("k", 192)
    left, right = operand((64,), half, name="left"), operand((80,), half, name="right")
    total = tensor.compute((150, 144), lambda i, j: tensor.reduce("sum", both[i, k + 8] * both[j, k + 208], [k]), "t")
    return tensor.compute((150, 144), lambda i, j: total[i, j] + arith.select(j < 64, left[j], right[j - 64]), "y")


def depthwise(extents, channels, windows, dtype=FLOAT16, last=True):
    return windowed(extents, channels, channels, windows, dtype, last=last, groups=channels)


def normalised(y):
    """A layer norm over the last axis, and a residual."""
    scale, other = operand(y.shape[-1:], y.dtype, True, "scale"), operand(y.shape, y.dtype, name="other")
    wide = nn.standardize(y, [len(y.shape) - 1], 1e-5)
    return tensor.compute(y.shape, lambda *at: arith.cast(wide[at], y.dtype) * scale[at[-1]] + other[at], "normal")


def stacked(rows, depth, hidden, width, leaves=False, shortcut=0, half=FLOAT16):
    """Two dense layers with residuals. The first's may be a `shortcut` of that depth, and its result an output."""

    def dense(x, count, name):
        return with_bias(linalg.matmul(x, operand((x.shape[1], count), half, True, f"{name}_weight")))

    def layer(x, other, name):
        y = dense(x, other.shape[1], name)
        return tensor.compute(y.shape, lambda i, j: y[i, j] * 0.125 + other[i, j], name)

    other = operand((rows, shortcut or hidden), half, name="other")
    first = layer(operand((rows, depth), half), dense(other, hidden, "shortcut") if shortcut else other, "first")
    return (layer(first, operand((rows, width), half, name="last"), "second"), first)[: 1 + leaves]


def last_positive(rows, length):
    """A reduction that is associative but not commutative."""
    x, k = operand((rows, length)), tensor.axis("k", length)
    left, right = (tensor.Var(name, dtype=FLOAT32) for name in ("left", "right"))
    last = tensor.Reducer("last", (left,), (right,), (arith.select(right > 0, right, left),), (arith.lift(0.0),), False)
    return tensor.compute((rows,), lambda i: tensor.reduce_with(last, [x[i, k]], [k])[0], "y")


CASES = {
    "transpose": ("map", lambda: shape.transpose(operand((48, 40)))),
    "depthwise": ("map", lambda: conv(9, 8, 8, 3, last=True, groups=8)),
    "strided": ("window", lambda: depthwise((1, 15, 22), 6, [(3, 2, 1, 0, 1), (3, 1, 2, 2, 2)], FLOAT32, last=False)),
    "pool": (
        "window",
        lambda: nn.pool(
            "max", operand((2, 9, 14, 8), FLOAT16), [nn.Window(3, 2, 1, 1, 1)] * 2, True, channels_last=True
        ),
    ),
    "window_norm": ("window_rows", lambda: normalised(depthwise((2, 3, 7), 24, [(2, 1, 1, 1, 0), (3, 1, 1, 1, 1)]))),
    "long_sum": ("reduce", lambda: reduce.reduce("sum", operand((3, 5004)), [1])),
    "column_max": ("reduce", lambda: reduce.reduce("max", operand((301, 37), FLOAT16), [0])),
    "ordered": ("reduce", lambda: last_positive(9, 1500)),
    "softmax": ("row", lambda: nn.softmax(operand((13, 332)))),
    "layer_norm": ("row", lambda: nn.standardize(operand((5, 776), FLOAT16), [1], 1e-5)),
    "aligned": ("contract", lambda: with_bias(matmul(128, 128, 96))),
    "prime": ("contract", lambda: matmul(67, 131, 101)),
    "batched": ("contract", lambda: matmul(40, 36, 64, batch=(3,), layout="nt")),
    "prologue": ("contract", lambda: with_prologue(FLOAT32)),
    "nchw": ("contract", lambda: conv(13, 8, 24, 3, 2)),
    "nhwc": ("contract", lambda: with_bias(conv(10, 16, 40, 3, last=True, constant=True))),
    "bytes": ("contract", lambda: matmul(33, 48, 80, DType.INT8, layout="tn", out=INT32)),
    "doubles": ("contract", lambda: matmul(34, 50, 70, FLOAT64, layout="tt")),
    "half_prime": ("contract", lambda: matmul(67, 131, 101, FLOAT16)),
}
# Hopper's copy engine walks over these images.
WALKED = {
    "padded": lambda: with_bias(windowed((3, 19, 23), 64, 72, [(3, 1, 1, 1, 1)] * 2)),
    "uneven": lambda: windowed((2, 21, 18), 128, 64, [(3, 2, 1, 0, 1), (2, 1, 3, 2, 0)]),
    "skipping": lambda: windowed((2, 27, 26), 72, 64, [(1, 2)] * 2),
    "patches": lambda: windowed((2, 20, 22), 96, 64, [(2, 2)] * 2),
    "line": lambda: windowed((1, 701), 128, 64, [(3, 2, 1, 1, 1)]),
    "volume": lambda: windowed((2, 7, 9, 10), 64, 64, [(3, 1, 1, 1, 1), (2, 2), (3, 1, 1, 1, 1)]),
}


def halves(half):
    return {
        "nn": ("contract", lambda: with_bias(matmul(200, 264, 328, half))),
        "nt": ("contract", lambda: matmul(136, 200, 256, half, batch=(3,), layout="nt", out=FLOAT32)),
        "tn": ("contract", lambda: matmul(264, 128, 200, half, layout="tn")),
        "short": ("contract", lambda: matmul(4, 96, 520, half, constant=True)),
        "tall": ("contract", lambda: matmul(20000, 192, 136, half, constant=True)),
        "joined": ("contract", lambda: joined(half)),
        "nchw": ("contract", lambda: conv(20, 3, 40, 7, 2, half)),
        "nhwc": ("contract", lambda: with_bias(conv(14, 64, 72, 3, 1, half, last=True, constant=True))),
        "stem": ("patch", lambda: with_bias(windowed((2, 37, 45), 3, 64, [(7, 2, 1, 3, 3)] * 2, half, last=True))),
        "patches": ("patch", lambda: windowed((2, 36, 44), 3, 42, [(4, 4)] * 2, half, last=False)),
        "audio": ("patch", lambda: windowed((2, 301), 10, 96, [(3, 1, 1, 1, 1)], half, last=False)),
        "stacked": ("stacked", lambda: stacked(4500, 72, 200, 88, half=half)),
        "stacked_tall": ("stacked", lambda: stacked(30000, 64, 320, 32, leaves=True, half=half)),
        "stacked_shortcut": ("stacked", lambda: stacked(9000, 64, 256, 64, leaves=True, shortcut=40, half=half)),
    }


# These differ from the cases above only where there are tensor cores, or only in size.
CUDA_CASES = {
    "repacked": ("contract", lambda: matmul(261, 257, 131)),
    **{f"half_{name}": case for name, case in halves(FLOAT16).items()},
    **{f"bfloat_{name}": case for name, case in halves(BFLOAT16).items()},
    **{f"walked_{name}": ("contract", make) for name, make in WALKED.items()},
}


def kernels_of(output, target):
    outputs = output if isinstance(output, tuple) else (output,)
    inputs = [t for t in tensor.topological(outputs) if t.body is None and t.data is None]
    workload = tensor.Workload("case", tuple(inputs), outputs, tuple("yzw")[: len(outputs)])
    return [call.kernel for call in graph.build(workload, target).calls]


def kernel_of(output, target):
    (kernel,) = kernels_of(output, target)
    return kernel


def varied(kernel, target, family, count):
    """The family's favourite, then schedules that each bring the most knob values not seen so far."""
    fitting = [c.schedule for c in schedule.candidates(kernel, target) if math.isfinite(c.estimate)]
    first, *rest = [record for record in fitting if record.family == family]
    random.Random(kernel.hash).shuffle(rest)
    chosen, seen = [first], set(first.knobs.items())
    while rest and len(chosen) < count:
        chosen.append(max(rest, key=lambda record: len(record.knobs.items() - seen)))
        rest.remove(chosen[-1])
        seen.update(chosen[-1].knobs.items())
    return chosen


def random_inputs(kernel):
    rng = np.random.default_rng(0)

    def values(buffer):
        if buffer.dtype.is_integer and buffer.dtype.bits <= 8:
            return rng.integers(*buffer.dtype.limits, buffer.size, endpoint=True)
        return rng.standard_normal(buffer.size) * (1 if buffer.dtype.is_float else 20)

    return [values(buffer).astype(buffer.dtype.numpy) for buffer in kernel.inputs]


def check(kernel, records, target, device):
    """Schedules made for `target` must pass its checks, and give the reference's answer when built for `device`."""
    inputs = random_inputs(kernel)
    expected = reference.run_kernel(kernel, inputs)
    with runtime.KernelTimer(device, kernel, inputs) as timer:
        for record in records:
            program = schedule.lower(kernel, record, target)
            checks = {check.name: check.status for check in verify(program, target, quick=True).checks}
            assert "failed" not in checks.values() and checks["bounds"] == "passed", (record.knobs, checks)
            with timer.load(program, link.assemble(codegen.emit(program, target), device.target)) as candidate:
                outputs = candidate.run()
            for got, wanted in zip(outputs, expected):
                rounded = 2e-3 if got.dtype == np.float16 or target.precision == "tf32" else 1e-5
                tolerance = (1.6e-2 if got.dtype == BFLOAT16.numpy else rounded) * arrays.is_float(got)
                got, wanted = got.astype(float), wanted.astype(float)
                scale = float(np.abs(wanted).max())
                np.testing.assert_allclose(got, wanted, 0, tolerance * scale, err_msg=str(record.knobs))
