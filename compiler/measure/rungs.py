"""Sizes within the rungs of a ladder: which rung takes them, what they cost, and those that stand for each rung."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from compiler.graph import Graph, Port
from compiler.graph.model import Call
from compiler.ir import formula
from compiler.ir.formula import Formula
from compiler.ir.ports import Form, Role, Sizing
from compiler.ir.unfused import Computation
from compiler.measure import limits

Sizes: TypeAlias = dict[str, int]  # of each range

TYPICAL_WORK = 5e10  # operations of one run. A rung's typical sizes are smaller than its middle if that costs more,
TYPICAL_GROWTH = 3  # unless it costs only this many times what the rung's least sizes do.
OPERATIONS_A_BYTE = 8  # that take as long as moving it
_NEIGHBOURS = 64
_FEW = 3


@dataclass(frozen=True)
class Cost:
    work: float  # operations, with traffic counted as the operations that take as long
    largest: int  # bytes of a tensor

    def within(self, most: "Cost") -> bool:
        return self.work <= most.work and self.largest <= most.largest


def shape(form: Form, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(formula.evaluate(extent, sizes) for extent in form.extents)


def arrays(graph: Graph) -> list[Port]:
    """The inputs that a caller gives."""
    if graph.sizing is None:
        return list(graph.inputs)
    return [port for port, form in zip(graph.inputs, graph.sizing.inputs) if form.role is Role.ARRAY]


def typical(graphs: Sequence[Graph]) -> list[dict[str, int]]:
    """For each graph, the dimensions at which it is timed: its own if they are fixed."""
    rungs = iter(ladder(graphs))
    return [dict(graph.dims) if graph.sizing is None else (rung := next(rungs)).dims(rung.typical) for graph in graphs]


def ladder(graphs: Sequence[Graph]) -> list["Rung"]:
    """Those of the graphs that have a sizing."""
    rungs: list[Rung] = []
    for graph in graphs:
        if graph.sizing:
            rungs.append(Rung(graph, graph.sizing, tuple(rungs)))
    return rungs


class Rung:
    def __init__(self, graph: Graph, sizing: Sizing, earlier: Sequence["Rung"]) -> None:
        self.graph, self.sizing, self.ranges = graph, sizing, sizing.ranges
        self.inputs = {
            port.name: form for port, form in zip(graph.inputs, sizing.inputs) if form.role is not Role.SIZES
        }
        self.outputs = {port.name: form for port, form in zip(graph.outputs, sizing.outputs)}
        self.state = {name: form for name, form in self.outputs.items() if form.role is Role.STATE}
        self._extents = tuple(dict.fromkeys(extent for form in self.inputs.values() for extent in form.extents))
        self._room = {pair for form in self.state.values() for pair in zip(form.extents, form.capacity)}
        agreeing = (one for one in earlier if all(sizing.flags.get(k, v) == v for k, v in one.sizing.flags.items()))
        self._rivals = [one for one in agreeing if one.ranges.keys() == self.ranges.keys()]
        self._costs: dict[tuple[int, ...], Cost] = {}

    def dims(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """With the dimensions that have one size here."""
        return {**self.graph.dims, **sizes}

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        """Of the arrays and the state that a run takes."""
        return {name: shape(form, sizes) for name, form in self.inputs.items()}

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(low <= sizes[name] <= high for name, (low, high) in self.ranges.items()) and not self._gaps(sizes)

    def takes(self, sizes: Mapping[str, int]) -> bool:
        """Whether a run at these sizes, with its flags, comes to this rung and not to an earlier one."""
        return self.holds(sizes) and not self._taken_by(sizes)

    def _gaps(self, sizes: Mapping[str, int]) -> list[int]:
        """By how much the sizes miss each condition that they do not meet."""

        def value(one: Formula) -> int:
            return formula.evaluate(one, sizes) if set(formula.names(one)) <= sizes.keys() else 0

        gaps = [value(a) - value(b) for a, b in self.sizing.equal]
        gaps += [max(value(extent) - capacity, 0) for extent, capacity in self._room]
        gaps += [min(value(extent), 0) for extent in self._extents if isinstance(extent, tuple)]
        return [gap for gap in gaps if gap]

    def _taken_by(self, sizes: Mapping[str, int]) -> list["Rung"]:
        return [one for one in self._rivals if one.holds(sizes) and one.shapes(sizes) == self.shapes(sizes)]

    def near(self, wanted: Mapping[str, int], held: Sequence[str] = ()) -> Sizes | None:
        """Sizes that this rung takes, changed one at a time from those wanted. The `held` ones do not change."""
        sizes = {name: min(max(wanted[name], low), high) for name, (low, high) in self.ranges.items()}
        if any(sizes[name] != wanted[name] for name in held):
            return None
        while faults := self._faults(sizes):
            moves = []
            for name in (name for name in sizes if name not in held):
                better = (value for value in self._tries(name, sizes) if self._faults(sizes | {name: value}) < faults)
                if (value := next(better, None)) is not None:
                    moves.append((abs(math.log((value + 1) / (sizes[name] + 1))), name, value))
            if not moves:
                return None
            _, name, sizes[name] = min(moves)
        return sizes

    def _faults(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        counts = len(self._gaps(sizes)), len(self._taken_by(sizes))
        return counts if any(counts) else ()

    def _tries(self, name: str, sizes: Sizes) -> Iterator[int]:
        """Other values for one size, the nearest first."""
        (low, high), now = self.ranges[name], sizes[name]
        centres = {
            now,
            low,
            high,
            *sizes.values(),
            *(now + sign * gap for gap in self._gaps(sizes) for sign in (1, -1)),
        }
        centres |= {end for one in self._taken_by(sizes) for end in one.ranges[name]}
        values = {centre + step for centre in centres for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
        values |= {((now >> bits) + up) << bits for bits in range(high.bit_length()) for up in (0, 1)}
        return iter(sorted((value for value in values if low <= value <= high), key=lambda value: abs(value - now)))

    def between(self, share: float) -> Sizes | None:
        """This far up each range, in proportion. They are odd where they can be, so that tiles have tails."""
        wanted = {name: round(max(low, 1) ** (1 - share) * high**share) for name, (low, high) in self.ranges.items()}
        return self.near({name: size | 1 for name, size in wanted.items()})

    @cached_property
    def least(self) -> Sizes | None:
        """None if no sizes were found that come to this rung."""
        found = self.near({name: low for name, (low, _) in self.ranges.items()})
        return self.between(0.5) if found is None else found

    @cached_property
    def typical(self) -> Sizes:
        """Where a schedule that wins is good over the whole rung, and one run is quick."""
        if not self.least:
            return {name: high for name, (_, high) in self.ranges.items()}
        most = max(TYPICAL_WORK, TYPICAL_GROWTH * self.cost(self.least).work)
        tries = filter(None, map(self.between, (0.75, 0.6, 0.45, 0.3, 0.15, 0.0)))
        return next((sizes for sizes in tries if self.cost(sizes).work <= most), self.least)

    def values(self, call: Call[Computation], sizes: Mapping[str, int], counts: tuple[int, ...] = ()) -> limits.Values:
        """What a call reads at these sizes. `counts` stands for each that depends on the data."""
        given, port = tuple(sizes[name] for name in self.ranges), self.graph.inputs[-1].buffer
        return tuple(
            given if outer == port else counts for own, outer in zip(call.kernel.inputs, call.inputs) if own.sizes
        )

    def trials(self, call: Call[Computation]) -> tuple[limits.Values, ...]:
        """Where a call's candidates are timed, and smaller sizes at which they are checked too."""
        smaller = self.between(0.3)
        if smaller is None or sum(smaller.values()) >= sum(self.typical.values()):
            smaller = self.least or self.typical
        both = self.values(call, self.typical), self.values(call, smaller, (_FEW,))
        return tuple(dict.fromkeys(filter(None, both)))

    @cached_property
    def _calls(self) -> list[tuple[Call[Computation], int]]:
        counts = Counter(call.kernel.hash for call in self.graph.calls)
        return [(call, counts[key]) for key, call in {call.kernel.hash: call for call in self.graph.calls}.items()]

    def cost(self, sizes: Mapping[str, int]) -> Cost:
        key = tuple(sizes[name] for name in self.ranges)
        if key not in self._costs:
            work, largest = 0.0, 0
            for call, count in self._calls:
                values = self.values(call, sizes)
                flops, traffic = limits.needs(call.kernel, values)
                work += count * max(flops, OPERATIONS_A_BYTE * traffic)
                largest = max(largest, limits.most_written(call.kernel, values))
            self._costs[key] = Cost(work, largest)
        return self._costs[key]
