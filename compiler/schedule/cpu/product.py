"""The tiling of a blocked matrix product: which tiles, which blocks, and where each operand is read from."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import lcm, prod

from compiler.graph.tied import NIBBLES, PANEL_VECTORS
from compiler.ir import arith, dots, rewrite
from compiler.ir.expr import TRUE, Expr, Load, Var
from compiler.ir.index import as_index, bind, flatten, stride, volume
from compiler.ir.kernel import Kernel
from compiler.schedule.contraction import Contraction, recognise
from compiler.schedule.cpu import costs, decoding, narrow, windows
from compiler.schedule.cpu.tile import unroll_factor
from compiler.schedule.family import Knobs
from compiler.schedule.in_use import InUse
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

PACK_GROUP = 4  # steps that are packed together, which is what one transposition yields
_LEAST_SHARED = 1 << 10  # elements. Smaller weights may be stored in several forms.
_LINE_STEPS = costs.CACHE_LINE // 4


@dataclass(frozen=True, eq=False)
class Product:
    """A contraction with its lanes along `n` and its `k` axes in the order that suits memory."""

    sum: Contraction
    lanes: int
    plain: Contraction  # `sum`, before its steps were grouped into words
    grouping: narrow.Grouping | None

    @property
    def multiply(self) -> narrow.Multiply:
        return self.grouping.multiply if self.grouping else arith.mul

    @property
    def k(self) -> tuple[Var, ...]:
        return self.sum.k

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.sum.sizes

    def in_use(self, group: str) -> InUse:
        return InUse.of(getattr(self.sum, group), self.sum.kernel.limit)

    @cached_property
    def typical(self) -> tuple[int, int, int, int]:
        """The sizes at which schedules are compared."""
        return self.in_use("batch").typical, self.in_use("m").typical, *self.sizes[2:]

    @cached_property
    def constant_weights(self) -> bool:
        return self.sum.b.constant

    @cached_property
    def a_in_place(self) -> Load | None:
        """The access of `a`, if a step reads it as it lies: an element, or the first of a word's."""
        a = self.sum.a
        if self.grouping is None:
            return a.load if a.load is a.value else None
        first = dots.neighbours(a.value)
        return first if first is a.value.args[0] else None

    @cached_property
    def decodes(self) -> bool:
        """Whether `b` is constant, and stays narrower than what is multiplied."""
        b, bits = self.plain.b, self.grouping.types[1].bits if self.grouping else self.sum.dtype.bits
        return b.constant and self.weight_bits < bits and decoding.is_packable(self.plain)

    @cached_property
    def weight_bits(self) -> int:
        """Of an element of the largest buffer behind `b`."""
        return rewrite.largest_load(self.plain.b.value).dtype.bits

    @cached_property
    def a_slides(self) -> bool:
        """Whether the rows of `a` are a convolution's windows."""
        return bool(windows.find_windows(self.sum.a.value, self.sum.m, self.k)[1])

    @cached_property
    def transposed(self) -> bool:
        """Whether the output runs along `m`, so that sums are best turned around before the epilogue."""
        index, m = self.sum.kernel.writes[0].index, self.sum.m
        return bool(m) and stride(index, m[-1]) == 1 and volume(m) >= self.lanes and volume(self.sum.n) >= PACK_GROUP

    @cached_property
    def epilogue_cycles(self) -> float:
        writes, along = self.sum.kernel.writes, self.sum.m if self.transposed else self.sum.n
        cycles = costs.vector_cycles([w.value for w in writes], [w.index for w in writes], along, self.lanes)
        return cycles + 3 * self.transposed

    @cached_property
    def has_plain_epilogue(self) -> bool:
        """Whether all that it reads and writes is a scalar, a row, or rows that lie equally far apart."""
        c, row, column = self.sum, Var("row", self.sizes[1]), Var("column", self.sizes[2])
        accesses = rewrite.loads(*[value for w in c.kernel.writes for value in (w.value, w.buffer[w.index])])
        indices = [rewrite.substitute(access.index, c.at(m=row, n=column)) for access in accesses]
        steps = {(stride(index, row), stride(index, column)) for index in indices}
        return all((down is not None and along == 1) or down == along == 0 for down, along in steps)

    def staged(self, side: str) -> tuple[Kernel, Expr]:
        c = self.sum
        if side == "a":
            return windows.stage("staged_a", c.kernel, c.a.value, c.m, c.k, None)
        return windows.stage("staged_b", c.kernel, c.b.value, c.n, c.k, c.n[-1])

    def decoded(self, width: int) -> decoding.Panels:
        """`b` in panels of its own type. Shared weights have one width, whatever the tile."""
        width = PANEL_VECTORS * self.lanes if self.is_shared else width
        if (grouping := self.grouping) is None:
            return decoding.panels(self.plain, width, self.k[-1], NIBBLES if self.weight_bits == 4 else 1)
        found = decoding.panels(self.plain, width, grouping.axis, grouping.count)
        is_padded = self.plain.b.load is not None and self.plain.b.mask is TRUE
        return replace(found, value=grouping.word(found.value, grouping.types[1], is_padded))

    @cached_property
    def is_shared(self) -> bool:
        """Whether `b` is weights that other sizes use too."""
        weights = [load.buffer for load in rewrite.loads(self.plain.b.value)]
        return self.constant_weights and any(one.shared and one.size >= _LEAST_SHARED for one in weights)

    def panels(self, side: str, width: int) -> Kernel:
        """Packs an operand as [batch][panel][k][width]."""
        c = self.sum
        value, group = (c.a.value, c.m) if side == "a" else (c.b.value, c.n)
        panel, within = Var("panel", ceil_div(volume(group), width)), Var("within", width)
        position = panel * width + within
        value = arith.select(position < volume(group), rewrite.substitute(value, bind(group, position)), 0)
        return windows.copying(f"packed_{side}", (*c.batch, panel, *self.k, within), value)


@lru_cache(maxsize=512)
def product_of(kernel: Kernel, target: Target, swap: bool) -> Product | None:
    found = recognise(kernel)
    if found is None or 0 in found.sizes or not found.k or found.dtype.bytes < 4:
        return None
    c = found.swapped() if swap else found
    leading = c.b if c.a.constant or windows.find_windows(c.b.value, c.n, c.k)[1] else c.a
    c = replace(c, k=tuple(windows.memory_order(leading.value, c.k)))
    taps = [window.tap for window in windows.find_windows(leading.value, c.m + c.n, c.k)[1]]
    axis = max(reversed(c.k), key=lambda axis: axis not in taps)
    grouping = narrow.grouping(c, axis, target)
    return (
        Product(grouping.applied(c) if grouping else c, costs.lanes_of(target, [c.dtype]), c, grouping) if c.n else None
    )


@lru_cache(maxsize=512)
def shared_product(kernel: Kernel, target: Target) -> tuple[bool, Product] | None:
    """If its weights are also those of other sizes: whether to swap, and the product that has them as `b`.

    Only families that pack them then take the kernel, in panels whose width follows from the weights alone.
    """
    if not any(buffer.shared and buffer.size >= _LEAST_SHARED for buffer in kernel.inputs):
        return None
    for swap in (False, True):
        if (product := product_of(kernel, target, swap)) and product.constant_weights:
            return (swap, product) if product.is_shared else None
    return None


@dataclass(frozen=True)
class ProductTiling:
    """Blocks are counted in tiles. A unit of work is one block of the output, through all of `k`."""

    product: Product
    rows: int
    vectors: int
    a: str  # "direct", "staged", "panels", or "task": copied to scratch space by each unit
    b: str
    block_m: int
    block_n: int
    k_blocks: int
    major: str  # whether consecutive units share their rows ("m") or their columns ("n")
    unroll: int
    prefetch: bool  # the next tile's rows of `a`, and this tile's share of what the epilogue touches

    @property
    def width(self) -> int:
        return self.vectors * self.product.lanes

    @property
    def tiles(self) -> tuple[int, int]:
        _, m, n, _ = self.product.sizes
        return ceil_div(m, self.rows), ceil_div(n, self.width)

    @cached_property
    def rows_in_use(self) -> InUse:
        """Rows are taken with no gaps between them, unless vectors run along them."""
        rows = self.product.in_use("m")
        return rows.with_gaps if self.a == "panels" or self.product.transposed else rows

    @property
    def follows_rows(self) -> bool:
        """Whether the tiles, and the height of the blocks, are fitted to the number of rows at run time."""
        return self.rows_in_use.varies and self.a != "panels" and not self.product.transposed

    @property
    def fetches_weights(self) -> bool:
        """Whether the next block of constant weights is prefetched. Many rows make up for the wait on their own."""
        batches, _, n, k = self.product.sizes
        several = batches > 1 or self.k_blocks > 1 or self.block_n < self.tiles[1]
        large = (
            (self.b == "panels" or self.product.decodes)
            and self.product.constant_weights
            and batches * n * k >= 1 << 15
        )
        return several and large and self.block_m > 1 and as_index(self.rows_in_use.count).lo <= 64 * self.rows

    @property
    def by_lines(self) -> bool:
        """Whether there is a loop over the cache lines of a row, so that prefetches need not name a line twice."""
        last = self.product.k[-1].extent
        is_long = last % _LINE_STEPS == 0 and last >= _LINE_STEPS * max(self.k_blocks, 2)
        return is_long and self.unroll > 1 and (self.prefetch or self.fetches_weights)

    @cached_property
    def digits(self) -> tuple[tuple[int, ...], int]:
        """The extents of the loops over `k`, and how many of the innermost are unrolled. The first is blocked."""
        *outer, last = [axis.extent for axis in self.product.k]
        if last > self.unroll or not outer:
            factor = unroll_factor(last, self.unroll if self.unroll == NIBBLES else min(self.unroll, 4))
            if self.by_lines:
                return (*outer, last // _LINE_STEPS, _LINE_STEPS // factor, factor), 1
            return (*outer, last // factor, factor), 1
        count = max(n for n in range(1, len(outer) + 1) if prod([*outer, last][-n:]) <= self.unroll)
        return (*outer, last), count

    @cached_property
    def depth(self) -> int:
        """Iterations of the first loop over `k` in one block."""
        first, *inner = self.digits[0]
        depth = ceil_div(first, self.k_blocks)
        multiple = lcm(self.pack_group if self.b == "task" else 1, self.product.lanes if self.a == "task" else 1)
        while depth < first and depth * prod(inner) % multiple:
            depth += 1
        return depth

    @property
    def scales_sums(self) -> bool:
        """Whether a block's scale is applied to its sums, if the weights have blocks."""
        return self.product.decodes and self.b == "panels" and self.rows <= 2 and self.product.grouping is None

    @property
    def pack_group(self) -> int:
        return NIBBLES if self.product.weight_bits == 4 else PACK_GROUP

    @property
    def steps(self) -> int:
        """Of one block of `k`."""
        return self.depth * prod(self.digits[0][1:])

    def k_point(self, digits: list[Expr]) -> dict[Var, Expr]:
        axes = self.product.k
        last = flatten(digits[len(axes) - 1 :], self.digits[0][len(axes) - 1 :])
        return dict(zip(axes, [*digits[: len(axes) - 1], last]))


def tiling_of(kernel: Kernel, target: Target, knobs: Knobs) -> ProductTiling:
    product = product_of(kernel, target, knobs["swap"])
    assert product is not None
    return ProductTiling(product, **{name: value for name, value in knobs.items() if name != "swap"})
