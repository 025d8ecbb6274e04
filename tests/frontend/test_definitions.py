"""What a script computes, and which of its workloads is taken."""

import json
import runpy
from math import prod

import numpy as np
import pytest

from tests.frontend.scripts import assert_computes, error, evaluate, read, workload
from tests.support import EXAMPLES

SIGNATURES = json.loads((EXAMPLES / "signatures.json").read_text())
VALUES = runpy.run_path(str(EXAMPLES / "expected.py"))["VALUES"]


@pytest.mark.parametrize("case", VALUES)
def test_examples_have_their_signatures_and_values(case):
    path = EXAMPLES / case.split()[0]
    work = workload(path.read_text(), dims={"n": (8,)} if "--dim" in case else {})
    shown = {side: [[x.dtype, list(x.shape)] for x in getattr(work, side)] for side in ("inputs", "outputs")}
    assert shown == SIGNATURES[path.name]
    if sum(prod(x.shape) for x in work.inputs + work.outputs) < 300_000:
        assert_computes(work, VALUES[case], 4e-3 if "fp16" in case else 1e-4)


def element(expression, dtype="float32", other="float32"):
    return workload(f"""
        a, b = te.placeholder((12,), "{dtype}"), te.placeholder((12,), "{other}")
        y = te.compute((12,), lambda i: {expression})
    """)


@pytest.mark.parametrize(
    ("expression", "a", "b", "result"),
    [
        ("a[i] + 1", "float16", "float16", "float16"),
        ("a[i] + 1.0", "float16", "float16", "float32"),
        ("a[i] * b[i]", "float16", "float64", "float64"),
        ("a[i] + b[i]", "int64", "float16", "float16"),
        ("a[i] + 1", "int8", "int8", "int32"),
        ("a[i] * b[i]", "int8", "int8", "int8"),
        ("a[i] + b[i]", "int32", "uint32", "uint32"),
        ("a[i] + b[i]", "uint8", "int16", "int16"),
        ("a[i] < b[i]", "int8", "float32", "bool"),
        ("(a[i] > 0) * b[i]", "int8", "float64", "float64"),
        ("i * 2", "int8", "int8", "int32"),
        ("i.astype('int64') * 2", "int8", "int8", "int64"),
        ("te.if_then_else(i < 3, a[i], 0)", "float16", "int8", "float16"),
        ("te.exp(a[i])", "int32", "int8", "float32"),
    ],
)
def test_types_are_promoted_as_in_tvm(expression, a, b, result):
    assert element(expression, a, b).outputs[0].dtype == result


STEPS = np.arange(12)


@pytest.mark.parametrize(
    ("expression", "function"),
    [
        ("(i - 7) // 3 * 10 + (i - 7) % 3", lambda a, b: (STEPS - 7) // 3 * 10 + (STEPS - 7) % 3),
        (
            "te.truncdiv(i - 7, 3) * 10 + te.truncmod(i - 7, 3)",
            lambda a, b: np.fix((STEPS - 7) / 3) * 10 + np.fmod(STEPS - 7, 3),
        ),
        ("a[tvm.tir.indexmod(i + 5, 12)] - b[tvm.indexdiv(i, 2)]", lambda a, b: np.roll(a, -5) - b[STEPS // 2]),
        ("a[11 - i.astype('int64')]", lambda a, b: a[::-1]),
        ("te.round(i * 0.5 - 3)", lambda a, b: [-3, -3, -2, -2, -1, -1, 0, 1, 1, 2, 2, 3]),
        (
            "te.max(a[i], b[i], 0) + tvm.tirx.Min(a[i], 0.5)",
            lambda a, b: np.maximum(np.maximum(a, b), 0) + np.minimum(a, 0.5),
        ),
        ("te.sigmoid(a[i]) * te.rsqrt(b[i] ** 2 + 1)", lambda a, b: 1 / (1 + np.exp(-a)) / np.sqrt(b**2 + 1)),
        ("te.log2(te.abs(a[i])) + te.power(2.0, b[i])", lambda a, b: np.log2(abs(a)) + 2**b),
        ("te.if_then_else(te.any(i == 0, a[i] > b[i]), 1.0, -1)", lambda a, b: np.where((STEPS == 0) | (a > b), 1, -1)),
        ("sum(a[(i + d) % 12] * w for d, w in enumerate([1, -2]))", lambda a, b: a - 2 * np.roll(a, -1)),
        ("te.popcount(i * 37)", lambda a, b: [bin(i * 37).count("1") for i in STEPS]),
        ("te.sum(a[(k := te.reduce_axis((2, 5)))], axis=k, where=k != 3, init=b[i])", lambda a, b: a[2] + a[4] + b),
        ("te.sum(a[(k := te.reduce_axis((0, i + 1)))], k) / (i + 1)", lambda a, b: np.cumsum(a) / (STEPS + 1)),
    ],
)
def test_scalar_expressions(expression, function):
    assert_computes(element(expression), function)


def test_a_custom_reducer_keeps_the_first_of_equal_values():
    work = workload((EXAMPLES / "definitions/argmax.py").read_text())
    where, _ = evaluate(work, [np.zeros((37, 1001), np.float32)])
    assert not where.any()
    assert not work.outputs[0].body.reducer.commutative


def test_a_custom_product_is_recognised():
    work = workload("""
        times = te.comm_reducer(lambda x, y: x * y, lambda t: tvm.tir.const(1, dtype=t), name="times")
        x = te.placeholder((3, 5))
        k = te.reduce_axis((0, 5))
        y = te.compute((3,), lambda i: times(x[i, k], axis=k))
    """)
    assert work.outputs[0].body.reducer.name == "prod"
    assert_computes(work, lambda x: x.prod(1))


def test_helpers_classes_and_driver_code():
    reading = read("""
        import argparse, logging, sys, time
        from collections import namedtuple
        from functools import reduce
        import numpy as np
        import tvm.testing
        from tvm.contrib import graph_executor

        parser = argparse.ArgumentParser()
        parser.add_argument("--batch-size", type=int, default="4")
        args = parser.parse_args()
        Size = namedtuple("Size", "rows columns")

        class Layer:
            gain = 2
            def __init__(self, size, *, name="x"):
                self.size, self.name = size, f"{name}_{size.rows:02d}"
            def build(self):
                x = tvm.placeholder(self.size, name=self.name, dtype=np.float32)
                stages = [x]
                for step in range(1, 4):
                    if step == 2:
                        continue
                    stages.append(tvm.compute(x.shape, lambda *at: stages[-1](*at) * self.gain + step))
                return stages[0], stages[-1]

        def main():
            logging.getLogger("autotvm").addHandler(logging.StreamHandler(sys.stdout))
            x, y = Layer(Size(args.batch_size, columns=reduce(lambda a, b: a * b, (2, 3)))).build()
            if not tvm.testing.device_enabled("llvm"):
                return
            with tvm.target.Target("llvm -mcpu=core-avx2 -libs=cblas") as target:
                f = tvm.build(tvm.create_schedule(y.op), [x, y], target)
            data = np.random.uniform(size=[int(n) for n in x.shape]).astype(x.dtype)
            for i in range(10**9):
                data[i] = i
            assert data.sum() > 0
            print("%.3f ms" % (f.time_evaluator(f.entry_name, tvm.cpu())(data).mean * 1e3))

        if __name__ == "__main__":
            main()
    """)
    assert [(x.name, x.shape) for x in reading.inputs] == [("x_04", (4, 6))]
    assert_computes(reading.workloads[0], lambda x: (x * 2 + 1) * 2 + 3)
    assert reading.suggested == {"target": "llvm -mcpu=core-avx2 -libs=cblas"}
    assert {found.severity for found in reading.findings} == {"note"}
    assert any("-libs" in found.message and found.line == 31 for found in reading.findings)


TWO = """
    def scale(n, gain=2):
        x = te.placeholder((n,), name="x")
        return [x, te.compute((n,), lambda i: x[i] * gain, name="y")]

    def twice():
        x, y = scale(4)
        return [te.compute((4,), lambda i: y[i] + 1, name="x"), y, x]

    def total(n):
        return topi.sum(te.placeholder((n,)))
"""


def test_several_workloads_are_a_choice_and_arguments_are_asked_for():
    reading = read(TWO)
    assert [choice.name for choice in reading.choices] == ["twice", "total"]
    assert [(q.option, f.code) for q, f in zip(reading.questions, reading.findings)] == [("function", "ambiguous")]
    (question,) = read(TWO, function="scale").questions
    assert (question.option, question.detail) == ("args", "scale(n, gain=2)")
    assert_computes(workload(TWO, function="scale", args=(3, 5)), lambda x: x * 5)
    assert_computes(workload(TWO, function="total", args=(7,)), np.sum)
    assert "scale(n, gain=2)" in error(TWO, function="scale", args=(1, 2, 3)).hint
    assert "twice, total" in error(TWO, function="nothing").hint


def test_a_returned_list_gives_the_order_and_names_are_unique():
    work = workload(TWO, function="twice")
    assert ([x.name for x in work.inputs], work.output_names) == (["x"], ("x_2", "y"))
    assert_computes(work, lambda x: (x * 2 + 1, x * 2))


def test_named_workloads_come_before_registered_ones_and_repeats_count_once():
    text = """
        @autotvm.template("mine/scale")
        def scale(n):
            x = te.placeholder((n,))
            y = topi.exp(x)
            return te.create_schedule(y.op), [x, y]

        @auto_scheduler.register_workload
        def other():
            return [topi.exp(te.placeholder((2,)))]

        task = autotvm.task.create("mine/scale", args=(6,), target="llvm")
        autotvm.tuner.XGBTuner(task).tune(n_trial=40)
        with autotvm.apply_history_best("scale.log"):
            tvm.build(*scale(6))
    """
    reading = read(text)
    assert ([x.shape for x in reading.inputs], reading.suggested) == ([(6,)], {"target": "llvm", "trials": 40})
    assert workload(text, args=(9,)).inputs[0].shape == (9,)
    assert [choice.name for choice in read(text.partition("task =")[0]).choices] == ["scale", "other"]


def test_without_a_list_every_placeholder_is_an_input_and_every_loose_end_an_output():
    work = workload("""
        b, unused, a = te.placeholder((2,)), te.placeholder((3,)), te.placeholder((2,))
        middle = a + b
        first, second = middle * 2, -middle
    """)
    assert ([x.name for x in work.inputs], work.output_names) == (["b", "unused", "a"], ("first", "second"))


DYNAMIC = """
    n, m = te.var("n"), te.size_var("m")
    x = te.placeholder((n, m, 2), name="x")
    gain = te.var("gain", "float32")
    y = te.compute((n - 1, m * 2), lambda i, j: x[i + 1, j // 2, j % 2] * gain)
"""


def test_dimensions_are_asked_for_all_at_once():
    reading = read(DYNAMIC)
    assert [(q.name, q.detail) for q in reading.questions] == [("n", "x"), ("m", "x")]
    assert reading.inputs[0].shape == ("n", "m", 2)
    assert {(found.code, found.line) for found in reading.findings} == {("unbound-dimension", 1)}


def test_dimensions_come_from_lists_and_from_shapes():
    reading = read(DYNAMIC, dims={"n": (2, 5), "m": (3,)})
    assert [(w.dims["n"], w.outputs[0].shape) for w in reading.workloads] == [(2, (1, 6)), (5, (4, 6))]
    assert_computes(workload(DYNAMIC, shapes={"x": (4, 3, 2)}), lambda x, gain: x[1:].reshape(3, 6) * gain)
    assert "(4, 3, 2)" in error(DYNAMIC, shapes={"x": (4, 3, 5)}).message
    assert "n, m" in error(DYNAMIC, dims={"batch": (1,)}).hint
    assert "x, gain" in error(DYNAMIC, shapes={"z": (1,)}).hint


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("y = te.compute((4,), lambda i: x[i] if x[i] > 0 else 0)", "unsupported", "te.if_then_else"),
        ("y = te.compute((4,), lambda i: te.if_then_else(0 < i < 3, x[i], 0))", "unsupported", "te.all"),
        ("y = te.compute((4,), lambda i: math.exp(x[i]))", "invalid", "te's functions"),
        ("y = te.compute((4,), lambda i: [1, 2, 3, 4][i])", "unsupported", "placeholder"),
        ("y = te.compute((4,), lambda i, j: x[i])", "invalid", "one index for each"),
        ("y = te.compute((4,), lambda i: x[i, 0])", "invalid", "2 indices"),
        ("y = te.compute((4,), lambda i: x[k])", "invalid", "axis=k"),
        ("y = te.compute((4,), lambda i: (i - 2) / 2)", "invalid", "//"),
        ("y = te.compute((4,), lambda i: x[i * 0.5])", "invalid", "index has type"),
        ("y = te.compute((5 / 2,), lambda i: x[i])", "invalid", "//"),
        ("y = te.compute((size,), lambda i: x[i])", "invalid", "size is not defined"),
        ("y = te.compute((len(open('f').read()),), lambda i: x[i])", "unsupported", "open()"),
        ("y = te.compute((4,), lambda i: x[i].astype('float8_e5m2'))", "unsupported", "float8_e5m2"),
        ("y = topi.nn.softmx(x)", "unsupported", "softmax"),
        ("y = topi.nn.dense(x)", "invalid", "weight"),
        ("y = x + te.placeholder((3,))", "invalid", "broadcast"),
        ("y = my_library.smooth(x)", "invalid", "my_library"),
        ("y = tvm.contrib.cudnn.softmax(x)", "unsupported", "contrib"),
        ("y = te.extern((4,), [x], lambda a, b: None)", "unsupported", "te.compute"),
        ("if os.environ['MODE']: y = x * 2", "unsupported", "os.environ"),
        ("assert x.shape[0] % 3 == 0", "invalid", "assertion"),
        ("x[0] = 1", "unsupported", "te.compute"),
    ],
)
def test_a_mistake_has_its_line_and_fix_even_beside_a_tensor_that_works(line, code, words):
    found = error(f"x = te.placeholder((4,))\nk = te.reduce_axis((0, 4))\nz = x + 1\n{line}")
    assert (found.code, found.line) == (code, 4)
    assert words in found.message + found.hint


def test_what_a_skipped_statement_would_have_changed_is_not_used():
    text = """
        import settings
        sizes = alias = [4]
        for size in settings.SIZES:
            sizes.append(size)
        y = topi.exp(te.placeholder(alias))
    """
    assert "settings" in error(text).message


def test_a_broken_schedule_does_not_stop_the_read():
    reading = read("""
        x = te.placeholder((4, 4))
        y = x * 2
        s = te.create_schedule(y.op)
        i, j, k = y.op.axis
        s[y].tensorize(i, missing(x))
        cached = s.cache_read(x, "texture", [y])
        assert len(y.op.axis) == 3
        s[y].bind(i, te.thread_axis("nonsense"))
    """)
    assert reading.ready and {found.severity for found in reading.findings} == {"note"}


def test_a_dimension_declared_after_the_build_is_not_asked_for():
    text = 'x = te.placeholder((3,))\ntvm.build(te.create_schedule([]), [x, x + 1])\nlater = te.var("later")'
    assert workload(text).outputs[0].shape == (3,)


def test_each_schedule_of_one_computation_is_a_choice_when_schedules_are_kept():
    text = """
        A = te.placeholder((64,), name="A")
        B = te.compute((64,), lambda i: A[i] + 1, name="B")
        for factor in (4, 8, 4):
            s = te.create_schedule(B.op)
            s[B].split(B.op.axis[0], factor)
            tvm.build(s, [A, B])
        """
    assert read(text).ready and read(text).schedule_line == 4
    asked = read(text, schedule="own")
    assert [choice.name for choice in asked.choices] == ["B", "B_2"] and asked.schedule_line == 4
    plans = [workload(text, schedule="own", function=choice.name).manual for choice in asked.choices]
    assert [plan.stages[-1].loops[-1].extent for plan in plans] == [4, 8]
