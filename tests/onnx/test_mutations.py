"""A damaged model gives a result or a finding, never a crash or a hang."""

import os

import numpy as np
import onnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from compiler import graph
from compiler.findings import Rejected, errors
from compiler.frontend import onnx as importer
from compiler.frontend.onnx.operators import OPERATORS
from compiler.options import Options
from compiler.targets.profiles import PROFILES
from tests.onnx.test_operators import CASES, unary

SEEDS = [unary(*case).SerializeToString() for name, case in CASES.items() if not name.startswith("long")]
NUMBERS = st.sampled_from([-(2**63), -(2**31), -3, -2, -1, 0, 1, 2, 3, 5, 11, 1000, 2**31, 2**63 - 1])
SEEDED = settings(
    max_examples=int(os.environ.get("EXAMPLES", "150")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def mutate(proto, draw):
    def pick(items):
        return draw(st.sampled_from(list(items)))

    node = pick(proto.graph.node)
    match draw(st.integers(0, 7)):
        case 0:
            node.op_type = pick(sorted(OPERATORS))
            if draw(st.booleans()):
                node.ClearField("attribute")
        case 1 if node.attribute:
            attribute = pick(node.attribute)
            if attribute.ints:
                attribute.ints[pick(range(len(attribute.ints)))] = draw(NUMBERS)
            elif attribute.type == attribute.INT:
                attribute.i = draw(NUMBERS)
            else:
                node.attribute.remove(attribute)
        case 2:
            names = ["", "x", *(tensor.name for tensor in proto.graph.initializer)]
            node.input[pick(range(len(node.input) + 1)) :] = draw(st.lists(st.sampled_from(names), max_size=2))
        case 3:
            pick(proto.graph.input[0].type.tensor_type.shape.dim).dim_value = draw(NUMBERS)
        case 4:
            proto.graph.input[0].type.tensor_type.elem_type = draw(st.integers(0, 17))
        case 5 if proto.graph.initializer:
            tensor = pick(proto.graph.initializer)
            values = np.array(draw(st.lists(NUMBERS, max_size=8))).astype(pick(["int64", "float32"]))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 6:
            proto.opset_import[0].version = draw(st.integers(0, 31))
        case 7:
            proto.graph.input[0].type.tensor_type.shape.dim.add(dim_value=draw(st.integers(0, 3)))


def assert_result_or_finding(content, folder):
    path = folder / "model.onnx"
    path.write_bytes(content)
    try:
        reading = importer.read(path, Options())
        findings = reading.findings or graph.build(reading.workloads[0], PROFILES["avx2"]).findings
    except Rejected as rejection:
        findings = rejection.findings
        assert findings
    for found in errors(findings):
        assert found.hint
        assert found.code in ("syntax", "invalid", "unsupported", "limit", "unbound-dimension"), found


@SEEDED
@given(st.sampled_from(SEEDS), st.integers(1, 3), st.data())
def test_changed_nodes_types_and_weights(tmp_path, seed, changes, data):
    proto = onnx.load_from_string(seed)
    for _ in range(changes):
        mutate(proto, data.draw)
    assert_result_or_finding(proto.SerializeToString(), tmp_path)


@SEEDED
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes(tmp_path, seed, changes):
    content = bytearray(seed)
    for position, value in changes:
        content[position % len(content)] = value
    assert_result_or_finding(bytes(content), tmp_path)
