"""Faults of the machine, made to strike a child process."""

import signal
from pathlib import Path

from compiler.child import Child

STRIKES = {"killed": (signal.raise_signal, signal.SIGKILL), "disk full": (Path("/dev/full").write_text, "x")}


def strike(monkeypatch, name, fault, times):
    """The first `times` calls of the function with this name meet the fault instead. Returns a list of the calls."""
    real, calls = Child.call, []

    def call(child, function, *args, deadlines):
        if name in [getattr(one, "__name__", "") for one in (function, *args[:1])]:
            calls.append(name)
            if len(calls) <= times:
                return real(child, *STRIKES[fault], deadlines=deadlines)
        return real(child, function, *args, deadlines=deadlines)

    monkeypatch.setattr(Child, "call", call)
    return calls
