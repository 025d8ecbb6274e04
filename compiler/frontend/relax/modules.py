"""The `Module` of `relax.frontend.nn`, its parameters, and the workloads that `export_tvm` makes of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from compiler.findings import Origin
from compiler.frontend.relax.programs import results_of
from compiler.frontend.relax.reader import TensorType
from compiler.frontend.script import drivers, operators, scalars, te
from compiler.frontend.script.functions import Class, Function, Instance, Method, call
from compiler.frontend.script.session import Offer, current
from compiler.frontend.script.values import Failure, Namespace, Record, Unknown, describe, leaves, unsupported
from compiler.frontend.tvmscript.buffers import Symbol
from compiler.ir.dtype import DType
from compiler.ir.tensor import Tensor, located

SPEC = Namespace("nn.spec")


def described(shape: Any, dtype: Any = None) -> TensorType:
    """A string in the shape names a dimension."""
    sizes = tuple(Symbol(size) if isinstance(size, str) else scalars.whole(size) for size in operators.items(shape))
    return TensorType(sizes, scalars.dtype_of(dtype or "float32").value)


@SPEC.define("Object", "builder")
def _object(*_args: Any, **_keywords: Any) -> None:
    what = "an argument of an nn.Module that is not a tensor or a size, such as a cache,"
    raise unsupported(what, "Export the model to ONNX, with its cache as inputs and outputs.")


SPEC.add("Tensor", described)
SPEC["Int"] = Symbol("")
SPEC["ModuleSpec"] = Record(Namespace("nn.spec.ModuleSpec"))
SPEC["ModuleSpec"].fields.add("from_raw", lambda spec, module: spec, "tolerant")


@dataclass(eq=False)
class Parameter(operators.Pending):
    """It becomes an input when its module is exported, by which time it has its name and its final type."""

    label = "parameter"

    kind: TensorType
    line: int
    name: str = "parameter"
    tensor: Tensor | None = None

    @classmethod
    def of(cls, shape: Any, dtype: Any = None) -> "Parameter":
        return cls(described(shape, dtype), current().line)

    def resolve(self, shape: tuple[int, ...] | None = None, dtype: DType | None = None) -> Tensor:
        if self.tensor is None:
            with located(Origin(self.line)):
                self.tensor = self.kind.placeholder(self.name)
        return self.tensor


class ModuleList(list[Any]):
    """Unlike a plain list, its members' parameters are the module's."""


def parameters(holder: Any, path: str = "") -> Iterator[tuple[str, Parameter]]:
    current().spend()
    if isinstance(holder, Parameter):
        yield path, holder
    elif isinstance(holder, Instance | ModuleList):
        for name, member in holder.fields.items() if isinstance(holder, Instance) else enumerate(holder):
            yield from parameters(member, f"{path}.{name}".lstrip("."))


def _to(module: Instance, dtype: Any = None) -> None:
    for _, parameter in parameters(module) if dtype is not None else ():
        parameter.kind, parameter.tensor = replace(parameter.kind, dtype=scalars.dtype_of(dtype).value), None


class _Exported(drivers.Program):
    def __init__(self, methods: Mapping[str, Offer]) -> None:
        super().__init__(next(iter(methods.values())))
        self.methods_by_name = methods

    @property
    def offers(self) -> list[Offer]:
        return list(self.methods_by_name.values())

    def item(self, key: Any) -> drivers.Program:
        return drivers.Program(self.methods_by_name.get(key, self.offer))


def _export(module: Instance, spec: Any, *_args: Any, **_settings: Any) -> tuple[Any, ...]:
    if not isinstance(spec, dict) or not spec or not all(isinstance(one, dict) for one in spec.values()):
        raise TypeError('its spec is written as {"forward": {"x": nn.spec.Tensor((1, 8), "float32")}}')
    made = _Exported({name: _traced(module, name, arguments) for name, arguments in spec.items()})
    current().printed.append(made)
    return made, list(parameters(module))


def _traced(module: Instance, method: str, spec: Mapping[str, Any]) -> Offer:
    """What is made or goes wrong in the call belongs to this method alone."""
    session, function = current(), module.kind.fields[method]
    names = list(function.signature.parameters)[1:] if isinstance(function, Function) else list(spec)
    line, failed = session.line, len(session.failures)
    kept = dict(session.tensors), dict(session.unsized), session.exporting
    session.exporting = True
    try:
        given = {name: _argument(name, spec[name]) for name in names if name in spec}
        held = {parameter: name for name, parameter in reversed(list(parameters(module)))}
        for parameter, name in held.items():
            parameter.name, parameter.tensor = name, None
        inputs = [*leaves(list(given.values())), *[parameter.resolve() for _, parameter in parameters(module)]]
        result = call(module.attribute(method), (), given)
        unknown = operators.first_unknown(result)
        outputs = [replace(unknown, kind="failure")] if unknown else results_of(result)
        name = module.kind.fields.get("__name__", method) if method == "forward" else method
        tensors = [*[x for x in inputs if isinstance(x, Tensor)], *outputs]
        return Offer(name, line, tensors=tensors, whole=True, failures=[*session.failures], dims=session.unsized)
    finally:
        session.tensors, session.unsized, session.exporting = kept
        del session.failures[failed:]


def _argument(name: str, spec: Any) -> Any:
    if isinstance(spec, TensorType):
        return spec.placeholder(te.given_name(name, "input"))
    if spec is SPEC["Int"] or getattr(spec, "name", None) == "int":
        return current().dim(name)
    if isinstance(spec, list | tuple):
        return [_argument(f"{name}_{n}", one) for n, one in enumerate(spec)]
    raise unsupported(f"{describe(spec)} as the spec of {name}", "Describe it with nn.spec.Tensor.")


def _jit(module: Instance, spec: Any, *_args: Any, **_settings: Any) -> Unknown:
    _export(module, spec)
    return current().unknown("the compiled module")


def _no_forward(module: Instance, *_args: Any, **_keywords: Any) -> None:
    raise Failure(f"{module.kind.fields['__name__']} is called, but has no forward", "Define that method.")


def module_class(name: str = "Module", **methods: Callable[..., Any]) -> Class:
    """A new one each time, since a script may change it."""
    own: dict[str, Callable[..., Any]] = {
        "__init__": lambda module: None,
        "forward": _no_forward,
        "to": _to,
        "export_tvm": _export,
        "jit": _jit,
        **methods,
    }
    fields = {key: Method(f"nn.{name}.{key}".removesuffix(".__init__"), one, "builder") for key, one in own.items()}
    forward = Method(name, lambda module, *args, **more: call(module.attribute("forward"), args, more), "tolerant")
    return Class({**fields, "__call__": forward, "__name__": name})
