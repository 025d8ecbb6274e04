"""Each check passes on a valid kernel, and fails when the kernel is broken in its way."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from compiler.findings import Origin
from compiler.ir import intrinsics
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program, Region
from compiler.ir.printer import format_program
from compiler.targets.profiles import parse_target
from compiler.verify import Check, verify

H100, _ = parse_target("h100")
CPU, _ = parse_target("llvm -mcpu=haswell")


def reverse(
    blocks=8,
    threads=64,
    grid_axis=Loop.BLOCK_X,
    second_threads=None,
    shared=None,
    local=1,
    shift=0,
    barriers=(True, True),
    barrier_below=None,
    own_rows=True,
    copy_from=None,
):
    """Each block reverses three rows through shared memory."""
    source, result = (Buffer(name, FLOAT32, blocks * 3 * threads) for name in ("in0", "out0"))
    b = Builder()
    tile, held = b.allocate("tile", FLOAT32, shared or threads, Scope.SHARED), b.allocate("held", FLOAT32, local)
    with b.loop("block", blocks, grid_axis, origin=Origin(line=5)) as block, b.loop("row", 3) as row:
        with b.loop("t", threads, Loop.THREAD_X) as t:
            b.store(tile, t, source[(block * 3 + row) * threads + t + shift])
            if copy_from is not None:
                b.intrinsic(intrinsics.PREFETCH, [Region(source, t // 4 * 4 + copy_from, 4)])
            with b.when(t < barrier_below) if barrier_below else nullcontext():
                if barriers[0]:
                    b.barrier()
        with b.loop("t", second_threads or threads, Loop.THREAD_X) as t:
            b.store(held, 0, tile[threads - 1 - t])
            b.store(result, (block * 3 * own_rows + row) * threads + t, held[0])
            if barriers[1]:
                b.barrier()
    return Program(Kernel("reverse", (source,), (result,), (), (), (), (Origin(line=3),)), (b.finish("main"),))


def statuses(verification):
    return {check.name: check.status for check in verification.checks}


def test_a_valid_kernel_passes_every_check_that_can_be_made():
    verification = verify(reverse(copy_from=0), H100, {"k_main": SimpleNamespace(registers=32, spill_bytes=0)})
    assert set(statuses(verification).values()) == {"passed"} and len(verification.checks) == 13
    assert all(Check.from_json(check.to_json()) == check for check in verification.checks)
    assert statuses(verify(reverse(), H100))["registers"] == "undecided"


@pytest.mark.parametrize(
    ("broken", "check", "code", "says"),
    [
        ({"blocks": 70_000, "grid_axis": Loop.BLOCK_Y}, "grid", "grid-limit", "gridDim.y is 70000; the limit is 65535"),
        ({"threads": 2048}, "threads", "threads-per-block", "2048 threads"),
        ({"second_threads": 32}, "thread-extents", "thread-extent-mismatch", "extent 32 here, but 64"),
        ({"shared": 1 << 20}, "shared-memory", "shared-memory", "tile 4194304"),
        ({"local": 1 << 20}, "local-memory", "local-memory", "held 4194304"),
        ({"blocks": 1 << 28}, "device-memory", "device-memory", str(H100.memory_bytes)),
        ({"shift": 1}, "bounds", "out-of-bounds", "element 1536 of in0, which has 1536, at block = 7, row = 2, t = 63"),
        ({"barriers": (False, True)}, "races", "race", "no barrier between"),
        ({"barriers": (True, False)}, "races", "race", "no barrier between"),
        ({"barrier_below": 32}, "races", "race", "Only some threads"),
        ({"own_rows": False}, "races", "race", "blockIdx.x"),
        ({"copy_from": 1}, "alignment", "misaligned", "multiple of 4"),
    ],
)
def test_a_broken_kernel_gets_one_finding_with_its_numbers_place_and_fix(broken, check, code, says):
    program = reverse(**broken)
    verification = verify(program, H100)
    (found,) = verification.findings
    assert statuses(verification)[check] == "failed" and not verification.ok
    assert found.code == code and says in found.message and found.hint and found.line
    assert code == "device-memory" or format_program(program).lines[found.ir_line - 1].origin.line == found.line


@pytest.mark.parametrize(
    ("limit", "fitting", "check", "says"),
    [
        ("argument_bytes", 16, "arguments", "2 buffers take 16 bytes of arguments; the limit is 15"),
        ("allocation_bytes", 6144, "device-memory", "in0 takes 6144 bytes; NVIDIA H100 allows 6143 in one buffer"),
    ],
)
def test_a_kernel_fits_a_devices_limit_to_the_byte(limit, fitting, check, says):
    assert verify(reverse(), replace(H100, **{limit: fitting})).ok
    verification = verify(reverse(), replace(H100, **{limit: fitting - 1}))
    (found,) = verification.findings
    assert statuses(verification)[check] == "failed" and says in found.message and found.hint


def test_an_access_outside_every_thread_is_the_hosts():
    source, result, b = Buffer("in0", FLOAT32, 4), Buffer("out0", FLOAT32, 4), Builder()
    with b.loop("i", 4) as i:
        b.store(result, i, source[i])
    program = Program(Kernel("copy", (source,), (result,), (), (), ()), (b.finish("main"),))
    assert [found.code for found in verify(program, H100).findings] == ["host-access"]
    assert verify(program, CPU).ok


def test_spills_warn_and_too_many_registers_fail():
    spilling = verify(reverse(), H100, {"main": SimpleNamespace(registers=255, spill_bytes=96)})
    assert spilling.ok and [found.severity for found in spilling.findings] == ["warning"]
    crowded = verify(reverse(threads=1024), H100, {"main": SimpleNamespace(registers=65, spill_bytes=0)})
    assert statuses(crowded)["registers"] == "failed"


def test_index_width_follows_the_largest_buffer():
    def width(blocks):
        checks = verify(reverse(blocks=blocks), replace(H100, memory_bytes=0), quick=True).checks
        return next((check.status, check.used) for check in checks if check.name == "index-width")

    assert [width(8), width(1 << 25), width(1 << 56)] == [("passed", 32), ("passed", 64), ("failed", 64)]


def test_cpu_tasks_that_overlap_race_and_disjoint_ones_do_not():
    def tasks(step):
        source, result, b = Buffer("in0", FLOAT32, 64), Buffer("out0", FLOAT32, 64), Builder()
        with b.loop("task", 4, Loop.PARALLEL) as task, b.loop("i", 16) as i:
            b.store(result, task * step + i, source[task * 16 + i])
        return statuses(verify(Program(Kernel("copy", (source,), (result,), (), (), ()), (b.finish("main"),)), CPU))

    assert (tasks(16)["races"], tasks(15)["races"]) == ("passed", "failed")
