"""Writes a launch's loop IR with `with` blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compiler.findings import NOWHERE, Origin
from compiler.ir import arith
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.dtype import INDEX, DType
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Value, Var
from compiler.ir.index import as_index
from compiler.ir.intrinsics import Signature
from compiler.ir.loop import (
    Barrier,
    For,
    If,
    Intrinsic,
    Launch,
    Let,
    Loop,
    Region,
    Statement,
    Store,
    TensorMap,
    expressions,
    walk,
)
from compiler.ir.rewrite import buffers_in


class Builder:
    """Names are made unique with a suffix (`k`, `k_1`), so they never meet a kernel's own (`i0`, `r0`, `t0`)."""

    def __init__(self) -> None:
        self._bodies: list[list[Statement]] = [[]]
        self._uses: dict[str, int] = {}
        self._allocations: list[Buffer] = []

    def _unique(self, name: str) -> str:
        count = self._uses[name] = self._uses.get(name, -1) + 1
        return f"{name}_{count}" if count else name

    @contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        self._bodies.append([])
        try:
            yield self._bodies[-1]
        finally:
            self._bodies.pop()

    def add(self, *statements: Statement) -> None:
        self._bodies[-1].extend(statements)

    @contextmanager
    def loop(
        self, name: str, extent: int, kind: Loop = Loop.SERIAL, stop: Expr | None = None, origin: Origin = NOWHERE
    ) -> Iterator[Expr]:
        """A loop, or none where one ordinary iteration or fewer is needed. Yields its index."""
        if stop is not None and (stop.lo >= extent or stop.lo == stop.hi):
            extent, stop = min(extent, stop.lo), None
        trivial = extent == 1 and stop is None and kind in (Loop.SERIAL, Loop.UNROLL, Loop.VECTOR)
        var = Var(self._unique(name), max(extent, 1))
        with self._nested() as body:
            yield ZERO if extent <= 1 else var
        if trivial:
            self.add(*body)
        elif body and extent > 0:
            self.add(For(var, tuple(body), kind, stop, origin))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        self._branch(condition, body, [])

    @contextmanager
    def either(self, condition: Expr) -> Iterator[Iterator[bool]]:
        """Both sides of a branch: `with b.either(c) as sides: for holds in sides: ...`. A dead side is left out."""
        bodies: dict[bool, list[Statement]] = {True: [], False: []}

        def sides() -> Iterator[bool]:
            for holds in (True, False):
                if condition is not (FALSE if holds else TRUE):
                    with self._nested() as bodies[holds]:
                        yield holds

        yield sides()
        self._branch(condition, bodies[True], bodies[False])

    def _branch(self, condition: Expr, body: list[Statement], otherwise: list[Statement]) -> None:
        if isinstance(condition, Const):
            self.add(*(body if condition is TRUE else otherwise))
        elif body or otherwise:
            self.add(If(condition, tuple(body), tuple(otherwise)))

    def allocate(self, name: str, dtype: DType, size: int, scope: Scope = Scope.LOCAL, align: int = 64) -> Buffer:
        self._allocations.append(Buffer(self._unique(name), dtype, size, scope, align=align))
        return self._allocations[-1]

    def let(self, name: str, value: Expr) -> Expr:
        if value.dtype is INDEX or isinstance(value, Const | Var):
            return value
        var = Var(self._unique(name), dtype=value.dtype)
        self.add(Let(var, value))
        return var

    def store(self, buffer: Buffer, index: Expr | int, value: Value, origin: Origin = NOWHERE) -> None:
        stored = arith.lift(value, buffer.dtype)
        if stored.dtype is not buffer.dtype:
            raise TypeError(f"{buffer.name} holds {buffer.dtype}, not {stored.dtype}")
        self.add(Store(buffer, as_index(index), stored, origin))

    def assign(self, buffers: Sequence[Buffer], index: Expr | int, values: Sequence[Expr]) -> None:
        """Store one value in each buffer, all evaluated before the first store, as a reduction over tuples needs."""
        for buffer, value in zip(buffers, [self.let("next", v) for v in values] if len(values) > 1 else values):
            self.store(buffer, index, value)

    def barrier(self) -> None:
        self.add(Barrier())

    def intrinsic(self, signature: Signature, regions: Sequence[Region] = (), args: Sequence[Value] = ()) -> None:
        self.add(Intrinsic(signature, tuple(regions), tuple(arith.lift(arg) for arg in args)))

    def finish(self, name: str, tensor_maps: Sequence[TensorMap] = (), min_blocks: int = 1) -> Launch:
        (statements,) = self._bodies
        body = tuple(statements)
        used = set(buffers_in(*[e for s in walk(body) for e in expressions(s)]))
        for statement in walk(body):
            if isinstance(statement, Store):
                used.add(statement.buffer)
            elif isinstance(statement, Intrinsic):
                used.update(region.buffer for region in statement.regions)
        used.update(tensor_map.buffer for tensor_map in tensor_maps)
        buffers = sorted((buffer for buffer in used if buffer.scope is Scope.GLOBAL), key=lambda buffer: buffer.name)
        allocations = tuple(buffer for buffer in self._allocations if buffer in used)
        return Launch(name, body, tuple(buffers), allocations, tuple(tensor_maps), min_blocks)
