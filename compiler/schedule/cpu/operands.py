"""The operands of a blocked matrix product, and their packing into panels in each run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.index import bind, flatten, stride, volume
from compiler.ir.loop import Launch
from compiler.ir.rewrite import loads, substitute
from compiler.schedule.cpu import loops
from compiler.schedule.cpu.product import ProductTiling
from compiler.schedule.cpu.tile import Tile
from compiler.schedule.in_use import Count, InUse, pieces
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


@dataclass(frozen=True)
class Side:
    """An operand: `value` in the kernel's axes, unless `packed` holds it as panels of `width` along `group`."""

    value: Expr
    group: tuple[Var, ...]
    width: int
    packed: Buffer | None = None
    weights: Load | None = None  # the access of the narrow panels that `value` decodes

    @property
    def panels(self) -> int:
        return ceil_div(volume(self.group), self.width)


def steps_in_use(tiling: ProductTiling) -> Count:
    """Iterations of the first loop over `k`."""
    first = tiling.product.k[0]
    return pieces(tiling.product.sum.kernel.limit(first), first.extent // tiling.digits[0][0])


def pack(
    b: Builder,
    tiling: ProductTiling,
    side: Side,
    batch: Expr,
    panels: tuple[Expr, int],
    steps: tuple[Expr, int],
    place: Callable[[Expr, Expr], Expr],
) -> None:
    """Packs one block, given as its number and size in panels and in steps. `place(panel, step)` says where to."""
    product, total = tiling.product, tiling.product.sizes[3]
    assert side.packed is not None
    together = tiling.pack_group
    used = InUse.of(side.group, product.sum.kernel.limit).with_gaps.count
    groups = pieces(steps_in_use(tiling) * prod(tiling.digits[0][1:]), together)
    over_panels = loops.block(b, "panel", *panels, pieces(used, side.width))
    over_groups = loops.block(b, "group", steps[0], ceil_div(steps[1], together), groups)
    along_panels = any(stride(load.index, axis) == 1 for load in loads(side.value) for axis in side.group[-1:])
    with ExitStack() as stack:
        # The loop that follows the source's memory goes inside.
        if along_panels:
            group, panel = stack.enter_context(over_groups), stack.enter_context(over_panels)
        else:
            panel, group = stack.enter_context(over_panels), stack.enter_context(over_groups)
        for first, width in loops.tiles(b, panel, side.width, volume(side.group)):
            for step, count in loops.tiles(b, group, together, total):
                lanes = product.lanes if width >= product.lanes or along_panels else min(4, product.lanes)
                for within, column in Tile(count, width, lanes).cells(b):
                    point = {**product.sum.at(batch=batch), **bind(product.k, step + within)}
                    point.update(bind(side.group, first + column))
                    for load in loops.far_loads((side.value,), product.k):
                        loops.prefetch(b, load.buffer, substitute(load.index, point))
                    value = substitute(side.value, point)
                    b.store(side.packed, place(panel, group * together + within) + column, value)


def pack_launch(tiling: ProductTiling, side: Side, target: Target) -> Launch:
    assert side.packed is not None
    b, (batches, _, _, total) = Builder(), tiling.product.sizes
    panels, steps = min(side.panels, 16), min(ceil_div(total, tiling.pack_group), 64) * tiling.pack_group
    used = tiling.product.in_use("batch")
    grid = [used.count, ceil_div(side.panels, panels), ceil_div(total, steps)]
    with loops.shared_out(b, grid, 4 * target.threads) as (number, across, down):
        batch = used.place(number)

        def place(panel: Expr, step: Expr) -> Expr:
            return flatten([batch, panel, step], [batches, side.panels, total]) * side.width

        pack(b, tiling, side, batch, (across, panels), (down, steps), place)
    return b.finish(side.packed.name.replace("packed", "pack"))
