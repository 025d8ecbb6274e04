import json
import runpy

import numpy as np
import onnx
import pytest

from compiler import pipeline
from compiler.report import Report
from tests import faults
from tests.support import EXAMPLES
from tuneyard.commands import main

# In float16, the first tensor to be rounded is the one that is stored for the product.
MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
net (float[n, 16] x) => (float[n, 16] y) {
    [flip] a = Neg(x)
    [clip] b = Relu(a)
    [mix] c = MatMul(b, w)
    [squash] y = Tanh(c)
}
"""


@pytest.fixture
def model_file(tmp_path):
    model = onnx.parser.parse_model(MODEL)
    weights = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        returned, printed = main([*map(str, words), "--json"]), capsys.readouterr()
        assert returned == status, printed
        return json.loads(printed.out) if printed.out else printed.err

    return command


def test_tuning_writes_a_checked_artifact_and_remembers_its_schedule(run, dense_file, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_CACHE", str(tmp_path / "cache"))
    first = run("tune", dense_file, "--threads", 1, "--trials", 3, "--out", tmp_path / "out")
    (task,) = first["tasks"]
    assert (task["trials"], task["failed"], first["ran"]) == (3, 0, True)
    assert task["best_ms"] and task["default_ms"] and first["latency_ms"]
    assert Report.from_json(first).to_json() == first
    assert json.loads((tmp_path / "out/manifest.json").read_text())["ran"]
    (second,) = run("tune", dense_file, "--threads", 1, "--trials", 1, "--out", tmp_path / "out")["tasks"]
    assert (second["origin"], second["knobs"]) == ("remembered", task["knobs"])


def test_several_sizes_share_an_artifact_that_matches_onnx_runtime(run, model_file, tmp_path):
    np.savez(tmp_path / "samples.npz", x=np.ones((3, 16)))
    words = ["--dim", "n=1,3", "--samples", tmp_path / "samples.npz", "--trials", 0, "--out", tmp_path / "out"]
    report = run("tune", model_file, *words)
    seen = [(one["reference"], one["dims"], one["inputs"]) for one in report["comparisons"]]
    assert seen == [("ONNX Runtime", {"n": 1}, "generated"), ("ONNX Runtime", {"n": 3}, "uploaded")]
    assert all(one["reference_ms"] and one["outputs"][0]["error"] < 1e-5 for one in report["comparisons"])
    assert {task["best_ms"] for task in report["tasks"]} == {None}
    model = runpy.run_path(str(tmp_path / "out/model.py"))["load"](tmp_path / "out")
    assert [model.run({"x": np.ones((n, 16), np.float32)})["y"].shape for n in (1, 3)] == [(1, 16), (3, 16)]


def test_a_disagreement_names_the_first_node_and_keeps_the_tuning(run, model_file, tmp_path):
    words = ["--dim", "n=4", "--precision", "fp16", "--tolerance", "1e-6", "--trials", 1, "--out", tmp_path / "out"]
    report = run("tune", model_file, *words, status=1)
    assert [(found["code"], found["node"]) for found in report["findings"]] == [
        ("disagreement", "clip"),
        ("precision", "clip"),
    ]
    assert report["profile"] and [row["name"] for row in report["tensors"] if row["stored"]] == ["b", "y"]
    assert not (tmp_path / "out").exists()
    (kept,) = tmp_path.glob("out.*.schedules.json")
    assert any(task["time_ms"] for task in json.loads(kept.read_text())["tasks"])


@pytest.mark.parametrize(
    ("arrays", "says"),
    [({"z": np.ones(1)}, "x is missing"), ({"x": np.ones((2, 16))}, "float64[2, 16]"), (None, "not a readable")],
)
def test_samples_that_do_not_fit_stop_the_run_before_tuning(run, model_file, tmp_path, arrays, says):
    path = tmp_path / "samples.npz"
    np.savez(path, **arrays) if arrays else path.write_text("text")
    report = run("tune", model_file, "--dim", "n=4", "--samples", path, "--out", tmp_path / "out", status=1)
    assert says in report["findings"][0]["message"]
    assert not any(task["trials"] for task in report["tasks"])


def test_an_artifact_for_absent_hardware_says_that_it_never_ran(run, dense_file, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = run("tune", dense_file, "--target", "cuda -arch=sm_75", "--out", tmp_path / "out")
    assert (report["ran"], report["latency_ms"], report["findings"][0]["code"]) == (False, None, "never-run")
    assert not json.loads((tmp_path / "out/manifest.json").read_text())["ran"]
    said = run("tune", dense_file, "--target", "t4", "--trials", 4, "--out", tmp_path / "out", status=2)
    assert "--trials 0" in said


def test_the_files_own_schedule_is_shown_beside_ours(run, dense_file, tmp_path):
    path = tmp_path / "own.py"
    path.write_text(dense_file.read_text() + "s = te.create_schedule(y.op)\ns[y].split(y.op.axis[0], factor=4)\n")
    report = run("tune", path, "--schedule", "own", "--threads", 1, "--trials", 2, "--out", tmp_path / "out")
    assert [(task["family"], task["trials"]) for task in report["tasks"]] == [("manual", 1)]
    assert report["automatic_ms"] and "own-schedule" in [found["code"] for found in report["findings"]]


def test_check_prints_the_place_and_the_fix(capsys):
    path = EXAMPLES / "definitions/out_of_bounds.py"
    assert main(["check", str(path), "--target", "h100"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith(f"{path}:") and "[out-of-bounds]\n  " in printed


def test_wrong_usage_exits_with_2_before_any_work(run, dense_file, tmp_path, monkeypatch):
    monkeypatch.delattr(pipeline.local, "prepare")
    (tmp_path / "precious.txt").write_text("mine")
    assert "does not exist" in run("check", tmp_path / "missing.py", status=2)
    assert "--trials" in run("check", dense_file, "--trials", "many", status=2)
    assert "not a target" in run("check", dense_file, "--target", "tpu", status=2)
    assert "other files" in run("tune", dense_file, "--out", tmp_path, status=2)


@pytest.mark.parametrize(("step", "fault"), [("read", "killed"), ("read", "disk full"), ("run", "killed")])
def test_a_fault_of_the_machine_is_tried_again_and_never_blamed_on_the_workload(
    run, dense_file, tmp_path, monkeypatch, step, fault
):
    monkeypatch.setattr(pipeline.local, "RETRY_SECONDS", 0)
    words = ["tune", dense_file, "--trials", 0, "--out", tmp_path / "out"]
    calls = faults.strike(monkeypatch, step, fault, times=4)
    said = run(*words, status=2)
    assert len(calls) == 3 and "on this machine" in said and "Free" in said
    report = run(*words)
    assert (len(calls), report["ran"], report["findings"]) == (5, True, [])
