"""Flat memory."""

from dataclasses import dataclass
from enum import StrEnum

from compiler.ir.dtype import DType
from compiler.ir.expr import Expr, Load
from compiler.ir.index import as_index


class Scope(StrEnum):
    GLOBAL = "global"  # passed to a launch
    SHARED = "shared"  # one GPU block's shared memory, or one CPU task's scratch space
    LOCAL = "local"  # one thread's own: registers when every index is constant after unrolling


@dataclass(frozen=True)
class Buffer:
    """`size` elements. The name is an identifier of ours, never the user's text.

    A global buffer starts on a 16-byte boundary on a GPU, but only on an element's boundary on a CPU.
    """

    name: str
    dtype: DType
    size: int
    scope: Scope = Scope.GLOBAL
    constant: bool = False  # known at build time, so it may be packed then; if of one element, never NaN
    align: int = 64  # in bytes, of a shared or local buffer
    sizes: bool = False  # it holds run-time sizes. Each is clamped to its range where it is read, so any value is safe.
    shared: bool = False  # a constant that kernels for other sizes read too, so its packing must not follow from theirs

    def __getitem__(self, index: Expr | int) -> Load:
        return Load(self, as_index(index))

    @property
    def bytes(self) -> int:
        return -(-self.size * self.dtype.bits // 8) if self.scope is Scope.GLOBAL else self.size * self.dtype.bytes
