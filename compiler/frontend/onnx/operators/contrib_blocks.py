"""ONNX Runtime's products and look-ups with weights that are quantised in blocks, several to a byte."""

import math

import numpy as np

from compiler.frontend.onnx.contrib import contributes
from compiler.frontend.onnx.node import Node, Unsupported
from compiler.ir import arith, index
from compiler.ir.dtype import INDEX, UINT8, DType
from compiler.ir.expr import Expr, Read
from compiler.ir.tensor import Tensor, compute
from compiler.ops.elementwise import broadcast_to, elementwise, full
from compiler.ops.linalg import matmul
from compiler.ops.quantization import dequantize
from compiler.ops.shape import normal_axis, reshape, take

BITS = "2, 4 or 8 bits; weights of 2 bits are stored in 4"
# What MatMulBnb4's codes stand for, by `quant_type`: bitsandbytes' FP4, and the NF4 of QLoRA.
_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)
CODEBOOKS = (
    [sign * value / 12 for sign in (1.0, -1.0) for value in _FP4],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def _weight(x: Tensor) -> Tensor | None:
    """The constant that has the elements of `x` in their order. A tied embedding is a reshape of the head's weights."""
    while isinstance(x.body, Read) and (source := x.body.tensor).size == x.size:
        if x.body.args != tuple(index.unflatten(index.flatten(x.axes, x.shape), source.shape)):
            return None
        x = source
    return None if x.data is None else x


def _shaped(node: Node, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.size != math.prod(shape):
        raise ValueError(f"{x.name!r} must hold {' x '.join(map(str, shape))} numbers")
    if (weight := _weight(x)) is None:
        return reshape(x, shape, x.name)
    return weight if weight.shape == shape else node.constants.derived(weight, shape, lambda data: data.reshape(shape))


def _unpacked(node: Node, x: Tensor, shape: tuple[int, ...], width: int, bits: int, high_first: bool = False) -> Tensor:
    """Numbers of `bits` bits from rows of `width` bytes, which may end in padding."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"its weights have {bits} bits", "Quantise the model to 4 or 8 bits.")
    *outer, count = shape
    if x.dtype is not UINT8 or x.size != math.prod(outer) * width:
        raise ValueError(f"{x.name!r} must hold {' x '.join(map(str, (*outer, width)))} bytes")
    each, mask = 8 // bits, (1 << bits) - 1
    if each == 1 and count == width:
        return _shaped(node, x, shape)

    def unpack(data: np.ndarray) -> np.ndarray:
        fields = np.empty((*outer, width * each), np.uint8)
        for place in range(each):
            fields[..., each - 1 - place if high_first else place :: each] = data.reshape(*outer, width) >> place * bits
        fields &= mask
        return np.ascontiguousarray(fields[..., :count]).view((UINT8 if each == 1 else DType.UINT4).numpy)

    if weight := _weight(x):
        return node.constants.derived(weight, (shape, bits, high_first), unpack)
    rows = reshape(x, (*outer, width), x.name)

    def element(*at: Expr) -> Expr:
        place = each - 1 - at[-1] % each if high_first else at[-1] % each
        return arith.apply("shr", rows[(*at[:-1], at[-1] // each)], arith.cast(place * bits, UINT8)) & mask

    return compute(shape, element, x.name)


def _zero_points(node: Node, zeros: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """They are floats, or packed as the weights are, or else the middle of the range."""
    if zeros is None:
        return node.constant(1 << node["bits"] - 1, UINT8 if node["bits"] == 8 else DType.UINT4)
    if zeros.dtype.is_float:
        return _shaped(node, zeros, shape)
    return _unpacked(node, zeros, shape, -(-shape[-1] * node["bits"] // 8), node["bits"])


def _sizes(node: Node) -> tuple[int, int, int]:
    """The columns of the result, the depth of the sum, and the length of a block."""
    for name in ("N", "K", "block_size"):
        if node[name] < 1:
            raise ValueError(f"its attribute `{name}` must be at least 1")
    return node["N"], node["K"], node["block_size"]


_SIZES = {"K": 0, "N": 0, "block_size": 0}


@contributes(
    "MatMulNBits",
    attributes=_SIZES | {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
    limits=f"{BITS}. Activations keep their type at every `accuracy_level`. Not with `weight_prepacked`.",
)
def matmul_n_bits(
    node: Node, a: Tensor, b: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, bias: Tensor | None
) -> Tensor:
    if node["weight_prepacked"]:
        raise Unsupported("its weights are laid out for one GPU", "Export the model without prepacking them.")
    (columns, depth, block), name = _sizes(node), node.name
    blocks = -(-depth // block)
    if not b.size:  # a projection that is left out
        product = full((*a.shape[:-1], columns), 0, a.dtype, name)
    else:
        steps = _unpacked(node, b, (columns, depth), blocks * -(-block * node["bits"] // 8), node["bits"])
        scales, zeros = _shaped(node, scales, (columns, blocks)), _zero_points(node, zeros, (columns, blocks))
        if groups is not None:
            a, steps = _by_group(node, a, steps, groups)
        weights = dequantize(steps, scales, zeros, 1, block, a.dtype, f"{b.name}_real")
        product = matmul(a, weights, transpose_b=True, name=name)
    return elementwise(arith.add, product, broadcast_to(bias, (columns,), name), name=name) if bias else product


def _by_group(node: Node, a: Tensor, steps: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Both operands, with the summed axis sorted by GPTQ's `g_idx`, so that each group is a block again."""
    depth, known = steps.shape[1], node.constants.value(groups)
    if known is None or steps.data is None:
        raise Unsupported("with `g_idx`, that input and its weights must be constants")
    known, in_order = known.reshape(-1)[:depth], np.arange(depth) // node["block_size"]
    if np.array_equal(known, in_order):
        return a, steps
    order = np.argsort(known, kind="stable")
    if not np.array_equal(known[order], in_order) or a.shape[-1] != depth:
        raise Unsupported("its `g_idx` does not put `block_size` rows into each group")
    places = node.constants.share(order.astype(np.int32), f"{node.name}_order")
    moved = node.constants.derived(steps, order.tobytes(), lambda data: data.take(order, 1))
    return take(a, places, -1, "clip", node.name), moved


@contributes("MatMulBnb4", attributes=_SIZES | {"quant_type": 0, "transB": 1, "training_mode": 0})
def matmul_codebook(node: Node, a: Tensor, b: Tensor, largest: Tensor) -> Tensor:
    """Its blocks run on from one row to the next."""
    columns, depth, block = _sizes(node)
    if node["quant_type"] not in range(len(CODEBOOKS)):
        raise Unsupported(f"its `quant_type` is {node['quant_type']}")
    count, book = columns * depth, node.constant(CODEBOOKS[node["quant_type"]], a.dtype)
    codes, scales = _unpacked(node, b, (count,), -(-count // 2), 4, True), _shaped(node, largest, (-(-count // block),))

    def element(n: Expr, k: Expr) -> Expr:
        code = arith.cast(arith.cast(codes[n * depth + k], UINT8), INDEX)
        return book[arith.clamp(code, 0, 15)] * scales[(n * depth + k) // block]

    weights = compute((columns, depth), element, f"{b.name}_real")
    return matmul(a, weights, transpose_b=bool(node["transB"]), name=node.name)


@contributes(
    "GatherBlockQuantized",
    attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    limits=f"on integers of {BITS}",
)
def gather_blocks(node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    name, block = node.name, node["block_size"]
    axis, along = (normal_axis(node[key], len(data.shape)) for key in ("gather_axis", "quantize_axis"))
    if block < 1:
        raise ValueError("its attribute `block_size` must be at least 1")
    if data.dtype is UINT8:
        *outer, width = data.shape
        if along != len(outer):
            raise ValueError("bytes must be quantised along their last axis")
        data = _unpacked(node, data, (*outer, width * 8 // node["bits"]), width, node["bits"])
        shape = (*outer, -(-data.shape[-1] // block))
        scales, zeros = _shaped(node, scales, shape), _zero_points(node, zeros, shape)
    elif not data.dtype.is_nibble:
        raise ValueError("its table must hold 4-bit integers or bytes")
    rows = take(dequantize(data, scales, zeros, along, block, name=f"{data.name}_real"), indices, axis, name=name)

    def element(*at: Expr) -> Expr:
        row = arith.cast(indices[at[axis : axis + len(indices.shape)]], INDEX)
        return arith.select((row >= -data.shape[axis]) & (row < data.shape[axis]), rows[at], 0)

    return compute(rows.shape, element, name)
