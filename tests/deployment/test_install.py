"""Installed outside the checkout, from a wheel and from a git URL. Dependencies are borrowed, not downloaded."""

import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from contextlib import closing

import numpy as np

from tests.deployment.workloads import write_model
from tests.server import environment, eventually, up
from tests.support import EXAMPLES, ROOT, require

SOURCES = ["compiler", "tasks", "tuneyard", "webapp", "templates", "examples", "docs"]
# Without a GPU, a run for `cuda` can only wait, so `cpu` stands in where an artifact is needed.
SCRIPT = """
import sys
import numpy as np
import tuneyard

url, token = sys.argv[1:]
x, y = np.load("x.npy"), np.load("y.npy")
assert tuneyard.__file__.startswith(sys.prefix)

report = tuneyard.check("model.onnx", target="t4", dim={"batch": 1})
assert report.ok and report.tasks
report = tuneyard.tune("model.onnx", target="cpu", minutes=0.02, dim={"batch": 1}, out="build")
assert report.ran
outputs = tuneyard.load("build").run({"x": x})
np.testing.assert_allclose(outputs["y"], y, rtol=1e-3, atol=1e-4)

client = tuneyard.Client(url, token)
assert client.submit("model.onnx", target="cuda", dim={"batch": 1}).cancel().state == "cancelled"
run = client.submit("model.onnx", target="cpu", trials=0, dim={"batch": [1, 2]}); run.wait(); run.download("build")
outputs = tuneyard.load("build").run({"x": np.concatenate([x, x])})
np.testing.assert_allclose(outputs["y"], np.concatenate([y, y]), rtol=1e-3, atol=1e-4)
assert not {"django", "celery"} & sys.modules.keys()
"""


def call(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment(PYTHONPATH=""), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_project(folder):
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("requirements*.txt")]:
        shutil.copy(path, folder)
    return folder


def wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source.parent, cwd=source)
    return next(source.parent.glob("*.whl"))


def git_url(source):
    require(shutil.which("git"), "git is not installed")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *words, cwd=source)
    return f"git+{source.as_uri()}"


def install(package, folder):
    """The path of the `tuneyard` command in a new virtual environment, whose sources are then deleted."""
    requirement = package(copy_of_the_project(folder / "source"))
    venv.create(folder / "venv", symlinks=True)
    # A folder named in a .pth file has its own .pth files ignored, so the checkout's editable install stays out.
    [packages] = (folder / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "venv/bin/python"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *offline, requirement, cwd=folder)
    shutil.rmtree(folder / "source")
    assert call(python, "-c", "import compiler; print(compiler.__file__)", cwd=folder).startswith(str(packages))
    return [str(folder / "venv/bin/tuneyard")]


def assert_pages_are_served(site):
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    page = fetch(site.setup_url).read().decode()
    assets = re.findall(r'(?:href|src)="(/static/[^"]+)"', page)
    assert "password" in page and any("htmx" in asset for asset in assets)
    assert all(fetch(site.url + asset).read() for asset in assets)


def test_from_a_wheel_the_first_start_tunes_an_example_and_the_package_works(tmp_path):
    with up(tmp_path, ["--target", "cpu"], install(wheel, tmp_path), cwd=tmp_path, PYTHONPATH="") as site:
        assert_pages_are_served(site)
        with closing(sqlite3.connect(tmp_path / "data/tuneyard.sqlite3")) as database:
            best = "SELECT best_ms FROM tasks_run"
            assert eventually(lambda: database.execute(best).fetchone()[0], explain=site.process.output) > 0
        x, y = write_model(tmp_path / "model.onnx", widths=(16, 8), rows=1, batch="batch")
        np.save(tmp_path / "x.npy", x)
        np.save(tmp_path / "y.npy", y)
        call(tmp_path / "venv/bin/python", "-c", SCRIPT, site.url, site.tester_token, cwd=tmp_path)


def test_from_a_git_url(tmp_path):
    with up(tmp_path, command=install(git_url, tmp_path), cwd=tmp_path, PYTHONPATH="") as site:
        assert_pages_are_served(site)
        assert site.wait(site.submit(EXAMPLES / "definitions/tiny_dense.py", trials=2))["latency_ms"] > 0
