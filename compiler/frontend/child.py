"""Reads an upload in a process of its own, so that no upload can hang or exhaust the caller.

The child writes its result to a temporary file with the arrays apart from the pickle, and the caller maps that file:
weights are written once and never copied.
"""

import glob
import mmap
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import IO

from compiler.findings import Code, Origin, UsageError, finding
from compiler.frontend import upload
from compiler.frontend.reading import Reading
from compiler.options import Options

SCRIPT_SECONDS, SCRIPT_BYTES = 30, 1 << 30
MODEL_SECONDS, MODEL_BYTES = 600, 4 << 30  # and five times the model's size
_OUT_OF_MEMORY = 3
_TRAILER = struct.Struct("<Q")


def read(path: Path, options: Options) -> Reading:
    """Raises nothing for a bad upload, and UsageError if the file cannot be opened."""
    path = Path(path).absolute()
    try:
        textual = upload.is_text(path)
        seconds, memory = (SCRIPT_SECONDS, SCRIPT_BYTES) if textual else (MODEL_SECONDS, MODEL_BYTES + 5 * _size(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be opened: {error.strerror}") from None
    root = str(Path(__file__).resolve().parents[2])
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import sys; sys.path.insert(0, {root!r}); import {__name__} as c; c.main()",
    ]
    with tempfile.TemporaryFile() as result:
        try:
            done = subprocess.run(
                command,
                input=pickle.dumps((path, options, result.fileno(), seconds, memory)),
                capture_output=True,
                pass_fds=[result.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                timeout=4 * seconds,  # the limit itself is on processor time, so a busy machine does not trip it
            )
        except subprocess.TimeoutExpired:
            done = subprocess.CompletedProcess(command, -signal.SIGXCPU, b"", b"")
        if done.returncode == 0:
            return _load(result)
    origin = Origin(1 if textual else None)
    if done.returncode in (-signal.SIGXCPU, -signal.SIGKILL, _OUT_OF_MEMORY):
        spent = f"{seconds} seconds" if done.returncode == -signal.SIGXCPU else f"{memory / 2**30:.1f} GB of memory"
        hint = "Look for a huge size in it, or upload a smaller part."
        return Reading(
            "unknown", findings=(finding(Code.LIMIT, f"reading the file takes more than {spent}", hint, origin),)
        )
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
    hint = "If the file is intact, this is a fault in Tuneyard: please report it with the file."
    return Reading("unknown", findings=(finding(Code.UNSUPPORTED, f"the reader stopped: {last}", hint, origin),))


def _size(path: Path) -> int:
    """With the external weights that may lie beside it, or inside it."""
    if path.is_file() and zipfile.is_zipfile(path):
        return 4 * path.stat().st_size
    files = path.rglob("*") if path.is_dir() else path.parent.glob(f"{glob.escape(path.stem)}*")
    return sum(file.stat().st_size for file in files if file.is_file())


def _dump(reading: Reading, file: IO[bytes]) -> None:
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(reading, protocol=5, buffer_callback=buffers.append)
    spans = []
    for buffer in buffers:
        file.write(bytes(-file.tell() % 64))
        spans.append((file.tell(), file.write(buffer.raw())))
    start = file.tell()
    pickle.dump((spans, body), file)
    file.write(_TRAILER.pack(start))


def _load(file: IO[bytes]) -> Reading:
    view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    spans, body = pickle.loads(view[_TRAILER.unpack(view[-_TRAILER.size :])[0] :])
    return pickle.loads(body, buffers=[view[start : start + size] for start, size in spans])


def _cap(kind: int, limit: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard))


def main() -> None:
    path, options, descriptor, seconds, memory = pickle.load(sys.stdin.buffer)
    _cap(resource.RLIMIT_CORE, 0)
    _cap(resource.RLIMIT_CPU, seconds)
    _cap(resource.RLIMIT_DATA, memory)
    try:
        reading = upload.read(path, options)
        sys.setrecursionlimit(10_000)
        with open(descriptor, "wb") as file:
            _dump(reading, file)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    os._exit(0)  # freeing a large model first would only take time
