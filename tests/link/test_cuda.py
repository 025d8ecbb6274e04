"""The CUDA runtime against a mock driver. tests/gpu/test_artifact.py runs it on a real one."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.link import mock_scenarios
from tests.link.models import run
from tests.support import ROOT, require


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    places = [Path(sysconfig.get_path("purelib"), "nvidia/cu13/include"), Path("/usr/local/cuda/include")]
    include = next((place for place in places if (place / "cuda.h").exists()), None)
    require(include, "needs cuda.h, from nvidia-cuda-runtime")
    folder = tmp_path_factory.mktemp("cuda")
    source = Path(__file__).with_name("mock_cuda.c")
    run(
        "cc",
        "-shared",
        "-fPIC",
        f"-I{include}",
        source,
        "-Wl,-soname,libcuda.so.1",
        "-ldl",
        "-o",
        folder / "libcuda.so.1",
    )
    mock_scenarios.write(folder / "artifact")
    return folder


@pytest.mark.parametrize(
    "scenario", ["host_arrays", "device_arrays", "run_time_sizes", "inspection", "refusals", "too_old", "timer"]
)
def test_on_a_mock_driver(mocked, scenario):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(mocked)}
    run(sys.executable, "-m", "tests.link.mock_scenarios", scenario, mocked / "artifact", cwd=ROOT, env=environment)


def test_runs_take_their_turn_on_the_arrays_streams(mocked):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(mocked)}
    run(sys.executable, "-m", "tests.link.mock_streams", mocked / "artifact", cwd=ROOT, env=environment)
