"""Every form of one schedule, from the fused kernel to assembly. Runs nothing and needs no device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compiler import codegen, link
from compiler import schedule as schedules
from compiler.compilation import lower_and_verify
from compiler.findings import Code, Finding, Rejected, finding
from compiler.ir import tracing
from compiler.ir.loop import Program
from compiler.ir.printer import format_kernel, format_program
from compiler.ir.unfused import Computation
from compiler.records import Record
from compiler.schedule import Schedule, separate
from compiler.schedule.family import Knobs
from compiler.targets import Target
from compiler.tune.task import Task, compiler_stamp
from compiler.verify import Check, verify

RESOURCE_CODES = (
    Code.GRID_LIMIT,
    Code.THREADS_PER_BLOCK,
    Code.SHARED_MEMORY,
    Code.LOCAL_MEMORY,
    Code.SCHEDULE_MISMATCH,
)
NEAREST_TRIES = 6


@dataclass(frozen=True)
class Line:
    text: str
    line: int | None = None  # in the upload
    node: str | None = None  # ONNX node
    ir_line: int | None = None  # in the loop IR, from 1
    kernel_line: int | None = None  # in the fused kernel, from 1


@dataclass(frozen=True)
class Inspection(Record):
    """Forms that a fault kept from being made are empty; `findings` says why."""

    schedule: Schedule  # as inspected: for the given target
    kernel: tuple[Line, ...]
    ir: tuple[Line, ...] = ()
    source: tuple[Line, ...] = ()
    language: str = ""  # of `source`: llvm, cuda or opencl
    assembly: tuple[Line, ...] = ()  # only when asked for; PTX for CUDA, none for OpenCL
    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()
    choices: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # family -> knob -> values
    nearest: Schedule | None = (
        None  # when the knobs exceed a limit or do not go together, the closest schedule that fits
    )
    estimate_ms: float | None = None
    compiler: str = field(default_factory=compiler_stamp)  # the one that made these texts


def inspect(task: Task, target: Target, schedule: Schedule | None = None, *, assemble: bool = False) -> Inspection:
    """Only `family` and `knobs` are read from `schedule`; None, or missing knobs, mean the defaults for `target`.

    Raises nothing for bad knobs. `assemble` adds assembly, registers and spills, which can take seconds for CUDA.
    """
    kernel = task.kernel
    if schedule is None:
        schedule = task.info.default if task.info.default.target == target.key else schedules.default(kernel, target)
    record, estimate = _whole(kernel, schedule, target)
    seen = Inspection(
        record,
        tuple(
            Line(one.text, one.origin.line, one.origin.node, kernel_line=n)
            for n, one in enumerate(format_kernel(kernel).lines, 1)
        ),
        choices=_choices(kernel, record, target),
        estimate_ms=estimate * 1e3 if math.isfinite(estimate) else None,
    )
    try:
        seen = _with_program(seen, schedules.lower(kernel, record, target), target, assemble)
    except Rejected as rejected:
        seen = replace(seen, findings=rejected.findings)
    findings = task.info.named(seen.findings)
    if any(found.code in RESOURCE_CODES and found.severity == "error" for found in findings):
        seen = replace(seen, nearest=_nearest(kernel, record, target))
    return replace(seen, findings=tuple(_with_fix(found, record, seen.nearest) for found in findings))


def _whole(kernel: Computation, schedule: Schedule, target: Target) -> tuple[Schedule, float]:
    """The schedule with its missing knobs at their defaults, and its estimate."""
    if links := separate.links_of(kernel, schedule, target):
        given = [(part, own if own.family else schedules.default(part, target)) for part, own in links]
        records, estimates = zip(*(_whole(part, own, target) for part, own in given))
        return separate.joined(kernel, target, records), sum(estimates)
    candidates = schedules.candidates(kernel, target)
    defaults = next((one.schedule.knobs for one in candidates if one.schedule.family == schedule.family), {})
    record = schedules.applied(kernel, schedule, target)
    record = replace(record, knobs=_completed(record.knobs, defaults))
    return record, next((one.estimate for one in candidates if one.schedule == record), math.inf)


def _choices(kernel: Computation, record: Schedule, target: Target) -> dict[str, dict[str, list[Any]]]:
    """A link may have any schedule of its own, and not only those that the search combines."""
    found = schedules.choices(kernel, target)
    for number, (part, own) in enumerate(separate.links_of(kernel, record, target)):
        families = schedules.choices(part, target)
        values = {"family": list(families), **families.get(own.family, {})}
        found[separate.NAME] |= {f"{number}.{name}": each for name, each in values.items()}
    return found


def _completed(knobs: Knobs, defaults: Knobs) -> Knobs:
    """Knobs as given, with the missing ones filled in. A form sends numbers and booleans as text."""
    given = dict(knobs)
    for name, value in given.items():
        if isinstance(value, str) and not isinstance(defaults.get(name, ""), str):
            words = {"true": True, "false": False}
            given[name] = int(value) if value.isdecimal() and len(value) < 20 else words.get(value.lower(), value)
    return {**defaults, **given}


def _with_program(seen: Inspection, program: Program, target: Target, assemble: bool) -> Inspection:
    ir = _ir_lines(program)
    verification = verify(program, target, quick=not assemble)
    faults: list[Finding] = []
    try:
        source = codegen.emit(program, target)
        linked = _linked(source.text, source.ir_lines, ir)
        seen = replace(seen, source=linked, language=source.language)
        if assemble and verification.ok:
            binary = link.assemble(source, target, listing=True)
            seen = replace(seen, assembly=_linked(binary.assembly, binary.source_lines, linked))
            verification = verify(program, target, binary.usage)
    except Rejected as rejected:
        faults += rejected.findings
    except link.AssemblyError as error:
        hint = "Choose other knobs, and report this: Tuneyard should not generate such code."
        faults.append(finding(Code.INTERNAL, f"The assembler refused this kernel: {error}"[:2000], hint))
    return replace(
        seen, ir=ir, checks=verification.checks, findings=tuple(dict.fromkeys((*verification.findings, *faults)))
    )


def _ir_lines(program: Program) -> tuple[Line, ...]:
    listing, in_kernel = format_program(program), format_kernel(program.kernel).numbers
    stages: Mapping[Any, object] = tracing.stages(program)
    # A buffer's declaration is its own counterpart.
    partners = {number: in_kernel.get(stages.get(one, one)) for one, number in listing.numbers.items()}
    return tuple(
        Line(line.text, line.origin.line, line.origin.node, number, partners.get(number))
        for number, line in enumerate(listing.lines, 1)
    )


def _linked(text: str, origins: Mapping[int, int], earlier: Sequence[Line]) -> tuple[Line, ...]:
    """Each line of `text`, with the links of the line of the earlier form that it was made from."""
    numbered = enumerate(text.splitlines(), 1)
    return tuple(replace(earlier[origins[n] - 1], text=line) if n in origins else Line(line) for n, line in numbered)


def _nearest(kernel: Computation, record: Schedule, target: Target) -> Schedule | None:
    others = [one for one in schedules.nearest(kernel, record, target)[:NEAREST_TRIES] if one.id != record.id]
    tries = [*others, schedules.default(kernel, target)]
    return next((one for one in tries if not lower_and_verify(kernel, one, target).errors), None)


def _with_fix(found: Finding, record: Schedule, nearest: Schedule | None) -> Finding:
    if nearest is None or nearest.family != record.family or found.code not in RESOURCE_CODES[:-1]:
        return found
    changes = [f"{name}={value}" for name, value in nearest.knobs.items() if record.knobs.get(name) != value]
    return found.advised(f"{found.advice} The nearest knobs that fit have {', '.join(changes)}.".strip(), found.fix)
