"""TVM's buffers, pointers, open sizes and vectors. Every access ends as an element of the memory underneath."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from compiler.findings import Origin
from compiler.frontend.script import scalars
from compiler.frontend.script.session import check_shape, current
from compiler.frontend.script.values import Builtin, Failure, Host, too_large, unsupported
from compiler.ir import index, sizes
from compiler.ir.blocks import Place, Region
from compiler.ir.dtype import INDEX, DType
from compiler.ir.expr import ZERO, Const, Expr, Read, Var
from compiler.ir.tensor import Tensor

MAX_LANES = 1024
UNSTATED = 2**31 - 1  # the extent of a buffer's axis until its accesses have been seen
_LANE = -1  # the uid of the variables that count lanes


def lane(count: Any) -> Expr:
    """A vector is an expression in this variable, and a broadcast is one without it."""
    lanes = scalars.whole(count, "a number of lanes")
    if not 0 < lanes <= MAX_LANES:
        raise too_large(f"a vector has {lanes:,} lanes", MAX_LANES)
    return Var("lane", lanes, INDEX, _LANE) if lanes > 1 else ZERO


def lane_in(*values: Expr) -> Var | None:
    found = {var for value in values for var in value.vars if var.uid == _LANE}
    if len(found) > 1:
        counts = " and ".join(str(count) for count in sorted(var.extent for var in found))
        raise Failure(f"vectors of {counts} lanes are combined", "Give them one length.")
    return next(iter(found), None)


def vector_type(value: Any) -> tuple[DType, int]:
    """The element type and the lanes of a name such as "float32x4"."""
    name = value.name.rpartition(".")[2] if isinstance(value, Builtin) else value
    if isinstance(name, str) and (parts := name.rpartition("x"))[0] and parts[2].isdecimal() and len(parts[2]) < 5:
        return scalars.dtype_of(parts[0]), max(int(parts[2]), 1)
    return scalars.dtype_of(name), 1


@dataclass(eq=False)
class Symbol(Host):
    """What `T.int64()` declares. It becomes a dimension when it is used, unless a buffer's layout settles it first."""

    label = "size"

    name: str
    value: Any = None

    def get(self) -> Any:
        return current().dim(self.name) if self.value is None else self.value


@dataclass(eq=False)
class Memory(Host):
    """What a handle or `buffer.data` points to. Its shape and type may change until the first access."""

    label = "pointer"

    name: str
    line: int
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    scope: str = "global"
    made: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self.made is None:
            if self.shape is None or self.dtype is None:
                hint = "Give it a shape with T.match_buffer, or declare the parameter as a T.Buffer."
                raise Failure(f"the handle {self.name} has no buffer", hint, line=self.line)
            if UNSTATED not in self.shape:
                check_shape(self.shape)
            self.made = Tensor(self.name, tuple(map(sizes.whole, self.shape)), self.dtype, origin=Origin(self.line))
        return self.made

    def holding(self, dtype: DType) -> Tensor:
        """TVM merges allocations into one of bytes, which takes the type that it is used with."""
        if self.made is None and self.dtype not in (None, dtype) and self.shape and self.scope != "global":
            assert self.dtype is not None
            self.shape, self.dtype = (prod(self.shape) * self.dtype.bytes // dtype.bytes,), dtype
        if self.tensor.dtype is not dtype:
            what = f"using the memory of {self.name} both as {self.tensor.dtype} and as {dtype}"
            raise unsupported(what, "Declare a buffer for each type, or convert elements with T.reinterpret.")
        return self.tensor


@dataclass(eq=False)
class Buffer(Host):
    label = "buffer"
    exposed = frozenset({"shape", "dtype", "data", "strides", "elem_offset", "name", "access_ptr", "view", "scope"})
    methods = "builder"

    name: str
    shape: tuple[int, ...]
    element: DType
    data: Memory
    lanes: int = 1
    layout: tuple[int, ...] = ()  # its strides, unless it is row-major
    elem_offset: Expr = ZERO
    window: "tuple[Buffer, tuple[Expr, ...]] | None" = None  # the buffer that it is a part of, and where it starts

    @property
    def dtype(self) -> str:
        return f"{self.element.value}x{self.lanes}" if self.lanes > 1 else self.element.value

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout or tuple(prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    def attribute(self, name: str) -> Any:
        """The pointer of a matched region serves as a pointer, and tells an intrinsic how far it may reach."""
        return self if name == "data" and self.window else super().attribute(name)

    def scope(self) -> str:
        return self.data.scope

    def access_ptr(self, *_args: Any, **_more: Any) -> "Buffer":
        return self

    def view(self, *shape: Any) -> "Buffer":
        extents = scalars.wholes(shape[0] if len(shape) == 1 else shape)
        if -1 in extents:
            extents = tuple(prod(self.shape) // -prod(extents) if size == -1 else size for size in extents)
        if self.layout or self.window:
            raise unsupported("a view of a buffer with strides", "Declare it with T.decl_buffer.")
        return Buffer(self.name, extents, self.element, self.data, self.lanes, (), self.elem_offset)

    def item(self, key: Any) -> Expr:
        return current().checked(Read(*self.place(key), Origin(current().line)))

    def place(self, key: Any) -> Place:
        parts = key if isinstance(key, tuple | list) else (key,)
        if len(parts) != len(self.shape) and not (not self.shape and list(parts) == [0]):
            message = f"{self.name} has shape {self.shape}, but is used with {len(parts)} indices"
            raise Failure(message, f"Give it {len(self.shape)} indices.")
        indices = tuple(_position(part, size) for part, size in zip(parts, self.shape))
        if self.window:
            whole, starts = self.window
            padded = (ZERO,) * (len(starts) - len(indices)) + indices
            return whole.place([start + at for start, at in zip(starts, padded)])
        tensor = self.data.holding(self.element)
        if tensor.shape == self.shape and self.lanes == 1 and not self.layout and self.elem_offset is ZERO:
            return tensor, indices
        if self.lanes > 1 and lane_in(*indices) is not None:
            raise unsupported(f"a vector of the vectors in {self.name}", "Declare it with a scalar type.")
        flat = sum((at * stride for at, stride in zip(indices, self.strides)), self.elem_offset)
        return tensor, index.unflatten(flat * self.lanes + lane(self.lanes), tensor.shape)

    def region(self) -> Region:
        """All that it may reach."""
        if self.window:
            tensor, starts = self.place([0] * len(self.shape))
            if tensor.shape == self.window[0].shape:
                return Region(
                    tensor, starts, (1,) * (len(starts) - len(self.shape)) + tuple(map(sizes.whole, self.shape))
                )
        return all_of(self.data)


def all_of(memory: Memory) -> Region:
    return Region(memory.tensor, (ZERO,) * len(memory.tensor.shape), memory.tensor.shape)


def _position(part: Any, size: int) -> Expr:
    if not isinstance(part, slice):
        return scalars.as_index(part)
    start, stop = scalars.as_index(0 if part.start is None else part.start), size if part.stop is None else part.stop
    length, step = scalars.as_index(stop) - start, scalars.whole(1 if part.step is None else part.step, "a step")
    if not isinstance(length, Const):
        raise unsupported("a slice whose length varies", "Write it as start : start + length, or with a loop.")
    return start + lane(-(-length.lo // step)) * step


def row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(size == 1 or stride == prod(shape[dim + 1 :]) for dim, (size, stride) in enumerate(zip(shape, strides)))
