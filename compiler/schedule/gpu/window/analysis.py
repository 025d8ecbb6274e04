"""Recognises reductions over windows that keep their channels, such as depthwise convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from compiler.ir import arith, rewrite
from compiler.ir.dtype import INDEX, INT8, INT32, UINT8
from compiler.ir.expr import TRUE, Const, Expr, Load, Op, Var
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel, Reduction
from compiler.ir.rewrite import loads
from compiler.ir.sliding import Slide, slides
from compiler.ir.tensor import reducer
from compiler.schedule.gpu import cost
from compiler.schedule.gpu.access import always_safe


@dataclass(frozen=True, eq=False)
class Windows:
    """A reduction whose terms are made of `operand`, which slides, and of `factors`, which do not."""

    kernel: Kernel
    slides: tuple[Slide, ...]
    operand: Expr  # `select(mask, stored, padding)`, perhaps widened
    mask: Expr
    stored: Expr
    padding: Const
    factors: tuple[Expr, ...]
    extras: tuple[Load, ...]  # the constants of the writes that are the same throughout a tile, such as a bias
    channel: Var | None  # the innermost axis, unless the window slides along it
    instructions: int  # for one term

    @cached_property
    def weights(self) -> list[Load]:
        return loads(*self.factors)

    @cached_property
    def prologue(self) -> int:
        """Instructions for each input."""
        return 0 if isinstance(self.stored, Load) else cost.instructions(self.stored) + len(loads(self.stored))


@lru_cache(maxsize=256)
def analyse(kernel: Kernel) -> Windows | None:
    if len(kernel.reductions) != 1 or any(write.axes for write in kernel.writes) or not volume(kernel.axes):
        return None
    kernel = _in_words(kernel)
    (reduction,) = kernel.reductions
    if not reduction.reducer.commutative or not volume(reduction.axes):
        return None
    parts = [part for source in reduction.sources for part in _factors(source)]
    operand = max(parts, key=lambda part: len(part.vars))
    factors = tuple(dict.fromkeys(part for part in parts if part is not operand and not isinstance(part, Const)))
    fixed = frozenset[Var]().union(*[part.vars for part in factors])
    found = slides([operand], [axis for axis in kernel.axes if axis not in fixed], reduction.axes)
    if len(found) < len(reduction.axes) or not any(slide.overlaps for slide in found):
        return None
    if not loads(operand) or not all(map(always_safe, loads(*factors))) or any(part.dtype is INDEX for part in parts):
        return None
    channel = kernel.axes[-1] if found[-1].axis is not kernel.axes[-1] else None
    each = cost.instructions(*reduction.reducer.combine)
    moving = {*reduction.results, *[slide.axis for slide in found]}
    written = loads(*[write.value for write in kernel.writes])
    extras = [load for load in written if load.buffer.constant and always_safe(load) and not load.vars & moving]
    return Windows(
        kernel, tuple(found), operand, *_masked(operand, channel), factors, tuple(extras), channel, max(each, 1)
    )


def _in_words(kernel: Kernel) -> Kernel:
    """With an extreme of bytes taken as int32, so that each input leaves its word once and not at every comparison."""
    (reduction,) = kernel.reductions
    name, (result, *_) = reduction.reducer.name, reduction.results
    if name not in ("min", "max") or result.dtype not in (INT8, UINT8):
        return kernel
    wide = Var(result.name, dtype=INT32)
    kernel = kernel.changed(lambda value: rewrite.replace(value, {result: arith.cast(wide, result.dtype)}))
    sources = (arith.cast(reduction.sources[0], INT32),)
    return replace(kernel, reductions=(Reduction(reducer(name, INT32), reduction.axes, sources, (wide,)),))


def _factors(source: Expr) -> Sequence[Expr]:
    return source.args if isinstance(source, Op) and source.op == "mul" else [source]


def _masked(operand: Expr, channel: Var | None) -> tuple[Expr, Expr, Const]:
    """The mask, the stored value and the padding."""
    match operand:
        case Op("cast", (inner,)) if arith.holds(operand.dtype, inner) and inner.dtype is not INDEX:
            return _masked(inner, channel)
        case Op("select", (condition, inner, Const() as padding)) if (
            not loads(condition) and channel not in condition.vars
        ):
            return condition, inner, padding
    return TRUE, operand, arith.const(0, operand.dtype)
