"""Places boxes in rows and routes the edges between them, with fast-sugiyama."""

from collections.abc import Collection
from dataclasses import dataclass

WIDTH, HEIGHT = 208, 42  # of a box
COLUMN, ROW = 230, 70
MARGIN = 32

MOST_UNTANGLED = 250  # edges; with more, the slowest step against crossings is left out

Edge = tuple[int, int]
Point = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    corners: dict[int, Point]  # each box's top left
    paths: dict[Edge, str]  # as SVG has them
    width: int
    height: int


def lay_out(count: int, edges: Collection[Edge], indent: int = 0) -> Layout:
    """For the boxes numbered below `count`. Edges point downwards, and unconnected parts stand side by side."""
    centres: dict[int, Point] = {}
    routes: dict[Edge, list[Point]] = {}
    left = MARGIN + indent + WIDTH // 2
    joined = {box for edge in edges for box in edge}
    for places, links in [*_components(edges), *(({box: (0.0, 0.0)}, []) for box in range(count) if box not in joined)]:
        least, top = min(x for x, _ in places.values()), max(y for _, y in places.values())
        points = {
            vertex: (left + round(x - least), MARGIN + HEIGHT // 2 + round((top - y) / COLUMN) * ROW)
            for vertex, (x, y) in places.items()
        }
        centres |= {box: point for box, point in points.items() if box >= 0}
        onward = {source: target for source, target in links if source < 0}
        for source, target in links:
            if source >= 0:
                route = [points[source], points[target]]
                while target < 0:
                    target = onward[target]
                    route.append(points[target])
                routes[source, target] = route
        left = max(x for x, _ in points.values()) + COLUMN
    return Layout(
        corners={box: (x - WIDTH // 2, y - HEIGHT // 2) for box, (x, y) in centres.items()},
        paths={edge: _path(route) for edge, route in routes.items()},
        width=left - COLUMN + WIDTH // 2 + MARGIN,
        height=max((y for _, y in centres.values()), default=0) + HEIGHT // 2 + MARGIN,
    )


def _components(edges: Collection[Edge]) -> list[tuple[dict[int, tuple[float, float]], list[Edge]]]:
    """Each connected part's places and links. The bends of long edges are vertices too, with negative numbers."""
    from fast_sugiyama import from_edges

    if not edges:
        return []

    def number(vertex: int | str) -> int:
        """The library gives bends positive numbers, so signs are swapped on the way in and on the way out."""
        return -1 - int(vertex)

    named = [(number(source), number(target)) for source, target in sorted(edges)]
    parts = from_edges(named, vertex_spacing=COLUMN, dummy_vertices=True, transpose=len(edges) <= MOST_UNTANGLED)
    return [
        ({number(vertex): place for vertex, place in places}, [(number(a), number(b)) for a, b in links or ()])
        for places, _, _, links in parts
    ]


def _path(route: list[Point]) -> str:
    """It bends only between rows, where there are no boxes."""
    half = HEIGHT // 2
    (x, y), steps = route[0], []
    start = f"M{x} {y + half}"
    for next_x, next_y in route[1:]:
        if next_x != x:
            middle = (y + next_y) // 2
            steps.append(f"V{y + half}C{x} {middle} {next_x} {middle - 6} {next_x} {next_y - half - 4}")
        x, y = next_x, next_y
    return f"{start}{''.join(steps)}V{y - half}"
