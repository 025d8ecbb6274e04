"""The LLVM printer: every operation against NumPy, vector maths, guarded accesses, and the other instruction sets."""

import ctypes
import math
import mmap
import re
from dataclasses import replace

import numpy as np
import pytest

from compiler import codegen, link, reference, runtime
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, DType
from compiler.ir.expr import Var
from compiler.ir.kernel import Kernel, Write
from compiler.ir.loop import Loop, Program
from compiler.ir.printer import format_program
from compiler.ir.rewrite import loads, substitute
from compiler.link.plan import Module, used_buffers
from compiler.runtime.backend import single_plan
from compiler.runtime.session import Session
from compiler.targets.cpus import X86
from compiler.targets.profiles import PROFILES, parse_target

STORED = [dtype for dtype in DType if dtype is not INDEX and not dtype.is_nibble]
UNARY = {*arith.MATHS, "neg", "abs", "not"}


@pytest.fixture(scope="module")
def host():
    return replace(runtime.find_device("cpu").target, threads=1)


@pytest.fixture(scope="module", params=["native", "baseline"])
def target(request, host):
    plain = request.param == "baseline" and host.triple == X86
    return parse_target("llvm -mcpu=x86-64")[0] if plain else host


def elementwise(count, values_at, lanes=8):
    """A program that stores each of `values_at(i)` in an output of its own."""
    i, b = Var("i0", count), Builder()
    values = values_at(i)
    writes = tuple(Write(Buffer(f"out{n}", value.dtype, count), i, value) for n, value in enumerate(values))
    with b.loop("step", count // lanes) as step, b.loop("lane", lanes, Loop.VECTOR) as lane:
        for write in writes:
            b.store(write.buffer, step * lanes + lane, substitute(write.value, {i: step * lanes + lane}))
    inputs = tuple(sorted({load.buffer for load in loads(*values)}, key=lambda buffer: buffer.name))
    return Program(Kernel("test", inputs, tuple(w.buffer for w in writes), (i,), (), writes), (b.finish("run"),))


def edge_values(dtype):
    if dtype.is_float:
        return np.array([0, 0.5, -0.5, 1, -1.5, 2.5, 100.75, -7.25, 0.1, np.nan, np.inf, -np.inf], dtype.numpy)
    low, high = dtype.limits
    return np.array([v % 2**64 for v in (0, 1, -1, 2, -3, 7, 9, 33, 70, low, high, low + 1)], "u8").astype(dtype.numpy)


def every_operation(dtype):
    x, y = Buffer("in0", dtype, 144), Buffer("in1", dtype, 144)

    def values_at(i):
        values = [arith.select(arith.equal(x[i], y[i]), x[0], y[i])]
        composite = {"floordiv", "floormod"} if dtype.is_float else set()
        for op in sorted(arith.OPERATIONS.keys() - {"select", "size", "cast", "bitcast", "word"} - composite):
            operands = [x[i]] if op in UNARY else [x[i], y[i], x[i]] if op == "fma" else [x[i], y[i]]
            try:
                values.append(arith.apply(op, *operands))
            except TypeError:
                continue
        if dtype.is_integer:
            values += [x[i] // 7, x[i] % 7]
        finite = arith.select(x[i] > 0, arith.minimum(x[i], 120), 0) if dtype.is_float else x[i]
        values += [
            arith.cast(arith.cast(finite, nibble), FLOAT32)
            for nibble in (DType.INT4, DType.UINT4)
            if not dtype.is_float
        ]
        return values + [arith.cast(x[i] if to.is_float else finite, to) for to in STORED]

    return elementwise(144, values_at, lanes=4)


@pytest.mark.parametrize("dtype", STORED)
def test_operations_match_the_reference(dtype, target):
    program, edges = every_operation(dtype), edge_values(dtype)
    inputs = [np.repeat(edges, len(edges)), np.tile(edges, len(edges))]
    expected = reference.run_kernel(program.kernel, inputs)
    for write, got, want in zip(program.kernel.writes, runtime.run_program(program, target, inputs), expected):
        if write.value.dtype.is_float:
            types = dtype, write.value.dtype
            tolerance = 8e-3 if BFLOAT16 in types else 2e-3 if FLOAT16 in types else 2e-6
            np.testing.assert_allclose(
                got.astype(np.float64), want.astype(np.float64), tolerance, tolerance, err_msg=repr(write.value)
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=repr(write.value))


@pytest.mark.parametrize("lanes", [1, 3, 8, 48])
@pytest.mark.parametrize("dtype", [DType.UINT8, DType.INT8])
def test_a_float_saturates_to_the_nearest_byte(dtype, lanes, target):
    x = Buffer("in0", FLOAT32, 96)

    def values_at(i):
        whole = arith.cast(arith.apply("round", arith.clamp(x[i], *dtype.limits)), DType.INT32)
        return [arith.cast(whole, dtype), arith.cast(arith.cast(whole, dtype), FLOAT32), whole]

    numbers = np.resize(np.float32([0.5, 1.5, -0.5, -1.5, 0.3, 127.5, -128.5, 254.5, 255.5, 4e4, -4e4, 3e9, -3e9]), 96)
    for got in runtime.run_program(elementwise(96, values_at, lanes), target, [numbers]):
        np.testing.assert_array_equal(got, np.rint(numbers).clip(*dtype.limits))


@pytest.mark.parametrize("profile", ["avx512", "neon"])
def test_other_instruction_sets_need_nothing_but_libm(profile):
    for dtype in (FLOAT16, BFLOAT16, DType.INT8, BOOL):
        source = codegen.emit(every_operation(dtype), PROFILES[profile])
        assert not re.search(r"\b__\w+", link.assemble(source, PROFILES[profile], listing=True).assembly)


@pytest.mark.parametrize(
    ("op", "exact", "most"),
    [
        ("exp", np.exp, 2),
        ("log", np.log, 2),
        ("tanh", np.tanh, 7),
        ("erf", np.vectorize(math.erf), 7),
        ("exp2", np.exp2, 2),
        ("log2", np.log2, 3),
        ("log10", np.log10, 3),
    ],
)
def test_vector_maths_is_accurate_over_the_whole_range(op, exact, most, target):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73]
    spread = [rng.integers(0, 2**32, 40_000, "u4").view("f4"), rng.uniform(-110, 90, 20_000), rng.normal(0, 2, 40_000)]
    x = np.concatenate([part.astype("f4") for part in (np.array(special), *spread)])
    source = Buffer("in0", FLOAT32, x.size)
    (got,) = runtime.run_program(elementwise(x.size, lambda i: [arith.apply(op, source[i])]), target, [x])
    with np.errstate(all="ignore"):
        want = exact(x.astype("f8"))
        rounded = want.astype("f4")
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        assert (np.abs(got - want) / np.spacing(np.abs(rounded)))[finite].max() <= most
    if op in ("tanh", "erf"):
        np.testing.assert_array_equal(got[np.abs(x) > 10], np.sign(x[np.abs(x) > 10]))


def test_float16_conversions_are_exact(target):
    halves = np.arange(2**16, dtype="u2").view("f2")
    with np.errstate(all="ignore"):
        ties = (halves.astype("f8") + np.roll(halves, -1)) / 2
        ties[0x7BFF] = 65520
        inputs = [halves, ties.astype("f4"), ties * (1 + 2.0**-40)]
        expected = [halves.astype("f4"), inputs[1].astype("f2"), inputs[2].astype("f2")]
    pairs = [(Buffer(f"in{n}", dtype, 2**16), to) for n, (dtype, to) in enumerate(CONVERSIONS)]
    program = elementwise(2**16, lambda i: [arith.cast(buffer[i], to) for buffer, to in pairs])
    for got, want in zip(runtime.run_program(program, target, inputs), expected, strict=True):
        np.testing.assert_array_equal(got, want)


CONVERSIONS = [(FLOAT16, FLOAT32), (FLOAT32, FLOAT16), (FLOAT64, FLOAT16)]


def between_forbidden_pages():
    """A page of float32 whose neighbours fault when they are touched."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), "f4")
    for page in (0, 2):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    return memory[mmap.PAGESIZE // 4 : mmap.PAGESIZE // 2]


@pytest.mark.parametrize("lanes", [1, 3, 8, 96])
def test_guarded_loads_stay_inside_their_buffer(lanes, target):
    data = between_forbidden_pages()
    data[:] = np.arange(1, data.size + 1)
    x, count = Buffer("in0", FLOAT32, data.size), (data.size // 96 + 2) * 96

    def values_at(i):
        places = [i - 5, i * 2 - 7, i * 19 - 40, data.size + 3 - i, i // 3 * 5 - 9, i // lanes * 99 - 99, i * i - 50]
        inside = [(place >= 0) & (place < data.size) for place in places]
        guarded = [arith.select(condition, x[place], 0) for condition, place in zip(inside, places)]
        return [*guarded, arith.select(~inside[0], -1, x[places[0]] * 2)]

    program = elementwise(count, values_at, lanes)
    memory = {x: data, **{buffer: np.empty(count, "f4") for buffer in program.kernel.outputs}}
    module = Module(program, link.assemble(codegen.emit(program, target), target), "")
    session = Session(single_plan(module, target), 1)
    session.run([memory[buffer].ctypes.data for buffer in used_buffers(program)])
    session.close()
    for buffer, want in zip(program.kernel.outputs, reference.run_kernel(program.kernel, [data])):
        np.testing.assert_array_equal(memory[buffer], want)


@pytest.mark.parametrize("step", [1, 3])
def test_a_branch_that_differs_between_lanes_masks_its_stores(step, target):
    x, y, b = Buffer("in0", FLOAT32, 32), Buffer("out0", FLOAT32, 32 * step), Builder()
    with b.loop("piece", 4) as piece, b.loop("lane", 8, Loop.VECTOR) as lane:
        i, held = piece * 8 + lane, b.allocate("held", FLOAT32, 8)
        with b.either(x[i] < 0) as sides:
            for negative in sides:
                b.store(held, lane, -x[i] if negative else x[i] * 2)
        with b.when(i < 27):
            b.store(y, i * step, held[lane])
    data = np.random.default_rng(0).normal(size=32).astype("f4")
    want = np.full(y.size, np.nan, "f4")
    want[: 27 * step : step] = np.where(data < 0, -data, data * 2)[:27]
    program = Program(Kernel("test", (x,), (y,), (), (), ()), (b.finish("run"),))
    np.testing.assert_array_equal(runtime.run_program(program, target, [data])[0], want)


def test_source_lines_lead_to_their_statement(host):
    x = Buffer("in0", FLOAT32, 64)
    program = elementwise(64, lambda i: [x[i] + 1, arith.apply("sqrt", x[i])])
    source, listing = codegen.emit(program, host, "p_"), format_program(program)
    number = next(n for n, line in enumerate(source.text.splitlines(), 1) if "= call" in line and "sqrt" in line)
    assert listing.lines[source.ir_lines[number] - 1].text.strip().startswith("out1[")
    assert 'define void @"p_run"' in source.text
