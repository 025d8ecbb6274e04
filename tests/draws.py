"""Seeded random definitions: prime and unit extents, padding, strides, div/mod indices and mixed types."""

import random
from math import prod

import numpy as np

from compiler.ir import arith, index
from compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INDEX, INT32, DType
from compiler.ir.expr import Reducer, Var
from compiler.ir.tensor import Workload, axis, compute, constant, define, placeholder, reduce, reduce_with

SMALL = [1, 1, 2, 3, 4, 5, 7, 8]
MEDIUM = [1, 2, 3, 7, 8, 13, 16, 24, 31, 32, 48, 64, 67, 96, 128]
LONG = [1, 11, 64, 127, 256, 333, 1024, 2053, 4096]
# What a draw may scatter among its floats. No product of two of them overflows float32, since `LARGE` values go in one
# tensor only: whether a partial sum overflows would depend on the order of the terms.
NANS, INFINITIES, LARGE = (np.nan,), (np.inf, np.inf, -np.inf, np.nan, -0.0), (1e3, -6e4, 6e4, 1e5, -1e9, 1e30, -1e30)


class Draw:
    """A random workload, and an array for each of its inputs in `given`. `specials` changes only the numbers."""

    def __init__(self, seed, specials=(), dtype=None):
        self.specials, self.scatter = specials, np.random.default_rng([seed, 1])
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.given = {}
        self.dtype = dtype or self.rng.choice([FLOAT32] * 6 + [FLOAT16] * 3 + [FLOAT64, DType.INT8, DType.INT8, INT32])
        heads = [self.matmul, self.matmul, self.conv, self.conv, self.reduction, self.rows, self.plain, self.pairs]
        outputs = [self.rng.choice(heads)()]
        for _ in range(self.rng.choice([0, 1, 1, 2, 3])):
            steps = [self.elementwise, self.elementwise, self.move, self.reduction, self.rows, self.dense, self.gather]
            outputs.append(self.rng.choice(steps)(outputs[-1]))
        outputs = [tensor for tensor in outputs[:-1] if self.rng.random() < 0.15] + outputs[-1:]
        names = tuple(f"y{n}" for n in range(len(outputs)))
        self.workload = Workload(f"draw {seed}", tuple(self.given), tuple(outputs), names)

    def sizes(self, *choices):
        return [self.rng.choice(options) for options in choices]

    def source(self, shape, dtype=None, may_be_constant=False, ordinary=False):
        dtype = dtype or self.dtype
        array = np.asarray(
            self.numbers.standard_normal(shape) * (1 if dtype.is_float else 200 if dtype.bytes == 1 else 5)
        )
        array = (array if dtype.is_float else array.astype(np.int32)).astype(dtype.numpy)
        if self.specials and dtype.is_float and not ordinary:
            self.sprinkle(array)
        if may_be_constant and self.rng.random() < 0.5:
            return constant(array, "w")
        tensor = placeholder(shape, dtype, f"x{len(self.given)}")
        self.given[tensor] = array
        return tensor

    def sprinkle(self, array):
        """A few, so that most results stay finite, and often at the ends, which tails and padding lie next to."""
        if self.given and (self.specials is LARGE or self.scatter.random() < 0.6):
            return
        for _ in range(self.scatter.integers(1, 5)):
            place = tuple(self.scatter.choice([0, n - 1, *self.scatter.integers(0, n, 2)]) for n in array.shape)
            with np.errstate(over="ignore"):
                array[place] = self.scatter.choice(self.specials)

    def plain(self):
        return self.elementwise(self.source(self.sizes(*[SMALL, MEDIUM, MEDIUM][self.rng.randint(0, 3) :])))

    def operand(self, shape):
        """A function of indices, over a tensor that may be stored in another order or have a prologue."""
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.5 else range(len(shape))
        dtype = self.rng.choice([DType.INT8, DType.UINT8]) if self.dtype is DType.INT8 else self.dtype
        stored = self.source([shape[dim] for dim in order], dtype, may_be_constant=bool(self.given))
        if self.rng.random() < 0.2:
            stored = compute(stored.shape, lambda *at, raw=stored: arith.maximum(raw[at], 0) + 1, "prologue")
        return lambda *at: stored[[at[dim] for dim in order]]

    def product(self):
        wide = self.rng.choice([self.dtype, self.dtype.working])
        wide = INT32 if self.dtype is DType.INT8 else wide
        return lambda a, b: arith.cast(a, wide) * arith.cast(b, wide)

    def matmul(self):
        batch, m, n, depth = self.sizes([1, 1, 2, 3], MEDIUM, MEDIUM, [*MEDIUM, 256, 520])
        heads = self.rng.choice([h for h in (1, 1, 2, 4) if depth % h == 0])
        width, weights = depth // heads, self.rng.choice([1, batch])
        a, b = self.operand([batch, heads, m, width]), self.operand([weights, depth, n])
        k, times = axis("k", depth), self.product()

        def element(z, i, j):
            return reduce("sum", times(a(z, k // width, i, k % width), b(z % weights, k, j)), [k])

        return compute([batch, m, n], element, "matmul")

    def conv(self):
        batch, groups, per_group, filters = self.sizes([1, 1, 2], [1, 1, 1, 2, 8], [1, 3, 8, 16], [1, 4, 7, 16, 24])
        height, width, size, step, gap = self.sizes([5, 8, 14], [7, 12, 16, 19], [1, 3, 3, 5], [1, 1, 2], [1, 1, 1, 2])
        if self.dtype is FLOAT32 and self.rng.random() < 0.3:  # one that Winograd's method takes
            groups, per_group, filters, size, step, gap = self.sizes([1], [16, 19, 40], [16, 23, 72], [3], [1], [1])
        reach = gap * (size - 1) + 1
        pad = max(self.rng.choice([0, reach // 2]), reach - min(height, width))
        x = self.operand([batch, groups * per_group, height, width])
        w, times = self.operand([groups * filters, per_group, size, size]), self.product()

        def padded(b, c, row, col):
            inside = (row >= pad) & (row < height + pad) & (col >= pad) & (col < width + pad)
            return arith.select(inside, x(b, c, row - pad, col - pad), 0)

        image = compute([batch, groups * per_group, height + 2 * pad, width + 2 * pad], padded, "padded")
        c, dy, dx = axis("c", per_group), axis("dy", size), axis("dx", size)
        rows, cols = ((extent + 2 * pad - reach) // step + 1 for extent in (height, width))
        b, f, y, z = axes = [axis(*pair) for pair in zip("bfyz", [batch, groups * filters, rows, cols])]
        pixel = image[b, f // filters * per_group + c, y * step + dy * gap, z * step + dx * gap]
        total = reduce("sum", times(pixel, w(f, c, dy, dx)), [c, dy, dx])
        return define(self.rng.choice([axes, [b, y, z, f]]), total, "conv")

    def dense(self, x):
        if not x.shape or x.size > 20_000:
            return self.move(x)
        k, (n,) = axis("k", x.shape[-1]), self.sizes(MEDIUM)
        # An infinite weight would make rounding decide the result, through the sign of an `x` near zero.
        w = self.source([n, k.extent], x.dtype, may_be_constant=True, ordinary=True)
        return compute([*x.shape[:-1], n], lambda *at: reduce("sum", x[*at[:-1], k] * w[at[-1], k], [k]), "dense")

    def reduction(self, x=None):
        x = x or self.source(self.rng.sample(self.sizes(SMALL, SMALL, LONG), 3))
        axes = [axis("a", extent) for extent in x.shape]
        reduced = [a for a in axes if self.rng.random() < 0.5] or axes[-1:]
        kept = [a for a in axes if a not in reduced]
        where = reduced[0] <= kept[0] * 2 if kept and reduced and self.rng.random() < 0.2 else arith.all_of()
        return define(kept, reduce(self.rng.choice(["sum", "sum", "max", "min"]), x[axes], reduced, where), "reduced")

    def rows(self, x=None):
        x = x or self.source(self.sizes(SMALL, [1, 5, 16], LONG))
        if not x.shape or not x.dtype.is_float:
            return self.reduction(x)
        dim = len(x.shape) - 1 if self.rng.random() < 0.8 else self.rng.randrange(len(x.shape))
        k, shape = axis("k", x.shape[dim]), x.shape[:dim] + x.shape[dim + 1 :]

        def along(name, tensor):
            return compute(shape, lambda *at: reduce(name, tensor[*at[:dim], k, *at[dim:]], [k]), name)

        def each(function, *statistics):
            return compute(x.shape, lambda *at: function(at, *[s[at[:dim] + at[dim + 1 :]] for s in statistics]), "row")

        if self.rng.random() < 0.5:
            bounded = each(lambda at: arith.clamp(x[at], -4, 4))
            raised = each(lambda at, top: arith.apply("exp", bounded[at] - top), along("max", bounded))
            return each(lambda at, total: raised[at] / total, along("sum", raised))
        bounded = each(lambda at: arith.apply("tanh", x[at] / 16))
        centred = each(lambda at, total: bounded[at] - total / k.extent, along("sum", bounded))
        spread = along("sum", each(lambda at: centred[at] * centred[at]))
        return each(lambda at, total: centred[at] / arith.apply("sqrt", total / k.extent + 1), spread)

    def pairs(self):
        """The position of the first largest element, by a reduction whose order matters."""
        x = self.source(self.sizes(MEDIUM, LONG), INT32)
        i, k = axis("i", x.shape[0]), axis("k", x.shape[1])
        left, right = ((Var(f"{side}_at", dtype=INT32), Var(side, dtype=INT32)) for side in ("left", "right"))
        combine = tuple(arith.select(left[1] >= right[1], a, b) for a, b in zip(left, right))
        first = Reducer("first", left, right, combine, (arith.const(-1, INT32), arith.lowest(INT32)), False)
        where, value = (define([i], part, "first") for part in reduce_with(first, [arith.cast(k, INT32), x[i, k]], [k]))
        return compute(where.shape, lambda row: where[row] * 100 + value[row], "both")

    def elementwise(self, x):
        other = self.source(x.shape[self.rng.randint(0, len(x.shape)) :], x.dtype, may_be_constant=True)
        functions = [arith.add, arith.maximum, lambda a, b: arith.select(b > 0, a, b - a)]

        def modest(value):
            """A cast to an integer is defined only within its range."""
            return arith.select(arith.apply("abs", value) < 99, value, 0) if self.specials else value

        if x.dtype.is_float:
            name = self.rng.choice(["tanh", "erf", "atan"])
            functions += [
                lambda a, b: arith.apply(name, a / 16) + b,
                lambda a, b: arith.apply("log", arith.apply("abs", arith.clamp(a, -99, 99)) + 9) * b,
                lambda a, b: arith.cast(a, FLOAT32) + arith.cast(arith.cast(modest(b) * 2, INT32), FLOAT32),
            ]
        else:
            functions += [lambda a, b: a // b + a % 7, lambda a, b: (a ^ b) + arith.apply("rem", a, b)]
        function = self.rng.choice(functions)
        return compute(x.shape, lambda *at: function(x[at], other[at[len(at) - len(other.shape) :]]), "elementwise")

    def move(self, x):
        """A reshape, a transpose, or a reversed and padded slice."""
        kind = self.rng.choice(["reshape", "transpose", "slice"]) if x.shape else "reshape"
        if kind == "reshape":
            first = self.rng.choice([n for n in range(1, 33) if x.size % n == 0])
            shape = [first, x.size // first]
            return compute(shape, lambda *at: x[index.unflatten(index.flatten(at, shape), x.shape)], kind)
        if kind == "transpose":
            axes = [axis("a", extent) for extent in x.shape]
            return define(self.rng.sample(axes, len(axes)), x[axes], kind)
        step, last = self.rng.choice([1, 2, 3]), x.shape[-1] - 1

        def element(*at):
            return arith.select(at[-1] * step <= last, x[*at[:-1], last - at[-1] * step], 1)

        return compute([*x.shape[:-1], last // step + 3], element, kind)

    def gather(self, x):
        """Rows picked by data, some of them out of range, which read as zero."""
        if not x.shape or prod(x.shape[1:]) > 5000:
            return self.move(x)
        ids = self.source(self.sizes(SMALL), INT32)
        return compute([*ids.shape, *x.shape[1:]], lambda i, *at: x[arith.cast(ids[i], INDEX), *at], "gather")

    def share(self, precision=None):
        """The relative error to allow, from the narrowest type that the draw uses."""
        if precision == "bf16" or self.dtype is BFLOAT16:
            return 6e-2
        return 1e-2 if precision or self.dtype is FLOAT16 else 1e-6 if self.dtype is FLOAT64 else 2e-4

    def assert_matches(self, got, expected, context="", precision=None):
        """Floats are held to a share of the largest finite value. NaN and infinities must lie in the same places."""
        share = self.share(precision)
        for values, want in zip(got, expected, strict=True):
            values = values.reshape(want.shape)
            assert values.dtype == want.dtype
            scale = max(np.abs(want[np.isfinite(want)].astype(float)).max(initial=0), 1)
            tolerance = share * scale if is_float(want) else 0
            values, want = (x.astype(np.float32) if x.dtype == BFLOAT16.numpy else x for x in (values, want))
            np.testing.assert_allclose(values, want, 0, tolerance, err_msg=f"{self.workload.name} {context}")


def is_float(array):
    return DType(array.dtype.name).is_float


def run_graph(graph, arrays, run_call):
    """The graph's outputs, with `run_call(kernel, inputs)` standing in for each kernel."""
    held = {**graph.constants, **{port.buffer: array for port, array in zip(graph.inputs, arrays)}}
    for call in graph.calls:
        inputs = [np.ascontiguousarray(held[buffer]).reshape(-1) for buffer in call.inputs]
        held.update(zip(call.outputs, run_call(call.kernel, inputs)))
    return [held.get(port.buffer, np.empty(0, port.buffer.dtype.numpy)) for port in graph.outputs]
