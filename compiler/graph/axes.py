"""Brings a kernel's axes into the canonical form that `Kernel` describes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from compiler.ir import arith
from compiler.ir.dtype import INDEX
from compiler.ir.expr import ZERO, Const, Expr, Linear, Op, Var
from compiler.ir.index import as_index, parts, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads, nodes, substitute


def canonical(kernel: Kernel) -> Kernel:
    kernel = _drop_units(kernel)
    while (split := _split_one(kernel)) is not None:
        kernel = split
    reductions = [
        replace(r, axes=_by_memory(r.axes, r.sources)) if r.reducer.commutative else r for r in kernel.reductions
    ]
    kernel = replace(kernel, reductions=tuple(reductions))
    while (merged := _merge_one(kernel)) is not None:
        kernel = merged
    names = {axis: Var(f"i{n}", axis.extent) for n, axis in enumerate(kernel.axes)}
    names |= {axis: Var(f"r{n}", axis.extent) for nest in _nests(kernel)[1:] for n, axis in enumerate(nest)}
    return _change(kernel, names, {axis: (name,) for axis, name in names.items()})


def _nests(kernel: Kernel) -> list[tuple[Var, ...]]:
    return [kernel.axes, *[r.axes for r in kernel.reductions], *[w.axes for w in kernel.writes]]


def _change(kernel: Kernel, values: Mapping[Var, Expr], successors: Mapping[Var, tuple[Var, ...]]) -> Kernel:
    def axes(old: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(new for axis in old for new in successors.get(axis, (axis,)))

    def put(value: Expr) -> Expr:
        return substitute(value, values)

    reductions = [replace(r, axes=axes(r.axes), sources=tuple(map(put, r.sources))) for r in kernel.reductions]
    writes = [replace(w, axes=axes(w.axes), index=put(w.index), value=put(w.value)) for w in kernel.writes]
    limits = _limits(kernel, successors)
    return replace(kernel, axes=axes(kernel.axes), reductions=tuple(reductions), writes=tuple(writes), limits=limits)


def _limits(kernel: Kernel, successors: Mapping[Var, tuple[Var, ...]]) -> dict[Var, Expr]:
    """An axis that is split leaves its limit to the outer part. Where several take one name, the largest holds."""
    limits: dict[Var, Expr] = {}
    for old in dict.fromkeys(axis for nest in _nests(kernel) for axis in nest) if kernel.limits else ():
        if new := successors.get(old, (old,)):
            part = volume(new[1:])
            limit = (kernel.limit(old) + part - 1) // part if old in kernel.limits else as_index(new[0].extent)
            limits[new[0]] = arith.maximum(limits.get(new[0], limit), limit)
    return {axis: limit for axis, limit in limits.items() if limit.lo < axis.extent}


def _drop_units(kernel: Kernel) -> Kernel:
    units = [axis for nest in _nests(kernel) for axis in nest if axis.extent == 1]
    return _change(kernel, dict.fromkeys(units, ZERO), dict.fromkeys(units, ()))


def divisions(kernel: Kernel) -> list[tuple[Expr, int]]:
    found = []
    for node in nodes(*kernel.expressions):
        match node:
            case Op("floordiv" | "floormod", (dividend, Const(divisor))) if node.dtype is INDEX:
                found.append((dividend, divisor))
    return found


def _split_one(kernel: Kernel) -> Kernel | None:
    before = divisions(kernel)
    for dividend, divisor in before:
        for axis, weight in parts(dividend)[0]:
            size = divisor // abs(weight)
            if isinstance(axis, Var) and divisor % weight == 0 and 1 < size < axis.extent and axis.extent % size == 0:
                outer, inner = Var(f"{axis.name}o", axis.extent // size), Var(f"{axis.name}i", size)
                split = _change(kernel, {axis: outer * size + inner}, {axis: (outer, inner)})
                if len(divisions(split)) < len(before):
                    return split
                # A shifted division stays, but of the inner axis alone: a transposed convolution's phase.
                if kernel.reductions and dividend.vars == {axis} and abs(weight) == 1 and axis in kernel.axes:
                    return split
    return None


def _by_memory(axes: tuple[Var, ...], sources: Sequence[Expr]) -> tuple[Var, ...]:
    """The order that walks the largest run-time operand forwards."""
    varying = [load for load in loads(*sources) if not load.buffer.constant and load.vars.issuperset(axes)]
    if not varying:
        return axes
    index = max(varying, key=lambda load: load.buffer.size).index
    steps = {axis: stride(index, axis) for axis in axes}
    return axes if None in steps.values() else tuple(sorted(axes, key=lambda axis: -abs(steps[axis] or 0)))


def _merge_one(kernel: Kernel) -> Kernel | None:
    # An axis that is itself a root or the operand of an operation has a weight of 1 there.
    sums = [dict(node.terms) for node in nodes(*kernel.expressions) if isinstance(node, Linear)]
    sums += [{axis: 1} for axis in _bare(kernel)]
    for nest in _nests(kernel):
        for outer, inner in pairwise(nest):
            is_flat = all(weights.get(outer, 0) == weights.get(inner, 0) * inner.extent for weights in sums)
            if is_flat and inner not in kernel.limits:
                both = Var(f"{inner.name}m", outer.extent * inner.extent)
                merged = _change(kernel, {outer: ZERO, inner: both}, {outer: (), inner: (both,)})
                own = {both: kernel.limits[outer] * inner.extent} if outer in kernel.limits else {}
                return replace(merged, limits={**merged.limits, **own})
    return None


def _bare(kernel: Kernel) -> Iterator[Expr]:
    roots = kernel.expressions
    operands = [arg for node in nodes(*roots) if not isinstance(node, Linear) for arg in node.args]
    return (node for node in roots + operands if isinstance(node, Var))
