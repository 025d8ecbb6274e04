"""The copies that lay a program's operands out better: at build time, or in a launch ahead of its own."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.ir import arith
from compiler.ir.dtype import DType
from compiler.ir.expr import Var
from compiler.ir.index import bind
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.rewrite import substitute
from compiler.schedule.gpu import cost, map
from compiler.schedule.gpu.contract.groups import Groups
from compiler.schedule.gpu.contract.matrix import Matrix, packed
from compiler.schedule.stages import ceil_div
from compiler.targets import Target


def packed_for_groups(groups: Groups, dtype: DType, depth: int) -> tuple[Matrix, Kernel]:
    """A wgmma product's weights, with columns in the order that its groups hold them. A pair's alternate by tiles."""
    problem, side, n = groups.problem, groups.tiling.block_n, groups.problem.sizes[2]
    b, position = problem.b, Var("position", ceil_div(n, side) * groups.width, uid=1)
    column = position // groups.width * side + groups.column(position % side)
    stored = (
        b.stored if problem.twin is None else arith.select(position % groups.width < side, b.stored, problem.twin[0])
    )
    values = bind(b.rows, column)
    reordered = replace(
        b, rows=(position,), stored=substitute(stored, values), mask=(column < n) & substitute(b.mask, values)
    )
    return packed(reordered, "b_packed", dtype, position.extent, depth, along_k=True)


def with_copies(program: Program, fillers: Sequence[Kernel], target: Target) -> Program:
    copies = [filler for filler in fillers if not filler.outputs[0].constant]
    program = replace(program, packings=tuple(filler for filler in fillers if filler.outputs[0].constant))
    if not copies:
        return program
    is_narrow = all(any(buffer.dtype.bytes == 1 for buffer in copy.inputs) for copy in copies)
    vector = next(n for n in (8, 4, 2, 1)[not is_narrow :] if all(copy.axes[-1].extent % n == 0 for copy in copies))
    copying = {"threads": cost.block_sizes(target, (256,))[0], "vector": vector, "unroll": 1, "patch": 1}
    if any(copy.limits for copy in copies):
        first = [map.launch(f"repack{number}", [copy], target, copying) for number, copy in enumerate(copies)]
    else:
        first = [map.launch("repack", copies, target, copying)]
    launches = (*first, *program.launches)
    return replace(program, launches=launches, workspaces=(*(copy.outputs[0] for copy in copies), *program.workspaces))
