"""Which matrices Hopper's tensor copy engine can address, and how."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from compiler.ir import intrinsics
from compiler.ir.dtype import BOOL
from compiler.ir.expr import TRUE, Expr, Var
from compiler.ir.index import parts, stride
from compiler.ir.loop import TensorMap
from compiler.ir.rewrite import sizes_in
from compiler.schedule.gpu.contract.matrix import Matrix, Problem

LINE, SHORT_LINE = intrinsics.LINES
STRIP = 16  # rows of the output that one warp holds


@dataclass(frozen=True)
class Boxes:
    """A matrix as the copy engine sees it. `axes` are the map's dimensions."""

    matrix: Matrix
    axes: tuple[Var, ...]
    tensor_map: TensorMap
    load: ClassVar[intrinsics.Signature] = intrinsics.TENSOR_LOAD

    def coordinates(self, batch: Expr, row: Expr, k: Expr) -> list[Expr]:
        return [self.matrix.at(axis, batch, row, k) for axis in self.axes]


def line_of(matrix: Matrix, depth: int) -> int:
    """The bytes in each line of its tiles."""
    return SHORT_LINE if matrix.along_k and depth * matrix.stored.dtype.bytes == SHORT_LINE else LINE


@lru_cache(maxsize=1024)
def boxes(matrix: Matrix, rows: int, depth: int) -> Boxes | None:
    """None unless every tile of `rows` by `depth` is made of boxes of a strided array."""
    if not matrix.plain or matrix.mask is not TRUE or sizes_in(matrix.main.index):
        return None
    tiled = {matrix.k: depth, matrix.rows: rows}
    if any(len(group) > 1 and group[-1].extent % size for group, size in tiled.items()):
        return None
    inner, outer = (matrix.k, matrix.rows) if matrix.along_k else (matrix.rows, matrix.k)
    axes = (inner[-1], outer[-1], *inner[:-1], *outer[:-1], *matrix.batch)
    size = matrix.main.dtype.bytes
    offset = parts(matrix.main.index)[1] * size
    first, *strides = [(stride(matrix.main.index, axis) or 0) * size for axis in axes]
    if len(axes) > 5 or first != size or any(step <= 0 or step % 16 for step in strides):
        return None
    line = line_of(matrix, depth)
    if offset < 0 or offset % 16 or tiled[inner] * size % line or max(axis.extent for axis in axes) >= 2**31:
        return None
    box = (line // size, tiled[outer], *[1] * (len(axes) - 2))
    extents = tuple(axis.extent for axis in axes)
    return Boxes(matrix, axes, TensorMap(matrix.main.buffer, extents, tuple(strides), box, line, offset))


@lru_cache(maxsize=256)
def output_boxes(problem: Problem) -> Boxes | None:
    """The output in strips of one line, if the copy engine can write it."""
    found = problem.contraction
    write, *others = found.kernel.writes
    matrix = Matrix(found.batch, found.m, found.n, write.buffer[write.index]).merged
    # The engine writes whole units of 16 bytes, which must not reach into the next row.
    whole = problem.out_vector * write.buffer.dtype.bytes == 16
    if others or write.buffer.dtype.bytes > 4 or write.buffer.dtype is BOOL or not whole:
        return None
    return boxes(matrix, STRIP, LINE // write.buffer.dtype.bytes)
