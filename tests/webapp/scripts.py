"""Uploads whose names are markup and spreadsheet formulas."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = f"""\
from tvm import te

a = te.placeholder((24, 40), name="a{MARKUP}")
b = te.placeholder((40, 32), name="b")
k = te.reduce_axis((0, 40), name="k")
c = te.compute((24, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="={MARKUP}")
"""
BROKEN = SCRIPT.replace("b[k, j]", "b[k, j + 1]")


def model(blocks=4, last="Tanh", batch=2):
    """The bytes of a model: a reshape to its input's own shape, residual blocks of three nodes, and one more node."""
    nodes = [
        helper.make_node("Shape", ["x"], ["extents"], "shape"),
        helper.make_node("Reshape", ["x", "extents"], [f"h0{MARKUP}"], "reshape"),
    ]
    for n in range(blocks):
        nodes += [
            helper.make_node("MatMul", [f"h{n}{MARKUP}", "w"], [f"product{n}"], f"dense{n}{MARKUP}"),
            helper.make_node("Relu", [f"product{n}"], [f"positive{n}"], f"relu{n}"),
            helper.make_node("Add", [f"positive{n}", f"h{n}{MARKUP}"], [f"h{n + 1}{MARKUP}"], f"add{n}"),
        ]
    nodes.append(helper.make_node(last, [f"h{blocks}{MARKUP}"], [MARKUP], "last"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 8]) for name in ("x", MARKUP))
    weights = numpy_helper.from_array(np.linspace(-0.2, 0.2, 64, dtype=np.float32).reshape(8, 8), "w")
    graph = helper.make_graph(nodes, "blocks", [x], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()
