"""`tvm.script` and its `T` and `I`, as a script imports them."""

import ast
import textwrap
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

from compiler.findings import Code
from compiler.frontend.script.functions import Class, Function
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Failure, Host, Namespace, Record, Unknown, describe, unsupported
from compiler.frontend.tvmscript.buffers import Symbol
from compiler.frontend.tvmscript.declarations import DECLARATIONS
from compiler.frontend.tvmscript.expressions import Macro
from compiler.frontend.tvmscript.operations import OPERATIONS, opaque, type_named
from compiler.frontend.tvmscript.programs import Graph, IRModule, PrimFunc
from compiler.frontend.tvmscript.reader import Meta
from compiler.frontend.tvmscript.shuffles import SHUFFLES
from compiler.frontend.tvmscript.statements import IGNORED, STATEMENTS

MODULES, SCRIPT, TYPING = Namespace("I", "tolerant"), Namespace("tvm.script", "tolerant"), Namespace("typing")
_DECORATORS = Namespace("T", "tolerant")
_INTRINSICS = (
    "tvm_",
    "ptx",
    "cuda",
    "call_",
    "mma",
    "TVM",
    "simdgroup",
    "make_filled",
    "cooperative",
    "create_barr",
    "q_multiply",
)
_ALSO_OPAQUE = frozenset({"dp4a", "clz", "nextafter", "undef", "atomic_add", "prefetch"})


@_DECORATORS.define("prim_func")
def _prim_func(func: Any = None, **_settings: Any) -> Any:
    if func is None:
        return _DECORATORS["prim_func"]
    if not isinstance(func, Function) or not isinstance(func.node, ast.FunctionDef):
        raise TypeError(f"it decorates a function, not {describe(func)}")
    func.called = True
    current().printed.append(made := PrimFunc(func))
    return made


@_DECORATORS.define("macro inline")
def _macro(func: Any = None, hygienic: Any = True) -> Any:
    if isinstance(func, Function) and isinstance(func.node, ast.FunctionDef):
        return Macro(func, bool(hygienic))
    return Builtin("T.macro", partial(_macro, hygienic=hygienic), "tolerant")


_DECORATORS.add("meta_var", Meta)


@MODULES.define("ir_module")
def _ir_module(mod: Any = None, **_settings: Any) -> Any:
    if mod is None:
        return MODULES["ir_module"]
    if not isinstance(mod, Class):
        raise TypeError(f"it decorates a class, not {describe(mod)}")
    members = {name: member for name, member in mod.fields.items() if not name.startswith("__")}
    module, functions = (
        IRModule(mod.fields["__name__"], members),
        [m for m in members.values() if isinstance(m, PrimFunc)],
    )
    for function in functions:
        function.siblings = {one.name: one.source for one in functions}
    for function in functions:  # every module has a main
        function.name = module.name if function.name == "main" and len(module.functions) == 1 else function.name
    for graph in (member for member in members.values() if isinstance(member, Graph)):
        graph.source.scope.names |= {**members, module.name: module}  # a later module may take the name
    current().printed = [*[one for one in current().printed if one not in members.values()], module]
    return module


MODULES.add("module_attrs module_global_infos vdevice dummy_global_info", lambda *_args, **_more: None)
MODULES["meta_var"] = _DECORATORS["meta_var"]


@dataclass(frozen=True)
class Dialect(Host):
    """`T`. What it lacks is an error, unless it is one of the intrinsics for particular hardware."""

    label = "module"

    prefix: str = ""  # of a family of intrinsics, such as "ptx."

    def attribute(self, name: str) -> Any:
        if self.prefix or name in ("ptx", "cuda", "nvshmem", "metal"):
            return _Intrinsics(self.prefix + name, partial(opaque, self.prefix + name), "builder")
        for table in (_DECORATORS, STATEMENTS, DECLARATIONS, OPERATIONS, SHUFFLES):
            if name in table:
                return table[name]
        if found := type_named(name):
            return found
        if name.startswith(_INTRINSICS) or name in _ALSO_OPAQUE:
            return Builtin(f"T.{name}", partial(opaque, name), "builder")
        current().spend(500)
        close = get_close_matches(name[:50], [*_DECORATORS, *STATEMENTS, *DECLARATIONS, *OPERATIONS, *IGNORED], 1, 0.8)
        hint = f"Did you mean T.{close[0]}?" if close else "Write it with loops, blocks and T's maths functions."
        failure = unsupported(f"T.{name[:80]}", hint)
        failure.line = current().line
        return Unknown(failure.finding, "operator")


class _Intrinsics(Builtin, Host):
    def attribute(self, name: str) -> Any:
        return Dialect(f"{self.name}.").attribute(name)


T = Dialect()
SCRIPT.update(dict.fromkeys(("tir", "tirx", "s_tir"), T), ir_module=MODULES["ir_module"])
TYPING.add("TypeVar", lambda name, *_args, **_more: Symbol(name))
# TVM prints its imports as comments.
UNIMPORTED = {"T": T, "Tx": T, "I": Record(MODULES), "TypeVar": TYPING["TypeVar"]}


@SCRIPT.define("from_source")
def _from_source(program: Any, *_args: Any, **_more: Any) -> Any:
    """The text's lines count from that of the call."""
    session = current()
    if not isinstance(program, str):
        return program if isinstance(program, Unknown) else session.unknown("the parsed text")
    session.spend(len(program) // 8)
    try:
        tree = ast.increment_lineno(ast.parse(textwrap.dedent(program)), session.line - 1)
    except (SyntaxError, MemoryError) as error:
        failure = Failure(f"the TVMScript is not Python: {error}", "Correct the text.", Code.SYNTAX)
        failure.hard = True
        raise failure from None
    made = [value for value in session.run_text(tree).values() if isinstance(value, PrimFunc | IRModule)]
    return made[-1] if made else session.unknown("the parsed text")
