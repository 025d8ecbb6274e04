"""From an upload to its tasks, each with a verified default and the schedule that it starts from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compiler import frontend, graph, last_check, precision
from compiler.compilation import choose_default
from compiler.compilation.defaults import Default
from compiler.findings import Code, Finding, Rejected, errors, finding
from compiler.frontend import Reading, listing
from compiler.graph.narrowing import NARROW_TYPES
from compiler.ir.tensor import Workload
from compiler.last_check import samples
from compiler.options import Options
from compiler.pipeline import diagnosis, fallbacks
from compiler.report import Report
from compiler.targets import Target
from compiler.tune import policy, reuse, schedules_file
from compiler.tune.prepared import Prepared
from compiler.tune.progress import Progress, summarise
from compiler.tune.records import TaskState
from compiler.tune.task import TaskInfo, make_task, outgrows_cache, uses
from compiler.verify import device_memory


def prepare(
    path: Path, options: Options, target: Target, notes: Sequence[Finding] = (), reading: Reading | None = None
) -> Prepared:
    """Raises Rejected when there is no graph. Errors of verification are in the result, beside their tasks.

    `reading` saves reading the upload again, if the caller has `read` it with the same options.
    """
    if options.schedule == "own":
        reading = diagnosis.without_diagnoses(reading, options) if reading else frontend.read(path, options)
    reading = reading or diagnosis.read(path, options, [target])
    if not reading.ready:
        raise Rejected(reading.findings)
    graphs = tuple(graph.build(workload, target, options.keep_fp32) for workload in reading.workloads)
    findings = [*reading.findings, *(found for one in graphs for found in one.findings)]
    if errors(findings):
        raise Rejected(listing.placed(dict.fromkeys(findings), reading.listing))
    for path_of_samples in options.samples:
        findings += samples.problems(path_of_samples, graphs)
    if options.samples and not errors(findings):
        findings += last_check.unusable_samples(path, options, reading.format, reading.workloads, graphs)
    findings += precision.unused_patterns(reading.workloads, target, options)
    if options.samples and target.precision in NARROW_TYPES and not errors(findings):
        options, graphs, notes_on_precision = _guided_by_samples(path, reading.workloads, graphs, target, options)
        findings += notes_on_precision
    findings += fallbacks.notes(graphs)
    cold, tasks, defaults = outgrows_cache(graphs, target), [], {}
    for use in uses(graphs, reading.nodes):
        default = defaults[use.kernel.hash] = choose_default(use.kernel, target, options.exclude)
        tasks.append(make_task(use, default, target, cold))
        findings += tasks[-1].info.named([*default.lowered.findings, *default.notes, *_unavoidable(default, options)])
    if not errors(findings):
        findings += _memory_findings(graphs, target)
    return Prepared(
        path=path,
        format=reading.format,
        options=options,
        target=target,
        workloads=reading.workloads,
        graphs=graphs,
        tasks=tuple(tasks),
        defaults=defaults,
        findings=listing.placed(dict.fromkeys([*notes, *findings]), reading.listing),
        listing=reading.listing,
    )


def _guided_by_samples(
    path: Path, workloads: Sequence[Workload], graphs: tuple[graph.Graph, ...], target: Target, options: Options
) -> tuple[Options, tuple[graph.Graph, ...], list[Finding]]:
    """The options and graphs once what the samples show a narrow precision to damage is kept in float32."""
    fitting = last_check.sampled(path, options, workloads, graphs)
    sampled = ((workload, [case for _, case in files]) for workload, files in fitting if files)
    keep, findings = precision.kept_by_samples(sampled, target, options)
    if keep != options.keep_fp32:
        graphs = tuple(graph.build(workload, target, keep) for workload in workloads)
    return replace(options, keep_fp32=keep), graphs, findings


def _unavoidable(default: Default, options: Options) -> list[Finding]:
    message = "The family {} is excluded, but no other takes this kernel, so it is used all the same."
    used = sorted(default.lowered.schedule.families.intersection(options.exclude))
    return [finding(Code.IGNORED, message.format(family), "", severity="warning") for family in used]


def _memory_findings(graphs: Sequence[graph.Graph], target: Target) -> Sequence[Finding]:
    """Each kernel's buffers are verified with it; the weights and the ports must also fit all at once."""
    largest = max(graphs, key=lambda one: sum(port.buffer.bytes for port in one.inputs + one.outputs))
    parts = [(port.name, port.buffer.bytes) for port in largest.inputs + largest.outputs]
    weights = ("the weights", sum(buffer.bytes for buffer in largest.constants))
    return device_memory([*parts, weights], target, *[call.kernel.origin for call in largest.calls[:1]]).findings


def starting_states(
    prepared: Prepared, recall: reuse.Recall | None = None
) -> tuple[dict[str, TaskState], list[Finding]]:
    """By task key: from the given schedules, else from remembered ones, else the default. Raises Rejected."""
    options, tasks, target = prepared.options, prepared.tasks, prepared.target
    states, findings = {task.info.key: TaskState() for task in tasks}, list[Finding]()
    if options.schedules:
        states, findings = reuse.given(tasks, target, schedules_file.load(options.schedules))
    elif recall and policy.recalls(options):
        states = {task.info.key: reuse.recalled(task, target, recall) for task in tasks}
    for task in tasks:
        state = _without(options.exclude, states[task.info.key], task.info)
        states[task.info.key] = replace(state, pruned=dict(prepared.defaults[task.info.key].pruned))
    return states, findings


def _without(families: Sequence[str], state: TaskState, task: TaskInfo) -> TaskState:
    """What the run excludes overrules a stored schedule, a pin and a stored exclusion."""
    barred = [family for family in task.excludable if family in families and family not in task.default.families]
    if not barred:
        return state
    if state.start and state.start.uses(barred):
        state = TaskState(excluded=state.excluded)
    return replace(state, excluded=task.exclusions((*barred, *state.excluded)) or tuple(barred))


def unmeasured(prepared: Prepared) -> Report:
    """The report of the default schedules."""
    progress = [Progress(task.info, TaskState()) for task in prepared.tasks]
    return summarise(progress, prepared.findings, {key: one.lowered.checks for key, one in prepared.defaults.items()})
