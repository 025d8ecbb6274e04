"""Notes on quantised products that are taken in floats: one for each reason, naming its nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from compiler.findings import Code, Finding, finding
from compiler.graph import Graph
from compiler.graph.passes.integer_products import Fallback
from compiler.ir.kernel import Kernel
from compiler.ir.unfused import parts_of

MOST_NAMED = 3
ADVICE: dict[str, str] = {
    Fallback.WEIGHTS_ONLY: "Quantise its other operand too, to multiply in integers.",
    Fallback.ONE_OPERAND: "Quantise both operands to 8 bits, to multiply in integers.",
    Fallback.WIDTH: "Quantise its activations and its weights to 8 bits, to multiply in integers.",
    Fallback.SCALE: "Quantise with one scale for each tensor, or for each output channel of a weight.",
    Fallback.ZERO: "Quantise with one zero point for each tensor, or for each output channel of a weight.",
    Fallback.LENGTH: "Split the product along its summed axis, and add the parts.",
}


def notes(graphs: Sequence[Graph]) -> Iterator[Finding]:
    by_reason: dict[str, dict[str, Kernel]] = defaultdict(dict)
    for part in (part for graph in graphs for call in graph.calls for part in parts_of(call.kernel)):
        if part.fallback:
            by_reason[part.fallback].setdefault(part.origin.node or part.name, part)
    for reason, kernels in by_reason.items():
        names, (first, *others) = list(kernels), kernels.values()
        listed = ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
        subject = (
            f"{len(names)} quantised products ({listed}) run" if others else f"The quantised product {listed} runs"
        )
        message = f"{subject} in floats, because {reason}."
        note = finding(Code.FLOAT_FALLBACK, message, ADVICE.get(reason, ""), first.origin, severity="note")
        yield replace(note, other_nodes=tuple(other.origin.node for other in others if other.origin.node))
