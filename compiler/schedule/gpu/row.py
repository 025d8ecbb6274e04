"""The `row` family: several stages over the same row, such as softmax, with the row held in a team's registers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from compiler.ir import arith, intrinsics
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import INDEX
from compiler.ir.expr import TRUE, Expr, Op, Var
from compiler.ir.index import as_index, bind, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.rewrite import loads, nodes, replace, substitute
from compiler.ir.tensor_cores import WARP
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import accumulation, cost, walk
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.reduce import sharing_cost, vector_widths
from compiler.schedule.gpu.walk import Tiled, Walk, await_inputs, extents, span
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_MOST_HELD = 64  # elements of a row in one thread


@dataclass(frozen=True)
class Row:
    axes: tuple[Var, ...]
    kept: tuple[tuple[Expr, ...], ...]  # for each reduction, the values that it computes and later stages reuse
    instructions: int  # for one element
    setup: int  # and for the whole row
    bytes: int  # moved for one element
    accesses: int


@lru_cache(maxsize=256)
def analyse(kernel: Kernel) -> Row | None:
    spans = [reduction.axes for reduction in kernel.reductions] + [write.axes for write in kernel.writes if write.axes]
    if not kernel.reductions or len(spans) < 2 or len(set(spans)) > 1 or volume(spans[0]) < 2:
        return None
    if not all(reduction.reducer.commutative for reduction in kernel.reductions):
        return None  # lanes take interleaved elements
    axes, kept = spans[0], list[tuple[Expr, ...]]()
    written = [write.value for write in kernel.writes if write.axes]
    for number, reduction in enumerate(kernel.reductions):
        earlier = {value for values in kept for value in values}
        later = [source for after in kernel.reductions[number + 1 :] for source in after.sources] + written
        computed = {node for node in _reached(reduction.sources, earlier, arms=False) if _worth_keeping(node, axes)}
        kept.append(tuple(node for node in _reached(later, computed | earlier) if node in computed - earlier))
    values = [*[source for reduction in kernel.reductions for source in reduction.sources], *written]
    sizes = [load.dtype.bytes for load in loads(*values) if not load.vars.isdisjoint(axes)]
    sizes += [value.dtype.bytes for value in written]
    setup = cost.instructions(*[node for node in nodes(*values) if node.vars.isdisjoint(axes)])
    return Row(axes, tuple(kept), cost.instructions(*values) - setup + len(spans), setup, sum(sizes), len(sizes))


def _reached(roots: Sequence[Expr], stops: set[Expr], arms: bool = True) -> list[Expr]:
    """The nodes met on the way down from `roots` to `stops`, entering a select's arms only if `arms`."""
    met, order = set(roots), nodes(*roots)
    for node in reversed(order):
        if node in met and node not in stops:
            met.update(node.args[:1] if not arms and isinstance(node, Op) and node.op == "select" else node.args)
    return [node for node in order if node in met]


def _worth_keeping(node: Expr, axes: Sequence[Var]) -> bool:
    return node.dtype is not INDEX and not node.vars.isdisjoint(axes) and bool(loads(node))


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    """`lanes` threads to a row, each holding vectors of `vector` elements."""
    if (row := analyse(kernel)) is None or not volume(kernel.axes):
        return
    length = volume(row.axes)
    for threads in cost.block_sizes(target, (32, 64, 128, 256, 512, 1024)):
        for vector in vector_widths(cost.loop_nests(kernel)):
            for lanes in (1 << bits for bits in range(threads.bit_length())):
                held = ceil_div(length, lanes * vector) * vector
                idle = lanes * vector >= 2 * length or (threads > 32 and threads >= 2 * lanes * volume(kernel.axes))
                if held <= _MOST_HELD and held * threads <= 32768 and not idle:
                    yield {"threads": threads, "lanes": lanes, "vector": vector}


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    row, threads, lanes, vector = analyse(kernel), knobs["threads"], knobs["lanes"], knobs["vector"]
    assert row is not None
    held = ceil_div(volume(row.axes), lanes * vector) * vector
    blocks = ceil_div(volume(kernel.axes), threads // lanes)
    private = held * sum(value.dtype.bytes for values in row.kept for value in values)
    too_large = accumulation.shared_bytes(kernel, threads) > target.shared_bytes or private > target.local_bytes // 2
    if blocks > target.max_grid[0] or too_large:
        return cost.IMPOSSIBLE
    sharing, waiting = sharing_cost(target, lanes)
    first = cost.loop_nests(kernel)[0]
    scatter = cost.element_cost(first, row.axes[-1:], vector)[1] / max(sum(a.bytes for a in first.accesses), 1)
    return cost.streaming(
        target,
        kernel.traffic,
        blocks=blocks,
        threads=threads,
        issued=20
        + row.setup
        + held * (row.instructions + 2 * row.accesses / vector)
        + sharing * len(kernel.reductions),
        moved=held * row.bytes * max(scatter, cost.SECTOR / (4 * lanes * vector), 1),
        # A long share of a row is loaded in several batches, and a large block takes longer to start.
        chain=(2 + max(held - 32, 0) / 4 + threads / 256) * cost.LATENCY + waiting * len(kernel.reductions),
        registers=24 + held * max(1, *map(len, row.kept)),
    )


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    threads, lanes = knobs["threads"], knobs["lanes"]
    groups, rows, builder = threads // lanes, volume(kernel.axes), Builder()
    blocks = ceil_div(rows, groups)
    tiles = Walk(kernel.limits, Tiled(extents(kernel.axes, kernel.limits), groups))
    shares = lanes > (WARP if accumulation.shuffles(target) else 1)
    with walk.blocks(builder, target, tiles, threads, shares) as (block, thread):
        team = accumulation.Team(thread, groups, lanes)
        number = block * groups + team.group
        emitter = Emitter(builder, target, kernel, team, knobs["vector"], kernel.limits)
        # Constants take registers, which are spare only if all the blocks run at once even so.
        registers = 32 + emitter.items * knobs["vector"] + emitter.constant_words
        if registers <= 128 and blocks <= target.cores * cost.resident_blocks(target, threads, registers):
            emitter.fetch_constants()
        else:
            emitter.warm_constants(block)
        if not tiles.is_limited:
            await_inputs(builder, target)
        # Teams past the last row repeat it, so that they reach every barrier; they store nothing.
        emitter.run(bind(kernel.axes, arith.minimum(number, rows - 1)), number < rows)
    return Program(kernel, (builder.finish("row"),))


class Emitter:
    """Writes one team's work on its rows. It leaves out the columns past any `limits` that it is given."""

    def __init__(
        self,
        builder: Builder,
        target: Target,
        kernel: Kernel,
        team: accumulation.Team,
        vector: int,
        limits: Mapping[Var, Expr] | None = None,
    ) -> None:
        row = analyse(kernel)
        assert row is not None, "the space of any other kernel is empty"
        self.builder, self.target, self.kernel, self.row, self.team, self.vector = (
            builder,
            target,
            kernel,
            row,
            team,
            vector,
        )
        self.chunks = (span(row.axes, limits or {}) + vector - 1) // vector
        self.items = ceil_div(volume(row.axes) // vector, team.lanes)
        # Such as a scale, a bias or an epsilon: they are the same for every row.
        self.constants = [
            load
            for load in loads(*[write.value for write in kernel.writes])
            if load.buffer.constant and always_safe(load) and load.vars.issubset(row.axes)
        ]
        self.point: dict[Var, Expr] = {}
        self.fetched: dict[Expr, Buffer] = {}
        self.registers: dict[Expr, Buffer] = {}

    @property
    def constant_words(self) -> int:
        return sum(
            self.items * ceil_div(self.vector * load.dtype.bytes, 4) if load.vars else 1 for load in self.constants
        )

    def _at(self, value: Expr, item: Expr, lane: Expr) -> Expr:
        slot = Var("slot", self.items * self.vector, uid=1)
        value = replace(value, {kept: buffer[slot if kept.vars else 0] for kept, buffer in self.registers.items()})
        column = (item * self.team.lanes + self.team.lane) * self.vector + lane
        return substitute(value, {**self.point, **bind(self.row.axes, column), slot: item * self.vector + lane})

    def _inside(self, item: Expr) -> Expr:
        chunk = item * self.team.lanes + self.team.lane
        return (chunk < self.chunks.hi) & (chunk < self.chunks)

    def fetch_constants(self) -> None:
        """Into registers, so that their wait overlaps the row's own, or the kernel before this one."""
        builder = self.builder
        for load in self.constants:
            items, width = (self.items, self.vector) if load.vars else (1, 1)
            self.fetched[load] = builder.allocate("constant", load.dtype, items * width)
            for item in map(as_index, range(items)):
                to, wanted = Region(self.fetched[load], item * width, width), self._inside(item) if load.vars else TRUE
                fetch(builder, self.target, to, partial(self._at, load, item), wanted)

    def warm_constants(self, block: Expr) -> None:
        """The first block asks the shared cache for them, since in a model they come from main memory."""
        builder, threads = self.builder, self.team.thread.hi + 1
        for buffer in dict.fromkeys(load.buffer for load in self.constants):
            line = 128 // buffer.dtype.bytes
            if intrinsics.AWAIT_INPUTS.runs_on(self.target) and buffer.size <= volume(self.row.axes):
                with builder.when(block < 1), builder.loop("line", ceil_div(buffer.size, line * threads)) as item:
                    first = (item * threads + self.team.thread) * line
                    with builder.when(first < buffer.size):
                        builder.intrinsic(intrinsics.PREFETCH, [Region(buffer, first, 1)])

    def run(self, point: Mapping[Var, Expr], wanted: Expr) -> None:
        """One row, which is stored only if `wanted`. All of a block's threads must come here."""
        self.point, self.registers = dict(point), dict(self.fetched)
        for number in range(len(self.kernel.reductions)):
            self._reduce(number)
        with self.builder.when(wanted):
            self._write()

    def _keep(self, values: Sequence[Expr]) -> None:
        builder = self.builder
        with (
            builder.loop("item", self.items, Loop.UNROLL) as item,
            builder.when(self._inside(item)),
            builder.loop("lane", self.vector, Loop.VECTOR) as lane,
        ):
            for value in values:
                buffer = builder.allocate("kept", value.dtype, self.items * self.vector)
                builder.store(buffer, item * self.vector + lane, self._at(value, item, lane))
                self.registers[value] = buffer

    def _reduce(self, number: int) -> None:
        builder, reduction = self.builder, self.kernel.reductions[number]
        self._keep(self.row.kept[number])
        totals = accumulation.start_totals(builder, reduction.reducer)
        with builder.loop("item", self.items, Loop.UNROLL) as item, builder.when(self._inside(item)):
            accumulation.accumulate_vector(
                builder,
                reduction.reducer,
                totals,
                self.vector,
                lambda lane: [self._at(source, item, lane) for source in reduction.sources],
            )
        accumulation.share_totals(builder, self.target, self.team, reduction.reducer, totals)
        self.point |= {result: total[0] for result, total in zip(reduction.results, totals)}

    def _write(self) -> None:
        builder = self.builder
        with (
            builder.loop("item", self.items, Loop.UNROLL) as item,
            builder.when(self._inside(item)),
            builder.loop("lane", self.vector, Loop.VECTOR) as lane,
        ):
            for write in self.kernel.writes:
                if write.axes:
                    builder.store(write.buffer, self._at(write.index, item, lane), self._at(write.value, item, lane))
        with builder.when(self.team.lane < 1):
            for write in self.kernel.writes:
                if not write.axes:
                    emit_write(builder, write, self.point)


FAMILY = Family("row", space, estimate, lower)
