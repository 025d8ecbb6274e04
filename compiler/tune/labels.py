"""What a task is called in tables: "Conv 3x3 + Relu, 1x64x56x56". Its name, which identifies it, is the user's."""

from collections.abc import Mapping, Sequence
from math import prod

from compiler.frontend.reading import ModelNode
from compiler.graph import Graph
from compiler.graph.model import Call
from compiler.ir.buffer import Buffer
from compiler.ir.ports import Role
from compiler.ir.unfused import Computation, parts_of
from compiler.report import Calls
from compiler.tune.sizes import size_text

MOST_PARTS = 4
MOST_OPERANDS = 6
PART_LENGTH = 60


def extents(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def is_limited(kernel: Computation) -> bool:
    """Whether its work follows run-time sizes. Its shape is then a capacity, which tells its rung."""
    return any(part.limits for part in parts_of(kernel))


class Labeller:
    """Labels the calls of one graph: by operators if it has a model's `nodes`, and else by the tensors they write."""

    def __init__(self, graph: Graph, nodes: Sequence[ModelNode], sized: bool) -> None:
        self._sized = sized  # whether the nodes' shapes are this graph's
        self._nodes = {node.name: (position, node) for position, node in enumerate(nodes)}
        self._dissolved = _dissolved(graph, nodes)
        self._shapes = {buffer: held.shape for buffer, held in graph.stored.items()}
        self._shapes |= {
            buffer: graph.weight_shapes.get(buffer, data.shape) for buffer, data in graph.constants.items()
        }
        ports = graph.inputs + graph.outputs
        self._shapes |= {port.buffer: port.shape for port in ports}
        if graph.sizing:
            forms = zip(ports, graph.sizing.inputs + graph.sizing.outputs)
            self._shapes |= {port.buffer: form.capacity for port, form in forms if form.role is Role.ARRAY}
            joined = [(held.joined, held.shape) for held in graph.stored.values() if held.joined]
            self._shapes |= {columns.buffer: (*shape[:-1], columns.row) for columns, shape in joined}

    def nodes(self, call: Call[Computation]) -> list[str]:
        """Those that it computes, the main one first."""
        own = [origin.node for origin in call.kernel.origins if origin.node]
        return own + self._dissolved.get(call.outputs[0], [])

    def label(self, call: Call[Computation]) -> str:
        kernel, result = call.kernel, call.outputs[0]
        fused = [self._nodes[name] for name in self.nodes(call) if name in self._nodes]
        nodes = [node for _, node in sorted(fused, key=lambda pair: pair[0])]
        if nodes:
            working = [node for node in nodes if not (node.view or node.constant)] or nodes
            working = [node for node in working if not node.converts] or working
            parts, mains = [node.label for node in working], [fused[0][1].label]
            for part in parts_of(kernel)[1:]:  # A later link of a chain is known by the node that it starts with.
                own = {origin.node for origin in part.origins if part.reductions}
                mains += [node.label for node in working if node.name in own][:1]
        else:
            outputs = [buffer for part in parts_of(kernel) for buffer in part.outputs] or kernel.outputs
            written = [kernel.labels[buffer.name][0] for buffer in outputs if buffer.name in kernel.labels]
            parts, mains = [name[:PART_LENGTH] for name in written or [kernel.name]], []
        # A node's own shape is the one that the user knows. An operator may store its result under another.
        known = [node.shape for node in reversed(nodes) if self._sized and node.shape is not None]
        fitting = (shape for shape in known if prod(shape) == result.size)
        # Products that were joined share their rows.
        wider = ((*rows, result.size // prod(rows)) for *rows, _ in filter(None, known) if _divides(rows, result.size))
        shape = next(fitting, self._shapes.get(result, next(wider, (result.size,))))
        return f"{_joined(parts, mains)}, {'up to ' * is_limited(kernel)}{extents(shape)}"

    def operands(self, call: Call[Computation]) -> str:
        """The tensors that it reads and writes, under the user's names."""

        def listed(own: Sequence[Buffer], given: Sequence[Buffer]) -> str:
            shown, pairs = [], [pair for pair in zip(own, given) if not pair[0].sizes]
            for buffer, outer in pairs[:MOST_OPERANDS]:
                name = call.kernel.labels.get(buffer.name, ("",))[0][:PART_LENGTH]
                shown.append(f"{name} {buffer.dtype}{list(self._shapes.get(outer, (buffer.size,)))}".strip())
            return ", ".join(shown) + (f" and {len(pairs) - len(shown)} more" if len(pairs) > len(shown) else "")

        return f"{listed(call.kernel.inputs, call.inputs)} -> {listed(call.kernel.outputs, call.outputs)}".strip()


def _dissolved(graph: Graph, nodes: Sequence[ModelNode]) -> dict[Buffer, list[str]]:
    """By a call's first output, the nodes that were folded into its quantising, as a residual addition or a pool is."""
    by_name, writers = {node.name: node for node in nodes}, {name: node for node in nodes for name in node.outputs}
    placed = {origin.node for call in graph.calls for origin in call.kernel.origins}
    found: dict[Buffer, list[str]] = {}
    for call in graph.calls:
        own = (by_name.get(origin.node or "") for origin in call.kernel.origins)
        pending = [node for node in own if node and node.quantises]
        while pending:
            for before in filter(None, map(writers.get, pending.pop().inputs)):
                if not before.converts and before.name not in placed:
                    placed.add(before.name)
                    pending.append(before)
                    found.setdefault(call.outputs[0], []).append(before.name)
    return found


def _divides(extents: Sequence[int], size: int) -> bool:
    return prod(extents) > 0 and size % prod(extents) == 0


def sized(label: str, calls: Sequence[Calls]) -> str:
    """A task that only some of several sizes call names the first of them."""
    calling = [one for one in calls if one.count]
    if len(calling) == len(calls):
        return label
    return f"{label} at {size_text(calling[0].dims)}" + (f" and {len(calling) - 1} more" if calling[1:] else "")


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


def _joined(parts: Sequence[str], mains: Sequence[str]) -> str:
    """Each part once and in order. Of too many, the first few and the main ones."""
    distinct = list(dict.fromkeys(parts))
    if len(distinct) <= MOST_PARTS:
        return " + ".join(distinct)
    kept = sorted(distinct, key=lambda part: part not in mains)[: MOST_PARTS - 1]
    return " + ".join([*(part for part in distinct if part in kept), f"{len(distinct) - len(kept)} more"])
