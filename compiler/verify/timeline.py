"""What one block does to shared memory, in program order: its accesses, and whatever orders them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from compiler.ir import arith
from compiler.ir.buffer import Buffer
from compiler.ir.expr import FALSE, TRUE, Const, Expr, Var
from compiler.ir.index import as_index
from compiler.ir.intrinsics import Queue, Sync
from compiler.ir.loop import BLOCK, GRID, Barrier, Body, For, If, Intrinsic, Statement
from compiler.ir.prove import is_static, tabulate
from compiler.ir.rewrite import ordered, substitute
from compiler.verify.accesses import Access, Site
from compiler.verify.footprints import Pattern, Workers

_LONGEST_PERIOD = 32  # iterations: a ring of sixteen stages, whose barriers each alternate between two parities
_MOST_POINTS = 1 << 20  # of the loops around one statement
_MOST_VARIANTS = 4  # blocks that do different things


class Undecided(Exception):
    """The argument completes the sentence "No race was found, but ..."."""


@dataclass(frozen=True, eq=False)
class Event:
    """One statement, at some values of the loops around it. Iterations that do the same share one."""

    statement: Statement
    touches: tuple[tuple[Access, Pattern], ...]
    # Only if it orders work:
    runs: Expr = TRUE  # which threads run it
    mbarrier: tuple[Buffer, int] | None = None
    argument: int = 0  # its count of groups, arrivals or bytes, or its parity


def orders(statement: Statement) -> bool:
    if not isinstance(statement, Intrinsic):
        return isinstance(statement, Barrier)
    row = statement.signature
    return row.sync not in (None, Sync.FENCE, Sync.WAIT_LAUNCH) or row.queue is Queue.TENSOR_LOADS


def queue_of(statement: Statement) -> Queue | None:
    """The queue in which the statement's own accesses go on after it."""
    return statement.signature.queue if isinstance(statement, Intrinsic) and not statement.signature.sync else None


@dataclass(frozen=True, eq=False)
class _Entry:
    """A statement's event, with the values of loops and blocks still open."""

    site: Site
    touches: tuple[tuple[Access, Pattern], ...]
    facts: tuple[Expr, ...]
    numbers: tuple[Expr, ...]  # the index of its mbarrier, if it has one, and then its argument
    mbarriers: Buffer | None
    keys: tuple[Expr, ...] = ()  # all that it takes from the loops that are stepped through, and from the block

    def event(self, values: dict[Var, Expr]) -> Event | None:
        runs = substitute(arith.all_of(*self.facts), values)
        fixed = ((access, shape.fixed(values)) for access, shape in self.touches)
        touches = tuple((access, shape) for access, shape in fixed if FALSE not in shape.facts)
        if runs is FALSE or not (touches or orders(self.site.statement)):
            return None
        numbers = [substitute(number, values) for number in self.numbers]
        known = [int(number.value) for number in numbers if isinstance(number, Const)]
        if len(known) < len(numbers):
            raise Undecided("threads pass different operands to one wait")
        mbarrier = (self.mbarriers, known.pop(0)) if self.mbarriers else None
        return Event(self.site.statement, touches, runs, mbarrier, *known)


class Timeline:
    """Unless `exact`, an access loses the conditions that vary with both threads and steps, or with the block alone.

    It then stands for more than it does, but the steps of a loop repeat, and so do the blocks.
    """

    def __init__(
        self, body: Body, sites: Sequence[Site], found: dict[Access, Pattern], workers: Workers, exact: bool
    ) -> None:
        self.body, self.workers, self.exact = body, workers, exact
        touches: dict[Site, list[tuple[Access, Pattern]]] = {}
        for access, shape in found.items():
            touches.setdefault(access.site, []).append((access, shape))
        ordering = [site for site in sites if orders(site.statement)]
        starting = {loop for site in touches if queue_of(site.statement) for loop in site.loops}
        plain = {loop for site in touches if not queue_of(site.statement) for loop in site.loops}
        stepped = {loop for site in ordering for loop in site.loops} | (starting & plain)
        self.stepped = {loop for loop in stepped if loop.kind not in GRID + BLOCK}
        self.fixed = frozenset([*(loop.var for loop in self.stepped), *workers.blocks])
        self.guards = {fact for site in ordering for fact in self._facts(site)}
        self.entries = {
            site.statement: self._entry(site, touches.get(site, ()))
            for site in sites
            if site in touches or orders(site.statement)
        }
        self.complete = True

    def _facts(self, site: Site) -> list[Expr]:
        return [part for fact in site.facts for part in arith.conjuncts(substitute(fact, self.workers.renaming))]

    def _kept(self, fact: Expr) -> bool:
        by_steps = fact.vars <= self.fixed and fact.vars.isdisjoint(self.workers.blocks)
        return self.exact or by_steps or fact in self.guards or fact.vars.isdisjoint(self.fixed)

    def _entry(self, site: Site, touches: Sequence[tuple[Access, Pattern]]) -> _Entry:
        statement, facts, numbers, mbarriers = site.statement, list[Expr](), list[Expr](), None
        if orders(statement):
            facts = self._facts(site)
            if not all(is_static(fact) and fact.vars <= {*self.fixed, *self.workers.threads} for fact in facts):
                raise Undecided("whether a barrier or a wait is reached could not be followed")
        if isinstance(statement, Intrinsic) and orders(statement):
            if region := next((region for operand, region in statement.operands if operand.name == "barrier"), None):
                mbarriers, numbers = region.buffer, [region.offset]
            numbers += statement.args[:1] if statement.signature.sync else ()
        numbers = [substitute(number, self.workers.renaming) for number in numbers]
        kept = tuple((access, shape.given(filter(self._kept, shape.facts))) for access, shape in touches)
        roots = [*facts, *numbers, *(part for _, shape in kept for part in (shape.index, *shape.facts))]
        keys = dict.fromkeys(key for root in roots for key in _parts_within(root, self.fixed))
        return _Entry(site, kept, tuple(facts), tuple(numbers), mbarriers, tuple(keys))

    def blocks(self) -> list[dict[Var, int]]:
        """One block for each way in which blocks behave."""
        axes = self.workers.blocks
        keys = list(dict.fromkeys(k for entry in self.entries.values() for k in entry.keys if k.vars & set(axes)))
        used = [axis for axis in axes if any(axis in key.vars for key in keys)]
        first = dict.fromkeys(axes, 0)
        if not keys:
            return [first]
        count, columns = prod(axis.extent for axis in used), []
        for key in keys:
            variables = [*used, *ordered(key.vars.difference(axes))]
            if prod(var.extent for var in variables) > _MOST_POINTS:
                self.complete = False
                return [first]
            columns.append(_table([key], variables, {}).reshape(count, -1))
        distinct = np.unique(np.hstack(columns), axis=0, return_index=True)[1]
        self.complete &= len(distinct) <= _MOST_VARIANTS
        places = (np.unravel_index(n, [axis.extent for axis in used]) for n in sorted(distinct)[:_MOST_VARIANTS])
        return [first | dict(zip(used, map(int, place))) for place in places]

    def events(self, block: dict[Var, int]) -> Iterator[Event]:
        """Raises Undecided."""
        tables: dict[Statement, tuple[list[Var], np.ndarray]] = {}
        for statement, entry in self.entries.items():
            variables = [loop.var for loop in entry.site.loops if any(loop.var in key.vars for key in entry.keys)]
            if prod(var.extent for var in variables) > _MOST_POINTS:
                raise Undecided("its loops are too long to follow")
            tables[statement] = variables, _table(entry.keys, variables, block)
        iterations, made = self._iterations(tables), dict[tuple[Statement, int], Event | None]()

        def visit(body: Body, values: dict[Var, int]) -> Iterator[Event]:
            for statement in body:
                if statement in tables:
                    variables, table = tables[statement]
                    kind = (statement, table.item(*[values[var] for var in variables]))
                    if kind not in made:
                        known = {var: as_index(value) for var, value in values.items()}
                        made[kind] = self.entries[statement].event(known)
                    if event := made[kind]:
                        yield event
                elif statement in self.stepped:
                    for value in iterations[statement]:
                        yield from visit(statement.body, {**values, statement.var: value})
                elif isinstance(statement, For):
                    yield from visit(statement.body, values)
                elif isinstance(statement, If):
                    yield from visit(statement.body + statement.otherwise, values)

        return visit(self.body, block)

    def _iterations(self, tables: dict[Statement, tuple[list[Var], np.ndarray]]) -> dict[Statement, Sequence[int]]:
        """Each loop's iterations, without whole periods from its middle.

        Loops of one length may wait for each other, as a producer's and a consumer's do, so they lose the same ones.
        """
        calls = [statement for statement in self.entries if isinstance(statement, Intrinsic)]
        waits = [call.args[0] for call in calls if call.signature.sync in (Sync.WAIT, Sync.WAIT_READS)]
        in_flight = max((int(wait.value) for wait in waits if isinstance(wait, Const)), default=0)
        by_extent: dict[int, Sequence[int]] = {}
        for extent in {loop.var.extent for loop in self.stepped}:
            rows = [
                np.moveaxis(table, axis, 0).reshape(extent, -1)
                for variables, table in tables.values()
                for axis, var in enumerate(variables)
                if var.extent == extent
            ]
            by_extent[extent] = _shortened(np.hstack([np.zeros((extent, 1), np.int64), *rows]), in_flight)
        return {loop: by_extent[loop.var.extent] for loop in self.stepped}


def _parts_within(root: Expr, variables: frozenset[Var]) -> Iterator[Expr]:
    """The largest parts that depend on nothing else."""
    if root.vars and root.vars <= variables:
        yield root
    elif not root.vars.isdisjoint(variables):
        for arg in root.args:
            yield from _parts_within(arg, variables)


def _table(keys: Collection[Expr], variables: Sequence[Var], block: dict[Var, int]) -> np.ndarray:
    """A number for each point of `variables`, which is equal where all the keys are."""
    shape = [var.extent for var in variables]
    values = {var: np.asarray(value) for var, value in block.items()}
    values |= dict(zip(variables, np.ix_(*map(np.arange, shape))))
    table = np.zeros(shape, np.int64)
    for key in keys if variables else ():
        column = np.asarray(tabulate(key, values), np.int64)
        table = table * (np.ptp(column) + 1) + (column - column.min())
        table = np.unique(table, return_inverse=True)[1].reshape(shape)
    return table


def _shortened(rows: np.ndarray, in_flight: int) -> Sequence[int]:
    """An element is touched again within one period, so two periods hold every pair of accesses that could race."""
    extent, start, cut = len(rows), 0, 0
    for period in range(1, min(_LONGEST_PERIOD, extent // 3) + 1):
        breaks = np.flatnonzero((rows[period:] != rows[:-period]).any(axis=1))
        edges = np.r_[-1, breaks, extent - period]
        longest = int(np.diff(edges).argmax())
        length = int(edges[longest + 1] - edges[longest]) - 1 + period
        if (more := (length - 2 * period - in_flight - 1) // period * period) > cut:
            start, cut = int(edges[longest]) + 1, more
    return [*range(start), *range(start + cut, extent)]
