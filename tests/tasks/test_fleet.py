"""Leases, turns and broken machines, with a simulated tuner and build."""

import errno
from dataclasses import replace
from datetime import timedelta

import pytest
from django.core.files.base import ContentFile
from django.core.management import call_command
from django.db import OperationalError
from django.utils import timezone

from compiler import pipeline, runtime
from compiler.options import Options
from tasks import jobs, queries, recovery, services, standing, steps
from tasks.health import health
from tasks.models import Device, Failure, Job, Run, Trial
from tasks.storable import storable
from tasks.worker import Worker
from tests import faults, work
from tests.tasks import simulated

THREE_TASKS = """
inputs = [te.placeholder((n,), name=f"x{n}") for n in (8, 16, 24)]
a = te.compute((8,), lambda i: inputs[0][i] + 1, name="a")
b = te.compute((16,), lambda i: inputs[1][i] * 2, name="b")
c = te.compute((24,), lambda i: inputs[2][i] - 3, name="c")
tvm.build(te.create_schedule([a.op, b.op, c.op]), [*inputs, a, b, c])
"""


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    monkeypatch.setattr(pipeline, "Tuner", simulated.Tuner)
    monkeypatch.setattr(pipeline, "build", build_only_a_manifest)
    monkeypatch.setattr(runtime, "self_test", lambda device: None)


def build_only_a_manifest(prepared, progress, out, device, findings, automatic):
    out.mkdir()
    (out / "manifest.json").write_text("{}")
    return pipeline.summarise(progress)


def join(node, **differences):
    device = work.hardware()
    return Worker(replace(device, target=replace(device.target, **differences)), node)


def until_tuning(worker, run):
    while run.phase != Run.Phase.TUNING:
        assert worker.do_next_job()
        run.refresh_from_db()


def expire_leases():
    Job.objects.exclude(lease="").update(lease_expires=timezone.now() - timedelta(seconds=1))
    recovery.sweep()


def test_tasks_spread_over_matching_nodes_and_no_others(ada, project):
    first, second, other = join("first"), join("second"), join("other", name="Another CPU")
    [run] = services.submit(project, ada, ContentFile(THREE_TASKS.encode(), "three.py"), Options(trials=60))
    until_tuning(first, run)
    assert run.jobs.count() == 2 and not other.do_next_job()
    while sum(worker.do_next_job() for worker in (other, second, first)):
        pass
    run.refresh_from_db()
    assert (run.state, run.trial_count, Trial.objects.count()) == ("succeeded", 60, 60)
    assert set(Trial.objects.values_list("node", flat=True)) == {"first", "second"}
    assert {offer.value: offer.devices for offer in queries.offered_targets()} == {run.pool: 2, other.device.pool: 1}


def test_a_long_run_does_not_starve_a_short_one(submit, ada):
    worker, long = join("node"), submit(trials=10_000)
    until_tuning(worker, long)
    short = submit(trials=8)
    while Run.objects.get(pk=short.pk).active:
        worker.do_next_job()
    services.cancel(long, ada)
    long.refresh_from_db()
    worker.work()
    assert 0 < long.trial_count <= 32 and long.state == "cancelled" and not Job.objects.exists()
    assert queries.report(long).tasks[0].trials == Trial.objects.filter(task__run=long).count()


def test_a_budget_in_minutes_ends_the_search(submit, monkeypatch):
    monkeypatch.setattr(simulated.Tuner, "seconds_per_trial", 0.02)
    run = submit(minutes=0.005)
    work.drive(run)
    assert run.state == "succeeded" and run.seconds_spent >= run.search_seconds > 0.26 and 0 < run.trial_count <= 17


def test_a_worker_that_lost_its_lease_writes_nothing_and_three_losses_end_the_run(submit):
    worker, run = join("node"), submit(trials=8)
    until_tuning(worker, run)
    for attempt in range(3):
        job = jobs.claim(worker.device)
        assert job.lost == attempt and jobs.claim(worker.device) is None
        expire_leases()
        with pytest.raises(jobs.LeaseLost):
            steps.perform(job, worker._workspace)
    run.refresh_from_db()
    assert (run.state, Trial.objects.count()) == ("failed", 0) and "tried 3 times" in run.error


def test_a_device_that_fails_its_self_test_or_drains_takes_no_work(submit, monkeypatch):
    run = submit(trials=0)
    monkeypatch.setattr(runtime, "self_test", lambda device: "Install a C compiler.")
    assert not join("node").do_next_job() and "Install a C compiler." in standing.of(run).waiting
    monkeypatch.setattr(runtime, "self_test", lambda device: None)
    worker = join("node")
    services.drain(worker.device.node)
    assert not worker.do_next_job() and "draining" in standing.of(run).waiting
    services.drain(worker.device.node, False)
    assert standing.of(run).waiting is None and worker.do_next_job()


def test_a_run_leaves_a_broken_node_and_stops_when_none_is_left(submit, monkeypatch):
    def broken(*args, **kwargs):
        raise pipeline.BrokenNode("Reload the driver.")

    first, second, run = join("first"), join("second"), submit(trials=8)
    until_tuning(first, run)
    monkeypatch.setattr(simulated.Search, "run", broken)
    assert first.do_next_job() and not first.do_next_job() and Run.objects.get().active
    assert second.do_next_job()
    run.refresh_from_db()
    assert run.state == "failed" and "Reload the driver." in run.error
    assert {device.status for device in Device.objects.all()} == {"broken"}
    assert set(Failure.objects.values_list("blame", flat=True)) == {"node"}


def test_a_bug_in_a_search_is_filed_and_the_default_is_built(submit, monkeypatch):
    monkeypatch.setattr(simulated.Search, "run", lambda *args, **kwargs: 1 / 0)
    run = submit(trials=8)
    work.drive(run)
    failure = Failure.objects.get()
    assert (run.state, failure.blame) == ("succeeded", "bug") and "Traceback" in failure.text


def test_a_full_disk_is_named_and_leaves_no_half_written_file(submit, ada, file_store, stored_files, monkeypatch):
    run, whole = submit(trials=4), file_store._save

    def half(name, content):
        whole(name, ContentFile(content.read(10)))
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(file_store, "_save", half)
        with pytest.raises(services.Refused, match="disk is full"):
            submit("definitions/softmax.py")
        worker = join("node")
        for attempt in range(3):
            worker.work()
            assert Job.objects.get().lost == attempt
            expire_leases()
    run.refresh_from_db()
    assert (run.state, run.artifact, run.trial_count) == ("failed", None, 4) and "disk is full" in run.error
    assert (len(stored_files()), Run.objects.count()) == (1, 1)
    services.rebuild(run, ada)
    work.drive(run)
    assert (run.state, run.error) == ("succeeded", "")


def test_a_file_store_that_is_down_for_a_while_only_delays_the_run(submit, file_store, monkeypatch):
    worker, run = join("node"), submit(trials=0)
    with monkeypatch.context() as down:
        down.setattr(file_store, "_open", lambda *args: 1 / 0)
        worker.work()
    assert "The file store failed" in Job.objects.get().setback
    expire_leases()
    worker.work()
    assert Run.objects.get(pk=run.pk).state == "succeeded"


def test_a_database_that_is_away_costs_no_job_an_attempt(submit, settings, monkeypatch):
    def away(*args, **kwargs):
        raise OperationalError("connection refused")

    first, second, runs = join("first"), join("second"), [submit(), submit()]
    second.beat()
    jobs.claim(join("third").device)
    with monkeypatch.context() as outage, pytest.raises(OperationalError):
        outage.setattr(steps, "perform", away)
        outage.setattr(recovery, "handle", away)
        first.do_next_job()
    Job.objects.update(lease_expires=timezone.now() - timedelta(seconds=1))
    second._beaten -= settings.LEASE_SECONDS
    second.beat()
    second.tend()
    first.beat()
    assert [(bool(run.jobs.get().lease), run.jobs.get().lost) for run in runs] == [(True, 0), (False, 0)]
    first.tend()
    assert runs[0].jobs.get().lost == 1


def test_health_tells_a_stuck_queue_from_one_that_waits_for_a_node(submit):
    submit()
    Job.objects.update(created=timezone.now() - timedelta(hours=1))
    assert (health()["ok"], health()["waiting_jobs"]) == (True, 1)
    join("node")
    assert (health()["ok"], health()["queues"], health()["stuck_jobs"]) == (False, "stuck", 1)


def test_what_postgresql_refuses_is_replaced():
    assert storable({"a\0": ("\udc80", float("nan"), 1.5)}) == {"a\ufffd": ["\ufffd", None, 1.5]}


def test_the_migrations_match_the_models():
    call_command("makemigrations", "--check", "--dry-run")


@pytest.mark.parametrize("fault", faults.STRIKES)
@pytest.mark.parametrize(("times", "state", "blames"), [(2, "succeeded", []), (3, "failed", ["node"])])
def test_a_fault_of_the_node_while_reading_is_tried_again(submit, monkeypatch, fault, times, state, blames):
    faults.strike(monkeypatch, "read", fault, times)
    worker, run = join("node"), submit(trials=0)
    for _ in range(3):
        worker.work()
        expire_leases()
    run.refresh_from_db()
    assert (run.state, run.findings, [failure.blame for failure in Failure.objects.all()]) == (state, (), blames)


def test_retiming_has_its_share_of_the_minutes_and_no_more(submit, ada, monkeypatch):
    retimed = []
    monkeypatch.setattr(simulated.Search, "retime", lambda search: retimed.append(search) or ())
    worker, run = join("node"), submit(trials=4, minutes=10)
    worker.work()
    assert len(retimed) == 1
    Run.objects.update(seconds_spent=600)
    services.add_trials(run, ada, 4, minutes=1)
    run.refresh_from_db()
    assert (run.search_seconds, run.seconds_budget) == (pytest.approx(654), 660)
    Run.objects.update(seconds_spent=660)
    worker.work()
    assert len(retimed) == 1 and Run.objects.get().state == "succeeded"
