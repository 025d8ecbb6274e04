"""bfloat16 and the integers of four bits in definitions."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from compiler import graph, reference, runtime
from compiler.compilation import compile
from compiler.frontend import upload
from compiler.options import Options
from compiler.targets.profiles import PROFILES

BF16 = ml_dtypes.bfloat16
A, B = (np.random.default_rng(seed).standard_normal((8, 8)).astype(BF16) for seed in (0, 1))
PRODUCTS = {
    "te": """import ml_dtypes
A, B = te.placeholder((8, 8), "bfloat16", name="A"), te.placeholder((8, 8), ml_dtypes.bfloat16, name="B")
k = te.reduce_axis((0, 8))
C = te.compute((8, 8), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))
most = te.const(ml_dtypes.finfo("bfloat16").max, "bfloat16")
D = te.compute((8, 8), lambda i, j: te.min(te.max(C[i, j], te.min_value("bfloat16")), most))""",
    "tvmscript": """from tvm.script import tir as T
@T.prim_func
def main(A: T.Buffer((8, 8), "bfloat16"), B: T.Buffer((8, 8), "bfloat16"), C: T.Buffer((8, 8), "bfloat16")):
    for i, j, k in T.grid(8, 8, 8):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.bfloat16(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]""",
    "relax": """from tvm.script import ir as I, relax as R
@I.ir_module
class Module:
    @R.function
    def main(A: R.Tensor((8, 8), "bfloat16"), B: R.Tensor((8, 8), "bfloat16")):
        return R.add(R.matmul(A, B), R.const(0, "bfloat16"))""",
    "relay": """from tvm import relay
A, B = relay.var("A", shape=(8, 8), dtype="bfloat16"), relay.var("B", shape=(8, 8), dtype="bfloat16")
f = relay.Function([A, B], relay.nn.dense(A, relay.transpose(B)) * relay.const(1, "bfloat16"))""",
}
NIBBLES = """x, w = te.placeholder((8,), name="x"), te.placeholder((8,), "{}", name="w")
twice = te.compute((8,), lambda i: w[i] + w[i])
y = te.compute((8,), lambda i: x[i] * twice[i].astype("float32"))"""


@pytest.fixture
def read(tmp_path):
    def reading(text, **constants):
        (tmp_path / "a.py").write_text(f"from tvm import te\n{text}\n")
        for name, array in constants.items():
            np.save(tmp_path / f"{name}.npy", array)
        files = {name: tmp_path / f"{name}.npy" for name in constants}
        return upload.read(tmp_path / "a.py", replace(Options(), constants=files))

    return reading


def run(reading, *inputs):
    assert reading.ready, reading.findings
    built = graph.build(reading.workloads[0], PROFILES["avx2"])
    memory = {**built.constants, **{port.buffer: x for port, x in zip(built.inputs, inputs, strict=True)}}
    for call in built.calls:
        memory.update(zip(call.outputs, reference.run_kernel(call.kernel, [memory[b] for b in call.inputs])))
    return memory[built.outputs[0].buffer].reshape(built.outputs[0].shape)


@pytest.mark.parametrize("language", PRODUCTS)
@pytest.mark.parametrize("saved", [B, B.view(np.uint16)], ids=["raw", "bits"])
def test_a_product_of_bfloat16_is_summed_wide_and_rounded_once(read, language, saved):
    got = run(read(PRODUCTS[language], B=saved), A)
    assert got.dtype == BF16 and np.array_equal(got, (A.astype(float) @ B.astype(float)).astype(BF16))


def test_the_two_narrow_floats_meet_in_float32(read):
    text = """a, b = te.placeholder((1,), "float16"), te.placeholder((1,), "bfloat16")
y = te.compute((1,), lambda i: a[i] + b[i])"""
    assert run(read(text), np.float16([1025]), np.array([2**17], BF16)) == 1025 + 2**17


@pytest.mark.parametrize(("dtype", "low"), [("int4", -8), ("uint4", 0)])
def test_a_constant_may_have_four_bits_and_what_is_made_of_it_wraps(read, dtype, low):
    w = low + 2 * np.arange(8)
    assert np.array_equal(run(read(NIBBLES.format(dtype), w=w), np.ones(8, np.float32)), (2 * w - low) % 16 + low)


def test_four_bits_that_are_computed_wrap_at_each_tensor(read):
    text = """x, k = te.placeholder((64,), "int8"), te.reduce_axis((0, 64))
twice = te.compute((64,), lambda i: x[i].astype("int4") + x[i].astype("int4"))
total = te.compute((1,), lambda i: te.sum(twice[k], axis=k))
y = te.compute((64,), lambda i: twice[i].astype("int32") * 100 + total[0].astype("int32"))"""
    x, target = np.arange(64, dtype=np.int8) // 3, runtime.find_device("cpu").target
    built, twice = graph.build(read(text).workloads[0], target), (2 * x.astype(int) + 8) % 16 - 8
    with runtime.Executable(built, compile([built], target).programs, target) as executable:
        assert np.array_equal(executable.run([x])[0], 100 * twice + (twice.sum() + 8) % 16 - 8)


@pytest.mark.parametrize(
    ("text", "constants", "words"),
    [
        (NIBBLES.format("int4"), {}, "the input w is int4"),
        (NIBBLES.format("int4"), {"w": np.arange(8) + 1}, "from -8 to 7"),
        ('x = te.placeholder((4,))\ny = te.compute((4,), lambda i: x[i].astype("uint4"))', {}, "Cast it to uint8"),
    ],
)
def test_four_bits_are_refused_where_they_cannot_be(read, text, constants, words):
    (found,) = read(text, **constants).findings
    assert words in f"{found.message} {found.hint}" and found.line
