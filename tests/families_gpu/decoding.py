"""The pieces of a decoder's layer, for few rows."""

import numpy as np

from compiler.ir import arith, tensor
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ops import linalg, nn, shape
from compiler.ops.elementwise import cast, elementwise, sigmoid


def given(extents, dtype, name="x"):
    return tensor.placeholder(extents, dtype, name)


def weights(extents, dtype):
    values = np.random.default_rng(len(extents)).standard_normal(extents) / extents[0] ** 0.5
    return tensor.constant(values.astype(dtype.numpy), "w")


def dense(x, width):
    y = linalg.matmul(x, weights((x.shape[-1], width), x.dtype))
    return elementwise(arith.add, y, weights((width,), x.dtype), name="dense")


def norm(x):
    return elementwise(
        arith.mul, cast(nn.standardize(x, [1], 1e-5), x.dtype), weights(x.shape[1:], x.dtype), name="norm"
    )


def residual(rows, width, depth, dtype):
    return elementwise(arith.add, dense(given((rows, depth), dtype), width), given((rows, width), dtype, "r"), name="y")


def gated(rows, width, depth, dtype):
    x = norm(given((rows, depth), dtype))
    return elementwise(lambda a, b: a * sigmoid(a) * b, dense(x, width), dense(x, width), name="y")


def gated_halves(rows, width, depth, dtype):
    """The gate and what it gates come from one product."""
    halves = shape.split(dense(norm(given((rows, depth), dtype)), 2 * width), [width, width], 1)
    return elementwise(lambda a, b: arith.maximum(a, 0) * b, *halves, name="y")


def rotated(x):
    first, second = shape.split(x, [x.shape[-1] // 2] * 2, 3)
    turned = shape.concat([elementwise(lambda v: -v, second, name="negated"), first], 3)
    cos, sin = (weights(x.shape[2:], x.dtype) for _ in range(2))
    return elementwise(lambda a, b, c, s: a * c + b * s, x, turned, cos, sin, name="rotated")


def cached_attention(batch, heads, group, new, cached, size, dtype, masked=False):
    """The result for `new` tokens, and the keys and values with theirs appended."""
    q = rotated(given((batch, heads * group, new, size), dtype, "q"))
    k, v = (given((batch, heads, new, size), dtype, name) for name in "kv")
    k, v = (
        shape.concat([given((batch, heads, cached, size), dtype, name), last], 2)
        for name, last in (("keys", rotated(k)), ("values", v))
    )
    d, j = tensor.axis("d", size), tensor.axis("j", cached + new)
    mask = given((batch, cached + new), dtype, "mask")

    def score(b, h, i, key):
        dot = tensor.reduce("sum", q[b, h, i, d] * k[b, h // group, key, d], [d]) * size**-0.5
        return arith.select(key <= i + cached, dot + mask[b, key] if masked else dot, -np.inf)

    shares = nn.softmax(tensor.compute((*q.shape[:3], j.extent), score, "scores"))
    y = tensor.compute(
        q.shape, lambda b, h, i, c: tensor.reduce("sum", shares[b, h, i, j] * v[b, h // group, j, c], [j]), "y"
    )
    return y, k, v


CASES = {
    "one_row": ("stream", lambda: residual(1, 77, 203, FLOAT32)),
    "norm_first": ("stream", lambda: dense(norm(given((3, 200), FLOAT16)), 90)),
    "gated_norm": ("stream", lambda: gated(11, 44, 328, FLOAT16)),
    "gated_halves": ("stream", lambda: gated_halves(2, 40, 108, FLOAT32)),
    "cached": ("split_attention", lambda: cached_attention(1, 2, 3, 1, 96, 64, FLOAT16)),
    "cached_masked": ("split_attention", lambda: cached_attention(2, 1, 2, 3, 158, 20, FLOAT32, masked=True)),
}
