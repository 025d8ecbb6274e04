"""`tuneyard up` on one machine: real Celery workers on SQLite, and the commands around it."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.deployment.workloads import assert_artifact_gives, assert_none_lost_or_doubled, saved_trials, write_model
from tests.server import TUNEYARD, alive, descendants, environment, eventually, up
from tests.support import EXAMPLES, ROOT

BUDGET = 24


def test_a_run_goes_on_by_itself_after_everything_is_killed(tmp_path):
    x, y = write_model(tmp_path / "layers.onnx")
    with up(tmp_path) as site:
        run = site.submit(tmp_path / "layers.onnx", trials=BUDGET)
        site.wait(run, until=lambda report: report["trials"] >= 3)
        site.process.kill()
    with closing(sqlite3.connect(tmp_path / "data/tuneyard.sqlite3")) as database:
        earlier = saved_trials(database)
        with up(tmp_path) as site:
            report = site.wait(run)
            assert_none_lost_or_doubled(earlier, saved_trials(database), report, BUDGET)
            assert_artifact_gives(site, run, tmp_path / "artifact", x, y)
            started = descendants(site.process.popen.pid)
            os.kill(site.process.popen.pid, signal.SIGKILL)
            eventually(lambda: not any(map(alive, started)), 20, lambda: "children outlived their supervisor")


class TestOneServer:
    """In order, on a server that cannot import the shared deployment's clients, or OpenCL."""

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("embedded")
        for name in ("psycopg", "boto3", "redis", "storages", "pyopencl"):
            (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('not installed', name={name!r})")
        with up(folder, words=["--no-example"], PYTHONPATH=str(folder)) as site:
            yield site

    def submit(self, site, example, *words, token=None):
        words = ("submit", EXAMPLES / example, "--server", site.url, *words)
        return site.tuneyard(*words, TUNEYARD_TOKEN=token or site.tester_token)

    def test_submit_waits_and_unpacks_the_artifact(self, site, tmp_path):
        done = self.submit(site, "definitions/tiny_dense.py", "--trials", 2, "--out", tmp_path / "out", "--json")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["tasks"][0]["best_ms"] > 0
        assert json.loads((tmp_path / "out/manifest.json").read_text())["target"]["kind"] == "cpu"
        assert [path.name for path in tmp_path.iterdir()] == ["out"]

    def test_submit_exits_with_1_for_a_faulty_workload(self, site):
        done = self.submit(site, "definitions/dynamic_batch.py", "--wait")
        assert done.returncode == 1 and "unbound-dimension" in done.stdout + done.stderr

    def test_submit_exits_with_2_for_a_wrong_token(self, site):
        done = self.submit(site, "definitions/tiny_dense.py", token="ty_wrong")
        assert done.returncode == 2 and "does not accept $TUNEYARD_TOKEN" in done.stderr

    def test_a_second_server_on_the_same_data_is_refused(self, site):
        done = site.tuneyard("up", "--port", 0)
        assert done.returncode == 2 and "already running" in done.stderr

    def test_a_port_in_use_is_named(self, site, tmp_path):
        done = site.tuneyard("up", "--port", site.url.rpartition(":")[2], "--data", tmp_path)
        assert done.returncode == 2 and "--port" in done.stderr

    def test_ctrl_c_in_mid_run_leaves_no_process_behind(self, site):
        site.wait(site.submit(EXAMPLES / "definitions/matmul_prime.py", minutes=5), lambda report: report["trials"])
        started = descendants(site.process.popen.pid)
        assert len(started) >= 4 and site.process.interrupt() == 0
        eventually(lambda: not any(map(alive, started)), 5, lambda: [pid for pid in started if alive(pid)])
        assert "Traceback" not in site.process.output()


def test_check_imports_neither_django_nor_celery():
    code = "import sys; sys.modules.update(django=None, celery=None); from tuneyard.cli import main; sys.exit(main())"
    words = ["check", EXAMPLES / "definitions/tiny_dense.py", "--target", "avx2"]
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["worker"], {}, "no deployment to join"),
        (["up", "--host", "0.0.0.0"], {}, "set TUNEYARD_URL"),
        (["token", "two words"], {}, "a user name has"),
        (["up"], {"TUNEYARD_BROKER_URL": "redis://127.0.0.1"}, "also needs TUNEYARD_DATABASE_URL"),
    ],
)
def test_wrong_usage_gets_one_line_and_status_2(tmp_path, words, variables, cause):
    command = [*TUNEYARD, *words, "--data", tmp_path]
    done = subprocess.run(command, env=environment(**variables), cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("url", ["", "https://tuneyard.example"])
def test_the_deployment_checks_are_clean(tmp_path, url):
    command = [sys.executable, "manage.py", "check", "--deploy", "--fail-level=WARNING", "--data", tmp_path]
    done = subprocess.run(command, env=environment(TUNEYARD_URL=url), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
