"""Cheaper arithmetic on the way to float16: as good as the rounding, and never ahead of a step or a float32 result."""

import numpy as np
import pytest
from scipy.special import ndtr

from compiler import graph, reference
from compiler.ir.expr import Op
from compiler.ir.rewrite import nodes
from compiler.schedule.rough import with_rough_maths
from compiler.targets.profiles import PROFILES
from tests.onnx import models

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def kernels(body, result="float16"):
    text = f"(float16[65536] x) => ({result}[65536] y) {{ {body} }}"
    (call,) = graph.build(models.read(models.model(text, 20)).workloads[0], PROFILES["h100"]).calls
    return call.kernel, with_rough_maths(call.kernel, PROFILES["h100"])


@pytest.mark.parametrize("body", ["y = Erf(x)", "y = Sigmoid(x)", "y = Gelu(x)", "s = Mul(x, x)  y = Max(s, x)"])
def test_every_half_gives_the_exact_result_or_its_neighbour(body):
    exact, rough = kernels(body)
    (want,), (got,) = (reference.run_kernel(kernel, [EVERY_HALF]) for kernel in (exact, rough))
    assert rough is not exact
    np.testing.assert_allclose(got.astype(float), want.astype(float), 2**-10, 2**-23)


def test_erf_reaches_one_so_that_a_spelled_gelu_ends_in_zero():
    body = "w = Cast<to=1>(x)  e = Erf(w)  s = Mul(e, w)  g = Add(s, w)  y = Cast<to=10>(g)"
    exact, rough = kernels(body)
    (got,) = reference.run_kernel(rough, [EVERY_HALF])
    assert rough is not exact and not got[np.isfinite(EVERY_HALF) & (EVERY_HALF < -4.25)].any()


def test_the_short_gelu_of_a_half_is_within_one_step_of_the_true_one():
    finite = np.where(np.isfinite(EVERY_HALF), EVERY_HALF, 0).astype(float)
    (got,) = reference.run_kernel(kernels("y = Gelu(x)")[0], [finite.astype(np.float16)])
    np.testing.assert_allclose(got.astype(float), finite * ndtr(finite), 0.7 * 2**-10, 2**-24)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("w = Cast<to=1>(x)  y = Exp(w)", "float"),
        ("w = Cast<to=1>(x)  r = Reciprocal(w)  f = Floor(r)  y = Cast<to=10>(f)", "float16"),
    ],
)
def test_an_error_that_could_show_is_not_made(body, result):
    rough = kernels(body, result)[1]
    assert not [node for node in nodes(*rough.expressions) if isinstance(node, Op) and node.op.startswith("rough")]
