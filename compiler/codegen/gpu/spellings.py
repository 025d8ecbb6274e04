"""How CUDA C, PTX and OpenCL C spell each element type."""

from typing import NamedTuple

from compiler.ir.dtype import DType


class Spelling(NamedTuple):
    cuda: str
    opencl: str


class Float(NamedTuple):
    """A float that both languages compute in."""

    suffix: str  # of its literals, and of CUDA's maths functions
    bits: DType  # the integer of its width
    cuda_bits: str  # that integer, in the names of CUDA's reinterpreting functions
    ptx: str
    constraint: str  # for inline PTX
    opencl_extension: str | None = None


class NarrowFloat(NamedTuple):
    """A float that is kept as its bits, since neither language has the type without a header or an extension."""

    name: str  # in the names of its conversions
    ptx: str
    opencl_widen: str  # returns the value of `bits`
    opencl_narrow: str  # sets `bits` to the nearest to `value`


TYPES = {
    DType.BOOL: Spelling("unsigned char", "uchar"),
    DType.INT8: Spelling("signed char", "char"),
    DType.INT16: Spelling("short", "short"),
    DType.INT32: Spelling("int", "int"),
    DType.INT64: Spelling("long long", "long"),
    DType.UINT8: Spelling("unsigned char", "uchar"),
    DType.UINT16: Spelling("unsigned short", "ushort"),
    DType.UINT32: Spelling("unsigned int", "uint"),
    DType.UINT64: Spelling("unsigned long long", "ulong"),
    DType.FLOAT16: Spelling("unsigned short", "ushort"),
    DType.FLOAT32: Spelling("float", "float"),
    DType.FLOAT64: Spelling("double", "double"),
    DType.INDEX: Spelling("long long", "long"),
}
FLOATS = {
    DType.FLOAT32: Float("f", DType.UINT32, "int", "f32", "f"),
    DType.FLOAT64: Float("", DType.UINT64, "longlong", "f64", "d", opencl_extension="cl_khr_fp64"),
}
NARROW_FLOATS = {
    DType.FLOAT16: NarrowFloat(
        "half", "f16", "return vload_half(0, (const half *)&bits);", "vstore_half_rte(value, 0, (half *)&bits);"
    ),
}
