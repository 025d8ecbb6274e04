"""Runs the last check at each combination of sizes, and says what it found."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from compiler import link, precision
from compiler.child import Child, Fault
from compiler.findings import Code, Finding, NodeFault, finding
from compiler.graph import Graph
from compiler.ir.loop import Program
from compiler.ir.tensor import Workload
from compiler.last_check import cases, layout, messages, running, samples, tensors
from compiler.measure import answers, locks
from compiler.measure.measurer import exclusive
from compiler.options import Options
from compiler.report import CallTime, Comparison, TensorReport
from compiler.runtime import Device
from compiler.schedule import Schedule
from compiler.targets import Target
from compiler.tune import policy
from compiler.tune.prepared import Prepared

Result = TypeVar("Result")
DEADLINES = {"reference": 600.0, "load": 600.0, "run": 600.0, "time": 1800.0, "compare": 1800.0}
TOLERANCE = 1e-3
QUANTISED_TOLERANCE = 0.14  # in norm, which is a cosine similarity of 0.99


@dataclass(frozen=True)
class Verdict:
    ran: bool = False
    comparisons: tuple[Comparison, ...] = ()
    findings: tuple[Finding, ...] = ()
    profile: tuple[CallTime, ...] = ()
    tensors: tuple[TensorReport, ...] = ()

    def to_manifest(self) -> dict[str, Any] | None:
        return {"comparisons": [one.to_json() for one in self.comparisons]} if self.ran else None


def examine(
    folder: Path,
    prepared: Prepared,
    schedules: Mapping[str, Schedule],
    programs: Mapping[str, Program],
    device: Device | None,
) -> Verdict:
    """`schedules` and `programs` are by task key. Raises NodeFault."""
    if device is None or not link.is_native(link.host_triple(prepared.target)) or not (folder / "libmodel.so").exists():
        message = f"The artifact was built for {prepared.target.name} but never run, since it cannot run here."
        hint = "Check its answers on the device, or build it where the device is attached."
        return Verdict(findings=(finding(Code.NEVER_RUN, message, hint, severity="note"),))
    comparisons: list[Comparison] = []
    findings: list[Finding] = []
    profile: tuple[CallTime, ...] = ()
    table: tuple[TensorReport, ...] = ()
    with Child() as child:
        for workload, graph, file, given in _occasions(prepared):
            check = _Check(child, folder, prepared, device, workload, graph)
            try:
                findings += _keep_case(child, prepared, workload, graph, given)
                comparison, rule = check.compare(file)
            except Fault as fault:
                found = (*findings, messages.did_not_run(fault, graph))
                return Verdict(False, tuple(comparisons), found, profile, table)
            is_model = comparison.reference == cases.PEER
            if is_model and not comparison.ok:
                comparison, notes = check.settle(comparison, rule)
                findings += notes
            if not comparisons or not comparison.ok:
                profile = check.profile()
                table = check.model_tensors(programs, rule) if is_model else check.ports(rule)
            if not comparison.ok:
                if comparison.settled:
                    comparison = replace(comparison, first_difference=check.first_difference(table, schedules, rule))
                findings += [messages.disagreement(comparison, workload), *check.explain()]
                return Verdict(True, (*comparisons, comparison), _without_repeats(findings), profile, table)
            comparisons.append(comparison)
    return Verdict(True, tuple(comparisons), _without_repeats(findings), profile, table)


def _occasions(prepared: Prepared) -> Iterator[tuple[Workload, Graph, Path | None, cases.Arrays | None]]:
    """Each size with every file of samples that fits it, or else once with none."""
    for workload, graph in zip(prepared.workloads, prepared.graphs):
        has_samples = False
        for file in prepared.options.samples:
            if given := samples.load(file, graph):
                has_samples = True
                yield workload, graph, file, given
        if not has_samples:
            yield workload, graph, None, None


def _without_repeats(findings: list[Finding]) -> tuple[Finding, ...]:
    """ONNX Runtime differs at a node by another amount at each size, which one note covers."""
    first: dict[object, Finding] = {}
    for one in findings:
        first.setdefault(one.node if (one.code, one.severity) == (Code.DISAGREEMENT, "note") else one, one)
    return tuple(first.values())


@dataclass(frozen=True)
class _Check:
    """The steps on one case, which the child keeps."""

    child: Child
    folder: Path
    prepared: Prepared
    device: Device
    workload: Workload
    graph: Graph

    def compare(self, file: Path | None) -> tuple[Comparison, answers.Rule]:
        """Raises Fault."""
        expected: cases.Expected = self.child.ask(attrgetter("expected"), deadlines=DEADLINES)
        with exclusive(self.device):
            got, latency = self.child.ask(running.run, self.folder, self.device, deadlines=DEADLINES)
        rule = _rule(self.prepared, self.graph, expected)
        outputs = tuple(rule.judge(name, got[name], values) for name, (_, values) in expected.outputs.items())
        comparison = Comparison(expected.source, dict(self.graph.dims), "generated", outputs, latency, expected.time_ms)
        return replace(comparison, inputs="uploaded", samples=file.name) if file else comparison, rule

    def settle(self, comparison: Comparison, rule: answers.Rule) -> tuple[Comparison, list[Finding]]:
        """The comparison with the exact reference. If that cannot be computed, the disagreement stands."""
        from compiler.last_check.settling import settle

        try:
            with locks.computing():
                settlement = self.child.ask(settle, self.prepared.path, self._options(), rule, deadlines=DEADLINES)
        except Fault as fault:
            if fault.transient:
                raise NodeFault(f"Computing the exact reference failed on this machine: {fault.summary}.") from None
            return comparison, []
        settled = replace(comparison, outputs=settlement.outputs, settled=True)
        return settled, [messages.runtime_differs(comparison, settlement.departures)] if settled.ok else []

    def profile(self) -> tuple[CallTime, ...]:
        times = self._try(exclusive(self.device), running.profile, self.folder, self.device) or []
        return tuple(CallTime(call.kernel.hash, layout.nodes_of(call), ms) for call, ms in zip(self.graph.calls, times))

    def ports(self, rule: answers.Rule) -> tuple[TensorReport, ...]:
        shapes = {port.name: port.shape for port in self.graph.outputs}
        return self._try(locks.computing(), tensors.of_definition, rule, shapes) or ()

    def model_tensors(self, programs: Mapping[str, Program], rule: answers.Rule) -> tuple[TensorReport, ...]:
        with suppress(Exception):  # the table is never worth a build
            plan = link.plan_memory(self.graph, programs, self.prepared.target)
            request = (self.folder, self.device, layout.describe(self.workload, self.graph, plan), rule)
            return self._try(locks.computing(), tensors.of_model, *request) or ()
        return ()

    def first_difference(
        self, table: tuple[TensorReport, ...], schedules: Mapping[str, Schedule], rule: answers.Rule
    ) -> str | None:
        from compiler.last_check.first_difference import first_difference

        problem = (self.prepared.path, self._options(), self.prepared.target, schedules, self.device)
        found = self._try(locks.computing(), first_difference, table, *problem, rule)
        return found or next((row.node for row in table if tensors.differs(row, rule)), None)

    def explain(self) -> list[Finding]:
        if self.prepared.target.precision != "fp16":
            return []
        return self._try(locks.computing(), _explain, self.workload, self.prepared.target, self._options()) or []

    def _options(self) -> Options:
        """The run's, at this one combination of sizes."""
        options, chosen = self.prepared.options, self.graph.dims
        dims = {name: (chosen[name],) if name in chosen else sizes[:1] for name, sizes in options.dims.items()}
        return replace(options, dims=dims)

    def _try(self, lock: AbstractContextManager[object], step: Callable[..., Result], *args: Any) -> Result | None:
        """A step that only informs: the verdict stands without it."""
        try:
            with lock:
                return self.child.ask(step, *args, deadlines=DEADLINES)
        except Fault:
            return None


def _explain(case: cases.Case, workload: Workload, target: Target, options: Options) -> list[Finding]:
    """In the child, after a disagreement under fp16 that is ours: what the precision damages on `case.inputs`."""
    return precision.diagnose(workload, target, options, [case.inputs])


def _keep_case(
    child: Child, prepared: Prepared, workload: Workload, graph: Graph, given: cases.Arrays | None
) -> list[Finding]:
    """Leave the inputs and the reference's outputs in the child. Warns if NumPy had to stand in for ONNX Runtime."""
    warnings = []
    if prepared.format in cases.MODEL_FORMATS:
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
    usual = QUANTISED_TOLERANCE if expected.quantised else answers.NARROW_TOLERANCE if narrow else TOLERANCE
    outliers = answers.OUTLIERS * any(map(answers.has_steps, kernels))
    return answers.Rule(prepared.options.tolerance or usual, outliers, in_norm=expected.quantised)
