import json
import platform
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.release import keys
from tests.release.deployments import deployment, move_to_pool
from tests.release.support import tuneyard
from tests.release.visitor import Visitor
from tests.server import up
from tests.support import require

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/commands.tar.xz"))
AVX2 = {"avx2", "bmi2", "f16c", "fma", "movbe"}


@dataclass(frozen=True)
class Unpacked:
    folder: Path
    held: dict


def unpack(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        packed.extractall(folder)
    return Unpacked(folder, json.loads((folder / "held.json").read_text()))


@pytest.fixture(scope="package", params=RELEASES, ids=lambda path: path.name)
def release(request):
    flags = {*Path("/proc/cpuinfo").read_text().split()}
    require(platform.machine() == "x86_64" and flags >= AVX2, "the releases were recorded for x86-64 with AVX2")
    return request.param


@pytest.fixture(scope="package")
def local(release, tmp_path_factory):
    """What the release's commands left. Tests copy what they change."""
    return unpack(release / "commands.tar.xz", tmp_path_factory.mktemp("commands"))


@pytest.fixture(scope="package")
def uploads(local):
    return local.folder / "uploads"


@pytest.fixture(scope="package")
def device(uploads, tmp_path_factory):
    """The key that the release would have given this CPU."""
    out = tmp_path_factory.mktemp("device")
    tuneyard("tune", uploads / "constant.py", "--target", "cpu", "--trials", "0", "--out", out)
    return keys.device_key(json.loads((out / "schedules.json").read_text())["target"])


@pytest.fixture(scope="package", params=["sqlite", "postgres"])
def database(request):
    return request.param


@pytest.fixture(scope="package")
def data(release, database, tmp_path_factory):
    return unpack(release / f"{database}.tar.xz", tmp_path_factory.mktemp(database))


@pytest.fixture(scope="package")
def held(data):
    return data.held


@pytest.fixture(scope="package")
def ada(data, database, device):
    """The administrator, with her old password and token, at today's site on the release's data."""
    with deployment(database, data.folder, data.folder) as store:
        store.restore()
        move_to_pool(store, device)
        with (
            up(data.folder, **store.variables) as site,
            Visitor(site.url, data.held["token"], site.process.output) as visitor,
        ):
            visitor.sign_in(data.held["user"], data.held["password"])
            yield visitor


@pytest.fixture(scope="package")
def answers(ada, held):
    """Today's answers to what the release was asked. A test that changes a run has them taken first."""
    return ada.answers(held["answers"])
