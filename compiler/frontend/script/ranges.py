"""Reads a definition over ranges of sizes, or with state, once it has been read at its largest sizes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler.findings import USE_OUR_SCHEDULES, Action, Code, Finding, Fix, Origin, Rejected, errors, finding
from compiler.frontend import bounding, ladder
from compiler.frontend.ladder import Rung
from compiler.frontend.reading import Reading, Signature
from compiler.ir import formula
from compiler.ir.ports import Form
from compiler.ir.sizes import Size, Undecided
from compiler.ir.tensor import Workload
from compiler.options import Options


class Unsettled(Exception):
    """A line that the workload depends on needs to know more of a size than its range says."""

    def __init__(self, undecided: Undecided, line: int | None) -> None:
        super().__init__(undecided, line)
        self.undecided, self.line = undecided, line


def own_schedule_refusal(options: Options) -> Finding | None:
    if options.schedule != "own" or not (options.ranges or options.state):
        return None
    lacking = "a range of sizes" if options.ranges else "state"
    other = "give each dimension one size or a list" if options.ranges else "leave the state out"
    message = f"the file's own schedule is built for fixed shapes, and cannot take {lacking}"
    return finding(
        Code.UNSUPPORTED, message, f"Use Tuneyard's schedules, or {other}.", Origin(1), fix=USE_OUR_SCHEDULES
    )


def read(
    largest: Reading, planned: Sequence[Rung], options: Options, read_at: Callable[[Mapping[str, int]], Reading]
) -> Reading:
    """`read_at` takes each dimension as an int or a Size, and may raise Unsettled."""
    findings = list(largest.findings)

    def read_rung(rung: Rung) -> Workload:
        try:
            reading = read_at(rung.sizes)
        except Unsettled as unsettled:
            if ladder.can_split(unsettled.undecided):
                raise unsettled.undecided from None
            message = f"this line {ladder.needs_fixed(unsettled.undecided, rung)}"
            advice = f"Write it with te.compute, te.sum or te.if_then_else. {ladder.FIXED_ADVICE}"
            origin = Origin(unsettled.line)
            raise Rejected(finding(Code.UNSUPPORTED, message, advice, origin, fix=_exact(options))) from None
        if faults := errors(reading.findings):
            raise Rejected(_only_with_ranges(found, rung, options) for found in faults)
        if _interface(reading) != _interface(largest):
            message = f"at {rung} the workload has {_interface(reading)}, but at its largest {_interface(largest)}"
            advice = "Every size needs the same inputs and outputs. Narrow the range, or give one size."
            raise Rejected(finding(Code.UNSUPPORTED, message[:600], advice, Origin(1), fix=_exact(options)))
        findings.extend(found for found in reading.findings if found.severity == "warning")
        return reading.workloads[0]

    try:
        drafts, left_out = ladder.climb(planned, read_rung)
        _check_extents(drafts[-1], options.ranges)
        workloads = bounding.bounded(drafts, _state(largest, options), trusted=False)
    except Rejected as rejected:
        return replace(largest, workloads=(), findings=(*rejected.findings, *largest.findings))
    inputs, outputs = _signatures(largest, workloads)
    findings += left_out
    return replace(
        largest, workloads=tuple(workloads), findings=tuple(dict.fromkeys(findings)), inputs=inputs, outputs=outputs
    )


def _check_extents(draft: ladder.Draft, ranges: Mapping[str, ladder.Span]) -> None:
    """A run tells its sizes from its inputs' shapes. If they have only `n + 2`, the range can be given to that."""
    extents = [(x, dim, extent) for x in draft.workload.inputs for dim, extent in enumerate(x.shape)]
    for name, size in draft.rung.sizes.items():
        more = {extent - size: (x, dim) for x, dim, extent in extents if isinstance(extent - size, int)}
        if name in draft.rung.ranges and isinstance(size, Size) and more and 0 not in more:
            offset, (x, dim) = next(iter(more.items()))
            least, most = (max(end + offset, 0) for end in ranges[name])
            own = re.sub(r"\W|^(?=\d)", "_", f"{x.name}_dim{dim}")
            message = f"no input has {name} as an extent, so a run cannot tell it: {x.name} has {name}{offset:+}"
            fix = Fix("Give that extent the range", {"dim": f"{name}={own}{-offset:+}\n{own}={least}..{most}"})
            advice = f"Give the range to that extent, and let {name} follow from it."
            raise Rejected(finding(Code.INVALID, message, advice, x.origin, fix=fix))


def _exact(options: Options) -> Fix:
    sizes = "\n".join(f"{name}={most}" for name, (_, most) in options.ranges.items())
    return Fix("Give exact sizes", {"dim": sizes}, Action.ASK)


def _only_with_ranges(found: Finding, rung: Rung, options: Options) -> Finding:
    """The largest sizes did not meet this fault."""
    found = replace(found, message=f"at {rung}, {found.message}")
    if found.code is not Code.UNSUPPORTED:
        return found
    return found.advised("It can be read at fixed sizes: give each dimension one size or a list.", _exact(options))


def _interface(reading: Reading) -> str:
    def listed(ports: Sequence[Signature]) -> str:
        return ", ".join(f"{one.name} ({one.dtype}, rank {len(one.shape or ())})" for one in ports)

    return f"{listed(reading.inputs)} -> {listed(reading.outputs)}"


def _state(reading: Reading, options: Options) -> dict[str, str]:
    if not options.state:
        return {}
    from compiler.frontend.onnx import state  # Importing onnx takes longer than reading most scripts.

    return state.pairs([x.name for x in reading.inputs], [y.name for y in reading.outputs], options.state)


def _signatures(largest: Reading, workloads: Sequence[Workload]) -> list[tuple[Signature, ...]]:
    """The inputs and the outputs, with a formula for each extent that varies."""
    forms: list[list[dict[str, Form]]] = [[], []]
    for workload in (workload for workload in workloads if workload.sizing):
        assert workload.sizing is not None
        forms[0].append(dict(zip([x.name for x in workload.inputs], workload.sizing.inputs)))
        forms[1].append(dict(zip(workload.output_names, workload.sizing.outputs)))

    def shown(port: Signature, rungs: Sequence[Mapping[str, Form]]) -> Signature:
        columns = zip(port.shape or (), *[rung[port.name].extents for rung in rungs])
        lasts = [next((e for e in column[::-1] if not isinstance(e, int)), column[0]) for column in columns]
        return replace(port, shape=tuple(e if isinstance(e, int) else formula.text(e) for e in lasts))

    return [tuple(shown(port, rungs) for port in side) for side, rungs in zip((largest.inputs, largest.outputs), forms)]
