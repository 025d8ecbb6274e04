"""Writes placed stages as loop IR: one launch for each stage at the root.

A GPU's indices exist for the whole of a launch, so their loops open at its top. Virtual threads sink the other way,
to just around the statements that depend on them, as they do in TVM.
"""

import dataclasses
from collections.abc import Callable, Sequence
from math import prod

from compiler.findings import Code, Origin
from compiler.graph.widen import widen
from compiler.ir import arith, index
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.builder import Builder
from compiler.ir.dtype import DType
from compiler.ir.expr import FALSE, TRUE, ZERO, Expr, Read, Reduce, Var
from compiler.ir.loop import Barrier, For, If, Launch, Let, Loop, Program, Statement, Store
from compiler.ir.manual import THREAD_TAGS, ManualSchedule, thread_index
from compiler.ir.rewrite import combine, nodes, ordered, replace, substitute, transform
from compiler.ir.tensor import Tensor
from compiler.ir.unfused import Unfused
from compiler.schedule.manual.nests import Level, Names, Nest, place, refuse
from compiler.targets import Target

_STACK_BYTES = 2048  # a CPU's larger temporaries go to the task's scratch space
_MOST_COPIES = 512  # of an unrolled loop's body, and lanes of a GPU's vector loop

Statements = list[Statement]


def lower(kernel: Unfused, plan: ManualSchedule, target: Target) -> Program:
    """Raises Rejected for a schedule that has no meaning. Its other mistakes are kept, for the verifier to find."""
    names = Names()
    nests = place(plan, target, names)
    buffers = dict(zip(plan.inputs + plan.outputs, kernel.inputs + kernel.outputs, strict=True))
    roots = [nest for nest in nests if nest.root is None]
    stored = [tensor for nest in roots for tensor in nest.stage.tensors if tensor not in buffers]
    workspaces = {tensor: Buffer(names.fresh(tensor.name), tensor.dtype, tensor.size) for tensor in stored}
    buffers.update(workspaces)
    launches = [
        _Launch(root, nests, buffers, target, names).build(f"stage{number}")
        for number, root in enumerate(roots)
        if root.stage.tensors[0].size
    ]
    origins = {t: Origin(nest.stage.at_line or nest.stage.line) for nest in nests for t in nest.stage.tensors}
    labels = {buffer.name: (t.name, origins[t]) for t, buffer in buffers.items() if t in origins}
    labelled = dataclasses.replace(kernel, labels={**labels, **kernel.labels})
    return Program(labelled, tuple(launches), tuple(workspaces.values()))


def _when(conditions: Sequence[Expr], body: Statements) -> Statements:
    condition = arith.all_of(*conditions)
    return body if condition is TRUE else [] if condition is FALSE or not body else [If(condition, tuple(body))]


def _around(var: Var, kind: Loop, line: int | None, body: Statements) -> Statements:
    if not body or not var.extent:
        return []
    if var.extent == 1 and kind in (Loop.SERIAL, Loop.UNROLL, Loop.VECTOR):
        return body
    return [For(var, tuple(body), kind, origin=Origin(line))]


class _Launch:
    def __init__(
        self, root: Nest, nests: Sequence[Nest], buffers: dict[Tensor, Buffer], target: Target, names: Names
    ) -> None:
        self.root, self.buffers, self.target, self.names = root, buffers, target, names
        self.builder = Builder()
        self.homes = {tensor: nest for nest in nests if nest.root is root for tensor in nest.stage.tensors}
        for tensor, nest in self.homes.items():
            size = index.volume(nest.copies) * prod(span.extent for span in nest.spans)
            buffers[tensor] = self.allocate(tensor.name, tensor.dtype, size, nest.scope)
        self.hoisted = self._hoistable()
        self.threads = [level for level in self.hoisted if level.is_thread and level.var.extent > 1]

    def _hoistable(self) -> list[Level]:
        levels = self.root.levels
        if self.target.is_gpu:
            # A stage that binds nothing runs on the host, whatever the stages inside it do.
            bound = self.root.indices.values() if any(level.kind in THREAD_TAGS for level in levels) else ()
            firsts = {level.kind: level for level in reversed(list(bound))}
            return [firsts[tag] for tag in THREAD_TAGS if tag in firsts]
        for level in levels:
            if level.kind == "parallel" and level.var.extent > 1:
                return [level]
            if level.attached:  # every task would repeat them
                break
        return []

    def allocate(self, name: str, dtype: DType, size: int, scope: Scope) -> Buffer:
        large = not self.target.is_gpu and size * dtype.bytes > _STACK_BYTES
        scope = Scope.SHARED if large else scope
        return self.builder.allocate(
            self.names.fresh(name), dtype, max(size, 1), scope, 16 if self.target.is_gpu else 64
        )

    def build(self, name: str) -> Launch:
        body = _NestEmitter(self, self.root, repeats=False).statements()
        for level in reversed(self.hoisted):
            body = _around(level.var, Loop(level.kind), level.line, body)
        self.builder.add(*body)
        return self.builder.finish(name)

    def offset(self, tensor: Tensor, at: Sequence[Expr]) -> Expr:
        if (nest := self.homes.get(tensor)) is None:
            return index.flatten(at, tensor.shape)
        places = [*nest.copies, *[i - span.start for i, span in zip(at, nest.spans)]]
        return index.flatten(places, [var.extent for var in nest.copies] + [span.extent for span in nest.spans])

    def with_loads(self, body: Expr) -> Expr:
        def load(node: Expr) -> Expr:
            return self.buffers[node.tensor][self.offset(node.tensor, node.args)] if isinstance(node, Read) else node

        return transform(body, load)

    def attached(self, nests: Sequence[Nest], repeats: bool) -> Statements:
        """Barriers go before shared memory is overwritten, and between its writes and their first readers."""
        body: Statements = []
        fresh: set[Tensor] = set()
        if repeats and any(nest.scope is Scope.SHARED for nest in nests):
            body.append(Barrier())
        for nest in nests:
            inner = [nest, *[other for other in self.homes.values() if set(nest.levels).intersection(other.path)]]
            if any(isinstance(n, Read) and n.tensor in fresh for other in inner for n in nodes(*other.bodies)):
                body.append(Barrier())
                fresh.clear()
            body += _NestEmitter(self, nest, repeats).statements()
            fresh.update(nest.stage.tensors if nest.scope is Scope.SHARED else ())
        return [*body, Barrier()] if fresh else body


class _NestEmitter:
    """Writes the loops and stores of one nest. `repeats` says whether a loop around it runs it more than once."""

    def __init__(self, launch: _Launch, nest: Nest, repeats: bool) -> None:
        self.launch, self.nest, self.repeats = launch, nest, repeats
        self.origin = Origin(nest.stage.line)
        self.targets = [launch.buffers[tensor] for tensor in nest.stage.tensors]
        self.offset = launch.offset(nest.stage.tensors[0], [nest.values[axis] for axis in nest.stage.axes])
        self.values = [widen(launch.with_loads(body)) for body in nest.bodies]
        self.reduction = next((node for node in nodes(*self.values) if isinstance(node, Reduce)), None)
        self.virtual = nest.copies + [level.var for level in nest.levels if level.kind == "vthread"]
        self.across = [level for level in nest.levels if level.reduces and level.is_thread and level.var.extent > 1]
        self.open = [level for level in nest.levels if self._opens(level)]
        self.vector = self._vector_level()

    def _opens(self, level: Level) -> bool:
        if level.kind in THREAD_TAGS and any(outer.var is level.var for outer in self.nest.path):
            return False
        return level.kind != "vthread" and not any(level.var is other.var for other in self.launch.hoisted)

    def _vector_level(self) -> Level | None:
        """The innermost vectorized loop, unless other stages or barriers would land inside it."""
        for level in reversed(self.nest.levels):
            if level.attached or self.across or (level.kind in THREAD_TAGS and level in self.open):
                break
            if level.kind == "vectorize" and (level.var.extent <= _MOST_COPIES or not self.launch.target.is_gpu):
                return level
        return None

    def statements(self) -> Statements:
        levels = self.nest.levels
        if self.reduction is None:
            return self._loops(levels, self._write(self.values))
        first = next((n for n, level in enumerate(levels) if level.reduces), len(levels))
        first = min(first, levels.index(self.vector)) if self.vector else first
        return self._loops(levels[:first], self._reduction(self.reduction, levels[first:]), innermost=False)

    def _loops(
        self, levels: Sequence[Level], body: Statements, innermost: bool = True, hosts: bool = True
    ) -> Statements:
        """`hosts` is false for the copies of the loops that start and finish a reduction."""
        pending = self.virtual if innermost else []
        if self.vector not in levels:
            body, pending = self._virtual(pending, body), []
        for level in reversed(levels):
            if hosts and level.attached:
                outer = self.nest.levels[: self.nest.levels.index(level) + 1]
                repeats = self.repeats or any(o in self.open and o.var.extent > 1 for o in outer)
                body = self.launch.attached(level.attached, repeats) + body
            if level in self.open:
                body = _around(level.var, self._kind(level), level.line, body)
            if level is self.vector:
                body = self._virtual(pending, body)
        return body

    def _virtual(self, variables: Sequence[Var], body: Statements) -> Statements:
        for var in reversed(variables):
            body = _around(var, Loop.UNROLL if var.extent <= _MOST_COPIES else Loop.SERIAL, self.origin.line, body)
        return body

    def _kind(self, level: Level) -> Loop:
        if level.kind in THREAD_TAGS:
            return Loop(level.kind)
        if level is self.vector:
            return Loop.VECTOR
        inner = self.nest.levels[self.nest.levels.index(level) :]
        copies = prod(other.var.extent for other in inner if other.kind == "unroll")
        return Loop.UNROLL if level.kind == "unroll" and copies <= _MOST_COPIES else Loop.SERIAL

    def _assign(self, buffers: Sequence[Buffer], offset: Expr, values: Sequence[Expr]) -> Statements:
        """All values are evaluated before the first store, as a reduction over tuples needs."""
        lets = [Let(Var(self.launch.names.fresh("next"), dtype=v.dtype), v) for v in values] if values[1:] else []
        named = [let.var for let in lets] or values
        return [*lets, *[Store(b, offset, arith.cast(v, b.dtype), self.origin) for b, v in zip(buffers, named)]]

    def _predicate(self) -> Expr:
        bound = {level.kind: level.value for level in self.launch.hoisted}
        known = {**{thread_index(tag): bound.get(tag, ZERO) for tag in THREAD_TAGS}, **self.nest.values}
        stage = self.nest.stage
        if stray := ordered(stage.predicate.vars.difference(known)):
            message = f"The store predicate of {stage.name} uses {stray[0].name}, which is not one of its loops."
            raise refuse(Code.INVALID, message, "Use a thread axis, as in tx.var.equal(0).", stage.line)
        return self.launch.with_loads(substitute(stage.predicate, known))

    def _write(self, values: Sequence[Expr]) -> Statements:
        """Where TVM has several threads store one value, only the first does, which the verifier can accept."""
        used = {level.kind for level in self.nest.levels if not level.reduces}
        chosen = {var.name for var in self.nest.stage.predicate.vars}
        idle = [level for level in self.launch.threads if level.kind not in used | chosen]
        firsts = [] if self.nest.scope is Scope.LOCAL else [arith.equal(level.var, 0) for level in idle]
        return _when([*self.nest.inside, self._predicate(), *firsts], self._assign(self.targets, self.offset, values))

    def _reduction(self, reduction: Reduce, levels: Sequence[Level]) -> Statements:
        spatial = [level for level in levels if not level.reduces]
        private = [level.var for level in spatial if level in self.open] + self.virtual
        results = [
            Reduce(reduction.reducer, reduction.args, reduction.axes, which) for which in range(len(reduction.args))
        ]
        is_plain = results == self.values and [b.dtype for b in self.targets] == [r.dtype for r in results]
        racing = any(level.reduces and level.is_block for level in levels)
        # TVM sums in the tensor itself. Registers are needed only to cross threads, or for a wider type.
        in_place = is_plain and not self.across and (racing or index.volume(private) > 1)
        guards = [*self.nest.inside, self._predicate()] if in_place else self.nest.inside
        if in_place:
            totals, at = self.targets, self.offset
        else:
            name = f"{self.nest.stage.name}.sum"
            totals = [self.launch.allocate(name, r.dtype, index.volume(private), Scope.LOCAL) for r in results]
            at = index.flatten(private, [var.extent for var in private])
        start = _when(guards if in_place else [], self._assign(totals, at, reduction.reducer.identity))
        step = self._assign(totals, at, combine(reduction.reducer, [total[at] for total in totals], reduction.args))
        body = self._loops(spatial, start, hosts=False) + self._loops(levels, _when([*guards, *self.nest.summed], step))
        if in_place:
            return body

        def finish(sums: Sequence[Expr]) -> Statements:
            return self._write([replace(value, dict(zip(results, sums))) for value in self.values])

        partial = [total[at] for total in totals]
        end = self._across_threads(reduction, partial, finish) if self.across else finish(partial)
        return body + self._loops(spatial, end, hosts=False)

    def _across_threads(
        self, reduction: Reduce, partial: Sequence[Expr], finish: Callable[[Sequence[Expr]], Statements]
    ) -> Statements:
        """A tree in shared memory, after which every thread can read the total."""
        tags = {level.kind for level in self.across}
        lanes = [level.var for level in self.launch.threads if level.kind in tags]
        others = [level.var for level in self.launch.threads if level.kind not in tags]
        width, lane = index.volume(lanes), index.flatten(lanes, [var.extent for var in lanes])
        first = index.flatten(others, [var.extent for var in others]) * width
        name, size = f"{self.nest.stage.name}.lanes", width * index.volume(others)
        posts = [self.launch.allocate(name, value.dtype, size, Scope.SHARED) for value in partial]
        mine = first + lane
        body = [Barrier(), *self._assign(posts, mine, partial), Barrier()]
        for gap in (1 << power for power in reversed(range((width - 1).bit_length()))):
            merged = combine(reduction.reducer, [post[mine] for post in posts], [post[mine + gap] for post in posts])
            body += [*_when([lane < min(gap, width - gap)], self._assign(posts, mine, merged)), Barrier()]
        return body + finish([post[first] for post in posts])
