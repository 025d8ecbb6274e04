"""The `tiles` family: every value of every knob gives a proved program and the right answer."""

import math
import platform
from dataclasses import replace

import numpy as np
import pytest

from compiler import graph, reference, runtime, schedule, verify
from compiler.compilation import choose_default
from compiler.ir import arith
from compiler.ir.dtype import BFLOAT16, FLOAT32, INT32, DType
from compiler.ir.tensor import compute, constant
from compiler.ir.unfused import parts_of
from compiler.ops import linalg, nn
from compiler.targets.profiles import PROFILES
from tests.families_gpu import sizes
from tests.schedule import attentions
from tests.schedule.test_cpu import activated, covering, given, kernel_of, numbers
from tests.schedule.tiles import tile_target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")
B, U8, I8 = BFLOAT16, DType.UINT8, DType.INT8


def operand(shape, dtype, fixed):
    return constant(numbers(shape, dtype), "w") if fixed else given(*shape, dtype=dtype)


def product(left, right, a=B, b=B, fixed=True, **options):
    return linalg.matmul(given(*left, dtype=a), operand(right, b, fixed), dtype=FLOAT32 if a is B else INT32, **options)


def conv(image, filters, size=3, step=1, pad=1, gap=1, a=B, b=B, fixed=True, **options):
    x, w = given(*image, dtype=a), operand(filters, b, fixed)
    slides = [nn.Window(size, step, gap, pad, pad)] * (len(image) - 2)
    return nn.conv(x, w, slides, dtype=FLOAT32 if a is B else INT32, **{"channels_last": True, **options})


def rounded(x):
    return compute(x.shape, lambda *at: arith.cast(x[at], B), "rounded")


def joined_planes():
    """An image whose prologue tests its channel and its group."""
    x, z = given(1, 9, 40, 6), given(1, 9, 40, 1)
    both = compute(x.shape, lambda n, y, i, c: arith.select(c < 5, x[n, y, i, c], z[n, y, i, 0]), "both")
    filters = operand((3, 3, 3, 16), B, True)
    return nn.conv(rounded(both), filters, [nn.Window(3, 1, 1, 1, 1)] * 2, groups=2, channels_last=True, dtype=FLOAT32)


def with_residual(y):
    other = given(*y.shape, dtype=B)
    return compute(y.shape, lambda *at: arith.maximum(y[at] + arith.cast(other[at], FLOAT32), 0.0), "sum")


_FILTERED = "(T[1,8,{}] x) => (T[1,16,?,?] y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
CASES = {
    "whole tiles": lambda: with_residual(product((96, 128), (128, 192))),
    "primes": lambda: activated(product((67, 131), (131, 83))),
    "short steps": lambda: product((83, 144), (144, 104), U8, I8),
    "one row": lambda: product((1, 96), (96, 70)),
    "few columns": lambda: product((37, 12), (12, 7), I8, I8),
    "two inputs": lambda: product((3, 41, 70), (3, 70, 53), fixed=False),
    "transposed inputs": lambda: product((2, 72, 23), (2, 37, 72), I8, U8, False, transpose_a=True, transpose_b=True),
    "unsigned bytes": lambda: product((33, 130), (130, 49), U8, U8, False),
    "weights on the left": lambda: linalg.matmul(operand((29, 40), B, True), given(40, 19, dtype=B), dtype=FLOAT32),
    "rounded input": lambda: linalg.matmul(rounded(given(35, 64)), operand((64, 48), B, True), dtype=FLOAT32),
    "padded": lambda: with_residual(conv((2, 9, 11, 32), (3, 3, 32, 40))),
    "strided": lambda: conv((1, 15, 12, 68), (3, 3, 68, 36), step=2, a=U8, b=I8),
    "strided points": lambda: conv((1, 13, 14, 64), (1, 1, 64, 32), 1, 2, 0),
    "dilated": lambda: conv((1, 9, 8, 12), (3, 3, 12, 20), gap=3, pad=3),
    "unpadded": lambda: conv((1, 10, 9, 16), (3, 3, 16, 24), pad=0, fixed=False),
    "stem": lambda: conv((1, 3, 30, 41), (32, 3, 7, 7), 7, 2, 3, channels_last=False),
    "byte stem": lambda: conv((1, 21, 20, 3), (3, 3, 3, 32), step=2, a=U8, b=I8),
    "joined planes": joined_planes,
    "patches": lambda: conv((1, 3, 16, 24), (20, 3, 4, 4), 4, 4, 0, channels_last=False),
    "groups": lambda: conv((1, 7, 7, 32), (3, 3, 8, 32), groups=4),
    "one dimension": lambda: conv((2, 75, 20), (5, 20, 33), 5, 3, 2),
    "three dimensions": lambda: conv((1, 6, 7, 8, 8), (3, 3, 3, 8, 16), step=2, a=I8, b=I8),
}

SIZED = {
    "rows with gaps": sizes.MODELS["short"],
    "few rows": sizes.MODELS["few_rows"],
    "terms": sizes.MODELS["gram"],
    "lines": (_FILTERED.format("h,9"), {"w": (16, 8, 3, 3)}, "h=2..16", {}),
    "pixels": (_FILTERED.format("h,w"), {"w": (16, 8, 3, 3)}, "h=2..6 w=2..9", {}),
}


@pytest.fixture(scope="module")
def target():
    with tile_target() as found:
        yield found


def check(kernel, target, inputs, picks=2):
    with np.errstate(invalid="ignore"):
        (want,) = reference.run_kernel(kernel, inputs)
    schedules = [c.schedule for c in schedule.candidates(kernel, target) if c.schedule.family == "tiles"]
    for pick in covering(schedules, picks):
        program = schedule.lower(kernel, pick, target)
        unproved = [one for one in verify.verify(program, target).checks if one.status in ("failed", "undecided")]
        assert not unproved, pick.knobs
        (got,) = runtime.run_program(program, target, inputs)
        tolerance = 1e-5 * np.abs(want[np.isfinite(want)]).max() if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, 0, tolerance, err_msg=str(pick.knobs))


def inputs_of(kernel):
    return [numbers((buffer.size,), buffer.dtype) for buffer in kernel.inputs]


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_proved_and_right(name, target):
    kernel = kernel_of(CASES[name](), target)
    check(kernel, target, inputs_of(kernel))


@pytest.mark.parametrize("name", ["primes", "stem"])
def test_a_nan_reaches_only_the_sums_that_it_is_part_of(name, target):
    kernel = kernel_of(CASES[name](), target)
    inputs = inputs_of(kernel)
    inputs[0][[0, 131, 777, -1]] = np.nan
    check(kernel, target, inputs, 1)


@pytest.mark.parametrize("name", SIZED)
def test_only_what_is_in_use_reaches_the_answer(name, target):
    narrow, device, taken = replace(target, precision="bf16"), runtime.find_device("cpu"), 0
    for kernel in [call.kernel for call in graph.build(sizes.workloads_of(*SIZED[name])[-1], narrow).calls]:
        schedules = [c.schedule for c in schedule.candidates(kernel, narrow) if c.schedule.family == "tiles"]
        # Sums that are rounded again may differ in their last place, so they are stored as they are.
        wide = {buffer: replace(buffer, dtype=FLOAT32) for buffer in kernel.outputs}
        writes = tuple(replace(w, buffer=wide[w.buffer], value=unrounded_result(w.value)) for w in kernel.writes)
        if schedules:
            kernel = replace(kernel, outputs=tuple(wide.values()), writes=writes)
            sizes.check(kernel, list(covering(schedules, 2)), narrow, device)
            taken += 1
    assert taken


def unrounded_result(value):
    return arith.cast(value.args[0] if value.dtype is B and value.args[0].dtype is FLOAT32 else value, FLOAT32)


def test_weights_of_four_bits_are_not_packed_as_bytes():
    w = constant(numbers((64, 64), I8).clip(-8, 7).astype(DType.INT4.numpy), "w")
    kernel = kernel_of(linalg.matmul(given(32, 64, dtype=U8), w, dtype=INT32), PROFILES["amx"])
    assert "tiles" not in schedule.choices(kernel, PROFILES["amx"])


def test_rungs_pack_their_weights_alike_whatever_is_tuned_or_excluded():
    amx = replace(PROFILES["amx"], precision="bf16")
    text, weights, *_ = sizes.MODELS["dense"]
    packings = set()
    for workload in sizes.workloads_of(text, weights, "b=1 n=1..200", {}):
        kernel = max((call.kernel for call in graph.build(workload, amx).calls), key=lambda kernel: kernel.flops)
        reachable = [c.schedule for c in schedule.candidates(kernel, amx) if math.isfinite(c.estimate)]
        assert {one.family for one in reachable} == {"tiles"}
        packings |= {each.hash for one in covering(reachable, 2) for each in schedule.lower(kernel, one, amx).packings}
        assert choose_default(kernel, amx, ["tiles"]).lowered.schedule.family == "contract"
    assert len(packings) == 1


@pytest.mark.parametrize("name", ["primes", "keep", "padded", "window"])
def test_attention_takes_its_products_on_tiles(name, target):
    narrow, case = replace(target, precision="bf16"), attentions.CASES[name]
    chain = attentions.attention(narrow, **case)
    inputs = attentions.inputs_of(chain, (case["queries"], case["keys"]))
    (want,) = reference.run_kernel(chain, inputs)
    schedules = [one.schedule for one in schedule.candidates(chain, narrow) if one.schedule.knobs.get("tiles")]
    for pick in covering(schedules, 1):
        program = schedule.lower(chain, pick, narrow)
        assert not [one for one in verify.verify(program, narrow).checks if one.status in ("failed", "undecided")]
        (got,) = runtime.run_program(program, narrow, inputs)
        np.testing.assert_allclose(got, want, 0, 3e-2, err_msg=str(pick.knobs))


def test_attention_on_tiles_sees_only_the_keys_in_use(target):
    narrow = replace(target, precision="bf16")
    workload = sizes.workloads_of(*sizes.MODELS["decoding"][:2], "b=1 new=17..40 past=0..150", sizes.STATE)[-1]
    (chain,) = [call.kernel for call in graph.build(workload, narrow).calls if len(parts_of(call.kernel)) > 1]
    schedules = [one.schedule for one in schedule.candidates(chain, narrow) if one.schedule.knobs.get("tiles")]
    sizes.check(chain, list(covering(schedules, 1)), narrow, runtime.find_device("cpu"), error=1e-2)
