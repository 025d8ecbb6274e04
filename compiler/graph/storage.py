"""How each stored tensor lies in memory: its buffer, its type there, and the order of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from compiler.graph.tied import Panels
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import DType
from compiler.ir.expr import Expr, Read, Var
from compiler.ir.index import flatten, stride
from compiler.ir.ports import Form, Role
from compiler.ir.tensor import Tensor


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the tensor's axes, outermost in memory first
    panels: Panels | None = None

    def offset(self, indices: Sequence[Expr]) -> Expr:
        if self.panels:
            return self.panels.offset(self.shape, *indices)
        return flatten([indices[dim] for dim in self.order], [self.shape[dim] for dim in self.order])

    @property
    def is_row_major(self) -> bool:
        return list(self.order) == sorted(self.order)


class Storage:
    def __init__(self, shared: bool = False, in_place: bool = False) -> None:
        self.in_place = shared and in_place  # whether products then read them unpacked, as on a GPU
        self.shared = shared  # whether other sizes' graphs have the same weights
        self.tied: dict[Tensor, Panels] = {}
        self.places: dict[Tensor, Place] = {}
        self.constants: dict[Buffer, np.ndarray] = {}
        self.weight_shapes: dict[Buffer, tuple[int, ...]] = {}
        self._weights: dict[tuple[Tensor, tuple[int, ...], DType], Place] = {}

    def add(self, tensor: Tensor, order: Sequence[int] | None = None, dtype: DType | None = None) -> Place:
        buffer = Buffer(f"v{len(self.places)}", dtype or _held_as(tensor.dtype), tensor.size, sizes=tensor.sizes)
        self.places[tensor] = Place(buffer, tensor.shape, tuple(order or range(len(tensor.shape))))
        return self.places[tensor]

    def add_port(self, tensor: Tensor, form: Form | None) -> Place:
        """State has room for the largest size of any rung."""
        place = self.add(tensor)
        if form is not None and form.role is Role.STATE:
            room = form.capacity
            place = self.places[tensor] = Place(replace(place.buffer, size=prod(room)), room, tuple(range(len(room))))
        return place

    def weight(self, tensor: Tensor, order: tuple[int, ...], dtype: DType) -> Place:
        """A constant may be kept in several forms, each suited to some of its readers."""
        assert tensor.data is not None
        if panels := self.tied.get(tensor):
            order = (0, 1)
        if (tensor, order, dtype) not in self._weights:
            data = tensor.data.astype(dtype.numpy, copy=False)
            data = panels.of(data) if panels else data.transpose(order)
            buffer = Buffer(
                f"w{len(self._weights)}", dtype, data.size, constant=True, shared=self.shared or bool(panels)
            )
            self.constants[buffer], self.weight_shapes[buffer] = data, tensor.shape
            self._weights[tensor, order, dtype] = Place(buffer, tensor.shape, order, panels)
        return self._weights[tensor, order, dtype]

    def order_for(self, root: Tensor, axes: Sequence[Var], weights: Sequence[Read], reads: Sequence[Read]) -> list[int]:
        """The layout of an intermediate, from the constant operands of its contraction, or else from what it reads.

        A contraction puts its weights' axes innermost, which makes convolutions channels-last; other kernels keep the
        layout of their largest operand, so that it carries through a whole network.
        """
        dims = list(range(len(axes)))
        if weights:
            return sorted(dims, key=lambda dim: any(axes[dim] in read.vars for read in weights))
        moved = [read for read in reads if read.tensor in self.places and not self.places[read.tensor].is_row_major]
        if not moved:
            return dims
        # Of several reads of one tensor, that in a row's reduction lacks an axis, and so cannot place it.
        main = max(moved, key=lambda read: (read.tensor.size, len(read.vars.intersection(axes))))
        place = self.places[main.tensor]
        steps = [stride(place.offset(main.args), axis) for axis in axes]
        if all(step or axis.extent == 1 for step, axis in zip(steps, axes)):
            return sorted(dims, key=lambda dim: -abs(steps[dim] or place.buffer.size))
        return list(place.order) if len(place.order) == len(axes) else dims


def _held_as(dtype: DType) -> DType:
    """Only constants share bytes, since no two threads may write to one."""
    return dtype.working if dtype.is_nibble else dtype


def weight_order(read: Read, innermost: Var | None, reads: Sequence[Read]) -> tuple[int, ...]:
    """Row-major, unless a constant runs alongside run-time data on the innermost axis, as a depthwise filter does."""
    dims = range(len(read.args))
    if not any(other.tensor.data is None and innermost in other.vars for other in reads):
        return tuple(dims)
    return tuple(sorted(dims, key=lambda dim: innermost in read.args[dim].vars))


def depth_last(read: Read, axes: Sequence[Var], operands: Sequence[Read]) -> tuple[int, ...] | None:
    """One layout of a product's weights for any number of rows: the summed axes innermost, the longest of them last.

    None for a constant that shares one of the result's `axes` with run-time data.
    """
    data = frozenset[Var]().union(*[other.vars for other in operands if other.tensor.data is None])
    if read.vars & data & {*axes} or not any(other.tensor is read.tensor for other in operands):
        return None
    depths = [extent * bool(at.vars.difference(axes)) for at, extent in zip(read.args, read.tensor.shape)]
    return tuple(sorted(range(len(depths)), key=depths.__getitem__))


def is_lone_nan(tensor: Tensor) -> bool:
    """It gets no constant buffer, so that a maximum with a scalar constant need not test that constant for NaN."""
    return tensor.data is not None and tensor.size == 1 and tensor.dtype.is_float and bool(np.isnan(tensor.data).all())
