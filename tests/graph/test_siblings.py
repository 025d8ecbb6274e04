"""Products of one tensor with quantised weights are joined, and their weights stay as small as they were."""

import pytest

from compiler.ir import arith
from compiler.ir.dtype import FLOAT32, INT8, INT32, UINT8, DType
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import compute
from compiler.ops import linalg, nn
from compiler.ops.elementwise import cast
from compiler.schedule.contraction import recognise
from compiler.targets.profiles import PROFILES
from tests.families_gpu.coded import coded, gated
from tests.families_gpu.decoding import given
from tests.graph.quantised import Network
from tests.graph.test_fusion import build, rotated

WIDTHS = (32, 16, 24)


def products(built):
    return [found for call in built.calls if (found := recognise(call.kernel))]


def selects(kernel):
    return [node for node in nodes(kernel.writes[0].value) if getattr(node, "op", "") == "select"]


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"zeros": "one", "block": 24},
        {"codes": DType.INT4, "by_rows": False},
        {"codes": INT8, "block": None, "zeros": None},
    ],
)
def test_projections_with_quantised_weights_are_joined_as_they_are(kind):
    x = given((3, 64), FLOAT32)
    built = build(*[rotated(coded(x, width, seed=width, **kind), 2) for width in WIDTHS])
    (product,) = products(built)
    assert product.sizes == (1, 3, 72, 64) and product.b.decoded
    assert max(product.kernel.inputs, key=lambda buffer: buffer.size).dtype is kind.get("codes", DType.UINT4)


def test_weights_in_other_blocks_or_of_another_width_stay_apart():
    x, kinds = given((1, 96), FLOAT32), [{}, {"block": 48}, {"codes": UINT8}, {"block": 40}, {"block": 36}]
    assert len(products(build(*[rotated(coded(x, 16, **kind), 2) for kind in kinds]))) == len(kinds)


def test_integer_products_of_one_quantised_tensor_share_one_epilogue():
    net = Network()
    x = net.rounded(net.input(5, 64))
    outputs = [nn.softmax(net.rounded(linalg.matmul(x, net.weights(64, width, axis=1)))) for width in WIDTHS]
    (product,) = products(build(*outputs))
    assert product.dtype is INT32 and product.sizes == (1, 5, 72, 64) and not selects(product.kernel)


def test_products_are_joined_only_if_their_epilogues_read_the_same_run_time_values():
    net = Network()
    x, scales = cast(net.input(5, 64), INT8), [net.input(5), net.input(5)]

    def scaled(width, scale):
        sums = linalg.matmul(x, net.number(net.integers((64, width), INT8), INT8), dtype=INT32)
        return rotated(compute(sums.shape, lambda i, j: arith.cast(sums[i, j], FLOAT32) * scale[i], "scaled"), 2)

    built = build(*map(scaled, WIDTHS, [scales[0], scales[1], scales[0]]))
    assert sorted(product.sizes[2] for product in products(built)) == [16, 56]


def test_a_norm_and_a_gated_pair_with_many_scales_are_one_chain():
    built = build(gated(1, 512, 256, FLOAT32), target=PROFILES["t4"])
    assert len(built.calls) == 1 and sum(buffer.bytes for buffer in built.constants) < 0.7 * 2 * 512 * 256
