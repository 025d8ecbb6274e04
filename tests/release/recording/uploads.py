"""The workloads of a recording. Each definition has its own sizes, so none recalls another's schedules."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

DENSE = """\
import tvm
from tvm import te

rows = {rows}
x = te.placeholder((rows, {depth}), name="x", dtype="{dtype}")
w = te.placeholder(({columns}, {depth}), name="w", dtype="{dtype}")
k = te.reduce_axis((0, {depth}), name="k")
y = te.compute((rows, {columns}), lambda i, j: te.sum(x[i, k] * w[j, k], axis=k), name="y")
"""
OWN_SCHEDULE = """
s = te.create_schedule(y.op)
i, j = s[y].op.axis
outer, inner = s[y].split(j, factor=8)
s[y].reorder(i, outer, k, inner)
s[y].vectorize(inner)
s[y].parallel(i)
tvm.build(s, [x, w, y], target="llvm")
"""
TALL_GRID = """
s = te.create_schedule(y.op)
i, j = s[y].op.axis
s[y].bind(i, te.thread_axis("blockIdx.y"))
s[y].bind(j, te.thread_axis("threadIdx.x"))
tvm.build(s, [x, w, y], target="cuda")
"""


def dense(rows, columns, depth, dtype="float32"):
    return DENSE.format(rows=rows, columns=columns, depth=depth, dtype=dtype)


def model(nodes, inputs, outputs, weights=()):
    constants = [numpy_helper.from_array(array, name) for name, array in dict(weights).items()]
    graph = helper.make_graph(nodes, "network", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def network(seed):
    random = np.random.default_rng(seed)
    shapes = {"filters": (8, 3, 3, 3), "scale": (8,), "bias": (8,), "mean": (8,), "classes": (288, 10)}
    weights = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["variance"] = random.uniform(0.5, 1.5, 8).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["image", "filters"], ["filtered"], "conv", pads=[1, 1, 1, 1]),
        helper.make_node("BatchNormalization", ["filtered", "scale", "bias", "mean", "variance"], ["normal"], "norm"),
        helper.make_node("Relu", ["normal"], ["active"], "relu"),
        helper.make_node("Flatten", ["active"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "classes"], ["logits"], "classify"),
        helper.make_node("Softmax", ["logits"], ["scores"], "softmax"),
    ]
    return model(nodes, [floats("image", "batch", 3, 6, 6)], [floats("scores", "batch", 10)], weights)


def detector():
    """Its last operator draws random numbers."""
    nodes = [
        helper.make_node("Relu", ["heat"], ["peaks"], "relu"),
        helper.make_node("Bernoulli", ["peaks"], ["places"], "find"),
    ]
    return model(nodes, [floats("heat", 4, 8)], [floats("places", 4, 8)])


def write(folder):
    folder.mkdir()
    scripts = {
        "dense": dense(48, 40, 56),
        "half": dense(256, 256, 256, "float16"),
        "large": dense(2048, 2048, 2048, "float16"),
        "constant": dense(8, 24, 32),
        "own": dense(16, 32, 24) + OWN_SCHEDULE,
        "tall_grid": dense(215296, 4, 1) + TALL_GRID,
        "open": dense('te.var("n")', 16, 20),
        "faulty": dense(20, 24, 28),
        "cancelled": dense(64, 72, 80),
        "continued": dense(12, 16, 36),
    }
    for name, text in scripts.items():
        (folder / f"{name}.py").write_text(text)
    random = np.random.default_rng(0)
    np.save(folder / "w.npy", random.normal(size=(24, 32)).astype(np.float32))
    np.savez(folder / "samples.npz", x=random.normal(size=(8, 32)).astype(np.float32))
    onnx.save(detector(), folder / "detector.onnx")
    image = random.normal(size=(2, 3, 6, 6)).astype(np.float32)
    for seed, name in enumerate(["network", "retrained"]):
        onnx.save(network(seed), folder / f"{name}.onnx")
        peer = onnxruntime.InferenceSession(folder / f"{name}.onnx", providers=["CPUExecutionProvider"])
        np.savez(folder / f"{name}.npz", image=image, scores=peer.run(None, {"image": image})[0])
