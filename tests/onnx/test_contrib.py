"""ONNX Runtime's own operators, against its kernels, or against standard ONNX where it has none for the CPU."""

import re

import numpy as np
import onnx
import pytest

from compiler import graph, onnx_backend
from compiler.findings import Code
from compiler.frontend.onnx.model import unpack
from compiler.frontend.onnx.roles import Cache, Index, Mask, Usage
from compiler.ir.chain import Chain
from compiler.schedule.attention import describe
from compiler.targets.profiles import PROFILES
from tests.onnx import models
from tests.onnx.models import assert_close, expected, imported, normal, read

i32, i64 = np.int32, np.int64


def model(body, inputs, opset=18, shapes=None, **weights):
    """`ms.` is the domain. The outputs are the tensors called y, y1 and so on. ONNX Runtime infers no type for qk."""
    proto = models.model(f"() => () {{ {body.replace('ms.', 'com.microsoft.')} }}", opset, **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for name, array in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, (shapes or {}).get(name, array.shape)))
    names = [name for node in proto.graph.node for name in node.output if re.fullmatch(r"y\d?", name)]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("qk", onnx.TensorProto.FLOAT, None))
    return proto


def noise(**shapes):
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


ROWS = noise(x=(2, 3, 8), s=(2, 3, 8), g=(8,), b=(8,), c=(8,))
IMAGE = noise(x=(1, 4, 5, 6), w=(6, 2, 3, 3), b=(6,), z=(1, 6, 3, 4))
TOKENS = noise(w=(9, 8), p=(5, 8), s=(2, 8), g=(8,), b=(8,)) | {"ids": i32([[8, 0, 3], [1, 1, 7]])}
FLAGS = {"t": i32([[0, 1, 1], [0, 0, 1]]), "m": i32([[1, 1, 1], [1, 1, 0]])}
SELF = noise(x=(2, 3, 6), w=(6, 24), b=(24,), past=(2, 2, 2, 4, 4), bias=(1, 2, 3, 3))
CROSS = noise(q=(2, 3, 8), k=(2, 5, 8), v=(2, 5, 12), b=(28,), bias=(2, 1, 3, 5))
STEP = noise(q=(2, 3, 8), k=(2, 3, 8), v=(2, 3, 8), b=(24,), pk=(2, 2, 4, 4), pv=(2, 2, 4, 4))
HOLES = i32([[1, 0, 1, 1, 0, 1, 1], [0, 0, 1, 1, 1, 1, 1]])
TABLES = noise(cos=(12, 8), sin=(12, 8))
ROTARY = noise(x=(2, 3, 32), h=(2, 2, 3, 16), cos=(12, 8), sin=(12, 8), c=(12, 2), s=(12, 2))
PLACES = {"at": i64([[0, 4, 11], [2, 3, 3]]), "start": i64([5])}
HEADS = "num_heads=2"
CASES = {
    "product": ("y = ms.FusedMatMul<alpha=0.5, transA=1, transB=1>(a, b)", noise(a=(2, 4, 3), b=(5, 4))),
    "product, batch moved": (
        "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)",
        noise(a=(5, 2, 3, 4), b=(6, 2, 3, 4)),
    ),
    "gemm": (
        'y = ms.FusedGemm<transB=1, beta=2.0, activation="LeakyRelu", activation_alpha=0.2>(a, b, c)',
        noise(a=(3, 4), b=(5, 4), c=(5,)),
    ),
    "conv, clip": ('y = ms.FusedConv<group=2, activation="Clip", activation_params=[0.0, 2.0]>(x, w, b)', IMAGE),
    "conv, residual": ('y = ms.FusedConv<group=2, activation="Relu">(x, w, "", z)', IMAGE),
    "conv, hard sigmoid": (
        'y = ms.FusedConv<group=2, strides=[2,1], activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)',
        IMAGE,
    ),
    "activations": (
        "y = ms.Gelu(x)  y1 = ms.BiasGelu(x, b)  y2 = ms.FastGelu(x)  y3 = ms.FastGelu(x, b)  y4 = ms.QuickGelu(x)"
        "  y5 = ms.QuickGelu<alpha=1.0>(x)",
        ROWS,
    ),
    "skip norm": ("y, m, v, y1 = ms.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)", ROWS),
    "skip norm, statistics": ("y, y1, y2 = ms.SkipLayerNormalization(x, s, g)", ROWS),
    "skip norm, broadcast": ("y = ms.SkipLayerNormalization(x, s, g)", ROWS | noise(s=(3, 8))),
    "simplified norm": ("y, y1 = SimplifiedLayerNormalization<epsilon=0.1>(x, g)", ROWS),
    "skip simplified norm": ("y, y1, y2, y3 = ms.SkipSimplifiedLayerNormalization(x, s, g, c)", ROWS),
    "embedding": ("y, y1, y2 = ms.EmbedLayerNormalization(ids, t, w, p, s, g, b, m)", TOKENS | FLAGS),
    "embedding, positions": (
        'y, y1 = ms.EmbedLayerNormalization(ids, "", w, p, "", g, b, "", at)',
        TOKENS | {"at": i32([[4, 0, 2]])},
    ),
    "attention, bias": (f'y = ms.Attention<{HEADS}, scale=0.3>(x, w, b, "", "", bias)', SELF),
    "attention, lengths": (f"y = ms.Attention<{HEADS}>(x, w, b, m)", SELF | {"m": i32([3, 1])}),
    "attention, left padding": (f"y = ms.Attention<{HEADS}>(x, w, b, m)", SELF | {"m": i32([3, 2, 1, 0])}),
    "attention, one column": (f"y = ms.Attention<{HEADS}>(x, w, b, m)", SELF | {"m": i32([[1], [1]])}),
    "attention, weak mask": (f"y = ms.Attention<{HEADS}, mask_filter_value=-1.0>(x, w, b, m)", SELF | FLAGS),
    "attention, weak and causal": (
        f"y, y1 = ms.Attention<{HEADS}, mask_filter_value=-1.0, unidirectional=1>(x, w, b, m)",
        SELF | FLAGS,
    ),
    "attention, square mask": (f"y = ms.Attention<{HEADS}>(x, w, b, m)", SELF | {"m": i32([np.eye(3), np.tri(3)])}),
    "attention, wide values": (f"y = ms.Attention<{HEADS}, qkv_hidden_sizes=[6,6,12]>(x, w, b)", SELF),
    "attention, past": (f"y, y1 = ms.Attention<{HEADS}, unidirectional=1>(x, w, b, m, past)", SELF | {"m": HOLES}),
    "heads": (f"y, y1, y2 = ms.MultiHeadAttention<{HEADS}>(q, k, v, b, m, bias)", CROSS | {"m": i32([5, 2])}),
    "heads, scores": (f'y, k1, v1, qk = ms.MultiHeadAttention<{HEADS}>(q, k, v, b, "", bias)  y1 = Neg(qk)', CROSS),
    "heads, causal over more keys": (f"y = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(q, k, v)", CROSS),
    "heads, one causal query": (
        f"y = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(q, k, v)",
        CROSS | noise(q=(2, 1, 8)),
    ),
    "heads, cached keys": (
        f"y = ms.MultiHeadAttention<{HEADS}>(q, k, v, b)",
        STEP | noise(k=(2, 2, 5, 4), v=(2, 2, 5, 4)),
    ),
    "heads, past": (
        f'y, y1, y2 = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(q, k, v, b, m, "", pk, pv)',
        STEP | {"m": HOLES},
    ),
    "rotary": ("y = ms.RotaryEmbedding(x, at, cos, sin)  y1 = ms.RotaryEmbedding(h, start, cos, sin)", ROTARY | PLACES),
    "rotary, interleaved": ("y = ms.RotaryEmbedding<interleaved=1>(x, start, cos, sin)", ROTARY | PLACES),
    "rotary, in part": (
        "y = ms.RotaryEmbedding<num_heads=4, rotary_embedding_dim=4>(x, at, c, s)"
        "  y1 = ms.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4, interleaved=1>(h, at, c, s)",
        ROTARY | PLACES,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_onnx_runtimes_answer(case):
    body, inputs = CASES[case]
    proto = model(body, inputs)
    assert_close(imported(proto, **inputs), expected(proto, **inputs))


def test_layer_normalization_is_read_in_opsets_that_lack_it():
    proto = model("y = LayerNormalization<epsilon=0.1>(x, g, b)", ROWS, opset=11)
    assert_close(imported(proto, **ROWS), expected(proto, **ROWS))


def grouped(lengths, new, past, attributes="", more="", **extra):
    """Sequences that hold `lengths` keys once `new` are added to a cache with `past` places."""
    batch = len(lengths)
    rows, cache = (batch, new), (batch, 2, past, 16)
    inputs = noise(q=(*rows, 64), k=(*rows, 32), v=(*rows, 32), qkv=(*rows, 128), pk=cache, pv=cache) | TABLES
    operands = 'qkv, "", ""' if extra.pop("packed", False) else "q, k, v"
    body = f"""y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2 {attributes}>(
        {operands}, pk, pv, last, total {more})"""
    inputs |= {"last": i32(lengths) - 1} | extra
    return model(body, inputs, total=np.array(max(lengths), i32)), inputs


TURNED = {"attributes": ", do_rotary=1", "more": ", cos, sin"}
GROUPED = {
    "prompt": grouped([4, 4], 4, 0, **TURNED),
    "padded prompt": grouped([5, 2], 5, 0, **TURNED),
    "next token": grouped([6, 6], 1, 5, ", do_rotary=1, rotary_interleaved=1, scale=0.1", ", cos, sin"),
    "next token after padding": grouped([6, 3], 1, 5, **TURNED),
    "second prompt, packed": grouped([7], 3, 4, packed=True, **TURNED),
    "prompt in a cache with room": grouped([3], 3, 8, **TURNED),
    "token in a cache with room": grouped([4, 2], 1, 8, **TURNED),
    "window": grouped([7], 4, 3, ", local_window_size=2, softcap=1.5"),
    "padded window": grouped([6, 2], 6, 0, ", local_window_size=2"),
    "both ways": grouped([4, 3], 4, 0, ", causal=0"),
    "smooth": grouped([5], 2, 3, ", smooth_softmax=1"),
    "positions": grouped([5], 2, 3, ", do_rotary=1", ", cos, sin, at", at=i64([[9, 2]])),
    "positions of a prompt": grouped([3, 3], 3, 0, ", do_rotary=1", ", cos, sin, at", at=PLACES["at"] + [[1, 0, 0]]),
    "bias and sinks": grouped(
        [5], 2, 3, ", softcap=2.0", ', "", "", "", bias, s', bias=normal(1, 1, 2, 5), s=normal(4)
    ),
}


@pytest.mark.parametrize("case", GROUPED)
def test_grouped_attention_and_its_cache_are_onnx_runtimes(case):
    proto, inputs = GROUPED[case]
    assert_close(imported(proto, **inputs), expected(proto, **inputs))


NHWC = noise(x=(2, 3, 5, 4), s=(2, 4), g=(4,), b=(4,), w=(4, 2, 2, 4))
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
PACKED = noise(p=(2, 3, 2, 3, 4), kv=(2, 5, 2, 2, 4), q=(2, 3, 8), b=(24,))
SPELT_OUT = {
    "y = ms.GemmFastGelu(x, w, b)": ("m = MatMul(x, w)  y = ms.FastGelu(m, b)", ROWS | noise(w=(8, 8))),
    "y = ms.BiasAdd(x, b, s)": ("y = Sum(x, b, s)", ROWS),
    "y = ms.BiasSplitGelu(x, b)": (
        "a = Add(x, b)  l, r = Split<axis=2, num_outputs=2>(a)  e = Gelu(r)  y = Mul(l, e)",
        ROWS,
    ),
    "y = ms.NhwcConv<strides=[1,2]>(x, w, b)": (
        f"t = {FIRST}(x)  u = {FIRST}(w)  c = Conv<strides=[1,2]>(t, u, b)  y = {LAST}(c)",
        NHWC,
    ),
    "y, y1 = ms.SkipGroupNorm<groups=2, activation=1>(x, g, b, s, b)": (
        f"""o = Constant<value_ints=[1,2]>()  u = Unsqueeze(s, o)  a = Sum(x, u, b)  t = {FIRST}(a)
        n = GroupNormalization<num_groups=2>(t, g, b)  e = ms.QuickGelu<alpha=1.0>(n)  y = {LAST}(e)
        y1 = Identity(a)""",
        NHWC,
    ),
    f'y = ms.MultiHeadAttention<{HEADS}>(p, "", "", b)': (
        f"""a, c, d = Split<axis=3, num_outputs=3>(p)  o = Constant<value_ints=[0,0,-1]>()
        e = Reshape(a, o)  k = Reshape(c, o)  v = Reshape(d, o)  y = ms.MultiHeadAttention<{HEADS}>(e, k, v, b)""",
        PACKED,
    ),
    f"y = ms.MultiHeadAttention<{HEADS}>(q, kv)": (
        f"""c, d = Split<axis=3, num_outputs=2>(kv)  o = Constant<value_ints=[0,0,-1]>()
        k = Reshape(c, o)  v = Reshape(d, o)  y = ms.MultiHeadAttention<{HEADS}>(q, k, v)""",
        PACKED,
    ),
}


@pytest.mark.parametrize("body", SPELT_OUT)
def test_what_onnx_runtime_runs_only_on_a_gpu_equals_its_steps(body):
    steps, inputs = SPELT_OUT[body]
    assert_close(imported(model(body, inputs), **inputs), expected(model(steps, inputs, opset=21), **inputs))


def halved(proto, inputs):
    for value in proto.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return proto, {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in inputs.items()}


LONG = noise(x=(2, 24, 16), w=(16, 96), b=(96,), q=(2, 24, 32), k=(2, 24, 32), v=(2, 24, 32)) | {"m": i32([24, 9])}
CHAINS = {
    "projected": (model(f"y = ms.Attention<{HEADS}>(x, w, b, m)", LONG), LONG),
    "causal": (model(f"y = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(q, k, v, b)", LONG), LONG),
    "half": halved(model(f"y = ms.MultiHeadAttention<{HEADS}>(q, k, v, b, m)", LONG), LONG),
    "grouped": grouped([24, 20], 24, 0),
    "decoding": grouped([33], 1, 32),
}


@pytest.mark.parametrize("case", CHAINS)
def test_attention_becomes_one_kernel(case):
    proto, inputs = CHAINS[case]
    calls = graph.build(read(proto).workloads[0], PROFILES["avx2"]).calls
    (found,) = [describe(call.kernel) for call in calls if isinstance(call.kernel, Chain)]
    assert found.density < 0.6 if case in ("causal", "grouped") else found.density == 1
    for got, want in zip(onnx_backend.run_model(proto, inputs), expected(proto, **inputs), strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-2 if case == "half" else 2e-4)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("y = ms.Gelu<newer=1>(x)", Code.UNSUPPORTED, "it has the attribute `newer`"),
        ("y = ms.FastGelu(x, b, c)", Code.UNSUPPORTED, "only its first 2 inputs"),
        ("y, y1 = ms.FastGelu(x)", Code.UNSUPPORTED, "only its first 1 outputs"),
        ('y = ms.FusedGemm<activation="Odd">(x, s)', Code.UNSUPPORTED, "its activation is Odd"),
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, g)", Code.UNSUPPORTED, "`do_rotary`"),
        ("y = ms.nchwc.Conv(x, s)", Code.UNSUPPORTED, "extended level"),
        ("y = ms.BeamSearch(x)", Code.UNSUPPORTED, "com.microsoft"),
        ("y = ms.SkipLayerNormalization(x, s)", Code.INVALID, "`scale` is missing"),
        ('y = ms.QuickGelu<alpha="one">(x)', Code.INVALID, "`alpha` must be of the type FLOAT"),
        ("y = ms.MultiHeadAttention<num_heads=3>(x, x, x)", Code.INVALID, "does not divide into 3 heads"),
    ],
)
def test_what_is_not_understood_is_refused(body, code, words):
    (found,) = read(model(body, ROWS)).findings
    assert found.code == code and words in found.message


def decoder(shapes=None, batch=1):
    """As exporters write it: the lengths come from a mask over all the keys."""
    inputs = grouped([5] * batch, 2, 3)[1] | {"mask": np.ones((batch, 5), i64)}
    body = """count = ReduceSum<keepdims=0>(mask, ones)  less = Sub(count, one)  last = Cast<to=6>(less)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
        y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            q, k, v, pk, pv, last, total, cos, sin)"""
    used = {name: inputs[name] for name in ("q", "k", "v", "pk", "pv", "mask")}
    return model(body, used, shapes=shapes, one=np.array(1), ones=i64([1]), **noise(cos=(48, 8), sin=(48, 8)))


def test_generated_inputs_suit_these_operators():
    body, inputs = CASES["embedding"]
    tables = {name: inputs[name] for name in "wps"}
    embedding = Usage(unpack("", model(body, FLAGS | {"ids": inputs["ids"]}, **tables), None))
    assert [embedding.role(name, "i") for name in ("ids", "t", "m")] == [Index(9), Index(2), Mask(1, 0)]
    decoding = Usage(unpack("", decoder(), None))
    assert (decoding.role("mask", "i"), decoding.role("pv", "f")) == (Mask(1, 1), Cache("y2", 2))
