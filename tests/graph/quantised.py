"""Small quantised networks, with scales that fit their values, and a comparison that allows for ties."""

from functools import cache

import numpy as np

from compiler import reference
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.tensor import Workload, constant, placeholder, topological
from compiler.ops import linalg, nn, shape
from compiler.ops.elementwise import cast, elementwise, relu, sigmoid
from compiler.ops.quantization import centred, dequantize, quantize
from compiler.ops.reduce import mean


class Network:
    def __init__(self, dtype=UINT8):
        self.dtype, self.given, self.chosen, self.rng = dtype, {}, {}, np.random.default_rng(0)

    def integers(self, size, dtype):
        return self.rng.integers(dtype.limits[0], dtype.limits[1] + 1, size).astype(dtype.numpy)

    def input(self, *size, dtype=FLOAT32):
        x = placeholder(size, dtype, f"x{len(self.given)}")
        self.given[x] = self.rng.standard_normal(size, np.float32) if dtype.is_float else self.integers(size, dtype)
        return x

    def number(self, value, dtype=FLOAT32):
        return constant(np.asarray(value).astype(dtype.numpy), "number")

    def parameters(self, x):
        (values,) = reference.evaluate([x], self.given)
        low, high = min(values.min(), 0), 0.9 * values.max()
        scale = (high - low) / 255
        return self.number(scale), self.number(round(-low / scale) + self.dtype.limits[0], self.dtype)

    def rounded(self, x, like=None):
        scale, zero = self.chosen[like] if like else self.parameters(x)
        y = dequantize(quantize(x, scale, zero), scale, zero)
        self.chosen[y] = scale, zero
        return y

    def weights(self, *size, axis=0, dtype=INT8, block=None, zeros=False, scales=FLOAT32):
        count = [size[axis]] if not block else [-(-n // block) if dim == axis else n for dim, n in enumerate(size)]
        scale = self.number((1 + self.rng.random(count)) / 200, scales)
        zero = constant(self.integers(count, dtype), "zero") if zeros else None
        zero = zero or (None if dtype.is_signed else self.number(sum(dtype.limits) // 2 + 1, dtype))
        return dequantize(constant(self.integers(size, dtype), "w"), scale, zero, axis, block)

    def conv(self, x, filters, size=3, step=1, pad=1, gap=1, groups=1, **kind):
        w = self.weights(filters, x.shape[1] // groups, size, size, **kind)
        y = nn.conv(x, w, [nn.Window(size, step, gap, pad, pad)] * 2, groups)
        return elementwise(arith.add, y, self.number(self.rng.standard_normal((filters, 1, 1))), name="biased")

    def image(self, channels, side=9):
        return self.rounded(self.input(1, channels, side, side + 2))


def mapped(function, *operands):
    return elementwise(function, *operands, name="mapped")


def residual(net):
    x = net.rounded(mapped(relu, net.conv(net.image(3), 16, 7, 2, 3)))
    x = net.rounded(nn.pool("max", x, [nn.Window(3, 1, 1, 1, 1)] * 2), like=x)
    inner = net.rounded(mapped(lambda v: arith.clamp(v, 0, 6), net.conv(x, 24)))
    branches = net.rounded(net.conv(inner, 40, 1, pad=0)), net.rounded(net.conv(x, 40, 1, pad=0))
    return net.rounded(mapped(lambda a, b: relu(a + b), *branches))


def pooled(net):
    x = net.rounded(nn.pool("avg", net.rounded(net.conv(net.image(8), 16)), [nn.Window(3, 2, 1, 1, 1)] * 2))
    x = net.rounded(mean(x, (2, 3), True))
    return linalg.matmul(net.rounded(shape.reshape(x, (1, 16)), like=x), net.weights(70, 16), transpose_b=True)


def gated(net):
    x = net.rounded(net.conv(net.image(8), 24, gap=2, pad=3))
    return net.rounded(shape.reshape(mapped(arith.mul, x, net.rounded(mapped(sigmoid, x))), (24, 11 * 13)))


def integer(net, left, right):
    a, b = net.input(2, 9, 70, dtype=left), net.input(2, 70, 19, dtype=right)
    return linalg.matmul(centred(a, net.input(9, dtype=left), 1), centred(b, net.input(dtype=right)), dtype=INT32)


INTEGER = {
    "residual": residual,
    "pooled": pooled,
    "gated": gated,
    "padded": lambda net: net.rounded(net.conv(net.image(40), 35)),
    "strided": lambda net: net.conv(net.image(36, 14), 20, 5, 2, 2),
    "depthwise": lambda net: net.rounded(net.conv(net.rounded(net.conv(net.image(4), 44)), 44, step=2, groups=44)),
    "grouped": lambda net: net.rounded(net.conv(net.image(24), 18, groups=2)),
    "unsigned weights": lambda net: net.conv(net.image(16), 20, dtype=UINT8),
    "weights' zero points": lambda net: net.conv(net.image(16), 20, dtype=UINT8, zeros=True),
    "depthwise zero points": lambda net: net.conv(net.image(16), 16, groups=16, zeros=True),
    "transposed": lambda net: nn.conv_transpose(
        net.image(16), net.weights(16, 9, 3, 3, axis=1), [nn.Window(3, 2, 1, 1)] * 2
    ),
    "dense": lambda net: linalg.matmul(net.rounded(net.input(13, 131)), net.weights(131, 50, axis=1)),
    "one row": lambda net: linalg.matmul(net.rounded(net.input(1, 96)), net.weights(96, 130, axis=1)),
    "activations": lambda net: net.rounded(
        linalg.matmul(*[net.rounded(net.input(3, 21, 32)) for _ in "ab"], transpose_b=True)
    ),
    "integers": lambda net: integer(net, net.dtype, UINT8),
}


def decoded(rows, depth, columns, axis=0, **kind):
    def build(net):
        w = net.weights(*[depth, columns][:: 1 - 2 * axis], axis=axis if kind.get("block") else 1 - axis, **kind)
        return linalg.matmul(net.input(rows, depth), cast(w, FLOAT32), transpose_b=bool(axis))

    return build


DECODED = {
    "4 bits, one row": decoded(1, 256, 72, dtype=DType.INT4, block=32),
    "4 bits, by rows": decoded(3, 128, 50, 1, dtype=DType.UINT4, block=16),
    "4 bits, zero points": decoded(5, 192, 33, 1, dtype=DType.UINT4, block=64, zeros=True),
    "4 bits, many rows": decoded(70, 128, 50, 1, dtype=DType.UINT4, block=32, zeros=True, scales=DType.FLOAT16),
    "4 bits, odd blocks": decoded(2, 101, 37, dtype=DType.INT4, block=7, zeros=True),
    "4 bits, short last block": decoded(2, 200, 40, 1, dtype=DType.UINT4, block=32),
    "4 bits, by channel": decoded(1, 75, 64, dtype=DType.INT4),
    "8 bits, by channel": decoded(4, 130, 45),
    "8 bits, in blocks": decoded(40, 128, 48, 1, dtype=UINT8, block=32, zeros=True),
    "8-bit filters": lambda net: net.conv(net.input(1, 16, 12, 12), 24),
    "bfloat16": lambda net: linalg.matmul(
        net.input(3, 90), cast(net.number(net.rng.standard_normal((90, 41)), DType.BFLOAT16), FLOAT32)
    ),
}


@cache
def case(name, dtype=UINT8):
    """The workload, its inputs and its answer."""
    net = Network(dtype)
    y = (INTEGER | DECODED)[name](net)
    inputs = tuple(t for t in topological([y]) if t in net.given)
    return Workload(name, inputs, (y,), ("y",)), [net.given[x] for x in inputs], reference.evaluate([y], net.given)[0]


def assert_same(got, want):
    """A tie may round either way, which moves a few elements by a step or two."""
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got.reshape(want.shape), want)
        return
    errors = abs(got.reshape(want.shape) - want) / abs(want).max()
    assert errors.max() < 0.02 and (errors > 1e-5).mean() < 0.005
