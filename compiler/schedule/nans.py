"""Spares a reduction's max or min the work of keeping a NaN, where the kernel's results show that NaN anyway."""

import math
from collections.abc import Set
from dataclasses import replace
from functools import lru_cache

from compiler.ir import arith
from compiler.ir.expr import FALSE, TRUE, Expr, Op
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import nodes
from compiler.ir.unfused import Computation
from compiler.targets import Target

_NAN = arith.lift(math.nan)
_KEEPING = arith.MATHS | {"add", "sub", "mul", "div", "neg", "abs", "fma", "min", "max", "cast"}


def with_cheap_extremes(kernel: Computation, target: Target) -> Computation:
    """Arm, and CUDA from sm_80, keep a NaN at no cost."""
    is_free = target.sm >= 80 or target.triple.startswith(("aarch64", "arm64"))
    return _cheapened(kernel) if isinstance(kernel, Kernel) and not is_free else kernel


@lru_cache(maxsize=256)
def _cheapened(kernel: Kernel) -> Kernel:
    reductions = list(kernel.reductions)
    for n, reduction in enumerate(reductions):
        how = reduction.reducer
        if how.name in ("max", "min") and how.left[0].dtype.is_float and _shows_anyway(kernel, n):
            pick = arith.apply(f"loose_{how.name}", *how.left, *how.right)
            reductions[n] = replace(reduction, reducer=replace(how, name=f"loose {how.name}", combine=(pick,)))
    unchanged = all(new is old for new, old in zip(reductions, kernel.reductions))
    return kernel if unchanged else replace(kernel, reductions=tuple(reductions))


def _shows_anyway(kernel: Kernel, n: int) -> bool:
    """Whether, with a NaN among the terms of reduction `n`, all that is written from its result is NaN regardless.

    So it is in a softmax, whose sum runs over the same terms.
    """
    extreme = kernel.reductions[n]
    nans: set[Expr] = set()
    doubtful: set[Expr] = set(extreme.results)
    for later in kernel.reductions[n + 1 :]:
        known = nans | set(extreme.sources) if later.axes == extreme.axes else nans
        if later.reducer.name == "sum" and volume(later.axes) and _is_nan(later.sources[0], known):
            nans.update(later.results)
        elif any(source.vars & doubtful for source in later.sources):
            doubtful.update(later.results)
    return all(_is_nan(write.value, nans) or not write.value.vars & doubtful for write in kernel.writes)


def _is_nan(root: Expr, nans: Set[Expr]) -> bool:
    """Whether `root` is certainly NaN when all of `nans` are."""
    known: dict[Expr, Expr | None] = {}
    for node in nodes(root):
        operands = [known[arg] for arg in node.args]
        known[node] = _NAN if node in nans else _outcome(node, operands) if isinstance(node, Op) else None
    return known[root] is _NAN


def _outcome(node: Op, operands: list[Expr | None]) -> Expr | None:
    """NaN, true or false, from what is known of the operands; None if it could be anything."""
    if node.op == "select":
        condition, a, b = operands
        return a if condition is TRUE or a is b else b if condition is FALSE else None
    if node.op == "not" and operands[0] is not None:
        return ~operands[0]
    if _NAN not in operands:
        return None
    if node.op in arith.COMPARISONS:
        return TRUE if node.op == "ne" else FALSE
    return _NAN if node.op in _KEEPING and node.dtype.is_float else None
