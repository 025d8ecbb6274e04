"""However deep or wide a workload is, each kernel stays within what devices and code generators can take."""

import functools
import pickle

import numpy as np
import pytest

from compiler import graph, reference
from compiler.ir import arith
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Workload, axis, compute, constant, placeholder, reduce, topological
from compiler.ops.elementwise import elementwise
from compiler.ops.linalg import matmul
from compiler.ops.shape import concat, take
from compiler.targets import Target
from tests.draws import run_graph

RNG = np.random.default_rng(0)


def inputs(count, *shape, dtype=FLOAT32):
    return [placeholder(shape, dtype, f"x{n}") for n in range(count)]


def total(parts):
    return elementwise(lambda *values: functools.reduce(arith.add, values), *parts, name="sum")


def wide_concat():
    return concat([placeholder((1 + n % 3, 4), FLOAT32, f"x{n}") for n in range(300)])


def wide_sum():
    return total(inputs(600, 5))


def wide_sum_of_halves():
    return total(inputs(200, 5, dtype=FLOAT16))


def guarded_sum_in_a_reduction():
    parts, k = inputs(250, 3, 4), axis("k", 5)

    def element(i):
        return reduce("sum", arith.select(k > 0, functools.reduce(arith.add, [x[i, k - 1] for x in parts]), 1.0), [k])

    return compute([3], element, "y")


def tree_of_sums():
    parts = inputs(400, 5)
    return total([total(parts[start : start + 20]) for start in range(0, 400, 20)])


def chain_of_deep_expressions():
    (x,) = (y,) = inputs(1, 5)
    for _ in range(12):
        y = elementwise(lambda a, b: functools.reduce(lambda v, _: v * 0.5 + b, range(70), a), y, x, name="y")
    return y


def chain_of_gathers():
    (y,), order = inputs(1, 6), constant(np.array([1, 2, 0, 5, 3, 4], INT32.numpy), "order")
    for _ in range(60):
        y = take(y, order)
    return y


def many_siblings():
    def weights(*shape):
        return constant(RNG.standard_normal(shape).astype(np.float32), "w")

    (x,) = inputs(1, 4, 16)
    return total([total([matmul(x, weights(16, 8)), weights(8), weights(8), weights(8)]) for _ in range(70)])


def workload(output):
    given = tuple(t for t in topological([output]) if t.body is None and t.data is None)
    return Workload("test", given, (output,), ("y",))


@pytest.mark.parametrize(
    "make",
    [
        wide_concat,
        wide_sum,
        wide_sum_of_halves,
        guarded_sum_in_a_reduction,
        tree_of_sums,
        chain_of_deep_expressions,
        chain_of_gathers,
        many_siblings,
    ],
)
def test_kernels_are_bounded_and_right(make):
    sent = pickle.loads(pickle.dumps(workload(make())))
    built = graph.build(sent, Target("cpu", "any", "generic"))
    for call in built.calls:
        kernel = pickle.loads(pickle.dumps(call.kernel))
        assert len(kernel.inputs + kernel.outputs) <= 110
        assert max(node.depth for node in kernel.expressions) <= 140
    arrays = [RNG.standard_normal(x.shape).astype(x.dtype.numpy) for x in sent.inputs]
    (want,) = reference.evaluate(sent.outputs, dict(zip(sent.inputs, arrays)))
    (got,) = run_graph(built, arrays, reference.run_kernel)
    np.testing.assert_allclose(got, want.reshape(-1), 1e-4, 1e-4)


def test_concatenations_that_extend_one_another_share_their_runs():
    parts = inputs(99, 2, 3)
    outputs = tuple(concat(parts[:count]) for count in range(96, 100))
    built = graph.build(Workload("test", tuple(parts), outputs, tuple("abcd")), Target("cpu", "any", "generic"))
    assert len(built.calls) == len(outputs) + 99 // 16
    assert max(len(nodes(*call.kernel.expressions)) for call in built.calls) < 100
