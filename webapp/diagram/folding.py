"""Finds a model's repeated blocks by their structure, and folds it so that few boxes are ever drawn at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from compiler.frontend.reading import ModelNode

LEAST_FOLDED = 8  # nodes, over all copies of a block
LONGEST_BLOCK = 1024  # nodes
MOST_PIECES = 80  # side by side; a longer stretch is cut into sections
SECTION_PIECES = 40
MOST_SECTIONS = 12


@dataclass(frozen=True)
class Group:
    """Consecutive spans of nodes: the copies of a block, or else the sections of a long stretch."""

    parts: tuple[range, ...]
    repeated: bool


@dataclass(frozen=True)
class Folded:
    """Some parts of a group, as one box."""

    group: Group
    numbers: range  # from 0

    @property
    def span(self) -> range:
        return range(self.group.parts[self.numbers[0]].start, self.group.parts[self.numbers[-1]].stop)


@dataclass
class View:
    """What is drawn. A node goes by its position, and `opened` has the parts that are unfolded, outermost first."""

    boxes: list[int | Folded] = field(default_factory=list)
    opened: list[Folded] = field(default_factory=list)


class Structure:
    """Nodes in an order that puts producers first, in which a block is a span of positions."""

    def __init__(self, nodes: Sequence[ModelNode]) -> None:
        self.nodes = nodes
        self.producer = {name: position for position, node in enumerate(nodes) for name in node.outputs}
        self.sources = [[self.producer[name] for name in node.inputs if name in self.producer] for node in nodes]
        kinds: dict[str, int] = {}
        self._kinds = np.array([kinds.setdefault(node.label, len(kinds)) for node in nodes], np.int32)
        # At each position, how many tensors from before it are still to be read: a block's seams are where few are.
        last_reader = {source: position for position, sources in enumerate(self.sources) for source in sources}
        changes = np.zeros(len(nodes) + 2, np.int64)
        for source, reader in last_reader.items():
            changes[source + 1] += 1
            changes[reader + 1] -= 1
        self._live = changes.cumsum()
        self._top = self._pieces(range(len(nodes)))

    @classmethod
    def of(cls, nodes: Sequence[ModelNode]) -> "Structure":
        """Without constant nodes. A file may interleave its blocks' nodes, so a depth-first order is tried too."""
        as_written = cls([node for node in nodes if not node.constant])
        depth_first = cls([as_written.nodes[position] for position in _depth_first(as_written.sources)])
        return min(as_written, depth_first, key=lambda one: len(one._top))

    def view(self, focus: range | None = None) -> View:
        """Everything folded, but for the parts that hold `focus`."""
        view, pieces = View(), self._top
        after: list[int | Folded] = []
        while pieces:
            inside: list[int | Group] = []
            rest: list[int | Folded] = []
            for piece in self._sectioned(pieces):
                boxes = rest if inside else view.boxes
                if isinstance(piece, int):
                    boxes.append(piece)
                    continue
                everything = range(len(piece.parts))
                holding = (n for n, part in enumerate(piece.parts) if focus and focus[0] in part and focus[-1] in part)
                if (number := next(holding, None)) is None:
                    boxes += _folded(piece, everything)
                else:
                    view.boxes += _folded(piece, everything[:number])
                    view.opened.append(Folded(piece, range(number, number + 1)))
                    rest += _folded(piece, everything[number + 1 :])
                    inside = self._pieces(piece.parts[number])
            pieces, after = inside, rest + after
        view.boxes += after
        return view

    def _pieces(self, span: range) -> list[int | Group]:
        """The span's nodes, with a group in place of each run of equal blocks. Those that save most go first."""
        free = np.ones(len(span), bool)
        groups: dict[int, Group] = {}
        for period, stretch in sorted(self._periodic(span), key=lambda found: (found[0] - len(found[1]), found[0])):
            for part in _runs(free[stretch.start - span.start : stretch.stop - span.start], 2 * period, stretch.start):
                for group in self._copies(part, period):
                    start, stop = group.parts[0].start, group.parts[-1].stop
                    groups[start], free[start - span.start : stop - span.start] = group, False
        return [groups.get(at, at) for at in span if at in groups or free[at - span.start]]

    def _periodic(self, span: range) -> Iterator[tuple[int, range]]:
        """Each stretch in which the operators repeat, with its period."""
        kinds = self._kinds[span.start : span.stop]
        for period in range(1, min(len(span) // 2, LONGEST_BLOCK) + 1):
            for run in _runs(kinds[period:] == kinds[:-period], max(period, LEAST_FOLDED - period), span.start):
                yield period, range(run.start, run.stop + period)

    def _copies(self, stretch: range, period: int) -> Iterator[Group]:
        """The blocks of a periodic stretch that are also wired alike."""
        count, slack = divmod(len(stretch), period)
        start = min(range(stretch.start + slack, stretch.start - 1, -1), key=lambda at: self._live[at + period])
        parts = [range(at, at + period) for at in range(start, start + count * period, period)]
        wirings = [[[s - part.start for s in self.sources[at] if s >= part.start] for at in part] for part in parts]
        seams = [0, *(n for n in range(1, count) if wirings[n] != wirings[n - 1]), count]
        for first, stop in pairwise(seams):
            if stop - first > 1 and (stop - first) * period >= LEAST_FOLDED:
                yield Group(tuple(parts[first:stop]), repeated=True)

    def _sectioned(self, pieces: list[int | Group]) -> list[int | Group]:
        if len(pieces) <= MOST_PIECES:
            return pieces
        starts = [piece if isinstance(piece, int) else piece.parts[0].start for piece in pieces]
        stop = last + 1 if isinstance(last := pieces[-1], int) else last.parts[-1].stop
        count = min(len(pieces) // SECTION_PIECES, MOST_SECTIONS)
        size = len(pieces) // count
        nearby = (starts[n * size - size // 4 : n * size + size // 4] for n in range(1, count))
        seams = [starts[0], *(min(places, key=lambda at: self._live[at]) for places in nearby), stop]
        return [Group(tuple(range(a, b) for a, b in pairwise(seams)), repeated=False)]


def _folded(group: Group, numbers: range) -> list[Folded]:
    """Copies share a box. Sections differ, so each has its own."""
    if group.repeated:
        return [Folded(group, numbers)] if numbers else []
    return [Folded(group, range(number, number + 1)) for number in numbers]


def _runs(flags: np.ndarray, least: int, offset: int) -> list[range]:
    """The runs of at least so many true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [range(a + offset, b + offset) for a, b in edges[edges[:, 1] - edges[:, 0] >= least].tolist()]


def _depth_first(sources: Sequence[Sequence[int]]) -> list[int]:
    """Each node after its producers, of which the one with the longest path behind it comes first."""
    depths: list[int] = []
    for own in sources:
        depths.append(1 + max((depths[source] for source in own), default=0))
    read = {source for own in sources for source in own}
    ends = [position for position in range(len(sources)) if position not in read]
    order: dict[int, None] = {}
    stack = [(position, False) for position in sorted(ends, key=depths.__getitem__)]
    while stack:
        position, expanded = stack.pop()
        if expanded:
            order[position] = None
        elif position not in order:
            stack.append((position, True))
            deepest_first = sorted(sources[position], key=lambda source: -depths[source])
            stack += [(source, False) for source in reversed(deepest_first)]
    return list(order)
