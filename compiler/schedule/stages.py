"""Pieces of a kernel as loop IR, for the families of every target."""

from collections.abc import Mapping, Sequence

from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.expr import Expr, Var
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel, Write
from compiler.ir.rewrite import buffers_in, substitute


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def emit_write(builder: Builder, write: Write, point: Mapping[Var, Expr]) -> None:
    """Store one element. `point` gives the axes, the write's own included, and the reductions' results."""
    builder.store(write.buffer, substitute(write.index, point), substitute(write.value, point))


def packing(name: str, axes: Sequence[Var], value: Expr, constant: bool = True) -> Kernel:
    """For `Program.packings`: fills a new constant buffer with `value`, row-major over `axes`; or a workspace."""
    packed = Buffer(name, value.dtype, volume(axes), constant=constant)
    sources = tuple(buffers_in(value))
    write = Write(packed, flatten(axes, [axis.extent for axis in axes]), value)
    return Kernel(name, sources, (packed,), tuple(axes), (), (write,))
