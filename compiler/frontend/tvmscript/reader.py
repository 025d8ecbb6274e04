"""Goes through the statements of a function under `@T.prim_func`, and gives its block IR."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.frontend.script import operators, scalars
from compiler.frontend.script.functions import MISTAKES, Function, Scope, call, explain
from compiler.frontend.script.values import (
    MAX_CALL_DEPTH,
    Builtin,
    Failure,
    Host,
    Unknown,
    describe,
    too_large,
    unsupported,
)
from compiler.frontend.tvmscript import statements
from compiler.frontend.tvmscript.buffers import Buffer, Memory, Symbol, lane_in, vector_type
from compiler.frontend.tvmscript.builder import Builder, OpenBlock
from compiler.frontend.tvmscript.declarations import pointer
from compiler.frontend.tvmscript.expressions import Macro, ScriptEvaluator
from compiler.frontend.tvmscript.statements import Loops
from compiler.ir import blocks
from compiler.ir.dtype import INDEX
from compiler.ir.expr import Const, Expr


@dataclass(frozen=True, eq=False)
class Meta(Host):
    """`T.meta_var`: a value that is put in where it is used, rather than computed once."""

    value: Any


class Reader(ScriptEvaluator):
    def __init__(self, source: Function, siblings: Mapping[str, Function], sizes: Mapping[str, int]) -> None:
        super().__init__(siblings, sizes)
        self.source = source
        self.builder = Builder(self._call_sibling)
        self.parameters: list[Memory] = []
        self._depth = 0
        self._values: dict[str, Scope] = {}  # where each number was named; TVM's versions differ on naming it again

    def read(self) -> blocks.Body:
        with self.builder.active(), self.builder.scope():
            scope, node = Scope(self.source.scope), _definition(self.source)
            self.session.line = node.lineno
            scope.names.update({one.name: Symbol(one.name) for one in getattr(node, "type_params", ())})
            # A shape may name a size that is a later parameter.
            declared = {arg: self._parameter(arg, scope) for arg in sorted(node.args.args, key=_has_shape)}
            self.parameters = [memory for arg in node.args.args if (memory := declared[arg])]
            self._body(node.body, scope)
        return tuple(self.builder.frames[0].body)

    def run(self, function: Function, arguments: dict[str, Any]) -> Any:
        if isinstance(function.node, ast.Lambda):
            return self._nested(lambda: self.evaluate(function.node.body, Scope(function.scope, arguments)))  # type: ignore[arg-type]
        return self.source.run(function, arguments)

    def _nested(self, work: Callable[[], Any]) -> Any:
        if self._depth >= MAX_CALL_DEPTH:
            raise too_large("calls are nested too deeply", MAX_CALL_DEPTH, "Check that the recursion ends.")
        self._depth += 1
        try:
            return work()
        finally:
            self._depth -= 1

    def _declared(self, arg: ast.arg, scope: Scope) -> Any:
        self.session.line = arg.lineno
        if arg.annotation is None:
            raise Failure(f"the parameter {arg.arg} has no type", 'Annotate it, as in T.Buffer((128,), "float32").')
        self.hints[arg.annotation] = arg.arg
        value = self.evaluate(arg.annotation, scope)
        if isinstance(value, Unknown):
            raise value.needed(arg.lineno)
        return value

    def _parameter(self, arg: ast.arg, scope: Scope) -> Memory | None:
        value = self._declared(arg, scope)
        if isinstance(value, Buffer):  # an alias such as `Matrix = T.Buffer(...)` may serve several parameters
            memory = Memory(arg.arg, arg.lineno, value.data.shape, value.data.dtype)
            value = Buffer(arg.arg, value.shape, value.element, memory, value.lanes, value.layout, value.elem_offset)
        elif isinstance(value, Memory) or (isinstance(value, Builtin) and value.name in ("T.handle", "T.Ptr")):
            value = memory = Memory(arg.arg, arg.lineno)
        elif not isinstance(value, Builtin) or value.name == "T.Buffer":
            raise Failure(f"the type of {arg.arg} is {describe(value)}", "Use T.Buffer(shape, dtype) or T.handle.")
        elif (dtype := vector_type(value)[0]).is_integer:
            value, memory = Symbol(arg.arg), None
        else:
            memory = Memory(arg.arg, arg.lineno, (), dtype)
            value = Buffer(arg.arg, (), dtype, memory).item(())
        scope.bind(arg.arg, value)
        return memory

    def _call_sibling(self, name: str, args: Sequence[Any]) -> bool:
        if (callee := self.siblings.get(name)) is None:
            return False
        node, scope = _definition(callee), Scope(callee.scope)
        if len(args) < len(node.args.args):  # a launch passes its grid after them
            raise Failure(f"{name} takes {len(node.args.args)} arguments, not {len(args)}", "Pass each of them.")
        scope.names.update({arg.arg: pointer(given) for arg, given in zip(node.args.args, args)})
        for arg in filter(_has_shape, node.args.args):
            if isinstance(declared := self._declared(arg, scope), Buffer):
                declared.data = scope.names[arg.arg]
                scope.bind(arg.arg, declared)
        self._nested(lambda: self._body(node.body, scope))
        return True

    def _body(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        with self.builder.scope():
            self._statements(body, Scope(scope))

    def _statements(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            self.session.line = node.lineno
            self.session.spend()
            try:
                self._statement(node, scope, node is body[-1])
            except Failure as failure:
                failure.line = failure.line or node.lineno
                raise
            except MISTAKES as error:
                raise Failure(explain(error), "Correct this statement.", line=node.lineno) from None

    def _statement(self, node: ast.stmt, scope: Scope, last: bool) -> None:
        match node:
            case ast.Assign(targets, value):
                self._name(targets[0], value)
                result = self.evaluate(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                self._name(target, value)
                self._assign(target, self._as_annotated(self.evaluate(value, scope), annotation, scope), scope)
            case ast.AugAssign(ast.Subscript() as target, op, value):
                old = self.evaluate(target, scope)
                self._assign(target, self.operate(node, op, old, self.evaluate(value, scope)), scope)
            case ast.Expr(ast.Call(ast.Attribute(_, "reads" | "writes" as access), regions)):
                self._declare(access, regions, scope)
            case ast.Expr(ast.Call(ast.Attribute(_, name))) if name in statements.IGNORED:
                pass
            case ast.Expr(ast.Constant()) | ast.Pass() | ast.Assert():
                pass
            case ast.Expr(value):
                if isinstance(result := self.evaluate(value, scope), Unknown) and result.kind != "driver":
                    raise result.needed(node.lineno)
            case ast.For(target, ranges, body, []):
                self._loop(target, ranges, body, Scope(scope))
            case ast.With(managers, body):
                with self.builder.scope():
                    inner = Scope(scope)
                    for manager in managers:
                        self._enter(manager, inner)
                    self._statements(body, inner)
            case ast.If(test, body, otherwise):
                self._branch(self.evaluate(test, scope), body, otherwise, scope)
            case ast.Return(None | ast.Constant(0 | None)) if (
                last
                and scope.parent
                and scope.parent.parent in [function.scope for function in (self.source, *self.siblings.values())]
            ):
                pass
            case _:
                hint = "A function is read if it has only loops with ranges, branches, blocks and assignments."
                raise unsupported(f"`{ast.unparse(node).partition(chr(10))[0][:60]}` in TVMScript", hint)

    def _declare(self, access: str, regions: Sequence[ast.expr], scope: Scope) -> None:
        """Only the buffers are kept, and not their regions."""
        listed = [one for region in regions for one in getattr(region, "elts", [region])]
        names = [one.value.id for one in listed if isinstance(one, ast.Subscript) and isinstance(one.value, ast.Name)]
        buffers = [one for one in (self.lookup(name, scope) for name in names) if isinstance(one, Buffer)]
        block = self.builder.innermost(OpenBlock, "T.reads", "a block") if self.builder.in_block else OpenBlock()
        tensors = tuple(dict.fromkeys(buffer.data.holding(buffer.element) for buffer in buffers))
        setattr(block, "declared" if access == "reads" else "written", tensors)

    def _name(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self.hints[value] = target.id
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            self.hints.update({v: t.id for t, v in zip(target.elts, value.elts) if isinstance(t, ast.Name)})

    def _as_annotated(self, value: Any, annotation: ast.expr, scope: Scope) -> Any:
        match annotation:
            case ast.Subscript(ast.Attribute(_, "let"), inner):
                return self._as_annotated(value, inner, scope)
            case ast.Attribute(_, name) if name not in ("let", "handle") and isinstance(value, Expr | int | float):
                return call(self.evaluate(annotation, scope), [value])
        return value

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(value, Unknown):
            raise value.needed()
        match target:
            case ast.Subscript(base, index):
                buffer, key = self.evaluate(base, scope), self.evaluate(index, scope)
                if not isinstance(buffer, Buffer):
                    raise (
                        buffer.needed() if isinstance(buffer, Unknown) else TypeError("only a buffer can be stored to")
                    )
                self.session.line = target.lineno
                self.builder.store(buffer, key, value)
            case ast.Name(name):
                if name in self._values and name not in scope.names and self._values[name] is scope.holder(name):
                    hint = "Keep a value that changes in a buffer of one element, or give this one another name."
                    raise unsupported(f"assigning to {name} again inside a loop or a branch", hint)
                if isinstance(value, Expr | int | float) and not (isinstance(value, Expr) and _counts(value)):
                    self._values[name] = scope
                value = self.builder.let(name, value) if isinstance(value, Expr) else value
                scope.bind(name, value.value if isinstance(value, Meta) else value)
            case ast.Tuple(targets) | ast.List(targets):
                parts = operators.items(value.value if isinstance(value, Meta) else value)
                if len(parts) != len(targets):
                    raise Failure(f"{len(parts)} values are unpacked into {len(targets)} names", "Name each of them.")
                for inner, part in zip(targets, parts):
                    self._assign(inner, Meta(part) if isinstance(value, Meta) else part, scope)
            case _:
                raise unsupported(f"assigning to `{ast.unparse(target)[:60]}`", "Assign to a name or to an element.")

    def _enter(self, manager: ast.withitem, scope: Scope) -> None:
        match manager.context_expr:
            case ast.Call(ast.Attribute(_, name)) if name in statements.IGNORED:
                return
            case ast.Call(ast.Attribute(_, "let" | "LetStmt"), [ast.Name(name), value]):
                return self._assign(ast.Name(name), self.evaluate(value, scope), scope)
            case ast.Call(ast.Attribute(_, "LetStmt"), [value], [ast.keyword("var", ast.Name(name))]):
                return self._assign(ast.Name(name), self.evaluate(value, scope), scope)
            case ast.Call(ast.Attribute(_, "LetStmt"), [value]) | value:
                if manager.optional_vars:
                    self._name(manager.optional_vars, value)
                entered = self.evaluate(value, scope)
        if manager.optional_vars or isinstance(entered, Unknown):
            self._assign(manager.optional_vars or value, entered, scope)

    def _loop(self, target: ast.expr, ranges: ast.expr, body: Sequence[ast.stmt], scope: Scope) -> None:
        match ranges:
            case ast.Call(ast.Name("range"), args, keywords):
                loops = statements.loops("serial", *self._spread(args, scope), **{str(k.arg): None for k in keywords})
            case _:
                loops = self.evaluate(ranges, scope)
        if not isinstance(loops, Loops):
            hint = "Loop over range, T.grid, T.serial, T.parallel, T.vectorized, T.unroll or T.thread_binding."
            raise loops.needed() if isinstance(loops, Unknown) else Failure(f"a loop runs over {describe(loops)}", hint)
        names = [ast.unparse(one) for one in getattr(target, "elts", [target])]
        with self.builder.scope():
            self.session.line = target.lineno
            values = [
                self.builder.loop(
                    names[n] if len(names) == len(loops.ranges) else f"i{n}", start, end, loops.kind, step
                )
                for n, (start, end, step) in enumerate(loops.ranges)
            ]
            self.assign(target, values[0] if len(values) == 1 and isinstance(target, ast.Name) else values, scope)
            self._statements(body, scope)

    def _branch(self, test: Any, body: Sequence[ast.stmt], otherwise: Sequence[ast.stmt], scope: Scope) -> None:
        if not isinstance(test, Expr):  # Python decides it, and the names bound inside stay
            return self._statements(body if operators.truth(test) else otherwise, scope)
        condition, line, sides = scalars.condition(test), self.session.line, list[blocks.Body]()
        if lane_in(condition) is not None:
            raise Failure("the condition of an `if` is a vector", "Choose between vectors with T.Select.")
        if isinstance(condition, Const):
            return self._body(body if condition.value else otherwise, scope)
        for side in (body, otherwise):
            with self.builder.scope():
                self.builder.open(lambda made: sides.append(made) or ())  # type: ignore[func-returns-value]
                self._statements(side, Scope(scope))
        self.builder.add(blocks.If(condition, sides[0], sides[1], line))

    def _expand(self, macro: Macro, args: Sequence[Any], keywords: Mapping[str, Any], scope: Scope) -> Any:
        bound = macro.source.signature.bind(*args, **keywords)
        bound.apply_defaults()
        inner = Scope(macro.source.scope if macro.hygienic else scope, dict(bound.arguments))
        *body, last = _definition(macro.source).body
        if not isinstance(last, ast.Return):
            return self._nested(lambda: self._statements([*body, last], inner))
        return self._nested(lambda: self._statements(body, inner) or (last.value and self.evaluate(last.value, inner)))  # type: ignore[func-returns-value]


def _definition(function: Function) -> ast.FunctionDef:
    assert isinstance(function.node, ast.FunctionDef)
    return function.node


def _counts(value: Expr) -> bool:
    """Whether it is a block's axis or a thread, whose names inner blocks reuse."""
    return value.dtype is INDEX and len(value.vars) == 1


def _has_shape(arg: ast.arg) -> bool:
    return isinstance(arg.annotation, ast.Call | ast.Subscript)
