"""Scalar expressions, shared by tensor definitions, kernels and the loop IR.

Nodes are immutable and interned, so `a is b` (and `a == b`) tests structure, and an expression is a DAG: walk it with
`rewrite.nodes` or a memo, never by plain recursion. Build nodes with Python's operators and `arith`, which simplify.
"""

import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakValueDictionary

from compiler.findings import NOWHERE, Origin
from compiler.ir.dtype import BOOL, INDEX, DType

if TYPE_CHECKING:
    from compiler.ir.buffer import Buffer
    from compiler.ir.tensor import Tensor

_interned: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()


class Symbolic:
    """The base of `sizes.Size`: an extent that is an index known only at run time."""

    expr: "Expr"
    capacity: int


def capacity(extent: int) -> int:
    """The most that an extent can be."""
    return extent.capacity if isinstance(extent, Symbolic) else extent


class Expr:
    __slots__ = ("__weakref__", "args", "depth", "digest", "dtype", "hi", "lo", "vars")
    __match_args__: tuple[str, ...] = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    dtype: DType
    args: "tuple[Expr, ...]"
    lo: int  # the inclusive range of an integer; meaningless for floats
    hi: int
    vars: "frozenset[Var]"  # the free variables; iterate with `rewrite.ordered`, since a set's order varies
    depth: int  # the longest path to a leaf; it does not follow a read into its tensor
    digest: int  # equal in every process, and so fit for ordering

    def _intern(
        self, key: tuple[Any, ...], label: str, dtype: DType, args: "tuple[Expr, ...]", span: tuple[int, int]
    ) -> Self:
        self.dtype, self.args, (self.lo, self.hi) = dtype, args, span
        self.digest = hash((zlib.crc32(label.encode()), *[arg.digest for arg in args]))
        self.depth = 1 + max([arg.depth for arg in args]) if args else 0
        self.vars = args[0].vars if len(args) == 1 else frozenset().union(*[arg.vars for arg in args])
        return _interned.setdefault(key, self)

    def __repr__(self) -> str:
        from compiler.ir.printer import format_expr

        return format_expr(self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; compare it with `is`, or use arith.select")

    def __add__(self, other: "Value") -> "Expr":
        return arith.add(self, other)

    def __radd__(self, other: "Value") -> "Expr":
        return arith.add(other, self)

    def __sub__(self, other: "Value") -> "Expr":
        return arith.sub(self, other)

    def __rsub__(self, other: "Value") -> "Expr":
        return arith.sub(other, self)

    def __mul__(self, other: "Value") -> "Expr":
        return arith.mul(self, other)

    def __rmul__(self, other: "Value") -> "Expr":
        return arith.mul(other, self)

    def __truediv__(self, other: "Value") -> "Expr":
        return arith.apply("div", self, other)

    def __rtruediv__(self, other: "Value") -> "Expr":
        return arith.apply("div", other, self)

    def __floordiv__(self, other: "Value") -> "Expr":
        return arith.apply("floordiv", self, other)

    def __mod__(self, other: "Value") -> "Expr":
        return arith.apply("floormod", self, other)

    def __neg__(self) -> "Expr":
        return arith.apply("neg", self)

    def __lt__(self, other: "Value") -> "Expr":
        return arith.apply("lt", self, other)

    def __le__(self, other: "Value") -> "Expr":
        return arith.apply("le", self, other)

    def __gt__(self, other: "Value") -> "Expr":
        return arith.apply("lt", other, self)

    def __ge__(self, other: "Value") -> "Expr":
        return arith.apply("le", other, self)

    def __and__(self, other: "Value") -> "Expr":
        return arith.apply("and", self, other)

    def __or__(self, other: "Value") -> "Expr":
        return arith.apply("or", self, other)

    def __xor__(self, other: "Value") -> "Expr":
        return arith.apply("xor", self, other)

    def __invert__(self) -> "Expr":
        return arith.apply("not", self)


Value: TypeAlias = Expr | int | float


class Const(Expr):
    __slots__ = __match_args__ = ("value",)
    value: Any

    def __new__(cls, value: float, dtype: DType) -> "Const":
        key = (cls, repr(value), dtype)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.value = value
            span = (0, 0) if dtype.is_float else (int(value), int(value))
            self = self._intern(key, f"{value!r}{dtype}", dtype, (), span)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self.value, self.dtype)


class Var(Expr):
    """An axis over `range(extent)`, or with another type a named value. `uid` tells apart equal names."""

    __slots__ = ("extent", "name", "uid")
    __match_args__ = ("name", "extent")
    name: str
    extent: int
    uid: int

    def __new__(cls, name: str, extent: int = 0, dtype: DType = INDEX, uid: int = 0) -> "Var":
        key = (cls, name, extent, dtype, uid)
        if (self := _interned.get(key)) is None:
            new = object.__new__(cls)
            new.name, new.extent, new.uid = name, extent, uid
            span = (0, max(capacity(extent) - 1, 0)) if dtype is INDEX else dtype.limits
            self = new._intern(key, f"{name!a}{extent}{dtype}", dtype, (), span)
            self.vars = frozenset([self])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.extent, self.dtype, self.uid)


class Linear(Expr):
    """An index: `offset` plus a weighted sum of atoms, heaviest first. Built only by `index.linear`."""

    __slots__ = __match_args__ = ("terms", "offset")
    terms: tuple[tuple[Expr, int], ...]
    offset: int

    def __new__(cls, terms: tuple[tuple[Expr, int], ...], offset: int) -> "Linear":
        key = (cls, terms, offset)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.terms, self.offset = terms, offset
            lo = hi = offset
            for atom, weight in terms:
                lo += weight * (atom.lo if weight > 0 else atom.hi)
                hi += weight * (atom.hi if weight > 0 else atom.lo)
            atoms, weights = zip(*terms)
            self = self._intern(key, f"{weights}{offset}", INDEX, atoms, (lo, hi))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Linear, (self.terms, self.offset)


class Op(Expr):
    """One of `arith.OPERATIONS`, which says what each means."""

    __slots__ = ("op",)
    __match_args__ = ("op", "args")
    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType, span: tuple[int, int] | None = None) -> "Op":
        key = (cls, op, args, dtype)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.op = op
            self = self._intern(key, op + dtype, dtype, args, span or dtype.limits)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.op, self.args, self.dtype, (self.lo, self.hi))


class Read(Expr):
    """An element of a tensor, in a definition."""

    __slots__ = ("origin", "tensor")
    __match_args__ = ("tensor", "args")
    tensor: "Tensor"
    origin: Origin

    def __new__(cls, tensor: "Tensor", indices: tuple[Expr, ...], origin: Origin = NOWHERE) -> "Read":
        key = (cls, tensor, indices, origin)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.tensor, self.origin = tensor, origin
            self = self._intern(key, f"read{tensor.shape}", tensor.dtype, indices, tensor.dtype.limits)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Read, (self.tensor, self.args, self.origin)


class Load(Expr):
    """An element of a buffer, by flat index, in a kernel or the loop IR."""

    __slots__ = __match_args__ = ("buffer", "index")
    buffer: "Buffer"
    index: Expr

    def __new__(cls, buffer: "Buffer", index: Expr) -> "Load":
        key = (cls, buffer, index)
        if (self := _interned.get(key)) is None:
            self = object.__new__(cls)
            self.buffer, self.index = buffer, index
            self = self._intern(key, f"load{buffer.name}", buffer.dtype, (index,), buffer.dtype.limits)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Load, (self.buffer, self.index)


@dataclass(frozen=True)
class Reducer:
    """An associative reduction over tuples: `combine` is written in the variables `left` (so far) and `right` (next).

    Unless it is `commutative`, elements must be combined in the order of the axes.
    """

    name: str  # "sum", "max", "min" and "prod" are those operations and no other
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    combine: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    commutative: bool = True


class Reduce(Expr):
    """Element `which` of the reduction of the tuple `args` over `axes`, in a definition. See `tensor.reduce`."""

    __slots__ = ("axes", "reducer", "which")
    __match_args__ = ("reducer", "args", "axes", "which")
    reducer: Reducer
    axes: tuple[Var, ...]
    which: int

    def __new__(cls, reducer: Reducer, sources: tuple[Expr, ...], axes: tuple[Var, ...], which: int = 0) -> "Reduce":
        key = (cls, reducer, sources, axes, which)
        if (self := _interned.get(key)) is None:
            new = object.__new__(cls)
            new.reducer, new.axes, new.which = reducer, axes, which
            dtype = sources[which].dtype
            self = new._intern(key, f"{reducer.name!a}{which}", dtype, sources, dtype.limits)
            self.vars = self.vars.difference(axes)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Reduce, (self.reducer, self.args, self.axes, self.which)


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO = Const(0, INDEX)

# The operators above need arith, which needs the classes above.
from compiler.ir import arith  # noqa: E402
