"""A model's nodes as people see them: in the rows of a report, and in the drawing of its graph."""

from collections.abc import Mapping, Sequence
from math import prod

from onnx import NodeProto

from compiler.frontend.onnx.model import Model, uses
from compiler.frontend.reading import ModelNode, ModelWeight
from compiler.ir.dtype import DType
from compiler.ir.expr import Read
from compiler.ir.sizes import most
from compiler.ir.tensor import Tensor, topological

OPERATOR_LENGTH = 60
WINDOW_RANK = 3
LEAST_WEIGHT = 9  # elements; anything smaller is a scalar, a shape or a list of axes
MOST_WEIGHTS = 16  # of one node


def outline(model: Model, values: Mapping[str, Tensor], sized: bool = True) -> tuple[ModelNode, ...]:
    """`values` has the tensors that could be imported. Unless `sized`, their shapes are guesses, and are left out."""
    varying: set[Tensor] = set()
    for tensor in topological(list(values.values())):
        if (tensor.body is None and tensor.data is None and not tensor.sizes) or not varying.isdisjoint(
            tensor.producers
        ):
            varying.add(tensor)
    constants, nodes = set(model.weights), []
    # By tensor, the model's weights that a constant is made from.
    sources = {
        name: (ModelWeight(name, array.dtype.name, array.shape),)
        for name, array in model.weights.items()
        if array.size >= LEAST_WEIGHT
    }
    for node in model.graph.node:
        inputs = tuple(dict.fromkeys(name for name in uses(node) if name not in constants))
        outputs = tuple(filter(None, node.output))
        results = [values[name] for name in outputs if name in values]
        constant = varying.isdisjoint(results) if results else not inputs
        read = dict.fromkeys(weight for name in uses(node) for weight in sources.get(name, ()))
        weights = tuple(sorted(read, key=lambda weight: -prod(weight.shape))[:MOST_WEIGHTS])
        if constant:
            constants.update(outputs)
            sources |= dict.fromkeys(outputs, weights)
        nodes.append(
            ModelNode(
                name=node.name,
                operator=node.op_type,
                label=_label(node, model),
                inputs=inputs,
                outputs=outputs,
                shape=tuple(map(most, results[0].shape)) if results and sized else None,
                constant=constant,
                view=bool(results) and all(_is_view(result, node) for result in results),
                dtype=results[0].dtype.value if results else "",
                weights=weights,
                converts=not constant and _converts([values.get(name) for name in inputs], results),
            )
        )
    return tuple(nodes)


def _is_view(result: Tensor, node: NodeProto) -> bool:
    """Whether it only rearranges one of its inputs, or hands it on."""
    if result.origin.node != node.name:
        return True
    return isinstance(result.body, Read) and len(result.producers) == 1 and result.body.tensor.origin != result.origin


def _converts(inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> bool:
    """Whether it turns one tensor of floats into narrow integers of the same shape, or back."""
    if len(inputs) != 1 or len(results) != 1 or inputs[0] is None:
        return False
    before, after = inputs[0], results[0]

    def quantises(wide: DType, narrow: DType) -> bool:
        return wide.is_float and narrow.is_narrow_integer

    same_shape = [*map(most, before.shape)] == [*map(most, after.shape)]
    return same_shape and (quantises(before.dtype, after.dtype) or quantises(after.dtype, before.dtype))


def _label(node: NodeProto, model: Model) -> str:
    """The operator, with the window and the stride of one that slides."""
    given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    window = given.get("kernel_shape", [])
    if not window and given.keys() & {"strides", "pads", "dilations", "group", "auto_pad"}:
        filters = (model.weights[name].shape for name in node.input[1:] if name in model.weights)
        window = next((list(shape[2:]) for shape in filters if len(shape) > 2), [])
    label = node.op_type[:OPERATOR_LENGTH]
    if not 0 < len(window) <= WINDOW_RANK:
        return label
    stride = max(given.get("strides", []), default=1)
    return f"{label} {'x'.join(map(str, window))}" + (f"/{stride}" if stride > 1 else "")
