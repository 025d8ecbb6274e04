"""ONNX Runtime's normalisations, with the sums and look-ups before them."""

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node
from compiler.frontend.onnx.operators.elementwise import PLAIN
from compiler.frontend.onnx.operators.normalization import affine, from_axis, layer_norm
from compiler.ir import arith, tensor
from compiler.ir.dtype import FLOAT32, INT32
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops import nn
from compiler.ops.elementwise import broadcast_to, cast, elementwise, full, sigmoid
from compiler.ops.reduce import mean, moments
from compiler.ops.shape import reshape, strided_slice, take, transpose

_LAYER = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}


@contributes("LayerNormalization", attributes=_LAYER, domain="", limits="in the default domain, before opset 17")
def early_layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None) -> list[Tensor]:
    return layer_norm(node, x, scale, bias)


def _inverse_root(node: Node, squares: Tensor) -> Tensor:
    return elementwise(lambda v: 1 / arith.apply("sqrt", v + node["epsilon"]), squares, name=f"{node.name}_scale")


def _by_root_mean_square(node: Node, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """`x` over that root, and the root's inverse, in the working type."""
    wide = cast(x, x.dtype.working, node.name)
    inverse = _inverse_root(node, mean(elementwise(lambda v: v * v, wide, name=node.name), axes, True, node.name))
    return elementwise(arith.mul, wide, inverse, name=node.name), inverse


@contributes("SimplifiedLayerNormalization", attributes=_LAYER, domain="", limits="in the default domain")
def simplified_layer_norm(node: Node, x: Tensor, scale: Tensor) -> list[Tensor]:
    unit, inverse = _by_root_mean_square(node, x, from_axis(node, x))
    return [affine(unit, scale, None, scale.dtype, node.name), cast(inverse, node.dtype("stash_type"), node.name)]


def _total(node: Node, x: Tensor, *others: Tensor | None) -> Tensor:
    terms = [broadcast_to(other, x.shape, node.name) for other in others if other is not None]
    return elementwise(PLAIN["Sum"], x, *terms, name=f"{node.name}_sum")


@contributes("SkipLayerNormalization", attributes={"epsilon": 1e-12})
def skip_layer_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    total, name = _total(node, x, bias, skip), node.name
    result = affine(nn.standardize(total, [-1], node["epsilon"], name), scale, shift, x.dtype, name)
    centre, variance = moments(total, [-1], name)
    return [result, cast(centre, FLOAT32, name), cast(_inverse_root(node, variance), FLOAT32, name), total]


@contributes("SkipSimplifiedLayerNormalization", attributes={"epsilon": 1e-12})
def skip_simplified_layer_norm(node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None) -> list[Tensor]:
    total, name = _total(node, x, bias, skip), node.name
    unit, inverse = _by_root_mean_square(node, total, [-1])
    result = affine(unit, scale, None, x.dtype, name)
    return [result, full(inverse.shape, 0, FLOAT32, name), cast(inverse, FLOAT32, name), total]


@contributes("EmbedLayerNormalization", attributes={"epsilon": 1e-12, "mask_index_type": int})
def embed_layer_norm(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
) -> list[Tensor]:
    (batch, length), name = ids.shape, node.name
    if position_ids is not None:
        placed = take(positions, position_ids, name=name)
    elif length > positions.shape[0]:
        raise ValueError(f"it has embeddings for only {positions.shape[0]} positions")
    else:
        placed = strided_slice(positions, [slice(length)], name)
    if (segment_ids is None) != (segments is None):
        raise ValueError("segments need both their ids and their embeddings")
    segmented = take(segments, segment_ids, name=name) if segments and segment_ids else None
    total = _total(node, take(words, ids, name=name), placed, segmented)
    result = affine(nn.standardize(total, [-1], node["epsilon"], name), scale, shift, total.dtype, name)
    if mask is None:
        return [result, full((batch,), 0, INT32, name), total]
    shown, j = broadcast_to(mask, ids.shape, name), tensor.axis("k", length)
    counts = compute(
        (batch,), lambda b: tensor.reduce("sum", arith.cast(arith.equal(shown[b, j], 1), INT32), [j]), name
    )
    return [result, counts, total]


_GROUP = {"activation": 0, "channels_last": 1, "epsilon": 1e-5, "groups": 0}


@contributes("GroupNorm", attributes=_GROUP)
def group_norm(node: Node, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    name, groups = node.name, node["groups"]
    first = transpose(x, (0, 3, 1, 2), name) if node["channels_last"] else x
    batch, channels, height, width = first.shape
    grouped = reshape(first, (batch, groups, channels // groups, height, width), name)
    standard = reshape(nn.standardize(grouped, (2, 3, 4), node["epsilon"], name), first.shape, name)
    scale, shift = (reshape(vector, (channels, 1, 1), name) for vector in (scale, shift))

    def activated(value: Expr) -> Expr:
        return arith.cast(value * sigmoid(value) if node["activation"] else value, x.dtype)

    result = elementwise(activated, affine(standard, scale, shift, standard.dtype, name), name=name)
    return transpose(result, (0, 2, 3, 1), name) if node["channels_last"] else result


@contributes("SkipGroupNorm", attributes=_GROUP, limits="with channels last")
def skip_group_norm(
    node: Node, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor, bias: Tensor | None
) -> list[Tensor]:
    if not node["channels_last"]:
        raise ValueError("its channels must be last")
    skip = reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]), node.name) if len(skip.shape) == 2 else skip
    total = _total(node, x, bias, skip)
    return [group_norm(node, total, scale, shift), total]
