"""Scopes, the script's own functions and classes, and calls."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compiler.findings import Code, Origin
from compiler.frontend.script import operators, scalars
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Data, Failure, Host, Record, Unknown, describe, leaves
from compiler.ir.expr import Expr
from compiler.ir.sizes import Undecided
from compiler.ir.tensor import Tensor, located

MISTAKES = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, Undecided)


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    names: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, "Scope"] = field(default_factory=dict)  # names declared global or nonlocal

    def holder(self, name: str) -> "Scope | None":
        scope: Scope | None = self.outer.get(name, self)
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope

    @property
    def module(self) -> "Scope":
        return self if self.parent is None else self.parent.module

    def bind(self, name: str, value: Any) -> None:
        self.outer.get(name, self).names[name] = value


@dataclass(eq=False)
class Function(Host):
    label = "function"

    name: str
    node: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    scope: Scope
    run: Callable[["Function", dict[str, Any]], Any]
    called: bool = False
    inherited: Mapping[str, Any] | None = None  # of a method: the members of its class's bases

    def attribute(self, name: str) -> Any:
        return {"__name__": self.name}[name]

    @property
    def required(self) -> list[str]:
        starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return [p.name for p in self.signature.parameters.values() if p.default is p.empty and p.kind not in starred]

    @property
    def heading(self) -> str:
        return f"{self.name}({ast.unparse(self.node.args)})"[:300]


@dataclass(frozen=True, eq=False)
class Partial(Host):
    """A function with its first arguments: a method, or functools.partial."""

    label = "function"

    function: Any
    args: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)


class Method(Builtin):
    """A method of one of our classes, which takes the instance first."""


def _bound(member: Any, instance: Any) -> Any:
    return Partial(member, (instance,)) if isinstance(member, Function | Method) else member


@dataclass(frozen=True, eq=False)
class Super(Host):
    """What `super()` gives. A member that no base of the script's has may be one of a library's."""

    inherited: Mapping[str, Any]
    instance: Any

    def attribute(self, name: str) -> Any:
        if name not in self.inherited:
            return current().unknown(f"super().{name}")
        return _bound(self.inherited[name], self.instance)


class Class(Record):
    label = "class"


@dataclass(eq=False)
class Instance(Record):
    kind: Class = field(default_factory=Class)

    def attribute(self, name: str) -> Any:
        if name in self.fields:
            return self.fields[name]
        return _bound(self.kind.fields[name], self)


def call(callee: Any, args: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Any:
    keywords = keywords or {}
    current().spend(3)
    match callee:
        case Builtin():
            return _call_builtin(callee, args, keywords)
        case Function():
            try:
                bound = callee.signature.bind(*args, **keywords)
            except TypeError as error:
                raise Failure(f"{callee.name}: {error}", f"It is defined as {callee.heading}.") from None
            bound.apply_defaults()
            return callee.run(callee, dict(bound.arguments))
        case Partial():
            return call(callee.function, [*callee.args, *args], {**callee.keywords, **keywords})
        case Tensor():
            return scalars.element(callee, tuple(args))
        case Class():
            return _instantiate(callee, args, keywords)
        case Instance() if "__call__" in callee.kind.fields:
            return call(callee.attribute("__call__"), args, keywords)
        case Unknown():
            current().data_uses += callee.about != "schedule"
            # NumPy's functions change no array but their `out`.
            for value in [keywords.get("out")] if callee.about == "data" else [*args, *keywords.values()]:
                if isinstance(value, Data):
                    value.forget()
            # Code that we cannot see into may compute with the tensors that it is given.
            if callee.kind != "driver" and any(isinstance(x, Host) and x.methods == "builder" for x in args):
                hint = "If that function changes the schedule, define it in this file."
                current().warn(
                    Code.UNSUPPORTED, f"the schedule is passed to unknown code: {callee.cause.message}", hint
                )
            given = leaves([args, keywords]) if callee.kind != "driver" else () if current().schedule_line else args
            if callee.kind == "operator" or any(isinstance(x, Tensor | Expr) for x in given):
                raise callee.needed()
            return callee
    raise TypeError(f"{describe(callee)} cannot be called")


def _instantiate(kind: Class, args: Sequence[Any], keywords: Mapping[str, Any]) -> Instance:
    instance = Instance(kind=kind)
    if "__init__" in kind.fields:
        call(instance.attribute("__init__"), args, keywords)
    else:  # as a dataclass
        instance.fields.update(zip(kind.fields.get("__annotations__", ()), args), **keywords)
    return instance


def as_test(kind: Class, method: Function) -> Function:
    """A test's method as a plain function, which makes its own instance as a test runner would."""

    def run(function: Function, arguments: dict[str, Any]) -> Any:
        instance, function.called = Instance(kind=kind), True
        if "setUp" in kind.fields:
            call(instance.attribute("setUp"))
        return method.run(method, dict.fromkeys(list(method.signature.parameters)[:1], instance) | arguments)

    signature = method.signature.replace(parameters=list(method.signature.parameters.values())[1:])
    return Function(method.name, method.node, signature, method.scope, run)


def _call_builtin(callee: Builtin, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    session = current()
    line, session.built = session.line, session.built + (callee.kind == "builder")
    if callee.kind != "tolerant" and (unknown := operators.first_unknown([args, list(keywords.values())])):
        if callee.kind == "pure":
            return unknown
        raise _hardened(unknown.needed(line), callee)
    try:
        with located(Origin(line)):
            result = callee.function(*args, **keywords)
    except Failure as failure:
        failure.line = failure.line or line
        raise _hardened(failure, callee) from None
    except MISTAKES as error:
        message, hint = _explain(callee, args, keywords, error)
        raise _hardened(Failure(f"{callee.name}: {message}", hint, line=line), callee) from None
    return session.checked(result) if isinstance(result, Expr) else operators.bounded(result)


def _hardened(failure: Failure, callee: Builtin) -> Failure:
    failure.hard |= callee.kind == "builder"
    return failure


def _explain(callee: Builtin, args: Sequence[Any], keywords: Mapping[str, Any], error: Exception) -> tuple[str, str]:
    if isinstance(error, TypeError) and (signature := callee.signature) is not None:
        try:
            signature.bind(*args, **keywords)
        except TypeError as mismatch:
            names = [name for name in signature.parameters if not name.startswith("_")]
            return str(mismatch), f"Its parameters are {', '.join(names) or 'none'}."
    return explain(error), "Correct the arguments of this call."


def explain(error: Exception) -> str:
    if isinstance(error, Undecided):  # Driver code may do without it. If the workload cannot, its range is split.
        current().undecided.setdefault(current().line, error)
    if isinstance(error, AttributeError):
        return "an argument is not of the kind that it takes"
    if isinstance(error, KeyError):
        return f"there is no entry {describe(error.args[0] if error.args else None)}"
    return str(error)
