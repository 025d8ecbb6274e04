import pytest

from compiler import graph
from compiler.targets import Target
from tests.onnx.models import assert_close, expected, imported, model, normal, read


def layer(op, gates, direction):
    text = f'(float[125,2,3] x) => (float[125,1,2,4] y) {{ y = {op}<hidden_size=4, direction="{direction}">(x, w, r) }}'
    return model(text, w=normal(1, 4 * gates, 3) * 0.3, r=normal(1, 4 * gates, 4) * 0.3)


@pytest.mark.parametrize(("op", "gates", "direction"), [("LSTM", 4, "reverse"), ("GRU", 3, "forward")])
def test_a_sequence_that_ends_inside_a_block(op, gates, direction):
    proto, x = layer(op, gates, direction), normal(125, 2, 3)
    assert_close(imported(proto, x=x), expected(proto, x=x))


def test_the_steps_of_a_long_sequence_share_kernels():
    built = graph.build(read(layer("RNN", 1, "forward")).workloads[0], Target("cpu", "any", "generic"))
    assert len({call.kernel.hash for call in built.calls}) < 50
