"""Random ONNX graphs of the layers that have families of their own, in the spellings that exporters give them."""

import contextlib
import math

import numpy as np

from tests.property.graph_draws import EXACT, ROUNDS, SUMS, Drawing, Unfit

LENGTHS, HEAD_SIZES = (1, 5, 16, 33, 64, 77, 130), (8, 16, 20, 32, 64, 64, 128)


def draw_layers(seed):
    g = Drawing(seed, opset=23, most_elements=200_000)
    dtype = np.dtype(g.rng.choice([np.float16, np.float32]))
    while not g.nodes:
        with contextlib.suppress(Unfit):  # What was drawn until then stays.
            (transformer, transformer, decoder, convolutional)[seed % 4](g, dtype)
    g.finish(also_read=0.02)
    return g


def chance(g, share):
    return g.rng.random() < share


def weight(g, shape, dtype, scale=1.0):
    return g.constant(g.random(shape, dtype, scale))


def linear(g, x, columns):
    y = g.node("MatMul", x, weight(g, [x.shape[-1], columns], x.dtype, x.shape[-1] ** -0.5), rounding=SUMS)
    return g.node("Add", y, weight(g, [columns], x.dtype, 0.3), rounding=ROUNDS) if chance(g, 0.5) else y


def norm(g, x):
    gain = g.constant(1 + g.random(x.shape[-1:], x.dtype, 0.2))
    match g.rng.randrange(4):
        case 0:
            return g.node("LayerNormalization", x, gain, weight(g, x.shape[-1:], x.dtype, 0.2), rounding=SUMS)
        case 1:
            return g.node("RMSNormalization", x, gain, rounding=SUMS)
        case 2:
            steps = [
                "$wide = Cast<to=1>($x)  $square = Pow($wide, $two)  $mean = ReduceMean($square, $last)",
                "$safe = Add($mean, $small)  $root = Sqrt($safe)  $inverse = Reciprocal($root)",
                "$unit = Mul($wide, $inverse)  $back = CastLike($unit, $x)  $y = Mul($gain, $back)",
            ]
            numbers = {"two": g.ints(2), "small": g.constant(1e-3, np.float32), "last": g.ints([-1])}
            return g.block(steps, x=x, gain=gain, **numbers)
    return x


def activation(g, x):
    if chance(g, 0.4):
        return g.node("Mul", x, g.node("Sigmoid", x, rounding=SUMS), rounding=ROUNDS)
    op, attributes = g.rng.choice([("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("Relu", {})])
    return g.node(op, x, rounding=SUMS if op == "Gelu" else EXACT, **attributes)


def feed_forward(g, x):
    normed, hidden = norm(g, x), g.rng.choice([64, 96, 136, 256, 2 * x.shape[-1]])
    y = activation(g, linear(g, normed, hidden))
    if chance(g, 0.6):
        y = g.node("Mul", *g.rng.sample([y, linear(g, normed, hidden)], 2), rounding=ROUNDS)
    return g.node("Add", x, linear(g, y, x.shape[-1]), rounding=ROUNDS)


def split_heads(g, x, size):
    return g.node("Transpose", g.node("Reshape", x, g.ints([*x.shape[:2], -1, size])), perm=[0, 2, 1, 3])


def rotated(g, x, angles):
    half, last = x.shape[-1] // 2, g.ints([-1])
    low, high = (g.node("Slice", x, g.ints([start]), g.ints([start + half]), last) for start in (0, half))
    other = g.node("Concat", g.node("Neg", high), low, axis=-1)
    terms = [
        g.node("Mul", y, g.rows(f(angles).astype(x.dtype), x.shape[2]), rounding=ROUNDS)
        for y, f in ((x, np.cos), (other, np.sin))
    ]
    return g.node("Add", *terms, rounding=ROUNDS)


def repeated(g, x, group):
    batch, pairs, length, size = x.shape
    wider = g.node("Expand", g.node("Unsqueeze", x, g.ints([2])), g.ints([batch, pairs, group, length, size]))
    return g.node("Reshape", wider, g.ints([batch, pairs * group, length, size]))


def visible(g, batch, queries, keys, may_be_empty):
    """Which keys each query sees. With `may_be_empty`, some queries may see none."""
    if any(type(extent) is not int for extent in (batch, queries, keys)):
        return _visible_at_any_size(g, batch, queries, keys, may_be_empty)
    causal = np.tri(queries, keys, keys - queries, dtype=bool)
    padding = np.arange(keys) < g.numbers.integers(0 if may_be_empty else 1, keys + 1, (batch, 1, 1, 1))
    match g.rng.randrange(6):
        case 0 | 1:
            return g.constant(causal)
        case 2:
            return g.constant(causal & ~np.tri(queries, keys, keys - queries - g.rng.choice([1, 9, 40]), dtype=bool))
        case 3:
            return g.input(padding)
        case 4:
            return g.node("And", g.constant(causal), g.input(padding[..., :: -1 if may_be_empty else 1].copy()))
    some = g.numbers.random((queries, keys)) < g.numbers.random((queries, 1))
    return g.given(some | np.eye(queries, keys, dtype=bool) & (not may_be_empty))


def _visible_at_any_size(g, batch, queries, keys, may_be_empty):
    """The masks that exporters compute from shapes, and those that callers give."""

    def padding(batch, _, __, keys):
        return np.arange(keys) < g.numbers.integers(0 if may_be_empty else 1, keys + 1, (batch, 1, 1, 1))

    if (kind := g.rng.randrange(5)) == 0:
        return g.input(g.shaped([batch, 1, 1, keys], padding))
    if kind == 1:
        return g.input(g.shaped([queries, keys], lambda rows, n: np.tri(rows, n, n - rows, dtype=bool)))
    rows, end = (g.node("Squeeze", g.ints([extent])) for extent in (queries, keys))
    first = g.node("Sub", end, rows)
    if kind == 2:
        seen = g.node("Trilu", g.node("Expand", g.constant(True), g.ints([queries, keys])), first, upper=0)
    else:
        own, others = (g.node("Range", start, end, g.ints(1)) for start in (first, g.ints(0)))
        seen = g.node("LessOrEqual", others, g.node("Unsqueeze", own, g.ints([1])))
    return g.node("And", seen, g.input(g.shaped([batch, 1, 1, keys], padding))) if kind == 3 else seen


def spelled_out(g, q, k, v):
    (batch, heads, queries, size), keys, dtype = q.shape, k.shape[2], q.dtype
    if k.shape[1] < heads:
        k, v = (repeated(g, x, heads // k.shape[1]) for x in (k, v))
    steps, given = ["$t = Transpose<perm=[0, 1, 3, 2]>($k)"], {"q": q, "k": k, "v": v}
    how, factor = g.rng.choice(
        [
            ("$a = Mul($q, $c)  $b = Mul($t, $c)  $s0 = MatMul($a, $b)", size**-0.25),
            ("$a = Mul($q, $c)  $s0 = MatMul($a, $t)", size**-0.5),
            ("$a = MatMul($q, $t)  $s0 = Mul($a, $c)", size**-0.5),
            ("$a = MatMul($q, $t)  $s0 = Div($a, $c)", size**0.5),
            ('$a = Einsum<equation="bhid,bhjd->bhij">($q, $k)  $s0 = Mul($c, $a)', size**-0.5),
        ]
    )
    steps, given["c"] = [*steps * ("$t" in how), how], g.constant(factor, dtype)
    if chance(g, 0.15):
        steps.append("$d = Div($s0, $cap)  $e = Tanh($d)  $s1 = Mul($e, $cap)")
        given["cap"] = g.constant(3, dtype)
    else:
        steps.append("$s1 = Identity($s0)")
    if chance(g, 0.2):
        steps.append("$s2 = Add($s1, $bias)")
        given["bias"] = g.given(g.random([1, heads, g.rng.choice([1, queries]), keys], dtype))
    else:
        steps.append("$s2 = Identity($s1)")
    low, clears = g.rng.choice([-math.inf, float(np.finfo(dtype).min), -1e4]), chance(g, 0.4)
    if mask := g.rng.choice([None, "chosen", "added", "added"]):
        # A row that a finite mask fills is an even one only if the mask swallows the scores.
        is_defined = clears if low == -math.inf else mask == "chosen" or low < -1e30
        given |= {"seen": visible(g, batch, queries, keys, is_defined), "low": g.constant(low, dtype)}
    if mask == "added":
        steps.append("$mask = Where($seen, $zero, $low)  $s3 = Add($s2, $mask)")
    else:
        steps.append("$s3 = Where($seen, $s2, $low)" if mask else "$s3 = Identity($s2)")
    steps.append("$w = Cast<to=1>($s3)  $p = Softmax($w)" if chance(g, 0.3) else "$p = Softmax<axis=-1>($s3)")
    steps.append("$p1 = CastLike($p, $v)")
    steps.append("$nan = IsNaN($p1)  $p2 = Where($nan, $zero, $p1)" if clears else "$p2 = Identity($p1)")
    given |= {"zero": g.constant(0, dtype)} if clears or mask == "added" else {}
    return g.block([*steps, "$y = MatMul($p2, $v)"], **given)


def as_operator(g, q, k, v):
    batch, _, queries, _ = q.shape
    attributes = {"softcap": 3.0} if chance(g, 0.2) else {}
    if getattr(queries, "each", queries) == getattr(k.shape[2], "each", k.shape[2]) and chance(g, 0.5):
        return g.node("Attention", q, k, v, is_causal=1, rounding=SUMS, **attributes)
    if chance(g, 0.5):
        return g.node("Attention", q, k, v, rounding=SUMS, **attributes)
    seen = g.node("Expand", visible(g, batch, queries, k.shape[2], False), g.ints([batch, 1, queries, k.shape[2]]))
    return g.node("Attention", q, k, v, seen, rounding=SUMS, **attributes)


def attention(g, x, cached):
    pairs, group, size = g.rng.choice([1, 2, 3]), g.rng.choice([1, 1, 2, 4]), g.rng.choice(HEAD_SIZES)
    normed, (batch, length, width) = norm(g, x), x.shape
    q, k, v = (split_heads(g, linear(g, normed, heads * size), size) for heads in (pairs * group, pairs, pairs))
    if chance(g, 0.5):
        angles = np.tile(g.numbers.uniform(0, 6, (length, size // 2)), 2)
        q, k = rotated(g, q, angles), rotated(g, k, angles)
    if cached:
        k, v = (g.cache(y, cached) for y in (k, v))
        g.exposed += [k, v] * chance(g, 0.8)
    y = g.rng.choice([spelled_out] * 4 + [as_operator])(g, q, k, v)
    y = g.node("Reshape", g.node("Transpose", y, perm=[0, 2, 1, 3]), g.ints([batch, length, -1]))
    return g.node("Add", x, linear(g, y, width), rounding=ROUNDS) if chance(g, 0.4) else y


def transformer(g, dtype):
    x = g.input(g.random([g.rng.choice([1, 1, 2]), g.rng.choice(LENGTHS), g.rng.choice([32, 64, 72, 128])], dtype))
    feed_forward(g, x) if chance(g, 0.25) else attention(g, x, g.rng.choice([0, 0, 0, 0, 24]))


def decoder(g, dtype):
    x = g.input(g.random([g.rng.choice([1, 1, 3]), g.rng.choice([1, 1, 1, 2]), g.rng.choice([64, 136, 256])], dtype))
    feed_forward(g, x) if chance(g, 0.4) else attention(g, x, g.rng.choice([7, 64, 127, 300]))


def convolutional(g, dtype):
    channels, size, step = g.rng.choice([8, 24, 32, 96, 20]), g.rng.choice([3, 3, 5, 7]), g.rng.choice([1, 1, 1, 2])
    x = g.input(g.random([g.rng.choice([1, 2]), channels, g.rng.choice([7, 9, 14]), g.rng.choice([7, 14, 17])], dtype))
    depthwise(g, x, size, step)


def depthwise(g, x, size, step):
    channels, dtype = x.shape[1], x.dtype
    if chance(g, 0.6):  # which makes it channels-last
        x = g.node("Conv", x, weight(g, [channels, channels, 1, 1], dtype, channels**-0.5), rounding=SUMS)
    filters = weight(g, [channels, 1, size, size], dtype, 1 / size), weight(g, [channels], dtype)
    y = g.node("Conv", x, *filters, group=channels, pads=[size // 2] * 4, strides=[step] * 2, rounding=SUMS)
    if chance(g, 0.5):
        g.node("Transpose", feed_forward(g, g.node("Transpose", y, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])
    else:
        g.node("Conv", activation(g, y), weight(g, [32, channels, 1, 1], dtype, channels**-0.5), rounding=SUMS)
