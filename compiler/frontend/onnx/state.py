"""Pairs a model's inputs with the outputs that replace them in the next run."""

import re
from collections.abc import Mapping, Sequence

from compiler.findings import Action, Code, Finding, Fix, Rejected, finding
from compiler.frontend.onnx.cut import nearest, suggest

# How exporters name a key-value cache.
_USUAL = (
    ("past_key_values.*", "present.*"),
    ("past_key_values_*", "present_*"),
    ("past_*", "present_*"),
)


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


def offer(inputs: Sequence[str], outputs: Sequence[str]) -> list[Finding]:
    """A note, if the model passes a cache in and out under the usual names."""
    for before, after in _USUAL:
        if (found := _matches(inputs, before, after)) and set(found.values()) <= set(outputs):
            message = f"The model takes and returns {len(found)} cache tensors, which are copied in every run."
            advice = "Keep them in the context as state, and give their growing dimension a range that starts at 0."
            fix = Fix("Keep the cache as state", {"state": f"{before}={after}"}, Action.RERUN)
            return [finding(Code.STATE, message, advice, severity="note", fix=fix)]
    return []
