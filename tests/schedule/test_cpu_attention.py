"""The CPU's `attention` family: proved programs, and the answers of the kernels that it fuses."""

import random
from dataclasses import replace

import numpy as np
import pytest

from compiler import codegen, graph, link, reference, runtime, schedule, verify
from compiler.ir.chain import Chain
from compiler.targets.profiles import PROFILES
from tests.onnx import models

_CLEARING = "n = IsNaN(p)  c = Where(n, zero, p)  y = MatMul(c, v)"
_MASKS = {
    "none": "m = Identity(s)",
    "bias": "m = Add(s, bias)",
    "keep": "m = Where(keep, s, never)",
    "band": "m = Where(band, s, never)",
    "cap": "t = Tanh(s)  m = Mul(t, five)",
}


def attention(target, queries, keys, depth=24, columns=24, mask="none", group=1, band=None, dtype="float", end=""):
    """Two heads of keys. `end` follows the softmax `p`, and gives `y`."""
    numpy = np.float16 if dtype == "float16" else np.float32
    given = {"bias": f", {dtype}[{queries},{keys}] bias", "keep": f", bool[{queries},{keys}] keep"}.get(mask, "")
    text = f"""({dtype}[2,{group},{queries},{depth}] q, {dtype}[2,1,{keys},{depth}] k, {dtype}[2,1,{keys},{columns}] v
        {given}) => ({dtype}[?,?,?,?] y) {{
        kt = Transpose<perm=[0,1,3,2]>(k)  d = MatMul(q, kt)  s = Mul(d, scale)  {_MASKS[mask]}
        p = Softmax(m)  {end or "y = MatMul(p, v)"} }}"""
    constants = {"scale": numpy(0.3), "never": numpy(-np.inf), "five": numpy(5), "zero": numpy(0)}
    if band:
        offsets = np.arange(keys) - np.arange(queries)[:, None]
        constants["band"] = (band[0] <= offsets) & (offsets <= band[1])
    calls = graph.build(models.read(models.model(text, **constants)).workloads[0], target).calls
    return next(call.kernel for call in calls if isinstance(call.kernel, Chain))


CASES = {
    "primes": {"queries": 101, "keys": 149, "depth": 13, "columns": 37},
    "bias": {"queries": 64, "keys": 141, "mask": "bias"},
    "keep": {"queries": 35, "keys": 139, "mask": "keep", "end": "o = MatMul(p, v)  y = Transpose<perm=[0,1,3,2]>(o)"},
    "cleared": {"queries": 19, "keys": 40, "mask": "keep", "end": _CLEARING},
    "causal": {"queries": 150, "keys": 150, "mask": "band", "band": (-999, 0), "group": 2},
    "window": {"queries": 170, "keys": 203, "mask": "band", "band": (-20, 33)},
    "one query": {"queries": 1, "keys": 300, "group": 7, "dtype": "float16"},
    "few capped queries": {"queries": 3, "keys": 5, "group": 3, "mask": "cap"},
}


def inputs_of(chain, mask):
    """The masks hide all of one row, all but the end of another, and lower a third as far as can be."""
    rng, arrays = np.random.default_rng(0), []
    for buffer in chain.inputs:
        name, values = chain.labels[buffer.name][0], 2 * rng.standard_normal(buffer.size)
        if name in ("keep", "bias"):
            values = values.reshape(mask)
            values[1], values[2, :-1], values[3] = -np.inf, -np.inf, np.finfo(np.float32).min
            values = values > 0 if name == "keep" else values
        elif name == "q":
            values[-1] = np.nan
        arrays.append(values.astype(buffer.dtype.numpy).reshape(-1))
    return arrays


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_proved_and_right(name):
    host, case = replace(runtime.find_device("cpu").target, threads=2), CASES[name]
    chain = attention(host, **case)
    inputs = inputs_of(chain, (case["queries"], case["keys"]))
    (want,) = reference.run_kernel(chain, inputs)
    schedules = [one.schedule for one in schedule.candidates(chain, host) if one.schedule.family == "attention"]
    for pick in (schedules[0], random.Random(0).choice(schedules)):
        program = schedule.lower(chain, pick, host)
        assert not [check for check in verify.verify(program, host).checks if check.status in ("failed", "undecided")]
        (got,) = runtime.run_program(program, host, inputs)
        np.testing.assert_allclose(got, want, 0, 3e-2 if "dtype" in case else 3e-5, err_msg=str(pick.knobs))


@pytest.mark.parametrize("profile", ["avx2", "avx512", "neon"])
def test_long_attention_stores_no_scores(profile):
    target = PROFILES[profile]
    chain = attention(target, 4096, 4096, 64, 64)
    program = schedule.lower(chain, schedule.default(chain, target), target)
    assert not program.workspaces and program.launches[0].shared_bytes < 1 << 20
    assert link.assemble(codegen.emit(program, target), target).code
