"""A definition that is read over a range computes, at each size, what it does when it is read at that size alone."""

from math import prod
from textwrap import dedent

import numpy as np
import pytest

import tuneyard
from compiler.findings import USE_OUR_SCHEDULES, Code
from compiler.frontend import definition, several
from compiler.ir import formula
from compiler.options import parse, with_fix
from tests.frontend.scripts import assert_close, error, evaluate, random_inputs, read, workload

TE = """
import math
import numpy as np
import tvm
from tvm import relay, te, topi
n, m = te.var("n"), te.size_var("m")
x = te.placeholder((n, m), name="x")
k = te.reduce_axis((0, m), name="k")
"""
TIR = """
from tvm.script import ir as I, relax as R, tir as T
"""
RANGES = {"n": (1, 5), "m": (1, 40)}
SIZES = [(1, 1), (5, 1), (1, 40), (2, 2), (3, 16), (4, 17), (5, 39)]

COMPUTATIONS = {
    "mean": """
        s = te.compute((n,), lambda i: te.sum(x[i, k] / m.astype("float32"), axis=k))
        y = te.compute(x.shape, lambda i, j: x[i, j] - s[i] * (1.0 / n) + x[i, m - 1] / math.sqrt(m) + n**2)""",
    "products": """
        w = te.placeholder((m, n + 1), name="w")
        y = te.compute((n, n + 1), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))""",
    "padding": """
        p = te.compute((n, m + 2), lambda i, j: te.if_then_else(te.all(j >= 1, j <= m), x[i, j - 1], -1.0))
        r = te.reduce_axis((0, 3))
        y = te.compute((n, (m + 1) // 2), lambda i, j: te.max(p[i, 2 * j + r], axis=r))""",
    "flat": "y = te.compute((n * m,), lambda f: x[f // m, m - 1 - f % m])",
    "triangle": """
        def upto(i, j):
            r = te.reduce_axis((j, m))
            return te.sum(x[i, r], axis=r)
        y = te.compute((n, m), upto)""",
    "rounding": """
        shape = (te.min(n, 3), math.ceil(m / 4), int(m / 2) + 1, min(m, 7))
        y = te.compute(shape, lambda i, j, a, b: x[i, 4 * j] * b)""",
    "comparisons": """
        y = te.compute((n, m), lambda i, j: te.if_then_else(te.any(m == 17, n > m, j == m - 1), 0.0, x[i, j]))""",
    "branch": """
        scale = 2.0 if m > 16 else 3.0 if x.shape[1:] == (2,) else 4.0 if m in (1, 7) else 5.0
        y = x * scale""",
    "gather": """
        at = te.placeholder((n,), "int32", name="at")
        y = te.compute((n,), lambda i: x[i, at[i]])""",
    "unread input": """
        y = topi.take(x, te.placeholder((3,), "int32", name="at"), 1)
        tvm.lower(None, [y])""",
    "driver": """
        y = x + 1
        f = tvm.build(te.create_schedule(y.op), [x, y])
        a = np.random.rand(n, m)
        for i in range(n):
            print(f"{i} of {n}", a[i])""",
    "topi": """
        a = topi.nn.softmax(topi.matmul(x, x, transp_a=True))
        b = topi.concatenate([topi.flip(x, 1), topi.nn.pad(a, (0, 0), (1, 0))], 0)
        y = topi.reshape(b, (-1,)) + topi.sum(x) / topi.max(topi.abs(x))
        z = topi.argmax(topi.tile(topi.transpose(x), (2, 1)), axis=0)""",
    "windows": """
        image, w = te.placeholder((n, 2, m, 6), name="image"), te.placeholder((3, 2, 3, 3), name="w")
        c = topi.nn.conv2d_nchw(image, w, 2, 1, 1)
        y = topi.nn.global_pool(c, "avg")
        z = topi.nn.layer_norm(x, None, None, [1])""",
}
PRINTED = {
    "blocks": """
        @T.prim_func
        def main(a: T.handle, b: T.handle):
            n, m = T.int64(), T.int64()
            x, y = T.match_buffer(a, (n, m)), T.match_buffer(b, (n, m * T.int64(2)))
            s = T.alloc_buffer((n,))
            for i, k in T.grid(n, m):
                with T.block("s"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        s[vi] = T.float32(0)
                    s[vi] = s[vi] + x[vi, vk]
            for i, j in T.grid(n, m * T.int64(2)):
                with T.block("y"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    y[vi, vj] = x[vi, vj // T.int64(2)] - s[vi] / T.Cast("float32", m)""",
    "split": """
        @T.prim_func
        def main(a: T.handle, b: T.handle, n: T.int32, m: T.int32):
            x, y = T.match_buffer(a, (n, m)), T.match_buffer(b, (m,))
            for j0 in T.thread_binding((m + 7) // 8, thread="blockIdx.x"):
                for j1 in T.thread_binding(8, thread="threadIdx.x"):
                    for k0, k1 in T.grid((n + 1) // 2, 2):
                        with T.block("y"):
                            vj, vk = T.axis.spatial(m, j0 * 8 + j1), T.axis.reduce(n, k0 * 2 + k1)
                            T.where(j0 * 8 + j1 < m and k0 * 2 + k1 < n)
                            with T.init():
                                y[vj] = T.min_value("float32")
                            y[vj] = T.max(y[vj], x[vk, vj])""",
    "relax": """
        @I.ir_module
        class Module:
            @T.prim_func
            def last(a: T.handle, b: T.handle):
                rows, m = T.int64(), T.int64()
                x, y = T.match_buffer(a, (rows, m)), T.match_buffer(b, (rows,))
                for i in range(rows):
                    y[i] = x[i, m - 1]

            @R.function
            def main(x: R.Tensor(("n", "m"), "float32")):
                n, m = T.int64(), T.int64()
                p: R.Tensor((m, m), "float32") = R.nn.softmax(R.tril(R.matmul(R.permute_dims(x), x)))
                a = R.call_tir(Module.last, (R.concat([x, p]),), R.Tensor((n + m,), "float32"))
                b = R.add(R.reshape(x, R.shape([n * m])), R.arange(n * m, dtype="float32"))
                return a, b, R.mean(x, 1)""",
}


def at_sizes(workloads, sizes, arrays):
    """The outputs of the rung that holds these sizes, with NaN in all memory past them."""
    work = next(w for w in workloads if all(a <= sizes[name] <= b for name, (a, b) in w.sizing.ranges.items()))
    given = []
    for port, array in zip(work.inputs, arrays):
        room = np.full(port.size, np.nan if port.dtype.is_float else 99, array.dtype)
        room[: array.size] = array.ravel()
        given.append(room.reshape(port.shape))
    outputs = evaluate(work, [*given, np.int32([sizes[name] for name in work.sizing.ranges])])
    shapes = [[formula.evaluate(extent, sizes) for extent in form.extents] for form in work.sizing.outputs]
    return [output.ravel()[: prod(shape)].reshape(shape) for output, shape in zip(outputs, shapes)]


def assert_as_at_each_size(text):
    reading = read(text, ranges=RANGES)
    assert reading.ready and not any("fixed size" in found.message for found in reading.findings), reading.findings
    for n, m in SIZES:
        alone = workload(text, dims={"n": (n,), "m": (m,)})
        arrays = random_inputs(alone)
        got = at_sizes(reading.workloads, {"n": n, "m": m}, arrays)
        for ours, expected in zip(got, evaluate(alone, arrays), strict=True):
            assert_close(ours, expected, 1e-4)


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_script(name):
    assert_as_at_each_size(TE + dedent(COMPUTATIONS[name]))


@pytest.mark.parametrize("name", PRINTED)
def test_tvmscript_and_relax(name):
    assert_as_at_each_size(TIR + dedent(PRINTED[name]))


def test_shapes_are_shown_as_formulas_and_a_formula_asks_for_its_names():
    text = TE + dedent(COMPUTATIONS["padding"])
    reading = read(text, ranges=RANGES)
    assert reading.inputs[0].shape == ("n", "m")
    assert formula.evaluate(formula.parse(reading.outputs[0].shape[1]), {"m": 9}) == 5
    assert [asked.name for asked in read(text, dims={"n": (2,)}, formulas={"m": "n + k"}).questions] == ["k"]
    assert workload(text, dims={"n": (2,), "k": (1,)}, formulas={"m": "n + k"}).inputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("y = te.compute((n, m), lambda i, j: x[i, j + 1])", Code.OUT_OF_BOUNDS, "reads x out of bounds"),
        ("y = te.compute((n,), lambda i: x[i, 3])", Code.OUT_OF_BOUNDS, "reads x out of bounds"),
        ("y = te.compute((n,), lambda i: sum(x[i, j] for j in range(m)))", Code.UNSUPPORTED, "fixed size for 'm'"),
        ("assert m % 2 == 0; y = x + 1", Code.UNSUPPORTED, "fixed size for 'm'"),
    ],
)
def test_what_is_wrong_at_some_size_is_refused_on_its_line(line, code, says):
    found = error(TE + line, dims={"n": (2,)}, ranges={"m": (2, 100)})
    assert (found.code, found.line) == (code, TE.count("\n")) and says in found.message


def test_sizes_that_the_script_rules_out_are_not_built():
    reading = read(TE + "y = te.compute((n, m - 3), lambda i, j: x[i, j + 3])", dims={"n": (2,)}, ranges={"m": (1, 9)})
    assert [work.sizing.ranges["m"] for work in reading.workloads] == [(3, 9)]
    assert "Nothing is built for n=2, m=1" in reading.findings[-1].message


def test_a_range_that_no_input_shows_is_moved_by_the_fix():
    text = TE + "p = te.placeholder((n + 2,))\ntvm.lower(None, [p, te.compute((n,), lambda i: p[i] + p[i + 2])])"
    moved = parse(with_fix({"dim": "n=1..9"}, error(text, ranges={"n": (1, 9)}).fix))
    reading = definition.read(text, moved)
    (y,) = at_sizes(reading.workloads, {"p_dim0": 5}, [np.float32([1, 2, 3, 4, 5])])
    assert y.tolist() == [4, 6, 8] and moved.ranges == {"p_dim0": (3, 11)}


def test_where_no_range_can_work_the_fix_is_given():
    assert error(TE + "y = x + 1", ranges=RANGES, schedule="own").fix == USE_OUR_SCHEDULES
    assert "no dimension q" in error(TE + "y = x + 1", ranges=RANGES | {"q": (1, 2)}).message
    two = TE + "tvm.lower(None, [x, x + 1])\ntvm.lower(None, [x, x * 2])"
    together = several.read(lambda given: definition.read(two, given), parse({"dim": "n=1..4 m=2", "function": "all"}))
    assert "function" in together.findings[0].fix.options and not together.ready


def test_one_artifact_serves_a_range_and_keeps_state(tmp_path):
    (script := tmp_path / "running.py").write_text(
        dedent("""
        from tvm import te, topi
        x, total = te.placeholder((te.var("n"), 3), name="x"), te.placeholder((3,), name="total")
        scale = te.placeholder((3,), name="scale")
        y = x * scale + total
        new_total = total + topi.sum(x, axis=0)""")
    )
    options = {"dim": {"n": range(1, 30)}, "state": {"*total": "new_*total"}, "trials": 0}
    refused = tuneyard.check(script, constant={"x": np.ones((1, 3), np.float32)}, **options)
    assert "has a dimension with a range" in refused.findings[0].message
    options["constant"] = {"scale": np.full(3, 2, np.float32)}
    report = tuneyard.tune(script, out=tmp_path / "out", **options)
    assert report.ok and report.curve
    model, total = tuneyard.load(tmp_path / "out"), 0
    for n in (3, 1, 29):
        x = np.random.default_rng(n).standard_normal((n, 3), np.float32)
        assert_close(model.run({"x": x})["y"], 2 * x + total, 1e-5)
        total = total + x.sum(0)
