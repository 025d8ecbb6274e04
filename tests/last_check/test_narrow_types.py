"""The last check of quantised and bfloat16 models passes what is right, and finds small faults."""

from dataclasses import replace
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from compiler.frontend.onnx import files, stepping
from compiler.frontend.onnx.operators import OPERATORS
from compiler.ir.dtype import BFLOAT16
from compiler.ir.tensor import constant
from compiler.last_check import comparing
from compiler.measure import answers
from compiler.ops.elementwise import elementwise
from tests.onnx import models

BF16 = ml_dtypes.bfloat16


def residual_network(save, depth=2):
    """Quantised convolutions with a residual, whose inner bytes are never stored, then a pool that is full of ties."""
    rng, lines = np.random.default_rng(0), ["q0 = QuantizeLinear(x, s, z)  d0 = DequantizeLinear(q0, s, z)"]
    weights = {"s": np.float32(0.05), "z": np.uint8(120), "t": np.float32(0.07), "ws": np.full(32, 5e-4, np.float32)}
    for n in range(1, depth + 1):
        weights[f"w{n}"] = rng.integers(-127, 128, (32, 32, 3, 3), np.int8)
        lines.append(
            f"""[widen{n}] f{n} = DequantizeLinear<axis=0>(w{n}, ws)
            [conv{n}] c{n} = Conv<pads=[1,1,1,1]>(d{n - 1}, f{n})
            i{n} = QuantizeLinear(c{n}, t, z)  [inner{n}] e{n} = DequantizeLinear(i{n}, t, z)
            a{n} = Add(e{n}, d{n - 1})  [round{n}] q{n} = QuantizeLinear(a{n}, s, z)
            d{n} = DequantizeLinear(q{n}, s, z)"""
        )
    lines.append(f"p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(d{depth})  r = QuantizeLinear(p, s, z)")
    lines.append("y = DequantizeLinear(r, s, z)")
    return save(f"(float[1,32,20,20] x) => (float[1,32,10,10] y) {{ {' '.join(lines)} }}", **weights)


def plant(monkeypatch, operator, name, position, change):
    """Our importer reads one input of one node wrongly."""
    right = OPERATORS[operator]

    def convert(node, *inputs):
        inputs = list(inputs)
        if node.proto.name == name:
            inputs[position] = change(inputs[position])
        return right.convert(node, *inputs)

    monkeypatch.setitem(OPERATORS, operator, replace(right, convert=convert))


def one_channel(factor):
    def change(scale):
        data = scale.data.copy()
        data.flat[5] *= factor
        return constant(data, scale.name)

    return change


def said(report):
    return [(found.severity, found.node) for found in report.findings if found.code in ("disagreement", "never-run")]


def test_a_right_quantised_model_passes_with_nothing_to_say(build, save):
    assert said(build(residual_network(save))) == []


@pytest.mark.parametrize("fault", ["zero point", "one scale", "padding"])
def test_a_fault_that_the_outputs_would_hide_is_found_in_its_layer(build, save, monkeypatch, fault):
    if fault == "zero point":
        plant(monkeypatch, "DequantizeLinear", "inner2", 2, lambda zero: constant(zero.data + np.uint8(1), "zero"))
    elif fault == "one scale":
        plant(monkeypatch, "DequantizeLinear", "widen2", 1, one_channel(1.02))
    else:
        integer_products = import_module("compiler.graph.passes.integer_products")

        def filled(product, operand, live, right=integer_products._Product._filled):
            is_hit = product.tensor.origin.node == "conv2" and operand.zero is not integer_products.NO_ZERO
            return right(product, replace(operand, zero=operand.zero + 1) if is_hit else operand, live)

        monkeypatch.setattr(integer_products._Product, "_filled", filled)
    report = build(residual_network(save))
    assert said(report) == [("error", "round2")]
    assert [one.ok for one in report.comparisons[0].outputs] == [True, False]


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_range_with_state_is_checked_by_layers_and_so_is_its_new_state(build, save, monkeypatch, is_planted):
    text = """(float[1,32] x, float[p,32] past) => (float[1,32] y, float[?,32] present) {
        q, s, z = DynamicQuantizeLinear(x)  m = MatMulInteger(q, w, z)  f = Cast<to=1>(m)  g = Mul(f, s)
        [scale] h = Mul(g, ws)  [append] present = Concat<axis=0>(past, h)  y = ReduceMax(present, first) }"""
    w = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
    if is_planted:
        plant(monkeypatch, "Mul", "scale", 1, one_channel(1.05))
    path = save(text, w=w, ws=np.full(32, 0.01, np.float32), first=[0])
    assert said(build(path, dim="p=0..4", state="past=present")) == [("error", "append")] * is_planted


def test_outputs_that_only_ties_move_apart_pass_with_a_note(build, save, monkeypatch):
    monkeypatch.setattr(comparing, "QUANTISED_TOLERANCE", -1)
    report = build(residual_network(save, 1))
    assert said(report) == [("note", None)] and report.comparisons[0].settled


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_model_with_only_its_weights_quantised_is_held_to_the_tolerance_of_floats(
    build, save, monkeypatch, is_planted
):
    rng = np.random.default_rng(0)
    text = """(float[4,64] x) => (float[4,48] y) {
        [widen] f = DequantizeLinear<axis=0, block_size=32>(w, scale)  [mix] y = MatMul(x, f) }"""
    path = save(text, w=rng.integers(-8, 8, (64, 48)).astype(ml_dtypes.int4), scale=1 + rng.random((2, 48), np.float32))
    if is_planted:
        plant(monkeypatch, "DequantizeLinear", "widen", 1, one_channel(1.05))
    assert said(build(path)) == [("error", "mix")] * is_planted


@pytest.mark.parametrize("case", ["right", "spread", "planted"])
def test_a_bfloat16_model_is_checked_against_onnx_runtime(build, save, monkeypatch, tmp_path, case):
    text = """(bfloat16[8,64] x) => (bfloat16[8,64] y) {
        [mix] a = MatMul(x, w)  [squash] b = Tanh(a)  [again] c = MatMul(b, w)  [soft] y = Softmax(c) }"""
    path, x = save(text, w=(models.normal(64, 64) / 6).astype(BF16)), models.normal(8, 64, seed=1).astype(BF16)
    if case == "planted":
        plant(monkeypatch, "Tanh", "squash", 0, lambda a: elementwise(lambda value: value * 1.2, a, name="squash"))
    samples = [tmp_path / f"{name}.npz" for name in ("raw", "bits", "floats")]
    for file, array in zip(samples, (x, x.view(np.uint16), x.astype(np.float32))):
        np.savez(file, x=array)
    if case == "spread":
        monkeypatch.setitem(answers.NARROW_TOLERANCES, BFLOAT16, -1)
    report = build(path, tuple(samples))
    assert said(report) == {"right": [], "spread": [("note", None)], "planted": [("error", "squash")]}[case]
    assert {(one.reference, one.outputs) for one in report.comparisons} == {
        ("ONNX Runtime", report.comparisons[0].outputs)
    }
    assert case != "right" or {row.dtype for row in report.tensors} == {"bfloat16"}


@pytest.mark.parametrize("signed", [np.uint8, np.int8])
def test_a_node_alone_multiplies_bytes_exactly(save, signed):
    model = files.load(save("(float[1] x) => (float[1] y) { y = Neg(x) }"))
    a, b = np.full((2, 64), np.iinfo(signed).max, signed), np.full((64, 3), 127, np.int8)
    node = helper.make_node("MatMulInteger", ["a", "b"], ["y"])
    assert (stepping.by_runtime(model, node, {"a": a, "b": b})["y"] == 64 * 127 * int(a[0, 0])).all()
    given = {"a": a, "b": b, "one": np.float32(1), "z": signed(0), "bz": np.int8(0)}
    given["s"] = np.float32(64 * 127 * int(a[0, 0]) / 100)
    node = helper.make_node("QLinearMatMul", ["a", "one", "z", "b", "one", "bz", "s", "z"], ["y"])
    (y,) = stepping.by_runtime(model, node, {name: np.asarray(value) for name, value in given.items()}).values()
    assert y.dtype == signed and (y == 100).all()


def test_weights_are_widened_only_when_they_are_needed(save):
    text = """(float[2] x) => (float[2] y) {
        f = DequantizeLinear(w, s)  g = DequantizeLinear(v, s)  h = Neg(g)  a = Mul(x, f)  y = Mul(a, h) }"""
    model = files.load(save(text, w=np.int8([1, 2]), v=np.int8([3, 4]), s=np.float32(2)))
    assert [name for step in stepping.steps(model, {"x": np.ones(2, np.float32)}) for name in step] == list("faghy")
