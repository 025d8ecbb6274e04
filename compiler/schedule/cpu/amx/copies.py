"""Copies run-time operands into the forms that tiles load: into a task's scratch space, or in a launch of their own."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import or_

from compiler.ir import amx, arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import INT32, DType
from compiler.ir.expr import FALSE, TRUE, ZERO, Expr, Var
from compiler.ir.index import as_index, bind, flatten, volume
from compiler.ir.loop import Launch, Loop
from compiler.ir.rewrite import replace, substitute
from compiler.schedule.cpu import loops
from compiler.schedule.cpu.amx.layout import GROUP, Rows, TileProduct
from compiler.schedule.in_use import pieces
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def lines(b: Builder, length: int, lanes: int, used: Expr | None = None) -> Iterator[Expr]:
    """Yields the position inside the loops over so many elements, a vector at a time and no further than `used`."""
    for start, count, width in loops.spans(length, lanes):
        stop = None if used is None else (used - start + lanes - 1) // lanes
        kind = Loop.UNROLL if count <= 4 and stop is None else Loop.SERIAL
        with b.loop("line", count, kind, stop) as line, b.loop("lane", width, Loop.VECTOR) as lane:
            yield start + line * lanes + lane


def _copy_entry(b: Builder, rows: Rows, batch: Expr, plane: Expr, entry: Expr, to: Buffer, start: Expr) -> None:
    product = rows.product
    lanes, count = amx.ROW_BYTES // to.dtype.bytes, volume(product.channels)
    is_cut = len(product.channels) == 1 and not isinstance(product.steps_in_use, int)
    used = as_index(product.steps_in_use) * product.depth if is_cut else None
    with b.loop("pixel", rows.pixels, Loop.UNROLL if rows.pixels <= 2 else Loop.SERIAL) as pixel:
        is_read, value = rows.element(plane, entry, pixel)
        value, first = substitute(value, product.sum.at(batch=batch)), start + pixel * product.padded
        with b.when(is_read):
            with loops.nest(b, product.channels[:-1]) as outer:
                for lane in lines(b, volume(product.channels[-1:]), lanes, used):
                    point = {**outer, **dict.fromkeys(product.channels[-1:], lane)}
                    channel = flatten(list(point.values()), [axis.extent for axis in point])
                    b.store(to, first + channel, substitute(value, point))
            for lane in lines(b, product.padded - count, lanes):
                b.store(to, first + count + lane, 0)


def copy_entries(
    b: Builder, rows: Rows, corner: tuple[Expr, Expr, Expr], most: int, count: Expr, to: Buffer, start: Expr
) -> None:
    """From the batch, plane and entry of `corner`. Pixels of few channels go several at a time, away from the edges."""
    (batch, plane, first), count = corner, arith.minimum(count, most)
    with b.loop("run", ceil_div(most, rows.run), stop=as_index(pieces(count, rows.run))) as run:
        entry, place = first + run * rows.run, start + run * rows.run * rows.pitch
        pixel = Var("pixel", rows.run * rows.pixels)
        is_read, value = rows.element(plane, entry, pixel)
        value, inner = substitute(value, rows.product.sum.at(batch=batch)), [pixel, *rows.product.channels]
        tests = [*loops.bounds_tests([value]), *[test for test in arith.conjuncts(is_read) if test is not TRUE]]
        inside = arith.all_of(*[loops.throughout(test, {}, inner) for test in tests]) if rows.run > 1 else FALSE
        with b.either(inside & ((run + 1) * rows.run <= count)) as sides:
            for is_inside in sides:
                if is_inside:
                    _interleave(b, rows.product, replace(value, dict.fromkeys(tests, TRUE)), pixel, to, place)
                    continue
                with b.loop("entry", rows.run, stop=count - run * rows.run if rows.run > 1 else None) as step:
                    _copy_entry(b, rows, batch, plane, entry + step, to, place + step * rows.pitch)


def _interleave(b: Builder, product: TileProduct, value: Expr, pixel: Var, to: Buffer, start: Expr) -> None:
    held = b.allocate("channels", to.dtype, product.padded * pixel.extent)
    with b.loop("channel", product.padded, Loop.UNROLL) as channel, b.loop("lane", pixel.extent, Loop.VECTOR) as lane:
        element = substitute(value, {**bind(product.channels, channel), pixel: lane})
        b.store(held, channel * pixel.extent + lane, arith.select(channel < volume(product.channels), element, 0))
    with b.loop("lane", held.size, Loop.VECTOR) as lane:
        b.store(to, start + lane, held[lane % product.padded * pixel.extent + lane // product.padded])


def _word(elements: list[Expr]) -> Expr:
    """The first is in the low bits."""
    bits = elements[0].dtype.bits
    parts = [arith.cast(arith.bitcast(each, DType(f"uint{bits}")), INT32) for each in elements]
    return reduce(or_, [arith.apply("shl", part, bits * n) if n else part for n, part in enumerate(parts)])


def pack_group(
    b: Builder, value: Callable[[Expr, Expr], Expr], width: int, to: Buffer, start: Expr, pitch: int
) -> None:
    """Stores `value(term, lane)` for a group of terms as rows of words."""
    dtype = value(ZERO, ZERO).dtype
    held, each = b.allocate("group", dtype, GROUP * width), amx.WORD // dtype.bytes
    with b.loop("term", GROUP, Loop.UNROLL) as term, b.loop("lane", width, Loop.VECTOR) as lane:
        b.store(held, term * width + lane, value(term, lane))
    with b.loop("word", GROUP // each, Loop.UNROLL) as word, b.loop("lane", width, Loop.VECTOR) as lane:
        b.store(to, start + word * pitch + lane, _word([held[(word * each + n) * width + lane] for n in range(each)]))


def pack_panel(b: Builder, product: TileProduct, batch: Expr, panel: Expr, to: Buffer, start: Expr) -> None:
    """As `TileProduct.packing`, in whole words. Columns past the last stay as they are."""
    columns, groups = product.columns, product.depth // GROUP

    def value(step: Expr, group: Expr, first: Expr, term: Expr, lane: Expr) -> Expr:
        return substitute(product.weight(step, group * GROUP + term, first + lane), product.sum.at(batch=batch))

    for first, width in loops.tiles(b, panel, columns, volume(product.sum.n)):
        with (
            b.loop("step", product.steps, stop=as_index(product.steps_in_use)) as step,
            b.loop("group", groups) as group,
        ):
            place = start + (step * groups + group) * (product.words // groups * columns)
            pack_group(b, partial(value, step, group, first), width, to, place, columns)


def staging(rows: Rows, target: Target) -> tuple[Buffer, Launch]:
    """All of `a` as [batch][plane][entry]."""
    b, batches, entries = Builder(), rows.product.in_use("batch"), rows.capacity + rows.halo
    shape = [volume(batches.axes), rows.planes, entries]
    staged = Buffer("staged_a", rows.product.a.dtype, shape[0] * shape[1] * entries * rows.pitch)
    size, used = ceil_div(entries, 4 * target.threads), rows.count + rows.halo
    with (
        loops.shared_out(b, [batches.count, pieces(used, size)], 4 * target.threads) as (number, part),
        b.loop("plane", rows.planes) as plane,
    ):
        corner = batches.place(number), plane, part * size
        copy_entries(b, rows, corner, size, used - part * size, staged, flatten(corner, shape) * rows.pitch)
    return staged, b.finish("stage_a")


def packing(product: TileProduct, target: Target) -> tuple[Buffer, Launch]:
    """All of `b` as [batch][panel]."""
    b, batches, size = Builder(), product.in_use("batch"), product.steps * product.words * product.columns
    packed = Buffer("packed_b", INT32, volume(batches.axes) * product.panels * size)
    panels = pieces(product.in_use("n").with_gaps.count, product.columns)
    with loops.shared_out(b, [batches.count, panels], 4 * target.threads) as (number, panel):
        batch = batches.place(number)
        pack_panel(b, product, batch, panel, packed, (batch * product.panels + panel) * size)
    return packed, b.finish("pack_b")
