"""The last check of artifacts with ranges, state, flags and results whose size depends on the data."""

from dataclasses import replace

import numpy as np
import pytest

from compiler import pipeline
from compiler.frontend.onnx.files import load
from compiler.frontend.onnx.peer import Peer, PeerError
from compiler.last_check import itinerary, thresholds
from compiler.last_check.cases import Case, Expected
from compiler.link.shipped.model import Model
from compiler.measure import answers, rungs
from compiler.options import parse
from tests.last_check.test_settling import plant
from tests.onnx.models import normal

f32 = np.float32
POOLED = "(float[b,n,4] x) => (float[b,4] y) { e = Exp(x)  y = ReduceMean<keepdims=0>(e, one) }"
CACHED = """(float[1,new,4] x, float[1,past,4] past_k) => (float[1,4] y, float[1,"past + new",4] present_k) {
    k = Tanh(x)  present_k = Concat<axis=1>(past_k, k)  y = ReduceSum<keepdims=0>(present_k, one) }"""
PICKED = """(float[n,4] x) => (float[?,4] y) {
    s = MatMul(x, w)  high = Greater(s, least)  y = Compress<axis=0>(x, high) }"""
STATE = {"dim": "new=1..8\npast=0..40", "state": "past_*=present_*"}
ONE = np.array([1])


def ladder_of(path, **given):
    options = parse({"target": "avx2", **given})
    return rungs.ladder(pipeline.prepare(path, options, pipeline.resolve_target(options)[0]).graphs)


def spoil(monkeypatch, change):
    """Passes the outputs of each run of an artifact through `change`, with its inputs."""
    run = Model.run
    monkeypatch.setattr(Model, "run", lambda self, inputs: change(inputs, run(self, inputs)))


def test_every_rung_and_both_ends_of_each_range_are_run_and_timed(build, save):
    report = build(save(POOLED, one=ONE), dim="b=2..3\nn=1..40")
    assert report.ok and report.ran and not report.findings
    assert [one.dims for one in report.comparisons] == [calls.dims for calls in report.tasks[0].calls]
    line = [point.dims["n"] for point in report.curve if "n" in point.along]
    assert (line[0], line[-1]) == (1, 40) and len(line) > 4 and all(size % 2 for size in line[:-1])
    assert all(point.latency_ms and point.reference_ms for point in report.curve) and report.profile
    assert [row.name for row in report.tensors] == ["x", "e", "y"] and "sizes" not in report.tasks[0].label


def test_a_dear_corner_is_left_out_but_the_ends_are_not(save):
    text = "(float[b,n,512] x) => (float[b,n,n] y) { t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t) }"
    ladder = ladder_of(save(text), dim="b=2..64\nn=200..2048")
    journeys, missed = itinerary.plan(ladder, [])
    tried = {(step.sizes["b"], step.sizes["n"]) for (step,) in journeys}
    assert {(2, 200), (64, 200), (2, 2048)} <= tried and (64, 2048) not in tried and not missed


def test_sizes_that_the_operators_rule_out_are_not_tried(save):
    text = """(float[n] x) => (float[n] y) {
        half = Slice(x, zero, end, zero, two)  z = Concat<axis=0>(half, half)  y = Add(x, z) }"""
    path = save(text, zero=ONE * 0, end=ONE * 999, two=ONE * 2)
    journeys, missed = itinerary.plan(ladder_of(path, dim="n=3..31"), [])
    sizes = {step.sizes["n"] for (step,) in journeys}
    assert {4, 30} <= sizes and not any(size % 2 for size in sizes) and not missed


@pytest.mark.parametrize(("fault", "says"), [(lambda y: y * 1.1, "differs from"), (lambda y: y[:, :3], "shape [2, 3]")])
def test_a_fault_at_one_end_is_refused_with_its_sizes(build, save, monkeypatch, fault, says):
    spoil(monkeypatch, lambda given, got: {"y": fault(got["y"])} if given["x"].shape[1] == 20 else got)
    report = build(save(POOLED, one=ONE), dim="b=2\nn=3..20")
    (found,) = report.findings
    assert not report.ok and says in found.message and "n=20" in found.message


def test_state_is_filled_to_its_end_and_then_reset(build, save):
    path = save(CACHED, one=ONE)
    journeys, missed = itinerary.plan(ladder_of(path, **STATE), [])
    for journey in journeys:
        lengths = np.cumsum([0, *(step.sizes["new"] for step in journey)])
        assert [step.sizes["past"] for step in journey] == lengths[:-1].tolist()
    assert not missed and {0, 40} <= {step.sizes["past"] for journey in journeys for step in journey}
    report = build(path, **STATE)
    assert report.ok and [output.name for output in report.comparisons[0].outputs] == ["y"]
    assert max(point.dims["past"] for point in report.curve) == 40


def test_a_reset_that_leaves_state_behind_is_refused(build, save, monkeypatch):
    monkeypatch.setattr(Model, "reset", lambda self: None)
    text = "(float[3] x, float[3] h) => (float[3] y, float[3] next) { next = Add(h, x)  y = Neg(next) }"
    (found,) = build(save(text), state="h=next").findings
    assert (found.code, found.severity) == ("disagreement", "error")


def test_both_branches_of_a_flag_are_run(build, save, monkeypatch):
    text = """(float[n] x, bool[1] flag) => (float[n] y) { y = If(flag) <
        then_branch = a () => (float[n] p) { p = Relu(x) }, else_branch = b () => (float[n] q) { q = Neg(x) }> }"""
    seen = set()
    spoil(monkeypatch, lambda given, got: seen.add(given["flag"].item()) or got)
    assert build(save(text), dim="n=2..9").ok and seen == {False, True}


def test_a_merged_decoder_is_prompted_before_its_cache_is_used(build, save, monkeypatch):
    text = """(float[1,new,4] x, float[1,6,4] heard, float[1,past,4] past_k, float[1,frames,4] past_e, bool[1] cached)
        => (float[1,4] y, float[1,?,4] present_k, float[1,?,4] present_e) { y, present_k, present_e = If(cached) <
        then_branch = a () => (float[1,4] p, float[1,?,4] k, float[0,1,4] e) {
            t = Tanh(x)  k = Concat<axis=1>(past_k, t)
            e = Identity(none)  both = Concat<axis=1>(k, past_e)  p = ReduceMean<keepdims=0>(both, one) },
        else_branch = b () => (float[1,4] q, float[1,?,4] l, float[1,6,4] f) { l = Tanh(x)
            f = Exp(heard)  all = Concat<axis=1>(l, f)  q = ReduceMean<keepdims=0>(all, one) }> }"""
    flags = []
    spoil(monkeypatch, lambda given, got: flags.append(given["cached"].item()) or got)
    path = save(text, one=ONE, none=np.zeros((0, 1, 4), f32))
    report = build(path, dim="new=1..2\npast=0..20\nframes=0..6", state="past_*=present_*")
    assert report.ok and not report.findings and len(report.comparisons) == 2
    assert not flags[0] and any(flags)


def test_a_definition_is_checked_against_numpy_at_each_size(build, tmp_path):
    (tmp_path / "mean.py").write_text(
        'from tvm import te\nn = te.var("n")\nx = te.placeholder((n, 3), name="x")\nk = te.reduce_axis((0, n))\n'
        'y = te.compute((3,), lambda j: te.sum(x[k, j], axis=k), name="y")\n'
    )
    report = build(tmp_path / "mean.py", dim="n=2..9")
    assert report.ok and report.comparisons[0].reference == "NumPy" and report.curve[-1].dims == {"n": 9}


def test_samples_of_any_size_in_range_are_used_and_others_refused(build, save, tmp_path, monkeypatch):
    path, x, seen = save(POOLED, one=ONE), normal(2, 6, 4), []
    np.savez(tmp_path / "fits.npz", x=x)
    np.savez(tmp_path / "long.npz", x=normal(2, 21, 4))
    spoil(monkeypatch, lambda given, got: seen.append(given["x"]) or got)
    report = build(path, dim="b=2\nn=3..20", samples=(tmp_path / "fits.npz",))
    assert report.ok and report.comparisons[0].samples == "fits.npz" and any(np.array_equal(x, one) for one in seen)
    (found,) = build(path, dim="b=2\nn=3..20", samples=(tmp_path / "long.npz",)).findings
    assert "n is 21, and its range is 3..20" in found.message


def test_a_lost_row_is_refused(build, save, monkeypatch):
    path = save(PICKED, w=normal(4), least=f32(0))
    assert build(path, dim="n=30").ok
    spoil(monkeypatch, lambda given, got: {"y": got["y"][:-1]})
    report = build(path, dim="n=30")
    assert not report.ok and "has the shape" in report.findings[0].message


@pytest.mark.parametrize(
    ("score", "rows", "passes"),
    [(1e-7, [0, 3, 4, 5], True), (1e-7, [0, 5], False), (1e-7, [5, 4, 3, 1, 0], False), (0.1, [0, 3, 4, 5], False)],
)
def test_only_what_rounding_explains_may_differ_at_a_threshold(save, score, rows, passes):
    x = normal(6, 4)
    x[:, 0] = [1, score, -1, 2, 3, 4]
    model = load(save(PICKED, w=np.eye(4, dtype=f32)[0], least=f32(0)))
    case = Case({"x": x}, Expected("ONNX Runtime", {"y": (None, np.delete(x, 2, 0).reshape(-1))}), model)
    case.shapes, case.counted, case.results = {"y": (5, 4)}, {"y": 0}, {"y": x[rows]}
    assert bool(thresholds.explain(case, answers.Rule(1e-3))) == passes


@pytest.mark.parametrize(("swapped", "passes"), [([1, 0, 2], True), ([0, 1, 1], False)])
def test_rows_whose_scores_nearly_tie_may_change_places_after_a_top_k(save, swapped, passes):
    text = "(float[6,4] x) => (float[3,4] y) { s = MatMul(x, w)  best, at = TopK(s, k)  y = Gather(x, at) }"
    x = normal(6, 4)
    x[:, 0] = [3.0000002, 3, 2, 1, 0, -1]
    model = load(save(text, w=np.eye(4, dtype=f32)[0], k=ONE * 3))
    case = Case({"x": x}, Expected("ONNX Runtime", {"y": (None, x[:3].reshape(-1))}), model)
    case.shapes, case.results = {"y": (3, 4)}, {"y": x[swapped]}
    assert bool(thresholds.explain(case, answers.Rule(1e-3))) == passes


def test_samples_keep_what_float16_would_damage_over_a_range(build, save, tmp_path, monkeypatch):
    text = "(float[n,32] x) => (float[n,32] y) { s = MatMul(x, w)  r = Relu(s)  y = MatMul(r, w) }"
    np.savez(tmp_path / "loud.npz", x=normal(5, 32) * 1e4)
    options = replace(parse({"dim": "n=2..9", "precision": "fp16", "target": "avx2"}), samples=(tmp_path / "loud.npz",))
    prepared = pipeline.prepare(save(text, w=normal(32, 32)), options, pipeline.resolve_target(options)[0])
    assert prepared.ok and "r" in prepared.options.keep_fp32


def test_a_fault_in_an_operator_is_traced_to_its_node(build, save, monkeypatch):
    plant(monkeypatch, "Exp")
    report = build(save(POOLED, one=ONE), dim="b=2\nn=3..20")
    assert not report.ok and report.comparisons[-1].first_difference.startswith("Exp")


@pytest.mark.parametrize("longest", [0, 5])
def test_sizes_that_onnx_runtime_refuses_are_named_and_numpy_stands_in_for_all(build, save, monkeypatch, longest):
    def refusing(peer, inputs, run=Peer.run):
        if inputs["x"].shape[1] > longest:
            raise PeerError("too long")
        return run(peer, inputs)

    monkeypatch.setattr(Peer, "run", refusing)
    report = build(save(CACHED, one=ONE), dim="new=2..7\npast=0..9", state="past_*=present_*")
    (found,) = report.findings
    assert report.ok and report.ran and found.severity == "warning" and "too long" in found.message
    assert report.comparisons[0].reference == ("ONNX Runtime" if longest else "NumPy")
    assert ("new=7" in found.message) == bool(longest)
