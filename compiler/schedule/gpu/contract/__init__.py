"""The `contract` family: sums of products in tiles, with operands shared by a block and sums held in registers."""

from collections.abc import Iterator

from compiler.ir import intrinsics
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu import cost, map
from compiler.schedule.gpu.accumulation import split_reduction
from compiler.schedule.gpu.contract import hopper, pipeline
from compiler.schedule.gpu.contract.estimate import estimate
from compiler.schedule.gpu.contract.matrix import Problem, analyse, packed
from compiler.schedule.gpu.contract.space import tilings
from compiler.schedule.gpu.contract.tiling import Tiling, lies_along_k
from compiler.targets import Target


def _space(kernel: Kernel, target: Target) -> Iterator[Knobs]:
    if (problem := analyse(kernel)) is not None:
        for tiling in tilings(problem, target):
            knobs = tiling._asdict()
            if tiling.instruction != "wgmma":
                del knobs["gathered"], knobs["resident"], knobs["tensor_store"]
            if tiling.instruction != "fma" or not intrinsics.COPY_ASYNC.runs_on(target):
                del knobs["asynchronous"]
            yield knobs


def _problem(kernel: Kernel) -> Problem:
    problem = analyse(kernel)
    assert problem is not None, "the space of any other kernel is empty"
    return problem


def _estimate(kernel: Kernel, target: Target, knobs: Knobs) -> Estimate:
    return estimate(_problem(kernel), target, Tiling(**knobs))


def _lower(kernel: Kernel, target: Target, knobs: Knobs) -> Program:
    problem, tiling = _problem(kernel), Tiling(**knobs)
    dtype, depth = tiling.operand_type(problem, target), tiling.steps(problem) * tiling.split * tiling.block_k
    matrices, packings, copies = [], list[Kernel](), list[Kernel]()
    for name, matrix, rows, side in zip("ab", (problem.a, problem.b), problem.sizes[1:], tiling[1:3]):
        if matrix.constant or name in tiling.repacked:
            along_k = lies_along_k(matrix, tiling.instruction != "fma")
            matrix, filler = packed(matrix, f"{name}_packed", dtype, rows + -rows % side, depth, along_k)
            (packings if matrix.constant else copies).append(filler)
        matrices.append(matrix)

    split = split_reduction(kernel, tiling.split) if tiling.split > 1 else None
    main = hopper.launch if tiling.instruction == "wgmma" else pipeline.launch
    launches = [main(problem, target, tiling, matrices[0], matrices[1], split)]
    workspaces = [copy.outputs[0] for copy in copies]
    if copies:
        vector = next(n for n in (4, 2, 1) if all(copy.axes[-1].extent % n == 0 for copy in copies))
        copying = {"threads": cost.block_sizes(target, (256,))[0], "vector": vector, "unroll": 1, "patch": 1}
        launches.insert(0, map.launch("repack", copies, target, copying))
    if split is not None:
        launches.append(map.launch("finish", [split.finish], target, map.best_knobs(split.finish, target)))
        workspaces += split.workspaces
    return Program(kernel, tuple(launches), tuple(workspaces), tuple(packings))


FAMILY = Family("contract", _space, _estimate, _lower)
