import numpy as np
import pytest

from compiler import graph, reference
from compiler.findings import Origin
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32, INDEX, INT32
from compiler.ir.index import stride
from compiler.ir.tensor import Workload, axis, compute, constant, located, placeholder, reduce, topological
from compiler.ops import nn, shape
from compiler.schedule.contraction import recognise
from compiler.targets import Target
from tests.draws import Draw, run_graph

CPU = Target("cpu", "any", "generic")
RNG = np.random.default_rng(0)


def build(*outputs, target=CPU):
    """The graph, checked against the unfused tensors."""
    inputs = tuple(t for t in topological(outputs) if t.body is None and t.data is None)
    built = graph.build(Workload("test", inputs, outputs, tuple(f"y{n}" for n in range(len(outputs)))), target)
    if built.calls:
        arrays = [(RNG.standard_normal(t.shape) * 2).astype(t.dtype.numpy) for t in inputs]
        expected = reference.evaluate(outputs, dict(zip(inputs, arrays)))
        for got, want in zip(run_graph(built, arrays, reference.run_kernel), expected):
            share = 1e-2 if target.precision else 1e-4
            np.testing.assert_allclose(got, want.reshape(-1), 0, share * np.abs(want).max(initial=0))
    return built


def weights(*shape):
    return constant(RNG.standard_normal(shape).astype(np.float32), "w")


def dense(x, n):
    k, w, bias = axis("k", x.shape[1]), weights(x.shape[1], n), weights(n)
    product = compute([x.shape[0], n], lambda i, j: reduce("sum", x[i, k] * w[k, j], [k]), "product")
    return compute(product.shape, lambda i, j: product[i, j] + bias[j], "dense")


def layer_norm(x):
    k, gain = axis("k", x.shape[1]), weights(x.shape[1])
    mean = compute(x.shape[:1], lambda i: reduce("sum", x[i, k], [k]) / k.extent, "mean")
    centred = compute(x.shape, lambda i, j: x[i, j] - mean[i], "centred")
    squared = compute(x.shape, lambda i, j: centred[i, j] * centred[i, j], "squared")
    variance = compute(x.shape[:1], lambda i: reduce("sum", squared[i, k], [k]) / k.extent, "variance")
    deviation = compute(x.shape[:1], lambda i: arith.apply("sqrt", variance[i] + 1e-5), "deviation")
    return compute(x.shape, lambda i, j: centred[i, j] / deviation[i] * gain[j], "normal")


def conv(x, filters):
    _, channels, size, _ = x.shape
    c, dy, dx, w = axis("c", channels), axis("dy", 3), axis("dx", 3), weights(filters, channels, 3, 3)

    def element(b, f, y, z):
        return arith.maximum(reduce("sum", x[b, c, y + dy, z + dx] * w[f, c, dy, dx], [c, dy, dx]), 0)

    return compute([1, filters, size - 2, size - 2], element, "conv")


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_fused_random_definitions_keep_their_values(first):
    for seed in range(first, first + 50):
        draw = Draw(seed)
        got = run_graph(graph.build(draw.workload, CPU), draw.given.values(), reference.run_kernel)
        draw.assert_matches(got, reference.evaluate(draw.workload.outputs, draw.given))


def test_a_transformer_block_is_one_kernel_for_each_product_and_one_for_the_norm():
    x = placeholder([32, 24], FLOAT32, "x")
    h = dense(x, 48)
    half = compute(h.shape, lambda i, j: h[i, j] * 0.5, "half")
    erf = compute(h.shape, lambda i, j: arith.apply("erf", h[i, j] / 1.4142135), "erf")
    out = dense(compute(h.shape, lambda i, j: half[i, j] * (erf[i, j] + 1), "gelu"), 24)
    kernels = [c.kernel for c in build(layer_norm(compute(x.shape, lambda i, j: out[i, j] + x[i, j], "sum"))).calls]
    assert [len(kernel.reductions) for kernel in kernels] == [1, 1, 2]
    assert [len(kernel.inputs) for kernel in kernels] == [3, 4, 2]


def test_convolutions_are_channels_last_inside_and_equal_layers_share_a_hash():
    calls = build(conv(conv(conv(placeholder([1, 3, 12, 12], FLOAT32, "x"), 8), 8), 8)).calls
    middle = recognise(calls[1].kernel)
    assert stride(middle.a.load.index, middle.k[-1]) == 1 and middle.k[-1].extent == 8
    assert middle.b.constant and stride(calls[1].kernel.writes[0].index, middle.n[-1]) == 1
    layers = build(dense(dense(dense(placeholder([8, 16], FLOAT32, "x"), 16), 16), 16)).calls
    assert len(layers) == 3 and len({call.kernel.hash for call in layers}) == 1


def test_a_norm_over_the_channels_of_a_convolution_keeps_them_innermost():
    moved = shape.transpose(conv(placeholder([1, 3, 8, 8], FLOAT32, "x"), 8), [0, 2, 3, 1])
    _, norm, product = build(dense(shape.reshape(nn.standardize(moved, [3], 1e-5), [36, 8]), 16)).calls
    (write,) = norm.kernel.writes
    assert len(norm.kernel.axes) == 1 and stride(write.index, write.axes[0]) == 1
    assert len(product.kernel.axes) == 2


def test_an_axis_is_split_where_an_index_divides_it():
    x, w, k = placeholder([4, 10, 8], FLOAT32, "x"), placeholder([6, 32], FLOAT32, "w"), axis("k", 32)
    (call,) = build(compute([10, 6], lambda i, j: reduce("sum", x[k // 8, i, k % 8] * w[j, k], [k]), "y")).calls
    assert [axis.extent for axis in recognise(call.kernel).k] == [4, 8]


def test_a_cheap_producer_becomes_a_prologue():
    x = placeholder([16, 16], FLOAT32, "x")
    assert len(build(dense(compute(x.shape, lambda i, j: arith.maximum(x[i, j], 0), "relu"), 16)).calls) == 1


def test_what_depends_only_on_constants_is_folded():
    x, w = placeholder([4, 6], FLOAT32, "x"), weights(6)
    scale = compute([6], lambda j: arith.apply("exp", w[j]), "scale")
    built = build(compute(x.shape, lambda i, j: x[i, j] * scale[j], "y"))
    (call,), (folded,) = built.calls, built.constants.values()
    assert call.kernel.flops == 24 and np.allclose(folded, np.exp(w.data))


def test_outputs_that_repeat_or_are_inputs_or_empty_get_buffers_of_their_own():
    x = placeholder([5], FLOAT32, "x")
    y, nothing = compute([5], lambda i: x[i] + 1, "y"), compute([0, 5], lambda i, j: x[j], "nothing")
    built = build(x, y, y, nothing)
    assert len({port.buffer for port in built.inputs + built.outputs}) == 5 and len(built.calls) == 3


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    y = placeholder([3], FLOAT32, "x")
    for _ in range(400):
        y = compute([3], lambda i, before=y: before[i] * 0.99 + 0.01, "step")
    assert 2 < len(build(y).calls) < 20


def test_fp16_precision_narrows_operands_and_intermediates_but_not_the_interface():
    built = build(
        dense(layer_norm(dense(placeholder([32, 24], FLOAT32, "x"), 24)), 8),
        target=Target("cpu", "any", "generic", precision="fp16"),
    )
    last = recognise(built.calls[-1].kernel)
    assert (last.a.load.dtype, last.b.load.dtype, last.dtype) == (FLOAT16, FLOAT16, FLOAT32)
    assert built.outputs[0].buffer.dtype is FLOAT32


def test_a_read_out_of_bounds_is_found_on_its_own_axis_with_an_example():
    x = placeholder([4, 4], FLOAT32, "x")
    with located(Origin(line=7)):
        built = build(compute([3, 4], lambda i, j: x[i, j + 1], "y"))
    (found,) = built.findings
    assert (found.code, found.severity, found.line) == ("out-of-bounds", "error", 7)
    assert "i1 = 3" in found.message and not built.calls


def test_a_read_at_an_index_from_data_is_guarded_and_noted():
    table, ids = placeholder([3], FLOAT32, "table"), placeholder([4], INT32, "ids")
    built = graph.build(
        Workload("g", (table, ids), (compute([4], lambda i: table[arith.cast(ids[i], INDEX)], "y"),), ("y",)), CPU
    )
    assert [found.severity for found in built.findings] == ["note"]
    (got,) = run_graph(built, [np.float32([1, 2, 3]), np.int32([2, -1, 3, 0])], reference.run_kernel)
    assert got.tolist() == [3, 0, 0, 1]


def test_projections_of_one_tensor_become_one_product_whatever_their_epilogues():
    x, k = placeholder([10, 16], FLOAT32, "x"), axis("k", 8)
    query, key, value = dense(x, 16), dense(x, 16), dense(x, 16)
    scaled = compute(query.shape, lambda i, j: query[i, j] / 3, "scaled")
    scores = compute([2, 10, 10], lambda h, i, j: reduce("sum", scaled[i, h * 8 + k] * key[j, h * 8 + k], [k]), "s")
    t = axis("t", 10)
    built = build(compute([10, 16], lambda i, j: reduce("sum", scores[j // 8, i, t] * value[t, j], [t]), "mixed"))
    assert [recognise(call.kernel).sizes for call in built.calls] == [(1, 10, 48, 16), (2, 10, 10, 8), (2, 10, 8, 10)]
    assert sum(data.size for data in built.constants.values()) == 3 * (16 * 16 + 16)


def rotated(x, heads):
    """A rotary embedding as exporters spell it, with the heads outermost."""
    rows, size = x.shape[0], x.shape[1] // heads
    cos, sin, half = weights(rows, size), weights(rows, size), size // 2
    split = compute([heads, rows, size], lambda h, i, j: x[i, h * size + j], "split")
    negated = compute([heads, rows, half], lambda h, i, j: -split[h, i, j + half], "negated")
    turned = compute(split.shape, lambda h, i, j: arith.select(j < half, negated[h, i, j], split[h, i, j - half]), "t")
    return compute(split.shape, lambda h, i, j: split[h, i, j] * cos[i, j] + turned[h, i, j] * sin[i, j], "rotated")


@pytest.mark.parametrize("rows", [1, 5])
def test_projections_of_different_widths_are_joined_and_a_rotation_is_one_pass(rows):
    x = placeholder([rows, 12], FLOAT32, "x")
    calls = build(rotated(dense(x, 32), 4), rotated(dense(x, 16), 2), rotated(dense(x, 8), 1)).calls
    assert [len(call.kernel.reductions) for call in calls] == [1, 0, 0, 0]
    assert recognise(calls[0].kernel).sizes == (1, rows, 56, 12)


def test_joined_projections_share_one_bias_with_zeros_where_one_has_none():
    x, k, w = placeholder([3, 12], FLOAT32, "x"), axis("k", 12), weights(12, 8)
    bare = compute([3, 8], lambda i, j: reduce("sum", x[i, k] * w[k, j], [k]), "bare")
    calls = build(rotated(dense(x, 16), 2), rotated(bare, 1), rotated(dense(x, 8), 1)).calls
    assert [buffer.size for buffer in calls[0].inputs] == [36, 12 * 32, 32]
