"""Recognises the convolutions that Winograd's method takes, and plans its blocks."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import FLOAT32, INT8, INT32, DType
from compiler.ir.expr import Const, Expr, Op, Var
from compiler.ir.index import as_index, bind, flatten, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, substitute
from compiler.schedule.contraction import Contraction, Operand, recognise
from compiler.schedule.cpu import costs, exact_transforms, windows
from compiler.schedule.cpu.transforms import TAPS, Rounded, Transform
from compiler.schedule.in_use import Count, InUse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than they save


@dataclass(frozen=True, eq=False)
class Convolution:
    """`sum.a` is the image, with two windows of three taps; `image` is the same in terms of their sources.

    Lanes run along channels and filters. Whatever is stored otherwise goes through a transposing copy.
    """

    sum: Contraction
    image: Expr
    y: windows.Window
    x: windows.Window
    lanes: int

    @property
    def is_exact(self) -> bool:
        """Of bytes. They are transformed as int16, and the filters in each run, so that they stay bytes."""
        return self.sum.dtype is INT32

    @property
    def operand_type(self) -> DType:
        return DType.INT16 if self.is_exact else FLOAT32

    @property
    def together(self) -> int:
        """Channels in one step of a product."""
        return FLOAT32.bytes // self.operand_type.bytes

    @property
    def packs_transformed(self) -> bool:
        return self.sum.b.constant and not self.is_exact

    @property
    def patches(self) -> list[int]:
        return [
            patch for patch in (2, 4) if not self.is_exact or exact_transforms.fits(self.x.stride, patch, self.channels)
        ]

    @cached_property
    def images(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.sum.m if axis not in (self.y.position, self.x.position))

    @cached_property
    def depth(self) -> tuple[Var, ...]:
        """The channel axes."""
        return tuple(axis for axis in self.sum.k if axis not in (self.y.tap, self.x.tap))

    @cached_property
    def channels(self) -> int:
        return volume(self.depth)

    @cached_property
    def filters(self) -> int:
        return volume(self.sum.n)

    def grid(self, patch: int) -> tuple[int, int]:
        return ceil_div(self.y.position.extent, patch), ceil_div(self.x.position.extent, patch)

    @cached_property
    def staged_image(self) -> Kernel | None:
        if len(self.depth) == 1 and all(stride(load.index, self.depth[0]) in (0, 1) for load in loads(self.image)):
            return None
        images = [axis for axis in self.images if axis in self.image.vars]
        copy = windows.copying("staged_a", (*images, self.y.source, self.x.source, *self.depth), self.image)
        return replace(copy, limits={axis: n for axis, n in self.sum.kernel.limits.items() if axis in images})

    @cached_property
    def staged_weights(self) -> Kernel | None:
        weights, n = self.sum.b, self.sum.n
        if weights.constant or costs.vector_cycles([weights.value], (), n, self.lanes) < 2:
            return None
        step = Var("step", volume(self.sum.k))
        return windows.copying("staged_b", (step, *n), substitute(weights.value, bind(self._k_in_memory, step)))

    @cached_property
    def _k_in_memory(self) -> list[Var]:
        return windows.memory_order(self.sum.b.value, self.sum.k)

    @cached_property
    def staged_sums(self) -> Buffer | None:
        contiguous = stride(self.sum.kernel.writes[0].index, self.sum.n[-1]) == 1
        return None if contiguous else Buffer("staged_sums", self.sum.dtype, volume(self.sum.kernel.axes))

    @cached_property
    def sum_index(self) -> Expr:
        axes = (*self.sum.m, *self.sum.n)
        return flatten(axes, [axis.extent for axis in axes])

    @cached_property
    def finishing(self) -> Kernel | None:
        """The epilogue, on the staged sums."""
        if (sums := self.staged_sums) is None:
            return None
        kernel = self.sum.kernel
        result = {kernel.reductions[0].results[0]: sums[self.sum_index]}
        writes = tuple(replace(write, value=substitute(write.value, result)) for write in kernel.writes)
        return replace(kernel, inputs=(*kernel.inputs, sums), reductions=(), writes=writes)

    @property
    def copies(self) -> list[Kernel]:
        return [copy for copy in (self.staged_image, self.staged_weights, self.finishing) if copy is not None]

    def pixel(self, image: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        """An element of the padded image, or 0 where a patch hangs over its edge."""
        value = self.image
        if (staged := self.staged_image) is not None:
            value = staged.outputs[0][staged.writes[0].index]
        point = {**bind(self.images, image), self.y.source: row, self.x.source: column, **bind(self.depth, channel)}
        inside = (row < self.y.source.extent) & (column < self.x.source.extent)
        match arith.cast(substitute(value, point), self.operand_type):
            case Op("select", (condition, inner, Const(0))):
                return arith.select(inside & condition, inner, 0)
            case whole:
                return arith.select(inside, whole, 0)

    def taps(self, channel: Expr, output: Expr) -> list[list[Expr]]:
        """One filter's weights for one channel."""
        value = self.sum.b.value
        if (staged := self.staged_weights) is not None:
            axes = (*self._k_in_memory, *self.sum.n)
            value = staged.outputs[0][flatten(axes, [axis.extent for axis in axes])]
        value = substitute(value, {**bind(self.depth, channel), **bind(self.sum.n, output)})
        steps = [as_index(step) for step in range(TAPS)]
        return [[substitute(value, {self.y.tap: dy, self.x.tap: dx}) for dx in steps] for dy in steps]


def _unmerged(c: Contraction) -> Contraction:
    """Without padding, a row's taps and the channels follow each other in memory and are one axis. Part them again."""
    for window in windows.find_windows(c.a.value, c.m, c.k)[1]:
        if window.stride > 1 and window.tap.extent == TAPS * window.stride:
            parts = Var("tap", TAPS), Var("depth", window.stride)
            point = {window.tap: parts[0] * window.stride + parts[1]}
            a, b = [Operand(*[substitute(e, point) for e in (o.value, o.stored, o.mask)]) for o in (c.a, c.b)]
            return replace(c, k=(*[axis for axis in c.k if axis is not window.tap], *parts), a=a, b=b)
    return c


@lru_cache(maxsize=256)
def convolution_of(kernel: Kernel, target: Target) -> Convolution | None:
    found = recognise(kernel)
    if found is None or found.batch or 0 in found.sizes or not _has_types(found, target):
        return None
    for c in map(_unmerged, (found, found.swapped())):
        image, sliding = windows.find_windows(c.a.value, c.m, c.k)
        forms = [[(TAPS, step, 1)] * 2 for step in ((1, 2) if c.dtype is INT32 else (1,))]
        if [(w.tap.extent, w.stride, w.dilation) for w in sliding] in forms and not c.a.constant:
            conv = Convolution(c, image, sliding[0], sliding[1], costs.lanes_of(target, [FLOAT32]))
            is_whole = kernel.limits.keys() <= set(
                conv.images
            )  # A patch mixes its pixels, so none may lie past a size.
            is_wide = min(conv.channels, conv.filters) >= _LEAST_CHANNELS and conv.channels % conv.together == 0
            return conv if is_whole and is_wide and conv.patches else None
    return None


def _has_types(c: Contraction, target: Target) -> bool:
    """Quantised filters that are multiplied as floats would grow many times over. Dot products of bytes beat it."""
    if c.dtype is FLOAT32:
        return not any(load.dtype.is_integer and load.buffer.constant for load in loads(c.a.value, c.b.value))
    image, filters = (c.b, c.a) if c.a.constant else (c.a, c.b)
    has_bytes = c.dtype is INT32 and filters.constant and filters.stored.dtype is INT8 and image.stored.dtype.bits == 8
    return has_bytes and "sse2" in target.features and not target.byte_dot_lanes


def shared_patch(conv: Convolution) -> int:
    """For filters that other sizes use too. The larger one pays where few of its outputs overhang the image."""
    return max(conv.patches) if min(conv.y.position.extent, conv.x.position.extent) >= 12 else 2


@dataclass(frozen=True)
class WinogradTiling:
    """Blocks are counted in tiles. If `fused`, a unit transforms its own patches and applies every filter to them.

    `by_points`, there is one block, whose points are shared out. Each thread then fetches only its own weights and
    patches, and a launch of its own transforms the sums.
    """

    conv: Convolution
    patch: int
    rows: int
    vectors: int
    block_m: int
    block_n: int
    fused: bool
    by_points: bool

    @property
    def points(self) -> int:
        return (self.patch - 1) * self.conv.x.stride + TAPS

    @property
    def count(self) -> int:
        """Of patches."""
        down, across = self.conv.grid(self.patch)
        return volume(self.conv.images) * down * across

    @property
    def count_in_use(self) -> Count:
        return InUse.of(self.conv.images, self.conv.sum.kernel.limit).with_gaps.count * prod(self.conv.grid(self.patch))

    @property
    def width(self) -> int:
        return self.vectors * self.conv.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.conv.filters, self.width)

    @property
    def height(self) -> int:
        """Of a block, in patches."""
        return self.block_m * self.rows

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_div(self.count, self.height), ceil_div(self.panels, self.block_n)

    @property
    def scratch_bytes(self) -> int:
        conv = self.conv
        steps = conv.channels // conv.together
        weights = 0 if conv.packs_transformed else self.points_at_once * steps * self.width
        return 4 * (self.points**2 * self.height * (self.block_n * self.width + steps * self.fused) + weights)

    @property
    def points_at_once(self) -> int:
        """Of filters that are transformed in each run. Bytes are cheap to read again for each row of points."""
        return self.points if self.conv.is_exact else self.points**2

    @property
    def transforms(self) -> tuple[Transform, Transform]:
        """Down and across."""
        if not self.conv.is_exact:
            return Rounded(self.points), Rounded(self.points)
        down, across = exact_transforms.PATCHES[self.conv.x.stride, self.patch]
        return down, across
