import os

import pytest

from compiler.findings import UsageError
from compiler.link import check_destination
from compiler.link.destination import staged
from compiler.link.shipped.model import load
from tests.link import models
from tests.link.models import assert_close, build, expected, perceptron, sample


@pytest.fixture
def cpu():
    return models.device("cpu").target


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_folder_that_is_no_artifact_is_left_alone(cpu, tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 1}')
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="is not an artifact"):
        build(tmp_path, cpu, perceptron(3))
    with pytest.raises(UsageError, match="is a file"):
        check_destination(tmp_path / "manifest.json" / "below")
    assert contents(tmp_path) == before


def test_a_rebuild_keeps_the_users_files_and_loads_beside_the_old_library(cpu, tmp_path):
    build(tmp_path, cpu, perceptron(3))
    old = load(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    artifact = build(tmp_path, cpu, perceptron(3, seed=1), check=lambda folder: {"inputs": len(load(folder).inputs)})
    assert (artifact.manifest["ran"], artifact.manifest["check"]) == (True, {"inputs": 1})
    assert set(os.listdir(tmp_path)) == {*artifact.manifest["checksums"], "manifest.json", "notes.txt"}
    assert_close(load(tmp_path).run({"x": sample(3)})["y"], expected(sample(3), seed=1))
    assert_close(old.run({"x": sample(3)})["y"], expected(sample(3)))


def test_a_failed_check_changes_nothing(cpu, tmp_path):
    build(tmp_path / "old", cpu, perceptron(3))
    before = contents(tmp_path)
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            build(tmp_path / name, cpu, perceptron(3, seed=1), check=lambda folder: 1 / 0)
    assert contents(tmp_path) == before


def test_a_full_disk_is_named_and_leaves_nothing(cpu, tmp_path):
    build(tmp_path / "old", cpu, perceptron(3))
    before = contents(tmp_path)
    code = """
import resource, sys, pathlib
from tests.link.models import *
target = device("cpu").target
resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
for name in ("old", "new"):
    try:
        build(pathlib.Path(sys.argv[1], name), target, perceptron(3, seed=1))
    except Exception as error:
        print(error)
"""
    assert models.run_python(code, tmp_path).count("Free some space") == 2
    assert contents(tmp_path) == before


def test_what_a_killed_build_left_is_removed_but_not_a_running_builds(cpu, tmp_path):
    with staged(tmp_path / "running") as running:
        abandoned = running.with_name(f"{running.name}0")
        abandoned.mkdir()
        for folder in (running, abandoned):
            os.utime(folder, (0, 0))
        build(tmp_path / "new", cpu, perceptron(3))
    assert sorted(os.listdir(tmp_path)) == ["new", "running"]
