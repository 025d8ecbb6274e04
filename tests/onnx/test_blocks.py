"""Weights of 4 bits and bfloat16, against ONNX Runtime. They must reach the graph stage as narrow as they came."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from compiler.findings import Code
from compiler.frontend.onnx import files, peer
from compiler.ir.tensor import topological
from compiler.options import Options
from tests.onnx import ranged
from tests.onnx.models import as_written, assert_close, imported, normal, read
from tests.onnx.test_contrib import model

rng = np.random.default_rng(0)
i4, u4, bf16, u8, f32 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.bfloat16, np.uint8, np.float32


def whole(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def steps(*shape):
    return rng.uniform(0.01, 0.05, shape).astype(f32)


def constants(workload):
    return [t for t in topological(workload.outputs) if t.data is not None]


def n_bits(bits, depth, block, rest="", **more):
    blocks = -(-depth // block)
    weights = {"w": whole(u8, 6, blocks, block * bits // 8), "s": steps(6 * blocks), **more}
    text = f"y = ms.MatMulNBits<K={depth}, N=6, bits={bits}, block_size={block}>(x, w, s{rest})"
    return text, {"x": normal(2, 3, depth)}, weights


def codebook(kind):
    text = f"y = ms.MatMulBnb4<K=35, N=5, block_size=16, quant_type={kind}>(x, w, s)"
    return text, {"x": normal(3, 35)}, {"w": whole(u8, 88), "s": steps(11)}


def look_up(attributes, **weights):
    text = f"y = ms.GatherBlockQuantized<block_size=16, {attributes}>(w, x, {', '.join(list(weights)[1:])})"
    return text, {"x": np.int64([[0, 4, -1], [2, -5, 2]])}, weights


X = {"x": normal(3, 40)}
CASES = {
    "4 bits": n_bits(4, 64, 32),
    "4 bits, odd depth, zero points, bias": n_bits(4, 41, 16, ', z, "", b', z=whole(u8, 12), b=normal(6)),
    "4 bits, float zero points": n_bits(4, 48, 16, ", z", z=normal(6, 3) + 8),
    "4 bits, one short block": n_bits(4, 20, 128, ", z", z=whole(u8, 6, 1)),
    "4 bits, groups": n_bits(4, 48, 16, ', "", g', g=rng.permutation(np.arange(48, dtype=np.int32) // 16)),
    "8 bits": n_bits(8, 64, 32),
    "8 bits, zero points": n_bits(8, 40, 16, ", z", z=whole(u8, 6, 3)),
    "2 bits": n_bits(2, 64, 32),
    "2 bits, zero points": n_bits(2, 80, 16, ", z", z=whole(u8, 6, 2)),
    "fp4": codebook(0),
    "nf4": codebook(1),
    "table of int4": look_up("gather_axis=0", w=whole(i4, 5, 21), s=steps(5, 2)),
    "table of uint4": look_up("bits=4", w=whole(u4, 5, 33), s=steps(5, 3)),
    "table by columns": look_up("gather_axis=1, quantize_axis=0", w=whole(u4, 20, 5), s=steps(2, 5), z=whole(u4, 2, 5)),
    "table of packed bytes": look_up("bits=4", w=whole(u8, 5, 24), s=steps(5, 3), z=whole(u8, 5, 2)),
    "table of pairs of bits": look_up("bits=2", w=whole(u8, 5, 12), s=steps(5, 3)),
    "table of bytes": look_up("bits=8", w=whole(u8, 5, 24), s=steps(5, 2)),
    "blocks of int4": (
        "f = DequantizeLinear<axis=0, block_size=7>(w, s, z)  y = MatMul(x, f)",
        X,
        {"w": whole(i4, 40, 5), "s": steps(6, 5), "z": whole(i4, 6, 5)},
    ),
    "channels of int8": (
        "f = DequantizeLinear<axis=1>(w, s)  y = MatMul(x, f)",
        X,
        {"w": whole(np.int8, 40, 5), "s": steps(5)},
    ),
    "to uint4 and back": (
        "q = QuantizeLinear<block_size=16>(x, s, z)  y = DequantizeLinear<block_size=16>(q, s, z)",
        X,
        {"s": steps(3, 3) * 8, "z": whole(u4, 3, 3)},
    ),
    "to int4 and back": (
        "q = QuantizeLinear<output_dtype=22>(x, s)  y = DequantizeLinear(q, s)",
        X,
        {"s": np.array(0.2, f32)},
    ),
    "bfloat16": ("f = Cast<to=1>(w)  y = MatMul(x, f)", X, {"w": normal(40, 5).astype(bf16)}),
}


@pytest.mark.parametrize("case", CASES)
def test_narrow_weights_give_onnx_runtimes_answers_and_stay_narrow(case):
    text, inputs, weights = CASES[case]
    proto = model(text, inputs, 21, **weights)
    assert_close(imported(proto, **inputs), as_written(proto, **inputs))
    if "w" in weights:
        kept = max(constants(read(proto).workloads[0]), key=lambda t: t.size)
        assert kept.name == "w" and kept.dtype.bits <= (16 if case == "bfloat16" else 8 if "8" in case + text else 4)


def test_packed_weights_may_be_an_input():
    text, inputs, weights = CASES["4 bits, odd depth, zero points, bias"]
    proto = model(text, inputs | weights, 21)
    assert_close(imported(proto, **inputs, **weights), as_written(proto, **inputs, **weights))


def test_a_block_table_gives_zeros_outside_its_rows():
    text, _, weights = CASES["table of int4"]
    rows = np.int64([5, -6, 1])
    (found,) = imported(model(text, {"x": rows}, 21, **weights), x=rows)
    assert not found[:2].any() and found[2].any()


def test_a_tied_embedding_and_head_share_their_weights_over_a_range():
    text = """t = Reshape(w, rows)  e = ms.GatherBlockQuantized<bits=4, block_size=32>(t, x, s)
        y = ms.MatMulNBits<K=64, N=50, bits=4, block_size=32>(e, w, s)"""
    weights = {"w": whole(u8, 50, 2, 16), "s": steps(50, 2), "rows": np.int64([50, 32])}
    tokens = np.int64([[3, 49, 0, 7, 7]])
    proto = model(text, {"x": tokens}, 21, {"x": (1, "n")}, **weights)
    reading = read(proto, dim=["n=1..40"])
    assert len(reading.workloads) > 1
    assert len({t for workload in reading.workloads for t in constants(workload) if t.size > 100}) == 1
    assert_close(ranged.run(reading, {"x": tokens}).values(), as_written(proto, x=tokens))


def test_narrow_weights_are_read_from_a_file_beside_the_model_and_reach_onnx_runtime(tmp_path):
    text = "f = DequantizeLinear(w, s)  g = Cast<to=1>(v)  h = Add(x, f)  y = MatMul(h, g)"
    weights, x = {"w": whole(i4, 41, 301), "s": steps(301), "v": normal(301, 9).astype(bf16)}, normal(41, 1)
    proto = model(text, {"x": x}, 21, **weights)
    answers = as_written(proto, x=x)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    loaded = files.load(tmp_path / "m.onnx").weights
    assert all(loaded[name].dtype == w.dtype and np.array_equal(loaded[name], w) for name, w in weights.items())
    assert_close(peer.Peer(tmp_path / "m.onnx", Options()).run({"x": x}).values(), answers)


@pytest.mark.parametrize(
    ("text", "inputs", "weights", "code", "words"),
    [
        ("y = Cast<to=1>(x)", {"x": whole(i4, 4)}, {}, Code.UNSUPPORTED, "int4. Export it as"),
        ("y = QuantizeLinear<output_dtype=21>(x, s)", X, {"s": steps(1)}, Code.UNSUPPORTED, "uint4. Cast it to 8"),
        ("q = Cast<to=17>(x)  y = Cast<to=1>(q)", X, {}, Code.UNSUPPORTED, "float8e4m3fn. Quantise the original"),
        (
            "f = DequantizeLinear(w, s)  y = Add(x, f)",
            X,
            {"w": normal(40).astype(ml_dtypes.float4_e2m1fn), "s": steps(1)},
            Code.UNSUPPORTED,
            "float4_e2m1fn. Quantise the original",
        ),
        ("a = Add(w, w)  y = Cast<to=1>(a)", X, {"w": whole(i4, 4)}, Code.INVALID, "cannot be of the type int4"),
        (*n_bits(3, 32, 16), Code.UNSUPPORTED, "3 bits. Quantise the model to 4 or 8"),
        (*n_bits(4, 32, 16, s=steps(5)), Code.INVALID, "'s' must hold 6 x 2 numbers"),
        (*n_bits(4, 32, 16, w=whole(u8, 6, 2, 4)), Code.INVALID, "'w' must hold 6 x 16 bytes"),
    ],
)
def test_what_cannot_be_narrow_is_refused_with_its_fix(text, inputs, weights, code, words):
    (found,) = read(model(text, inputs, 23, **weights)).findings
    assert found.code == code and words in f"{found.message} {found.advice}"
