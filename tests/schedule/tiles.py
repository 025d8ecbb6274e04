"""A target with AMX on any x86 machine: the CPU's own tiles if it has them, and else an emulation."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler import runtime
from compiler.targets.target import AMX


@contextmanager
def tile_target(threads=2):
    """Its programs run on the probed device, whose own features are all that the runtime then checks."""
    host = replace(runtime.find_device("cpu").target, threads=threads)
    if AMX.issubset(host.features):
        yield host
        return
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("tile_emulator.c"), f"{folder}/tiles.so"
        flags = ["-O3", "-fno-strict-aliasing", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        emulator = ctypes.CDLL(library)
    emulator.start()
    try:
        yield replace(host, features=tuple(sorted({*host.features, *AMX})))
    finally:
        emulator.stop()
