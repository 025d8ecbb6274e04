"""Pairs a model's inputs with the outputs that replace them in the next run."""

import re
from collections.abc import Container, Mapping, Sequence

from compiler.findings import Action, Code, Finding, Fix, Rejected, finding
from compiler.frontend import fixes
from compiler.frontend.ladder import Draft
from compiler.frontend.onnx.cut import nearest, suggest
from compiler.frontend.reading import Signature
from compiler.ir.rewrite import sizes_in
from compiler.ir.sizes import expression, most
from compiler.options import Options

# How exporters name a key-value cache.
_USUAL = (
    ("past_key_values.*", "present.*"),
    ("past_key_values_*", "present_*"),
    ("past_*", "present_*"),
    ("past_key_values.*.decoder.*", "present.*.decoder.*"),
    ("past.*", "present.*"),
)
_USUAL_ROOM = 1024


def _matches(inputs: Sequence[str], before: str, after: str) -> dict[str, str]:
    pattern = re.compile("(.*)".join(map(re.escape, before.split("*"))), re.DOTALL)
    first, *rest = after.split("*")
    found = filter(None, map(pattern.fullmatch, inputs))
    return {one.string: first + "".join(part + text for part, text in zip(one.groups(), rest)) for one in found}


def pairs(inputs: Sequence[str], outputs: Sequence[str], patterns: Mapping[str, str]) -> dict[str, str]:
    """Each input that is state, with its output. Raises Rejected."""
    paired: dict[str, str] = {}
    for before, after in patterns.items():
        if not (found := _matches(inputs, before, after)):
            _refuse(f"No input matches the state's pattern {before!r}.", before, inputs)
        for name, output in found.items():
            if output not in outputs:
                _refuse(f"The input {name!r} is state, but the model has no output {output!r}.", output, outputs)
            if paired.setdefault(name, output) != output or list(paired.values()).count(output) > 1:
                message = f"The state's patterns pair {name!r} or {output!r} twice."
                raise Rejected(finding(Code.INVALID, message, "Give each input one output of its own."))
    return {name: paired[name] for name in inputs if name in paired}


def _refuse(message: str, name: str, names: Sequence[str]) -> None:
    fix = Fix("Clear the state", {"state": ""})
    raise Rejected(finding(Code.INVALID, message, suggest(nearest(name, names)), fix=fix))


def offer(inputs: Sequence[Signature], outputs: Sequence[str], options: Options) -> list[Finding]:
    """A note, if the model passes a cache in and out under the usual names."""
    for before, after in () if options.state else _USUAL:
        if (found := _matches([x.name for x in inputs], before, after)) and set(found.values()) <= set(outputs):
            message = f"The model takes and returns {len(found)} cache tensors, which are copied in every run."
            ranges = _from_zero(_own_dimensions(inputs, found), options)
            advice = "Keep them in the context as state" + ", with a range that starts at 0" * bool(ranges) + "."
            changes = {"state": f"{before}={after}"} | ({"dim": ranges} if ranges else {})
            fix = Fix("Keep the cache as state", changes, Action.ASK if ranges else Action.RERUN)
            return [finding(Code.STATE, message, advice, severity="note", fix=fix)]
    return []


def asking(found: Finding, inputs: Sequence[Signature], options: Options) -> Finding:
    """The question for a dimension, with a range for its example if only the state has that dimension."""
    names = [x.name for x in inputs]
    kept = [name for before, after in options.state.items() for name in _matches(names, before, after)]
    for name in _own_dimensions(inputs, kept):
        if found.fix == fixes.set_dim(name):
            fix = Fix("Set the range", {"dim": _from_zero([name], options)}, Action.ASK)
            return found.advised("Give it a range from 0 to the most that the state is to hold.", fix)
    return found


def starts(
    drafts: Sequence[Draft], kept: Mapping[str, str], inputs: Sequence[Signature], options: Options
) -> list[Finding]:
    """What is wrong with the range of an axis that changes: it has none, is never empty, or is full after one run."""
    declared, found = {x.name: x.shape or () for x in inputs}, []
    needed: dict[object, int] = {}  # the most that a run leaves, whatever was there
    for workload in (draft.workload for draft in drafts):
        shapes = {name: y.shape for name, y in zip(workload.output_names, workload.outputs)}
        for x in workload.inputs:
            if x.name in kept and len(after := shapes[kept[x.name]]) == len(x.shape) and 0 not in after:
                for dimension, old, new in zip(declared[x.name], x.shape, after):
                    if old != new:
                        is_replaced = set(sizes_in(expression(old))).isdisjoint(sizes_in(expression(new)))
                        needed[dimension] = max(needed.get(dimension, 0), most(new) * is_replaced)
    for name in filter(needed.__contains__, _own_dimensions(inputs, kept)):
        fix = Fix("Start the range at 0", {"dim": _from_zero([name], options)}, Action.ASK)
        if name not in options.ranges and name not in options.formulas:
            message = f"The state changes its size along {name!r}, which is given no range."
            found.append(finding(Code.INVALID, message, "Give it one from 0 to the most that it is to hold.", fix=fix))
        elif name in options.ranges and (top := options.ranges[name][1]) < needed[name]:
            message = f"One run can leave {needed[name]} along {name!r} in the state, but its range ends at {top}."
            fix = Fix("Widen the range", {"dim": f"{name}=0..{needed[name]}"})
            found.append(finding(Code.INVALID, message, "The next run would be refused.", fix=fix))
        elif name in options.ranges and (least := options.ranges[name][0]):
            message = f"The range of {name!r} starts at {least}, so the state starts with that many zeros, not empty."
            found.append(finding(Code.STATE, message, "A cache needs a range from 0.", severity="warning", fix=fix))
    return found


def _own_dimensions(inputs: Sequence[Signature], kept: Container[str]) -> list[str]:
    """Those that the state has, and no array."""
    named = [(x.name in kept, extent) for x in inputs for extent in x.shape or () if isinstance(extent, str)]
    shared = {name for is_kept, name in named if not is_kept}
    return list(dict.fromkeys(name for _, name in named if name not in shared))


def _from_zero(names: Sequence[str], options: Options) -> str:
    """Ranges for those that do not start at 0 yet."""
    lacking = [name for name in names if options.ranges.get(name, (1,))[0] and name not in options.formulas]
    tops = {name: max(*options.dims.get(name, (0,)), *options.ranges.get(name, (0,))) for name in lacking}
    return "\n".join(f"{name}=0..{top if top > 1 else _USUAL_ROOM}" for name, top in tops.items())
