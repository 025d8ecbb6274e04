"""Narrow types on CPUs: integer products are exact, and weights stay as small as they came."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from compiler import codegen, graph, link, reference, runtime, schedule, verify
from compiler.ir import arith
from compiler.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.tensor import Workload, compute, constant, topological
from compiler.link.plan import used_buffers
from compiler.link.shipped.model import load
from compiler.ops import linalg, nn
from compiler.schedule.cpu import exact_transforms, tile
from compiler.targets.cpus import CPUS, X86, cpu_target
from compiler.targets.profiles import PROFILES, parse_target
from tests.graph.quantised import DECODED, INTEGER, Network, assert_same, case
from tests.link import models
from tests.link.test_other_machines import ARM, ARM_CC, arm_tools  # noqa: F401
from tests.schedule.test_cpu import conv, covering, given, kernel_of
from tests.support import require


@pytest.fixture(scope="module")
def host():
    """Without AMX, whose family has its own tests."""
    target = runtime.find_device("cpu").target
    return replace(target, threads=2, features=tuple(name for name in target.features if "amx" not in name))


def check_schedules(kernel, inputs, target, most=3):
    (want,) = reference.run_kernel(kernel, inputs)
    schedules = [one.schedule for one in schedule.candidates(kernel, target)]
    for pick in dict.fromkeys([schedules[0], *covering(schedules, most)]):
        program = schedule.lower(kernel, pick, target)
        assert all(check.status not in ("failed", "undecided") for check in verify.verify(program, target).checks), pick
        (got,) = runtime.run_program(program, target, inputs)
        if want.dtype.itemsize == 1:
            steps = abs(got.astype(int) - want)
            assert steps.max() <= 1 and steps.mean() < 0.005, pick
        else:
            assert_same(got, want)
    return want


@pytest.mark.parametrize("name", INTEGER | DECODED)
def test_every_kernel_is_proved_and_right(name, host):
    workload, inputs, answer = case(name)
    built = graph.build(workload, host)
    arrays = {**built.constants, **{port.buffer: x for port, x in zip(built.inputs, inputs)}}
    for call in built.calls:
        operands = [arrays[buffer] for buffer in call.inputs]
        arrays[call.outputs[0]] = check_schedules(call.kernel, operands, host, 2 * (call is built.calls[-1]))
    assert_same(arrays[built.outputs[0].buffer], answer)


@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_bytes_do_not_saturate(weight, host):
    y = linalg.matmul(given(7, 64, dtype=UINT8), constant(np.full((64, 32), weight, np.int8), "w"), dtype=INT32)
    inputs = [np.full(7 * 64, 255, np.uint8), np.full(64 * 32, weight, np.int8)]
    assert (check_schedules(kernel_of(y, host), inputs, host, 1) == 64 * 255 * weight).all()


@pytest.mark.parametrize(("stride", "patch"), exact_transforms.PATCHES)
def test_no_transformed_byte_overflows_int16(stride, patch):
    sides, points = exact_transforms.PATCHES[stride, patch], (patch - 1) * stride + 3

    def matrix(transform, count):
        units = [[arith.const(value, INT32) for value in row] for row in np.eye(count, dtype=int)]
        return np.array([[weight.value for weight in transform(unit)] for unit in units])

    inputs = np.kron(*[matrix(side.from_inputs, points) for side in sides])
    taps = np.kron(*[matrix(side.from_taps, 3) for side in sides])
    for weights, (low, high) in ((inputs, UINT8.limits), (inputs, INT8.limits), (taps, INT8.limits)):
        assert np.maximum(weights * low, weights * high).sum(0).max() < 2**15
        assert np.minimum(weights * low, weights * high).sum(0).min() >= -(2**15)


@pytest.mark.parametrize(("stride", "channels", "patches"), [(1, 456, {2, 4}), (1, 458, {2}), (2, 22, {2, 4})])
def test_winograd_is_exact_on_the_largest_sums_that_it_takes(stride, channels, patches, host):
    target = replace(host, features=PROFILES["avx2"].features, vector_bytes=32, vector_registers=16)
    require(set(target.features) <= set(host.features), "needs AVX2")
    w = Network().integers((3, 3, channels, 19), INT8)
    w[..., 0], w[..., 1] = -128, 127
    x = Network().integers((1, 7 * stride, 9 * stride + 1, channels), UINT8)
    x[:, :4] = 255
    kernel = kernel_of(
        conv(given(*x.shape, dtype=UINT8), constant(w, "w"), step=stride, channels_last=True, dtype=INT32), target
    )
    picks = [one.schedule for one in schedule.candidates(kernel, target) if one.schedule.family == "winograd"]
    assert {pick.knobs["patch"] for pick in picks} == patches
    for pick in covering(picks, 2):
        (got,) = runtime.run_program(schedule.lower(kernel, pick, target), target, [x, w])
        np.testing.assert_array_equal(got, reference.run_kernel(kernel, [x, w])[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: linalg.matmul(given(13, 71, dtype=BFLOAT16), given(71, 37, dtype=BFLOAT16), dtype=FLOAT32),
        lambda: conv(
            given(1, 9, 8, 6, dtype=BFLOAT16),
            constant(np.zeros((3, 3, 6, 20), BFLOAT16.numpy), "w"),
            channels_last=True,
            dtype=FLOAT32,
        ),
    ],
)
def test_bfloat16_products_are_right(build, host):
    kernel, rng = kernel_of(build(), host), np.random.default_rng(0)
    check_schedules(kernel, [rng.standard_normal(b.size).astype(b.dtype.numpy) for b in kernel.inputs], host)


@pytest.mark.parametrize("cpu", ["haswell", "cascadelake"])
@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.conv(net.image(64), 64),
        lambda net: net.conv(net.input(1, 64, 14, 14), 64),
        lambda net: nn.conv_transpose(net.image(64), net.weights(64, 64, 3, 3, axis=1), [nn.Window(3, 3, 1, 1)] * 2),
        lambda net: linalg.matmul(net.input(40, 200), net.weights(128, 200, axis=1, block=32), transpose_b=True),
    ],
)
def test_no_schedule_widens_quantised_weights(build, cpu):
    target, net = cpu_target(cpu, X86, cpu, CPUS[X86][cpu]), Network()
    y = build(net)
    calls = graph.build(Workload("test", tuple(net.given), (y,), ("y",)), target).calls
    kernel = max((call.kernel for call in calls), key=lambda kernel: kernel.flops)
    for pick in covering([one.schedule for one in schedule.candidates(kernel, target)]):
        read = used_buffers(schedule.lower(kernel, pick, target))
        assert sum(b.bytes for b in read if b.constant) <= 1.3 * sum(b.bytes for b in kernel.inputs if b.constant), pick


@pytest.mark.parametrize("rows", [1, 40])
def test_shared_float16_weights_keep_the_tile_of_stored_schedules(rows, host):
    w = np.random.default_rng(0).standard_normal((48, 120)).astype(np.float16)
    kernel = kernel_of(linalg.matmul(given(rows, 48, dtype=DType.FLOAT16), constant(w, "w"), dtype=FLOAT32), host)
    kernel = kernel.on({buffer: replace(buffer, shared=True) for buffer in kernel.inputs if buffer.constant})
    picks = (one.schedule for one in schedule.candidates(kernel, host))
    shape = tile.shared_shape(host, rows, 120, FLOAT32)
    pick = next(one for one in picks if (one.knobs["rows"], one.knobs["vectors"], one.knobs["b"]) == (*shape, "panels"))
    (got,) = runtime.run_program(schedule.lower(kernel, pick, host), host, [w[:rows, :48], w])
    assert_same(got, w[:rows, :48].astype(np.float32) @ w)


@pytest.mark.parametrize(("words", "dtype"), [(512, DType.UINT4), (499, DType.UINT4), (512, INT8)])
def test_a_table_that_is_also_the_head_is_stored_once(words, dtype, host, tmp_path):
    net = Network()
    table, ids = net.weights(words, 256, axis=1, dtype=dtype, block=32, zeros=True), net.input(2, dtype=UINT8)
    rows = compute((2, 256), lambda i, k: arith.apply("tanh", table[ids[i], k]), "rows")
    y = linalg.matmul(rows, table, transpose_b=True)
    models.build(tmp_path, host, Workload("tied", (ids,), (y,), ("y",)))
    assert_same(load(tmp_path).run({ids.name: net.given[ids]})["y"], reference.evaluate([y], net.given)[0])
    whole = sum(t.size * t.dtype.bits // 8 for t in topological([y]) if t.data is not None)
    assert json.loads((tmp_path / "manifest.json").read_text())["memory"]["weights_bytes"] < 1.1 * whole


@pytest.mark.parametrize(
    ("cpu", "types", "product"),
    [
        ("cooperlake", (BFLOAT16, BFLOAT16), "vdpbf16ps.*zmm"),
        ("neoverse-n1", (INT8, INT8), r"\bsdot"),
        ("neoverse-n1", (UINT8, UINT8), "udot"),
        ("neoverse-v1", (INT8, UINT8), "usdot"),
    ],
)
def test_a_cpu_uses_its_dot_product(cpu, types, product):
    target, total = parse_target(f"llvm -mcpu={cpu}")[0], FLOAT32 if types[0].is_float else INT32
    kernel = kernel_of(
        linalg.matmul(given(61, 256, dtype=types[0]), given(256, 97, dtype=types[1]), dtype=total), target
    )
    source = codegen.emit(schedule.lower(kernel, schedule.default(kernel, target), target), target)
    assert re.search(product, link.assemble(source, target, listing=True).assembly)


@pytest.mark.parametrize(
    ("cpu", "name"),
    [
        ("neoverse-n1", "residual"),
        ("neoverse-n1", "depthwise"),
        ("cortex-a53", "padded"),
        ("cortex-a53", "4 bits, by rows"),
    ],
)
def test_arms_kernels_are_right(arm_tools, tmp_path, cpu, name):  # noqa: F811
    workload, inputs, answer = case(name)
    models.build(tmp_path, parse_target(f"llvm -mcpu={cpu}")[0], workload)
    assert_same(models.run_example([*ARM, models.compile_example(tmp_path, ARM_CC)], tmp_path, inputs), answer)
