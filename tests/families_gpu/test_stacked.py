"""Two stacked products: which pairs become a chain, and that its one launch is verified."""

import numpy as np
import pytest

from compiler import codegen, link, reference, schedule
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu.kernels import kernel_of, kernels_of, random_inputs, stacked

A100, H100 = PROFILES["a100"], PROFILES["h100"]


@pytest.mark.parametrize(("rows", "leaves", "shortcut"), [(4500, False, 0), (30000, True, 40)])
def test_the_launch_is_verified_and_its_products_overlap(rows, leaves, shortcut):
    chain = kernel_of(stacked(rows, 72, 200, 88, leaves, shortcut), H100)
    assert len(chain.outputs) == 1 + leaves and len(chain.parts) == 2 + bool(shortcut)
    record = next(one.schedule for one in schedule.candidates(chain, H100) if one.schedule.family == "stacked")
    program = schedule.lower(chain, record, H100)
    binary = link.assemble(codegen.emit(program, H100), H100)
    checks = {check.name: check for check in verify(program, H100, binary.usage).checks}
    assert checks["bounds"].status == "passed" and "serialized" not in binary.log
    assert checks["races"].status == "passed" or checks["races"].detail.endswith("were only sampled.")


@pytest.mark.parametrize(
    ("sizes", "target"),
    [
        ((4500, 64, 256, 64), A100),
        ((500, 64, 256, 64), H100),
        ((4500, 384, 1536, 64), H100),
        ((4500, 64, 512, 384), H100),
    ],
)
def test_products_that_no_block_could_hold_or_would_gain_by_stay_apart(sizes, target):
    assert len(kernels_of(stacked(*sizes), target)) == 2


def test_samples_stay_few_when_the_first_result_also_leaves_the_chain():
    chain = kernel_of(stacked(4500, 72, 200, 88, leaves=True), H100)
    samples = reference.sample_kernel(chain, random_inputs(chain), 64, np.random.default_rng(0))
    assert [0 < len(positions) <= 24 * 200 for positions, _ in samples] == [True, True]
