"""Carries out a script's statements, and goes on after one that fails."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from compiler.findings import Code
from compiler.frontend.primitives import script as primitives
from compiler.frontend.script import command_line, imports, library, operators, varying
from compiler.frontend.script.attributes import attribute
from compiler.frontend.script.expressions import Evaluator
from compiler.frontend.script.functions import MISTAKES, Class, Function, Scope, Super, as_test, call, explain
from compiler.frontend.script.schedule import Schedule, Stage
from compiler.frontend.script.session import Offer, OutOfSteps, Session
from compiler.frontend.script.syntax import Syntax
from compiler.frontend.script.values import (
    MAX_CALL_DEPTH,
    MAX_LOOP_STEPS,
    Builtin,
    Data,
    Failure,
    Namespace,
    Record,
    Unknown,
    too_large,
    unsupported,
)
from compiler.frontend.tvmscript import names as tvmscript
from compiler.ir.expr import Expr
from compiler.ir.sizes import Undecided
from compiler.ir.tensor import Tensor

_MUTATORS = frozenset({"append", "extend", "insert", "pop", "remove", "reverse", "sort", "update", "setdefault"})


class _Return(Exception):
    pass


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class _Abandon(Exception):
    """Whether the enclosing loop goes on is unknown, so all of it is. The argument is the Failure."""


class Interpreter(Evaluator):
    def __init__(self, session: Session, syntax: Syntax) -> None:
        super().__init__(session)
        self.tree = syntax.script
        self.importer = imports.Importer(syntax, self._run_module)
        self.globals = Scope(names={"__name__": "__main__"})
        self.functions: dict[str, Function] = {}  # those of the top level
        self.other_functions: dict[str, Function] = {}  # methods, and those of imported modules
        self._depth = 0
        session.evaluate, session.run_text = self._evaluate_ours, self._run_text
        self._in_loop = False

    def module(self, tree: ast.Module) -> None:
        self._run_module(tree, self.globals)

    def _evaluate_ours(self, text: str) -> Any:
        tree = ast.increment_lineno(ast.parse(text, mode="eval"), self.session.line - 1)
        return self.evaluate(tree.body, Scope())

    def _run_text(self, tree: ast.Module) -> dict[str, Any]:
        self._run_module(tree, scope := Scope())
        return scope.names

    def _run_module(self, tree: ast.Module, scope: Scope) -> None:
        with suppress(_Return, _Break, _Continue, _Abandon):
            self._block(tree.body, scope)

    def run(self, function: Function, arguments: dict[str, Any]) -> Any:
        if self._depth >= MAX_CALL_DEPTH:
            raise too_large("calls are nested too deeply", MAX_CALL_DEPTH, "Check that the recursion ends.")
        function.called, scope, line = True, Scope(function.scope, arguments), self.session.line
        if function.inherited is not None and arguments and not scope.holder("super"):
            above = Super(function.inherited, next(iter(arguments.values())))
            scope.bind("super", Builtin("super", lambda *_args: above, "tolerant"))
        self._depth += 1
        try:
            if isinstance(function.node, ast.Lambda):
                return self.evaluate(function.node.body, scope)
            self._block(function.node.body, scope)
        except _Return as signal:
            if self._depth == 1 and isinstance(signal.args[0], list | tuple):
                self.session.returned.append(Offer(function.name, line, tensors=signal.args[0]))
            return signal.args[0]
        finally:
            self._depth -= 1
            self.session.line = line
        return None

    def _block(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            self.session.line = node.lineno
            self.session.spend()
            try:
                self._execute(node, scope)
            except Failure as failure:
                self._recover(node, scope, failure)
            except MISTAKES as error:
                self._recover(node, scope, Failure(explain(error), "Correct this statement."))
            except RecursionError:
                hint = "Split it into several statements."
                self._recover(node, scope, Failure("this statement is nested too deeply to read", hint, Code.LIMIT))

    def _execute(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign(targets, value):
                self._name_results(targets[0], value)
                result = self.evaluate(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.Expr(value):
                self.evaluate(value, scope)
            case ast.AugAssign(target, op, value):
                old, change = self.evaluate(target, scope), self.evaluate(value, scope)
                if isinstance(old, list) and isinstance(op, ast.Add):
                    call(attribute(old, "extend"), [change])
                else:
                    self.assign(target, self.operate(node, op, old, change), scope)
                    if isinstance(old, Data):
                        old.forget()
            case ast.If():
                self._branch(node, scope)
            case ast.For() | ast.While():
                self._loop(node, scope)
            case ast.Return(result):
                raise _Return(result and self.evaluate(result, scope))
            case ast.Break():
                raise _Break
            case ast.Continue():
                raise _Continue
            case ast.Pass() | ast.Delete():
                pass
            case _:
                self._declare(node, scope)

    def _branch(self, node: ast.If, scope: Scope) -> None:
        reads = self.session.argv_reads
        holds = operators.truth(self.evaluate(node.test, scope))
        if self.session.argv_reads > reads:
            # What only the other branch defines is missing because of the command line.
            for part in (part for other in (node.orelse if holds else node.body) for part in _walk(other)):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and not scope.holder(part.id):
                    scope.bind(part.id, command_line.missing(part.id))
        self._block(node.body if holds else node.orelse, scope)

    def _declare(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.FunctionDef(name):
                self._define(node, scope)
            case ast.ClassDef():
                self._define_class(node, scope)
            case ast.Import(aliases):
                for alias in aliases:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope.bind(alias.asname or path, self.importer.load(path, 0, scope))
            case ast.ImportFrom(path, aliases):
                module = self.importer.load(path or "", node.level, scope)
                for alias in aliases:
                    if alias.name == "*" and isinstance(module, imports.Helper):
                        scope.names.update(module.public)
                    elif alias.name == "*":
                        self.starred = [module, *self.starred[:15]]
                    else:
                        scope.bind(alias.asname or alias.name, attribute(module, alias.name))
            case ast.AnnAssign(target, _, value):
                if value is not None:
                    self._name_results(target, value)
                    self.assign(target, self.evaluate(value, scope), scope)
            case ast.With(managers, body):
                for manager in managers:
                    entered = self.evaluate(manager.context_expr, scope)
                    if manager.optional_vars:
                        self.assign(manager.optional_vars, entered, scope)
                self._block(body, scope)
            case ast.Try(body, _, otherwise, final):
                self._block([*body, *otherwise, *final], scope)
            case ast.Global(names) | ast.Nonlocal(names):
                for name in names:
                    found = scope.parent and isinstance(node, ast.Nonlocal) and scope.parent.holder(name)
                    scope.outer[name] = found or scope.module
            case ast.Assert(test):
                outcome = self.evaluate(test, scope)
                if varying.varies(outcome):
                    try:
                        outcome = varying.truth(outcome)
                    except Undecided as undecided:
                        return self._stop(node, explain(undecided))
                if not isinstance(outcome, Unknown | Expr) and not operators.truth(outcome):
                    self._stop(node, f"the assertion `{ast.unparse(test)[:200]}` fails")
            case ast.Raise():
                self._stop(node, f"the script reaches `{ast.unparse(node)[:200]}`")
            case _:
                raise unsupported(
                    f"`{ast.unparse(node).partition(chr(10))[0][:60]}`", "Use if, for and plain functions."
                )

    def _name_results(self, target: ast.expr, value: ast.expr) -> None:
        """Lets a tensor or a dimension without a name take its variable's."""
        if isinstance(target, ast.Name):
            self.hints[value] = target.id
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            self.hints.update({v: t.id for t, v in zip(target.elts, value.elts) if isinstance(t, ast.Name)})

    def _stop(self, node: ast.stmt, message: str) -> None:
        """The script's own check fails. Once it is only scheduling, that matters only if its schedule is used."""
        if self.session.schedule_line is None or self.session.keeps_schedule:
            found = Failure(message, "Change the sizes or the arguments so that it passes.", line=node.lineno).finding
            self.session.failures.append(found)
            if self._depth:
                raise _Return(Unknown(found, "failure"))

    def _define(self, node: ast.FunctionDef, scope: Scope) -> None:
        value = function = self.function(node, scope)
        if scope is self.globals:
            self.functions[node.name] = function
        elif scope.parent is None:
            self.other_functions[node.name] = function
        for decorator in reversed(node.decorator_list):
            wrapper = self.evaluate(decorator, scope)
            if isinstance(wrapper, Unknown) and wrapper.kind == "operator":
                raise wrapper.needed()
            if not isinstance(wrapper, Unknown):  # test markers and caches leave a function's results as they are
                value = call(wrapper, [value])
        scope.bind(node.name, value)

    def _define_class(self, node: ast.ClassDef, scope: Scope) -> None:
        wrappers = [self.evaluate(decorator, scope) for decorator in node.decorator_list]
        for wrapper in wrappers:
            if isinstance(wrapper, Unknown) and wrapper.kind == "operator":
                raise wrapper.needed()
        bases = [self.evaluate(base, scope) for base in reversed(node.bases)]
        inherited = {k: v for base in bases if isinstance(base, Class) for k, v in base.fields.items()}
        body = Scope(scope, dict(inherited))
        self.session.spend(len(body.names))
        annotated = [s.target.id for s in node.body if isinstance(s, ast.AnnAssign) and isinstance(s.target, ast.Name)]
        self._block(node.body, body)
        for member in body.names.values():
            if isinstance(member, Function) and member.scope is body:
                member.scope, member.inherited = scope, inherited
        scope.bind(node.name, kind := Class({**body.names, "__annotations__": annotated, "__name__": node.name}))
        if tvmscript.MODULES["ir_module"] in wrappers:
            scope.bind(node.name, call(tvmscript.MODULES["ir_module"], [kind]))
        methods = {name: member for name, member in body.names.items() if isinstance(member, Function)}
        self.other_functions |= methods
        if scope is self.globals and any("Test" in name for name in (node.name, *map(ast.unparse, node.bases))):
            self.functions |= {name: as_test(kind, method) for name, method in methods.items() if name[:4] == "test"}

    def _loop(self, node: ast.For | ast.While, scope: Scope) -> None:
        if self._in_loop:
            return self._repeat(node, scope)
        session, whole = self.session, self.session.allowance
        share = min(MAX_LOOP_STEPS, (whole - session.steps) // 2)
        self._in_loop, session.allowance = True, session.steps + share
        try:
            self._repeat(node, scope)
        except OutOfSteps:
            session.line = node.lineno
            if session.steps > whole:
                raise
            hint = "Check its condition. Loops over elements belong in te.compute, and sums in te.sum."
            raise too_large("this loop takes too many steps", share, hint) from None
        finally:
            self._in_loop, session.allowance = False, whole

    def _repeat(self, node: ast.For | ast.While, scope: Scope) -> None:
        for _ in self.watched(node, self._rounds(node, scope)):
            try:
                self._block(node.body, scope)
            except _Break:
                return
            except _Continue:
                continue
            except _Abandon as signal:
                raise signal.args[0] from None
        self._block(node.orelse, scope)

    def _rounds(self, node: ast.For | ast.While, scope: Scope) -> Iterator[None]:
        if isinstance(node, ast.While):
            while operators.truth(self.evaluate(node.test, scope)):
                yield
        else:
            sequence = operators.iterate(self.evaluate(node.iter, scope))
            for item in list(sequence) if isinstance(sequence, dict) else sequence:
                self.assign(node.target, item, scope)
                yield

    def _recover(self, node: ast.stmt, scope: Scope, failure: Failure) -> None:
        """Leave Unknown in all that the statement would have changed."""
        failure.line = failure.line or node.lineno
        inner = list(_walk(node))
        self.session.spend(10 + len(inner))
        if hard := failure.hard or self._builds(node, inner, scope):
            self.session.failures.append(failure.finding)
        elif failure.about != "schedule":
            self.session.skipped.add(node.lineno)
        members = [part for part in inner if isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name)]
        primitives.spoil([(self._peek(part.value, scope), part.attr) for part in members], failure)
        unknown = Unknown(
            failure.finding, "driver" if failure.about == "data" and not hard else "failure", failure.about
        )
        if isinstance(node, ast.Assign):
            with suppress(Failure, *MISTAKES):
                for target in node.targets:
                    self.assign(target, unknown, scope)
                inner = list(_walk(node.value))
        for part in inner:
            self._spoil(part, scope, unknown)
        if self._depth and any(isinstance(part, ast.Return) and part.value for part in inner):
            raise _Return(unknown)
        if isinstance(node, ast.If) and any(isinstance(part, ast.Break | ast.Continue) for part in _walk(node, True)):
            raise _Abandon(failure)

    def _spoil(self, node: ast.AST, scope: Scope, unknown: Unknown) -> None:
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                scope.bind(name, unknown)
            case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name), _, ast.Store()):
                self._spoil_container(name, scope, unknown)
            case ast.Attribute(ast.Name(name), method) if method in _MUTATORS:
                self._spoil_container(name, scope, unknown)
            case ast.Subscript(inner, _, ast.Store()) | ast.Attribute(inner, _, ast.Store()):
                _spoil_contents(self._held(inner, scope), unknown)
            case ast.Attribute(inner, method) if method in _MUTATORS:
                _spoil_contents(self._held(inner, scope), unknown)
            case ast.Name(name) if (holder := scope.holder(name)) and isinstance(array := holder.names[name], Data):
                array.forget()

    def _spoil_container(self, name: str, scope: Scope, unknown: Unknown) -> None:
        if (holder := scope.holder(name)) and isinstance(value := holder.names[name], list | dict | Record):
            holder.names[name] = unknown
            _spoil_contents(value, unknown)  # other names may refer to it

    def _held(self, node: ast.expr, scope: Scope) -> Any:
        """The container that `a.b.c` names, without side effects. For `a.b[n].c`, it is `a.b`."""
        path: list[str] = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            node, path = node.value, [node.attr, *path] if isinstance(node, ast.Attribute) else []
        value = holder.names[node.id] if isinstance(node, ast.Name) and (holder := scope.holder(node.id)) else None
        for name in path:
            value = value.fields.get(name) if isinstance(value, Record) else None
        return value

    def _builds(self, node: ast.stmt, inner: list[ast.AST], scope: Scope) -> bool:
        """Whether a statement that could not be carried out is part of the computation, rather than driver code."""
        for part in [node, *inner]:
            callees = [part.func] if isinstance(part, ast.Call) else getattr(part, "decorator_list", [])
            for value in (self._peek(callee, scope) for callee in callees):
                if isinstance(value, Builtin | Unknown) and value.kind in ("builder", "operator"):
                    return True
        inspected = {part.value for part in inner if isinstance(part, ast.Attribute) and part.attr != "astype"}
        used = {part: self._peek(part, scope) for part in inner if isinstance(part, ast.Name)}
        if self.session.schedule_line is not None:
            called = {part.attr for part in inner if isinstance(part, ast.Attribute)}
            held = any(isinstance(value, Schedule | Stage) for value in used.values())
            return self.session.keeps_schedule and held and bool(called & Stage.exposed)
        keeps = any(isinstance(part, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return) for part in inner)
        return keeps and any(isinstance(value, Tensor) and name not in inspected for name, value in used.items())

    def _peek(self, node: ast.expr, scope: Scope) -> Any:
        """What a dotted name refers to, without side effects."""
        path = []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        value = self.lookup(node.id, scope) if isinstance(node, ast.Name) else None
        for name in reversed(path):
            value = attribute(value, name) if isinstance(value, library.Module | Unknown) else None
        return value


def _spoil_contents(value: Any, unknown: Unknown) -> None:
    entries = value.fields if isinstance(value, Record) else value
    if isinstance(entries, list):
        entries[:] = [unknown] * max(len(entries), 1)
    elif isinstance(entries, dict) and not isinstance(entries, Namespace):
        entries.update(dict.fromkeys(entries, unknown))


def _walk(root: ast.AST, skip_loops: bool = False) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into the bodies of definitions, nor into comprehensions' own variables."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        closed = (ast.FunctionDef, ast.ClassDef, *((ast.For, ast.While) if skip_loops else ()))
        if isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, closed):
            stack += ast.iter_child_nodes(node)
