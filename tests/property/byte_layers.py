"""Layers with bytes between them, spelt as QDQ or with QLinear operators, and dynamically quantised products."""

import contextlib
import math
from functools import partial

import ml_dtypes
import numpy as np

from tests.property.bounds import SINGLE, Bounds, Windows, joined, product
from tests.property.graph_draws import Unfit

U8, I8, F32 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.float32)
CHANNELS = [1, 3, 4, 7, 8, 16, 16, 24, 32, 33, 48, 64, 64, 96, 128]
WIDTHS = [1, 5, 8, 16, 30, 32, 64, 64, 67, 96, 128, 128, 192, 256, 260, 512]
MINUS = Bounds.exact(-1)


def _limits(dtype):
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def _along(axis, rank):
    return lambda vector: vector.reshape(-1, *[1] * (rank - 1 - axis)) if vector.ndim else vector


def _centred(x, zero, axis=1):
    return x + zero.moved(_along(axis, x.mid.ndim)) * MINUS if zero else x


def _plain(g, x, axis=1):
    def function(values, scale, zero=None):
        return _centred(values, zero, axis) * scale.moved(_along(axis, values.mid.ndim))

    if x.real is None or g.chance(0.3):
        x.real = g.node("DequantizeLinear", [x, x.scale, x.zero], function, **({"axis": axis} if x.scale.shape else {}))
    return x.real


def dequantized(g, x, axis=1):
    return _disturbed(g, _plain(g, x, axis))


def _disturbed(g, x):
    """In some draws, with an operator that the passes must either account for or stop at."""
    if not g.chance(g.oddities) or not x.shape:
        return x
    axis, rank = g.rng.randrange(len(x.shape)), len(x.shape)
    each = [x.shape[axis]] if x.shape[axis] and g.chance(0.6) else []
    size = max(np.abs(bounds.mid).max() for bounds in x.bounds) + 1e-3
    numbers = g.numbers.uniform(0.5, 1.5, each) * g.rng.choice([1, 1, -1, g.numbers.choice([-1, 1], each)])
    factor, shift = (g.constant(_along(axis, rank)(np.asarray(numbers * by))) for by in (1, size / 4))
    match g.rng.randrange(9):
        case 0 | 1:
            y = g.node("Mul", g.rng.sample([x, factor], 2), Bounds.__mul__)
        case 2:
            y = g.node("Div", [x, factor], lambda a, b: a * Bounds.exact(1 / b.mid))
        case 3:
            y = g.node("Sub", g.rng.sample([x, shift], 2), lambda a, b: a + b * MINUS)
        case 4:
            op, function = g.rng.choice([("Max", np.maximum), ("Min", np.minimum)])
            y = g.node(op, [x, shift], lambda a, b: a.rising(lambda one: function(one, b.mid)))
        case 5:
            ends = [g.constant([number], np.int64) for number in (-1, -(2**40), axis, -1)]
            y = g.node("Slice", [x, *ends], lambda a, *_: a.moved(partial(np.flip, axis=axis)))
        case 6 if rank > 2 and x.shape[1]:
            vectors = [g.constant(g.numbers.uniform(low, 1.5, x.shape[1])) for low in (-1.5, -1.5, -1.5, 0.5)]

            def normalised(a, *given):
                gain, bias, mean, variance = (_along(1, rank)(one.mid) for one in given)
                scaled = gain / np.sqrt(variance + 1e-5)
                room = Bounds(bias - mean * scaled, 4 * g.rounding * (np.abs(bias) + np.abs(mean * scaled)))
                return (a * Bounds.exact(scaled)).rounded(4 * g.rounding) + room

            y = g.node("BatchNormalization", [x, *vectors], normalised)
        case _:  # quantised again, along any axis
            scale, dtype = g.constant(numbers * size / 100), g.rng.choice([U8, I8])
            zero = g.constant(g.numbers.integers(-9, 9, each) + 128 * (dtype == U8), dtype) if g.chance(0.8) else None
            y = _rounded(g, x, scale, zero, axis)
            y = _plain(g, y, axis)
    return _disturbed(g, y)


def _rounded(g, x, scale, zero, axis=1):
    dtype, spread = zero.dtype if zero else U8, _along(axis, len(x.shape))

    def function(values, step, point=None):
        ratio = values.rounded(0 if g.rounding == SINGLE else 2 * g.rounding)
        return ratio.quantised(step.moved(spread), spread(point.mid) if point else 0, _limits(dtype))

    y = g.node("QuantizeLinear", [x, scale, zero], function, dtype, **({"axis": axis} if scale.shape else {}))
    y.scale, y.zero = scale, zero
    return y


def quantized(g, x, like=None, dtype=None):
    """With the scale of `like`, or else with the one of several that leaves the fewest ties. Some values saturate."""
    x = _disturbed(g, x)
    dtype = like.dtype if like else dtype or (g.bytes if g.chance(0.93) else g.rng.choice([U8, I8, np.dtype("int16")]))
    (low, high), values = _limits(dtype), np.concatenate([bounds.mid.ravel() for bounds in x.bounds])
    if like:
        scale, zero = like.scale, like.zero
    else:
        least, most = min(values.min(), 0), max(values.max(), 1e-3)
        point = round(low - least / (most - least) * (high - low))
        point = g.rng.choice([point, point, point, (low + high + 1) // 2, g.rng.randint(low, high - 40)])
        point = min(point, high - 1)
        step = max(most / (high - point), -least / max(point - low, 20)) * g.rng.choice([1, 1, 0.7])
        steps = F32.type(step * g.numbers.uniform(0.95, 1.05, 12))

        def ties(step):
            return sum(one.quantised(Bounds.exact(step), point, (low, high)).radius.sum() for one in x.bounds)

        scale, zero = g.constant(min(steps, key=ties)), g.constant(point, dtype)
    return g.usable(_rounded(g, x, scale, zero))


def _weights(g, shape, axis, terms):
    dtype = g.rng.choice([I8] * 6 + [U8] * 3 + [np.dtype(ml_dtypes.int4)])
    (low, high), each = _limits(dtype), [shape[axis]] if g.chance(0.6) else []
    w = g.constant(g.integers(shape, dtype), dtype)
    w.scale = g.constant(g.numbers.uniform(0.5, 1.5, each) * 3 / (high - low) / math.sqrt(terms))
    odd = g.rng.choice([0, 0, 0, g.rng.randint(-5, 5), g.numbers.integers(-5, 5, each)])
    w.zero = g.constant(np.full(each, (low + high + 1) // 2) + odd, dtype)
    if g.chance(0.1) and g.rounding == SINGLE:  # as training leaves them: floats, which the model quantises
        floats = g.constant(_plain(g, w, axis).bounds[0].mid)
        stored = g.node("QuantizeLinear", [floats, w.scale, w.zero], lambda *_: w.bounds[0], dtype, axis=axis)
        stored.scale, stored.zero = w.scale, w.zero
        return stored
    return w


def _bias(g, x, w, count):
    """Integers, in steps of the product of both scales."""
    step = x.scale.array.astype(F32) * w.scale.array.astype(F32)
    bias = g.constant(np.clip(np.rint(g.numbers.standard_normal(count) / 2 / step), -(2**23), 2**23), np.int32)
    bias.scale = g.constant(step)
    return bias


def _operands(*tensors):
    return [part for x in tensors for part in (x, x.scale, x.zero)]


def _respelt(g, y, op, operands, sources, **attributes):
    """`y` from an operator on bytes, if the draw has those and they are all bytes."""
    are_bytes = all(x.dtype in (U8, I8) for x in (y, *sources)) and sources[0].dtype == y.dtype
    return g.spelt(y, op, operands, **attributes) if are_bytes and g.chance(g.operators) else y


def _same(g, x):
    """A tensor with the shape of `x`."""
    shapes = [bounds.mid.shape for bounds in x.bounds]
    return g.rng.choice([one for one in g.known if [bounds.mid.shape for bounds in one.bounds] == shapes] or [x])


def _activated(g, y):
    match g.rng.randrange(7):
        case 0 | 1:
            return g.node("Relu", [y], lambda v: v.rising(lambda one: np.maximum(one, 0)))
        case 2:
            limits = [g.constant(0), g.constant(g.rng.choice([1, 6]))]
            return g.node("Clip", [y, *limits], lambda v, a, b: v.rising(lambda one: np.clip(one, a.mid, b.mid)))
        case 3:
            gate = g.node("Sigmoid", [y], _sigmoid)
            return g.node("Mul", [y, gate], Bounds.__mul__)
        case 4:
            others = [one for one in g.known if [b.mid.shape for b in one.bounds] == [b.mid.shape for b in y.bounds]]
            return g.node("Add", [y, dequantized(g, g.rng.choice(others))], Bounds.__add__) if others else y
    return y


def _sigmoid(x):
    return x.rising(lambda v: 0.5 + np.tanh(v / 2) / 2) + Bounds(0, 8 * SINGLE)


def _ended(g, y):
    """A product's result: activated and quantised, and now and then an output as it is."""
    if g.chance(0.1):
        g.outputs.append(g.usable(y))
    return quantized(g, _activated(g, y))


def _windows(g, x, sizes, dilations=(1,)):
    rank = len(x.shape) - 2
    kernel, steps = ([g.rng.choice(options)] * rank for options in (sizes, [1, 1, 1, 2, 2, 3]))
    if g.chance(0.15):
        kernel[0], steps[-1] = g.rng.choice(sizes), g.rng.choice([1, 2])
    gaps = [g.rng.choice(dilations)] * rank
    pads = [(size - 1) * gap // 2 for size, gap in zip(kernel, gaps)] * 2
    pads = g.rng.choice([pads] * 4 + [[0] * len(pads), [g.rng.randrange(size) for size in kernel * 2]])
    windows = Windows(kernel, steps, gaps, pads)
    if min(count for bounds in x.bounds for count in windows.counts(bounds.mid.shape[2:])) < 1:
        raise Unfit
    return windows


def _filters(g, x):
    """A convolution's groups, its weights, the number of terms in a sum, and its windows."""
    channels = x.shape[1]
    groups = g.rng.choice([1] * 5 + [channels] * 2 + [n for n in (2, 4) if channels % n == 0])
    count = groups * g.rng.choice([1, 1, 1, 2] if groups == channels > 1 else CHANNELS[: 15 if groups == 1 else 8])
    windows = _windows(g, x, [3, 3, 3, 5] if groups == channels else [1, 1, 1, 3, 3, 3, 2, 5, 7], [1] * 5 + [2])
    terms = channels // groups * math.prod(windows.kernel_shape)
    if terms * count > 150_000:
        raise Unfit
    return groups, [count, channels // groups, *windows.kernel_shape], terms, windows


def _with_bias(function, terms, rank):
    def total(x, w, bias=None):
        sums = product(function, x, w, terms)
        return sums + bias.rounded(2 * SINGLE).moved(_along(1, rank)) if bias else sums

    return total


def _framed(g, x):
    """In some draws, with a border of its own."""
    if not g.chance(g.oddities):
        return x
    rank, mode = len(x.shape) - 2, g.rng.choice(["constant", "constant", "edge"])
    pads, fill = [[0, 0, *g.rng.choices([0, 1, 2], k=rank)] for _ in "ab"], g.rng.choice([0, 0, 0.5])

    def function(values, *_):
        both = zip((values.mid, values.radius), (fill, 0))
        how = [(part, {"constant_values": border} if mode == "constant" else {}) for part, border in both]
        return Bounds(*[np.pad(part, list(zip(*pads)), mode, **more) for part, more in how])

    return g.node("Pad", [x, g.constant(pads[0] + pads[1], np.int64), g.constant(fill)], function, mode=mode)


def convolution(g, x):
    groups, shape, terms, windows = _filters(g, x)
    w, attributes = _weights(g, shape, 0, terms), vars(windows) | {"group": groups}
    bias = _bias(g, x, w, shape[0]) if g.chance(0.7) else None
    shift = bias and dequantized(g, bias, 0)
    function = _with_bias(partial(windows.conv, groups), terms, len(x.shape))
    if bias and g.chance(0.2):
        bias, shift = None, g.constant(g.numbers.standard_normal(shape[0]))
    y = g.node("Conv", [_framed(g, dequantized(g, x)), dequantized(g, w, 0), shift], function, **attributes)
    if not g.chance(g.operators) or (shift and not bias):
        return _ended(g, y)
    y = quantized(g, y)
    return _respelt(g, y, "QLinearConv", [*_operands(x, w), y.scale, y.zero, bias], [x, w], **attributes)


def transposed_convolution(g, x):
    groups = g.rng.choice([1, 1, 1, x.shape[1]])
    windows, count = _windows(g, x, [2, 2, 3, 4]), g.rng.choice(CHANNELS[:9]) if groups == 1 else 1
    terms = x.shape[1] // groups * math.prod(windows.kernel_shape)
    if min(n for bounds in x.bounds for n in bounds.mid.shape[2:]) < 4:
        raise Unfit
    w = _weights(g, [x.shape[1], count, *windows.kernel_shape], 1, terms)
    shift = g.constant(g.numbers.standard_normal(count * groups)) if g.chance(0.5) else None
    function = _with_bias(partial(windows.conv_transpose, groups), terms, len(x.shape))
    operands = [dequantized(g, x), dequantized(g, w, 1), shift]
    return _ended(g, g.node("ConvTranspose", operands, function, group=groups, **vars(windows)))


def _binary(g, op, a, b):
    y = g.node(op, [dequantized(g, a), dequantized(g, b)], Bounds.__add__ if op == "Add" else Bounds.__mul__)
    if not g.chance(g.operators) or a.dtype != b.dtype:
        return quantized(g, _activated(g, y) if g.chance(0.4) else y)
    y = quantized(g, y)
    return _respelt(g, y, f"ms.QLinear{op}", [*_operands(a, b), y.scale, y.zero], [a, b])


def residual(g, x):
    return _binary(g, g.rng.choice(["Add"] * 4 + ["Mul"]), *g.rng.sample([x, _same(g, x)], 2))


def block(g, x):
    """A layer that keeps its shape, added to its input."""
    if len(x.shape) - 2 == g.image_rank:
        size, groups, rank = g.rng.choice([1, 3]), g.rng.choice([1, 1, x.shape[1]]), g.image_rank
        windows = Windows([size] * rank, [1] * rank, [1] * rank, [size // 2] * 2 * rank)
        shape, axis = [x.shape[1], x.shape[1] // groups, *windows.kernel_shape], 0
        op, function, attributes = "Conv", partial(windows.conv, groups), vars(windows) | {"group": groups}
    else:
        shape, axis, op, function, attributes = [x.shape[-1]] * 2, 1, "MatMul", np.matmul, {}
    terms = math.prod(shape[1:])
    w = dequantized(g, _weights(g, shape, axis, terms), axis)
    y = g.node(op, [dequantized(g, x), w], partial(product, function, terms=terms), **attributes)
    return _binary(g, "Add", *g.rng.sample([x, quantized(g, y)], 2))


def _unary(g, x, op, function, keeps_scale=False, **attributes):
    y = quantized(g, g.node(op, [dequantized(g, x)], function, roundings=8, **attributes), x if keeps_scale else None)
    attributes |= {"opset": 13} if op == "Softmax" else {}
    return _respelt(g, y, f"ms.QLinear{op}", [*_operands(x), y.scale, y.zero], [x], **attributes)


def _averaged(function):
    return lambda x: x.moved(function) + Bounds(0, 8 * SINGLE * function(np.abs(x.mid)))


def _global_pool(g, x):
    return _unary(g, x, "GlobalAveragePool", _averaged(lambda v: v.mean(tuple(range(2, v.ndim)), keepdims=True)))


def _moved(g, x, op, function, more=(), **attributes):
    """On the bytes themselves, or between DequantizeLinear and QuantizeLinear."""
    if x.dtype.itemsize == 1 and g.chance(0.4):
        y = g.node(op, [x, *more], lambda v, *_: function(v), x.dtype, **attributes)
        y.scale, y.zero = x.scale, x.zero
        return g.usable(y)
    y = g.node(op, [dequantized(g, x), *more], lambda v, *_: function(v), **attributes)
    return quantized(g, y, x if g.chance(0.7) else None)


def pool(g, x):
    windows = _windows(g, x, [2, 3, 3])
    attributes = {key: value for key, value in vars(windows).items() if key != "dilations"}
    if g.chance(0.5):
        return _moved(g, x, "MaxPool", lambda v: v.rising(windows.largest), **attributes)
    counts = g.rng.randrange(2)
    function = _averaged(partial(windows.mean, counts))
    return _unary(g, x, "AveragePool", function, g.chance(0.3), count_include_pad=counts, **attributes)


def excitation(g, x):
    gate = _global_pool(g, x)
    return _binary(g, "Mul", x, _unary(g, gate, "Sigmoid", _sigmoid)) if g.chance(0.6) else gate


def function(g, x):
    if g.chance(0.5):
        return _unary(g, x, "Sigmoid", _sigmoid)
    return _unary(g, x, "LeakyRelu", lambda v: v.rising(lambda one: np.where(one < 0, one / 8, one)), alpha=0.125)


def concat(g, x):
    parts, axis = [x, *[_same(g, x) for _ in range(g.rng.randint(1, 2))]], 1 if g.image_rank > 0 else -1
    y = g.node("Concat", [dequantized(g, part) for part in parts], lambda *each: joined(each, axis), axis=axis)
    y = quantized(g, y, x if g.chance(0.3) else None)
    if len({part.dtype for part in parts}) > 1:
        return y
    return _respelt(g, y, "ms.QLinearConcat", [y.scale, y.zero, *_operands(*parts)], parts, axis=axis)


def rearranged(g, x):
    rank = len(x.shape)
    match g.rng.randrange(4):
        case 3:
            axis = g.rng.randrange(2, rank)
            op, function = g.rng.choice([("ReduceMean", np.mean), ("ReduceSum", np.sum), ("ReduceMax", np.max)])
            over = partial(function, axis=axis, keepdims=True)
            bounded = (lambda v: v.rising(over)) if op == "ReduceMax" else _averaged(over)
            return quantized(g, g.node(op, [dequantized(g, x), g.constant([axis], np.int64)], lambda v, _: bounded(v)))
        case 0:
            pads = [0, 0, *g.rng.choices([0, 1, 2], k=rank - 2)], [0, 0, *g.rng.choices([0, 1], k=rank - 2)]
            operands = [dequantized(g, x), g.constant([*pads[0], *pads[1]], np.int64)]
            return quantized(g, g.node("Pad", operands, lambda v, _: v.moved(lambda a: np.pad(a, list(zip(*pads))))), x)
        case 1:
            more = [None, g.constant([1] * (rank - 1) + [2], np.float32)]
            return _moved(g, x, "Resize", lambda v: v.moved(lambda a: a.repeat(2, -1)), more)
    order = [*range(rank - 2), rank - 1, rank - 2]
    if x.shape[order[1]] is None:
        raise Unfit
    return _moved(g, x, "Transpose", lambda v: v.moved(lambda a: a.transpose(order)), perm=order)


def dense(g, x):
    depth, count, is_gemm = x.shape[-1], g.rng.choice(WIDTHS), len(x.shape) == 2 and g.chance(0.6)
    flips = is_gemm and g.chance(0.7)
    if depth is None:
        raise Unfit
    axis = 0 if flips else 1
    w = _weights(g, [count, depth] if flips else [depth, count], axis, depth)
    bias, operands = _bias(g, x, w, count), [dequantized(g, x), dequantized(g, w, axis)]
    multiply, is_operator = (lambda a, b: a @ b.T) if flips else np.matmul, g.chance(g.operators)
    if is_gemm:
        y = g.node("Gemm", [*operands, dequantized(g, bias, 0)], _with_bias(multiply, depth, 2), transB=int(flips))
    else:
        y = g.node("MatMul", operands, partial(product, multiply, terms=depth))
        if not is_operator and g.chance(0.5):
            y = g.node("Add", [y, dequantized(g, bias, 0)], Bounds.__add__)
    if not is_operator:
        return _ended(g, y)
    y = quantized(g, y)
    if is_gemm:
        return _respelt(g, y, "ms.QGemm", [*_operands(x, w), bias, y.scale, y.zero], [x, w], transB=int(flips))
    return _respelt(g, y, "QLinearMatMul", [*_operands(x, w), y.scale, y.zero], [x, w])


def _of_activations(g, a, b):
    terms = max(bounds.mid.shape[-1] for bounds in a.bounds)
    y = g.node("MatMul", [dequantized(g, a), dequantized(g, b)], partial(product, np.matmul, terms=terms))
    y = quantized(g, y)
    return _respelt(g, y, "QLinearMatMul", [*_operands(a, b), y.scale, y.zero], [a, b])


def attention(g, x):
    """Products of two activations, after three projections of one tensor."""
    if (depth := x.shape[-1]) is None:
        raise Unfit
    width, source, rank = g.rng.choice([8, 16, 40, 64]), dequantized(g, x), len(x.shape)

    def projected():
        w = dequantized(g, _weights(g, [depth, width], 1, depth * 2), 1)
        return quantized(g, g.node("MatMul", [source, w], partial(product, np.matmul, terms=depth)))

    query, key, value, order = projected(), projected(), projected(), [*range(rank - 2), rank - 1, rank - 2]
    scores = _of_activations(g, query, _moved(g, key, "Transpose", lambda v: v.moved(lambda a: a.mT), perm=order))
    if g.chance(0.5):
        scores = quantized(g, g.node("Softmax", [dequantized(g, scores)], Bounds.softmax))
    return _of_activations(g, scores, value)


def _dynamic(g, x):
    """The bytes of DynamicQuantizeLinear, with their scale and zero point."""

    def step(v):
        return (v.rising(lambda a: np.maximum(a.max(), 0)) + (v * MINUS).rising(lambda a: np.maximum(a.max(), 0))) * (
            Bounds.exact(1 / 255)
        )

    def point(v, s):
        found = (v * MINUS).rising(lambda a: np.maximum(a.max(), 0)).quantised(s, 0, (0, 255))
        if found.radius:
            raise Unfit
        return found

    if not all(bounds.mid.any() for bounds in x.bounds):
        raise Unfit
    scale = g.node("", [x], step, roundings=3)
    zero = g.node("", [x, scale], point, U8)
    y = g.node("", [x, scale, zero], lambda v, s, z: v.quantised(s, z.mid, (0, 255)), U8)
    zero.text = y.text = ""  # The first of the three writes the node.
    scale.text, scale.operands = f"{y.name}, {scale.name}, {zero.name} = DynamicQuantizeLinear({x.name})", [x]
    y.scale, y.zero = scale, zero
    return y


def integer_product(g, x):
    """MatMulInteger or ConvInteger, of bytes as they are or quantised at run time."""
    if g.rounding != SINGLE:
        raise Unfit
    floats = dequantized(g, x) if g.chance(0.7) else None
    a = _dynamic(g, floats) if floats else x
    if len(x.shape) - 2 == g.image_rank:
        groups, shape, terms, windows = _filters(g, x)
        op, axis, multiply = "ConvInteger", 0, partial(windows.conv, groups)
        attributes = vars(windows) | {"group": groups}
    else:
        op, axis, multiply, attributes, terms = "MatMulInteger", 1, np.matmul, {}, x.shape[-1]
        shape = [terms, g.rng.choice(WIDTHS)]
    if terms is None or {a.dtype, (w := _weights(g, shape, axis, terms)).dtype} - {U8, I8}:
        raise Unfit

    def exact(left, right, left_zero, right_zero):
        left, right = _centred(left, left_zero), _centred(right, right_zero, axis)
        return Bounds(multiply(left.mid, right.mid), multiply(left.radius, np.abs(right.mid)))

    sums = g.node(op, [a, w, a.zero, w.zero], exact, np.int32, **attributes)
    if g.chance(0.2):
        g.outputs.append(sums)
    scales = g.constant(_along(1, len(x.shape))(w.scale.array)) if axis == 0 else w.scale
    step = g.node("Mul", [a.scale, scales], Bounds.__mul__)
    y = g.node("Mul", [g.node("Cast", [sums], lambda v: v, to=1), step], Bounds.__mul__)
    if axis and g.chance(0.3):
        if floats:
            g.spelt(y, "ms.DynamicQuantizeMatMul", [floats, w, w.scale, w.zero])
        else:
            g.spelt(y, "ms.MatMulIntegerToFloat", [a, w, a.scale, w.scale, a.zero, w.zero])
    g.outputs.append(g.usable(y))
    return _ended(g, y)


SHARED = {residual: 2, block: 4, function: 1, concat: 2, integer_product: 2}
IMAGES = SHARED | {convolution: 12, transposed_convolution: 1.5, pool: 3, excitation: 1.5, rearranged: 1.5, dense: 0.5}
ROWS = SHARED | {dense: 8, attention: 2, integer_product: 5}


def draw_bytes(g):
    g.bytes, g.operators, g.oddities = g.rng.choice([U8, I8]), 0, 0
    match g.rng.randrange(10):
        case 0 | 1 | 2:
            g.operators = g.rng.choice([0.5, 1])
        case 3 | 4 | 5:
            g.oddities = 0.25
        case 6:
            g.dtype, g.precision = g.rng.choice([(np.dtype(np.float16), None), (F32, "fp16"), (F32, "bf16")])
    g.image_rank = g.rng.choice([2] * 9 + [1, 3] + [-9] * 6)  # Rows have none.
    if g.image_rank > 0:
        sides = [1, 2, 5, 7, 8, 9, 14, 14, 16, 19, 28] if g.image_rank < 3 else [3, 4, 6]
        varies = g.rng.sample(range(g.image_rank + 1), g.rng.randint(1, 2))
        dims = [g.dimension(sides, [(5, 12), (3, 9)] * (axis + 1 in varies)) for axis in range(g.image_rank)]
        dims = [g.dimension([1, 1, 1, 2, 3], [(1, 3), (2, 4)] * (0 in varies)), g.rng.choice(CHANNELS), *dims]
    else:
        rows = g.dimension([1, 2, 3, 7, 16, 17, 32, 50, 64, 128, 130, 256], [(1, 9), (1, 40), (17, 70)])
        dims = [*[g.rng.choice([1, 2, 3])] * g.rng.randrange(2), rows, g.rng.choice(WIDTHS)]
    if g.chance(0.5):
        x = g.input(dims, g.bytes, lambda shape: g.integers(shape, g.bytes))
        x.scale = g.constant(g.rng.uniform(0.01, 0.03))
        x.zero = g.constant(g.rng.choice([*_limits(g.bytes), 0, 1, 120, 127]), g.bytes)
    else:
        x = quantized(g, g.input(dims, g.dtype, g.numbers.standard_normal))
    g.known, layers, wanted = [x], IMAGES if g.image_rank > 0 else ROWS, g.rng.randint(2, 6)
    for _ in range(20):
        count = len(g.outputs)
        with contextlib.suppress(Unfit):
            source = g.known[-1] if g.chance(0.8) else g.rng.choice(g.known)
            g.known.append(g.rng.choices(list(layers), list(layers.values()))[0](g, source))
            count = len(g.outputs)
            if source is not g.known[-2]:
                g.outputs.append(g.known[-2])
                count += 1
        del g.outputs[count:]
        if len(g.known) >= wanted:
            break
    if len(g.known) == 1:
        raise Unfit
    g.outputs = [value for value in g.outputs if value is not x]
    g.outputs.append(g.known[-1] if g.chance(0.5) else dequantized(g, g.known[-1]))
