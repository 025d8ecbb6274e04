"""Uploads and artifacts, reached only through Django's storage API so that workers need no shared folder.

A file gets a new random name and is complete before any row refers to it. A crash can therefore leave an unused
file, which goes with its run or project, but never a row that points at half a file.
"""

import hashlib
import logging
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage

from compiler.options import Options
from tasks.models import Run

log = logging.getLogger(__name__)

CONSTANT = "constant:"  # In Run.attachments, the prefix of a constant's name.


class StorageError(Exception):
    """The file store cannot be reached, or refused."""


@dataclass(frozen=True)
class Stored:
    key: str
    size: int
    sha256: str


def data_disk_is_full() -> bool:
    """With no room left, the embedded database cannot even record why a run has stopped."""
    return shutil.disk_usage(settings.DATA_DIR).free < 2**20


def samples_role(number: int) -> str:
    """In Run.attachments, the name of a file of samples, counted from 0."""
    return f"samples-{number + 1:02}" if number else "samples"


def is_samples(role: str) -> bool:
    return role.startswith("samples")


def project_folder(project_id: int) -> str:
    return f"projects/{project_id}"


def upload_folder(project_id: int) -> str:
    return f"{project_folder(project_id)}/uploads"


def run_folder(run: Run) -> str:
    return f"{project_folder(run.project_id)}/runs/{run.pk}"


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each storage backend has exceptions of its own.
        raise StorageError(f"The file store failed: {error}") from error


def save(folder: str, file: File) -> Stored:
    digest, size = hashlib.sha256(), 0
    for chunk in file.chunks(2**20):
        digest.update(chunk)
        size += len(chunk)
    file.seek(0)
    key = f"{folder}/{uuid.uuid4().hex}"
    try:
        with _storage_errors():
            return Stored(default_storage.save(key, file), size, digest.hexdigest())
    except StorageError:
        delete([key])
        raise


def fetch(key: str, path: Path) -> Path:
    with _storage_errors(), default_storage.open(key) as source, path.open("wb") as copy:
        shutil.copyfileobj(source, copy, 2**20)
    return path


def fetch_inputs(run: Run, folder: Path) -> tuple[Path, Options]:
    """Copy a run's upload and attachments into `folder`. Returns the upload's path and options that name the rest."""
    (folder / "upload").mkdir()
    upload = fetch(run.version.file_key, folder / "upload" / run.version.filename)
    options = run.options
    for number, (role, key) in enumerate(sorted(run.attachments.items())):
        if role == "schedules":
            options = replace(options, schedules=fetch(key, folder / "schedules.json"))
        elif is_samples(role):
            options = replace(options, samples=(*options.samples, fetch(key, folder / f"{role}.npz")))
        else:
            path = fetch(key, folder / f"constant{number}.npy")
            options = replace(options, constants={**options.constants, role.removeprefix(CONSTANT): path})
    return upload, options


def delete(keys: Iterable[str]) -> None:
    """Never fails: the rows are already gone, and a file left behind costs only space."""
    for key in keys:
        try:
            default_storage.delete(key)
        except Exception as error:
            log.warning("Could not delete %s from the file store: %s", key, error)


def delete_folder(folder: str) -> None:
    with suppress(FileNotFoundError):
        folders, names = default_storage.listdir(folder)
        for name in folders:
            delete_folder(f"{folder}/{name}")
        delete([*(f"{folder}/{name}" for name in names), folder])
