"""Prints one launch: its statements, and the function that the thread pool calls."""

from collections.abc import Mapping

from compiler.codegen.llvm import amx
from compiler.codegen.llvm.expressions import Evaluator, Guard
from compiler.codegen.llvm.function import Function, Line, Value, constant
from compiler.codegen.llvm.indices import Index, materialise
from compiler.codegen.llvm.memory import Memory, stored_type
from compiler.codegen.llvm.operations import logic
from compiler.ir import intrinsics
from compiler.ir.buffer import Scope
from compiler.ir.loop import MOST_LANES, Barrier, Body, For, If, Intrinsic, Launch, Let, Loop, Statement, Store
from compiler.targets import Target

_MOST_COPIES = 1024  # of a statement; a loop that would unroll into more stays a loop
_PIECE = 16  # lanes at a time, of a vector loop that is longer than MOST_LANES


class LaunchPrinter:
    def __init__(
        self, launch: Launch, target: Target, numbers: Mapping[object, int], declarations: dict[str, None]
    ) -> None:
        self.launch, self.target, self.numbers = launch, target, numbers
        self.f = Function(declarations)
        self.memory = Memory(self.f, launch.written, target)
        self.evaluator = Evaluator(self.f, self.memory, target)
        self.tiles = amx.TilePrinter(self.f, self.memory)
        self._in_vector = False

    def lines(self, symbol: str) -> list[Line]:
        """Two functions, because only a parameter can promise that it overlaps no other buffer."""
        launch, f = self.launch, self.f
        for buffer in launch.allocations:
            f.ir_line = self.numbers[buffer]
            if buffer.scope is Scope.LOCAL:
                f.effect(f"%{buffer.name} = alloca [{buffer.size} x {stored_type(buffer)}], align {buffer.align}")
        self._body(launch.body, None)
        if self.memory.streaming and self.target.triple.startswith("x86"):
            f.effect(f.call_text("void", "llvm.x86.sse.sfence"))  # streamed stores are otherwise unordered
        names = [f"%{buffer.name}" for buffer in (*launch.buffers, *launch.shared_offsets)]
        parameters = ", ".join([*[f"ptr noalias {name}" for name in names], "i64 %.task"])
        entry = [f'define void @"{symbol}"(ptr %.buffers, i64 %.task, ptr %.scratch) #0 {{']
        for slot, name in enumerate(names[: len(launch.buffers)]):
            entry += [f"  {name}.slot = getelementptr ptr, ptr %.buffers, i64 {slot}"]
            entry += [f"  {name} = load ptr, ptr {name}.slot"]
        for buffer, offset in launch.shared_offsets.items():
            entry += [f"  %{buffer.name} = getelementptr i8, ptr %.scratch, i64 {offset}"]
        entry += [f'  call void @"{symbol}.task"({parameters})', "  ret void", "}"]
        line = self.numbers[launch]
        header = (f'define internal void @"{symbol}.task"({parameters}) #0 {{', line)
        return [header, *f.lines, ("  ret void", 0), ("}", 0), ("", 0), *[(text, line) for text in entry], ("", 0)]

    def _body(self, body: Body, mask: Guard | None) -> None:
        for statement in body:
            self.f.ir_line = self.numbers[statement]
            self.evaluator.begin_statement()
            self._statement(statement, mask)

    def _statement(self, statement: Statement, mask: Guard | None) -> None:
        evaluator = self.evaluator
        match statement:
            case For():
                self._loop(statement, mask)
            case If():
                unrolled, evaluator.unrolled = evaluator.unrolled, ()
                self._branch(statement, mask)
                evaluator.unrolled = unrolled
            case Let(var, value):
                evaluator.values[var] = evaluator.value(value, mask)
            case Store(buffer, index, value):
                stored = evaluator.value(value, mask)
                self.memory.store(buffer, evaluator.index(index, mask), stored, mask.condition if mask else None)
            case Intrinsic(intrinsics.PREFETCH_TO_LEVEL, (region,), (level,)):
                self.memory.prefetch(region.buffer, evaluator.index(region.offset, mask), level.lo)
            case Intrinsic(intrinsics.STREAM_STORES):
                self.memory.streaming = True
            case Intrinsic(signature) if signature in amx.SIGNATURES:
                self.tiles.call(statement, lambda offset: evaluator.index(offset, mask))
            case Intrinsic(signature):
                raise ValueError(f"a CPU has no intrinsic {signature.name!r}")
            case Barrier():
                raise ValueError("a CPU's tasks cannot meet at a barrier")

    def _branch(self, statement: If, mask: Guard | None) -> None:
        condition = self.evaluator.value(statement.condition, mask)
        if condition.lanes > 1:
            self._body(statement.body, self.evaluator.narrow(mask, condition))
            if statement.otherwise:
                self._body(statement.otherwise, self.evaluator.narrow(mask, logic(self.f, "not", condition)))
            return
        for holds in condition.known or self.f.branch(condition):
            self._body(statement.body if holds else statement.otherwise, mask)

    def _loop(self, loop: For, mask: Guard | None) -> None:
        evaluator, var = self.evaluator, loop.var
        if loop.kind is Loop.PARALLEL:
            evaluator.indices[var] = Index(((Value("%.task", "i64"), 1),))
            self._body(loop.body, mask)
        elif loop.kind is Loop.VECTOR and not self._in_vector:
            self._vector(loop)
        elif loop.kind is Loop.UNROLL and _copies(loop) <= _MOST_COPIES:
            outer = evaluator.unrolled
            evaluator.unrolled = (*outer, var)
            for step in range(var.extent):
                evaluator.indices[var] = Index((), (step,))
                self._body(loop.body, mask)
            evaluator.unrolled = outer
        elif loop.stop is None:
            self._repeat(loop, constant("i64", var.extent), mask)
        else:
            count = materialise(self.f, evaluator.index(loop.stop, mask))
            count = self.f.intrinsic("smin", count, var.extent) if loop.stop.hi > var.extent else count
            unrolled, evaluator.unrolled = evaluator.unrolled, ()
            for runs in self.f.branch(self.f.binary("icmp sgt", count, 0)) if loop.stop.lo < 1 else [True]:
                if runs:
                    self._repeat(loop, count, mask)
            evaluator.unrolled = unrolled

    def _repeat(self, loop: For, count: Value, mask: Guard | None, lanes: int = 1) -> None:
        with self.f.loop(loop.var.name, count) as counter:
            self.memory.forget()
            self.evaluator.indices[loop.var] = Index(((counter, lanes),), tuple(range(lanes)))
            self._body(loop.body, mask)

    def _vector(self, loop: For) -> None:
        extent, done = loop.var.extent, 0
        self._in_vector = True
        if extent > MOST_LANES:
            self._repeat(loop, constant("i64", extent // _PIECE), None, _PIECE)
            done = extent // _PIECE * _PIECE
        if done < extent:
            self.evaluator.indices[loop.var] = Index((), tuple(range(done, extent)))
            self._body(loop.body, None)
        self._in_vector = False


def _copies(statement: Statement) -> int:
    """How many times unrolling would repeat the most repeated statement within."""
    if not isinstance(statement, For | If):
        return 1
    inner = max(map(_copies, statement.body), default=1)
    return inner * statement.var.extent if isinstance(statement, For) and statement.kind is Loop.UNROLL else inner
