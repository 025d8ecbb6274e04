"""Walks a model's nodes and turns each into tensor expressions."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from compiler.findings import Code, Finding, Origin, finding
from compiler.frontend.ladder import FIXED_ADVICE, Rung, can_split, needs_fixed
from compiler.frontend.onnx import functions
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.contrib import contributed
from compiler.frontend.onnx.model import EXPORT_AGAIN, Model, domain, opsets, subgraphs, to_array, type_advice, uses
from compiler.frontend.onnx.node import Node, TooLarge, Unsupported
from compiler.frontend.onnx.operators import OPERATORS
from compiler.ir import sizes
from compiler.ir.dtype import DType
from compiler.ir.rewrite import sizes_in
from compiler.ir.sizes import Undecided
from compiler.ir.tensor import Tensor, located
from compiler.options import MAX_EXTENT, MAX_RANK

MAX_NODES = 100_000  # after functions are expanded and loops unrolled
MAX_DEPTH = 32
# What the operators, NumPy and ONNX's expansions raise for shapes, types and attributes that do not fit together.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError)


@dataclass(frozen=True)
class Scope:
    """The names in force in the main graph, a subgraph or a function's body."""

    values: ChainMap[str, Tensor | np.ndarray]  # a weight stays an array until it is read
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]
    name: str = ""  # of the main graph's tensor that is being computed
    depth: int = 0


@dataclass(frozen=True)
class Imported:
    """`values` has the main graph's tensors by name, without those that a failed node stands in the way of."""

    values: Mapping[str, Tensor]
    findings: list[Finding]


def import_graph(model: Model, inputs: Iterable[Tensor], constants: Constants, rung: Rung | None = None) -> Imported:
    """Import a sorted model. It goes on past a failed node; a node that lacks an input is only looked up.

    With a `rung`, it raises Undecided or NeedsFlag where that must be split.
    """
    importer = _Importer(model, replace(constants, flags=rung.flags if rung else None))
    scope = Scope(ChainMap({**model.weights, **{x.name: x for x in inputs}}), opsets(model.proto.opset_import), {})
    findings = []
    for node in model.graph.node:
        origin = Origin(node=node.name)
        subject = f"{node.op_type} (node {node.name!r})"
        try:
            importer.look_up(node, scope.opsets)
            if importer.count <= MAX_NODES and all(name in scope.values for name in uses(node)):
                with located(origin):
                    importer.convert(node, replace(scope, name=next(filter(None, node.output))))
        except Unsupported as reason:
            findings.append(finding(Code.UNSUPPORTED, f"{subject} is not supported: {reason}.", reason.advice, origin))
        except Undecided as undecided:
            if rung and can_split(undecided):
                raise
            message = f"{subject} is not supported: it {needs_fixed(undecided, rung or Rung({}))}."
            advice = FIXED_ADVICE if all(map(sizes.is_given, sizes_in(undecided.value))) else ""
            findings.append(finding(Code.UNSUPPORTED, message, advice, origin))
        except (TooLarge, MemoryError) as reason:
            message = f"{subject} is too large: {str(reason) or 'it does not fit in memory'}."
            findings.append(finding(Code.LIMIT, message, "Give smaller sizes, or cut the model before it.", origin))
        except MALFORMED as reason:
            given = [scope.values.get(name) for name in node.input]
            types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in given[:8] if x is not None)
            message = f"{subject} cannot take {f'the inputs {types}' if types else 'its attributes'}: {reason}."
            if _has_unrelated_counts(given):
                message = f"{subject} is not supported: it joins sizes that only the data can show to agree ({types})."
                findings.append(finding(Code.UNSUPPORTED, message, "", origin))
                continue
            advice = f"Check the sizes given for the inputs. {EXPORT_AGAIN}"
            findings.append(finding(Code.INVALID, message, advice, origin))
    for value in model.graph.output:
        try:
            if value.name in scope.values:
                scope.values[value.name] = result = importer.tensor(value.name, scope)
                if result.dtype.is_nibble:
                    advice = "Cast it to 8 bits in the model, or end the model after it is dequantised."
                    raise Unsupported(f"it has the type {result.dtype}", advice)
        except Unsupported as reason:
            message = f"The output {value.name!r} is not supported: {reason}."
            findings.append(finding(Code.UNSUPPORTED, message, reason.advice))
    return Imported({name: x for name, x in scope.values.items() if isinstance(x, Tensor)}, findings)


class _Importer:
    def __init__(self, model: Model, constants: Constants) -> None:
        self.constants = constants
        self.functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
        self.supported: set[tuple[str, str, str]] = set()
        self.count = 0

    def look_up(self, node: NodeProto, versions: Mapping[str, int], depth: int = 0) -> None:
        """Raises Unsupported unless the node, and every node inside it, has a definition."""
        _require_depth(depth)
        key = (node.domain, node.op_type, node.overload)
        if function := self.functions.get(key):
            inner = [] if key in self.supported else list(function.node)
            versions = {**versions, **opsets(function.opset_import)}
        else:
            functions.schema_of(node, versions)
            inner = [part for graph in subgraphs(node) for part in graph.node]
        for part in inner:
            try:
                self.look_up(part, versions, depth + 1)
            except Unsupported as reason:
                raise Unsupported(f"it holds {part.op_type}, and {reason}", reason.advice) from None
        self.supported.add(key)

    def tensor(self, name: str, scope: Scope) -> Tensor:
        if name not in scope.values:
            raise ValueError(f"nothing defines {name!r}")
        if isinstance(value := scope.values[name], Tensor):
            return value
        if value.dtype.name not in DType.__members__.values():
            kind = "string" if value.dtype.kind == "O" else value.dtype.name
            raise Unsupported(f"{name!r} has the type {kind}", type_advice(kind))
        return self.constants.share(value, name)

    def convert(self, node: NodeProto, scope: Scope) -> None:
        """Put the node's results into the scope."""
        self.count += 1
        if self.count > MAX_NODES:
            raise TooLarge(f"with it the model has over {MAX_NODES:,} nodes, functions and loops written out")
        node = functions.bound(node, scope.arguments)
        inputs = [self.tensor(name, scope) if name else None for name in node.input]
        results = self._results(node, inputs, scope)
        if any(node.output[len(results) :]):
            raise Unsupported(f"only its first {len(results)} outputs can be computed")
        named = {name: result for name, result in zip(node.output, results) if name}
        for result in named.values():
            shape = list(map(sizes.most, result.shape))
            if any(sizes.falls_short(extent, 0) for extent in result.shape):
                raise ValueError(f"its result would have the shape {list(result.shape)}")
            if len(result.shape) > MAX_RANK or max((math.prod(shape), *shape)) > MAX_EXTENT:
                limits = f"{MAX_RANK} dimensions and {MAX_EXTENT:,} elements"
                raise TooLarge(f"its result has the shape {list(result.shape[:20])}; the limits are {limits}")
        is_constant = all(x is None or self.constants.is_known(x) for x in inputs) and not subgraphs(node)
        scope.values.update({name: self.constants.fold(x) if is_constant else x for name, x in named.items()})

    def _results(self, node: NodeProto, inputs: Sequence[Tensor | None], scope: Scope) -> Sequence[Tensor]:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, scope)
        schema = functions.schema_of(node, scope.opsets)
        if not (own := contributed(node, schema)):
            functions.check(node, schema, scope.opsets)
            functions.check_nibbles(schema, inputs)
            if domain(node.domain) or node.op_type not in OPERATORS:
                function = functions.expansion(node, schema, scope.opsets[domain(node.domain)], inputs)
                return self._call(function, node, inputs, scope)
        given = Node(node, schema, scope.name, inputs, self.constants, partial(self._subgraph, scope=scope))
        results = (own or OPERATORS[node.op_type]).convert(given, *inputs)
        return [results] if isinstance(results, Tensor) else results

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Sequence[Tensor | None], scope: Scope
    ) -> list[Tensor]:
        values: dict[str, Tensor | np.ndarray] = {name: x for name, x in zip(function.input, inputs) if x is not None}
        absent = set(function.input) - values.keys()
        arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)}
        versions = {**scope.opsets, **opsets(function.opset_import)}
        inner = Scope(ChainMap(values), versions, arguments, scope.name, _require_depth(scope.depth + 1))
        for part in function.node:
            if not absent.isdisjoint(part.input):
                part = NodeProto.FromString(part.SerializeToString())
                part.input[:] = ["" if name in absent else name for name in part.input]
            self.convert(part, inner)
        # An output that the caller leaves out need not be defined; another tensor keeps its place.
        wanted = {position: name for position, (name, used) in enumerate(zip(function.output, node.output)) if used}
        results = {position: self.tensor(name, inner) for position, name in wanted.items()}
        return [results.get(position, results[max(results)]) for position in range(max(results, default=-1) + 1)]

    def _subgraph(self, graph: GraphProto, inputs: Sequence[Tensor], scope: Scope) -> list[Tensor]:
        values: dict[str, Tensor | np.ndarray] = {tensor.name: to_array(tensor) for tensor in graph.initializer}
        values.update(zip([value.name for value in graph.input], inputs))
        inner = replace(scope, values=scope.values.new_child(values), depth=_require_depth(scope.depth + 1))
        self.count += 1
        for node in graph.node:
            self.convert(node, inner)
        return [self.tensor(value.name, inner) for value in graph.output]


def _has_unrelated_counts(inputs: Sequence[Tensor | np.ndarray | None]) -> bool:
    """Whether their shapes do not all follow from the same sizes that depend on the data."""
    extents = [[sizes.expression(n) for n in x.shape] for x in inputs if x is not None]
    counts = {frozenset(leaf for leaf in sizes_in(*shape) if not sizes.is_given(leaf)) for shape in extents}
    return len(counts - {frozenset()}) > 1


def _require_depth(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise TooLarge(f"its functions and subgraphs nest more than {MAX_DEPTH} deep")
    return depth
