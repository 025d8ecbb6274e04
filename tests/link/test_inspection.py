"""Profiling and tracing an artifact in place."""

import shutil

import numpy as np
import pytest

from compiler.link.shipped.model import ModelError, load
from tests.link import models
from tests.link.models import assert_close, expected, perceptron, sample
from tests.release.conftest import AVX2
from tests.support import ROOT, require

LAYERS = 4


@pytest.fixture(scope="module", params=["cpu", "opencl"])
def built(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param) / "artifact"
    sizes = perceptron(8, layers=LAYERS), perceptron(3, layers=2)
    artifact = models.build(out, models.device(request.param).target, *sizes)
    with load(out) as loaded:
        yield loaded, artifact.plans[0]


def test_a_profile_has_a_time_for_each_call_of_the_selected_size(built):
    loaded, _ = built
    for batch, calls in [(8, LAYERS), (3, 2)]:
        times = loaded.profile({"x": sample(batch)}, 0.01)
        assert len(times) == calls and min(times) > 0
    assert_close(loaded.run({"x": sample(8)})["y"], expected(sample(8), layers=LAYERS))
    with pytest.raises(ModelError, match="seconds is nan"):
        loaded.profile({"x": sample(8)}, float("nan"))


def test_a_trace_reads_each_tensor_before_its_memory_is_reused(built):
    models.assert_traced(*built, sample(8), LAYERS)


def test_a_visitors_mistakes_are_raised_and_leave_the_model_usable(built):
    (loaded, plan), inputs, kept = built, {"x": sample(8)}, []
    for visit, error, message in [
        (lambda number, read: kept.append(read) or 1 / number, ZeroDivisionError, "division"),
        (lambda _, read: read(plan.bytes - 1, 2), ValueError, "cannot be read"),
        (lambda _, read: read(-1, 1), ValueError, "cannot be read"),
        (lambda *_: loaded.run(inputs), ModelError, "in use"),
        (lambda *_: loaded.close(), ValueError, "being traced"),
    ]:
        with pytest.raises(error, match=message):
            loaded.trace(inputs, visit)
    (read,) = kept
    with pytest.raises(ValueError, match="only while"):
        read(0, 1)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], loaded.trace(inputs, lambda *_: True)["y"])


def test_a_released_library_runs_and_says_that_it_cannot_be_inspected(tmp_path):
    require({*models.device("cpu").target.features} >= AVX2, "the release was recorded for x86-64 with AVX2")
    shutil.unpack_archive(ROOT / "tests/release/d2a7abc/commands.tar.xz", tmp_path)
    with load(tmp_path / "artifact") as loaded:
        inputs = {tensor["name"]: np.ones(tensor["shape"], tensor["dtype"]) for tensor in loaded.inputs}
        assert loaded.run(inputs)
        with pytest.raises(ModelError, match="built before libraries could profile"):
            loaded.profile(inputs)
        with pytest.raises(ModelError, match="built before libraries could trace"):
            loaded.trace(inputs, print)
