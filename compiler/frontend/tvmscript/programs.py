"""What `@T.prim_func` and `@I.ir_module` give, and the workloads that they offer."""

import ast
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from compiler import reference
from compiler.findings import Code, Fix, Origin, Rejected, finding
from compiler.frontend.script import drivers
from compiler.frontend.script.functions import MISTAKES, Function, Scope, explain
from compiler.frontend.script.session import Offer, current
from compiler.frontend.script.values import Builtin, Failure, Unknown
from compiler.frontend.tvmscript.extents import with_extents
from compiler.frontend.tvmscript.history import Unrecoverable
from compiler.frontend.tvmscript.reader import Reader
from compiler.frontend.tvmscript.recovery import recover, stored_in
from compiler.ir import blocks
from compiler.ir.sizes import whole
from compiler.ir.tensor import Tensor, topological

_USE_OWN = Fix("Build it as written", {"schedule": "own"})
_SCHEDULING = frozenset({"thread_binding", "launch_thread", "env_thread", "parallel", "vectorized", "unroll", "Ramp"})
_GPUS = ("cuda", "nvidia", "opencl", "rocm", "vulkan", "metal", "nvptx")


class PrimFunc(drivers.Program):
    """It is read when it is first needed, so that a fault in one function leaves a file's others usable."""

    label = "PrimFunc"

    def __init__(self, source: Function) -> None:
        self.source = replace(source, scope=snapshot(source))
        self.name, self.line = source.name, source.node.lineno
        self.siblings: dict[str, Function] = {}
        self._read: tuple[blocks.Function, Reader, dict[str, int]] | None = None
        self._target: str | None = None
        self._unscheduled: Offer | None = None

    @property
    def offers(self) -> list[Offer]:
        return [Offer(self.name, self.line, make=self._made, schedule_line=self._schedule_line())]

    @property
    def offer(self) -> Offer:  # type: ignore[override]
        try:
            return self._made()
        except Rejected as rejected:
            failed = Unknown(rejected.findings[0], "failure")
            return Offer(self.name, self.line, tensors=[failed], schedule=failed)

    @property
    def function(self) -> blocks.Function:
        """Raises Failure."""
        if self._read is None:
            session, before = current(), current().unsized
            session.unsized = {}
            try:
                self._read = *self._parse({}), {**before, **session.unsized}
            finally:
                session.unsized = before
        return self._read[0]

    def attribute(self, name: str) -> Any:
        if name in ("with_attr", "with_attrs", "without_attr"):
            return Builtin(name, self._with_attr, "tolerant")
        return current().unknown(f"the function's {name}")

    def _with_attr(self, key: Any, value: Any = None) -> "PrimFunc":
        if key == "target" and isinstance(value, drivers.TargetName):
            self._target = value.text
        return self

    def _parse(self, sizes: Mapping[str, int]) -> tuple[blocks.Function, Reader]:
        line = current().line
        try:
            body = (reader := Reader(self.source, self.siblings, sizes)).read()
            parameters = tuple(memory.tensor for memory in reader.parameters if memory.shape is not None)
            return with_extents(blocks.Function(self.name, parameters, body, self.line)), reader
        except (Failure, *MISTAKES) as error:
            failure = error if isinstance(error, Failure) else Failure(explain(error), "Correct this function.")
            failure.line, failure.hard = failure.line or self.line, True
            raise failure from None
        finally:
            current().line = line

    def _schedule_line(self) -> int | None:
        called = [self.siblings[name] for name in mentioned(self.source) & self.siblings.keys()]
        parts = [part for one in (self.source, *called) for part in ast.walk(one.node)]
        lines = [part.lineno for part in parts if isinstance(part, ast.Attribute) and part.attr in _SCHEDULING]
        lines += [part.lineno for part in parts if isinstance(part, ast.keyword) and part.arg == "scope"]
        return min(lines, default=None)

    def _made(self) -> Offer:
        """Raises Rejected."""
        session = current()
        try:
            original = self.function
        except Failure as failure:
            raise Rejected(failure.finding) from None
        assert self._read is not None
        if target := self._target or self._read[1].builder.target:
            session.suggested.setdefault("target", (target, self.line))
        on_gpu = (target or "").startswith(_GPUS)
        start = self._schedule_line() or (self.line if on_gpu else None)
        if self._unscheduled is None:
            try:
                self._unscheduled = self._workload(original, start)
            except Rejected:
                session.schedule_line = session.schedule_line or start or self.line
                raise
        return replace(self._unscheduled, schedule_line=start, target=(target, self.line) if target else None)

    def _workload(self, function: blocks.Function, start: int | None) -> Offer:
        assert self._read is not None
        session, (_, reader, dims) = current(), self._read
        written = stored_in(function.body)
        initial = {buffer: replace(buffer) for buffer in function.parameters}
        shapes = [memory.shape for memory in reader.parameters if memory.shape is not None]
        for buffer, shape in zip(function.parameters, shapes):
            session.declared[initial[buffer]] = tuple(a if a == b else b for a, b in zip(shape, buffer.shape))
        results = _results(function)
        if not results and not any(isinstance(one, blocks.Opaque) for one in blocks.walk(function.body)):
            hint = "Pass a buffer for the result, and assign its elements."
            raise Rejected(
                finding(Code.INVALID, f"{self.name} stores to none of its parameters", hint, Origin(self.line))
            )
        try:
            outputs = _recovered(function, initial, results)
            used = set(topological(outputs))
            sources = [buffer for buffer in function.parameters if buffer not in written or initial[buffer] in used]
        except Unrecoverable as error:
            # A size that only stands in for the user's may be the cause, and is asked for first.
            if not (session.keeps_schedule or dims):
                raise Rejected(_explained(function, error)) from None
            sources = [b for b in function.parameters if b not in results or reference.keeps_contents(function, b)]
            given = {buffer: initial[buffer] for buffer in sources}
            outputs = [reference.simulated(function, given, buffer) for buffer in results]
        for buffer in sources:
            if buffer in results:
                message = f"{self.name} reads {buffer.name} before storing to it, or stores to only a part of it"
                hint = (
                    f"So {buffer.name} is an input too. If it should not be, set every element first, as T.init does."
                )
                session.remarks[finding(Code.AMBIGUOUS, message, hint, buffer.origin, "warning")] = None
        inputs = tuple(initial[buffer] for buffer in sources)
        program = blocks.BlockProgram(
            function, inputs, tuple(outputs), tuple(sources), tuple(results), line=start or self.line
        )
        session.made_by.update(dict.fromkeys(topological(outputs), "block"))
        return Offer(self.name, self.line, tensors=[*inputs, *outputs], schedule=program, dims=dims)

    def apply(self, inputs: Sequence[Tensor], output_shapes: Sequence[Sequence[int]] = ()) -> list[Tensor]:
        """Its results, if its first parameters are `inputs`, as Relax's `call_tir` gives them. Raises Failure."""
        function, shapes = self.function, [*[x.shape for x in inputs], *map(tuple, output_shapes)]
        assert self._read is not None
        declared = [memory.shape for memory in self._read[1].parameters if memory.shape is not None]
        pairs = [pair for ours, theirs in zip(declared, shapes) for pair in zip(ours, theirs)]
        if sizes := {name: whole(given) for size, given in pairs if (name := current().name_of(size))}:
            before = dict(current().unsized)
            function = self._parse(sizes)[0]
            current().unsized = before
        parameters, results = function.parameters, function.parameters[len(inputs) :]
        if not results or (output_shapes and len(results) != len(output_shapes)):
            message = f"{self.name} has {len(parameters)} buffers, but is called with {len(inputs)} inputs"
            raise Failure(message, "Pass one tensor for each buffer that is not a result.")
        for buffer, shape, dtype in zip(parameters, shapes, [*[x.dtype for x in inputs], *[x.dtype for x in results]]):
            if (buffer.shape, buffer.dtype) != (shape, dtype):
                raise Failure(f"{self.name} takes {buffer!r}, but is given {dtype}{list(shape)}", "Make them agree.")
        if changed := [buffer for buffer in parameters[: len(inputs)] if buffer in stored_in(function.body)]:
            message = f"{self.name} stores to its input {changed[0].name}"
            raise Failure(message, "Store only to the results.", Code.UNSUPPORTED, self.line)
        try:
            outputs = _recovered(function, dict(zip(parameters, inputs)), results)
        except Unrecoverable as error:
            found = _explained(function, error)
            raise Failure(found.message, _REWRITE, found.code, found.line) from None
        for x in topological(outputs):
            if x.body is not None:
                current().add(x, "block")
        return outputs


_REWRITE = "Write it as blocks that assign each element once, with T.init for a reduction."


def _results(function: blocks.Function) -> list[Tensor]:
    """An unknown intrinsic may store to whatever it is handed. The last such parameter counts as its result."""
    certain = {
        r.buffer for s in blocks.walk(function.body) if not isinstance(s, blocks.Opaque) for r in blocks.writes(s)
    }
    return [buffer for buffer in function.parameters if buffer in certain] or [
        buffer for buffer in function.parameters if buffer in stored_in(function.body)
    ][-1:]


def _recovered(function: blocks.Function, initial: Mapping[Tensor, Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    started = time.thread_time()
    try:
        if not results:
            raise Unrecoverable("it stores only through intrinsics that are not known", function.line)
        return recover(function, initial, results)
    finally:
        current().extend(time.thread_time() - started)


def _explained(function: blocks.Function, error: Unrecoverable) -> Any:
    origin = Origin(error.line or function.line)
    if error.code is Code.OUT_OF_BOUNDS:
        hint = "Correct the loop's extent or the buffer's shape, or guard the statement with T.where or `if`."
        return finding(error.code, f"in {function.name}, {error.message}", hint, origin)
    message = f"the tensors that {function.name} computes cannot be recovered, so it cannot be tuned: {error.message}"
    if any(isinstance(one, blocks.Opaque) for one in blocks.walk(function.body)):
        return finding(error.code, message, "Give the function as it was before it was tensorized or lowered.", origin)
    return finding(error.code, message, f"{_REWRITE} Or build it as it is written.", origin, fix=_USE_OWN)


def snapshot(source: Function) -> Scope:
    """The outer names as they are now, which is when TVM reads them."""
    names = {part.id for part in ast.walk(source.node) if isinstance(part, ast.Name)}
    current().spend(len(names))
    return Scope(source.scope, {name: holder.names[name] for name in names if (holder := source.scope.holder(name))})


def mentioned(source: Function) -> set[str]:
    """The names by which it may call another function of its module."""
    calls = [part for part in ast.walk(source.node) if isinstance(part, ast.Call)]
    names = {
        one.func.attr for one in calls if isinstance(one.func, ast.Attribute) and ast.unparse(one.func.value) != "T"
    }
    for one in calls:
        if "call_" in getattr(one.func, "attr", ""):
            names.update(str(arg.value) for arg in one.args[:2] if isinstance(arg, ast.Constant))
    return names - {source.name}


class Graph(drivers.Program):
    """A Relax function, which may call its module's other members."""

    source: Function
    name: str


class IRModule(drivers.Program):
    def __init__(self, name: str, members: Mapping[str, Any]) -> None:
        self.name, self.members = name, dict(members)

    @property
    def functions(self) -> dict[str, PrimFunc]:
        """Those that no other calls. A kernel is read as a part of the function that launches it."""
        every = {name: member for name, member in self.members.items() if isinstance(member, PrimFunc)}
        called = set().union(*[mentioned(member.source) for member in every.values()])
        return {name: member for name, member in every.items() if name not in called} or every

    @property
    def entries(self) -> dict[str, Any]:
        """The Relax functions that no other calls; without any, the PrimFuncs."""
        graphs = {name: one for name, one in self.members.items() if isinstance(one, Graph)}
        called = set().union(*[mentioned(one.source) for one in graphs.values()])
        return {name: one for name, one in graphs.items() if name not in called} or self.functions

    @property
    def offers(self) -> list[Offer]:
        """A schedule is one PrimFunc's, so it is built and verified without the Relax function that calls it."""
        kernels = [offer for member in self.functions.values() for offer in member.offers]
        scheduled = [offer for offer in kernels if offer.schedule_line]
        if not any(isinstance(one, Graph) for one in self.members.values()):
            return kernels
        if scheduled and current().keeps_schedule:
            return scheduled
        line = scheduled[0].schedule_line if scheduled else None
        return [replace(offer, schedule_line=line) for member in self.entries.values() for offer in member.offers]

    @property
    def offer(self) -> Offer:  # type: ignore[override]
        return self.item("main" if "main" in self.members else next(iter(self.entries), "main")).offer

    def attribute(self, name: str) -> Any:
        if name in self.members:
            return self.members[name]
        if name in ("with_attr", "with_attrs", "clone"):
            return Builtin(name, lambda *_args: self, "tolerant")
        return current().unknown(f"the module's {name}")

    def item(self, key: Any) -> Any:
        if key not in self.members:
            raise Failure(f"{self.name} has no function {str(key)[:60]}", f"It has: {', '.join(self.members)[:200]}.")
        return self.members[key]
