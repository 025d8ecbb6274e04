"""Notes on quantised products that are taken in floats: one for each reason, naming its nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compiler.findings import Code, Finding, finding
from compiler.graph import Graph
from compiler.ir.kernel import Kernel
from compiler.ir.unfused import parts_of

MOST_NAMED = 3
ADVICE = "The results are the same, but these kernels do not run at the speed of integers."


def notes(graphs: Sequence[Graph]) -> Iterator[Finding]:
    by_reason: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for part in (part for graph in graphs for call in graph.calls for part in parts_of(call.kernel)):
        if part.fallback:
            by_reason[part.fallback].setdefault(part.origin.node or part.name, part)
    for reason, kernels in by_reason.items():
        names, (first, *others) = list(kernels), kernels.values()
        listed = ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
        subject = f"{len(names)} quantised products run" if others else "A quantised product runs"
        message = f"{subject} in floats, because {reason}: {listed}."
        note = finding(Code.FLOAT_FALLBACK, message, ADVICE, first.origin, severity="note")
        yield replace(note, other_nodes=tuple(other.origin.node for other in others if other.origin.node))
