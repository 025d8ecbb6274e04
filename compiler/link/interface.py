"""The fields of a manifest that say what an artifact takes, gives and keeps."""

from collections.abc import Sequence
from typing import Any

from compiler.graph.model import Graph, Port
from compiler.ir import formula
from compiler.ir.formula import Formula
from compiler.ir.ports import Role
from compiler.link.ladder import Ladder, Rung

Json = dict[str, Any]


def interface(graphs: Sequence[Graph], ladder: Ladder | None) -> Json:
    if not ladder:
        variants = [{"dims": dict(g.dims), "inputs": _ports(g.inputs), "outputs": _ports(g.outputs)} for g in graphs]
        return {"inputs": _ports(graphs[0].inputs), "outputs": _ports(graphs[0].outputs), "variants": variants}
    sides = {"inputs": ladder.inputs(Role.ARRAY), "outputs": ladder.outputs(Role.ARRAY)}
    return {
        **{side: [_general(ladder, port) for port in ports] for side, ports in sides.items()},
        "variants": [
            {
                "dims": dict(graph.dims),
                **{side: [_in_rung(ladder, rung, port) for port in ports] for side, ports in sides.items()},
                "ranges": {name: list(ends) for name, ends in rung.sizing.ranges.items()},
                "flags": {name: bool(value) for name, value in rung.sizing.flags.items()},
            }
            for graph, rung in zip(graphs, ladder.rungs)
        ],
        "ranges": {each.name: [each.least, each.most] for each in ladder.dimensions},
        "state": [_general(ladder, state.input) | {"output": ladder.name(state.output)} for state in ladder.states],
    }


def context_memory(ladder: Ladder | None) -> dict[str, int]:
    """The most that a context holds beside its arena."""
    if not ladder:
        return {}
    arrays = ladder.inputs(Role.ARRAY) + ladder.outputs(Role.ARRAY)
    return {
        "state_bytes": sum(state.bytes * state.copies for state in ladder.states),
        "staging_bytes": sum(map(ladder.bytes, arrays)),
    }


def _port(port: Port, shape: Sequence[int]) -> Json:
    return {"name": port.name, "shape": list(shape), "dtype": port.buffer.dtype.value}


def _ports(ports: Sequence[Port]) -> list[Json]:
    return [_port(port, port.shape) for port in ports]


def _extent(ladder: Ladder, extent: Formula) -> int | str | None:
    return None if ladder.is_counted(extent) else formula.text(extent) if formula.names(extent) else _number(extent)


def _number(extent: Formula) -> int:
    return int(formula.evaluate(extent, {}))


def _in_rung(ladder: Ladder, rung: Rung, port: int) -> Json:
    form = rung.forms[port]
    return _port(rung.ports[port], form.capacity) | {"extents": [_extent(ladder, each) for each in form.extents]}


def _general(ladder: Ladder, port: int) -> Json:
    """A rung may have a number in the place of a name, so an axis takes the formula with most names."""
    shape = ladder.first_shape(port)
    forms = [rung.forms[port] for rung in ladder.rungs if len(rung.forms[port].capacity) == len(shape)]
    extents = []
    for written in zip(*[form.extents for form in forms]):
        most = max(len(formula.names(extent)) for extent in written)
        fullest = {_extent(ladder, extent) for extent in written if len(formula.names(extent)) == most}
        extents.append(fullest.pop() if len(fullest) == 1 else None)
    capacity = [max(each) for each in zip(*[form.capacity for form in forms])]
    described = _port(ladder.rungs[0].ports[port], shape) | {"extents": extents, "capacity": capacity}
    counted = any(ladder.is_counted(extent) for rung in ladder.rungs for extent in rung.forms[port].extents)
    return described | {"counted": True} if counted else described
