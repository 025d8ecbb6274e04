"""What a workload's inputs and outputs mean where their sizes are known only at run time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from compiler.ir.formula import Formula


class Role(StrEnum):
    """The caller sees only arrays, and they come first among the inputs and among the outputs."""

    ARRAY = "array"  # dense and row-major at its true size, from the start of a buffer that has room for its capacity
    STATE = "state"  # the context's own, row-major with the strides of its capacity
    SIZES = "sizes"  # the last input: an int32 for each of `Sizing.ranges`, in order, which the runtime fills
    COUNT = "count"  # an output of one int32: a size that depends on the data. Formulas call it by the port's name.


@dataclass(frozen=True)
class Form:
    """One input or output."""

    capacity: tuple[int, ...]  # the largest shape. That of state is the same in every workload of an artifact.
    extents: tuple[Formula, ...]  # the true shape
    role: Role = Role.ARRAY
    becomes: str = ""  # of a state's output: the name of the input that it is in the next run
    in_place: bool = False  # it shares that input's memory, and only what is new is written, which may be nothing


@dataclass(frozen=True)
class Sizing:
    """One rung of a ladder: the sizes that a workload serves. A run takes the first rung that holds its sizes.

    Each range's name is the whole of some input's extent.
    """

    ranges: Mapping[str, tuple[int, int]]  # the least and the most, with the same names in every rung
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    equal: tuple[tuple[Formula, Formula], ...] = ()  # the model's operators fit together only if these pairs agree
    flags: Mapping[str, bool] = field(default_factory=dict)  # inputs of one bool, and the value that this rung is for
