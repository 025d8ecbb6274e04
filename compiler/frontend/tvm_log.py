"""Summarises an AutoTVM or Ansor tuning log: its workloads, their best times, and their failures by kind."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from compiler.findings import Code, Origin, Rejected, finding
from compiler.frontend import autotvm, source
from compiler.options import Options
from compiler.records import Record

MAX_BYTES = 100 << 20
MAX_LINES = 200_000
MAX_LINE_BYTES = 256 << 10
MAX_WORKLOADS = 1_000
SHOWN_BAD_LINES = 20

# By error number. A log holds no error's text, so each says what the number can stand for.
FAILURES = {
    1: ("instantiation", "The schedule could not be applied; in AutoTVM also a kernel over the GPU's limits."),
    2: ("host compile", "The build failed; in Ansor also a build process that crashed."),
    3: ("device compile", "The device's compiler failed; in Ansor also a module that could not be loaded."),
    4: ("device runtime", "The kernel failed to load, launch or run; in AutoTVM also a build process that crashed."),
    5: ("wrong answer", "The result differed from the reference."),
    6: ("build timeout", "The build took longer than the builder's timeout."),
    7: ("run timeout", "The run took too long; in AutoTVM also any other exception from the runner."),
    8: ("unknown", "TVM recorded no cause."),
}
_FAILED_COST = 1e9
_PICKLED = re.compile(rb"\x80[\x02-\x05]|[^\t\n{]{1,300}\t(?:gA[IMSW][A-Za-z0-9+/=]{8,}\t){2}")


@dataclass(frozen=True)
class Failures:
    kind: str
    count: int
    meaning: str


@dataclass(frozen=True)
class LoggedWorkload:
    tuner: str  # AutoTVM or Ansor
    name: str  # the task's or function's; for a task of an Ansor network, a hash
    arguments: str  # for people
    target: str
    line: int  # of its first record
    trials: int
    best_ms: float | None  # None: it has no valid schedule
    best_line: int | None
    failures: tuple[Failures, ...]  # the most frequent first
    definition: str | None  # text to upload, where the record names an operator and its shapes


@dataclass(frozen=True)
class BadLine:
    line: int
    reason: str
    text: str  # its start


@dataclass(frozen=True)
class Log(Record):
    workloads: tuple[LoggedWorkload, ...]  # those with no valid schedule first, then as they appear
    records: int
    bad_count: int
    bad_lines: tuple[BadLine, ...]  # the first few


@dataclass
class _Tally:
    line: int
    trials: int = 0
    best: tuple[float, int] | None = None
    errors: Counter[int] = field(default_factory=Counter)


def read(log: Path | bytes) -> Log:
    """Raises Rejected for a pickled log, one past the limits, or a file with no record at all."""
    size = len(log) if isinstance(log, bytes) else log.stat().st_size
    if size > MAX_BYTES:
        raise _too_large(f"the log has {size:,} bytes", MAX_BYTES)
    tallies: dict[tuple[str, str, str, str], _Tally] = {}
    bad, bad_count = [], 0
    with io.BytesIO(log) if isinstance(log, bytes) else log.open("rb") as file:
        for number, text in _lines(file):
            try:
                key, seconds, error = _record(text)
            except ValueError as problem:
                bad_count += 1
                bad += [BadLine(number, str(problem), _shown(text, 120))] if bad_count <= SHOWN_BAD_LINES else []
                continue
            tally = tallies.get(key) or tallies.setdefault(key, _Tally(number))
            if len(tallies) > MAX_WORKLOADS:
                raise _too_large("the log has too many workloads", MAX_WORKLOADS)
            tally.trials += 1
            if error:
                tally.errors[error] += 1
            elif tally.best is None or seconds < tally.best[0]:
                tally.best = (seconds, number)
    if not tallies:
        why = f": line {bad[0].line} is {bad[0].reason}" if bad else ""
        hint = "Upload the file that log_to_file or RecordToFile wrote, with one JSON record on each line."
        origin = Origin(bad[0].line if bad else 1)
        raise Rejected(finding(Code.SYNTAX, f"the file holds no AutoTVM or Ansor record{why}", hint, origin))
    workloads = sorted((_workload(*key, tally) for key, tally in tallies.items()), key=lambda w: w.best_ms is not None)
    return Log(tuple(workloads), sum(tally.trials for tally in tallies.values()), bad_count, tuple(bad))


def _too_large(what: str, limit: int) -> Rejected:
    return Rejected(finding(Code.LIMIT, f"{what}; the limit is {limit:,}", "Split the log, and open each part."))


def _lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Those that are neither blank nor comments. One that is too long is cut short, and so counts as bad."""
    start = file.read(4096)
    if _PICKLED.match(start):
        hint = "Loading a pickle can run code, so it is never done. Save the records again with protocol='json'."
        raise Rejected(finding(Code.UNSUPPORTED, "the log is pickled", hint, Origin(1)))
    file.seek(0)
    # A crash leaves binary stretches in a log. They are bad lines, and the records around them still count.
    with io.TextIOWrapper(file, source.encoding(start) or "utf-8", errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_LINE_BYTES)
            if number > MAX_LINES:
                raise _too_large("the log has too many lines", MAX_LINES)
            if (line := line.strip(" \t\n\ufeff\x1a")) and not line.startswith("#"):
                yield number, line


def _record(text: str) -> tuple[tuple[str, str, str, str], float, int]:
    """Its (tuner, name, arguments as JSON, target), its mean time and its error number. Raises ValueError."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("cut off or damaged" if text.startswith("{") else "not JSON") from None
    match record:
        case {"i": [[str(key), str(target), *_], *_], "r": result}:
            tuner, (name, *args) = "Ansor", _workload_key(key)
        case {"input": [str(target), str(name), list(args), *_], "result": result}:
            tuner = "AutoTVM"
        case {"i": [str(target), str(name), list(args), *_], "r": result}:
            tuner = "AutoTVM"
        case _:
            raise ValueError("not an AutoTVM or Ansor record")
    try:
        arguments = json.dumps(args)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    match result:
        case [list(costs), int(error), *_] if error:
            return (tuner, name, arguments, target), math.inf, error if error in FAILURES else 8
        case [[*costs], 0, *_] if costs and all(type(c) in (int, float) and 0 <= c < 1e300 for c in costs):
            mean = sum(costs) / len(costs)
            return (tuner, name, arguments, target), mean, 8 if mean >= _FAILED_COST else 0
    raise ValueError("a record without a valid result")


def _workload_key(text: str) -> list[Any]:
    try:
        key = json.loads(text)
    except (ValueError, RecursionError):
        return [text]
    return key if isinstance(key, list) and key and isinstance(key[0], str) else [text]


def _workload(tuner: str, name: str, arguments: str, target: str, tally: _Tally) -> LoggedWorkload:
    pasted = f"[{json.dumps(name)}, {arguments[1:]}"
    usable = tuner == "AutoTVM" and autotvm.recognises(pasted) and autotvm.read(pasted, Options()).ready
    plain = re.sub(r'\["TENSOR", (\[[0-9, ]*\]), "(\w+)"\]', r"\2\1", arguments[1:-1][:2000])
    return LoggedWorkload(
        tuner,
        _shown(name, 200),
        _shown(plain.replace("null", "None"), 600),
        _shown(target, 300),
        tally.line,
        tally.trials,
        tally.best and tally.best[0] * 1e3,
        tally.best and tally.best[1],
        tuple(Failures(FAILURES[error][0], count, FAILURES[error][1]) for error, count in tally.errors.most_common()),
        pasted if usable else None,
    )


def _shown(text: str, most: int) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:most]) + "…" * (len(text) > most)
