"""Models whose sizes vary, and a check of their kernels' schedules with NaN in all that is not in use."""

import math
from functools import cache

import numpy as np

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.findings import errors
from compiler.ir.rewrite import sizes_in
from compiler.ir.unfused import parts_of
from compiler.measure import limits
from compiler.schedule.gpu.contract.matrix import analyse_merged
from compiler.schedule.gpu.contract.tiling import Tiling
from compiler.verify import verify
from tests.families_gpu.kernels import random_inputs, varied
from tests.onnx import models

DECODER = """(T[b,new,128] x, T[b,1,1,"past + new"] mask, T[b,2,past,64] past_k, T[b,2,past,64] past_v)
    => (T[b,2,new,64] y, T[b,2,"past + new",64] present_k, T[b,2,"past + new",64] present_v) {
    wide = MatMul(x, w)  split = Reshape(wide, heads)  all = Transpose<perm=[0,2,1,3]>(split)
    q, raw, v = Split<axis=1, num_outputs=3>(all)  k = Mul(raw, v)
    present_k = Concat<axis=2>(past_k, k)  present_v = Concat<axis=2>(past_v, v)
    t = Transpose<perm=[0,1,3,2]>(present_k)  s = MatMul(q, t)  c = Mul(s, scale)  m = Add(c, mask)  p = Softmax(m)
    y = MatMul(p, present_v) }"""
STATE = {"state": ["past_*=present_*"]}
DENSE = "(T[b,n,{0}] x) => (T[b,n,{1}] y) {{ d = MatMul(x, w)  h = Add(d, bias)  e = Relu(h)  y = Softmax(e) }}"
IMAGE = """(T[b,{0},h,w] x) => (T[b,?,?,?] y) {{ c = Conv<pads=[1,1,1,1]>(x, first)
    d = Conv<pads=[1,1,1,1], group=64>(c, second)  t = Transpose<perm=[0,2,3,1]>(d)  n = LayerNormalization(t, scale)
    u = Transpose<perm=[0,3,1,2]>(n)  e = Conv<pads=[1,1,1,1]>(u, third)
    y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(e) }}"""
_DECODING = {"w": (128, 384), "scale": (), "heads": np.array([0, 0, 6, 64])}
_FILTERS = {"first": (64, 3, 3, 3), "second": (64, 1, 3, 3), "third": (64, 64, 3, 3), "scale": (64,)}

# The model, the shapes of its weights, its dimensions and other options. Each range lies within one rung.
MODELS = {
    "dense": (DENSE.format(72, 88), {"w": (72, 88), "bias": (88,)}, "b=2..3 n=129..256", {}),
    "ragged": (DENSE.format(67, 70), {"w": (67, 70), "bias": (70,)}, "b=2..3 n=129..250", {}),
    "short": (DENSE.format(256, 72), {"w": (256, 72), "bias": (72,)}, "b=2..5 n=17..50", {}),
    "tall": (DENSE.format(136, 200), {"w": (136, 200), "bias": (200,)}, "b=129..300 n=129..256", {}),
    "few_rows": (DENSE.format(72, 88), {"w": (72, 88), "bias": (88,)}, "b=1 n=2..16", {}),
    "few_ragged": (DENSE.format(67, 70), {"w": (67, 70), "bias": (70,)}, "b=1 n=2..5", {}),
    "gram": (
        "(T[2,n,40] x, T[2,n,48] z) => (T[2,40,48] y) { t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, z) }",
        {},
        "n=0..700",
        {},
    ),
    "last": ("(T[b,n] x) => (int64[b] y) { y = ArgMax<axis=1, keepdims=0>(x) }", {}, "b=2..3 n=2049..3000", {}),
    "softmax": ("(T[b,n] x) => (T[b,n] y) { y = Softmax(x) }", {}, "b=129..256 n=129..200", {}),
    "decoding": (DECODER, _DECODING, "b=2..3 new=1 past=0..199", STATE),
    "drafting": (DECODER, _DECODING, "b=1 new=2..5 past=0..150", STATE),
    "prompt": (DECODER, _DECODING, "b=2..3 new=129..200 past=0..70", STATE),
    "prompts": (DECODER, _DECODING, "b=17..32 new=129..200 past=0..70", STATE),
    "image": (IMAGE.format(3), _FILTERS, "b=2..3 h=17..24 w=17..30", {}),
}


def workloads_of(text, weights, dims, options, half=False):
    dtype = np.float16 if half else np.float32
    arrays = {
        name: np.asarray(abs(models.normal(*one)) / 8, dtype) if isinstance(one, tuple) else one
        for name, one in weights.items()
    }
    proto = models.model(text.replace("T[", "float16[" if half else "float["), **arrays)
    reading = models.read(proto, dim=dims.split(), **options)
    assert reading.ready, reading.findings
    return reading.workloads


@cache
def kernels_of(name, target, half=False):
    calls = graph.build(workloads_of(*MODELS[name], half)[-1], target).calls
    return list({call.kernel.hash: call.kernel for call in calls}.values())


def schedules_of(kernel, target, count, only=None):
    """Some of each family."""
    families = {one.schedule.family: None for one in schedule.candidates(kernel, target) if math.isfinite(one.estimate)}
    return [record for name in families if only in (None, name) for record in varied(kernel, target, name, count)]


def dense_schedules(kernel, target):
    """Of those that close the gaps between rows, one for each instruction, with and without a split."""
    found = {}
    for record in [one.schedule for one in schedule.candidates(kernel, target) if one.schedule.family == "contract"]:
        if (tiling := Tiling(**record.knobs)).dense_rows(analyse_merged(kernel)):
            found.setdefault((tiling.instruction, tiling.split > 1), record)
    return list(found.values())


def _trial(kernel, share):
    """Inputs with each size this far up its range, and where the outputs hold what."""
    sizes = limits.filled(kernel)
    for part in parts_of(kernel):
        for size in sizes_in(*part.expressions, *part.limits.values()):
            load = size.args[0]
            sizes[load.buffer][load.index.lo] = round(size.lo + share * (size.hi - size.lo))
    inputs = []
    for buffer, array in zip(kernel.inputs, random_inputs(kernel)):
        if buffer.dtype.is_float and not buffer.constant and (read := limits.read(kernel, buffer, sizes)) is not None:
            array[np.setdiff1d(np.arange(buffer.size), read, assume_unique=True)] = np.nan
        inputs.append(sizes.get(buffer, array / 4 if buffer.size > 1 and buffer.dtype.is_float else abs(array)))
    places = [limits.written(kernel, buffer, sizes) for buffer in kernel.outputs]
    return inputs, [(at, whole[at]) for at, whole in zip(places, reference.run_kernel(kernel, inputs))]


def check(kernel, records, target, device, shares=(1, 0.37, 0), error=2e-5):
    """Each schedule verifies, and is right at the sizes that lie these shares up their ranges."""
    trials = [_trial(kernel, share) for share in shares] if records else []
    for record in records:
        program = schedule.lower(kernel, record, target)
        assert not errors(verify(program, target, quick=True).findings), record
        binary = link.assemble(codegen.emit(program, target), device.target if target.is_gpu else target)
        with runtime.KernelTimer(device, kernel, trials[0][0]) as timer, timer.load(program, binary) as candidate:
            for share, (inputs, expected) in zip(shares, trials):
                timer.rewrite(dict(zip(kernel.inputs, inputs)))
                for got, (at, wanted) in zip(candidate.run(), expected):
                    tolerance = (4e-3 if got.dtype == np.float16 else error) * float(np.abs(wanted).max(initial=0))
                    message = f"{kernel.name} at {share}: {record}"
                    np.testing.assert_allclose(got[at], wanted, 0, tolerance, equal_nan=False, err_msg=message)
