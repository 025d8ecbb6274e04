"""Layers of floats whose weights alone are narrow, and the draw that chooses between them and layers of bytes."""

import contextlib
import math
from functools import partial

import ml_dtypes
import numpy as np
import onnx

from tests.property.bounds import SINGLE, Bounds, Windows, product
from tests.property.byte_layers import draw_bytes
from tests.property.graph_draws import Unfit
from tests.property.narrow_draws import BRAIN, HALF, NarrowDrawing

DEPTHS = [16, 32, 40, 64, 64, 96, 128, 128, 131, 192, 256, 256, 320, 512, 576]
COLUMNS = [1, 7, 8, 16, 24, 32, 50, 64, 64, 96, 128, 128, 192, 256, 257]
ROWS, ROW_RANGES = [1, 1, 1, 1, 2, 3, 4, 8, 16, 17, 33, 64, 130], [(1, 4), (1, 20), (1, 40), (10, 140)]
INTEGERS = [np.dtype(kind) for kind in (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)]


def _kind(g):
    return onnx.helper.np_dtype_to_tensor_dtype(g.dtype)


def _scales(g, shape, levels, depth):
    signs = g.numbers.choice([-1, 1], shape) if g.chance(0.3) else 1
    return g.constant(g.numbers.uniform(0.5, 1.5, shape) * signs * 3 / levels / math.sqrt(depth))


def _decoded(g, codes, scales, zeros):
    """A family may scale the codes and their zero point apart, and then each rounds by its own size."""
    sizes = (np.abs(codes) + np.abs(zeros)) * np.abs(scales)
    exact = (codes - zeros) * scales
    return Bounds(exact, 3 * g.rounding * np.abs(exact) + 4 * SINGLE * sizes)


def _packed(g, codes, bits):
    """Rows of bytes, the first number in the lowest bits."""
    each = 8 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).reshape(len(codes), -1, each)
    return (padded << np.arange(each) * bits).sum(-1)


def _in_blocks(g, count, depth, float_zeros=True):
    """Weights as MatMulNBits takes them: their operands, their attributes and their values, a row for each column."""
    bits, block = g.rng.choice([4] * 6 + [8, 8, 2]), g.rng.choice([16, 32, 32, 32, 64, 128, 256])
    blocks, levels = -(-depth // block), 1 << bits
    codes, scales = g.numbers.integers(0, levels, (count, blocks * block)), _scales(g, (count, blocks), levels, depth)
    zeros, given = np.full((count, blocks), levels // 2), None
    if g.chance(0.4):
        zeros = g.numbers.integers(0, levels, zeros.shape)
        given = g.constant(_packed(g, zeros, bits), np.uint8)
    elif float_zeros and bits == 4 and g.chance(0.2):
        given = g.constant(g.numbers.uniform(5, 10, zeros.shape))
        zeros = given.bounds[0].mid
    values = _decoded(g, codes, scales.bounds[0].mid.repeat(block, 1), zeros.repeat(block, 1))
    stored = g.constant(_packed(g, codes, bits).reshape(count, blocks, -1), np.uint8)
    return [stored, scales, given], {"bits": bits, "block_size": block}, values.moved(lambda a: a[:, :depth])


def _stored(g, shape, summed, depth):
    """A tensor of floats, from narrow floats or from integers with scales for the whole, for channels or for blocks."""
    if g.chance(0.2) and (narrow := g.rng.choice([HALF, BRAIN])) != g.dtype:
        w = g.constant(g.numbers.standard_normal(shape) / math.sqrt(depth), narrow)
        return g.node("Cast", [w], lambda v: v, to=_kind(g))
    dtype, kept = g.rng.choice(INTEGERS), int(summed == 0)
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    block, axis = g.rng.choice([2, 7, 16, 32, 32, 32, 48, 64, 128]), summed if g.chance(0.9) else kept
    each, attributes, spread = g.rng.choice(
        [([], {}, lambda a: a)]
        + [([shape[kept]], {"axis": kept}, lambda a: a.reshape(-1, *[1] * (len(shape) - 1 - kept)))] * 2
        + [
            (
                [-(-n // block) if a == axis else n for a, n in enumerate(shape)],
                {"axis": axis, "block_size": block},
                lambda a: a.take(np.arange(shape[axis]) // block, axis),
            )
        ]
        * 4
    )
    w, scales = g.constant(g.integers(shape, dtype), dtype), _scales(g, each, high - low, depth)
    has_zeros = low == 0 or g.chance(0.3)
    zeros = g.constant((low + high + 1) // 2 + g.numbers.integers(-7, 8, each), dtype) if has_zeros else None

    def function(codes, steps, points=None):
        return _decoded(g, codes.mid, spread(steps.mid), spread(points.mid) if points else 0)

    return g.node("DequantizeLinear", [w, scales, zeros], function, roundings=0, **attributes)


def _product(g, function, x, w, terms):
    return product(function, x.rounded(g.rounding), w, terms, is_noise=True)


def _with_rows(g, x, operands, attributes, values, bias=None):
    def function(rows, *others):
        sums = _product(g, lambda a, b: a @ b.T, rows, values, x.shape[-1]).rounded(g.rounding)
        return sums + others[-1].rounded(g.rounding) if bias else sums

    count, depth = values.mid.shape
    return g.node(
        "ms.MatMulNBits", [x, *operands, *[None, bias] * bool(bias)], function, K=depth, N=count, **attributes
    )


def dense(g, x, count=None):
    depth, count = x.shape[-1], count or g.rng.choice(COLUMNS)
    bias = g.constant(g.numbers.standard_normal(count)) if g.chance(0.3) else None
    if g.chance(g.n_bits):
        return _with_rows(g, x, *_in_blocks(g, count, depth), bias)
    if g.chance(0.3):
        w = g.node("Transpose", [_stored(g, [count, depth], 1, depth)], lambda v: v.moved(np.transpose), roundings=0)
    else:
        w = _stored(g, [depth, count], 0, depth)
    y = g.node("MatMul", [x, w], lambda a, b: _product(g, np.matmul, a, b, depth))
    return g.node("Add", [y, bias], lambda a, b: a + b.rounded(g.rounding)) if bias else y


def _normed(g, x):
    def function(v, gain):
        squares = (v * v).moved(lambda a: a.mean(-1, keepdims=True))
        inverse = squares.rising(lambda a: -1 / np.sqrt(np.maximum(a, 0) + 1e-5)) * Bounds.exact(-1)
        return (v * inverse * gain).rounded(2e-6)

    gain = g.constant(g.numbers.uniform(0.5, 1.5, x.shape[-1]))
    return g.node("SimplifiedLayerNormalization", [x, gain], function, roundings=3, axis=-1, epsilon=1e-5)


def gated(g, x):
    source, count = _normed(g, x) if g.chance(0.6) else x, g.rng.choice(DEPTHS)
    gate, up = dense(g, source, count), dense(g, source, count)
    share = g.node("Sigmoid", [gate], lambda v: v.rising(lambda a: 0.5 + np.tanh(a / 2) / 2) + Bounds(0, 1e-6))
    return g.node("Mul", [g.node("Mul", [gate, share], Bounds.__mul__), up], Bounds.__mul__)


def siblings(g, x):
    source = _normed(g, x) if g.chance(0.6) else x
    others = [g.usable(dense(g, source)) for _ in range(g.rng.randint(1, 2))]
    g.outputs += others
    return dense(g, source)


def residual(g, x):
    return g.node("Add", [x, dense(g, x, x.shape[-1])], Bounds.__add__)


def _embedded(g, dims):
    """Rows of a table, and a function that multiplies by that same table."""
    count, depth = g.rng.choice([9, 64, 100, 257]), g.rng.choice(DEPTHS)
    ids = g.input(dims, np.int64, lambda shape: g.numbers.integers(-count, count, shape))

    def rows(table, at):
        return table.moved(lambda a: a[at.mid.astype(int)])

    if g.chance(g.n_bits):
        depth = 256
        (stored, *rest), attributes, values = _in_blocks(g, count, depth, float_zeros=False)
        shape = g.constant([count, -1], np.int64)
        flat = g.node("Reshape", [stored, shape], lambda v, _: v.moved(lambda a: a.reshape(count, -1)), np.uint8)
        x = g.node("ms.GatherBlockQuantized", [flat, ids, *rest], lambda _, at, *__: rows(values, at), **attributes)
        return x, lambda y: _with_rows(g, y, [stored, *rest], attributes, values)
    table = _stored(g, [count, depth], 1, 1)
    x = g.node("Gather", [table, ids], rows)
    stored, *rest = table.operands
    if stored.dtype.kind in "iu" and not rest[0].shape:
        g.spelt(x, "DequantizeLinear", [picked := g.node("Gather", [stored, ids], rows, stored.dtype), *rest])
        g.values.insert(g.values.index(x), g.values.pop(g.values.index(picked)))

    def head(y):
        w = g.node("Transpose", [table], lambda v: v.moved(np.transpose), roundings=0)
        return g.node("MatMul", [y, w], lambda a, b: _product(g, np.matmul, a, b, depth))

    return x, head


def _convolution(g):
    channels, size = g.rng.choice([3, 8, 32, 64]), g.rng.choice([1, 3, 3])
    groups, windows = (
        g.rng.choice([1, 1, 1, channels]),
        Windows([size] * 2, [g.rng.choice([1, 2])] * 2, [1, 1], [1] * 4),
    )
    dims = [g.dimension([1, 2], [(1, 3)]), channels, g.rng.choice([5, 8, 14]), g.rng.choice([7, 16])]
    x, terms = g.input(dims, g.dtype, g.numbers.standard_normal), channels // groups * size * size
    w = _stored(g, [channels * g.rng.choice([1, 2]), channels // groups, size, size], 1, terms)

    def function(a, b):
        """Winograd's method may take it, and errs by the size of a whole tile."""
        sums = _product(g, partial(windows.conv, groups), a, b, terms)
        return sums + Bounds(0, 1e-5 * np.abs(sums.mid).max())

    g.outputs.append(g.usable(g.node("Conv", [x, w], function, group=groups, **vars(windows))))


def draw_weight_only(g):
    g.dtype = g.rng.choice([g.dtype] * 3 + [HALF] * 2 + [BRAIN])
    g.precision = g.rng.choice([None] * 4 + ["fp16", "bf16"]) if g.dtype == np.float32 else None
    g.n_bits, head = g.rng.choice([0, 0.5, 1, 1]), None
    if g.chance(0.1):
        return _convolution(g)
    dims = [*[g.rng.choice([1, 1, 2])] * g.rng.randrange(2), g.dimension(ROWS, ROW_RANGES)]
    if g.chance(0.25):
        x, head = _embedded(g, dims)
    else:
        x = g.input([*dims, g.rng.choice(DEPTHS)], g.dtype, g.numbers.standard_normal)
    layers = [residual] if head else [dense, dense, gated, siblings, residual]
    y = g.usable(g.rng.choice(layers)(g, x))
    with contextlib.suppress(Unfit):
        if head or g.chance(0.5):
            y = g.usable(head(y) if head and g.chance(0.7) else g.rng.choice(layers)(g, y))
    return g.outputs.append(y)


def draw_narrow(seed):
    for attempt in range(100):
        g = NarrowDrawing(seed * 100 + attempt)
        with contextlib.suppress(Unfit):
            (draw_weight_only if seed % 3 == 2 else draw_bytes)(g)
            g.finish()
            return g
    raise Unfit
