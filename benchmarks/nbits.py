"""Other forms of a model whose weights are in MatMulNBits nodes: a peer's settings, and one to judge by."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def _products(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type == "MatMulNBits"]


def has_products(path: Path) -> bool:
    return bool(_products(onnx.load(path, load_external_data=False)))


def at_accuracy_level(path: Path, level: int) -> bytes:
    model = onnx.load(path)
    for node in _products(model):
        others = [attribute for attribute in node.attribute if attribute.name != "accuracy_level"]
        node.ClearField("attribute")
        node.attribute.extend([*others, helper.make_attribute("accuracy_level", level)])
    return model.SerializeToString()


def _nibbles(packed: np.ndarray, rows: int) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], -1).reshape(rows, -1).astype(np.float32)


def multiplied_out(path: Path) -> bytes:
    """With a plain MatMul for each, so that no contender's 4-bit kernel has a part in the reference."""
    model = onnx.load(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in _products(model):
        sizes = {attribute.name: attribute.i for attribute in node.attribute}
        if sizes["bits"] != 4 or any(node.input[4:]):
            raise ValueError(f"{node.name} has a bias, groups out of order, or other than 4 bits")
        packed, scales, *zeros = (numpy_helper.to_array(stored[name]) for name in node.input[1:4] if name)
        rows = sizes["N"]
        blocks = _nibbles(packed, rows).reshape(rows, -1, sizes["block_size"])
        blocks -= _nibbles(zeros[0], rows)[:, : blocks.shape[1], None] if zeros else 8
        weight = (blocks * scales.reshape(rows, -1, 1)).reshape(rows, -1)[:, : sizes["K"]].T
        name = f"{node.output[0]}.weight"
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(scales.dtype), name))
        node.CopyFrom(helper.make_node("MatMul", [node.input[0], name], node.output, node.name))
    return model.SerializeToString()
