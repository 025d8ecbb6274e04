"""Samples decide what a narrow precision would damage."""

import numpy as np
import onnx
import pytest

import tuneyard
from compiler import pipeline, precision, schedule
from compiler.options import FAMILIES, Options
from compiler.targets.profiles import PROFILES
from compiler.tune.placement import resolve_target
from tests.onnx import models
from tests.onnx.models import normal

# `shifted` lies near 1,000, where float16 has steps of a half; `energy` overflows for loud inputs.
NETWORK = """(float[n,32] x) => (float[n,32] level, float[n,32] centred) {
    [mix] s = MatMul(x, w)  [square] energy = Mul(s, s)  [bands] b = MatMul(energy, positive)  level = Log(b)
    [other] t = MatMul(x, v)  squashed = Tanh(t)  [lift] shifted = Add(squashed, offset)
    centred = MatMul(shifted, zero_sum) }"""


def network(offset):
    zero_sum = np.tile(np.float32([[1], [-1]]), (16, 32))
    weights = {"w": normal(32, 32), "v": normal(32, 32, seed=1), "positive": np.abs(normal(32, 32, seed=2)) / 32}
    return models.model(NETWORK, offset=np.float32(offset), zero_sum=zero_sum, **weights)


def told(findings):
    return [(found.node, found.severity) for found in findings if found.code == "precision"]


def test_each_size_s_samples_keep_what_overflows_or_loses_accuracy(tmp_path):
    onnx.save(proto := network(offset=1000), tmp_path / "net.onnx")
    quiet, loud = {"x": normal(2, 32)}, {"x": normal(3, 32) * 200}
    options = {"precision": "fp16", "dim": {"n": (2, 3)}, "samples": [quiet, loud], "trials": 0}
    report = tuneyard.tune(tmp_path / "net.onnx", out=tmp_path / "out", **options)
    assert told(report.findings) == [("square", "note"), ("lift", "note")]
    with tuneyard.load(tmp_path / "out") as model:
        assert sorted(model.manifest["options"]["keep_fp32"]) == ["energy", "shifted"]
        for got, wanted in zip(model.run(loud).values(), models.expected(proto, **loud)):
            np.testing.assert_allclose(got, wanted, atol=1e-2 * np.abs(wanted).max())


@pytest.mark.parametrize(("scale", "fixes"), [(1, []), (200, [{"keep_fp32": "energy"}])])
def test_a_diagnosis_offers_only_what_is_needed(scale, fixes):
    (workload,) = models.read(network(offset=0), dim="n=3").workloads
    options = Options(precision="fp16")
    target = pipeline.place(options, must_measure=True).target
    findings = precision.diagnose(workload, target, options, [{"x": normal(3, 32) * scale}])
    assert [found.fix.options for found in findings] == fixes


@pytest.mark.parametrize(("offset", "fixes"), [(0, []), (100, [{"keep_fp32": "shifted"}])])
def test_bfloat16_holds_what_is_loud_but_not_what_is_offset(offset, fixes):
    (workload,) = models.read(network(offset), dim="n=3").workloads
    options = Options(precision="bf16")
    target = pipeline.place(options, must_measure=True).target
    findings = precision.diagnose(workload, target, options, [{"x": normal(3, 32) * (1 if offset else 200)}])
    assert [found.fix.options for found in findings if "to bfloat16" in found.message] == fixes
    assert len(findings) == len(fixes)


@pytest.mark.parametrize(("target", "notes"), [("avx2", 1), ("t4", 1), ("a100", 0), ("amx", 0)])
def test_a_target_with_no_bfloat16_products_says_so(target, notes):
    placed, found = resolve_target(Options(target=target, precision="bf16"))
    assert placed.precision == "bf16" and told(found) == [(None, "note")] * notes


@pytest.mark.parametrize(("given", "severity"), [({"precision": "fp16"}, "warning"), ({}, "note")])
def test_a_pattern_that_keeps_nothing_is_named(tmp_path, given, severity):
    onnx.save(network(offset=0), tmp_path / "net.onnx")
    report = tuneyard.check(tmp_path / "net.onnx", dim={"n": 2}, keep_fp32=["sq*", "enrgy"], **given)
    assert [(found.code, found.severity) for found in report.findings] == [("ignored", severity)]


def test_every_family_can_be_excluded():
    assert {name for target in PROFILES.values() for name in schedule.families(target)} == set(FAMILIES)
