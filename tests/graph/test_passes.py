"""Each pass by itself: where it fires, where it must not, and that the values stay."""

import re

import numpy as np
import pytest

from compiler import reference
from compiler.graph.passes import passes
from compiler.graph.passes.batch_norm import fold_batch_norms
from compiler.graph.passes.broadcasts import delay_broadcasts
from compiler.graph.passes.constants import fold_constants
from compiler.graph.passes.editing import with_replacements
from compiler.graph.passes.normalise import normalise
from compiler.graph.passes.unread import trim_unread
from compiler.ir import arith
from compiler.ir.dtype import FLOAT32
from compiler.ir.tensor import Workload, constant, placeholder, topological
from compiler.ops import nn
from compiler.ops.elementwise import elementwise
from compiler.targets.profiles import PROFILES
from tests.onnx.models import model, normal, read


def workload_of(*outputs):
    inputs = tuple(t for t in topological(outputs) if t.body is None and t.data is None)
    return Workload("test", inputs, outputs, tuple(f"y{n}" for n in range(len(outputs))))


def imported(text, **weights):
    reading = read(model(text, **weights))
    assert reading.ready, reading.findings
    return reading.workloads[0]


def applied(rewrite, workload, tolerance=1e-5):
    """The pass's result, checked against what it was given."""
    result, rng = rewrite(workload), np.random.default_rng(0)
    given = {
        x: (rng.standard_normal(x.shape) if x.dtype.is_float else rng.integers(0, 256, x.shape)).astype(x.dtype.numpy)
        for x in workload.inputs
    }
    assert (result.inputs, result.output_names) == (workload.inputs, workload.output_names)
    for got, want in zip(*[reference.evaluate(one.outputs, given) for one in (result, workload)], strict=True):
        margin = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, 0, margin, strict=True)
    return result


def constants(workload):
    return [t for t in topological(workload.outputs) if t.data is not None]


WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "halves": normal(4, 2, 3, 3),
    "planes": normal(4, 1, 6, 6),
    "square": normal(6, 6),
    "cube": normal(4, 6, 6, 4),
    "k": normal(4, 1, 1),
    "row": normal(4),
    "one": np.array(1.5, np.float32),
    "endless": np.full((4, 1, 1), np.inf, np.float32),
    **{name: normal(4, seed=seed) for seed, name in enumerate("sbm", 1)},
    "v": np.exp(normal(4, seed=4)),
}
NORM = "BatchNormalization(c, s, b, m, v)"


def network(body, kind="float", outputs="y"):
    dtype = {"float": np.float32, "float16": np.float16, "double": np.float64}[kind]
    results = ", ".join(f"{kind} {name}" for name in outputs)
    weights = {name: array.astype(dtype) for name, array in WEIGHTS.items()}
    return imported(f"({kind}[2,4,6,6] x) => ({results}) {{ {body} }}", **weights)


@pytest.mark.parametrize(("kind", "tolerance"), [("float", 1e-5), ("float16", 4e-3), ("double", 1e-13)])
@pytest.mark.parametrize(
    "body",
    [
        f"c = Conv(x, w) y = {NORM}",
        f"c = Conv<pads=[1,1,1,1]>(x, w, row) n = {NORM} y = Relu(n)",
        f"c = Conv<group=2, strides=[2,2]>(x, halves, row) y = {NORM}",
        f"c = Conv<group=4>(x, planes) y = {NORM}",
        f"c = Conv(x, w) n = {NORM} p = Mul(k, n) q = Add(p, k) r = Mul(q, one) y = Add(one, r)",
        "c = Conv(x, w, row) e = Exp(k) y = Mul(c, e)",
    ],
)
def test_scales_and_shifts_fold_into_the_weights_and_one_bias(body, kind, tolerance):
    before = network(body, kind)
    after = applied(fold_batch_norms, before, tolerance)
    assert after is not before and [len(t.shape) for t in constants(after)] == [4, 1]
    assert fold_batch_norms(after) is after


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Conv(x, w, row)", "y"),
        (f"c = Conv(x, w) n = {NORM} y = Add(n, c)", "y"),
        (f"c = Conv(x, w) y = {NORM}", "yc"),
        (f"r = Conv(x, w) c = Relu(r) y = {NORM}", "y"),
        ("c = Conv(x, w) y = Mul(c, row)", "y"),  # along the width, which is as long as the channels
        ("c = Conv(x, w) y = Mul(c, endless)", "y"),
        ("c = Conv(x, w) y = Mul(c, c)", "y"),
        ("c = Conv(x, w) g = ReduceMean(x) y = Mul(c, g)", "y"),
        ("c = Conv(x, x) y = Mul(c, one)", "y"),
        ("c = Conv(x, w) y, p, q = BatchNormalization<training_mode=1>(c, s, b, m, v)", "y"),
        (f"c = ConvTranspose(x, w) y = {NORM}", "y"),
        (f"c = MatMul(x, square) y = {NORM}", "y"),
        ('c = Einsum<equation="nchw,chwf->nf">(x, cube) y = Mul(c, row)', "y"),
    ],
)
def test_what_is_not_a_constant_scale_of_an_unshared_convolution_stays(body, outputs):
    workload = network(body, outputs=outputs)
    assert fold_batch_norms(workload) is workload


@pytest.mark.parametrize(("last", "outputs"), [("y = Mul(n, endless)", "y"), ("y = Mul(n, k)", "yn")])
def test_folding_goes_as_far_as_it_can(last, outputs):
    after = applied(fold_batch_norms, network(f"c = Conv(x, w) n = {NORM} {last}", outputs=outputs))
    assert [t.shape for t in constants(after)] == [(4, 4, 3, 3), (4,), (4, 1, 1)]


def test_a_shift_that_cancels_keeps_its_digits():
    weights = {name: np.float32([value]) for name, value in {"s": 1, "b": 577.35, "m": 1000, "v": 3}.items()}
    text = "(float[1,1,3] x) => (float y) { c = Conv(x, w) y = BatchNormalization<epsilon=0.0>(c, s, b, m, v) }"
    _, bias = constants(fold_batch_norms(imported(text, w=normal(1, 1, 2), **weights)))
    np.testing.assert_allclose(bias.data, float(weights["b"][0]) - 1000 / np.sqrt(3), 1e-6)


def test_the_sizes_of_one_model_share_their_scaled_weights():
    proto = model(f"(float[n,4,6,6] x) => (float y) {{ c = Conv(x, w) y = {NORM} }}", **WEIGHTS)
    small, large = (constants(fold_batch_norms(one))[0] for one in read(proto, dim="n=1,2").workloads)
    assert small.data is large.data


def test_convolutions_that_share_weights_keep_their_own_scales():
    applied(fold_batch_norms, network(f"c = Conv(x, w) y = {NORM} d = Conv(x, w) z = Mul(d, k)", outputs="yz"))


def test_folding_needs_no_model():
    c = nn.conv(placeholder((1, 4, 9), FLOAT32, "x"), constant(normal(5, 4, 3), "w"), [nn.Window(3)])
    after = applied(fold_batch_norms, workload_of(elementwise(arith.mul, c, constant(normal(5, 1), "k"), name="y")))
    assert [t.shape for t in constants(after)] == [(5, 4, 3), (5,)] and after.outputs[0].name == "y"


def test_constants_fold_but_an_output_stays_computed():
    raised = elementwise(lambda v: arith.apply("exp", v), constant(normal(3), "w"), name="raised")
    doubled = elementwise(lambda v: v * 2, raised, name="doubled")
    after = applied(fold_constants, workload_of(doubled))
    assert after.outputs[0].body is not None and [t.name for t in constants(after)] == ["raised"]


def test_no_pass_recurses_as_deep_as_the_model():
    first = y = nn.conv(placeholder((1, 2, 3), FLOAT32, "x"), constant(normal(2, 2, 1), "w"), [nn.Window(1)])
    shift = constant(normal(2, 1), "k")
    for step in range(2400):
        y = elementwise(arith.add if step < 1200 else arith.sub, y, shift, name="y")
    workload = workload_of(y)
    other = placeholder(first.shape, FLOAT32, "other")
    assert other in topological(with_replacements(workload, {first: other}).outputs)
    for rewrite in passes(PROFILES["avx2"]):
        workload = rewrite(workload)
    assert len(topological(workload.outputs)) < 1210


@pytest.mark.parametrize(("hidden", "size"), [(None, 7), (3, 35)])
def test_a_mask_keeps_only_the_axes_that_it_varies_along(hidden, size):
    text = """(float[1,7] x, float[5,7] s) => (float[5,7] y) {
        seen = Less(x, zero)  both = And(rows, seen)  bias = Where(both, zero, low)  y = Add(s, bias) }"""
    workload = imported(text, rows=(np.arange(5) != hidden)[:, None], zero=np.float32(0), low=np.float32(-9))
    tensors = topological(applied(delay_broadcasts, workload).outputs)
    assert next(tensor.size for tensor in tensors if tensor.name == "bias") == size


def trimmed_shapes(workload):
    return {t.name: t.shape for t in topological(applied(trim_unread, normalise(workload)).outputs)}


@pytest.mark.parametrize(
    ("reading", "rows"),
    [
        ("y = Gather<axis=1>(b, zero)", 1),
        ("y = Gather<axis=1>(b, last)", 1),
        ("y = Slice(b, two, five, one)", 3),
        ("y = Slice(b, two, end, one, three)", 4),
        ("y = Slice(b, five, start, one, back)", 3),
        ("p = Slice(b, one, two, one)  q = Slice(b, five, six, one)  y = Add(p, q)", 2),
        ("p = Pad(b, pads)  y = Slice(p, one, five, one)", 2),
        ("y = Slice(b, two, end, one)", 12),
        ("p = Softmax<axis=1>(b)  y = Slice(p, one, two, one)", 12),
        ("p = Cast<to=7>(x)  q = ReduceMax<keepdims=0>(p)  y = Gather<axis=1>(b, q)", 12),
    ],
)
def test_only_the_rows_that_are_read_are_computed(reading, rows):
    lists = {"one": 1, "two": 2, "three": 3, "five": 5, "six": 6, "end": 99, "start": -99, "back": -2}
    weights = {name: np.int64([value]) for name, value in lists.items()}
    weights |= {"zero": np.int64(0), "last": np.int64(-1), "pads": np.int64([0, 3, 0, 0, 0, 0]), "w": normal(4, 4)}
    used = {name: value for name, value in weights.items() if name in re.findall(r"\w+", reading) or name == "w"}
    workload = imported(f"(float[2,12,4] x) => (y) {{ a = MatMul(x, w)  b = Relu(a)  {reading} }}", **used)
    assert trimmed_shapes(workload)["a"] == (2, rows, 4)


def test_trimming_passes_a_flattened_batch_and_stops_at_an_output():
    text = """(float[15,4] x) => (%s) {
        a = MatMul(x, w)  b = Reshape(a, shape)  c = Relu(b)  y = Gather<axis=1>(c, last) }"""
    weights = {"w": normal(4, 4), "shape": np.int64([3, 5, 4]), "last": np.int64(-1)}
    assert trimmed_shapes(imported(text % "y", **weights))["a"] == (3, 4)
    assert trimmed_shapes(imported(text % "y, c", **weights))["a"] == (15, 4)
