"""A timer's backend for the CPU."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from compiler.link.plan import Module
from compiler.runtime.backend import POISON, single_plan
from compiler.runtime.session import Session, aligned_empty
from compiler.targets import Target


class CpuRunner:
    def __init__(self, session: Session, memory: Sequence[np.ndarray]) -> None:
        self._session, self._memory = session, memory
        self._addresses = [array.ctypes.data for array in memory]
        self._turns: Iterator[list[int]] | None = None

    def rotate(self, weights: Sequence[int], copies: np.ndarray) -> None:
        """Timed runs take the buffers at these positions from copies, in turn, and so find none in a cache."""
        sizes = [-(-self._memory[position].size // 64) * 64 for position in weights]
        starts = range(0, copies.size - sum(sizes) + 1, sum(sizes))
        turns = [list(self._addresses) for _ in starts]
        for turn, start in zip(turns, starts):
            for position, offset in zip(weights, itertools.accumulate(sizes, initial=start)):
                copies[offset : offset + self._memory[position].size] = self._memory[position]
                turn[position] = copies.ctypes.data + offset
        self._turns = itertools.cycle(turns) if turns else None

    def run(self) -> float:
        return self._session.run(self._addresses)

    def seconds(self, count: int) -> float:
        start = time.perf_counter()
        if self._turns is None:
            self._session.repeat(self._addresses, count)
        else:
            for addresses in itertools.islice(self._turns, count):
                self._session.repeat(addresses, 1)
        return time.perf_counter() - start

    def close(self) -> None:
        self._session.close()


class CpuBackend:
    most_repeats = 100_000

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads

    def allocate(self, size: int) -> np.ndarray:
        return aligned_empty(size)

    def release(self, memory: np.ndarray) -> None:
        """The array frees itself."""

    def write(self, memory: np.ndarray, data: np.ndarray) -> None:
        memory[: data.size] = data

    def read(self, memory: np.ndarray, size: int) -> np.ndarray:
        return memory[:size].copy()

    def poison(self, memory: np.ndarray, size: int) -> None:
        memory[:size] = POISON

    def bind(self, module: Module, memory: Sequence[np.ndarray]) -> CpuRunner:
        return CpuRunner(Session(single_plan(module, self._target), self._threads), memory)

    def close(self) -> None:
        """It holds nothing."""
