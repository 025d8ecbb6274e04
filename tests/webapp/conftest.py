"""One project with real runs in it, made once by the real worker. Each test's changes are rolled back."""

import shutil
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.core.files.base import ContentFile
from django.db import transaction
from django.test import Client, override_settings

from compiler import options
from tasks import services
from tasks.models import Failure, Node, Role, Run
from tests import work
from tests.webapp.scripts import BROKEN, MARKUP, SCRIPT, model
from webapp import accounts


def stored_in(folder):
    files = {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": {"location": folder}}
    return override_settings(STORAGES={**settings.STORAGES, "default": files})


def start(project, user, text, **given):
    parsed = options.parse({name: str(value) for name, value in given.items()})
    [run] = services.submit(project, user, ContentFile(text.encode(), f"{MARKUP}.py"), parsed)
    return run


def start_model(project, user, content, **given):
    parsed = options.parse({"trials": "0", **given})
    [run] = services.submit(project, user, ContentFile(content, "blocks.onnx"), parsed)
    return run


@pytest.fixture(scope="package")
def built(django_db_setup, django_db_blocker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with django_db_blocker.unblock(), transaction.atomic():
        with stored_in(folder), pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNEYARD_FAULTS", "2:wrong,3:wrong")
            ada, project = work.member("ada")
            bob, vera = work.member("bob", project, Role.MEMBER)[0], work.member("vera", project, Role.VIEWER)[0]
            people = {"ada": ada, "bob": bob, "vera": vera, "oscar": work.member("oscar")[0]}
            runs = {
                "failed": start(project, ada, BROKEN, trials=0),
                "tuned": start(project, ada, SCRIPT, trials=6),
                "model": start_model(project, ada, model()),
                "asking": work.submit(project, ada, "definitions/dynamic_batch.py", interactive=True, trials=0),
                "tall": work.submit(project, ada, "schedules/tall_grid.py", target="t4", trials=0, schedule="own"),
                "untested": work.submit(project, ada, "definitions/tiny_dense.py", target="t4", trials=0),
            }
            work.drive(*runs.values())
        states = {name: (run.state, run.error) for name, run in runs.items()}
        expected = ["failed", "succeeded", "succeeded", "queued", "failed", "succeeded"]
        assert [state for state, _ in states.values()] == expected, states
        yield SimpleNamespace(folder=folder, people=people, runs={name: run.pk for name, run in runs.items()})
        transaction.set_rollback(True)


@pytest.fixture
def world(built, db, tmp_path):
    runs = {name: Run.objects.get(pk=pk) for name, pk in built.runs.items()}
    for person in built.people.values():
        person.refresh_from_db()
    with stored_in(shutil.copytree(built.folder, tmp_path / "files")):
        yield SimpleNamespace(
            **built.people,
            **runs,
            project=runs["tuned"].project,
            workload=runs["tuned"].workload,
            task=runs["tuned"].tasks.get(),
            wrong_answers=Failure.objects.get(kind="trial"),
            bad_read=Failure.objects.get(code="out-of-bounds"),
            tall_grid=Failure.objects.get(code="grid-limit"),
            node=Node.objects.get(),
        )


@pytest.fixture
def as_(db):
    """A client with a user's session for the pages, and their token for the API."""

    def signed_in(user):
        client = Client(headers={"Authorization": f"Bearer {accounts.create_token(user, 'test')}"})
        client.force_login(user)
        return client

    return signed_in


@pytest.fixture
def ada(world, as_):
    return as_(world.ada)
