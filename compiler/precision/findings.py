"""What the user is told about a narrow precision: what was kept wide, and what should be."""

import re
from collections.abc import Iterable, Sequence

from compiler.child import Child, Fault
from compiler.findings import Action, Code, Finding, Fix, NodeFault, Severity, finding
from compiler.graph.narrowing import NARROW_TYPES, matches
from compiler.ir.dtype import DType
from compiler.ir.tensor import Workload, topological
from compiler.measure.answers import NARROW_TOLERANCES
from compiler.options import MAX_TEXT, Options
from compiler.precision import damage
from compiler.precision.damage import Damage
from compiler.precision.simulation import Arrays
from compiler.targets import Target

DEADLINES = {"simulate": 1800.0}
NAMED = 3  # tensors in one message


def kept_by_samples(
    sampled: Iterable[tuple[Workload, Sequence[Arrays]]], target: Target, options: Options
) -> tuple[tuple[str, ...], list[Finding]]:
    """The patterns to build with, after trying each size on its samples in a child. Raises NodeFault."""
    keep, damaged, dtype = options.keep_fp32, list[Damage](), NARROW_TYPES[target.precision]
    tolerance = options.tolerance or NARROW_TOLERANCES[dtype]
    try:
        with Child() as child:
            for workload, cases in sampled:
                if workload.sizing:
                    return options.keep_fp32, [
                        _untried(dtype, "a flag or the data decides some sizes in this workload.")
                    ]
                found = child.call(damage.find, workload, target, keep, cases, tolerance, deadlines=DEADLINES)
                keep, damaged = (*keep, *_patterns(found)), damaged + found
    except Fault as fault:
        if fault.transient:
            raise NodeFault(f"Trying the samples failed on this machine: {fault.summary}. Free some memory.") from None
        return options.keep_fp32, [_untried(dtype, fault.summary)]
    advice = "Kept in float32, as are the products that read them."
    return keep, _told(damaged, dtype, "the samples", "note", advice, None)


def _untried(dtype: DType, reason: str) -> Finding:
    message = f"The samples could not be tried in {dtype}, so they keep nothing in float32: {reason}"[:600]
    advice = "The last check still uses them. Name the tensors to keep yourself."
    fix = Fix("Name tensors to keep", {"keep_fp32": "*norm*"}, Action.ASK)
    return finding(Code.PRECISION, message, advice, severity="warning", fix=fix)


def diagnose(workload: Workload, target: Target, options: Options, cases: Sequence[Arrays]) -> list[Finding]:
    """Why a narrow build gives wrong answers for these inputs, if its precision is the cause. Runs in this process."""
    dtype = NARROW_TYPES[target.precision]
    damaged = damage.find(workload, target, options.keep_fp32, cases, options.tolerance or NARROW_TOLERANCES[dtype])
    patterns = "\n".join(_patterns(damaged))
    fix = Fix("Keep them in float32", {"keep_fp32": patterns})
    if len("\n".join([*options.keep_fp32, patterns])) > MAX_TEXT:
        fix = Fix("Build in float32", {"precision": ""})
    advice = "Keep them in float32. With samples of real inputs, Tuneyard does that by itself."
    return _told(damaged, dtype, "the last check's inputs", "error", advice, fix)


def unused_patterns(workloads: Sequence[Workload], target: Target, options: Options) -> list[Finding]:
    """A misspelt pattern would leave the user believing that a tensor is safe."""
    if not options.keep_fp32:
        return []
    if target.precision not in NARROW_TYPES or options.schedule == "own":
        message = "Nothing is narrowed in this run, so there is nothing to keep in float32."
        return [finding(Code.IGNORED, message, "", severity="note", fix=Fix("Remove it", {"keep_fp32": ""}))]
    names = {name for one in workloads for t in topological(one.outputs) for name in (t.name, t.origin.node)}
    return [
        finding(
            Code.IGNORED,
            f"No node or tensor matches {pattern[:200]!r}, so it keeps nothing in float32.",
            "A pattern must match a whole name; * stands for any text.",
            severity="warning",
            fix=Fix("Correct the pattern", {"keep_fp32": f"*{pattern.strip('*')[:200]}*"}, Action.ASK),
        )
        for pattern in options.keep_fp32
        if not any(matches(name, [pattern]) for name in names)
    ]


def _patterns(damaged: Iterable[Damage]) -> list[str]:
    """An option's line cannot hold white space at its ends or a control character, so such a name gets wildcards."""

    def pattern(name: str) -> str:
        plain = name.isprintable() and name == name.strip()
        return name if plain else re.sub(r"[^!-Z^-~]", "?", name)

    return list(dict.fromkeys(pattern(one.name) for one in damaged))


def _told(
    damaged: Sequence[Damage], dtype: DType, inputs: str, severity: Severity, advice: str, fix: Fix | None
) -> list[Finding]:
    findings = []
    if large := [one for one in damaged if one.largest is not None]:
        message = (
            f"{large[0].name} reaches {large[0].largest:.3g} on {inputs}, and {dtype} ends at {dtype.largest:.5g}."
        )
        message += f" Also too large: {_listed(large[1:])}." if large[1:] else ""
        findings.append(finding(Code.PRECISION, message, advice, large[0].origin, severity, fix))
    if coarse := [one for one in damaged if one.largest is None]:
        message = f"Rounding {_listed(coarse)} to {dtype} costs too much accuracy on {inputs}."
        findings.append(finding(Code.PRECISION, message, advice, coarse[0].origin, severity, fix))
    return findings


def _listed(damaged: Sequence[Damage]) -> str:
    names = list(dict.fromkeys(one.name[:200] for one in damaged))
    return ", ".join(names[:NAMED]) + (f" and {len(names) - NAMED:,} more" if len(names) > NAMED else "")
