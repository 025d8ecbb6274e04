"""Cutting a model at named tensors."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import NodeProto, ValueInfoProto, helper

from compiler.findings import Action, Code, Fix, Origin, Rejected, finding
from compiler.frontend.onnx.model import Model, damaged, uses, with_graph
from compiler.options import Options


def cut(model: Model, options: Options) -> Model:
    """The part between options.inputs and options.outputs, sorted, without the nodes that it does not need."""
    graph = model.graph
    producers = _producers(model)
    original = {value.name: value for value in graph.input}
    _require_names(options, [*original, *producers, *model.weights])
    outputs = list(dict.fromkeys(options.outputs or [value.name for value in graph.output]))
    if not outputs:
        raise damaged("The model has no outputs.")
    weights = {name: array for name, array in model.weights.items() if name not in options.inputs}
    nodes = _needed(graph.node, producers, outputs, {*options.inputs, *original, *weights})
    read = {name for node in nodes for name in uses(node)} | set(outputs)
    declared = {value.name: value for value in graph.output}
    if not original.keys() >= set(options.inputs):
        declared |= _inferred(model, options)
    declared |= original
    is_cut = options.inputs or options.outputs
    inputs = dict.fromkeys([*options.inputs, *(name for name in original if name in read or not is_cut)])
    starts, ends = ([declared.get(name, ValueInfoProto(name=name)) for name in names] for names in (inputs, outputs))
    proto = with_graph(model.proto, helper.make_graph(nodes, graph.name, starts, ends))
    return Model(model.name, proto, {name: array for name, array in weights.items() if name in read})


def _producers(model: Model) -> dict[str, int]:
    """For each computed tensor, the position of its node."""
    producers: dict[str, int] = {}
    given = {value.name for value in model.graph.input}
    for position, node in enumerate(model.graph.node):
        for name in filter(None, node.output):
            if name in producers or name in given or name in model.weights:
                raise damaged(f"The tensor {name!r} is defined twice.", Origin(node=node.name))
            producers[name] = position
    return producers


def _require_names(options: Options, names: Sequence[str]) -> None:
    present, findings = set(names), []
    for option, end, asked in (("inputs", "start", options.inputs), ("outputs", "end", options.outputs)):
        close = {name: nearest(name, names) for name in asked if name not in present}
        example = ",".join(next(iter(close.get(name, [name])), "") for name in asked).strip(",")
        fix = Fix("Choose other tensors", {option: example}, Action.ASK)
        for name, others in close.items():
            message = f"The cut is to {end} at {name!r}, but the model has no such tensor."
            findings.append(finding(Code.INVALID, message, suggest(others), fix=fix))
    if findings:
        raise Rejected(findings)


def nearest(name: str, names: Sequence[str]) -> Sequence[str]:
    return difflib.get_close_matches(name, names[:5000], 3, 0.5) or names[:10]


def suggest(names: Sequence[str]) -> str:
    return f"Did you mean one of these: {', '.join(map(repr, names))}?" if names else "Leave it out."


def _needed(
    nodes: Sequence[NodeProto], producers: Mapping[str, int], outputs: Sequence[str], given: Collection[str]
) -> list[NodeProto]:
    """The nodes that the outputs depend on, in the file's order as far as that puts producers first."""

    def sources(names: Iterable[str], reader: Origin) -> list[int]:
        for name in names:
            if name not in given and name not in producers:
                raise damaged(f"The tensor {name!r} is used, but nothing in the model defines it.", reader)
        return [producers[name] for name in names if name not in given]

    before: dict[int, list[int]] = {}
    pending = sources(outputs, Origin())
    while pending:
        if (position := pending.pop()) not in before:
            before[position] = sources(uses(nodes[position]), Origin(node=nodes[position].name))
            pending += before[position]
    done: dict[int, None] = {}
    entered = set()
    stack = [(position, False) for position in sorted(before, reverse=True)]
    while stack:
        position, expanded = stack.pop()
        if expanded:
            done[position] = None
        elif position not in done:
            if position in entered:
                name = nodes[position].name
                raise damaged(f"The node {name!r} depends on its own output.", Origin(node=name))
            entered.add(position)
            stack += [(position, True), *((source, False) for source in before[position])]
    return [nodes[position] for position in done]


def _inferred(model: Model, options: Options) -> dict[str, ValueInfoProto]:
    """The types of inner tensors, as far as ONNX infers them from the sizes given for the model's own inputs."""
    proto = model.skeleton()
    for value in proto.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, extent in zip(dims, options.shapes.get(value.name, ())):
            dim.dim_value = extent
        for dim in dims:
            if len(sizes := options.dims.get(dim.dim_param, ())) == 1:
                dim.dim_value = sizes[0]
    try:
        graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = proto.graph
    types = {value.name: value for value in (*graph.value_info, *graph.output)}
    for value in types.values():
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__"):  # a name that inference made up
                dim.ClearField("dim_param")
    return types | {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer}


def live_tensors(model: Model) -> set[str]:
    """What in a sorted model depends on the inputs' values, and not just on their shapes."""
    live = {value.name for value in model.graph.input}
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not live.isdisjoint(uses(node)):
            live.update(filter(None, node.output))
    return live
