"""Models over ranges of sizes give ONNX Runtime's answers, or refuse the sizes that it refuses."""

import itertools

import numpy as np
import pytest

from compiler.ir.expr import Reduce
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import topological
from tests.onnx import ranged
from tests.onnx.models import assert_close, expected, model, normal, read


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def inputs_at(proto, sizes):
    def shape(value):
        return [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in value.type.tensor_type.shape.dim]

    return {value.name: normal(*shape(value), seed=seed) for seed, value in enumerate(proto.graph.input)}


def compare(proto, refused=(), **tried):
    """Reads it over the span of each dimension's sizes, and runs it at every combination of them."""
    reading = read(proto, dim=[f"{name}={min(sizes)}..{max(sizes)}" for name, sizes in tried.items()])
    assert reading.ready, reading.findings
    for sizes in itertools.product(*tried.values()):
        inputs = inputs_at(proto, dict(zip(tried, sizes)))
        if sizes in refused:
            with pytest.raises(ranged.Refused):
                ranged.run(reading, inputs)
        else:
            results = ranged.run(reading, inputs)
            assert_close([results[y.name] for y in proto.graph.output], expected(proto, **inputs))
    return reading


def test_what_padding_would_get_wrong():
    proto = model(
        """(float[batch,time,6] x) => (mean, last, p, c, rows) {
        mean = ReduceMean<keepdims=0>(x, one)  last = Gather<axis=1>(x, minus)  t = Transpose<perm=[0,2,1]>(x)
        s = MatMul(x, t)  p = Softmax(s)  c = Conv<pads=[2,2], strides=[2]>(t, taps)  rows = Reshape(x, flat) }""",
        taps=normal(2, 6, 5),
        one=ints(1),
        minus=np.int64(-1),
        flat=ints(-1, 6),
    )
    assert not compare(proto, batch=(1, 3), time=(1, 2, 17, 40)).findings


SHAPE = "s = Shape(x)  n = Gather(s, one)  "
ALONG_A_RANGE = {
    "reflect": "p = Constant<value_ints=[0,2,0,1]>()  y = Pad<mode='reflect'>(x, p)",
    "wrap": "p = Constant<value_ints=[0,1,0,2]>()  y = Pad<mode='wrap'>(x, p)",
    "pad to a multiple": SHAPE + "r = Mod(n, four)  d = Sub(four, r)  e = Mod(d, four)  "
    "p = Concat<axis=0>(zero, zero, zero, e)  q = Pad(x, p)  w = Constant<value_ints=[2,-1,4]>()  y = Reshape(q, w)",
    "tile": SHAPE + "r = Concat<axis=0>(n, four)  y = Tile(x, r)",
    "uneven halves": "a, b = Split<axis=1, num_outputs=2>(x)  y = Concat<axis=1>(b, a)",
    "backwards": "e = Constant<value_ints=[-99]>()  k = Constant<value_ints=[-2]>()  y = Slice(x, k, e, one, k)",
    "running sum": "y = CumSum<reverse=1>(x, axis)",
    "triangle": "g = Einsum<equation='bi,bj->ij'>(x, x)  y = Trilu(g)",
    "constant indices": "i = Constant<value_ints=[0,-1,1,-2]>()  y = Gather<axis=1>(x, i)",
    "scatter": "i = Constant<value=int64[2,1]{-1,0}>()  u = ReduceSum(x, one)  y = ScatterElements<axis=1>(x, i, u)",
    "ceiling in floats": SHAPE + "f = Cast<to=1>(n)  three = Constant<value_floats=[3.0]>()  q = Div(f, three)  "
    "c = Ceil(q)  k = Cast<to=7>(c)  y = Slice(x, zero, k, one)",
    "a fraction in floats": SHAPE + "f = Cast<to=1>(n)  part = Constant<value_floats=[0.7]>()  q = Mul(f, part)  "
    "c = Floor(q)  k = Cast<to=7>(c)  y = Slice(x, zero, k, one)",
    "pool": "u = Unsqueeze(x, zero)  y = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1, pads=[1,1]>(u)",
    "quantise": "q, scale, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, z)",
}


@pytest.mark.parametrize("body", ALONG_A_RANGE.values(), ids=ALONG_A_RANGE)
def test_operators_along_a_range_need_no_split(body):
    numbers = {"zero": ints(0), "one": ints(1), "four": ints(4), "axis": np.int64(1)}
    proto = model("(float[2,n] x) => (y) {" + body.replace("'", '"') + "}", 19, **numbers)
    assert len(compare(proto, n=(3, 4, 10, 29, 30)).workloads) == 1


@pytest.mark.parametrize(
    ("rows", "start", "step", "reduction", "is_linear"),
    [
        ([0, 1, 2], 0, 1, "none", True),
        ([0, 2], 1, 2, "add", True),
        ([-1], 2, 3, "none", True),
        ([2, 0], 0, 1, "none", False),
    ],
)
def test_an_assignment_to_a_slice_takes_linear_time(rows, start, step, reduction, is_linear):
    text = f"""s = Shape(x)  n = Gather(s, one)  columns = Range(start, n, step)  both = Add(rows, columns)
        z = Shape(both)  a = Expand(rows, z)  b = Expand(columns, z)  c = Unsqueeze(a, last)  d = Unsqueeze(b, last)
        grid = Concat<axis=-1>(c, d)  old = GatherND(x, grid)  new = Exp(old)
        y = ScatterND<reduction="{reduction}">(x, grid, new)"""
    numbers = {"one": np.int64(1), "start": np.int64(start), "step": np.int64(step), "last": ints(-1)}
    reading = compare(model(f"(float[3,n,2] x) => (y) {{ {text} }}", rows=ints(*rows)[:, None], **numbers), n=(3, 4, 9))
    bodies = [x.body for x in topological(reading.workloads[0].outputs) if x.body is not None]
    assert any(isinstance(node, Reduce) for node in nodes(*bodies)) != is_linear


RESIZES = [
    'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
    'mode="nearest", coordinate_transformation_mode="align_corners", nearest_mode="round_prefer_ceil"',
    'mode="linear"',
    'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"',
    'mode="linear", coordinate_transformation_mode="half_pixel_symmetric", antialias=1',
    'mode="cubic", coordinate_transformation_mode="align_corners"',
    'mode="cubic", exclude_outside=1',
    'mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0',
    'mode="linear", keep_aspect_ratio_policy="not_larger"',
]


@pytest.mark.parametrize("attributes", RESIZES)
@pytest.mark.parametrize("given", ["Resize<axes=[2,3], {}>(x, roi, scales)", "Resize<axes=[2,3], {}>(x, roi, , s)"])
def test_resize_over_ranges_is_resize_at_each_size(attributes, given):
    proto = model(
        f"(float[1,1,h,w] x, float[m,h] like) => (y) {{ s = Shape(like)  y = {given.format(attributes)} }}",
        19,
        roi=floats(-0.25, 0.25, 0.75, 1),
        scales=floats(0.7, 2),
    )
    reading = read(proto, dim=["h=2..11", "w=2..7", "m=2..23"])
    assert len(reading.workloads) == 1, reading.findings
    for sizes in ({"h": 10, "w": 7, "m": 3}, {"h": 2, "w": 3, "m": 23}, {"h": 5, "w": 5, "m": 10}):
        inputs, fixed = inputs_at(proto, sizes), read(proto, dim=[f"{name}={n}" for name, n in sizes.items()])
        assert_close(ranged.run(reading, inputs).values(), ranged.run(fixed, inputs).values())


@pytest.mark.parametrize(("kind", "gates", "outputs"), [("RNN", 1, "y, h"), ("GRU", 3, "y, h"), ("LSTM", 4, "y, h, c")])
def test_recurrent_layers_stop_at_the_true_length(kind, gates, outputs):
    node = f'{kind}<hidden_size=2, direction="bidirectional">(x, w, r, , , first)'
    text = f"(float[time,batch,3] x, float[2,batch,2] first) => ({outputs}) {{ {outputs} = {node} }}"
    compare(model(text, w=normal(2, 2 * gates, 3), r=normal(2, 2 * gates, 2)), time=(2, 3, 5), batch=(2, 3))


def test_each_sequence_has_its_length_within_the_range():
    node = 'GRU<hidden_size=2, direction="reverse">(x, w, r, , lengths)'
    weights = {"w": normal(1, 6, 3), "r": normal(1, 6, 2), "lengths": np.array([3, 1], np.int32)}
    compare(model(f"(float[time,2,3] x) => (y, h) {{ y, h = {node} }}", **weights), time=(3, 4, 6))


def test_scan_over_a_range():
    body = "body = step (float[2] total, float[2] row) => (next, seen) { next = Add(total, row)  seen = Neg(next) }"
    layout = "num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1]"
    proto = model(f"(float[2] a, float[n,2] x) => (y, z) {{ y, z = Scan<{layout}, {body}>(a, x) }}")
    assert len(compare(proto, n=(2, 3, 20)).workloads) == 1


LOOPS = {
    "gathers": ("row = Gather(x, i)  next = Add(total, row)  more = Identity(going)", "n", 1),
    "ends early": ("row = Gather(x, i)  next = Add(total, row)  more = Less(i, three)", "n", 1),
    "slices": (
        "c = Unsqueeze(i, first)  d = Add(c, one)  part = Slice(x, c, d)  row = Squeeze(part, first)  "
        "next = Add(total, row)  more = Identity(going)",
        "n",
        5,
    ),
    "tests the size": ("row = Gather(x, i)  next = Add(total, row)  k = Add(i, one)  more = Less(k, n)", "", 5),
}


@pytest.mark.parametrize(("steps", "limit", "rungs"), LOOPS.values(), ids=LOOPS)
def test_loops_over_a_range(steps, limit, rungs):
    ports = "(int64 i, bool going, float[2] total) => (bool more, float[2] next, seen)"
    body = f"step {ports} {{ {steps}  seen = Neg(next) }}"
    text = f"s = Shape(x)  n = Gather(s, zero)  y, z = Loop<body = {body}>({limit}, yes, a)"
    numbers = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "first": ints(0), "yes": np.array(True)}
    proto = model(f"(float[2] a, float[n,2] x) => (y, z) {{ {text} }}", **numbers)
    assert len(compare(proto, n=(2, 3, 5, 6)).workloads) == rungs


def test_a_size_of_one_broadcasts_and_others_are_refused():
    proto = model("(float[n] x) => (y) { y = Add(x, w) }", w=normal(2))
    compare(proto, n=(0, 1, 2), refused=[(0,)])


def test_sizes_that_no_window_fits_are_named_once():
    proto = model("(float[1,1,n] x) => (y) { a = Conv<strides=[5]>(x, w)  y = Conv(a, w) }", w=normal(1, 1, 9))
    (warning,) = compare(proto, n=(1, 48, 49, 300), refused=[(1,), (48,)]).findings
    assert warning.severity == "warning" and "built for n=1..48, and" in warning.message


def test_a_window_over_two_ranges_refuses_only_the_short_runs():
    text = "(float[1,1,a] x, float[1,1,b] z) => (y) { c = Concat<axis=2>(x, z)  y = Conv(c, w) }"
    (note,) = compare(model(text, w=normal(1, 1, 6)), a=(2, 9), b=(3, 4), refused=[(2, 3)]).findings
    assert "fit together only if" in note.message


def test_nothing_is_taken_from_an_empty_axis():
    proto = model("(float[n,2] x) => (y) { y = Gather(x, last) }", last=np.int64(-1))
    compare(proto, n=(0, 1, 5), refused=[(0,)])


def test_dimensions_that_must_agree_are_offered_as_one():
    proto = model("(float[a,2] x, float[b,2] z) => (y) { y = Add(x, z) }")
    (note,) = compare(proto, a=(2, 5), b=(2, 5), refused=[(2, 5), (5, 2)]).findings
    assert note.fix.options["dim"] in ("a=b", "b=a")


def test_a_refusal_names_the_dimension():
    proto = model("(float[n] x) => (y) { s = Shape(x)  y = Slice(x, zero, s, zero, s) }", zero=ints(0))
    (error,) = read(proto, dim="n=20..90").findings
    assert "needs a fixed size for 'n'" in error.message and "list of sizes" in error.hint
