"""A worker judges the leaders inside the whole workload, and the build follows its verdicts."""

from django.core.files.base import ContentFile

from compiler.options import Options
from compiler.tune import judging, policy
from tasks import services
from tasks.models import Trial
from tests import work

LAYERS = b"""
x, w = te.placeholder((24, 40), name="x"), te.placeholder((40, 40), name="w")
y = topi.nn.dense(topi.nn.dense(x, w), w)
"""


def test_the_verdict_is_stored_as_unpaid_trials_and_built(ada, project, monkeypatch):
    monkeypatch.setattr(judging, "MARGIN", 1e3)
    monkeypatch.setattr(policy, "LEAST_JUDGING_SECONDS", 100)
    [run] = services.submit(project, ada, ContentFile(LAYERS, "layers.py"), Options(trials=4, threads=1))
    work.drive(run)
    assert (run.state, run.trial_count) == ("succeeded", 4) and not Trial.objects.filter(purpose="retime")
    winner = Trial.objects.filter(purpose="in-model").earliest("pk")
    assert (winner.task.built, winner.task.best_ms) == (winner.schedule, winner.ms)
