"""Lowers a planned Winograd convolution: the transforms of patches and filters, their products, and the way back."""

from collections.abc import Iterator

from compiler.ir import arith, dots
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, INT8
from compiler.ir.expr import ZERO, Expr, Var
from compiler.ir.index import as_index, bind, unflatten, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.loop import Launch, Loop, Program
from compiler.ir.rewrite import buffers_in, substitute
from compiler.schedule.cpu import costs, loops, transforms
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.convolution import Convolution, WinogradTiling
from compiler.schedule.cpu.tile import Tile, unroll_factor
from compiler.schedule.cpu.transforms import TAPS
from compiler.schedule.in_use import pieces
from compiler.schedule.stages import ceil_div, emit_write
from compiler.targets import Target

_CHANNELS_AT_ONCE = 128  # keeps a half-transformed patch in the first cache
_LINE = costs.CACHE_LINE // FLOAT32.bytes


def _along(b: Builder, which: Expr, vectors: int, total: int, lanes: int) -> Iterator[Expr]:
    """Yields the position inside the loops over block `which` of `range(total)`, in blocks of that many vectors."""
    with loops.block(b, "vec", which, vectors, ceil_div(total, lanes)) as vector:
        for _, length in loops.tiles(b, vector, lanes, total):
            with b.loop("lane", length, Loop.VECTOR) as lane:
                yield vector * lanes + lane


def _store_all(b: Builder, buffer: Buffer, first: Expr, step: int, values: list[Expr]) -> None:
    for n, value in enumerate([b.let("point", value) for value in values]):
        b.store(buffer, first + n * step, value)


def _corner(tiling: WinogradTiling, patch: Expr) -> tuple[Expr, Expr, Expr]:
    image, down, across = unflatten(patch, [volume(tiling.conv.images), *tiling.conv.grid(tiling.patch)])
    return image, down * tiling.patch, across * tiling.patch


def _transform_patch(b: Builder, tiling: WinogradTiling, patch: Expr, into: Buffer, slot: Expr) -> None:
    """Down the columns and then along the rows, into [point][slot][channel]."""
    conv, points, lanes = tiling.conv, tiling.points, tiling.conv.lanes * tiling.conv.together
    (down, across), step = tiling.transforms, conv.x.stride
    vectors = ceil_div(min(conv.channels, _CHANNELS_AT_ONCE), lanes)
    size, plane = vectors * lanes, into.size // points**2
    half = b.allocate("half", conv.operand_type, points**2 * size, Scope.SHARED)
    image, top, left = _corner(tiling, patch)
    with b.loop("chunk", ceil_div(conv.channels, size)) as chunk:
        with b.loop("column", points) as column:
            for channel in _along(b, chunk, vectors, conv.channels, lanes):
                pixels = [conv.pixel(image, top * step + row, left * step + column, channel) for row in range(points)]
                first = column * size + channel - chunk * size
                _store_all(b, half, first, points * size, down.from_inputs(pixels))
        with b.loop("row", points) as row:
            for channel in _along(b, chunk, vectors, conv.channels, lanes):
                values = [half[(row * points + column) * size + channel - chunk * size] for column in range(points)]
                first = row * points * plane + slot * conv.channels + channel
                _store_all(b, into, first, plane, across.from_inputs(values))


def _taps(conv: Convolution, channel: Expr, output: Expr) -> list[list[Expr]]:
    """Filters past the last, which fill up a panel, are zero."""
    return [[arith.select(output < conv.filters, tap, 0) for tap in row] for row in conv.taps(channel, output)]


def _filters(tiling: WinogradTiling, channel: Expr, output: Expr) -> list[Expr]:
    return transforms.from_filter(_taps(tiling.conv, channel, output), *tiling.transforms)


def _byte_place(tiling: WinogradTiling, panel: Expr, step: Expr, tap: int) -> Expr:
    """Where a panel's pairs of channels start, in [panel][step][tap][width][pair]."""
    return ((panel * (tiling.conv.channels // 2) + step) * TAPS**2 + tap) * 2 * tiling.width


def _byte_packing(tiling: WinogradTiling) -> Kernel:
    conv = tiling.conv
    axes = Var("panel", tiling.panels), Var("step", conv.channels // 2), Var("within", tiling.width), Var("pair", 2)
    panel, step, within, pair = axes
    values = [
        arith.cast(tap, INT8) for row in _taps(conv, step * 2 + pair, panel * tiling.width + within) for tap in row
    ]
    packed = Buffer("packed_b", INT8, volume(axes) * TAPS**2, constant=True)
    places = [_byte_place(tiling, panel, step, tap) + within * 2 + pair for tap in range(TAPS**2)]
    writes = tuple(Write(packed, place, value) for place, value in zip(places, values))
    return Kernel(packed.name, tuple(buffers_in(*values)), (packed,), axes, (), writes)


def _matrix(tiling: WinogradTiling, panel: Expr, point: Expr) -> Expr:
    """Where the packed weights of a panel and a point start. Those that a thread needs next follow them."""
    number = point * tiling.panels + panel if tiling.by_points else panel * tiling.points**2 + point
    return number * tiling.conv.channels * tiling.width


def _packing(tiling: WinogradTiling) -> Kernel:
    """Constant filters, transformed at build time into [panel][point][channel][width], or with the point first."""
    channels, area = tiling.conv.channels, tiling.points**2
    axes = panel, channel, within = Var("panel", tiling.panels), Var("channel", channels), Var("within", tiling.width)
    values = _filters(tiling, channel, panel * tiling.width + within)
    packed = Buffer("packed_b", FLOAT32, volume(axes) * area, constant=True)
    places = [_matrix(tiling, panel, as_index(point)) + channel * tiling.width + within for point in range(area)]
    writes = tuple(Write(packed, place, value) for place, value in zip(places, values))
    return Kernel(packed.name, tuple(buffers_in(*values)), (packed,), axes, (), writes)


def _pitch(conv: Convolution, elements: int) -> int:
    """Of the points' planes of transformed operands."""
    return loops.odd_lines(elements // conv.together) * conv.together


def _sums_size(tiling: WinogradTiling) -> int:
    return tiling.points**2 * loops.odd_lines(tiling.height * tiling.block_n * tiling.width)


class _Unit:
    """Emits the work on one block of patches. Its `sums` are in scratch space unless they are given."""

    def __init__(
        self,
        b: Builder,
        tiling: WinogradTiling,
        down: Expr,
        patches: Buffer,
        packed: Buffer | None,
        sums: Buffer | None = None,
    ) -> None:
        self.b, self.tiling, self.conv, self.down, self.patches = b, tiling, tiling.conv, down, patches
        self.area, self.span = tiling.points**2, tiling.block_n * tiling.width
        self.sums = sums or b.allocate("sums", self.conv.sum.dtype, _sums_size(tiling), Scope.SHARED)
        self.pitch = _pitch(self.conv, self.conv.channels * tiling.width)
        own = b.allocate("filters", self.conv.operand_type, tiling.points_at_once * self.pitch, Scope.SHARED)
        self.packed, self.weights = packed, packed if packed and self.conv.packs_transformed else own

    def apply(self, across: Expr) -> None:
        """One block of filters."""
        b, tiling = self.b, self.tiling
        with (
            loops.block(b, "panel", across, tiling.block_n, tiling.panels) as panel,
            b.loop("points", self.area // tiling.points_at_once) as points,
        ):
            if self.conv.is_exact:
                self._transform_bytes(panel, points)
            elif not self.weights.constant:
                self._transform_filters(panel)
            with b.loop("point", tiling.points_at_once) as point:
                self.multiply(points * tiling.points_at_once + point, panel, across)
        with loops.block(b, "patch", self.down, tiling.height, tiling.count_in_use) as patch:
            self.finish(patch, across)

    def multiply(self, point: Expr, panel: Expr, across: Expr) -> None:
        b, tiling = self.b, self.tiling
        with loops.block(b, "tile", self.down, tiling.block_m, pieces(tiling.count_in_use, tiling.rows)) as which:
            for _, rows in loops.tiles(b, which, tiling.rows, tiling.count):
                tile = Tile(rows, tiling.width, self.conv.lanes, dots.of_pairs if self.conv.is_exact else arith.mul)
                self._tile(tile, point, which, panel, across)

    def _transform_filters(self, panel: Expr) -> None:
        b, tiling = self.b, self.tiling
        with b.loop("channel", self.conv.channels) as channel:
            for within in _along(b, ZERO, tiling.vectors, tiling.width, self.conv.lanes):
                values = _filters(tiling, channel, panel * tiling.width + within)
                _store_all(b, self.weights, channel * tiling.width + within, self.weights.size // self.area, values)

    def _transform_bytes(self, panel: Expr, row: Expr) -> None:
        """One row of points. Each fetches its share of the next panel."""
        b, tiling, conv, packed = self.b, self.tiling, self.conv, self.packed
        assert packed is not None
        lanes, share = 2 * conv.lanes, ceil_div(TAPS**2 * 2 * tiling.width, tiling.points)
        for own in range(tiling.points):
            with b.when(arith.equal(row, own)), b.loop("step", conv.channels // 2) as step:
                for line in range(0, share, costs.CACHE_LINE):
                    ahead = (own * (conv.channels // 2) + step) * share + line
                    loops.prefetch(b, packed, _byte_place(tiling, panel + 1, ZERO, 0) + ahead)
                with loops.vectors(b, tiling.vectors, lanes) as within:
                    taps = [packed[_byte_place(tiling, panel, step, tap) + within] for tap in range(TAPS**2)]
                    wide = [[arith.cast(tap, conv.operand_type) for tap in taps[n : n + TAPS]] for n in (0, 3, 6)]
                    values = transforms.from_filter(wide, *tiling.transforms)[own * tiling.points :][: tiling.points]
                    _store_all(b, self.weights, step * 2 * tiling.width + within, self.pitch, values)

    def _operand(self, buffer: Buffer, index: Expr) -> Expr:
        return arith.apply("word", buffer[index], buffer[index + 1]) if self.conv.is_exact else buffer[index]

    def _tile(self, tile: Tile, point: Expr, which: Expr, panel: Expr, across: Expr) -> None:
        b, tiling, channels = self.b, self.tiling, self.conv.channels
        turn = which - self.down * tiling.block_m
        left = point * (self.patches.size // self.area) + (turn if tiling.fused else which) * tiling.rows * channels
        matrix = channels * tiling.width
        right = _matrix(tiling, panel, point) if self.weights.constant else point % tiling.points_at_once * self.pitch
        together = self.conv.together
        acc, factor = b.allocate("acc", self.sums.dtype, tile.size), unroll_factor(channels // together, 4 // together)
        for row, column in tile.cells(b):
            b.store(acc, tile.slot(row, column), 0)
        with b.loop("k", channels // together // factor) as outer:
            if self.weights.constant:
                # Each tile fetches its share of the next weights.
                share = ceil_div(factor * tiling.width, tiling.block_m)
                for line in range(0, share, _LINE):
                    loops.prefetch(
                        b, self.weights, right + matrix + (turn * (channels // factor) + outer) * share + line
                    )
            with b.loop("k", factor, Loop.UNROLL) as inner:
                k = (outer * factor + inner) * together
                a, w = left + k, right + k * tiling.width
                tile.step(
                    b,
                    acc,
                    lambda row: self._operand(self.patches, a + row * channels),
                    lambda column: self._operand(self.weights, w + column * together),
                )
        first = point * (self.sums.size // self.area) + (panel - across * tiling.block_n) * tiling.width
        for row, column in tile.cells(b):
            b.store(self.sums, first + (turn * tiling.rows + row) * self.span + column, acc[tile.slot(row, column)])

    def finish(self, patch: Expr, across: Expr) -> None:
        b, tiling, conv, span = self.b, self.tiling, self.conv, self.span
        points, plane, vectors = tiling.points, self.sums.size // self.area, span // conv.lanes
        half = b.allocate("half", self.sums.dtype, tiling.patch * points * span, Scope.SHARED)
        vertical, horizontal = tiling.transforms
        image, top, left = _corner(tiling, patch)
        with b.loop("column", points) as column:
            for output in _along(b, across, vectors, conv.filters, conv.lanes):
                within = output - across * span
                first = column * plane + (patch - self.down * tiling.height) * span + within
                values = vertical.to_outputs([self.sums[first + row * points * plane] for row in range(points)])
                _store_all(b, half, column * span + within, points * span, values)
        with b.loop("row", tiling.patch, stop=conv.y.position.extent - top) as row:
            for output in _along(b, across, vectors, conv.filters, conv.lanes):
                first = row * points * span + output - across * span
                values = horizontal.to_outputs([half[first + column * span] for column in range(points)])
                point = {**bind(conv.images, image), conv.y.position: top + row, **bind(conv.sum.n, output)}
                for step, total in enumerate(
                    [b.let("total", transforms.unscaled(value, vertical, horizontal)) for value in values]
                ):
                    with b.when(left + step < conv.x.position.extent):
                        self._write({**point, conv.x.position: left + step}, total)

    def _write(self, point: loops.Point, total: Expr) -> None:
        conv, kernel = self.conv, self.conv.sum.kernel
        if conv.staged_sums is not None:
            self.b.store(conv.staged_sums, substitute(conv.sum_index, point), total)
            return
        for write in kernel.writes:
            emit_write(self.b, write, {**point, kernel.reductions[0].results[0]: total})


def _products(tiling: WinogradTiling, target: Target, patches: Buffer | None, packed: Buffer | None) -> Launch:
    b, down, across = Builder(), pieces(tiling.count_in_use, tiling.height), tiling.blocks[1]
    if patches is not None:
        with loops.shared_out(b, [down, across], 32 * target.threads) as (block, filters):
            _Unit(b, tiling, block, patches, packed).apply(filters)
        return b.finish("winograd")
    size = tiling.points**2 * _pitch(tiling.conv, tiling.height * tiling.conv.channels)
    own = b.allocate("patches", tiling.conv.operand_type, size, Scope.SHARED)
    with loops.shared_out(b, [down], 32 * target.threads) as (block,):
        with loops.block(b, "patch", block, tiling.height, tiling.count_in_use) as patch:
            _transform_patch(b, tiling, patch, own, patch - block * tiling.height)
        with b.loop("across", across) as filters:
            _Unit(b, tiling, block, own, packed).apply(filters)
    return b.finish("winograd")


def _by_points(tiling: WinogradTiling, target: Target, patches: Buffer, packed: Buffer, sums: Buffer) -> list[Launch]:
    products, ends = Builder(), Builder()
    with loops.shared_out(products, [tiling.points**2, tiling.panels], 32 * target.threads) as (point, panel):
        _Unit(products, tiling, ZERO, patches, packed, sums).multiply(point, panel, ZERO)
    with loops.shared_out(ends, [tiling.count_in_use], 4 * target.threads) as (patch,):
        _Unit(ends, tiling, ZERO, patches, packed, sums).finish(patch, ZERO)
    return [products.finish("winograd"), ends.finish("transform_back")]


def lower(kernel: Kernel, target: Target, tiling: WinogradTiling) -> Program:
    conv = tiling.conv
    staged = [copy for copy in (conv.staged_image, conv.staged_weights) if copy is not None]
    launches = [mapping.default_launch(copy, target, copy.name.replace("staged", "stage")) for copy in staged]
    workspaces = [copy.outputs[0] for copy in staged]
    packings: tuple[Kernel, ...] = (
        ((_byte_packing if conv.is_exact else _packing)(tiling),) if conv.sum.b.constant else ()
    )
    patches = None
    if not tiling.fused:
        b = Builder()
        patches = Buffer("patches", conv.operand_type, tiling.points**2 * _pitch(conv, tiling.count * conv.channels))
        with loops.shared_out(b, [tiling.count_in_use], 4 * target.threads) as (patch,):
            _transform_patch(b, tiling, patch, patches, patch)
        launches.append(b.finish("transform"))
        workspaces.append(patches)
    if tiling.by_points:
        assert patches is not None
        workspaces.append(Buffer("point_sums", FLOAT32, _sums_size(tiling)))
        launches += _by_points(tiling, target, patches, packings[0].outputs[0], workspaces[-1])
    else:
        launches.append(_products(tiling, target, patches, packings[0].outputs[0] if packings else None))
    if conv.finishing is not None and conv.staged_sums is not None:
        launches.append(mapping.default_launch(conv.finishing, target, "finish"))
        workspaces.append(conv.staged_sums)
    return Program(kernel, tuple(launches), tuple(workspaces), packings)
