"""The nodes that a random graph is drawn from. Each function adds one, or a few that often come together."""

import contextlib
import math

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tests.property.graph_draws import EXACT, EXTENTS, ROUNDS, SUMS, Drawing, Unfit, least

MAKERS = {}
BYTES = (np.uint8, np.int8)


def weight(share):
    return lambda maker: MAKERS.setdefault(maker, share) and maker


def draw_graph(seed):
    g = Drawing(seed)
    for _ in range(g.rng.randint(1, 2)):
        rank = g.rng.choice([1, 2, 2, 3, 3, 4, 4, 4])
        while math.prod(shape := g.rng.choices(EXTENTS, k=rank)) > 2500:
            pass
        g.input(g.random(shape, np.float32))
    count = g.rng.randint(10, 28)
    while len(g.nodes) < count:
        with contextlib.suppress(Unfit):
            g.rng.choices(list(MAKERS), list(MAKERS.values()))[0](g)
    g.finish()
    return g


def floats(g, *ranks):
    return g.pick(lambda v: v.dtype.kind == "f" and (not ranks or len(v.shape) in ranks))


def arrays(g, kinds="fiub"):
    return g.pick(lambda v: v.shape and v.dtype.kind in kinds)


def an_axis(g, x):
    return g.rng.randrange(-len(x.shape), len(x.shape))


def some_axes(g, x):
    return g.rng.sample(range(len(x.shape)), g.rng.randint(1, len(x.shape)))


def partner(g, x, dtype=None):
    """A tensor that broadcasts with `x`."""
    dtype = dtype or x.dtype

    def fits(v):
        return v.dtype == dtype and all(a == b or 1 in (a, b) for a, b in zip(v.shape[::-1], x.shape[::-1]))

    if known := [v for v in g.inputs + g.results if fits(v) and g.rng.random() < (0.1 if v is x else 0.5)]:
        return g.rng.choice(known)
    shape = [g.rng.choice([n, n, 1] if n > 1 else [1, 1, 3]) for n in x.shape]
    return g.operand(shape[g.rng.randint(0, len(shape)) :], dtype)


@weight(10)
def unary(g):
    x = floats(g)
    maths = "Sigmoid Tanh Erf Exp Sin Cos Softplus Softsign Elu Selu Gelu HardSigmoid HardSwish Mish Atan LeakyRelu"
    match g.rng.randrange(8):
        case 0 | 1:
            g.node(g.rng.choice(["Relu", "Relu", "Abs", "Neg", "Identity"]), x)
        case 2:
            g.node(g.rng.choice(["Floor", "Ceil", "Round", "Sign", "ThresholdedRelu"]), x, step=True)
        case 3:
            g.node("Clip", x, g.rng.choice([None, g.constant(-0.5, x.dtype)]), g.constant(1.25, x.dtype))
        case 4:
            positive = g.node("Add", g.node("Abs", x), g.constant(0.5, x.dtype), rounding=ROUNDS)
            g.node(g.rng.choice(["Sqrt", "Log", "Reciprocal"]), positive, rounding=SUMS)
        case 5:
            g.node("Pow", x, g.constant(g.rng.choice([2, 3, 0.5, -1, 1.5]), x.dtype), rounding=ROUNDS)
        case _:
            g.node(g.rng.choice(maths.split()), x, rounding=SUMS)


@weight(12)
def binary(g):
    x = g.pick(lambda v: v.dtype.kind != "b")
    op = g.rng.choice(["Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "Sum", "Mean", "PRelu"])
    operands = [x, *[partner(g, x) for _ in range(g.rng.randint(1, 3) if op in ("Sum", "Mean", "Max") else 1)]]
    if op == "Div" and x.dtype.kind != "f":
        operands[1] = g.constant(g.rng.choice([2, 3, 7]), x.dtype)
    elif op != "PRelu":
        g.rng.shuffle(operands)
    g.node(op, *operands, rounding=EXACT if op in ("Max", "Min") else ROUNDS)


@weight(3)
def conditions(g):
    x = g.pick()
    if x.dtype.kind == "b":
        mask = g.node(g.rng.choice(["And", "Or", "Xor"]), x, partner(g, x))
    else:
        mask = g.node(g.rng.choice(["Less", "Greater", "Equal", "LessOrEqual"]), x, partner(g, x))
    if g.rng.random() < 0.8:
        g.node("Where", mask, partner(g, mask, np.dtype(np.float32)), partner(g, mask, np.dtype(np.float32)))


@weight(2)
def integers(g):
    x = g.pick(lambda v: v.dtype.kind in "iu")
    match g.rng.randrange(3):
        case 0:
            g.node(g.rng.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), x, partner(g, x))
        case 1:
            divisor = g.rng.choice([3, 4, 7] if x.dtype.kind == "u" else [3, 4, -5])
            g.node("Mod", x, g.constant(divisor, x.dtype), fmod=g.rng.randrange(2))
        case _:
            g.node(g.rng.choice(["Abs", "Neg", "Sign", "BitwiseNot"]), x)


@weight(4)
def cast(g):
    x = g.pick()
    others = [np.float16, np.float64, np.int32, np.int32, np.int64, np.bool_, *BYTES]
    to = np.dtype(g.rng.choice(others + [np.float32] * (0 if x.dtype == np.float32 else 16)))
    low, high = float(x.array.min()), float(x.array.max())
    overflows = to.kind in "iu" and not np.iinfo(to).min <= low <= high <= np.iinfo(to).max
    if overflows and x.dtype.kind == "f":  # undefined
        raise Unfit
    narrows = to.kind == "f" and to.itemsize < x.dtype.itemsize
    g.node("Cast", x, to=np_dtype_to_tensor_dtype(to), rounding=ROUNDS if narrows else EXACT)


@weight(6)
def reduction(g):
    x, keep = arrays(g, "fi"), g.rng.choice([0, 1, 1])
    on_floats = ["Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp", "Prod"] * (x.dtype.kind == "f")
    match kind := g.rng.choice(["Sum", "Sum", "Max", "Min", "Arg", "CumSum", *on_floats]):
        case "Arg":
            last = g.rng.randrange(2)
            g.node(g.rng.choice(["ArgMax", "ArgMin"]), x, axis=an_axis(g, x), keepdims=keep, select_last_index=last)
        case "CumSum":
            g.node(kind, x, g.ints(an_axis(g, x)), exclusive=g.rng.randrange(2), reverse=keep, rounding=SUMS)
        case _:
            axes = some_axes(g, x)[: g.rng.choice([1, 1, 2, 4])]
            y = g.node(f"Reduce{kind}", x, g.ints(axes), keepdims=keep, rounding=SUMS * (kind not in ("Max", "Min")))
            if keep and g.rng.random() < 0.5:
                g.node(g.rng.choice(["Sub", "Mul"]), x, y, rounding=ROUNDS)


@weight(7)
def product(g):
    x, columns = arrays(g, "f") if g.rng.random() < 0.9 else arrays(g, "i"), g.rng.choice(EXTENTS)
    depth, scale = x.shape[-1], x.shape[-1] ** -0.5
    match g.rng.randrange(5):
        case 0 if len(x.shape) == 2:
            left, right = g.rng.randrange(2), g.rng.randrange(2)
            w = g.operand((x.shape[1 - left], columns)[:: -1 if right else 1], x.dtype, scale)
            bias = g.rng.choice([None, g.operand([columns], x.dtype), g.operand([x.shape[left], 1], x.dtype)])
            factors = {"alpha": g.rng.choice([1.0, 0.5]), "beta": g.rng.choice([1.0, -2.0])}
            g.node("Gemm", x, w, *filter(None, [bias]), transA=left, transB=right, rounding=SUMS, **factors)
        case 1 if len(x.shape) > 1:
            order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
            g.node("MatMul", x, g.node("Transpose", g.operand(x.shape, x.dtype), perm=order), rounding=SUMS)
        case 2 if len(x.shape) > 1:
            g.node("MatMul", g.operand([columns, x.shape[-2]][g.rng.randrange(2) :], x.dtype), x, rounding=SUMS)
        case 3:  # siblings, as attention's projections are
            for _ in range(g.rng.randint(2, 3)):
                y = g.node("MatMul", x, g.constant(g.random([depth, columns], x.dtype, scale)), rounding=SUMS)
                g.node("Add", y, partner(g, y), rounding=ROUNDS)
        case _:
            batch = [g.rng.choice([n, 1]) for n in x.shape[g.rng.randint(0, 3) : -2]]
            g.node("MatMul", x, g.operand([*batch, depth, columns], x.dtype, scale), rounding=SUMS)


def _window(g, x):
    sizes = [g.rng.choice([1, 2, 3, 3, 5]) for _ in x.shape[2:]]
    if g.rng.random() < 0.3:
        return {"kernel_shape": [3] * len(sizes), "pads": [1] * 2 * len(sizes)}
    pads = [g.rng.randrange(size) for size in sizes * 2]
    if any(
        least(n) + before + after < size for n, size, before, after in zip(x.shape[2:], sizes, pads, pads[len(sizes) :])
    ):
        raise Unfit
    return {"kernel_shape": sizes, "pads": pads, "strides": [g.rng.choice([1, 1, 2, 3]) for _ in sizes]}


def _filters(g, x, window):
    groups = g.rng.choice([1, g.rng.choice([n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0])])
    each = g.rng.choice(EXTENTS if groups == 1 else [1, 1, 2, 3])
    return groups, [groups * each, x.shape[1] // groups, *window["kernel_shape"]]


@weight(8)
def convolution(g):
    x = floats(g, 3, 4, 5)
    window = _window(g, x)
    groups, shape = _filters(g, x, window)
    scale, bias = math.prod(shape[1:]) ** -0.5, [g.operand(shape[:1], x.dtype)] * g.rng.randrange(2)
    if all(least(n) > 2 * size for n, size in zip(x.shape[2:], shape[2:])) and g.rng.random() < 0.3:
        window["dilations"] = [g.rng.randint(1, 2) for _ in shape[2:]]
    if g.rng.random() < 0.2:
        w = g.operand([x.shape[1], shape[0] // groups, *shape[2:]], x.dtype, scale)
        y = g.node("ConvTranspose", x, w, *bias, group=groups, rounding=SUMS, **window)
    else:
        y = g.node("Conv", x, g.operand(shape, x.dtype, scale), *bias, group=groups, rounding=SUMS, **window)
    if g.rng.random() < 0.3:
        _batch_norm(g, y)


@weight(4)
def pool(g):
    x = floats(g, 3, 4, 5)
    match g.rng.randrange(5):
        case 0 | 1:
            g.node("MaxPool", x, ceil_mode=g.rng.randrange(2), **_window(g, x))
        case 2 | 3:
            g.node("AveragePool", x, count_include_pad=g.rng.randrange(2), rounding=SUMS, **_window(g, x))
        case _:
            g.node(g.rng.choice(["GlobalAveragePool", "GlobalMaxPool"]), x, rounding=SUMS)


def _batch_norm(g, x):
    scale, bias, mean = (g.given(g.random(x.shape[1:2], x.dtype)) for _ in range(3))
    variance = g.constant(np.abs(g.random(x.shape[1:2], x.dtype)) + 0.5)
    g.node("BatchNormalization", x, scale, bias, mean, variance, rounding=SUMS)


@weight(6)
def normalisation(g):
    x = arrays(g, "f")
    axis = g.rng.choice([-1, an_axis(g, x)])
    match g.rng.randrange(6):
        case 0 if len(x.shape) > 1:
            _batch_norm(g, x)
        case 1 if len(x.shape) > 2:
            scale, bias = (g.operand(x.shape[1:2], x.dtype) for _ in range(2))
            g.node("InstanceNormalization", x, scale, bias, epsilon=0.01, rounding=SUMS)
        case 2 | 3:
            affine = [g.operand(x.shape[axis:], x.dtype) for _ in range(g.rng.randint(1, 2))]
            g.node("LayerNormalization", x, *affine, axis=axis, epsilon=0.01, rounding=SUMS)
        case _:
            g.node(g.rng.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=axis, rounding=SUMS)


@weight(9)
def view(g):
    x = g.pick()
    rank = len(x.shape)
    match g.rng.randrange(9):
        case 0 | 1 | 2 if rank > 1:
            g.node("Transpose", x, perm=g.rng.sample(range(rank), rank))
        case 3:
            g.node("Unsqueeze", x, g.ints([g.rng.randint(0, rank)]))
        case 4 if 1 in x.shape:
            g.node("Squeeze", x, g.ints([x.shape.index(1)]))
        case 5:
            g.node("Expand", x, g.ints([g.rng.randint(1, 3) if n == 1 else 1 for n in (1, *x.shape)]))
        case 6 if rank:
            g.node("Tile", x, g.ints([g.rng.choice([1, 1, 2, 3]) for _ in x.shape]))
        case _:
            shape, left = [], x.array.size
            for _ in range(g.rng.randint(0, 3)):
                shape.append(g.rng.choice([n for n in range(1, min(left, 40) + 1) if left % n == 0]))
                left //= shape[-1]
            shape.insert(g.rng.randint(0, len(shape)), -1)
            g.node("Reshape", x, g.ints(shape))


@weight(4)
def concat(g):
    x = arrays(g)
    axis = an_axis(g, x) % len(x.shape)
    extents = [g.rng.choice([x.shape[axis], x.shape[axis], 1, 3, 8]) for _ in range(g.rng.randint(1, 3))]
    parts = [x, *[g.operand([*x.shape[:axis], n, *x.shape[axis + 1 :]], x.dtype) for n in extents]]
    g.node("Concat", *g.rng.sample(parts, len(parts)), axis=axis)


@weight(7)
def part(g):
    x = arrays(g)
    axis, axes = an_axis(g, x), some_axes(g, x)
    match g.rng.randrange(6):
        case 0 | 1 if x.shape[axis] > 2:
            cuts = sorted(g.rng.sample(range(1, x.shape[axis]), g.rng.randint(1, 2)))
            g.node("Split", x, g.ints(np.diff([0, *cuts, x.shape[axis]])), axis=axis, count=len(cuts) + 1)
        case 2 | 3:
            mode = g.rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
            amounts = [min(g.rng.randrange(4), least(x.shape[a]) - (mode == "reflect")) for a in axes * 2]
            if mode == "constant" and least(x.shape[axes[0]]) > 1 and g.rng.random() < 0.2:
                amounts[0] = -1
            value = g.rng.choice([None, g.given(g.random([], x.dtype))])
            g.node("Pad", x, g.ints(amounts), value, g.ints(axes), mode=mode)
        case 4 if len(x.shape) > 1 and g.rng.random() < 0.4:
            g.node("Trilu", x, g.ints(g.rng.randint(-2, 2)), upper=g.rng.randrange(2))
        case _:
            steps = [g.rng.choice([1, 1, 2, 3, -1, -2]) for _ in axes]
            ends = [(g.rng.randint(0, x.shape[a] // 3), g.rng.choice([x.shape[a], -1, 99])) for a in axes]
            starts, stops = zip(*[(a, b) if step > 0 else (b, a - 99 * (not a)) for (a, b), step in zip(ends, steps)])
            g.node("Slice", x, g.ints(starts), g.ints(stops), g.ints(axes), g.ints(steps))


@weight(3)
def gather(g):
    x = arrays(g)
    axis, op = an_axis(g, x), g.rng.choice(["Gather", "Gather", "GatherElements"])
    extent, shape = x.shape[axis], g.rng.choices([1, 2, 3, 5], k=g.rng.randrange(3))
    if op == "GatherElements":
        shape = [g.rng.randint(1, 4) if a == axis % len(x.shape) else n for a, n in enumerate(x.shape)]
    computed = [v for v in g.results if v.dtype == np.int64 and -extent <= v.array.min() <= v.array.max() < extent]
    if computed and op == "Gather":
        g.node(op, x, g.rng.choice(computed), axis=axis)
    else:
        g.node(op, x, g.given(np.asarray(g.numbers.integers(-extent, extent, shape))), axis=axis)


def _quantisation(g, dtype, shape=()):
    zero = np.full(shape, 128 * (dtype == np.uint8)) + g.numbers.integers(-9, 9, shape) * g.rng.randrange(2)
    return g.constant(g.numbers.uniform(0.01, 0.05, shape), np.float32), g.constant(zero, dtype)


@weight(4)
def quantised(g):
    x, dtype = g.pick(lambda v: v.shape and v.dtype in (np.float32, *BYTES)), g.rng.choice(BYTES)
    if x.dtype == np.float32:
        x = g.node("QuantizeLinear", x, *_quantisation(g, dtype), rounding=ROUNDS)
    scale, zero = _quantisation(g, x.dtype)
    convolves, attributes, shape = len(x.shape) > 2 and g.rng.random() < 0.6, {}, [x.shape[-1], g.rng.choice(EXTENTS)]
    if convolves:
        attributes = _window(g, x)
        attributes["group"], shape = _filters(g, x, attributes)
    # Without VNNI, ONNX Runtime saturates the sums of larger weights.
    w = g.given((g.random(shape, np.int8) // 8 + np.int64(128) * (dtype == np.uint8)).astype(dtype))
    w_scale, w_zero = _quantisation(g, dtype)
    match g.rng.randrange(3):
        case 0:
            x = g.node("ConvInteger" if convolves else "MatMulInteger", x, w, zero, w_zero, **attributes)
            g.node("DequantizeLinear", x, scale, rounding=ROUNDS)
        case 1:
            op, result = "QLinearConv" if convolves else "QLinearMatMul", _quantisation(g, x.dtype)
            x = g.node(op, x, scale, zero, w, w_scale, w_zero, *result, rounding=ROUNDS, **attributes)
            g.node("DequantizeLinear", x, *result, rounding=ROUNDS)
        case _:
            x = g.node("DequantizeLinear", x, scale, zero, rounding=ROUNDS)
            w = g.node("DequantizeLinear", w, *_quantisation(g, dtype, shape[:1]), axis=0, rounding=ROUNDS)
            g.node("Conv" if convolves else "MatMul", x, w, rounding=SUMS, **attributes)
