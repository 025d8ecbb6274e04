"""Seeded random layers, for the families that recognise one: attention, gated pairs, few rows, depthwise windows."""

import math
import random

import numpy as np

from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.tensor import Workload, axis, compute, constant, placeholder, reduce
from tests.draws import Draw

LENGTHS = [2, 7, 16, 33, 64, 77, 128, 150, 257]
HEAD_SIZES = [8, 16, 24, 32, 40, 64, 64, 64, 80, 128, 128, 5, 256]
WIDTHS = [24, 64, 64, 72, 96, 128, 192, 200, 256, 67]
BANDS = ("causal", "window", "table")  # masks that let a family skip keys


def wide(value):
    return arith.cast(value, FLOAT32)


class LayerDraw(Draw):
    def __init__(self, seed, specials=(), dtype=None):
        self.specials, self.scatter = specials, np.random.default_rng([seed, 2])
        self.rng, self.numbers = random.Random(f"layer {seed}"), np.random.default_rng(seed)
        self.given, self.also = {}, []
        self.dtype = dtype or self.rng.choice([FLOAT16, FLOAT16, FLOAT32])
        # Attention may turn a row of NaN into zeros. Fused, that row does not meet the values, so those are ordinary.
        self.clears = self.chance(0.25)
        layers = [self.attention, self.products, self.attention, self.few_rows, self.decoding, self.depthwise]
        outputs = (layers[seed % len(layers)](), *self.also)
        names = tuple(f"y{n}" for n in range(len(outputs)))
        self.workload = Workload(f"layer {seed}", tuple(self.given), outputs, names)

    def chance(self, share):
        return self.rng.random() < share

    def each(self, shape, function, name):
        """Computed in float32, and stored in the draw's type."""
        return compute(shape, lambda *at: arith.cast(function(*at), self.dtype), name)

    def weight(self, *shape, scale=1.0):
        return constant((self.numbers.standard_normal(shape) * scale).astype(self.dtype.numpy), "w")

    def fed(self, array, dtype):
        tensor = placeholder(array.shape, dtype, f"x{len(self.given)}")
        self.given[tensor] = array.astype(dtype.numpy)
        return tensor

    def heads(self, batch, count, length, size, ordinary=False):
        """A function of (batch, head, position, feature), over one of the layouts that models store."""
        order = self.rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), (0, 1, 3, 2)])
        start = self.rng.choice([0, 0, 0, 8, 3])  # within a wider projection
        stored = self.source([(batch, count, length, start + size)[dim] for dim in order], ordinary=ordinary)
        return lambda b, h, i, d: stored[[(b, h, i, start + d)[dim] for dim in order]]

    def attention(self):
        batch, pairs, group, keys, depth = self.sizes([1, 1, 2], [1, 2, 3], [1, 1, 2, 3], LENGTHS, HEAD_SIZES)
        queries, columns = self.sizes([keys, keys, 1, *LENGTHS], [depth] * 30 + HEAD_SIZES)
        masks = self.rng.sample([*BANDS, "causal", "padding", "scattered", "bias"], self.rng.choice([0, 1, 1, 1, 2]))
        # A special value in a key that a band hides may vanish, so such keys have none.
        hides = not set(masks).isdisjoint(BANDS)
        q = self.heads(batch, pairs * group, queries, depth)
        k, v = (
            self.heads(batch, pairs, keys, depth, hides),
            self.heads(batch, pairs, keys, columns, hides or self.clears),
        )
        return self.attended((batch, pairs * group, queries, keys), depth, columns, group, (q, k, v), masks)

    def attended(self, square, depth, columns, group, operands, masks):
        (batch, heads, queries, keys), (q, k, v) = square, operands
        scale, early = self.rng.choice([1, 1, 2]) / math.sqrt(depth), self.chance(0.3)
        if early:
            scaled = self.each([batch, heads, queries, depth], lambda *at, raw=q: wide(raw(*at)) * scale, "scaled")
            q = lambda *at: scaled[at]  # noqa: E731
        # Libraries keep the scores in float32, and exported models in the type of the operands.
        step = self.each if self.chance(0.5) else compute
        d, j = axis("d", depth), axis("j", keys)
        x = step(square, lambda b, h, i, n: reduce("sum", wide(q(b, h, i, d)) * wide(k(b, h // group, n, d)), [d]), "s")
        if not early:
            divides = self.chance(0.3)
            x = step(square, lambda *at, x=x: wide(x[at]) / (1 / scale) if divides else wide(x[at]) * scale, "s")
        if self.chance(0.15):
            x = step(square, lambda *at, x=x: arith.apply("tanh", wide(x[at]) / 4) * 4, "capped")
        for kind in masks:
            x = step(square, self.masked(x, kind), "masked")
        top = compute(square[:3], lambda *at: reduce("max", wide(x[*at, j]), [j]), "top")
        raised = compute(square, lambda *at: arith.apply("exp", wide(x[at]) - top[at[:3]]), "raised")
        total = compute(square[:3], lambda *at: reduce("sum", raised[*at, j], [j]), "total")
        late = not self.clears and self.chance(0.25)
        weights = self.each(square, lambda *at: raised[at] if late else raised[at] / total[at[:3]], "weights")
        if self.clears:
            weights = compute(
                square, lambda *at, p=weights: arith.select(arith.apply("ne", p[at], p[at]), 0, p[at]), "cleared"
            )

        def weighted(b, h, i, c):
            return reduce("sum", wide(weights[b, h, i, j]) * wide(v(b, h // group, j, c)), [j])

        sums = compute([batch, heads, queries, columns], weighted, "sums")
        y = self.each(sums.shape, lambda *at: sums[at] / total[at[:3]] if late else sums[at], "y")
        if self.chance(0.5):
            return y
        return compute([batch, queries, heads * columns], lambda b, i, c: y[b, c // columns, i, c % columns], "merged")

    def masked(self, x, kind):
        """A function of the scores' indices. Some rows may have no key left."""
        batch, heads, queries, keys = x.shape
        if kind == "bias":
            shape = [self.rng.choice([1, batch]), self.rng.choice([1, heads]), queries, keys]
            bias = self.source(shape, may_be_constant=True, ordinary=True)
            return lambda b, h, i, j: wide(x[b, h, i, j]) + wide(bias[b % shape[0], h % shape[1], i, j])
        shift, reach = self.rng.choice([keys - queries, keys - queries, 0, -3]), self.rng.choice([1, 16, 50])
        if kind == "causal":
            seen = lambda b, i, j: j <= i + shift  # noqa: E731
        elif kind == "window":
            seen = lambda b, i, j: (j <= i + shift) & (j > i + shift - reach)  # noqa: E731
        elif kind == "table":
            table = constant(np.tri(queries, keys, shift, dtype=bool), "table")
            seen = lambda b, i, j: table[i, j]  # noqa: E731
        elif kind == "padding":
            lengths = self.numbers.integers(0, keys + 1, (batch, 1))
            padding = self.fed((np.arange(keys) < lengths)[:, :: self.rng.choice([1, -1])], FLOAT32)
            seen = lambda b, i, j: padding[b, j] > 0  # noqa: E731
        else:
            scattered = self.fed(self.numbers.random((queries, keys)) < self.numbers.random((queries, 1)), FLOAT32)
            seen = lambda b, i, j: scattered[i, j] > 0  # noqa: E731
        # A finite mask that is added must swallow the score, or rounding would decide a row that it fills.
        adds = self.chance(0.5)
        low = self.rng.choice([-math.inf, -math.inf, *[-1e30] * (x.dtype is FLOAT32), *[-6e4] * (not adds)])
        if adds:
            return lambda b, h, i, j: wide(x[b, h, i, j]) + arith.select(seen(b, i, j), arith.const(0, FLOAT32), low)
        return lambda b, h, i, j: arith.select(seen(b, i, j), wide(x[b, h, i, j]), low)

    def decoding(self):
        """A few new tokens, turned by their positions, attend to a cache that they are appended to."""
        batch, pairs, group, new = self.sizes([1, 1, 2], [1, 2], [1, 2, 7], [1, 1, 1, 2])
        cached, size = self.sizes([15, 64, 100, 255, 520], [16, 32, 64, 64, 80, 128])
        cosines, sines = (self.weight(new, size, scale=0.7) for _ in range(2))

        def turned(count):
            x, half = self.heads(batch, count, new, size), size // 2

            def element(b, h, i, d):
                other = arith.select(d < half, -wide(x(b, h, i, d + half)), wide(x(b, h, i, d - half)))
                return wide(x(b, h, i, d)) * wide(cosines[i, d]) + other * wide(sines[i, d])

            result = self.each([batch, count, new, size], element, "turned")
            return lambda *at: result[at]

        def appended(latest):
            past = self.source([batch, pairs, cached, size], ordinary=self.clears)

            def element(b, h, i, d):
                return arith.select(i < cached, past[b, h, i, d], latest(b, h, i - cached, d))

            whole = compute([batch, pairs, cached + new, size], element, "cache")
            self.also += [whole] * self.chance(0.8)
            return lambda *at: whole[at]

        operands = (
            turned(pairs * group),
            appended(turned(pairs)),
            appended(self.heads(batch, pairs, new, size, self.clears)),
        )
        masks = self.rng.choice([[], [], ["padding"], ["bias"]])
        return self.attended((batch, pairs * group, new, cached + new), size, size, group, operands, masks)

    def linear(self, x, n):
        k, transposed = axis("k", x.shape[-1]), self.chance(0.5)
        w = self.weight(*(n, k.extent)[:: -1 if transposed else 1], scale=k.extent**-0.5)
        bias, shape = self.weight(n) if self.chance(0.6) else None, [*x.shape[:-1], n]

        def element(*at):
            return reduce("sum", wide(x[*at[:-1], k]) * wide(w[k, at[-1]] if transposed else w[at[-1], k]), [k])

        dot = compute(shape, element, "dot")
        return self.each(shape, lambda *at: dot[at] + wide(bias[at[-1]]) if bias else dot[at], "linear")

    def activated(self, x):
        function = self.rng.choice(
            [
                lambda z: z / (1 + arith.apply("exp", -z)),
                lambda z: 0.5 * z * (1 + arith.apply("erf", z * 0.5**0.5)),
                lambda z: 0.5 * z * (1 + arith.apply("tanh", 0.8 * z)),
                lambda z: arith.maximum(z, 0),
            ]
        )
        return self.each(x.shape, lambda *at: function(wide(x[at])), "activated")

    def normed(self, x):
        k, gain, centres = axis("k", x.shape[-1]), self.weight(x.shape[-1]), self.chance(0.5)
        total = compute(x.shape[:-1], lambda *at: reduce("sum", wide(x[*at, k]), [k]), "total")
        c = compute(x.shape, lambda *at: wide(x[at]) - total[at[:-1]] / k.extent if centres else wide(x[at]), "centred")
        power = compute(x.shape[:-1], lambda *at: reduce("sum", c[*at, k] * c[*at, k], [k]), "power")

        def element(*at):
            return c[at] / arith.apply("sqrt", power[at[:-1]] / k.extent + 0.01) * wide(gain[at[-1]])

        return self.each(x.shape, element, "normed")

    def feed_forward(self, x, residual):
        (hidden,) = self.sizes([*WIDTHS, 4 * x.shape[-1], 520])
        y = self.linear(x, hidden)
        y = self.activated(y) if self.chance(0.8) else y
        if self.chance(0.5):
            gate, up = y, self.linear(x, hidden)
            y = self.each(y.shape, lambda *at: wide(gate[at]) * wide(up[at]), "gated")
        if self.chance(0.5):
            down = self.linear(y, x.shape[-1])
            y = self.each(x.shape, lambda *at: wide(down[at]) + wide(residual[at]), "residual")
        if self.chance(0.2):
            return compute(y.shape[::-1], lambda *at: y[at[::-1]], "transposed")
        return y

    def products(self):
        x = self.source(self.sizes([17, 64, 100, 128, 256, 300, 520], WIDTHS))
        return self.feed_forward(self.normed(x) if self.chance(0.2) else x, x)

    def few_rows(self):
        x = self.source(self.sizes([1, 1, 1, 2, 3, 8, 16], [*WIDTHS, 512, 896]))
        return self.feed_forward(self.normed(x) if self.chance(0.7) else x, x)

    def depthwise(self):
        """Channels last, as it is between products."""
        batch, height, width, channels = self.sizes([1, 1, 2], [1, 7, 9, 14], [7, 14, 19, 28], [8, 24, 32, 96, 37])
        size, step = self.sizes([3, 3, 5, 7, 7], [1, 1, 1, 2])
        pad = self.rng.choice([size // 2] * 3 + [0] * (min(height, width) >= size))
        x, w = self.source([batch, height, width, channels]), self.weight(channels, size, size, scale=1 / size)

        def padded(b, row, col, c):
            inside = (row >= pad) & (row < height + pad) & (col >= pad) & (col < width + pad)
            return arith.select(inside, x[b, row - pad, col - pad, c], 0)

        image = compute([batch, height + 2 * pad, width + 2 * pad, channels], padded, "padded")
        dy, dx, bias = axis("dy", size), axis("dx", size), self.weight(channels)

        def window(b, row, col, c):
            return reduce("sum", wide(image[b, row * step + dy, col * step + dx, c]) * wide(w[c, dy, dx]), [dy, dx])

        sums = compute([batch, *((n - size) // step + 1 for n in image.shape[1:3]), channels], window, "sums")
        y = self.each(sums.shape, lambda *at: sums[at] + wide(bias[at[-1]]), "depthwise")
        y = self.rng.choice([self.normed, self.normed, self.activated, lambda y: y])(y)
        return self.feed_forward(y, y) if self.chance(0.25) else y

    def assert_matches(self, got, expected, context="", precision=None):
        super().assert_matches(map(blurred, got), map(blurred, expected), context, precision)


def blurred(array):
    """Whether an infinite value times a tiny weight is infinite or NaN depends on when the weight was rounded."""
    return np.where(np.isfinite(array), array, np.nan).astype(array.dtype)
