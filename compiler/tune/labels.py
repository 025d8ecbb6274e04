"""What a task is called in tables: "Conv 3x3 + Relu, 1x64x56x56". Its name, which identifies it, is the user's."""

from collections.abc import Mapping, Sequence
from math import prod

from compiler.frontend.reading import ModelNode
from compiler.graph import Graph
from compiler.graph.model import Call
from compiler.ir.unfused import Computation, parts_of

MOST_PARTS = 4
PART_LENGTH = 60


def extents(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


class Labeller:
    """Labels the calls of one graph: by operators if it has a model's `nodes`, and else by the tensors they write."""

    def __init__(self, graph: Graph, nodes: Sequence[ModelNode], sized: bool) -> None:
        self._sized = sized  # whether the nodes' shapes are this graph's
        self._nodes = {node.name: (position, node) for position, node in enumerate(nodes)}
        self._shapes = {buffer: held.shape for buffer, held in graph.stored.items()}
        self._shapes |= {port.buffer: port.shape for port in graph.outputs}

    def label(self, call: Call[Computation]) -> str:
        kernel, result = call.kernel, call.outputs[0]
        fused = [self._nodes[origin.node] for origin in kernel.origins if origin.node in self._nodes]
        nodes = [node for _, node in sorted(fused, key=lambda pair: pair[0])]
        if nodes:
            working = [node for node in nodes if not (node.view or node.constant)] or nodes
            parts, main = [node.label for node in working], fused[0][1].label
        else:
            written = [kernel.labels[buffer.name][0] for buffer in kernel.outputs if buffer.name in kernel.labels]
            parts, main = [name[:PART_LENGTH] for name in written or [kernel.name]], ""
        # A node's own shape is the one that the user knows. An operator may store its result under another.
        known = [node.shape for node in reversed(nodes) if self._sized and node.shape is not None]
        fitting = (shape for shape in known if prod(shape) == result.size)
        shape = next(fitting, self._shapes.get(result, known[0] if known else (result.size,)))
        return f"{_joined(parts, main)}, {extents(shape)}"


def told_apart(labels: Mapping[str, str], kernels: Mapping[str, Computation]) -> dict[str, str]:
    """Equal labels gain the length of their kernels' reductions, where that differs. All are by the kernel's hash."""
    lengths: dict[str, int] = {}
    by_label: dict[str, set[int]] = {}
    for key, kernel in kernels.items():
        reductions = [reduction for part in parts_of(kernel) for reduction in part.reductions]
        lengths[key] = max((prod(axis.extent for axis in one.axes) for one in reductions), default=1)
        by_label.setdefault(labels[key], set()).add(lengths[key])
    return {
        key: f"{label} over {lengths[key]}" if len(by_label[label]) > 1 and lengths[key] > 1 else label
        for key, label in labels.items()
    }


def _joined(parts: Sequence[str], main: str) -> str:
    """Each part once and in order. Of too many, the first few and the main one."""
    distinct = list(dict.fromkeys(parts))
    if len(distinct) <= MOST_PARTS:
        return " + ".join(distinct)
    kept = sorted(distinct, key=lambda part: part != main)[: MOST_PARTS - 1]
    return " + ".join([*(part for part in distinct if part in kept), f"{len(distinct) - len(kept)} more"])
