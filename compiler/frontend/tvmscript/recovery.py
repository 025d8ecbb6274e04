"""Finds the tensors that a function computes, however it is scheduled or lowered.

It goes through the statements once, and replaces each load with the value of the store that it reads from. A buffer
that one top-level statement leaves to the next becomes a tensor. A block's axes are only names for its loops' values:
that the loops reach every element, in a sound order, is proved and not assumed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile

from compiler.findings import Code, Origin
from compiler.frontend.tvmscript import folds
from compiler.frontend.tvmscript.history import History, Outside, Position, Unrecoverable, Write, gap
from compiler.frontend.tvmscript.inversion import Runs, flattened, storing_to, straightened
from compiler.frontend.tvmscript.rerolling import rerolled
from compiler.ir import arith, blocks, rewrite, tensor
from compiler.ir.blocks import Allocate, AllReduce, Block, Body, For, If, Let, Opaque, Store
from compiler.ir.expr import FALSE, ZERO, Const, Expr, Read, Reducer, Var, capacity
from compiler.ir.prove import within
from compiler.ir.rewrite import guarded, nodes, substitute
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

Names = dict[Var, Expr]
_THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def stored_in(body: Body) -> set[Tensor]:
    return {region.buffer for statement in blocks.walk(body) for region in blocks.writes(statement)}


def recover(function: blocks.Function, initial: Mapping[Tensor, Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """What the buffers `results` hold at the end, if each parameter starts as its `initial`. Raises Unrecoverable."""
    try:
        rolled = rerolled(function.body)
        try:
            return _Follower(rolled, initial).results(results)
        except Unrecoverable as error:
            # Statements that only look unrolled may have been made into a recurrence.
            if error.code is not Code.UNSUPPORTED or _count(rolled, For) == _count(function.body, For):
                raise
            return _Follower(function.body, initial).results(results)
    except RecursionError:
        raise Unrecoverable("its values are nested too deeply", function.line, Code.LIMIT) from None


def _count(body: Body, kind: type) -> int:
    return sum(isinstance(statement, kind) for statement in blocks.walk(body))


class _Follower:
    def __init__(self, body: Body, initial: Mapping[Tensor, Tensor]) -> None:
        self.body, self.history = body, History(initial, stored_in(body))
        self.stores = Counter(region.buffer for statement in blocks.walk(body) for region in blocks.writes(statement))
        self.threads: dict[str, Var] = {}
        self.across: frozenset[Var] = frozenset()
        self.lets: dict[Var, Expr] = {}
        self.unchanged: dict[Var, tuple[Expr, tuple[Var, ...]]] = {}  # lets whose loads would still give the same

    def results(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        start = 0
        for nest, statement in enumerate(self.body):
            if [type(one) for one in self.body[nest : nest + 2]] == [Store, Store]:
                continue
            loops = [one for one in blocks.walk((statement,)) if isinstance(one, For) and one.kind in _THREADS]
            extents = {one.kind: one.var.extent for one in sorted(loops, key=lambda one: one.var.extent)}
            self.threads = {tag: tensor.axis(tag.replace(".", "_"), size) for tag, size in sorted(extents.items())}
            self._body(self.body[start : nest + 1], Position(nest, (), tuple(self.threads.values())), {}, {})
            start = nest + 1
        return [self.history.final(buffer) for buffer in buffers]

    def _body(self, body: Body, at: Position, names: Names, bound: Mapping[str, Expr]) -> None:
        """`names` has the value of each loop variable and axis, and `bound` that of each GPU index."""
        done = 0
        for n, statement in enumerate(body):
            if n < done:
                continue
            self.history.check_time(statement.line)
            match statement:
                case For():
                    self._loop(statement, at, names, bound)
                case Block():
                    self._block(statement, at, names, bound)
                case If(condition, then, otherwise):
                    test = self._value(substitute(condition, names), at)
                    for fact, side in ((test, then), (~test, otherwise)):
                        if fact is not FALSE:
                            self._body(side, _given(at, fact), names, bound)
                case Let(var, value):
                    self.lets[var] = self._value(named := substitute(value, names), at)
                    self.unchanged[var] = self._inlined(named, at), at.loops
                case Store():
                    done = n + self._store(statement, body[n + 1 : n + 2], at, names)
                case Allocate(buffer, scope) if scope.startswith(("local", "wmma")):
                    self.history.private.add(buffer)
                case AllReduce():
                    self._all_reduce(statement, at, names)
                case Opaque(name, _, writes, line):
                    for buffer in dict.fromkeys(region.buffer for region in writes):
                        unknown = gap(buffer, f"what {name} does is not known", line)
                        self._record(buffer, Write(at, None, (unknown,), line))

    def _loop(self, loop: For, at: Position, names: Names, bound: Mapping[str, Expr]) -> None:
        if not loop.var.extent:
            return
        if loop.kind in bound or loop.kind in _THREADS:
            value = bound[loop.kind] if loop.kind in bound else self.threads[loop.kind]
            if value.hi + 1 < loop.var.extent:
                raise Unrecoverable(f"{loop.kind} is bound to loops of different extents", loop.line)
            at = _given(at, value < loop.var.extent)
        elif loop.var.extent > 1:
            value = var = tensor.axis(loop.var.name, loop.var.extent)
            at = replace(at, loops=(*at.loops, var))
            self.history.stored_in[var] = stored_in(loop.body)
            self.history.sequential.update([var] if loop.kind in ("serial", "unroll") else [])
        else:
            value = ZERO
        if loop.stop is not None:
            at = _given(at, value < self._value(substitute(loop.stop, names), at))
        inner = {**bound, loop.kind: value} if "Idx" in loop.kind else bound
        if FALSE not in at.facts:
            self._body(loop.body, at, {**names, loop.var: value if value.hi else ZERO}, inner)

    def _block(self, block: Block, at: Position, names: Names, bound: Mapping[str, Expr]) -> None:
        at = _given(at, self._value(substitute(block.predicate, names), at))
        if FALSE in at.facts:
            return
        names, outer = dict(names), self.across
        for axis in block.axes:
            names[axis.var] = self._value(substitute(axis.value, names), at)
            _check_range(names[axis.var], axis.var.extent, at, f"the axis {axis.var.name} of {block.name}", block.line)
        reduced = [names[axis.var] for axis in block.axes if axis.reduces]
        if block.init:  # without one, as TVM leaves each thread's own part, it does not reduce across threads
            self.across = outer.union(*[value.vars for value in reduced]).intersection(at.threads)
        self._body(block.init, _given(at, *[arith.equal(value, 0) for value in reduced]), names, bound)
        self._body(block.body, at, names, bound)
        self.across = outer

    def _value(self, value: Expr, at: Position) -> Expr:
        """In terms of tensors."""
        found: dict[Expr, Expr] = {var: self.lets[var] for var in value.vars if var in self.lets}
        guards: dict[Expr, tuple[Expr, ...]] = {}
        loaded = _loads(value)
        for read, facts in guarded(value):
            guards[read] = () if read in guards else facts
        for node in nodes(value):
            if node not in found:
                found[node] = rewrite.rebuild(node, [found[arg] for arg in node.args])
                if isinstance(load := found[node], Read) and isinstance(node, Read) and node.tensor in loaded:
                    static = [
                        fact for fact in guards.get(node, ()) if fact.vars.isdisjoint(self.lets) and not _loads(fact)
                    ]
                    found[node] = self._load(load, _given(at, *static))
        return found[value]

    def _load(self, read: Read, at: Position) -> Expr:
        """A read of an input is still there when the tensors' bounds are checked, but one of a store is replaced."""
        buffer, value = read.tensor, self.history.load(read, at)
        for dim, (position, size) in enumerate(zip(read.args, buffer.shape) if self.stores[buffer] else ()):
            if why := _beyond(position, size, at, f"index {dim} of a load from {buffer.name}"):
                outside = gap(buffer, why, read.origin.line, Outside)
                value = arith.select(arith.all_of(position >= 0, position < size), value, outside)
        return value

    def _inlined(self, value: Expr, at: Position) -> Expr:
        lets = {var: self.unchanged[var] for var in value.vars if var in self.unchanged}
        return substitute(value, {var: named for var, (named, loops) in lets.items() if loops == at.loops})

    def _record(self, buffer: Tensor, write: Write) -> None:
        self.history.writes.setdefault(buffer, []).append(write)
        self.unchanged = {var: let for var, let in self.unchanged.items() if buffer not in _loads(let[0])}

    def _place(self, buffer: Tensor, indices: Sequence[Expr], names: Names, line: int | None) -> Read:
        return Read(buffer, tuple(substitute(position, names) for position in indices), Origin(line))

    def _write(
        self, place: Read, values: Sequence[Expr], at: Position, how: Reducer | None = None, which: int = 0
    ) -> Write:
        indices = tuple(self._value(position, at) for position in place.args)
        for dim, (position, size) in enumerate(zip(indices, place.tensor.shape)):
            _check_range(position, size, at, f"index {dim} of a store to {place.tensor.name}", place.origin.line)
        return Write(at, indices, tuple(values), place.origin.line, how, which, self.across)

    def _store(self, store: Store, following: Body, at: Position, names: Names) -> int:
        """Returns how many statements it took: the two stores of an argmax go together."""
        place = self._place(store.buffer, store.indices, names, store.line)
        value = self._inlined(substitute(store.value, names), at)
        if update := folds.accumulated(place, value):
            self._record(store.buffer, self._write(place, [self._value(update[1], at)], at, update[0]))
            return 1
        if folds.touches(value, [place]):
            pair = [one for one in following if isinstance(one, Store) and store.buffer not in _loads(one.value)]
            for group in ([store, *pair], [store])[not pair :]:
                if self._choose(group, at, names):
                    return len(group)
        self._record(store.buffer, self._write(place, [self._value(value, at)], at))
        return 1

    def _choose(self, stores: Sequence[Store], at: Position, names: Names) -> bool:
        places = [self._place(store.buffer, store.indices, names, store.line) for store in stores]
        starts = [self.history.writes.get(store.buffer, []) for store in stores]
        if any(len(one) != 1 or self.stores[store.buffer] != 2 or one[0].how for one, store in zip(starts, stores)):
            return False
        first = [one[0] for one in starts]
        constants = [write.values[0] for write in first if isinstance(write.values[0], Const)]
        values = [self._inlined(substitute(store.value, names), at) for store in stores]
        if len(constants) < len(stores) or not _start_together(first, places, at):
            return False
        if (found := folds.chosen(places, values, constants)) is None:
            return False
        sources = [self._value(source, at) for source in found[1]]
        for which, place in enumerate(places):
            self._record(place.tensor, self._write(place, sources, at, found[0], which))
        return True

    def _all_reduce(self, statement: AllReduce, at: Position, names: Names) -> None:
        threads = [var for var in (names.get(thread) for thread in statement.threads) if isinstance(var, Var)]
        if not set(threads) <= set(at.threads):
            raise Unrecoverable("an all-reduce runs over a loop that is not bound to threadIdx", statement.line)
        axes = {var: tensor.axis(var.name, var.extent) for var in threads}
        sources = [substitute(self._value(substitute(source, names), at), axes) for source in statement.sources]
        taking = substitute(arith.all_of(*[fact for fact in at.facts if not fact.vars.isdisjoint(axes)]), axes)
        totals = tensor.reduce_with(statement.reducer, sources, list(axes.values()), taking)
        for target, total in zip(statement.targets, totals):
            place = self._place(target.tensor, target.args, names, statement.line)
            self._record(target.tensor, self._write(place, [total], at))


def _given(at: Position, *facts: Expr) -> Position:
    return replace(at, facts=(*at.facts, *[part for fact in facts for part in arith.conjuncts(fact)]))


def _loads(value: Expr) -> set[Tensor]:
    """Not those of run-time sizes, which are no buffers of the function."""
    read = [node for node in nodes(value) if isinstance(node, Read) or getattr(node, "op", "") == "size"]
    sizes = {node.args[0] for node in read if not isinstance(node, Read)}
    return {node.tensor for node in read if isinstance(node, Read) and node not in sizes}


def _beyond(value: Expr, extent: int, at: Position, what: str) -> str | None:
    verdict = within(value, 0, capacity(extent) - 1, at.facts)
    if verdict.status != "refuted" and isinstance(extent, Size):
        past = within(value - extent, (value - extent).lo, -1, at.facts)
        return f"{what} passes its extent, {extent}, by {past.value + 1}" if past.status == "refuted" else None
    return f"{what} reaches {verdict.value}, but its extent is {extent}" if verdict.status == "refuted" else None


def _check_range(value: Expr, extent: int, at: Position, what: str, line: int | None) -> None:
    if why := _beyond(value, extent, at, what):
        raise Unrecoverable(why, line, Code.OUT_OF_BOUNDS)


def _start_together(starts: Sequence[Write], places: Sequence[Read], at: Position) -> bool:
    """Whether the places of one reduction are always reset at the same moment, so that each can be followed alone."""
    first, last = starts[0], starts[-1]
    if (first.at.loops, first.at.facts) != (last.at.loops, last.at.facts):
        return False
    if first.indices == last.indices and places[0].args == places[-1].args:
        return True
    # TVM shrinks a buffer to the part that is in use at once: the loops inside the reduction's must still tell apart.
    tests = [fact.vars for fact in first.at.facts if fact not in at.facts]
    reducing = {var for var in at.loops if var not in first.at.loops}.union(*tests)
    inner = [var for var in dropwhile(lambda var: var not in reducing, at.loops) if var not in reducing]
    for start, place in zip(starts, places):
        flat = flattened(place.args, place.tensor.shape)
        found = storing_to(straightened(Runs(tuple(inner), (), (flat,), (), ())), [tensor.axis("at", flat.hi + 1)])
        if start.indices != place.args or flat.vars & reducing or found is None or found.free:
            return False
    return True
