"""Narrow models, built and run: their answers are right, and their weights take about the room that they came in."""

import numpy as np
import pytest

from compiler import graph, runtime
from compiler.compilation import compile
from compiler.link.linker import link
from tests.onnx.models import as_written, normal, read
from tests.onnx.test_blocks import bf16, i4, steps, whole
from tests.onnx.test_contrib import model

i8, u8, f32 = np.int8, np.uint8, np.float32
TOKENS = np.int64([3, 511, 0, 7])
PACKED = {"w": whole(u8, 256, 16, 16), "s": steps(256 * 16)}
N_BITS = "y = ms.MatMulNBits<K=512, N=256, bits=4, block_size=32>(x, w, s)"
# The nodes, the input, the weights, the range of the first axis, and by what factor the weights may grow.
CASES = {
    "bfloat16": (
        "f = Cast<to=1>(w)  y = MatMul(x, f)",
        normal(3, 256),
        {"w": normal(256, 512).astype(bf16)},
        None,
        1.1,
    ),
    "blocks of int4": (
        "f = DequantizeLinear<axis=0, block_size=32>(w, s)  y = MatMul(x, f)",
        normal(1, 512),
        {"w": whole(i4, 512, 256), "s": steps(16, 256)},
        None,
        1.3,
    ),
    "MatMulNBits": (N_BITS, normal(5, 512), PACKED, None, 1.3),
    "MatMulNBits over a range": (N_BITS, normal(5, 512), PACKED, "1..40", 1.3),
    "convolution": (
        """q = QuantizeLinear(x, xs, xz)  d = DequantizeLinear(q, xs, xz)  f = DequantizeLinear<axis=0>(w, ws)
        c = Conv<pads=[1,1,1,1]>(d, f)  r = QuantizeLinear(c, ys, yz)  y = DequantizeLinear(r, ys, yz)""",
        normal(1, 64, 14, 14),
        {
            "w": whole(i8, 64, 64, 3, 3),
            "ws": steps(64) / 60,
            "xs": f32(0.03),
            "xz": u8(120),
            "ys": f32(0.04),
            "yz": u8(128),
        },
        None,
        1.3,
    ),
    "rows of a dequantised table": (
        "f = DequantizeLinear<axis=0>(w, s)  y = Gather(f, x)",
        TOKENS,
        {"w": whole(i8, 512, 64), "s": steps(512)},
        "1..9",
        1.05,
    ),
    "dequantised rows of a table": (
        "r = Gather(w, x)  y = DequantizeLinear(r, s, z)",
        TOKENS,
        {"w": whole(u8, 512, 64), "s": f32(0.02), "z": u8(99)},
        None,
        1.05,
    ),
    "tied embedding and head": (
        """t = Reshape(w, rows)  e = ms.GatherBlockQuantized<bits=4, block_size=32>(t, x, s)
        y = ms.MatMulNBits<K=256, N=512, bits=4, block_size=32>(e, w, s)""",
        TOKENS,
        {"w": whole(u8, 512, 8, 16), "s": steps(512, 8), "rows": np.int64([512, 128])},
        "1..9",
        1.3,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_narrow_model_runs_from_narrow_weights(case, tmp_path):
    text, x, weights, span, growth = CASES[case]
    weights, device = {name: np.asarray(value) for name, value in weights.items()}, runtime.find_device("cpu")
    proto = model(text, {"x": x}, 21, {"x": ("n", *x.shape[1:])}, **weights)
    built = [graph.build(workload, device.target) for workload in read(proto, dim=f"n={span or len(x)}").workloads]
    programs = compile(built, device.target).programs
    with runtime.Executable(built, programs, device.target, device) as executable:
        (result,), (answer,) = executable.run([x]), as_written(proto, x=x)
    off = np.abs(result - answer) > 1e-4 * np.abs(answer).max()
    if "ys" in weights:  # a tie may move an element by one step
        assert off.mean() < 1e-3 and np.abs(result - answer).max() < 1.01 * weights["ys"]
    else:
        assert not off.any()
    plan, _ = link(built, programs, device.target, tmp_path / "weights.bin")
    assert plan.weights.bytes <= growth * sum(len(tensor.raw_data) for tensor in proto.graph.initializer)
