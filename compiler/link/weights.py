"""Packs constants and streams them to the weights' file, one call at a time and each distinct array once."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import BinaryIO

import numpy as np

from compiler import reference
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import DType
from compiler.ir.loop import Program
from compiler.link.plan import WEIGHTS, Place, Weights, used_buffers


def flat(array: np.ndarray, buffer: Buffer) -> np.ndarray:
    """The array as the buffer holds it."""
    if np.size(array) != buffer.size:
        raise ValueError(f"{buffer.name} has {buffer.size} elements, but its array has {np.size(array)}")
    return np.ascontiguousarray(array, buffer.dtype.numpy).reshape(-1)


def in_memory(array: np.ndarray) -> np.ndarray:
    """The bytes of a flat array."""
    data = array.view(np.uint8)
    if not DType(array.dtype.name).is_nibble:
        return data
    pairs = np.pad(data & 15, (0, data.size % 2))
    return pairs[0::2] | pairs[1::2] << 4


def packed(program: Program, constants: Mapping[Buffer, np.ndarray], wanted: Iterable[Buffer]) -> list[np.ndarray]:
    """The bytes of some of a program's constant buffers. Runs only the packings that lead to them."""
    makers = {buffer: packing for packing in program.packings for buffer in packing.outputs}
    known: dict[Buffer, np.ndarray] = {}

    def value(buffer: Buffer) -> np.ndarray:
        if buffer not in makers:
            return flat(constants[buffer], buffer)
        if buffer not in known:
            packing = makers[buffer]
            known.update(zip(packing.outputs, reference.run_kernel(packing, [value(b) for b in packing.inputs])))
        return known[buffer]

    return [in_memory(value(buffer)) for buffer in wanted]


def recipes(program: Program, sources: Mapping[Buffer, Hashable]) -> dict[Buffer, Hashable]:
    """For each constant or packed buffer that the launches read, a key that is equal where the contents are."""
    keys = dict(sources)
    for packing in program.packings:
        ingredients = tuple(keys[buffer] for buffer in packing.inputs)
        keys.update({buffer: (packing.hash, number, ingredients) for number, buffer in enumerate(packing.outputs)})
    return {buffer: keys[buffer] for buffer in used_buffers(program) if buffer in keys}


class WeightWriter:
    def __init__(self, file: BinaryIO, alignment: int) -> None:
        self._file, self._alignment = file, alignment
        self._by_recipe: dict[Hashable, Place] = {}
        self._by_content: dict[bytes, Place] = {}
        self._seen: dict[Hashable, tuple[np.ndarray, bytes]] = {}  # the array is kept so that its address stays its own
        self._digest, self._crc, self._bytes = hashlib.sha256(), 0, 0

    def add(self, program: Program, constants: Mapping[Buffer, np.ndarray]) -> dict[Buffer, Place]:
        """Where a program finds its weights, given the values of its kernel's constant inputs."""
        keys = recipes(program, {buffer: self._identify(array, buffer) for buffer, array in constants.items()})
        missing = [buffer for buffer, key in keys.items() if key not in self._by_recipe]
        for buffer, array in zip(missing, packed(program, constants, missing)):
            self._by_recipe[keys[buffer]] = self._write(array)
        return {buffer: self._by_recipe[key] for buffer, key in keys.items()}

    def _identify(self, array: np.ndarray, buffer: Buffer) -> bytes:
        """The digest of what the buffer holds. Graphs of several sizes view the same memory, which is read once."""
        array = np.asarray(array)
        view = array.ctypes.data, array.shape, array.strides, array.dtype, buffer.dtype, buffer.size
        if view not in self._seen:
            self._seen[view] = array, _digest(flat(array, buffer))
        return self._seen[view][1]

    def _write(self, array: np.ndarray) -> Place:
        digest = _digest(array)
        if digest not in self._by_content:
            self._by_content[digest] = Place(WEIGHTS, self._bytes, array.nbytes)
            data = array.view(np.uint8)
            whole = data.size - data.size % self._alignment
            self._append(data[:whole])
            self._append(np.pad(data[whole:], (0, -data.size % self._alignment)))
        return self._by_content[digest]

    def _append(self, data: np.ndarray) -> None:
        self._file.write(data.data)
        self._digest.update(data.data)
        self._crc = zlib.crc32(data.data, self._crc)
        self._bytes += data.size

    def finish(self) -> Weights:
        self._file.write(self._digest.digest())
        self._file.flush()
        return Weights(self._bytes, self._crc, self._digest.hexdigest())


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.view(np.uint8).data).digest()
