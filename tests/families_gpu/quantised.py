"""Products of bytes, and products with weights that stay quantised.

The scales of the first are powers of two, so that a fused multiply and add changes nothing and answers are exact.
"""

import math

import numpy as np

from compiler import graph, reference, runtime, schedule
from compiler.ir import arith, tensor
from compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from compiler.ops import linalg, nn
from compiler.ops.elementwise import cast
from compiler.ops.quantization import dequantize
from tests.families_gpu import sizes
from tests.families_gpu.kernels import kernel_of, operand
from tests.onnx import models


def rounded(value, dtype):
    return arith.cast(arith.cast(arith.apply("round", arith.clamp(value, *dtype.limits)), INT32), dtype)


def check_rounding(dtype, device):
    """Ties, both limits and the values that are no numbers; one at a time, packed, and widened again."""
    values = np.concatenate([np.arange(-300, 300, 0.25), [math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9, -0.0]])
    x, inputs = operand(values.shape), [values.astype(np.float32)]
    for result in (dtype, FLOAT32):
        y = tensor.compute(x.shape, lambda i, to=result: arith.cast(rounded(x[i], dtype), to), "y")
        kernel = kernel_of(y, device.target)
        by_vector = {one.schedule.knobs["vector"]: one.schedule for one in schedule.candidates(kernel, device.target)}
        for record in by_vector[1], by_vector[4]:
            got = runtime.run_program(schedule.lower(kernel, record, device.target), device.target, inputs, device)
            np.testing.assert_array_equal(got, reference.run_kernel(kernel, inputs))


def requantised(total, depth, dtype=UINT8, residual=False):
    """A few sums pass each limit, and the others spread over the bytes between."""
    bias, other = operand(total.shape[-1:], INT8, name="bias"), operand(total.shape, dtype, name="other")
    scale = 2.0 ** -round(math.log2(128 * depth**0.5))

    def element(*at):
        middle = arith.cast(bias[at[-1]], FLOAT32) * 0.5 + sum(dtype.limits) // 2
        byte = rounded(arith.cast(total[at], FLOAT32) * scale + middle, dtype)
        both = arith.cast(byte, FLOAT32) * 0.75 + arith.cast(other[at], FLOAT32) * 0.5 - 20
        return rounded(both, dtype) if residual else byte

    return tensor.compute(total.shape, element, "y")


def product(m, n, k, left=UINT8, right=INT8, layout="nn", constant=True, batch=()):
    a = operand((*batch, k, m) if layout[0] == "t" else (*batch, m, k), left, name="a")
    b = operand((*batch, n, k) if layout[1] == "t" else (*batch, k, n), right, constant, "b")
    return linalg.matmul(a, b, layout[0] == "t", layout[1] == "t", INT32)


def dense(m, n, k, dtype=UINT8, residual=False):
    return requantised(product(m, n, k, dtype), k, dtype, residual)


def conv(extents, channels, filters, taps, stride=1, dtype=UINT8, groups=1):
    x, w = operand((*extents, channels), dtype), operand((taps, taps, channels // groups, filters), INT8, True, "w")
    total = nn.conv(x, w, [nn.Window(taps, stride, 1, taps // 2, taps // 2)] * 2, groups, True, INT32)
    return requantised(total, taps * taps * channels // groups, dtype)


def pool(dtype):
    return nn.pool("max", operand((2, 9, 14, 16), dtype), [nn.Window(3, 2, 1, 1, 1)] * 2, channels_last=True)


def decoded(m, n, k, codes, dtype, block=None, by_rows=False, zeros=False):
    """`by_rows` stores each column's weights together, as MatMulNBits does."""
    shape, axis = ((n, k), 1) if by_rows else ((k, n), 0)
    counts = [-(-size // block) if dim == axis else size for dim, size in enumerate(shape)] if block else [n]
    zero = operand(counts, codes, True, "zero") if zeros else None
    scale = operand(counts, dtype, True, "scale")
    weights = dequantize(operand(shape, codes, True, "w"), scale, zero, axis if block else 1 - axis, block)
    return linalg.matmul(operand((m, k), dtype), weights, transpose_b=by_rows)


CASES = {
    "byte_residual": ("contract", lambda: dense(70, 48, 80, INT8, residual=True)),
    "byte_depthwise": ("window", lambda: conv((1, 9, 11), 24, 24, 3, groups=24)),
    "byte_pool": ("window", lambda: pool(UINT8)),
    "signed_pool": ("window", lambda: pool(INT8)),
    "nibbles": ("contract", lambda: decoded(70, 50, 128, DType.UINT4, FLOAT32, 32, by_rows=True, zeros=True)),
    "odd_nibbles": ("contract", lambda: decoded(35, 37, 101, DType.INT4, FLOAT16, 7)),
    "widened": ("contract", lambda: linalg.matmul(operand((40, 90)), cast(operand((90, 41), BFLOAT16, True), FLOAT32))),
}
CUDA_CASES = {
    "byte_shallow": ("contract", lambda: dense(20000, 256, 64, residual=True)),
    "byte_deep": ("contract", lambda: dense(300, 400, 1104, INT8, residual=True)),
    "byte_prime": ("contract", lambda: dense(67, 131, 101)),
    "byte_narrow": ("contract", lambda: dense(3000, 24, 24)),
    "byte_sums": ("contract", lambda: product(136, 200, 256, INT8, UINT8, "nt", False, (3,))),
    "byte_transposed": ("contract", lambda: product(144, 80, 208, UINT8, UINT8, "tn", False)),
    "byte_short_lines": ("contract", lambda: conv((5, 19, 23), 64, 64, 3)),
    "byte_long_lines": ("contract", lambda: conv((3, 21, 18), 128, 144, 3, 2, INT8)),
    "byte_gathered": ("contract", lambda: conv((1, 14, 15), 48, 64, 3)),
    "byte_stem": ("patch", lambda: conv((2, 37, 45), 3, 64, 7, 2)),
    "byte_small_stem": ("patch", lambda: conv((1, 30, 33), 6, 42, 3, 1, INT8)),
    "decoded_nibbles": ("contract", lambda: decoded(200, 264, 256, DType.UINT4, FLOAT16, 32, True, True)),
    "decoded_columns": ("contract", lambda: decoded(130, 128, 192, DType.INT4, BFLOAT16, 64)),
    "decoded_bytes": ("contract", lambda: decoded(100, 136, 200, INT8, FLOAT16)),
}

# Models with ranges, whose weights are read in place: the text, the weights' shape and the dimensions.
RANGED = {
    "rows": ("(uint8[b,n,192] x) => (int32[b,n,72] y) { y = MatMulInteger(x, w) }", (192, 72), "b=2..5 n=17..50"),
    "images": (
        "(uint8[b,h,v,64] x) => (int32[b,?,?,48] y) { t = Transpose<perm=[0,3,1,2]>(x)"
        "  c = ConvInteger<pads=[1,1,1,1]>(t, w)  y = Transpose<perm=[0,2,3,1]>(c) }",
        (48, 64, 3, 3),
        "b=2..3 h=17..28 v=17..30",
    ),
    "decoded": (
        "(float16[b,n,192] x) => (float16[b,n,72] y) { d = DequantizeLinear<axis=1>(w, s)  y = MatMul(x, d) }",
        (192, 72),
        "b=2..3 n=129..200",
    ),
}


def check_ranged(name, target, device):
    """The best schedule for each instruction and each way of fetching."""
    text, shape, dims = RANGED[name]
    weights = {"w": np.arange(math.prod(shape)).astype(np.int8).reshape(shape), "s": np.arange(72, dtype=np.float16)}
    workload = models.read(models.model(text, 21, **weights), dim=dims.split()).workloads[-1]
    (kernel,) = [call.kernel for call in graph.build(workload, target).calls if call.kernel.reductions]
    routes = {}
    for one in schedule.candidates(kernel, target):
        if one.schedule.family == "contract":
            routes.setdefault(tuple(map(one.schedule.knobs.get, ("instruction", "repacked", "gathered"))), one.schedule)
    sizes.check(kernel, list(routes.values()), target, device)
