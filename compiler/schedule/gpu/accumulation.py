"""Reductions as loop IR: within a thread, across the threads of a block, and across blocks through a workspace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.expr import ZERO, Expr, Reducer, Var
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel, Reduction, Write
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import combine, substitute
from compiler.ir.tensor_cores import WARP
from compiler.targets import Target


def start_totals(builder: Builder, reducer: Reducer, count: int = 1) -> list[Buffer]:
    """Registers for `count` independent reductions, holding the identity."""
    totals = [builder.allocate("total", identity.dtype, count) for identity in reducer.identity]
    with builder.loop("lane", count, Loop.UNROLL) as lane:
        for total, identity in zip(totals, reducer.identity):
            builder.store(total, lane, identity)
    return totals


def accumulate(builder: Builder, reducer: Reducer, totals: Sequence[Buffer], at: Expr, values: Sequence[Expr]) -> None:
    builder.assign(totals, at, combine(reducer, [total[at] for total in totals], values))


def accumulate_vector(
    builder: Builder, reducer: Reducer, totals: Sequence[Buffer], width: int, values: Callable[[Expr], Sequence[Expr]]
) -> None:
    """Combine `width` neighbours into one total, in order. They are computed first, so that loads can be wide."""
    held = [builder.allocate("term", total.dtype, width) for total in totals]
    with builder.loop("lane", width, Loop.VECTOR) as lane:
        for buffer, value in zip(held, values(lane)):
            builder.store(buffer, lane, value)
    with builder.loop("lane", width, Loop.UNROLL) as lane:
        accumulate(builder, reducer, totals, ZERO, [buffer[lane] for buffer in held])


@dataclass(frozen=True)
class Team:
    """A block as `groups` teams of `lanes` threads, both powers of two. A team shares one output's reductions.

    Its members are neighbours, unless `across`: then neighbouring threads serve neighbouring outputs.
    """

    thread: Expr
    groups: int
    lanes: int
    across: bool = False

    @property
    def lane(self) -> Expr:
        return self.thread // self.groups if self.across else self.thread % self.lanes

    @property
    def group(self) -> Expr:
        return self.thread % self.groups if self.across else self.thread // self.lanes


def shuffles(target: Target) -> bool:
    return target.warp_size == WARP and intrinsics.SHUFFLE_XOR.runs_on(target)


def share_totals(builder: Builder, target: Target, team: Team, reducer: Reducer, totals: Sequence[Buffer]) -> None:
    """Leave every member with its team's totals combined in the order of the lanes. All threads must come here."""
    if shuffles(target) and not team.across and team.groups * team.lanes >= WARP:
        _shuffle(builder, team, reducer, totals)
        if team.lanes > WARP:
            _exchange(builder, team, reducer, totals, every=WARP, count=team.lanes // WARP)
    elif team.lanes > 16:
        run = 1 << team.lanes.bit_length() // 2
        _exchange(builder, team, reducer, totals, every=1, count=run)
        _exchange(builder, team, reducer, totals, every=run, count=team.lanes // run)
    elif team.lanes > 1:
        _exchange(builder, team, reducer, totals, every=1, count=team.lanes)


def _shuffle(builder: Builder, team: Team, reducer: Reducer, totals: Sequence[Buffer]) -> None:
    others = [builder.allocate("other", total.dtype, 1) for total in totals]
    for bit in range(min(team.lanes, WARP).bit_length() - 1):
        for other, total in zip(others, totals):
            builder.intrinsic(intrinsics.SHUFFLE_XOR, [Region(other, ZERO, 1), Region(total, ZERO, 1)], [1 << bit])
        left: list[Expr] = [total[0] for total in totals]
        right: list[Expr] = [other[0] for other in others]
        if not (reducer.commutative and len(totals) == 1):
            first = team.lane // (1 << bit) % 2 < 1
            left, right = ([arith.select(first, a, b) for a, b in zip(x, y)] for x, y in ((left, right), (right, left)))
        builder.assign(totals, 0, combine(reducer, left, right))


def _exchange(builder: Builder, team: Team, reducer: Reducer, totals: Sequence[Buffer], every: int, count: int) -> None:
    """One lane in `every` posts its total; then each lane combines the run of `count` posts that its own lies in."""
    posts = team.lanes // every
    boards = [builder.allocate("posted", total.dtype, team.groups * posts, Scope.SHARED) for total in totals]

    def place(post: Expr) -> Expr:
        return post * team.groups + team.group

    with builder.when(team.lane % every < 1):
        for board, total in zip(boards, totals):
            builder.store(board, place(team.lane // every), total[0])
    builder.barrier()
    first = team.lane // (every * count) * count
    for board, total in zip(boards, totals):
        builder.store(total, 0, board[place(first)])
    with builder.loop("post", count - 1, Loop.UNROLL) as post:
        accumulate(builder, reducer, totals, ZERO, [board[place(first + post + 1)] for board in boards])


def shared_bytes(kernel: Kernel, threads: int) -> int:
    """An upper bound on what `share_totals` takes for all of a kernel's reductions."""
    return sum(result.dtype.bytes * threads * 5 // 4 + 128 for r in kernel.reductions for result in r.results)


@dataclass(frozen=True)
class Split:
    """A kernel's one reduction, cut in parts: blocks store their totals with `writes`, and `finish` does the rest."""

    part: Var
    writes: tuple[Write, ...]
    finish: Kernel

    @property
    def workspaces(self) -> tuple[Buffer, ...]:
        return tuple(write.buffer for write in self.writes)

    def writes_of(self, part: Expr) -> tuple[Write, ...]:
        values: Mapping[Var, Expr] = {self.part: part}
        return tuple(replace(write, index=substitute(write.index, values)) for write in self.writes)


def split_reduction(kernel: Kernel, parts: int) -> Split:
    (reduction,) = kernel.reductions
    part = Var("part", parts, uid=1)
    axes = (part, *kernel.axes)
    index = flatten(axes, [axis.extent for axis in axes])
    writes = tuple(
        Write(Buffer(f"partial{n}", result.dtype, volume(axes)), index, result)
        for n, result in enumerate(reduction.results)
    )
    rest = Reduction(reduction.reducer, (part,), tuple(write.buffer[index] for write in writes), reduction.results)
    inputs = (*kernel.inputs, *[write.buffer for write in writes])
    return Split(part, writes, replace(kernel, inputs=inputs, reductions=(rest,)))
