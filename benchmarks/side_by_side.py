"""Readies several workloads at once, each in a process of its own, and then times one after another in quiet."""

import argparse
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

Ready = Callable[[str, list[int]], Callable[[], Any]]  # from a name and its share of the cores, to what times it
LEAST_CORES = 4  # Shares overlap, so that a job that has ended leaves its cores to its neighbours.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1, help="readied at once; none is timed until all are ready")
    parser.add_argument("--deadline", type=float, metavar="SECONDS", help="give up those that are not ready by then")


def each(names: Sequence[str], ready: Ready, args: argparse.Namespace) -> tuple[list[Any], int]:
    """The results that are not None, and how many workloads failed."""
    results, failed, jobs = [], 0, max(args.jobs, 1)
    for first in range(0, len(names), jobs):
        group = names[first : first + jobs]
        workers = [_Worker(name, ready, _share(number, len(group))) for number, name in enumerate(group)]
        try:
            deadline = args.deadline and time.monotonic() + args.deadline
            failures = [worker.answer(deadline) for worker in workers]
            for name, worker, failure in zip(group, workers, failures):
                result = failure or worker.measure()
                if isinstance(result, RuntimeError):
                    failed += 1
                    print(f"{name}: FAILED: {result}", flush=True)
                elif result is not None:
                    results.append(result)
        finally:
            for worker in workers:
                worker.end()
    return results, failed


def _share(number: int, jobs: int) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))
    first, count = number * len(cores) // jobs, min(len(cores), max(LEAST_CORES, len(cores) // jobs))
    return (cores * 2)[first : first + count]


class _Worker:
    def __init__(self, name: str, ready: Ready, cores: list[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, ready, cores))
        self._process.start()
        theirs.close()

    def answer(self, deadline: float | None = None) -> Any:
        try:
            in_time = self._connection.poll(deadline and max(deadline - time.monotonic(), 0))
            answer = self._connection.recv() if in_time else RuntimeError("it was not ready in time")
        except EOFError:
            answer = RuntimeError("its process died")
        if isinstance(answer, RuntimeError):
            self.end()
        return answer

    def measure(self) -> Any:
        self._connection.send(None)
        result = self.answer()
        self.end()
        return result

    def end(self) -> None:
        """With the tuner and the compilers that it started."""
        if self._connection.closed:
            return
        self._connection.close()
        try:
            assert self._process.pid
            os.killpg(self._process.pid, signal.SIGKILL)
        except ProcessLookupError:
            self._process.kill()
        self._process.join()


def _serve(connection: Connection, name: str, ready: Ready, cores: list[int]) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        measure = ready(name, cores)
        connection.send(None)
        connection.recv()
        connection.send(measure())
    except Exception as error:
        if not isinstance(error, RuntimeError | OSError | EOFError):
            traceback.print_exc()
        connection.send(RuntimeError(str(error)))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
