import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from compiler.child import Child, Fault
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
