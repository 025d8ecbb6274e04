"""Values that are known while a model is imported: weights, shapes, and whatever follows from them."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np

from compiler import reference
from compiler.frontend.ladder import NeedsFlag, can_split
from compiler.frontend.onnx import shapes
from compiler.ir import sizes
from compiler.ir.dtype import BOOL, DType
from compiler.ir.expr import ZERO, Const, Expr, Read, Reduce
from compiler.ir.rewrite import nodes, sizes_in
from compiler.ir.sizes import Size, Undecided
from compiler.ir.tensor import Tensor, constant, topological

FOLDED_ELEMENTS = 1024  # larger constant expressions are left to the graph stage
EVALUATED_ELEMENTS = 1 << 26
SHAPE_LIKE_ELEMENTS = 64


@dataclass
class Constants:
    """One of these serves every combination of a model's sizes, so that they share their arrays.

    `samples` are values of inputs that a shape may be taken from; `consulted` collects those that were.
    """

    samples: Mapping[str, np.ndarray] = field(default_factory=dict)
    consulted: set[str] = field(default_factory=set)
    flags: Mapping[str, bool] | None = None  # the values of the inputs that a rung is for; None outside a ladder
    state: Container[str] = ()  # the names of the inputs that the context keeps
    capturable: bool = False  # a run may join a caller's CUDA graph, where the host cannot read a flag
    _shared: dict[str, Tensor] = field(default_factory=dict)
    _derived: dict[tuple[Tensor, Hashable], Tensor] = field(default_factory=dict)
    _formulas: WeakSet[Tensor] = field(default_factory=WeakSet)

    def share(self, array: np.ndarray, name: str) -> Tensor:
        """A constant; the same tensor as before, if it had this name and these values."""
        earlier = self._shared.get(name)
        if earlier is None or earlier.data is None or not _identical(earlier.data, array):
            earlier = self._shared[name] = constant(array, name)
        return earlier

    def derived(self, source: Tensor, key: Hashable, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """Another form of a constant, made once for each `key`."""
        if (source, key) not in self._derived:
            self._derived[source, key] = constant(change(np.asarray(source.data)), source.name)
        return self._derived[source, key]

    def fold(self, tensor: Tensor) -> Tensor:
        """A small tensor that depends only on constants, as a constant; or only on sizes too, as formulas in them."""
        if tensor.body is None or _varies(tensor) or tensor.size > FOLDED_ELEMENTS or _expands(tensor):
            return tensor
        if (value := self.value(tensor)) is not None:
            return constant(value, tensor.name)
        if (elements := shapes.elements_of(tensor)) is None:
            return tensor
        return self.of_elements(elements, tensor.shape, tensor.dtype, tensor.name)

    def of_elements(self, elements: Sequence[Expr], shape: Sequence[int], dtype: DType, name: str) -> Tensor:
        if len(values := [one.value for one in elements if isinstance(one, Const)]) == len(elements):
            return self.share(np.array(values, dtype.numpy).reshape(shape), name)
        self._formulas.add(tensor := shapes.of_elements(elements, shape, dtype, name))
        return tensor

    def is_known(self, tensor: Tensor) -> bool:
        """Whether it is a constant, or holds formulas in sizes."""
        return tensor.data is not None or tensor in self._formulas

    def numbers(self, tensor: Tensor) -> np.ndarray | None:
        """Its value, which may hold Sizes. Raises Undecided for a fraction that varies."""
        if (value := self.value(tensor, specialise=True)) is not None:
            return value
        if (elements := shapes.elements_of(tensor)) is None:
            return None
        found = np.empty(len(elements), object)
        for position, element in enumerate(elements):
            if (number := shapes.number(element)) is None:
                if any(isinstance(node, Read) and not node.tensor.sizes for node in nodes(element)):
                    return None
                raise Undecided(sum(sizes_in(element), start=ZERO))
            found[position] = number
        return found.reshape(tensor.shape)

    def condition(self, tensor: Tensor) -> bool | None:
        """A bool that constants, sizes or flags decide, or None. Raises Undecided or NeedsFlag for a split."""
        inputs = _inputs(topological([tensor]))
        are_flags = inputs and all(x.dtype is BOOL and x.size == 1 for x in inputs)
        if are_flags and self.flags is not None and not self.samples:
            if unknown := [x.name for x in inputs if x.name not in self.flags]:
                raise NeedsFlag(unknown[0])
            values = {x: np.full(x.shape, self.flags[x.name]) for x in inputs}
            return bool(reference.evaluate([tensor], values)[0].item())
        if (value := self.value(tensor)) is not None:
            return bool(value.item())
        if (elements := shapes.elements_of(tensor)) is None or not sizes.is_formula(elements[0]):
            return None
        try:
            return sizes.decided(elements[0])
        except Undecided as undecided:
            if can_split(undecided):
                raise
        return None

    def value(self, tensor: Tensor, specialise: bool = False) -> np.ndarray | None:
        """None if it depends on an input (unless `specialise` finds a small sample of that), or is huge."""
        if tensor.data is not None:
            return tensor.data
        needed = topological([tensor])
        inputs = _inputs(needed)
        if any(t.sizes or _varies(t) for t in needed):
            return None
        if any(not specialise or t.name not in self.samples or t.size > SHAPE_LIKE_ELEMENTS for t in inputs):
            return None
        if any(t.size > EVALUATED_ELEMENTS for t in needed if t.body is not None):
            return None
        self.consulted.update(t.name for t in inputs)
        (result,) = reference.evaluate([tensor], {t: self.samples[t.name] for t in inputs})
        with np.errstate(over="ignore"):
            return np.asarray(result, tensor.dtype.numpy)


def _inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.body is None and t.data is None]


def _expands(tensor: Tensor) -> bool:
    """Whether it is a narrow weight in a wider type. However small, bytes decide what their product computes in."""
    if not tensor.dtype.is_float or tensor.shape in ((), (1,)):
        return False
    narrower = [t.dtype for t in tensor.producers if t.size == tensor.size and t.dtype.bits < tensor.dtype.bits]
    is_large = tensor.size > SHAPE_LIKE_ELEMENTS
    return any((dtype.is_integer and dtype.bytes == 1) or (dtype.is_narrow_float and is_large) for dtype in narrower)


def _varies(tensor: Tensor) -> bool:
    parts = [] if tensor.body is None else nodes(tensor.body)
    axes = [a for node in parts if isinstance(node, Reduce) for a in node.axes]
    return any(isinstance(extent, Size) for extent in (*tensor.shape, *[a.extent for a in axes]))


def _identical(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or (a.dtype == b.dtype and np.array_equal(a, b))
