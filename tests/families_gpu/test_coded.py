"""Products of few rows with quantised weights: the answers on OpenCL, and the instructions for CUDA."""

import pytest

from compiler import codegen, link, schedule
from compiler.ir.dtype import BFLOAT16, FLOAT16, FLOAT32
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu.coded import CASES, as_shared, bfloat_weights, check, residual
from tests.families_gpu.kernels import kernel_of

MALI, T4, H100 = (PROFILES[name] for name in ("mali", "t4", "h100"))


@pytest.mark.parametrize(
    ("name", "dtype", "shared"),
    [
        ("gated", FLOAT16, False),
        ("one_zero", FLOAT32, True),
        ("signed", FLOAT32, False),
        ("odd_blocks", FLOAT32, True),
        ("bytes", BFLOAT16, False),
        ("bytes_by_column", FLOAT32, False),
        ("one_scale", FLOAT32, False),
        ("cast", FLOAT16, False),
        ("float_zeros", FLOAT32, False),
        ("table", FLOAT32, False),
    ],
)
def test_schedules_match_the_reference(name, dtype, shared, opencl):
    check(CASES[name](dtype), MALI, opencl, 1, shared)


def test_plain_bfloat16_weights_match_the_reference(opencl):
    check(bfloat_weights(FLOAT32), MALI, opencl, 1)


@pytest.mark.parametrize(("target", "dtype", "ptx"), [(H100, BFLOAT16, "bf16"), (T4, FLOAT16, "f16")])
def test_shared_codes_are_streamed_in_place_and_decoded_in_pairs_for_the_tensor_cores(target, dtype, ptx):
    kernel = as_shared(kernel_of(residual(1, 512, 512, dtype), target))
    record = schedule.default(kernel, target)
    program = schedule.lower(kernel, record, target)
    binary = link.assemble(codegen.emit(program, target), target, listing=True)
    assert record.family == "stream" and not program.packings and verify(program, target, binary.usage).ok
    assert all(word in binary.assembly for word in ("mma.sync", f"fma.rn.{ptx}x2", ".v4."))
    assert "cvt.rn.f32.s" not in binary.assembly and "cvt.rn.f32.u" not in binary.assembly
