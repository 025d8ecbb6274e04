"""Quantised graphs become integer products with bytes between them, and quantised weights stay as they are."""

import numpy as np
import pytest

from compiler import compilation, graph, reference, runtime
from compiler.findings import Origin
from compiler.graph.passes.integer_products import Fallback
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.tensor import Workload, located
from compiler.ir.unfused import parts_of
from compiler.ops import linalg, nn
from compiler.ops.quantization import dequantize, quantize
from compiler.schedule.contraction import recognise
from compiler.targets.profiles import PROFILES, parse_target
from tests.graph.quantised import DECODED, INTEGER, Network, assert_same, case

TARGETS = {"x86": PROFILES["avx2"], "arm": parse_target("llvm -mcpu=neoverse-n1")[0], "gpu": PROFILES["t4"]}


def evaluated(built, inputs):
    arrays = {**built.constants, **{port.buffer: x for port, x in zip(built.inputs, inputs)}}
    for call in built.calls:
        arrays |= zip(call.outputs, reference.run_kernel(call.kernel, [arrays[buffer] for buffer in call.inputs]))
    return arrays[built.outputs[0].buffer]


def kernels(built):
    return [part for call in built.calls for part in parts_of(call.kernel)]


@pytest.mark.parametrize(("target", "dtype"), [("x86", UINT8), ("x86", INT8), ("arm", UINT8), ("gpu", UINT8)])
@pytest.mark.parametrize("name", INTEGER)
def test_sums_are_of_integers_and_only_integers_lie_between_kernels(name, target, dtype):
    workload, inputs, answer = case(name, dtype)
    built = graph.build(workload, TARGETS[target])
    assert_same(evaluated(built, inputs), answer)
    assert all(one.results[0].dtype.is_integer for kernel in kernels(built) for one in kernel.reductions)
    assert all(buffer.dtype.is_integer for call in built.calls[:-1] for buffer in call.outputs)
    wide = [call.outputs[0] for call in built.calls[:-1] if call.outputs[0].dtype.bits > 8]
    assert all(4 * buffer.size <= answer.size for buffer in wide)  # only the sums that correct for zero points
    assert not any(kernel.fallback for kernel in kernels(built))


@pytest.mark.parametrize(("target", "stored"), [("x86", UINT8), ("arm", INT8)])
@pytest.mark.parametrize("dtype", [UINT8, INT8])
def test_a_residual_block_has_one_kernel_for_each_layer_and_bytes_of_the_targets_sign(target, stored, dtype):
    built = graph.build(case("residual", dtype)[0], TARGETS[target])
    assert [call.outputs[0].dtype for call in built.calls] == [stored] * 5 + [FLOAT32]
    products = [found for call in built.calls if (found := recognise(call.kernel))]
    assert len(products) == 4 and all({one.a.stored.dtype, one.b.stored.dtype} == {stored, INT8} for one in products)


@pytest.mark.parametrize("target", ["x86", "arm"])
def test_a_cpu_looks_up_a_quantised_silu(target):
    built = graph.build(case("gated")[0], TARGETS[target])
    assert "exp" not in "".join(repr(kernel.expressions) for kernel in kernels(built))
    assert [buffer.size for buffer in built.constants if buffer.dtype.bits == 8].count(256) == 1


def test_a_zero_stays_zero_between_scales_that_are_far_apart():
    net = Network()
    x = net.input(256, dtype=UINT8)
    zero = net.number(201, UINT8)
    y = quantize(dequantize(x, net.number(0.7), zero), net.number(3e-7), zero)
    host = runtime.find_device("cpu").target
    built = graph.build(Workload("test", (x,), (y,), ("y",)), host)
    with runtime.Executable(built, compilation.compile([built], host).programs, host) as model:
        assert model.run([np.arange(256, dtype=np.uint8)])[0].tolist() == [0] * 201 + [201] + [255] * 54


def test_a_window_larger_than_its_image_visits_only_the_image():
    net = Network()
    x = net.input(1, 3, 7, 5)
    y = nn.pool("avg", x, [nn.Window(1280, 1280)] * 2, ceil_mode=True)
    built = graph.build(Workload("test", (x,), (y,), ("y",)), TARGETS["x86"])
    np.testing.assert_allclose(evaluated(built, [net.given[x]]), net.given[x].mean((0, 2, 3)), atol=1e-6)
    assert kernels(built)[0].flops < 2 * x.size


@pytest.mark.parametrize("name", ["padded", "strided", "gated"])
def test_a_gpu_pads_with_zeros_whatever_the_zero_point(name):
    (product,) = filter(None, map(recognise, kernels(graph.build(case(name)[0], TARGETS["gpu"]))))
    assert product.dtype is INT32 and product.a.load is not None and product.b.load is not None


@pytest.mark.parametrize("name", DECODED)
def test_weights_alone_stay_narrow_and_are_decoded_in_the_product(name):
    workload, inputs, answer = case(name)
    built = graph.build(workload, TARGETS["x86"])
    np.testing.assert_allclose(evaluated(built, inputs).reshape(answer.shape), answer, atol=1e-4 * abs(answer).max())
    (call,) = built.calls
    assert max(built.constants, key=lambda buffer: buffer.size).dtype.bits <= 16 and not call.kernel.fallback


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        (lambda net: (net.rounded(net.input(4, 64)), net.weights(64, 32, axis=0)), Fallback.SCALE),
        (lambda net: (net.rounded(net.input(4, 64)), net.weights(64, 32, axis=1, dtype=DType.INT4)), Fallback.WIDTH),
        (lambda net: (net.rounded(net.input(4, 64)), net.input(64, 32)), Fallback.ONE_OPERAND),
        (lambda net: (net.rounded(net.input(1, 33100)), net.weights(33100, 2, axis=1)), Fallback.LENGTH),
    ],
)
def test_a_product_that_stays_in_floats_says_why(operands, reason):
    net = Network()
    a, b = operands(net)
    with located(Origin(node="product")):
        y = linalg.matmul(a, b)
    built = graph.build(Workload("test", tuple(net.given), (y,), ("y",)), TARGETS["x86"])
    assert_same(evaluated(built, list(net.given.values())), reference.evaluate([y], net.given)[0])
    assert kernels(built)[-1].fallback == reason
