"""Describes the CPU that this process may use: features, caches, and cores and memory within its limits."""

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

from compiler.link.assembler import llvm_binding
from compiler.link.toolchain import native_triple
from compiler.targets import Target
from compiler.targets.cpus import ARM, cpu_target
from compiler.targets.target import AMX

# Linux's names for the Arm features that we use. LLVM's own probe leaves most of them out.
_ARM_FLAGS = {"asimd": "neon", "asimdhp": "fullfp16", "asimddp": "dotprod", "i8mm": "i8mm"}


def probe_cpu(root: Path = Path("/"), triple: str | None = None) -> Target:
    """`root` holds /proc and /sys."""
    llvm, triple = llvm_binding(), triple or native_triple()
    arch, about = llvm.get_host_cpu_name(), _read(root / "proc/cpuinfo")
    if triple == ARM:
        # The cores of one chip can differ, and a thread may land on any of them.
        cores = [set(line.split()) for line in re.findall(r"^Features\s*:(.*)", about, re.MULTILINE)]
        features = [name for flag, name in _ARM_FLAGS.items() if cores and all(flag in core for core in cores)]
    else:
        features = [name for name, present in llvm.get_host_cpu_features().items() if present]
        if AMX & {*features} and not _may_use_tiles():
            features = [name for name in features if name not in AMX]
        arch = "x86-64" if arch == "generic" else arch
    model = re.search(r"^model name\s*:\s*(\S.*)", about, re.MULTILINE)
    name = " ".join(model[1].split()) if model and model[1] != "unknown" else f"{triple.split('-')[0]} {arch}"
    allowed = sorted(os.sched_getaffinity(0))
    processors = root / "sys/devices/system/cpu"
    # Two threads of one core share its arithmetic units, so they count once.
    physical = len({_read(processors / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    quotas, memory = _limits(root)
    memory.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    caches = _caches(processors / f"cpu{allowed[0]}/cache")
    return cpu_target(name, triple, arch, features, max(1, min([physical, *quotas])), caches, min(memory))


def _may_use_tiles() -> bool:
    """Linux lends AMX's registers only to a process that asks, from 5.16 on, and a sandbox may refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _caches(folder: Path) -> tuple[int, int, int] | None:
    sizes = {}
    for cache in folder.glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)([KM])", _read(cache / "size"))
        if size and _read(cache / "type") != "Instruction":
            sizes[_read(cache / "level")] = int(size[1]) << (10 if size[2] == "K" else 20)
    return (sizes["1"], sizes["2"], sizes.get("3", 0)) if {"1", "2"} <= sizes.keys() else None


def _groups(root: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version's layout."""
    for line in (_read(root / "proc/self/cgroup") or "0::/").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / level


def _limits(root: Path) -> tuple[list[int], list[int]]:
    """Every quota of cores, and every limit on bytes of memory. A quota rounds down: a throttled thread stalls all."""
    quotas, memory = [], []
    for group in _groups(root):
        shares = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", shares):
            quotas.append(int(quota[1]) // int(quota[2]))
        if (limit := _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).isdigit():
            memory.append(int(limit))
    return quotas, memory
