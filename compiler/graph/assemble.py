"""Builds the graph: one canonical kernel for each stored tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from compiler.findings import NOWHERE, Origin, errors
from compiler.graph.axes import canonical
from compiler.graph.bounds import check_reads
from compiler.graph.chains import join_chains
from compiler.graph.few_rows import join_few_rows
from compiler.graph.fuse import stored_tensors
from compiler.graph.inline import Inliner
from compiler.graph.model import Call, Graph, Port, Stored
from compiler.graph.narrowing import NARROW_TYPES, Narrowing, operands_of
from compiler.graph.passes import passes
from compiler.graph.passes.integer_products import fallbacks
from compiler.graph.siblings import join_siblings
from compiler.graph.storage import Place, Storage, depth_last, is_lone_nan, weight_order
from compiler.graph.tied import tied_tables
from compiler.graph.traits import is_contraction
from compiler.graph.unfused import build_unfused
from compiler.graph.varying import Varying, with_limits_of
from compiler.graph.widen import narrow
from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import Expr, Op, Read, Reduce, Var
from compiler.ir.kernel import Kernel, Write
from compiler.ir.ports import Form
from compiler.ir.rewrite import buffers_in, nodes, substitute, transform
from compiler.ir.tensor import Tensor, Workload, topological
from compiler.targets import Target


def build(workload: Workload, target: Target, keep: Sequence[str] = ()) -> Graph:
    """`keep` are patterns of the nodes and tensors that a narrow precision leaves in float32."""
    if workload.manual is not None:
        return build_unfused(workload)
    return join_few_rows(join_chains(join_siblings(_assemble(workload, target, keep)[0]), target), target)


def rounded_tensors(
    workload: Workload, target: Target, keep: Sequence[str]
) -> tuple[Workload, list[Tensor], DType | None]:
    """The workload as the passes leave it, those of its tensors that `build` rounds, and the type that they get."""
    if workload.manual is not None:
        return workload, [], None
    _, rewritten, rounded = _assemble(workload, target, keep)
    return rewritten, [t for t in topological(rewritten.outputs) if t in rounded], NARROW_TYPES.get(target.precision)


def _assemble(workload: Workload, target: Target, keep: Sequence[str]) -> tuple[Graph, Workload, set[Tensor]]:
    findings = tuple(check_reads(workload))
    reasons = {} if errors(findings) else fallbacks(workload)
    if not errors(findings):
        for rewrite in passes(target):
            workload = with_limits_of(workload, rewrite(workload))
    outputs, sizing = workload.outputs, workload.sizing
    storage = Storage(shared=bool(sizing and (sizing.ranges or sizing.flags)), in_place=target.is_gpu)
    inputs = _ports([x.name for x in workload.inputs], workload.inputs, sizing.inputs if sizing else (), storage)
    ports = _ports(workload.output_names, outputs, sizing.outputs if sizing else (), storage)
    varying = Varying(workload)
    # Counts come first, since a limit may name one that its tensor does not read.
    stored = [] if errors(findings) else stored_tensors(sorted(outputs, key=lambda t: not t.sizes), varying.points)
    dtype = NARROW_TYPES.get(target.precision) if stored else None
    is_stored, narrowing = set(stored), Narrowing(topological(outputs), dtype, keep) if dtype else None
    calls, rounded, spared = [], set[Tensor](), list[Tensor]()
    builders = [_CallBuilder(roots, is_stored, storage, narrowing, varying) for roots in _by_kernel(stored)]
    reads = (read for builder in builders for read in builder.reads)
    storage.tied = tied_tables(reads, [(builder.axes, builder.operands) for builder in builders], target)
    for builder in builders:
        calls.append(builder.call(reasons))
        varying.ready.update(builder.roots)
        rounded.update(builder.rounded)
        spared += builder.spared
    findings += tuple(narrowing.notes(spared)) if narrowing else ()
    inner = {tensor: storage.places[tensor] for tensor in stored if tensor not in outputs}
    held = {place.buffer: Stored(t.name, t.origin.node, t.shape, place.order) for t, place in inner.items()}
    graph = Graph(workload.name, inputs, ports, _live(calls, ports), storage.constants, findings, workload.dims, held)
    return replace(graph, weight_shapes=storage.weight_shapes, sizing=sizing), workload, rounded


def _ports(
    names: Sequence[str], tensors: Sequence[Tensor], forms: Sequence[Form], storage: Storage
) -> tuple[Port, ...]:
    places = [storage.add_port(tensor, form) for tensor, form in zip_longest(tensors, forms)]
    return tuple(Port(name, place.shape, place.buffer) for name, place in zip(names, places))


def _by_kernel(stored: Sequence[Tensor]) -> list[list[Tensor]]:
    """The results of one reduction over tuples share a kernel; every other tensor has its own."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in stored:
        body = tensor.body
        key = (body.reducer, body.args, body.axes, tensor.axes) if isinstance(body, Reduce) else tensor
        groups.setdefault(key, []).append(tensor)
    return list(groups.values())


def _live(calls: Sequence[Call], ports: Sequence[Port]) -> tuple[Call, ...]:
    needed, kept = {port.buffer for port in ports}, []
    for call in reversed(calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            kept.append(call)
    return tuple(reversed(kept))


def _reads(*roots: Expr) -> list[Read]:
    return [node for node in nodes(*roots) if isinstance(node, Read) and not node.tensor.sizes]


class _CallBuilder:
    """With `narrowing`, float32 is rounded in the operands of contractions and in stored intermediates."""

    def __init__(
        self, roots: list[Tensor], stored: set[Tensor], storage: Storage, narrowing: Narrowing | None, varying: Varying
    ) -> None:
        self.roots, self.storage, self.narrowing, self.varying = roots, storage, narrowing, varying
        self.own_axes, indices = varying.points(roots[0])
        self.axes = tuple(Var(f"a{dim}", axis.extent) for dim, axis in enumerate(self.own_axes))
        self.indices = tuple(substitute(index, dict(zip(self.own_axes, self.axes))) for index in indices)
        self.inliner = Inliner(stored)
        self.values = [self.inliner.value(root, self.indices) for root in roots]
        sources = [source for reduction in self.inliner.reductions for source in reduction.sources]
        self.operands = _reads(*sources) if self.inliner.contracts else []
        self.reads = _reads(*sources, *self.values)
        self.rounded: list[Tensor] = []
        self.spared: list[Tensor] = []  # would have been stored narrow, or had their operands rounded
        self.operand_type = self._operand_type()
        self.innermost: Var | None = None
        self.buffers: dict[Buffer, Buffer] = {}  # the graph's: the kernel's
        self.labels: dict[str, tuple[str, Origin]] = {}

    def call(self, fallbacks: Mapping[Origin, str]) -> Call:
        places = [self._place(root) for root in self.roots]
        axes = [self.axes[dim] for dim in places[0].order if self.axes[dim].extent > 1]
        self.innermost = axes[-1] if axes else None
        reductions = [replace(r, sources=tuple(map(self._source, r.sources))) for r in self.inliner.reductions]
        in_sources = frozenset().union(*[source.vars for reduction in reductions for source in reduction.sources])
        is_row = bool(reductions) and not self.inliner.contracts and len(self.roots) == 1
        inner = tuple(axis for axis in axes if is_row and axis not in in_sources)
        writes = []
        for n, (root, place, value) in enumerate(zip(self.roots, places, self.values)):
            buffer = replace(place.buffer, name=f"out{n}")
            self.labels[buffer.name] = (root.name, root.origin)
            stored = arith.cast(self._with_loads(value), buffer.dtype)
            writes.append(Write(buffer, self._with_loads(place.offset(self.indices)), stored, inner))
        members = list(self.inliner.members)
        main = next((tensor for tensor in members if is_contraction(tensor)), members[0])
        origins = tuple(dict.fromkeys(t.origin for t in [main, *reversed(members)] if t.origin != NOWHERE))
        name = main.name if main.origin.node else self.roots[0].name
        outer, outputs = tuple(axis for axis in axes if axis not in inner), tuple(write.buffer for write in writes)
        sources = {**dict(zip(self.axes, self.own_axes)), **self.inliner.sources}
        limits = {axis: self._with_loads(limit) for axis, limit in self.varying.limits(sources).items()}
        kernel = Kernel(name, (), outputs, outer, tuple(reductions), tuple(writes), origins, self.labels, limits)
        kernel = canonical(replace(kernel, fallback=str(fallbacks.get(main.origin, "")) if self.operands else ""))
        used = buffers_in(*kernel.expressions, *kernel.limits.values())
        inputs = {ours: theirs for ours, theirs in self.buffers.items() if theirs in used}
        return Call(replace(kernel, inputs=tuple(inputs.values())), tuple(inputs), tuple(p.buffer for p in places))

    def _operand_type(self) -> DType | None:
        """What the operands of its contraction are rounded to, if they are."""
        contraction = next((member for member in self.inliner.members if is_contraction(member)), None)
        if self.narrowing is None or contraction is None or not self.operands:
            return None
        if not self.narrowing.may_round(contraction):
            self.spared.append(contraction)
            return None
        dtype = self.narrowing.dtype
        self.rounded += [t for t in operands_of(contraction) if t.dtype.working is FLOAT32 and t.dtype is not dtype]
        return dtype

    def _place(self, root: Tensor) -> Place:
        if root in self.storage.places:  # an output of the workload
            return self.storage.places[root]
        weights = [read for read in self.operands if read.tensor.data is not None]
        order = self.storage.order_for(root, self.axes, weights, self.reads)
        # A sum such as a variance keeps its precision.
        sums = [m for m in self.inliner.members if isinstance(m.body, Reduce) and m.body.reducer.name == "sum"]
        is_statistic = not self.operands and any(total.size == root.size for total in sums)
        if self.narrowing is None or root.dtype is not FLOAT32 or is_statistic:
            return self.storage.add(root, order)
        narrowed = self.narrowing.may_store(root)
        (self.rounded if narrowed else self.spared).append(root)
        return self.storage.add(root, order, self.narrowing.dtype if narrowed else None)

    def _source(self, source: Expr) -> Expr:
        value, dtype = self._with_loads(source), self.operand_type
        match value:
            case Op("mul", (a, b)) if dtype and value.dtype is FLOAT32:
                return arith.cast(narrow(a, dtype), FLOAT32) * arith.cast(narrow(b, dtype), FLOAT32)
        return value

    def _with_loads(self, value: Expr) -> Expr:
        return transform(value, lambda node: self._load(node) if isinstance(node, Read) else node)

    def _load(self, read: Read) -> Expr:
        tensor = read.tensor
        if tensor.data is None:
            place = self.storage.places[tensor]
        elif is_lone_nan(tensor):
            return arith.const(math.nan, tensor.dtype)
        else:
            is_scale = any(r.tensor.data is not None and r.tensor.dtype.is_integer for r in self.operands)
            is_operand = tensor.dtype is FLOAT32 and not is_scale and any(tensor is r.tensor for r in self.operands)
            narrowed = self.operand_type if is_operand else None
            order = depth_last(read, self.axes, self.operands) if self.storage.in_place else None
            order = order or weight_order(read, self.innermost, self.operands or self.reads)
            place = self.storage.weight(tensor, order, narrowed or tensor.dtype)
        buffer = self.buffers.setdefault(place.buffer, replace(place.buffer, name=f"in{len(self.buffers)}"))
        self.labels.setdefault(buffer.name, (tensor.name, read.origin))
        return arith.cast(buffer[place.offset(read.args)], tensor.dtype)
