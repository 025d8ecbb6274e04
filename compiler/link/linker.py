"""Joins graphs and their programs into one plan: each kernel compiled once, the weights written, the arena laid out."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from compiler import codegen
from compiler.findings import Code, Rejected, errors, finding
from compiler.graph.model import Graph
from compiler.ir.buffer import Buffer
from compiler.ir.loop import Program
from compiler.link.arena import ALIGNMENT, MemoryPlan, plan_memory
from compiler.link.assembler import assemble
from compiler.link.ladder import Ladder
from compiler.link.plan import ARENA, FIRST_PORT, ExecutionPlan, Module, Place, Step, Variant
from compiler.link.weights import WeightWriter
from compiler.targets import Target

Placer = Callable[[Program, Mapping[Buffer, np.ndarray]], dict[Buffer, Place]]  # as WeightWriter.add


def link(
    graphs: Sequence[Graph], programs: Mapping[str, Program], target: Target, weights_path: Path
) -> tuple[ExecutionPlan, list[MemoryPlan]]:
    """`graphs` are one workload at several sizes, and `programs` is by kernel hash. Writes the weights' file."""
    _check_variants(graphs)
    ladder = Ladder.of(graphs)
    hashes = list(dict.fromkeys(call.kernel.hash for graph in graphs for call in graph.calls))
    modules = dict(zip(hashes, _compile([programs[key] for key in hashes], target)))
    arenas = [plan_memory(graph, programs, target) for graph in graphs]
    with weights_path.open("wb") as file:
        writer = WeightWriter(file, ALIGNMENT[target.kind])
        variants = [variant_of(graph, modules, arena, writer.add) for graph, arena in zip(graphs, arenas)]
        weights = writer.finish()
    arena_bytes = max(arena.bytes for arena in arenas)
    return ExecutionPlan(target, list(modules.values()), variants, arena_bytes, weights, ladder), arenas


def _check_variants(graphs: Sequence[Graph]) -> None:
    if found := errors(each for graph in graphs for each in graph.findings):
        raise Rejected(found)
    hint = "Build each size as an artifact of its own."
    signatures = {tuple((p.name, p.buffer.dtype) for p in (*graph.inputs, *graph.outputs)) for graph in graphs}
    if len(signatures) > 1:
        raise Rejected(finding(Code.UNSUPPORTED, "The inputs or outputs differ in name or type between sizes.", hint))
    seen: dict[object, Graph] = {}
    for graph in graphs:
        other = seen.setdefault(_told_by(graph), graph)
        if other is not graph:
            names = ", ".join(name for name in graph.dims if graph.dims[name] != other.dims.get(name))
            message = f"The inputs' shapes do not depend on {names}, so an artifact cannot tell its sizes apart."
            raise Rejected(finding(Code.AMBIGUOUS, message, hint))


def _told_by(graph: Graph) -> Hashable:
    """What the runtime picks it by."""
    if not (sizing := graph.sizing):
        return tuple(port.shape for port in graph.inputs)
    extents = tuple(form.extents for form in sizing.inputs)
    return tuple(sizing.ranges.items()), frozenset(sizing.flags.items()), extents, sizing.equal


def _compile(programs: Sequence[Program], target: Target) -> list[Module]:
    prefixes = [f"_k{number}_" for number in range(len(programs))]  # no user's prefix starts with an underscore
    sources = [codegen.emit(program, target, prefix) for program, prefix in zip(programs, prefixes)]
    if target.kind == "cuda" and len(sources) > 1:  # NVRTC runs in parallel; llvmlite holds one lock
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            binaries = list(pool.map(lambda source: assemble(source, target), sources))
    else:
        binaries = [assemble(source, target) for source in sources]
    return [Module(*parts) for parts in zip(programs, binaries, prefixes)]


def variant_of(graph: Graph, modules: Mapping[str, Module], arena: MemoryPlan, place_weights: Placer) -> Variant:
    ports = [port.buffer for port in (*graph.inputs, *graph.outputs)]
    known = {key: Place(ARENA, block.offset, block.bytes) for key, block in arena.blocks.items()}
    known.update({buffer: Place(FIRST_PORT + number, 0, buffer.bytes) for number, buffer in enumerate(ports)})
    steps = []
    for number, call in enumerate(graph.calls):
        module = modules[call.kernel.hash]
        program, kernel = module.program, module.program.kernel
        bound = dict(zip(kernel.inputs + kernel.outputs, call.inputs + call.outputs, strict=True))
        constants = {own: graph.constants[outer] for own, outer in bound.items() if outer in graph.constants}
        places = {own: known[outer] for own, outer in bound.items() if own not in constants}
        places.update({buffer: known[number, buffer] for buffer in program.workspaces})
        steps.append(Step(module, places | place_weights(program, constants)))
    return Variant(graph.inputs, graph.outputs, steps, arena.bytes)
