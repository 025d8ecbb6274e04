"""Sorting, suppression and compaction on a CUDA card."""

import pytest

from tests.families_gpu.kernels import check, kernel_of, varied
from tests.onnx.selections import CASES, check_case
from tests.schedule.choices import CHOICES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CHOICES)
def test_schedules_match_the_reference(name, device):
    kernel = kernel_of(CHOICES[name](), device.target)
    check(kernel, varied(kernel, device.target, "choose", 6), device.target, device)


@pytest.mark.parametrize("name", CASES)
def test_results_and_their_sizes_match_onnx_runtime(name, device):
    check_case(name, device)
