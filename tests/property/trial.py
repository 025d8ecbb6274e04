"""One random definition under random schedules, on one kind of device."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache

from compiler import codegen, graph, link, reference, runtime, schedule
from compiler.targets.profiles import PROFILES
from compiler.verify import verify
from tests.draws import Draw, run_graph

KINDS = ("cpu", "opencl", "nvrtc", "cuda")  # nvrtc compiles for CUDA cards and runs nothing


@cache
def _device(kind):
    return runtime.find_device(kind)


def _target(kind, rng):
    """The device's own target, or one with other vector widths or limits whose code it can still run."""
    if kind == "nvrtc":
        return PROFILES[rng.choice(["t4", "a100", "h100"])]
    own = _device(kind).target
    if kind == "cpu":
        width, registers = rng.choice([(own.vector_bytes, own.vector_registers)] * 2 + [(16, 32), (64, 32)])
        return replace(own, vector_bytes=width, vector_registers=registers, threads=rng.choice([1, 2, 3]))
    return rng.choice([own, PROFILES["mali"]]) if kind == "opencl" else own


def random_program(kernel, target, rng):
    """A family, the specialised ones more often, and then any of its points. It must pass verification."""
    fitting = [c.schedule for c in schedule.candidates(kernel, target) if math.isfinite(c.estimate)]
    families = sorted({record.family for record in fitting})
    (family,) = rng.choices(families, [{"map": 1, "reduce": 2}.get(name, 6) for name in families])
    record = rng.choice([record for record in fitting if record.family == family])
    program = schedule.lower(kernel, record, target)
    verification = verify(program, target, quick=True)
    assert verification.ok, (record.key, verification.findings)
    return record, program, verification


def run_draw(seed, kind):
    """Raises unless the outputs match the reference. Returns a count of families and of undecided checks."""
    draw, rng, seen, records = Draw(seed), random.Random(f"{kind} {seed}"), Counter(), []
    target = _target(kind, rng)
    if draw.dtype.bytes == 8 and kind == "opencl":
        target = _device(kind).target  # Mali has no float64

    def run_call(kernel, inputs):
        record, program, verification = random_program(kernel, target, rng)
        records.append(record.key)
        seen.update([record.family, *[f"undecided {c.name}" for c in verification.checks if c.status == "undecided"]])
        if kind != "nvrtc":
            return runtime.run_program(program, target, inputs, _device(kind))
        assert link.assemble(codegen.emit(program, target, "k_"), target).code
        return reference.run_kernel(kernel, inputs)

    try:
        got = run_graph(graph.build(draw.workload, target), draw.given.values(), run_call)
        draw.assert_matches(got, reference.evaluate(draw.workload.outputs, draw.given))
    except Exception as error:
        error.add_note(f"seed {seed} on {kind} ({target.name}), with {records}")
        raise
    return seen
