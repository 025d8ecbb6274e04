"""Constants, shapes, and operators that move elements to fixed places."""

import math

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, FLOAT64, INDEX, INT64
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, maximum, minimum, most
from compiler.ir.tensor import Tensor, compute
from compiler.ops import shape as ops
from compiler.ops.compaction import count_of
from compiler.ops.elementwise import broadcast_shapes, broadcast_to, full

KNOWN = "`{}` must not depend on the data".format


def scalar(x: Tensor) -> Expr:
    """The one element of a tensor of any rank."""
    if x.size != 1:
        raise ValueError(f"{x.name!r} must be one number, but has the shape {list(x.shape)}")
    return x[(0,) * len(x.shape)] if x.data is None else arith.const(x.data.item(), x.dtype)


@converts("Constant", limits="dense")
def constant(node: Node) -> Tensor:
    (attribute,) = node.proto.attribute
    if attribute.name == "sparse_value":
        raise Unsupported("its value is a sparse tensor")
    dtype = INT64 if "int" in attribute.name else FLOAT32 if "float" in attribute.name else None
    return node.constant(node[attribute.name], dtype)


@converts("ConstantOfShape", limits=KNOWN("input"))
def constant_of_shape(node: Node, _: Tensor) -> Tensor:
    value = scalar(node.constant(0, FLOAT32) if node["value"] is None else node.constant(node["value"]))
    return compute(node.ints("input"), lambda *_: value, node.name)


@converts("Shape")
def shape(node: Node, x: Tensor) -> Tensor:
    extents = x.shape[node["start"] : node["end"]]
    return node.constants.of_elements(
        [arith.cast(extent, INT64) for extent in extents], [len(extents)], INT64, node.name
    )


@converts("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return node.constants.of_elements([arith.cast(x.size, INT64)], [], INT64, node.name)


@converts("Range", limits="its inputs must not depend on the data")
def arange(node: Node, first: Tensor, *_: Tensor) -> Tensor:
    start, limit, delta = map(node.number, ("start", "limit", "delta"))
    if any(isinstance(one, Size) for one in (start, limit, delta)):
        start, limit, delta = (one if isinstance(one, Size) or one % 1 else int(one) for one in (start, limit, delta))
    is_whole = not any(isinstance(one, float) for one in (start, limit, delta))
    count = -((start - limit) // delta) if is_whole else math.ceil((limit - start) / delta)
    wide = FLOAT64 if first.dtype is FLOAT64 else FLOAT32 if first.dtype.is_float else INDEX
    shape = [maximum(count, 0)]
    return compute(shape, lambda i: arith.cast(arith.cast(i, wide) * delta + start, first.dtype), node.name)


@converts("EyeLike")
def eye_like(node: Node, x: Tensor) -> Tensor:
    dtype = node.dtype("dtype", x.dtype)
    return compute(x.shape, lambda row, column: arith.cast(arith.equal(column - row, node["k"]), dtype), node.name)


@converts("Reshape", limits=KNOWN("shape"))
def reshape(node: Node, x: Tensor, _: Tensor) -> Tensor:
    sizes = node.ints("shape")
    if not node["allowzero"]:
        sizes = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(sizes)]
    return x if tuple(sizes) == x.shape else ops.reshape(x, sizes, node.name)


@converts("Flatten")
def flatten(node: Node, x: Tensor) -> Tensor:
    axis = node["axis"] if node["axis"] == len(x.shape) else ops.normal_axis(node["axis"], len(x.shape))
    return ops.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])], node.name)


@converts("Squeeze", limits=KNOWN("axes"))
def squeeze(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    return ops.squeeze(x, None if node.known("axes") is None else node.ints("axes"), node.name)


@converts("Unsqueeze", limits=KNOWN("axes"))
def unsqueeze(node: Node, x: Tensor, *_: Tensor) -> Tensor:
    return ops.unsqueeze(x, node.ints("axes"), node.name)


@converts("Transpose")
def transpose(node: Node, x: Tensor) -> Tensor:
    return ops.transpose(x, node["perm"], node.name)


@converts("Expand", limits=KNOWN("shape"))
def expand(node: Node, x: Tensor, _: Tensor) -> Tensor:
    sizes = broadcast_shapes(x.shape, node.ints("shape"))
    return x if sizes == x.shape else broadcast_to(x, sizes, node.name)


@converts("Tile", limits=KNOWN("repeats"))
def tile(node: Node, x: Tensor, _: Tensor) -> Tensor:
    return ops.tile(x, node.ints("repeats"), node.name) if x.size else _empty_tile(node, x)


def _empty_tile(node: Node, x: Tensor) -> Tensor:
    return full([a * b for a, b in zip(x.shape, node.ints("repeats"), strict=True)], 0, x.dtype, node.name)


@converts("Concat")
def concat(node: Node, *parts: Tensor) -> Tensor:
    return ops.concat([part for part in parts if part.shape != (0,)] or parts, node["axis"], node.name)


@converts("Split", limits=KNOWN("split"))
def split(node: Node, x: Tensor, *_: Tensor | None) -> list[Tensor]:
    extent, count = x.shape[ops.normal_axis(node["axis"], len(x.shape))], len(node.proto.output)
    each = -(-extent // count)
    sizes = node.ints("split") or [maximum(minimum(each, extent - part * each), 0) for part in range(count)]
    return ops.split(x, sizes, node["axis"], node.name)


def _bounds(node: Node, name: str, x: Tensor) -> list[int]:
    """Those that come from data become sizes, cut off just beyond either end of the longest axis."""
    given = node.input(name)
    if given is None or len(given.shape) != 1 or node.constants.numbers(given) is not None:
        return node.ints(name)
    reach = max(map(most, x.shape), default=0) + 1
    clamped = [arith.clamp(arith.cast(given[n], INT64), -reach, reach) for n in range(given.shape[0])]
    return [count_of(bound + reach, 2 * reach, f"{node.name}_{name}") - reach for bound in clamped]


@converts("Slice", limits="the axes and the steps must not depend on the data")
def strided_slice(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    starts, ends = _bounds(node, "starts", x), _bounds(node, "ends", x)
    axes = ops.normal_axes(node.ints("axes") or range(len(starts)), len(x.shape))
    slices = [slice(None)] * len(x.shape)
    for axis, start, end, step in zip(axes, starts, ends, node.ints("steps") or [1] * len(starts), strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX starts at that element.
        slices[axis] = slice(start if step > 0 else maximum(start, -x.shape[axis]), end, step)
    return ops.strided_slice(x, slices, node.name)


@converts("Pad", limits=KNOWN("pads"))
def pad(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    amounts = node.ints("pads")
    axes = ops.normal_axes(node.ints("axes") or None, len(x.shape))
    if len(amounts) != 2 * len(axes):
        raise ValueError(f"`pads` has {len(amounts)} numbers for {len(axes)} axes")
    before, after = [0] * len(x.shape), [0] * len(x.shape)
    for axis, low, high in zip(axes, amounts, amounts[len(axes) :]):
        before[axis], after[axis] = low, high
    if node["mode"] != "constant" and any(amount < 0 for amount in amounts):
        # Cropping comes first, so that the edge that is repeated or mirrored is the cropped one.
        x = ops.pad(x, [min(low, 0) for low in before], [min(high, 0) for high in after], name=node.name)
        before, after = [max(low, 0) for low in before], [max(high, 0) for high in after]
    given = node.input("constant_value")
    value = scalar(given) if given is not None and given.size else node["value"] or 0
    return ops.pad(x, before, after, value, node["mode"], node.name) if any(before + after) else x


@converts("Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    def element(*at: Expr) -> Expr:
        diagonal, limit = arith.cast(at[-1] - at[-2], INT64), 0 if k is None else scalar(k)
        return arith.select(diagonal >= limit if node["upper"] else diagonal <= limit, x[at], 0)

    return compute(x.shape, element, node.name)


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, node["blocksize"]
    depth = channels // block**2
    if node["mode"] == "CRD":
        sizes, order = (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3)
    else:
        sizes, order = (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2)
    moved = ops.transpose(ops.reshape(x, sizes, node.name), order, node.name)
    return ops.reshape(moved, (batch, depth, height * block, width * block), node.name)


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, node["blocksize"]
    tiles = ops.reshape(x, (batch, channels, height // block, block, width // block, block), node.name)
    moved = ops.transpose(tiles, (0, 1, 3, 5, 2, 4) if node["mode"] == "CRD" else (0, 3, 5, 1, 2, 4), node.name)
    return ops.reshape(moved, (batch, channels * block**2, height // block, width // block), node.name)
