"""Finds the node at which a model first disagrees with the exact reference, in the last check's child."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from compiler import graph, runtime
from compiler.child import enter
from compiler.compilation import compile
from compiler.frontend import read
from compiler.frontend.onnx.cut import live_tensors
from compiler.frontend.onnx.model import Model, uses
from compiler.last_check.cases import Arrays, Case
from compiler.last_check.tensors import differs
from compiler.measure import answers
from compiler.options import Options
from compiler.report import TensorReport
from compiler.schedule import Schedule
from compiler.targets import Target

PROBES = 24  # tensors compared in each round


def first_difference(
    case: Case,
    table: Sequence[TensorReport],
    path: Path,
    options: Options,
    target: Target,
    schedules: Mapping[str, Schedule],
    device: runtime.Device,
    rule: answers.Rule,
) -> str | None:
    """The table leads to the first kernel whose result differs, and a rebuild tells apart the nodes fused into it.

    An exposed tensor cannot be fused away, and exposing all would hide a fault of fusion. So each round exposes a few,
    and the next looks between the last that agreed and the first that did not.
    """
    assert case.model is not None and case.exact is not None
    suspects, right = _suspects(case, table, rule), case.exact.tensors
    if overflowing := next((row for row in suspects if row.overflows), None):
        return overflowing.node
    if len({row.node for row in suspects}) < 2:
        return next((row.node for row in suspects), None)
    culprit = case.writers.get(suspects[-1].name)
    while suspects:
        enter("compare")
        probes = sorted({*range(len(suspects) - 1, -1, -max(1, len(suspects) // PROBES))})
        names = tuple(dict.fromkeys([*(suspects[i].name for i in probes), *case.got]))
        (workload,) = read(path, replace(options, outputs=names)).workloads
        ours = _run_graph(graph.build(workload, target, options.keep_fp32), target, schedules, device, case.inputs)
        pairs = ((i, ours[suspects[i].name], right[suspects[i].name]) for i in probes)
        wrong = (i for i, got, wanted in pairs if not rule.judge("", wanted.sample(got), wanted.values).ok)
        if (first := next(wrong, None)) is None:
            agreed = len(suspects)
        else:
            culprit, agreed = suspects[first].node, max((i + 1 for i in probes if i < first), default=0)
        suspects = suspects[agreed:first]
    return culprit


def _suspects(case: Case, table: Sequence[TensorReport], rule: answers.Rule) -> list[TensorReport]:
    """The first stored tensor that differs, after those that lie between it and the stored ones that it comes from."""
    assert case.model is not None and case.exact is not None
    differing = [row.name for row in table if differs(row, rule)]
    failed = [name for name, ours in case.got.items() if not rule.judge("", ours, case.exact.outputs[name]).ok]
    causes = _sources(case.model, failed, ())
    first = next((name for name in differing if name in causes), failed[0])
    agreeing = {row.name for row in table if row.stored} - {first}
    reached = _sources(case.model, [first], agreeing) - agreeing
    live = live_tensors(case.model)
    return [row for row in table if row.name in reached and row.node and (row.name in live or row.name == first)]


def _sources(model: Model, names: Sequence[str], stops: Container[str]) -> set[str]:
    """These tensors and all that they come from, looking no further back than any of `stops`."""
    reached = set(names)
    for node in reversed(model.graph.node):
        if any(name in reached and name not in stops for name in node.output):
            reached.update(uses(node))
    return reached


def _run_graph(
    built: graph.Graph, target: Target, schedules: Mapping[str, Schedule], device: runtime.Device, inputs: Arrays
) -> Arrays:
    with runtime.Executable(built, compile([built], target, schedules).programs, target, device) as executable:
        results = executable.run([inputs[port.name] for port in built.inputs])
    return {port.name: result for port, result in zip(built.outputs, results)}
