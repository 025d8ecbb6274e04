"""What the rungs of an artifact with run-time sizes have in common: dimensions, state, flags and a first size."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from compiler.graph.model import Graph, Port
from compiler.ir import formula
from compiler.ir.formula import Formula
from compiler.ir.ports import Form, Role, Sizing

_MOST_TRIES = 64  # of each way to find sizes that fit a rung


@dataclass(frozen=True)
class Rung:
    """Ports are numbered as the runtime numbers them: the inputs, then the outputs."""

    sizing: Sizing
    ports: tuple[Port, ...]

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        return self.sizing.inputs + self.sizing.outputs

    def bytes(self, port: int) -> int:
        """Of the memory that kernels may touch."""
        buffer = self.ports[port].buffer
        return max(buffer.size, math.prod(self.forms[port].capacity)) * buffer.dtype.bytes

    def takes(self, sizes: Mapping[str, int]) -> bool:
        """As the runtime decides it, but for flags."""
        if not all(least <= sizes[name] <= most for name, (least, most) in self.sizing.ranges.items()):
            return False
        if any(formula.evaluate(a, sizes) != formula.evaluate(b, sizes) for a, b in self.sizing.equal):
            return False
        axes = {pair for form in self.forms for pair in zip(form.extents, form.capacity)}
        known = [(extent, most) for extent, most in axes if sizes.keys() >= set(formula.names(extent))]
        return all(0 <= formula.evaluate(extent, sizes) <= most for extent, most in known)


class Dimension(NamedTuple):
    """Its size is read from this axis of this input. With no input, it has only one."""

    name: str
    least: int
    most: int
    port: int | None
    axis: int


class Carried(NamedTuple):
    """A tensor of the state, by its ports."""

    input: int
    output: int
    bytes: int
    copies: int  # 2 if some rung does not work in place


@dataclass(frozen=True)
class Ladder:
    rungs: tuple[Rung, ...]

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> Self | None:
        """None where sizes are fixed and there is no state."""
        rungs = tuple(Rung(graph.sizing, graph.inputs + graph.outputs) for graph in graphs if graph.sizing)
        if not rungs:
            return None
        outlines = {
            (
                tuple(rung.sizing.ranges),
                tuple((form.role, form.becomes) for form in rung.forms),
                tuple(form.capacity if form.role is Role.STATE else len(form.capacity) for form in rung.sizing.inputs),
            )
            for rung in rungs
        }
        if len(rungs) < len(graphs) or len(outlines) > 1:
            raise ValueError("The rungs differ in their dimensions, in the roles of their ports or in their state.")
        return cls(rungs)

    def inputs(self, role: Role) -> list[int]:
        return [port for port, form in enumerate(self.rungs[0].sizing.inputs) if form.role is role]

    def outputs(self, role: Role) -> list[int]:
        sizing = self.rungs[0].sizing
        return [port for port, form in enumerate(sizing.outputs, len(sizing.inputs)) if form.role is role]

    def name(self, port: int) -> str:
        return self.rungs[0].ports[port].name

    def bytes(self, port: int) -> int:
        return max(rung.bytes(port) for rung in self.rungs)

    @cached_property
    def dimensions(self) -> list[Dimension]:
        shown: dict[Formula, tuple[int | None, int]] = {}
        for port in self.inputs(Role.ARRAY) + self.inputs(Role.STATE):
            for rung in self.rungs:
                for axis, extent in enumerate(rung.forms[port].extents):
                    shown.setdefault(extent, (port, axis))
        found = []
        for name in self.rungs[0].sizing.ranges:
            ends = [end for rung in self.rungs for end in rung.sizing.ranges[name]]
            if name not in shown and min(ends) < max(ends):
                raise ValueError(f"No input's extent is the dimension {name}.")
            found.append(Dimension(name, min(ends), max(ends), *shown.get(name, (None, 0))))
        return found

    @cached_property
    def of_state(self) -> dict[str, int]:
        """The dimensions that no array shows, with their sizes in a new context."""
        return {each.name: each.least for each in self.dimensions if each.port in self.inputs(Role.STATE)}

    @cached_property
    def growing(self) -> set[Formula]:
        """Those, and the ones that must follow them."""
        pairs = [pair for rung in self.rungs for a, b in rung.sizing.equal for pair in ((a, b), (b, a))]
        return {*self.of_state, *[a for a, b in pairs if self.of_state.keys() & formula.names(b)]}

    @cached_property
    def states(self) -> list[Carried]:
        first = self.rungs[0]
        outputs = {first.forms[port].becomes: port for port in self.outputs(Role.STATE)}
        found = []
        for port in self.inputs(Role.STATE):
            output = outputs[self.name(port)]
            if any(rung.forms[output].capacity != first.forms[port].capacity for rung in self.rungs):
                raise ValueError(f"{self.name(port)} and {self.name(output)} differ in capacity.")
            copies = 2 - all(rung.forms[output].in_place for rung in self.rungs)
            found.append(Carried(port, output, max(self.bytes(port), self.bytes(output)), copies))
        return found

    @cached_property
    def flags(self) -> list[int]:
        named = {name for rung in self.rungs for name in rung.sizing.flags}
        ports = [port for port in self.inputs(Role.ARRAY) if self.name(port) in named]
        if len(ports) < len(named) or len(ports) > 64:
            raise ValueError("Each flag must be one of the caller's inputs, and there may be 64.")
        return ports

    @cached_property
    def counts(self) -> list[str]:
        return [self.name(port) for port in self.outputs(Role.COUNT)]

    @cached_property
    def first(self) -> tuple[Rung, Mapping[str, int]]:
        """Sizes that a new context can run, if some are easily found, and their rung."""
        for rung in self.rungs:
            for sizes in self._guesses(rung.sizing):
                if rung.takes(sizes):
                    return next(each for each in self.rungs if each.takes(sizes)), sizes
        return self.rungs[0], {each.name: each.least for each in self.dimensions}

    def _guesses(self, sizing: Sizing) -> Iterator[dict[str, int]]:
        free = {name: ends for name, ends in sizing.ranges.items() if name not in self.of_state}
        corners = itertools.islice(itertools.product(*[(most, least) for least, most in free.values()]), _MOST_TRIES)
        between = ([max(least, most - less) for least, most in free.values()] for less in range(1, _MOST_TRIES))
        for values in itertools.chain(corners, between):
            sizes = dict(zip(free, values)) | self.of_state
            yield dict(sizes)
            for pair in sizing.equal:
                for name, value in (pair, pair[::-1]):
                    if isinstance(name, str) and name in free:
                        sizes[name] = formula.evaluate(value, sizes)
                        break
            yield sizes

    def first_shape(self, port: int) -> list[int]:
        """An axis whose size depends on the data has its capacity."""
        rung, sizes = self.first
        axes = zip(rung.forms[port].extents, rung.forms[port].capacity)
        return [most if self.is_counted(extent) else max(0, formula.evaluate(extent, sizes)) for extent, most in axes]

    def is_counted(self, extent: Formula) -> bool:
        return any(name in self.counts for name in formula.names(extent))
