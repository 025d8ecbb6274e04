from dataclasses import replace

import numpy as np
import pytest

from compiler import last_check, pipeline
from compiler.frontend.onnx.peer import Peer
from compiler.options import Options, parse

f32 = np.float32
rng = np.random.default_rng(0)
LOOKUP = "(int32[n] ids, float[n,4] x) => (float[n,4] y) { e = Gather(table, ids)  y = Add(e, x) }"


def noise(*shape):
    return rng.standard_normal(shape, f32)


def generated(path, **ports):
    return Peer(path, Options(), 1).generate(ports)


def test_a_transformers_inputs_are_known_by_their_use_and_not_their_names(save):
    text = """(int64[2,16] a, int64[2,16] b, int64[2,16] c, int64[2,16] d) => (float[2,16,16] y) {
        e = Gather(words, a)  s = Gather(kinds, b)  h = Add(e, s)
        p = Cast<to=1>(c)  q = Unsqueeze(p, two)  angle = Mul(q, rates)  turn = Cos(angle)  r = Mul(h, turn)
        t = Transpose<perm=[0,2,1]>(r)  scores = MatMul(r, t)
        f = Cast<to=1>(d)  g = Unsqueeze(f, one)  hidden = Sub(unit, g)  bias = Mul(hidden, never)
        masked = Add(scores, bias)  y = Softmax(masked) }"""
    weights = {"words": noise(500, 4), "kinds": noise(2, 4), "rates": noise(4), "unit": f32(1), "never": f32(-1e9)}
    got = generated(save(text, one=[1], two=[2], **weights), **dict.fromkeys("abcd", ((2, 16), "int64")))
    assert 0 <= got["a"].min() < 250 < got["a"].max() < 500
    assert {1, 2, 499} <= set(got["a"].flat)
    assert got["b"][0].tolist() == [0] * 8 + [1] * 8
    assert (np.diff(got["c"]) == 1).all() and (got["c"].min(), got["c"].max()) == (0, 4095)
    assert got["d"][0].tolist() == [1] * 12 + [0] * 4


@pytest.mark.parametrize(
    ("kind", "masking", "shown", "hidden"),
    [("bool", "Where(m, s, never)", 1, 0), ("bool", "Where(m, never, s)", 0, 1), ("float", "Add(s, m)", 0, -1e4)],
)
def test_a_mask_with_a_row_for_each_query_is_causal_in_its_own_spelling(save, kind, masking, shown, hidden):
    text = f"(float[1,4,6] x, {kind}[1,4,6] m) => (float[1,4,6] y) {{ s = MatMul(x, w) t = {masking} y = Softmax(t) }}"
    dtype = {"float": "float32"}.get(kind, kind)
    got = generated(save(text, w=noise(6, 6), never=f32(-np.inf)), x=((1, 4, 6), "float32"), m=((1, 4, 6), dtype))
    np.testing.assert_array_equal(got["m"][0], np.where(np.tri(4, 6, 2), shown, hidden))


def test_positions_stay_inside_a_table_that_is_read_at_an_offset(save):
    text = "(int64[1,6] position) => (float[1,6,4] y) { i = Add(position, two)  y = Gather(table, i) }"
    got = generated(save(text, two=2, table=noise(20, 4)), position=((1, 6), "int64"))
    assert got["position"].tolist() == [[12, 13, 14, 15, 16, 17]]


def test_a_cache_holds_what_the_model_appends(save):
    text = "(float[1,2,4] x, float[1,5,4] old) => (float[1,7,4] new) { k = Exp(x)  new = Concat<axis=1>(old, k) }"
    got = generated(save(text), x=((1, 2, 4), "float32"), old=((1, 5, 4), "float32"))
    np.testing.assert_allclose(got["old"], np.exp(got["x"])[:, [0, 1, 0, 1, 0]], 1e-6)


def test_an_image_that_the_model_scales_is_in_bytes_and_its_neighbours_are_alike(save):
    text = "(float[1,3,32,32] x) => (float[1,2,32,32] y) { s = Div(x, top)  y = Conv(s, w) }"
    x = generated(save(text, top=f32(255), w=noise(2, 3, 1, 1)), x=((1, 3, 32, 32), "float32"))["x"]
    assert 0 <= x.min() < 100 < x.max() <= 255 and np.corrcoef(x[..., 1:].ravel(), x[..., :-1].ravel())[0, 1] > 0.3


def test_a_logarithm_gets_positive_inputs(save):
    assert generated(save("(float[50] x) => (float[50] y) { y = Log(x) }"), x=((50,), "float32"))["x"].min() > 0


def test_each_size_is_checked_with_every_file_that_fits_it(build, save, tmp_path):
    for name, n in [("a", 3), ("b", 2), ("c", 3)]:
        np.savez(tmp_path / name, ids=np.arange(n), x=noise(n, 4))
    files = tuple(tmp_path / f"{name}.npz" for name in "abc")
    report = build(save(LOOKUP, table=noise(9, 4)), dim="n=1,2,3", samples=files)
    seen = [(one.dims["n"], one.samples) for one in report.comparisons]
    assert report.ok and seen == [(1, None), (2, "b.npz"), (3, "a.npz"), (3, "c.npz")]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"ids": np.arange(5)}, "do not fit any of the sizes (n=1; n=2)"),
        ({"ids": np.array([1, 2**40])}, "ids holds 1099511627776, which becomes 0 as int32"),
        ({"x": np.full((2, 4), 1e60)}, "x holds 1e+60, which becomes inf as float32"),
        ({"ids": np.array([[1], [2, 3]], object)}, "ids holds Python objects"),
        ({"ids": np.array([1, 9])}, "ids holds 9, and its table ends at 8"),
        ({"x": np.full((2, 4), np.nan)}, "all NaN, which would check nothing: x holds NaN"),
        ({"x": np.array([[np.nan] * 4, [1] * 4]), "ids": np.array([-9, 8])}, None),
    ],
)
def test_unusable_samples_are_refused_with_the_cause(save, tmp_path, changes, says):
    np.savez(tmp_path / "s.npz", **{"ids": np.arange(2), "x": noise(2, 4), **changes})
    path = save(LOOKUP, table=noise(9, 4))
    options = replace(parse({"dim": "n=1,2", "target": "avx2"}), samples=(tmp_path / "s.npz",))
    ready = pipeline.prepare(path, options, pipeline.resolve_target(options)[0])
    found = ready.findings or last_check.unusable_samples(path, options, "onnx", ready.workloads, ready.graphs)
    assert [says in one.message and "s.npz" in one.message for one in found] == ([True] if says else [])
