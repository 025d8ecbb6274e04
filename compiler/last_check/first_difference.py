"""Finds the node at which a model first disagrees with ONNX Runtime, in the last check's child."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from compiler import graph, runtime
from compiler.child import enter
from compiler.compilation import compile
from compiler.frontend import read
from compiler.last_check.cases import Arrays, Case
from compiler.measure import answers
from compiler.options import Options
from compiler.schedule import Schedule
from compiler.targets import Target

PROBES = 24  # tensors compared in each round


def first_difference(
    case: Case,
    path: Path,
    options: Options,
    target: Target,
    schedules: Mapping[str, Schedule],
    device: runtime.Device,
    rule: answers.Rule,
) -> str | None:
    """The first node whose output disagrees with ONNX Runtime's, in a model whose own outputs do.

    An exposed tensor cannot be fused away, and exposing all would hide a fault of fusion. So each round exposes a few,
    and the next looks between the last that agreed and the first that did not.
    """
    from compiler.frontend.onnx.peer import Peer

    enter("compare")
    peer = Peer(path, options)
    suspects, finals, culprit = peer.tensors, peer.outputs, None
    del peer
    while suspects:
        probes = sorted({*range(len(suspects) - 1, -1, -max(1, len(suspects) // PROBES))})
        names = tuple(dict.fromkeys([*(suspects[i][1] for i in probes), *finals]))
        (workload,) = read(path, replace(options, outputs=names)).workloads
        ours = _run_graph(graph.build(workload, target), target, schedules, device, case.inputs)
        theirs = Peer(path, options, outputs=names).run(case.inputs)
        wrong = (i for i in probes if not rule.judge("", ours[suspects[i][1]], theirs[suspects[i][1]]).ok)
        if (first := next(wrong, None)) is None:
            agreed = len(suspects)
        else:
            culprit, agreed = suspects[first][0], max((i + 1 for i in probes if i < first), default=0)
        suspects = suspects[agreed:first]
    return culprit


def _run_graph(
    built: graph.Graph, target: Target, schedules: Mapping[str, Schedule], device: runtime.Device, inputs: Arrays
) -> Arrays:
    with runtime.Executable(built, compile([built], target, schedules).programs, target, device) as executable:
        results = executable.run([inputs[port.name] for port in built.inputs])
    return {port.name: result for port, result in zip(built.outputs, results)}
