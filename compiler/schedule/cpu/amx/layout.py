"""How a contraction's sum is cut into steps of one tile, and how its left operand's rows are numbered and stored."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from compiler.ir import amx, arith
from compiler.ir.dtype import BFLOAT16, FLOAT32, INT32, DType
from compiler.ir.expr import TRUE, ZERO, Expr, Load, Var
from compiler.ir.index import as_index, bind, flatten, stride, unflatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import MOST_LANES
from compiler.ir.rewrite import substitute
from compiler.schedule.contraction import Contraction, Operand, is_enlarged, recognise
from compiler.schedule.cpu import windows
from compiler.schedule.cpu.windows import Window
from compiler.schedule.in_use import Count, InUse, count_of, most, pieces
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

GROUP = 4  # steps of the sum that are packed together: whole words of either type, and what one transposition yields
_LEAST_COLUMNS, _LEAST_TERMS = 4, 8


@dataclass(frozen=True, eq=False)
class TileProduct:
    """A contraction whose operands `a` and `b` have types that tiles multiply.

    Its sum runs over the taps of `windows`, and within each over `channels`, which zeros pad to `padded`. A step takes
    `depth` of those terms. All this follows from the weights alone, so that every schedule packs them alike.
    """

    sum: Contraction
    a: Expr
    b: Expr
    windows: tuple[Window, ...]
    channels: tuple[Var, ...]
    padded: int
    depth: int

    @property
    def taps(self) -> tuple[Var, ...]:
        return tuple(window.tap for window in self.windows)

    @cached_property
    def steps(self) -> int:
        return volume(self.taps) * self.padded // self.depth

    @cached_property
    def steps_in_use(self) -> Count:
        if self.windows:
            return self.steps
        used = InUse.of(self.channels, self.sum.kernel.limit).with_gaps
        return pieces(used.count, self.depth) if used.varies else self.steps

    @cached_property
    def columns(self) -> int:
        """Of a tile."""
        return min(volume(self.sum.n), amx.ROW_BYTES // amx.WORD)

    @cached_property
    def panels(self) -> int:
        """A panel is one tile's columns of `b`, through all steps."""
        return ceil_div(volume(self.sum.n), self.columns)

    @cached_property
    def words(self) -> int:
        return self.depth * self.a.dtype.bytes // amx.WORD

    def in_use(self, group: str) -> InUse:
        return InUse.of(getattr(self.sum, group), self.sum.kernel.limit)

    @cached_property
    def typical(self) -> tuple[int, int, int]:
        """The batches, steps and panels at which schedules are compared."""
        steps = as_index(self.steps_in_use)
        panels = ceil_div(self.in_use("n").with_gaps.typical, self.columns)
        return self.in_use("batch").typical, round((max(steps.lo, 1) * steps.hi) ** 0.5), panels

    def rows(self, slides: bool) -> "Rows":
        return self._rows[slides]

    @cached_property
    def _rows(self) -> tuple["Rows", "Rows"]:
        return Rows(self, False), Rows(self, True)

    def weight(self, step: Expr, within: Expr, column: Expr) -> Expr:
        """An element of `b`, in the batch's axes."""
        if self.padded % self.depth:
            tap, channel = (step * self.depth + within) // self.padded, (step * self.depth + within) % self.padded
        else:
            tap, channel = step // (self.padded // self.depth), step % (self.padded // self.depth) * self.depth + within
        point = {**bind(self.taps, tap), **bind(self.channels, channel), **bind(self.sum.n, column)}
        return arith.select(channel < volume(self.channels), substitute(self.b, point), 0)

    def packing(self) -> Kernel:
        """Constant weights as [batch][panel][step][word][column][element of the word]."""
        panel, step, word = Var("panel", self.panels), Var("step", self.steps), Var("word", self.words)
        within, element = Var("within", self.columns), Var("element", self.depth // self.words)
        column = panel * self.columns + within
        value = arith.select(column < volume(self.sum.n), self.weight(step, word * element.extent + element, column), 0)
        return windows.copying("packed_b", (*self.sum.batch, panel, step, word, within, element), value)


def narrowed(operand: Operand) -> Expr | None:
    """Its value in a type that tiles multiply."""
    dtypes = {FLOAT32: (BFLOAT16,), INT32: (DType.UINT8, DType.INT8)}.get(operand.value.dtype, ())
    if operand.stored.dtype in dtypes:
        return operand.narrow
    fitting = [dtype for dtype in dtypes if dtype.is_integer and arith.holds(dtype, operand.value)]
    return arith.cast(operand.value, fitting[0]) if fitting else None


def _cut(channels: int, run: int, most: int) -> tuple[int, int]:
    """The padded channels and a step's depth, which divides those of `run` taps.

    Only zeros may meet the weights' zeros, since 0 times infinity is NaN.
    """
    least = ceil_div(channels, GROUP) * GROUP

    def cost(cut: tuple[int, int]) -> float:
        """Padding rules out reading in place, and a short step's rows straddle cache lines."""
        return cut[0] / cut[1] * (1 if cut[0] == channels else 1.4) * (1 if cut[1] == most else 1.3)

    paddings = range(least, max(least, min(channels * 9 // 8, channels + most)) + 1, GROUP)
    return min(
        ((n, depth) for n in paddings for depth in range(GROUP, most + 1, GROUP) if run * n % depth == 0), key=cost
    )


@lru_cache(maxsize=512)
def product_of(kernel: Kernel, target: Target) -> TileProduct | None:
    c = recognise(kernel) if "amx-tile" in target.features else None
    if c is None or 0 in c.sizes or c.a.decoded or c.b.decoded:
        return None
    if not c.b.constant and (c.a.constant or windows.find_windows(c.b.value, c.n, c.k)[1]):
        c = c.swapped()
    a, b = narrowed(c.a), narrowed(c.b)
    if a is None or b is None or amx.FEATURES[a.dtype] not in target.features:
        return None
    if c.b.constant and is_enlarged(b):  # 4-bit weights
        return None
    if volume(c.n) < _LEAST_COLUMNS or volume(c.k) < _LEAST_TERMS:
        return None
    c = replace(c, k=tuple(windows.memory_order(a, c.k)))
    found = windows.find_windows(a, c.m, c.k)[1]
    channels = tuple(axis for axis in c.k if all(axis is not window.tap for window in found))
    # Few channels fill a step together with those of the taps beside them.
    is_few = 2 * volume(channels) * a.dtype.bytes <= amx.ROW_BYTES
    joins = is_few and found and found[-1].position is c.m[-1] and found[-1].dilation == 1
    run = found[-1].tap.extent if joins else 1
    return TileProduct(c, a, b, found, channels, *_cut(volume(channels), run, amx.ROW_BYTES // a.dtype.bytes))


@dataclass(frozen=True)
class Rows:
    """The rows of `a` as a copy holds them: `planes` of entries, each `pitch` elements long.

    Where it `slides`, the copy is the padded image, and rows are numbered as its pixels are. So all rows of a tile lie
    equally far apart for every tap, even across the image's edge, where a few of them are of no use. A stride deals the
    lines out into one plane for each remainder, and puts that many pixels in an entry. Otherwise an entry is all of a
    row's terms, and rows that are not in use are left out.
    """

    product: TileProduct
    slides: bool

    @cached_property
    def _windows(self) -> dict[Var, Window]:
        return {window.position: window for window in self.product.windows if self.slides}

    @cached_property
    def _beyond(self) -> list[int]:
        """How many entries the taps reach past the last output, along each axis."""
        found = [self._windows.get(axis) for axis in self.product.sum.m]
        return [one.dilation * (one.tap.extent - 1) // one.stride if one else 0 for one in found]

    @cached_property
    def extents(self) -> list[int]:
        return [axis.extent + more for axis, more in zip(self.product.sum.m, self._beyond)]

    @cached_property
    def halo(self) -> int:
        """The entries after a row's own that it reads."""
        return flatten(list(map(as_index, self._beyond)), self.extents).lo

    @cached_property
    def capacity(self) -> int:
        return prod(self.extents) - self.halo

    @cached_property
    def count(self) -> Count:
        used = self.product.in_use("m")
        if not self.slides:
            return used.count
        return count_of(arith.minimum(as_index(used.extents[0]) * prod(self.extents[1:]), self.capacity))

    @cached_property
    def _phases(self) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
        """The remainders that choose the plane, and what chooses the pixel within an entry."""
        if not self.slides:
            return (), self.product.taps
        phases = [Var(f"{axis.name}phase", one.stride) for axis, one in self._windows.items()]
        split = len(phases) - (self.product.sum.m[-1] in self._windows)
        return tuple(phases[:split]), tuple(phases[split:])

    @property
    def planes(self) -> int:
        return volume(self._phases[0])

    @property
    def pixels(self) -> int:
        """Of an entry."""
        return volume(self._phases[1])

    @cached_property
    def pitch(self) -> int:
        """Long entries take an odd number of cache lines, so that a tile's rows fall in different sets."""
        length, line = self.pixels * self.product.padded, amx.ROW_BYTES // self.product.a.dtype.bytes
        return length + line * (length % (8 * line) == 0)

    @cached_property
    def run(self) -> int:
        """How many entries are copied as one vector."""
        is_line = self.slides and self.product.sum.m[-1] in self._windows and self.product.padded <= 2 * GROUP
        return max(MOST_LANES // self.pitch, 1) if is_line else 1

    def place(self, step: Expr) -> tuple[Expr, Expr]:
        """The plane that a step reads, and where, from the start of a row's own entry."""
        product = self.product
        if not self.slides:
            return ZERO, step * product.depth
        run = product.taps[-1].extent if product.padded % product.depth else 1
        each = run * product.padded // product.depth
        taps = bind(product.taps, step // each * run)
        reach = {axis: taps[one.tap] * one.dilation for axis, one in self._windows.items()}
        entry = flatten(
            [reach[a] // self._windows[a].stride if a in reach else ZERO for a in product.sum.m], self.extents
        )
        phases = [reach[axis] % one.stride for axis, one in self._windows.items()]
        phase = flatten(phases, [one.stride for one in self._windows.values()])
        within = phase % self.pixels * product.padded + step % each * product.depth
        return phase // self.pixels, entry * self.pitch + within

    def element(self, plane: Expr, entry: Expr, pixel: Expr) -> tuple[Expr, Expr]:
        """Whether any row reads a pixel of the copy, and its value in the axes of the batch and the channels."""
        product, c = self.product, self.product.sum
        if not self.slides:
            return TRUE, substitute(product.a, {**self.output(entry)[1], **bind(product.taps, pixel)})
        point = dict(zip(c.m, unflatten(entry, self.extents)))
        phases = {**bind(self._phases[0], plane), **bind(self._phases[1], pixel)}.values()
        sources = {one.source: point[axis] * one.stride + at for (axis, one), at in zip(self._windows.items(), phases)}
        value = substitute(windows.find_windows(product.a, c.m, c.k)[0], {**point, **sources})
        return arith.all_of(*[at < source.extent for source, at in sources.items()]), value

    def output(self, row: Expr) -> tuple[Expr, dict[Var, Expr]]:
        """Whether a row is of any use, and its point."""
        m = self.product.sum.m
        if not self.slides:
            return TRUE, dict(bind(m, self.product.in_use("m").place(row)))
        point = dict(zip(m, unflatten(row, self.extents)))
        return arith.all_of(*[at < axis.extent for axis, at in point.items()]), point

    @cached_property
    def in_place(self) -> int | None:
        """How far apart the rows lie in the operand itself, if tiles can be loaded from there."""
        product, c = self.product, self.product.sum
        if not isinstance(product.a, Load) or product.windows or product.padded != volume(c.k):
            return None
        row, term = Var("row", most(self.count)), Var("term", product.depth)
        index = substitute(product.a.index, c.at(m=row, k=Var("step", product.steps) * product.depth + term))
        pitch = stride(index, row)
        is_plain = stride(index, term) == 1 and not product.in_use("m").has_gaps
        return pitch if is_plain and pitch is not None and pitch >= 0 else None
