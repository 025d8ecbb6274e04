import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from compiler.findings import UsageError
from compiler.tune import locks
from compiler.tune.child import Child, Fault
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
        "import os, time; from compiler.tune.child import Child; child = Child(); limit = {'run': 60};"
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


def test_builds_share_the_cores_but_wait_for_a_timer(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_LOCKS", str(tmp_path))

    def entering(lock):
        entered = threading.Event()

        def enter():
            with lock:
                entered.set()

        threading.Thread(target=enter, daemon=True).start()
        return entered

    with locks.computing():
        assert entering(locks.computing()).wait(10) and entering(locks.timing("gpu")).wait(10)
        timer = entering(locks.timing(None))
        assert not timer.wait(0.1)
    assert timer.wait(10)
    with locks.timing(None), locks.timing("gpu"):
        waiting = [entering(locks.computing()), entering(locks.timing("gpu"))]
        assert not any(event.wait(0.1) for event in waiting)
    assert all(event.wait(10) for event in waiting)


def test_a_lock_that_cannot_be_made_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNEYARD_LOCKS", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="TUNEYARD_LOCKS"), locks.computing():
        pass
