"""TensorFlow frozen graphs and SavedModels, converted by tf2onnx.

TensorFlow's own loader runs parts of a SavedModel, so it is not used. The graph is frozen here, as data, and reaches
tf2onnx, which evaluates constant parts, only if it is made of pure operations that tf2onnx knows.
"""

import copy
import errno
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto

from compiler.findings import Code, Origin, Rejected, finding
from compiler.frontend.exhaustion import reraise_if_exhausted
from compiler.frontend.onnx.bundle import Bundle
from compiler.frontend.onnx.model import TENSORFLOW

OPSET = 17
MAX_NODES = 200_000
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLES = ("VarHandleOp", "VariableV2")
CONTROL_FLOW = ("If", "While")  # marked as stateful for what their functions may hold, which are checked too
BY_HAND = "Convert it yourself with `python -m tf2onnx.convert`, and give the .onnx file."

GraphDef = Any
NodeDef = Any


def is_graph(content: bytes) -> bool:
    """Told without TensorFlow: a GraphDef starts with a node, and one of its nodes has the op Placeholder."""
    return content.startswith(b"\x0a") and b"\x12\x0bPlaceholder" in content


def from_frozen_graph(content: bytes) -> ModelProto:
    """Its inputs are its placeholders, and its outputs are the tensors that nothing reads."""
    with _tensorflow("frozen graph") as tf:
        graph = tf.compat.v1.GraphDef.FromString(content)
        read = {_node_of(name) for node in graph.node for name in node.input if not name.startswith("^")}
        idle = ("Assert", "Const", "NoOp", "Placeholder")
        outputs = [f"{node.name}:0" for node in graph.node if node.name not in read and node.op not in idle]
        return _convert(_frozen(tf, graph, outputs, {}), outputs, {})


def from_saved_model(files: Bundle, folder: PurePosixPath) -> ModelProto:
    """The signature `serving_default`, or else the first."""
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as scratch, _tensorflow("SavedModel") as tf:
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

        graphs = SavedModel.FromString(files.files[str(folder / "saved_model.pb")]()).meta_graphs
        meta = next((one for one in graphs if "serve" in one.meta_info_def.tags), graphs[0])
        keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
        if not keys:
            hint = "Save it with a signature: tf.saved_model.save(model, folder, signatures=...)."
            raise Rejected(finding(Code.UNSUPPORTED, "The SavedModel has no signature to serve.", hint))
        signature = meta.signature_def["serving_default" if "serving_default" in keys else keys[0]]
        for name, read in files.files.items():
            if PurePosixPath(name).parent == folder / "variables":
                Path(scratch, PurePosixPath(name).name).write_bytes(read())
        outputs = [signature.outputs[key].name for key in sorted(signature.outputs)]
        frozen = _frozen(tf, meta.graph_def, outputs, _variables(tf, meta, Path(scratch, "variables")))
        names = {info.name: key for key, info in (*signature.inputs.items(), *signature.outputs.items())}
        return _convert(frozen, outputs, names)


@contextmanager
def _tensorflow(what: str) -> Iterator[Any]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf
        import tf2onnx  # noqa: F401
    except ImportError:
        message = f"This is a TensorFlow {what}, and TensorFlow support is not installed."
        hint = f"Install it with `pip install tensorflow-cpu tf2onnx`. Or: {BY_HAND}"
        raise Rejected(finding(Code.UNSUPPORTED, message, hint)) from None
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    tf.get_logger().setLevel(logging.CRITICAL)
    try:
        yield tf
    except Rejected:
        raise
    except tf.errors.ResourceExhaustedError as error:  # TensorFlow's one name for both a full disk and no memory
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in error.message:
                raise OSError(number, os.strerror(number)) from error
        raise MemoryError(error.message) from error
    except Exception as error:  # both libraries raise anything at all for a damaged graph
        reraise_if_exhausted(error)
        code = Code.SYNTAX if isinstance(error, DecodeError | tf.errors.DataLossError) else Code.INVALID
        message = f"The TensorFlow {what} cannot be converted: {str(error)[:500] or type(error).__name__}"
        raise Rejected(finding(code, message, f"Check that the upload is whole. {BY_HAND}")) from None


def _variables(tf: Any, meta: Any, prefix: Path) -> dict[str, Callable[[], np.ndarray]]:
    """How to read each variable's value from the checkpoint, by the name of its node."""
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    nodes = {node.name: node for node in meta.graph_def.node}
    keys = {name: name for name, node in nodes.items() if node.op in VARIABLES}  # as TensorFlow 1 names them
    if not keys:
        return {}
    checkpoint = tf.compat.v1.train.NewCheckpointReader(str(prefix))
    if functions := meta.object_graph_def.concrete_functions:
        objects = TrackableObjectGraph.FromString(checkpoint.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")).nodes
        for call in nodes.values():
            if call.op in CALLS and call.attr["f"].func.name in functions:
                # A function's last arguments are the objects that it captured.
                captured = functions[call.attr["f"].func.name].bound_inputs
                arguments = [name for name in call.input if not name.startswith("^")]
                for name, number in zip(reversed(arguments), reversed(captured)):
                    if name in keys:
                        keys[name] = objects[number].attributes[0].checkpoint_key
    return {name: lambda key=key: checkpoint.get_tensor(key) for name, key in keys.items()}  # type: ignore[misc]


def _frozen(tf: Any, graph: GraphDef, outputs: Sequence[str], variables: Mapping[str, Any]) -> GraphDef:
    """What the outputs need, with calls inlined, variables as constants, and no control dependencies."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = {node.name: node for node in graph.node}
    renamed: dict[str, str] = {}  # the results of inlined calls
    result = tf.compat.v1.GraphDef(versions=graph.versions)

    def source(name: str) -> str:
        name = name if ":" in name else f"{name}:0"
        for _ in range(MAX_NODES):
            if name not in renamed and nodes[_node_of(name)].op in CALLS:
                _inline(nodes[_node_of(name)], functions, nodes, renamed)
            if name not in renamed:
                return name
            name = renamed[name] if ":" in renamed[name] else f"{renamed[name]}:0"
        raise ValueError("its calls go round in a circle")

    # A call that gives outputs leaves a node behind, which keeps their names.
    for call in dict.fromkeys(name for name in map(_node_of, outputs) if nodes[name].op in CALLS):
        types = nodes[call].attr["Tout"]
        results = [source(f"{call}:{slot}") for slot in range(len(types.list.type))]
        result.node.add(name=call, op="IdentityN", input=results, attr={"T": types})
    seen = {node.name for node in result.node}
    pending = [*outputs, *(name for node in result.node for name in node.input)]
    while pending:
        if (name := _node_of(pending.pop())) not in seen:
            seen.add(name)
            node = result.node.add(name=name, op=nodes[name].op, attr=nodes[name].attr)
            node.attr.pop("_class", None)
            node.input.extend(source(given) for given in nodes[name].input if not given.startswith("^"))
            pending += node.input
            _freeze(tf, node, variables)
    result.library.function.extend(functions[name] for name in _called(result.node, functions))
    return result


def _inline(call: NodeDef, functions: Mapping[str, Any], nodes: dict[str, NodeDef], renamed: dict[str, str]) -> None:
    function = functions[call.attr["f"].func.name]
    body, flat = _body(function)
    if len(nodes) + len(body.node) > MAX_NODES:
        raise ValueError(f"it has over {MAX_NODES:,} nodes")
    for node in body.node:
        node.name = f"{call.name}/{node.name}"
        node.input[:] = [f"{call.name}/{name}" for name in node.input if not name.startswith("^")]
        nodes[node.name] = node
    for parameter, argument in zip(function.signature.input_arg, call.input):
        renamed[f"{call.name}/{parameter.name}:0"] = argument
    for slot, result in enumerate(function.signature.output_arg):
        renamed[f"{call.name}:{slot}"] = f"{call.name}/{flat[function.ret[result.name]]}"


def _body(function: Any) -> tuple[GraphDef, Mapping[str, str]]:
    """A function as a graph, and the names that its tensors have there."""
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def

    # TensorFlow would look up the functions that this one calls among those it has loaded, and none is ever loaded.
    plain = copy.deepcopy(function)
    calls = [
        (node, key, attribute)
        for node in function.node_def
        for key, attribute in node.attr.items()
        if attribute.func.name or attribute.list.func
    ]
    hidden = {node.name: node for node in plain.node_def}
    for node, key, _ in calls:
        del hidden[node.name].attr[key]
    body, flat = function_def_to_graph_def(plain)
    converted = {node.name: node for node in body.node}
    for node, key, attribute in calls:
        converted[node.name].attr[key].CopyFrom(attribute)
    return body, flat


def _freeze(tf: Any, node: NodeDef, variables: Mapping[str, Any]) -> None:
    """Turn a variable into a constant, and a read of it into a read of that."""
    value = tf.compat.v1.AttrValue
    if node.op in VARIABLES and node.name in variables:
        content = tf.make_tensor_proto(variables[node.name]())
        op, attributes = "Const", {"dtype": value(type=content.dtype), "value": value(tensor=content)}
    elif node.op == "ReadVariableOp":
        op, attributes = "Identity", {"T": value(type=node.attr["dtype"].type)}
    elif node.op == "ResourceGather" and not node.attr["batch_dims"].i:
        types = {"Tparams": node.attr["dtype"].type, "Tindices": node.attr["Tindices"].type}
        op, attributes = "Gather", {key: value(type=number) for key, number in types.items()}
    else:
        return
    node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op=op, input=node.input, attr=attributes))


def _called(nodes: Sequence[NodeDef], functions: Mapping[str, Any]) -> list[str]:
    found: dict[str, None] = {}
    pending = list(nodes)
    while pending:
        for attribute in pending.pop().attr.values():
            for name in (attribute.func.name, *(function.name for function in attribute.list.func)):
                if name in functions and name not in found:
                    found[name] = None
                    pending += functions[name].node_def
    return list(found)


def _require_pure(graph: GraphDef) -> None:
    from tensorflow.python.framework import op_def_registry
    from tf2onnx.handler import tf_op

    known = {name for version in tf_op.get_opsets()[""] for name in version}
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    findings = []
    for node in nodes:
        definition = op_def_registry.get(node.op)
        is_pure = definition is not None and (not definition.is_stateful or node.op in CONTROL_FLOW)
        if not is_pure or node.op not in known:
            why = "tf2onnx cannot convert it" if is_pure else "it has state or effects, or TensorFlow does not know it"
            message = f"TensorFlow's {node.op} (node {node.name!r}) is not supported: {why}."
            findings.append(finding(Code.UNSUPPORTED, message, "Export the model without it.", Origin(node=node.name)))
    if findings:
        raise Rejected(findings)


def _convert(graph: GraphDef, outputs: Sequence[str], names: Mapping[str, str]) -> ModelProto:
    from tf2onnx.convert import from_graph_def

    _require_pure(graph)
    inputs = sorted(
        (f"{node.name}:0" for node in graph.node if node.op == "Placeholder"), key=lambda n: names.get(n, n)
    )
    proto, _ = from_graph_def(graph, "model", inputs, list(outputs), OPSET, tensors_to_rename=dict(names))
    proto.producer_name = TENSORFLOW
    for value in proto.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")  # tf2onnx's names depend on a counter, so they would differ next time
    return proto


def _node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]
