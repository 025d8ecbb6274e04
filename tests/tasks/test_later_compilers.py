"""A run that one compiler finished, under a later one."""

import pytest
from django.core.files.base import ContentFile
from django.test import Client

from compiler.options import Options
from tasks import services
from tasks.models import Job, KeptCode
from tests import later_compiler, work

DENSE_RELU = b"""
x, w = te.placeholder((24, 40), name="x"), te.placeholder((32, 40), name="w")
y = topi.nn.relu(topi.nn.dense(x, w))
"""


@pytest.fixture
def start(ada, project):
    def started(trials):
        [run] = services.submit(project, ada, ContentFile(DENSE_RELU, "dense.py"), Options(trials=trials, threads=1))
        work.drive(run)
        assert run.state == "succeeded"
        return run

    return started


@pytest.fixture
def shown(ada):
    client = Client()
    client.force_login(ada)

    def of(task):
        page = client.get(f"/tasks/{task.pk}/code", follow=True).context
        texts = [client.get(f"/tasks/{task.pk}/code/{form}").text for form in ("kernel", "ir", "source")]
        return texts, page["checks"]

    return of


@pytest.mark.parametrize("kept_in_time", [True, False])
def test_an_ended_run_keeps_its_code_when_the_workload_is_split_otherwise(start, shown, monkeypatch, kept_in_time):
    run = start(trials=0)
    task = run.tasks.get()
    before = shown(task)
    assert "for " in before[0][1] and before[1]
    later_compiler.stop_fusing(monkeypatch)
    if not kept_in_time:  # as for a run of the first release
        KeptCode.objects.all().delete()
        Job.objects.create(run=run, step=Job.Step.KEEP)
        work.drive()
    assert shown(task) == before
    assert start(trials=0).tasks.count() == 2


def test_such_a_run_goes_on_with_defaults_and_says_so(start, ada, monkeypatch):
    run = start(trials=0)
    later_compiler.stop_fusing(monkeypatch)
    services.add_trials(run, ada, 2)
    work.drive(run)
    assert run.state == "succeeded" and run.artifact.tested and len(run.report.tasks) == 2
    assert any("split otherwise" in found.message for found in run.findings)


def test_tuning_outlasts_a_change_of_hash(start, ada, monkeypatch):
    run = start(trials=3)
    task = run.tasks.get()
    later_compiler.rehash(monkeypatch)
    again = start(trials=1).tasks.get()
    assert again.kernel_hash != task.kernel_hash
    assert (again.origin, again.schedule.id) == ("remembered", task.schedule.id)

    services.add_trials(run, ada, 2)
    work.drive(run, task)
    (built,) = run.report.tasks
    assert (run.state, run.findings, run.trial_count) == ("succeeded", (), 5)
    assert (built.key, built.knobs, built.trials) == (again.kernel_hash, task.schedule.knobs, 5)
