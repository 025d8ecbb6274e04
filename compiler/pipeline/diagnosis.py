"""Verifies the schedules that a file holds, whichever schedule the run will build. Needs no device and no option."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from compiler import graph
from compiler.compilation.lowering import Lowered, lower_and_verify
from compiler.findings import USE_OUR_SCHEDULES, Code, Finding, Fix, Origin, UsageError, errors, finding
from compiler.frontend import Reading, capped, listing, upload
from compiler.frontend.reading import Diagnosis
from compiler.ir.printer import format_program
from compiler.ir.unfused import Unfused
from compiler.options import Options
from compiler.schedule import Schedule, manual
from compiler.targets import Target
from compiler.targets.profiles import PROFILES, parse_target, target_kind
from compiler.tune.placement import STAND_INS

MOST_SCHEDULES = 8
MOST_POINTS = 48  # of a template, which is examined until one of its points is valid
MOST_LINES = 1000  # of a kept listing
OPEN_SIZE = 1024  # stands for a dimension that has no size yet
# These say that we could not follow the schedule, rather than that it is wrong.
_OUR_LIMITS = (Code.UNSUPPORTED, Code.LIMIT, Code.AMBIGUOUS, Code.INTERNAL)


def read(path: Path, options: Options, devices: Sequence[Target] = ()) -> Reading:
    """The upload's reading, with what is wrong in its own schedules as warnings. Raises as `frontend.read` does.

    `devices` are those that a bare `cpu`, `cuda` or `opencl` may stand for. Without one, a profile stands in.
    """
    with capped.reader(path) as reader:
        reading = reader.read(options)
        if reading.schedule_line is None:
            return reading
        said = errors(reading.findings)
        diagnoses = reader.call(_diagnose, reader.path, options, tuple(devices), said, reading.schedule_line)
    if isinstance(diagnoses, Finding):
        diagnoses = (Diagnosis("", "", reading.schedule_line, (replace(diagnoses, line=reading.schedule_line),)),)
    summaries = [found for one in diagnoses for found in _summary(one, options, len(diagnoses) > 1)]
    findings = listing.placed(dict.fromkeys(_once_each(summaries, reading.findings)), reading.listing)
    return replace(reading, findings=findings, diagnoses=diagnoses)


def _once_each(summaries: Sequence[Finding], findings: Sequence[Finding]) -> list[Finding]:
    """A fault that the text also quotes from TVM is told in the quote's finding."""
    own, merged = list(summaries), []
    for found in findings:
        same = [one for one in own if one.code is found.code and found.message.startswith("TVM says")]
        if same:
            own.remove(same[0])
            found = replace(found, message=f"{found.message}. Line {same[0].line} shows it too. {same[0].message}")
            found = found.advised(found.advice, same[0].fix)
        merged.append(found)
    return [*own, *merged]


def without_diagnoses(reading: Reading, options: Options) -> Reading:
    """For a run that builds the file's schedule, and so reports its faults as errors on the real target."""
    several = len(reading.diagnoses) > 1
    summaries = listing.placed(
        (f for one in reading.diagnoses for f in _summary(one, options, several)), reading.listing
    )
    return replace(reading, findings=tuple(found for found in reading.findings if found not in summaries), diagnoses=())


def _diagnose(
    path: Path, options: Options, devices: Sequence[Target], said: Sequence[Finding], line: int
) -> tuple[Diagnosis, ...]:
    """Runs in the reading child. `said` are the errors that the user is told anyway."""
    largest = {name: sizes[-1:] for name, sizes in (options.dims | options.ranges).items()}
    own = replace(options, schedule="own", dims=largest, ranges={}, state={}, constants={})
    diagnoses = []
    for name, reading in _readings(path, own):
        start = reading.schedule_line or line
        if reading.ready and reading.workloads[0].manual is not None:
            diagnoses.append(_verified(name, reading, options, devices, start))
        elif reading.schedule_line and (new := [found for found in errors(reading.findings) if found not in said]):
            diagnoses.append(Diagnosis(name, "", start, tuple(new)))
    return tuple(diagnoses)


def _readings(path: Path, options: Options) -> Iterator[tuple[str, Reading]]:
    """One for each schedule, with the choice that picks it."""
    first = _sized(path, options)
    if any(question.option == "function" for question in first.questions):  # the function may only have named a script
        readings = ((one.name, _sized(path, replace(options, function=one.name))) for one in first.choices)
        yield from (pair for pair, _ in zip(readings, range(MOST_SCHEDULES)))
    else:
        yield options.function or "", first


def _sized(path: Path, options: Options) -> Reading:
    reading = upload.read(path, options)
    if sizes := {question.name: (OPEN_SIZE,) for question in reading.questions if question.option == "dim"}:
        return upload.read(path, replace(options, dims={**options.dims, **sizes}))
    return reading


def _verified(name: str, reading: Reading, options: Options, devices: Sequence[Target], line: int) -> Diagnosis:
    workload = reading.workloads[0]
    targets = _targets(str(reading.suggested.get("target", "")), options, devices)
    whole = graph.build(workload, targets[0][1])
    if not whole.calls:
        return Diagnosis(name, "", line, tuple(errors(whole.findings)))
    kernel = whole.calls[0].kernel
    assert isinstance(kernel, Unfused)
    tried = []
    for text, target in targets:
        tried.append((text, target, *_examined(kernel, target)))
        if tried[-1][2].program:
            tried = tried[-1:]
            break
    text, target, lowered, notes = tried[0]
    lines = format_program(lowered.program).lines if lowered.program else []
    return Diagnosis(
        name,
        target.name,
        line,
        (*lowered.findings, *notes),
        option=text,
        sizes={dim: size for dim, size in workload.dims.items() if dim not in options.dims},
        ir=tuple((one.text, one.origin.line) for one in lines[:MOST_LINES]),
        ir_lines=len(lines),
        checks=lowered.checks,
    )


def _targets(named: str, options: Options, devices: Sequence[Target]) -> list[tuple[str, Target]]:
    """The script's target, or else the run's; then a GPU, for a schedule that means nothing on a CPU."""
    try:
        # A bare `cuda` in the script says less than the card that the user chose.
        says_more = named and (parse_target(named)[0] or target_kind(named) != target_kind(options.target))
    except UsageError:
        says_more = False
    first = _resolved(named if says_more else options.target, devices)
    if first[1].is_gpu:
        return [first]
    return [first, _resolved("cuda" if target_kind(options.target) == "cpu" else options.target, devices)]


def _resolved(text: str, devices: Sequence[Target]) -> tuple[str, Target]:
    kind = target_kind(text)
    if target := parse_target(text)[0] or next((device for device in devices if device.kind == kind), None):
        return text, target
    return STAND_INS[kind], PROFILES[STAND_INS[kind]]


def _examined(kernel: Unfused, target: Target) -> tuple[Lowered, list[Finding]]:
    """A plain schedule; or a template's first valid point, and failing that one with its commonest fault."""
    choices, rng, faulty = manual.choices(kernel), random.Random(0), []
    draws = (tuple(rng.choice(values) for values in choices.values()) for _ in range(4 * MOST_POINTS))
    for point in list(dict.fromkeys(draws))[:MOST_POINTS]:
        schedule = Schedule(kernel.hash, target.key, manual.FAMILY.name, dict(zip(choices, point)))
        lowered = lower_and_verify(kernel, schedule, target)
        if not lowered.errors or manual.size(kernel) == 1:
            return lowered, []
        faulty.append(lowered)
    causes = Counter(one.errors[0].code for one in faulty)
    message = (
        f"None of the {len(faulty)} points examined, of the template's {manual.size(kernel):,}, is valid: "
        + ", ".join(f"{count} for {code}" for code, count in causes.most_common())
    )
    hint = 'TVM then ends with "Cannot find any valid schedule". Offer smaller factors, or filter them in define_split.'
    commonest = next(one for one in faulty if one.errors[0].code == causes.most_common(1)[0][0])
    return commonest, [finding(Code.TEMPLATE, message, hint, Origin(kernel.manual.line), "warning")]


def _summary(diagnosis: Diagnosis, options: Options, several: bool) -> Iterator[Finding]:
    """What the run's findings say of one schedule."""
    subject = f"The file's schedule{f' of {diagnosis.name}' * several}"
    sizes = ", ".join(f"{name} = {size}" for name, size in diagnosis.sizes.items())
    where = f" on {diagnosis.target}" * bool(diagnosis.target) + f" with {sizes}" * bool(sizes)
    for found in diagnosis.findings:
        if found.severity == "note" or found.code is Code.IGNORED:
            continue
        ours = found.code in _OUR_LIMITS and not diagnosis.checks
        stopped = " is checked only in part" if found.code is Code.UNSUPPORTED else " fails"
        verdict = " could not be verified" if ours else stopped * (found.severity == "error") + where
        fix = found.fix if options.schedule == "own" or found.fix != USE_OUR_SCHEDULES else None
        yield replace(
            found,
            severity="note" if ours else "warning",
            message=f"{subject}{verdict}: {found.message}",
            line=found.line or diagnosis.line,
            ir_line=None,
            task=None,
        ).advised(found.advice, fix)
    could_be_used = options.schedule != "own" and not (options.ranges or options.state)
    if diagnosis.checks and not errors(diagnosis.findings) and could_be_used:
        wanted = {"schedule": "own"} | ({"function": diagnosis.name} if several else {})
        if target_kind(diagnosis.option) != target_kind(options.target):
            wanted["target"] = diagnosis.option
        message = f"{subject} shows no fault{where}, and is not used."
        hint = "It can be built and checked in place of Tuneyard's."
        fix = Fix("Use the file's schedule", wanted)
        yield finding(Code.SKIPPED, message, hint, Origin(diagnosis.line), "note", fix)
