"""A kernel for each type that applies every operation to awkward values."""

from itertools import product

import ml_dtypes
import numpy as np

from compiler import reference, runtime, schedule
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import BOOL, INDEX, INT64, DType
from compiler.ir.expr import Var
from compiler.ir.kernel import Kernel, Write

DTYPES = [dtype for dtype in DType if dtype is not INDEX and not dtype.is_nibble]
_UNARY = {*arith.MATHS, "neg", "abs", "not"}


def _awkward(dtype):
    if dtype.is_float:
        return [0.0, -0.25, 0.5, 1.0, -1.5, 2.5, 3.5, -7.75, 9.125, 100.0, np.inf, np.nan]
    low, high = dtype.limits
    return [value for value in (low, low + 1, -7, -1, 0, 1, 2, 3, 9, 70, high - 1, high) if low <= value <= high]


def _values(dtype, a, b):
    for op in sorted(arith.OPERATIONS.keys() - {"select", "size", "cast", "bitcast", "word"}):
        # These are defined on floats only through other operations.
        if dtype.is_float and op in ("floordiv", "floormod"):
            continue
        try:
            yield op, arith.apply(op, *([a] if op in _UNARY else [a, b, a] if op == "fma" else [a, b]))
        except TypeError:
            continue
    modest = arith.select((a > 0) & (a < 120), a, 0) if dtype.is_float else a
    for other in DTYPES:
        yield f"cast to {other}", arith.cast(modest if other.is_integer else a, other)
        if other.bytes == dtype.bytes and BOOL not in (dtype, other):
            yield f"bitcast to {other}", arith.bitcast(a, other)
    yield "constants", arith.select(arith.equal(a, b), arith.lowest(dtype), arith.highest(dtype))
    if dtype.is_float:
        yield "clamp", arith.clamp(modest, 0.75, 3)
    elif dtype in (DType.INT8, DType.UINT16, DType.INT32):
        i, j = arith.cast(a, INDEX), arith.cast(b, INDEX)
        for op in ("floordiv", "floormod", "div", "rem", "mul", "sub", "min"):
            yield f"index {op}", arith.cast(arith.apply(op, i, j), INT64)
        yield "index by constants", arith.cast(i // 7 * 5_000_000 + j % 6, INT64)


def check_operations(dtype, device):
    pairs = np.array(list(product(_awkward(dtype), repeat=2)), dtype=object).astype(dtype.numpy)
    at = Var("i0", len(pairs))
    a, b = (Buffer(name, dtype, len(pairs)) for name in ("in0", "in1"))
    values = dict(_values(dtype, a[at], b[at]))
    # One output for each type keeps within the number of parameters that a kernel may have.
    groups = {kind: [name for name, value in values.items() if value.dtype is kind] for kind in DTYPES}
    groups = {Buffer(f"out_{kind}", kind, len(names) * len(pairs)): names for kind, names in groups.items()}
    writes = [
        Write(out, at + n * len(pairs), values[name]) for out, names in groups.items() for n, name in enumerate(names)
    ]
    kernel = Kernel("operations", (a, b), tuple(groups), (at,), (), tuple(writes))
    record = next(c.schedule for c in schedule.candidates(kernel, device.target) if c.schedule.knobs["vector"] == 1)
    inputs = [pairs[:, 0].copy(), pairs[:, 1].copy()]
    outputs = runtime.run_program(schedule.lower(kernel, record, device.target), device.target, inputs, device)
    for (out, names), got, wanted in zip(groups.items(), outputs, reference.run_kernel(kernel, inputs)):
        for name, row, expected in zip(names, got.reshape(len(names), -1), wanted.reshape(len(names), -1)):
            if out.dtype.is_float:
                precision = ml_dtypes.finfo(out.dtype.numpy)
                row, expected = row.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(row, expected, 6 * float(precision.eps), float(precision.tiny), err_msg=name)
            else:
                np.testing.assert_array_equal(row, expected, err_msg=name)
