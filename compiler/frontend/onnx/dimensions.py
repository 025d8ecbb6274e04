"""Fixing the shapes of a model's inputs from --shape and --dim, and asking for what is still open."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import ValueInfoProto

from compiler.findings import Action, Code, Finding, Fix, finding
from compiler.frontend import fixes, ladder
from compiler.frontend.ladder import Rung
from compiler.frontend.onnx.cut import nearest, suggest
from compiler.frontend.onnx.model import Model, dtype_of, type_name, uses
from compiler.frontend.reading import Question, Signature
from compiler.ir import formula
from compiler.ir.dtype import DType
from compiler.ir.formula import Formula
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor, placeholder
from compiler.options import MAX_EXTENT, MAX_RANK, Options

Sizes = Mapping[str, int]
PORT_TYPES = frozenset(dtype.value for dtype in DType if not dtype.is_nibble)


@dataclass(frozen=True)
class Interface:
    """A cut model's inputs. Every dimension that the model leaves open has a name."""

    inputs: tuple[Signature, ...]
    sizes: dict[str, tuple[int, ...]]
    questions: tuple[Question, ...]
    findings: tuple[Finding, ...]
    ranges: dict[str, tuple[int, int]]
    formulas: dict[str, Formula]  # each in names that come before it
    target: str

    def variants(self) -> list[Sizes]:
        return [dict(zip(self.sizes, choice)) for choice in itertools.product(*self.sizes.values())]

    def rungs(self) -> list[Rung]:
        return ladder.rungs(self.variants(), self.ranges, self.formulas, self.target)

    def guess(self) -> Sizes:
        """Sizes for every dimension, with 1 for those that are still open."""
        fixed = {question.name: 1 for question in self.questions} | dict(self.variants()[0])
        return Rung(fixed | {name: high for name, (_, high) in self.ranges.items()}, {}, self.formulas).sizes

    def placeholders(self, sizes: Sizes) -> list[Tensor]:
        """The inputs that have a type of ours and a shape, given these sizes."""
        fixed = [resolved(x, sizes) for x in self.inputs if x.dtype in PORT_TYPES]
        shapes = [
            (x, [extent for extent in x.shape if isinstance(extent, int | Size)]) for x in fixed if x.shape is not None
        ]
        return [placeholder(shape, DType(x.dtype), x.name) for x, shape in shapes if tuple(shape) == x.shape]


def declared(value: ValueInfoProto) -> Signature:
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        return Signature(value.name, (kind or "unknown").removesuffix("_type"), None)
    tensor = value.type.tensor_type
    dtype = dtype_of(tensor.elem_type)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param).strip() or None
        for dim in tensor.shape.dim
    )
    name = dtype.value if dtype else type_name(tensor.elem_type)
    return Signature(value.name, name, shape if tensor.HasField("shape") else None)


def resolved(signature: Signature, sizes: Sizes) -> Signature:
    if signature.shape is None:
        return signature
    return replace(signature, shape=tuple(sizes.get(e, e) if isinstance(e, str) else e for e in signature.shape))


def interface(whole: Model, model: Model, options: Options) -> Interface:
    """`model` is the cut of `whole`; options may also name what the cut left out."""
    inputs = [_named(declared(value)) for value in model.graph.input]
    sizes = dict(options.dims)
    misfits = _unknown_names([*inputs, *(_named(declared(value)) for value in whole.graph.input)], options)
    for position, signature in enumerate(inputs):
        if (given := options.shapes.get(signature.name)) is not None:
            misfits += _take_sizes(signature, given, sizes)
            if signature.shape is None:
                inputs[position] = replace(signature, shape=given)
    formulas, faults = ladder.derived(_dimensions(inputs), sizes.keys() | options.ranges.keys(), options.formulas)
    misfits += faults
    findings = []
    questions: dict[tuple[str, str], Question] = {}
    for signature in inputs:
        if problem := _unusable(signature, model):
            findings.append(problem)
        elif signature.shape is None:
            questions["shape", signature.name] = Question("shape", signature.name, f"{signature.dtype}, of any rank")
        for name in ladder.sources(_dimensions([signature]), formulas):
            if name not in sizes and name not in options.ranges:
                questions.setdefault(("dim", name), Question("dim", name, describe(signature)))
    # While a dimension is open, an answer that does not fit leaves it to be asked for again.
    misfits = [replace(found, code=Code.UNBOUND_DIMENSION) for found in misfits] if questions else misfits
    findings = [*misfits, *findings, *map(_asking, questions.values())]
    free = ladder.sources(_dimensions(inputs), formulas)
    used = {name: sizes[name] for name in free if name in sizes}
    ranges = {name: options.ranges[name] for name in free if name in options.ranges and name not in sizes}
    return Interface(tuple(inputs), used, tuple(questions.values()), tuple(findings), ranges, formulas, options.target)


def describe(signature: Signature) -> str:
    return f"{signature.name}: {signature.dtype}[{', '.join(map(str, signature.shape or ()))}]"


def _named(signature: Signature) -> Signature:
    if signature.shape is None:
        return signature
    names = (f"{signature.name}_dim{axis}" if e in (None, "?") else e for axis, e in enumerate(signature.shape))
    return replace(signature, shape=tuple(names))


def _dimensions(inputs: Sequence[Signature]) -> list[str]:
    return list(dict.fromkeys(extent for x in inputs for extent in x.shape or () if isinstance(extent, str)))


def _unknown_names(inputs: Sequence[Signature], options: Options) -> list[Finding]:
    dims = [*options.dims, *options.ranges, *options.formulas]
    in_formulas = [name for text in options.formulas.values() for name in formula.names(formula.parse(text))]
    kinds = (
        ("shape", "input", options.shapes, list(dict.fromkeys(x.name for x in inputs)), fixes.CLEAR_SHAPES),
        ("size", "open dimension", dims, [*_dimensions(inputs), *in_formulas], fixes.CLEAR_DIMS),
    )
    return [
        finding(
            Code.INVALID,
            f"A {value} is given for {name!r}, but the model has no such {what}.",
            suggest(nearest(name, names)),
            fix=fix,
        )
        for value, what, given, names, fix in kinds
        for name in given
        if name not in names
    ]


def _take_sizes(signature: Signature, given: tuple[int, ...], sizes: dict[str, tuple[int, ...]]) -> list[Finding]:
    """Fix the input's named dimensions, which other inputs may share, from the shape given for it."""
    if signature.shape is None:
        return []
    subject = f"{signature.name!r} is given the shape {list(given)}"
    fixed = [(extent, size) for extent, size in zip(signature.shape, given) if isinstance(extent, int)]
    if len(given) != len(signature.shape) or any(extent != size for extent, size in fixed):
        hint = "Only open dimensions can be set; export the model with the others dynamic."
        example = "x".join(str(extent) if isinstance(extent, int) else "1" for extent in signature.shape)
        message = f"{subject}, but the model declares {describe(signature)}."
        return [finding(Code.INVALID, message, hint, fix=fixes.set_shape(signature.name, example))]
    return [
        finding(
            Code.INVALID,
            f"{subject}, but its dimension {name!r} is already {','.join(map(str, sizes[name]))}.",
            "Give each dimension one value. For a list of sizes, set the dimension and leave the shape out.",
            fix=fixes.CLEAR_SHAPES,
        )
        for name, size in zip(signature.shape, given)
        if isinstance(name, str) and sizes.setdefault(name, (size,)) != (size,)
    ]


def _unusable(signature: Signature, model: Model) -> Finding | None:
    if signature.dtype not in PORT_TYPES:
        kinds = "float16, bfloat16, float32, float64, bool or integers of 8 bits or more"
        hint = f"Export it as a tensor of {kinds}, or start the model after it."
        past = [name for node in model.graph.node if signature.name in uses(node) for name in node.output if name]
        fix = Fix("Start the model after it", {"inputs": ",".join(past)}, Action.ASK) if past else None
        message = f"The input {signature.name!r} is of the type {signature.dtype}."
        return finding(Code.UNSUPPORTED, message, hint, fix=fix)
    shape = signature.shape or ()
    if len(shape) > MAX_RANK or any(isinstance(extent, int) and extent > MAX_EXTENT for extent in shape):
        message = f"The input {signature.name!r} passes the limits of {MAX_RANK} dimensions, each up to {MAX_EXTENT:,}."
        return finding(Code.LIMIT, message, "Export the model with a smaller input.")
    return None


def _asking(question: Question) -> Finding:
    if question.option == "shape":
        message, advice = f"The model declares no shape for the input {question.name!r}.", "Give its shape."
        fix = fixes.set_shape(question.name, "1x3x224x224")
    else:
        message = f"The dimension {question.name!r} of {question.detail} has no size."
        advice, fix = "Give it one size, several as in 1,8, or a range as in 1..512.", fixes.set_dim(question.name)
    return finding(Code.UNBOUND_DIMENSION, message, advice, fix=fix)
