"""One random ONNX graph, built with default or random schedules and run on one kind of device."""

import contextlib
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from compiler import codegen, graph, link, reference, runtime
from compiler.compilation import compile
from compiler.findings import errors
from compiler.targets.profiles import parse_target
from tests.draws import run_graph
from tests.link.models import compile_example, run
from tests.link.test_other_machines import ARM, ARM_CC
from tests.onnx import ranged
from tests.onnx.models import read
from tests.property.graph_draws import Unfit
from tests.property.graph_layers import draw_layers
from tests.property.graph_nodes import draw_graph
from tests.property.narrow_layers import draw_narrow
from tests.property.range_draws import draw_ranges
from tests.property.trial import FOREIGN, _device, _target, random_program
from tests.schedule.tiles import tile_target


def draw_parts(seed):
    """A graph of either form, of whose results only small parts are wanted."""
    g = draw_layers(seed // 2) if seed % 2 else draw_graph(seed // 2)
    for value in g.outputs:
        axes = [axis for axis, extent in enumerate(value.shape) if extent > 1]
        if axes := g.rng.sample(axes, min(len(axes), g.rng.randint(1, 2))):
            starts, steps = [g.rng.randrange(value.shape[a]) for a in axes], [g.rng.choice([1, 1, 2, 3]) for _ in axes]
            stops = [start + g.rng.choice([1, 1, 3, 20]) for start in starts]
            with contextlib.suppress(Unfit):
                g.node("Slice", value, *map(g.ints, (starts, stops, axes, steps)))
    g.finish(also_read=0)
    return g


FORMS = {
    "general": draw_graph,
    "layers": draw_layers,
    "parts": draw_parts,
    "ranges": draw_ranges,
    "narrow": draw_narrow,
}


EMULATED = ("amx", "arm")  # kinds of device beside those of `trial`
ARM_CPUS = ("cortex-a53", "neoverse-n1", "neoverse-v1")  # with no dot products, with signed ones, and with mixed ones


def run_graph_draw(seed, kind, form="general"):
    """Raises unless the outputs match the draw's. Returns a count of the families."""
    drawing, rng = FORMS[form](seed), random.Random(f"{kind} {seed}")
    has_doubles = any(value.dtype == "float64" for value in drawing.results)
    with contextlib.ExitStack() as stack:
        if kind == "amx":
            target = stack.enter_context(tile_target(rng.choice([1, 2, 3])))
        elif kind == "arm":
            target = replace(parse_target(f"llvm -mcpu={ARM_CPUS[seed // 3 % 3]}")[0], threads=rng.choice([1, 2]))
        else:  # Mali has no float64.
            target = _device(kind).target if has_doubles and kind == "opencl" else _target(kind, rng)
        return _try(seed, kind, form, drawing, target, rng)


def _try(seed, kind, form, drawing, target, rng):
    target, varies = replace(target, precision=drawing.precision), form == "ranges" or bool(drawing.options)
    proto, chosen = drawing.proto, "default schedules"
    try:
        reading = read(proto, **drawing.options)
        assert reading.ready, reading.findings
        rungs = {workload: graph.build(workload, target) for workload in _needed(reading.workloads, drawing)}
        built = list(rungs.values())
        assert not errors(found for one in built for found in one.findings), built[0].findings
        if seed % 2 if form == "general" else rng.random() < 0.7:
            kernels = {call.kernel.hash: call.kernel for one in built for call in one.calls}
            drawn = {key: random_program(kernel, target, rng) for key, kernel in kernels.items()}
            programs = {key: program for key, (_, program, _) in drawn.items()}
            families = [record.family for record, _, _ in drawn.values()]
            chosen = "; ".join(f"{kernels[key].name}: {one.family} {one.knobs}" for key, (one, _, _) in drawn.items())
        else:
            compiled = compile(built, target)
            programs, families = compiled.programs, [one.schedule.family for one in compiled.kernels.values()]
        if kind == "arm" and not varies:
            _run_under_qemu(built, programs, target, drawing)
        elif kind == "amx":  # An artifact refuses a CPU that lacks its instructions.
            device = _device("cpu")
            _run_by_kernel(
                rungs, drawing, lambda k, given: runtime.run_program(programs[k.hash], target, given, device)
            )
        elif kind in (*FOREIGN, "arm"):  # The passes write other kernels for these targets.
            assert all(link.assemble(codegen.emit(one, target, "k_"), target).code for one in programs.values())
            _run_by_kernel(rungs, drawing, reference.run_kernel)
        else:
            with runtime.Executable(built, programs, target, _device(kind), poison=varies) as executable:
                (_run_at_each_size if varies else _run)(executable, drawing)
    except Exception as error:
        error.add_note(f"{form} seed {seed} on {kind} ({target.name}), with {chosen}\n{drawing.text}")
        raise
    return Counter(families)


def _needed(workloads, drawing):
    """Of a ladder, only the rungs that the draw's sizes lie in."""
    if workloads[0].sizing is None:
        return workloads

    def holds(workload, sizes):
        exact = {name: (size, size) for name, size in workload.dims.items()}
        return all(low <= sizes[name] <= high for name, (low, high) in (exact | dict(workload.sizing.ranges)).items())

    return [one for one in workloads if any(holds(one, drawing.sizes(size)) for size in drawing.order)]


def _run(executable, drawing):
    given = {value.name: value.array for value in drawing.inputs}
    for value, result in zip(
        drawing.outputs, executable.run([given[port.name] for port in executable.inputs]), strict=True
    ):
        value.assert_matches(result)


def _run_by_kernel(rungs, drawing, run_call):
    def evaluate(workload, given):
        results = run_graph(rungs[workload], [given[x] for x in workload.inputs], run_call)
        return [result.reshape(tensor.shape) for tensor, result in zip(workload.outputs, results, strict=True)]

    for size in [] if getattr(drawing, "state", None) else getattr(drawing, "order", [None]):  # State needs a context.
        inputs, outputs = (
            [v if size is None else v.each[size] for v in vs] for vs in (drawing.inputs, drawing.outputs)
        )
        results = ranged.run(SimpleNamespace(workloads=rungs), {value.name: value.array for value in inputs}, evaluate)
        for value in outputs:
            value.assert_matches(results[value.name])


def _run_under_qemu(built, programs, target, drawing):
    given = {value.name: value.array for value in drawing.inputs}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "artifact")
        link.write_artifact(folder, built, programs, target)
        inputs, outputs = ([folder / port.name for port in ports] for ports in (built[0].inputs, built[0].outputs))
        for path in inputs:
            given[path.name].tofile(path)
        run(*ARM, compile_example(folder, ARM_CC), *inputs, *outputs)
        for value, path in zip(drawing.outputs, outputs, strict=True):
            value.assert_matches(np.fromfile(path, value.dtype).reshape(value.shape))


def _run_at_each_size(executable, drawing):
    """State is read back after each run, and the first run is repeated after a reset."""
    for size in drawing.order + drawing.order[:1] * bool(drawing.state):
        if drawing.state and size == drawing.order[0]:
            executable.reset()
        try:
            given = {value.name: value.each[size].array for value in drawing.inputs}
            results = executable.run([given[port.name] for port in executable.inputs])
            shown = [value for value in drawing.outputs if value not in drawing.state.values()]
            for value, result in zip(shown, results, strict=True):
                value.each[size].assert_matches(result)
            for past, present in drawing.state.items():
                present.each[size].assert_matches(executable.read_state()[past.name])
        except Exception as error:
            error.add_note(f"at {drawing.sizes(size)}")
            raise
