"""A kernel: the fused computation that one schedule implements."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from compiler.findings import NOWHERE, Origin
from compiler.ir.buffer import Buffer
from compiler.ir.choice import Choice, rank_axes
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import Const, Expr, Linear, Load, Op, Reducer, Var
from compiler.ir.index import as_index, volume
from compiler.ir.rewrite import nodes, on_buffers


@dataclass(frozen=True)
class Reduction:
    """Reduces `sources` over `axes` and names the outcome `results`. Sources may use earlier reductions' results."""

    reducer: Reducer
    axes: tuple[Var, ...]
    sources: tuple[Expr, ...]
    results: tuple[Var, ...]


@dataclass(frozen=True)
class Write:
    """Stores `value` at `index`, at every point of its own `axes`. No element is written twice."""

    buffer: Buffer
    index: Expr
    value: Expr
    axes: tuple[Var, ...] = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """At every point of `axes`, independently: the reductions in order, then the writes.

    An elementwise kernel has no reduction. A matrix product has one, and its write's value is the epilogue. A softmax
    has two, with its rows as `axes` and its columns as the write's own axis. Kernels from `graph` are canonical:

    - axes run from outermost to innermost in the first output's memory, and no extent is below 2 (so there may be none)
    - axes are split where an index divides them by a constant, and merged where nothing tells them apart
    - reductions and writes over the same extents use the same variables, so equal subexpressions are identical
    - narrow floats are only loaded, stored, selected and cast, and 4-bit integers only loaded, selected and cast
    - names are `i0` (axes), `r0` (inner axes), `t0` (results), `in0` and `out0`
    """

    name: str  # the user's text
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    reductions: tuple[Reduction, ...]
    writes: tuple[Write, ...]
    origins: tuple[Origin, ...] = ()  # of the tensors fused into it, the main one first
    labels: Mapping[str, tuple[str, Origin]] = field(default_factory=dict)  # buffer name: user's name, where it is used
    # The true extents of some axes, inner ones included, in loads of run-time sizes. Past one, a reduction's source is
    # its identity and nothing needs what is written. So a family may skip that work, and is right if it does not.
    limits: Mapping[Var, Expr] = field(default_factory=dict)
    fallback: str = ""  # why a product of quantised tensors is taken in floats, as a clause that follows "because"

    def __setstate__(self, state: Mapping[str, object]) -> None:
        """A kernel that an earlier release cached lacks later fields, and the class holds only plain defaults."""
        vars(self).update({"limits": {}, **state})

    @property
    def origin(self) -> Origin:
        return self.origins[0] if self.origins else NOWHERE

    @property
    def chooses(self) -> bool:
        """Whether its reduction is a greedy choice, of which it then has no other."""
        return any(isinstance(reduction.reducer, Choice) for reduction in self.reductions)

    @property
    def expressions(self) -> list[Expr]:
        sources = [source for reduction in self.reductions for source in reduction.sources]
        return sources + [part for write in self.writes for part in (write.index, write.value)]

    def changed(self, change: Callable[[Expr], Expr]) -> "Kernel":
        """With each of its expressions passed through `change`."""
        reductions = tuple(replace(one, sources=tuple(map(change, one.sources))) for one in self.reductions)
        writes = tuple(replace(one, index=change(one.index), value=change(one.value)) for one in self.writes)
        limits = {axis: change(limit) for axis, limit in self.limits.items()}
        return replace(self, reductions=reductions, writes=writes, limits=limits)

    def limit(self, axis: Var) -> Expr:
        """How much of an axis is in use."""
        return self.limits.get(axis, as_index(axis.extent))

    def on(self, buffers: Mapping[Buffer, Buffer]) -> "Kernel":
        """With other buffers in the place of some of its own."""
        kernel = self.changed(lambda value: on_buffers(value, buffers))
        inputs, outputs = (tuple(dict.fromkeys(buffers.get(b, b) for b in own)) for own in (self.inputs, self.outputs))
        writes = tuple(replace(write, buffer=buffers.get(write.buffer, write.buffer)) for write in kernel.writes)
        return replace(kernel, inputs=inputs, outputs=outputs, writes=writes)

    @cached_property
    def hash(self) -> str:
        """Structural: it covers shapes, layouts, types and which operands are constant, but no user's name."""
        reducers = [(*r.reducer.combine, *r.reducer.identity) for r in self.reductions]
        roots = [*self.expressions, *[e for reducer in reducers for e in reducer], *self.limits.values()]
        number = {node: n for n, node in enumerate(nodes(*roots))}
        outline: list[list[object]] = [
            [(b.name, b.dtype.value, b.size, b.constant) for b in self.inputs + self.outputs],
            [axis.extent for axis in self.axes],
            [(_label(node), node.dtype.value, [number[arg] for arg in node.args]) for node in number],
            [
                (r.reducer.commutative, [_label(a) for a in r.axes], [number[e] for e in (*r.sources, *reducer)])
                for r, reducer in zip(self.reductions, reducers)
            ],
            [(w.buffer.name, [_label(a) for a in w.axes], number[w.index], number[w.value]) for w in self.writes],
        ]
        outline += [[(_label(axis), number[limit])] for axis, limit in self.limits.items()]
        outline += [[("shared", b.name)] for b in self.inputs if b.shared]
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:20]

    @cached_property
    def flops(self) -> int:
        """Arithmetic on run-time values, with a maths function counted as one operation."""
        if self.chooses:  # every item is compared at least once
            (one,) = self.reductions
            return volume(self.axes) // volume(rank_axes(one.sources)) * volume(one.axes)
        each = sum(volume(r.axes) * (_operations(*r.sources) + 1) for r in self.reductions)
        return volume(self.axes) * (each + sum(volume(w.axes) * _operations(w.value) for w in self.writes))

    @cached_property
    def touched(self) -> Mapping[Buffer, int]:
        """At most how many elements of each input it reads."""
        touched = dict.fromkeys(self.inputs, 0)
        for node in nodes(*self.expressions):
            if isinstance(node, Load):
                touched[node.buffer] += volume(var for var in node.vars if var.dtype is INDEX)
        return {buffer: min(count, buffer.size) for buffer, count in touched.items()}

    @cached_property
    def traffic(self) -> int:
        """The fewest bytes that it can move: each element it touches, once."""
        read = sum(count * buffer.dtype.bits // 8 for buffer, count in self.touched.items())
        return read + sum(buffer.bytes for buffer in self.outputs)


def _label(node: Expr) -> str:
    match node:
        case Const(value):
            return repr(value)
        case Var(name, extent):
            return f"{name}<{extent}"
        case Linear(terms, offset):
            return f"{[weight for _, weight in terms]}+{offset}"
        case Load(buffer):
            return buffer.name
        case Op(op):
            return op
    raise TypeError(f"{type(node).__name__} cannot appear in a kernel")


def _operations(*roots: Expr) -> int:
    free, varying = ("cast", "bitcast", "select"), set[Expr]()
    for node in nodes(*roots):
        is_result = isinstance(node, Var) and node.dtype is not INDEX
        if is_result or (isinstance(node, Load) and not node.buffer.constant) or not varying.isdisjoint(node.args):
            varying.add(node)
    operations = [node for node in varying if isinstance(node, Op) and node.op not in free]
    return sum(1 for node in operations if node.dtype is not INDEX and node.dtype is not BOOL)
