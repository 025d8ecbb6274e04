"""Goes through the statements of a function under `@R.function`."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.findings import Code, Origin
from compiler.frontend import fixes
from compiler.frontend.script import operators, te
from compiler.frontend.script.expressions import Evaluator
from compiler.frontend.script.functions import Function, Scope, call
from compiler.frontend.script.scalars import dtype_of, whole
from compiler.frontend.script.session import current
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
from compiler.frontend.tvmscript.buffers import Symbol
from compiler.frontend.tvmscript.programs import Graph
from compiler.frontend.tvmscript.statements import size_text
from compiler.ir.tensor import Tensor, located

_IGNORED = frozenset({"output", "func_attr", "func_name", "dataflow"})


@dataclass(frozen=True, eq=False)
class TensorType(Host):
    """`R.Tensor(shape, dtype)`. A size that nothing has settled yet is a `Symbol`."""

    label = "type"

    sizes: tuple[Any, ...] | None
    dtype: str | None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.sizes and tuple(size.get() if isinstance(size, Symbol) else size for size in self.sizes)

    def placeholder(self, name: str) -> Tensor:
        shape = current().options.shapes.get(name) if self.sizes is None else self.shape
        if shape is None:
            hint, fix = "Write it in R.Tensor, or give it with the run.", fixes.set_shape(name, "1x128")
            raise Failure(f"the parameter {name} has no shape", hint, Code.UNBOUND_DIMENSION, fix=fix)
        if self.dtype is None:
            raise Failure(f"the parameter {name} has no element type", 'Write it, as in R.Tensor((8, 4), "float32").')
        return te.placeholder(shape, self.dtype, name)


def tensor_type(shape: Any = None, dtype: Any = None, vdevice: Any = None, ndim: Any = -1) -> TensorType:
    if isinstance(shape, str) and dtype is None:
        shape, dtype = None, shape
    sizes = None if shape is None else tuple(s if isinstance(s, Symbol) else whole(s) for s in operators.items(shape))
    return TensorType(sizes, dtype_of(dtype).value if dtype else None)


class Reader(Evaluator):
    """Reads one call. `sizes` are those that its arguments and its `match_cast`s have settled."""

    def __init__(self, source: Function, depth: int = 0) -> None:
        super().__init__(current())
        if depth >= MAX_CALL_DEPTH:
            raise too_large("calls are nested too deeply", MAX_CALL_DEPTH, "Check that the recursion ends.")
        assert isinstance(source.node, ast.FunctionDef)
        self.source, self.node, self.depth, self.sizes = source, source.node, depth, dict[str, int]()
        self.scope = Scope(source.scope, {one.name: Symbol(one.name) for one in getattr(self.node, "type_params", ())})

    def run(self, function: Function, arguments: dict[str, Any]) -> Any:
        return self.source.run(function, arguments)

    def parameters(self) -> list[Any]:
        """New inputs, as the annotations describe them."""
        return [self._input(arg.arg, self._annotation(arg), arg.lineno) for arg in self.node.args.args]

    def _annotation(self, arg: ast.arg) -> Any:
        self.session.line = arg.lineno
        return arg.annotation and self.evaluate(arg.annotation, self.scope)

    def _input(self, name: str, kind: Any, line: int) -> Any:
        if isinstance(kind, Builtin) and kind.name == "R.Tensor":
            kind = tensor_type()
        if isinstance(kind, TensorType):
            with located(Origin(line)):
                return kind.placeholder(name)
        if isinstance(kind, list):  # R.Tuple
            return [self._input(f"{name}_{n}", one, line) for n, one in enumerate(kind)]
        if isinstance(kind, tuple):  # R.Shape
            return TensorType(kind, None).shape
        hint = 'A parameter is a tensor, a tuple of them or a shape, as in R.Tensor((8, 4), "float32").'
        raise Failure(f"the type of the parameter {name} is {describe(kind)}", hint, Code.UNSUPPORTED, line)

    def result(self, args: Sequence[Any]) -> Any:
        if len(args) != len(self.node.args.args):
            raise TypeError(f"{self.source.name} takes {len(self.node.args.args)} arguments, not {len(args)}")
        for arg, value in zip(self.node.args.args, args):
            self.scope.bind(arg.arg, self._fitted(arg.arg, value, self._annotation(arg)))
        *body, last = self.node.body
        self._statements(body if isinstance(last, ast.Return) else self.node.body)
        if not isinstance(last, ast.Return) or last.value is None:
            raise Failure(f"{self.source.name} returns nothing", "End it with return.", line=last.lineno)
        value = self._needed(last.value)
        return self._fitted("the result", value, self.node.returns and self.evaluate(self.node.returns, self.scope))

    def _needed(self, node: ast.expr) -> Any:
        self.session.line = node.lineno
        value = self.evaluate(node, self.scope)
        if unknown := operators.first_unknown(value):
            raise unknown.needed(node.lineno)
        return value

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            self.session.line = node.lineno
            self.session.spend()
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    pairs = zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]))
                    self.hints.update({given: name.id for name, given in pairs if isinstance(name, ast.Name)})
                    result = self._needed(value)
                    if isinstance(node, ast.AnnAssign):
                        result = self._fitted(ast.unparse(target), result, self.evaluate(node.annotation, self.scope))
                    self.assign(target, result, self.scope)
                case ast.With([ast.withitem(ast.Call(ast.Attribute(_, name)))], inner) if name in _IGNORED:
                    self._statements(inner)
                case ast.Expr(ast.Call(ast.Attribute(_, name))) if name in _IGNORED:
                    pass
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case ast.Expr(value):
                    self._needed(value)
                case _:
                    hint = "A function is read if it has only bindings and dataflow blocks. Choose values with R.where."
                    failure = unsupported(f"`{ast.unparse(node).partition(chr(10))[0][:60]}` in Relax", hint)
                    failure.line = node.lineno
                    raise failure

    def _fitted(self, name: str, value: Any, kind: Any) -> Any:
        """Settles the sizes that `kind` leaves open, and checks the others, which also guards our own reading."""
        if isinstance(kind, list) and isinstance(value, list | tuple):
            return [self._fitted(name, *pair) for pair in zip(value, kind, strict=True)]
        if isinstance(kind, tuple) and isinstance(value, tuple):
            self.sizes |= {size.name: given for size, given in zip(kind, value) if isinstance(size, Symbol)}
        if isinstance(kind, TensorType) and isinstance(value, Tensor):
            pairs = zip(kind.sizes or (), self.session.declared.get(value, value.shape))
            shape = tuple(self.sizes.setdefault(s.name, given) if isinstance(s, Symbol) else s for s, given in pairs)
            fits = kind.sizes is None or (len(kind.sizes), shape) == (len(value.shape), value.shape)
            if not fits or kind.dtype not in (None, value.dtype.value):
                stated = [self.sizes.get(s.name, s.name) if isinstance(s, Symbol) else s for s in kind.sizes or ()]
                message = f"{name} is {value.dtype}{list(value.shape)}, but is declared as {kind.dtype or ''}{stated}"
                raise Failure(message, "Correct the type or the operation.", line=self.session.line)
        return value

    def lookup(self, name: str, scope: Scope) -> Any:
        if name == "metadata" and scope.holder(name) is None:
            message = "the function uses a constant whose values were left out when it was printed"
            hint = (
                "Print the module before its parameters are bound, so that they are inputs; or upload the ONNX model."
            )
            raise Failure(message, hint, Code.UNSUPPORTED)
        value = super().lookup(name, scope)
        if name == "Tensor" and isinstance(value, Unknown):  # the first versions go by the name, whatever is imported
            return Builtin("R.Tensor", tensor_type)
        return self.sizes[value.name] if isinstance(value, Symbol) and value.name in self.sizes else _sized(value)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        callee = self.evaluate(node.func, scope)
        name = callee.name if isinstance(callee, Builtin) else ""
        if isinstance(callee, Graph):
            return Reader(callee.source, self.depth + 1).result(self._spread(node.args, scope))
        if isinstance(callee, Unknown):
            raise callee.needed(node.lineno)
        if name in ("R.Tensor", "R.Shape"):
            keywords = {str(one.arg): self._argument(one.value, scope) for one in node.keywords}
            return call(callee, [self._argument(arg, scope) for arg in node.args], keywords)
        if name == "R.match_cast" and len(node.args) == 2:
            return self._fitted("the value", *self._spread(node.args, scope))
        match node.args:
            case [ast.Constant(str(text)), *rest] if name.startswith("R.call_") and scope.holder(text):
                # The first versions call a function of the module by its name.
                named = ast.copy_location(ast.Name(text, ast.Load()), node)
                self.hints[spelt := ast.copy_location(ast.Call(node.func, [named, *rest], node.keywords), node)] = text
                return super()._call(spelt, scope)
        return super()._call(node, scope)

    def _argument(self, node: ast.expr, scope: Scope) -> Any:
        return (
            [self._size(one, scope) for one in node.elts]
            if isinstance(node, ast.Tuple | ast.List)
            else self.evaluate(node, scope)
        )

    def _size(self, node: ast.expr, scope: Scope) -> Any:
        """A string is an expression that declares the sizes that it names."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node = ast.increment_lineno(size_text(node.value), node.lineno - 1)
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and part.id != "T" and part.id not in scope.names:
                    scope.bind(part.id, Symbol(part.id))
        if isinstance(node, ast.Name) and isinstance(size := super().lookup(node.id, scope), Symbol):
            return self.sizes.get(size.name, size)
        return self.evaluate(node, scope)


def _sized(value: Any) -> Any:
    return value.get() if isinstance(value, Symbol) else value
