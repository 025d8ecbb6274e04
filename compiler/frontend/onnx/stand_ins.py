"""Restates a node for ONNX Runtime, which has few kernels for bfloat16 and takes some quantised products inexactly."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto

from compiler.ir.arrays import is_float
from compiler.ir.dtype import BFLOAT16

Values: TypeAlias = dict[str, Any]  # arrays, or lists of them for a sequence
Run: TypeAlias = Callable[[NodeProto, Values], Values]

# By operator: the position of each operand of bytes, and that of its zero point.
BYTE_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((0, 2), (1, 3))),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((0, 2), (3, 5))),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "DynamicQuantizeMatMul": ((1, 3),),
    "QAttention": ((0, 6), (1, 7)),
}
_RESULT_ZEROS = {"QLinearMatMul": 7, "QLinearConv": 7, "QGemm": 8}


def run_exactly(run: Run, node: NodeProto, given: Values) -> Values:
    """The results that the node's specification gives, from a `run` of the node that stands in for it."""
    stand_in = NodeProto()
    stand_in.CopyFrom(node)
    drop_accuracy_level(stand_in)
    fed = {name: value.astype(np.float32) if is_bfloat16(value) else value for name, value in given.items()}
    flips_result = node.op_type in BYTE_PRODUCTS and _make_unsigned(stand_in, fed)
    results = run(stand_in, fed)
    if flips_result:
        return {name: _flipped(value, np.int8) for name, value in results.items()}
    if _gives_bfloat16(node, given):
        return {name: _rounded(value) for name, value in results.items()}
    return results


def drop_accuracy_level(node: NodeProto) -> bool:
    """It lets ONNX Runtime round a product's activations, to bytes at most. Returns whether the node had one."""
    levels = [one for one in node.attribute if one.name == "accuracy_level" and one.i > 1]
    for level in levels:
        node.attribute.remove(level)
    return bool(levels)


def is_bfloat16(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == BFLOAT16.numpy


def _gives_bfloat16(node: NodeProto, given: Mapping[str, Any]) -> bool:
    if node.op_type == "Cast" or any(one.name in ("output_dtype", "dtype") and one.i for one in node.attribute):
        return False
    values = [given[node.input[1]]] if node.op_type == "CastLike" else given.values()
    return is_bfloat16(next((one for one in values if isinstance(one, np.ndarray) and is_float(one)), None))


def _rounded(value: Any) -> Any:
    return value.astype(BFLOAT16.numpy) if isinstance(value, np.ndarray) and value.dtype == np.float32 else value


def _make_unsigned(node: NodeProto, fed: Values) -> bool:
    """Without VNNI, sums of two products saturate unless both bytes are unsigned. Returns whether the result moved."""
    originals = dict(fed)

    def shift(position: int, otherwise: np.ndarray | None = None) -> bool:
        name = node.input[position] if position < len(node.input) else ""
        if (value := originals.get(name, otherwise)) is None or value.dtype != np.int8:
            return False
        node.input.extend([""] * (position + 1 - len(node.input)))
        node.input[position] = f"{name} unsigned {position}"
        fed[node.input[position]] = _flipped(value, np.uint8)
        return True

    for operand, zero in BYTE_PRODUCTS[node.op_type]:
        if shift(operand):
            shift(zero, np.zeros((), np.int8))
    flips_result = node.op_type in _RESULT_ZEROS and shift(_RESULT_ZEROS[node.op_type])
    for name in originals.keys() - set(node.input):
        del fed[name]
    return flips_result


def _flipped(array: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    return np.asarray(array.view(np.uint8) ^ np.uint8(128)).view(dtype)
