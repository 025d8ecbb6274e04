"""A device's limits on one allocation and on a kernel's arguments."""

from dataclasses import replace

from compiler.link.linker import link
from compiler.link.plan import ARENA, WEIGHTS
from compiler.link.shipped.model import load
from compiler.options import Options
from compiler.pipeline.preparing import prepare
from compiler.targets.profiles import parse_target
from tests.link import models
from tests.link.models import assert_close, expected, perceptron, sample


def test_the_limits_are_probed_and_leave_the_key_alone():
    target = models.device("opencl").target
    assert target.allocation_bytes >= 128 << 20 and target.argument_bytes >= 1024
    assert replace(target, allocation_bytes=0, argument_bytes=0).key == target.key


def test_weights_and_the_arena_are_split_where_they_exceed_one_allocation(tmp_path):
    target = replace(models.device("opencl").target, allocation_bytes=70_001)
    graphs, programs = models.lowered([perceptron(batch, layers=4) for batch in (96, 80)], target)
    plan, _ = link(graphs, programs, target, tmp_path / "weights.bin")
    for region in (ARENA, WEIGHTS):
        sizes = [piece.bytes for piece in plan.pieces(region)]
        assert len(sizes) > 1 and max(sizes) <= target.allocation_bytes
    built = models.build(tmp_path / "out", target, *(perceptron(batch, layers=4) for batch in (96, 80)))
    with load(tmp_path / "out") as loaded, load(tmp_path / "out") as sharing:
        models.assert_traced(loaded, built.plans[0], sample(96), 4)
        assert_close(sharing.run({"x": sample(80)})["y"], expected(sample(80), layers=4))


def test_a_buffer_beyond_one_allocation_is_found_before_tuning(tmp_path):
    path = tmp_path / "twice.py"
    path.write_text("from tvm import te\nx = te.placeholder((1024,))\ny = te.compute((1024,), lambda i: x[i] * 2)")
    for limit, codes in [(4096, set()), (4095, {"device-memory"})]:
        target, _ = parse_target(f"mali -max_mem_alloc_size={limit}")
        assert {found.code for found in prepare(path, Options(), target).findings} == codes
