"""The values of a script besides plain data, and the limits on all of them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

from compiler.findings import Code, Finding, Fix, Origin, finding
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

MAX_STEPS = 600_000
MAX_LOOP_STEPS = 250_000  # of one outermost loop, so that a long loop in driver code leaves steps for the rest
MAX_DATA_LOOP_STEPS = 2_000  # after these, a loop that has only worked on data is taken for driver code
MAX_SECONDS = 4  # of processor time, for the few steps that cost far more than they are charged
MAX_CALL_DEPTH = 40
MAX_ITEMS = 100_000  # of a string or a container, nested ones included
MAX_INTEGER_BITS = 1024
MAX_EXPRESSION_DEPTH = 150
MAX_TENSORS = 2_000
MAX_ELEMENTS = 2**40
MAX_NAME = 200

F = TypeVar("F", bound=Callable[..., Any])
# The file's schedule while it is not being read, the values of arrays, or a module that is imported from elsewhere.
About = Literal["schedule", "data", "module"] | None


class Failure(Exception):
    """A statement cannot be carried out. It is `hard` if the computation was being built at the time."""

    def __init__(
        self, message: str, advice: str, code: Code = Code.INVALID, line: int | None = None, fix: Fix | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.advice, self.code, self.line, self.fix = message[:600], advice, code, line, fix
        self.hard = False
        self.about: About = None

    @property
    def finding(self) -> Finding:
        return finding(self.code, self.message, self.advice, Origin(self.line), fix=self.fix)


def unsupported(what: str, advice: str, fix: Fix | None = None) -> Failure:
    return Failure(f"{what} is not supported", advice, Code.UNSUPPORTED, fix=fix)


def too_large(what: str, limit: int, advice: str = "Check the sizes on this line.", fix: Fix | None = None) -> Failure:
    return Failure(f"{what}; the limit is {limit:,}", advice, Code.LIMIT, fix=fix)


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that was not worked out. `cause` is what to report if the computation turns out to need it.

    It comes from `driver` code, which is expected; from a `failure`; from a `foreign` name, which could be anything;
    or from an `operator` of TVM's that we lack.
    """

    cause: Finding
    kind: Literal["driver", "failure", "foreign", "operator"]
    about: About = None
    stage: Any = None  # `C` in `s[C]` and `s[C].op`, of a schedule that is not being read

    def needed(self, line: int | None = None) -> Failure:
        cause = self.cause
        failure = Failure(cause.message, cause.advice, cause.code, cause.line or line, cause.fix)
        failure.hard, failure.about = self.kind == "operator", self.about
        return failure


def is_failed(value: Any) -> bool:
    """Whether it is unknown for another reason than that driver code is not run."""
    return isinstance(value, Unknown) and value.kind != "driver"


class Host:
    """An object of ours that a script may hold. It sees the attributes in `exposed` and no others."""

    label: ClassVar[str] = "object"
    exposed: ClassVar[frozenset[str]] = frozenset()
    methods: ClassVar[Literal["pure", "builder", "tolerant"]] = "pure"

    def attribute(self, name: str) -> Any:
        """Raises KeyError for one that it does not have."""
        if name not in self.exposed:
            raise KeyError(name)
        value = getattr(self, name)
        return Builtin(name, value, self.methods) if inspect.ismethod(value) else value

    def item(self, key: Any) -> Any:
        raise TypeError(f"{describe(self)} cannot be indexed")


class Data(Host):
    """An array of the driver code."""

    def forget(self) -> None:
        """Code that is not followed may have changed its values."""
        raise NotImplementedError

    def operate(self, op: str, a: Any, b: Any) -> Any:
        """It is `a` or `b`."""
        raise NotImplementedError


@dataclass(eq=False)
class Record(Host):
    """A bag of attributes: a script's class or its instance, or parsed arguments."""

    fields: dict[str, Any] = field(default_factory=dict)

    def attribute(self, name: str) -> Any:
        return self.fields[name]


class NamedTuple(tuple):
    names: tuple[str, ...]


class Dim(int):
    """The size that a named dimension was given."""

    name: str

    def __new__(cls, size: int, name: str) -> "Dim":
        self = super().__new__(cls, size)
        self.name = name
        return self


@dataclass(frozen=True, eq=False)
class Builtin:
    """A function of ours. Given an Unknown, a `pure` one returns it, a `builder` fails and a `tolerant` one runs."""

    name: str
    function: Callable[..., Any]
    kind: Literal["pure", "builder", "tolerant"] = "pure"
    members: dict[str, Any] = field(default_factory=dict)  # of a class: its static methods

    @cached_property
    def signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.function)
        except ValueError:
            return None


class Namespace(dict[str, Any]):
    """The names of one module."""

    def __init__(self, title: str, kind: Literal["pure", "builder", "tolerant"] = "pure") -> None:
        super().__init__()
        self.title, self.kind = title, kind

    def add(self, names: str, function: Callable[..., Any], kind: Any = None) -> None:
        for name in names.split():
            self[name] = Builtin(f"{self.title}.{name}".lstrip("."), function, kind or self.kind)

    def define(self, names: str, kind: Any = None) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.add(names, function, kind)
            return function

        return register


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested containers, in order. It fails on one that is too large or holds itself."""
    stack, count = [value], 0
    while stack:
        item = stack.pop()
        if isinstance(item, list | tuple | dict | slice):
            inner = [item.start, item.stop, item.step] if isinstance(item, slice) else list(item)
            inner += item.values() if isinstance(item, dict) else ()
            if (count := count + len(inner)) > MAX_ITEMS:
                raise too_large("a value holds too many items", MAX_ITEMS)
            stack += reversed(inner)
        else:
            yield item


def describe(value: Any) -> str:
    """A value's kind, for a message."""
    match value:
        case Tensor():
            return f"the tensor {value.name}"
        case Expr():
            return "an expression"
        case Size():
            return f"a size of {value}"
        case Host():
            return f"{'an' if value.label[0] in 'aeiou' else 'a'} {value.label}"
        case Builtin():
            return f"the function {value.name}"
        case None | bool() | int() | float() | str():
            return repr(value)[:40]
        case list() | tuple() | dict() | range():
            return f"a {'tuple' if isinstance(value, tuple) else type(value).__name__}"
    return "an unknown value"
