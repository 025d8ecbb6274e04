"""Turns each rung's Sizes into capacities, so that every later stage sees fixed shapes.

A tensor then has room for its largest size. What lies past its true size may hold anything, and reaches no result,
because reductions are masked. Only the caller's arrays are dense at their true size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from compiler.findings import Code, Rejected, finding
from compiler.frontend.ladder import Draft
from compiler.frontend.varying_reads import clamped, guarded_at_true_sizes
from compiler.ir import arith, index, sizes
from compiler.ir.expr import TRUE, Const, Expr, Linear, Op, Read, Reduce, Var
from compiler.ir.formula import Formula
from compiler.ir.ports import Form, Role, Sizing
from compiler.ir.rewrite import nodes, sizes_in, transform
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor, Workload, axis, compute, located, topological


def bounded(drafts: Sequence[Draft], state: Mapping[str, str] | None = None, trusted: bool = True) -> list[Workload]:
    """`state` gives the output that replaces each of some inputs. Raises Rejected.

    Unless the tensors are `trusted` to, their reads are checked to stay within the true sizes.
    """
    state = state or {}
    orders = [_in_order([*draft.workload.inputs, *draft.workload.outputs]) for draft in drafts]
    varies = any(draft.rung.flags for draft in drafts) or any(t.sizes for order in orders for t in order)
    if not (varies or state):
        return [replace(draft.workload, dims=_capacities(draft)) for draft in drafts]
    # A range that reading cut into single sizes is a list.
    names = [name for name in drafts[0].rung.ranges if any(isinstance(d.rung.sizes[name], Size) for d in drafts)]
    bare = _bare_extents(drafts, names)
    rooms = {name: _room(drafts, name, output) for name, output in state.items()}
    return [_Bounding(draft, bare, trusted).workload(order, state, rooms) for draft, order in zip(drafts, orders)]


def _capacities(draft: Draft) -> dict[str, int]:
    return {name: sizes.most(size) for name, size in draft.rung.sizes.items() if name not in draft.rung.formulas}


def _in_order(roots: Sequence[Tensor]) -> list[Tensor]:
    """As `topological`, with the tensors that hold sizes before those whose shapes they give."""
    order: dict[Tensor, None] = {}
    for tensor in topological(roots):
        extents = [*tensor.shape, *[a.extent for a in _reduced_axes(tensor)]]
        for leaf in sizes_in(*[extent.expr for extent in extents if isinstance(extent, Size)]):
            if isinstance(source := leaf.args[0], Read) and source.tensor not in order:
                order |= dict.fromkeys(_in_order([source.tensor]))
        order[tensor] = None
    return list(order)


def _reduced_axes(tensor: Tensor) -> list[Var]:
    parts = [] if tensor.body is None else nodes(tensor.body)
    return [a for node in parts if isinstance(node, Reduce) for a in node.axes]


def _bare_extents(drafts: Sequence[Draft], names: Sequence[str]) -> dict[tuple[str, int], str]:
    """The inputs' axes that are one range and nothing else, from which a run learns its sizes."""
    bare = {
        (x.name, dim): name
        for draft in drafts
        for x in draft.workload.inputs
        for dim, extent in enumerate(x.shape)
        for name in names
        if isinstance(extent, Size) and extent == draft.rung.sizes[name]
    }
    used = {leaf for draft in drafts for t in _in_order(draft.workload.outputs) for leaf in _leaves(t)}
    for name in names:
        if name not in bare.values() and any(sizes.expression(d.rung.sizes[name]) in used for d in drafts):
            message = f"The dimension {name!r} has a range, but no input has it as an extent, so a run cannot tell it."
            raise Rejected(finding(Code.INVALID, message, "Give it one size, or give the range to an input's extent."))
    return bare


def _leaves(tensor: Tensor) -> list[Op]:
    extents = [sizes.expression(extent) for extent in (*tensor.shape, *[a.extent for a in _reduced_axes(tensor)])]
    return sizes_in(*extents, *[] if tensor.body is None else [tensor.body])


def _pair(workload: Workload, name: str, output: str) -> tuple[Tensor, Tensor]:
    """A state before and after a run. An output that is always empty, as merged decoders give, leaves it as it is."""
    before = next(x for x in workload.inputs if x.name == name)
    after = workload.outputs[workload.output_names.index(output)]
    return before, before if 0 in after.shape else after


def _room(drafts: Sequence[Draft], name: str, output: str) -> tuple[int, ...]:
    pairs = [_pair(draft.workload, name, output) for draft in drafts]
    for before, after in pairs:
        subject = f"The output {output!r} cannot replace the input {name!r}"
        if before.dtype is not after.dtype or len(before.shape) != len(after.shape):
            message = f"{subject}: it is {after.dtype}{list(after.shape)}, not {before.dtype}{list(before.shape)}."
            raise Rejected(finding(Code.INVALID, message, "Check which outputs the state's patterns pair them with."))
        for dim, (old, new) in enumerate(zip(before.shape, after.shape)):
            if old != new and all(pair[0].shape[dim] == old for pair in pairs) and not isinstance(old, Size):
                message = f"{subject}: its axis {dim} has {new} elements, and the input's always has {old}."
                advice = "Give the dimension that grows a range that starts at 0, such as past=0..1024."
                raise Rejected(finding(Code.INVALID, message, advice))
    return tuple(max(map(sizes.most, extents)) for extents in zip(*[x.shape for pair in pairs for x in pair]))


def _dense_rank(shape: Sequence[int]) -> int:
    """How many leading axes must be joined for the layout at capacity to be the dense one; 0 if it is already."""
    varying = [dim for dim, extent in enumerate(shape) if isinstance(extent, Size)]
    return varying[-1] + 1 if varying and any(extent != 1 for extent in shape[: varying[-1]]) else 0


def _growth(before: Tensor, after: Tensor) -> int | None:
    """The axis along which `after` is `before` and then more."""
    match after.body:
        case Op("select", (condition, Read(source, at), _)) if _unviewed(source) is before and at == after.axes:
            tests = [own < old for own, old in zip(after.axes, before.shape)]
            return next((dim for dim, test in enumerate(tests) if test is condition), None)
    return None


def _unviewed(tensor: Tensor) -> Tensor:
    """Through copies."""
    while isinstance(body := tensor.body, Read) and body.args == tensor.axes and body.tensor.shape == tensor.shape:
        tensor = body.tensor
    return tensor


class _Bounding:
    def __init__(self, draft: Draft, bare: Mapping[tuple[str, int], str], trusted: bool) -> None:
        self.draft, self.bare, self.trusted = draft, bare, trusted
        self.ranges = {name: span for name, span in draft.rung.ranges.items() if name in bare.values()}
        self.port = replace(draft.rung.port, shape=(len(self.ranges),))
        self.new: dict[Tensor, Tensor] = {draft.rung.port: self.port}
        self.counts: dict[Tensor, str] = {}
        self.limits: dict[Var, Expr] = {}
        self.appended: dict[Var, tuple[Expr, Var]] = {}

    def workload(
        self, order: Sequence[Tensor], state: Mapping[str, str], rooms: Mapping[str, tuple[int, ...]]
    ) -> Workload:
        old = self.draft.workload
        inputs = {x: self._input(x, rooms.get(x.name)) for x in sorted(old.inputs, key=lambda x: x.name in state)}
        for tensor in order:
            if tensor not in self.new:
                self.new[tensor] = self._tensor(tensor)
            if tensor.sizes and tensor.body is not None:
                self.counts[tensor] = _unused(f"count{len(self.counts)}", [*old.output_names, *self.ranges])
        named = zip(old.output_names, old.outputs)
        outputs = {name: self._array(y) for name, y in named if name not in state.values()}
        for name, output in state.items():
            outputs[output] = self._state(*_pair(old, name, output), rooms[name])
        outputs |= {name: (self.new[count], Form((), (), Role.COUNT)) for count, name in self.counts.items()}
        given = [*inputs.values(), (self.port, Form(self.port.shape, self.port.shape, Role.SIZES))]
        equal = tuple((self._formula(a), self._formula(b)) for a, b in self.draft.equal)
        forms = tuple(form for _, form in given), tuple(form for _, form in outputs.values())
        return replace(
            old,
            inputs=tuple(x for x, _ in given),
            outputs=tuple(y for y, _ in outputs.values()),
            output_names=tuple(outputs),
            dims=_capacities(self.draft),
            sizing=Sizing(self.ranges, *forms, equal, self.draft.rung.flags),
            limits=self.limits,
            appended=self.appended,
        )

    def _form(self, shape: Sequence[int]) -> Form:
        return Form(tuple(map(sizes.most, shape)), tuple(map(self._formula, shape)))

    def _input(self, x: Tensor, room: tuple[int, ...] | None) -> tuple[Tensor, Form]:
        form = self._form(x.shape)
        extents = tuple(self.bare.get((x.name, dim), extent) for dim, extent in enumerate(form.extents))
        if room or not (rank := _dense_rank(x.shape)):
            self.new[x] = replace(x, shape=form.capacity)
            return self.new[x], Form(room or form.capacity, extents, Role.STATE if room else Role.ARRAY)
        rows = replace(x, shape=(prod(form.capacity[:rank]), *form.capacity[rank:]))
        self.new[rows] = rows
        with located(x.origin):
            view = compute(x.shape, lambda *at: rows[(index.flatten(at[:rank], x.shape[:rank]), *at[rank:])], x.name)
        self.new[x] = self._tensor(view, trusted=True)
        return rows, replace(form, extents=extents)

    def _array(self, y: Tensor) -> tuple[Tensor, Form]:
        if not (rank := _dense_rank(y.shape)):
            return self.new[y], self._form(y.shape)
        with located(y.origin):
            shape = (prod(y.shape[:rank]), *y.shape[rank:])
            dense = compute(shape, lambda row, *at: y[(*index.unflatten(row, y.shape[:rank]), *at)], y.name)
        return self._tensor(dense, trusted=True), self._form(y.shape)

    def _state(self, before: Tensor, after: Tensor, room: tuple[int, ...]) -> tuple[Tensor, Form]:
        form = replace(self._form(after.shape), capacity=room, role=Role.STATE, becomes=before.name)
        if (after := _unviewed(after)) is before:
            return compute((0,), lambda _: arith.const(0, before.dtype), before.name), replace(form, in_place=True)
        if (dim := _growth(before, after)) is None or self.new[after].axes[dim] in self.appended:
            return self.new[after], form
        start, more = before.shape[dim], self._axis(axis("new", after.shape[dim] - before.shape[dim]))
        self.appended[self.new[after].axes[dim]] = self._expression(sizes.expression(start)), more
        return self.new[after], replace(form, in_place=True)

    def _tensor(self, tensor: Tensor, trusted: bool = False) -> Tensor:
        if tensor.body is None:
            return tensor
        body = tensor.body if trusted or self.trusted else guarded_at_true_sizes(tensor, self.draft.rung)
        body, axes = self._expression(body), tuple(map(self._axis, tensor.axes))
        if any(a in self.limits for node in nodes(body) for a in node.vars) or sizes_in(body):
            body = clamped(body, self.limits)
        return replace(tensor, shape=tuple(a.extent for a in axes), axes=axes, body=body)

    def _axis(self, old: Var) -> Var:
        if not isinstance(old.extent, Size):
            return old
        new = Var(old.name, max(sizes.most(old.extent), 0), uid=old.uid)
        if new not in self.limits:
            self.limits[new] = arith.clamp(self._expression(old.extent.expr), 0, new.extent)
        return new

    def _expression(self, root: Expr) -> Expr:
        def change(node: Expr) -> Expr:
            match node:
                case Var():
                    return self._axis(node)
                case Read(source) if source is self.draft.rung.port:
                    name = list(self.draft.rung.ranges)[node.args[0].lo]
                    return Read(self.port, (index.as_index(list(self.ranges).index(name)),))
                case Read(source, at):
                    return Read(self.new[source], at, node.origin)
                case Reduce(how, sources, old, which):
                    axes = tuple(map(self._axis, old))
                    live = arith.all_of(*[a < self.limits[a] for a in axes if a in self.limits])
                    masked = [_masked(how.name, *pair, live) for pair in zip(sources, how.identity)]
                    return Reduce(how, tuple(masked), axes, which)
            return node

        return transform(root, change)

    def _formula(self, size: int) -> Formula:
        names = {sizes.expression(self.draft.rung.sizes[name]): name for name in self.ranges}

        def of(node: Expr) -> Formula:
            match node:
                case Const(value):
                    return int(value)
                case Op("size", (Read(source), _, _)):
                    return self.counts.get(source) or names[node]
                case Linear(terms, offset):
                    total: Formula = 0
                    for part, weight in [*[(of(atom), weight) for atom, weight in terms], (abs(offset), offset)]:
                        term = part if abs(weight) == 1 or isinstance(part, int) else ("mul", abs(weight), part)
                        if weight:
                            total = ("sub", total, term) if weight < 0 else ("add", total, term) if total else term
                    return total
                case Op("select", (condition, a, b)):
                    return "add", of(b), ("mul", of(condition), of(a - b))
                case Op("lt" | "le" as op, (a, b)):
                    return "min", 1, ("max", 0, of(b - a + int(op == "le")))
                case Op("eq", (a, b)):
                    return "sub", 1, ("min", 1, ("max", of(a - b), of(b - a)))
                case Op("not", (a,)):
                    return "sub", 1, of(a)
                case Op(op, (a, b)):
                    return {"and": "min", "or": "max"}.get(op, op), of(a), of(b)
            raise TypeError(f"{node} is no size")

        return of(sizes.expression(size))


def _masked(reducer: str, source: Expr, identity: Expr, live: Expr) -> Expr:
    """Both factors of a product are masked, which keeps it a contraction: zero times what lies there may be NaN."""
    if live is not TRUE and reducer == "sum" and isinstance(source, Op) and source.op == "mul":
        return arith.mul(*[_masked(reducer, factor, identity, live) for factor in source.args])
    return arith.select(live, source, identity)


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
