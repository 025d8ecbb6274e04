"""Failed trials: their cause, who can fix them, and how."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from compiler.child import Fault
from compiler.findings import UsageError
from compiler.report import Blame, FailureGroup, TrialStage
from compiler.tune.records import Trial

# Driver and loader errors that no schedule causes, with the repair.
NODE_FAULTS = (
    (r"INSUFFICIENT_DRIVER|UNSUPPORTED_PTX|SYSTEM_DRIVER_MISMATCH", "Update the GPU driver, then restart the worker."),
    (r"NO_DEVICE|DEVICE_NOT_FOUND|DEVICE_NOT_AVAILABLE|DEVICE_UNAVAILABLE", "Check that the driver lists the device."),
    (r"ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE", "The card reports a hardware fault; drain the node and check it."),
    (r"OUT_OF_MEMORY|ALLOCATION_FAILURE|MemoryError|SIGKILL", "Free memory on this machine and its device."),
    (r"No space left", "Free space in this machine's temporary folder."),
    (r"ModuleNotFoundError|ImportError", "Reinstall Tuneyard on this machine: a package is missing."),
)
HINTS: dict[Blame, str] = {
    "user": "The file's own schedule does this. Open its loop IR, or let Tuneyard schedule it.",
    "bug": "This is a fault in Tuneyard, and the search goes on without this schedule. Report it with the reproducer.",
    "node": "Repair this machine as the message says, then run again.",
}


class BrokenNode(UsageError):
    """This machine cannot build or launch anything. The text says what to repair."""


def cause(status: str, stage: str, summary: str) -> str:
    """A key that is equal for failures with one cause: the summary without its numbers, paths and names."""
    general = re.sub(r"'[^']*'|\"[^\"]*\"|(?<!\w)/[\w./-]+|\b0x[0-9a-f]+|[-+]?\b\d[\d.,e+-]*", "#", summary)
    return f"{stage}:{status}:{'' if status == 'wrong' else general}".rstrip(":")[:120]


def blame(family: str, stage: str, summary: str, environment: bool) -> tuple[Blame, str]:
    """Whose fault a failure is, and what to do about it."""
    for pattern, repair in NODE_FAULTS:
        if re.search(pattern, summary):
            return "node", repair
    who: Blame = "bug"
    if environment:
        who = "node"
    elif family == "manual" and stage in ("verify", "run", "compare", "time"):
        who = "user"
    return who, HINTS[who]


def failed(trial: Trial, fault: Fault) -> Trial:
    who, hint = blame(trial.schedule.family, fault.stage, fault.summary, fault.environment)
    return replace(
        trial,
        status=fault.status,
        stage=cast(TrialStage, fault.stage),
        summary=fault.summary[:300],
        error=fault.text,
        cause=cause(fault.status, fault.stage, fault.summary),
        blame=who,
        hint=hint,
    )


def grouped(trials: Sequence[Trial]) -> tuple[FailureGroup, ...]:
    """The commonest cause first."""
    faulty = [trial for trial in trials if not trial.ok]
    firsts = {trial.cause: trial for trial in reversed(faulty)}
    counted = [(firsts[key], count) for key, count in Counter(trial.cause for trial in faulty).most_common()]
    return tuple(FailureGroup(one.cause, count, one.stage, one.blame, one.summary, one.hint) for one, count in counted)
