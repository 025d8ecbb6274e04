"""The rows of element types agree with NumPy, and every code generator can spell them."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from compiler.codegen.gpu.spellings import FLOATS, NARROW_FLOATS, TYPES
from compiler.codegen.llvm.function import element_type
from compiler.codegen.llvm.narrow_floats import CONVERSIONS
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32, FLOAT64, INT32, DType
from compiler.ir.expr import Var


@pytest.mark.parametrize("dtype", DType)
def test_a_row_describes_its_storage(dtype):
    assert dtype.bytes == dtype.numpy.itemsize
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        assert (dtype.exponent_bits, dtype.fraction_bits, dtype.largest) == (info.nexp, info.nmant, float(info.max))
    elif dtype.is_integer:
        assert dtype.limits == (ml_dtypes.iinfo(dtype.numpy).min, ml_dtypes.iinfo(dtype.numpy).max)


@pytest.mark.parametrize("dtype", DType)
def test_a_type_is_its_name(dtype):
    assert DType(str(dtype)) is dtype and pickle.loads(pickle.dumps(dtype)) is dtype


def test_every_type_has_its_spellings():
    narrow = {dtype for dtype in DType if dtype.is_narrow_float}
    native = {dtype for dtype in DType if dtype.is_float} - narrow
    assert TYPES.keys() == set(DType)
    assert NARROW_FLOATS.keys() == CONVERSIONS.keys() == narrow
    assert FLOATS.keys() == native == {dtype for dtype in DType if not element_type(dtype).startswith("i")}
    assert all(dtype.working in native and arith.holds(dtype.working, Var("x", dtype=dtype)) for dtype in narrow)


def test_a_float_holds_only_floats_that_are_no_wider():
    single = Var("x", dtype=FLOAT32)
    assert [arith.holds(dtype, single) for dtype in (FLOAT16, FLOAT32, FLOAT64, INT32)] == [False, True, True, False]


def test_a_value_is_encoded_as_memory_holds_it():
    assert (FLOAT16.bit_pattern(-2.0), FLOAT32.bit_pattern(np.inf), DType.INT8.bit_pattern(-1)) == (
        0xC000,
        0x7F800000,
        0xFF,
    )
