"""Collects one function's block IR. As in TVM, a call such as `T.launch_thread` holds to the end of its scope."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from compiler.frontend.script import scalars, varying
from compiler.frontend.script.session import current
from compiler.frontend.script.values import MAX_ELEMENTS, Failure, too_large, unsupported
from compiler.frontend.tvmscript.buffers import Buffer, Memory, lane_in
from compiler.ir import arith, blocks, tensor
from compiler.ir.blocks import Body, Statement
from compiler.ir.dtype import INDEX
from compiler.ir.expr import TRUE, Const, Expr, Var
from compiler.ir.prove import is_static, opened
from compiler.ir.rewrite import substitute
from compiler.ir.tensor import Tensor

MAX_NESTING = 100
MAX_STATEMENTS = 20_000
_DATA_EXTENT = 2**31 - 1  # of a loop whose end is read from a buffer


@dataclass(eq=False)
class OpenBlock:
    axes: list[blocks.Axis] = field(default_factory=list)
    init: Body = ()
    predicate: Expr = TRUE
    declared: tuple[Tensor, ...] = ()  # by T.reads, in the order by which `cache_read` counts
    written: tuple[Tensor, ...] = ()  # by T.writes


@dataclass(eq=False)
class _Frame:
    close: Callable[[Body], Sequence[Statement]]
    subject: Any = None  # what inner statements may look for
    body: list[Statement] = field(default_factory=list)


Subject = TypeVar("Subject")


class Builder:
    def __init__(self, call: Callable[[str, Sequence[Any]], bool]) -> None:
        self.call = call  # reads a function of the same module in place; false if there is none of that name
        self.frames = [_Frame(tuple)]
        self.ranges: dict[Expr, tuple[Expr, int]] = {}  # the first value and the extent of each loop
        self.target: str | None = None
        self._count = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(self, statement: Statement) -> None:
        self._count += 1
        if self._count > MAX_STATEMENTS:
            raise too_large("the function has too many statements", MAX_STATEMENTS, "Give it before it is unrolled.")
        self.frames[-1].body.append(statement)

    def open(self, close: Callable[[Body], Sequence[Statement]], subject: Any = None) -> None:
        if sum(not isinstance(frame.subject, Memory) for frame in self.frames) > MAX_NESTING:
            raise too_large("the function's loops and blocks are nested too deeply", MAX_NESTING, "Fuse some loops.")
        self.frames.append(_Frame(close, subject))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Closes all that is opened inside."""
        depth = len(self.frames)
        yield
        while len(self.frames) > depth:
            frame = self.frames.pop()
            self.frames[-1].body += frame.close(tuple(frame.body))

    @property
    def in_block(self) -> bool:
        return any(isinstance(frame.subject, OpenBlock) for frame in self.frames)

    @property
    def threads(self) -> dict[str, Var]:
        """The innermost open loop of each kind."""
        return dict(frame.subject for frame in self.frames if isinstance(frame.subject, tuple))

    def only_reads(self, buffer: Tensor) -> bool:
        """Whether the innermost block says so."""
        block = self.innermost(OpenBlock, "", "") if self.in_block else OpenBlock()
        return bool(block.written) and buffer in block.declared and buffer not in block.written

    def innermost(self, kind: type[Subject], needed_by: str, place: str) -> Subject:
        for frame in reversed(self.frames):
            if isinstance(frame.subject, kind):
                return frame.subject
        raise Failure(f"{needed_by} is used outside {place}", f"Put it inside {place}.")

    def loop(self, name: str, start: Any, stop: Any, kind: str = "serial", step: int = 1) -> Expr:
        first, line = scalars.as_index(start), current().line
        count = (scalars.as_index(stop) - first + (step - 1)) // step
        extent = max(count.hi if is_static(count) else min(count.hi, _DATA_EXTENT), 0)
        if extent > MAX_ELEMENTS:
            raise too_large(f"a loop runs {extent:,} times", MAX_ELEMENTS)
        var, end = tensor.axis(name, extent), None if isinstance(count, Const) else count
        self.open(lambda body: [blocks.For(var, body, kind, line, end)], (kind, var))
        value = var if first.lo == first.hi == 0 and step == 1 else first + var * step
        self.ranges[value] = (
            first,
            varying.extent((count - 1) * step + 1) if varying.varies(count) else _span(extent, step),
        )
        return value

    def allocate(self, memory: Memory, compact: bool) -> None:
        self.open(lambda body: [blocks.Allocate(memory.tensor, memory.scope, compact, memory.line), *body], memory)

    def store(self, buffer: Buffer, key: Any, value: Any) -> None:
        (target, indices), line = buffer.place(key), current().line
        stored = arith.cast(scalars.operand(value), target.dtype)
        if (lanes := lane_in(*indices, stored)) is None:
            return self.add(blocks.Store(target, indices, stored, line))
        if lane_in(*indices) is None:
            message = f"a vector of {lanes.extent} lanes is stored to one element of {buffer.name}"
            raise Failure(message, "Store it to a slice of that length.")
        var = tensor.axis("lane", lanes.extent)
        at = tuple(substitute(position, {lanes: var}) for position in indices)
        self.add(
            blocks.For(var, (blocks.Store(target, at, substitute(stored, {lanes: var}), line),), "vectorize", line)
        )

    def let(self, name: str, value: Expr) -> Expr:
        """What stands for a value that is computed now, whatever is stored later."""
        inner = value.args[0] if getattr(value, "op", None) == "cast" else value
        if isinstance(value, Const | Var) or is_static(opened([inner])[0][0]):
            return value
        if value.dtype is INDEX:
            value = arith.cast(value, scalars.stored(INDEX))
        if (lanes := lane_in(value)) is not None:
            memory = Memory(name, current().line, (lanes.extent,), value.dtype, "local")
            self.allocate(memory, False)
            self.store(held := Buffer(name, (lanes.extent,), value.dtype, memory), lanes, value)
            return held.item(lanes)
        var = Var(name, dtype=value.dtype, uid=tensor.axis(name, 1).uid)
        self.add(blocks.Let(var, value, current().line))
        return var


def _span(count: int, step: int) -> int:
    return max(count - 1, 0) * step + (count > 0)


_current: ContextVar[Builder] = ContextVar("builder")


def builder() -> Builder:
    if (found := _current.get(None)) is None:
        raise unsupported("a statement of TVMScript outside a function", "Put it in a function under @T.prim_func.")
    return found
