"""The `tuneyard` package on this machine."""

import pickle

import numpy as np
import onnx
import pytest

import tuneyard
from compiler.options import Options
from tests.onnx import models
from tests.support import EXAMPLES
from tuneyard.arguments import options_of


def test_keywords_are_the_options_as_python_values():
    keywords = {
        "dim": {"batch": np.int64(1), "length": range(8, 25, 8)},
        "shape": {"x": (1, 128), "scalar": ()},
        "args": [np.int32(32), (3, 3), "float32"],
        "outputs": ["a", "b"],
        "inputs": "c,d",
        "minutes": 0.5,
        "trials": 0,
        "precision": None,
    }
    with options_of(keywords) as options:
        assert options == Options(
            dims={"batch": (1,), "length": (8, 16, 24)},
            shapes={"x": (1, 128), "scalar": ()},
            args=(32, (3, 3), "float32"),
            outputs=("a", "b"),
            inputs=("c", "d"),
            minutes=0.5,
            trials=0,
        )


def test_a_python_range_is_a_range_unless_a_short_list_would_do():
    dims = {"n": range(1, 513), "past": "0..9", "batch": range(1, 3), "total": "past+n"}
    with options_of({"dim": dims, "state": {"a*": "b*"}}) as options:
        assert options.ranges == {"n": (1, 512), "past": (0, 9), "batch": (1, 2)}
        assert (options.formulas, options.state) == ({"total": "past+n"}, {"a*": "b*"})
    with options_of({"dim": {"batch": range(1, 3)}}) as options:
        assert options == Options(dims={"batch": (1, 2)})


@pytest.mark.parametrize(
    ("keywords", "error", "says"),
    [
        ({"dims": {"n": 1}}, TypeError, "Did you mean 'dim'"),
        ({"trials": 1.5}, tuneyard.UsageError, "^trials: '1.5' is not a whole number"),
        ({"target": "tpu"}, tuneyard.UsageError, "not a target"),
        ({"schedules": "missing.json"}, tuneyard.UsageError, "does not exist"),
        ({"constant": "w=w.npy"}, TypeError, "dict of arrays"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, error, says):
    with pytest.raises(error, match=says):
        tuneyard.check(EXAMPLES / "definitions/tiny_dense.py", **keywords)


def test_arrays_serve_as_constants_and_samples(tmp_path, capsys):
    text = "(float[n,8] x, float[8,4] w) => (float[n,4] y) { y = MatMul(x, w) }"
    onnx.save(models.model(text), tmp_path / "net.onnx")
    x, w = models.normal(3, 8), models.normal(8, 4)
    given = {"dim": {"n": 3}, "constant": {"w": w}, "samples": {"x": x}}
    report = tuneyard.tune(tmp_path / "net.onnx", out=tmp_path / "out", trials=1, progress=False, **given)
    assert report.ran and report.comparisons[0].inputs == "uploaded" and capsys.readouterr() == ("", "")
    with tuneyard.load(tmp_path / "out") as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], x @ w, atol=1e-5)


def test_check_reports_an_error_and_tune_raises_it(tmp_path):
    path = EXAMPLES / "schedules/unbound.py"
    report = tuneyard.check(path, target="t4", schedule="own")
    (found,) = report.findings
    assert not report.ok and found.code is tuneyard.Code.HOST_ACCESS
    assert tuneyard.check(path, target="t4", **found.fix.options).ok
    with pytest.raises(tuneyard.BuildFailed, match=r"unbound.py:\d+: error: (?s:.*)--schedule auto") as raised:
        tuneyard.tune(path, out=tmp_path / "out", target="t4", schedule="own")
    assert pickle.loads(pickle.dumps(raised.value)).report.findings == report.findings
    assert not (tmp_path / "out").exists()
