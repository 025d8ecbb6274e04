"""The stages of a run, in order. Whatever passes between them has `to_json` and `from_json`, or is a cache.

    description = describe(path, options)                     # any process, no device
    target, notes = resolve_target(options, device)
    prepared = prepare(path, options, target)                 # raises Rejected; go on if prepared.ok
    states, findings = starting_states(prepared, remembered)
    with Tuner(target, device) as tuner:                      # any node, any number of slices
        for key, limit in allot(progress, left).items():
            search = tuner.search(task, state, trials)
            for trial in search.run(limit, seconds): ...      # store each, and search.state
        for trial in search.retime(): ...                     # once for each task, at the end
    report = build(prepared, progress, out, device)

Schedules are JSON dicts here: {version, workload, target, family, knobs}.
"""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from compiler import __version__, graph, link
from compiler.findings import Code, Finding, Origin, Rejected, UsageError, errors, finding
from compiler.frontend import Reading, read
from compiler.ir.loop import Program
from compiler.options import Options, parse
from compiler.report import Report
from compiler.runtime import Device
from compiler.targets import Target
from compiler.targets.profiles import runs_on as can_measure
from compiler.tune import acceptance, own, samples, space
from compiler.tune import replay as given
from compiler.tune.budget import allot, trial_budget
from compiler.tune.failures import BrokenNode
from compiler.tune.local import LocalRun
from compiler.tune.prepared import Prepared
from compiler.tune.progress import Progress, chosen, summarise
from compiler.tune.records import Json, TaskState, Trial, schedule_id
from compiler.tune.replay import schedules_file
from compiler.tune.search import Search, Tuner
from compiler.tune.targets import Placement, place, resolve_target
from compiler.tune.task import Task, TaskInfo, outgrows_cache, uses
from compiler.verify import Verification, device_memory, verify

__all__ = [
    "BrokenNode",
    "Description",
    "LocalRun",
    "Placement",
    "Prepared",
    "Progress",
    "Reading",
    "Search",
    "Task",
    "TaskInfo",
    "TaskState",
    "Trial",
    "Tuner",
    "allot",
    "build",
    "can_measure",
    "check",
    "check_destination",
    "chosen",
    "describe",
    "place",
    "prepare",
    "read",
    "replay",
    "reproducer",
    "rescue_schedules",
    "resolve_target",
    "schedules_file",
    "starting_states",
    "summarise",
    "trial_budget",
    "unmeasured",
]

RIVAL_TRIALS, RIVAL_MINUTES = 32, 0.3  # the most that is spent to show our best beside the file's own schedule


@dataclass(frozen=True)
class Description:
    """An upload before any tuning: the JSON of `frontend.Reading`."""

    format: str
    ready: bool  # no error and no question stands in the way of a run
    findings: tuple[Finding, ...]
    choices: tuple[Json, ...]
    questions: tuple[Json, ...]
    inputs: tuple[Json, ...]
    outputs: tuple[Json, ...]
    operators: dict[str, int]
    suggested: Json  # {target, trials}, each if the script names it

    def to_json(self) -> Json:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Description":
        lists = [tuple(data[name]) for name in ("choices", "questions", "inputs", "outputs")]
        choices, questions, inputs, outputs = lists
        findings = tuple(map(Finding.from_json, data["findings"]))
        facts = (dict(data["operators"]), dict(data["suggested"]))
        return cls(data["format"], data["ready"], findings, choices, questions, inputs, outputs, *facts)


def describe(path: Path, options: Options) -> Description:
    """Raises nothing for a bad upload."""
    return Description.from_json(read(path, options).to_json())


def prepare(
    path: Path, options: Options, target: Target, notes: Sequence[Finding] = (), reading: Reading | None = None
) -> Prepared:
    """Raises Rejected when there is no graph. Errors of verification are in the result, beside their tasks.

    Put local paths in options.schedules, .constants and .samples with `dataclasses.replace`. `reading` saves
    reading the upload again, if the caller has `read` it with the same options.
    """
    reading = reading or read(path, options)
    if not reading.ready:
        raise Rejected(reading.findings)
    graphs = tuple(graph.build(workload, target) for workload in reading.workloads)
    findings = [*reading.findings, *(found for one in graphs for found in one.findings)]
    if errors(findings):
        raise Rejected(dict.fromkeys(findings))
    if options.samples:
        findings += samples.problems(options.samples, graphs)
    cold = outgrows_cache(graphs, target)
    made = [space.make_task(use, target, cold) for use in uses(graphs)]
    findings += [found for task, verification in made for found in space.named(verification.findings, task.info)]
    findings += [found for task, _ in made for found in space.named(own.remarks(task.kernel, target), task.info)]
    if not errors(findings):
        findings += _memory_findings(graphs, target)
    return Prepared(
        path=path,
        format=reading.format,
        options=options,
        target=target,
        workloads=reading.workloads,
        graphs=graphs,
        tasks=tuple(task for task, _ in made),
        verifications={task.info.key: verification for task, verification in made},
        findings=tuple(dict.fromkeys([*notes, *findings])),
    )


def _memory_findings(graphs: Sequence[graph.Graph], target: Target) -> Sequence[Finding]:
    """Each kernel's buffers are verified with it; the weights and the ports must also fit all at once."""
    largest = max(graphs, key=lambda one: sum(port.buffer.bytes for port in one.inputs + one.outputs))
    parts = [(port.name, port.buffer.bytes) for port in largest.inputs + largest.outputs]
    weights = ("the weights", sum(buffer.bytes for buffer in largest.constants))
    return device_memory([*parts, weights], target, *[call.kernel.origin for call in largest.calls[:1]]).findings


def starting_states(
    prepared: Prepared, remembered: Callable[[str], Json | None] = lambda key: None
) -> tuple[dict[str, TaskState], list[Finding]]:
    """By task key: from options.schedules, else `remembered(key)`, else the default. Raises Rejected."""
    file = given.load(prepared.options.schedules) if prepared.options.schedules else None
    states, findings = given.starting_states(prepared.tasks, prepared.target, file, remembered)
    pruned = {task.info.key: own.pruned(task.kernel, prepared.target) for task in prepared.tasks}
    return {key: replace(state, pruned=pruned[key]) for key, state in states.items()}, findings


def unmeasured(prepared: Prepared) -> Report:
    """The report of the default schedules."""
    report = summarise([Progress(task.info, TaskState()) for task in prepared.tasks], prepared.findings)
    return _with_checks(report, prepared.verifications)


def check(path: Path, options: Options) -> Report:
    """Read, lower and verify. Runs nothing and needs no device."""
    placement = place(options, must_measure=False, may_run=False)
    try:
        prepared = prepare(path, options, placement.target, placement.notes)
        if not prepared.ok:
            return unmeasured(prepared)
        states, findings = starting_states(prepared)
    except Rejected as rejected:
        return Report(findings=(*placement.notes, *rejected.findings))
    progress = [Progress(task.info, states[task.info.key]) for task in prepared.tasks]
    return _lower_all(prepared, progress, findings, thorough=len(progress) <= 8)[1]


def build(
    prepared: Prepared, progress: Sequence[Progress], out: Path, device: Device | None, findings: Sequence[Finding] = ()
) -> Report:
    """Write the artifact, and run and check it if there is a device. `out` is written only if report.ok.

    The report's findings are prepared.findings, then `findings`, then the build's own.
    """
    programs, report = _lower_all(prepared, progress, findings)
    if not report.ok:
        return report
    verdict = acceptance.Verdict()

    def examine(folder: Path) -> Json | None:
        nonlocal verdict
        verdict = acceptance.examine(folder, prepared, {task.info.key: task.choice[0] for task in progress}, device)
        if errors(verdict.findings):
            raise Rejected(())
        return verdict.to_manifest()

    memory = None
    faults: tuple[Finding, ...] = ()
    try:
        artifact = link.write_artifact(
            out,
            prepared.graphs,
            programs,
            prepared.target,
            prefix=prepared.options.prefix,
            options=prepared.options.to_json(),
            schedules=schedules_file(progress, prepared.target),
            check=examine,
        )
        plan = artifact.plans[0].to_json()
        sizes = {"arena_bytes": plan["bytes"], "weight_bytes": artifact.manifest["memory"]["weights_bytes"]}
        memory = {**sizes, "steps": plan["calls"], "blocks": plan["blocks"]}
    except Rejected as rejected:
        faults = rejected.findings
    except link.AssemblyError as error:
        hint = "Exclude the family that it names, or pin another schedule, and report this: the fault is Tuneyard's."
        faults = (finding(Code.INTERNAL, f"The assembler refused a kernel: {error}"[:2000], hint),)
    if prepared.options.schedule == "own" and device and report.tasks_ms and memory:
        report = _beside_ours(report, prepared, device)
    return replace(
        report,
        findings=(*report.findings, *verdict.findings, *faults),
        latency_ms=verdict.comparisons[0].latency_ms if verdict.comparisons else None,
        ran=verdict.ran,
        comparisons=verdict.comparisons,
        memory=memory,
    )


def _beside_ours(report: Report, prepared: Prepared, device: Device) -> Report:
    """The report on the file's own schedule, with what a short search among ours reaches for the same workload."""
    ours = prepare(prepared.path, replace(prepared.options, schedule="auto"), prepared.target)
    if not ours.ok or not report.tasks_ms:
        return report
    run = LocalRun(ours.tasks, {task.info.key: TaskState() for task in ours.tasks})
    trials = max(len(ours.tasks), min(sum(task.trials for task in report.tasks), RIVAL_TRIALS))
    run.tune(ours.target, device, trials, RIVAL_MINUTES)
    if (time_ms := summarise(run.progress).tasks_ms) is None:
        return report
    message = (
        f"The file's schedule takes {report.tasks_ms:.3g} ms, and Tuneyard's best takes {time_ms:.3g} ms"
        f" after {sum(task.spent for task in run.progress)} trials."
    )
    hint = "Tune with --schedule auto to build that one." if time_ms < report.tasks_ms else ""
    note = finding(Code.OWN_SCHEDULE, message, hint, severity="note")
    return replace(report, automatic_ms=time_ms, findings=(*report.findings, note))


def _lower_all(
    prepared: Prepared, progress: Sequence[Progress], findings: Sequence[Finding], thorough: bool = False
) -> tuple[dict[str, Program], Report]:
    """Each task's chosen schedule as a verified program, by task key, and the report on them."""
    kernels = {task.info.key: task.kernel for task in prepared.tasks}
    programs, verifications = {}, dict(prepared.verifications)
    found = [*prepared.findings, *findings]
    for task in progress:
        key, (schedule, _) = task.info.key, task.choice
        try:
            programs[key] = space.lower(kernels[key], schedule, prepared.target)
        except Rejected as rejected:
            found += space.named(rejected.findings, task.info)
            continue
        if thorough or schedule_id(schedule) != schedule_id(task.info.default):
            about_default = space.named(verifications[key].findings, task.info)
            verifications[key] = verify(programs[key], prepared.target, quick=not thorough)
            found = [one for one in found if one not in about_default]
            found += space.named(verifications[key].findings, task.info)
        found += space.named(_known_failures(task, kernels[key].origin), task.info)
    return programs, _with_checks(summarise(progress, list(dict.fromkeys(found))), verifications)


def _known_failures(task: Progress, origin: Origin) -> list[Finding]:
    """A schedule that has failed is never built, be it pinned or the only one."""
    name = schedule_id(task.choice[0])
    failed = [t for t in task.trials if not t.ok and t.blame != "node" and schedule_id(t.schedule) == name]
    if not failed:
        return []
    which = "The pinned schedule" if task.state.pinned else "No schedule works. The default"
    message = f"{which} of {task.info.name} failed in the {failed[-1].stage} stage: {failed[-1].summary}"
    return [finding(Code.RUN_FAILURE, message, "Unpin it." if task.state.pinned else failed[-1].hint, origin)]


def _with_checks(report: Report, verifications: Mapping[str, Verification]) -> Report:
    checks = {key: tuple(check.to_json() for check in one.checks) for key, one in verifications.items()}
    return replace(report, tasks=tuple(replace(task, checks=checks[task.key]) for task in report.tasks))


def check_destination(out: Path, options: Options) -> None:
    """Raises UsageError now for an artifact that could not be written after minutes of tuning."""
    link.check_destination(out)
    link.check_prefix(options.prefix)


def rescue_schedules(progress: Sequence[Progress], target: Target, out: Path) -> Path:
    """Keep the tuning of a run that ends with no artifact, in a new file beside `out` or in the temporary folder."""
    text, out = json.dumps(schedules_file(progress, target), indent=1), out.absolute()
    for folder in (out.parent, None):
        try:
            names = {"prefix": f"{out.name}.", "suffix": ".schedules.json"}
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False, **names) as file:  # type: ignore[call-overload]
                file.write(text)
            return Path(file.name)
        except OSError as error:
            problem = error
    raise UsageError(f"Neither the artifact nor its schedules can be written: {problem}.")


def reproducer(task: TaskInfo, trial: Trial, options: Options, target: Target) -> Json:
    """A schedules file of one trial, with what `tuneyard replay REPRODUCER UPLOAD` needs besides."""
    document = schedules_file([Progress(task, TaskState(trial.schedule, "given"))], target)
    document["tasks"][0]["schedule"] = trial.schedule
    outcome = {name: getattr(trial, name) for name in ("status", "stage", "time_ms", "error")}
    return {**document, "options": options.to_strings(), "trial": outcome}


def replay(reproducer: Path, upload: Path, constants: Mapping[str, Path]) -> Trial:
    """Measure a reproducer's schedule on this machine, under the options and the target that it was made with."""
    file = given.load(reproducer)
    stored = file.document.get("options")
    if len(file.entries) != 1 or not isinstance(stored, dict):
        raise UsageError(f"{reproducer} is a schedules file, not one trial's reproducer. Pass it as --schedules.")
    options = replace(parse({name: str(value) for name, value in stored.items()}), constants=dict(constants))
    placement = place(options, must_measure=True)
    assert placement.device is not None
    target = given.original_target(file, placement.target)
    ((key, entry),) = file.entries.items()
    task = next((task for task in prepare(upload, options, target).tasks if task.info.key == key), None)
    if task is None:
        message = f"{upload.name} has no kernel like the trial's, {entry.name}: {entry.signature}."
        hint = f"Give the run's own upload and constants, with the Tuneyard that measured it; this is {__version__}."
        raise Rejected(finding(Code.SCHEDULE_MISMATCH, message, hint))
    with Tuner(target, placement.device) as tuner:
        return tuner.search(task, TaskState(), ()).measure(entry.schedule)
