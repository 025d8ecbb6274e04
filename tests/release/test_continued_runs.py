"""After an upgrade, work on a release's runs goes on. Each test changes only its own run."""

import csv
import hashlib
import io
import json
import zipfile

import pytest

from tests.release.support import assert_built_from, assert_network_runs, changes
from tests.server import eventually

pytestmark = pytest.mark.usefixtures("answers")


def released(held, name, route=""):
    return held["answers"]["data"][f"/api/v1/runs/{held['runs'][name]}{route}"]


def trials(ada, run):
    return list(csv.DictReader(io.StringIO(ada.get(f"/api/v1/runs/{run}/trials").text)))


def choices(tasks):
    return [[task["pinned"], task["excluded"], task["schedule"]["family"], task["schedule"]["knobs"]] for task in tasks]


def assert_artifact_runs(ada, run, case, folder):
    zipfile.ZipFile(io.BytesIO(ada.get(f"/api/v1/runs/{run}/artifact").content)).extractall(folder / "artifact")
    assert_network_runs(folder / "artifact", case, folder)


def test_a_queued_run_finishes(ada, held):
    report = ada.succeeds(held["runs"]["queued"])
    assert (report["trials"], report["ran"]) == (2, True)


def test_a_waiting_slice_and_a_waiting_measurement_are_done(ada, held):
    run = held["runs"]["continued"]
    assert ada.succeeds(run)["trials"] == 4
    requested = eventually(lambda: [row for row in trials(ada, run) if row["purpose"] == "requested"], 60, ada.logs)
    assert [row["status"] for row in requested] == ["ok"]


def test_trials_are_added_to_a_run_with_constants_and_samples(ada, held):
    run, before = held["runs"]["constant"], released(held, "constant")
    earlier = trials(ada, run)
    ada.post(f"/runs/{run}/trials", {"trials": "2"})
    report = ada.succeeds(run)
    assert report["trials"] == before["trials"] + 2
    assert trials(ada, run)[: len(earlier)] == earlier
    assert report["comparisons"][0]["inputs"] == before["comparisons"][0]["inputs"]
    assert report["memory"]["weight_bytes"] > 0


def test_a_cancelled_run_is_built_from_what_it_measured(ada, held):
    run = held["runs"]["cancelled"]
    ada.post(f"/runs/{run}/rebuild")
    [task] = released(held, "cancelled", "/schedules")["tasks"]
    origin = released(held, "cancelled")["tasks"][0]["origin"]
    assert_built_from([task["schedule"]], ada.succeeds(run)["tasks"], origin)


def test_a_rebuild_keeps_the_pin_and_the_exclusion(ada, held, uploads, tmp_path):
    run, before = held["runs"]["network"], released(held, "network", "/schedules")["tasks"]
    old = ada.report(run)["latency_ms"]
    ada.post(f"/runs/{run}/rebuild")
    assert ada.succeeds(run)["latency_ms"] != old
    assert_artifact_runs(ada, run, uploads / "network.npz", tmp_path)
    built = json.loads((tmp_path / "artifact/schedules.json").read_text())["tasks"]
    assert changes(choices(before), choices(built)) == []


def test_new_weights_are_built_from_the_old_schedules(ada, held, uploads, tmp_path):
    run = ada.start_at(f"/runs/{held['runs']['network']}/weights", files={"file": uploads / "retrained.onnx"})
    assert {task["origin"] for task in ada.succeeds(run)["tasks"]} == {"given", "pinned"}
    before = released(held, "network", "/schedules")["tasks"]
    built = ada.get(f"/api/v1/runs/{run}/schedules").json()["tasks"]
    assert changes(choices(before), choices(built)) == []
    assert_artifact_runs(ada, run, uploads / "retrained.npz", tmp_path)


def test_a_waiting_question_is_answered(ada, held):
    run = held["runs"]["asking"]
    ada.post(f"/runs/{run}/answer", {"answer_0": "3"})
    assert ada.succeeds(run)["comparisons"][0]["dims"] == {"n": 3}


def test_a_run_that_waits_for_a_gpu_is_cancelled(ada, held):
    assert ada.call(f"runs/{held['runs']['no_device']}/cancel")["state"] == "cancelled"


def test_a_promotion_is_rolled_back(ada, held):
    ada.post(f"{held['promoted']}/rollback")
    served = hashlib.sha256(ada.get(f"/api/v1{held['promoted']}").content).hexdigest()
    assert served == held["answers"]["sha256"][f"/api/v1/runs/{held['runs']['dense']}/artifact"]
    assert served != held["answers"]["sha256"][held["promoted"]]


def test_the_project_recalls_its_schedules(ada, held, uploads):
    run = ada.submit(uploads / "dense.py", trials="1", **held["options"])
    assert_built_from(released(held, "recalled")["tasks"], ada.succeeds(run)["tasks"], "remembered")
