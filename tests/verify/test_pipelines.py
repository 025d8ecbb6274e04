"""Races through asynchronous copies and products: the families' pipelines are decided, and a broken one is caught."""

import random
from dataclasses import replace

import numpy as np
import pytest

from compiler import schedule
from compiler.ir import arith, intrinsics
from compiler.ir.dtype import FLOAT16
from compiler.ir.expr import Var
from compiler.ir.index import as_index
from compiler.ir.loop import Barrier, For, If, Intrinsic, walk
from compiler.ir.prove import tabulate
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from compiler.verify.injective import determines
from tests.families_gpu.kernels import conv, kernel_of, matmul

H100 = PROFILES["h100"]


def program_of(output, **knobs):
    kernel = kernel_of(output, H100)
    records = (one.schedule for one in schedule.candidates(kernel, H100))
    return schedule.lower(kernel, next(one for one in records if knobs.items() <= one.knobs.items()), H100)


def races(program):
    return next(check for check in verify(program, H100, quick=True).checks if check.name == "races")


def edited(program, target, *replacements):
    def visit(body):
        for statement in body:
            if statement is target:
                yield from replacements
            elif isinstance(statement, For | If):
                rest = {"otherwise": tuple(visit(statement.otherwise))} if isinstance(statement, If) else {}
                yield replace(statement, body=tuple(visit(statement.body)), **rest)
            else:
                yield statement

    return replace(program, launches=tuple(replace(one, body=tuple(visit(one.body))) for one in program.launches))


def calls(program, *rows):
    statements = [one for launch in program.launches for one in walk(launch.body)]
    return [one for one in statements if isinstance(one, Intrinsic) and one.signature in rows]


@pytest.mark.parametrize(
    "output",
    [
        matmul(1024, 1024, 1024),
        matmul(4096, 4096, 4096, FLOAT16),
        matmul(1021, 1031, 1019, FLOAT16),
        conv(56, 64, 64, 3, 1, FLOAT16, last=True, constant=True),
    ],
)
def test_default_products_are_proved_free_of_races(output):
    assert races(program_of(output)).status == "passed"


def test_a_ring_of_copies_needs_its_wait_and_its_barrier():
    program = program_of(matmul(256, 256, 2048, FLOAT16), instruction="mma", stages=3)
    [wait] = calls(program, intrinsics.COPY_WAIT)
    barrier = next(one for one in walk(program.launches[0].body) if isinstance(one, Barrier))
    assert races(program).status == "passed"
    for broken in (edited(program, wait), edited(program, wait, replace(wait, args=(wait.args[0] + 1,)))):
        assert "nothing has waited" in races(broken).detail
    assert "no barrier between" in races(edited(program, barrier)).detail


def test_a_producer_and_its_consumers_need_each_of_their_waits():
    program = program_of(matmul(4096, 1024, 1024, FLOAT16), instruction="wgmma", tensor_store=True, stages=3)
    needed = calls(program, intrinsics.MBARRIER_WAIT, intrinsics.MBARRIER_EXPECT, intrinsics.WARP_BARRIER)
    needed += calls(program, intrinsics.MBARRIER_ARRIVE)[:1]
    assert races(program).status == "passed" and len(needed) >= 6
    assert "passed" not in [races(edited(program, call)).status for call in needed]
    # A slot is handed back while the product that reads it may still run.
    wait = calls(program, intrinsics.WGMMA_WAIT)[0]
    assert "of a_ring is written" in races(edited(program, wait, replace(wait, args=(as_index(2),)))).detail


def test_an_index_is_said_to_name_its_thread_only_if_it_does():
    rng, proved = random.Random(0), 0
    for _ in range(300):
        block, thread, item = Var("block", rng.randint(2, 12)), Var("thread", rng.choice([4, 8])), Var("item", 2)
        across, side, width = rng.randint(1, 4), rng.choice([4, 8]), rng.randint(3, 34)
        first = block % across * side
        column = arith.minimum(first, rng.randint(0, 24)) + thread
        turn = (item * block.extent + block) % rng.randint(2, 24)
        index = rng.choice([block // across * 2 + item, turn]) * width + column
        facts = [
            fact for fact in (column >= first, thread < side, item * block.extent + block < 9) if rng.random() < 0.7
        ]
        if determines(index, [block, thread], facts):
            grid = np.meshgrid(*[np.arange(var.extent) for var in (block, thread, item)])
            values = dict(zip((block, thread, item), grid))
            valid, at, *owner = np.broadcast_arrays(
                *(tabulate(x, values) for x in (arith.all_of(*facts), index)), *grid[:2]
            )
            touched = set(zip(at[valid], *(one[valid] for one in owner)))
            assert len(touched) == len(set(at[valid])), (index, facts)
            proved += 1
    assert proved > 30


@pytest.mark.parametrize(("turn", "proved"), [("round", True), ("step", False), (None, False)])
def test_teams_that_take_turns_are_told_apart_only_by_what_the_index_fixes(turn, proved):
    thread, loops = Var("thread", 64), {name: Var(name, 3) for name in ("round", "step")}
    facts = [arith.equal(thread // 32, loops[turn] % 2)] if turn else []
    assert determines(loops["round"] * 32 + thread % 32, [thread], facts) == proved
