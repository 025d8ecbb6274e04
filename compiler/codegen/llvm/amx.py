"""Prints AMX's intrinsics. They name their registers, so LLVM neither allocates tiles nor configures them."""

import struct
from collections.abc import Callable

from compiler.codegen.llvm.function import Function, Value, constant
from compiler.codegen.llvm.indices import Index
from compiler.codegen.llvm.memory import Memory
from compiler.ir import amx
from compiler.ir.expr import Expr
from compiler.ir.loop import Intrinsic

_MOVES = {amx.LOAD: "tileloadd64", amx.STORE: "tilestored64"}
_ON_REGISTERS = {amx.ZERO: "tilezero", amx.RELEASE: "tilerelease", **{row: row.name for row in amx.PRODUCTS.values()}}
SIGNATURES = {amx.CONFIGURE, *_MOVES, *_ON_REGISTERS}


class TilePrinter:
    def __init__(self, function: Function, memory: Memory) -> None:
        self.f, self.memory = function, memory
        self._shape: amx.Shape | None = None

    def call(self, call: Intrinsic, index: Callable[[Expr], Index]) -> None:
        numbers = [argument.lo for argument in call.args]
        if call.signature == amx.CONFIGURE:
            self._shape = amx.Shape(*numbers)
            self._emit("ldtilecfg", self._configuration(self._shape))
        elif self._shape is None:
            raise ValueError(f"{call.name} comes before the tiles are configured")
        elif call.signature in _MOVES:
            (region,), (tile, pitch) = call.regions, numbers
            if region.count != self._shape.span(tile, region.buffer.dtype, pitch):
                raise ValueError(f"{call.name} would touch other memory than its region, which was verified")
            place = index(region.offset)
            address = self.memory.address(region.buffer, place, place.offsets[0])
            stride = constant("i64", pitch * region.buffer.dtype.bytes)
            self._emit(_MOVES[call.signature], constant("i8", tile), address, stride)
            if call.written:
                self.memory.forget()
        else:
            self._emit(_ON_REGISTERS[call.signature], *[constant("i8", tile) for tile in numbers])

    def _emit(self, name: str, *operands: Value) -> None:
        self.f.effect(self.f.call_text("void", f"llvm.x86.{name}", *operands))

    def _configuration(self, shape: amx.Shape) -> Value:
        """Palette 1, and then each tile's bytes in a row and its rows."""
        rows, sizes = zip(*map(shape.of, range(8)))
        text = "".join(f"\\{byte:02X}" for byte in struct.pack("<B15x8H16x8B8x", 1, *sizes, *rows))
        name = f"@.tiles.{shape.rows}.{shape.columns}.{shape.words}"
        self.f.declare(f'{name} = private constant [64 x i8] c"{text}", align 64')
        return Value(name, "ptr")
