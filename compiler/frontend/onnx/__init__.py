"""Reads ONNX models, and TensorFlow's through tf2onnx, into tensor expressions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compiler.findings import Code, Rejected, errors
from compiler.frontend.bounding import bounded
from compiler.frontend.ladder import Draft, Rung, kind_of
from compiler.frontend.onnx import cut, dimensions, files, fitting, state
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.importer import import_graph
from compiler.frontend.onnx.model import Model
from compiler.frontend.onnx.outline import outline
from compiler.frontend.onnx.refusals import explained
from compiler.frontend.reading import Reading, Signature
from compiler.ir.sizes import Size
from compiler.ir.tensor import Workload
from compiler.options import Options


def read(path: Path, options: Options) -> Reading:
    """Raises Rejected for a file that holds no model."""
    return read_model(files.load(path), options, Constants())


def read_model(whole: Model, options: Options, constants: Constants) -> Reading:
    return explained(whole, options, lambda tried: _read(whole, tried, constants))


def _read(whole: Model, options: Options, constants: Constants) -> Reading:
    try:
        model = cut.cut(whole, options)
    except Rejected as rejection:
        return replace(_summary(whole), findings=rejection.findings)
    interface = dimensions.interface(whole, model, options)
    summary = _summary(model)
    single = {name: sizes[0] for name, sizes in interface.sizes.items() if len(sizes) == 1}
    summary = replace(summary, inputs=tuple(dimensions.resolved(x, single) for x in interface.inputs))
    names = tuple(value.name for value in model.graph.output)
    offers = state.offer(interface.inputs, names, options)
    if interface.findings:
        # Sizes of 1 stand in for the missing ones, so that the user learns of unsupported nodes in the same answer.
        imported = import_graph(model, interface.placeholders(interface.guess()), constants)
        refusals = [found for found in imported.findings if found.code == Code.UNSUPPORTED]
        summary = replace(summary, nodes=outline(model, imported.values, sized=False))
        asked = [state.asking(found, interface.inputs, options) for found in interface.findings]
        return replace(summary, findings=(*asked, *refusals, *offers), questions=interface.questions)

    def read_rung(rung: Rung) -> Workload:
        nonlocal summary
        inputs = interface.placeholders(rung.sizes)
        imported = import_graph(model, inputs, constants, rung)
        if not summary.nodes:
            summary = replace(summary, nodes=outline(model, imported.values))
        if errors(imported.findings):
            raise Rejected(imported.findings)
        return Workload(model.name, tuple(inputs), tuple(imported.values[name] for name in names), names)

    try:
        kept = state.pairs([x.name for x in interface.inputs], names, options.state)
        capturable = not (kept or interface.ranges) and kind_of(options.target) == "cuda"
        constants = replace(constants, state=kept, capturable=capturable)
        drafts, notes = fitting.climb_renaming(interface, options.formulas, read_rung)
        if errors(notes := notes + state.starts(drafts, kept, interface.inputs, options)):
            raise Rejected(notes)
        workloads = bounded(drafts, kept)
    except Rejected as rejection:
        return replace(summary, findings=rejection.findings)
    notes += fitting.conditions(workloads) + offers
    outputs = tuple(_output(drafts, position, declared) for position, declared in enumerate(summary.outputs))
    return replace(summary, workloads=tuple(workloads), outputs=outputs, findings=tuple(notes))


def _summary(model: Model) -> Reading:
    graph = model.graph
    return Reading(
        "tensorflow" if model.from_tensorflow else "onnx",
        inputs=tuple(map(dimensions.declared, graph.input)),
        outputs=tuple(map(dimensions.declared, graph.output)),
        operators=dict(Counter(node.op_type for node in graph.node).most_common()),
    )


def _output(drafts: Sequence[Draft], position: int, declared: Signature) -> Signature:
    """An output over all sizes: an extent that varies is shown by the dimension that it follows."""
    tensors = [draft.workload.outputs[position] for draft in drafts]
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        return Signature(declared.name, tensors[0].dtype.value, None)
    names = {tuple(draft.rung.sizes[name] for draft in drafts): name for name in drafts[0].rung.sizes}
    columns = zip(*[tensor.shape for tensor in tensors])
    shape = tuple(c[0] if len(set(c)) == 1 and not isinstance(c[0], Size) else names.get(c) for c in columns)
    return Signature(declared.name, tensors[0].dtype.value, shape)
