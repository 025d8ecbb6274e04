"""Looks up a costly function of one byte, such as a quantised SiLU, in a table of its 256 results."""

from collections.abc import Container
from dataclasses import dataclass, replace

from compiler import reference
from compiler.graph.passes.editing import known_tensors, reads_at, with_replacements
from compiler.graph.passes.quantised import is_byte
from compiler.graph.traits import arithmetic
from compiler.ir import arith
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.rewrite import nodes, transform
from compiler.ir.tensor import Tensor, Workload, constant, define, located, topological

_LOOKUP_COST = 16  # in operations, since a vector's lanes are looked up one by one
_MOST_STEPS = 32
_BYTE = Var("byte", 256)


@dataclass(frozen=True)
class _Function:
    """A tensor is `values` at each element of `source`, counted from the lowest that it can be."""

    source: Tensor
    values: Tensor
    steps: frozenset[Tensor]


def tabulate_bytes(workload: Workload) -> Workload:
    order = topological(workload.outputs)
    known, functions, replacements = known_tensors(order), dict[Tensor, _Function](), {}
    for tensor in order:
        if tensor in known or not tensor.size:
            continue
        if (function := _function(tensor, functions, known)) is None:
            if is_byte(tensor.dtype):
                values = define([_BYTE], arith.cast(_BYTE + tensor.dtype.limits[0], tensor.dtype), tensor.name)
                functions[tensor] = _Function(tensor, values, frozenset())
            continue
        functions[tensor] = function
        if (
            is_byte(tensor.dtype)
            and not isinstance(tensor.body, Read)
            and sum(map(arithmetic, function.steps)) > _LOOKUP_COST
        ):
            with located(tensor.origin):
                table = constant(reference.evaluate([function.values])[0], f"{tensor.name}_table")
                byte = function.source[tensor.axes]
                replacements[tensor] = replace(tensor, body=table[arith.cast(byte, INDEX) - byte.dtype.limits[0]])
    return with_replacements(workload, replacements)


def _only_moves(view: Read) -> bool:
    """Whether it stays within its tensor, as a read that gives 0 elsewhere would not."""
    return all(index.lo >= 0 and index.hi < extent for index, extent in zip(view.args, view.tensor.shape))


def _function(tensor: Tensor, functions: dict[Tensor, _Function], known: Container[Tensor]) -> _Function | None:
    operands = [functions.get(producer) for producer in tensor.producers if producer not in known]
    found = [one for one in operands if one is not None]
    if tensor.body is None or len(found) < len(operands) or len({one.source for one in found}) != 1:
        return None
    if len(steps := frozenset([tensor]).union(*[one.steps for one in found])) > _MOST_STEPS:
        return None
    if isinstance(view := tensor.body, Read) and view.tensor in functions and not reads_at(view, tensor.axes):
        source = found[0].source
        moved = replace(tensor, dtype=source.dtype, body=Read(source, view.args, view.origin))
        return replace(found[0], source=moved) if tensor.size == view.tensor.size and _only_moves(view) else None
    if any(isinstance(node, Reduce) for node in nodes(tensor.body)):
        return None

    def at_byte(node: Expr) -> Expr:
        is_own = isinstance(node, Read) and node.tensor in functions and reads_at(node, tensor.axes)
        return functions[node.tensor].values[_BYTE] if isinstance(node, Read) and is_own else node

    body = transform(tensor.body, at_byte)
    is_left = any(isinstance(node, Read) and node.tensor in functions for node in nodes(body))
    if is_left or body.vars != {_BYTE}:
        return None
    return _Function(found[0].source, define([_BYTE], body, tensor.name), steps)
