"""A plan that is only for timing: one graph in many variants, which differ in the module that each kernel runs.

Packing the weights for every module would take longer than timing them. So all packings of a weight share one place,
which holds its values in their own order. The results are wrong, but of the right size.
"""

import os
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from compiler.graph.model import Graph
from compiler.ir.buffer import Buffer
from compiler.ir.loop import Program
from compiler.link.arena import ALIGNMENT, Block, MemoryPlan, plan_memory
from compiler.link.linker import variant_of
from compiler.link.plan import WEIGHTS, ExecutionPlan, Module, Place, Variant, Weights
from compiler.link.weights import packed, recipes
from compiler.targets import Target

_LEAST_STOOD_IN = 4096  # elements. A smaller packing is made, since it may be a table.
Constants = Mapping[Buffer, np.ndarray]


def link_mixtures(
    graph: Graph,
    modules: Mapping[str, Sequence[Module]],
    mixtures: Sequence[Mapping[str, int]],
    target: Target,
    weights_path: Path,
) -> ExecutionPlan:
    """`modules` is by kernel hash, as is a mixture: it gives the positions of those that it runs, by default 0."""
    depth = max(map(len, modules.values()))
    ranks = [{key: each[min(rank, len(each) - 1)] for key, each in modules.items()} for rank in range(depth)]
    stand_ins = _StandIns()
    for call in graph.calls:
        for module in modules[call.kernel.hash]:
            bound = zip(module.program.kernel.inputs, call.inputs)
            constants = {own: graph.constants[outer] for own, outer in bound if outer in graph.constants}
            stand_ins.reserve(module.program, constants)
    weights = stand_ins.write(weights_path, ALIGNMENT[target.kind])
    tensors = plan_memory(graph, {}, target)
    arenas = [_with_workspaces(tensors, graph, rank, ALIGNMENT[target.kind]) for rank in ranks]
    steps = [variant_of(graph, rank, arena, stand_ins.places).steps for rank, arena in zip(ranks, arenas)]
    keys = [call.kernel.hash for call in graph.calls]
    variants = [
        Variant(graph.inputs, graph.outputs, [steps[mixture.get(key, 0)][n] for n, key in enumerate(keys)])
        for mixture in mixtures
    ]
    listed = [module for each in modules.values() for module in each]
    return ExecutionPlan(target, listed, variants, max(arena.bytes for arena in arenas), weights)


def _with_workspaces(tensors: MemoryPlan, graph: Graph, modules: Mapping[str, Module], alignment: int) -> MemoryPlan:
    """They come after the tensors, so that those lie in the same places whichever modules run."""
    blocks, most = dict(tensors.blocks), tensors.bytes
    for number, call in enumerate(graph.calls):
        end = tensors.bytes
        for buffer in modules[call.kernel.hash].program.workspaces:
            end += -end % alignment
            blocks[number, buffer] = Block(call.kernel.name, "workspace", buffer.bytes, number, number, end)
            end += buffer.bytes
        most = max(most, end)
    return replace(tensors, bytes=most, blocks=blocks)


@dataclass
class _Region:
    values: np.ndarray  # repeated to fill it
    dtype: np.dtype
    size: int = 0
    offset: int = 0


class _StandIns:
    def __init__(self) -> None:
        self._regions: dict[Hashable, _Region] = {}
        self._reads = cache(lambda program: list(_reads(program)))

    def _keys(self, program: Program, constants: Constants) -> Iterator[tuple[Buffer, Buffer | None, Hashable]]:
        identities = {buffer: id(array) for buffer, array in constants.items()}
        exact = None
        for buffer, source, number in self._reads(program):
            if source:
                yield buffer, source, (identities[source], buffer.dtype, number)
            else:
                exact = exact or recipes(program, identities)
                yield buffer, None, exact[buffer]

    def reserve(self, program: Program, constants: Constants) -> None:
        for buffer, source, key in self._keys(program, constants):
            if key not in self._regions:
                values = constants[source] if source else packed(program, constants, [buffer])[0]
                self._regions[key] = _Region(values, buffer.dtype.numpy)
            self._regions[key].size = max(self._regions[key].size, buffer.size)

    def write(self, path: Path, alignment: int) -> Weights:
        crc, total, digest = 0, 0, os.urandom(32)  # Sessions share the weights that have one digest.
        with path.open("wb") as file:
            for region in self._regions.values():
                values = region.values.ravel("K").astype(region.dtype, copy=False)
                values = values if values.size == region.size else np.resize(values, region.size)
                region.offset = total
                for data in (values.view(np.uint8).data, bytes(-values.nbytes % alignment)):
                    crc, total = zlib.crc32(data, crc), total + file.write(data)
            file.write(digest)
        return Weights(total, crc, digest.hex())

    def places(self, program: Program, constants: Constants) -> dict[Buffer, Place]:
        keys = self._keys(program, constants)
        return {buffer: Place(WEIGHTS, self._regions[key].offset, buffer.bytes) for buffer, _, key in keys}


def _reads(program: Program) -> Iterator[tuple[Buffer, Buffer | None, int]]:
    """Each weight that the launches read, the constant that may stand in for it, and how many that did before."""
    sources = {buffer: buffer for buffer in program.kernel.inputs if buffer.constant}
    weights, earlier = recipes(program, sources), list[Buffer | None]()
    for packing in program.packings:
        if ingredients := [sources[buffer] for buffer in packing.inputs if buffer in sources]:
            sources |= dict.fromkeys(packing.outputs, max(ingredients, key=lambda buffer: buffer.size))
    for buffer in weights:
        source = sources.get(buffer)
        alike = source and source.dtype.is_float == buffer.dtype.is_float
        source = source if source and alike and min(source.size, buffer.size) >= _LEAST_STOOD_IN else None
        yield buffer, source, earlier.count(source)
        earlier.append(source)
