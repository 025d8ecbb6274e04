"""A small model with several tasks, and the checks that a run of it must pass however it was disturbed."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RUN_ARTIFACT = """
import sys, numpy as np
sys.path.insert(0, ".")
import model
np.save("y.npy", model.load().run({"x": np.load("x.npy")})["y"])
"""


def write_model(path, widths=(48, 96, 64, 80, 32), rows=32, batch=None):
    """Dense layers of different sizes, each a task of its own. Returns an input and the right output for it.

    `batch` names the first dimension, and so leaves its size open.
    """
    rng = np.random.default_rng(0)
    x = y = rng.standard_normal((rows, widths[0]), dtype=np.float32)
    names = ["x", *(f"hidden{i}" for i in range(len(widths) - 2)), "y"]
    nodes, weights = [], []
    for i, shape in enumerate(pairwise(widths)):
        weight = rng.standard_normal(shape, dtype=np.float32) * np.float32((2 / shape[0]) ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"w{i}"))
        nodes.append(helper.make_node("MatMul", [names[i], f"w{i}"], [f"product{i}"], f"dense{i}"))
        nodes.append(helper.make_node("Relu", [f"product{i}"], [names[i + 1]], f"relu{i}"))
        y = np.maximum(y @ weight, 0)
    shapes = {"x": (batch or rows, widths[0]), "y": (batch or rows, widths[-1])}
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return x, y


def assert_artifact_gives(site, run_id, folder, x, y):
    site.client.run(run_id).download(folder)
    np.save(folder / "x.npy", x)
    subprocess.run([sys.executable, "-I", "-c", RUN_ARTIFACT], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "y.npy"), y, rtol=1e-3, atol=1e-4)


def saved_trials(database):
    """Through a plain connection, so that it sees only what was committed."""
    columns = "id, task_id, number, purpose, CAST(schedule AS TEXT), ms, node"
    return [tuple(row) for row in database.execute(f"SELECT {columns} FROM tasks_trial ORDER BY id").fetchall()]


def assert_none_lost_or_doubled(earlier, saved, report, budget):
    assert report["state"] == "succeeded", report
    assert earlier and len(earlier) < budget and set(earlier) <= set(saved)
    paid = [(task, schedule) for _, task, _, purpose, schedule, *_ in saved if purpose not in ("retime", "in-model")]
    assert len(paid) == len(set(paid)) == sum(task["trials"] for task in report["tasks"]) == budget
