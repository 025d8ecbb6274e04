"""Caches as state: the pairs, what users are told, and a generation loop on a built artifact."""

import runpy
from itertools import islice

import numpy as np
import onnx
import pytest

import tuneyard
from compiler.findings import Action, errors
from compiler.options import with_fix
from tests.onnx import ranged
from tests.onnx.models import assert_close, expected, model, normal, read
from tests.support import EXAMPLES

STATE = "past_key_values.*=present.*"
RANGES = "new=1..8\npast=0..20"
ATTEND = """x = Gather(table, input_ids)  k = MatMul(x, w)  "present.0" = Concat<axis=1>("past_key_values.0", k)
    t = Transpose<perm=[0,2,1]>("present.0")  s = MatMul(x, t)  f = Cast<to=1>(attention_mask)  {masking}
    p = Softmax(m)  h = MatMul(p, "present.0")  r = Sub(h, x)  logits = MatMul(r, head)"""


def decoder(total="past + new", masking="l = Log(f)  m = Add(s, l)"):
    inputs = f'int64[1,new] input_ids, int64[1,"{total}"] attention_mask, float[1,past,4] "past_key_values.0"'
    text = f'({inputs}) => (float[1,new,9] logits, float[1,?,4] "present.0") {{ {ATTEND.format(masking=masking)} }}'
    return model(text, table=normal(9, 4), w=normal(4, 4), head=normal(4, 9))


def step(new, past):
    ids, mask = np.arange(new)[None], np.ones((1, past + new), np.int64)
    return {"input_ids": ids, "attention_mask": mask, "past_key_values.0": normal(1, past, 4)}


def followed(proto, **options):
    """The options that the fixes lead to, and their reading."""
    for _ in range(6):
        reading = read(proto, **options)
        if not (fixes := [found.fix for found in reading.findings if found.fix]):
            return options, reading
        for fix in fixes:
            options = with_fix(options, fix)
    raise AssertionError(reading.findings)


@pytest.mark.parametrize(
    "given", [{}, {"dim": "new=1\npast=16"}, {"state": STATE}, {"state": STATE, "dim": "past=7"}, {"dim": "past=1..9"}]
)
def test_the_fixes_lead_to_a_cache_that_starts_empty(given):
    options, reading = followed(decoder(), **given)
    assert reading.ready and options["state"] == STATE
    assert all(w.sizing.ranges["past"][0] == 0 and w.sizing.outputs[-1].in_place for w in reading.workloads)


def test_a_cache_that_is_never_empty_is_a_warning():
    (warning,) = read(decoder(), dim="new=1\npast=2..9", state=STATE).findings
    assert (warning.code, warning.severity, warning.fix.options) == ("state", "warning", {"dim": "past=0..9"})


@pytest.mark.parametrize("masking", ["l = Log(f)  m = Add(s, l)", "l = ReduceMean(f)  m = Mul(s, l)"])
def test_a_mask_named_for_one_token_takes_prompts(masking):
    proto = decoder("past + 1", masking)
    reading = read(proto, dim=RANGES, state=STATE)
    assert [found.severity for found in reading.findings] == ["note"]
    for inputs in (step(5, 0), step(1, 20), step(3, 4)):
        assert_close(ranged.run(reading, inputs).values(), expected(proto, **inputs))


def test_a_name_that_is_true_stands():
    proto = model('(float[n] x, float["n + 1"] edges, float[m] z) => (y) { y = Concat<axis=0>(x, edges, z) }')
    reading = read(proto, dim="n=2..5\nm=2..5")
    assert (
        not reading.findings
        and ranged.run(reading, {"x": normal(2), "edges": normal(3), "z": normal(4)})["y"].size == 9
    )


def merged():
    """As merged decoders do, it fills a cache in its first run and returns a dummy for it afterwards."""
    first = "a () => (k, z) { k = Mul(heard, heard)  z = ReduceSum(k) }"
    later = "b () => (k, z) { k = Constant<value=float[0,1]{}>()  z = ReduceMax(past_k) }"
    branch = f"present_k, y = If<then_branch = {later}, else_branch = {first}>(cached)"
    return model(f"(float[1,n] heard, float[1,kept] past_k, bool[1] cached) => (y, present_k) {{ {branch} }}")


def test_a_dummy_output_leaves_the_state():
    reading, heard = read(merged(), dim="n=2..6\nkept=0..6", state="past_*=present_*"), normal(1, 5)
    first = ranged.run(reading, {"heard": heard, "past_k": normal(1, 0), "cached": np.array([False])})
    later = ranged.run(reading, {"heard": heard, "past_k": first["present_k"], "cached": np.array([True])})
    assert_close([later["present_k"], later["y"].reshape(())], [heard**2, (heard**2).max()])


def test_a_state_that_one_run_overfills_is_widened():
    (error,) = errors(read(merged(), dim="n=9\nkept=0..6", state="past_*=present_*").findings)
    assert (error.fix.options, error.fix.action) == ({"dim": "kept=0..9"}, Action.RERUN)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("cache.*=present.*", "No input matches"),
        ("past_key_values.*=next.*", "no output 'next.0'"),
        ("input_ids=logits", "cannot replace"),
    ],
)
def test_pairs_that_do_not_fit(state, message):
    (error,) = errors(read(decoder(), dim=RANGES, state=state).findings)
    assert message in error.message


def test_the_example_generates_onnx_runtimes_tokens(tmp_path):
    proto, example = decoder(), runpy.run_path(str(EXAMPLES / "generation/generate.py"))
    onnx.save(proto, tmp_path / "decoder.onnx")
    tuneyard.tune(tmp_path / "decoder.onnx", target="cpu", trials=0, dim=RANGES, state=STATE, out=tmp_path / "build")
    built = example["load"](str(tmp_path / "build"))
    for prompt in ([3, 1, 4, 1, 5], [2]):
        inputs, tokens = step(len(prompt), 0) | {"input_ids": np.array([prompt])}, []
        for _ in range(12):
            logits, cache = expected(proto, **inputs)
            tokens.append(int(logits[0, -1].argmax()))
            inputs = step(1, cache.shape[1]) | {"input_ids": np.array([tokens[-1:]]), "past_key_values.0": cache}
        assert list(islice(example["generate"](built, prompt), 12)) == tokens
    with pytest.raises(ValueError, match=r"full|range"):
        list(example["generate"](built, [1]))


def test_a_recurrent_layer_streams(tmp_path):
    text = "(float[time,1,3] x, float[1,1,4] h) => (y, next) { y, next = GRU<hidden_size=4>(x, w, r, , , h) }"
    proto, x = model(text, w=normal(1, 12, 3), r=normal(1, 12, 4)), normal(9, 1, 3)
    onnx.save(proto, tmp_path / "gru.onnx")
    tuneyard.tune(
        tmp_path / "gru.onnx", target="cpu", trials=0, dim="time=2..4", state="h=next", out=tmp_path / "build"
    )
    built = tuneyard.load(tmp_path / "build")
    parts = [built.run({"x": part})["y"] for part in np.split(x, [2, 6])]
    assert_close([np.concatenate(parts)], expected(proto, x=x, h=np.zeros((1, 1, 4), np.float32))[:1])


@pytest.mark.parametrize(("target", "flags"), [("cpu", [{"up": False}, {"up": True}]), ("h100", [None])])
def test_a_flag_picks_a_branch_unless_the_run_could_join_a_cuda_graph(target, flags):
    proto = model("""(float[4] x, bool up) => (float[4] y) {
        y = If<then_branch = a () => (float[4] p) { p = Relu(x) },
               else_branch = b () => (float[4] q) { q = Neg(x) }>(up) }""")
    assert [one.sizing and one.sizing.flags for one in read(proto, target=target).workloads] == flags
