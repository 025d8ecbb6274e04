"""The `reduce` family: one long reduction, with lanes along it. With few outputs it is split into parts, in order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Var
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel, Reduction, Write
from compiler.ir.loop import Program
from compiler.ir.rewrite import combine, substitute
from compiler.schedule.cpu import costs, row
from compiler.schedule.cpu import map as mapping
from compiler.schedule.cpu.product import shared_product
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

_LEAST_PART = 512  # elements of the reduction in each part


@lru_cache(maxsize=256)
def _split(kernel: Kernel, parts: int) -> tuple[Kernel, Kernel]:
    """A kernel that reduces equal parts into workspaces, and one that reduces those and the remainder, and writes."""
    (reduction,) = kernel.reductions
    outer, *inner = reduction.axes
    length, rest = divmod(outer.extent, parts)
    part = Var("part", parts)

    def piece(name: str, start: Expr | int, extent: int) -> Reduction:
        step = Var(name, extent)
        sources = tuple(substitute(source, {outer: step * (extent > 1) + start}) for source in reduction.sources)
        results = tuple(Var(f"{name}{n}", dtype=var.dtype) for n, var in enumerate(reduction.results))
        return Reduction(reduction.reducer, (step, *inner), sources, results)

    axes = (part, *kernel.axes)
    place = flatten(axes, [axis.extent for axis in axes])
    main = piece("within", part * length, length)
    partials = tuple(Buffer(f"partial{n}", var.dtype, volume(axes)) for n, var in enumerate(main.results))
    writes = tuple(Write(buffer, place, var) for buffer, var in zip(partials, main.results))
    first = replace(kernel, outputs=partials, axes=axes, reductions=(main,), writes=writes)

    stages = [replace(reduction, axes=(part,), sources=tuple(buffer[place] for buffer in partials))]
    stages += [piece("left", parts * length, rest)] if rest else []
    totals = combine(reduction.reducer, reduction.results, stages[1].results) if rest else reduction.results
    results = dict(zip(reduction.results, totals))
    writes = tuple(
        replace(w, index=substitute(w.index, results), value=substitute(w.value, results)) for w in kernel.writes
    )
    return first, replace(kernel, inputs=kernel.inputs + partials, reductions=tuple(stages), writes=writes)


def space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if len(kernel.reductions) != 1 or any(write.axes for write in kernel.writes) or not volume(kernel.axes):
        return
    if shared_product(kernel, target):
        return
    axes, outputs = kernel.reductions[0].axes, volume(kernel.axes)
    most = min(axes[0].extent, volume(axes) // _LEAST_PART) if axes and outputs < 256 * target.threads else 1
    # Parts are cut from the capacity, so a sum that is often far shorter stays whole.
    most = 1 if axes and 4 * kernel.limit(axes[0]).lo < axes[0].extent else most
    for split in sorted({1, *[n for n in (target.threads, 8 * target.threads, 64 * target.threads) if n <= most]}):
        if split > 1:
            yield {"split": split, "lanes": "outputs", "unroll": 1, "rows": 1, "tasks": 0}
        if not row.takes(kernel):
            continue
        last = kernel.axes[-1].extent if kernel.axes else 1
        for rows in (1, 2, 4, 8):
            for unroll in (1, 2, 4, 8):
                if rows <= last and rows * unroll <= target.vector_registers // 2:
                    for tasks in costs.task_counts(target, split * outputs // last * ceil_div(last, rows)):
                        yield {"split": split, "lanes": "reduction", "unroll": unroll, "rows": rows, "tasks": tasks}


def estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    if knobs["split"] == 1:
        return row.estimate(kernel, target, knobs)
    first, second = _split(kernel, knobs["split"])
    if knobs["lanes"] == "outputs":
        main = mapping.estimate(first, target, mapping.best(first, target)[0])
    else:
        main = row.estimate(first, target, knobs)
    return replace(main, seconds=main.seconds + mapping.best(second, target)[1] / costs.HERTZ)


def lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    if knobs["split"] == 1:
        return Program(kernel, (row.launch(kernel, target, knobs, "reduce"),))
    first, second = _split(kernel, knobs["split"])
    if knobs["lanes"] == "outputs":
        main = mapping.default_launch(first, target, "parts")
    else:
        main = row.launch(first, target, knobs, "parts")
    return Program(kernel, (main, mapping.default_launch(second, target, "finish")), first.outputs)


FAMILY = Family("reduce", space, estimate, lower)
