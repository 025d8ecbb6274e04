"""One view of a model's graph, as the boxes, edges and frames that the template turns into SVG."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from compiler.frontend.reading import ModelNode, Reading, Signature
from webapp import units
from webapp.diagram.folding import Folded, Structure, View
from webapp.diagram.layout import HEIGHT, WIDTH, Edge, Layout, lay_out
from webapp.diagram.measures import Shade

TITLE_LENGTH, DETAIL_LENGTH = 27, 30  # characters that fit a box
TITLE_ROOM = 140  # to the left of the frames
MOST_SHORTCUTS = 8
MOST_PORTS = 3  # of those that meet the same boxes; more share one
FRAME_PADDING, FRAME_STEP, LINE = 12, 3, 18


@dataclass(frozen=True)
class Box:
    kind: Literal["node", "folded", "port"]
    title: str
    detail: str
    tooltip: str
    shade: Shade = field(default_factory=Shade)
    node: str | None = None  # what a click chooses
    opens: str | None = None  # or else the span that it unfolds
    flag: str = ""  # the severity of the gravest finding in it
    x: int = 0
    y: int = 0


@dataclass(frozen=True)
class Frame:
    """Around an opened part. `closes` is the span that stays open when this one is folded again."""

    title: str
    closes: str | None
    x: int
    y: int
    width: int
    height: int
    title_y: int


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]  # from the top, which is the order in which the keyboard reaches them
    edges: list[tuple[str, bool]]  # a path, and whether it meets the chosen node
    frames: list[Frame]
    width: int
    height: int
    reveal: Box | None  # the box to scroll to
    omitted: int  # edges


def span_text(span: range) -> str:
    return f"{span.start}-{span.stop}"


def part_title(part: Folded) -> str:
    numbers, count = part.numbers, len(part.group.parts)
    if not part.group.repeated:
        return f"Nodes {part.span.start + 1:,}–{part.span.stop:,}"
    if len(numbers) == count:
        return f"{count:,} × block"
    if len(numbers) == 1:
        return f"Block {numbers.stop:,} of {count:,}"
    return f"Blocks {numbers.start + 1:,}–{numbers.stop:,}"


def draw(
    structure: Structure,
    view: View,
    reading: Reading,
    shade: Callable[[Sequence[str]], Shade],
    flags: Mapping[str, str],
    chosen: int | None,
) -> Drawing:
    """`flags` has a severity for each node with a finding, the gravest first."""
    nodes = structure.nodes
    spans = [range(box, box + 1) if isinstance(box, int) else box.span for box in view.boxes]
    box_at = {position: number for number, span in enumerate(spans) for position in span}
    boxes = []
    for item, span in zip(view.boxes, spans):
        names = [nodes[position].name for position in span]
        box = _node_box(nodes[item]) if isinstance(item, int) else _folded_box(item, nodes)
        flagged = flags.keys() & names
        flag = next(flags[name] for name in flags if name in flagged) if flagged else ""
        shaded = shade(names)
        boxes.append(_fitted(replace(box, shade=shaded, detail=shaded.detail or box.detail, flag=flag)))
    edges = {(box_at[source], box_at[at]) for at, sources in enumerate(structure.sources) for source in sources}
    edges = {(source, target) for source, target in edges if source != target}
    chosen_box = None if chosen is None else box_at[chosen]
    # Each long edge takes a lane of its own, and a few dozen of them push the boxes out of sight of one another.
    shortcuts = {edge for edge in _implied(edges) if any(boxes[end].kind == "folded" for end in edge)}
    omitted = {edge for edge in shortcuts if chosen_box not in edge} if len(shortcuts) > MOST_SHORTCUTS else set()
    edges -= omitted
    _add_ports(structure, reading, box_at, boxes, edges)

    layout = lay_out(len(boxes), edges, TITLE_ROOM if view.opened else 0)
    placed = [replace(box, x=layout.corners[n][0], y=layout.corners[n][1]) for n, box in enumerate(boxes)]
    first_opened = box_at[view.opened[-1].span.start] if view.opened else None
    revealed = first_opened if chosen_box is None else chosen_box
    return Drawing(
        boxes=sorted(placed, key=lambda box: (box.y, box.x)),
        edges=[(path, chosen_box in edge) for edge, path in layout.paths.items()],
        frames=_frames(view.opened, box_at, layout),
        width=layout.width,
        height=layout.height,
        reveal=None if revealed is None else placed[revealed],
        omitted=len(omitted),
    )


def _implied(edges: set[Edge]) -> set[Edge]:
    """Those whose ends a longer path also joins. Every edge leads to a higher number."""
    reached: dict[int, set[int]] = defaultdict(set)
    implied = set()
    for source, target in sorted(edges, key=lambda edge: (-edge[0], edge[1])):
        if target in reached[source]:
            implied.add((source, target))
        reached[source] |= {target, *reached[target]}
    return implied


def _node_box(node: ModelNode) -> Box:
    result = f"{node.dtype * (node.dtype != 'float32')} {units.shape(node.shape)}".strip()
    return Box("node", node.label, result, f"{node.label}, node {node.name}", node=node.name)


def _folded_box(part: Folded, nodes: Sequence[ModelNode]) -> Box:
    first = part.group.parts[part.numbers[0]]
    inside = nodes[first.start : first.stop]
    operators = Counter(node.operator for node in [node for node in inside if not node.view] or inside)
    size = f"{len(first):,} node{'s' * (len(first) > 1)}"
    listed = ", ".join(name for name, _ in operators.most_common(8))
    tooltip = f"{part_title(part)}, folded: {size}{' each' * (len(part.numbers) > 1)}, with {listed}"
    return Box("folded", part_title(part), f"{size}: {listed}", tooltip, opens=span_text(first))


def _add_ports(
    structure: Structure, reading: Reading, box_at: Mapping[int, int], boxes: list[Box], edges: set[Edge]
) -> None:
    readers: dict[str, set[int]] = defaultdict(set)
    for position, node in enumerate(structure.nodes):
        for name in node.inputs:
            readers[name].add(box_at[position])
    writers = {name: {box_at[position]} for name, position in structure.producer.items()}
    for role, ports, neighbours in (("input", reading.inputs, readers), ("output", reading.outputs, writers)):
        alike: dict[tuple[frozenset[int], bool], list[Signature]] = defaultdict(list)
        for port in ports:
            alike[frozenset(neighbours.get(port.name, ())), port.state].append(port)
        for (others, kept), together in alike.items():
            for box in _port_boxes(f"state {role}" if kept else role, together):
                edges.update((len(boxes), other) if role == "input" else (other, len(boxes)) for other in others)
                boxes.append(_fitted(box))


def _port_boxes(role: str, ports: Sequence[Signature]) -> list[Box]:
    if len(ports) > MOST_PORTS:
        names = ", ".join(port.name for port in ports[:20])
        return [Box("port", f"{len(ports):,} {role}s", names, names)]
    boxes = []
    for port in ports:
        extents = "×".join("?" if size is None else str(size) for size in port.shape or ())
        boxes.append(
            Box("port", port.name, f"{'state: ' * port.state}{port.dtype} {extents}", f"The {role} {port.name}")
        )
    return boxes


def _fitted(box: Box) -> Box:
    def cut(text: str, length: int) -> str:
        return text if len(text) <= length else text[: length - 1] + "…"

    return replace(box, title=cut(box.title, TITLE_LENGTH - len(box.shade.text)), detail=cut(box.detail, DETAIL_LENGTH))


def _frames(opened: Sequence[Folded], box_at: Mapping[int, int], layout: Layout) -> list[Frame]:
    frames: list[Frame] = []
    for depth, part in enumerate(opened):
        xs, ys = zip(*{layout.corners[box_at[position]] for position in part.span})
        padding = FRAME_PADDING + FRAME_STEP * (len(opened) - 1 - depth)
        closes = span_text(opened[depth - 1].span) if depth else None
        width, height = max(xs) - min(xs) + WIDTH + 2 * padding, max(ys) - min(ys) + HEIGHT + 2 * padding
        # Frames that start in one row have their titles one under another.
        title_y = max([min(ys), *(outer.title_y + LINE for outer in frames)])
        frames.append(Frame(part_title(part), closes, min(xs) - padding, min(ys) - padding, width, height, title_y))
    return frames
