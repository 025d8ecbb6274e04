"""What reading an upload gives."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from compiler.findings import Finding, errors
from compiler.ir.tensor import Tensor, Workload


@dataclass(frozen=True)
class Signature:
    """An input or output. A size that is not fixed yet is its dimension's name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None  # None: even the rank is unknown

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
class Reading:
    """Every question comes with an error finding that says the same, for the command line."""

    format: str  # definition, relay, autotvm, onnx, tensorflow, tvm-log or unknown
    workloads: tuple[Workload, ...] = ()  # one for each combination of --dim sizes; none after an error
    findings: tuple[Finding, ...] = ()
    choices: tuple[Choice, ...] = ()
    questions: tuple[Question, ...] = ()
    inputs: tuple[Signature, ...] = ()
    outputs: tuple[Signature, ...] = ()
    operators: Mapping[str, int] = field(default_factory=dict)
    suggested: Mapping[str, Any] = field(default_factory=dict)  # target and trials, each if the script names it

    @property
    def ready(self) -> bool:
        return bool(self.workloads) and not errors(self.findings)

    def to_json(self) -> dict[str, Any]:
        """Everything but the workloads."""
        lists = ("findings", "choices", "questions", "inputs", "outputs")
        return {
            "format": self.format,
            "ready": self.ready,
            **{name: [asdict(item, dict_factory=_with_lists) for item in getattr(self, name)] for name in lists},
            "operators": dict(self.operators),
            "suggested": dict(self.suggested),
        }


def _with_lists(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in pairs}
