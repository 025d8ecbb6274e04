"""One random ONNX graph, built with default or random schedules and run on one kind of device."""

import contextlib
import random
from collections import Counter
from dataclasses import replace

from compiler import codegen, graph, link, reference, runtime
from compiler.compilation import compile
from compiler.findings import errors
from tests.draws import run_graph
from tests.onnx.models import read
from tests.property.graph_draws import Unfit
from tests.property.graph_layers import draw_layers
from tests.property.graph_nodes import draw_graph
from tests.property.narrow_layers import draw_narrow
from tests.property.range_draws import draw_ranges
from tests.property.trial import FOREIGN, _device, _target, random_program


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


def run_graph_draw(seed, kind, form="general"):
    """Raises unless the outputs match the draw's. Returns a count of the families."""
    drawing, rng = FORMS[form](seed), random.Random(f"{kind} {seed}")
    has_doubles = any(value.dtype == "float64" for value in drawing.results)
    target = _device(kind).target if has_doubles and kind == "opencl" else _target(kind, rng)  # Mali has no float64
    target, varies = replace(target, precision=drawing.precision), form == "ranges" or bool(drawing.options)
    proto, chosen = drawing.proto, "default schedules"
    try:
        reading = read(proto, **drawing.options)
        assert reading.ready, reading.findings
        built = [graph.build(workload, target) for workload in _needed(reading.workloads, drawing)]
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
        if kind in FOREIGN:
            assert all(link.assemble(codegen.emit(one, target, "k_"), target).code for one in programs.values())
            if not varies:
                _run_in_numpy(built[0], drawing)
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


def _run_in_numpy(built, drawing):
    """The passes write other kernels for other targets."""
    given = {value.name: value.array for value in drawing.inputs}
    results = run_graph(built, [given[port.name] for port in built.inputs], reference.run_kernel)
    for value, result in zip(drawing.outputs, results, strict=True):
        value.assert_matches(result.reshape(value.shape))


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
