"""Random inputs, and how far an answer may lie from the reference's."""

import math
from dataclasses import dataclass

import numpy as np

from compiler.ir.arrays import is_float, kind
from compiler.ir.chain import Chain
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.ir.expr import Expr, Op
from compiler.ir.index import volume
from compiler.ir.rewrite import nodes
from compiler.ir.unfused import Computation, parts_of
from compiler.report import OutputError
from compiler.targets import Target

BLOCK = 1_048_573  # larger inputs repeat this many random values; a prime, so that no stride lines up with it
NARROW_TOLERANCES = {FLOAT16: 1e-2, BFLOAT16: 5e-2}  # of a whole workload that rounds to it; TF32's is float16's
OUTLIERS = 0.005  # a step function of a rounded value lands on the other side now and then
TIE_STEPS, FEW_TIES = 2, 2  # how far a tie moves a quantised result, and how many any sample may hold
STEPS = ("floor", "ceil", "round", "trunc", "mod", "fmod", "sign")


@dataclass(frozen=True)
class Tolerance:
    relative: float  # to the largest finite magnitude expected
    outliers: float = 0.0  # the share of elements that may lie outside it
    steps: int | None = None  # how far those may lie, if the output is quantised


@dataclass(frozen=True)
class Rule:
    """How the outputs of a whole workload are judged."""

    tolerance: float
    outliers: float = 0.0  # the share of elements that is left out, the worst first
    in_norm: bool = False  # the error is the norm of the difference, not its largest element
    narrow: DType | None = None  # the coarsest float that the workload rounds to
    spreads: bool = False  # the model itself rounds so coarsely that two right answers may drift far apart

    def judge(self, name: str, got: np.ndarray, expected: np.ndarray) -> OutputError:
        """The error of an integer output is the share of its elements that differ."""
        got, expected = got.reshape(-1), expected.reshape(-1)
        distance = deviations(got, expected) if got.size == expected.size else np.array([math.inf])
        spared = int(self.outliers * distance.size)
        if not distance.any():
            error = 0.0
        elif self.in_norm and np.isfinite(distance).all():
            finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
            error = float(np.linalg.norm(distance) * (finite.max() or 1) / (np.linalg.norm(finite) or 1))
        elif not is_float(expected):
            error = max(int(np.count_nonzero(distance)) - spared, 0) / distance.size
        else:
            error = float(np.partition(distance, -1 - spared)[-1 - spared] if spared else distance.max())
        shown = error if math.isfinite(error) else None
        return OutputError(name, shown, self.tolerance, error <= self.tolerance)


def random_array(dtype: np.dtype, size: int, rng: np.random.Generator, positive: bool = False) -> np.ndarray:
    """Flat. `positive` keeps floats between 0.25 and 1, where logarithms, roots and inverse sines are defined."""
    count = min(size, BLOCK)
    values: np.ndarray
    if kind(dtype) == "f":
        values = rng.uniform(0.25, 1, count) if positive else rng.standard_normal(count)
    elif dtype.kind == "b":
        values = rng.integers(0, 2, count)
    else:
        # Bytes are quantised values. Wider integers are mostly indices or divisors.
        values = rng.integers(*((0, 256) if dtype.itemsize == 1 else (1, 64)), count)
    block = values.astype(dtype)
    return block if count == size else np.resize(block, size)


def _nodes(kernel: Computation) -> list[Expr]:
    return list(nodes(*[expression for part in parts_of(kernel) for expression in part.expressions]))


def has_steps(kernel: Computation) -> bool:
    """Whether it applies a step function, such as quantising or argmax, to floats."""
    return any(
        isinstance(node, Op)
        and any(arg.dtype.is_float for arg in node.args)
        and (node.op in STEPS or not node.dtype.is_float)
        for node in _nodes(kernel)
    )


def quantises(kernel: Computation) -> bool:
    """Whether it rounds floats, and makes integers of one or two bytes."""
    operations = [node for node in _nodes(kernel) if isinstance(node, Op)]
    narrows = any(node.op == "cast" and node.dtype.is_integer and node.dtype.bytes <= 2 for node in operations)
    return narrows and any(node.op == "round" for node in operations)


def narrow_roundings(kernel: Computation) -> set[DType]:
    """The narrow floats that it rounds to. Loading one rounds nothing."""
    casts = {node.dtype for node in _nodes(kernel) if isinstance(node, Op) and node.op == "cast"}
    return {dtype for dtype in casts if dtype.is_narrow_float}


def kernel_tolerance(kernel: Computation, target: Target, dtype: np.dtype) -> Tolerance:
    """For one of a kernel's outputs: rounding may differ, as the order of a sum does."""
    every, outliers = _nodes(kernel), OUTLIERS * has_steps(kernel)
    types = {node.dtype.bytes for node in every if node.dtype.is_float}
    is_narrow = FLOAT16.bytes in types or target.precision in ("tf32", "fp16", "bf16")
    if kind(dtype) != "f":
        if kind(dtype) == "b" or dtype.itemsize > 2 or not quantises(kernel):
            return Tolerance(0.0, outliers)
        # What is rounded on the way moves many more values across a tie.
        is_rough = bool(narrow_roundings(kernel)) or target.precision == "tf32"
        return Tolerance(0.0, 0.25 if is_rough else outliers, TIE_STEPS * (256 if dtype.itemsize > 1 else 1))
    sums = [volume(reduction.axes) for part in parts_of(kernel) for reduction in part.reductions]
    terms = max(sums, default=1)
    relative = 1e-10 if types | {dtype.itemsize} == {8} else max(1e-4, 4e-7 * math.sqrt(terms))
    if BFLOAT16 in narrow_roundings(kernel):
        relative = max(relative, 1e-1 if isinstance(kernel, Chain) else 1.6e-2)
    elif is_narrow:
        relative = max(relative, 2e-2 if isinstance(kernel, Chain) else 4e-3)  # fused links round less often
    # Among a few sums, even the largest can be small by cancellation.
    few = sums and max(buffer.size for buffer in kernel.outputs) < 8
    return Tolerance(relative * (10 if few else 1), outliers)


def deviations(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each element's distance over the largest finite magnitude expected. Infinite where only one side is finite."""
    same = (got == expected) | ((got != got) & (expected != expected))
    with np.errstate(all="ignore"):
        wanted = expected.astype(np.float64)
        scale = np.abs(wanted).max(initial=0.0, where=np.isfinite(wanted)) or 1.0
        # Integers too large for float64 can differ and still subtract to zero.
        distance = np.maximum(np.abs(got.astype(np.float64) - wanted) / scale, 1e-300)
    return np.where(same, 0.0, np.nan_to_num(distance, nan=math.inf, posinf=math.inf))


def mismatch(positions: np.ndarray, got: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> str | None:
    """What is wrong with the sampled elements `got`, if anything. The first line stands alone."""
    distance = deviations(got, expected)
    outside = np.flatnonzero(distance > tolerance.relative)
    if tolerance.steps is None:
        if len(outside) <= tolerance.outliers * len(distance):
            return None
    elif np.abs(got[outside].astype(np.int32) - expected[outside]).max(initial=0) <= tolerance.steps:
        drawn, differing = len(np.unique(positions)), len(np.unique(positions[outside]))  # the edges come up often
        if differing <= max(tolerance.outliers * drawn, min(FEW_TIES, drawn // 8)):
            return None
    lines = [f"{len(outside)} of {len(distance)} sampled elements are wrong, by up to {distance.max():.3g} relative"]
    lines += [f"element {positions[i]} is {got[i]}, not {expected[i]}" for i in outside[:8]]
    return "\n".join([*lines, f"the tolerance is {tolerance.relative:.3g}"])
