import numpy as np
import pytest

from compiler.last_check import exact, running, tensors
from tests.support import EXAMPLES

f32 = np.float32
rng = np.random.default_rng(0)
BLOCK = """(float[1,8,9,10] x) => (float[1,8,9,10] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, w)  [norm] b = BatchNormalization(a, s, s, s, s)
    [second] c = Conv<pads=[1,1,1,1]>(b, w)  [clip] d = Relu(c)  [soft] e = Softmax<axis=1>(d)
    [third] y = Conv<pads=[1,1,1,1]>(e, w) }"""


@pytest.fixture
def block(save):
    return save(BLOCK, w=rng.standard_normal((8, 8, 3, 3), f32) / 8, s=1 + rng.random(8, f32))


def test_an_untuned_build_has_a_profile_and_each_tensors_range_and_error(build, block):
    report = build(block)
    rows = {row.name: row for row in report.tensors}
    assert list(rows) == list("xabcdey") and (rows["d"].node, rows["d"].low) == ("clip", 0)
    # The batch norm is folded into the convolution, whose buffer then holds its result, channels last.
    assert [name for name, row in rows.items() if row.stored] == list("bdey")
    assert all(row.error < 1e-5 if row.stored else row.error is None for row in rows.values())
    assert report.profile[0].nodes == ("first",) and all(call.ms > 0 for call in report.profile)
    total = sum(task.profiled_ms * task.count for task in report.tasks)
    assert total == pytest.approx(sum(call.ms for call in report.profile)) and report.tasks_ms is None


def test_products_that_were_joined_each_have_an_error(build, save):
    text = """(float[8,32] x) => (float[8,32] y) {
        q = MatMul(x, u)  k = MatMul(x, v)  t = Transpose(k)  s = MatMul(q, t)  y = MatMul(s, x) }"""
    report = build(save(text, u=rng.standard_normal((32, 32), f32), v=rng.standard_normal((32, 32), f32)))
    assert len(report.profile) == 3
    assert {row.name for row in report.tensors if row.stored and row.error < 1e-5} == set("qksy")


def test_the_table_marks_what_float16_cannot_hold_but_not_a_mask(build, save):
    text = """(float[8,32] x) => (float[8,32] p, float[8,32] y) {
        s = MatMul(x, w)  masked = Add(s, never)  p = Softmax(masked)
        t = MatMul(p, huge)  [grow] big = Mul(t, more)  y = MatMul(big, w) }"""
    w, never = rng.standard_normal((32, 32), f32) / 8, np.where(np.arange(32) < 20, f32(0), f32(-1e30))
    report = build(save(text, w=w, never=never, huge=w * 1e4, more=f32(1e3)), precision="fp16")
    assert next(row.name for row in report.tensors if row.overflows) == "big"
    assert report.comparisons[0].first_difference == "grow"


def test_a_failure_to_look_inside_fails_no_build(build, block, monkeypatch):
    monkeypatch.setattr(running, "profile", None)
    monkeypatch.setattr(tensors, "of_model", None)
    report = build(block)
    assert (report.ok, report.ran, report.profile, report.tensors) == (True, True, (), ())


def test_a_definition_has_a_profile_and_its_ports(build):
    report = build(min((EXAMPLES / "definitions").glob("softmax*.py")))
    assert report.profile and [row.stored for row in report.tensors] == [False, True]


def test_a_range_is_of_all_finite_elements_however_few_are_kept():
    values = np.zeros(3 << 20, f32)
    values[[5, 1 << 20, (1 << 21) + 7, (1 << 21) + 9]] = -3, np.nan, np.inf, 7
    summary = exact.summarise(values, 100)
    assert (summary.low, summary.high, summary.not_finite) == (-3, 7, 2) and summary.values.size <= 102


@pytest.mark.parametrize("values", [[-3, np.nan, -np.inf, -0.5], [6e-8, np.inf, 65504], [-65504, -0.0, 2], [np.nan]])
def test_a_range_of_halves_is_that_of_their_values(values):
    halves, singles = (exact.summarise(np.array(values, np.float16).astype(t), 0) for t in (np.float16, f32))
    assert (halves.low, halves.high, halves.not_finite) == (singles.low, singles.high, singles.not_finite)
