"""Small quantised ONNX models, as bytes."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class _Graph:
    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def weight(self, name, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, operator, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def rounded(self, x, name):
        steps = self.weight(f"{name}.scale", np.float32(0.05)), self.weight(f"{name}.zero", np.uint8(120))
        return self.node("DequantizeLinear", f"{name}.dq", self.node("QuantizeLinear", f"{name}.q", x, *steps), *steps)

    def serialised(self, y, shape, out_shape):
        ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", shape), (y, out_shape))]
        graph = helper.make_graph(self.nodes, "narrow", *ports, self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def qdq(blocks=4, odd=(), rows=64, width=64):
    """Residual blocks of a product and a sum. The `odd` ones have a scale for each step of their sums."""
    g = _Graph()
    x = g.rounded("x", "x")
    for n in range(blocks):
        values = g.weight(f"w{n}", g.rng.integers(-60, 60, (width, width), np.int8))
        scales = g.weight(f"w{n}.scale", g.rng.uniform(1e-3, 2e-3, width).astype(np.float32))
        w = g.node("DequantizeLinear", f"w{n}.dq", values, scales, axis=0 if n in odd else 1)
        y = g.rounded(g.node("MatMul", f"dense{n}", x, w), f"dense{n}")
        x = g.rounded(g.node("Add", f"add{n}", x, y), f"add{n}")
    return g.serialised(x, [rows, width], [rows, width])


def four_bit(rows=4, width=256):
    g = _Graph()
    values = g.weight("w", g.rng.integers(0, 256, (width, width // 32, 16), np.uint8))
    scales = g.weight("scales", g.rng.uniform(0.01, 0.02, width * width // 32).astype(np.float32))
    sizes = {"K": width, "N": width, "bits": 4, "block_size": 32}
    y = g.node("MatMulNBits", "dense", "x", values, scales, domain="com.microsoft", **sizes)
    return g.serialised(y, [rows, width], [rows, width])


def floats(rows=256, width=256):
    g = _Graph()
    y = g.node("MatMul", "dense", "x", g.weight("w", g.rng.standard_normal((width, width), np.float32) / 16))
    return g.serialised(y, [rows, width], [rows, width])
