"""Runs one block's events with vector clocks, to find two accesses to shared memory that nothing puts in order.

Threads that reach the same barriers and waits form one team. A clock has a count for each team, of the times that it
has signalled, and one for each mbarrier, of its ended phases. An asynchronous access lasts from the call that starts
it to the wait that covers it. Fences between the copy engine and ordinary accesses are not checked.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Var
from compiler.ir.intrinsics import Queue, Sync
from compiler.ir.loop import Intrinsic
from compiler.ir.prove import tabulate
from compiler.verify.accesses import Access
from compiler.verify.footprints import Clash, Pattern, Ranges, footprint
from compiler.verify.timeline import Event, Undecided, orders, queue_of

_MOST_REGIONS = 600
_NOBODY = -1


class Race(Exception):
    def __init__(self, clash: Clash, access: Access, in_flight: bool) -> None:
        self.clash, self.access = clash, access
        self.in_flight = in_flight  # one of the two is asynchronous, and nothing has waited for it


@dataclass(eq=False)
class _Use:
    """One access by one team. Whoever's clock has reached one of `ends` knows that it is over."""

    ends: list[tuple[int, int]]
    settled: bool  # its own thread knows


@dataclass(eq=False)
class _Region:
    """The elements that one team touches with one pattern."""

    access: Access
    pattern: Pattern
    start: int
    owners: np.ndarray  # for each element from `start`, a thread that touches it; and below, another if there is one
    # The regions that it overlaps, where one of the two writes: (region, element, the same for different threads)
    rivals: "list[tuple[_Region, int, int | None]]" = field(default_factory=list)
    latest: _Use | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        return self.owners[:, start - self.start : stop - self.start]

    def meet(self, other: "_Region") -> None:
        start = max(self.start, other.start)
        stop = min(self.start + self.owners.shape[1], other.start + other.owners.shape[1])
        if start >= stop or not (self.pattern.writes or other.pattern.writes):
            return
        ours, theirs = self.between(start, stop), other.between(start, stop)
        both = (ours[0] != _NOBODY) & (theirs[0] != _NOBODY)
        apart = both & ((ours[0] != theirs[1]) | (ours[1] != theirs[0]) | (ours[0] != theirs[0]))
        if both.any():
            elements = start + int(both.argmax()), start + int(apart.argmax()) if apart.any() else None
            self.rivals.append((other, *elements))
            if other is not self:
                other.rivals.append((self, *elements))


@dataclass(eq=False)
class _Team:
    number: int
    threads: np.ndarray
    clock: np.ndarray  # what all its threads know. They learn of each other's accesses only as other teams do.
    events: deque[Event]
    signals: int = 0
    waiting: bool = False  # at a barrier
    open: defaultdict[Queue, list[_Use]] = field(default_factory=lambda: defaultdict(list))
    groups: defaultdict[Queue, deque[list[_Use]]] = field(default_factory=lambda: defaultdict(deque))

    def signal(self) -> np.ndarray:
        """The clock of whoever sees all that the team has done so far."""
        self.signals += 1
        seen = self.clock.copy()
        seen[self.number] = self.signals
        return seen


@dataclass(eq=False)
class _Mbarrier:
    number: int
    pending: np.ndarray  # the clock that the current phase will pass on
    expected: int = 0
    arrivals: int = 0
    bytes: int = 0
    ended: list[np.ndarray] = field(default_factory=list)

    def add(self, team: _Team, seen: np.ndarray, arrivals: int, size: int) -> tuple[int, int]:
        """Returns the count that says that this phase has ended."""
        # Which phase a call counts towards is certain only if its thread knows that the one before has ended.
        if team.clock[self.number] != len(self.ended) or self.arrivals + arrivals > self.expected:
            raise Undecided("an mbarrier's arrivals could not be matched to its phases")
        self.pending = np.maximum(self.pending, seen)
        self.arrivals, self.bytes = self.arrivals + arrivals, self.bytes + size
        end = (self.number, len(self.ended) + 1)
        if self.arrivals == self.expected and not self.bytes:
            self.pending[self.number], self.arrivals = end[1], 0
            self.ended.append(self.pending.copy())
        return end


def _group_size(event: Event, threads: int) -> int:
    """How many threads run the statement together, where that matters to the order."""
    if not isinstance(event.statement, Intrinsic):
        return threads
    row = event.statement.signature
    return row.threads if row.sync is Sync.BARRIER or row.queue is Queue.PRODUCTS else threads


class Block:
    """`narrow` cuts down the values of a pattern's variables, where not all of them can be enumerated."""

    def __init__(
        self, events: Sequence[Event], axes: Sequence[Var], narrow: Callable[[Pattern, Ranges], Ranges]
    ) -> None:
        self.axes, self.narrow = axes, narrow
        self.extents = [axis.extent for axis in axes]
        self.size = prod(self.extents)
        self.places = dict(zip(axes, np.unravel_index(np.arange(self.size), self.extents)))
        # As the hardware counts threads, with x innermost
        self.lanes = np.ravel_multi_index([*self.places.values()][::-1], self.extents[::-1])
        kinds = list(dict.fromkeys(events))
        masks = {event: self._mask(event) for event in kinds}
        sizes = {_group_size(event, self.size) for event in kinds}
        traits = {mask.tobytes(): mask for mask in masks.values()}.values()
        members = np.unique([*traits, *(self.lanes // size for size in sizes)], axis=1, return_inverse=True)[1].ravel()
        slots = list(dict.fromkeys(event.mbarrier for event in kinds if event.mbarrier))
        count = int(members.max()) + 1
        zero = np.zeros(count + len(slots), np.int64)
        self.mbarriers = {slot: _Mbarrier(count + n, zero.copy()) for n, slot in enumerate(slots)}
        self.teams = []
        for number in range(count):
            threads = np.flatnonzero(members == number)
            own = {event for event in kinds if masks[event][threads[0]]}
            self.teams.append(_Team(number, threads, zero.copy(), deque(e for e in events if e in own)))
        self._regions: dict[tuple[Pattern, int], _Region | None] = {}
        self._running: dict[tuple[int, tuple[Expr, ...]], tuple[np.ndarray, Ranges]] = {}
        self._by_buffer: defaultdict[Buffer, list[_Region]] = defaultdict(list)

    def _holds(self, condition: Expr) -> np.ndarray:
        return np.ones(self.size, bool) & tabulate(condition, self.places)

    def _mask(self, event: Event) -> np.ndarray:
        """The threads that run it. A group's product is one piece of work, which its first thread stands for."""
        runs = self._holds(event.runs)
        if isinstance(event.statement, Intrinsic) and event.statement.signature.queue is Queue.PRODUCTS:
            runs &= self.lanes % event.statement.signature.threads == 0
        return runs

    def run(self) -> None:
        """Raises Race or Undecided."""
        while busy := [team for team in self.teams if team.events]:
            before = sum(len(team.events) for team in busy)
            for team in busy:
                while team.events and not team.waiting and self._perform(team, team.events[0]):
                    team.events.popleft()
            if before == sum(len(team.events) for team in busy):
                raise Undecided("some threads seem to wait for ever")

    def _perform(self, team: _Team, event: Event) -> bool:
        """False if the team has to wait."""
        statement = event.statement
        sync = statement.signature.sync if isinstance(statement, Intrinsic) else Sync.BARRIER
        if orders(statement) and sync is Sync.BARRIER:
            return self._meet(team, event)
        mbarrier = self.mbarriers[event.mbarrier] if event.mbarrier else None
        if mbarrier and sync is Sync.WAIT_PHASE and (known := team.clock[mbarrier.number]) % 2 == event.argument:
            if len(mbarrier.ended) <= known:
                return False
            team.clock = np.maximum(team.clock, mbarrier.ended[known])
        queue, started = queue_of(statement), []
        for access, shape in event.touches:
            lasts = queue is not None and not (event.mbarrier and shape.buffer == event.mbarrier[0])
            use = _Use([], False) if lasts else _Use([(team.number, team.signals + 1)], True)
            self._touch(team, access, shape, use)
            started += [use] * lasts
        if mbarrier and queue is Queue.TENSOR_LOADS:
            assert isinstance(statement, Intrinsic)
            tile = statement.regions[0]
            end = mbarrier.add(team, team.clock, 0, -tile.count * tile.buffer.dtype.bytes * len(team.threads))
            for use in started:
                use.ends.append(end)
        elif queue:
            team.open[queue] += started
        elif isinstance(statement, Intrinsic) and sync:
            self._synchronise(team, event, sync, statement.signature.queue, mbarrier)
        return True

    def _synchronise(
        self, team: _Team, event: Event, sync: Sync, queue: Queue | None, mbarrier: _Mbarrier | None
    ) -> None:
        count = len(team.threads)
        if queue and sync is Sync.COMMIT:
            team.groups[queue].append(team.open.pop(queue, []))
        elif queue and sync in (Sync.WAIT, Sync.WAIT_READS):
            while len(team.groups[queue]) > event.argument:
                for use in team.groups[queue].popleft():
                    use.ends.append((team.number, team.signals + 1))
                    use.settled = True
        elif mbarrier and sync is Sync.INITIALISE:
            mbarrier.expected = event.argument
        elif mbarrier and sync is Sync.ARRIVE:
            mbarrier.add(team, team.signal(), count, event.argument * count)
        elif mbarrier and queue and sync is Sync.ARRIVE_AFTER:
            end = mbarrier.add(team, team.clock, count, 0)
            for use in team.open[queue]:
                use.ends = use.ends or [end]

    def _meet(self, team: _Team, event: Event) -> bool:
        size = _group_size(event, self.size)
        group = self.lanes[team.threads[0]] // size
        others = [one for one in self.teams if one is not team and self.lanes[one.threads[0]] // size == group]
        if not all(one.waiting and _group_size(one.events[0], self.size) == size for one in others):
            team.waiting = True
            return False
        seen = np.maximum.reduce([one.signal() for one in (team, *others)])
        team.clock = seen
        for one in others:
            one.clock, one.waiting = seen, False
            one.events.popleft()
        return True

    def _touch(self, team: _Team, access: Access, shape: Pattern, use: _Use) -> None:
        if (key := (shape, team.number)) not in self._regions:
            self._regions[key] = self._region(team, access, shape)
        if (region := self._regions[key]) is None:
            return
        for rival, element, between_threads in region.rivals:
            if rival is region and between_threads is not None:
                raise self._race(region, region, between_threads, False)
            if (earlier := rival.latest) is None or any(team.clock[at] >= count for at, count in earlier.ends):
                continue
            if not earlier.settled:
                raise self._race(rival, region, element, True)
            if between_threads is not None:
                raise self._race(rival, region, between_threads, False)
        region.latest = use

    def _region(self, team: _Team, access: Access, shape: Pattern) -> _Region | None:
        if len(self._regions) > _MOST_REGIONS * len(self.teams):
            raise Undecided("the accesses to shared memory were followed only in part")
        own = tuple(fact for fact in shape.facts if fact.vars and fact.vars <= self.places.keys())
        if (key := (team.number, own)) not in self._running:
            running = team.threads[self._holds(arith.all_of(*own))[team.threads]]
            self._running[key] = running, {axis: np.unique(at[running]) for axis, at in self.places.items()}
        running, ranges = self._running[key]
        if not running.size:
            return None
        everyone = shape.owned_by(self.axes)
        elements, threads = footprint(everyone, self.axes, self.narrow(everyone, ranges))
        if prod(map(len, ranges.values())) > running.size:
            inside = np.isin(threads, running, kind="table")
            elements, threads = elements[inside], threads[inside]
        if not elements.size:
            return None
        places = [place * (axis in shape.owners) for axis, place in self.places.items()]
        owners, start = np.ravel_multi_index(places, self.extents)[threads], int(elements.min())
        table, elements = np.full((2, elements.max() - start + 1), _NOBODY, np.int32), elements - start
        table[0, elements] = owners
        table[1] = table[0]
        differing = table[0, elements] != owners
        table[1, elements[differing]] = owners[differing]
        region = _Region(access, shape, start, table)
        self._by_buffer[shape.buffer].append(region)
        for other in self._by_buffer[shape.buffer]:
            region.meet(other)
        return region

    def _race(self, earlier: _Region, later: _Region, element: int, in_flight: bool) -> Race:
        writer, other = (earlier, later) if earlier.pattern.writes else (later, earlier)
        pairs = list(itertools.product(*(one.owners[:, element - one.start] for one in (writer, other))))
        pair = next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])
        first, second = ({axis: int(place[n]) for axis, place in self.places.items()} for n in pair)
        return Race(Clash(writer.pattern, other.pattern, element, (first, second)), other.access, in_flight)
