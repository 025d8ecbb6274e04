"""Reads an upload in a child with caps on its time and memory, so that no upload can hang or exhaust the caller."""

import glob
import zipfile
from pathlib import Path

from compiler.child import Caps, Child, Fault
from compiler.findings import Code, Finding, NodeFault, Origin, UsageError, finding
from compiler.frontend import upload
from compiler.frontend.reading import Reading
from compiler.options import Options

SCRIPT_SECONDS, SCRIPT_BYTES = 30, 1 << 30
MODEL_SECONDS, MODEL_BYTES = 600, 4 << 30  # and five times the model's size
PATIENCE = 4  # times the cap on processor time, on the clock


def read(path: Path, options: Options) -> Reading:
    """Raises nothing for a bad upload, UsageError if the file cannot be opened, and NodeFault."""
    path = Path(path).absolute()
    try:
        textual = upload.is_text(path)
        caps = Caps(SCRIPT_SECONDS, SCRIPT_BYTES) if textual else Caps(MODEL_SECONDS, MODEL_BYTES + 5 * _size(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be opened: {error.strerror}") from None
    try:
        with Child(caps) as child:
            return child.call(upload.read, path, options, deadlines={"read": PATIENCE * caps.seconds})
    except Fault as fault:
        if fault.transient or fault.status == "timeout":
            repair = "Free some memory on this machine, and some space in its temporary folder."
            raise NodeFault(f"Reading the file failed on this machine: {fault.summary}. {repair}") from None
        return Reading("unknown", findings=(_explained(fault, caps, Origin(1 if textual else None)),))


def _explained(fault: Fault, caps: Caps, origin: Origin) -> Finding:
    if fault.over_cap:
        spent = {"seconds": f"{caps.seconds} seconds", "memory": f"{caps.memory_bytes / 2**30:.1f} GB of memory"}
        hint = "Look for a huge size in it, or upload a smaller part."
        return finding(Code.LIMIT, f"reading the file takes more than {spent[fault.over_cap]}", hint, origin)
    hint = "If the file is intact, this is a fault in Tuneyard: please report it with the file."
    return finding(Code.INTERNAL, f"the reader stopped: {fault.summary[:300]}", hint, origin)


def _size(path: Path) -> int:
    """With the external weights that may lie beside it, or inside it."""
    if path.is_file() and zipfile.is_zipfile(path):
        return 4 * path.stat().st_size
    files = path.rglob("*") if path.is_dir() else path.parent.glob(f"{glob.escape(path.stem)}*")
    return sum(file.stat().st_size for file in files if file.is_file())
