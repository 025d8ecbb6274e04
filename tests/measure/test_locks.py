import threading

import pytest

from compiler.findings import UsageError
from compiler.measure import locks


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
