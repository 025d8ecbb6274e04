"""A family that the run excludes is neither searched nor built."""

import json

import numpy as np
import pytest

import tuneyard

CONVOLUTION = """
x, w = te.placeholder((1, 64, 24, 24), name="x"), te.placeholder((64, 64, 3, 3), name="w")
y = topi.nn.conv2d(x, w, 1, 1, 1)
"""
WEIGHTS = {"w": np.ones((64, 64, 3, 3), np.float32)}


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "conv.py").write_text(CONVOLUTION)
    return lambda out, **given: tuneyard.tune(tmp_path / "conv.py", out=tmp_path / out, constant=WEIGHTS, **given)


def spoilt_outputs(artifact):
    x = np.ones((1, 64, 24, 24), np.float32)
    x[0, 0, 9, 9] = np.nan
    with tuneyard.load(artifact) as model:
        (y,) = model.run({"x": x}).values()
    return np.isnan(y[0, 0]).sum()


def test_winograd_is_announced_and_its_fix_overrules_a_pin(tune, tmp_path):
    (note,) = [found for found in tune("mixed", trials=0).findings if found.code == "winograd"]
    assert note.severity == "note" and spoilt_outputs(tmp_path / "mixed") > 9
    stored = json.loads((tmp_path / "mixed/schedules.json").read_text())
    stored["tasks"][0]["pinned"] = True
    (tmp_path / "pinned.json").write_text(json.dumps(stored))
    report = tune("direct", trials=3, schedules=tmp_path / "pinned.json", **note.fix.options)
    assert not [found for found in report.findings if found.code == "winograd"]
    assert spoilt_outputs(tmp_path / "direct") == 9


def test_a_kernel_that_only_an_excluded_family_takes_says_so(tmp_path):
    (tmp_path / "twice.py").write_text("x = te.placeholder((64,))\ny = te.compute((64,), lambda i: x[i] * 2)")
    report = tuneyard.check(tmp_path / "twice.py", exclude=["map", "winograd"])
    assert [(found.code, found.severity) for found in report.findings] == [("ignored", "warning")]
