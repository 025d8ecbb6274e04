"""Places a graph's intermediate tensors and workspaces in one block of memory, reused as their lives end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from compiler.graph.model import Graph
from compiler.ir.buffer import Buffer
from compiler.ir.loop import Program
from compiler.targets import Target

# A whole cache line; what cuMemAlloc gives; the most that an OpenCL device asks of a sub-buffer.
ALIGNMENT = {"cpu": 64, "cuda": 256, "opencl": 512}


@dataclass(frozen=True)
class Block:
    """Memory that is live from call `first` to call `last`, both included. `name` is the writing kernel's."""

    name: str
    kind: Literal["tensor", "workspace"]
    bytes: int
    first: int
    last: int
    offset: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    """`blocks` is keyed by a graph's buffer, or by a call's number and its program's workspace."""

    bytes: int
    calls: int
    blocks: Mapping[Buffer | tuple[int, Buffer], Block]
    dims: Mapping[str, int]


def plan_memory(graph: Graph, programs: Mapping[str, Program], target: Target) -> MemoryPlan:
    """`programs` is by kernel hash. A kernel that it lacks is taken to need no workspace."""
    ports = {port.buffer for port in graph.outputs}
    blocks: dict[Buffer | tuple[int, Buffer], Block] = {}
    for number, call in enumerate(graph.calls):
        for buffer in call.inputs:
            if buffer in blocks:
                blocks[buffer] = replace(blocks[buffer], last=number)
        for buffer in call.outputs:
            if buffer not in ports:
                blocks[buffer] = Block(call.kernel.name, "tensor", buffer.bytes, number, number)
        program = programs.get(call.kernel.hash)
        for buffer in program.workspaces if program else ():
            blocks[number, buffer] = Block(call.kernel.name, "workspace", buffer.bytes, number, number)

    # Largest first: the small ones then fill the gaps that the large ones leave.
    living: list[list[Block]] = [[] for _ in graph.calls]
    for key, block in sorted(blocks.items(), key=lambda item: -item[1].bytes):
        span = living[block.first : block.last + 1]
        taken = sorted({(other.offset, other.offset + other.bytes) for others in span for other in others})
        blocks[key] = placed = replace(block, offset=_first_gap(taken, block.bytes, target))
        for others in span:
            others.append(placed)
    total = max((block.offset + block.bytes for block in blocks.values()), default=0)
    return MemoryPlan(total, len(graph.calls), blocks, graph.dims)


def _first_gap(taken: Sequence[tuple[int, int]], size: int, target: Target) -> int:
    """No block crosses a multiple of the limit on one allocation, so the arena can be cut there at every size."""
    offset, alignment, limit = 0, ALIGNMENT[target.kind], target.allocation_bytes
    stride = limit + -limit % alignment
    for start, end in taken:
        if offset + size <= start:
            break
        offset = max(offset, end + -end % alignment)
        if limit and offset % stride + size > limit:
            offset += -offset % stride
    return offset
