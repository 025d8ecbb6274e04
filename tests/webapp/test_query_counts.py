"""No page asks the database more often as the data grows."""

from copy import copy

from django.db import connection
from django.test.utils import CaptureQueriesContext

from tasks import services
from tasks.models import Comment, Event, Job, Occurrence
from tests import work


def another(row, **changes):
    twin = copy(row)
    twin.pk, twin._state.adding = None, True
    for name, value in changes.items():
        setattr(twin, name, value)
    twin.save()
    return twin


def grow(world, numbers):
    """More of everything, each with related rows of its own, so that a query for each row would show."""
    run, task, failure = world.tuned, world.task, world.wrong_answers
    for n in numbers:
        user, project = work.member(f"user{n}")
        project.memberships.create(user=world.ada, role="member")
        world.project.memberships.create(user=user, role="member")
        workload = another(world.workload, name=f"workload{n}", project=project)
        elsewhere = another(run, workload=workload, project=project, created_by=user)
        sibling = another(run, created_by=user, version=another(run.version, number=100 + n))
        artifact = another(run.artifact, run=sibling)
        world.workload.promotions.create(target=f"target{n}", artifact=artifact, created_by=user)
        twin = another(task, index=n + 1, name=f"task{n}")
        another(world.model.tasks.first(), index=100 + n, name=f"task{n}")
        cause = another(failure, signature=str(n), assignee=user, workload=workload)
        for group, in_run, in_task in ((cause, run, task), (cause, run, twin), (failure, sibling, twin)):
            Occurrence.objects.create(failure=group, run=in_run, task=in_task, count=1)
        another(task.trials.filter(ms=None).first(), number=100 + n)
        about = {"project": world.project, "workload": world.workload, "run": run, "failure": failure}
        Comment.objects.create(author=user, text="A note", task=task, **about)
        Event.objects.create(actor=user, text="did something", **about)
        device = another(world.node.devices.get(), node=another(world.node, name=f"node{n}"))
        Job.objects.create(run=elsewhere, step="tune", device=device, lease="held")


def test_query_counts_do_not_grow(world, ada):
    services.promote(world.tuned, world.ada)
    run, task = f"/runs/{world.tuned.pk}", f"/tasks/{world.task.pk}"
    pages = ["/", "/runs/new", "/inbox", "/workloads", "/nodes", "/projects", "/projects/ada", "/account"]
    pages += [run + tab for tab in ("", "/source", "/failures", "/build", "/activity")]
    pages += [f"/runs/{world.model.pk}{tab}" for tab in ("", "/model", "/model?node=dense1&order=error&q=h")]
    pages += [task + tab for tab in ("", "/failures", "/code?trial=1", "/trials/1")]
    pages += [f"/workloads/{world.workload.pk}", f"/failures/{world.wrong_answers.pk}", f"/api/v1{run}"]
    pages += [f"/runs/compare?run={world.failed.pk}&run={world.tuned.pk}"]
    pages += [f"/api/v1/{route}" for route in ("runs", "workloads", "nodes", "failures")]
    pages += [f"/api/v1/workloads/{world.workload.pk}", f"/api/v1/failures/{world.wrong_answers.pk}"]

    def counts():
        found = {}
        for page in pages:
            with CaptureQueriesContext(connection) as queries:
                assert ada.get(page).status_code == 200, page
            found[page] = len(queries)
        return found

    ada.get(f"/api/v1{run}")  # A token's first use is written down.
    grow(world, range(1))
    few = counts()
    grow(world, range(1, 12))
    assert counts() == few
    assert max(few.values()) <= 20
