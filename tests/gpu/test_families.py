"""Every GPU family on a CUDA card, also with the schedules of older cards recompiled for it."""

from dataclasses import replace

import pytest

from compiler.ir.dtype import BFLOAT16, FLOAT16, INT8, UINT8
from compiler.targets.profiles import PROFILES
from tests.families_gpu import chains, decoding, quantised, sizes
from tests.families_gpu.kernels import CASES, CUDA_CASES, check, kernel_of, varied
from tests.families_gpu.operations import DTYPES, check_operations
from tests.families_gpu.windows import DRAWS, check_drawn

pytestmark = pytest.mark.gpu
ALL = CASES | CUDA_CASES | decoding.CASES | quantised.CASES | quantised.CUDA_CASES
NARROW = [name for name, (family, _) in ALL.items() if name.startswith(("half", "byte")) and family != "stacked"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_matches_the_reference(dtype, device):
    check_operations(dtype, device)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_floats_are_rounded_to_bytes_as_the_reference_does(dtype, device):
    quantised.check_rounding(dtype, device)


@pytest.mark.parametrize("name", ALL)
def test_schedules_for_this_card_match_the_reference(name, device):
    family, make = ALL[name]
    kernel = kernel_of(make(), device.target)
    count = 2 if name.startswith("bfloat") else 6  # it shares all but its instructions with float16
    check(kernel, varied(kernel, device.target, family, count), device.target, device)


@pytest.mark.parametrize("name", ["softmax", "prime", "nchw", "bfloat_nn", "decoded_nibbles", *NARROW])
def test_schedules_for_the_t4_match_the_reference(name, device):
    family, make = ALL[name]
    kernel = kernel_of(make(), PROFILES["t4"])
    check(kernel, varied(kernel, PROFILES["t4"], family, 2 if "byte" in name else 4), PROFILES["t4"], device)


@pytest.mark.parametrize("name", ["aligned", "prime", "batched", "prologue", "nhwc"])
def test_tf32_schedules_are_close_to_the_reference(name, device):
    if device.target.sm < 80:
        pytest.skip("TF32 needs sm_80")
    target = replace(device.target, precision="tf32")
    kernel = kernel_of(ALL[name][1](), target)
    records = [record for record in varied(kernel, target, "contract", 12) if record.knobs["instruction"] == "mma"]
    assert records
    check(kernel, records, target, device)


@pytest.mark.parametrize("name", chains.ATTENTIONS | chains.HALF_ATTENTIONS)
def test_attention_matches_the_reference(name, device):
    chains.check_attention((chains.ATTENTIONS | chains.HALF_ATTENTIONS)[name], device.target, device, 6)


@pytest.mark.parametrize("name", ["causal", "half primes", "half bias", "half window"])
def test_attention_for_the_t4_matches_the_reference(name, device):
    chains.check_attention((chains.ATTENTIONS | chains.HALF_ATTENTIONS)[name], PROFILES["t4"], device, 2)


@pytest.mark.parametrize(("name", "half"), [*[(name, FLOAT16) for name in chains.PRODUCTS], ("swiglu", BFLOAT16)])
def test_overlapped_epilogues_and_gated_pairs_match_the_reference(name, half, device):
    if device.target.sm != 90:
        pytest.skip("wgmma needs sm_90")
    family, kernel = chains.product(name, device.target, half)
    check(kernel, varied(kernel, device.target, family, 10), device.target, device)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", sizes.MODELS)
def test_schedules_follow_run_time_sizes(name, half, device):
    for kernel in sizes.kernels_of(name, device.target, half):
        sizes.check(kernel, sizes.schedules_of(kernel, device.target, 3), device.target, device)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", ["short", "ragged", "image"])
def test_rows_in_use_share_tiles(name, half, device):
    found = [(one, sizes.dense_schedules(one, device.target)) for one in sizes.kernels_of(name, device.target, half)]
    assert any(records for _, records in found)
    for kernel, records in found:
        sizes.check(kernel, records, device.target, device)


@pytest.mark.parametrize("name", quantised.RANGED)
def test_quantised_products_follow_run_time_sizes(name, device):
    quantised.check_ranged(name, device.target, device)


@pytest.mark.parametrize("family", DRAWS)
def test_random_windows_match_the_reference(family, device):
    for seed in range(8):
        check_drawn(family, seed, device.target if seed % 4 else PROFILES["t4"], device)
