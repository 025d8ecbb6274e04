"""ONNX Runtime's attention operators. Where its documents leave a case open, its CPU kernels decide."""

import math
from collections.abc import Callable

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node, Unsupported
from compiler.ir import arith, sizes
from compiler.ir.dtype import INDEX
from compiler.ir.expr import TRUE, Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops import attention
from compiler.ops.attention import join_heads, split_heads
from compiler.ops.elementwise import broadcast_to, cast, elementwise, full
from compiler.ops.linalg import matmul
from compiler.ops.shape import concat, reshape, safe_index, split, stack

Shown = Callable[[Expr, Expr, Expr], Expr]  # whether, in a sequence of the batch, a query sees a key
_COMMON = {"num_heads": 0, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_NO_SHARING = "not with a cache of fixed length that `past_sequence_length` points into"
ATTENTION = _COMMON | {"do_rotary": 0, "past_present_share_buffer": 0}
ATTENTION_LIMITS = f"{_NO_SHARING}, with `do_rotary`, or with a mask of four dimensions"


def _scale(node: Node, query: Tensor) -> float:
    return node["scale"] or 1 / math.sqrt(query.shape[3])


def _shaped(x: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if not sizes.all_agree(x.shape, shape):
        raise ValueError(f"{what} must have the shape {list(shape)}, not {list(x.shape)}")
    return x


def _padding(mask: Tensor, batch: int, queries: int, keys: int) -> Shown:
    """A mask holds flags, or for each sequence the end of its keys and then perhaps their start."""
    match len(mask.shape):
        case 1 if mask.shape[0] == 2 * batch:
            return lambda b, _, j: (j < arith.cast(mask[b], INDEX)) & (j >= arith.cast(mask[b + batch], INDEX))
        case 1 if mask.shape[0] == 3 * batch + 2 or sizes.agree(mask.shape[0], batch):
            return lambda b, _, j: j < arith.cast(mask[b], INDEX)
        case 2 if mask.shape[1] == 1 and keys != 1:
            return lambda *_: TRUE
        case 2:
            rows = _shaped(mask, (batch, keys), "the mask")
            return lambda b, _, j: rows[b, j] > 0
        case 3:
            squares = _shaped(mask, (batch, queries, keys), "the mask")
            return lambda b, i, j: squares[b, i, j] > 0
        case 4:
            raise Unsupported("its mask has four dimensions")
    raise ValueError(f"a mask of shape {list(mask.shape)} does not fit {batch} sequences")


def _attend(
    node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None, past: int
) -> tuple[Tensor, Tensor]:
    """The result and the scores of Attention and MultiHeadAttention. `past` keys come before the first query."""
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    key = _shaped(key, (batch, heads, keys, width), "the keys")
    value = _shaped(value, (batch, heads, keys, value.shape[3]), "the values")
    shown = mask and _padding(mask, batch, queries, keys)
    added = bias and broadcast_to(bias, (batch, heads, queries, keys), node.name)

    def score(dot: Expr, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        result = dot * _scale(node, query)
        if added:
            result += arith.cast(added[b, h, i, j], dot.dtype)
        if shown:
            result += arith.select(shown(b, i, j), 0, arith.const(node["mask_filter_value"], dot.dtype))
        if not node["unidirectional"]:
            return result
        is_earlier = j <= i + past
        # Where there are more new keys than queries, the last query sees them all.
        return arith.select(
            is_earlier if keys == past + queries else is_earlier | (i >= queries - 1), result, -math.inf
        )

    scores = attention.scores(query, key, score, node.name)
    result = attention.weighted(attention.weights(scores, None, node.name), value, node.name)
    return join_heads(result, node.name), cast(scores, query.dtype, node.name)


def _biased(node: Node, parts: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    """Queries, keys and values of (batch, position, hidden), each with its share of the bias."""
    if bias is None:
        return parts
    shares = split(bias, [x.shape[2] for x in parts], 0, node.name)
    return [elementwise(arith.add, x, node.constants.fold(share), name=node.name) for x, share in zip(parts, shares)]


def _pick(x: Tensor, axis: int, count: int, name: str) -> list[Tensor]:
    """The `count` slices along an axis, without that axis."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [reshape(part, shape, name) for part in split(x, [1] * count, axis, name)]


@contributes(
    "Attention",
    attributes=ATTENTION | {"qkv_hidden_sizes": list[int], "rotary_embedding_dim": 0},
    limits=ATTENTION_LIMITS,
)
def projected_attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
) -> list[Tensor]:
    projected = matmul(x, weight, name=node.name)
    if bias is not None:
        projected = elementwise(arith.add, projected, bias, name=node.name)
    return attention_of_projection(node, projected, mask, past, attention_bias)


def attention_of_projection(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, attention_bias: Tensor | None
) -> list[Tensor]:
    """`projected` holds the queries, keys and values side by side."""
    if refused := next((key for key in ("do_rotary", "past_present_share_buffer") if node[key]), None):
        raise Unsupported(f"it sets `{refused}`")
    name = node.name
    parts = split(projected, node["qkv_hidden_sizes"] or [projected.shape[-1] // 3] * 3, 2, name)
    query, key, value = (split_heads(part, node["num_heads"], name) for part in parts)
    present = stack([key, value], 0, name) if past or node.wants(1) else None
    if past and present:
        present = concat([past, present], 3, name)
        key, value = _pick(present, 0, 2, name)
    result, _ = _attend(node, query, key, value, mask, attention_bias, past.shape[3] if past else 0)
    return [result, present] if present else [result]


@contributes("MultiHeadAttention", attributes=_COMMON, limits=_NO_SHARING)
def multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
) -> list[Tensor]:
    name, heads = node.name, node["num_heads"]

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        """From (batch, position, head, which, channel)."""
        return [reshape(part, (*x.shape[:2], x.shape[2] * x.shape[4]), name) for part in _pick(x, 3, count, name)]

    if key is None:
        query, key, value = unpacked(query, 3)
    elif value is None:
        key, value = unpacked(key, 2)
    if len(key.shape) == 4:  # a cache for cross-attention, which holds its bias already
        own = bias and split(bias, [query.shape[2], bias.shape[0] - query.shape[2]], 0, name)[0]
        query = split_heads(_biased(node, [query], own)[0], heads, name)
    else:
        query, key, value = (split_heads(x, heads, name) for x in _biased(node, [query, key, value], bias))
    if past_key and past_value:
        key, value = concat([past_key, key], 2, name), concat([past_value, value], 2, name)
    elif past_key or past_value:
        raise ValueError("past keys and past values must come together")
    result, scores = _attend(node, query, key, value, mask, attention_bias, past_key.shape[2] if past_key else 0)
    return [result, key, value, scores]


@contributes(
    "RotaryEmbedding",
    attributes={"interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0},
)
def rotary_embedding(node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if node["scale"] != 1:
        raise Unsupported("it has a scale, which ONNX Runtime documents and ignores")
    name, half = node.name, node["rotary_embedding_dim"] // 2
    by_heads = x
    if len(x.shape) == 3:
        by_heads = split_heads(x, node["num_heads"] if half else x.shape[2] // (2 * cos.shape[1]), name)
    batch, _, length, width = by_heads.shape
    is_offset = len(positions.shape) < 2  # one number: where every sequence starts
    given = reshape(positions, (), name) if is_offset else _shaped(positions, (batch, length), "the positions")

    def row(b: Expr, i: Expr) -> Expr:
        return safe_index(arith.cast(given[()], INDEX) + i if is_offset else given[b, i], cos.shape[0], "clip")

    turned = attention.rotate(by_heads, cos, sin, row, half or width // 2, bool(node["interleaved"]), name)
    return join_heads(turned, name) if len(x.shape) == 3 else turned


@contributes(
    "GroupQueryAttention",
    attributes={"num_heads": 0, "kv_num_heads": 0, "scale": 0.0, "softcap": 0.0, "causal": 1, "local_window_size": -1}
    | {"do_rotary": 0, "rotary_interleaved": 0, "smooth_softmax": -1, "qk_output": 0, "sliding_window_cache": 0}
    | {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0, "qk_norm_epsilon": 1e-6},
    limits="not with a quantised or sliding cache, norms of queries and keys, `query_seqlens` or `output_qk`",
)
def group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """Sequence `b` has `last_keys[b] + 1` keys. The new ones are the last of those, unless it is a padded prompt."""
    if node["sliding_window_cache"] or {node["k_quant_type"], node["v_quant_type"]} != {"NONE"}:
        raise Unsupported("its cache is quantised or slides")
    name, heads, shared, window = node.name, node["num_heads"], node["kv_num_heads"], node["local_window_size"]
    if window == 0 or (window > 0 and not node["causal"]):
        raise ValueError("a window must be causal and not empty")
    if key is None or value is None:
        width = query.shape[2] // (heads + 2 * shared)
        query, key, value = split(query, [heads * width, shared * width, shared * width], 2, name)
    query = split_heads(query, heads, name)
    batch, _, length, width = query.shape
    key, value = (_shaped(split_heads(x, shared, name), (batch, shared, length, width), x.name) for x in (key, value))
    if (past_key is None) != (past_value is None):
        raise ValueError("past keys and past values must come together")
    past = past_key.shape[2] if past_key else 0
    keys = _cache_length(node, total, past, length)
    # A lone sequence's state grows in place, which holds only while it has no padding.
    appends = past_key is not None and past_key.name in node.constants.state and keys != past and batch <= 1
    last = reshape(last_keys, (batch,), name)

    def end(b: Expr) -> Expr:
        return arith.clamp(arith.cast(last[b], INDEX) + 1, 1, keys)

    def start(b: Expr) -> Expr:
        return sizes.expression(past) if appends else arith.clamp(end(b) - length, 0, past)

    if node["do_rotary"]:
        if cos is None or sin is None:
            raise ValueError("`do_rotary` needs the tables of cosines and sines")
        given = positions and _shaped(positions, (batch, length), "the positions")

        def row(b: Expr, i: Expr) -> Expr:
            place = start(b) + i
            if given:  # of which a prompt uses only the first
                is_prompt = arith.equal(arith.cast(total[[0] * len(total.shape)], INDEX), length)
                place = arith.select(is_prompt, arith.cast(given[0, 0], INDEX) + i, arith.cast(given[b, i], INDEX))
            return safe_index(place, cos.shape[0], "clip")

        how = (cos, sin, row, cos.shape[-1], bool(node["rotary_interleaved"]), name)
        query, key = attention.rotate(query, *how), attention.rotate(key, *how)
    if past_key and past_value and appends:
        key, value = concat([past_key, key], 2, name), concat([past_value, value], 2, name)
    elif past_key and past_value:
        key, value = (_inserted(old, new, start, keys, name) for old, new in ((past_key, key), (past_value, value)))
    added = bias and broadcast_to(bias, (batch, heads, length, bias.shape[-1]), name)

    def score(dot: Expr, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        result = dot * _scale(node, query)
        if node["softcap"] > 0:
            result = arith.apply("tanh", result / node["softcap"]) * node["softcap"]
        if added:
            result += arith.cast(added[b, h, i, arith.minimum(j, added.shape[3] - 1)], dot.dtype)
        shown = j < (arith.minimum(start(b) + i + 1, end(b)) if node["causal"] else end(b))
        if window > 0:
            shown &= j > start(b) + i - window
        result = arith.select(shown, result, -math.inf)
        # This hides no more, but depends on no data, so that a kernel can skip those keys.
        return arith.select(j <= i + (keys - length), result, -math.inf) if node["causal"] else result

    if sinks is not None:
        sinks = _shaped(sinks, (heads,), "the sinks")
    elif node["smooth_softmax"] == 1:
        sinks = full((heads,), 0, query.dtype, name)
    weights = attention.weights(attention.scores(query, key, score, name), sinks, name)
    mixed = attention.weighted(weights, value, name)

    def result(b: Expr, h: Expr, i: Expr, c: Expr) -> Expr:
        sees_any = start(b) + i - window < end(b) - 1 if window > 0 else TRUE  # not so far into the padding
        is_in_order = arith.equal(arith.maximum(end(b) - length, 0), past) if appends else TRUE
        return arith.select(is_in_order, arith.select(sees_any, mixed[b, h, i, c], 0), math.nan)

    return [join_heads(compute(mixed.shape, result, name), name), key, value]


def _cache_length(node: Node, total: Tensor, past: int, length: int) -> int:
    """A cache that has room for the new keys keeps its length."""
    if (known := node.constants.numbers(total)) is None:
        return past + length
    wanted = sizes.whole(known.item())
    if sizes.most(wanted - past) <= 0 <= sizes.most(wanted - length):
        return past
    if not sizes.agree(wanted, past + length):
        raise ValueError(f"the total length, {wanted}, does not fit {past} past keys and {length} new ones")
    return past + length


def _inserted(past: Tensor, new: Tensor, start: Callable[[Expr], Expr], keys: int, name: str) -> Tensor:
    """Each sequence's past entries up to its `start`, then its new ones, then zeros."""
    batch, heads, length, width = new.shape
    old = _shaped(past, (batch, heads, past.shape[2], width), past.name)

    def element(b: Expr, h: Expr, j: Expr, c: Expr) -> Expr:
        i = j - start(b)
        added = arith.select(i < length, new[b, h, arith.clamp(i, 0, length - 1), c], 0)
        return arith.select((i < 0) & (j < old.shape[2]), old[b, h, j, c], added)

    return compute((batch, heads, keys, width), element, name)
