"""The GPU's `attention` and `gated` families, and wgmma's teams: answers on OpenCL, and verified CUDA programs."""

import pytest

from compiler import codegen, link, schedule
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu import chains
from tests.families_gpu.kernels import varied
from tests.schedule.attentions import attention

MALI, T4, A100, H100 = (PROFILES[name] for name in ("mali", "t4", "a100", "h100"))


@pytest.mark.parametrize("name", ["primes", "padded", "cleared", "window"])
def test_attention_matches_the_reference(name, opencl):
    chains.check_attention(chains.ATTENTIONS[name], MALI, opencl, 1)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (MALI, "float", "fma"),
        (T4, "float16", "mma"),
        (A100, "float16", "mma"),
        (H100, "float16", "wgmma"),
        (H100, "bfloat16", "wgmma"),
    ],
)
def test_long_attention_stores_no_scores_and_spills_nothing(target, dtype, instruction):
    chain = attention(target, 2048, 2048, 64, 64, "band", 4, (-9999, 0), dtype)
    default = schedule.default(chain, target)
    program = schedule.lower(chain, default, target)
    usage = link.assemble(codegen.emit(program, target), target).usage
    assert default.knobs["instruction"] == instruction and not program.workspaces
    assert verify(program, target, usage, quick=True).ok and not any(each.local_bytes for each in usage.values())


def test_the_rings_of_attention_are_proved_free_of_races():
    chain = attention(H100, 200, 300, 64, 64, dtype="float16")
    record = next(one for one in varied(chain, H100, "attention", 6) if one.knobs["instruction"] == "wgmma")
    assert {
        check.status for check in verify(schedule.lower(chain, record, H100), H100).checks if check.name == "races"
    } == {"passed"}


@pytest.mark.parametrize("name", ["residual", "swiglu"])
def test_teams_that_take_tiles_in_turn_are_verified(name):
    family, kernel = chains.product(name, H100)
    offered = (one.schedule for one in schedule.candidates(kernel, H100))
    record = next(one for one in offered if one.family == family and one.knobs.get("teams") == 2)
    checks = {check.name: check for check in verify(schedule.lower(kernel, record, H100), H100).checks}
    assert checks["bounds"].status == "passed"
    assert checks["races"].status == "passed" or checks["races"].detail.endswith("to y were only sampled.")


def test_a_pair_is_left_apart_where_no_family_would_join_it():
    with pytest.raises(ValueError, match="too many values"):
        chains.product("swiglu", A100)
