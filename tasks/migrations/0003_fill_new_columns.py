"""Gives the rows of the first release what its code did not store. Works on plain JSON, never on the compiler's records."""

import re
import shlex
from typing import Any

from django.db import migrations
from django.db.models import F

PROPOSED_CUT = re.compile(
    r"""with (--(?:in|out)puts) ((?:[\w@%+=:,./-]|'[^']*'|"'")+)"""
)  # one word, quoted for a shell


def _with_fix(finding: dict[str, Any]) -> dict[str, Any]:
    """The cut was only spelt out in the hint."""
    if not (cut := PROPOSED_CUT.search(finding.get("hint") or "")):
        return finding
    options = {cut[1].removeprefix("--"): shlex.split(cut[2])[0]}
    label = "End the model before it" if "outputs" in options else "Start the model after it"
    return finding | {"fix": {"label": label, "options": options, "action": "rerun"}}


def _automatic(report: dict[str, Any]) -> dict[str, Any] | None:
    notes = " ".join(found["message"] for found in report.get("findings", ()) if found["code"] == "own-schedule")
    trials = re.search(r"after (\d+) trials", notes)
    return {"time_ms": report["automatic_ms"], "trials": int(trials[1])} if trials else None


def fill(apps: Any, schema_editor: Any) -> None:
    Run, Task, Job, Failure, Remembered = (
        apps.get_model("tasks", name) for name in ("Run", "Task", "Job", "Failure", "Remembered")
    )
    Run.objects.update(search_seconds=F("seconds_budget"))
    for pk in list(Run.objects.values_list("pk", flat=True)):
        run = Run.objects.get(pk=pk)
        run.reading = run.reading or None
        run.findings = [_with_fix(finding) for finding in run.findings]
        run.automatic = _automatic(run.report or {})
        run.save(update_fields=["reading", "findings", "automatic"])
        if run.phase == "done" and run.tasks.exists():
            Job.objects.create(run=run, step="keep", payload={})
    for failure in Failure.objects.filter(finding__isnull=False).only("finding"):
        Failure.objects.filter(pk=failure.pk).update(finding=_with_fix(failure.finding))
    signatures = {key: info["signature"] for key, info in Task.objects.values_list("kernel_hash", "info").iterator()}
    for pk, key in list(Remembered.objects.values_list("pk", "kernel_hash")):
        Remembered.objects.filter(pk=pk).update(signature=signatures.get(key, ""))


class Migration(migrations.Migration):
    dependencies = [("tasks", "0002_typed_records_and_kept_code")]

    operations = [migrations.RunPython(fill)]
