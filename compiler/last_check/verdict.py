"""Runs the last check at each combination of sizes, and says what it found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from compiler import link
from compiler.child import Child, Fault
from compiler.findings import Action, Code, Finding, Fix, NodeFault, Origin, finding
from compiler.graph import Graph
from compiler.ir.tensor import Workload
from compiler.last_check import cases, running, samples
from compiler.last_check.first_difference import first_difference
from compiler.measure import answers, locks
from compiler.measure.measurer import exclusive
from compiler.report import Comparison
from compiler.runtime import Device
from compiler.schedule import Schedule
from compiler.tune import failures, policy
from compiler.tune.prepared import Prepared

MODEL_FORMATS = ("onnx", "tensorflow")
DEADLINES = {"reference": 600.0, "load": 600.0, "run": 600.0, "time": 1800.0, "compare": 1800.0}
TOLERANCE, NARROW_TOLERANCE = 1e-3, 1e-2
QUANTISED_TOLERANCE = 0.14  # in norm, which is a cosine similarity of 0.99


@dataclass(frozen=True)
class Verdict:
    ran: bool = False
    comparisons: tuple[Comparison, ...] = ()
    findings: tuple[Finding, ...] = ()

    def to_manifest(self) -> dict[str, Any] | None:
        return {"comparisons": [one.to_json() for one in self.comparisons]} if self.ran else None


def examine(folder: Path, prepared: Prepared, schedules: Mapping[str, Schedule], device: Device | None) -> Verdict:
    """`schedules` is by task key. Raises NodeFault."""
    if device is None or not link.is_native(link.host_triple(prepared.target)) or not (folder / "libmodel.so").exists():
        message = f"The artifact was built for {prepared.target.name} but never run, since it cannot run here."
        hint = "Check its answers on the device, or build it where the device is attached."
        return Verdict(findings=(finding(Code.NEVER_RUN, message, hint, severity="note"),))
    comparisons: list[Comparison] = []
    findings: list[Finding] = []
    with Child() as child:
        for workload, graph in zip(prepared.workloads, prepared.graphs):
            given = next(filter(None, (samples.load(path, graph) for path in prepared.options.samples)), None)
            try:
                findings += _keep_case(child, prepared, workload, graph, given)
                expected: cases.Expected = child.ask(attrgetter("expected"), deadlines=DEADLINES)
                with exclusive(device):
                    got, latency = child.ask(running.run, folder, device, deadlines=DEADLINES)
            except Fault as fault:
                return Verdict(False, tuple(comparisons), (*findings, _did_not_run(fault, graph)))
            rule = _rule(prepared, graph, expected)
            outputs = tuple(rule.judge(name, got[name], values) for name, (_, values) in expected.outputs.items())
            comparison = Comparison(
                expected.source,
                dict(graph.dims),
                "uploaded" if given else "generated",
                outputs,
                latency,
                expected.time_ms,
            )
            if not comparison.ok:
                if expected.source == cases.PEER:
                    node = _first_difference(child, prepared, graph, schedules, device, rule)
                    comparison = replace(comparison, first_difference=node)
                return Verdict(True, (*comparisons, comparison), (*findings, _disagreement(comparison, workload)))
            comparisons.append(comparison)
    return Verdict(True, tuple(comparisons), tuple(dict.fromkeys(findings)))


def _keep_case(
    child: Child, prepared: Prepared, workload: Workload, graph: Graph, given: cases.Arrays | None
) -> list[Finding]:
    """Leave the inputs and the reference's outputs in the child. Warns if NumPy had to stand in for ONNX Runtime."""
    warnings = []
    if prepared.format in MODEL_FORMATS:
        threads = len(locks.cores()) if prepared.target.is_gpu else prepared.target.threads
        request = (prepared.path, prepared.options, threads, graph.inputs, given)
        for _ in range(policy.ATTEMPTS):
            try:
                with locks.timing(None):
                    child.keep(graph.name, cases.from_peer, *request, deadlines=DEADLINES)
                return []
            except Fault as fault:
                message = f"ONNX Runtime cannot run this model, so NumPy checks the artifact: {fault.summary}"[:600]
                if not fault.transient:
                    break
        hint = "NumPy evaluates the operators as Tuneyard read them; compare with your framework too."
        warnings.append(finding(Code.DISAGREEMENT, message, hint, severity="warning"))
    with locks.computing():
        child.keep(graph.name, cases.from_numpy, workload, given, deadlines=DEADLINES)
    return warnings


def _rule(prepared: Prepared, graph: Graph, expected: cases.Expected) -> answers.Rule:
    kernels = {call.kernel.hash: call.kernel for call in graph.calls}.values()
    narrow = prepared.target.precision in ("tf32", "fp16") or any(
        buffer.dtype.is_narrow_float for kernel in kernels for buffer in kernel.inputs + kernel.outputs
    )
    usual = QUANTISED_TOLERANCE if expected.quantised else NARROW_TOLERANCE if narrow else TOLERANCE
    outliers = answers.OUTLIERS * any(map(answers.has_steps, kernels))
    return answers.Rule(prepared.options.tolerance or usual, outliers, in_norm=expected.quantised)


def _first_difference(
    child: Child,
    prepared: Prepared,
    graph: Graph,
    schedules: Mapping[str, Schedule],
    device: Device,
    rule: answers.Rule,
) -> str | None:
    dims = {
        name: (graph.dims[name],) if name in graph.dims else sizes[:1] for name, sizes in prepared.options.dims.items()
    }
    problem = (prepared.path, replace(prepared.options, dims=dims), prepared.target, schedules, device)
    try:
        with locks.computing():
            return child.ask(first_difference, *problem, rule, deadlines=DEADLINES)
    except Fault:
        return None  # the disagreement is reported all the same


def _did_not_run(fault: Fault, graph: Graph) -> Finding:
    who, hint = failures.blame("", fault.stage, fault.summary, fault.environment)
    doing = "Computing the reference for the artifact" if fault.stage == "reference" else "Running the artifact"
    if who == "node":
        raise NodeFault(f"{doing} failed on this machine: {fault.summary}. {hint}")
    origin = graph.calls[-1].kernel.origin if graph.calls else Origin()
    hint = "Build with the default schedules, and report this: the fault is Tuneyard's."
    fix = Fix("Build untuned", {"trials": "0"})
    return finding(Code.RUN_FAILURE, f"{doing} failed: {fault.summary}\n{fault.text[-2000:]}", hint, origin, fix=fix)


def _disagreement(comparison: Comparison, workload: Workload) -> Finding:
    worst = max((one for one in comparison.outputs if not one.ok), key=lambda one: one.error or math.inf)
    amount = "a value that is not finite" if worst.error is None else f"{worst.error:.3g} relative"
    sizes = "".join(f", at {name}={size}" for name, size in comparison.dims.items())
    message = (
        f"The output {worst.name} differs from {comparison.reference}'s by {amount} on {comparison.inputs} inputs"
        f"{sizes}; the tolerance is {worst.tolerance:.3g}."
    )
    origin = workload.outputs[workload.output_names.index(worst.name)].origin
    if comparison.first_difference:
        message += f" The first node that disagrees is {comparison.first_difference}."
        origin = Origin(node=comparison.first_difference)
    hint = "If the workload needs real inputs, give samples. Otherwise use a wider precision, or report this."
    fix = None
    if worst.error is not None and worst.error < 0.5:  # beyond that it is no rounding
        hint += " If this much rounding is acceptable, raise the tolerance."
        fix = Fix("Raise the tolerance", {"tolerance": f"{2 * worst.error:.1g}"}, Action.ASK)
    return finding(Code.DISAGREEMENT, message, hint, origin, fix=fix)
