"""A schedule that the user wrote with TVM's primitives, as plain data: what `Workload.manual` holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from compiler.ir.expr import TRUE, Expr, Var
from compiler.ir.tensor import Tensor

THREAD_TAGS = tuple(f"{level}Idx.{dim}" for level in ("block", "thread") for dim in "xyz")


def thread_index(tag: str) -> Var:
    """Stands for a GPU index in a store predicate."""
    return Var(tag, 2**31 - 1)


@dataclass(frozen=True)
class Split:
    """`whole = outer * inner's extent + inner`. `size` is the inner extent, or with `by_parts` the outer."""

    whole: Var
    outer: Var
    inner: Var
    size: int
    by_parts: bool
    line: int

    def extents(self, whole: int) -> tuple[int, int]:
        rest = -(-whole // self.size)
        return (self.size, rest) if self.by_parts else (rest, self.size)


@dataclass(frozen=True)
class Fuse:
    outer: Var
    inner: Var
    fused: Var
    line: int


Relation: TypeAlias = Split | Fuse


@dataclass(frozen=True)
class Mark:
    """How a loop runs: one of THREAD_TAGS, vthread, parallel, vectorize or unroll."""

    kind: str
    line: int


@dataclass(eq=False)
class ManualStage:
    """Computes `tensors`. Its `bodies` replace their own, since caching and rfactor rewrite them.

    A loop's variable has the extent that it would have at the root; inside another stage it is inferred again.
    """

    name: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    reduce_axes: tuple[Var, ...]
    bodies: tuple[Expr, ...]
    loops: list[Var]  # outermost first
    line: int | None
    relations: list[Relation] = field(default_factory=list)
    marks: dict[Var, Mark] = field(default_factory=dict)
    scope: str = ""  # global, shared or local; empty if it follows from where the stage is computed
    inline: bool = False
    at: "tuple[ManualStage, Var] | None" = None
    at_line: int | None = None
    predicate: Expr = TRUE


@dataclass(frozen=True, eq=False)
class ManualSchedule:
    """The stages, producers first, and the calls that made them so, each with its line."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[ManualStage, ...]
    primitives: tuple[tuple[str, int], ...]
    line: int | None  # of te.create_schedule

    def __reduce__(self) -> tuple[Any, ...]:
        # Tensors go first, in order, which keeps the recursion shallow however long the chain is.
        tensors = [tensor for stage in self.stages for tensor in stage.tensors]
        return _restore, (tensors, self.inputs, self.outputs, self.stages, self.primitives, self.line)


def _restore(_tensors: list[Tensor], *state: Any) -> ManualSchedule:
    return ManualSchedule(*state)


@dataclass(frozen=True, eq=False)
class Template:
    """An AutoTVM template. Python decides what each point does, so `frontend.instantiate` reads it again for each."""

    inputs: tuple[Tensor, ...]  # a point's own inputs stand for these
    knobs: Mapping[str, tuple[int | bool | str, ...]]
    digest: str  # of the script, without its comments and layout
    source: str
    options: str  # as JSON
    sizes: tuple[tuple[str, int], ...]  # of the named dimensions
    line: int | None


def loop_values(relations: list[Relation], values: dict[Var, Expr], extents: Mapping[Var, int]) -> dict[Var, Expr]:
    """`values` of the innermost variables, extended to all that were split or fused into them."""
    values = dict(values)
    for relation in reversed(relations):
        match relation:
            case Split(whole, outer, inner) if outer in values:
                values[whole] = values[outer] * extents[inner] + values[inner]
            case Fuse(outer, inner, fused) if fused in values:
                period = max(extents[inner], 1)
                values[outer], values[inner] = values[fused] // period, values[fused] % period
    return values
