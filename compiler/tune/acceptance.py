"""The last check: the finished artifact is run, timed and compared with a reference before it is offered."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from compiler import link
from compiler.findings import Code, Finding, Origin, UsageError, finding
from compiler.graph import Graph
from compiler.ir.dtype import FLOAT16
from compiler.ir.tensor import Workload
from compiler.report import Comparison
from compiler.runtime import Device
from compiler.tune import answers, failures, locks, samples, whole
from compiler.tune.child import Child, Fault
from compiler.tune.prepared import Prepared
from compiler.tune.records import Json
from compiler.tune.station import exclusive

MODEL_FORMATS = ("onnx", "tensorflow")
DEADLINES = {"reference": 600.0, "load": 600.0, "run": 600.0, "time": 1800.0, "compare": 1800.0}
TOLERANCE, NARROW_TOLERANCE = 1e-3, 1e-2
QUANTISED_TOLERANCE = 0.14  # in norm, which is a cosine similarity of 0.99


@dataclass(frozen=True)
class Verdict:
    ran: bool = False
    comparisons: tuple[Comparison, ...] = ()
    findings: tuple[Finding, ...] = ()

    def to_manifest(self) -> Json | None:
        return {"comparisons": [one.to_json() for one in self.comparisons]} if self.ran else None


def examine(folder: Path, prepared: Prepared, schedules: Mapping[str, Json], device: Device | None) -> Verdict:
    """`schedules` is by task key. Raises UsageError if the machine is at fault."""
    if device is None or not link.is_native(link.host_triple(prepared.target)) or not (folder / "libmodel.so").exists():
        message = f"The artifact was built for {prepared.target.name} but never run, since it cannot run here."
        hint = "Check its answers on the device, or build it where the device is attached."
        return Verdict(findings=(finding(Code.NEVER_RUN, message, hint, severity="note"),))
    comparisons: list[Comparison] = []
    findings: list[Finding] = []
    with Child() as child:
        call = partial(child.call, deadlines=DEADLINES)
        for workload, graph in zip(prepared.workloads, prepared.graphs):
            try:
                expected = _expected(call, prepared, workload, graph, findings)
                with exclusive(device):
                    positions = {name: where for name, (where, _) in expected.outputs.items()}
                    got, latency = call(whole.run, folder, device, positions)
            except Fault as fault:
                return Verdict(False, tuple(comparisons), (*findings, _did_not_run(fault, graph)))
            rule = _rule(prepared, graph, expected)
            outputs = tuple(rule.judge(name, got[name], values) for name, (_, values) in expected.outputs.items())
            origin = "uploaded" if expected.uploaded else "generated"
            comparison = Comparison(expected.source, dict(graph.dims), origin, outputs, latency, expected.time_ms)
            if not comparison.ok:
                if expected.source == whole.PEER:
                    node = _first_difference(call, prepared, graph, schedules, device, rule)
                    comparison = replace(comparison, first_difference=node)
                return Verdict(True, (*comparisons, comparison), (*findings, _disagreement(comparison, workload)))
            comparisons.append(comparison)
    return Verdict(True, tuple(comparisons), tuple(dict.fromkeys(findings)))


def _expected(
    call: Callable[..., Any], prepared: Prepared, workload: Workload, graph: Graph, findings: list[Finding]
) -> whole.Expected:
    options = prepared.options
    given = samples.load(options.samples, graph) if options.samples else None
    if prepared.format in MODEL_FORMATS:
        threads = len(locks.cores()) if prepared.target.is_gpu else prepared.target.threads
        try:
            with locks.timing(None):
                return call(whole.ask_peer, prepared.path, options, threads, graph.inputs, given)
        except Fault as fault:
            message = f"ONNX Runtime cannot run this model, so NumPy checks the artifact: {fault.summary}"[:600]
            hint = "NumPy evaluates the operators as Tuneyard read them; compare with your framework too."
            findings.append(finding(Code.DISAGREEMENT, message, hint, severity="warning"))
    with locks.computing():
        return call(whole.ask_reference, workload, given)


def _rule(prepared: Prepared, graph: Graph, expected: whole.Expected) -> answers.Rule:
    kernels = {call.kernel.hash: call.kernel for call in graph.calls}.values()
    narrow = prepared.target.precision in ("tf32", "fp16") or any(
        buffer.dtype is FLOAT16 for kernel in kernels for buffer in kernel.inputs + kernel.outputs
    )
    usual = QUANTISED_TOLERANCE if expected.quantised else NARROW_TOLERANCE if narrow else TOLERANCE
    outliers = answers.OUTLIERS * any(map(answers.has_steps, kernels))
    return answers.Rule(prepared.options.tolerance or usual, outliers, in_norm=expected.quantised)


def _first_difference(
    call: Callable[..., Any],
    prepared: Prepared,
    graph: Graph,
    schedules: Mapping[str, Json],
    device: Device,
    rule: answers.Rule,
) -> str | None:
    dims = {
        name: (graph.dims[name],) if name in graph.dims else sizes[:1] for name, sizes in prepared.options.dims.items()
    }
    problem = (prepared.path, replace(prepared.options, dims=dims), prepared.target, schedules, device)
    try:
        with locks.computing():
            return call(whole.first_difference, *problem, rule)
    except Fault:
        return None  # the disagreement is reported all the same


def _did_not_run(fault: Fault, graph: Graph) -> Finding:
    who, hint = failures.blame("", fault.stage, fault.summary, fault.environment)
    doing = "Computing the reference for the artifact" if fault.stage == "reference" else "Running the artifact"
    if who == "node":
        raise UsageError(f"{doing} failed on this machine: {fault.summary}. {hint}")
    origin = graph.calls[-1].kernel.origin if graph.calls else Origin()
    hint = "Build with --trials 0 to use the default schedules, and report this: the fault is Tuneyard's."
    return finding(Code.RUN_FAILURE, f"{doing} failed: {fault.summary}\n{fault.text[-2000:]}", hint, origin)


def _disagreement(comparison: Comparison, workload: Workload) -> Finding:
    worst = max((one for one in comparison.outputs if not one["ok"]), key=lambda one: one["error"] or math.inf)
    amount = "a value that is not finite" if worst["error"] is None else f"{worst['error']:.3g} relative"
    sizes = "".join(f", at {name}={size}" for name, size in comparison.dims.items())
    message = (
        f"The output {worst['name']} differs from {comparison.reference}'s by {amount} on {comparison.inputs} inputs"
        f"{sizes}; the tolerance is {worst['tolerance']:.3g}."
    )
    origin = workload.outputs[workload.output_names.index(worst["name"])].origin
    if comparison.first_difference:
        message += f" The first node that disagrees is {comparison.first_difference}."
        origin = Origin(node=comparison.first_difference)
    hint = (
        "If this much rounding is acceptable, raise --tolerance; if the workload needs real inputs, give --samples."
        " Otherwise use a wider --precision, or report this."
    )
    return finding(Code.DISAGREEMENT, message, hint, origin)
