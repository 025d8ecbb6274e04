"""What a user learns before any tuning: dimensions, unsupported nodes and cuts."""

import numpy as np
import pytest

from compiler.frontend.reading import Signature
from compiler.ir.tensor import topological
from tests.onnx.models import assert_close, evaluate, expected, model, normal, read

BATCHED = model(
    """(float[batch, 3, 6, 6] image) => (float[batch, 64] flat) {
        c = Conv(image, w)
        n = BatchNormalization(c, s, s, s, s)
        size = Shape<end=1>(n)
        shape = Concat<axis=0>(size, rest)
        flat = Reshape(n, shape)
    }""",
    w=normal(4, 3, 3, 3),
    s=np.exp(normal(4)),
    rest=np.array([-1]),
)
DETECTOR = model(
    """(float[batch, 8, 4] x) => (int64[?, 3] kept, int64[?] places, float[batch, 8, 4] other) {
        boxes = Sigmoid(x)
        best = ReduceMax<axes=[2]>(x)
        scores = Transpose<perm=[0, 2, 1]>(best)
        [suppress] kept = own.Suppress(boxes, scores)
        [locate] places = own.Locate(kept)
        other = Relu(x)
    }""",
    opset=13,
)


def test_an_open_dimension_is_asked_for_by_name():
    reading = read(BATCHED)
    assert [(q.option, q.name) for q in reading.questions] == [("dim", "batch")]
    assert [(f.code, "--dim batch=1" in f.hint) for f in reading.findings] == [("unbound-dimension", True)]
    assert reading.inputs == (Signature("image", "float32", ("batch", 3, 6, 6)),)
    assert reading.operators["Conv"] == 1


def test_a_list_of_sizes_shares_the_weights():
    reading = read(BATCHED, dim="batch=1,8")
    assert [workload.dims for workload in reading.workloads] == [{"batch": 1}, {"batch": 8}]
    assert reading.outputs == (Signature("flat", "float32", ("batch", 64)),)
    one, eight = ([id(t.data) for t in topological(w.outputs) if t.data is not None] for w in reading.workloads)
    assert one == eight
    image = normal(8, 3, 6, 6)
    assert_close(evaluate(reading.workloads[1], {"image": image}), expected(BATCHED, image=image))


def test_a_shape_fixes_the_dimensions_that_other_inputs_share():
    proto = model("(float[n, ?] a, float[n, 1] b, float[] c) => (float[n, ?] y) { y = Sum(a, b, c) }")
    assert [(q.option, q.name) for q in read(proto).questions] == [("dim", "n"), ("dim", "a_dim1"), ("shape", "c")]
    assert [x.shape for x in read(proto, shape="a=2x5\nc=5").workloads[0].inputs] == [(2, 5), (2, 1), (5,)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": "image=1x3x8x8"}, "declares image: float32[batch, 3, 6, 6]"),
        ({"shape": "image=2x3x6x6", "dim": "batch=1"}, "already 1"),
        ({"shape": "imag=1x3x6x6"}, "'image'"),
        ({"dim": "bath=1"}, "'batch'"),
        ({"dim": "batch=1", "outputs": "flt"}, "'flat'"),
    ],
)
def test_an_option_that_does_not_fit_the_model_is_explained(options, words):
    reading = read(BATCHED, **options)
    assert not reading.workloads
    assert words in reading.findings[0].message + reading.findings[0].hint


def test_every_unsupported_node_is_listed_even_while_a_dimension_is_open():
    assert [(f.code, f.node) for f in read(DETECTOR).findings] == [
        ("unbound-dimension", None),
        ("unsupported", "suppress"),
        ("unsupported", "locate"),
    ]


def test_the_proposed_cut_of_a_detector_compiles():
    cut = read(DETECTOR, dim="batch=1").findings[0].fix.options
    assert cut == {"outputs": "boxes,scores,other"}
    assert [(x.name, x.shape) for x in read(DETECTOR, dim="batch=1", **cut).outputs] == [
        ("boxes", (1, 8, 4)),
        ("scores", (1, 1, 8)),
        ("other", (1, 8, 4)),
    ]


def test_an_unsupported_first_node_is_cut_off_with_inputs():
    proto = model("(float[2, 3, 3] x) => (float[2] y) { d = Det(x) e = Exp(d) y = Neg(e) }")
    cut = read(proto).findings[0].fix.options
    assert cut == {"inputs": "d"}
    assert read(proto, **cut).inputs == (Signature("d", "float32", (2,)),)


def test_an_inner_input_takes_its_shape_from_the_models_own():
    reading = read(BATCHED, inputs="c", outputs="n", dim="batch=2,3")
    assert [[x.shape for x in w.inputs] for w in reading.workloads] == [[(2, 4, 4, 4)], [(3, 4, 4, 4)]]
    assert reading.operators == {"BatchNormalization": 1}


def test_nodes_out_of_order_are_sorted_and_dead_ones_dropped():
    proto = model("(float[2] x) => (float[2] y) { y = Neg(a) dead = Bernoulli(x) a = Abs(x) }")
    assert evaluate(read(proto).workloads[0], {"x": np.float32([-1, 2])})[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("body", "opset", "code", "words"),
    [
        ("y = Neg(a) a = Neg(y)", 18, "invalid", "its own output"),
        ("y = Neg(nothing)", 18, "invalid", "nothing in the model defines"),
        ("y = Neg(x) y = Abs(x)", 18, "invalid", "defined twice"),
        ("y = MatMul(x, x)", 18, "invalid", "float32[2, 3]"),
        ("y = Neg<axis=1>(x)", 18, "invalid", "axis"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", 18, "unsupported", "`shape` depends on the model's data"),
        ("y = Cast<to=17>(x)", 19, "unsupported", "float8e4m3fn"),
        ("y = com.microsoft.Inverse(x)", 18, "unsupported", "com.microsoft"),
        ("y = Add(x, x)", 6, "unsupported", "too old"),
        ("y = Add(x, x)", 99, "unsupported", "too new"),
        ("s = Constant<value_ints=[99999999, 99999999]>() y = ConstantOfShape(s)", 18, "limit", "too large"),
        ('y = own.F(x) } <domain: "own", opset_import: ["own": 1]> F (a) => (b) { b = own.F(a)', 18, "limit", "nest"),
    ],
)
def test_a_faulty_model_gets_one_finding_that_names_the_cause(body, opset, code, words):
    (found,) = read(model(f"(float[2, 3] x) => (float[2, 3] y) {{ {body} }}", opset)).findings
    assert (found.code, bool(found.hint)) == (code, True)
    assert words in found.message
