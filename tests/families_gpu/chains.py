"""Chains for the `attention` and `gated` families, and products large enough for teams of wgmma groups."""

import numpy as np

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.ir.dtype import FLOAT16
from compiler.verify import verify
from tests.families_gpu.kernels import varied
from tests.onnx import models
from tests.schedule import attentions

ATTENTIONS = attentions.CASES
_TRANSPOSED = "o = MatMul(p, v)  y = Transpose<perm=[0,1,3,2]>(o)"
HALF_ATTENTIONS = {
    f"half {name}": {"depth": 64, "columns": 64, **case, "dtype": "float16"}
    for name, case in {
        **{name: case for name, case in ATTENTIONS.items() if name != "keep"},
        "narrow heads": {"queries": 300, "keys": 77, "depth": 40, "columns": 40, "end": _TRANSPOSED},
        "wide heads": {"queries": 130, "keys": 257, "depth": 160, "columns": 256},
        "many tiles": {"queries": 520, "keys": 264, "group": 45, "depth": 128, "columns": 80},
        "many causal tiles": {"queries": 600, "keys": 700, "group": 41, "mask": "band", "band": (-999, 100)},
        "many windows": {"queries": 900, "keys": 500, "group": 37, "mask": "band", "band": (-150, -20)},
    }.items()
}
HALF_ATTENTIONS |= {
    f"bfloat {name}": {**HALF_ATTENTIONS[f"half {name}"], "dtype": "bfloat16"}
    for name in ("primes", "bias", "causal", "wide heads")
}
_TOLERANCES = {"float": 5e-5, "float16": 2e-2, "bfloat16": 0.16}


def check_attention(case, target, device, count):
    """Schedules made for `target` must pass its checks, and give the reference's answer when built for `device`."""
    chain = attentions.attention(target, **case)
    inputs = attentions.inputs_of(chain, (case["queries"], case["keys"]))
    (want,) = reference.run_kernel(chain, inputs)
    with runtime.KernelTimer(device, chain, inputs) as timer:
        for record in varied(chain, target, "attention", count):
            program = schedule.lower(chain, record, target)
            checks = {check.name: check.status for check in verify(program, target, quick=True).checks}
            assert "failed" not in checks.values() and checks["bounds"] == "passed", (record.knobs, checks)
            with timer.load(program, link.assemble(codegen.emit(program, target), device.target)) as candidate:
                (got,) = candidate.run()
            tolerance = _TOLERANCES[case.get("dtype", "float")]
            np.testing.assert_allclose(got.astype(float), want.astype(float), 0, tolerance, err_msg=str(record.knobs))


_PRODUCTS = {
    "residual": ("contract", 9000, 136, 328, "p = MatMul(x, w)  z = Add(p, b)  u = Add(z, r)  y = Relu(u)"),
    "gelu": ("contract", 5003, 96, 1024, "p = MatMul(x, w)  z = Add(p, b)  y = Gelu(z)"),
    "swiglu": (
        "gated",
        2100,
        200,
        1064,
        "g = MatMul(x, w)  s = Sigmoid(g)  a = Mul(g, s)  u = MatMul(x, v)  y = Mul(a, u)",
    ),
    "halves": (
        "gated",
        333,
        128,
        200,
        "j = Concat<axis=1>(w, v)  p = MatMul(x, j)  g, u = Split<axis=1, num_outputs=2>(p)"
        "  a = Gelu(g)  z = Mul(a, u)  y = Add(z, r)",
    ),
}
PRODUCTS = list(_PRODUCTS)


def product(name, target, half=FLOAT16):
    """The family that should take it, and the kernel or chain."""
    family, m, k, n, body = _PRODUCTS[name]
    weights = {
        name: models.normal(*shape).astype(half.numpy) for name, shape in (("w", (k, n)), ("v", (k, n)), ("b", (n,)))
    }
    weights["v"] += 1
    text = f"({half}[{m},{k}] x, {half}[{m},{n}] r) => ({half}[{m},{n}] y) {{ {body} }}"
    (call,) = graph.build(models.read(models.model(text, 20, **weights)).workloads[0], target).calls
    return family, call.kernel
