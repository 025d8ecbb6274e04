import csv
import hashlib
import io
import json
import re
import zipfile
from typing import get_args

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from compiler.options import SPECS
from tasks import queries, services
from tasks.models import Failure, Run
from tests.webapp.scripts import MARKUP, SCRIPT
from tuneyard import schemas
from webapp.urls import urlpatterns


def post(client, **fields):
    return client.post("/api/v1/runs", {"file": SimpleUploadedFile("dense.py", SCRIPT.encode()), **fields})


def test_a_submission_takes_options_files_and_several_targets(world, ada):
    files = {"schedules": SimpleUploadedFile("s.json", b"{}"), "constant:b": SimpleUploadedFile("b.npy", b"0")}
    response = post(ada, target=["cpu", "t4"], trials=0, dim=["n=8", "m=1,2"], project="ada", **files)
    body = response.json()
    assert (response.status_code, body["url"]) == (201, f"http://testserver/runs/{body['id']}")
    runs = [Run.objects.get(pk=run["id"]) for run in body["runs"]]
    assert [run.target_text for run in runs] == ["cpu", "t4"]
    assert (runs[1].options.dims, set(runs[1].attachments)) == ({"n": (8,), "m": (1, 2)}, set(files))
    assert ada.get(response["Location"]).json()["state"] == "queued"


def test_patterns_families_and_samples_repeat(world, ada):
    samples = [SimpleUploadedFile("inputs.npz", content) for content in (b"first", b"second")]
    response = post(ada, keep_fp32=["a,b", "*norm*"], exclude=["winograd", "row"], samples=samples)
    run = Run.objects.get(pk=response.json()["id"])
    assert (run.options.keep_fp32, set(run.options.exclude)) == (("a,b", "*norm*"), {"winograd", "row"})
    assert len(set(run.attachments.values())) == 2


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"trials": "-1"}, "not a whole number"),
        ({"trails": "8"}, "no field 'trails'"),
        ({"target": "tpu"}, "not a target"),
        ({"schedules": "/etc/hostname"}, "as a file"),
        ({"file": []}, "the field `file`"),
    ],
)
def test_a_wrong_field_is_named_and_starts_nothing(ada, fields, says):
    before = Run.objects.count()
    response = post(ada, **fields)
    assert (response.status_code, Run.objects.count()) == (400, before)
    assert says in response.json()["error"]


def test_only_members_submit_to_a_project(world, as_):
    assert post(as_(world.oscar), project="ada").status_code == 404
    assert post(as_(world.vera), project="ada").status_code == 403
    assert post(as_(world.vera)).status_code == 403
    assert Run.objects.get(pk=post(as_(world.bob)).json()["id"]).project == world.project


def test_an_upload_over_the_limit_is_refused_by_its_length(ada, settings):
    response = ada.generic("POST", "/api/v1/runs", b"x", CONTENT_LENGTH=str(settings.MAX_UPLOAD_BYTES * 2))
    assert (response.status_code, "the limit is" in response.json()["error"]) == (413, True)


def test_the_report_has_what_the_description_promises(world, ada):
    described = ada.get("/api/v1/openapi.json").json()["components"]["schemas"]
    tuned, failed = (ada.get(f"/api/v1/runs/{run.pk}").json() for run in (world.tuned, world.failed))
    for schema, value in (("RunReport", tuned), ("TaskReport", tuned["tasks"][0]), ("Finding", failed["findings"][0])):
        assert described[schema]["properties"].keys() == value.keys()
    assert (tuned["state"], tuned["tasks"][0]["trials"], tuned["tasks"][0]["failed"]) == ("succeeded", 6, 2)
    assert (failed["state"], failed["findings"][0]["code"], failed["latency_ms"]) == ("failed", "out-of-bounds", None)


def test_the_description_is_public_and_covers_every_route_and_option(client, db):
    document = client.get("/api/v1/openapi.json").json()
    routes = {f"/{route.pattern}" for route in urlpatterns if route.name.startswith("api-")}
    assert set(document["paths"]) == {re.sub(r"<\w+:(\w+)>", r"{\1}", r) for r in routes}
    assert {spec.name for spec in SPECS} <= document["components"]["schemas"]["Submission"]["properties"].keys()


def test_cancel_and_errors_are_json(world, ada):
    address = f"/api/v1/runs/{world.asking.pk}"
    assert ada.post(f"{address}/cancel").json()["state"] == "cancelled"
    responses = [ada.get(f"{address}/{tail}") for tail in ("artifact", "schedules", "cancel", "nothing")]
    assert [response.status_code for response in responses] == [409, 409, 405, 404]
    assert all(response.json()["error"] for response in responses)


def test_downloads(world, ada):
    address = f"/api/v1/runs/{world.tuned.pk}"
    response = ada.get(f"{address}/artifact")
    assert re.fullmatch(r'attachment; filename="[\w.-]+\.zip"', response["Content-Disposition"])
    with zipfile.ZipFile(io.BytesIO(response.getvalue())) as archive:
        built = json.loads(archive.read("schedules.json"))
    assert ada.get(f"{address}/schedules").json() == built
    rows = list(csv.DictReader(io.StringIO(ada.get(f"{address}/trials").getvalue().decode())))
    assert [int(row["number"]) for row in rows] == list(range(1, world.task.last_number + 1))
    assert (rows[0]["task"], rows[2]["status"], rows[2]["ms"]) == (f"'={MARKUP}", "wrong", "")


def test_the_stable_address_follows_promotion_and_rollback(world, ada):
    target = queries.target_slug(world.tuned)
    address = f"/api/v1/workloads/{world.workload.pk}/promoted/{target}"
    assert ada.get(address).status_code == 404
    first, second = world.tuned.artifact, world.untested.artifact
    ada.post(f"/runs/{world.tuned.pk}/promote")
    Run.objects.filter(pk=world.tuned.pk).update(artifact=second)
    services.promote(world.tuned, world.ada)
    assert hashlib.sha256(ada.get(address).getvalue()).hexdigest() == second.sha256
    ada.post(f"/workloads/{world.workload.pk}/promoted/{target}/rollback")
    response = ada.get(address)
    assert hashlib.sha256(response.getvalue()).hexdigest() == first.sha256
    assert ada.get(address, headers={"If-None-Match": response["ETag"]}).status_code == 304
    changed = ada.get(address, headers={"If-Match": f'"{second.sha256}"'})
    assert (changed.status_code, "If-Match" in changed.json()["error"]) == (412, True)


def test_a_dash_stands_for_an_underscore_and_wrong_options_come_by_name(ada):
    started = post(ada, target="t4", **{"target-host": "neon"}).json()
    assert Run.objects.get(pk=started["id"]).options.target_host == "neon"
    assert post(ada, trials="x", threads="0").json()["fields"].keys() == {"trials", "threads"}


def test_methods(world, ada, client):
    address = f"/api/v1/runs/{world.tuned.pk}"
    head = ada.head(f"{address}/artifact")
    assert (head.status_code, head["ETag"], head.getvalue()) == (200, f'"{world.tuned.artifact.sha256}"', b"")
    refused = [ada.delete(address), ada.head(f"{address}/cancel"), ada.put("/api/v1/runs")]
    assert [(one.status_code, one["Allow"]) for one in refused] == [(405, "GET"), (405, "POST"), (405, "GET, POST")]
    for response in (client.get(address), client.delete(address)):
        assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")


def test_the_described_states_are_the_stored_ones():
    pairs = [(schemas.RunState, Run.State), (schemas.FailureState, Failure.State), (schemas.FailureKind, Failure.Kind)]
    for described, stored in [*pairs, (schemas.Blame, Failure.Blame)]:
        assert list(get_args(described)) == stored.values


def listed(client, route, **filters):
    return [item["id"] for item in client.get(f"/api/v1/{route}", filters).json()["items"]]


def test_lists_are_filtered(world, ada):
    assert listed(ada, "runs", state="failed", project="ada") == [world.tall.pk, world.failed.pk]
    assert listed(ada, "runs", workload=world.workload.pk) == [world.tuned.pk, world.failed.pk]
    assert listed(ada, "workloads", name=world.workload.name) == [world.workload.pk]
    assert (
        listed(ada, "failures", kind="trial") == listed(ada, "failures", run=world.tuned.pk) == [world.wrong_answers.pk]
    )
    assert listed(ada, "failures", workload=world.tall.workload_id, state="open") == [world.tall_grid.pk]
    assert listed(ada, "failures", state="resolved") == []


@pytest.mark.parametrize("query", ["stat=failed", "state=broken", "state=failed&state=queued", "limit=0", "project="])
def test_a_wrong_filter_is_refused(ada, query):
    response = ada.get(f"/api/v1/runs?{query}")
    assert response.status_code == 400 and query.partition("=")[0] in response.json()["error"]


def test_a_new_run_does_not_shift_the_next_page(ada):
    every = listed(ada, "runs")
    first = ada.get("/api/v1/runs?limit=3").json()
    post(ada)
    rest = ada.get("/api/v1/runs", {"limit": 3, "before": first["next"]}).json()
    assert [run["id"] for run in first["items"] + rest["items"]] == every
    assert (first["count"], rest["next"]) == (6, None)


def test_adding_trials_and_rebuilding(world, ada):
    def add(run, **budget):
        return ada.post(f"/api/v1/runs/{run.pk}/trials", budget, "application/json")

    for wrong in ({}, {"trials": 0}, {"trials": "4"}, {"trials": None}, {"trails": 4}, {"minutes": float("nan")}):
        assert add(world.tuned, **wrong).status_code == 400, wrong
    assert add(world.tuned, trials=4).json()["trial_budget"] == 10
    assert add(world.tuned, minutes=1).status_code == add(world.failed, trials=1).status_code == 409
    rebuild = f"/api/v1/runs/{world.untested.pk}/rebuild"
    assert (ada.post(rebuild).json()["phase"], ada.post(rebuild).status_code) == ("building", 409)


def test_a_rollback_that_names_its_promotion_happens_once(world, ada):
    def promote(artifact):
        Run.objects.filter(pk=world.tuned.pk).update(artifact=artifact)
        return ada.post(f"/api/v1/runs/{world.tuned.pk}/promote").json()

    first, second, third = map(promote, (world.tuned.artifact, world.untested.artifact, world.tuned.artifact))
    assert hashlib.sha256(ada.get(third["url"]).getvalue()).hexdigest() == third["sha256"]
    rollback, undo = f"{third['url']}/rollback", {"promotion": third["id"]}
    assert ada.generic("POST", f"{rollback}?promotion={first['id']}").status_code == 400
    assert ada.post(rollback, undo, "application/json").json() == second
    assert ada.post(rollback, undo, "application/json").status_code == 409
    workload = ada.get(f"/api/v1/workloads/{world.workload.pk}").json()
    assert workload["promotions"] == [second, first | {"current": False}]
    assert [version["number"] for version in workload["versions"]] == [workload["latest_version"], 1]
    assert ada.generic("POST", rollback).json() == first
    assert ada.generic("POST", rollback).status_code == 409
    assert ada.post(f"/api/v1/runs/{world.failed.pk}/promote").status_code == 409


def test_health_needs_no_token(client, db):
    response = client.get("/healthz")
    assert (response.status_code, response.json()["database"]) == (200, "ok")
