"""Artifacts with run-time sizes, state and outputs whose size depends on the data."""

import ctypes
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from compiler import runtime
from compiler.ir.buffer import Buffer
from compiler.ir.builder import Builder
from compiler.ir.dtype import INT32
from compiler.ir.kernel import Kernel
from compiler.ir.loop import Program
from compiler.ir.ports import Form
from compiler.link import weights
from compiler.link.shipped import model
from tests.link import models, sized_models, sized_scenarios
from tests.link.sized_models import appending, noise, rows
from tests.link.sized_scenarios import refused, same


@pytest.fixture(scope="module", params=["cpu", "opencl"])
def folder(request, tmp_path_factory):
    return sized_scenarios.folders(models.device(request.param).target, tmp_path_factory.mktemp)


on_cpu = pytest.mark.parametrize("folder", ["cpu"], indirect=True)


@pytest.mark.parametrize("scenario", sized_scenarios.ALL)
def test_from_python(folder, scenario):
    scenario(folder)


def test_a_c_program_selects_once_and_runs_while_the_state_grows(folder, tmp_path):
    (tmp_path / "steps.c").write_text("""
#include <stdio.h>
#include "model.h"
#define SHOW(call) { int code = call; printf("%d %s\\n", code, code ? model_last_error() : ""); }
int main(void) {
  float x[] = {1, 2}, sums[1], all[12], kept[12];
  char keep = 0;
  const void *inputs[MODEL_INPUTS] = {x, &keep};
  void *outputs[MODEL_OUTPUTS] = {sums, all};
  const int64_t two[] = {1, 2}, six[] = {1, 6}, one[] = {1}, *shapes[] = {two, one}, *wrong[] = {six, one};
  int ranks[] = {2, 1};
  int64_t past;
  model_context *c;
  model_tensor t;
  SHOW(model_create(&c, NULL) || model_select(c, ranks, shapes) || model_run(c, inputs, outputs));
  SHOW(model_select(c, ranks, wrong));
  SHOW(model_run(c, inputs, outputs));
  keep = 1;
  SHOW(model_run(c, inputs, outputs) || model_run(c, inputs, outputs) || model_output(c, 1, &t));
  printf("%g %zu", sums[0], t.bytes);
  if (model_size(c, "past", &past) || model_state(c, 0, &t) || model_read_state(c, 0, kept)) return 1;
  printf(" %d %d %s %zu %g\\n", MODEL_STATES, (int)past, t.name, t.bytes, kept[1]);
  SHOW(model_size(c, "none", &past));
  SHOW(model_output(c, 2, &t));
  keep = 0;
  SHOW(model_reset(c) || model_run(c, inputs, outputs) || sums[0] != 0);
  model_destroy(c);
}""")
    library = folder("branches") / "libmodel.so"
    models.run("cc", "-Wall", "-Werror", f"-I{library.parent}", "steps.c", library, "-o", "steps", cwd=tmp_path)
    lines = models.run(tmp_path / "steps").splitlines()
    assert [line[0] for line in lines] == list("02205110")
    assert "range is 1..5" in lines[1] and "'all' has grown with the state" in lines[2]
    assert lines[4] == "5 0 2 2 past 8 2"


@on_cpu
def test_the_manifest_and_the_header_give_ranges_and_shapes_that_run(folder, tmp_path):
    copy = shutil.copytree(folder("cache"), tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    assert (manifest["format"], manifest["ranges"]) == (2, {"batch": [1, 3], "new": [1, 5], "past": [0, 10]})
    assert [(t["name"], t["extents"]) for t in manifest["outputs"]] == [("sums", ["batch"]), ("all", ["past + new"])]
    assert [(t["name"], t["output"]) for t in manifest["state"]] == [("past", "present"), ("calls", "more")]
    assert [variant["ranges"]["new"] for variant in manifest["variants"]] == [[1, 1], [2, 5]]
    assert manifest["memory"]["state_bytes"] == 2 * (3 * 12 + 3) * 4
    header = (copy / "model.h").read_text()
    assert '"new" = 1..5' in header and 'state 0: "past" float32[batch, past]' in header
    assert models.run(models.compile_example(copy)) == "sums: 0 0 0\nall: 1\n"
    with model.load(folder("rows")) as loaded:
        got = loaded.run({t["name"]: np.ones(t["shape"], t["dtype"]) for t in loaded.inputs})
        assert [list(array.shape) for array in got.values()] == [t["shape"] for t in loaded.outputs]


@pytest.mark.parametrize("folder", ["opencl"], indirect=True)
def test_opencl_buffers_of_the_true_size_are_enqueued(folder):
    import pyopencl as cl

    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    arrays = [noise(2, 3), np.array([False]), noise(2), noise(3)]
    buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in arrays]
    library, context, shapes = ctypes.CDLL(folder("branches") / "libmodel.so"), ctypes.c_void_p(), model.Shapes()
    pointers = [(ctypes.c_void_p * 2)(*[buffer.int_ptr for buffer in pair]) for pair in (buffers[:2], buffers[2:])]
    assert library.model_create(ctypes.byref(context), (ctypes.c_void_p * 3)(0, queue.int_ptr, 0)) == 0
    assert library.model_select(context, *shapes.arguments([(2, 3), (1,)])) == 0
    assert library.model_enqueue(context, *pointers) == 0
    cl.enqueue_copy(queue, arrays[3], buffers[3])
    library.model_destroy(context)
    same(arrays[3], arrays[0][0])


def test_an_executable_runs_rungs_with_exact_sizes_and_shows_what_is_unused():
    target = models.device("cpu").target
    rungs = []
    for count in (2, 4):  # `w` has one of two sizes, and `y` has more rows than `x`
        workload, sizing = rows(1, 6)
        inputs = sizing.inputs[0], Form((6,), (count,)), sizing.inputs[2]
        outputs = sizing.outputs[0], Form((6, 4), (count, 4))
        rungs.append((workload, replace(sizing, inputs=inputs, outputs=outputs, equal=())))
    with runtime.Executable(*sized_models.lowered(rungs, target), target, poison=True) as executable:
        same(executable.run([noise(5, 4), noise(2)])[1], noise(5, 4)[:2] + noise(2)[:, None])
        y = executable.run([noise(3, 4), noise(4)])[1]
        assert np.isnan(y).any(1).tolist() == [False, False, False, True]
        refused(lambda: executable.run([noise(3, 4), noise(3)]), "axis 0 must be 2 or 4")
    with runtime.Executable(*sized_models.lowered([appending(1, 2)], target), target) as executable:
        executable.write_state({"past": noise(2, 7), "calls": noise(2)})
        same(executable.run([noise(2, 2)])[0], noise(2, 7).sum(1) + noise(2))
        same(executable.read_state()["past"], np.concatenate([noise(2, 7), noise(2, 2)], 1))


def test_large_arrays_are_copied_whole_by_several_threads():
    target = replace(models.device("cpu").target, threads=3)
    with runtime.Executable(*sized_models.lowered([rows(0, 50_000)], target), target, poison=True) as executable:
        for n in (8192, 8194, 41_234):
            same(executable.run([noise(n, 4), noise(n)])[1], noise(n, 4) + noise(n)[:, None])


def test_a_weight_that_rungs_share_is_read_once(monkeypatch):
    source, out, code = Buffer("in0", INT32, 6, constant=True), Buffer("out0", INT32, 1), Builder()
    code.store(out, 0, source[0])
    program, digests = Program(Kernel("k", (source,), (out,), (), (), ()), (code.finish("k"),)), []
    monkeypatch.setattr(weights, "_digest", lambda array: digests.append(array.tobytes()) or digests[-1])
    writer, array = weights.WeightWriter(io.BytesIO(), 64), np.arange(6, dtype=np.int32).reshape(2, 3)
    offsets = [writer.add(program, {source: view})[source].offset for _ in range(4) for view in (array[:], array.T)]
    assert offsets == [0, 64] * 4 and len(digests) == 4
