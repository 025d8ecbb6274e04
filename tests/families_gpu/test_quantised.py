"""Bytes, bfloat16 and quantised weights in the GPU families: answers on OpenCL, and verified CUDA programs."""

from dataclasses import replace

import pytest

from compiler import codegen, link, schedule
from compiler.ir.dtype import BFLOAT16, FLOAT16, INT8, DType
from compiler.ir.loop import Intrinsic, walk
from compiler.link.plan import used_buffers
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu import kernels, quantised
from tests.families_gpu.kernels import check, kernel_of, matmul, varied
from tests.families_gpu.quantised import CASES, CUDA_CASES, decoded, dense

MALI, T4, A100, H100 = (PROFILES[name] for name in ("mali", "t4", "a100", "h100"))
ALL = CASES | CUDA_CASES | kernels.CUDA_CASES


@pytest.mark.parametrize("name", CASES)
def test_schedules_match_the_reference(name, opencl):
    family, make = CASES[name]
    kernel = kernel_of(make(), MALI)
    check(kernel, varied(kernel, MALI, family, 1), MALI, opencl)


def test_floats_are_rounded_to_bytes_as_the_reference_does(opencl):
    quantised.check_rounding(INT8, opencl)


@pytest.mark.parametrize(
    ("target", "make", "instruction"),
    [
        (T4, lambda: dense(16384, 768, 768), "m8n8k16.row.col.s32.u8.s8"),
        (A100, lambda: dense(16384, 768, 768, INT8), "m16n8k32.row.col.s32.s8.s8"),
        (H100, lambda: dense(16384, 768, 768, residual=True), "k32.s32.u8.s8"),
        (H100, lambda: quantised.conv((32, 56, 56), 64, 64, 3), "im2col"),
        (H100, lambda: quantised.conv((8, 224, 224), 3, 64, 7, 2), "m16n8k32.row.col.s32.s8.u8"),
        (A100, lambda: matmul(16384, 768, 768, BFLOAT16), "m16n8k16.row.col.f32.bf16"),
        (H100, lambda: matmul(16384, 768, 768, BFLOAT16), "k16.f32.bf16"),
        (H100, lambda: decoded(2048, 768, 768, DType.UINT4, FLOAT16, 32, by_rows=True), "k16.f32.f16"),
    ],
)
def test_a_large_product_uses_the_cards_tensor_cores_within_its_limits(target, make, instruction):
    kernel = kernel_of(make(), target)
    program = schedule.lower(kernel, schedule.default(kernel, target), target)
    source = codegen.emit(program, target)
    usage = link.assemble(source, target).usage
    assert instruction in source.text and verify(program, target, usage, quick=True).ok
    assert not any(each.local_bytes for each in usage.values())


@pytest.mark.parametrize("name", [*CUDA_CASES, "bfloat_stem", "bfloat_stacked"])
def test_cuda_programs_are_verified(name):
    family, make = ALL[name]
    kernel = kernel_of(make(), H100)
    for record in varied(kernel, H100, family, 2):
        checks = verify(schedule.lower(kernel, record, H100), H100, quick=True).checks
        statuses = {check.name: check.status for check in checks}
        assert "failed" not in statuses.values() and statuses["bounds"] == "passed", record.knobs


def test_a_ring_of_short_lines_that_keeps_its_weights_is_proved_free_of_races():
    target = replace(H100, cores=2)
    kernel = kernel_of(dense(700, 64, 192), target)
    wanted = {"instruction": "wgmma", "block_m": 64, "block_n": 64, "block_k": 64, "stages": 6, "teams": 2}.items()
    record = next(one.schedule for one in schedule.candidates(kernel, target) if wanted <= one.schedule.knobs.items())
    program = schedule.lower(kernel, record, target)
    calls = [one for one in walk(program.launches[0].body) if isinstance(one, Intrinsic)]
    assert {call.args[0].lo for call in calls if call.name == "mbarrier_expect"} == {64 * 64, 2 * 64 * 64}
    checks = verify(program, target).checks
    assert {check.status for check in checks if check.name == "races"} == {"passed"}


@pytest.mark.parametrize("target", [MALI, H100], ids=lambda target: target.arch)
@pytest.mark.parametrize(
    "make",
    [
        lambda: dense(300, 256, 256),
        lambda: decoded(300, 256, 256, DType.UINT4, FLOAT16, 32, by_rows=True, zeros=True),
        lambda: matmul(300, 256, 256, BFLOAT16, constant=True),
    ],
)
def test_no_schedule_stores_weights_wider_than_they_are(make, target):
    kernel = kernel_of(make(), target)
    given = sum(buffer.bytes for buffer in kernel.inputs if buffer.constant)
    for record in varied(kernel, target, "contract", 5):
        used = used_buffers(schedule.lower(kernel, record, target))
        assert sum(buffer.bytes for buffer in used if buffer.constant) <= 1.3 * given, record.knobs
