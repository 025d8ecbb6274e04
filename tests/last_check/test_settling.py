from dataclasses import replace

import numpy as np
import onnx
import pytest

from compiler.frontend.onnx import stepping, ties
from compiler.frontend.onnx.operators import OPERATORS, resize
from compiler.frontend.onnx.peer import Peer
from compiler.ops.elementwise import elementwise

rng = np.random.default_rng(0)
RESIZE = 'Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
TWO_TIES = f"""(float[1,2,3,26] x) => (float[1,2,?,64] y) {{
    [wide] a = {RESIZE}(x, , , size)  [flip] b = Neg(a)  [turn] c = Transpose<perm=[0,1,3,2]>(b)
    [mix] d = MatMul(c, w)  [again] e = {RESIZE}(d, , , square)  [squash] f = Tanh(e)  [last] y = Abs(f) }}"""


@pytest.fixture
def two_ties(save):
    weights = rng.standard_normal((3, 26), np.float32)
    return save(TWO_TIES, size=[1, 2, 3, 64], square=[1, 2, 64, 64], w=weights)


def plant(monkeypatch, operator):
    """Our importer makes this operator's results a tenth too large."""
    right = OPERATORS[operator]

    def convert(node, *inputs):
        return elementwise(lambda value: value * 1.1, right.convert(node, *inputs), name=node.name)

    monkeypatch.setitem(OPERATORS, operator, replace(right, convert=convert))


def said(report):
    return [(found.severity, found.node) for found in report.findings]


def test_every_tie_that_onnx_runtime_rounds_its_own_way_is_passed_and_named(build, two_ties):
    report = build(two_ties)
    assert said(report) == [("note", "wide")] and "wide (Resize), again (Resize)" in report.findings[0].message
    assert report.comparisons[0].settled and report.comparisons[0].outputs[0].error < 1e-5


@pytest.mark.parametrize(("operator", "node"), [("Tanh", "squash"), ("Neg", "flip"), ("Resize", "wide")])
def test_a_fault_of_ours_at_or_behind_a_tie_is_named(build, two_ties, monkeypatch, operator, node):
    plant(monkeypatch, operator)
    report = build(two_ties)
    assert said(report) == [("error", node)] and report.profile and report.tensors


def test_a_fault_of_ours_alone_is_named_among_the_nodes_of_its_kernel(build, save, monkeypatch):
    text = "(float[4,8] x) => (float[4,8] y) { [mix] a = MatMul(x, w)  [squash] b = Tanh(a)  [flip] y = Neg(b) }"
    plant(monkeypatch, "Tanh")
    assert said(build(save(text, w=rng.standard_normal((8, 8), np.float32)))) == [("error", "squash")]


def test_a_neighbour_that_is_no_tie_is_refused(build, two_ties, monkeypatch):
    monkeypatch.setitem(resize.ROUNDINGS, "floor", np.ceil)
    assert said(build(two_ties)) == [("error", "wide")]


@pytest.mark.parametrize("is_planted", [False, True])
def test_saturated_byte_products_are_overruled_and_hide_nothing(build, save, monkeypatch, is_planted):
    """ONNX Runtime saturates only on some CPUs, so here it is made to."""
    by_runtime, run = stepping.by_runtime, Peer.run

    def saturating(model, node, given):
        results = by_runtime(model, node, given)
        return {k: v.clip(-32768, 32767) for k, v in results.items()} if node.op_type == "MatMulInteger" else results

    monkeypatch.setattr(stepping, "by_runtime", saturating)
    monkeypatch.setattr(Peer, "run", lambda *args: {k: v.clip(-32768, 32767) for k, v in run(*args).items()})
    if is_planted:
        plant(monkeypatch, "Neg")
    text = """(uint8[8,64] a) => (float[8,32] y) {
        [bytes] p = MatMulInteger(a, b)  [wide] f = Cast<to=1>(p)  [flip] y = Neg(f) }"""
    report = build(save(text, b=rng.integers(-127, 128, (64, 32)).astype(np.int8)))
    assert said(report) == [("error", "flip") if is_planted else ("note", "bytes")]


@pytest.mark.parametrize("obeys", [True, False])
def test_activations_that_onnx_runtime_quantises_behind_int8_weights_are_overruled(build, save, monkeypatch, obeys):
    if not obeys:
        monkeypatch.setattr("compiler.frontend.onnx.peer._UNROUNDED", {})
    text = """(float[1,256] x) => (float[1,256] y) {
        [flip] a = Neg(x)  f = DequantizeLinear(w, scale)  [mix] b = MatMul(a, f)  [last] y = Abs(b) }"""
    weights = rng.integers(-127, 127, (256, 256)).astype(np.int8)
    report = build(save(text, w=weights, scale=np.full(256, 0.01, np.float32)))
    assert said(report) == [("note", "mix")] * (not obeys) and report.comparisons[0].outputs[0].error < 1e-5
    assert obeys or "optimisations" in report.findings[0].message


@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_the_picks_hold_onnx_runtimes_and_differ_only_at_ties(save, mode, rounding):
    text = f"""(float[1,1,1,n] x, int64[4] size) => (float[1,1,1,?] y) {{
        y = Resize<coordinate_transformation_mode="{mode}", nearest_mode="{rounding}">(x, , , size) }}"""
    model = onnx.load(path := save(text))
    session = stepping.onnxruntime.InferenceSession(path)
    for before, after in [(14, 32), (20, 48), (26, 64), (64, 26), (7, 7), (9, 1), (300, 1333)]:
        given = {"x": np.arange(before, dtype=np.float32).reshape(1, 1, 1, -1), "size": np.array([1, 1, 1, after])}
        (theirs,) = session.run(None, given)
        picks = np.stack(list(ties.picks(model.graph.node[0], 21, given, theirs.shape)))
        assert (picks == theirs).any(0).all() and np.ptp(picks, axis=0).max() <= (before != after)
