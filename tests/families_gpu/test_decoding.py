"""Products and attention over few rows: the chains that they form, and their families' answers."""

import numpy as np
import pytest

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.ir import tensor
from compiler.ir.dtype import FLOAT16, FLOAT32
from compiler.ir.loop import Intrinsic, Store, expressions, walk
from compiler.ir.rewrite import loads
from compiler.ops import shape
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.families_gpu.decoding import CASES, cached_attention, dense, given, norm
from tests.families_gpu.kernels import check, kernel_of, random_inputs, varied

MALI, T4, H100, CPU = (PROFILES[name] for name in ("mali", "t4", "h100", "avx2"))


def calls_of(outputs, target):
    inputs = tuple(t for t in tensor.topological(outputs) if t.body is None and t.data is None)
    return graph.build(tensor.Workload("case", inputs, outputs, tuple("yzw")[: len(outputs)]), target).calls


@pytest.mark.parametrize("name", ["one_row", "norm_first", "gated_halves", "cached_masked"])
def test_schedules_match_the_reference(name, opencl):
    family, make = CASES[name]
    kernel = kernel_of(make(), MALI)
    check(kernel, varied(kernel, MALI, family, 1), MALI, opencl)


@pytest.mark.parametrize(("name", "target"), [("gated_norm", H100), ("norm_first", T4), ("cached", H100)])
def test_they_are_the_default_and_touch_only_constants_and_the_workloads_inputs_before_the_wait(name, target):
    family, make = CASES[name]
    chain = kernel_of(make(), target)
    record = schedule.default(chain, target)
    program = schedule.lower(chain, record, target)
    usage = link.assemble(codegen.emit(program, target), target).usage
    assert record.family == family and verify(program, target, usage, quick=True).ok
    for launch in program.launches if target is H100 else ():
        statements = list(walk(launch.body))
        early = statements[: [isinstance(s, Intrinsic) and s.name == "await_inputs" for s in statements].index(True)]
        touched = {load.buffer for s in early for load in loads(*expressions(s))}
        touched |= {region.buffer for s in early if isinstance(s, Intrinsic) for region in s.regions}
        assert {s.buffer for s in early if isinstance(s, Store) and s.buffer.scope == "global"} <= {*chain.outputs[1:]}
        assert all(buffer.constant or buffer in chain.given for buffer in touched if buffer.scope == "global")


def test_a_norm_joins_a_product_only_on_a_gpu_with_few_rows_and_no_other_reader():
    few, many = norm(given((16, 64), FLOAT16)), norm(given((17, 64), FLOAT16))
    cases = [
        ((dense(few, 64),), H100),
        ((dense(few, 64),), CPU),
        ((dense(many, 64),), H100),
        ((dense(few, 64), few), H100),
    ]
    assert [len(calls_of(*case)) for case in cases] == [1, 2, 2, 2]


def test_a_cache_that_another_kernel_reads_stays_outside_the_chain():
    y, keys, values = cached_attention(1, 1, 2, 1, 40, 8, FLOAT32)
    window = shape.strided_slice(keys, [slice(None), slice(None), slice(1, None), slice(None)])
    calls = calls_of((y, window, values), H100)
    assert max(len(call.outputs) for call in calls) == 2 and len(calls) == 4


def test_hidden_tiles_of_keys_and_nans_give_what_the_separate_kernels_do(opencl):
    chain = kernel_of(cached_attention(3, 1, 1, 1, 99, 4, FLOAT32, masked=True), MALI)
    inputs = random_inputs(chain)
    (mask,) = [array for array in inputs if array.size == 300]
    mask[:70], mask[100:200], mask[290] = -np.inf, -np.inf, np.nan
    expected = reference.run_kernel(chain, inputs)
    assert np.isnan(expected[0]).tolist() == [False] * 4 + [True] * 8
    record = schedule.Schedule(chain.hash, MALI.key, "split_attention", {"rows": 1, "tile": 32, "steps": 2})
    for got, wanted in zip(runtime.run_program(schedule.lower(chain, record, MALI), MALI, inputs, opencl), expected):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-6)


def test_samples_of_a_chain_cover_each_output():
    chain = kernel_of(CASES["cached_masked"][1](), H100)
    inputs = random_inputs(chain)
    samples = reference.sample_kernel(chain, inputs, 64, np.random.default_rng(0))
    for (positions, values), whole in zip(samples, reference.run_kernel(chain, inputs), strict=True):
        np.testing.assert_allclose(values, whole[positions], 1e-5, 1e-6)
