"""The intrinsics of AMX, whose eight registers each hold a tile of up to 16 rows of 64 bytes.

A task configures the tiles before it uses them, and releases them when it ends. Tiles 0 to 3 hold sums, 4 and 5 rows
of the left operand, and 6 and 7 the right operand: one row for each word of the left's, with a word for each column.
"""

from dataclasses import dataclass

from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import BFLOAT16, DType
from compiler.ir.expr import Expr
from compiler.ir.intrinsics import Argument, Operand, Signature, Use
from compiler.ir.loop import Region

ROWS, ROW_BYTES, WORD = 16, 64, 4
SUMS, LEFT, RIGHT = 0, 4, 6  # the first tile of each role


def _row(name: str, operands: tuple[Operand, ...], *arguments: str) -> Signature:
    return Signature(name, operands, tuple(Argument(each, constant=True) for each in arguments), kinds=("cpu",))


CONFIGURE = _row("tile_configure", (), "rows", "columns", "words")  # as in `Shape`
RELEASE = _row("tile_release", ())
ZERO = _row("tile_zero", (), "tile")
# A region runs from the start of the first row to the end of the last. Rows lie `pitch` elements apart.
LOAD = _row("tile_load", (Operand("rows", Use.READ, (Scope.GLOBAL, Scope.SHARED)),), "tile", "pitch")
STORE = _row("tile_store", (Operand("rows", Use.WRITE, (Scope.SHARED,)),), "tile", "pitch")

# By the types of the left and right operands. That of bfloat16 takes subnormal numbers as zero, and gives none.
PRODUCTS = {
    types: _row(name, (), "sums", "left", "right")
    for name, types in {
        "tdpbf16ps": (BFLOAT16, BFLOAT16),
        "tdpbssd": (DType.INT8, DType.INT8),
        "tdpbsud": (DType.INT8, DType.UINT8),
        "tdpbusd": (DType.UINT8, DType.INT8),
        "tdpbuud": (DType.UINT8, DType.UINT8),
    }.items()
}
FEATURES = {BFLOAT16: "amx-bf16", DType.INT8: "amx-int8", DType.UINT8: "amx-int8"}


@dataclass(frozen=True)
class Shape:
    """A product of tiles adds to `rows` by `columns` sums, from `words` words of each row and column."""

    rows: int = ROWS
    columns: int = ROW_BYTES // WORD
    words: int = ROW_BYTES // WORD

    def of(self, tile: int) -> tuple[int, int]:
        """A tile's rows, and the bytes of each."""
        return self.rows if tile < RIGHT else self.words, WORD * (self.words if LEFT <= tile < RIGHT else self.columns)

    def span(self, tile: int, dtype: DType, pitch: int) -> int:
        rows, size = self.of(tile)
        return (rows - 1) * pitch + size // dtype.bytes

    def configure(self, b: Builder) -> None:
        b.intrinsic(CONFIGURE, (), (self.rows, self.columns, self.words))

    def move(self, b: Builder, how: Signature, tile: int, buffer: Buffer, offset: Expr, pitch: int) -> None:
        """Loads or stores a tile."""
        b.intrinsic(how, [Region(buffer, offset, self.span(tile, buffer.dtype, pitch))], (tile, pitch))
