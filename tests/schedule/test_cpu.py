"""The CPU families: every value of every knob gives a proved program and the right answer."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from compiler import codegen, graph, link, reference, runtime, schedule, verify
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32, FLOAT64, INT32, DType
from compiler.ir.expr import Reducer, Var
from compiler.ir.tensor import Workload, axis, compute, constant, define, placeholder, reduce, reduce_with, topological
from compiler.ops import linalg, nn
from compiler.targets.cpus import CPUS, X86, cpu_target
from compiler.targets.profiles import PROFILES


def numbers(shape, dtype=FLOAT32):
    values = np.random.default_rng(list(shape)).standard_normal(shape)
    return (values * (1 if dtype.is_float else 40)).clip(-127, 127).astype(dtype.numpy)


def given(*shape, dtype=FLOAT32):
    return placeholder(shape, dtype, f"x{len(shape)}_{shape[0]}_{shape[-1]}")


def weights(*shape):
    return constant(numbers(shape), "w")


def bytes_product(m, k, n, left=DType.UINT8, right=DType.INT8):
    return linalg.matmul(given(m, k, dtype=left), given(k, n, dtype=right), dtype=INT32)


def turned(x):
    return compute(x.shape[::-1], lambda i, j: x[j, i] + 1, "turned")


def activated(y):
    return compute(y.shape, lambda *at: arith.apply("tanh", y[at] / 16), "activated")


def conv(x, w, size=3, step=1, pad=1, gap=1, **options):
    return nn.conv(x, w, [nn.Window(size, step, gap, pad, pad)] * 2, **options)


def total(x, kept):
    axes = [axis("a", extent) for extent in x.shape]
    return define(
        [axes[dim] for dim in kept], reduce("sum", x[axes], [a for n, a in enumerate(axes) if n not in kept]), "t"
    )


def last_positive(x):
    """A reduction whose order matters."""
    left, right, k = Var("left", dtype=FLOAT32), Var("right", dtype=FLOAT32), axis("k", x.shape[0])
    last = Reducer("last", (left,), (right,), (arith.select(right > 0, right, left),), (arith.lift(0.0),), False)
    return define([], reduce_with(last, [x[k]], [k])[0], "last")


CASES = {
    "primes": ("contract", lambda: activated(linalg.matmul(given(67, 523), given(523, 43)))),
    "both transposed": ("contract", lambda: linalg.matmul(given(2, 514, 23), given(2, 37, 514), True, True)),
    "constant weights": ("contract", lambda: linalg.matmul(given(25, 520), weights(520, 77))),
    "heavy epilogue": ("contract", lambda: activated(linalg.matmul(given(50, 12), weights(12, 200)))),
    "constant on the left": ("contract", lambda: linalg.matmul(weights(29, 40), given(40, 9))),
    "int8": (
        "contract",
        lambda: linalg.matmul(given(9, 71, dtype=DType.INT8), given(71, 17, dtype=DType.INT8), dtype=INT32),
    ),
    "unsigned by signed bytes": ("contract", lambda: bytes_product(9, 71, 49)),
    "signed by unsigned bytes": ("contract", lambda: bytes_product(33, 40, 3, DType.INT8, DType.UINT8)),
    "byte planes": (
        "contract",
        lambda: conv(given(1, 9, 8, 9, dtype=DType.UINT8), given(12, 9, 3, 3, dtype=DType.INT8), dtype=INT32),
    ),
    "int8 planes": (
        "contract",
        lambda: conv(given(1, 5, 8, 9, dtype=DType.INT8), given(12, 5, 3, 3, dtype=DType.INT8), dtype=INT32),
    ),
    "float16": (
        "contract",
        lambda: linalg.matmul(given(9, 70, dtype=FLOAT16), given(70, 19, dtype=FLOAT16), dtype=FLOAT32),
    ),
    "float64": (
        "contract",
        lambda: linalg.matmul(given(9, 70, dtype=FLOAT64), given(19, 70, dtype=FLOAT64), False, True),
    ),
    "strided planes": ("contract", lambda: conv(given(1, 3, 21, 32), given(10, 3, 5, 5), 5, 2, 2)),
    "dilated channels": (
        "contract",
        lambda: conv(given(2, 9, 8, 12), weights(3, 3, 12, 20), gap=2, channels_last=True),
    ),
    "winograd planes": ("winograd", lambda: activated(conv(given(2, 17, 9, 11), given(19, 17, 3, 3)))),
    "winograd channels": ("winograd", lambda: conv(given(1, 7, 13, 140), weights(3, 3, 140, 44), channels_last=True)),
    "winograd unpadded": (
        "winograd",
        lambda: conv(given(1, 10, 7, 16), given(3, 3, 16, 24), pad=0, channels_last=True),
    ),
    "depthwise": ("map", lambda: conv(given(1, 9, 15, 20), weights(3, 3, 1, 20), groups=20, channels_last=True)),
    "pooling": ("map", lambda: nn.pool("max", given(1, 2, 9, 53), [nn.Window(3, 2, 1, 1, 1)] * 2)),
    "transpose": ("map", lambda: turned(given(37, 21))),
    "short rows": ("map", lambda: linalg.matmul(given(1001, 1), given(1, 3))),
    "softmax": ("row", lambda: nn.softmax(activated(given(7, 83)))),
    "layer norm": ("row", lambda: nn.standardize(given(5, 3, 6), [1, 2], 1e-5)),
    "matrix by vector": ("reduce", lambda: linalg.matmul(given(1, 1031), given(11, 1031), transpose_b=True)),
    "column sums": ("reduce", lambda: total(given(8209, 5), [1])),
    "in order": ("reduce", lambda: last_positive(given(70_001))),
}


@pytest.fixture(scope="module")
def host():
    return replace(runtime.find_device("cpu").target, threads=2)


def kernel_of(output, target):
    inputs = tuple(t for t in topological([output]) if t.body is None and t.data is None)
    calls = graph.build(Workload("test", inputs, (output,), ("y",)), target).calls
    return max((call.kernel for call in calls), key=lambda kernel: kernel.flops)


def covering(schedules, most=5):
    """A few schedules that between them have as many of the knobs' values as they can, names before numbers."""
    schedules, seen = random.Random(0).sample(schedules, len(schedules)), set()

    def novelty(candidate):
        return sum(1 if type(value) is int else 5 for _, value in candidate.knobs.items() - seen)

    while most and novelty(pick := max(schedules, key=novelty)):
        seen.update(pick.knobs.items())
        most -= 1
        yield pick


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_proved_and_right(name, host):
    family, build = CASES[name]
    kernel = kernel_of(build(), host)
    inputs = [numbers((buffer.size,), buffer.dtype) for buffer in kernel.inputs]
    (want,) = reference.run_kernel(kernel, inputs)
    schedules = [c.schedule for c in schedule.candidates(kernel, host) if c.schedule.family == family]
    assert schedules
    for pick in covering(schedules):
        program = schedule.lower(kernel, pick, host)
        unproved = [check for check in verify.verify(program, host).checks if check.status in ("failed", "undecided")]
        assert not unproved, pick.knobs
        (got,) = runtime.run_program(program, host, inputs)
        tolerance = 1e-4 * np.abs(want).max() if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, 0, tolerance, err_msg=str(pick.knobs))


@pytest.mark.parametrize(
    ("family", "build"),
    [
        ("contract", lambda: linalg.matmul(given(256, 512), given(512, 384))),
        ("winograd", lambda: conv(given(1, 28, 28, 128), weights(3, 3, 128, 128), channels_last=True)),
        ("map", lambda: conv(given(1, 56, 56, 144), weights(3, 3, 1, 144), groups=144, channels_last=True)),
        ("row", lambda: nn.softmax(given(512, 1024))),
        ("reduce", lambda: total(given(1 << 22), [])),
    ],
)
def test_the_default_comes_from_the_family_made_for_the_kernel(family, build):
    target = PROFILES["avx2"]
    assert schedule.default(kernel_of(build(), target), target).family == family


def test_many_threads_share_out_the_points_of_a_deep_convolution():
    target = replace(PROFILES["avx512"], threads=16)
    kernel = kernel_of(conv(given(1, 14, 14, 256), weights(3, 3, 256, 256), channels_last=True), target)
    best = next(one.schedule for one in schedule.candidates(kernel, target) if one.schedule.family == "winograd")
    assert best.knobs["by_points"]


@pytest.mark.parametrize(("profile", "product"), [("avx2", "vfmadd.*ymm"), ("avx512", "vfmadd.*zmm"), ("neon", "fmla")])
def test_a_tile_keeps_its_sums_in_registers(profile, product):
    target = PROFILES[profile]
    kernel = kernel_of(linalg.matmul(given(240, 256), weights(256, 384)), target)
    source = codegen.emit(schedule.lower(kernel, schedule.default(kernel, target), target), target)
    blocks = re.split(r"^\.LBB.*$", link.assemble(source, target, listing=True).assembly, flags=re.MULTILINE)
    busiest = max(blocks, key=lambda block: len(re.findall(product, block)))
    loop = re.split(r"^\s+(?:j|b\.|cbn?z)\w*\s", busiest, flags=re.MULTILINE)[0]
    assert len(re.findall(product, loop)) >= target.vector_registers * 5 // 8
    assert not re.search(r"mm\d+, -?\d*\(%rsp|\bst[rp]\s+q", loop)


@pytest.mark.parametrize(
    ("cpu", "product"),
    [("cascadelake", "vpdpbusd.*zmm"), ("alderlake", "vpdpbusd.*ymm"), ("haswell", "vpmaddwd.*ymm")],
)
def test_bytes_are_multiplied_several_at_a_time(cpu, product):
    target = cpu_target(cpu, X86, cpu, CPUS[X86][cpu])
    kernel = kernel_of(bytes_product(61, 256, 97), target)
    source = codegen.emit(schedule.lower(kernel, schedule.default(kernel, target), target), target)
    assert re.search(product, link.assemble(source, target, listing=True).assembly)
