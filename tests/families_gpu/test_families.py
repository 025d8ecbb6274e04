"""The GPU families: their answers on OpenCL, and what they ask of CUDA cards."""

from dataclasses import replace

import pytest

from compiler import codegen, link, schedule
from compiler.ir import tensor
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.loop import Intrinsic, expressions, walk
from compiler.ir.rewrite import loads
from compiler.ops import nn, reduce
from compiler.targets.profiles import PROFILES, parse_target
from compiler.verify import verify
from tests.families_gpu.kernels import (
    CASES,
    CUDA_CASES,
    check,
    conv,
    depthwise,
    kernel_of,
    matmul,
    operand,
    varied,
    with_bias,
)
from tests.families_gpu.windows import check_drawn

MALI, T4, A100, H100 = (PROFILES[name] for name in ("mali", "t4", "a100", "h100"))
ALL = CASES | CUDA_CASES


def default_program(output, target):
    kernel = kernel_of(output, target)
    return schedule.lower(kernel, schedule.default(kernel, target), target)


@pytest.mark.parametrize("name", CASES)
def test_schedules_match_the_reference(name, opencl):
    family, make = CASES[name]
    target = opencl.target if name == "doubles" else MALI
    kernel = kernel_of(make(), target)
    check(kernel, varied(kernel, target, family, 2), target, opencl)


@pytest.mark.parametrize(("family", "seed"), [("window", 0), ("window", 1), ("window", 2), ("window_rows", 0)])
def test_random_windows_match_the_reference(family, seed, opencl):
    check_drawn(family, seed, MALI, opencl, most_outputs=4)


def test_a_grid_that_is_too_small_is_covered_in_rounds(opencl):
    target = replace(MALI, max_grid=(3, 3, 3))
    kernel = kernel_of(with_bias(operand((37, 101))), target)
    check(kernel, [schedule.default(kernel, target)], target, opencl)


@pytest.mark.parametrize("limits", ["-max_num_threads=16", "-max_num_threads=96 -max_shared_memory_per_block=2048"])
@pytest.mark.parametrize("name", ["aligned", "softmax", "long_sum", "half_nn"])
def test_every_schedule_that_is_offered_keeps_to_small_limits(name, limits):
    target, _ = parse_target(f"cuda -arch=sm_90 {limits}")
    kernel = kernel_of(ALL[name][1](), target)
    offered = [c.schedule for c in schedule.candidates(kernel, target) if c.estimate < float("inf")]
    for record in offered[:: len(offered) // 8 + 1]:
        assert verify(schedule.lower(kernel, record, target), target, quick=True).ok, record.knobs


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (T4, FLOAT16, "m16n8k8.row.col.f32.f16"),
        (A100, FLOAT16, "m16n8k16.row.col.f32.f16"),
        (H100, FLOAT16, "wgmma.mma_async"),
        (replace(A100, precision="tf32"), FLOAT32, "f32.tf32.tf32"),
        (H100, FLOAT32, None),
    ],
)
def test_a_large_product_uses_the_cards_tensor_cores_within_its_limits(target, dtype, instruction):
    program = default_program(matmul(16384, 768, 768, dtype, layout="nt", out=FLOAT32), target)
    source = codegen.emit(program, target)
    usage = link.assemble(source, target).usage
    assert instruction in source.text if instruction else "mma" not in source.text
    assert verify(program, target, usage, quick=True).ok
    assert not any(each.local_bytes for each in usage.values())


@pytest.mark.parametrize(
    "name", ["layer_norm", "window_norm", "half_stem", "nhwc", "half_nhwc", "half_tall", "half_joined"]
)
def test_nothing_but_constants_is_touched_before_the_wait_for_the_previous_kernel(name):
    family, make = ALL[name]
    kernel = kernel_of(make(), H100)
    for record in varied(kernel, H100, family, 4):
        for launch in schedule.lower(kernel, record, H100).launches:
            statements = list(walk(launch.body))
            waits = [n for n, s in enumerate(statements) if isinstance(s, Intrinsic) and s.name == "await_inputs"]
            early = statements[: waits[0]] if waits else []
            touched = {load.buffer for s in early for load in loads(*expressions(s))}
            touched |= {region.buffer for s in early if isinstance(s, Intrinsic) for region in s.regions}
            assert all(buffer.constant for buffer in touched if buffer.scope == "global")


@pytest.mark.parametrize("target", [MALI, T4, H100], ids=lambda target: target.arch)
@pytest.mark.parametrize(
    ("family", "make"),
    [
        ("contract", lambda: matmul(1021, 1019, 1031)),
        ("contract", lambda: conv(224, 3, 64, 7, 2)),
        ("map", lambda: matmul(3444736, 4, 1)),
        ("window", lambda: depthwise((8, 28, 28), 96, [(7, 1, 1, 3, 3)] * 2)),
        ("reduce", lambda: reduce.reduce("sum", operand((1 << 22,)))),
        ("row", lambda: nn.softmax(operand((16384, 1024)))),
    ],
)
def test_the_default_comes_from_the_family_that_suits(family, make, target):
    assert schedule.default(kernel_of(make(), target), target).family == family


def test_a_softmax_reads_its_row_once_and_raises_it_once():
    text = codegen.emit(default_program(nn.softmax(operand((16384, 1024))), T4), T4).text
    assert text.count("in0[") == 1 and text.count("expf(") == 1


def test_constant_operands_are_packed_at_build_time():
    program = default_program(matmul(509, 1021, 127, constant=True), T4)
    (packing,) = program.packings
    assert packing.outputs[0] in program.launches[-1].buffers
    assert not set(packing.inputs) & {buffer for launch in program.launches for buffer in launch.buffers}


def test_an_ordered_reduction_before_a_row_of_writes_keeps_its_order(opencl):
    last = CASES["ordered"][1]()
    x = last.producers[0]
    kernel = kernel_of(tensor.compute(x.shape, lambda i, j: x[i, j] - last[i], "y"), MALI)
    check(kernel, varied(kernel, MALI, "reduce", 1), MALI, opencl)
