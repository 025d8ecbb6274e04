"""Evaluates the expressions of TVMScript."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from compiler.findings import Code
from compiler.frontend.script import operators, scalars
from compiler.frontend.script.expressions import Evaluator
from compiler.frontend.script.functions import Function, Scope, call
from compiler.frontend.script.session import current
from compiler.frontend.script.values import (
    Builtin,
    Failure,
    Host,
    Unknown,
)
from compiler.frontend.tvmscript.buffers import Symbol
from compiler.frontend.tvmscript.declarations import Part, is_subscriptable, pointer
from compiler.frontend.tvmscript.operations import exact
from compiler.frontend.tvmscript.statements import Thread, size_text
from compiler.ir.expr import Expr

_LAYOUT = ("strides", "elem_offset")
_TAKE_THREADS = ("T.launch_thread", "T.iter_var", "T.attr")


@dataclass(frozen=True, eq=False)
class Macro(Host):
    label = "macro"

    source: Function
    hygienic: bool = True


class ScriptEvaluator(Evaluator):
    """As the script interpreter, but `and`, `or`, `not` and `if` take expressions, and open sizes get values."""

    def __init__(self, siblings: Mapping[str, Function], sizes: Mapping[str, int]) -> None:
        super().__init__(current())
        self.siblings, self.sizes = siblings, sizes
        self._open_sizes = False  # a size without a value stays a `Symbol`, for a buffer's layout to settle

    def _call_sibling(self, name: str, args: Sequence[Any]) -> bool:
        raise NotImplementedError

    def _expand(self, macro: Macro, args: Sequence[Any], keywords: Mapping[str, Any], scope: Scope) -> Any:
        raise NotImplementedError

    def lookup(self, name: str, scope: Scope) -> Any:
        value = super().lookup(name, scope)
        if isinstance(value, Symbol) and not (self._open_sizes and value.value is None):
            return self.sizes[value.name] if value.value is None and value.name in self.sizes else value.get()
        return value.get() if isinstance(value, Thread) else value

    def operate(self, node: ast.expr | ast.stmt, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Div) and isinstance(left, Expr) | isinstance(right, Expr):
            return self.session.checked(exact(scalars.binary("div", left, right)))
        return exact(super().operate(node, op, left, right))

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value) if value is ...:
                return value
            case ast.BoolOp(op, operands):
                return self._connect("and" if isinstance(op, ast.And) else "or", operands, scope)
            case ast.Compare(left, [_, _, *_] as ops, others):
                pairs = zip([left, *others], ops, others)
                return self._connect(
                    "and", [ast.copy_location(ast.Compare(a, [o], [b]), node) for a, o, b in pairs], scope
                )
            case ast.UnaryOp(ast.Not(), operand):
                value = self.evaluate(operand, scope)
                return ~scalars.condition(value) if isinstance(value, Expr) else not operators.truth(value)
            case ast.IfExp(test, body, otherwise):
                if not isinstance(value := self.evaluate(test, scope), Expr):
                    return self.evaluate(body if operators.truth(value) else otherwise, scope)
                return exact(scalars.select(value, self.evaluate(body, scope), self.evaluate(otherwise, scope)))
            case ast.Subscript(ast.Attribute() as base, index) if is_subscriptable(self.evaluate(base, scope)):
                spelt = ast.copy_location(ast.Call(base, list(getattr(index, "elts", [index])), []), node)
                self.hints[spelt] = self.hints.get(node, "buffer")
                return self._call(spelt, scope)
        return super()._evaluate(node, scope)

    def _connect(self, op: str, operands: Sequence[ast.expr], scope: Scope) -> Any:
        conditions: list[Any] = []
        for operand in operands:
            value = self.evaluate(operand, scope)
            if isinstance(value, Expr):
                conditions.append(scalars.condition(value))
            elif operators.truth(value) == (op == "or"):
                return value
        return reduce(lambda a, b: self.session.checked(scalars.binary(op, a, b)), conditions) if conditions else value

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        callee = self.evaluate(node.func, scope)
        member = node.func.attr if isinstance(node.func, ast.Attribute) and not isinstance(callee, Builtin) else ""
        if member in self.siblings:
            return self._call_sibling(member, self._spread(node.args, scope)) and 0
        if isinstance(callee, Unknown):
            raise callee.needed(node.lineno)
        name = callee.name if isinstance(callee, Builtin) else ""
        if name == "T.Let":
            return self._let(node, Scope(scope))
        args = self._arguments(name, node.args, scope)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            self._open_sizes = keyword.arg in _LAYOUT and _names_only(keyword.value)
            value = self._sized(keyword.value, scope) if keyword.arg in ("shape", *_LAYOUT) else None
            self._open_sizes = False
            value = self.evaluate(keyword.value, scope) if value is None else value
            value = pointer(value) if keyword.arg == "data" else value
            keywords.update({keyword.arg: value} if keyword.arg else self._mapping(value))
        self._at(node)
        if isinstance(callee, Macro):
            return self._expand(callee, args, keywords, scope)
        return exact(call(callee, args, keywords))

    def _arguments(self, callee: str, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        match callee, nodes:
            case "T.match_buffer", [ast.Subscript(base, index), *rest]:
                whole, key = self.evaluate(base, scope), self.evaluate(index, scope)
                return [Part(whole, key if isinstance(key, tuple) else (key,)), *self._spread(rest, scope)]
            case "T.match_buffer", [handle, shape, *rest]:
                return [self.evaluate(handle, scope), self._sized(shape, scope), *self._spread(rest, scope)]
            case "T.Buffer", [shape, *rest]:
                return [self._sized(shape, scope), *self._spread(rest, scope)]
            case _, [ast.Name(name), *rest] if callee in _TAKE_THREADS:
                return [super().lookup(name, scope), *self._spread(rest, scope)]
        return self._spread(nodes, scope)

    def _sized(self, node: ast.expr, scope: Scope) -> Any:
        """A shape or strides, in which a string is an expression that declares the sizes that it names."""
        value = self.evaluate(node, scope)
        if not isinstance(value, list | tuple):
            return value
        sizes = list(value)
        for n, text in enumerate(sizes):
            if isinstance(text, str):
                parsed = ast.increment_lineno(size_text(text), node.lineno - 1)
                for part in ast.walk(parsed):
                    if isinstance(part, ast.Name) and part.id != "T" and scope.holder(part.id) is None:
                        scope.bind(part.id, Symbol(part.id))
                sizes[n] = self.evaluate(parsed, scope)
        return sizes

    def _let(self, node: ast.Call, scope: Scope) -> Any:
        match node:
            case ast.Call(_, [body], [ast.keyword("where", ast.Dict([ast.Name(name)], [value]))]):
                scope.bind(name, self.evaluate(value, scope))
                return self.evaluate(body, scope)
        raise Failure("T.Let is not written as T.Let(value, where={name: value})", "Write it so.", Code.UNSUPPORTED)


def _names_only(node: ast.expr) -> bool:
    return all(isinstance(part, ast.Name | ast.Constant) for part in getattr(node, "elts", [node]))
