"""Element types, one row each."""

from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np


class TypeKind(StrEnum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"


class _Traits(NamedTuple):
    kind: TypeKind
    bits: int  # in memory
    storage: type[np.generic]  # what arrays hold it in; a cast to this must round or wrap as the type does
    fraction_bits: int = 0  # of a float, whose other bits are its sign and its exponent
    working: str | None = None  # the wider type that arithmetic is carried out in, if any


class DType(StrEnum):
    """A scalar type, equal to its name. INDEX is an exact integer whose width the code generator picks.

    A type of four bits takes a byte in NumPy. In a buffer, which must be constant, two share a byte, the first lowest.
    """

    BOOL = "bool", _Traits(TypeKind.BOOL, 8, np.bool_)
    INT4 = "int4", _Traits(TypeKind.SIGNED, 4, ml_dtypes.int4, working="int8")
    INT8 = "int8", _Traits(TypeKind.SIGNED, 8, np.int8)
    INT16 = "int16", _Traits(TypeKind.SIGNED, 16, np.int16)
    INT32 = "int32", _Traits(TypeKind.SIGNED, 32, np.int32)
    INT64 = "int64", _Traits(TypeKind.SIGNED, 64, np.int64)
    UINT4 = "uint4", _Traits(TypeKind.UNSIGNED, 4, ml_dtypes.uint4, working="uint8")
    UINT8 = "uint8", _Traits(TypeKind.UNSIGNED, 8, np.uint8)
    UINT16 = "uint16", _Traits(TypeKind.UNSIGNED, 16, np.uint16)
    UINT32 = "uint32", _Traits(TypeKind.UNSIGNED, 32, np.uint32)
    UINT64 = "uint64", _Traits(TypeKind.UNSIGNED, 64, np.uint64)
    FLOAT16 = "float16", _Traits(TypeKind.FLOAT, 16, np.float16, fraction_bits=10, working="float32")
    BFLOAT16 = "bfloat16", _Traits(TypeKind.FLOAT, 16, ml_dtypes.bfloat16, fraction_bits=7, working="float32")
    FLOAT32 = "float32", _Traits(TypeKind.FLOAT, 32, np.float32, fraction_bits=23)
    FLOAT64 = "float64", _Traits(TypeKind.FLOAT, 64, np.float64, fraction_bits=52)
    INDEX = "index", _Traits(TypeKind.SIGNED, 64, np.int64)

    def __new__(cls, name: str, *_: _Traits) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(self, name: str, *row: _Traits) -> None:
        (traits,) = row  # variadic only so that type checkers accept the lookup `DType(name)`
        self.kind: TypeKind = traits.kind
        self.bits: int = traits.bits
        self.bytes: int = -(-traits.bits // 8)
        self.numpy: np.dtype[Any] = np.dtype(traits.storage)
        self.is_float: bool = traits.kind is TypeKind.FLOAT
        self.is_narrow_float: bool = self.is_float and traits.working is not None  # stored, but never computed in
        self.is_integer: bool = traits.kind in (TypeKind.SIGNED, TypeKind.UNSIGNED)
        self.is_narrow_integer: bool = self.is_integer and traits.bits <= 16  # as quantised values are
        self.is_nibble: bool = traits.bits == 4
        self.is_signed: bool = traits.kind in (TypeKind.SIGNED, TypeKind.FLOAT)
        self.fraction_bits: int = traits.fraction_bits
        self.exponent_bits: int = traits.bits - 1 - traits.fraction_bits if self.is_float else 0
        lowest = -(1 << traits.bits - 1) if self.is_signed else 0
        self.limits: tuple[int, int] = (lowest, lowest + (1 << traits.bits) - 1) if self.is_integer else (0, 1)
        self._working: str = traits.working or name

    @cached_property
    def working(self) -> "DType":
        """The type that arithmetic on this one is carried out in."""
        return DType(self._working)

    @property
    def largest(self) -> float:
        """The greatest finite value."""
        if not self.is_float:
            return self.limits[1]
        return (2 - 2.0**-self.fraction_bits) * 2.0 ** ((1 << self.exponent_bits - 1) - 1)

    def bit_pattern(self, value: float) -> int:
        """The bits that stand for `value` in memory."""
        return int(self.numpy.type(value).view(f"u{self.bytes}"))


BOOL, INDEX, INT32, INT64 = DType.BOOL, DType.INDEX, DType.INT32, DType.INT64
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64
INT8, UINT8 = DType.INT8, DType.UINT8
