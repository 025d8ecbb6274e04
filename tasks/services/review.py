"""Decisions that a team takes: who fixes a failure, which artifact is deployed, which node rests."""

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from tasks import history, jobs, queries
from tasks.models import Failure, Node, Promotion, Run, Workload
from tasks.services.errors import Refused


@transaction.atomic
def assign(failure: Failure, user: User, assignee: User | None) -> None:
    if assignee and not assignee.memberships.filter(project_id=failure.project_id).exists():
        raise Refused("A failure can only be assigned to someone in its project.")
    if failure.assignee == assignee:
        return
    failure.assignee = assignee
    failure.save(update_fields=["assignee"])
    history.record(user, f"assigned it to {assignee.username}" if assignee else "unassigned it", failure)
    if assignee != user:
        history.email_assigned(failure, user)


@transaction.atomic
def set_failure_state(failure: Failure, user: User, state: str) -> None:
    if state not in Failure.State.values:
        raise Refused(f"A failure is one of: {', '.join(Failure.State.values)}.")
    if failure.state != state:
        failure.state = state
        failure.save(update_fields=["state"])
        history.record(user, "reopened it" if state == Failure.State.OPEN else f"{state} it", failure)


def promote(run: Run, user: User) -> Promotion:
    """Serve this run's artifact at the stable URL of its workload and target."""
    with jobs.locked(run.pk) as run:
        if run.artifact is None:
            raise Refused("This run has no artifact to promote.")
        target = queries.target_slug(run)
        current = queries.current_promotion(run.workload, target)
        if current and current.artifact_id == run.artifact_id:
            return current
        history.record(user, f"promoted run {run.pk} for {target}", run)
        return run.workload.promotions.create(target=target, artifact=run.artifact, created_by=user)


@transaction.atomic
def rollback(workload: Workload, user: User, target: str, undoing: int | None = None) -> Promotion:
    """Serve the artifact that was promoted before the current one, and return its promotion.

    With `undoing`, only if that promotion is the current one, so that a repeated request does not go back twice.
    """
    standing = workload.promotions.select_for_update().filter(target=target, rolled_back=None).order_by("-pk")
    match list(standing[:2]):
        case [current, *_] if undoing not in (None, current.pk):
            raise Refused(f"Promotion {undoing} is not the current one for {target}; promotion {current.pk} is.")
        case [current, earlier]:
            current.rolled_back = timezone.now()
            current.save(update_fields=["rolled_back"])
            history.record(user, f"rolled {target} back to run {earlier.artifact.run_id}", workload)
            return earlier
    raise Refused("There is no earlier promotion to go back to.")


def drain(node: Node, draining: bool = True) -> None:
    """Its devices finish the job they have and take no more. They resume on their next heartbeat once it is undone."""
    node.draining = draining
    node.save(update_fields=["draining"])
