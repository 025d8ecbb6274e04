import numpy as np

from compiler import graph, reference
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32
from compiler.ir.tensor import axis, compute, placeholder, reduce
from compiler.targets import Target
from tests.draws import Draw, run_graph


def test_a_product_too_large_for_one_piece_matches_numpy():
    a, b, k = placeholder([900, 700], FLOAT32, "a"), placeholder([700, 800], FLOAT32, "b"), axis("k", 700)
    c = compute([900, 800], lambda i, j: reduce("sum", a[i, k] * b[k, j], [k]), "c")
    x, y = (np.random.default_rng(0).standard_normal(t.shape, np.float32) for t in (a, b))
    np.testing.assert_allclose(reference.evaluate([c], {a: x, b: y})[0], x.astype(float) @ y, 1e-6, 1e-6)


def test_a_float16_sum_does_not_stall():
    x, k = placeholder([5000], FLOAT16, "x"), axis("k", 5000)
    (total,) = reference.evaluate([compute([], lambda: reduce("sum", x[k], [k]), "s")], {x: np.ones(5000, np.float16)})
    assert total == 5000 and total.dtype == np.float16


def test_the_two_integer_divisions_and_division_by_zero():
    a, b = placeholder([3], INT32, "a"), placeholder([3], INT32, "b")
    tensors = [
        compute([3], lambda i, op=op: arith.apply(op, a[i], b[i]), op) for op in ("div", "rem", "floordiv", "floormod")
    ]
    got = reference.evaluate(tensors, {a: np.int32([-7, 7, 5]), b: np.int32([2, -2, 0])})
    assert [values.tolist() for values in got] == [[-3, -3, 0], [-1, 1, 0], [-4, -4, 0], [1, -1, 0]]


def test_samples_agree_with_whole_tensors_and_kernels():
    rng = np.random.default_rng(0)

    def run_and_sample(kernel, inputs):
        outputs = reference.run_kernel(kernel, inputs)
        for output, (positions, values) in zip(outputs, reference.sample_kernel(kernel, inputs, 40, rng), strict=True):
            np.testing.assert_allclose(values, output[positions], 2e-3, 1e-5)
        return outputs

    for seed in range(40):
        draw = Draw(seed)
        output = draw.workload.outputs[-1]
        positions = rng.integers(0, output.size, 20)
        whole = reference.evaluate([output], draw.given)[0].reshape(-1)
        np.testing.assert_allclose(reference.sample_tensor(output, draw.given, positions), whole[positions], 2e-3, 1e-5)
        length = output.shape[-1] if output.shape else 1
        rows = positions[:, None] // length * length + rng.integers(0, length, (20, 3))
        np.testing.assert_allclose(reference.sample_tensor(output, draw.given, rows), whole[rows], 2e-3, 1e-5)
        run_graph(graph.build(draw.workload, Target("cpu", "any", "generic")), draw.given.values(), run_and_sample)
