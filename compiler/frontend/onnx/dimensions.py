"""Fixing the shapes of a model's inputs from --shape and --dim, and asking for what is still open."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import ValueInfoProto

from compiler.findings import Code, Finding, finding
from compiler.frontend.onnx.cut import suggest
from compiler.frontend.onnx.model import Model, dtype_of, type_name
from compiler.frontend.reading import Question, Signature
from compiler.ir.dtype import DType
from compiler.ir.tensor import Tensor, placeholder
from compiler.options import MAX_EXTENT, MAX_RANK, Options

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Interface:
    """A cut model's inputs. Every dimension that the model leaves open has a name."""

    inputs: tuple[Signature, ...]
    sizes: dict[str, tuple[int, ...]]
    questions: tuple[Question, ...]
    findings: tuple[Finding, ...]

    def variants(self) -> list[Sizes]:
        return [dict(zip(self.sizes, choice)) for choice in itertools.product(*self.sizes.values())]

    def placeholders(self, sizes: Sizes) -> list[Tensor]:
        """The inputs that have a type of ours and a shape, given these sizes."""
        fixed = [resolved(x, sizes) for x in self.inputs if x.dtype in DType.__members__.values()]
        shapes = [(x, [extent for extent in x.shape if isinstance(extent, int)]) for x in fixed if x.shape is not None]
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
    findings = _unknown_names([*inputs, *(_named(declared(value)) for value in whole.graph.input)], options)
    for position, signature in enumerate(inputs):
        if (given := options.shapes.get(signature.name)) is not None:
            findings += _take_sizes(signature, given, sizes)
            if signature.shape is None:
                inputs[position] = replace(signature, shape=given)
    questions: dict[tuple[str, str], Question] = {}
    for signature in inputs:
        if problem := _unusable(signature):
            findings.append(problem)
        elif signature.shape is None:
            questions["shape", signature.name] = Question("shape", signature.name, f"{signature.dtype}, of any rank")
        for name in _dimensions([signature]):
            if name not in sizes:
                questions.setdefault(("dim", name), Question("dim", name, describe(signature)))
    findings += map(_asking, questions.values())
    used = {name: sizes[name] for name in _dimensions(inputs) if name in sizes}
    return Interface(tuple(inputs), used, tuple(questions.values()), tuple(findings))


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
    kinds = (
        ("--shape", "input", options.shapes, list(dict.fromkeys(x.name for x in inputs))),
        ("--dim", "open dimension", options.dims, _dimensions(inputs)),
    )
    return [
        finding(
            Code.UNBOUND_DIMENSION, f"{flag} names {name!r}, but the model has no such {what}.", suggest(name, names)
        )
        for flag, what, given, names in kinds
        for name in given
        if name not in names
    ]


def _take_sizes(signature: Signature, given: tuple[int, ...], sizes: dict[str, tuple[int, ...]]) -> list[Finding]:
    """Fix the input's named dimensions, which other inputs may share, from its --shape."""
    if signature.shape is None:
        return []
    subject = f"--shape gives {signature.name!r} the shape {list(given)}"
    fixed = [(extent, size) for extent, size in zip(signature.shape, given) if isinstance(extent, int)]
    if len(given) != len(signature.shape) or any(extent != size for extent, size in fixed):
        hint = "Only open dimensions can be set; export the model with the others dynamic."
        return [finding(Code.UNBOUND_DIMENSION, f"{subject}, but the model declares {describe(signature)}.", hint)]
    return [
        finding(
            Code.UNBOUND_DIMENSION,
            f"{subject}, but its dimension {name!r} is already {','.join(map(str, sizes[name]))}.",
            "Give each dimension one value, or set a list of sizes with --dim alone.",
        )
        for name, size in zip(signature.shape, given)
        if isinstance(name, str) and sizes.setdefault(name, (size,)) != (size,)
    ]


def _unusable(signature: Signature) -> Finding | None:
    if signature.dtype not in DType.__members__.values():
        hint = "Export it as a tensor of float16, float32, float64, bool or integers, or cut past it with --inputs."
        return finding(Code.UNSUPPORTED, f"The input {signature.name!r} is of the type {signature.dtype}.", hint)
    shape = signature.shape or ()
    if len(shape) > MAX_RANK or any(isinstance(extent, int) and extent > MAX_EXTENT for extent in shape):
        message = f"The input {signature.name!r} passes the limits of {MAX_RANK} dimensions, each up to {MAX_EXTENT:,}."
        return finding(Code.LIMIT, message, "Export the model with a smaller input.")
    return None


def _asking(question: Question) -> Finding:
    if question.option == "shape":
        hint = f"Give it, for example --shape {shlex.quote(question.name + '=1x3x224x224')}."
        return finding(Code.UNBOUND_DIMENSION, f"The model declares no shape for the input {question.name!r}.", hint)
    one, several = (shlex.quote(f"{question.name}={sizes}") for sizes in ("1", "1,8"))
    message = f"The dimension {question.name!r} of {question.detail} has no size."
    return finding(
        Code.UNBOUND_DIMENSION, message, f"Give it with --dim {one}, or several at once with --dim {several}."
    )
