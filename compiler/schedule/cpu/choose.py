"""The `choose` family: a thread builds a tournament over a row's items in vectors, and then takes its winners in turn.

Each lane has a tree of its own, whose nodes hold the best of `fan` children. Taking a winner plays its matches again,
so a row costs its length, and the logarithm of that for each item that is looked at.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compiler.ir import arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.choice import NONE
from compiler.ir.dtype import INDEX, INT32, INT64
from compiler.ir.expr import FALSE, Expr
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.ir.rewrite import substitute
from compiler.schedule.choice import NAME, Entry, Row, Selection, best_of, describe, either, is_better, up_to
from compiler.schedule.cpu import costs
from compiler.schedule.cpu.loops import nest, shared_out
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_TREES = 8
_RUN = 64  # turns between looks at whether the row has ended, since a loop cannot be left


def _tiles(capacity: int, fan: int) -> list[int]:
    """The vectors of nodes in each level, from above the items to the roots."""
    counts = [ceil_div(capacity, _TREES * fan)]
    while counts[-1] > 1:
        counts.append(ceil_div(counts[-1], fan))
    return counts


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (found := describe(kernel)) is not None:
        for fan in sorted({min(fan, max(ceil_div(found.capacity, _TREES), 1)) for fan in (4, 8, 16)}):
            for tasks in costs.task_counts(target, volume(found.rows)):
                yield {"fan": fan, "tasks": tasks}


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    found, fan = describe(kernel), knobs["fan"]
    assert found is not None
    tiles = _tiles(found.capacity, fan)
    building = found.capacity * 24 / target.vector_bytes + 12 * sum(tiles)
    turn = 20 + fan * (6 + 1.5 * len(tiles)) + 8 * len(tiles)
    work = volume(found.rows) * (building + found.room * turn + volume(found.ranks))
    features = {"levels": len(tiles), "building": building, "turn": turn}
    return Estimate(costs.launch_cycles(target, work, knobs["tasks"]) / costs.HERTZ, features)


class _Tournament:
    def __init__(self, b: Builder, found: Selection, row: Row, length: Expr, fan: int) -> None:
        self.b, self.found, self.row, self.fan = b, found, row, fan
        self.length = up_to(length, found.capacity)
        self.levels = [
            [b.allocate("nodes", INT64, tiles * _TREES, Scope.SHARED) for _ in found.nothing]
            for tiles in _tiles(found.capacity, fan)
        ]

    def _span(self, level: int) -> int:
        """The items under one vector of a level's nodes."""
        return _TREES * self.fan ** (level + 1)

    def _child(self, level: int, tile: Expr, lane: Expr) -> Entry:
        place = tile * _TREES + lane
        if not level:
            return either(place < self.length, self.found.entry(self.row, place), self.found.nothing)
        below = [words[place] for words in self.levels[level - 1]]
        return either(tile * self._span(level - 1) < self.length, below, self.found.nothing)

    def _play(self, level: int, tile: Expr, lane: Expr, after: Entry | None = None) -> None:
        """With `after`, items that come no later than it are left out: they have been taken."""
        children = [self._child(level, tile * self.fan + n, lane) for n in range(self.fan)]
        if after is not None:
            children = [either(is_better(after, child), child, self.found.nothing) for child in children]
        self.b.assign(self.levels[level], tile * _TREES + lane, best_of(children))

    def build(self) -> None:
        for level, words in enumerate(self.levels):
            used = (self.length + self._span(level) - 1) // self._span(level)
            with (
                self.b.loop("tile", words[0].size // _TREES, stop=arith.maximum(used, 1)) as tile,
                self.b.loop("lane", _TREES, Loop.VECTOR) as lane,
            ):
                self._play(level, tile, lane)

    def winner(self) -> Entry:
        roots = [[words[lane] for words in self.levels[-1]] for lane in range(_TREES)]
        return [self.b.let("winner", word) for word in best_of(roots)]

    def remove(self, winner: Entry, item: Expr) -> None:
        for level in range(len(self.levels)):
            self._play(level, item // self._span(level), item % _TREES, None if level else winner)


class _Chosen:
    """The items that a row has taken so far, with their features side by side."""

    def __init__(self, b: Builder, found: Selection, lanes: int) -> None:
        self.b, self.found, self.lanes = b, found, lanes
        padded = ceil_div(found.room, lanes) * lanes
        self.positions = b.allocate("chosen", INT32, found.room, Scope.SHARED)
        self.features = [b.allocate("feature", f.dtype, padded, Scope.SHARED) for f in found.terms.features]
        self.count = b.allocate("count", INT32, 1)
        b.store(self.count, 0, 0)

    def rule_out(self, features: Sequence[Expr]) -> Expr:
        b, lanes = self.b, self.lanes
        if self.found.reducer.conflict is FALSE:
            return FALSE
        count, hits = up_to(b.let("taken", self.count[0]), self.found.room), b.allocate("hits", INT32, lanes)
        with b.loop("lane", lanes, Loop.VECTOR) as lane:
            b.store(hits, lane, 0)
        with (
            b.loop("piece", ceil_div(self.found.room, lanes), stop=(count + lanes - 1) // lanes) as piece,
            b.loop("lane", lanes, Loop.VECTOR) as lane,
        ):
            earlier = piece * lanes + lane
            conflict = self.found.conflict([held[earlier] for held in self.features], features)
            b.store(hits, lane, hits[lane] | arith.cast((earlier < count) & conflict, INT32))
        while (lanes := lanes // 2) >= 1:
            with b.loop("lane", lanes, Loop.VECTOR) as lane:
                b.store(hits, lane, hits[lane] | hits[lane + lanes])
        return hits[0] > 0

    def add(self, item: Expr, features: Sequence[Expr]) -> None:
        slot = up_to(self.b.let("slot", self.count[0]), self.found.room - 1)
        for held, value in zip([self.positions, *self.features], [arith.cast(item, INT32), *features]):
            self.b.store(held, slot, value)
        self.b.store(self.count, 0, self.count[0] + 1)

    def write(self, row: Row) -> None:
        b, found = self.b, self.found
        count = up_to(b.let("taken", self.count[0]), found.room)
        for write in found.kernel.writes:
            with nest(b, (*found.ranks, *write.axes), limits=found.kernel.limits) as inner:
                point = {**row, **inner}
                rank = arith.cast(substitute(found.terms.rank, point), INDEX)
                position = arith.select((rank >= 0) & (rank < count), self.positions[rank], NONE)
                emit_write(b, write, {**point, found.result: position})


@contextmanager
def _turns(b: Builder, found: Selection, wanted: Expr, length: Expr, missing: Buffer) -> Iterator[None]:
    """The loops over the items that are looked at, which go on while `missing` is above 0."""
    if found.only_sorts:
        with b.loop("turn", found.room, stop=up_to(wanted, found.room)):
            yield
        return
    runs = (up_to(length, found.capacity) + _RUN - 1) // _RUN
    with (
        b.loop("run", ceil_div(found.capacity, _RUN), stop=runs),
        b.when(missing[0] > 0),
        b.loop("turn", min(_RUN, found.capacity)),
        b.when(missing[0] > 0),
    ):
        yield


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    found, b = describe(kernel), Builder()
    assert found is not None
    with shared_out(b, [kernel.limits.get(axis, axis.extent) for axis in found.rows], knobs["tasks"]) as digits:
        row = dict(zip(found.rows, digits))
        length = b.let("length", found.length(row))
        wanted, missing = b.let("wanted", found.wanted(row, length)), b.allocate("missing", INT32, 1)
        b.store(missing, 0, wanted)
        tournament = _Tournament(b, found, row, length, knobs["fan"])
        chosen = _Chosen(b, found, costs.lanes_of(target, [feature.dtype for feature in found.terms.features]))
        tournament.build()
        with _turns(b, found, wanted, length, missing):
            winner = tournament.winner()
            with b.either(is_better(winner, found.nothing)) as sides:
                for is_item in sides:
                    if not is_item:
                        b.store(missing, 0, 0)
                        continue
                    item = up_to(b.let("item", found.position(winner)), found.capacity - 1)
                    tournament.remove(winner, item)
                    features = [b.let("own", feature) for feature in found.features(row, item)]
                    with b.when(~chosen.rule_out(features)):
                        chosen.add(item, features)
                        b.store(missing, 0, missing[0] - 1)
        chosen.write(row)
    return Program(kernel, (b.finish(NAME),))


FAMILY = Family(NAME, space, estimate, lower)
