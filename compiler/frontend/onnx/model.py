"""An ONNX model in memory: a light protobuf of its structure, and its weights as arrays."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from compiler.findings import NOWHERE, Code, Origin, Rejected, finding
from compiler.ir.dtype import DType

EXPORT_AGAIN = "Export the model again, and run onnx.checker.check_model on it."
QUANTISE_AGAIN = "Quantise the original model to int8 or int4 instead, or export it in float16 or bfloat16."
TENSORFLOW = "tuneyard-tensorflow"  # the producer of a model that we converted
INLINE_BYTES = 4096  # shape inference reads the values of small weights, so a skeleton keeps them

ExternalData = Callable[[str], bytes]  # the content of the file that a tensor names


@dataclass(frozen=True, eq=False)
class Model:
    """`proto` has no initializers, no external data and no Constant nodes of tensors; its nodes have unique names."""

    name: str
    proto: ModelProto
    weights: dict[str, np.ndarray]

    @property
    def from_tensorflow(self) -> bool:
        return self.proto.producer_name == TENSORFLOW

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    def skeleton(self) -> ModelProto:
        """A whole ModelProto, in which the weights over INLINE_BYTES are only declared, as external."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        proto.ir_version = max(proto.ir_version, 4)  # before 4, every initializer had to be an input too
        for name, array in self.weights.items():
            if array.nbytes <= INLINE_BYTES or array.dtype.name not in DType.__members__.values():
                proto.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                tensor = proto.graph.initializer.add(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
                tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor.external_data.add(key="location", value=f"weight{len(proto.graph.initializer)}")
        return proto


def damaged(message: str, origin: Origin = NOWHERE) -> Rejected:
    return Rejected(finding(Code.INVALID, message, EXPORT_AGAIN, origin))


def type_name(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"number {element_type}"


def dtype_of(element_type: int) -> DType | None:
    """Our type for one of ONNX's, if we have it."""
    name = {"float": "float32", "double": "float64"}.get(name := type_name(element_type), name)
    return DType(name) if name in DType.__members__.values() else None


def type_advice(name: str) -> str:
    """What to do about a type that we lack, if it is one that models are quantised to."""
    return QUANTISE_AGAIN if name.startswith(("float8", "float6", "float4", "int2", "uint2")) else ""


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain(entry.domain): entry.version for entry in imports}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def uses(node: NodeProto) -> list[str]:
    """The tensors that a node reads, with those that its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in uses(inner)] + [value.name for value in graph.output]
        names += [name for name in read if name not in own]
    return [name for name in names if name]


def unpack(name: str, proto: ModelProto, external: ExternalData) -> Model:
    """Take the weights out of a parsed model. `proto` is used up."""
    _require_text(proto)
    graph = proto.graph
    if graph.sparse_initializer:
        message = f"The weight {graph.sparse_initializer[0].values.name!r} is stored as a sparse tensor."
        raise Rejected(finding(Code.UNSUPPORTED, message, "Export the model with dense weights."))
    weights = {tensor.name: _array(tensor, external) for tensor in graph.initializer}
    graph.ClearField("initializer")
    taken: set[str] = set()
    nodes = []
    for position, node in enumerate(graph.node):
        if _is_constant(node) and node.output[0] not in weights:
            weights[node.output[0]] = _array(node.attribute[0].t, external)
            continue
        while not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{position}"
        taken.add(node.name)
        nodes.append(node)
    inputs = [value for value in graph.input if value.name not in weights]
    light = with_graph(proto, helper.make_graph(nodes, "model", inputs, graph.output, value_info=graph.value_info))
    for tensor in _tensors([*light.graph.node, *(node for function in light.functions for node in function.node)]):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(_array(tensor, external), tensor.name))
    return Model(name, light, weights)


def with_graph(proto: ModelProto, graph: GraphProto) -> ModelProto:
    """A new protobuf, which keeps none of the old one's memory alive."""
    return ModelProto(
        ir_version=proto.ir_version,
        producer_name=TENSORFLOW if proto.producer_name == TENSORFLOW else "",
        opset_import=proto.opset_import,
        functions=proto.functions,
        graph=graph,
    )


def _require_text(proto: ModelProto) -> None:
    """Protobuf hands back a name that is not UTF-8 as bytes."""
    graph = proto.graph
    names = [value.name for value in (*graph.input, *graph.output, *graph.value_info)]
    names += [dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim]
    names += [tensor.name for tensor in graph.initializer] + [entry.domain for entry in proto.opset_import]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if any(isinstance(name, bytes) or "\0" in name for name in names):
        raise Rejected(finding(Code.SYNTAX, "The model is damaged: some of its names are not text.", EXPORT_AGAIN))


def _is_constant(node: NodeProto) -> bool:
    if node.op_type != "Constant" or domain(node.domain) or len(node.output) != 1:
        return False
    return [attribute.name for attribute in node.attribute] == ["value"]


def _tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from (
                attribute.t,
                *attribute.tensors,
                attribute.sparse_tensor.values,
                attribute.sparse_tensor.indices,
            )
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
            yield from _tensors(graph.node)


def to_array(tensor: TensorProto) -> np.ndarray:
    """The values that a tensor holds itself. This never opens a file."""
    try:
        if tensor.data_location == TensorProto.EXTERNAL or any(extent < 0 for extent in tensor.dims):
            raise ValueError
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError, onnx.checker.ValidationError):
        declared = f"{type_name(tensor.data_type)}{list(tensor.dims)}"
        raise damaged(f"The data of the weight {tensor.name!r} do not fit its type, {declared}.") from None


def _array(tensor: TensorProto, external: ExternalData) -> np.ndarray:
    if tensor.data_location != TensorProto.EXTERNAL:
        return to_array(tensor)
    place = {entry.key: entry.value for entry in tensor.external_data}
    location = place.get("location", "")
    content = memoryview(external(location if isinstance(location, str) else ""))
    dtype = dtype_of(tensor.data_type)
    try:
        start = int(place.get("offset", 0))
        given = int(place.get("length", len(content) - start)) if dtype is None else 0
        length = -(-math.prod(tensor.dims) * dtype.bits // 8) if dtype else given
    except ValueError:
        start = length = -1
    if min(start, length, *tensor.dims) < 0 or start + length > len(content):
        message = f"The weight {tensor.name!r} lies outside {location!r}, which has {len(content):,} bytes."
        raise Rejected(finding(Code.INVALID, message, "The file is cut short or is another model's; copy it again."))
    data = content[start : start + length]
    if dtype is None or dtype.is_nibble:
        return to_array(
            TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        )
    return np.require(np.frombuffer(data, dtype.numpy), requirements="A").reshape(tuple(tensor.dims))
