"""The `window_rows` family: a window, and then stages over each pixel's channels, such as a layer norm.

A block's tiles cover all the channels. They pass through shared memory to teams that each take a pixel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

from compiler.graph.windows import feeds_rows
from compiler.ir import arith
from compiler.ir.buffer import Scope
from compiler.ir.builder import Builder
from compiler.ir.chain import Chain
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import bind, flatten, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.rewrite import transform
from compiler.ir.sliding import STILL
from compiler.ir.tensor_cores import WARP
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, row, walk
from compiler.schedule.gpu.accumulation import Team, shared_bytes, shuffles
from compiler.schedule.gpu.reduce import sharing_cost, vector_widths
from compiler.schedule.gpu.window.analysis import Windows, analyse
from compiler.schedule.gpu.window.tile import Tile
from compiler.schedule.gpu.window.tiling import Tiling, tilings
from compiler.schedule.rough import with_rough_maths
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_MOST_ROUNDS, _MOST_HELD = 4, 48  # pixels that a team takes in turn, and channels in each of its threads


@dataclass(frozen=True)
class _Block:
    """`tiles` tiles of every channel, and teams of `lanes` threads."""

    tiling: Tiling
    rows: Kernel
    tiles: int
    lanes: int

    @property
    def active(self) -> int:
        """The threads that have a tile."""
        return self.tiles * self.tiling.counts[-1]

    @property
    def threads(self) -> int:
        return self.active + -self.active % WARP

    @property
    def count(self) -> int:
        return ceil_div(prod(self.tiling.counts), self.active)

    @property
    def pixels(self) -> int:
        return self.tiles * self.tiling.pixels

    @property
    def channels(self) -> int:
        return self.tiling.windows.kernel.axes[-1].extent

    @property
    def rounds(self) -> int:
        return ceil_div(self.pixels, self.threads // self.lanes)

    @property
    def vector(self) -> int:
        """The widest of those that leave the fewest lanes idle."""
        return min(_widths(self.rows), key=lambda width: ceil_div(self.channels, self.lanes * width) * width)

    @property
    def held(self) -> int:
        return ceil_div(self.channels, self.lanes * self.vector) * self.vector


@lru_cache(maxsize=256)
def _widths(kernel: Kernel) -> list[int]:
    return vector_widths(cost.loop_nests(kernel))[::-1][:2]


@lru_cache(maxsize=256)
def _windows(chain: Chain) -> Windows | None:
    windows = analyse(chain.parts[0]) if feeds_rows(chain) and row.analyse(chain.parts[1]) else None
    return windows if windows is not None and windows.channel is not None else None


def _space(chain: Chain, target: Target) -> Iterator[Knobs]:
    if (windows := _windows(chain)) is None:
        return
    for tiling, tiles in product(tilings(windows, target), (1, 2, 4, 8)):
        blocks = [_Block(tiling, chain.parts[1], tiles, 1 << bits) for bits in range(WARP.bit_length())]
        threads = blocks[0].threads
        if threads <= min(cost.most_threads(target), 256 if tiles > 1 else 1024) and (threads >= 64 or tiles == 8):
            fitting = [block for block in blocks if block.held <= _MOST_HELD and block.rounds <= _MOST_ROUNDS]
            for block in sorted(fitting, key=lambda block: block.rounds * (block.held + 12))[:3]:
                yield {**tiling.knobs, "tiles": tiles, "lanes": block.lanes}


def _block(chain: Chain, knobs: Knobs) -> _Block:
    windows = _windows(chain)
    assert windows is not None, "the space of any other chain is empty"
    return _Block(Tiling.of(windows, knobs), chain.parts[1], knobs["tiles"], knobs["lanes"])


def _estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    block = _block(chain, knobs)
    passing = block.pixels * block.channels * chain.inner[0].dtype.bytes
    if passing + block.rounds * shared_bytes(block.rows, block.threads) > target.shared_bytes:
        return cost.IMPOSSIBLE
    stages, (sharing, waiting) = row.analyse(block.rows), sharing_cost(target, block.lanes)
    assert stages is not None
    issued = (
        block.pixels
        * block.lanes
        / block.threads
        * (40 + stages.setup + block.held * stages.instructions + sharing * len(block.rows.reductions))
    )
    waiting *= block.rounds * len(block.rows.reductions)
    return block.tiling.estimate(target, chain.traffic, block.count, block.threads, issued, waiting)


def _lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    shape, builder = _block(chain, knobs), Builder()
    tiling, channels, (inner,) = shape.tiling, shape.channels, chain.inner
    passed = builder.allocate("passed", inner.dtype, shape.pixels * channels, Scope.SHARED)
    pixel, (channel,) = Var("pixel", shape.pixels, uid=1), shape.rows.reductions[0].axes

    def from_shared(node: Expr) -> Expr:
        return passed[pixel * channels + channel] if isinstance(node, Load) and node.buffer == inner else node

    rows = with_rough_maths(shape.rows, target).changed(lambda value: transform(value, from_shared))
    with walk.blocks(builder, target, tiling.walk(shape.active), shape.threads, shares=True) as (block, thread):
        team = Team(thread, shape.threads // shape.lanes, shape.lanes)
        emitter = row.Emitter(builder, target, rows, team, shape.vector)
        emitter.warm_constants(block)
        # Threads with no tile repeat the last, so that they all wait for the launch before; they store nothing.
        number = block * shape.active + thread
        tile = Tile(builder, target, tiling, arith.minimum(number, prod(tiling.counts) - 1))
        tile.reduce()
        with builder.when((thread < shape.active) & (number < prod(tiling.counts))):
            first = thread // tiling.counts[-1] * tiling.pixels
            tile.write(lambda own, at: passed[(first + own) * channels + at])
        # Shuffles need only their own warp, so one that has no pixel can rest.
        first_group = thread // WARP * (WARP // shape.lanes) if shuffles(target) else ZERO
        with builder.when(first_group < shape.pixels):
            emitter.fetch_constants()
        builder.barrier()
        for turn in range(shape.rounds):
            slot = turn * team.groups + team.group
            at, inside = _pixel(tiling, block * shape.pixels + slot)
            place = bind(rows.axes, arith.minimum(at, volume(rows.axes) - 1))
            with builder.when(first_group + turn * team.groups < shape.pixels):
                emitter.run({**place, pixel: arith.minimum(slot, shape.pixels - 1)}, inside & (slot < shape.pixels))
    resident = tiling.resident(target, shape.count, shape.threads)
    return Program(chain, (builder.finish("window_rows", min_blocks=resident),))


def _pixel(tiling: Tiling, number: Expr) -> tuple[Expr, Expr]:
    """Which row a pixel is, when they are numbered tile by tile; and whether there is such a row."""
    axes = tiling.windows.kernel.axes[:-1]
    *digits, i, j = unflatten(number, [*tiling.counts[:-1], *[side.size for side in tiling.sides]])
    place = {STILL.axis: ZERO, **dict(zip(axes, digits))}
    place |= {side.slide.axis: side.output(place[side.slide.axis], n) for side, n in zip(tiling.sides, (i, j))}
    inside = arith.all_of(*[place[axis] < axis.extent for axis in axes])
    return flatten([place[axis] for axis in axes], [axis.extent for axis in axes]), inside


FAMILY = Family("window_rows", _space, _estimate, _lower, takes=Chain)
