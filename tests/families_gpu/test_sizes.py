"""The GPU families under run-time sizes: their answers, the work that they skip, and their one copy of the weights."""

import numpy as np
import pytest

from compiler import codegen, graph, link, schedule
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import INT32
from compiler.ir.expr import Var
from compiler.ir.index import as_index
from compiler.ir.loop import Intrinsic, expressions, walk
from compiler.ir.prove import tabulate
from compiler.ir.rewrite import buffers_in, replace
from compiler.link.plan import used_buffers
from compiler.schedule.gpu.contract.matrix import analyse_merged
from compiler.schedule.gpu.contract.tiling import Tiling
from compiler.schedule.gpu.walk import Tiled, Walk, at_height, extents
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu.sizes import DENSE, check, dense_schedules, kernels_of, schedules_of, workloads_of

MALI, H100 = PROFILES["mali"], PROFILES["h100"]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("ragged", "contract"),
        ("gram", "contract"),
        ("few_ragged", "stream"),
        ("last", "reduce"),
        ("softmax", "row"),
        ("decoding", "split_attention"),
        ("prompt", "attention"),
    ],
)
def test_schedules_match_the_reference_among_nans(name, family, opencl):
    kernel, records = next(
        (one, found) for one in kernels_of(name, MALI) if (found := schedules_of(one, MALI, 1, family))
    )
    check(kernel, records, MALI, opencl, (0.37, 0))


def test_short_sequences_share_tiles(opencl):
    kernel = kernels_of("short", MALI)[0]
    records = dense_schedules(kernel, MALI)
    check(kernel, records, MALI, opencl, (0.37, 0))
    tiling = Tiling(**records[0].knobs)._replace(block_m=64, block_n=128, split=1)
    assert at_height(tiling.walk(analyse_merged(kernel)).used, 0) == 1  # for two sequences of 17


def test_only_tilings_that_suit_a_whole_rung_are_tuned():
    workload = workloads_of(DENSE.format(1536, 384), {"w": (1536, 384), "bias": (384,)}, "b=2..16 n=17..128", {})[-1]
    found = [
        one
        for one in schedule.candidates(graph.build(workload, H100).calls[0].kernel, H100)
        if "split" in one.schedule.knobs
    ]
    tall = [one for one in found if one.schedule.knobs.get("block_m", 0) > 64 and one.schedule.knobs["split"] == 1]
    assert tall and all(np.isinf(one.estimate) for one in tall)
    assert found[0].schedule.family == "contract" and np.isfinite(found[0].estimate)


@pytest.mark.parametrize(("shape", "tile"), [((5, 12), 4), ((5, 14), 4), ((3, 4, 6), 8), ((7, 2), 6), ((2, 9, 5), 7)])
def test_a_walk_takes_each_tile_in_use_once_and_few_others(shape, tile):
    axes, held = [Var(f"i{n}", extent) for n, extent in enumerate(shape)], Buffer("sizes", INT32, 3, sizes=True)
    limits = {axis: arith.size(held[n], 0, axis.extent) for n, axis in enumerate(axes)}
    tiles = Walk(limits, Tiled(extents(axes, limits), tile))
    number = Var("number", tiles.count)
    roots = tiles.at(number), (number < tiles.used) & tiles.is_needed(tiles.at(number))
    for sizes in np.ndindex(*[extent + 1 for extent in shape]):
        known = dict(zip(limits.values(), map(as_index, sizes)))
        numbers = np.arange(tiles.count)
        places, taken, _ = np.broadcast_arrays(
            *[tabulate(replace(e, known), {number: numbers}) for e in roots], numbers
        )
        points = np.arange(np.prod(shape)).reshape(shape)[tuple(map(slice, sizes))]
        needed, visited = set((points // tile).flat), places[taken].tolist()
        assert len(set(visited)) == len(visited) and needed <= set(visited)
        assert len(visited) <= len(needed) + sizes[0] * (1 + len(shape[2:]) * shape[1])


@pytest.mark.parametrize("half", [False, True])
def test_every_schedule_of_every_rung_reads_the_same_weights(half):
    families, stored = set(), set()
    for workload in workloads_of(DENSE.format(128, 192), {"w": (128, 192), "bias": (192,)}, "b=1 n=1..600", {}, half):
        built = graph.build(workload, H100)
        stored |= {np.ascontiguousarray(array).tobytes() for array in built.constants.values() if array.ndim == 2}
        kernel = built.calls[0].kernel
        for record in schedules_of(kernel, H100, 3):
            program = schedule.lower(kernel, record, H100)
            assert not program.packings and {b for b in used_buffers(program) if b.constant} <= {*kernel.inputs}
            families.add(record.knobs.get("instruction", record.family))
    assert len(stored) == 1 and families >= {"stream", "map", "reduce", *(["mma", "wgmma"] if half else ["fma"])}


@pytest.mark.parametrize("name", ["dense", "gram", "prompt", "image"])
def test_on_hopper_bounds_are_proved_and_no_size_is_read_before_the_wait(name):
    for kernel in kernels_of(name, H100, half=True):
        for record in schedules_of(kernel, H100, 1 if name == "image" else 2):
            program = schedule.lower(kernel, record, H100)
            checks = {check.name: check.status for check in verify(program, H100, quick=True).checks}
            assert "failed" not in checks.values() and checks["bounds"] == "passed", (record, checks)
            assert not any(buffer.shared for packing in program.packings for buffer in packing.inputs)
            for launch in program.launches:
                statements = list(walk(launch.body))
                waits = [isinstance(s, Intrinsic) and s.name == "await_inputs" for s in statements]
                early = [
                    value for s in statements[: waits.index(True) if any(waits) else 0] for value in expressions(s)
                ]
                assert not any(buffer.sizes for buffer in buffers_in(*early)), record


def test_a_step_of_decoding_is_a_stream_and_attention_that_appends_to_the_state():
    product, chain = kernels_of("decoding", H100, half=True)
    record = schedule.default(chain, H100)
    assert "stream" in schedule.choices(product, H100) and record.family == "split_attention"
    program = schedule.lower(chain, record, H100)
    assert len(chain.outputs) == 3 and program.launches[0].written >= {*chain.outputs[1:]}
    assert verify(program, H100, link.assemble(codegen.emit(program, H100), H100).usage, quick=True).ok
