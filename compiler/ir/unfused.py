"""A workload that brings its own schedule, and so is compiled in one piece rather than as fused kernels."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from compiler.findings import NOWHERE, Origin
from compiler.ir.blocks import BlockProgram
from compiler.ir.buffer import Buffer
from compiler.ir.chain import Chain
from compiler.ir.kernel import Kernel
from compiler.ir.manual import ManualSchedule, Template
from compiler.ir.tensor import Workload


@dataclass(frozen=True, eq=False)
class Unfused:
    """Only the `manual` family takes it. Its buffers stand for `manual.inputs` and `workload.outputs`."""

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    workload: Workload
    parts: tuple[Kernel, ...]  # one for each computed tensor, in order
    origins: tuple[Origin, ...]
    labels: Mapping[str, tuple[str, Origin]]  # as in Kernel

    @property
    def origin(self) -> Origin:
        return self.origins[0] if self.origins else NOWHERE

    @property
    def manual(self) -> ManualSchedule | Template | BlockProgram:
        return self.workload.manual

    @cached_property
    def hash(self) -> str:
        manual = self.manual
        how = [text for text, _ in manual.primitives] if isinstance(manual, ManualSchedule) else manual.digest
        return hashlib.sha256(repr([[part.hash for part in self.parts], how]).encode()).hexdigest()[:20]

    @cached_property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    @cached_property
    def traffic(self) -> int:
        return sum(buffer.bytes for buffer in self.inputs + self.outputs)


# What one call of a graph runs, and one task tunes.
Computation: TypeAlias = Kernel | Chain | Unfused


def parts_of(computation: Computation) -> tuple[Kernel, ...]:
    return (computation,) if isinstance(computation, Kernel) else computation.parts
