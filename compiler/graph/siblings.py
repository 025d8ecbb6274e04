"""Joins products of one tensor with different weights, such as attention's three projections, into one wider product.

At small batches a launch costs more than its arithmetic, and the shared operand is then read or packed once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from compiler.ir.rewrite import buffers_in, guarded, loads, nodes, substitute, transform

_MOST_JOINED = 64  # each deepens the joined epilogue by a select
_MOST_MERGED, _MOST_LACKING = 10, 4  # constants in an epilogue that is matched with the others; those that one lacks


def join_siblings(graph: Graph) -> Graph:
    ports = {port.buffer for port in graph.outputs}
    groups: dict[object, list[Call[Kernel]]] = {}
    for call in _calls(graph):
        if (weights := _weights(call)) and call.outputs[0] not in ports:
            groups.setdefault(_key(call, weights), []).append(call)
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


def _weights(call: Call[Kernel]) -> list[Load]:
    """What the constant operand loads, if the call is a sum over that, and only constants vary along its columns."""
    kernel = call.kernel
    if len(kernel.reductions) != 1 or len(kernel.writes) != 1 or not kernel.axes or kernel.writes[0].axes:
        return []
    (reduction,), (write,), column = kernel.reductions, kernel.writes, kernel.axes[-1]
    if reduction.reducer.name != "sum" or write.index is not _row_major(kernel.axes) or column in kernel.limits:
        return []
    source, axes = reduction.sources[0], {*reduction.axes, column}
    weights = loads(*[node for node in nodes(source) if column in node.vars and rewrite.is_constant(node)])
    is_plain = all(_is_plain(load, column) and load.vars <= axes for load in weights)
    if not is_plain or not any(load.vars == axes for load in weights) or column in _without(source, weights).vars:
        return []
    return [] if any(column in load.vars and not load.buffer.constant for load in loads(write.value)) else weights


def _is_plain(load: Load, column: Var) -> bool:
    """Whether it is a number, or has an element for each column and each value of its index's other terms."""
    terms, offset = parts(load.index)
    reach = offset + sum(atom.hi * step for atom, step in terms)
    is_inside = offset >= 0 and reach < load.buffer.size and all(atom.lo == 0 < step for atom, step in terms)
    return is_inside and not buffers_in(load.index) and (not terms or (not offset and bool(stride(load.index, column))))


def _key(call: Call[Kernel], weights: Sequence[Load]) -> object:
    """Equal for siblings. Their epilogues read the same run-time values, which are thus there when the first runs."""
    kernel, given = call.kernel, _given(call)
    source = _rebuffer(_without(kernel.reductions[0].sources[0], weights), given)
    terms = tuple(frozenset(atom for atom, _ in parts(load.index)[0]) - {kernel.axes[-1]} for load in weights)
    varying = frozenset(given[buffer] for buffer in buffers_in(kernel.writes[0].value) if not buffer.constant)
    axes = kernel.axes[:-1], kernel.reductions[0].axes
    return axes, source, terms, varying, call.outputs[0].dtype, *_limits(call).items()


def _limits(call: Call[Kernel]) -> dict[Var, Expr]:
    return {axis: _rebuffer(limit, _given(call)) for axis, limit in call.kernel.limits.items()}


def _without(value: Expr, taken: Sequence[Load]) -> Expr:
    return rewrite.replace(value, {load: _blank(number, load) for number, load in enumerate(taken)})


def _blank(number: int, load: Load) -> Var:
    return Var("w", dtype=load.dtype, uid=number)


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
    result, wide = places[0].buffer, Var(kernel.axes[-1].name, places[0].row)
    columns, own = [call.kernel.axes[-1] for call in calls], _weights(calls[0])
    joiner = _Joiner(columns, wide, constants, result.name)
    alike = zip(*[[_given(call)[load.buffer][load.index] for load in _weights(call)] for call in calls])
    filled = {_blank(number, own[number]): joiner.joined(each) for number, each in enumerate(alike)}
    source = substitute(_rebuffer(_without(reduction.sources[0], own), _given(calls[0])), filled)
    ends = [_rebuffer(call.kernel.writes[0].value, _given(call)) for call in calls]
    merged, made = _merged(ends, joiner), joiner.made
    value = _selected(ends, columns, wide, places) if merged is None else merged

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
    fallback = next((call.kernel.fallback for call in calls if call.kernel.fallback), "")
    joined = replace(joined, limits={a: _rebuffer(limit, inputs) for a, limit in limits.items()}, fallback=fallback)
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


@dataclass
class _Joiner:
    """Puts the siblings' constants side by side."""

    columns: Sequence[Var]
    wide: Var
    constants: Mapping[Buffer, np.ndarray]
    name: str
    # The new buffers, each with its data and the buffer that it is named after.
    made: dict[Buffer, tuple[np.ndarray, Buffer]] = field(default_factory=dict)

    def joined(self, values: Sequence[Expr]) -> Expr:
        """A load that gives each sibling's value, a load or a number, in its columns."""
        model, column = max(zip(values, self.columns), key=lambda one: (len(one[0].vars), isinstance(one[0], Load)))
        assert isinstance(model, Load)
        # Weights keep their order in memory, so that a layout that suited one product suits the joined one.
        order = [atom for atom, _ in parts(model.index)[0]] or [column]
        views = [
            self._view(value, [own if atom is column else atom for atom in order])
            for value, own in zip(values, self.columns)
        ]
        if not model.vars and len({view[:1].tobytes() for view in views}) == 1:
            return model
        data = np.concatenate(views, order.index(column))
        buffer = replace(model.buffer, name=f"{model.buffer.name}_{self.name}_{len(self.made)}", size=data.size)
        self.made[buffer] = data, model.buffer
        return buffer[flatten([self.wide if atom is column else atom for atom in order], data.shape)]

    def _view(self, value: Expr, order: Sequence[Expr]) -> np.ndarray:
        shape = [atom.hi + 1 for atom in order]
        if isinstance(value, Const):
            return np.full(shape, value.value, value.dtype.numpy)
        assert isinstance(value, Load)
        terms, offset = parts(value.index)
        flat = np.ascontiguousarray(self.constants[value.buffer]).reshape(-1)
        steps = [dict(terms).get(atom, 0) * flat.itemsize for atom in order]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8).data, offset * flat.itemsize, steps)


def _merged(ends: Sequence[Expr], joiner: _Joiner) -> Expr | None:
    """One epilogue for all, if they differ only in their constants. Where one lacks some, it gets zeros or ones."""
    common = {x for x in loads(ends[0]) if x.vars.isdisjoint(joiner.columns) and all(x in loads(end) for end in ends)}
    owned = [[load for load in loads(end) if load not in common] for end in ends]
    model, slots = max(zip(ends, owned), key=lambda one: len(one[1]))
    is_plain = all(
        load.buffer.constant and (load.index is column or isinstance(load.index, Const))
        for own, column in zip(owned, joiner.columns)
        for load in own
    )
    if not is_plain or len(slots) > _MOST_MERGED or _without(model, slots).vars & {*joiner.columns}:
        return None
    fills = []
    for end, own in zip(ends, owned):
        fitting = (one for one in _fillings(slots, own) if rewrite.replace(model, dict(zip(slots, one))) is end)
        if (found := next(fitting, None)) is None:
            return None
        fills.append(found)
    return rewrite.replace(model, {slot: joiner.joined(each) for slot, each in zip(slots, zip(*fills))})


def _fillings(slots: Sequence[Load], own: Sequence[Load]) -> Iterator[tuple[Expr, ...]]:
    """The ways to put `own` into the slots in order, with zeros or ones in the others."""
    if not slots:
        yield ()
        return
    if own and own[0].dtype is slots[0].dtype:
        yield from ((own[0], *rest) for rest in _fillings(slots[1:], own[1:]))
    for value in (0, 1) if 0 < len(slots) - len(own) <= _MOST_LACKING else ():
        yield from ((arith.const(value, slots[0].dtype), *rest) for rest in _fillings(slots[1:], own))
