"""What is said of a model whose import failed: each cause once, and one cut."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.findings import Code, Finding
from compiler.frontend.onnx.model import Model
from compiler.frontend.onnx.proposal import Read, propose
from compiler.frontend.reading import Reading
from compiler.options import Options

NAMED_NODES = 3  # in one message
CUT = "Cut the model there, and run the rest in your own code."
EXPORT_WITHOUT = "Export the model without it; docs/operators.md lists what is supported."


def explained(whole: Model, options: Options, read: Read) -> Reading:
    """`read(options)`, with its unsupported nodes grouped by cause. The first group has the cut for them all."""
    reading = read(options)
    groups: dict[object, list[Finding]] = {}
    for position, found in enumerate(reading.findings):
        groups.setdefault(_cause(found) if _is_refusal(found) else position, []).append(found)
    refusals = [group for group in groups.values() if _is_refusal(group[0])]
    proposal = propose(whole, options, reading, read) if refusals else None

    def advised(group: Sequence[Finding]) -> Finding:
        found = _merged(group)
        if proposal is None or not _is_refusal(found):
            return replace(found, hint=found.hint or EXPORT_WITHOUT) if found.code == Code.UNSUPPORTED else found
        if group is not refusals[0]:
            return found.advised(found.advice or "The same cut avoids it.", None)
        sizes = " Its new inputs will need sizes." if proposal.asks else ""
        kept = f"That keeps {proposal.nodes:,} of its {sum(reading.operators.values()):,} nodes.{sizes}"
        advice = f"{found.advice} Or cut the model there." if found.advice else CUT
        return found.advised(f"{advice} {kept}", proposal.fix)

    return replace(reading, findings=tuple(map(advised, groups.values())))


def _is_refusal(found: Finding) -> bool:
    return found.code == Code.UNSUPPORTED and bool(found.node)


def _place(found: Finding) -> str:
    return f"(node {found.node!r})"


def _cause(found: Finding) -> tuple[str, ...]:
    """The operator and the reason, but for the names of tensors in it."""
    return tuple(found.message.replace(_place(found), "", 1).replace("'s ", "").split("'")[::2])


def _merged(group: Sequence[Finding]) -> Finding:
    first, names = group[0], [found.node for found in group if found.node]
    if len(group) == 1:
        return first
    listed = [repr(name) for name in names[:NAMED_NODES]]
    listed += [f"{len(names) - NAMED_NODES:,} more"] * (len(names) > NAMED_NODES)
    places = f"(nodes {', '.join(listed[:-1])} and {listed[-1]})"
    return replace(first, message=first.message.replace(_place(first), places, 1), other_nodes=tuple(names[1:]))
