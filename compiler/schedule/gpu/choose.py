"""The `choose` family. A plain sort merges sorted lists, `fan` at a time, and keeps only the head of each.

Where items rule each other out, a block takes a row: in each turn its threads agree on the best item that is left, and
each then strikes out those of its own that conflict with it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

from compiler.ir import arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.choice import NONE
from compiler.ir.dtype import BOOL, INDEX, INT32, INT64
from compiler.ir.expr import ZERO, Expr
from compiler.ir.index import bind, flatten, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import substitute
from compiler.schedule.choice import NAME, Entry, Row, Selection, describe, is_better, up_to
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost
from compiler.schedule.gpu import map as mapping
from compiler.schedule.gpu.accumulation import Team, accumulate, share_totals, start_totals
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


@dataclass(frozen=True)
class _Lists:
    """A row as sorted lists, each of the best `held` among `span` neighbouring items."""

    count: int
    span: int
    held: int

    def size(self, which: Expr, length: Expr) -> Expr:
        return arith.clamp(length - which * self.span, 0, self.held)


def _stages(found: Selection, fan: int) -> list[_Lists]:
    """From single items to one list."""
    stages = [_Lists(found.capacity, 1, 1)]
    while (last := stages[-1]).count > 1 or not stages[1:]:
        span = last.span * min(fan, last.count)
        stages.append(_Lists(ceil_div(last.count, fan), span, min(span, found.room)))
    return stages


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (found := describe(kernel)) is None:
        return
    if found.only_sorts:
        for fan in sorted({max(min(fan, found.capacity), 2) for fan in (2, 4, 8, 16, 32)}):
            yield from ({"threads": threads, "fan": fan} for threads in cost.block_sizes(target, (128, 256)))
    else:
        yield from ({"threads": threads} for threads in cost.block_sizes(target, (32, 64, 128, 256, 512, 1024)))


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    found, threads = describe(kernel), knobs["threads"]
    assert found is not None
    rows, seconds = volume(found.rows), cost.LAUNCH + cost.LATENCY
    if not found.only_sorts:
        slots = ceil_div(found.capacity, threads)
        issued, chain = 60 + threads / 4 + 20 * slots, 2 * cost.BARRIER + cost.LATENCY * (1 + slots / 2)
        turns = {"issued": found.room * issued, "moved": 0.0, "chain": found.room * chain}
        main = cost.streaming(target, kernel.traffic, blocks=rows, threads=threads, registers=64, **turns)
        return replace(main, seconds=main.seconds + seconds)
    stages = _stages(found, knobs["fan"])
    for before, after in pairwise(stages):
        entries, steps = rows * before.count * before.held, before.held.bit_length()
        probes = steps * after.span // before.span
        seconds += cost.streaming(
            target,
            16 * entries,
            blocks=ceil_div(entries, threads),
            threads=threads,
            issued=30 + 12 * probes,
            moved=4 * probes,
            chain=cost.LAUNCH + cost.LATENCY * (steps + 1),
        ).seconds
    return Estimate(seconds, {"launches": len(stages), "threads": threads})


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    found = describe(kernel)
    assert found is not None
    return (_sorting if found.only_sorts else _striking)(found, target, knobs)


def _finish(found: Selection, target: Target, count: Expr, position: Expr, sources: Sequence[Buffer]) -> Launch:
    """Writes `position` at the ranks below `count`. Both are in the kernel's axes."""
    rank = _rank(found)
    result = {found.result: arith.select((rank >= 0) & (rank < up_to(count, found.room)), position, NONE)}
    writes = tuple(replace(write, value=substitute(write.value, result)) for write in found.kernel.writes)
    kernel = replace(found.kernel, inputs=(*found.kernel.inputs, *sources), reductions=(), writes=writes)
    return mapping.launch("finish", [kernel], target, mapping.best_knobs(kernel, target))


def _rank(found: Selection) -> Expr:
    return arith.cast(found.terms.rank, INDEX)


def _row_number(found: Selection) -> Expr:
    return flatten(found.rows, [axis.extent for axis in found.rows])


@contextmanager
def _blocks(b: Builder, target: Target, count: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """Yields a number below `count`, and the thread. Past the grid's limit, a block takes several numbers."""
    rounds = ceil_div(count, target.max_grid[0])
    with (
        b.loop("block", ceil_div(count, rounds), Loop.BLOCK_X) as block,
        b.loop("thread", threads, Loop.THREAD_X) as thread,
        b.loop("round", rounds) as step,
        b.when(block * rounds + step < count),
    ):
        yield block * rounds + step, thread


def _sorting(found: Selection, target: Target, knobs: Knobs) -> Program:
    stages, rows = _stages(found, knobs["fan"]), volume(found.rows)
    # The stages write to two sets of workspaces in turn.
    sizes = [rows * max(lists.count * lists.held for lists in stages[first::2]) for first in (1, 2) if stages[first:]]
    sets = [[Buffer(f"lists{n}_{w}", INT64, size) for w in range(len(found.nothing))] for n, size in enumerate(sizes)]
    launches, source = [], list[Buffer]()
    for number, (before, after) in enumerate(pairwise(stages)):
        b, threads, shape = Builder(), knobs["threads"], (rows, before.count, before.held)
        total = rows * before.count * before.held
        with _blocks(b, target, ceil_div(total, threads), threads) as (block, thread):
            flat = block * threads + thread
            with b.when(flat < total):
                _merge(b, found, unflatten(flat, shape), before, after, source, sets[number % 2])
        launches.append(b.finish(f"merge{number}"))
        source = sets[number % 2]
    place = _row_number(found) * stages[-1].held + _rank(found)
    count, position = found.wanted({}, found.length({})), found.position([words[place] for words in source])
    workspaces = tuple(buffer for words in sets for buffer in words)
    return Program(found.kernel, (*launches, _finish(found, target, count, position, source[-1:])), workspaces)


def _merge(
    b: Builder,
    found: Selection,
    at: Sequence[Expr],
    before: _Lists,
    after: _Lists,
    source: Sequence[Buffer],
    result: Sequence[Buffer],
) -> None:
    """One entry finds its place: the number of better ones in its group of lists. No two find the same."""
    (number, own, place), fan = at, after.span // before.span
    row, group = bind(found.rows, number), own // fan
    length = up_to(b.let("length", found.length(row)), found.capacity)

    def entry(which: Expr, place: Expr) -> Entry:
        if not source:
            return found.entry(row, which)
        return [words[(number * before.count + which) * before.held + place] for words in source]

    with b.when(place < before.size(own, length)):
        mine = [b.let("mine", word) for word in entry(own, place)]
        ahead = b.allocate("ahead", INT32, fan)
        with b.loop("list", fan, Loop.UNROLL) as other:
            b.store(ahead, other, 0)
        # Binary searches of all the lists side by side, so that their loads overlap.
        steps = before.held.bit_length()
        with b.loop("step", steps) as step, b.loop("list", fan, Loop.UNROLL) as other:
            which = group * fan + other
            probe = b.let("probe", ahead[other] + arith.apply("shr", 1 << steps - 1, arith.cast(step, INT32)))
            theirs = entry(arith.minimum(which, before.count - 1), up_to(probe - 1, before.held - 1))
            inside = probe <= arith.cast(before.size(which, length), INT32)
            b.store(ahead, other, arith.select(inside & is_better(theirs, mine), probe, ahead[other]))
        rank = up_to(b.let("rank", sum((ahead[n] for n in range(1, fan)), start=ahead[0] + 0)), after.held)
        with b.when(rank < after.held):
            for words, word in zip(result, mine):
                b.store(words, (number * after.count + group) * after.held + rank, word)


class _Rivals:
    """A thread's share of a row's items, of which `best` holds the best that is still alive."""

    def __init__(self, b: Builder, found: Selection, row: Row, length: Expr, team: Team, alive: Buffer, first: Expr):
        self.b, self.found, self.row, self.team, self.alive, self.first = b, found, row, team, alive, first
        self.length, self.best = up_to(length, found.capacity), start_totals(b, found.best)

    @contextmanager
    def _each(self) -> Iterator[Expr]:
        b, threads = self.b, self.team.lanes
        used = (self.length + threads - 1) // threads
        with b.loop("slot", ceil_div(self.found.capacity, threads), stop=used) as slot:
            item = slot * threads + self.team.thread
            with b.when(item < self.length):
                yield item

    def enter(self) -> None:
        with self._each() as item:
            entry = [self.b.let("entry", word) for word in self.found.entry(self.row, item)]
            self.b.store(self.alive, self.first + item, is_better(entry, self.found.nothing))
            accumulate(self.b, self.found.best, self.best, ZERO, entry)

    def strike(self, winner: Expr) -> None:
        b, found = self.b, self.found
        with b.when(is_better([words[0] for words in self.best], found.nothing)):
            features = [b.let("chosen", feature) for feature in found.features(self.row, winner)]
            b.assign(self.best, 0, found.nothing)
            with self._each() as item, b.when(self.alive[self.first + item]):
                lost = arith.equal(item, winner) | found.conflict(features, found.features(self.row, item))
                with b.either(lost) as sides:
                    for is_lost in sides:
                        if is_lost:
                            b.store(self.alive, self.first + item, False)
                        else:
                            accumulate(b, found.best, self.best, ZERO, found.entry(self.row, item))


def _striking(found: Selection, target: Target, knobs: Knobs) -> Program:
    b, rows, threads = Builder(), volume(found.rows), knobs["threads"]
    pitch = ceil_div(found.capacity, threads) * threads
    alive, chosen = Buffer("alive", BOOL, rows * pitch), Buffer("chosen", INT32, rows * found.room)
    counts = Buffer("counts", INT32, rows)
    with _blocks(b, target, rows, threads) as (number, thread):
        row, team = bind(found.rows, number), Team(thread, 1, threads)
        length = b.let("length", found.length(row))
        wanted = up_to(b.let("wanted", found.wanted(row, length)), found.room)
        rivals = _Rivals(b, found, row, length, team, alive, number * pitch)
        rivals.enter()
        announced, count = b.allocate("announced", INT32, 1, Scope.SHARED), b.allocate("count", INT32, 1)
        b.store(count, 0, 0)
        # After a turn that finds nothing, the count lags and the others do nothing.
        with b.loop("turn", found.room, stop=wanted) as turn, b.when(arith.equal(count[0], arith.cast(turn, INT32))):
            totals = [b.allocate("top", INT64, 1) for _ in found.nothing]
            b.assign(totals, 0, [words[0] for words in rivals.best])
            share_totals(b, target, team, found.best, totals)
            with b.when(thread < 1):
                top = [words[0] for words in totals]
                position = b.let("position", arith.select(is_better(top, found.nothing), found.position(top), NONE))
                b.store(announced, 0, position)
                b.store(chosen, number * found.room + turn, position)
            b.barrier()
            winner = b.let("winner", announced[0])
            with b.when(winner >= 0):
                b.store(count, 0, count[0] + 1)
                rivals.strike(up_to(winner, found.capacity - 1))
            b.barrier()  # Last in the turn: PoCL sends all threads the first one's way at a branch that follows it.
        with b.when(thread < 1):
            b.store(counts, number, count[0])
    own = _row_number(found)
    finish = _finish(found, target, counts[own], chosen[own * found.room + _rank(found)], (chosen, counts))
    return Program(found.kernel, (b.finish(NAME), finish), (alive, chosen, counts))


FAMILY = Family(NAME, space, estimate, lower)
