"""Products of few rows with quantised weights on a CUDA card, where tensor cores take weights decoded in pairs."""

import pytest

from compiler.ir.dtype import FLOAT16
from compiler.targets.profiles import PROFILES
from tests.families_gpu.coded import CASES, TYPES, bfloat_weights, check

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_schedules_for_this_card_match_the_reference(name, dtype, device):
    check(CASES[name](dtype), device.target, device, 2)


@pytest.mark.parametrize("name", ["gated", "signed", "bytes"])
def test_schedules_for_the_t4_match_the_reference(name, device):
    check(CASES[name](FLOAT16), PROFILES["t4"], device, 1)


@pytest.mark.parametrize("name", ["one_zero", "signed", "odd_blocks", "bytes_by_column"])
def test_shared_weights_are_read_as_they_lie(name, device):
    check(CASES[name](FLOAT16), device.target, device, 1, shared=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_plain_bfloat16_weights_match_the_reference(dtype, device):
    check(bfloat_weights(dtype), device.target, device, 1)
