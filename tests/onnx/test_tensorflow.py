"""TensorFlow is an optional extra of several hundred megabytes, which CI installs."""

import errno
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from compiler import reference, runtime
from compiler.findings import Rejected
from compiler.frontend import onnx as importer
from compiler.options import Options
from tests.support import require
from tuneyard import commands

IMAGE = np.random.default_rng(0).standard_normal((2, 12, 12, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def tf():
    require(importlib.util.find_spec("tf2onnx"), "needs requirements-tensorflow.txt")
    return importlib.import_module("tensorflow")


@pytest.fixture(scope="module")
def network(tf):
    layers = tf.keras.layers
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential(
        [
            layers.Input(IMAGE.shape[1:], name="image"),
            layers.Conv2D(8, 3, padding="same", activation="relu", bias_initializer="normal"),
            layers.BatchNormalization(beta_initializer="normal", moving_mean_initializer="normal"),
            layers.MaxPooling2D(),
            layers.DepthwiseConv2D(3),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(5, activation="softmax"),
        ]
    )
    return model


def answer(path, value):
    asked = importer.read(path, Options())
    reading = importer.read(path, Options(dims={question.name: (len(value),) for question in asked.questions}))
    assert reading.format == "tensorflow"
    (workload,) = reading.workloads
    return reference.evaluate(workload.outputs, {workload.inputs[0]: value})[0]


def test_a_zipped_saved_model_matches_tensorflow(network, tmp_path):
    network.export(tmp_path / "saved", verbose=False)
    path = Path(shutil.make_archive(tmp_path / "network", "zip", tmp_path, "saved"))
    np.testing.assert_allclose(answer(path, IMAGE), network(IMAGE), rtol=1e-4)


def freeze(tf, network, tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    function = tf.function(network).get_concrete_function(tf.TensorSpec(IMAGE.shape))
    path = tmp_path / "frozen.pb"
    path.write_bytes(convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString())
    return path


def test_a_frozen_graph_s_artifact_matches_tensorflow_and_onnx_runtime(tf, network, tmp_path, capsys):
    words = [str(freeze(tf, network, tmp_path)), "--target", "cpu", "--trials", "0", "--json"]
    capsys.readouterr()
    assert commands.main(["tune", *words, "--out", str(tmp_path / "artifact")]) == 0
    assert json.loads(capsys.readouterr().out)["comparisons"][0]["reference"] == "ONNX Runtime"
    with runtime.open_artifact(tmp_path / "artifact") as model:
        (got,) = model.run({model.inputs[0]["name"]: IMAGE}).values()
    np.testing.assert_allclose(got, network(IMAGE), rtol=1e-4)


def test_a_saved_model_of_tensorflow_1_with_an_embedding(tf, tmp_path):
    table, ids = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([3, 0], np.int32)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(tf.int32, [None])
        rows = tf.gather(tf.Variable(table), given)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"ids": given}, {"rows": rows})
    np.testing.assert_array_equal(answer(tmp_path / "saved", ids), table[ids])


def test_a_graph_that_reads_a_file_is_refused(tf, tmp_path):
    (tmp_path / "number").write_text("7")
    with tf.Graph().as_default() as graph:
        number = tf.strings.to_number(tf.io.read_file(str(tmp_path / "number")))
        tf.add(tf.compat.v1.placeholder(tf.float32, [1]), number)
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(Rejected, match="ReadFile"):
        importer.read(tmp_path / "graph.pb", Options())


def test_without_the_extra_a_graph_is_told_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (tmp_path / "graph.pb").write_bytes(b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder")
    with pytest.raises(Rejected) as raised:
        importer.read(tmp_path / "graph.pb", Options())
    assert "pip install tensorflow-cpu tf2onnx" in raised.value.findings[0].hint


@pytest.mark.parametrize(
    ("message", "kind"),
    [("f; No space left on device", OSError), ("OOM when allocating", MemoryError), (None, OSError)],
)
def test_a_full_machine_is_not_the_graphs_fault(tf, message, kind, monkeypatch):
    def fail(*_args):
        raise tf.errors.ResourceExhaustedError(None, None, message) if message else OSError(errno.ENOSPC, "")

    monkeypatch.setattr(importer.files.tensorflow, "_frozen", fail)
    with pytest.raises(kind):
        importer.files.tensorflow.from_frozen_graph(b"")
