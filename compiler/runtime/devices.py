"""This machine's devices. Drivers are asked in a child process: they do not survive a fork, and a broken one may
crash or hang."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from compiler.child import Child, Fault
from compiler.findings import UsageError
from compiler.records import Record
from compiler.runtime.host import probe_cpu
from compiler.targets import Target

KINDS = ("cpu", "cuda", "opencl")
CHILD_SECONDS = 120


@dataclass(frozen=True)
class Device(Record):
    id: str  # "cpu", "cuda:0", "opencl:0"
    index: int  # CUDA's ordinal, or the rank among the OpenCL devices of one name
    target: Target
    driver: str = ""
    uuid: str = ""  # equal for one piece of hardware in every process

    @property
    def is_cpu(self) -> bool:
        """Whether it runs on the host's cores, as the CPU and some OpenCL devices do."""
        return self.uuid == "cpu"


@dataclass(frozen=True)
class Probe:
    devices: list[Device]
    problems: dict[str, str]  # by kind: why it has no device, or why one is left out


def probe(kinds: Iterable[str] = KINDS) -> Probe:
    """Raises nothing for a missing or broken driver."""
    found, wanted = Probe([], {}), set(kinds)
    for kind in filter(wanted.__contains__, KINDS):
        try:
            if kind == "cpu":
                found.devices.append(Device("cpu", 0, probe_cpu(), uuid="cpu"))
                continue
            with Child() as child:
                devices, problems = child.call(_ask_driver, kind, deadlines={"probe": CHILD_SECONDS})
            found.devices.extend(devices)
            if problems:
                found.problems[kind] = " ".join(problems)
        except Fault as fault:
            found.problems[kind] = explained(fault, f"Asking the {kind} driver for its devices")
        except UsageError as error:
            found.problems[kind] = str(error)
    return found


def _ask_driver(kind: str) -> tuple[list[Device], list[str]]:
    return import_module(f"compiler.runtime.{kind}").probe_devices()


def explained(fault: Fault, doing: str) -> str:
    """What to repair, for a child that was `doing` something that cannot fail on a sound device."""
    if fault.status == "error":
        return fault.summary
    return f"{doing} failed: {fault.summary}. Check the device and its driver.\n{fault.text[-2000:]}"


def local_devices() -> list[Device]:
    return probe().devices


@cache
def find_device(kind: str) -> Device:
    """The first device of a kind. Raises UsageError with the reason that there is none."""
    found = probe([kind])
    if not found.devices:
        raise UsageError(found.problems.get(kind, f"This machine has no {kind} device."))
    return found.devices[0]
