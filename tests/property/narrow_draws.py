"""A random quantised ONNX graph under construction, with the bounds of every tensor at each size that it runs at.

ONNX Runtime is no reference here: its sums of bytes saturate, and it rounds activations to suit narrow weights.
"""

import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx

from tests.onnx.models import model
from tests.property.bounds import SINGLE, Bounds
from tests.property.graph_draws import Unfit

MOST_ELEMENTS = 110_000
MOST_DOUBT = 0.08  # of a tensor's spread: bounds that are wider on average would let a fault through
HALF, BRAIN = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
ROUNDING = {None: SINGLE, "fp16": 2.0**-11, "bf16": 2.0**-8, HALF: 2.0**-11, BRAIN: 2.0**-8}


@dataclass(frozen=True)
class Answer:
    """A tensor at one size."""

    name: str
    dtype: np.dtype
    bounds: Bounds

    @property
    def array(self):
        return self.bounds.mid.astype(self.dtype)

    def assert_matches(self, got):
        mid, radius = self.bounds.mid, self.bounds.radius
        assert (got.dtype, got.shape) == (self.dtype, mid.shape), f"{self.name} is {got.dtype}{got.shape}"
        wrong = ~(np.abs(got.astype(np.float64) - mid) <= radius)
        assert not wrong.any(), (
            f"{self.name} is wrong in {wrong.sum()} places of {list(mid.shape)}, first at "
            f"{np.argwhere(wrong)[0].tolist()}: {got[wrong][:4]} for {mid[wrong][:4]}, within {radius[wrong][:4]}"
        )


@dataclass(eq=False)
class Value:
    name: str
    dtype: np.dtype
    bounds: list[Bounds]
    dims: tuple = ()  # as an input declares them
    operands: list = field(default_factory=list)
    text: str = ""  # of the node that computes it
    # Of integers that stand for floats:
    scale: "Value | None" = None
    zero: "Value | None" = None
    real: "Value | None" = None  # a DequantizeLinear that readers may share

    @property
    def each(self):
        return [Answer(self.name, self.dtype, bounds) for bounds in self.bounds]

    @property
    def shape(self):
        """An extent that varies is None."""
        return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*[b.mid.shape for b in self.bounds]))

    @property
    def array(self):
        return self.each[0].array

    def assert_matches(self, got):
        self.each[0].assert_matches(got)

    def declared(self):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(self.dtype)).lower()
        dims = self.dims or ["?" if extent is None else extent for extent in self.shape]
        return f"{kind}[{', '.join(map(str, dims))}] {self.name}" if dims else f"{kind} {self.name}"


class NarrowDrawing:
    """A node is written only if an output needs it, so one layer may be drawn in floats and then spelt otherwise."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(f"narrow {seed}"), np.random.default_rng(seed)
        self.order = [0, 1, 2] if self.rng.random() < 0.3 else [0]
        self.dtype, self.precision = np.dtype(np.float32), None
        self.ranges, self.state, self._sizes = {}, {}, {}
        self.values, self.outputs = [], []

    def chance(self, share):
        return self.rng.random() < share

    def dimension(self, fixed, spans):
        """An extent, or in a draw with ranges a name."""
        if len(self.order) == 1 or not spans:
            return self.rng.choice(fixed)
        name, (low, high) = f"d{len(self.ranges)}", self.rng.choice(spans)
        self.ranges[name], self._sizes[name] = (low, high), self.rng.sample([low, self.rng.randint(low, high), high], 3)
        return name

    def sizes(self, size):
        return {name: each[size] for name, each in self._sizes.items()}

    @property
    def rounding(self):
        """How far storing a float may move it."""
        return max(ROUNDING[self.precision], ROUNDING.get(self.dtype, SINGLE))

    def _value(self, prefix, dtype, bounds, **more):
        self.values.append(Value(f"{prefix}{len(self.values)}", np.dtype(dtype), bounds, **more))
        return self.values[-1]

    def input(self, dims, dtype, make):
        shapes = [[self.sizes(size).get(extent, extent) for extent in dims] for size in self.order]
        return self._value("x", dtype, [Bounds.exact(make(shape).astype(dtype)) for shape in shapes], dims=tuple(dims))

    def constant(self, array, dtype=None):
        array = np.asarray(array).astype(dtype or self.dtype)
        return self._value("c", array.dtype, [Bounds.exact(array)] * len(self.order))

    def integers(self, shape, dtype):
        """Sometimes only the extremes, at which sums of pairs of products overflow 16 bits."""
        low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
        if self.chance(0.2):
            return self.numbers.choice([low, high, high, high - 1], shape)
        return self.numbers.integers(low, high, shape, endpoint=True)

    def node(self, op, operands, function, dtype=None, roundings=2, **attributes):
        """`function` takes the bounds of the operands that are present. Raises Unfit."""
        present, dtype = list(filter(None, operands)), np.dtype(dtype or self.dtype)
        bounds = [function(*[value.bounds[size] for value in present]) for size in self.order]
        if not all(0 < one.mid.size <= MOST_ELEMENTS * 4 for one in bounds):
            raise Unfit
        if dtype.kind == "f" or dtype == BRAIN:
            floor = Bounds(0, 2.0**-24 * (dtype == HALF or self.precision == "fp16"))  # its subnormals
            bounds = [one.rounded(roundings * self.rounding) + floor for one in bounds]
        return self.spelt(self._value("t", dtype, bounds), op, operands, **attributes)

    def spelt(self, value, op, operands, **attributes):
        """The same value, from another node."""
        listed = ", ".join(f"{key}={item!r}".replace("'", '"') for key, item in attributes.items())
        arguments = ", ".join(one.name if one else "" for one in operands).removesuffix(", ")
        value.text = f"{value.name} = {op.replace('ms.', 'com.microsoft.')}{f'<{listed}>' * bool(listed)}({arguments})"
        value.operands = list(filter(None, operands))
        return value

    def usable(self, value):
        mid, radius = (np.concatenate([getattr(b, part).ravel() for b in value.bounds]) for part in ("mid", "radius"))
        is_large = max(one.mid.size for one in value.bounds) > MOST_ELEMENTS or np.abs(mid).max() > 2e4
        if is_large or not radius.mean() < MOST_DOUBT * mid.std():
            raise Unfit
        return value

    def finish(self):
        needed = set(self.outputs)
        for value in reversed(self.values):
            needed.update(value.operands if value in needed else ())
        while missing := {one for value in needed for one in value.operands} - needed:
            needed |= missing
        self.outputs = list(dict.fromkeys(self.outputs))
        self.inputs, self.constants, self.results = (
            [value for value in self.values if value in needed and value.name[0] == prefix] for prefix in "xct"
        )

    def _source(self):
        inputs, outputs = (", ".join(value.declared() for value in side) for side in (self.inputs, self.outputs))
        lines = [f"  {value.text}  # {value.dtype}{list(value.shape)}\n" for value in self.results if value.text]
        return f"({inputs}) => ({outputs}) {{\n{''.join(lines)}}}"

    @property
    def options(self):
        dims = "\n".join(f"{name}={low}..{high}" for name, (low, high) in self.ranges.items())
        return {"dim": dims} if dims else {}

    @property
    def proto(self):
        proto = model(self._source(), 21, **{value.name: value.array for value in self.constants})
        proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return proto

    @property
    def text(self):
        shown = [f"{v.declared()} = {v.array.tolist() if v.array.size <= 2 else '...'}" for v in self.constants]
        return f"{self._source()}\nwhere {'; '.join(shown)}\nwith {self.options}, precision {self.precision}"
