"""Each scalar operation on arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.ir.dtype import DType


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _count(b: np.ndarray) -> np.ndarray:
    return b & (8 * b.dtype.itemsize - 1)


_SAME_NAME = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos", "tan", "sinh", "cosh", "floor", "ceil")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_SAME_NAME, "exp2", "log2", "log10", "trunc", "abs", "add")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")},
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "loose_min": np.minimum,
    "loose_max": np.maximum,
    "rough_exp2": np.exp2,
    "rough_reciprocal": np.reciprocal,
    "select": np.where,
    "size": np.clip,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "round": np.rint,
    "erf": _erf,
    "shl": lambda a, b: a << _count(b),
    "shr": lambda a, b: a >> _count(b),
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
}


def stored(value: Any, dtype: DType) -> np.ndarray:
    """`value` rounded to `dtype`, held in the type that arithmetic on it uses."""
    return np.asarray(value).astype(dtype.numpy, copy=False).astype(dtype.working.numpy, copy=False)


def operate(op: str, operands: list[np.ndarray], source: DType, result: DType) -> np.ndarray:
    if op == "cast":
        return stored(operands[0], result)
    if op == "bitcast":
        return stored(operands[0].astype(source.numpy).view(result.numpy), result)
    if op == "word":
        parts = np.stack(np.broadcast_arrays(*operands), -1).astype(source.numpy, order="C")
        return parts.view(result.numpy)[..., 0]
    return np.asarray(_FUNCTIONS[op](*operands), result.working.numpy)
