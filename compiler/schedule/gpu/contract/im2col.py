"""Convolutions' operands as the copy engine's im2col mode sees them: a tile is one tap of a run of pixels."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from compiler.ir import arith, intrinsics
from compiler.ir.expr import Expr
from compiler.ir.index import stride, volume
from compiler.ir.loop import TensorMap, Walk
from compiler.ir.sliding import Image, image
from compiler.schedule.gpu.contract.boxes import Boxes, boxes, line_of
from compiler.schedule.gpu.contract.matrix import Matrix

_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial dimensions; a tap's distance has as many
_LONGEST_STEP = 8
# Some drivers encode maps of smaller tensors with a prefetch that faults beyond their ends.
_LEAST_BYTES = 128 << 10


@dataclass(frozen=True)
class Pixels(Boxes):
    image: Image
    load: ClassVar[intrinsics.Signature] = intrinsics.TENSOR_LOAD_PIXELS

    def coordinates(self, batch: Expr, row: Expr, k: Expr) -> list[Expr]:
        matrix, spatial = self.matrix, self.image.dimensions[::-1][: len(self.tensor_map.walks)]
        inside, channel = k < volume(matrix.k), matrix.k[-1]

        def at(value: Expr) -> Expr:
            return matrix.at(value, batch, row, k)

        # Beyond the last tap a channel that does not exist gives zeros, where real pixels might give NaN.
        first = arith.select(inside, at(channel), channel.extent)
        pixel = [at(each.slide.axis * each.slide.stride - each.before) for each in spatial]
        number = at(matrix.rows[0]) if len(spatial) < len(matrix.rows) else arith.lift(0)
        return [first, *pixel, number, *[arith.minimum(at(each.slide.reach), each.slide.reach.hi) for each in spatial]]


def addressed(matrix: Matrix, rows: int, depth: int) -> Boxes | None:
    """How the engine fetches tiles of `rows` by `depth`, in either mode, if it can."""
    return boxes(matrix, rows, depth) or _pixels(matrix.merged, rows, depth)


@lru_cache(maxsize=1024)
def _pixels(matrix: Matrix, rows: int, depth: int) -> Pixels | None:
    if not matrix.plain or matrix.batch or not matrix.along_k or matrix.main.buffer.bytes < _LEAST_BYTES:
        return None
    load, (*taps, channel) = matrix.main, matrix.k
    size = load.dtype.bytes
    if stride(load.index, channel) != 1 or (taps and channel.extent % depth):
        return None
    found = image(load.index - channel, matrix.mask, matrix.rows, taps)
    if (
        found is None
        or found.start < 0
        or found.start * size % 16
        or any(each.pitch * size % 16 for each in found.dimensions)
    ):
        return None
    # The last dimension counts images, and has neither taps nor padding.
    outer, *inner = found.dimensions
    spatial = (inner if inner and outer.is_plain else [outer, *inner])[::-1]
    last = (outer.extent, outer.pitch * size) if len(spatial) == len(inner) else (1, outer.extent * outer.pitch * size)
    walks = [
        Walk(-each.before, (each.slide.axis * each.slide.stride).hi - each.before, each.slide.stride)
        for each in spatial
    ]
    limit = 1 << _CORNER_BITS.get(len(spatial), 1) - 1
    for each, walk in zip(spatial, walks):
        corners = walk.first, walk.last + 1 - each.extent
        if not all(-limit <= corner < limit for corner in corners) or each.slide.reach.hi >= limit:
            return None
        if walk.step > _LONGEST_STEP or each.extent >= 2**31:
            return None
    if len(spatial) not in _CORNER_BITS or last[0] >= 2**31:
        return None
    extents = (channel.extent, *[each.extent for each in spatial], last[0])
    strides = (*[each.pitch * size for each in spatial], last[1])
    line, offset = line_of(matrix, depth), found.start * size
    return Pixels(
        matrix, (), TensorMap(load.buffer, extents, strides, (line // size, rows), line, offset, tuple(walks)), found
    )
