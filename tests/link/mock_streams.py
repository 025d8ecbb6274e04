"""Arrays that behave as PyTorch's, CuPy's and JAX's do, on a mock driver that does work only when it is waited for."""

import ctypes
import sys
from ctypes import byref, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from compiler.link.shipped import model
from tests.link.mock_scenarios import BIAS, SIZE, TAG, OnDevice, X, counter

cuda = ctypes.CDLL("libcuda.so.1")
current = SimpleNamespace(stream=0)
ZEROS = OnDevice(0)


def made(function, *arguments):
    handle = c_void_p()
    function(byref(handle), *arguments)
    return handle.value


def copy_later(source, target):
    addresses = [c_void_p(array.host.ctypes.data | TAG) for array in (source, ZEROS, target)]
    cuda.mock_add(c_void_p(current.stream), *addresses, SIZE)


class Jax(OnDevice):
    """Its interface names no stream, and only its handshake orders anything."""

    def __init__(self, values):
        super().__init__(values, version=2)

    def __dlpack__(self, stream):
        event = c_void_p(made(cuda.cuEventCreate, 0))
        cuda.cuEventRecord(event, c_void_p(current.stream))
        cuda.cuStreamWaitEvent(c_void_p(stream), event, 0)


class Torch(Jax):
    pass


class Cupy(OnDevice):
    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        return {**value, "stream": current.stream or 1} if name == "__cuda_array_interface__" else value


def takes_turns(loaded, kind, bound, wait, streams):
    """The caller's stream writes the input and reads the output, both before and after the run."""
    x, y, before, after = kind(0), kind(0), OnDevice(0), OnDevice(0)
    arrays = {"x": x}, {"y": y}
    run = loaded.bind(*arrays, wait=wait) if bound else lambda: loaded.run(*arrays, wait=wait)
    for number, current.stream in enumerate(streams):
        fresh, old = OnDevice(X + number), y.host.copy()
        copy_later(y, before)
        copy_later(fresh, x)
        copy_later(ZEROS, y)
        done = counter("kernels").value
        run()
        assert wait or kind is Jax or counter("kernels").value == done, "the host waited"
        copy_later(ZEROS, x)
        copy_later(y, after)
        cuda.cuStreamSynchronize(c_void_p(current.stream))
        np.testing.assert_array_equal([before.host, after.host], [old, X + number + BIAS + BIAS])


def captured(loaded, kind, stream):
    x, y, graph = kind(0), kind(0), c_void_p()
    cuda.cuStreamBeginCapture_v2(c_void_p(stream), 2)
    for _ in range(2):
        loaded.run({"x": x}, {"y": y}, wait=False)
    cuda.cuStreamEndCapture(c_void_p(stream), byref(graph))
    x.host[:] = X
    cuda.cuGraphLaunch(c_void_p(made(cuda.cuGraphInstantiateWithFlags, graph, 0)), c_void_p(stream))
    cuda.cuStreamSynchronize(c_void_p(stream))
    np.testing.assert_array_equal(y.host, X + BIAS + BIAS)


def main(folder):
    raw = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: current.stream)
    sys.modules["torch"] = SimpleNamespace(Tensor=Torch, _C=raw)
    cuda.cuCtxSetCurrent(None)
    counter("lazy").value = 1
    given, side, other = (made(cuda.cuStreamCreate, 1) for _ in range(3))
    for stream in (None, given):
        with model.load(folder, stream=stream) as loaded:
            for kind in (Torch, Cupy, Jax):
                for bound in (False, True):
                    # With a stream of the caller's, holding back a library that names none is the caller's job.
                    for wait in (True,) if kind is Jax and stream else (True, False):
                        takes_turns(loaded, kind, bound, wait, [side, other, 0, given])
            for kind in (Torch, Cupy):
                current.stream = side
                captured(loaded, kind, side)
            for kind in (Torch, Cupy, Jax) if stream else ():
                for current.stream in (given, side, 0):
                    captured(loaded, kind, given)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
