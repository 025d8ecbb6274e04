"""Where a comment belongs. `Comment.anchor` is empty, `finding:DIGEST`, or `ir:SCHEDULE:TRIAL:LINE`."""

import hashlib
from collections.abc import Iterable

from django.db.models import QuerySet
from django.urls import reverse

from compiler.findings import Finding
from compiler.schedule import Schedule
from tasks.models import Comment, Task

MOST_SHOWN = 200


def finding_anchor(finding: Finding) -> str:
    """Leaves out the line, so that comments follow a finding into later versions of the workload."""
    return "finding:" + hashlib.sha256(f"{finding.code} {finding.message}".encode()).hexdigest()[:16]


def line_anchor(schedule: Schedule, trial: int | None, line: int) -> str:
    return f"ir:{schedule.id}:{trial or ''}:{line}"


def line_address(task_id: int, trial: int | None, line: int) -> str:
    return f"{reverse('explorer', args=[task_id])}{f'?trial={trial}' if trial else ''}#ir-{line}"


def latest(comments: QuerySet[Comment]) -> list[Comment]:
    """Oldest first."""
    return list(comments.select_related("author").order_by("-pk")[:MOST_SHOWN])[::-1]


def on_lines(task: Task, schedule: Schedule) -> dict[int, list[Comment]]:
    placed: dict[int, list[Comment]] = {}
    for comment in latest(task.comments.filter(anchor__startswith=f"ir:{schedule.id}:")):
        placed.setdefault(int(comment.anchor.rpartition(":")[2]), []).append(comment)
    return placed


def on_findings(findings: Iterable[Finding], workload_id: int) -> dict[str, list[Comment]]:
    """By anchor."""
    placed: dict[str, list[Comment]] = {finding_anchor(finding): [] for finding in findings}
    for comment in latest(Comment.objects.filter(workload_id=workload_id, anchor__in=placed)):
        placed[comment.anchor].append(comment)
    return placed


def place(comment: Comment) -> tuple[str, str] | None:
    """The address and name of what a comment is about, if that still exists."""
    match comment.anchor.split(":"):
        case ["ir", _, trial, line] if comment.task_id:
            return line_address(comment.task_id, int(trial or 0), int(line)), f"line {line} of the loop IR"
        case ["finding", _] if comment.run_id:
            return reverse("run", args=[comment.run_id]) + "#findings", "a finding"
    if comment.failure_id:
        return reverse("failure", args=[comment.failure_id]), "a failure"
    return (reverse("run-activity", args=[comment.run_id]), f"run {comment.run_id}") if comment.run_id else None
