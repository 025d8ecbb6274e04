"""Runs the reference on the samples before tuning, to refuse those with which the last check could check nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from compiler import frontend
from compiler.child import Child, Fault, enter
from compiler.findings import Finding
from compiler.graph import Graph
from compiler.ir.arrays import is_float
from compiler.ir.tensor import Workload
from compiler.last_check import cases, samples
from compiler.last_check.cases import Arrays
from compiler.last_check.references import at_fixed_sizes
from compiler.options import Options

DEADLINES = {"reference": 600.0}

Given = tuple[Path, Arrays]


def unusable_samples(
    path: Path, options: Options, format: str, workloads: Sequence[Workload], graphs: Sequence[Graph]
) -> list[Finding]:
    """Errors in files that pass `samples.problems`. A fault of the reference is left to the last check."""
    found: list[Finding] = []
    with Child() as child:
        for workload, files in sampled(
            path, options, workloads, graphs, needs_workloads=format not in cases.MODEL_FORMATS
        ):
            try:
                if files and format in cases.MODEL_FORMATS:
                    found += child.call(_for_model, path, options, files, deadlines=DEADLINES)
                elif files and not workload.sizing:
                    found += child.call(_for_definition, workload, files, deadlines=DEADLINES)
            except Fault:
                continue
    return list(dict.fromkeys(found))


def sampled(
    path: Path, options: Options, workloads: Sequence[Workload], graphs: Sequence[Graph], needs_workloads: bool = True
) -> Iterator[tuple[Workload, list[Given]]]:
    """Each workload with the samples that fit it. In place of a rung's, it is the upload read at the samples' sizes."""
    if graphs[0].sizing is None:
        for workload, graph in zip(workloads, graphs):
            yield workload, [(file, arrays) for file in options.samples if (arrays := samples.load(file, graph))]
        return
    for one in samples.placed(options.samples, graphs):
        fixed = frontend.read(path, at_fixed_sizes(options, one.dims)).workloads if needs_workloads else ()
        yield next(iter(fixed), workloads[one.number]), [(one.file, one.inputs)]


def _for_definition(workload: Workload, files: Sequence[Given]) -> list[Finding]:
    found = []
    for file, inputs in files:
        outputs = cases.from_numpy(workload, inputs).expected.outputs
        found += _all_nan(file, inputs, [values for _, values in outputs.values()])
    return found


def _for_model(path: Path, options: Options, files: Sequence[Given]) -> list[Finding]:
    from compiler.frontend.onnx.peer import Peer, PeerError

    peer, found = Peer(path, options), []
    for file, inputs in files:
        enter("reference")
        try:
            found += _all_nan(file, inputs, list(peer.run(inputs).values()))
        except PeerError as error:
            # This raises too, unless the samples are the cause.
            peer.generate({name: (array.shape, array.dtype.name) for name, array in inputs.items()})
            predicate = f"are refused by ONNX Runtime: {str(error).rpartition('Status Message: ')[2]}"[:400]
            for name, array in inputs.items():
                index = peer.usage.index(name) if array.dtype.kind in "iu" else None
                if index and index.extent > 1 and (outside := (array >= index.extent) | (array < -index.extent)).any():
                    cause = f"{name} holds {array[outside][0]}, and its table ends at {index.extent - 1}."
                    predicate = f"have an index outside its table: {cause}"
            found.append(samples.refusal(file, predicate, "Give inputs that were prepared for this model."))
    return found


def _all_nan(file: Path, inputs: Arrays, outputs: Sequence[np.ndarray]) -> list[Finding]:
    floats = [values for values in outputs if is_float(values) and values.size]
    if not floats or not all(np.isnan(values).all() for values in floats):
        return []
    holders = [name for name, array in inputs.items() if not np.isfinite(array).all()]
    cause = f": {holders[0]} holds NaN or infinity" if holders else ""
    predicate = f"make the reference's outputs all NaN, which would check nothing{cause}."
    return [samples.refusal(file, predicate, "Give inputs for which the workload has an answer.")]
