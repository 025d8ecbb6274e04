"""A disposable process that runs calls for its parent, each stage under a deadline, and is reused until it faults."""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from compiler.findings import UsageError
from compiler.tune.records import Status

Result = TypeVar("Result")
START_SECONDS = 120.0  # to start Python and import the compiler, on a loaded machine
OUTPUT_BYTES = 32_000
_parent: Connection | None = None  # set in the child only


class Fault(Exception):
    """A call failed. `environment` means the machine lacks something, rather than the code being wrong."""

    def __init__(self, status: Status, stage: str, summary: str, text: str, environment: bool) -> None:
        super().__init__(summary)
        self.status, self.stage, self.summary, self.text, self.environment = status, stage, summary, text, environment


class Child:
    """Starts on the first call. `subprocess`, because Celery's workers cannot use `multiprocessing`'s processes."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        # What the caller has left in this process, such as a task's inputs. Forgotten when the process ends.
        self.holds: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> tuple["subprocess.Popen[bytes]", Connection, IO[bytes]]:
        if self._running and self._running[0].poll() is not None:
            self.close()  # killed while idle, which is no fault of the next call
        if self._running is None:
            ours, theirs = socket.socketpair()
            output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - lives as long as the process
            root = str(Path(__file__).resolve().parents[2])
            program = f"import sys; sys.path.insert(0, {root!r}); from {__name__} import serve; serve()"
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", program, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    # Idle BLAS threads spin, on the cores being timed.
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **self._environment},
                    start_new_session=True,  # Ctrl-C is the parent's to handle, and must not look like a crash
                )
            self._running = process, Connection(ours.detach()), output
        return self._running

    def call(self, function: Callable[..., Result], *args: Any, deadlines: Mapping[str, float]) -> Result:
        """Run a module-level function in the child. `deadlines` gives seconds for each stage that it enters."""
        process, connection, output = self.start()
        output.truncate(0)
        stage, seconds = next(iter(deadlines)), START_SECONDS
        try:
            connection.send((function, args))
            while connection.poll(seconds):
                match connection.recv():
                    case ("stage", stage):
                        seconds = deadlines[stage]
                    case ("result", result):
                        return result
                    case ("raised", summary, text, environment):
                        raise Fault("error", stage, summary, f"{text}\n{_tail(output)}".strip(), environment)
            process.send_signal(signal.SIGABRT)  # faulthandler prints where it stands
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            summary = f"no answer within {seconds:.3g} s"
            raise Fault("timeout", stage, summary, f"{summary}\n{_tail(output)}".strip(), False)
        except (EOFError, ConnectionError):
            code = process.wait()
            summary = f"killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
            text = f"{summary}\n{_tail(output)}".strip()
            self.close()
            raise Fault("crash", stage, summary, text, code == -signal.SIGKILL) from None
        except BaseException:
            self.close()  # after any fault its memory, or its CUDA context, cannot be trusted
            raise

    def kill(self) -> None:
        """End the process, from any thread. A call that waits for it raises Fault."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        running, self._running, self.holds = self._running, None, None
        if running:
            process, connection, output = running
            process.kill()
            # A process stuck in a driver call cannot be killed; waiting for it would hang us too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=10)
            connection.close()
            output.close()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_BYTES))
    return output.read().decode(errors="replace").replace("\0", "")


def enter(stage: str) -> None:
    """In the child: name the stage that begins, which starts its deadline. Elsewhere it does nothing."""
    if _parent is not None:
        _parent.send(("stage", stage))


def _die_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end closes, however the parent ended
    os._exit(1)


def serve() -> None:
    global _parent
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _parent = Connection(int(sys.argv[1]))
    while True:
        request = _parent.recv_bytes()
        try:
            function, args = pickle.loads(request)
            _parent.send(("result", function(*args)))
        except Exception as error:
            summary = (str(error).strip().splitlines() or [""])[0]
            summary = summary if isinstance(error, UsageError) else f"{type(error).__name__}: {summary}"
            environment = isinstance(error, UsageError | ImportError | MemoryError | OSError)
            _parent.send(("raised", summary, traceback.format_exc(), environment))
