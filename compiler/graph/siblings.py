"""Joins products of one tensor with different weights, such as attention's three projections, into one wider product.

At small batches a launch costs more than its arithmetic, and the shared operand is then read or packed once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import cast

import numpy as np

from compiler.graph.axes import canonical, divisions
from compiler.graph.model import Call, Columns, Graph
from compiler.graph.traits import MOST_OPERANDS
from compiler.ir import arith, rewrite
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Const, Expr, Load, Op, Var
from compiler.ir.index import as_index, flatten, parts, stride, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.rewrite import guarded, loads, substitute, transform

_MOST_JOINED = 64  # each deepens the joined epilogue by a select


def join_siblings(graph: Graph) -> Graph:
    ports = {port.buffer for port in graph.outputs}
    groups: dict[object, list[Call[Kernel]]] = {}
    for call in _calls(graph):
        if (weight := _weight(call)) is not None and call.outputs[0] not in ports:
            (reduction,), theirs = call.kernel.reductions, dict(zip(call.kernel.inputs, call.inputs))
            source = _rebuffer(_without(reduction.sources[0], weight), theirs)
            key = (call.kernel.axes[:-1], reduction.axes, source, call.outputs[0].dtype)
            groups.setdefault(key, []).append(call)
    for outputs in (batch for calls in groups.values() for batch in _batches(calls)):
        if len(outputs) > 1:
            graph = _join(graph, [call for call in _calls(graph) if call.outputs[0] in outputs])
    used = {buffer for call in _calls(graph) for buffer in call.inputs}
    return replace(graph, constants={buffer: data for buffer, data in graph.constants.items() if buffer in used})


def _batches(calls: Sequence[Call[Kernel]]) -> Iterator[set[Buffer]]:
    """The outputs of siblings, as many at a time as fit in one kernel."""
    outputs: set[Buffer] = set()
    operands: set[Buffer] = set()
    for call in calls:
        own = set(call.inputs)
        # The weights become one buffer.
        if len(outputs) == _MOST_JOINED or len(operands | own) - len(outputs) > MOST_OPERANDS:
            yield outputs
            outputs, operands = set(), set()
        outputs.add(call.outputs[0])
        operands |= own
    yield outputs


def _calls(graph: Graph) -> Sequence[Call[Kernel]]:
    """A graph that was fused has only kernels."""
    return cast(Sequence[Call[Kernel]], graph.calls)


def _weight(call: Call[Kernel]) -> Load | None:
    """The constant operand, if the call is a sum over it whose columns are its own and whose epilogue is constant."""
    kernel = call.kernel
    if len(kernel.reductions) != 1 or len(kernel.writes) != 1 or not kernel.axes or kernel.writes[0].axes:
        return None
    (reduction,), (write,), column = kernel.reductions, kernel.writes, kernel.axes[-1]
    wide = [load for load in loads(*reduction.sources) if column in load.vars]
    if reduction.reducer.name != "sum" or len(wide) != 1 or write.index is not _row_major(kernel.axes):
        return None
    (weight,), (terms, offset) = wide, parts(wide[0].index)
    is_plain = not offset and {atom for atom, step in terms if step > 0} == {*reduction.axes, column} == weight.vars
    is_constant = all(load.buffer.constant for load in loads(weight, write.value))
    return weight if is_plain and is_constant and column not in _without(reduction.sources[0], weight).vars else None


def _without(source: Expr, weight: Load) -> Expr:
    return rewrite.replace(source, {weight: Var("w", dtype=weight.dtype)})


def _row_major(axes: Sequence[Var]) -> Expr:
    return flatten(axes, [axis.extent for axis in axes])


def _rebuffer(value: Expr, buffers: Mapping[Buffer, Buffer]) -> Expr:
    return transform(value, lambda node: buffers[node.buffer][node.index] if isinstance(node, Load) else node)


def _join(graph: Graph, calls: list[Call[Kernel]]) -> Graph:
    first, edges = calls[0], list(accumulate((call.kernel.axes[-1].extent for call in calls), initial=0))
    result = replace(first.outputs[0], size=volume(first.kernel.axes[:-1]) * edges[-1])
    places = {call.outputs[0]: Columns(result, edges[-1], *edges[n : n + 2]) for n, call in enumerate(calls)}
    rest = {id(call): _redirect(call, places) for call in _calls(graph) if places.keys() & set(call.inputs)}
    before = sum(len(divisions(call.kernel)) for call in _calls(graph) if id(call) in rest)
    if sum(len(divisions(call.kernel)) for call in rest.values()) > before:  # a reader does not follow the rows
        return graph
    joined, weights = _wider(calls, list(places.values()), graph.constants)
    kept = [call for call in _calls(graph) if call is first or call.outputs[0] not in places]
    new_calls = tuple(joined if call is first else rest.get(id(call), call) for call in kept)
    moved = {buffer: replace(graph.stored[buffer], joined=place) for buffer, place in places.items()}
    return replace(graph, calls=new_calls, constants={**graph.constants, **weights}, stored={**graph.stored, **moved})


def _redirect(call: Call[Kernel], places: Mapping[Buffer, Columns]) -> Call[Kernel]:
    """A reader of the siblings' outputs, reading their columns of the joined result instead."""
    kernel = call.kernel
    moved = {own: places[theirs] for own, theirs in zip(kernel.inputs, call.inputs) if theirs in places}

    def redirected(value: Expr) -> Expr:
        guards: dict[Expr, list[tuple[Expr, ...]]] = {}
        for load, facts in guarded(value):
            guards.setdefault(load, []).append(facts)

        def change(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.buffer not in moved:
                return node
            place = moved[node.buffer]
            row, column = _row_and_column(node.index, place.stop - place.start, guards.get(node, [()]))
            return replace(node.buffer, size=place.buffer.size)[row * place.row + column + place.start]

        return transform(value, change)

    reader = replace(
        kernel,
        inputs=tuple(replace(own, size=moved[own].buffer.size) if own in moved else own for own in kernel.inputs),
        reductions=tuple(replace(r, sources=tuple(map(redirected, r.sources))) for r in kernel.reductions),
        writes=tuple(replace(write, value=redirected(write.value)) for write in kernel.writes),
    )
    if len(divisions(reader)) > len(divisions(kernel)):  # an axis may have run on from one row to the next
        reader = canonical(reader)
    return Call(reader, tuple(places[b].buffer if b in places else b for b in call.inputs), call.outputs)


def _row_and_column(index: Expr, width: int, guards: Sequence[Sequence[Expr]]) -> tuple[Expr, Expr]:
    """Wherever all the facts of one of `guards` hold. A part of a concatenation keeps to its row only there."""
    forth: dict[Var, Expr] = {}
    back: dict[Var, Expr] = {}
    for axis in index.vars:
        spans = [_span(axis, facts) for facts in guards]
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        if 0 < stop - start < axis.extent:
            inner = Var(axis.name, stop - start, uid=-1)
            forth[axis], back[inner] = inner + start if inner.extent > 1 else as_index(start), axis - start
    narrowed = substitute(index, forth)
    return substitute(narrowed // width, back), substitute(narrowed % width, back)


def _span(axis: Var, facts: Sequence[Expr]) -> range:
    start, stop = 0, axis.extent
    for fact in arith.conjuncts(arith.all_of(*facts)):
        match fact:
            case Op("lt", (left, Const(limit))) if left is axis:
                stop = min(stop, limit)
            case Op("le", (Const(limit), right)) if right is axis:
                start = max(start, limit)
    return range(start, stop)


def _wider(
    calls: list[Call[Kernel]], places: Sequence[Columns], constants: Mapping[Buffer, np.ndarray]
) -> tuple[Call[Kernel], dict[Buffer, np.ndarray]]:
    kernel, (reduction,) = calls[0].kernel, calls[0].kernel.reductions
    column, result = kernel.axes[-1], places[0].buffer
    wide = Var(column.name, places[0].row)
    weight = _weight(calls[0])
    assert weight is not None
    # The weights keep their order in memory, so that a layout that suited one product suits the joined one.
    order = sorted([*reduction.axes, column], key=lambda axis: -(stride(weight.index, axis) or 0))
    sources, views = [], []
    for call in calls:
        own, axes = _weight(call), [call.kernel.axes[-1] if axis is column else axis for axis in order]
        assert own is not None
        sources.append(call.inputs[call.kernel.inputs.index(own.buffer)])
        flat = np.ascontiguousarray(constants[sources[-1]])
        steps = [(stride(own.index, axis) or 0) * flat.itemsize for axis in axes]
        views.append(np.lib.stride_tricks.as_strided(flat, [axis.extent for axis in axes], steps))
    data = np.concatenate(views, order.index(column))
    weights = Buffer(f"{sources[0].name}_{result.name}", weight.dtype, data.size, constant=True)

    inputs: dict[Buffer, Buffer] = {}  # the graph's: the kernel's
    labels = {"out0": kernel.labels["out0"]}

    def adopt(value: Expr, call: Call[Kernel], instead: Mapping[Buffer, Buffer]) -> Expr:
        theirs = dict(zip(call.kernel.inputs, call.inputs)) | dict(instead)
        for load in loads(value):
            buffer = theirs[load.buffer]
            own = inputs.setdefault(buffer, replace(buffer, name=f"in{len(inputs)}"))
            labels.setdefault(own.name, call.kernel.labels[load.buffer.name])
        return _rebuffer(value, {old: inputs[new] for old, new in theirs.items() if new in inputs})

    load = weight.buffer[_row_major([wide if axis is column else axis for axis in order])]
    source = adopt(
        transform(reduction.sources[0], lambda n: load if n is weight else n), calls[0], {weight.buffer: weights}
    )
    ends = [
        adopt(substitute(call.kernel.writes[0].value, {call.kernel.axes[-1]: wide - place.start}), call, {})
        for call, place in zip(calls, places)
    ]
    value = ends[-1]
    for number in reversed(range(len(calls) - 1)):
        value = arith.select(wide < places[number].stop, ends[number], value)
    outer, output = (*kernel.axes[:-1], wide), replace(result, name="out0")
    origins = tuple(origin for call in calls for origin in call.kernel.origins)
    reductions, writes = (replace(reduction, sources=(source,)),), (Write(output, _row_major(outer), value),)
    joined = Kernel(kernel.name, tuple(inputs.values()), (output,), outer, reductions, writes, origins, labels)
    return Call(joined, tuple(inputs), (result,)), {weights: data}
