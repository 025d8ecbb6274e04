"""The names of `T` for loops, blocks and threads."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from compiler.frontend.script import drivers, scalars, te, varying
from compiler.frontend.script.functions import call
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Failure, Host, Namespace, Record, describe, unsupported
from compiler.frontend.tvmscript.builder import OpenBlock, builder
from compiler.frontend.tvmscript.declarations import flat_view
from compiler.ir import arith, blocks, tensor
from compiler.ir.expr import ZERO, Const, Expr, Read, Var
from compiler.ir.manual import THREAD_TAGS

STATEMENTS = Namespace("T", "builder")
_TARGET_KEYS = ("arch", "mcpu", "mattr", "max_num_threads", "max_threads_per_block", "max_shared_memory_per_block")


@dataclass(frozen=True, eq=False)
class Loops(Host):
    """What a `for` runs over: the start, end and step of each loop."""

    label = "loop range"

    ranges: tuple[tuple[Any, Any, int], ...]
    kind: str = "serial"


@dataclass(eq=False)
class Thread(Host):
    """What `T.env_thread` declares. It has a value once it is launched."""

    label = "thread"

    tag: str
    value: Expr | None = None

    def get(self) -> Expr:
        if self.value is None:
            raise Failure(f"{self.tag} is used before it is launched", "Call T.launch_thread with its extent first.")
        return self.value


@dataclass(frozen=True, eq=False)
class Combiner(Host):
    label = "reducer"

    combine: Any
    identity: Sequence[Any]


# Loops


def loops(kind: str, start: Any, stop: Any = None, step: Any = None, **_annotations: Any) -> Loops:
    stride = 1 if step is None or isinstance(step, dict) else scalars.whole(step, "a step")
    if stride < 1:
        raise unsupported(f"a loop with the step {stride}", "Count upwards, and subtract the counter from the end.")
    return Loops(((0, start, stride) if stop is None else (start, stop, stride),), kind)


for _name, _kind in {"serial": "serial", "parallel": "parallel", "vectorized": "vectorize", "unroll": "unroll"}.items():
    STATEMENTS.add(_name, partial(loops, _kind))


def _thread_kind(tag: Any) -> str:
    if isinstance(tag, str) and tag.startswith(("vthread", "cthread")):
        return "vthread"
    if tag not in THREAD_TAGS:
        raise unsupported(f"the thread {describe(tag)}", f"Use {', '.join(THREAD_TAGS)} or vthread.x.")
    return tag


@STATEMENTS.define("thread_binding")
def _thread_binding(start: Any, stop: Any = None, thread: Any = None, annotations: Any = None) -> Loops:
    if isinstance(stop, str):
        stop, thread = None, stop
    # TVM 0.10 leaves the thread out of the loops that decompose_reduction copies.
    return loops("serial" if thread is None else _thread_kind(thread), start, stop)


@STATEMENTS.define("grid")
def _grid(*extents: Any) -> Loops:
    return Loops(tuple((*e, 1) if isinstance(e, tuple) and len(e) == 2 else (0, e, 1) for e in extents))


STATEMENTS.add("env_thread", lambda thread_tag, dtype=None: Thread(thread_tag))
STATEMENTS.add("iter_var", lambda v, dom, iter_type, thread_tag: v if isinstance(v, Thread) else Thread(thread_tag))


@STATEMENTS.define("launch_thread")
def _launch_thread(thread: Any, extent: Any) -> Expr:
    declared = thread if isinstance(thread, Thread) else Thread(thread)
    kind, outer = _thread_kind(declared.tag), declared.value
    if kind == "vthread" and outer is not None:
        return outer
    builder().open(lambda body: setattr(declared, "value", outer) or body)  # type: ignore[func-returns-value]
    declared.value = builder().loop(declared.tag.replace(".", "_"), 0, extent, kind)
    return declared.value


@STATEMENTS.define("attr", "tolerant")
def _attr(node: Any, attr_key: Any = None, value: Any = None) -> None:
    """Pragmas and hints do not change the result."""
    if isinstance(node, Combiner):
        builder().open(tuple, node)
    elif attr_key in ("thread_extent", "virtual_thread"):
        _launch_thread(node, value)
    elif isinstance(node, drivers.TargetName):
        builder().target = node.text


# Blocks


@STATEMENTS.define("block sblock")
def _block(name: Any = "", no_realize: Any = False, **_more: Any) -> None:
    if not isinstance(name, str):
        hint = 'Write loops around `with T.block("name")`, and bind its axes with T.axis.'
        raise unsupported("a block that lists its axes, as in TVM 0.8,", hint)
    block, line, title = OpenBlock(), current().line, te.given_name(name or "block", "")

    def close(body: blocks.Body) -> Sequence[blocks.Statement]:
        if name in ("", "root") and not (block.axes or block.init) and isinstance(block.predicate, Const):
            return body if block.predicate.value else ()
        return [blocks.Block(title, tuple(block.axes), body, block.init, block.predicate, line, block.declared)]

    builder().open(close, block)


def _open_block(needed_by: str) -> OpenBlock:
    return builder().innermost(OpenBlock, needed_by, "a block")


def _axis(reduces: bool, dom: Any, binding: Any, dtype: Any = None, name: str | None = None) -> Expr:
    start, end = map(scalars.as_index, dom if isinstance(dom, list | tuple) else (0, dom))
    value = scalars.as_index(binding) - start
    var = tensor.axis(te.given_name(name, "v"), varying.extent(end - start))
    _open_block("T.axis").axes.append(blocks.Axis(var, value, reduces))
    return var if start is ZERO else var + start


def _remap(kinds: str, bindings: Sequence[Any], dtype: Any = None) -> Any:
    if len(kinds) != len(bindings) or set(kinds) - set("SR"):
        message = f"T.axis.remap is given {kinds[:40]!r} for {len(bindings)} loops"
        raise Failure(message, "Give one letter, S or R, for each loop.")
    axes = []
    for kind, binding in zip(kinds, bindings):
        value = scalars.as_index(binding)
        if value not in builder().ranges and not isinstance(value, Var):
            raise Failure("T.axis.remap takes only loop variables", "Bind an expression with T.axis.spatial.")
        start, extent = builder().ranges.get(value, (ZERO, value.hi + 1))
        axes.append(_axis(kind == "R", (start, start + extent), value, name=f"v{getattr(value, 'name', '')}"))
    return axes[0] if len(axes) == 1 else axes


_AXES = Namespace("T.axis", "builder")
_AXES.add("spatial S scan opaque", partial(_axis, False))
_AXES.add("reduce R", partial(_axis, True))
_AXES.add("remap", _remap)
STATEMENTS["axis"] = Record(_AXES)


@STATEMENTS.define("init")
def _init() -> None:
    block = _open_block("T.init")
    builder().open(lambda body: setattr(block, "init", block.init + body) or ())  # type: ignore[func-returns-value]


@STATEMENTS.define("where")
def _where(predicate: Any) -> None:
    block = _open_block("T.where")
    block.predicate &= scalars.condition(predicate)


# Threads working together


@STATEMENTS.define("tvm_storage_sync")
def _storage_sync(storage_scope: Any, *_args: Any, **_more: Any) -> None:
    if str(storage_scope).startswith("shared"):
        builder().add(blocks.Barrier(current().line))
    else:
        builder().add(blocks.Opaque(f"tvm_storage_sync({str(storage_scope)[:20]})", line=current().line))


STATEMENTS.add("comm_reducer", Combiner)


@STATEMENTS.define("tvm_thread_allreduce")
def _thread_allreduce(count: Any, *args: Any, dtype: Any = None) -> None:
    n = scalars.whole(count, "the number of values")
    combiner = builder().innermost(Combiner, "T.tvm_thread_allreduce", "T.attr(T.comm_reducer(...), ...)")
    places, threads = args[n + 1 : 2 * n + 1], [scalars.as_index(thread) for thread in args[2 * n + 1 :]]
    targets = tuple(at if isinstance(at, Read) else flat_view(at, None).item(0) for at in places)
    if len(targets) != n or not all(isinstance(thread, Var | Const) for thread in threads):
        raise TypeError("it takes a count, the values, a condition, their destinations and the threads")
    types = [target.dtype for target in targets]
    how = te.reducer_of(lambda left, right: call(combiner.combine, [*left, *right]), combiner.identity, types)
    taking = scalars.condition(args[n])
    sources = [arith.cast(scalars.operand(value), target.dtype) for value, target in zip(args, targets)]
    masked = tuple(arith.select(taking, source, identity) for source, identity in zip(sources, how.identity))
    across = tuple(thread for thread in threads if isinstance(thread, Var))
    builder().add(blocks.AllReduce(how, masked, targets, across, current().line))  # type: ignore[arg-type]


# The function as a whole


@STATEMENTS.define("target", "tolerant")
def _target(target_config: Any, host: Any = None) -> drivers.TargetName:
    if not isinstance(target_config, dict):
        return drivers.TargetName(target_config if isinstance(target_config, str) else "")
    given = {key: target_config[key] for key in _TARGET_KEYS if key in target_config}
    flags = [f"-{key}={','.join(map(str, v)) if isinstance(v, list) else v}" for key, v in given.items()]
    return drivers.TargetName(" ".join([str(target_config.get("kind", "")), *flags]))


@STATEMENTS.define("func_attr", "tolerant")
def _func_attr(attrs: Any) -> None:
    if isinstance(attrs, dict) and isinstance(target := attrs.get("target"), drivers.TargetName):
        builder().target = target.text


STATEMENTS.add("evaluate", lambda value: None, "tolerant")
# Calls of these are not even evaluated: what a block touches is inferred, and hints change no result.
IGNORED = frozenset({"reads", "writes", "block_attr", "sblock_attr", "assume", "func_name", "func_ret", "Assert"})


def size_text(text: str) -> ast.expr:
    """A size written as a string, such as "n * 2"."""
    try:
        return ast.parse(text[:200].strip(), mode="eval").body
    except SyntaxError:
        raise Failure(f"the size {text[:40]!r} is not an expression", 'Write a name, as in "n".') from None
