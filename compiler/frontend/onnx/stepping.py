"""Runs a model one node at a time, in code that is not ours: ONNX Runtime unoptimised, or onnx.reference.

No node is fused with another, so each tensor has the value that the model states. Only the live ones are held.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from compiler.frontend.onnx.cut import live_tensors
from compiler.frontend.onnx.model import Model, subgraphs, uses
from compiler.frontend.onnx.stand_ins import Values, run_exactly

IR_VERSION = 10  # enough for every type that we compile; a runtime refuses any version newer than itself
_THREADED_BYTES = 1 << 20  # a node that reads less is not worth a pool of threads

Review: TypeAlias = Callable[
    [NodeProto, Values, Values], Values
]  # a node, its inputs and its results: the ones to keep


def steps(model: Model, inputs: Mapping[str, np.ndarray], review: Review | None = None) -> Iterator[Values]:
    """The results of each node of a sorted model. Raises whatever onnx.reference does, if neither can run a node."""
    values: Values = {**model.weights, **inputs}
    order = _constants_last(model)
    last_reader = {name: node.name for node in order for name in uses(node)}
    try:
        for node in order:
            given = {name: values[name] for name in uses(node)}
            results = run(model, node, given)
            results = review(node, given, results) if review else results
            yield results
            values |= {name: value for name, value in results.items() if name in last_reader}
            for name in given:
                if last_reader[name] == node.name:
                    del values[name]
    finally:
        _session.cache_clear()


def _constants_last(model: Model) -> list[NodeProto]:
    """Quantisers put first the nodes that widen weights. Run there, they would hold the whole model in floats."""
    live, nodes = live_tensors(model), model.graph.node
    waiting = {name: n for n, node in enumerate(nodes) if live.isdisjoint(node.output) for name in node.output if name}
    order: dict[int, None] = {}
    for number in sorted(range(len(nodes)), key=lambda n: live.isdisjoint(nodes[n].output)):
        needed = [number]
        for one in needed:
            needed += [waiting.pop(name) for name in uses(nodes[one]) if name in waiting]
        order |= dict.fromkeys(sorted(needed))
    return [nodes[number] for number in order]


def run(model: Model, node: NodeProto, given: Values) -> Values:
    try:
        return by_runtime(model, node, given)
    except Exception:  # its exceptions share no other base
        return by_reference(model, node, given)


def by_runtime(model: Model, node: NodeProto, given: Values) -> Values:
    return run_exactly(partial(_in_session, model), node, given)


def _in_session(model: Model, node: NodeProto, given: Values) -> Values:
    proto, fed = _alone(model, node, given)
    is_large = sum(getattr(value, "nbytes", 0) for value in fed.values()) > _THREADED_BYTES
    return _named(node, _session(proto.SerializeToString(), 0 if is_large else 1).run(None, fed))


def by_reference(model: Model, node: NodeProto, given: Values) -> Values:
    from onnx.reference import ReferenceEvaluator

    proto, fed = _alone(model, node, given)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(proto).run(None, fed)
    return _named(node, [one if isinstance(one, list) else np.asarray(one) for one in results])


def is_native(dtype: np.dtype) -> bool:
    """Whether it is one of NumPy's own types, which alone ONNX Runtime takes and gives as arrays."""
    return dtype.type.__module__ == "numpy"


def _named(node: NodeProto, results: list[Any]) -> Values:
    return dict(zip(filter(None, node.output), results, strict=True))


def _alone(model: Model, node: NodeProto, given: Values) -> tuple[ModelProto, Values]:
    """A model of one node, and what to feed it. Names are dropped, so that repeated layers share a session."""
    alone = NodeProto()
    alone.CopyFrom(node)
    alone.name = ""
    if subgraphs(node):  # they read the outer tensors by name
        names = {name: name for name in (*given, *node.output)}
    else:
        names = {name: f"t{number}" for number, name in enumerate((*given, *node.output))} | {"": ""}
        alone.input[:], alone.output[:] = [names[x] for x in node.input], [names[x] for x in node.output]
    graph = helper.make_graph([alone], "node", [], [ValueInfoProto(name=name) for name in alone.output if name])
    fed = {}
    for name, value in given.items():
        if isinstance(value, list):
            element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
            graph.input.append(helper.make_tensor_sequence_value_info(names[name], element, None))
        elif is_native(value.dtype):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.input.append(helper.make_tensor_value_info(names[name], element, value.shape))
        else:  # a type that NumPy lacks cannot be fed
            graph.initializer.append(numpy_helper.from_array(value, names[name]))
            continue
        fed[names[name]] = value
    functions = model.proto.functions if node.domain or subgraphs(node) else ()
    return ModelProto(
        ir_version=IR_VERSION, opset_import=model.proto.opset_import, functions=functions, graph=graph
    ), fed


@lru_cache(64)
def _session(content: bytes, threads: int) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level, settings.enable_cpu_mem_arena = threads, 4, False
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
