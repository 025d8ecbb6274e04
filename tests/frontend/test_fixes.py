"""Findings name no flag, since the site has none, and a fix that reruns removes its finding."""

import random
import re

import numpy as np
import pytest

from compiler.findings import Action, flag
from compiler.frontend import upload
from compiler.options import SPECS, Options, parse
from tests.frontend.test_uploads import SEEDS, mutated
from tests.manual.test_own_schedules import CPU, H100, HEAD, faults
from tests.onnx.models import model
from tests.onnx.test_files import BAD
from tests.onnx.test_reading import BATCHED, DETECTOR

OUR_FLAGS = re.compile("|".join(map(flag, [*(spec.name for spec in SPECS), "constant", "samples"])))
FIXED = "x = te.placeholder((3,))\ny = x + 1\n"
OPEN = "x = te.placeholder((te.var('n'),))\ny = x + 1\n"
FUNCTIONS = "def f(n, dtype): return te.placeholder((n,), dtype) + 1\ndef g(): return te.placeholder((2,)) * 2"
TWO_SUMS = """x, k = te.placeholder((4,)), te.reduce_axis((0, 4))
y = te.compute((), lambda: te.sum(x[k], axis=k) + te.max(x[k], axis=k))
s = te.create_schedule(y.op)"""
LATE = "(float[2, 3] x) => (float[2, 3] y) { a = Exp(x) b = Neg(a) y = Bernoulli(b) }"
EARLY = "(float[2, 3, 3] x) => (float[2] y) { b = Det(x) c = Exp(b) d = Neg(c) y = Abs(d) }"
FOREIGN = "(float[2] x) => (float[2] y) { a = Abs(x) b = own.F(a) c = Exp(b) d = Neg(c) y = Abs(d) }"
OWN = {"schedule": "own"}

# The upload, its options, the finding's code and its fix's options.
RERUNS = [
    (FIXED, {"inputs": "x", "outputs": "y"}, "ignored", {"inputs": "", "outputs": ""}),
    (FIXED, {"args": "1"}, "invalid", {"args": ""}),
    (FIXED, {"dim": "n=1"}, "invalid", {"dim": ""}),
    (FIXED, {"shape": "z=1"}, "invalid", {"shape": ""}),
    (FIXED, {"shape": "x=4"}, "invalid", {"shape": ""}),
    (FIXED, OWN, "invalid", {"schedule": "auto"}),
    (FUNCTIONS, {"function": "g", "args": "1"}, "invalid", {"args": ""}),
    (HEAD + "s = topi.cuda.schedule_reduce(y)\ntvm.build(s, [x, y])", OWN, "unsupported", {"schedule": "auto"}),
    (TWO_SUMS, OWN, "unsupported", {"schedule": "auto"}),
    (model(LATE), {}, "unsupported", {"outputs": "b"}),
    (model(EARLY), {}, "unsupported", {"inputs": "b"}),
    (model(FOREIGN), {}, "unsupported", {"outputs": "a"}),
    (DETECTOR, {"dim": "batch=1"}, "unsupported", {"outputs": "boxes,scores,other"}),
    (BATCHED, {"dim": "batch=1", "shape": "image=2x3x6x6"}, "invalid", {"shape": ""}),
    (BATCHED, {"dim": "bath=1", "shape": "image=2x3x6x6"}, "invalid", {"dim": ""}),
]
EXAMPLES = [
    (OPEN, {}, "unbound-dimension", {"dim": "n=1"}),
    ("y = relay.nn.relu(relay.var('x'))", {}, "unbound-dimension", {"shape": "x=1x128"}),
    (FUNCTIONS, {}, "ambiguous", {"function": "f"}),
    (FUNCTIONS, {"function": "h"}, "ambiguous", {"function": "f"}),
    (FUNCTIONS, {"function": "f"}, "ambiguous", {"args": "32,float32"}),
    (FUNCTIONS, {"function": "f", "args": "1,2,3"}, "invalid", {"args": "32,float32"}),
    (BATCHED, {}, "unbound-dimension", {"dim": "batch=1"}),
    (BATCHED, {"shape": "image=1x3"}, "unbound-dimension", {"shape": "image=1x3x6x6"}),
    (BATCHED, {"outputs": "c,flt"}, "invalid", {"outputs": "c,flat"}),
    (model("(float[] x) => (float[] y) { y = Neg(x) }"), {}, "unbound-dimension", {"shape": "x=1x3x224x224"}),
    (model("(float8e5m2[2] x) => (float[2] y) { a = Cast<to=1>(x) y = Neg(a) }"), {}, "unsupported", {"inputs": "a"}),
]


@pytest.fixture
def read(tmp_path):
    def read(content, options):
        if isinstance(content, str):
            path, data = tmp_path / "upload.py", content.encode()
        else:
            path, data = (
                tmp_path / "upload.onnx",
                content if isinstance(content, bytes) else content.SerializeToString(),
            )
        path.write_bytes(data)
        reading = upload.read(path, options if isinstance(options, Options) else parse(options))
        assert_no_flags(reading.findings)
        return reading

    return read


def assert_no_flags(findings):
    for found in findings:
        assert not OUR_FLAGS.search(found.message + found.advice), found
        assert found.advice and found.hint == f"{found.advice} {found.fix.as_flags if found.fix else ''}".strip()


@pytest.mark.parametrize("case", RERUNS + EXAMPLES, ids=range(len(RERUNS + EXAMPLES)))
def test_a_fix_removes_its_finding(case, read):
    content, options, code, remedy = case
    found = read(content, options).findings[0]
    assert (found.code, found.fix.options) == (code, remedy)
    assert found.fix.action == (Action.RERUN if case in RERUNS else Action.ASK)
    again = read(content, options | remedy)
    assert found.message not in [other.message for other in again.findings]
    assert again.ready or found.fix.action == Action.ASK


@pytest.mark.parametrize("name", ["/a/Conv_output:0", "it's a $name", "k=v", "größe", "a,b", " b", "a\nb"])
@pytest.mark.parametrize(("text", "option", "neighbour"), [(LATE, "outputs", "a"), (EARLY, "inputs", "c")])
def test_a_cut_at_an_odd_name_or_else_beside_it(name, text, option, neighbour, read):
    proto = model(text)
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = [name if old == "b" else old for old in names]
    (found,) = read(proto, {}).findings
    assert found.fix.options == {option: neighbour if name in ("a,b", " b", "a\nb") else name}
    assert read(proto, found.fix.options).ready


def test_a_second_cut_keeps_the_first(read):
    proto = model("(float[2, 3, 3] x) => (float[2] y) { b = Det(x) c = Exp(b) d = Neg(c) y = Bernoulli(d) }")
    options = {"inputs": "b"}
    assert read(proto, options | read(proto, options).findings[0].fix.options).ready


def test_a_log_is_sent_to_its_page(read):
    (found,) = read('{"input": ["llvm", "dense", [], {}], "result": [[1], 0, 1, 1]}', {}).findings
    assert found.fix.action == Action.OPEN_LOGS


@pytest.mark.parametrize("target", [CPU, H100])
def test_a_schedule_for_another_device_is_offered_ours(target):
    found = faults(HEAD + "s[y].bind(i, T('threadIdx.x'))", target)
    assert_no_flags(found)
    assert found[0].fix.options == {"schedule": "auto"}


def test_bad_uploads_are_told_of_no_flag(read, tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        read(mutated(rng, rng.choice(SEEDS)), rng.choice([{}, OWN, {"dim": "n=2"}, {"function": "f"}]))
    for content, _ in BAD.values():
        read(content, {})
    for text in ["#" * 300_000, "te.placeholder(('n',))", FIXED + "z = x + np.zeros(3)", FIXED + "target = 'tpu'"]:
        assert read(text, {}).findings
    np.save(tmp_path / "w.npy", np.zeros(3, np.float32))
    assert read(FIXED, Options(constants={"w": tmp_path / "w.npy"})).findings[0].fix.options == {"constant": "x=w.npy"}
