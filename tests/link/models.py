"""Small models for the tests of linking and of the runtime."""

import subprocess
import sys
from functools import cache

import numpy as np

from compiler import graph, link, runtime, schedule
from compiler.ir import arith, tensor
from compiler.ir.dtype import FLOAT32
from tests.support import ROOT, require

WIDTH, HIDDEN = 96, 160


def device(kind):
    found = _probe(kind)
    require(found.devices, found.problems.get(kind))
    return found.devices[0]


@cache
def _probe(kind):
    return runtime.probe([kind])


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) / 8 for shape in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]]


def dense(x, w, name):
    k = tensor.axis("k", w.shape[0])
    shape = x.shape[0], w.shape[1]
    return tensor.compute(shape, lambda i, j: arith.maximum(tensor.reduce("sum", x[i, k] * w[k, j], [k]), 0.0), name)


def perceptron(batch=64, seed=0, names=("x", "y"), layers=2):
    """Dense layers with ReLU, which take turns with two matrices."""
    matrices = [tensor.constant(w, "w") for w in weights(seed)]
    x = y = tensor.placeholder([batch, WIDTH], FLOAT32, names[0])
    for layer in range(layers):
        y = dense(y, matrices[layer % 2], f"layer{layer}")
    return tensor.Workload(names[0], (x,), (y,), names[1:], {"batch": batch})


def expected(x, seed=0, layers=2):
    y = x.astype(np.float64)
    for layer in range(layers):
        y = np.maximum(y @ weights(seed)[layer % 2], 0)
    return y


def sample(batch=64, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, WIDTH), np.float32)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4 * np.abs(want).max(initial=0))


def assert_traced(loaded, plan, x, layers):
    """A perceptron's trace shows every layer. Values are sorted, since a tensor's layout is the compiler's choice."""
    blocks, seen = {block.first: block for block in plan.blocks.values() if block.kind == "tensor"}, []

    def visit(number, read):
        seen.append(number)
        if block := blocks.get(number):
            got = read(block.offset, block.bytes).view(np.float32)
            assert_close(np.sort(got), np.sort(expected(x, layers=number + 1), None))

    assert_close(loaded.trace({"x": x}, visit)["y"], expected(x, layers=layers))
    assert seen == list(range(layers)) and len(blocks) == layers - 1


def lowered(workloads, target):
    graphs = [graph.build(workload, target) for workload in workloads]
    kernels = {call.kernel.hash: call.kernel for each in graphs for call in each.calls}
    return graphs, {key: schedule.lower(k, schedule.default(k, target), target) for key, k in kernels.items()}


def build(out, target, *workloads, **options):
    return link.write_artifact(out, *lowered(workloads or [perceptron()], target), target, **options)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, cwd=ROOT, **options)


def compile_example(folder, compiler="cc"):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    run(compiler, "example.c", *flags, "-o", "example", cwd=folder)
    return folder / "example"


def run_example(command, scratch, inputs):
    """The float32 output of example.c for these inputs."""
    paths = [scratch / f"input{number}.bin" for number in range(len(inputs))]
    for path, array in zip(paths, inputs):
        array.tofile(path)
    run(*command, *paths, scratch / "output.bin")
    return np.fromfile(scratch / "output.bin", np.float32)
