"""Small chains of attention that reach each path of the fused families, and inputs that mask whole rows."""

import ml_dtypes
import numpy as np

from compiler import graph
from compiler.ir.chain import Chain
from compiler.ir.dtype import DType
from tests.onnx import models

_CLEARING = "n = IsNaN(p)  c = Where(n, zero, p)  y = MatMul(c, v)"
_MASKS = {
    "none": "m = Identity(s)",
    "bias": "m = Add(s, bias)",
    "keep": "m = Where(keep, s, never)",
    "band": "m = Where(band, s, never)",
    "padded": "both = And(band, unpadded)  lowered = Where(both, zero, lowest)  m = Add(s, lowered)",
    "cap": "t = Tanh(s)  m = Mul(t, five)",
}


def attention(target, queries, keys, depth=24, columns=24, mask="none", group=1, band=None, dtype="float", end=""):
    """Two heads of keys. `end` follows the softmax `p`, and gives `y`."""
    numpy = DType("float32" if dtype == "float" else dtype).numpy.type
    given = {"bias": f", {dtype}[{queries},{keys}] bias", "keep": f", bool[{queries},{keys}] keep"}.get(mask, "")
    given += f", bool[2,1,1,{keys}] unpadded" * (mask == "padded")
    text = f"""({dtype}[2,{group},{queries},{depth}] q, {dtype}[2,1,{keys},{depth}] k, {dtype}[2,1,{keys},{columns}] v
        {given}) => ({dtype}[?,?,?,?] y) {{
        kt = Transpose<perm=[0,1,3,2]>(k)  d = MatMul(q, kt)  s = Mul(d, scale)  {_MASKS[mask]}
        p = Softmax(m)  {end or "y = MatMul(p, v)"} }}"""
    constants = {"scale": numpy(0.3), "never": numpy(-np.inf), "five": numpy(5), "zero": numpy(0)}
    constants["lowest"] = ml_dtypes.finfo(numpy).min
    if band:
        offsets = np.arange(keys) - np.arange(queries)[:, None]
        constants["band"] = (band[0] <= offsets) & (offsets <= band[1])
    calls = graph.build(models.read(models.model(text, **constants)).workloads[0], target).calls
    return next(call.kernel for call in calls if isinstance(call.kernel, Chain))


CASES = {
    "primes": {"queries": 101, "keys": 149, "depth": 13, "columns": 37},
    "bias": {"queries": 64, "keys": 141, "mask": "bias"},
    "keep": {"queries": 35, "keys": 139, "mask": "keep", "end": "o = MatMul(p, v)  y = Transpose<perm=[0,1,3,2]>(o)"},
    "cleared": {"queries": 19, "keys": 40, "mask": "keep", "end": _CLEARING},
    "causal": {"queries": 150, "keys": 150, "mask": "band", "band": (-999, 0), "group": 2},
    "padded": {"queries": 150, "keys": 150, "mask": "padded", "band": (-999, 0)},
    "window": {"queries": 170, "keys": 203, "mask": "band", "band": (-20, 33)},
    "one query": {"queries": 1, "keys": 300, "group": 7, "dtype": "float16"},
    "few capped queries": {"queries": 3, "keys": 5, "group": 3, "mask": "cap"},
}


def inputs_of(chain, mask):
    """The masks hide all of one row, all but the end of another, and lower a third as far as can be."""
    rng, arrays = np.random.default_rng(0), []
    for buffer in chain.inputs:
        name, values = chain.labels[buffer.name][0], 2 * rng.standard_normal(buffer.size)
        if name in ("keep", "bias"):
            values = values.reshape(mask)
            lowest = float(ml_dtypes.finfo(buffer.dtype.numpy if name == "bias" else np.float32).min)
            values[1], values[2, :-1], values[3] = -np.inf, -np.inf, lowest
            values = values > 0 if name == "keep" else values
        elif name == "unpadded":  # the first head on the right, and the second on the left
            values = np.stack([np.arange(mask[1]) < 90, np.arange(mask[1]) > 70])
        elif name == "q":
            values /= 8 if buffer.dtype.bytes == 2 else 1  # the reference rounds each score
            values[-1] = np.nan
        arrays.append(values.astype(buffer.dtype.numpy).reshape(-1))
    return arrays
