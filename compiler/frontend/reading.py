"""What reading an upload gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from compiler.findings import Check, Finding, errors
from compiler.ir.tensor import Tensor, Workload
from compiler.records import UNSTORED, Opaque, Record


@dataclass(frozen=True)
class Signature:
    """An input or output. A size that is not fixed yet is its dimension's name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None  # None: even the rank is unknown
    state: bool = False  # the context keeps it, so a run neither takes nor gives it

    @classmethod
    def of(cls, tensor: Tensor, name: str | None = None) -> "Signature":
        return cls(tensor.name if name is None else name, tensor.dtype.value, tensor.shape)


@dataclass(frozen=True)
class Choice:
    """One of a file's workloads. `name` is what --function takes."""

    name: str
    line: int | None = None
    detail: str = ""  # for people: "matmul(N, M, dtype='float32')"


@dataclass(frozen=True)
class Question:
    """Something that must be given before the upload can be compiled. `option` is the option that answers it."""

    option: Literal["dim", "shape", "args", "function"]
    name: str  # of the dimension, the input or the function; empty when a function is to be chosen
    detail: str = ""  # for people: the input that has the dimension, or the function's parameters


@dataclass(frozen=True)
class ModelWeight:
    """One of a model's weights, as its file holds it."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelNode(Record):
    """One node of a model, at its first combination of sizes."""

    name: str
    operator: str
    label: str  # "Conv 3x3"
    inputs: tuple[str, ...]  # the tensors that it reads, but for weights and the results of constant nodes
    outputs: tuple[str, ...]
    shape: tuple[int, ...] | None = None  # of its first output; None if a size is open or the node was not imported
    constant: bool = False  # it follows from weights and shapes alone
    view: bool = False  # it only rearranges a tensor
    dtype: str = ""  # of its first output, if the node was imported
    weights: tuple[ModelWeight, ...] = ()  # that it reads, itself or through constant nodes; the largest first
    converts: bool = False  # it only quantises or dequantises a tensor

    @property
    def quantises(self) -> bool:
        return self.converts and "int" in self.dtype


@dataclass(frozen=True)
class Diagnosis(Record):
    """One of the file's own schedules, lowered as written and verified. Its findings have their true severities."""

    name: str  # the choice that picks it, if the file has several
    target: str  # the name of the target that it was verified for; empty if it could not be read
    line: int
    findings: tuple[Finding, ...]
    option: str = ""  # that target, as the option takes it
    sizes: Mapping[str, int] = field(default_factory=dict)  # assumed for the dimensions that have none
    ir: tuple[tuple[str, int | None], ...] = ()  # the start of its loop IR, with each line's place in the file
    ir_lines: int = 0  # of all of it
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Reading(Record):
    """Every question comes with an error finding that says the same, for the command line."""

    format: str  # definition, relay, autotvm, post, compute-dag, onnx, tensorflow, tvm-log or unknown
    # One for each combination of --dim sizes; none after an error. They hold the weights, and are never stored.
    workloads: Annotated[tuple[Workload, ...], Opaque] = field(default=(), metadata=UNSTORED)
    findings: tuple[Finding, ...] = ()
    choices: tuple[Choice, ...] = ()
    questions: tuple[Question, ...] = ()
    inputs: tuple[Signature, ...] = ()
    outputs: tuple[Signature, ...] = ()
    operators: Mapping[str, int] = field(default_factory=dict)
    suggested: Mapping[str, str | int] = field(default_factory=dict)  # target and trials, each if the script names it
    schedule_line: int | None = None  # where the file's own schedule starts, if it has one
    listing: str | None = None  # of a notebook, or a script with its modules: the text in which lines count
    diagnoses: tuple[Diagnosis, ...] = ()  # from `pipeline.read`, which also sums them up in `findings`
    # A model's, producers first. There may be thousands, so whoever wants to keep them stores them apart.
    nodes: tuple[ModelNode, ...] = field(default=(), metadata=UNSTORED)

    @property
    def ready(self) -> bool:
        """Whether no error and no question stands in the way of a run."""
        return not errors(self.findings)
