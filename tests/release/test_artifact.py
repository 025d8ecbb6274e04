"""A release's artifact, and the programs that were written against it."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.deployment.backends import program
from tests.release.support import assert_built_from, assert_network_runs, assert_scores, field_names, report


@pytest.fixture(scope="module")
def rebuilt(local, uploads, tmp_path_factory):
    """A copy of the old artifact with a user's file in it, after today's `tune` has written over it; and the report."""
    out = shutil.copytree(local.folder / "artifact", tmp_path_factory.mktemp("rebuilt") / "artifact")
    (out / "notes.txt").write_text("mine")
    words = ["retrained.onnx", *local.held["words"]["tuned"][1:], "--schedules", local.folder / "schedules/avx2.json"]
    return out, report("tune", *words, "--trials", "1", "--out", out, cwd=uploads)


def assert_program_runs(binary, artifact, case):
    image, env = np.load(case)["image"].tobytes(), {"LD_LIBRARY_PATH": str(artifact)}
    done = subprocess.run([binary, artifact / "weights.bin"], input=image, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert_scores(np.frombuffer(done.stdout, np.float32).reshape(2, -1), case)


def test_the_old_artifact_runs(local, uploads, tmp_path):
    assert_network_runs(local.folder / "artifact", uploads / "network.npz", tmp_path)
    assert_program_runs(local.folder / "program", local.folder / "artifact", uploads / "network.npz")


def test_tune_writes_over_the_old_artifact(local, uploads, rebuilt, tmp_path):
    out, tuned = rebuilt
    given = json.loads((local.folder / "schedules/avx2.json").read_text())["tasks"]
    assert_built_from([task["schedule"] for task in given], tuned["tasks"], "given")
    assert_network_runs(out, uploads / "retrained.npz", tmp_path)
    assert (out / "notes.txt").read_text() == "mine"


def test_the_artifact_keeps_its_files_and_their_fields(local, rebuilt):
    old, (new, _) = local.folder / "artifact", rebuilt
    assert {path.name for path in old.iterdir()} <= {path.name for path in new.iterdir()}
    for name in ("manifest.json", "schedules.json"):
        before, now = (field_names(json.loads((folder / name).read_text())) for folder in (old, new))
        assert before - now == set(), name


def test_the_report_of_tune_keeps_its_fields(local, rebuilt):
    assert field_names(local.held["reports"]["tune"]) - field_names(rebuilt[1]) == set()


def test_the_old_binary_runs_against_todays_library(local, uploads, rebuilt):
    assert_program_runs(local.folder / "program", rebuilt[0], uploads / "retrained.npz")


def test_the_old_source_compiles_against_todays_header(local, uploads, rebuilt, tmp_path):
    out, binary = rebuilt[0], tmp_path / "program"
    command = [program("cc"), "-Wall", "-Werror", local.folder / "program.c", f"-I{out}", f"-L{out}", "-lmodel"]
    done = subprocess.run([*command, "-o", binary], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_program_runs(binary, out, uploads / "retrained.npz")
