"""NumPy arrays of the types that NumPy lacks. To it they are raw bytes, of the kind "V", and it saves them as that."""

import numpy as np

from compiler.ir.dtype import BFLOAT16, DType

_KINDS = {BFLOAT16.numpy: "f", DType.INT4.numpy: "i", DType.UINT4.numpy: "u"}


def kind(dtype: np.dtype | str) -> str:
    """`dtype.kind`, in which bfloat16 is a float and the types of four bits are integers."""
    dtype = np.dtype(dtype)
    return _KINDS.get(dtype, dtype.kind)


def is_float(array: np.ndarray) -> bool:
    return kind(array.dtype) == "f"


def saved_type(found: np.dtype, wanted: DType) -> np.dtype:
    """The type of an array in a .npy file. Raw elements are of the type that is wanted, and so are bfloat16's bits."""
    is_raw = found.kind == "V" and found.names is None and wanted.numpy in _KINDS and found.itemsize == wanted.bytes
    return wanted.numpy if is_raw or (found == np.uint16 and wanted is BFLOAT16) else found
