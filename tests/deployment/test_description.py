"""schemathesis, against a real server. SCHEMATHESIS_ARGS="--max-examples 300 --seed 7" makes a longer search.

A long one may call a new run "schema-violating" for a number or null in a text field. A form sends those as text, so
the request is valid. schemathesis 4.32 allows for that only in forms without a file.
"""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx

from tests.server import environment, up
from tests.support import EXAMPLES

CONFIG = Path(__file__).with_name("schemathesis.toml")


def fill(site):
    """Runs 1 and 3 are built and promoted several times, and run 2 fails. Returns the promotions' target."""
    dense = EXAMPLES / "definitions/tiny_dense.py"
    first = site.client.submit(dense, trials=2)
    site.client.submit(EXAMPLES / "definitions/dynamic_batch.py")
    second = site.client.submit(dense, trials=0)
    return [run.promote().target for run in (first, second) * 10][-1]


def test_the_api_does_what_its_description_says(tmp_path):
    with up(tmp_path, TUNEYARD_FAULTS="2:wrong") as site:
        target = fill(site)
        with closing(sqlite3.connect(tmp_path / "data/tuneyard.sqlite3")) as database, database:
            database.execute("UPDATE tasks_node SET draining = 1")  # Generated requests ask for days of tuning.
        address = f"{site.url}/api/v1/openapi.json"
        command = [sys.executable, "-m", "schemathesis.cli", "run", address, "--no-color"]
        command += ["--header", f"Authorization: Bearer {site.tester_token}", "--report-har-path", "requests.har"]
        command += ["--seed", "1", "--max-examples", "5", *shlex.split(os.environ.get("SCHEMATHESIS_ARGS", ""))]
        (tmp_path / CONFIG.name).write_text(CONFIG.read_text().replace("PROMOTED_TARGET", target))
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0, site.process.output()
        paths = httpx.get(address, trust_env=False).json()["paths"]

    # Agreement means little for an operation that only ever refused.
    entries = json.loads((tmp_path / "requests.har").read_text())["log"]["entries"]
    accepted = {route_of(entry["request"], target) for entry in entries if entry["response"]["status"] < 300}
    assert {(method, path) for path, item in paths.items() for method in item} - accepted == set()


def route_of(request, target):
    parts = httpx.URL(request["url"]).path.split("/")
    path = "/".join("{id}" if part.isdigit() else "{target}" if part == target else part for part in parts)
    return request["method"].lower(), path
