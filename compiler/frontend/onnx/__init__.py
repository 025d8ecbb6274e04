"""Reads ONNX models, and TensorFlow's through tf2onnx, into tensor expressions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compiler.findings import Code, Rejected, errors
from compiler.frontend.onnx import cut, dimensions, files
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.importer import import_graph
from compiler.frontend.onnx.model import Model
from compiler.frontend.onnx.outline import outline
from compiler.frontend.onnx.refusals import with_cut
from compiler.frontend.reading import Reading, Signature
from compiler.ir.tensor import Workload
from compiler.options import Options


def read(path: Path, options: Options) -> Reading:
    """Raises Rejected for a file that holds no model."""
    return read_model(files.load(path), options, Constants())


def read_model(whole: Model, options: Options, constants: Constants) -> Reading:
    try:
        model = cut.cut(whole, options)
    except Rejected as rejection:
        return replace(_summary(whole), findings=rejection.findings)
    interface = dimensions.interface(whole, model, options)
    summary = _summary(model)
    single = {name: sizes[0] for name, sizes in interface.sizes.items() if len(sizes) == 1}
    summary = replace(summary, inputs=tuple(dimensions.resolved(x, single) for x in interface.inputs))
    if interface.findings:
        # Sizes of 1 stand in for the missing ones, so that the user learns of unsupported nodes in the same answer.
        guess = {question.name: 1 for question in interface.questions} | dict(interface.variants()[0])
        imported = import_graph(model, interface.placeholders(guess), constants)
        refusals = with_cut(whole, model, [f for f in imported.findings if f.code == Code.UNSUPPORTED], options)
        summary = replace(summary, nodes=outline(model, imported.values, sized=False))
        return replace(summary, findings=(*interface.findings, *refusals), questions=interface.questions)

    names = tuple(value.name for value in model.graph.output)
    workloads: list[Workload] = []
    for sizes in interface.variants():
        inputs = interface.placeholders(sizes)
        imported = import_graph(model, inputs, constants)
        if not workloads:
            summary = replace(summary, nodes=outline(model, imported.values))
        if errors(imported.findings):
            return replace(summary, findings=tuple(with_cut(whole, model, imported.findings, options)))
        workloads.append(Workload(model.name, tuple(inputs), tuple(imported.values[n] for n in names), names, sizes))
    outputs = tuple(_output(workloads, position, declared) for position, declared in enumerate(summary.outputs))
    return replace(summary, workloads=tuple(workloads), outputs=outputs)


def _summary(model: Model) -> Reading:
    graph = model.graph
    return Reading(
        "tensorflow" if model.from_tensorflow else "onnx",
        inputs=tuple(map(dimensions.declared, graph.input)),
        outputs=tuple(map(dimensions.declared, graph.output)),
        operators=dict(Counter(node.op_type for node in graph.node).most_common()),
    )


def _output(workloads: Sequence[Workload], position: int, declared: Signature) -> Signature:
    """An output over all combinations of sizes: an extent that varies is shown by the dimension that it follows."""
    tensors = [workload.outputs[position] for workload in workloads]
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        return Signature(declared.name, tensors[0].dtype.value, None)
    names = {tuple(workload.dims[name] for workload in workloads): name for name in workloads[0].dims}
    columns = zip(*[tensor.shape for tensor in tensors])
    shape = tuple(extents[0] if len(set(extents)) == 1 else names.get(extents) for extents in columns)
    return Signature(declared.name, tensors[0].dtype.value, shape)
