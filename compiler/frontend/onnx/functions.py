"""Which definition a node has: a converter, or a function of the model's or of ONNX's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from compiler.frontend.onnx.contrib import MICROSOFT, contributed
from compiler.frontend.onnx.model import domain
from compiler.frontend.onnx.node import Unsupported
from compiler.frontend.onnx.operators import OPERATORS
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

OLDEST_OPSET = 7  # which brought NumPy's broadcasting
NEWEST_OPSET = 29  # the newest that the converters were written against
REASONS = {
    **dict.fromkeys(
        ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        "it draws random numbers",
    ),
}


def has_expansion(schema: OpSchema) -> bool:
    is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return is_function and schema.name not in REASONS and not schema.name.startswith("Sequence")


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> OpSchema:
    """The schema of a node that has a converter or an expansion. Raises Unsupported for any other."""
    where = domain(node.domain)
    version = min(max(opsets.get(where, 0), 0), 2**31 - 1)
    if not onnx.defs.has(node.op_type, version, where):
        if own := contributed(node):
            return own.schema
        if where == f"{MICROSOFT}.nchwc":
            raise Unsupported("ONNX Runtime laid it out for one CPU; optimise the model at the extended level instead")
        if where == MICROSOFT:
            raise Unsupported(f"Tuneyard has no kernel for this operator of {MICROSOFT}")
        if where:
            raise Unsupported(f"it belongs to the domain {where}, not to standard ONNX")
        raise Unsupported(f"ONNX's opset {version} has no such operator")
    schema = onnx.defs.get_schema(node.op_type, version, where)
    if not has_expansion(schema) and (where or node.op_type not in OPERATORS):
        raise Unsupported(REASONS.get(node.op_type, "Tuneyard has no kernel for it"))
    if where:
        return schema
    if version < OLDEST_OPSET and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > version:
        raise Unsupported(f"opset {version} is too old; raise it to 9 or later with onnx.version_converter")
    if schema.since_version > NEWEST_OPSET or version > onnx.defs.onnx_opset_version():
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        raise Unsupported(f"opset {version} is too new; export the model with opset {newest} or earlier")
    return schema


def check(node: NodeProto, schema: OpSchema, opsets: Mapping[str, int]) -> None:
    """Raises ValueError unless the node's attributes and its numbers of inputs and outputs fit its schema."""
    if any(attribute.HasField("g") for attribute in node.attribute):
        return  # ONNX's checker would want the enclosing scopes too
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {domain(node.domain): opsets[domain(node.domain)]}
    plain = NodeProto()
    plain.CopyFrom(node)
    plain.domain = domain(node.domain)
    try:
        onnx.checker.check_node(plain, context)
    except onnx.checker.ValidationError as error:
        if not schema.deprecated:  # Upsample and Scatter are still met, and the checker refuses them outright
            raise ValueError(str(error).strip().splitlines()[0].rstrip(".")) from None


def check_nibbles(schema: OpSchema, inputs: Sequence[Tensor | None]) -> None:
    """Raises ValueError for a 4-bit input that the schema does not allow, since no kernel computes in such a type."""
    for position, x in enumerate(inputs):
        if x is not None and x.dtype.is_nibble:
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            if f"tensor({x.dtype})" not in formal.types:
                raise ValueError(f"its input `{formal.name}` cannot be of the type {x.dtype}")


def expansion(node: NodeProto, schema: OpSchema, opset: int, inputs: Sequence[Tensor | None]) -> FunctionProto:
    """ONNX's definition of a node in terms of other operators, with the schema's defaults."""
    native: Any = schema  # its stubs lack these members
    fixed = [version for version in native.function_opset_versions if version <= opset]
    typed = [version for version in native.context_dependent_function_opset_versions if version <= opset]
    # Some bodies use operators that are newer than the function; each body names its own opsets.
    if not fixed and not typed:
        fixed, typed = native.function_opset_versions[:1], native.context_dependent_function_opset_versions[:1]
    if fixed:
        encoded = native.get_function_with_opset_version(max(fixed))
    else:
        types = [_type(tensor).SerializeToString() for tensor in inputs]
        encoded = native.get_context_dependent_function_with_opset_version(max(typed), node.SerializeToString(), types)
    function = FunctionProto.FromString(encoded)
    if not function.node:
        raise Unsupported("ONNX defines no expansion for these inputs and attributes")
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function


def _type(tensor: Tensor | None) -> TypeProto:
    if tensor is None:
        return TypeProto()
    shape = [None if isinstance(extent, Size) else extent for extent in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), shape)


def bound(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function's body, with the caller's attributes in place of the references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    result = NodeProto()
    result.CopyFrom(node)
    result.ClearField("attribute")
    for attribute in node.attribute:
        if (given := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
            result.attribute.append(given)
            result.attribute[-1].name = attribute.name
    return result
