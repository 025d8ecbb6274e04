"""What a model's operators ask of its ranges: dimensions whose names mislead, and sizes that must agree."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from compiler.findings import Code, Finding, Fix, Rejected, finding
from compiler.frontend.ladder import Draft, Rung, climb
from compiler.frontend.onnx.dimensions import Interface
from compiler.ir import formula
from compiler.ir.formula import Formula
from compiler.ir.sizes import Size
from compiler.ir.tensor import Workload

_ANY = 1000  # misfits
_MOST_SHOWN = 200  # characters of a condition
Climbed = tuple[list[Draft], list[Finding]]


def climb_renaming(interface: Interface, written: Container[str], read: Callable[[Rung], Workload]) -> Climbed:
    """As `climb`, but the 1 in a name such as `past + 1` may stand for another dimension.

    Exporters call a mask's length so in models that also take prompts. The other sum is taken if it rules out fewer
    sizes, or no more and an output has that extent. The user's `written` formulas stand.
    """
    meanings = list(_meanings(interface, written))
    try:
        first = climb(interface.rungs(), read)
    except Rejected as rejection:
        is_invalid = all(found.code == Code.INVALID for found in rejection.findings)
        if is_invalid and (other := _renamed(interface, [(*one, _ANY) for one in meanings], read)):
            return other
        raise
    likely = [(*one, _misfits(first) + 1) for one in meanings if any(_is_returned(one[1], d) for d in first[0])]
    return (
        _renamed(interface, likely or [(*one, _misfits(first)) for one in meanings if _misfits(first)], read) or first
    )


def _misfits(climbed: Climbed) -> int:
    """Sizes that are left out weigh more than any conditions."""
    return _ANY * len(climbed[1]) + max(len(draft.equal) for draft in climbed[0])


def _is_returned(how: Formula, draft: Draft) -> bool:
    """An output's extent is this sum, and not by a chance of fixed numbers."""
    size, terms = formula.evaluate(how, draft.rung.sizes), [draft.rung.sizes[name] for name in formula.names(how)]
    is_new = isinstance(size, Size) and 1 not in terms and 0 not in terms
    return is_new and any(size in y.shape for y in draft.workload.outputs)


def _renamed(
    interface: Interface, meanings: Sequence[tuple[str, Formula, int]], read: Callable[[Rung], Workload]
) -> Climbed | None:
    """With the meaning that has the fewest misfits, among those that stay under their bar."""
    found: list[tuple[int, str, Formula, Climbed]] = []
    for name, how, bar in meanings:
        with suppress(Rejected):
            climbed = climb(replace(interface, formulas=interface.formulas | {name: how}).rungs(), read)
            found += [(_misfits(climbed), name, how, climbed)] * (_misfits(climbed) < bar)
            if found and not found[-1][0]:
                break
    if not found:
        return None
    _, name, how, (drafts, left_out) = min(found, key=lambda one: one[0])
    message = f"The dimension {name!r} is taken to be {formula.text(how)}, as the model's operators need."
    return drafts, [*left_out, finding(Code.IGNORED, message, "Give the inputs that size.", severity="note")]


def _meanings(interface: Interface, written: Container[str]) -> Iterator[tuple[str, Formula]]:
    others = [*interface.ranges, *[name for name, listed in interface.sizes.items() if listed != (1,)]]
    for name, how in interface.formulas.items():
        match how:
            case ("add", str(base), 1) | ("add", 1, str(base)) if name not in written:
                yield from ((name, ("add", base, other)) for other in others[::-1] if other != base)


def _condition(a: Formula, b: Formula) -> str:
    for one, other in ((a, b), (b, a)):
        if isinstance(other, tuple) and other[0] == "min" and one in other[1:]:
            return f"{formula.text(one)} is at most {formula.text(other[1 + (other[1] == one)])}"
    return f"{formula.text(a)} = {formula.text(b)}"


def conditions(workloads: Sequence[Workload]) -> list[Finding]:
    """A note, if some sizes within the ranges will be refused."""
    pairs = list(dict.fromkeys(pair for w in workloads[::-1] if w.sizing for pair in w.sizing.equal))
    if not pairs:
        return []
    texts = [_condition(a, b)[:_MOST_SHOWN] for a, b in pairs]
    message = f"The model's operators fit together only if {' and '.join(texts[:2])}"
    message += f"{', and more' * (len(texts) > 2)}. A run with other sizes is refused."
    for pair in pairs:
        for how, name in (pair, pair[::-1]):
            is_plain = all(one.isidentifier() for one in formula.names(how))
            if isinstance(name, str) and "=" not in name and is_plain and name not in formula.names(how):
                fix = Fix("Let one follow from the other", {"dim": f"{name}={formula.text(how)}"})
                advice = "A dimension that follows from others needs no range, and fewer versions are built."
                return [finding(Code.LIMIT, message, advice, severity="note", fix=fix)]
    advice = "If your runs keep to that, nothing needs to change. Otherwise see whether the export fixed a size."
    return [finding(Code.LIMIT, message, advice, severity="note")]
