"""The graph of a workload that brings its own schedule: one call, with nothing fused, folded or laid out anew."""

from collections.abc import Mapping, Sequence

from compiler.findings import errors
from compiler.graph.bounds import check_reads
from compiler.graph.model import Call, Graph, Port
from compiler.graph.storage import is_lone_nan
from compiler.ir import index
from compiler.ir.buffer import Buffer
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.kernel import Kernel, Reduction, Write
from compiler.ir.rewrite import loads, transform
from compiler.ir.tensor import Tensor, Workload, topological
from compiler.ir.unfused import Unfused


def build_unfused(workload: Workload) -> Graph:
    findings, sources = tuple(check_reads(workload)), workload.manual.inputs
    computed = [tensor for tensor in topological(workload.outputs) if tensor.body is not None]
    inner = {
        **_buffers("part", computed),
        **_buffers("in", sources),
        **_buffers("out", workload.outputs),
    }
    outer = _buffers("tensor", [*sources, *workload.outputs])
    parts = tuple(_part(tensor, inner) for tensor in computed)
    kernel = Unfused(
        workload.outputs[-1].name,
        tuple(inner[tensor] for tensor in sources),
        tuple(inner[tensor] for tensor in workload.outputs),
        workload,
        parts,
        tuple(dict.fromkeys(tensor.origin for tensor in reversed(computed))),
        {buffer.name: (tensor.name, tensor.origin) for tensor, buffer in inner.items()},
    )
    call = Call(kernel, tuple(outer[t] for t in sources), tuple(outer[t] for t in workload.outputs))
    return Graph(
        workload.name,
        tuple(Port(tensor.name, tensor.shape, outer[tensor]) for tensor in workload.inputs),
        tuple(Port(name, t.shape, outer[t]) for name, t in zip(workload.output_names, workload.outputs)),
        () if errors(findings) or not any(tensor.size for tensor in workload.outputs) else (call,),
        {outer[tensor]: tensor.data for tensor in sources if tensor.data is not None},
        findings,
        workload.dims,
    )


def _buffers(prefix: str, tensors: Sequence[Tensor]) -> dict[Tensor, Buffer]:
    return {
        t: Buffer(f"{prefix}{n}", t.dtype, t.size, constant=t.data is not None and not is_lone_nan(t))
        for n, t in enumerate(tensors)
    }


def _part(tensor: Tensor, buffers: Mapping[Tensor, Buffer]) -> Kernel:
    reductions: dict[object, Reduction] = {}

    def flat(node: Expr) -> Expr:
        match node:
            case Read(source, at):
                return buffers[source][index.flatten(at, source.shape)]
            case Reduce(reducer, sources, axes, which):
                results = tuple(Var(f"t{len(reductions) + n}", dtype=s.dtype) for n, s in enumerate(sources))
                made = reductions.setdefault((reducer, sources, axes), Reduction(reducer, axes, sources, results))
                return made.results[which]
        return node

    assert tensor.body is not None
    write = Write(buffers[tensor], index.flatten(tensor.axes, tensor.shape), transform(tensor.body, flat))
    read = loads(write.value, *[source for reduction in reductions.values() for source in reduction.sources])
    inputs = tuple(dict.fromkeys(load.buffer for load in read))
    return Kernel(
        tensor.name, inputs, (write.buffer,), tensor.axes, tuple(reductions.values()), (write,), (tensor.origin,)
    )
