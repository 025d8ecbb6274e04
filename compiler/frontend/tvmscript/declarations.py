"""The names of `T` that declare buffers, and the older ones that load and store."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from compiler.frontend.script import scalars, te
from compiler.frontend.script.session import current
from compiler.frontend.script.values import Builtin, Failure, Host, Namespace, describe, unsupported
from compiler.frontend.tvmscript.buffers import UNSTATED, Buffer, Memory, Symbol, row_major, vector_type
from compiler.frontend.tvmscript.builder import builder
from compiler.ir import arith
from compiler.ir.expr import ZERO, Const, Expr

DECLARATIONS = Namespace("T", "builder")


@dataclass(frozen=True, eq=False)
class Part(Host):
    """`buffer[...]` where it names a region rather than reads it."""

    label = "region"

    buffer: Buffer
    key: tuple[Any, ...]


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    return tuple(UNSTATED if size is ... else scalars.whole(_settled(size)) for size in sizes)


def _settled(size: Any) -> Any:
    return size.get() if isinstance(size, Symbol) else size


def _over(memory: Any, shape: Any, dtype: Any, strides: Any = None, offset: Any = None) -> Buffer:
    """A buffer in `memory`, or in its own. Strides and offsets that are left open are those of a dense array."""
    sizes, (element, lanes), name = _shape(shape), vector_type(dtype or "float32"), te.given_name(None, "buffer")
    if strides and len(strides) != len(sizes):
        raise Failure(f"{len(strides)} strides are given for {len(sizes)} axes", "Give one for each axis.")
    for dim, size in enumerate([*(strides or ()), offset]):
        if isinstance(size, Symbol) and size.value is None:
            size.value = 0 if size is offset else prod(sizes[dim + 1 :])
    layout = tuple(scalars.whole(_settled(stride), "a stride") for stride in strides or ())
    layout = () if row_major(sizes, layout) else layout
    start = ZERO if offset is None else scalars.as_index(_settled(offset))
    memory = pointer(memory) or Memory(name, current().line)
    if not isinstance(memory, Memory):
        raise TypeError(f"a buffer's data is a pointer, not {describe(memory)}")
    if memory.shape is None:
        memory.shape, memory.dtype = (*sizes, lanes) if lanes > 1 else sizes, element
        if layout or start is not ZERO:
            reach = start.hi + 1 + sum((size - 1) * stride for size, stride in zip(sizes, layout))
            memory.shape = (lanes * (max(reach, sizes[0] * layout[0]) if layout else start.hi + prod(sizes)),)
    return Buffer(name, sizes, element, memory, lanes, layout, start)


def _buffer(
    shape: Any, dtype: Any = None, data: Any = None, strides: Any = None, elem_offset: Any = None, *_: Any, **more: Any
) -> Buffer:
    _check_layout(more)
    return _over(data, shape, dtype, strides, elem_offset)


def _check_layout(settings: dict[str, Any]) -> None:
    for key in ("layout", "byte_offset", "allocated_addr"):
        if settings.get(key) not in (None, "default", 0, [], ()):
            raise unsupported(f"a buffer with its own {key}", "Describe it with a shape, strides and elem_offset.")


class _Subscriptable(Builtin):
    """`T.Buffer[...]` is the older spelling of `T.Buffer(...)`."""


def is_subscriptable(value: Any) -> bool:
    return isinstance(value, _Subscriptable)


def _handle(dtype: Any = None, storage_scope: Any = "global", **_more: Any) -> Memory:
    return Memory(te.given_name(None, "handle"), current().line)


DECLARATIONS["Buffer"] = _Subscriptable("T.Buffer", _buffer, "builder")
DECLARATIONS["Ptr"] = _Subscriptable("T.Ptr", _handle, "builder")
DECLARATIONS.add("buffer_decl buffer", _buffer)
DECLARATIONS.add("handle buffer_var", _handle)


def _allocated(
    compact: bool, shape: Any, dtype: Any = None, data: Any = None, strides: Any = None, *more: Any, **settings: Any
) -> Buffer:
    _check_layout(settings)
    offset, scope = (*more, None, None)[:2]
    if isinstance(data, str):
        data, scope = None, data
    if compact and data is None:  # padded strides change where elements lie, and not what they hold
        strides = None
    buffer = _over(data, shape, dtype, strides, settings.get("elem_offset", offset))
    if data is None:
        buffer.data.scope = str(settings.get("scope", scope) or "global")
        builder().allocate(buffer.data, compact)
    return buffer


DECLARATIONS.add("alloc_buffer sblock_alloc_buffer", partial(_allocated, True))
DECLARATIONS.add("decl_buffer", partial(_allocated, False))
DECLARATIONS.add("alloc_local", partial(_allocated, False, scope="local"))
DECLARATIONS.add("alloc_shared", partial(_allocated, False, scope="shared"))


@DECLARATIONS.define("allocate")
def _allocate(
    extents: Any, dtype: Any, scope: Any = "global", condition: Any = None, annotations: Any = None
) -> Buffer:
    """Up to TVM 0.9 it gave a buffer, and from then on a pointer. Ours serves as both."""
    return _allocated(False, extents, dtype, scope=scope)


def pointer(value: Any) -> Any:
    return value.data if isinstance(value, Buffer) else value


@DECLARATIONS.define("match_buffer")
def _match_buffer(
    param: Any,
    shape: Any = None,
    dtype: Any = None,
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    *_: Any,
    **more: Any,
) -> Buffer:
    _check_layout(more)
    if isinstance(param, Memory):
        buffer = _over(param, shape, dtype, strides, elem_offset)
        if param.made is None:
            param.name = buffer.name
        return buffer
    part = Part(param, (slice(None),) * len(param.shape)) if isinstance(param, Buffer) else param
    if not isinstance(part, Part):
        raise TypeError(f"it takes a handle or a region of a buffer, not {describe(param)}")
    whole, sizes = part.buffer, _shape(part.buffer.shape if shape is None else shape)
    if len(part.key) != len(whole.shape) or len(sizes) > len(whole.shape):
        raise Failure(f"the region does not fit {whole.name}, of shape {whole.shape}", "Give a range for each axis.")
    starts = tuple(
        scalars.as_index((0 if k.start is None else k.start) if isinstance(k, slice) else k) for k in part.key
    )
    layout = whole.strides[len(starts) - len(sizes) :]
    offset = sum((start * stride for start, stride in zip(starts, whole.strides)), whole.elem_offset)
    for size, value in [*zip(strides or (), layout), (elem_offset, offset)]:
        if isinstance(size, Symbol):
            size.value = value
    name = te.given_name(None, whole.name)
    return replace(whole, name=name, shape=sizes, layout=layout, elem_offset=offset, window=(whole, starts))


@DECLARATIONS.define("preflattened_buffer")
def _preflattened(postflattened: Buffer, shape: Any, dtype: Any = None, *_: Any, **_more: Any) -> None:
    memory, sizes = postflattened.data, _shape(shape)
    if memory.made is None and memory.shape and (prod(sizes) == prod(memory.shape) or memory.shape == (UNSTATED,)):
        memory.shape = sizes


def flat_view(data: Any, dtype: Any) -> Buffer:
    memory = pointer(data)
    return _over(memory, prod(memory.shape or (UNSTATED,)), vector_type(dtype or memory.dtype.value)[0].value)


@DECLARATIONS.define("load")
def _load(dtype: Any, var: Any, index: Any, predicate: Any = True) -> Expr:
    value = flat_view(var, dtype).item(index)
    return arith.select(scalars.condition(predicate), value, arith.const(0, value.dtype))


@DECLARATIONS.define("store")
def _store(var: Any, index: Any, value: Any, predicate: Any = True) -> None:
    if not isinstance(held := scalars.condition(predicate), Const):
        raise unsupported("a store with a predicate", "Put it under an `if`.")
    if held.value:
        builder().store(flat_view(var, None), index, value)


DECLARATIONS.add("buffer_store", lambda buffer, value, indices: builder().store(buffer, indices, value))
