"""Tensor expressions: what a front end produces."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from compiler.findings import NOWHERE, Origin
from compiler.ir import arith
from compiler.ir.dtype import BOOL, INDEX, INT32, DType
from compiler.ir.expr import TRUE, Expr, Read, Reduce, Reducer, Symbolic, Value, Var
from compiler.ir.ports import Sizing
from compiler.ir.rewrite import SHALLOW, nodes

_origin = ContextVar("origin", default=NOWHERE)
_uids = itertools.count(time.time_ns())  # distinct from those of tensors that another process made


@contextmanager
def located(origin: Origin) -> Iterator[None]:
    """Tensors and reads made inside carry this origin."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input (neither `body` nor `data`), a constant (`data`), or `body` at every point of `axes`.

    Arithmetic on float16 inside one body is carried out in float32, sums included, and rounded once.
    """

    name: str  # the user's text
    shape: tuple[int, ...]
    dtype: DType
    axes: tuple[Var, ...] = ()
    body: Expr | None = None
    data: np.ndarray | None = None
    origin: Origin = NOWHERE
    sizes: bool = False  # it holds run-time sizes

    def __getitem__(self, at: Value | Sequence[Value]) -> Expr:
        indices = tuple(arith.cast(i, INDEX) for i in (at if isinstance(at, Sequence) else (at,)))
        if len(indices) != len(self.shape):
            raise TypeError(f"{self.name} has {len(self.shape)} axes, but got {len(indices)} indices")
        return Read(self, indices, _origin.get())

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def producers(self) -> "tuple[Tensor, ...]":
        reads = [] if self.body is None else nodes(self.body)
        return tuple(dict.fromkeys(read.tensor for read in reads if isinstance(read, Read)))


@dataclass(frozen=True, eq=False)
class Workload:
    """One computation with static shapes. An output may be an input or a constant, and may repeat."""

    name: str
    inputs: tuple[Tensor, ...]  # names are unique
    outputs: tuple[Tensor, ...]
    output_names: tuple[str, ...]  # unique
    dims: Mapping[str, int] = field(default_factory=dict)  # the sizes that named dimensions were given
    manual: Any = None  # the schedule written in the file, if it was asked for
    sizing: Sizing | None = None  # with run-time sizes or state. Shapes and `dims` are then capacities.
    # The true extents of the axes that vary. Past one, nothing needs a tensor's elements.
    limits: Mapping[Var, Expr] = field(default_factory=dict)
    # Axes of outputs that grow in place: where the new part starts, and an axis over that part.
    appended: Mapping[Var, tuple[Expr, Var]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        # Producers and operands are pickled first, which keeps the recursion shallow however deep the model is.
        first: list[Tensor | Expr] = []
        for tensor in topological(self.outputs):
            if tensor.body is not None and tensor.body.depth > SHALLOW:
                first += nodes(tensor.body)
            first.append(tensor)
        state = (
            self.name,
            self.inputs,
            self.outputs,
            self.output_names,
            self.dims,
            self.manual,
            self.sizing,
            self.limits,
            self.appended,
        )
        return _restore, (first, *state)


def _restore(_first: list[Tensor | Expr], *state: Any) -> Workload:
    return Workload(*state)


def axis(name: str, extent: int) -> Var:
    """A new axis, distinct from every other."""
    return Var(name, _extent(extent), INDEX, next(_uids))


def _extent(extent: int) -> int:
    return extent if isinstance(extent, Symbolic) else int(extent)


def placeholder(shape: Iterable[int], dtype: DType, name: str) -> Tensor:
    return Tensor(name, tuple(map(_extent, shape)), dtype, origin=_origin.get())


def constant(data: np.ndarray, name: str) -> Tensor:
    return Tensor(name, data.shape, DType(data.dtype.name), data=data, origin=_origin.get())


def define(axes: Sequence[Var], body: Value, name: str) -> Tensor:
    """The tensor of `body` over `axes`. A body that is an index is stored as int32, as in TVM."""
    value = arith.lift(body)
    value = arith.cast(value, INT32) if value.dtype is INDEX else value
    return Tensor(name, tuple(a.extent for a in axes), value.dtype, tuple(axes), value, origin=_origin.get())


def compute(shape: Iterable[int], element: Callable[..., Value], name: str) -> Tensor:
    """The tensor whose element is `element(*indices)`."""
    axes = [axis(f"i{dim}", extent) for dim, extent in enumerate(shape)]
    return define(axes, element(*axes), name)


def reducer(name: str, dtype: DType) -> Reducer:
    """The "sum", "prod", "max" or "min" of one value. On bool, max is `any` and min is `all`."""
    left, right = Var("left", dtype=dtype), Var("right", dtype=dtype)
    op = {"sum": "add", "prod": "mul"}.get(name, name)
    if op in ("add", "mul"):
        identity = arith.const(op == "mul", dtype)
    else:
        identity = arith.lowest(dtype) if op == "max" else arith.highest(dtype)
    return Reducer(name, (left,), (right,), (arith.apply(op, left, right),), (identity,))


def reduce_with(how: Reducer, sources: Sequence[Expr], axes: Sequence[Var], where: Expr = TRUE) -> tuple[Expr, ...]:
    """The results of a reduction over the points of `axes` at which `where` holds.

    For an extent that depends on other axes, give the axis its largest extent and put the bound in `where`.
    """
    if where.dtype is not BOOL or [s.dtype for s in sources] != [var.dtype for var in how.left]:
        raise TypeError(f"{how.name} takes {', '.join(var.dtype for var in how.left)}")
    masked = tuple(arith.select(where, source, identity) for source, identity in zip(sources, how.identity))
    return tuple(Reduce(how, masked, tuple(axes), which) for which in range(len(masked)))


def reduce(name: str, source: Expr, axes: Sequence[Var], where: Expr = TRUE) -> Expr:
    """`reduce_with` with one of `reducer`'s operations. The result may be used inside a larger expression."""
    source = arith.cast(source, INT32) if source.dtype is INDEX else source
    return reduce_with(reducer(name, source.dtype), [source], axes, where)[0]


def topological(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that the outputs depend on, and they themselves, producers first."""
    done: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            done[tensor] = None
        elif tensor not in done:
            stack.append((tensor, True))
            stack.extend((producer, False) for producer in reversed(tensor.producers))
    return list(done)
