"""The tensor cores' matrix instructions, one row each, and how fast they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from compiler.ir.dtype import FLOAT16, FLOAT32, DType
from compiler.targets import Precision, Target

WARP, WARP_GROUP = 32, 128  # threads
NEWEST = 10_000  # beyond every compute capability


@dataclass(frozen=True)
class MatrixInstruction:
    """Adds the product of an `m` by `k` and a `k` by `n` matrix to sums that `threads` threads hold between them."""

    name: str  # in the loop IR
    kind: Literal["mma", "wgmma"]  # mma takes its operands from registers, and wgmma from shared memory
    m: int
    n: int  # one wgmma takes any multiple of this, up to 256
    k: int
    operand: DType
    accumulator: DType
    threads: int
    architectures: range  # the compute capabilities that have it
    ptx: str  # `{n}` stands for the width
    # The rate that it sustains, as a multiple of the card's float32 rate: on most cards, and on those that differ.
    speedup: float
    speedup_by_sm: Mapping[int, float] = field(default_factory=dict, compare=False)
    precision: Precision | None = None  # it rounds its operands, so the target must allow this precision

    @property
    def a_registers(self) -> int:
        """The 32-bit registers in one thread's fragment of the left operand."""
        return self.m * self.k * self.operand.bits // (32 * self.threads)

    @property
    def b_registers(self) -> int:
        return self.n * self.k * self.operand.bits // (32 * self.threads)

    def sums(self, n: int) -> int:
        """How many sums each thread holds of a product that is `n` wide."""
        return self.m * n // self.threads

    def speedup_on(self, target: Target) -> float:
        return self.speedup_by_sm.get(target.sm, self.speedup)


# Where several rows fit, the first is used.
INSTRUCTIONS = (
    MatrixInstruction(
        name="mma_f16",
        kind="mma",
        m=16,
        n=8,
        k=16,
        operand=FLOAT16,
        accumulator=FLOAT32,
        threads=WARP,
        architectures=range(80, NEWEST),
        ptx="mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        speedup=4.0,
        speedup_by_sm={80: 15.0, 87: 8.0, 90: 9.0, 100: 9.0, 103: 9.0},
    ),
    MatrixInstruction(
        name="mma_f16",
        kind="mma",
        m=16,
        n=8,
        k=8,
        operand=FLOAT16,
        accumulator=FLOAT32,
        threads=WARP,
        architectures=range(75, NEWEST),
        ptx="mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32",
        speedup=4.0,
        speedup_by_sm={75: 6.0},
    ),
    MatrixInstruction(
        name="mma_tf32",
        kind="mma",
        m=16,
        n=8,
        k=8,
        operand=FLOAT32,
        accumulator=FLOAT32,
        threads=WARP,
        architectures=range(80, NEWEST),
        ptx="mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
        speedup=2.0,
        speedup_by_sm={80: 7.5, 87: 4.0, 90: 4.5, 100: 4.5, 103: 4.5},
        precision="tf32",
    ),
    MatrixInstruction(
        name="wgmma",
        kind="wgmma",
        m=64,
        n=8,
        k=16,
        operand=FLOAT16,
        accumulator=FLOAT32,
        threads=WARP_GROUP,
        architectures=range(90, 91),
        ptx="wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16",
        speedup=12.0,
    ),
)

# The cards' nominal peaks as multiples of their float32 peak, by operand type and least compute capability.
_PEAKS = {
    FLOAT16: {90: 14.8, 86: 4.0, 80: 16.0, 75: 8.0},
    FLOAT32: {90: 7.4, 86: 2.0, 80: 8.0},
}


def find_instruction(kind: str, operand: DType, accumulator: DType, target: Target) -> MatrixInstruction | None:
    """The instruction that the target has, and that its precision allows, for these types."""
    for row in INSTRUCTIONS:
        fits = row.kind == kind and row.operand is operand and row.accumulator is accumulator
        if fits and target.sm in row.architectures and row.precision in (None, target.precision):
            return row
    return None


def peak_speedup(operand: DType, target: Target) -> float:
    """How many times the float32 peak no product of `operand` can exceed. Float32 operands mean TF32."""
    return next((peak for least, peak in _PEAKS.get(operand, {}).items() if target.sm >= least), 1.0)
