"""The history of who did what, and the emails that follow from it."""

import logging

from django.conf import settings
from django.contrib.auth.models import User
from django.core.mail import send_mail
from django.db import transaction

from tasks.models import Event, Failure, Run, Workload
from tasks.storable import one_line, storable

log = logging.getLogger(__name__)


def record(actor: User | None, text: str, about: Run | Failure | Workload) -> None:
    event = Event(project_id=about.project_id, actor=actor, text=one_line(text, 500))
    match about:
        case Run():
            event.run, event.workload_id = about, about.workload_id
        case Failure():
            event.failure, event.workload_id = about, about.workload_id
        case Workload():
            event.workload = about
    event.save()


def email_run_ended(run: Run) -> None:
    lines = [f"Run {run.pk} of {run.workload.name} for {run.target_text} {run.state}."]
    if run.state == Run.State.SUCCEEDED and run.latency_ms is not None:
        lines.append(f"It takes {run.latency_ms:.4g} ms, after {run.trial_count} trials.")
    lines += [storable(finding.message) for finding in run.findings if finding.severity == "error"][:5]
    lines += [run.error, f"{settings.SITE_URL}/runs/{run.pk}"]
    _email(run.created_by, run.project_id, f"Run {run.pk} {run.state}: {run.workload.name}", lines)


def email_assigned(failure: Failure, actor: User) -> None:
    lines = [
        f"{actor.username} assigned a failure in {failure.project.name} to you.",
        failure.title,
        failure.hint,
        f"{settings.SITE_URL}/failures/{failure.pk}",
    ]
    _email(failure.assignee, failure.project_id, f"Assigned to you: {failure.title}", lines)


def _email(user: User | None, project_id: int, subject: str, paragraphs: list[str]) -> None:
    """Sent once the change is committed, and only to someone who is still in the project."""
    if user is None or not user.email or not user.memberships.filter(project_id=project_id).exists():
        return

    def send() -> None:
        try:
            send_mail(f"[Tuneyard] {one_line(subject, 150)}", "\n\n".join(filter(None, paragraphs)), None, [user.email])
        except (OSError, ValueError) as error:
            log.warning("Could not email %s: %s", user.username, error)

    transaction.on_commit(send)
