"""Rungs that are bounded by hand, so that the runtime is tested apart from the front ends."""

from dataclasses import replace

import numpy as np

from compiler import link
from compiler.ir import arith, tensor
from compiler.ir.dtype import BOOL, FLOAT32, INT32
from compiler.ir.ports import Form, Role, Sizing
from tests.link import models

WIDTH, LONGEST, MOST_BATCH = 4, 12, 3
TOTAL = ("add", "past", "new")


def _sizes(count):
    return tensor.placeholder([count], INT32, "sizes"), Form((count,), (count,), Role.SIZES)


def _sum(extent, size, value):
    k = tensor.axis("k", extent)
    return tensor.reduce("sum", arith.select(arith.cast(k, INT32) < size, value(k), 0.0), [k])


def _workload(inputs, outputs, dims):
    return tensor.Workload("sized", tuple(inputs), tuple(outputs.values()), tuple(outputs), dims)


def rows(least, most):
    """`x[n, WIDTH]` gives its columns' sums and `x + w[:, None]`. `w` has `2 * (n // 2)` elements, so n is even."""
    x, w = tensor.placeholder([most, WIDTH], FLOAT32, "x"), tensor.placeholder([most], FLOAT32, "w")
    sizes, form = _sizes(1)
    outputs = {
        "sums": tensor.compute([WIDTH], lambda j: _sum(most, sizes[0], lambda k: x[k, j]), "sums"),
        "y": tensor.compute([most, WIDTH], lambda i, j: x[i, j] + w[i], "y"),
    }
    matrix, even = Form((most, WIDTH), ("n", WIDTH)), ("mul", 2, ("floordiv", "n", 2))
    inputs = matrix, Form((most,), (even,)), form
    sizing = Sizing({"n": (least, most)}, inputs, (Form((WIDTH,), (WIDTH,)), matrix), ((("floormod", "n", 2), 0),))
    return _workload([x, w, sizes], outputs, {"n": most}), sizing


def positives(most=9):
    """How many of `x[n]` are positive decides how much of `2 * x` comes back."""
    x, (sizes, form) = tensor.placeholder([most], FLOAT32, "x"), _sizes(1)
    found = tensor.compute([1], lambda _: _sum(most, sizes[0], lambda k: arith.select(x[k] > 0.0, 1.0, 0.0)), "found")
    outputs = {
        "y": tensor.compute([most], lambda i: x[i] * 2.0, "y"),
        "count": tensor.compute([1], lambda i: arith.cast(found[i], INT32), "count"),
    }
    results = Form((most,), ("count",)), Form((1,), (1,), Role.COUNT)
    return _workload([x, sizes], outputs, {"n": most}), Sizing({"n": (0, most)}, (Form((most,), ("n",)), form), results)


def appending(least, most, keeps=None):
    """`x[batch, new]` is appended to the state `past[batch, past]`, and `calls[batch]` counts the runs.

    `sums` are those of the rows of `past`, plus `calls`. `all` is the first row of the new state. With `keeps`, the
    rung is for that value of a flag. If it is true, `past` stays as it is, in place, and `all` is empty.
    """
    x, flag = tensor.placeholder([MOST_BATCH * most], FLOAT32, "x"), tensor.placeholder([1], BOOL, "keep")
    past, calls = (
        tensor.placeholder([MOST_BATCH, LONGEST], FLOAT32, "past"),
        tensor.placeholder([MOST_BATCH], FLOAT32, "calls"),
    )
    sizes, form = _sizes(3)

    def joined(b, t):
        step = arith.cast(t, INT32) - sizes[2]
        place = arith.minimum(arith.maximum(arith.cast(b, INT32) * sizes[1] + step, 0), MOST_BATCH * most - 1)
        return arith.select(step < 0, past[b, t], x[place])

    outputs = {
        "sums": tensor.compute([MOST_BATCH], lambda b: _sum(LONGEST, sizes[2], lambda k: past[b, k]), "before"),
        "all": tensor.compute([LONGEST], lambda t: joined(0, t), "all"),
        "present": tensor.compute([MOST_BATCH, LONGEST], joined, "present"),
        "more": tensor.compute([MOST_BATCH], lambda b: calls[b] + 1.0, "more"),
    }
    before = outputs["sums"]
    outputs["sums"] = tensor.compute([MOST_BATCH], lambda b: before[b] + calls[b], "sums")
    cache, counter = (
        Form((MOST_BATCH, LONGEST), ("batch", "past"), Role.STATE),
        Form((MOST_BATCH,), ("batch",), Role.STATE),
    )
    present = replace(cache, extents=("batch", "past" if keeps else TOTAL), becomes="past", in_place=bool(keeps))
    flags = {} if keeps is None else {"keep": keeps}
    sizing = Sizing(
        {"batch": (1, MOST_BATCH), "new": (least, most), "past": (0, LONGEST - 2)},
        (Form((MOST_BATCH, most), ("batch", "new")), *[Form((1,), (1,)) for _ in flags], cache, counter, form),
        (
            Form((MOST_BATCH,), ("batch",)),
            Form((LONGEST,), (0 if keeps else TOTAL,)),
            present,
            replace(counter, becomes="calls"),
        ),
        flags=flags,
    )
    return _workload([x, *[flag for _ in flags], past, calls, sizes], outputs, {"new": most}), sizing


def lowered(rungs, target):
    """No kernel writes a state that stays in place."""
    graphs, programs = models.lowered([workload for workload, _ in rungs], target)
    sized = []
    for graph, (_, sizing) in zip(graphs, rungs):
        kept = {port.buffer for port, form in zip(graph.outputs, sizing.outputs) if form.in_place}
        calls = tuple(call for call in graph.calls if not kept & set(call.outputs))
        sized.append(replace(graph, sizing=sizing, calls=calls))
    return sized, programs


def build(out, target, *rungs, **options):
    return link.write_artifact(out, *lowered(rungs, target), target, **options)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
