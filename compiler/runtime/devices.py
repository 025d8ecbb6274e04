"""This machine's devices. Drivers are asked in a child process: they do not survive a fork, and a broken one may
crash or hang."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from compiler.findings import UsageError
from compiler.targets import Target

KINDS = ("cpu", "cuda", "opencl")
CHILD_SECONDS = 120


@dataclass(frozen=True)
class Device:
    id: str  # "cpu", "cuda:0", "opencl:0"
    index: int  # CUDA's ordinal, or the rank among the OpenCL devices of one name
    target: Target
    driver: str = ""
    uuid: str = ""  # equal for one piece of hardware in every process

    @property
    def is_cpu(self) -> bool:
        """Whether it runs on the host's cores, as the CPU and some OpenCL devices do."""
        return self.uuid == "cpu"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "target": self.target.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Device":
        return cls(data["id"], data["index"], Target.from_json(data["target"]), data["driver"], data["uuid"])


@dataclass(frozen=True)
class Probe:
    devices: list[Device]
    problems: dict[str, str]  # by kind: why it has no device, or why one is left out


def probe(kinds: Iterable[str] = KINDS) -> Probe:
    """Raises nothing for a missing or broken driver."""
    from compiler.runtime.host import probe_cpu

    found, wanted = Probe([], {}), set(kinds)
    for kind in filter(wanted.__contains__, KINDS):
        try:
            if kind == "cpu":
                found.devices.append(Device("cpu", 0, probe_cpu(), uuid="cpu"))
                continue
            answer = _ask_child("probe", kind, f"Asking the {kind} driver for its devices")
            found.devices.extend(map(Device.from_json, answer["devices"]))
            found.problems.update(answer["problems"])
        except UsageError as error:
            found.problems[kind] = str(error)
    return found


def local_devices() -> list[Device]:
    return probe().devices


@cache
def find_device(kind: str) -> Device:
    """The first device of a kind. Raises UsageError with the reason that there is none."""
    found = probe([kind])
    if not found.devices:
        raise UsageError(found.problems.get(kind, f"This machine has no {kind} device."))
    return found.devices[0]


def self_test(device: Device) -> str | None:
    """Builds and runs a small kernel. Returns what to repair, or None if its answer is right."""
    try:
        _ask_child("test", device.to_json(), f"Running a test kernel on {device.target.name}")
    except UsageError as error:
        return str(error)
    return None


def _ask_child(request: str, argument: Any, doing: str) -> Any:
    root = str(Path(__file__).resolve().parents[2])
    program = f"import sys; sys.path.insert(0, {root!r}); from compiler.runtime.child import serve; serve()"
    command = [sys.executable, "-P", "-c", program, request, json.dumps(argument)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=CHILD_SECONDS)
    except subprocess.TimeoutExpired:
        raise UsageError(f"{doing} took over {CHILD_SECONDS} s. Check the device and its driver.") from None
    if not done.stdout:
        ending = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit status {done.returncode}"
        detail = done.stderr.decode(errors="replace").strip()[-2000:]
        raise UsageError(f"{doing} crashed ({ending}). Check the device and its driver.\n{detail}".strip())
    answer = json.loads(done.stdout)
    if "error" in answer:
        raise UsageError(answer["error"])
    return answer["result"]
