"""What the converter of one operator is given, and how it is registered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper
from onnx.defs import OpSchema

from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.model import dtype_of, to_array, type_advice, type_name
from compiler.ir.dtype import DType
from compiler.ir.sizes import whole
from compiler.ir.tensor import Tensor


class Unsupported(Exception):
    """The node is valid, but cannot be compiled. The text continues "... is not supported: "."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class TooLarge(Exception):
    """The node passes one of the importer's limits."""


@dataclass(frozen=True)
class Node:
    """A node whose attributes have passed its schema."""

    proto: NodeProto
    schema: OpSchema
    name: str  # for the tensors that it makes
    inputs: Sequence[Tensor | None]
    constants: Constants
    run: Callable[[GraphProto, Sequence[Tensor]], list[Tensor]]  # import one of its subgraphs

    @property
    def version(self) -> int:
        """The opset in which the operator last changed."""
        return self.schema.since_version

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def __getitem__(self, name: str) -> Any:
        """An attribute, else its default in the schema, else None."""
        attribute = next((a for a in self.proto.attribute if a.name == name), None)
        if attribute is None and name in self.schema.attributes:
            attribute = self.schema.attributes[name].default_value
        if attribute is None or attribute.type == AttributeProto.UNDEFINED:
            return None
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [item.decode() for item in value]
            case AttributeProto.TENSOR:
                return to_array(value)
        return value

    def input(self, name: str) -> Tensor | None:
        """The input that the schema gives this name, in any case."""
        return next((x for formal, x in zip(self.schema.inputs, self.inputs) if formal.name.lower() == name), None)

    def known(self, name: str) -> np.ndarray | None:
        """An attribute; or the input of that name, as many attributes became in later opsets. None if absent.

        Where it follows from run-time sizes, it holds Sizes.
        """
        if (tensor := self.input(name)) is None:
            return None if self[name] is None else np.asarray(self[name])
        if (value := self.constants.numbers(tensor)) is None:
            raise Unsupported(f"its input `{name}` depends on the model's data, but must be known when compiling")
        return value

    def ints(self, name: str) -> list[int]:
        """`known`, as a list that is empty if absent."""
        return [] if (value := self.known(name)) is None else list(map(whole, value.flat))

    def number(self, name: str) -> Any:
        """`known`, as one number."""
        if (value := self.known(name)) is None or value.size != 1:
            raise ValueError(f"`{name}` must be one number")
        return value.item()

    def dtype(self, name: str, default: DType | None = None) -> DType:
        """An attribute that names a type."""
        dtype = dtype_of(self[name]) if self[name] else default
        if dtype is None:
            raise Unsupported(f"it works with the type {(kind := type_name(self[name] or 0))}", type_advice(kind))
        return dtype

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values, dtype and dtype.numpy)
        if array.dtype.name not in DType.__members__.values():
            kind = "string" if array.dtype.kind in "OSU" else array.dtype.name
            raise Unsupported(f"it works with the type {kind}", type_advice(kind))
        return self.constants.share(array, self.name)


Converter = Callable[..., Tensor | Sequence[Tensor]]
Function = TypeVar("Function", bound=Converter)


@dataclass(frozen=True)
class Operator:
    convert: Converter  # takes the Node and then its inputs, None for one left out
    limits: str  # for the table of operators


OPERATORS: dict[str, Operator] = {}


def converts(*op_types: str, limits: str = "") -> Callable[[Function], Function]:
    def register(convert: Function) -> Function:
        OPERATORS.update(dict.fromkeys(op_types, Operator(convert, limits)))
        return convert

    return register
