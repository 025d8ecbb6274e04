"""ONNX Runtime's operators and the sampling ones over ranges of sizes, with NaN in all unused memory."""

import numpy as np
import pytest

from compiler import graph, runtime
from compiler.compilation import compile
from compiler.ir.chain import Chain
from tests.onnx import ranged
from tests.onnx.models import assert_close, expected, normal, read
from tests.onnx.test_contrib import HEADS, decoder, i32, i64, model, noise
from tests.onnx.test_sampling import REGIONS


def flags(*shape):
    return i32(normal(*shape) < 0.5) | (np.arange(shape[-1], dtype=i32) == 0)


def picks(count, *shape):
    return np.random.default_rng(shape).integers(0, count, shape)


WEIGHTS = noise(w=(8, 24), c=(24,), cos=(12, 2), sin=(12, 2), g=(8,), e=(9, 8), at=(6, 8))
# The nodes, the shapes of their inputs, and those inputs at a batch, a length and a past length.
CASES = {
    "encoder": (
        f"""h, lengths = ms.EmbedLayerNormalization(ids, "", e, at, "", g, g, m)
        a = ms.Attention<{HEADS}>(h, w, c, lengths)  n, u, v, y1 = ms.SkipLayerNormalization(a, h, g)
        r = SimplifiedLayerNormalization(n, g)  y = ms.FusedMatMul<transA=1, alpha=0.5>(r, n)""",
        {"ids": ["b", "n"], "m": ["b", "n"]},
        lambda b, n, _: {"ids": i32(picks(9, b, n)), "m": i32(np.arange(n) <= picks(n, b, 1))},
    ),
    "stacked past": (
        f"y, y1 = ms.Attention<{HEADS}, unidirectional=1>(x, w, c, m, past)",
        {"x": ["b", "n", 8], "m": ["b", "p + n"], "past": [2, "b", 2, "p", 4]},
        lambda b, n, p: noise(x=(b, n, 8), past=(2, b, 2, p, 4)) | {"m": flags(b, p + n)},
    ),
    "rotary heads": (
        f"""q = ms.RotaryEmbedding(x, places, cos, sin)
        y, y1, y2 = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(q, q, x, c, "", bias, pk, pv)""",
        {"x": ["b", "n", 8], "places": ["b", "n"], "bias": [1, 2, "n", "p + n"]}
        | dict.fromkeys(("pk", "pv"), ("b", 2, "p", 4)),
        lambda b, n, p: (
            noise(x=(b, n, 8), bias=(1, 2, n, p + n), pk=(b, 2, p, 4), pv=(b, 2, p, 4)) | {"places": picks(12, b, n)}
        ),
    ),
    "sampling": (
        """y = GridSample<padding_mode="reflection", align_corners=1>(x, grid)  y1 = GridSample<mode="bicubic">(x, grid)
        y2 = RoiAlign<output_height=2, output_width=3, spatial_scale=0.3>(x, regions, images)""",
        {"x": ["b", 2, "n + 1", "n + 1"], "grid": ["b", "n", 2, 2], "regions": ["p", 4], "images": ["p"]},
        lambda b, n, p: (
            noise(x=(b, 2, n + 1, n + 1), grid=(b, n, 2, 2)) | {"regions": REGIONS[:p], "images": picks(b, p)}
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_one_reading_serves_every_size(case):
    body, shapes, draw = CASES[case]
    proto = model(body, draw(1, 1, 1), shapes=shapes, **WEIGHTS)
    reading = read(proto, dim="b=2..3,n=1..6" + ",p=0..5" * (case != "encoder"))
    assert reading.ready, reading.findings
    for sizes in ((2, 1, 0), (3, 6, 5), (2, 4, 0), (2, 1, 3), (3, 5, 2)):
        inputs = draw(*sizes)
        assert_close(ranged.run(reading, inputs).values(), expected(proto, **inputs))


CACHE = ("b", 2, "p", 16)
DECODER = decoder(
    {"q": ["b", "n", 64], "mask": ["b", "total"], "pk": CACHE, "pv": CACHE} | {x: ["b", "n", 32] for x in "kv"}
)


@pytest.fixture(scope="module")
def stateful():
    device = runtime.find_device("cpu")
    reading = read(DECODER, dim="b=1..2,n=1..2,p=0..30,total=p+n", state="pk=y1\npv=y2")
    graphs = [graph.build(workload, device.target) for workload in reading.workloads]
    programs = compile(graphs, device.target).programs
    with runtime.Executable(graphs, programs, device.target, device, poison=True) as built:
        yield built, graphs


def step(mask, new):
    batch = len(mask)
    return noise(q=(batch, new, 64), k=(batch, new, 32), v=(batch, new, 32)) | {"mask": i64(mask)}


@pytest.mark.parametrize("prompt", [[[1, 1]], [[1, 1], [1, 0]]], ids=["alone", "padded batch"])
def test_grouped_attention_keeps_its_cache_as_state(prompt, stateful):
    built, mask, new = stateful[0], np.array(prompt), 2
    past = dict.fromkeys(("pk", "pv"), np.zeros((len(mask), 2, 0, 16), np.float32))
    built.reset()
    for _ in range(4):
        inputs = {name: x * mask.shape[1] ** (name != "mask") for name, x in step(mask, new).items()}
        want, past["pk"], past["pv"] = expected(DECODER, **inputs, **past)
        np.testing.assert_allclose(built.run([inputs[port.name] for port in built.inputs])[0], want, 0, 1e-3)
        mask, new = np.pad(mask, ((0, 0), (0, 1)), constant_values=1), 1
    assert_close(built.read_state().values(), past.values())


def test_a_lone_sequence_grows_in_place_and_so_gives_nan_after_padding(stateful):
    built, graphs = stateful
    assert all(form.in_place for form in graphs[0].sizing.outputs[1:])
    assert any(isinstance(call.kernel, Chain) for call in graphs[0].calls)
    built.reset()
    prompt, token = (
        [inputs[port.name] for port in built.inputs] for inputs in (step([[1, 0]], 2), step([[1, 0, 1]], 1))
    )
    assert np.isfinite(built.run(prompt)[0]).all()
    assert np.isnan(built.run(token)[0]).all()
