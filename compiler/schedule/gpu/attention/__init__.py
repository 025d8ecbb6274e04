"""The `attention` family: a block takes a tile of queries through all the keys, and no score reaches memory."""

from collections.abc import Iterator

from compiler.ir.chain import Chain
from compiler.ir.loop import Program
from compiler.schedule.attention import describe
from compiler.schedule.family import Estimate, Family, Knobs
from compiler.schedule.gpu.attention import hopper, pipeline
from compiler.schedule.gpu.attention.estimate import estimate
from compiler.schedule.gpu.attention.space import tilings
from compiler.schedule.gpu.attention.tiling import Problem, Tiling, analyse
from compiler.targets import Target


def _space(chain: Chain, target: Target) -> Iterator[Knobs]:
    if (attention := describe(chain)) is not None:
        for tiling in tilings(attention, target):
            knobs = tiling._asdict()
            del knobs["lanes" if tiling.instruction == "wgmma" else "resident"]
            yield knobs


def _problem(chain: Chain, tiling: Tiling) -> Problem:
    attention = describe(chain)
    assert attention is not None, "the space of any other chain is empty"
    return analyse(attention, tiling.instruction == "wgmma")


def _estimate(chain: Chain, target: Target, knobs: Knobs) -> Estimate:
    tiling = Tiling(**knobs)
    return estimate(_problem(chain, tiling), target, tiling)


def _lower(chain: Chain, target: Target, knobs: Knobs) -> Program:
    tiling = Tiling(**knobs)
    lower = hopper.program if tiling.instruction == "wgmma" else pipeline.program
    return lower(_problem(chain, tiling), target, tiling)


FAMILY = Family("attention", _space, _estimate, _lower, takes=Chain)
