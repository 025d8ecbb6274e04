"""ONNX Runtime's own operators. The onnx package has no schemas for them, so each converter declares its own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, helper
from onnx.defs import OpSchema

from compiler.frontend.onnx.model import domain
from compiler.frontend.onnx.node import Converter, Function, Node, Unsupported
from compiler.ir.tensor import Tensor

MICROSOFT = "com.microsoft"
_KINDS = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[float]: OpSchema.AttrType.FLOATS,
    list[str]: OpSchema.AttrType.STRINGS,
}


@dataclass(frozen=True)
class Contributed:
    schema: OpSchema  # of the attributes; the inputs are the converter's parameters
    converter: Converter
    limits: str  # for the table of operators

    def convert(self, node: Node, *inputs: Tensor | None) -> Tensor | Sequence[Tensor]:
        """These operators gain inputs and attributes with no new version, so one that we do not know is refused."""
        for attribute in node.proto.attribute:
            if attribute.name not in self.schema.attributes:
                raise Unsupported(f"it has the attribute `{attribute.name}`")
            kind: Any = self.schema.attributes[attribute.name].type  # its stubs lack these members
            if attribute.type != kind.value:
                raise ValueError(f"its attribute `{attribute.name}` must be of the type {kind.name}")
        parameters = list(inspect.signature(self.converter).parameters.values())[1:]
        if parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            parameters += [parameters.pop()] * (len(inputs) - len(parameters))
        if any(inputs[len(parameters) :]):
            raise Unsupported(f"only its first {len(parameters)} inputs can be used")
        given = [*inputs, *[None] * len(parameters)][: len(parameters)]
        for parameter, x in zip(parameters, given):
            if x is None and parameter.annotation is Tensor:
                raise ValueError(f"its input `{parameter.name}` is missing")
        return self.converter(node, *given)


CONTRIBUTED: dict[tuple[str, str], Contributed] = {}


def contributes(
    *op_types: str, attributes: Mapping[str, Any] | None = None, limits: str = "", domain: str = MICROSOFT
) -> Callable[[Function], Function]:
    """`attributes` gives each one's default, or its type if it has none. An optional input is `Tensor | None`."""
    declared = [
        OpSchema.Attribute(name, _KINDS[value], required=False)
        if value in _KINDS
        else OpSchema.Attribute(name, helper.make_attribute(name, value))
        for name, value in (attributes or {}).items()
    ]

    def register(convert: Function) -> Function:
        for op_type in op_types:
            schema = OpSchema(op_type, domain, 1, attributes=declared)
            CONTRIBUTED[domain, op_type] = Contributed(schema, convert, limits)
        return convert

    return register


def contributed(node: NodeProto, schema: OpSchema | None = None) -> Contributed | None:
    """With `schema`, only if that is the one declared here: ONNX has since taken some of these names."""
    found = CONTRIBUTED.get((domain(node.domain), node.op_type))
    return found if found and (schema is None or schema is found.schema) else None
