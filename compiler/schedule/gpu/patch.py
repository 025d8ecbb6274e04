"""The `patch` family: convolutions of few channels on tensor cores, such as a network's first.

Their windows are too ragged to copy as a matrix. A block keeps the patch of the image under its outputs in shared
memory, with each pixel's channels in fours. A thread's share of an instruction's operand is one four, or two of bytes.
The filters are the other operand, packed so that a thread's sums are neighbouring channels.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise, product
from math import gcd, prod

from compiler.ir import arith, intrinsics, rewrite
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import as_index, bind, flatten, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.rewrite import is_constant, loads, substitute
from compiler.ir.sliding import STILL, Slide, slides
from compiler.ir.tensor_cores import WARP, MatrixInstruction, find_instruction
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, walk
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.contract.matrix import Problem, analyse
from compiler.schedule.gpu.contract.multiply import multiply_piece
from compiler.schedule.gpu.contract.repacking import with_copies
from compiler.schedule.gpu.contract.tiling import fragment_depth
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.walk import Extent, Tiled, Walk, extents
from compiler.schedule.stages import ceil_div, emit_write, packing
from compiler.targets import Target

_QUAD = 4  # channels
_MOST_QUADS = 128  # in a window; they are all unrolled
_BATCH = 16  # quads that a thread fetches before it waits for any


@dataclass(frozen=True, eq=False)
class _Convolution:
    problem: Problem
    instruction: MatrixInstruction
    down: Slide
    across: Slide
    channels: tuple[Var, ...]

    @property
    def quads(self) -> int:
        return ceil_div(volume(self.channels), _QUAD)

    @property
    def window(self) -> list[int]:
        return [self.quads, self.down.tap.extent, self.across.tap.extent]

    @property
    def quad_bytes(self) -> int:
        return _QUAD * self.instruction.right.bytes

    @property
    def share(self) -> int:
        """The quads in a thread's two registers."""
        return 8 // self.quad_bytes

    @property
    def steps(self) -> int:
        return ceil_div(prod(self.window), 4 * self.share)

    @property
    def images(self) -> list[Var]:
        return [
            axis for axis in self.problem.contraction.m if axis is not self.down.axis and axis is not self.across.axis
        ]


@lru_cache(maxsize=256)
def _analyse(kernel: Kernel, target: Target) -> _Convolution | None:
    problem = analyse(kernel)
    if (
        problem is not None and problem.contraction.a.constant
    ):  # the output has its channels first, and is stored piecemeal
        swapped = problem.contraction.swapped()
        problem = replace(problem, contraction=swapped, a=problem.b, b=problem.a, sizes=swapped.sizes, out_scatter=8)
    if problem is None or problem.contraction.batch or problem.contraction.a.constant:
        return None
    if not is_constant(problem.b.stored, problem.b.mask):
        return None
    a, m = problem.a, problem.contraction.m
    instruction = find_instruction("mma", problem.b.stored.dtype, problem.contraction.dtype, target, a.stored.dtype)
    if instruction is None or instruction.operand.bits > 16:
        return None
    if a.along_k and a.vector * a.stored.dtype.bytes == 16 and a.k[-1].extent > 16:
        return None
    found = [s for s in slides([a.stored, a.mask], m[-2:], a.k) if s.dilation == 1 and s.stride <= s.tap.extent]
    if len(found) == len(a.k) > 1 and not found[0].overlaps:  # images and channels, which only look like a window
        found = found[1:]
    if not found or found[-1].axis is not m[-1]:
        return None
    channels = tuple(axis for axis in a.k if all(axis is not slide.tap for slide in found))
    convolution = _Convolution(problem, instruction, found[0] if found[1:] else STILL, found[-1], channels)
    return convolution if prod(convolution.window) <= _MOST_QUADS else None


@dataclass(frozen=True)
class _Shape:
    """Each of a block's `warps` sums `pixels` outputs for `filters` channels. The block is `columns` outputs wide."""

    convolution: _Convolution
    warps: int
    pixels: int
    filters: int
    columns: int

    @property
    def rows(self) -> int:
        return self.warps * self.pixels // self.columns

    @property
    def patch(self) -> list[int]:
        sides = (self.convolution.down, self.rows), (self.convolution.across, self.columns)
        return [self.convolution.quads, *[(size - 1) * slide.stride + slide.tap.extent for slide, size in sides]]

    @property
    def shared_bytes(self) -> int:
        return self.convolution.quad_bytes * prod(self.patch)

    @property
    def sweep(self) -> tuple[int, int, int]:
        """The columns and lines of the patch that the block fetches at once, and how often it moves down."""
        (quads, height, width), threads = self.patch, self.warps * WARP
        wide = ceil_div(width, ceil_div(width, threads))
        return wide, threads // wide, ceil_div(quads * height, threads // wide)

    @property
    def grid(self) -> list[int]:
        found = self.convolution
        sides = found.down.axis.extent, found.across.axis.extent, found.problem.sizes[2]
        return [volume(found.images), *map(ceil_div, sides, (self.rows, self.columns, self.filters))]

    @property
    def walk(self) -> Walk:
        found, limits = self.convolution, self.convolution.problem.contraction.kernel.limits
        groups = (found.images, 1), ([found.down.axis], self.rows), ([found.across.axis], self.columns)
        nests = [Tiled(extents(axes, limits), size) for axes, size in groups]
        return Walk(limits, *nests, Tiled([Extent.whole(self.grid[-1])]))

    @property
    def run(self) -> int:
        """How many neighbouring channels a thread holds."""
        return gcd(self.filters // 8, 8)

    @property
    def registers(self) -> int:
        return cost.allotted(self.pixels * self.filters // WARP + 56)

    def filter(self, group: Expr, number: Expr) -> Expr:
        """Which of the block's channels is the `number`th of those that a `group` of four lanes holds."""
        return (number // self.run * 8 + group) * self.run + number % self.run


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (found := _analyse(kernel, target)) is None:
        return
    count, width = found.problem.sizes[2], found.across.axis.extent
    widths = [size for size in (16, 32, 48, 64, 96, 128) if size <= count + 15 and -count % size <= max(count / 4, 15)]
    for warps, pixels, filters in product((2, 4, 8), (16, 32, 64), widths[-3:]):
        if pixels * filters <= 4096 and warps * WARP <= cost.most_threads(target):
            area = warps * pixels
            for columns in (
                [area] if found.down is STILL else [n for n in (8, 16, 32, 64) if n <= min(area, max(2 * width, 8))]
            ):
                yield {"warps": warps, "pixels": pixels, "filters": filters, "columns": columns}


def _resident(shape: _Shape, target: Target) -> int:
    fitting = cost.resident_blocks(target, shape.warps * WARP, shape.registers, shape.shared_bytes)
    return min(fitting, ceil_div(prod(shape.grid), target.cores))


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    found = _analyse(kernel, target)
    assert found is not None
    shape = _Shape(found, **knobs)
    threads, blocks = shape.warps * WARP, prod(shape.grid)
    if shape.shared_bytes > target.shared_bytes or blocks > target.max_grid[0]:
        return cost.IMPOSSIBLE
    wide, _, passes = shape.sweep
    items, sums = passes * ceil_div(shape.patch[-1], wide), shape.pixels * shape.filters // WARP
    multiplying = found.steps * 16 * found.share * sums / found.instruction.speedup_on(target)
    fetching = items * (24 + _QUAD * found.problem.a.prologue)
    issued = 60 + fetching + sums * 0.7 * found.problem.epilogue + 12 * found.steps * found.share
    return cost.streaming(
        target,
        kernel.traffic,
        blocks=blocks,
        threads=threads,
        issued=max(issued, multiplying) + 0.3 * min(issued, multiplying),
        moved=items * 16 * found.problem.a.scatter
        + found.steps * (shape.pixels + shape.filters)
        + 2 * sums * found.problem.out_scatter,
        chain=cost.LATENCY * (2 + ceil_div(items, _BATCH)),
        registers=shape.registers,
    )


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    found, builder = _analyse(kernel, target), Builder()
    assert found is not None
    shape = _Shape(found, **knobs)
    filters = _packed_filters(shape)
    with walk.blocks(builder, target, shape.walk, shape.warps * WARP, shares=True) as (block, thread):
        writer = _Block(builder, target, shape, block, thread)
        writer.warm(filters.outputs[0])
        writer.fill()
        builder.barrier()
        writer.multiply(filters.outputs[0])
        writer.write()
    launch = builder.finish("patch", min_blocks=_resident(shape, target))
    return with_copies(Program(kernel, (launch,)), [filters], target)


def _packed_filters(shape: _Shape) -> Kernel:
    """For each block of filters, step, fragment and lane: the four registers of the instruction's left operand.

    Filters that other sizes' kernels read too are stored once, as they are, so a launch packs them in each run.
    """
    found, b = shape.convolution, shape.convolution.problem.b
    counts = (shape.grid[-1], found.steps, shape.filters // 16, 8, 4, 2, 2, 2 * found.share)
    block, step, fragment, group, member, deeper, lower, lane = axes = [Var(f"p{n}", e) for n, e in enumerate(counts)]
    own, within = unflatten(deeper * lane.extent + lane, [found.share, _QUAD])
    quad, y, x = unflatten((step * found.share + own) * 4 + member, found.window)
    channel, number = quad * _QUAD + within, block * shape.filters + shape.filter(group, fragment * 2 + lower)
    point = {found.down.tap: y, found.across.tap: x, **bind(found.channels, channel), **bind(b.rows, number)}
    inside = (channel < volume(found.channels)) & (number < volume(b.rows)) & substitute(b.mask, point)
    return packing("filters", axes, arith.select(inside, substitute(b.stored, point), 0), b.constant)


class _Block:
    def __init__(self, builder: Builder, target: Target, shape: _Shape, block: Expr, thread: Expr) -> None:
        self.builder, self.target, self.shape, self.found, self.thread = (
            builder,
            target,
            shape,
            shape.convolution,
            thread,
        )
        found = self.found
        image, down, across, self.part = unflatten(block, shape.grid)
        self.corner = {
            **bind(found.images, image),
            found.down.axis: down * shape.rows,
            found.across.axis: across * shape.columns,
        }
        self.warp, self.group, self.member = unflatten(thread, [shape.warps, 8, 4])
        self.patch = builder.allocate("patch", found.instruction.right, _QUAD * prod(shape.patch), Scope.SHARED)
        self.sums = builder.allocate("sums", found.instruction.accumulator, shape.pixels * shape.filters // WARP)

    def warm(self, filters: Buffer) -> None:
        """The first blocks ask the shared cache for their filters, while the kernel before this one still runs."""
        builder, threads, lines = self.builder, self.thread.hi + 1, self.found.steps * self.shape.filters // 4
        length = 128 // filters.dtype.bytes
        if intrinsics.AWAIT_INPUTS.runs_on(self.target):
            with (
                builder.when(arith.all_of(*[at < 1 for at in self.corner.values()])),
                builder.loop("line", ceil_div(lines, threads)) as item,
            ):
                line = item * threads + self.thread
                with builder.when(line < lines):
                    builder.intrinsic(intrinsics.PREFETCH, [Region(filters, (self.part * lines + line) * length, 1)])
            builder.intrinsic(intrinsics.AWAIT_INPUTS)

    def fill(self) -> None:
        """A thread keeps to one column, so that its addresses differ by constants."""
        builder, (quads, height, width) = self.builder, self.shape.patch
        wide, tall, passes = self.shape.sweep
        batches = ceil_div(passes, _BATCH)
        items = ceil_div(passes, batches)
        held = builder.allocate("fetched", self.patch.dtype, items * _QUAD)
        with builder.loop("part", ceil_div(width, wide)) as part, builder.loop("batch", batches) as batch:
            x = part * wide + self.thread % wide
            lines = [(batch * items + item) * tall + self.thread // wide for item in range(items)]
            with builder.when((self.thread < wide * tall) & (x < width)):
                for item, line in enumerate(lines):
                    self._fetch_quad(Region(held, as_index(item * _QUAD), _QUAD), line, x)
                for item, line in enumerate(lines):
                    with builder.when(line < quads * height), builder.loop("lane", _QUAD, Loop.VECTOR) as lane:
                        builder.store(self.patch, (line * width + x) * _QUAD + lane, held[item * _QUAD + lane])

    def _fetch_quad(self, to: Region, line: Expr, x: Expr) -> None:
        found, a = self.found, self.found.problem.a
        quad, y = (ZERO, line) if found.quads == 1 else unflatten(line, self.shape.patch[:2])
        # A pixel of the patch is a tap of the block's first output, which may be beyond that one's window.
        place = self.corner | {found.down.tap: y, found.across.tap: x}
        reached = [substitute(s.position, place) <= s.position.hi for s in (found.down, found.across)]
        for number in range(_QUAD):
            channel = quad * _QUAD + number
            point = place | dict(bind(found.channels, channel))
            wanted = arith.all_of(channel < volume(found.channels), *reached, substitute(a.mask, point))
            one = Region(to.buffer, to.offset + number, 1)
            fetch(self.builder, self.target, one, partial(_at, a.stored, point), wanted)

    def multiply(self, filters: Buffer) -> None:
        builder, shape, found, instruction = self.builder, self.shape, self.found, self.found.instruction
        fragments, unit = shape.filters // 16, 16 // filters.dtype.bytes
        left = builder.allocate("filters_part", DType.UINT32, 4 * fragments)
        right = builder.allocate("pixels_part", DType.UINT32, 2)
        with builder.loop("at", self.sums.size, Loop.UNROLL) as at:
            builder.store(self.sums, at, 0)
        for step in range(found.steps):
            with builder.loop("i", fragments, Loop.UNROLL) as i:
                start = ((self.part * found.steps + step) * fragments + i) * WARP + self.thread % WARP
                builder.intrinsic(intrinsics.COPY, [Region(left, i * 4, 4), Region(filters, start * unit, unit)])
            with builder.loop("j", shape.pixels // 8, Loop.UNROLL) as j:
                for own in range(found.share):
                    self._read(Region(right, as_index(own), 2 // found.share), step * found.share + own, j)
                with (
                    builder.loop("piece", fragment_depth(instruction) // instruction.k, Loop.UNROLL) as piece,
                    builder.loop("i", fragments, Loop.UNROLL) as i,
                ):
                    sums = self.sums[(j * fragments + i) * 4]
                    multiply_piece(builder, instruction, piece, sums, left[i * 4], right[0])

    def _read(self, to: Region, turn: int, tile: Expr) -> None:
        """The four members of a group take four quads of one pixel's window."""
        builder, found, held = self.builder, self.found, self.shape.patch
        numbers = range(4 * turn, min(4 * turn + 4, prod(found.window)))
        taps = [flatten(unflatten(as_index(number), found.window), held) for number in numbers]
        row, column = self._pixel(tile, self.group)
        place = flatten([row * found.down.stride, column * found.across.stride], held[1:]) + self.member
        place += taps[0] if taps else 0
        for member, (before, tap) in enumerate(pairwise(taps), 1):  # a sum of jumps, which needs no true division
            place += (self.member + 4 - member) // 4 * (tap - before - 1)
        with builder.either(self.member < len(taps)) as sides:
            for real in sides:
                if real:
                    builder.intrinsic(intrinsics.COPY, [to, Region(self.patch, place * _QUAD, _QUAD)])
                else:  # a zero filter would not do, since a real pixel might be NaN
                    for word in range(to.count):
                        builder.store(to.buffer, to.offset + word, 0)

    def _pixel(self, tile: Expr, within: Expr) -> tuple[Expr, ...]:
        return unflatten(self.warp * self.shape.pixels + tile * 8 + within, [self.shape.rows, self.shape.columns])

    def write(self) -> None:
        builder, shape, found, kernel = self.builder, self.shape, self.found, self.found.problem.contraction.kernel
        width, axes = gcd(shape.run, found.problem.sizes[2]), (found.down.axis, found.across.axis)
        slot = Var("slot", shape.filters // 8, uid=1)
        held: dict[Expr, Expr] = {load: buffer[slot] for load, buffer in self._fetch_by_filters(width).items()}
        with (
            builder.loop("j", shape.pixels // 8, Loop.UNROLL) as j,
            builder.loop("pair", 2, Loop.UNROLL) as pair,
            builder.loop("run", shape.filters // 8 // width, Loop.UNROLL) as run,
        ):
            place = {axis: self.corner[axis] + at for axis, at in zip(axes, self._pixel(j, self.member * 2 + pair))}
            first = self.part * shape.filters + shape.filter(self.group, run * width)
            inside = arith.all_of(*[at < axis.extent for axis, at in place.items()], first < found.problem.sizes[2])
            with builder.when(inside), builder.loop("lane", width, Loop.VECTOR) as lane:
                total = self.sums[(j * (shape.filters // 8) + run * width + lane) * 2 + pair]
                point = {**self.corner, **place, **bind(found.problem.contraction.n, first + lane)}
                point |= {kernel.reductions[0].results[0]: total, slot: run * width + lane}
                for write in kernel.writes:
                    emit_write(builder, replace(write, value=rewrite.replace(write.value, held)), point)

    def _fetch_by_filters(self, width: int) -> dict[Load, Buffer]:
        """What the epilogue loads that is the same for every pixel, such as a bias."""
        builder, shape, found = self.builder, self.shape, self.found.problem.contraction
        wanted = loads(*[write.value for write in found.kernel.writes])
        same = [load for load in wanted if always_safe(load) and load.vars.issubset(found.n)]
        held = {load: builder.allocate("extra", load.dtype, shape.filters // 8) for load in same}
        with builder.loop("run", shape.filters // 8 // width, Loop.UNROLL) as run:
            first = self.part * shape.filters + shape.filter(self.group, run * width)
            first = arith.minimum(first // width, volume(found.n) // width - 1) * width
            for load, buffer in held.items():
                with builder.loop("lane", width, Loop.VECTOR) as lane:
                    builder.store(buffer, run * width + lane, substitute(load, bind(found.n, first + lane)))
        return held


def _at(value: Expr, point: Mapping[Var, Expr], _: Expr) -> Expr:
    return substitute(value, point)


FAMILY = Family("patch", space, estimate, lower)
