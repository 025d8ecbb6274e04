"""Joins products of one tensor with different weights, such as attention's three projections, into one wider product.

At small batches a launch costs more than its arithmetic, and the shared operand is then read or packed once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, product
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
_MOST_MERGED = 4  # constants in an epilogue that is matched with the others


def join_siblings(graph: Graph) -> Graph:
    ports = {port.buffer for port in graph.outputs}
    groups: dict[object, list[Call[Kernel]]] = {}
    for call in _calls(graph):
        if (weight := _weight(call)) is not None and call.outputs[0] not in ports:
            (reduction,) = call.kernel.reductions
            source = _rebuffer(_without(reduction.sources[0], weight), _given(call))
            key = (call.kernel.axes[:-1], reduction.axes, source, call.outputs[0].dtype, *_limits(call).items())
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
    is_constant = rewrite.is_constant(weight, write.value) and column not in kernel.limits
    return weight if is_plain and is_constant and column not in _without(reduction.sources[0], weight).vars else None


def _limits(call: Call[Kernel]) -> dict[Var, Expr]:
    return {axis: _rebuffer(limit, _given(call)) for axis, limit in call.kernel.limits.items()}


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
    weights = replace(sources[0], name=f"{sources[0].name}_{result.name}", size=data.size)

    load, whole = (
        weights[_row_major([wide if axis is column else axis for axis in order])],
        Var("w", dtype=weight.dtype),
    )
    source = substitute(_rebuffer(_without(reduction.sources[0], weight), _given(calls[0])), {whole: load})
    ends = [_rebuffer(call.kernel.writes[0].value, _given(call)) for call in calls]
    columns = [call.kernel.axes[-1] for call in calls]
    value, made = _merged(ends, columns, wide, constants, result.name) or (_selected(ends, columns, wide, places), {})
    made |= {weights: (data, sources[0])}

    known = {_given(c)[own]: c.kernel.labels[own.name] for c in calls for own in c.kernel.inputs}
    known |= {buffer: known[first] for buffer, (_, first) in made.items()}
    limits = _limits(calls[0])
    used = rewrite.buffers_in(source, value, *limits.values())
    inputs = {buffer: replace(buffer, name=f"in{number}") for number, buffer in enumerate(used)}
    labels = {"out0": kernel.labels["out0"]} | {own.name: known[buffer] for buffer, own in inputs.items()}
    outer, output = (*kernel.axes[:-1], wide), replace(result, name="out0")
    origins = tuple(origin for call in calls for origin in call.kernel.origins)
    reductions = (replace(reduction, sources=(_rebuffer(source, inputs),)),)
    writes = (Write(output, _row_major(outer), _rebuffer(value, inputs)),)
    joined = Kernel(kernel.name, tuple(inputs.values()), (output,), outer, reductions, writes, origins, labels)
    joined = replace(joined, limits={axis: _rebuffer(limit, inputs) for axis, limit in limits.items()})
    return Call(joined, tuple(inputs), (result,)), {buffer: array for buffer, (array, _) in made.items()}


def _given(call: Call[Kernel]) -> dict[Buffer, Buffer]:
    return dict(zip(call.kernel.inputs, call.inputs))


def _selected(ends: Sequence[Expr], columns: Sequence[Var], wide: Var, places: Sequence[Columns]) -> Expr:
    """Each epilogue in its own columns."""
    moved = [substitute(end, {column: wide - place.start}) for end, column, place in zip(ends, columns, places)]
    value = moved[-1]
    for end, place in zip(moved[-2::-1], places[-2::-1]):
        value = arith.select(wide < place.stop, end, value)
    return value


def _merged(
    ends: Sequence[Expr], columns: Sequence[Var], wide: Var, constants: Mapping[Buffer, np.ndarray], name: str
) -> tuple[Expr, dict[Buffer, tuple[np.ndarray, Buffer]]] | None:
    """One epilogue for all, if they differ only in biases and scales: where one has none, it gets zeros or ones.

    With it come its constants, each with its data and the buffer that it is named after.
    """
    model = max(ends, key=lambda end: len(loads(end)))
    slots = [load for load in loads(model) if load.vars or any(load not in loads(end) for end in ends)]
    is_plain = all(load.index is column or not load.vars for end, column in zip(ends, columns) for load in loads(end))
    blank = rewrite.replace(model, {slot: Var("slot", dtype=slot.dtype, uid=n) for n, slot in enumerate(slots)})
    if not is_plain or len(slots) > _MOST_MERGED or blank.vars & {*columns} or all(end is model for end in ends):
        return None
    pieces: list[list[np.ndarray]] = []
    for end, column in zip(ends, columns):
        options = [[*[x for x in loads(end) if x.dtype is slot.dtype], *_neutral(slot)] for slot in slots]
        fills = next((one for one in product(*options) if rewrite.replace(model, dict(zip(slots, one))) is end), None)
        if fills is None:
            return None
        pieces.append([np.broadcast_to(_values(fill, constants), column.extent) for fill in fills])
    buffers = [
        replace(slot.buffer, name=f"{slot.buffer.name}_{name}_{n}", size=wide.extent) for n, slot in enumerate(slots)
    ]
    value = rewrite.replace(model, {slot: buffer[wide] for slot, buffer in zip(slots, buffers)})
    arrays = [np.concatenate(parts) for parts in zip(*pieces)]
    return value, {buffer: (array, slot.buffer) for buffer, array, slot in zip(buffers, arrays, slots)}


def _neutral(slot: Load) -> list[Expr]:
    return [arith.const(value, slot.dtype) for value in (0, 1)]


def _values(fill: Expr, constants: Mapping[Buffer, np.ndarray]) -> np.ndarray:
    if isinstance(fill, Load):
        return constants[fill.buffer].reshape(-1)[fill.index.lo : fill.index.hi + 1]
    assert isinstance(fill, Const)
    return np.array(fill.value, fill.dtype.numpy)
