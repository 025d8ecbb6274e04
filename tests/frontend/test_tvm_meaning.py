"""Signatures, result types and layouts as TVM's source has them, and the calls on which its versions differ."""

import numpy as np
import pytest

from compiler.frontend import autotvm
from compiler.options import Options
from tests.frontend.scripts import assert_computes, error, evaluate, read, workload
from tests.frontend.test_operators import CUBE, FILTERS, IMAGE, LAST, ONES, conv, nchw, nhwc, windows

SPELLINGS = {
    6: "import topi\nn = tvm.reduce_axis((0, 1))",
    7: "ctx = tvm.context('llvm')",
    8: "device = tvm.device('llvm')",
    19: "from tvm import relax\nlower = tvm.lower",
    20: "import tvm as t\nbuild, array = t.compile, t.nd.array",
    24: "from tvm import tirx",
}


def script(call, shapes, dtypes=("float32",) * 3, spelling=""):
    """The call is on line 4."""
    form = "relay.var({0!r}, shape={1}, dtype={2!r})" if "relay" in call else "te.placeholder({1}, {2!r}, {0!r})"
    inputs = [f"{name} = {form.format(name, *rest)}" for name, *rest in zip("abc", shapes, dtypes)]
    return "\n".join([*inputs, *["pass"] * (3 - len(inputs)), f"y = {call}", spelling])


def doubts(reading):
    return [found for found in reading.findings if (found.code, found.severity) == ("ambiguous", "warning")]


def result(text, *arrays):
    return evaluate(workload(text), arrays)[0]


def pooled(a, pad=(0, 0, 0, 0), dilation=1):
    return windows(a, (3, 3), 2, pad, -np.inf, dilation).max((4, 5))


def conv3d(a, b):
    return np.einsum("bcdhw,fc->bfdhw", a, b[:, :, 0, 0, 0])


CALLS = [
    ("relay.nn.relu(data=a)", [CUBE], lambda a: np.maximum(a, 0)),
    ("relay.subtract(rhs=a, lhs=relay.exp(data=b))", [CUBE, CUBE], lambda a, b: np.exp(b) - a),
    ("topi.where(y=a, x=topi.abs(x=b), condition=a > b)", [CUBE, CUBE], lambda a, b: np.where(a > b, abs(b), a)),
    ("relay.nn.prelu(data=a, alpha=b)", [CUBE, (4,)], lambda a, b: np.where(a < 0, a * b[:, None], a)),
    ("topi.nn.prelu(a, b)", [CUBE, (1,)], lambda a, b: np.where(a < 0, a * b, a)),
    ("relay.transpose(data=relay.stack(data=[a, b], axis=0))", [CUBE, CUBE], lambda a, b: np.stack([a, b]).T),
    ("te.compute((5,), lambda i: tir.Sub(b=a[i], a=te.abs(x=a[i], span=None)))", [(5,)], lambda a: abs(a) - a),
    ("relay.nn.adaptive_avg_pool2d(a)", [IMAGE], lambda a: a),
    ("relay.nn.adaptive_max_pool2d(a, layout='NHWC', out_layout='NHWC')", [LAST], lambda a: a),
    ("relay.argmax(a, 0, False, True)", [(3, 7)], lambda a: a.argmax(1)),
    ("relay.argmin(a > b, 1, False, False, True)", [(3, 7), (7,)], lambda a, b: 6 - (a > b)[:, ::-1].argmin(1)),
    ("relay.any(a > b, 0, False, True)", [(9, 2), (2,)], lambda a, b: (a > b).any(1)),
    ("relay.sum(a, [])", [CUBE], np.sum),
    ("topi.sum(a > 0, [1, -1])", [(9, 2)], lambda a: (a > 0).any(1)),
    ("relay.nn.mirror_pad(a, ((0, 1), (2, 0)), 'REFLECT')", [(3, 4)], lambda a: np.pad(a, ((0, 1), (2, 0)), "reflect")),
    ("topi.clip(a, 1, -1)", [CUBE], np.ones_like),
    ("topi.strided_slice(a, [3], [], [-1])", [(5,)], lambda a: a[3:0:-1]),
    ("relay.strided_slice(a, [1], [2], [1], 'size')", [(5,)], lambda a: a[1:3]),
    ("topi.take(a, (b * 9).astype('int32'), 0, 'wrap')", [(3,), (9,)], lambda a, b: a[(b * 9).astype(int) % 3]),
    ("relay.nn.max_pool2d(a, 3, 2, (1, 1), 'NCHW')", [IMAGE], lambda a: pooled(a, ONES)),
    ("relay.nn.max_pool2d(a, 3, 2, (1, 1, 1, 1))", [IMAGE], lambda a: pooled(a, ONES)),
    ("relay.nn.max_pool2d(a, 3, 2, (2, 2), padding=1)", [IMAGE], lambda a: pooled(a, ONES, 2)),
    ("topi.nn.pool1d(a, 2, 2, (0, 0), 'max')", [(1, 2, 6)], lambda a: a.reshape(1, 2, 3, 2).max(3)),
    ("topi.nn.conv3d_ncdhw(a, b, 1, 0, 1, 'float32')", [(1, 2, 3, 3, 3), (4, 2, 1, 1, 1)], conv3d),
    ("topi.nn.conv3d_ncdhw(a, b, 1, 0, 1)", [(1, 2, 3, 3, 3), (4, 2, 1, 1, 1)], conv3d),
    ("topi.nn.conv1d_ncw(data=a, kernel=b)", [CUBE, (2, 4, 1)], lambda a, b: b[..., 0] @ a),
    ("topi.x86.conv2d_nchw(data=a, kernel=b, strides=1, padding=0, dilation=1)", [IMAGE, FILTERS], conv),
    ("topi.nn.conv2d(a, b, 1, 0, 1, layout='NCHW')", [IMAGE, FILTERS], conv),
    ("topi.nn.batch_matmul(y=b, x=a)", [CUBE, CUBE], lambda a, b: a @ b.swapaxes(1, 2)),
    ("topi.nn.dense_pack(a, b)", [(3, 4), (2, 4, 4)], lambda a, b: np.einsum("mk,nkj->mnj", a, b).reshape(3, 8)),
]


@pytest.mark.parametrize(("call", "shapes", "function"), CALLS, ids=[case[0][:40] for case in CALLS])
def test_a_call_means_what_it_does_in_tvm(call, shapes, function):
    reading = read(script(call, shapes))
    assert reading.ready and not doubts(reading), reading.findings
    assert_computes(reading.workloads[0], function)


@pytest.mark.parametrize(
    ("call", "shapes", "dtype", "value"),
    [
        ("topi.nn.conv2d_nhwc(a, b, 1, 0, 1)", [(1, 3, 3, 16), (3, 3, 16, 1)], "float32", 14400),
        ("topi.nn.conv2d_nhwc(a, b, 1, 0, 1, 'int32')", [(1, 3, 3, 16), (3, 3, 16, 1)], "int32", 14400),
        ("topi.nn.conv2d(a, b, 1, 0, 1, 'NHWC')", [(1, 3, 3, 16), (3, 3, 16, 1)], "int8", 64),
        ("topi.nn.conv2d(a, b, 1, 0, 1, 'NHWC', 'int32')", [(1, 3, 3, 16), (3, 3, 16, 1)], "int32", 14400),
        ("topi.nn.conv3d_ndhwc(a, b, 1, 0, 1, 1)", [(1, 1, 3, 3, 16), (1, 3, 3, 16, 1)], "float32", 14400),
        ("topi.nn.conv3d_ndhwc(a, b, 1, 0, 1)", [(1, 1, 3, 3, 16), (1, 3, 3, 16, 1)], "float32", 14400),
        ("topi.nn.conv2d_nchw(a, b, 1, 0, 1)", [(1, 16, 3, 3)] * 2, "int8", 64),
        ("topi.cuda.conv2d_nchw(a, b, 1, 0, 1)", [(1, 16, 3, 3)] * 2, "float32", 14400),
        ("topi.nn.depthwise_conv2d_nhwc(a, b, 1, 0, 1, 'int32')", [(1, 3, 3, 1), (3, 3, 1, 1)], "int32", 900),
        ("topi.nn.dense(a, b.astype('int32'))", [(1, 144)] * 2, "int8", 64),
        ("topi.matmul(a, b.astype('int32'))", [(1, 144), (144, 1)], "int32", 14400),
        ("relay.negative(a) / (b - relay.const(7, 'int8'))", [(1,)] * 2, "int8", -3),
    ],
)
def test_the_type_of_a_result(call, shapes, dtype, value):
    got = result(script(call, shapes, ["int8"] * 2), *[np.full(shape, 10, np.int8) for shape in shapes])
    assert (got.dtype, got.item()) == (dtype, value)


def test_take_marks_an_index_out_of_range_with_nan():
    text = script("topi.take(a, b, mode='nan')", [(2,), (3,)], ["float32", "int32"])
    np.testing.assert_equal(result(text, np.float32([5, 6]), np.int32([-1, 1, 2])), [np.nan, 6, np.nan])


@pytest.mark.parametrize(
    ("call", "shapes", "word"),
    [
        ("topi.nn.dense(a, b, out_type='int32')", [(2, 3), (4, 3)], "out_type"),
        ("topi.nn.dense(a, b, auto_scheduler_rewritten_layout='4j3k')", [(2, 3), (4, 3)], "rewrote"),
        ("topi.nn.conv2d_nchw(a, b, 1, 0, 1, groups=2)", [IMAGE, FILTERS], "groups"),
        ("topi.nn.batch_matmul(a, b, (3, 2, 2))", [CUBE, CUBE], "(3, 4, 4)"),
        ("topi.take(a, b.astype('int32'), mode='raise')", [CUBE, (2,)], "'wrap'"),
        ("relay.nn.dense(a, b, units=5)", [(2, 3), (4, 3)], "units is 5"),
        ("relay.nn.conv2d(a, b, kernel_size=3)", [IMAGE, FILTERS], "kernel_size"),
        ("relay.nn.max_pool2d(a, out_layout='NHWC')", [IMAGE], "out_layout"),
        ("relay.sum(a, exclude=True)", [CUBE], "exclude"),
    ],
)
def test_an_argument_is_never_ignored(call, shapes, word):
    found = error(script(call, shapes))
    assert found.line == 4 and word in found.message


HALVES = np.float32([-1.5, 0.5, 2.5])
ROW = np.float32([[[1, 2, 3, 4, 5]]])
LEAST = np.finfo(np.float32).min
# The call, its input, two versions and the results in them.
CHANGES = [
    ("topi.round(a)", HALVES, (20, 24), [-2, 1, 3], [-2, 0, 2]),
    ("te.compute((3,), lambda i: te.round(a[i]))", HALVES, (20, 24), [-2, 1, 3], [-2, 0, 2]),
    ("topi.nn.pool1d(a, 2, 2, 1, (1, 1), 'max', True)", ROW, (20, 24), [1, 3, 5, LEAST], [1, 3, 5]),
    ("topi.nn.pool1d(a, 2, 2, 1, (1, 1), 'avg', True, 'NCW', False)", ROW, (20, 24), [1, 2.5, 4.5, 0], [1, 2.5, 4.5]),
    ("topi.nn.pool1d(a, 2, 2, 1, (1, 1), 'avg', True)", ROW, (20, 24), [0.5, 2.5, 4.5, 0], [0.5, 2.5, 4.5]),
    (
        "topi.nn.pool1d(a, 2, 2, padding=0, pool_type='avg', ceil_mode=True)",
        ROW,
        (7, 20),
        [1.5, 3.5, 2.5],
        [1.5, 3.5, 5],
    ),
    ("relay.nn.max_pool1d(a, 2, 2, 1)", ROW, (6, 8), [1, 3, 5], [2, 4]),
    ("topi.sum(a, ())", ROW, (7, 19), [15], [1, 2, 3, 4, 5]),
    ("topi.sum(topi.squeeze(a, []), 0)", ROW, (7, 19), [15], [1, 2, 3, 4, 5]),
    ("topi.where(topi.sum(a, 1) > 1, a, a * 0)", np.float32([[1, 1], [0, 1]]), (7, 8), [1, 1, 0, 0], [1, 0, 0, 0]),
]


@pytest.mark.parametrize(("call", "x", "versions", "before", "after"), CHANGES, ids=[c[0][:50] for c in CHANGES])
def test_the_scripts_spelling_settles_the_version(call, x, versions, before, after):
    for version, expected in zip(versions, (before, after)):
        reading = read(script(call, [x.shape], spelling=SPELLINGS[version]))
        assert reading.ready and not doubts(reading), reading.findings
        np.testing.assert_equal(evaluate(reading.workloads[0], [x])[0].ravel(), np.float32(expected))
    doubt = doubts(read(script(call, [x.shape])))[0]
    assert doubt.line == 4 and "before TVM 0." in doubt.message and "from then on" in doubt.message


@pytest.mark.parametrize(
    "call",
    [
        "topi.round(a.astype('int32'))",
        "topi.nn.pool1d(a, 2, 2, 1, (0, 0), 'max', True)",
        "te.compute((5,), lambda i: te.call_pure_extern('float32', 'roundf', a[0, 0, i]))",
    ],
)
def test_no_warning_where_the_versions_agree(call):
    reading = read(script(call, [ROW.shape]))
    assert reading.ready and not doubts(reading)


def test_spellings_that_contradict_each_other_show_no_version():
    assert doubts(read(script("topi.round(a)", [(3,)], spelling="import tvm.s_tir\nfrom tvm import relay")))


def test_a_call_in_another_versions_order_than_the_script():
    (doubt,) = doubts(read(script("relay.nn.max_pool2d(a, 2, 2, (0, 0))", [IMAGE], spelling=SPELLINGS[8])))
    assert "argument 4 is padding before TVM 0.8, and is dilation" in doubt.message


def test_const_is_an_integer_in_te_alone():
    call = "te.compute((1,), lambda i: a[i] + te.const(1.5) + tvm.tir.const(0.25))"
    assert result(script(call, [(1,)], spelling=SPELLINGS[20]), np.float32([0])) == 1.25


def test_powers_of_two_are_exact():
    powers = np.arange(-100, 100, dtype=np.float32)
    np.testing.assert_equal(result(script("topi.log2(a)", [powers.shape]), 2**powers), powers)
    np.testing.assert_equal(result(script("te.compute((200,), lambda i: tir.exp2(a[i]))", [(200,)]), powers), 2**powers)


def test_powers_of_ten_are_exact():
    tens = script("te.compute((11,), lambda i: tir.exp10(a[i]))", [(11,)])
    np.testing.assert_equal(result(tens, np.arange(11, dtype=np.float32)), np.float32([10**n for n in range(11)]))


def pasted(task, data, weight, *more, dtype="float32"):
    return autotvm.read(repr((task, ("TENSOR", data, dtype), ("TENSOR", weight, dtype), *more)), Options())


SLIDE = ((1, 1), (0, 0, 0, 0), (1, 1))


@pytest.mark.parametrize(
    ("task", "data_layout", "kernel_layout", "more"),
    [
        ("conv2d_HWNCnc_tensorcore.cuda", "HWNC", "HWOI", ["int32"]),
        ("conv2d_cudnn.cuda", "NHWC", "OHWI", [2, "NHWC", "int32"]),
        ("conv2d_cudnn.cuda", "NCHW", "OIHW", [2, "NCHW", "int32"]),
        ("conv2d_nhwc_dsp.arm_cpu", "NHWC", "HWOI", ["int32"]),
        ("conv2d_direct_simd.arm_cpu", "NHWC", "HWOI", ["int32"]),
        ("conv2d_nhwc_tensorcore.cuda", "NHWC", "HWIO", ["int32"]),
        ("topi_nn_conv2d", "HWCN", "HWIO", ["HWCN", "int32"]),
        ("group_conv2d_nchwc.image2d", "NCHW", "OIHW", ["int32"]),
    ],
)
def test_the_layouts_of_a_pasted_convolution(task, data_layout, kernel_layout, more):
    groups = 2 if "group" in task or 2 in more else 1
    rng = np.random.default_rng(0)
    x, w = rng.integers(-99, 99, IMAGE), rng.integers(-99, 99, (6, 4 // groups, 3, 2))
    data, kernel = np.einsum(f"NCHW->{data_layout}", x), np.einsum(f"OIHW->{kernel_layout}", w)
    reading = pasted(task, data.shape, kernel.shape, *SLIDE, *more, dtype="int8")
    assert not reading.findings
    (got,) = evaluate(reading.workloads[0], [data.astype(np.int8), kernel.astype(np.int8)])
    np.testing.assert_equal(got, np.einsum(f"NCHW->{data_layout}", conv(x, w, groups=groups)))


def test_other_pasted_tasks():
    (work,) = pasted("conv1d_nwc_dsp.arm_cpu", (1, 5, 3), (1, 3, 3), (1,), (0, 0), (1,), "float32").workloads
    assert_computes(work, lambda x, w: x @ w[0].T)
    (work,) = pasted("dense_gemm.arm_cpu", (2, 3), (3, 3), None, "float32", False, False).workloads
    assert_computes(work, np.matmul)
    (work,) = pasted("depthwise_conv2d_nhwc.arm_cpu", LAST, (3, 3, 4, 1), *SLIDE, "float32").workloads
    assert_computes(work, lambda x, w: nhwc(conv(nchw(x), w.transpose(2, 3, 0, 1), groups=4)))


@pytest.mark.parametrize(
    "arguments",
    [
        ("dense_vnni.x86", (4, 4), (1, 1, 16, 4), None, "int32"),
        ("conv2d_NHWC_hybrid_without_transform.arm_cpu", LAST, (1, 1, 4, 4), *SLIDE, "float32", (3, 3), 4),
        ("conv2d_of_my_own", IMAGE, FILTERS, *SLIDE, "float32"),
    ],
)
def test_a_pasted_task_whose_layout_is_packed_or_unknown(arguments):
    assert [found.code for found in pasted(*arguments).findings] == ["unsupported"]
