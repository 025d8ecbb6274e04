"""A random ONNX graph under construction, with its answers and how far rounding may move them.

Each node runs alone in ONNX Runtime, unoptimised: once plainly, and then in twins whose roundings are exaggerated, in
pairs of opposite signs. The twins' spread is the tolerance, so what only moves elements must be exact. A node is
dropped if its twins disagree about a step, or about more than a little: no answer would then be the right one.
"""

import random
import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from tests.onnx.models import model

OPSET, PAIRS = 21, 3
MOST_ELEMENTS, LARGEST = 6000, 1e4
NOISE = {2: 2.0**-8, 4: 2.0**-17, 8: 2.0**-20}  # by bytes; attributes are float32 even in a node of float64
EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33)
# How a node rounds: not at all, each element by its own size, or by the size of the largest, as a sum does.
EXACT, ROUNDS, SUMS = range(3)
_REFUSALS = (failures.Fail, failures.InvalidArgument, failures.InvalidGraph, failures.NotImplemented)


class Unfit(Exception):
    """The node that was drawn cannot be used."""


def least(extent):
    """Where it has a range, the least that is drawn."""
    return min(getattr(extent, "each", [extent]))


@dataclass(eq=False)
class Value:
    name: str
    twins: list[np.ndarray]  # the plain answer first
    coarse: bool = False  # it follows from float16's rounding, which the twins exaggerate too little to judge a step

    @property
    def array(self):
        return self.twins[0]

    @property
    def shape(self):
        return self.array.shape

    @property
    def dtype(self):
        return self.array.dtype

    @property
    def spread(self):
        return np.max([np.abs(twin.astype(np.float64) - self.array) for twin in self.twins], axis=0)

    def declared(self):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(self.dtype)).lower()
        return f"{kind}{list(self.shape) or ''} {self.name}"

    def assert_matches(self, got):
        assert (got.dtype, got.shape) == (self.dtype, self.shape), f"{self.declared()} is {got.dtype}{got.shape}"
        spread = self.spread
        wrong = ~(np.abs(got.astype(np.float64) - self.array) <= 2 * (spread + spread.mean()))
        assert not wrong.any(), (
            f"{self.declared()} is wrong in {wrong.sum()} places, first at {np.argwhere(wrong)[0].tolist()}: "
            f"{got[wrong][:4]} for {self.array[wrong][:4]}, within {spread[wrong][:4]}"
        )


class Drawing:
    precision = None

    def __init__(self, seed, opset=OPSET, most_elements=MOST_ELEMENTS):
        self.opset, self.most_elements = opset, most_elements
        self.rng, self.numbers = random.Random(f"graph {seed}"), np.random.default_rng(seed)
        self.inputs, self.constants, self.results = [], [], []
        self.nodes = []  # each one's text, operands and results
        self.outputs, self.exposed = [], []  # The exposed results are outputs even if they are read.
        self._names = 0

    def _name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def random(self, shape, dtype, scale=1.0):
        dtype = np.dtype(dtype)
        if np.prod(shape) > 4 * self.most_elements:
            raise Unfit
        if dtype.kind == "f":
            return np.asarray(self.numbers.standard_normal(shape) * scale, dtype)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize == 1 else (-9, 9)
        return np.asarray(self.numbers.integers(low, high, shape, endpoint=True), dtype)

    def constant(self, array, dtype=None):
        self.constants.append(Value(self._name("c"), [np.asarray(array, dtype)] * (1 + 2 * PAIRS)))
        return self.constants[-1]

    def ints(self, numbers):
        return self.constant(numbers, np.int64)

    def input(self, array):
        self.inputs.append(Value(self._name("x"), [np.asarray(array)] * (1 + 2 * PAIRS)))
        return self.inputs[-1]

    def given(self, array):
        return self.constant(array) if self.rng.random() < 0.7 else self.input(array)

    def pick(self, wanted=lambda value: True):
        """Mostly a recent tensor, which makes chains, and otherwise any, which shares it."""
        if not (fitting := [value for value in self.inputs + self.results if wanted(value)]):
            raise Unfit
        return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)

    def operand(self, shape, dtype, scale=1.0):
        """A tensor of the graph if one has this shape, or else a new input or constant."""
        known = [v for v in self.inputs + self.results + self.constants if (v.shape, v.dtype) == (tuple(shape), dtype)]
        if known and self.rng.random() < 0.6:
            return self.rng.choice(known)
        return self.given(self.random(shape, dtype, scale))

    def node(self, op, *operands, rounding=EXACT, step=False, count=1, **attributes):
        """Its result, or with `count` a list of them. Raises Unfit."""
        names, read = [self._name("t") for _ in range(count)], list(dict.fromkeys(filter(None, operands)))
        listed = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in attributes.items())
        arguments = ", ".join(value.name if value else "" for value in operands)
        text = f"{', '.join(names)} = {op}{f'<{listed}>' if listed else ''}({arguments})"
        results = self._added(text, read, names, rounding, step)
        return results[0] if count == 1 else results

    def block(self, steps, **operands):
        """Several nodes that round as one sum, so that what lies between them may be infinite. Its result is `$y`."""
        name = self._name("t")
        known = {"y": name, **{key: value.name for key, value in operands.items()}}
        text = re.sub(r"\$(\w+)", lambda word: known.get(word[1], f"{name}_{word[1]}"), "\n  ".join(steps))
        return self._added(text, list(dict.fromkeys(operands.values())), [name], SUMS, False)[0]

    def rows(self, table, count):
        """A constant with a row for each of `count` positions."""
        return self.constant(table)

    def cache(self, latest, length):
        """`latest` after as many earlier positions, along its axis 2."""
        batch, heads, _, size = latest.shape
        return self.node("Concat", self.input(self.random([batch, heads, length, size], latest.dtype)), latest, axis=2)

    def _added(self, text, read, names, rounding, step):
        results = self._results(text, read, names, rounding, step)
        self.results += results
        self.nodes.append((text, read, results))
        return results

    def _results(self, text, read, names, rounding, step):
        results = [Value(name, list(twins)) for name, twins in zip(names, zip(*self._run(text, read, names, rounding)))]
        for result in results:
            inherits = any(value.coarse for value in read) and "= Shape<" not in text
            result.coarse = inherits or (rounding != EXACT and result.dtype == np.float16)
            _require_usable(result, step or result.dtype.kind != "f")
        return results

    def _run(self, text, read, names, rounding):
        proto = model(f"({', '.join(value.declared() for value in read)}) => () {{ {text} }}", self.opset)
        proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
            runs = [session.run(None, {value.name: value.array for value in read})]
            if not all(0 < array.size <= self.most_elements for array in runs[0]):
                raise Unfit
            for twin in range(2 * PAIRS):
                noise, sign = np.random.default_rng([self._names, twin // 2]), (-1) ** twin
                given = {v.name: _shaken(v.twins[1 + twin], min(rounding, ROUNDS), noise, sign) for v in read}
                runs.append([_shaken(array, rounding, noise, sign) for array in session.run(None, given)])
        except (*_REFUSALS, failures.RuntimeException) as refusal:
            raise Unfit from refusal
        return runs

    def finish(self, also_read=0.08):
        """Every result that nothing reads is an output, and so are a few that are read."""
        read = {value for _, operands, _ in self.nodes for value in operands}
        inner = read.difference(self.exposed)
        self.outputs = [value for value in self.results if value not in inner or self.rng.random() < also_read]
        self.outputs = self.outputs or self.results[-1:]  # which only shape arithmetic reads
        self.inputs = [value for value in self.inputs if value in read]
        self.constants = [value for value in self.constants if value in read]

    def _source(self):
        inputs, outputs = (", ".join(value.declared() for value in side) for side in (self.inputs, self.outputs))
        lines = [f"  {text}  # {results[0].dtype}{list(results[0].shape)}\n" for text, _, results in self.nodes]
        return f"({inputs}) => ({outputs}) {{\n{''.join(lines)}}}"

    @property
    def options(self):
        return {}

    @property
    def proto(self):
        return model(self._source(), self.opset, **{value.name: value.array for value in self.constants})

    @property
    def text(self):
        shown = [f"{v.declared()} = {v.array.tolist() if v.array.size <= 8 else '...'}" for v in self.constants]
        return f"{self._source()}\nwhere {'; '.join(shown)}"


def _shaken(array, rounding, noise, sign):
    if rounding == EXACT or array.dtype.kind != "f":
        return array
    size = np.abs(array.astype(np.float64))
    if not array.shape and size >= LARGEST:  # a mask's value
        return array
    if rounding == SUMS:  # ONNX Runtime's maths functions also have an absolute error
        size = size + max(size.max(), 0.25) / 2
    with np.errstate(all="ignore"):
        return np.asarray(array + sign * noise.choice([-1, 1], array.shape) * size * NOISE[array.itemsize], array.dtype)


def _require_usable(value, is_step):
    if len(value.shape) > 5 or not all((np.abs(twin.astype(np.float64)) <= LARGEST).all() for twin in value.twins):
        raise Unfit
    if is_step:
        if value.coarse or value.spread.any():
            raise Unfit
    elif value.spread.max() > (0.05 if value.coarse else 0.002) * np.abs(value.array).max():
        raise Unfit
