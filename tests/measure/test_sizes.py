"""Trials of kernels with run-time sizes."""

from dataclasses import replace

import numpy as np
import pytest

from compiler import graph, runtime
from compiler.compilation import choose_default
from compiler.ir import arith
from compiler.ir.expr import Op
from compiler.ir.rewrite import transform
from compiler.measure import builder, limits, rungs
from compiler.measure.rig import Rig, Wrong
from tests.onnx.models import model, read

SUMS = "(float[n,8] x) => (float[8] y) { y = ReduceSum<keepdims=0>(x, zero) }"
APPENDED = """(float[new,8] x, float[past,8] past_k) => (float[8] y, float[?,8] present_k) {
    k = Neg(x)  present_k = Concat<axis=0>(past_k, k)  y = ReduceMax<keepdims=0>(present_k, zero) }"""


@pytest.fixture(scope="module")
def device():
    return runtime.find_device("cpu")


def last_rung(text, device, **options):
    workloads = read(model(text, zero=np.array([0])), **options).workloads
    return rungs.ladder([graph.build(workload, device.target) for workload in workloads])[-1]


def measured(kernel, sizes, device, built_from=None):
    other = built_from or kernel
    built = builder.build(other, choose_default(other, device.target).lowered.schedule, device.target)
    rig = Rig(device, kernel, device.target, sizes)
    try:
        return rig.measure(built, 1e-4, None, False, None)
    finally:
        rig.close()


def test_a_rung_is_timed_at_an_odd_size_within_it_and_counts_that_work(device):
    rung = last_rung("(float[n,8] x) => (float[n,8] y) { y = Exp(x) }", device, dim="n=17..128")
    (call,) = rung.graph.calls
    assert rung.typical == {"n": 77} and rung.trials(call) == (((77,),), ((31,),))
    assert limits.needs(call.kernel, rung.trials(call)[0]) == (77 * 8, 77 * 8 * 8)
    assert measured(call.kernel, rung.trials(call), device) > 0


def test_a_kernel_that_writes_only_the_new_part_of_the_state_passes(device):
    rung = last_rung(APPENDED, device, dim="new=2..5\npast=0..50", state="past_*=present_*")
    assert all(isinstance(measured(call.kernel, rung.trials(call), device), float) for call in rung.graph.calls)


@pytest.mark.parametrize("fault", ["multiplies by zero", "keeps the size that is timed"])
def test_a_candidate_that_mishandles_the_size_is_wrong(device, fault):
    rung = last_rung(SUMS, device, dim="n=17..128")
    (call,) = rung.graph.calls

    def planted(node):
        match node:
            case Op("select", (live, value, _)) if fault == "multiplies by zero":
                return value * arith.cast(live, value.dtype)
            case Op("size") if fault != "multiplies by zero":
                return arith.const(77, node.dtype)
        return node

    faulty = replace(call.kernel.changed(lambda root: transform(root, planted)), limits={})
    result = measured(call.kernel, rung.trials(call), device, faulty)
    assert isinstance(result, Wrong) and "at the run-time sizes [31]" in result.text
