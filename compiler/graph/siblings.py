"""Joins products of one tensor with different weights, such as attention's three projections, into one wider product.

At small batches a launch costs more than its arithmetic, and the shared operand is then read or packed once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from compiler.graph.axes import divisions
from compiler.graph.model import Call, Columns, Graph
from compiler.graph.traits import MOST_OPERANDS
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Load, Var
from compiler.ir.index import flatten, parts, stride
from compiler.ir.kernel import Kernel, Write
from compiler.ir.rewrite import loads, substitute, transform

_MOST_JOINED = 64  # each deepens the joined epilogue by a select


def join_siblings(graph: Graph) -> Graph:
    ports = {port.buffer for port in graph.outputs}
    groups: dict[object, list[Call[Kernel]]] = {}
    for call in _calls(graph):
        if (weight := _weight(call)) is not None and call.outputs[0] not in ports:
            (reduction,), theirs = call.kernel.reductions, dict(zip(call.kernel.inputs, call.inputs))
            source = _rebuffer(reduction.sources[0], theirs | {weight.buffer: weight.buffer})
            key = (call.kernel.axes, reduction.axes, source, call.outputs[0].dtype)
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
    if len(kernel.reductions) != 1 or len(kernel.writes) != 1 or len(kernel.axes) < 2 or kernel.writes[0].axes:
        return None
    (reduction,), (write,), column = kernel.reductions, kernel.writes, kernel.axes[-1]
    wide = [load for load in loads(*reduction.sources) if column in load.vars]
    if reduction.reducer.name != "sum" or len(wide) != 1 or write.index is not _row_major(kernel.axes):
        return None
    (weight,), (terms, offset) = wide, parts(wide[0].index)
    is_plain = not offset and {atom for atom, step in terms if step > 0} == {*reduction.axes, column} == weight.vars
    blank = transform(reduction.sources[0], lambda node: Var("w", dtype=node.dtype) if node is weight else node)
    is_constant = all(load.buffer.constant for load in loads(weight, write.value))
    return weight if is_plain and is_constant and column not in blank.vars else None


def _row_major(axes: Sequence[Var]) -> Expr:
    return flatten(axes, [axis.extent for axis in axes])


def _rebuffer(value: Expr, buffers: Mapping[Buffer, Buffer]) -> Expr:
    return transform(value, lambda node: buffers[node.buffer][node.index] if isinstance(node, Load) else node)


def _join(graph: Graph, calls: list[Call[Kernel]]) -> Graph:
    first, width = calls[0], calls[0].kernel.axes[-1].extent
    result = replace(first.outputs[0], size=first.outputs[0].size * len(calls))
    places = {call.outputs[0]: number * width for number, call in enumerate(calls)}
    rest = {id(c): _redirect(c, places, result, width) for c in _calls(graph) if places.keys() & set(c.inputs)}
    before = sum(len(divisions(call.kernel)) for call in _calls(graph) if id(call) in rest)
    if sum(len(divisions(call.kernel)) for call in rest.values()) > before:  # a reader does not follow the rows
        return graph
    joined, weights = _wider(calls, result, graph.constants)
    kept = [call for call in _calls(graph) if call is first or call.outputs[0] not in places]
    new_calls = tuple(joined if call is first else rest.get(id(call), call) for call in kept)
    moved = {
        buffer: replace(graph.stored[buffer], joined=Columns(result, width * len(calls), start, start + width))
        for buffer, start in places.items()
    }
    return replace(graph, calls=new_calls, constants={**graph.constants, **weights}, stored={**graph.stored, **moved})


def _redirect(call: Call[Kernel], places: Mapping[Buffer, int], result: Buffer, width: int) -> Call[Kernel]:
    """A reader of the siblings' outputs, reading their columns of `result` instead."""
    kernel = call.kernel
    starts = {own: places[theirs] for own, theirs in zip(kernel.inputs, call.inputs) if theirs in places}

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in starts:
            return node
        row, column = node.index // width, node.index % width + starts[node.buffer]
        return replace(node.buffer, size=result.size)[row * (width * len(places)) + column]

    kernel = replace(
        kernel,
        inputs=tuple(replace(own, size=result.size) if own in starts else own for own in kernel.inputs),
        reductions=tuple(replace(r, sources=tuple(transform(s, change) for s in r.sources)) for r in kernel.reductions),
        writes=tuple(replace(write, value=transform(write.value, change)) for write in kernel.writes),
    )
    return Call(kernel, tuple(result if buffer in places else buffer for buffer in call.inputs), call.outputs)


def _wider(
    calls: list[Call[Kernel]], result: Buffer, constants: Mapping[Buffer, np.ndarray]
) -> tuple[Call[Kernel], dict[Buffer, np.ndarray]]:
    kernel, (reduction,) = calls[0].kernel, calls[0].kernel.reductions
    column = kernel.axes[-1]
    wide = Var(column.name, column.extent * len(calls))
    weight = _weight(calls[0])
    assert weight is not None
    # The weights keep their order in memory, so that a layout that suited one product suits the joined one.
    order = sorted([*reduction.axes, column], key=lambda axis: -(stride(weight.index, axis) or 0))
    steps = [(stride(weight.index, axis) or 0) * weight.dtype.bytes for axis in order]
    sources = [call.inputs[call.kernel.inputs.index(weight.buffer)] for call in calls]
    flat = [np.ascontiguousarray(constants[source]) for source in sources]
    views = [np.lib.stride_tricks.as_strided(array, [axis.extent for axis in order], steps) for array in flat]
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
        adopt(substitute(call.kernel.writes[0].value, {column: wide - number * column.extent}), call, {})
        for number, call in enumerate(calls)
    ]
    value = ends[-1]
    for number in reversed(range(len(calls) - 1)):
        value = arith.select(wide < (number + 1) * column.extent, ends[number], value)
    axes, output = (*kernel.axes[:-1], wide), replace(result, name="out0")
    origins = tuple(origin for call in calls for origin in call.kernel.origins)
    reductions, writes = (replace(reduction, sources=(source,)),), (Write(output, _row_major(axes), value),)
    joined = Kernel(kernel.name, tuple(inputs.values()), (output,), axes, reductions, writes, origins, labels)
    return Call(joined, tuple(inputs), (result,)), {weights: data}
