"""What a function has stored in each buffer so far, and the value that a load finds there.

A value that cannot be told is a read of a `Gap`. That is a fault only if an output turns out to depend on it.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from compiler.findings import Code, Origin
from compiler.frontend.script import varying
from compiler.frontend.script.values import MAX_EXPRESSION_DEPTH
from compiler.frontend.tvmscript.inversion import (
    Runs,
    flattened,
    holds,
    never,
    storing_to,
    straightened,
    without_overlap,
)
from compiler.ir import arith, index, tensor
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Op, Read, Reducer, Var
from compiler.ir.rewrite import combine, nodes, rebuild, substitute
from compiler.ir.sizes import Size
from compiler.ir.tensor import Tensor

MAX_SECONDS = 8  # of processor time
MAX_WRITERS = 64  # statements that may store to one element


class Unrecoverable(Exception):
    def __init__(self, message: str, line: int | None, code: Code = Code.UNSUPPORTED) -> None:
        super().__init__(message)
        self.message, self.line, self.code = message, line, code


class Gap(Tensor):
    """Its name says why the value is not known."""


class Outside(Gap):
    """It lies outside its buffer."""


def gap(buffer: Tensor, why: str, line: int | None, kind: type[Gap] = Gap) -> Expr:
    return Read(kind(why, (), buffer.dtype, origin=Origin(line)), ())


@dataclass(frozen=True, eq=False)
class Position:
    """Where a statement stands. Threads run in step, so only `loops` order one run of it after another."""

    nest: int  # the number of the function's top-level statement
    loops: tuple[Var, ...] = ()
    threads: tuple[Var, ...] = ()  # of its kernel
    facts: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Write:
    """It stores `values[which]`, or with `how` adds `values` to what is there. Without indices, it may be anywhere."""

    at: Position
    indices: tuple[Expr, ...] | None
    values: tuple[Expr, ...]
    line: int | None
    how: Reducer | None = None
    which: int = 0
    across: frozenset[Var] = frozenset()  # the threads that its block reduces over


@dataclass(frozen=True)
class _Hit:
    write: Write
    condition: Expr
    value: Expr
    times: Mapping[Var, Expr]  # of the loops that have ended since, in every run that stores to the element
    facts: tuple[Expr, ...] = ()  # about those times


class History:
    def __init__(self, initial: Mapping[Tensor, Tensor], written: set[Tensor]) -> None:
        self.initial = initial
        self.doubtful = {initial[buffer] for buffer in written if buffer in initial}  # wanted only if truly read
        self.writes: dict[Tensor, list[Write]] = {}
        self.private: set[Tensor] = set()  # each thread has its own
        self.stored_in: dict[Var, set[Tensor]] = {}  # by loop
        self.sequential: set[Var] = set()
        self._settled: dict[tuple[Tensor, int], Tensor | Unrecoverable] = {}
        self._pending: dict[Expr, Callable[[], bool]] = {}
        self._deadline = time.thread_time() + MAX_SECONDS
        self._straightened, self._storing_to = cache(_renamed_and_straightened), cache(_storing_to)

    def check_time(self, line: int | None) -> None:
        if time.thread_time() > self._deadline:
            raise Unrecoverable(f"following its stores takes more than {MAX_SECONDS} seconds", line, Code.LIMIT)

    def load(self, read: Read, at: Position) -> Expr:
        buffer, writes, line = read.tensor, self.writes.get(read.tensor, []), read.origin.line
        steps: list[_Hit | Var] = []  # newest first; a loop stands for its earlier iterations
        hits: list[_Hit] = []
        older: Expr | None = None
        facts, entered = list(at.facts), at.loops
        for count in range(len(writes), -1, -1):
            write = writes[count - 1] if count else None
            related = write is not None and any(not hit.times.keys().isdisjoint(write.at.loops) for hit in hits)
            if older is not None and not related:
                break
            crossed = [loop for loop in entered if write is None or loop not in write.at.loops]
            entered = entered[: len(entered) - len(crossed)]
            if older is None and (storing := [loop for loop in crossed if buffer in self.stored_in[loop]]):
                steps.append(self._untouched(read, replace(at, facts=tuple(facts)), storing[0]))
            if write is None:
                break
            if older is None and not related and write.at.nest < at.nest:
                whole = self._settle(buffer, count)
                if isinstance(whole, Tensor) and self.doubtful.isdisjoint(whole.producers):
                    older = whole.body if isinstance(whole.body, Const) else Read(whole, read.args, read.origin)
                    break
            hit = self._hit(write, read, at)
            if hit.condition is FALSE:
                continue
            if hits and isinstance(hits[0].value, Read) and isinstance(hits[0].value.tensor, Gap):
                return hits[0].value
            if len(hits) >= MAX_WRITERS or not all(_precedes(hit, newer, at.facts) for newer in hits):
                return gap(buffer, f"the order of the stores to {buffer.name} cannot be told", write.line)
            hits.append(hit)
            if older is None and not write.how and holds(hit.condition, facts):
                older = hit.value
            elif older is None:
                steps.append(replace(hit, condition=TRUE) if write.how and holds(hit.condition, facts) else hit)
                facts += [] if write.how else [~hit.condition]
        if older is None:
            unset = gap(buffer, f"{buffer.name} is read where nothing has been stored in it", line)
            older = Read(self.initial[buffer], read.args, read.origin) if buffer in self.initial else unset
        for step in reversed(steps):
            older = self._after(step, older, read)
        return older

    def _after(self, step: _Hit | Var, older: Expr, read: Read) -> Expr:
        if isinstance(step, Var):
            why = f"a loop reads what its earlier iterations stored in {read.tensor.name}, and is not a plain reduction"
            return arith.select(step, older, gap(read.tensor, why, read.origin.line))
        value, how = step.value, step.write.how
        if how is not None and how.name != "custom":
            value = combine(how, [older], [value])[0]
        elif how is not None:  # its start is a part of the reducer
            why = f"{read.tensor.name} does not start its reduction from one constant"
            unknown = gap(read.tensor, why, step.write.line)
            value = arith.select(arith.equal(older, how.identity[step.write.which]), value, unknown)
        return arith.select(step.condition, value, older)

    def _untouched(self, read: Read, at: Position, loop: Var) -> Var:
        """Stands for the condition that no earlier iteration stored to the element, to be decided after the loop."""

        def decide() -> bool:
            after = replace(at, loops=at.loops[: at.loops.index(loop)])
            hits = [self._hit(write, read, after) for write in self.writes[read.tensor] if loop in write.at.loops]
            return all(
                holds(when >= var, [*at.facts, hit.condition, *hit.facts])
                for hit in hits
                for var, when in hit.times.items()
                if var in at.loops
            )

        marker = Var("untouched", dtype=BOOL, uid=tensor.axis("", 1).uid)
        self._pending[marker] = cache(decide)
        return marker

    def _hit(self, write: Write, read: Read, at: Position) -> _Hit:
        self.check_time(write.line)
        buffer, ended = read.tensor, tuple(loop for loop in write.at.loops if loop not in at.loops)

        def unknown(why: str) -> _Hit:
            value = write.values[0] if write.indices is None else gap(buffer, why, write.line)
            return _Hit(replace(write, how=None), TRUE, value, {v: tensor.axis(v.name, v.extent) for v in ended})

        if write.indices is None:
            return unknown("")
        conditions = tuple(part for fact in write.at.facts for part in arith.conjuncts(fact))
        used = write.across.union(*[one.vars for one in (*conditions, *write.indices, *write.values)])
        own = buffer in self.private and write.at.nest == at.nest
        threads = [var for var in write.at.threads if var in used and (not own or var in write.across)]
        in_order = write.how is not None and not write.how.commutative
        runs = Runs((*ended, *threads), conditions, write.indices, write.values, (*ended, *threads), in_order)
        flat, element = (flattened(write.indices, buffer.shape),), read.args
        if len(runs.divisions(flat)) < len(runs.divisions(write.indices)):
            runs, element = replace(runs, indices=flat), (flattened(element, buffer.shape),)
        found = self._storing_to(self._straightened(runs), element, write.how is None)
        if found is None:
            return unknown(f"the element of {buffer.name} that a store goes to does not tell which iteration made it")
        times = dict(zip(runs.free, found.times))
        if write.how is None:
            last = _last(found, [when for var, when in times.items() if var in self.sequential])
            if last is None:
                return unknown(f"several iterations or threads store different values to one element of {buffer.name}")
            return _Hit(write, arith.all_of(*last.conditions), last.values[0], dict(zip(ended, found.times)))
        if any(not times[var].vars.isdisjoint(found.free) for var in threads if var not in write.across):
            return unknown(f"several threads add to one element of {buffer.name} at once")
        inner = [one for one in found.conditions if not one.vars.isdisjoint(found.free)]
        outer = arith.all_of(*[one for one in found.conditions if one not in inner])
        totals = found.values
        if found.free or write.how.name == "custom":
            totals = _reduced(write.how, totals, found.free, inner)
        return _Hit(write, outer, totals[write.which], dict(zip(ended, found.times)), tuple(inner))

    def final(self, buffer: Tensor) -> Tensor:
        """Raises Unrecoverable."""
        if isinstance(result := self._settle(buffer, len(self.writes.get(buffer, ()))), Unrecoverable):
            raise result
        return result

    def _settle(self, buffer: Tensor, count: int) -> Tensor | Unrecoverable:
        """The whole buffer after its first `count` writes, whose loops have all ended."""
        if (buffer, count) not in self._settled:
            writes = self.writes.get(buffer, [])
            last = writes[count - 1] if count else Write(Position(0), None, (), buffer.origin.line)
            axes = tuple(tensor.axis(f"i{dim}", size) for dim, size in enumerate(buffer.shape))
            self._settled[buffer, count] = Unrecoverable("", None)  # so that the load goes through the writes
            self.writes[buffer] = writes[:count]
            inside = tuple(axis < axis.extent for axis in axes if isinstance(axis.extent, Size))
            value = self.load(Read(buffer, axes, Origin(last.line)), Position(last.at.nest + 1, facts=inside))
            self.writes[buffer] = writes
            result: Tensor | Unrecoverable
            if value.depth > MAX_EXPRESSION_DEPTH:
                result = Unrecoverable(f"the value of {buffer.name} is nested too deeply", last.line, Code.LIMIT)
            else:
                value = self._pruned(value, inside, last.line) if buffer.size else arith.const(0, buffer.dtype)
                result = Tensor(buffer.name, buffer.shape, buffer.dtype, axes, value, origin=Origin(last.line))
                if gaps := [one for one in result.producers if isinstance(one, Gap)]:
                    cause = next((one for one in gaps if isinstance(one, Outside)), gaps[-1])
                    code = Code.OUT_OF_BOUNDS if isinstance(cause, Outside) else Code.UNSUPPORTED
                    result = Unrecoverable(cause.name, cause.origin.line, code)
            self._settled[buffer, count] = result
        return self._settled[buffer, count]

    def _pruned(self, root: Expr, known: tuple[Expr, ...], line: int | None) -> Expr:
        """Without the gaps, and the outputs' earlier values, that no element reaches."""
        suspect: set[Expr] = set()
        for node in nodes(root):
            unwanted = isinstance(node, Read) and (isinstance(node.tensor, Gap) or node.tensor in self.doubtful)
            if unwanted or any(arg in suspect for arg in node.args):
                suspect.add(node)

        @cache
        def visit(node: Expr, facts: tuple[Expr, ...]) -> Expr:
            if node not in suspect:
                return node
            self.check_time(line)
            if not (isinstance(node, Op) and node.op == "select"):
                return rebuild(node, [visit(arg, facts) for arg in node.args])
            condition, a, b = visit(node.args[0], facts), node.args[1], node.args[2]
            if condition in self._pending:
                return visit(a if self._pending[condition]() else b, facts)
            if (always := holds(condition, facts)) or never(condition, facts):
                return visit(a if always else b, facts)
            return arith.select(condition, visit(a, (*facts, condition)), visit(b, (*facts, ~condition)))

        return visit(root, known)


def _reduced(how: Reducer, values: Sequence[Expr], over: Sequence[Var], where: Sequence[Expr]) -> tuple[Expr, ...]:
    """An axis that stops at a run-time size takes it as its extent, so that kernels can stop there too."""
    sized: dict[Var, Expr] = {}
    masks = []
    for mask in where:
        var = next(iter(mask.vars))
        bounds = isinstance(mask, Op) and mask.op == "lt" and mask.args[0].dtype is INDEX
        end = var + mask.args[1] - mask.args[0] if bounds and var in over else ZERO
        if var not in sized and varying.varies(end) and end.hi <= var.extent:
            sized[var] = tensor.axis(var.name, varying.extent(end))
        else:
            masks.append(mask)
    *values, mask = (substitute(value, sized) for value in (*values, arith.all_of(*masks)))
    return tensor.reduce_with(how, values, [sized.get(var, var) for var in over], mask)  # type: ignore[misc]


def _renamed_and_straightened(runs: Runs) -> Runs:
    """The loads of other threads use the same variables, so the store gets its own."""
    for var in runs.free:
        fresh = tensor.axis(var.name, var.extent)
        runs = runs.changed({var: fresh}, [fresh])
    return straightened(runs)


def _storing_to(runs: Runs, element: tuple[Expr, ...], overwrites: bool) -> Runs | None:
    found = storing_to(runs, element)
    if found is None and overwrites:
        return storing_to(straightened(without_overlap(runs)), element)
    if found is None or overwrites:
        return found
    # Each load gets axes of its own, since one reduction may end up inside another.
    fresh = {var: tensor.axis(var.name, var.extent) for var in found.free}
    return replace(found.changed(fresh), free=tuple(fresh.values()))


def _last(runs: Runs, sequential: Sequence[Expr]) -> Runs | None:
    """The run whose value stays, of several that store to one element."""
    if FALSE in runs.conditions:
        return runs
    for var in runs.free:
        bounds = [one for one in runs.conditions if var in one.vars]
        if var in runs.values[0].vars:
            if bounds or var not in sequential:
                return None
            runs = runs.changed({var: arith.lift(var.hi)})
        elif bounds:  # if any run passes an upper bound, the first does
            if not all(isinstance(b, Op) and b.op == "lt" and _rises(b.args[0] - b.args[1], var) for b in bounds):
                return None
            runs = replace(runs, conditions=tuple(substitute(one, {var: ZERO}) for one in runs.conditions))
    return runs


def _rises(value: Expr, var: Var) -> bool:
    return value.dtype is ZERO.dtype and (index.stride(value, var) or 0) > 0


def _precedes(earlier: _Hit, later: _Hit, facts: Sequence[Expr]) -> bool:
    """Whether two statements of the same loops reach the element in the order in which they are written."""
    how = earlier.write.how
    if how is not None and how.commutative and how == later.write.how:
        return True
    known = [*facts, earlier.condition, *earlier.facts, later.condition, *later.facts]
    shared = [var for var in earlier.times if var in later.times]
    ordered = all(holds(later.times[var] >= earlier.times[var], known) for var in shared)
    return ordered or never(later.condition, [*facts, earlier.condition])
