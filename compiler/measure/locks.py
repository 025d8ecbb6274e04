"""Locks shared by every Tuneyard process on a host: one timer for each device, and no build on cores being timed.

They are `flock`s, so the kernel frees them when a holder dies. Containers of one host share them by mounting one
folder and naming it in $TUNEYARD_LOCKS.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from compiler.findings import UsageError

FOLDER = "/tmp"  # not TMPDIR, which differs between users and services


def cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _open(path: Path) -> int:
    try:
        # In a sticky folder, O_CREAT is refused on another user's file even if it exists.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)
        os.fchmod(handle, 0o644)  # whatever the umask, other users must be able to open it
        return handle


@contextmanager
def _held(name: str, mode: int) -> Iterator[None]:
    folder = Path(os.environ.get("TUNEYARD_LOCKS") or FOLDER)
    try:
        handle = _open(folder / f"tuneyard-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")
    except OSError as error:
        fix = "Set TUNEYARD_LOCKS to a folder that can be written."
        raise UsageError(f"The device's lock cannot be made in {folder}: {error.strerror}. {fix}") from None
    try:
        fcntl.flock(handle, mode)
        yield
    finally:
        os.close(handle)


@contextmanager
def _cores_held(mode: int) -> Iterator[None]:
    ours = cores()
    with ExitStack() as stack:
        # Everyone queues at the gate, or overlapping builds could keep a timer waiting for ever.
        with _held(f"gate {ours[0]}", fcntl.LOCK_EX):
            for core in ours:
                stack.enter_context(_held(f"core {core}", mode))
        yield


def computing() -> AbstractContextManager[None]:
    """Held while building or training. Any number of holders, but none while these cores are timed."""
    return _cores_held(fcntl.LOCK_SH)


def timing(device: str | None) -> AbstractContextManager[None]:
    """Held while measuring on the named accelerator, or with None on this process's cores."""
    return _cores_held(fcntl.LOCK_EX) if device is None else _held(f"device {device}", fcntl.LOCK_EX)
