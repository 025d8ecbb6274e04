"""The printer of CUDA C and OpenCL C."""

import re

import numpy as np
import pytest

from compiler import codegen, link, runtime, schedule
from compiler.ir import arith, tensor
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT16, FLOAT32, FLOAT64
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.ir.printer import format_program
from compiler.targets.profiles import PROFILES
from tests.families_gpu.kernels import kernel_of, operand
from tests.families_gpu.operations import DTYPES, check_operations

T4, H100 = PROFILES["t4"], PROFILES["h100"]
X, Y = Buffer("x", FLOAT32, 256), Buffer("y", FLOAT32, 128)


def program_of(value, names=("thread", "lane")):
    """Stores `value(i)` in y[i], four elements to a thread."""
    builder = Builder()
    with builder.loop(names[0], 32, Loop.THREAD_X) as thread, builder.loop(names[1], 4, Loop.VECTOR) as lane:
        builder.store(Y, thread * 4 + lane, value(thread * 4 + lane))
    return Program(Kernel("case", (X,), (Y,), (), (), ()), (builder.finish("run"),))


def ptx_of(program, target=T4):
    return link.assemble(codegen.emit(program, target, "k_"), target, listing=True).assembly


def run(program, device):
    return runtime.run_program(program, device.target, [np.arange(256, dtype=np.float32)], device)[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_matches_the_reference(dtype, opencl):
    if "fp64" not in opencl.target.features:
        pytest.skip(f"the device has no {FLOAT64}")
    check_operations(dtype, opencl)


@pytest.mark.parametrize(("shift", "load"), [(4, r"ld\.global\S*\.v4"), (2, r"ld\.global\S*\.v2"), (1, None)])
def test_accesses_are_as_wide_as_their_alignment_allows(shift, load, opencl):
    program = program_of(lambda i: X[i + shift] * 2)
    ptx = ptx_of(program)
    assert re.search(r"st\.global\S*\.v4", ptx)
    assert re.search(load, ptx) if load else not re.search(r"ld\.global\S*\.v[24]", ptx)
    np.testing.assert_array_equal(run(program, opencl), 2 * (np.arange(128) + shift))


def test_a_load_that_two_terms_share_stays_inside_its_select(opencl):
    def value(i):
        far = X[i * 100_000_000]  # far outside the buffer for all but the first
        return arith.select(i < 1, (far + 1) * (far + 2), -1.0)

    np.testing.assert_array_equal(run(program_of(value), opencl), [2] + [-1] * 127)


def test_shared_subexpressions_are_printed_once():
    def value(i):
        term = X[i]
        for _ in range(300):
            term = arith.select(term > 0, term * term, term + X[i + 1])
        return term

    text = codegen.emit(program_of(value), T4).text
    assert len(text) < 150_000


def test_names_that_the_languages_reserve_are_replaced(opencl):
    for names in [("kernel", "float4"), ("half", "x; }"), ("__global__", "2")]:
        program = program_of(lambda i: X[i] + 1, names)
        assert ptx_of(program)
    np.testing.assert_array_equal(run(program_of(lambda i: X[i] + 1, ("kernel", "half")), opencl), np.arange(128) + 1)


@pytest.mark.parametrize(("rows", "wide"), [(64, False), (4096, True)])
def test_indices_take_64_bits_only_where_their_range_needs_them(rows, wide):
    x, mean = operand((rows, 64, 112, 112), FLOAT16), operand((64,), FLOAT16, name="mean")
    kernel = kernel_of(tensor.compute(x.shape, lambda *at: x[at] - mean[at[1]], "y"), H100)
    text = codegen.emit(schedule.lower(kernel, schedule.default(kernel, H100), H100), H100).text
    assert ("long long" in text) == wide


def test_source_lines_lead_back_to_the_loop_ir():
    program = program_of(lambda i: arith.apply("exp", X[i * 2]))
    source, listing = codegen.emit(program, T4), format_program(program).lines
    (number,) = [n for n, line in enumerate(source.text.splitlines(), 1) if "expf(" in line]
    assert "exp(" in listing[source.ir_lines[number] - 1].text


def test_only_kernels_that_wait_for_their_predecessor_say_so():
    program = program_of(lambda i: X[i])
    assert "griddepcontrol" not in codegen.emit(program, T4).text
    ptx = ptx_of(program, H100)
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") and "ld.global.nc" not in ptx
