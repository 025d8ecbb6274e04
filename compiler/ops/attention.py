"""Attention and rotary positions, on tensors of (batch, head, position, channel)."""

from collections.abc import Callable

from compiler.ir import arith, tensor
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops import nn
from compiler.ops.elementwise import cast, elementwise
from compiler.ops.linalg import product
from compiler.ops.reduce import reduce

Adjust = Callable[[Expr, Expr, Expr, Expr, Expr], Expr]  # a score, from its product and its batch, head, query and key


def split_heads(x: Tensor, heads: int, name: str) -> Tensor:
    """From (batch, position, head and channel)."""
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"shape {list(x.shape)} does not divide into {heads} heads")
    batch, length, hidden = x.shape
    width = hidden // heads
    return compute((batch, heads, length, width), lambda b, h, i, c: x[b, i, h * width + c], name)


def join_heads(x: Tensor, name: str) -> Tensor:
    """The inverse of `split_heads`."""
    batch, heads, length, width = x.shape
    return compute((batch, length, heads * width), lambda b, i, c: x[b, c // width, i, c % width], name)


def scores(query: Tensor, key: Tensor, adjust: Adjust, name: str) -> Tensor:
    """(batch, head, query, key), in the working type. Neighbouring heads share a head of keys if there are fewer."""
    batch, heads, length, width = query.shape
    if key.shape[3] != width or not key.shape[1] or heads % key.shape[1]:
        raise ValueError(f"queries of shape {list(query.shape)} do not fit keys of shape {list(key.shape)}")
    group, c = heads // key.shape[1], tensor.axis("k", width)

    def dot(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return tensor.reduce("sum", product(query[b, h, i, c], key[b, h // group, j, c], query.dtype.working), [c])

    dots = compute((batch, heads, length, key.shape[2]), dot, f"{name}_dots")
    return compute(dots.shape, lambda *at: adjust(dots[at], *at), f"{name}_scores")


def weights(scores: Tensor, sinks: Tensor | None, name: str) -> Tensor:
    """The softmax over the keys. `sinks` gives each head one more score, of a key that has no value."""
    if sinks is None:
        return nn.softmax(scores, name=f"{name}_softmax")
    most = reduce("max", scores, [3], True, f"{name}_max")
    sink = compute((scores.shape[1], 1, 1), lambda h, *_: arith.cast(sinks[h], scores.dtype), name)
    top = elementwise(arith.maximum, most, sink, name=f"{name}_max")
    raised = elementwise(lambda score, t: arith.apply("exp", score - t), scores, top, name=f"{name}_exp")
    total = reduce("sum", raised, [3], True, f"{name}_sum")
    return elementwise(
        lambda e, whole, s, t: e / (whole + arith.apply("exp", s - t)), raised, total, sink, top, name=name
    )


def weighted(weights: Tensor, value: Tensor, name: str) -> Tensor:
    batch, heads, length, keys = weights.shape
    group, j = heads // value.shape[1], tensor.axis("k", keys)
    narrow = cast(weights, value.dtype, f"{name}_weights")

    def element(b: Expr, h: Expr, i: Expr, c: Expr) -> Expr:
        return tensor.reduce("sum", narrow[b, h, i, j] * value[b, h // group, j, c], [j])

    return compute((batch, heads, length, value.shape[3]), element, name)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, row: Callable[[Expr, Expr], Expr], half: int, interleaved: bool, name: str
) -> Tensor:
    """Turns the first `half` pairs of channels by the angles in the tables' `row(batch, position)`.

    A pair is two neighbours if `interleaved`, and otherwise `half` apart.
    """
    if len(cos.shape) != 2 or cos.shape != sin.shape or not 0 < half <= min(cos.shape[1], x.shape[3] // 2):
        tables = f"tables of shapes {list(cos.shape)} and {list(sin.shape)}"
        raise ValueError(f"{tables} cannot turn {2 * half} of a head's {x.shape[3]} channels")
    wide = x.dtype.working

    def element(b: Expr, h: Expr, i: Expr, channel: Expr) -> Expr:
        c = channel % (2 * half)
        pair, side = (c // 2, c % 2) if interleaved else (c % half, c // half)
        partner = pair * 2 + 1 - side if interleaved else (1 - side) * half + pair
        own, other = (arith.cast(x[b, h, i, at], wide) for at in (channel, partner))
        cosine, sine = (arith.cast(table[row(b, i), pair], wide) for table in (cos, sin))
        turned = own * cosine + arith.select(side < 1, -other, other) * sine
        return arith.cast(arith.select(channel < 2 * half, turned, own), x.dtype)

    return compute(x.shape, element, name)
