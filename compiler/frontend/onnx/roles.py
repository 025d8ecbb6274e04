"""What each input of a model is for, from the nodes that read it. Its name only decides what they leave open."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, numpy_helper

from compiler.frontend.onnx import dimensions
from compiler.frontend.onnx.model import Model, uses
from compiler.ir import arrays


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


GATHERS, SCATTERS = (
    _names("Gather GatherBlockQuantized GatherElements GatherND"),
    _names("Scatter ScatterElements ScatterND"),
)
# Operators whose results hold the values of their first input.
MOVES = GATHERS | _names("Cast Expand Flatten Identity Pad Reshape Slice Split Squeeze Tile Transpose Unsqueeze")
INDEX_CARRIERS = MOVES | _names("Add Clip Concat Sub Where")
ANGLE_CARRIERS = MOVES | _names("Add Concat Div Einsum MatMul Mul")
SCORE_CARRIERS = MOVES | _names("Add Concat Div Max Min Mul Sub Where")
QUANTISERS = _names("QuantizeLinear DynamicQuantizeLinear DequantizeLinear")
PRODUCTS = _names("MatMul Einsum Gemm")
# By operator, and then by the position of an input: that of the table whose rows it picks.
LOOK_UPS = {
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
    "GroupQueryAttention": {9: 7},
    "RoiAlign": {2: 0},
}
# By operator: the position of its mask.
MASKS = {
    "Attention": 3,
    "QAttention": 5,
    "EmbedLayerNormalization": 7,
    "QEmbedLayerNormalization": 7,
    "MultiHeadAttention": 4,
}
# By the position of a cache among the inputs: its position among the outputs.
CACHES = {"GroupQueryAttention": {3: 1, 4: 2}, "MultiHeadAttention": {6: 1, 7: 2}}
FILTERS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # by operator, their position
HIDING = -1e3  # a score this low is a mask's
MOST_SEGMENTS = 16


@dataclass(frozen=True)
class Index:
    """Token ids and the like. `distinct` ones say where to write, and a repeat would leave the result open."""

    extent: int
    distinct: bool = False


@dataclass(frozen=True)
class Segments:
    extent: int


@dataclass(frozen=True)
class Positions:
    extent: int | None  # None if no table bounds them


@dataclass(frozen=True)
class Mask:
    shown: float
    hidden: float


@dataclass(frozen=True)
class Cache:
    """The model appends to it along `axis`, and gives the whole back as `output`."""

    output: str
    axis: int


@dataclass(frozen=True)
class Image:
    is_bytes: bool  # from 0 to 255, rather than standardised


Role: TypeAlias = Index | Segments | Positions | Mask | Cache | Image | None


class Usage:
    """Follows tensors through a sorted model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = {value.name for value in model.graph.output}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._shapes: dict[str, Sequence[Any]] = {
            x.name: x.shape or () for x in map(dimensions.declared, model.graph.input)
        }
        self._shapes |= {name: weight.shape for name, weight in model.weights.items()}
        for node in model.graph.node:
            for name in dict.fromkeys(uses(node)):
                self._readers[name].append(node)
            if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in self._shapes:
                self._shapes[node.output[0]] = self._shapes[node.input[0]]
            elif node.op_type == "Reshape" and model.weights.keys() >= set(node.input):
                with suppress(ValueError):
                    weight, sizes = (model.weights[name] for name in node.input)
                    self._shapes[node.output[0]] = np.broadcast_to(0, weight.shape).reshape(sizes).shape

    def role(self, name: str, kind: str) -> Role:
        """`kind` is NumPy's letter for the input's type."""
        if kind in "iu" and (index := self.index(name)):
            if "pos" in name.lower() or self._is_angle(name):
                return Positions(index.extent)
            is_segment = index.extent <= MOST_SEGMENTS and not index.distinct and self._is_summed_embedding(name)
            return Segments(index.extent) if is_segment else index
        if found := self._mask(name, kind) or self._cache(name) or self._image(name, kind):
            return found
        if "mask" in name.lower():
            return Mask(1, 0)
        return Positions(None) if kind in "iu" and (self._is_angle(name) or "position" in name.lower()) else None

    def index(self, name: str) -> Index | None:
        """How many values an input may take, if it ends up as an index; 1 if into something of unknown size."""
        extents, distinct, offset = [], False, 0
        for tensor, node in self._reads(name, INDEX_CARRIERS):
            if node.op_type in GATHERS | SCATTERS and node.input[1] == tensor:
                extents.append(_indexed_extent(node, self._shapes.get(node.input[0], ())))
                distinct |= node.op_type in SCATTERS
            elif table := _table(node, tensor):
                extents.append(_indexed_extent(node, self._shapes.get(table, ())))
            elif node.op_type == "Add" and not extents:
                offset = max(offset, int(self._other_number(node, tensor) or 0))
        return Index(max(min(extents) - offset, 1), distinct) if extents else None

    def masked_scores(self) -> set[str]:
        """The tensors that only feed a softmax, where any very low number means the same."""
        found: set[str] = set()

        def only_scores(node: NodeProto) -> bool:
            carries = node.op_type in SCORE_CARRIERS and found.issuperset(node.output)
            return carries or node.op_type in ("Softmax", "Shape")

        names = [value.name for value in self._model.graph.input] + list(self._producers)
        for name in reversed(names):
            if name not in self._outputs and all(map(only_scores, self._readers[name])):
                found.add(name)
        return found

    def _reads(self, name: str, carriers: frozenset[str]) -> Iterator[tuple[str, NodeProto]]:
        """Each reader of a tensor, or of what `carriers` make of it, with the tensor that it reads. Nearest first."""
        reached, seen = [name], {name}
        for tensor in reached:
            for node in self._readers[tensor]:
                yield tensor, node
                if node.op_type in carriers and (node.op_type not in MOVES or node.input[0] == tensor):
                    reached += [result for result in node.output if result not in seen]
                    seen.update(node.output)

    def _number(self, name: str) -> float | None:
        """The value of a constant that holds one number, however often."""
        while (node := self._producers.get(name)) is not None:
            if node.op_type == "ConstantOfShape":
                return float(numpy_helper.to_array(node.attribute[0].t).item()) if node.attribute else 0.0
            if node.op_type not in MOVES:
                return None
            name = node.input[0]
        weight = self._model.weights.get(name)
        return (
            float(weight.item())
            if weight is not None and weight.size == 1 and arrays.kind(weight.dtype) in "biuf"
            else None
        )

    def _other_number(self, node: NodeProto, tensor: str) -> float | None:
        return self._number(node.input[node.input[0] == tensor])

    def _is_angle(self, name: str) -> bool:
        return any(node.op_type in ("Sin", "Cos", "RotaryEmbedding") for _, node in self._reads(name, ANGLE_CARRIERS))

    def _is_summed_embedding(self, name: str) -> bool:
        rows = [
            node.output[0] for _, node in self._reads(name, MOVES) if node.op_type in ("Gather", "GatherBlockQuantized")
        ]
        carriers = MOVES | {"DequantizeLinear"}
        return any(node.op_type == "Add" for row in rows for _, node in self._reads(row, carriers))

    def _mask(self, name: str, kind: str) -> Mask | None:
        """Follows the input, and whether it has been negated, to where it meets a very low number or the scores."""
        reached, seen = [(name, False)], {name}
        for tensor, negated in reached:
            for node in self._readers[tensor]:
                if (hides := self._hides(node, tensor)) is not None:
                    return Mask(0, 1) if hides != negated else Mask(1, 0)
                if node.op_type in MASKS and node.input[MASKS[node.op_type] :][:1] == [tensor]:
                    return Mask(0, 10 * HIDING) if kind == "f" and not node.domain else Mask(not negated, negated)
                if node.op_type == "ReduceSum" and self._counts_keys(node.output[0]):
                    return Mask(1, 1)  # a count cannot say which keys of a cache are padding
                if kind == "f" and node.op_type == "Add" and self._adds_to_scores(node):
                    return Mask(0, 10 * HIDING)
                flips = (
                    node.op_type == "Not"
                    or (node.op_type == "Sub" and self._number(node.input[0]) == 1)
                    or (node.op_type == "Equal" and self._other_number(node, tensor) == 0)
                )
                if flips or node.op_type in ("And", "Or") or (node.op_type in MOVES and node.input[0] == tensor):
                    reached += [(result, negated != flips) for result in node.output if result not in seen]
                    seen.update(node.output)
        return None

    def _counts_keys(self, name: str) -> bool:
        reads = self._reads(name, INDEX_CARRIERS)
        return any(node.op_type == "GroupQueryAttention" and node.input[5] == tensor for tensor, node in reads)

    def _hides(self, node: NodeProto, tensor: str) -> bool | None:
        """Whether it is the true elements of `tensor` that this node hides, if it hides any."""
        if node.op_type == "Mul" and (self._other_number(node, tensor) or 0) <= HIDING:
            return True
        if node.op_type == "Where" and node.input[0] == tensor:
            if_true, if_false = ((self._number(name) or 0) <= HIDING for name in node.input[1:])
            return if_true if if_true != if_false else None
        return None

    def _adds_to_scores(self, add: NodeProto) -> bool:
        def is_product(name: str) -> bool:
            while (node := self._producers.get(name)) is not None and node.op_type in SCORE_CARRIERS:
                name = node.input[0]
            return node is not None and node.op_type in PRODUCTS

        readers = (node.op_type for _, node in self._reads(add.output[0], SCORE_CARRIERS))
        return any(map(is_product, add.input)) and "Softmax" in readers

    def _cache(self, name: str) -> Cache | None:
        for node in self._readers[name]:
            if node.op_type == "Concat" and node.input[0] == name and node.input[-1] in self._producers:
                copies = [one.output[0] for one in self._readers[node.output[0]] if one.op_type == "Identity"]
                if output := next((one for one in (node.output[0], *copies) if one in self._outputs), None):
                    return Cache(output, _axis(node))
            position = CACHES.get(node.op_type, {}).get(list(node.input).index(name)) if name in node.input else None
            if position and self._outputs.intersection(node.output[position : position + 1]):
                return Cache(node.output[position], 2)
        return None

    def _image(self, name: str, kind: str) -> Image | None:
        is_bytes = kind == "u"
        for tensor, node in self._reads(name, MOVES | _names("Add Div Mul Resize Sub") | QUANTISERS):
            weight = self._model.weights.get(node.input[-1] if node.op_type not in FILTERS else "")
            if weight is not None and 0 < weight.size <= 4 and arrays.is_float(weight):
                top = float(abs(weight).max())
                is_bytes |= 50 < top < 257 if node.op_type in ("Add", "Div", "Sub") else False
                is_bytes |= node.op_type == "Mul" and 1 / 257 < top < 1 / 50
            if node.op_type in FILTERS and node.input[0] == tensor:
                filters = self._shapes.get(node.input[FILTERS[node.op_type]], ())
                return Image(is_bytes) if len(filters) == 4 and filters[1] in (1, 3) and kind in "fu" else None
        return None


def _table(node: NodeProto, tensor: str) -> str | None:
    """The tensor whose rows `tensor` picks in an operator that is no plain gather."""
    tables = LOOK_UPS.get(node.op_type, {})
    if node.op_type == "RotaryEmbedding":
        tables = {1: 2} if node.domain else {3: 1}
    inputs = dict(enumerate(node.input))
    return next((inputs.get(table) for position, table in tables.items() if inputs.get(position) == tensor), None)


def _axis(node: NodeProto) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name in ("axis", "gather_axis")), 0)


def _indexed_extent(node: NodeProto, shape: Sequence[Any]) -> int:
    extents = shape if node.op_type.endswith("ND") else shape[_axis(node) :][:1]
    return min((max(extent, 1) if isinstance(extent, int) else 1 for extent in extents), default=1)
