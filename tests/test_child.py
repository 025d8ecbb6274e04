import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from compiler.child import Caps, Child, Fault
from tests.support import ROOT

DEADLINES = {"run": 30}


def test_a_child_is_reused_until_it_faults():
    with Child() as child:
        first = child.call(os.getpid, deadlines=DEADLINES)
        assert child.call(os.getpid, deadlines=DEADLINES) == first
        with pytest.raises(Fault, match="ValueError: invalid literal") as raised:
            child.call(int, "x", deadlines=DEADLINES)
        assert "Traceback" in raised.value.text and not raised.value.environment
        last = child.call(os.getpid, deadlines=DEADLINES)
    assert last != first
    assert not Path(f"/proc/{first}").exists() and not Path(f"/proc/{last}").exists()


def test_a_busy_child_ends_when_its_parent_is_killed():
    program = (
        "import os, time; from compiler.child import Child; child = Child(); limit = {'run': 60};"
        "print(child.call(os.getpid, deadlines=limit), flush=True); child.call(time.sleep, 60, deadlines=limit)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        parent.kill()
    for _ in range(400):
        try:
            if "zombie" in status.read_text():
                return
        except OSError:
            return
        time.sleep(0.05)
    pytest.fail("the child outlived its parent")


def test_large_arrays_come_back_mapped_and_whole():
    with Child() as child:
        small, large = (child.call(np.arange, size, deadlines=DEADLINES) for size in (5, 100_001))
    assert small.tolist() == [0, 1, 2, 3, 4] and np.array_equal(large, np.arange(100_001))
    assert large.ctypes.data % 64 == 0 and not large.flags.owndata


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4])
def test_so_do_arrays_of_the_types_that_numpy_lacks(dtype):
    with Child() as child:
        large = child.call(np.full, (400, 300), -3, dtype, deadlines=DEADLINES)
    assert large.dtype == dtype and (large.astype(int) == -3).all() and large.shape == (400, 300)
    assert large.ctypes.data % 64 == 0 and not large.flags.owndata


def test_a_kept_object_lasts_until_the_child_ends():
    with Child() as child:
        child.keep("numbers", list, (3, 1), deadlines=DEADLINES)
        child.ask(list.append, 2, deadlines=DEADLINES)
        assert (child.kept, child.ask(sorted, deadlines=DEADLINES)) == ("numbers", [1, 2, 3])
        child.close()
        with pytest.raises(Fault) as raised:
            child.ask(sorted, deadlines=DEADLINES)
    assert raised.value.transient and child.kept is None


@pytest.mark.parametrize(
    ("call", "over_cap", "transient"),
    [
        ((bytearray, 2**31), "memory", False),
        ((sum, range(10**12)), "seconds", False),
        ((signal.raise_signal, signal.SIGKILL), None, True),
        ((Path("/dev/full").write_text, "x"), None, True),
        ((signal.raise_signal, signal.SIGSEGV), None, False),
    ],
)
def test_a_cap_is_told_from_a_fault_of_the_machine_and_from_a_bug(call, over_cap, transient):
    with Child(Caps(seconds=1, memory_bytes=2**30)) as child, pytest.raises(Fault) as raised:
        child.call(*call, deadlines=DEADLINES)
    assert (raised.value.over_cap, raised.value.transient) == (over_cap, transient)
