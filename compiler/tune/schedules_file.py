"""schedules.json and a trial's reproducer: their records, and reading them back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from compiler import __version__, records
from compiler.findings import Code, Rejected, finding
from compiler.records import Record
from compiler.report import TrialStage
from compiler.schedule import Schedule
from compiler.targets import Target
from compiler.tune.progress import Progress
from compiler.tune.records import Status

FORMAT = "tuneyard-schedules"
VERSION = 1
MAX_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Entry(Record):
    """A kernel's schedule, with what finds the kernel again. Remembered schedules are entries too."""

    name: str = ""
    signature: str = ""
    schedule: Schedule
    time_ms: float | None = None
    pinned: bool = False
    excluded: tuple[str, ...] = ()
    compiler: str = ""  # as in TaskInfo

    @classmethod
    def of(cls, task: Progress) -> "Entry":
        return cls(
            name=task.info.name,
            signature=task.info.signature,
            schedule=replace(task.schedule, workload=task.info.key),  # its trial may be of another compiler
            time_ms=task.best_ms,
            pinned=task.state.pinned is not None,
            excluded=task.state.excluded,
            compiler=task.info.compiler,
        )


@dataclass(frozen=True, kw_only=True)
class SchedulesFile(Record):
    format: str = FORMAT
    version: int = VERSION
    tuneyard: str = __version__
    target: Target
    tasks: tuple[Entry, ...]

    @classmethod
    def of(cls, progress: Sequence[Progress], target: Target) -> "SchedulesFile":
        """From stored rows alone, so a cancelled run has one too."""
        return cls(target=target, tasks=tuple(map(Entry.of, progress)))


@dataclass(frozen=True)
class TrialOutcome(Record):
    status: Status
    stage: TrialStage
    time_ms: float | None = None
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class Reproducer(SchedulesFile):
    """A schedules file of one trial, with what `tuneyard replay REPRODUCER UPLOAD` needs besides."""

    options: dict[str, str]  # as `options.parse` reads them
    trial: TrialOutcome


def load(path: Path) -> SchedulesFile:
    """A Reproducer if it is one. Raises Rejected for anything but a schedules file that this version can read."""
    hint = "Give the schedules.json of an artifact or of a run."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Rejected(finding(Code.LIMIT, f"The schedules file is larger than {MAX_BYTES >> 20} MiB.", hint))
        document = json.loads(content, parse_constant=str)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it does not say "format": "{FORMAT}"')
        if (version := document.get("version")) != VERSION:
            hint = "Upgrade Tuneyard, or leave the file out and tune again."
            raise ValueError(f"its version is {str(version)[:20]}, and Tuneyard {__version__} reads version {VERSION}")
        return (Reproducer if {"options", "trial"} <= document.keys() else SchedulesFile).from_json(document)
    except (OSError, ValueError, RecursionError) as error:
        message = f"The schedules file cannot be read: {records.explained(error)}."
        raise Rejected(finding(Code.SCHEDULE_MISMATCH, message, hint)) from None
