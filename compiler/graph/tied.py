"""A quantised table that is both looked up and multiplied, as a decoder's embeddings are by its head.

It is stored as the panels that a CPU packs such weights in. The packing then changes nothing, and one copy serves both.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir.expr import Expr, Read, Var
from compiler.ir.index import flatten
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Tensor
from compiler.targets import Target

NIBBLES = 8  # steps of one column that share a lane
PANEL_VECTORS = 4  # With one row, fewer sums would wait for each other.


@dataclass(frozen=True)
class Panels:
    """Of a matrix: `width` of its rows side by side, each with `together` neighbouring elements at a time."""

    width: int
    together: int

    def shape(self, rows: int, length: int) -> tuple[int, ...]:
        return -(-rows // self.width), -(-length // self.together), self.width, self.together

    def offset(self, shape: Sequence[int], row: Expr, step: Expr) -> Expr:
        return flatten(
            [row // self.width, step // self.together, row % self.width, step % self.together], self.shape(*shape)
        )

    def of(self, data: np.ndarray) -> np.ndarray:
        panels, groups, width, together = self.shape(*data.shape)
        if data.shape != (panels * width, groups * together):
            whole = np.zeros((panels * width, groups * together), data.dtype)
            whole[: len(data), : data.shape[1]] = data
            data = whole
        return data.reshape(panels, width, groups, together).transpose(0, 2, 1, 3)


def tied_tables(
    reads: Iterable[Read], products: Iterable[tuple[Sequence[Var], Sequence[Read]]], target: Target
) -> dict[Tensor, Panels]:
    """`products` has the axes and the operands of each. Scales and zero points are tied with their table."""
    matrices = (read for read in reads if read.tensor.data is not None and len(read.args) == 2)
    looked_up = {read.tensor for read in matrices if any(isinstance(node, Read) for node in nodes(read.args[0]))}
    tied = {}
    for axes, operands in () if target.is_gpu else products:
        tables = [read for read in operands if read.tensor in looked_up and read.args[0] in axes]
        codes = max((read.tensor for read in tables), key=lambda table: table.size, default=None)
        is_float = all(read.dtype.is_float for read in operands if read.tensor.data is None)
        for read in tables if codes and codes.dtype.is_integer and is_float else ():
            together = NIBBLES if read.tensor is codes and codes.dtype.is_nibble else 1
            tied[read.tensor] = Panels(PANEL_VECTORS * target.vector_bytes // 4, together)
    return tied
