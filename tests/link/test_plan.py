"""The arena and the weights' file."""

import io
import itertools
from dataclasses import replace

import numpy as np
import pytest

from compiler.graph import Call, Graph, Port
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import INT32, DType
from compiler.ir.expr import Var
from compiler.ir.kernel import Kernel, Write
from compiler.ir.loop import Program
from compiler.link import plan_memory
from compiler.link.linker import link
from compiler.link.plan import ARENA, ExecutionPlan, Place, Step, Variant
from compiler.link.weights import WeightWriter
from compiler.targets.profiles import PROFILES
from tests.link import models


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_live_at_once_never_overlap(seed):
    rng, kernel = np.random.default_rng(seed), Kernel("k", (), (), (), (), ())
    buffers = [Buffer(f"b{n}", DType.INT8, int(rng.integers(0, 3000))) for n in range(40)]
    reads = [[int(m) for m in rng.integers(max(n - 6, 0), n, 2)] if n else [] for n in range(40)]
    calls = tuple(Call(kernel, tuple(buffers[m] for m in read), (b,)) for read, b in zip(reads, buffers))
    graph = Graph("g", (), (Port("y", (), buffers[-1]),), calls, {})
    program = Program(kernel, (), (Buffer("workspace", INT32, 100),))
    limit = seed % 2 * (3000 + 100 * seed)
    target = replace(PROFILES["h100"], allocation_bytes=limit)
    plan = plan_memory(graph, {kernel.hash: program}, target)
    places = {key: Place(ARENA, block.offset, block.bytes) for key, block in plan.blocks.items()}
    variants = [Variant((), (), [Step(None, places)])]
    pieces = ExecutionPlan(target, [], variants, plan.bytes).pieces(ARENA)
    assert max(piece.bytes for piece in pieces) <= (limit or plan.bytes)
    for _, offset, size in places.values():
        assert any(start <= offset and offset + size <= start + held for start, held in pieces)
    for n, buffer in enumerate(buffers[:-1]):
        readers = [call for call, read in enumerate(reads) if n in read]
        assert (plan.blocks[buffer].first, plan.blocks[buffer].last) == (n, max(readers, default=n))
    for a, b in itertools.combinations(plan.blocks.values(), 2):
        apart = max(a.offset, b.offset) >= min(a.offset + a.bytes, b.offset + b.bytes)
        assert apart or a.last < b.first or b.last < a.first
    assert all(block.offset % 256 == 0 for block in plan.blocks.values())
    assert plan.bytes < sum(block.bytes for block in plan.blocks.values()) / 2


def test_a_deep_model_shares_its_code_its_weights_and_its_memory(tmp_path):
    target = PROFILES["avx2"]
    shallow, deep = (
        link(*models.lowered([models.perceptron(layers=layers)], target), target, tmp_path / "weights.bin")[0]
        for layers in (6, 14)
    )
    assert len(deep.variants[0].steps) == 14
    assert (len(deep.modules), deep.weights, deep.arena_bytes) == (
        len(shallow.modules),
        shallow.weights,
        shallow.arena_bytes,
    )


def test_only_the_packed_form_is_written_and_only_once():
    source, packed, out = (Buffer(name, INT32, 5, constant=name != "out0") for name in ("in0", "packed", "out0"))
    i, code = Var("i0", 5), Builder()
    code.store(out, 0, packed[0])
    reverse = Kernel("reverse", (source,), (packed,), (i,), (), (Write(packed, i, source[4 - i]),))
    program = Program(Kernel("k", (source,), (out,), (), (), ()), (code.finish("k"),), packings=(reverse,))
    file = io.BytesIO()
    writer = WeightWriter(file, 64)
    places = [writer.add(program, {source: np.arange(first, first + 5)}) for first in (0, 10, 0)]
    assert [{buffer: place.offset for buffer, place in each.items()} for each in places] == [
        {packed: 0},
        {packed: 64},
        {packed: 0},
    ]
    assert writer.finish().bytes == 128
    assert np.frombuffer(file.getvalue(), np.int32)[16:21].tolist() == [14, 13, 12, 11, 10]
