"""A shared deployment on PostgreSQL, Redis and S3, with workers that have no folder in common."""

import json
import urllib.error
import urllib.request
from contextlib import ExitStack

import psycopg
import pytest

from tests.deployment import backends
from tests.deployment.workloads import assert_artifact_gives, assert_none_lost_or_doubled, saved_trials, write_model
from tests.server import TUNEYARD, Process, Site, environment, eventually

BUDGET = 40


def health(site):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{site.url}/healthz") as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@pytest.mark.timeout(600)
def test_a_model_finishes_while_a_worker_is_killed_and_redis_restarts_empty(tmp_path):
    with ExitStack() as stack:
        bucket = stack.enter_context(backends.s3(tmp_path))
        redis = stack.enter_context(backends.redis(tmp_path))
        database_url = stack.enter_context(backends.postgres())
        database = stack.enter_context(psycopg.connect(database_url, autocommit=True))
        [port] = backends.free_ports(1)
        shared = environment(
            TUNEYARD_URL=f"http://127.0.0.1:{port}",
            TUNEYARD_DATABASE_URL=database_url,
            TUNEYARD_BROKER_URL=redis.url,
            TUNEYARD_STORAGE_URL="s3://tuneyard/files",
            TUNEYARD_S3_ENDPOINT=bucket.meta.endpoint_url,
            TUNEYARD_LEASE_SECONDS="8",
            **backends.KEYS,
        )

        def start(name, *words):
            env = shared | {"TUNEYARD_DATA": str(tmp_path / name), "TUNEYARD_NODE_NAME": name}
            process = Process([*TUNEYARD, *words], tmp_path / f"{name}.log", env)
            stack.callback(process.interrupt)
            return process

        server = start("server", "serve", "--port", port, "--processes", 1)
        site = Site(server, shared["TUNEYARD_URL"], shared | {"TUNEYARD_DATA": str(tmp_path / "server")})
        assert site.setup_url.startswith(site.url)
        x, y = write_model(tmp_path / "layers.onnx")
        run = site.submit(tmp_path / "layers.onnx", trials=BUDGET)
        assert "No worker is attached" in site.report(run)["waiting"]

        workers = {name: start(name, "worker", "--target", "cpu") for name in ("north", "south")}

        def logs():
            return "\n".join(process.output() for process in (server, *workers.values()))

        def both_are_tuning():
            leased = database.execute("SELECT count(*) FROM tasks_job WHERE step = 'tune' AND lease <> ''").fetchone()
            return leased == (2,) and {trial[-1] for trial in saved_trials(database)} == set(workers)

        eventually(both_are_tuning, explain=logs)
        workers["north"].kill()
        redis.close()
        earlier = saved_trials(database)
        status, body = health(site)
        assert (status, body["database"], body["broker"]) == (503, "ok", "unreachable")
        redis.start()

        report = site.wait(run)
        assert_none_lost_or_doubled(earlier, saved_trials(database), report, BUDGET)
        assert_artifact_gives(site, run, tmp_path / "artifact", x, y)

        # The survivor went idle, so only a call through the new Redis can start this one.
        again = site.wait(site.submit(tmp_path / "layers.onnx", trials=1))
        assert again["state"] == "succeeded", logs()
        assert [task["knobs"] for task in again["tasks"]] == [task["knobs"] for task in report["tasks"]]  # Remembered.
        assert health(site)[0] == 200
        assert len(bucket.list_objects_v2(Bucket="tuneyard", Prefix="files/")["Contents"]) == 3  # 1 upload, 2 artifacts
        assert not list(tmp_path.glob("*/files"))
