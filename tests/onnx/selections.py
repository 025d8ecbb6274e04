"""Models whose results' sizes depend on the data, with inputs that make those sizes small, large and zero."""

import numpy as np

from compiler import graph, runtime
from compiler.compilation import compile
from compiler.findings import errors
from tests.onnx.models import expected, model, read

HUGE = np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


def _boxes(rng, *shape):
    """On a coarse grid, so that overlaps meet thresholds exactly; some are flipped, flat, equal or NaN."""
    boxes = rng.integers(0, 9, (*shape, 4)).astype(np.float32) * np.float32(rng.choice([1, 0.37]))
    return np.where(rng.random(boxes.shape) < 0.01, np.float32(np.nan), boxes)


def _scores(rng, *shape):
    return rng.integers(-8, 24, shape).astype(np.float32) / 24


def _thresholds(rng):
    for most, overlap, least in [(HUGE, 0.5, 0.25), (3, 0, -1), (0, 0.5, 0), (-2, 0.5, 0), (70, 1, 0), (9, 0.3, 2)]:
        limits = {"most": ints(most), "overlap": np.float32([overlap]), "least": np.float32([least])}
        yield {"boxes": _boxes(rng, 2, 150), "scores": _scores(rng, 2, 3, 150), **limits}


def _varying_boxes(rng):
    for batch, count in [(1, 1), (3, 90), (2, 37)]:
        yield {"boxes": _boxes(rng, batch, count), "scores": _scores(rng, batch, 2, count)}


def _detections(rng):
    for shift in (0, -0.4, -2, 2):
        yield {"boxes": np.nan_to_num(_boxes(rng, 210)), "scores": _scores(rng, 210) + np.float32(shift)}


def _sparse(*shapes):
    def draw(rng):
        for shape, share in zip(shapes * 4, (0.3, 0, 1, 0.002)):
            values = rng.choice(np.float32([-3, 1, 2.5, np.nan]), shape)
            yield {"x": np.where(rng.random(shape) < share, values, rng.choice(np.float32([0, -0.0]), shape))}

    return draw


def _masks(rng):
    for share in (0.5, 0, 1):
        yield {"x": _scores(rng, 3, 40, 2), "mask": rng.random(35) < share}


def _lengths(*counts):
    return lambda rng: ({"x": _scores(rng, 2, count)} for count in counts)


def _bounds(rng):
    for k, start, end in [(3, 2, 9), (12, -5, HUGE - 1), (0, 7, 3), (1, -HUGE, -1), (5, 99, -HUGE)]:
        yield {"x": _scores(rng, 3, 12), "k": ints(k), "start": ints(start), "end": ints(end)}


# For each: the model, its constants, its ranges and its inputs.
CASES = {
    "thresholds from data": (
        """(float[2, 150, 4] boxes, float[2, 3, 150] scores, int64[1] most, float[1] overlap, float[1] least)
        => (int64[?, 3] kept) { kept = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        {},
        [],
        _thresholds,
    ),
    "centred boxes of varying number": (
        """(float[batch, n, 4] boxes, float[batch, 2, n] scores) => (int64[?, 3] kept)
        { kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most) }""",
        {"most": ints(20)},
        ["batch=1..3", "n=1..90"],
        _varying_boxes,
    ),
    "filtered detections": (
        """(float[210, 4] boxes, float[210] scores) => (float[?, 4] found, float[?] best) {
            good = Greater(scores, half) where = NonZero(good) rows = Transpose(where)
            some = GatherND(boxes, rows) their = Compress(scores, good)
            b = Unsqueeze(some, zero) s = Unsqueeze(their, front) kept = NonMaxSuppression(b, s, huge, half)
            column = Gather<axis=1>(kept, two) which = Squeeze(column, one) first = Slice(which, zero, twenty)
            found = Gather(some, first) left = Gather(their, which)
            count = Shape(left) k = Min(count, two) best, order = TopK(left, k) }""",
        {"half": np.float32([0.5]), "huge": ints(HUGE), "front": ints(0, 1), "twenty": ints(20)}
        | {"zero": ints(0), "one": ints(1), "two": ints(2)},
        [],
        _detections,
    ),
    "one mask twice, and a branch for none": (
        """(float[210, 4] boxes, float[210] scores) => (float[?, ?] y) {
            good = Greater(scores, half) some = Compress<axis=0>(boxes, good) number = Cast<to=7>(good)
            where = NonZero(number) rows = Transpose(where) their = Gather(scores, rows) both = Mul(some, their)
            size = Size(both) none = Equal(size, zero)
            y = If(none) <then_branch = a () => (float[1, 2] r) { r = Identity(nothing) },
                          else_branch = b () => (float[?, 4] r) { r = Neg(both) }> }""",
        {"half": np.float32([0.5]), "zero": np.array(0, np.int64), "nothing": np.float32([[-1, -2]])},
        [],
        _detections,
    ),
    "non-zero": ("(float[3, 41, 37] x) => (int64[3, ?] y) { y = NonZero(x) }", {}, [], _sparse((3, 41, 37))),
    "non-zero scalar": ("(float x) => (int64[?, ?] y) { y = NonZero(x) }", {}, [], _sparse(())),
    "non-zero of varying size": (
        "(float[2, n] x) => (int64[2, ?] y) { y = NonZero(x) }",
        {},
        ["n=1..70"],
        _sparse((2, 33), (2, 70), (2, 1)),
    ),
    "compress": (
        """(float[3, 40, 2] x, bool[35] mask) => (float[3, ?, 2] y, float[3, 1, 2] mean)
        { y = Compress<axis=-2>(x, mask) mean = ReduceSum(y, one) }""",
        {"one": ints(1)},
        [],
        _masks,
    ),
    "at most k": (
        """(float[2, n] x) => (float[2, ?] y, int64[2, ?] i)
        { n = Shape<start=1>(x) k = Min(n, twenty) y, i = TopK(x, k) }""",
        {"twenty": ints(20)},
        ["n=1..200"],
        _lengths(1, 5, 29, 200),
    ),
    "bounds from data": (
        """(float[3, 12] x, int64[1] k, int64[1] start, int64[1] end) => (int64[3, ?] i, float[3, ?] y, float[3, ?] z)
        { v, i = TopK(x, k) y = Slice(x, start, end, one, two) z = Slice(x, end, start, one, back) }""",
        {"one": ints(1), "two": ints(2), "back": ints(-3)},
        [],
        _bounds,
    ),
    "unique": (
        """(float[2, n] x) => (float[?] y, int64[?] first, int64[?] which, int64[?] count)
        { y, first, which, count = Unique<sorted=0>(x) }""",
        {},
        ["n=70..90"],
        _lengths(70, 83, 90),
    ),
}


def compiled(proto, device, ranges=()):
    reading = read(proto, dim=",".join(ranges)) if ranges else read(proto)
    assert reading.ready, reading.findings
    graphs = [graph.build(workload, device.target) for workload in reading.workloads]
    assert not errors([found for one in graphs for found in one.findings])
    return runtime.Executable(graphs, compile(graphs, device.target).programs, device.target, device, poison=True)


def check_case(name, device):
    text, constants, ranges, draw = CASES[name]
    proto = model(text, **constants)
    with compiled(proto, device, ranges) as built:
        for inputs in draw(np.random.default_rng(0)):
            results = built.run([inputs[port.name] for port in built.inputs])
            for result, answer in zip(results, expected(proto, **inputs), strict=True):
                np.testing.assert_allclose(result, answer, rtol=0, atol=1e-5, strict=True)
