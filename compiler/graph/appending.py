"""Lets a chain append to a state and read that state in one launch.

Its links then take what was there before from the state's input, and what is new from a link that computes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from compiler.graph.model import Call, Graph
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.expr import ZERO, Expr, Load
from compiler.ir.index import flatten, stride, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import buffers_in, on_buffers, sizes_in, substitute, transform
from compiler.ir.unfused import Computation


@dataclass(frozen=True)
class Growing:
    """A state that grows in place, along an axis with room for `room` steps of `pitch` elements."""

    before: Buffer
    room: int
    pitch: int


def growing(graph: Graph) -> dict[Buffer, Growing]:
    """By the outputs' buffers."""
    if graph.sizing is None:
        return {}
    found, inputs = {}, {port.name: (port, form) for port, form in zip(graph.inputs, graph.sizing.inputs)}
    for port, form in zip(graph.outputs, graph.sizing.outputs):
        if form.in_place:
            before, old = inputs[form.becomes]
            dims = [dim for dim, (a, b) in enumerate(zip(old.extents, form.extents)) if a != b]
            if len(dims) == 1:
                found[port.buffer] = Growing(before.buffer, form.capacity[dims[0]], prod(form.capacity[dims[0] + 1 :]))
    return found


def appends(kernel: Computation) -> bool:
    """Whether it computes each element of one buffer by itself, and stores them from a run-time position on."""
    if not isinstance(kernel, Kernel) or kernel.reductions or len(kernel.writes) != 1 or kernel.writes[0].axes:
        return False
    index = kernel.writes[0].index
    return bool(sizes_in(index)) and all(stride(index, axis) for axis in kernel.axes)


def reading_apart(members: Sequence[Call[Kernel]], states: Mapping[Buffer, Growing]) -> list[Call[Kernel]]:
    """The same calls, of which none reads what another appends to, and before each append one for what is new."""
    done: list[Call[Kernel]] = []
    pending = list(members)
    while pending:
        call = pending.pop(0)
        if appends(call.kernel) and (state := states.get(call.outputs[0])) is not None:
            done.append(new := _new_elements(call))
            pending = [_reading_both(reader, call, state, new.outputs[0]) for reader in pending]
        done.append(call)
    return done


def _new_elements(append: Call[Kernel]) -> Call[Kernel]:
    kernel, (write,), (state,) = append.kernel, append.kernel.writes, append.outputs
    own = replace(write.buffer, size=volume(kernel.axes))
    dense = replace(write, buffer=own, index=flatten(kernel.axes, [axis.extent for axis in kernel.axes]))
    outputs = (replace(state, name=f"{state.name}_new", size=own.size),)
    return Call(replace(kernel, outputs=(own,), writes=(dense,)), append.inputs, outputs)


def _reading_both(reader: Call[Kernel], append: Call[Kernel], state: Growing, new: Buffer) -> Call[Kernel]:
    if append.outputs[0] not in reader.inputs:
        return reader
    axes = append.kernel.axes
    written = on_buffers(append.kernel.writes[0].index, dict(zip(append.kernel.inputs, append.inputs)))
    own = dict(zip(reader.inputs, reader.kernel.inputs))
    for buffer in (new, *buffers_in(written)):
        taken = {one.name for one in own.values()}
        own.setdefault(buffer, replace(buffer, name=next(f"in{n}" for n in count() if f"in{n}" not in taken)))
    start = on_buffers(substitute(written, dict.fromkeys(axes, ZERO)), own) // state.pitch
    steps = [stride(written, axis) or 1 for axis in axes]

    def element(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer != own[append.outputs[0]]:
            return node
        position = node.index // state.pitch % state.room
        moved = node.index + (arith.maximum(position - start, 0) - position) * state.pitch
        periods = [node.buffer.size, *steps]
        digits = [moved % period // step % axis.extent for axis, step, period in zip(axes, steps, periods)]
        return arith.select(position < start, node, own[new][flatten(digits, [axis.extent for axis in axes])])

    kernel = reader.kernel.changed(lambda value: transform(value, element))
    inputs = tuple(state.before if buffer == append.outputs[0] else buffer for buffer in own)
    return Call(replace(kernel, inputs=tuple(own.values())), inputs, reader.outputs)
