"""ONNX's backend interface. `python -m benchmarks.node_tests` runs all the node tests that are sampled here."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest

from benchmarks import node_tests
from compiler import onnx_backend
from tests.onnx.models import model, normal

# These once failed by a rounding.
DELICATE = {
    "test_attention_4d_causal_fp16",
    "test_geglu",
    "test_geglu_tanh",
    "test_logsoftmax_small_log_probability_float16_axis_0_expanded",
    "test_sce_small_loss_float32_mean",
}


def test_a_sample_of_the_node_tests_passes_or_is_refused():
    cases = node_tests.cases()
    sample = random.Random(0).sample(cases, 60) + [case for case in cases if case.name in DELICATE]
    results = {case.name: node_tests.run(case) for case in sample}
    assert {name: result for name, result in results.items() if result[0] not in node_tests.GOOD} == {}
    assert Counter(outcome for outcome, _ in results.values())["passed"] >= 40


def test_it_specialises_on_shapes_and_on_the_values_that_decide_them():
    prepared = onnx_backend.prepare(model("(float[n] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"))
    for size, shape in ((6, [2, 3]), (6, [3, 2]), (8, [2, 4]), (6, [2, 3])):
        x = normal(size)
        np.testing.assert_array_equal(prepared.run({"x": x, "shape": np.array(shape)})["y"], x.reshape(shape))


def test_an_output_may_be_an_input_a_constant_or_another_output():
    proto = model(
        "(float[2] x) => (float[2] x, float[2] w, float[2] y, float[2] y) { y = Neg(x) }", w=normal(2, seed=1)
    )
    x = normal(2)
    np.testing.assert_array_equal(onnx_backend.run_model(proto, x), [x, normal(2, seed=1), -x, -x])


def test_it_runs_one_node():
    (result,) = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [np.int32([5]), np.int32([7])])
    assert result.tolist() == [-2]


def test_an_unsupported_model_is_refused_when_it_is_prepared():
    with pytest.raises(onnx_backend.Refused, match=r"^unsupported: Bernoulli"):
        onnx_backend.prepare(model("(float[2] x) => (float[2] y) { y = Bernoulli(x) }"))


def test_wrong_inputs_are_named():
    prepared = onnx_backend.prepare(model("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    with pytest.raises(TypeError, match="'x' must be float32"):
        prepared.run([np.zeros(2)])
    with pytest.raises(ValueError, match="takes 1 inputs"):
        prepared.run([])
    with pytest.raises(onnx_backend.Refused, match=r"declares x: float32\[2\]"):
        prepared.run([normal(3)])


def test_an_output_whose_size_depends_on_the_data_comes_back_at_its_true_size():
    prepared = onnx_backend.prepare(model("(float[3] x) => (int64[1,?] at) { at = NonZero(x) }"))
    for x, positions in (([0, 2, 3], [[1, 2]]), ([0, 0, 0], [[]])):
        assert prepared.run([np.array(x, np.float32)])["at"].tolist() == positions
