"""The state of one reading of a script: its budget, and what it has defined so far."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from compiler.findings import Code, Finding
from compiler.frontend.script import values
from compiler.frontend.script.values import About, Dim, Failure, Unknown, too_large
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, Undecided, most
from compiler.ir.tensor import Tensor
from compiler.options import MAX_RANK, Options

STAND_IN = 64  # the size of a dimension that has none yet; the result is only used to ask for it


class OutOfSteps(Exception):
    """Unlike a Failure, no statement recovers from it, except the outermost loop when only its share is spent."""


@dataclass(eq=False)
class Offer:
    """Something that could be the workload: a function to call, or tensors that exist already."""

    name: str
    line: int | None
    function: Any = None
    args: Any = None
    tensors: Any = None
    schedule: Any = None
    config: Any = None
    target: tuple[str, int] | None = None  # that its own build or task names, with that line
    make: Callable[[], "Offer"] | None = None  # reads a function of TVMScript, once it is chosen
    schedule_line: int | None = None  # of the schedule that such a function holds
    whole: bool = False  # it is all that was defined, so any hard failure may have cost it an output
    failures: list[Finding] = field(default_factory=list)  # the hard ones met while it was made
    dims: dict[str, int] = field(default_factory=dict)  # those without a size that it may depend on, with their lines


@dataclass(eq=False)
class Session:
    options: Options
    sizes: Mapping[str, int]
    versions: range  # of TVM, that the script may be written for
    argv: tuple[str, ...] = ()  # the script's command line, after its name
    steps: int = 0
    allowance: int = values.MAX_STEPS
    deadline: float = 0.0
    spare_seconds: float = 16
    next_look: int = 0  # the step at which to look at the clock
    line: int = 1
    hint: str | None = None  # the variable that the current call's result is assigned to

    tensors: dict[Tensor, None] = field(default_factory=dict)  # in order of creation
    declared: dict[Tensor, tuple[int, ...]] = field(default_factory=dict)  # inputs' shapes, with their Dims
    operations: dict[Tensor, Any] = field(default_factory=dict)
    axes: dict[Expr, Any] = field(default_factory=dict)
    depths: dict[Expr, int] = field(default_factory=dict)
    made_by: dict[Tensor, str] = field(default_factory=dict)
    dim_names: Counter[str] = field(default_factory=Counter)
    unsized: dict[str, int] = field(default_factory=dict)  # dimension: line
    undecided: dict[int, Undecided] = field(default_factory=dict)  # by line: what needed one size of a range
    relay: bool = False
    exporting: bool = False  # a module of relax.frontend.nn, whose tensors have methods and rules of their own
    modules: dict[str, Any] = field(default_factory=dict)  # the upload's own, by their dotted names
    absent: dict[str, int] = field(default_factory=dict)  # imported modules that may be the user's, with their lines
    evaluate: Callable[[str], Any] = field(init=False)  # an expression of ours, as if it stood on the current line
    run_text: Callable[[Any], dict[str, Any]] = field(init=False)  # a syntax tree as a module; gives its names
    argv_reads: int = 0
    argv_count: int = 0  # of the arguments that it was seen to want
    data_uses: int = 0  # of arrays' elements, and calls of driver code
    built: int = 0  # calls that make or schedule a computation

    named: list[Offer] = field(default_factory=list)  # by a search task or a build
    registered: dict[str, Any] = field(default_factory=dict)
    listed: list[Offer] = field(default_factory=list)  # argument lists given to tvm.lower and the like
    returned: list[Offer] = field(default_factory=list)  # by calls from the top level
    printed: list[Any] = field(default_factory=list)  # the functions and modules of TVMScript
    suggested: dict[str, Any] = field(default_factory=dict)

    schedules: list[Any] = field(default_factory=list)
    scheduled: dict[Any, list[Tensor]] = field(default_factory=dict)  # the results of each, also if it is not read
    schedule_line: int | None = None
    implied: Any = None  # the schedule that a trace on its own is applied to
    foreign_schedule: Finding | None = None  # why one that is not written in the file cannot be read
    config: Any = None

    failures: list[Finding] = field(default_factory=list)  # hard ones
    remarks: dict[Finding, None] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)

    @property
    def keeps_schedule(self) -> bool:
        return self.options.schedule == "own"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes it the current session, with a fresh budget."""
        self.steps, self.next_look, self.deadline = 0, 0, time.thread_time() + values.MAX_SECONDS
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > self.next_look:
            self.next_look = self.steps + 100
            self.steps += values.MAX_STEPS * (time.thread_time() > self.deadline)
        if self.steps > self.allowance:
            raise OutOfSteps

    def extend(self, seconds: float) -> None:
        """Leaves out of the budget the time of work that has a limit of its own, up to a point."""
        self.deadline += min(seconds, self.spare_seconds)
        self.spare_seconds -= min(seconds, self.spare_seconds)

    def warn(self, code: Code, message: str, hint: str) -> None:
        self.remarks[Finding(code, "warning", message, hint, self.line)] = None

    def unknown(self, what: str, kind: Any = "driver", about: About = None) -> Unknown:
        self.data_uses += about == "data"
        message = f"the computation depends on {what}, which is not evaluated because the script is read, not run"
        hint = "Write the value out as a number, a string or a tuple; data goes in through te.placeholder."
        return Unknown(Finding(Code.UNSUPPORTED, "error", message, hint, self.line), kind, about)

    def skip_schedule(self) -> Unknown:
        self.schedule_line = self.schedule_line or self.line
        return self.unknown("the file's schedule", about="schedule")

    @property
    def progress(self) -> int:
        """Grows whenever the script adds to its computation."""
        return self.built + len(self.depths) + len(self.tensors) + len(self.named) + len(self.listed)

    def dim(self, name: str) -> int:
        self.dim_names[name] += 1
        if isinstance(size := self.sizes.get(name), Size):
            return size
        if name not in self.sizes:
            self.unsized.setdefault(name, self.line)
        return Dim(self.sizes.get(name, STAND_IN), name)

    def name_of(self, size: int) -> str | None:
        """The dimension that `size` is the whole of."""
        if isinstance(size, Dim):
            return size.name
        return next((name for name, one in self.sizes.items() if isinstance(one, Size) and one is size), None)

    def add(self, tensor: Tensor, made_by: str) -> Tensor:
        if tensor not in self.tensors:
            check_shape(tensor.shape)
            if len(self.tensors) >= values.MAX_TENSORS:
                hint = "Check the loop that creates them, or export the model to ONNX."
                raise too_large("the script defines too many tensors", values.MAX_TENSORS, hint)
            self.spend(20)
            self.tensors[tensor], self.made_by[tensor] = None, made_by
        return tensor

    def checked(self, value: Expr) -> Expr:
        """Every expression of the script passes through here, so none is too deep for the later stages."""
        if self._depth(value) > values.MAX_EXPRESSION_DEPTH:
            hint = "Write a long sum with te.reduce_axis and te.sum, or split the expression over several te.compute."
            raise too_large("an expression is nested too deeply", values.MAX_EXPRESSION_DEPTH, hint)
        return value

    def _depth(self, value: Expr) -> int:
        if (depth := self.depths.get(value)) is None:
            self.spend(8 + 2 * len(value.args))
            depth = self.depths[value] = 1 + max([self._depth(arg) for arg in value.args], default=0)
        return depth


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise too_large(f"a tensor has {len(shape):,} dimensions", MAX_RANK)
    if any(size < 0 for size in shape):
        raise Failure(f"the shape {shape} has a negative size", 'For a size that is not fixed, use te.var("n").')
    count = 1
    for size in shape:
        if (count := count * max(most(size), 1)) > values.MAX_ELEMENTS:
            raise too_large(f"a tensor of shape {str(shape)[:100]} has too many elements", values.MAX_ELEMENTS)


_current: ContextVar[Session] = ContextVar("session")
current = _current.get
