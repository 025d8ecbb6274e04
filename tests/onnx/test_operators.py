"""What ONNX's node tests leave out: older opsets, long axes, constant indices and indices out of range."""

import math

import numpy as np
import onnx
import pytest

from compiler import graph, onnx_backend
from compiler.frontend.onnx import table
from compiler.ir.expr import Reduce
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import topological
from compiler.targets.profiles import PROFILES
from tests.onnx.models import assert_close, expected, imported, model, normal, read
from tests.support import ROOT


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


IMAGE = (2, 4, 7, 6)
STATISTICS = {"s": normal(4), "b": normal(4, seed=1), "m": normal(4, seed=2), "v": np.exp(normal(4, seed=3))}
CELL = {"w": normal(2, 12, 5), "r": normal(2, 12, 3), "n": np.array([4, 2], np.int32)}
GATES = {"w": normal(2, 9, 5), "r": normal(2, 9, 3), "b": normal(2, 18), "n": np.array([1, 4], np.int32)}
QUANTISED = {"w": (normal(6, 5) * 20).astype(np.int8), "z": np.arange(5, dtype=np.int8)}
# The opset, the shape of x, the nodes that give y, and their weights.
CASES = {
    "old softmax": (9, IMAGE, "y = Softmax<axis=2>(x)", {}),
    "old hardmax": (11, IMAGE, "y = Hardmax(x)", {}),
    "old clip": (9, IMAGE, "y = Clip<min=-0.5>(x)", {}),
    "old slice": (9, IMAGE, "y = Slice<starts=[1,-3], ends=[99,-1], axes=[1,3]>(x)", {}),
    "old pad": (9, IMAGE, "y = Pad<pads=[0,0,1,2,0,0,-1,0], value=1.5>(x)", {}),
    "old split": (9, IMAGE, "a, y = Split<axis=2, split=[2,5]>(x)", {}),
    "old squeeze": (9, (3, 1), "a = Unsqueeze<axes=[0,3]>(x) y = Squeeze<axes=[2]>(a)", {}),
    "old reduce": (11, IMAGE, "y = ReduceSum<axes=[-1,1], keepdims=0>(x)", {}),
    "old top k": (9, IMAGE, "y, i = TopK<k=2, axis=1>(x)", {}),
    "old upsample": (9, IMAGE, 'y = Upsample<mode="linear">(x, s)', {"s": floats(1, 1, 2, 1.5)}),
    "old resize": (10, IMAGE, "y = Resize(x, s)", {"s": floats(1, 1, 0.6, 2.5)}),
    "resize by sizes": (11, IMAGE, "y = Resize(x, e, e, s)", {"e": floats(), "s": ints(2, 4, 10, 5)}),
    "slice backwards": (18, (5,), "y = Slice(x, a, b, c, d)", dict(zip("abcd", ints([-9], [-99], [0], [-1])))),
    "reflect": (18, IMAGE, 'y = Pad<mode="reflect">(x, p)', {"p": ints(0, 0, 3, 1, 0, 0, 2, 5)}),
    "grouped conv": (
        *(18, IMAGE),
        'y = Conv<group=2, strides=[2,3], auto_pad="SAME_LOWER">(x, w, b)',
        {"w": normal(6, 2, 2, 3), "b": normal(6)},
    ),
    "conv 1d": (18, (1, 3, 9), "y = Conv<dilations=[2], pads=[3,1]>(x, w)", {"w": normal(2, 3, 3)}),
    "conv 3d": (18, (1, 2, 4, 5, 3), "y = Conv<pads=[1,0,1,1,0,1]>(x, w)", {"w": normal(3, 2, 3, 2, 3)}),
    "conv transpose": (
        *(18, IMAGE),
        "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,1,2], output_padding=[1,2]>(x, w, b)",
        {"w": normal(4, 3, 3, 4), "b": normal(6)},
    ),
    "sparse conv transpose": (
        *(18, (2, 2, 4)),
        'y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)',
        {"w": normal(2, 1, 2)},
    ),
    "valid pool": (18, (2, 2, 7), 'y = MaxPool<kernel_shape=[2], strides=[3], ceil_mode=1, auto_pad="VALID">(x)', {}),
    "resize onto a tie": (18, (1, 1, 2, 7), 'y = Resize(x, "", s)', {"s": floats(1, 1, 1, 0.7)}),
    "overhanging average": (
        *(19, IMAGE),
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)",
        {},
    ),
    "pool indices": (18, IMAGE, "a, i = MaxPool<kernel_shape=[2,3], dilations=[2,1]>(x) y = Cast<to=1>(i)", {}),
    "batch norm": (9, IMAGE, "y = BatchNormalization(x, s, b, m, v)", STATISTICS),
    "lrn": (13, IMAGE, "y = LRN<size=3, alpha=0.3, beta=0.75>(x)", {}),
    "long cumsum": (14, (2, 5000), "a = Sign(x) y = CumSum<exclusive=1, reverse=1>(a, k)", {"k": ints(1)[0]}),
    "long top k": (
        *(18, (3001, 2)),
        "r = Round(x) v, i = TopK<axis=0, largest=0>(r, k) j = Cast<to=1>(i) y = Concat<axis=0>(v, j)",
        {"k": ints(20)},
    ),
    "gather a run": (18, IMAGE, "y = Gather<axis=2>(x, i)", {"i": ints([0, 2], [4, -1])}),
    "scatter rows": (18, (5, 3, 2), "y = ScatterND(x, i, u)", {"i": ints([4, 0], [-2, 1]), "u": normal(2, 2)}),
    "scatter a part": (18, (5, 3), "y = ScatterElements(x, i, u)", {"i": ints([4, 0], [1, -2]), "u": normal(2, 2)}),
    "einsum of three": (
        18,
        (2, 3, 4),
        'y = Einsum<equation="...j,jk,lk">(x, a, b)',
        {"a": normal(4, 5), "b": normal(6, 5)},
    ),
    "power": (18, IMAGE, "a = Pow(x, p) b = Abs(a) y = Pow(b, q)", {"p": floats(3), "q": floats(0.5)}),
    "ragged lstm": (
        *(18, (4, 2, 5)),
        'y = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, "", n)',
        CELL,
    ),
    "gru that resets last": (
        *(18, (4, 2, 5)),
        'a, y = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>(x, w, r, b, n)',
        GATES,
    ),
    "dynamic quantisation": (
        *(18, (3, 6)),
        "q, s, p = DynamicQuantizeLinear(x) t = MatMulInteger(q, w, p, z) f = Cast<to=1>(t) y = Mul(f, s)",
        QUANTISED,
    ),
    "signed activations": (
        *(18, (2, 3, 6)),
        "q = QuantizeLinear(x, s, p) t = MatMulInteger(q, w, p, z) y = Cast<to=1>(t)",
        {**QUANTISED, "s": np.array(0.02, np.float32), "p": np.array(-7, np.int8)},
    ),
    **{
        f"unsigned weights around {zero}": (
            *(18, (3, 6)),
            "q, s, p = DynamicQuantizeLinear(x) t = MatMulInteger(q, w, p, z) y = Cast<to=1>(t)",
            {"w": np.linspace(0, 255, 30).astype(np.uint8).reshape(6, 5), "z": np.array(zero, np.uint8)},
        )
        for zero in (128, 100)
    },
    "branch on data": (
        *(18, (3,)),
        """t = ReduceSum<keepdims=0>(x) c = Less(t, z)
        y = If<then_branch = a () => (float[3] p) {p = Neg(x)}, else_branch = b () => (float[3] q) {q = Exp(x)}>(c)""",
        {"z": floats(0)[0]},
    ),
}


def unary(opset, shape, body, weights):
    proto = model(f"(float{list(shape)} x) => (float y) {{ {body} }}", opset, **weights)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize("name", CASES)
def test_the_compiled_model_matches_onnx_runtime(name):
    proto, x = unary(*CASES[name]), normal(*CASES[name][1])
    assert_close(onnx_backend.run_model(proto, [x]), expected(proto, x=x))


def work(workload):
    """How many terms all its reductions have."""
    parts = [(t, n) for t in topological(workload.outputs) if t.body is not None for n in nodes(t.body)]
    return sum(t.size * math.prod(a.extent for a in n.axes) for t, n in parts if isinstance(n, Reduce))


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = CumSum(x, k)", {"k": ints(0)[0]}),
        ("y, i = TopK(x, k)", {"k": ints(10)}),
        ("y = ScatterElements(x, i, x)", {"i": np.arange(100_000)[::-1]}),
    ],
)
def test_work_on_a_long_axis_is_not_quadratic(body, weights):
    assert work(read(unary(18, (100_000,), body, weights)).workloads[0]) < 100_000 * 200


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
def test_indices_from_data_are_wrapped_once_and_then_clamped(op):
    shape = (6, 1) if op == "GatherND" else (6,)
    proto = model(f"(float[4] x, int64{list(shape)} i) => (float[6] y) {{ y = {op}(x, i) }}")
    indices = ints(-1, 4, -5, 2**63 - 1, -(2**63), 2**32 + 1).reshape(shape)
    assert onnx_backend.run_model(proto, [floats(10, 11, 12, 13), indices])[0].tolist() == [13, 13, 10, 13, 10, 13]


def test_scale_and_shift_fold_into_a_convolution_that_nothing_else_reads():
    weights = {"w": normal(4, 4, 3, 3), "k": normal(4, 1, 1), **STATISTICS}
    body = "c = Conv(x, w) n = BatchNormalization(c, s, b, m, v) p = Mul(k, n) q = Add(p, k)"
    x = normal(*IMAGE)
    for last, constants in (("y = Relu(q)", 2), ("y = Add(q, c)", 4)):
        proto = unary(18, IMAGE, f"{body} {last}", weights)
        assert len(graph.build(read(proto).workloads[0], PROFILES["avx2"]).constants) == constants
        assert_close(onnx_backend.run_model(proto, [x]), expected(proto, x=x))


def test_a_constant_that_varies_along_the_width_is_not_taken_for_channels():
    proto = unary(18, (1, 4, 4, 4), "c = Conv(x, w) y = Mul(c, k)", {"w": normal(4, 4, 1, 1), "k": normal(4)})
    x = normal(1, 4, 4, 4)
    assert_close(onnx_backend.run_model(proto, [x]), expected(proto, x=x))


def test_log_softmax_keeps_the_digits_of_a_confident_prediction():
    (result,) = onnx_backend.run_model(unary(18, (4,), "y = LogSoftmax(x)", {}), [floats(20, 0, 0, 0)])
    np.testing.assert_allclose(result, [-6.18346e-9, -20, -20, -20], rtol=1e-5)


def test_inputs_whose_shapes_do_not_match_are_invalid():
    (found,) = read(unary(18, (2, 3), "y = Add(x, k)", {"k": normal(4)})).findings
    assert found.code == "invalid" and "float32[2, 3], float32[4]" in found.message


def test_gelu_is_accurate_in_its_negative_tail():
    x = np.linspace(-6, 8, 281, dtype=np.float32)
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    (result,) = onnx_backend.run_model(unary(20, x.shape, "y = Gelu(x)", {}), [x])
    np.testing.assert_allclose(result, exact, rtol=2e-4)
    np.testing.assert_allclose(result, exact, atol=1e-6)


def test_a_models_own_function_takes_attributes_and_defaults():
    proto = model(
        """(float[3] x) => (float[3] y) { a = own.Leak<slope=0.5>(x) y = own.Leak(a) }
        <domain: "own", opset_import: ["": 18]> Leak <slope: float = 0.25> (v) => (r)
        { r = LeakyRelu<alpha: float = @slope>(v) }"""
    )
    assert imported(proto, x=floats(-8, 0, 2))[0].tolist() == [-1, 0, 2]


def test_the_table_of_operators_is_current():
    written, current = (ROOT / "docs/operators.md").read_text(), table.markdown()
    if onnx.defs.onnx_opset_version() != table.NEWEST_OPSET:  # the rest lists what this version of onnx defines
        written, current = written.partition("## Expanded")[0], current.partition("## Expanded")[0]
    assert written == current, "run: python -m compiler.frontend.onnx.table > docs/operators.md"
