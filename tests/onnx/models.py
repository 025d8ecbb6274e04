"""Small models in ONNX's text form, and their answers from the importer and from ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from compiler import reference
from compiler.frontend.onnx import read_model
from compiler.frontend.onnx.constants import Constants
from compiler.frontend.onnx.model import unpack
from compiler.options import parse


def model(text, opset=18, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> model {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return proto


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def read(proto, **options):
    own = onnx.load_from_string(proto.SerializeToString())
    return read_model(unpack("model", own, None), parse(options), Constants())


def evaluate(workload, inputs):
    return reference.evaluate(workload.outputs, {x: inputs[x.name] for x in workload.inputs})


def imported(proto, **inputs):
    reading = read(proto)
    assert reading.ready, reading.findings
    return evaluate(reading.workloads[0], inputs)


def expected(proto, **inputs):
    return _run(proto, onnxruntime.SessionOptions(), inputs)


def as_written(proto, **inputs):
    """ONNX Runtime's optimiser rounds the activations of a weight-only product to bytes."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(proto, settings, inputs)


def _run(proto, settings, inputs):
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), settings).run(None, inputs)


def assert_close(results, answers):
    for result, answer in zip(results, answers, strict=True):
        np.testing.assert_allclose(result, answer, rtol=1e-4, atol=2e-5, strict=True)
