"""What `--precision fp16` rounds, and what it leaves in float32."""

from dataclasses import replace

import numpy as np
import pytest

from compiler import graph, reference
from compiler.ir.dtype import FLOAT16
from compiler.targets.profiles import PROFILES
from tests.onnx import models
from tests.onnx.models import normal

HALF = replace(PROFILES["avx2"], precision="fp16")
ONE, ZERO = np.array([1]), np.array([0])


def narrow(text, inputs, keep=(), **weights):
    """The graph, its outputs by the kernels' reference, and the outputs in float32."""
    (workload,) = models.read(models.model(text, **weights)).workloads
    built = graph.build(workload, HALF, keep)
    memory = {**built.constants, **{port.buffer: inputs[port.name] for port in built.inputs}}
    for call in built.calls:
        memory.update(zip(call.outputs, reference.run_kernel(call.kernel, [memory[b] for b in call.inputs])))
    return built, [memory[port.buffer].reshape(port.shape) for port in built.outputs], models.evaluate(workload, inputs)


def assert_near(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-3 * np.abs(theirs).max())


def stored_narrow(built):
    return {held.name for buffer, held in built.stored.items() if buffer.dtype is FLOAT16}


@pytest.mark.parametrize(
    ("kind", "angle"),
    [
        ("int64", "p = Cast<to=1>(position)  angle = MatMul(p, rates)"),
        ("int32", "p = Cast<to=1>(position)  half = Mul(p, rates)  angle = Add(half, half)"),
        ("float", "angle = MatMul(position, rates)"),
    ],
)
def test_far_positions_give_the_right_angles(kind, angle):
    text = f"({kind}[4,1] position) => (float[4,32] c, float[4,32] s) {{ {angle}  c = Cos(angle)  s = Sin(angle) }}"
    position = np.array([[3], [500], [2101], [6003]], {"float": np.float32}.get(kind, kind))
    built, got, wanted = narrow(text, {"position": position}, rates=np.float32(1e5 ** (-np.arange(32) / 32))[None])
    assert_near(got, wanted)
    assert all(found.code == "precision" and "angles" in found.message for found in built.findings)


@pytest.mark.parametrize("grown", ["Mul(x, x)", "Pow(x, two)", "Exp(small)"])
def test_squares_and_exponentials_reach_their_sums_whole(grown):
    text = f"""(float[4,64] x) => (float[4,1] rows, float[1,64] columns) {{
        small = Div(x, many)  s = {grown}  rows = ReduceSum(s, one)  columns = ReduceSum(s, zero) }}"""
    x = normal(4, 64)
    x[0, 7] = 1000
    _, got, wanted = narrow(text, {"x": x}, two=np.float32(2), many=np.float32(50), one=ONE, zero=ZERO)
    assert_near(got, wanted)


@pytest.mark.parametrize("never", [-65504, -1e5, -1e9, -1e30, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    "masking", ["m = Where(keep, s, never)", "b = Where(keep, nothing, never)  m = Add(s, b)", "m = Add(s, given)"]
)
def test_a_mask_of_any_size_works_even_on_a_whole_row(masking, never):
    text = f"""(float[8,32] x, bool[8,8] keep, float[8,8] given) => (float[8,32] y) {{
        t = Transpose(x)  s = MatMul(x, t)  {masking}  p = Softmax(m)  y = MatMul(p, x) }}"""
    keep = np.tri(8, k=-1, dtype=bool)
    inputs = {"x": normal(8, 32) / 4, "keep": keep, "given": np.where(keep, 0, never).astype(np.float32)}
    built, got, wanted = narrow(text, inputs, never=np.float32(never), nothing=np.float32(0))
    assert_near(got, wanted)
    assert "p" in stored_narrow(built)


LAYERS = """(float[4,32] x) => (float[4,32] y) {
    [first] a = MatMul(x, w)  [gate] r = Relu(a)  [second] b = MatMul(r, w)  [squash] t = Tanh(b)
    [third] y = MatMul(t, w) }"""


def test_an_overflow_shows():
    text = "(float[4,32] x) => (float[4,32] y) { a = MatMul(x, w)  y = MatMul(a, small) }"
    _, (got,), (wanted,) = narrow(text, {"x": normal(4, 32) * 300}, w=normal(32, 32) * 300, small=normal(32, 32) / 1e4)
    assert np.isfinite(wanted).all() and not np.isfinite(got).any()


def test_weights_beyond_the_range_are_not_rounded():
    text = "(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }"
    built, got, wanted = narrow(text, {"x": normal(4, 32)}, w=normal(32, 32) * 1e5)
    assert_near(got, wanted)
    assert "huge constant" in built.findings[0].message


@pytest.mark.parametrize(
    ("keep", "narrowed", "narrow_weights"),
    [
        ((), {"r", "t"}, [True, True, True]),
        (("r",), {"t"}, [True, False, True]),
        (("sec*",), {"t"}, [True, False, True]),
        (("third", "first"), {"r"}, [False, True, False]),
        (("*",), set(), [False, False, False]),
    ],
)
def test_a_kept_tensor_is_never_rounded_and_a_kept_node_rounds_nothing(keep, narrowed, narrow_weights):
    built, _, _ = narrow(LAYERS, {"x": normal(4, 32)}, keep, w=normal(32, 32))
    assert stored_narrow(built) == narrowed and not built.findings
    assert [call.kernel.inputs[1].dtype is FLOAT16 for call in built.calls] == narrow_weights


def test_ordinary_activations_and_clips_stay_narrow():
    text = """(float[4,32] x) => (float[4,32] y, float[4,1] mean) {
        a = MatMul(x, w)  c = Clip(a, nothing, top)  b = MatMul(c, w)  g = Sigmoid(b)  s = Mul(b, g)
        mean = ReduceMean(s, one)  y = MatMul(s, w) }"""
    weights = {"w": normal(32, 32), "nothing": np.float32(0), "top": np.finfo(np.float32).max, "one": ONE}
    built, _, _ = narrow(text, {"x": normal(4, 32)}, **weights)
    assert stored_narrow(built) == {held.name for held in built.stored.values()} >= {"c", "s"}


def test_bfloat16_keeps_the_scores_of_a_softmax_wide_and_not_what_a_gate_raises():
    text = """(float[8,32] x) => (float[8,32] y) {
        a = MatMul(x, w)  gate = Sigmoid(a)  b = MatMul(gate, w)  [scores] s = MatMul(b, v)  p = Softmax(s)
        y = MatMul(p, w) }"""
    (workload,) = models.read(models.model(text, w=normal(32, 32), v=normal(32, 32, seed=1))).workloads
    built = graph.build(workload, replace(HALF, precision="bf16"))
    types = {held.name: buffer.dtype for buffer, held in built.stored.items()}
    assert types == {"gate": "bfloat16", "b": "bfloat16", "s": "float32", "p": "bfloat16"}
    assert [(found.node, "softmax" in found.message) for found in built.findings] == [("scores", True)]
