"""The operators of ONNX Runtime's quantiser, against its kernels, at fixed sizes and over a range of batches."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from compiler.ir.tensor import topological
from tests.onnx import models, ranged
from tests.onnx.models import as_written, assert_close, imported, normal, read
from tests.onnx.test_blocks import steps, whole
from tests.onnx.test_contrib import model

i8, u8, i32, f32 = np.int8, np.uint8, np.int32, np.float32
# An average between scales of a simple ratio would often be a tie.
SCALES = {"s": f32(0.021), "t": f32(0.013137), "r": f32(0.037), "big": f32(0.9), "unit": f32(1 / 256)}
POINTS = {"z": u8(119), "v": u8(3), "p": u8(131), "n": i8(-7), "nought": i8(0), "low": i8(-128)}
IMAGE, ROWS, SIGNED = whole(u8, 3, 4, 6, 5), whole(u8, 3, 5, 8), whole(i8, 3, 5, 8)


def halved(*shape):
    """Weights whose pairs of products do not saturate in ONNX Runtime on AVX2."""
    return whole(i8, *shape) // 2


FILTERS = {"w": halved(6, 2, 3, 3), "ws": steps(6), "wz": np.zeros(6, i8), "b": whole(np.int16, 6).astype(i32)}
MATRIX = {"w": halved(8, 12), "ws": steps(12), "wz": np.zeros(12, i8), "b": normal(12), "c": i32(range(-600, 600, 100))}
TABLES = {"a": whole(u8, 9, 8), "b": whole(u8, 6, 8), "c": whole(u8, 2, 8), "g": whole(u8, 8), "h": whole(u8, 8)}
POOL = "ms.QLinearAveragePool<kernel_shape=[3,2], strides=[2,2]"
CASES = {
    "add": ("y = ms.QLinearAdd(x, s, z, k, t, v, r, p)", IMAGE, {"k": whole(u8, 4, 1, 5)}),
    "add, signed": ("y = ms.QLinearAdd(x, s, n, x, t, low, r, nought)", SIGNED, {}),
    "mul": ("y = ms.QLinearMul(x, s, n, k, t, low, r, n)", SIGNED, {"k": whole(i8, 8)}),
    "where": ("y = ms.QLinearWhere(c, x, s, z, k, t, v, r, p)", ROWS, {"k": whole(u8, 8), "c": normal(5, 8) > 0}),
    "concat": ("y = ms.QLinearConcat<axis=-3>(r, p, x, s, z, x, r, p, x, t, v)", IMAGE, {}),
    "sigmoid": ("y = ms.QLinearSigmoid(x, s, n, unit, low)", SIGNED, {}),
    "leaky relu": ("y = ms.QLinearLeakyRelu<alpha=0.2>(x, s, z, t, p)", ROWS, {}),
    "softmax": ("y = ms.QLinearSoftmax<opset=13, axis=1>(x, s, n, unit, low)", SIGNED, {}),
    "old softmax": ("y = ms.QLinearSoftmax<opset=11, axis=1>(x, r, z, unit, v)", ROWS, {}),
    "pool": (f"y = {POOL}, pads=[1,0,1,1]>(x, s, z, t, p)", IMAGE, {}),
    "pool, padding counted": (f"y = {POOL}, pads=[1,0,1,1], count_include_pad=1>(x, s, z, t, p)", IMAGE, {}),
    "pool, overhang": (f"y = {POOL}, ceil_mode=1, channels_last=1>(x, s, z, t, p)", IMAGE, {}),
    "pool, overhang and padding": (f"y = {POOL}, ceil_mode=1, count_include_pad=1>(x, s, z, t, p)", IMAGE, {}),
    "global pool": ("y = ms.QLinearGlobalAveragePool(x, s, z, t, p)", IMAGE, {}),
    "global pool, channels last": ("y = ms.QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, p)", IMAGE, {}),
    "max pool": ("y = ms.NhwcMaxPool<kernel_shape=[2,3], pads=[1,1,0,1]>(x)", IMAGE, {}),
    "conv": ("y = QLinearConv<group=2, pads=[1,1,1,1]>(x, s, z, w, ws, wz, r, p, b)", IMAGE, FILTERS),
    "conv, channels last": (
        "y = ms.QLinearConv<group=2, channels_last=1, pads=[0,1,1,0]>(x, s, z, w, ws, wz, r, p, b)",
        whole(u8, 3, 5, 6, 4),
        FILTERS,
    ),
    "product": ("y = QLinearMatMul(x, s, z, w, ws, wz, r, p)", ROWS, MATRIX),
    "gemm": ("y = ms.QGemm<alpha=0.7>(x, s, z, w, ws, wz, c, r, p)", ROWS[:, 0], MATRIX),
    "gemm to floats": ("y = ms.QGemm<transB=1>(x, s, z, w, ws, wz, c)", ROWS[:, 0], MATRIX | {"w": halved(12, 8)}),
    "to floats": ("y = ms.MatMulIntegerToFloat(x, w, s, ws, z, wz, b)", ROWS, MATRIX),
    "dynamic": ("y = ms.DynamicQuantizeMatMul(x, w, ws, wz, b)", normal(3, 5, 8), MATRIX),
    "attention": ('y, y1 = ms.QAttention<num_heads=2, unidirectional=1>(x, w, b, s, ws, "", z, wz)', ROWS, MATRIX),
    "lstm": (
        'y, y1, y2 = ms.DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">'
        '(x, w, u, b, "", "", "", "", e, o, f, l)',
        normal(4, 2, 8),
        {"w": halved(2, 8, 12), "u": halved(2, 3, 12), "b": normal(2, 24), "e": steps(2, 12) / 4}
        | {"o": np.zeros((2, 12), i8), "f": steps(2) / 4, "l": i8([0, 0])},
    ),
    "embedding": (
        "k = Mod(x, two)  y, y1 = ms.QEmbedLayerNormalization(x, k, a, b, c, g, h, k, s, t, r, s, t, z, v, p, v, z)",
        whole(u8, 3, 5).astype(i32) % 9,
        TABLES | {"two": i32(2)},
    ),
    "16 bits": (
        "q = ms.QuantizeLinear<axis=2>(x, e, o)  y = ms.DequantizeLinear<axis=2>(q, e, o)",
        normal(3, 5, 8),
        {"e": steps(8) / 100, "o": whole(np.int16, 8)},
    ),
}


def assert_same_but_for_ties(results, answers):
    for result, answer in zip(results, answers, strict=True):
        assert (result.dtype, result.shape) == (answer.dtype, answer.shape)
        if answer.dtype.itemsize == 1:
            off = np.abs(result.astype(int) - answer)
            assert off.max() <= 1 and off.mean() < 0.05 and len(np.unique(answer)) > 3
        else:
            assert_close([result], [answer])


@pytest.mark.parametrize("case", CASES)
def test_a_quantised_operator_gives_onnx_runtimes_answer_at_any_batch(case):
    text, x, weights = CASES[case]
    weights = {name: np.asarray(value) for name, value in (SCALES | POINTS | weights).items()}
    proto = model(text, {"x": x}, 21, **weights)
    answers = as_written(proto, x=x)
    assert_same_but_for_ties(imported(proto, x=x), answers)
    reading = read(model(text, {"x": x}, 21, {"x": ("n", *x.shape[1:])}, **weights), dim=["n=2..7"])
    assert_same_but_for_ties(ranged.run(reading, {"x": x}).values(), answers)


def test_a_quantised_mean_is_the_mean_of_what_the_bytes_stand_for():
    """ONNX Runtime declares the operator, but has no kernel for it."""
    weights = {name: np.asarray(value) for name, value in (SCALES | POINTS).items()}
    proto = model("y = ms.QLinearReduceMean<axes=[1], keepdims=0>(x, s, z, t, p)", {"x": ROWS}, **weights)
    answer = np.rint((ROWS - 119.0).mean(1) * 0.021 / 0.013137 + 131).clip(0, 255).astype(u8)
    assert_same_but_for_ties(imported(proto, x=ROWS), [answer])


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = [{"x": x}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_what_onnx_runtimes_quantiser_writes_keeps_its_weights_as_bytes(form, tmp_path):
    text = """(float[2,4,8,8] x) => (float[2,5] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  l = LeakyRelu(a)  d = Conv<group=4, pads=[1,1,1,1]>(l, v)  s = Sigmoid(d)
        m = Mul(s, d)  r = Add(m, x)  c = Concat<axis=1>(r, l)  p = AveragePool<kernel_shape=[2,2]>(c)
        g = GlobalAveragePool(p)  f = Flatten(g)  e = Gemm<transB=1>(f, u, h)  y = Softmax(e) }"""
    shapes = {"w": (4, 4, 3, 3), "b": (4,), "v": (4, 1, 3, 3), "u": (5, 8), "h": (5,)}
    x, path = normal(2, 4, 8, 8), tmp_path / "quantised.onnx"
    floats = models.model(text, **{name: normal(*shape) / 3 for name, shape in shapes.items()})
    del floats.opset_import[1:]
    quantization.quantize_static(
        floats,
        path,
        Samples(x),
        form,
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    proto = onnx.load(path)
    np.testing.assert_allclose(imported(proto, x=x), as_written(proto, x=x), atol=0.01)
    weights = [t for t in topological(read(proto).workloads[0].outputs) if t.data is not None and t.size > 8]
    assert [t.dtype for t in weights] == ["int8"] * 3
