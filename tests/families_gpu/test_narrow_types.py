"""bfloat16 and the 4-bit integers in CUDA C and OpenCL C."""

import re

import ml_dtypes
import numpy as np
import pytest

from compiler import codegen, link, runtime
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import BFLOAT16, FLOAT32, DType
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Loop, Program
from compiler.targets.profiles import PROFILES


def program_of(source, dtype, value, lanes):
    out, builder = Buffer("y", dtype, 32 * lanes), Builder()
    with builder.loop("thread", 32, Loop.THREAD_X) as thread, builder.loop("lane", lanes, Loop.VECTOR) as lane:
        builder.store(out, thread * lanes + lane, arith.cast(value(thread * lanes + lane), dtype))
    return Program(Kernel("case", (source,), (out,), (), (), ()), (builder.finish("run"),))


def ptx_of(program, name):
    return link.assemble(codegen.emit(program, PROFILES[name], "k_"), PROFILES[name], listing=True).assembly


@pytest.mark.parametrize("dtype", [DType.INT4, DType.UINT4])
@pytest.mark.parametrize(("lanes", "shift"), [(1, 0), (4, 3), (8, 8), (32, 32)])
def test_nibbles_are_read_at_any_place_and_width(dtype, lanes, shift, opencl):
    x = Buffer("x", dtype, 32 * lanes + shift, constant=True)
    program = program_of(x, FLOAT32, lambda i: arith.select(i < 31 * lanes, x[i + shift], 5), lanes)
    values = np.random.default_rng(0).integers(*dtype.limits, x.size, endpoint=True)
    (got,) = runtime.run_program(program, opencl.target, [values.astype(dtype.numpy)], opencl)
    np.testing.assert_array_equal(got, [*values[shift : shift + 31 * lanes], *[5] * lanes])
    if lanes == 32:
        assert len(re.findall(r"ld\.global", ptx_of(program, "t4"))) == 1


def test_bfloat16_rounds_to_the_nearest_and_ties_to_even(opencl):
    x = Buffer("x", FLOAT32, 128)
    bits = np.random.default_rng(0).integers(0, 2**32, 128, np.uint32)
    bits[:8] = 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0xFF800000, 0x00008000, 0x00018000
    program = program_of(x, BFLOAT16, lambda i: x[i], 4)
    (got,) = runtime.run_program(program, opencl.target, [bits.view(np.float32)], opencl)
    with np.errstate(invalid="ignore"):
        wanted = bits.view(np.float32).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))
    assert "cvt.rn.bf16" in ptx_of(program, "h100") and "bf16" not in ptx_of(program, "t4")
