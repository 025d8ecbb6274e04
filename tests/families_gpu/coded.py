"""Products of few rows with quantised weights, and the layers of a decoder that are made of them."""

from dataclasses import replace

import numpy as np

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.ir import arith, tensor
from compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType
from compiler.ops import linalg
from compiler.ops.elementwise import cast, elementwise, sigmoid
from compiler.ops.quantization import dequantize
from compiler.verify import verify
from tests.families_gpu.decoding import given, norm, weights
from tests.families_gpu.kernels import varied

INT4, UINT4 = DType.INT4, DType.UINT4


def integers(extents, dtype, rng):
    return tensor.constant(rng.integers(*dtype.limits, extents, endpoint=True).astype(dtype.numpy), "codes")


def coded(x, width, codes=UINT4, block=32, zeros="each", scales=None, by_rows=True, seed=0):
    """`block` is None for a scale for each column, and 0 for one in all. `zeros` is "each", "one", "floats" or None."""
    rng, depth = np.random.default_rng(seed), x.shape[-1]
    order = slice(None, None, 1 if by_rows else -1)
    counts = (width, -(-depth // block))[order] if block else (width,) if block is None else ()
    size = np.asarray(1 + rng.random(counts)) / 2**codes.bits / depth**0.5
    scale = tensor.constant(np.asarray(size, (scales or x.dtype).numpy), "scale")
    zero = zeros and integers(counts, codes, rng)
    zero = tensor.constant(np.array(7 - seed % 3, codes.numpy), "zero") if zeros == "one" else zero
    zero = tensor.constant(zero.data.astype(np.float32) / 2, "zero") if zeros == "floats" else zero
    axis = int(by_rows == bool(block))
    w = dequantize(integers((width, depth)[order], codes, rng), scale, zero, axis, block, x.dtype)
    return linalg.matmul(x, w, transpose_b=by_rows)


def gated(rows, width, depth, dtype, **kind):
    x = norm(given((rows, depth), dtype))
    gate, up = (coded(x, width, seed=seed, **kind) for seed in (1, 2))
    return elementwise(lambda a, b: a * sigmoid(a) * b, gate, up, name="y")


def residual(rows, width, depth, dtype, **kind):
    y = coded(given((rows, depth), dtype), width, **kind)
    return elementwise(arith.add, y, given((rows, width), dtype, "r"), name="y")


def cast_and_scaled(x, width):
    """As PyTorch spells it."""
    codes, scale = integers((x.shape[-1], width), INT8, np.random.default_rng(0)), weights((width,), x.dtype)
    return linalg.matmul(x, elementwise(arith.mul, cast(codes, x.dtype), scale, name="w"))


def looked_up(x, width):
    """The codes index a table of floats."""
    codes, table = integers((width, x.shape[-1]), UINT4, np.random.default_rng(0)), weights((16,), x.dtype)
    w = tensor.compute(codes.shape, lambda n, k: table[arith.cast(codes[n, k], DType.INDEX)], "w")
    return linalg.matmul(x, w, transpose_b=True)


def as_shared(kernel):
    """As if the kernels of other sizes read its weights too."""
    return kernel.on({buffer: replace(buffer, shared=True) for buffer in kernel.inputs if buffer.constant})


CASES = {
    "gated": lambda dtype: gated(1, 44, 384, dtype),
    "one_zero": lambda dtype: residual(3, 37, 320, dtype, zeros="one", block=64),
    "signed": lambda dtype: residual(11, 50, 208, dtype, codes=INT4, block=16, by_rows=False),
    "odd_blocks": lambda dtype: residual(2, 43, 101, dtype, block=7),
    "bytes": lambda dtype: coded(norm(given((2, 200), dtype)), 40, UINT8, 32),
    "bytes_by_column": lambda dtype: residual(1, 45, 136, dtype, codes=INT8, block=None, zeros=None, by_rows=False),
    "one_scale": lambda dtype: gated(1, 44, 128, dtype, codes=INT8, block=0, zeros="one"),
    "wide_scales": lambda dtype: residual(1, 40, 256, dtype, codes=INT4, block=128, zeros=None, scales=FLOAT32),
    "float_zeros": lambda dtype: residual(1, 40, 128, dtype, zeros="floats"),
    "cast": lambda dtype: cast_and_scaled(given((4, 144), dtype), 40),
    "table": lambda dtype: looked_up(given((1, 128), dtype), 40),
}
TYPES = (FLOAT16, BFLOAT16, FLOAT32)


def bfloat_weights(dtype):
    return linalg.matmul(given((2, 136), dtype), cast(weights((136, 44), BFLOAT16), dtype))


def check(output, target, device, count, shared=False):
    """Schedules made for `target` must pass its checks, and give the reference's answer when built for `device`."""
    ports = tuple(t for t in tensor.topological([output]) if t.body is None and t.data is None)
    built, rng = graph.build(tensor.Workload("case", ports, (output,), ("y",)), target), np.random.default_rng(0)
    (call,) = built.calls
    kernel = as_shared(call.kernel) if shared else call.kernel
    drawn = {b: rng.standard_normal(b.size).astype(b.dtype.numpy) for b in call.inputs if not b.constant}
    inputs = [{**built.constants, **drawn}[b].ravel() for b in call.inputs]
    wanted = reference.run_kernel(kernel, inputs)[0].astype(np.float64)
    tolerance = max(1e-5, 2.0 ** (1 - output.dtype.fraction_bits)) * abs(wanted).max()
    with runtime.KernelTimer(device, kernel, inputs) as timer:
        for record in varied(kernel, target, "stream", count):
            program = schedule.lower(kernel, record, target)
            checks = {check.name: check.status for check in verify(program, target, quick=True).checks}
            assert "failed" not in checks.values() and checks["bounds"] == "passed", (record.knobs, checks)
            codes = [one for one in program.packings if one.inputs[0].dtype.is_integer]
            assert all(one.outputs[0].bytes <= 1.15 * one.inputs[0].bytes for one in codes)
            with timer.load(program, link.assemble(codegen.emit(program, target), device.target)) as candidate:
                got = candidate.run()[0].astype(np.float64)
            np.testing.assert_allclose(got, wanted, 0, tolerance, err_msg=str(record.knobs))
