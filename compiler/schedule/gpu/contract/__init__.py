"""The `contract` family: sums of products in tiles, with operands shared by a block and sums held in registers.

The `gated` family runs a chain of two products of one tensor in the same way, as one product twice as wide.
"""

from collections.abc import Iterator

from compiler.graph import gated
from compiler.ir import intrinsics
from compiler.ir.chain import Chain
from compiler.ir.index import volume
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import map
from compiler.schedule.gpu.accumulation import split_reduction
from compiler.schedule.gpu.contract import hopper, pipeline
from compiler.schedule.gpu.contract.estimate import estimate
from compiler.schedule.gpu.contract.groups import Groups
from compiler.schedule.gpu.contract.matrix import Problem, analyse_merged, analyse_pair, packed
from compiler.schedule.gpu.contract.repacking import packed_for_groups, with_copies
from compiler.schedule.gpu.contract.space import tilings
from compiler.schedule.gpu.contract.tiling import Tiling, lies_along_k, packed_type
from compiler.schedule.gpu.walk import span
from compiler.schedule.rough import with_rough_maths
from compiler.targets import Target


def _analysed(subject: Kernel | Chain, target: Target) -> Problem | None:
    if isinstance(subject, Kernel):
        return analyse_merged(subject)
    kernel = gated.merged(subject)
    return None if kernel is None else analyse_pair(with_rough_maths(kernel, target))


def _space(subject: Kernel | Chain, target: Target) -> Iterator[Knobs]:
    if (problem := _analysed(subject, target)) is not None:
        for tiling in tilings(problem, target):
            knobs = tiling._asdict()
            if tiling.instruction != "wgmma":
                del knobs["gathered"], knobs["resident"], knobs["tensor_store"], knobs["teams"]
            if tiling.instruction != "fma" or not intrinsics.COPY_ASYNC.runs_on(target):
                del knobs["asynchronous"]
            yield knobs


def _problem(subject: Kernel | Chain, target: Target) -> Problem:
    problem = _analysed(subject, target)
    assert problem is not None, "the space of any other kernel is empty"
    return problem


def _estimate(subject: Kernel | Chain, target: Target, knobs: Knobs) -> Estimate:
    return estimate(_problem(subject, target), target, Tiling(**knobs))


def _lower(subject: Kernel | Chain, target: Target, knobs: Knobs) -> Program:
    tiling = Tiling(**knobs)
    problem = tiling.view(_problem(subject, target))
    dtypes, depth = tiling.operand_types(problem, target), tiling.steps(problem) * tiling.split * tiling.block_k
    matrices, fillers = [], list[Kernel]()
    found, reach = problem.contraction, tiling.steps_used(problem) * tiling.split * tiling.block_k
    for name, matrix, axes, side, held in zip("ab", (problem.a, problem.b), (found.m, found.n), tiling[1:3], dtypes):
        if matrix.constant or name in tiling.repacked:
            along_k, dtype = lies_along_k(matrix, tiling.instruction != "fma"), packed_type(matrix, held)
            if tiling.instruction == "wgmma" and name == "b" and matrix.constant:
                matrix, filler = packed_for_groups(Groups(problem, tiling), dtype, depth)
            else:
                rows = volume(axes)
                needed = span(found.batch, found.kernel.limits), span(axes, found.kernel.limits), reach
                matrix, filler = packed(matrix, f"{name}_packed", dtype, rows + -rows % side, depth, along_k, needed)
            fillers.append(filler)
        matrices.append(matrix)

    split = split_reduction(problem.contraction.kernel, tiling.split) if tiling.split > 1 else None
    main = hopper.launch if tiling.instruction == "wgmma" else pipeline.launch
    launches = [main(problem, target, tiling, matrices[0], matrices[1], split)]
    if split is not None:
        launches.append(map.launch("finish", [split.finish], target, map.best_knobs(split.finish, target)))
    return with_copies(Program(subject, tuple(launches), split.workspaces if split else ()), fillers, target)


FAMILY: Family[Kernel] = Family("contract", _space, _estimate, _lower, {"teams": 1})
GATED: Family[Chain] = Family("gated", _space, _estimate, _lower, takes=Chain)
