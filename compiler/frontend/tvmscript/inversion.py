"""Finds which runs of a statement store to a given element, by exact changes of its loop variables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from compiler.ir import arith, index, tensor
from compiler.ir.dtype import INDEX
from compiler.ir.expr import FALSE, ZERO, Const, Expr, Linear, Op, Var
from compiler.ir.prove import MOST_ENUMERATED, PROVED, is_static, opened, tabulate, within
from compiler.ir.rewrite import nodes, sizes_in, substitute, transform

_MOST_CHANGES = 60
Terms = list[tuple[Var, int]]


def holds(condition: Expr, facts: Sequence[Expr]) -> bool:
    """Whether it is proved."""
    known = [part for fact in facts for part in arith.conjuncts(fact)]
    return FALSE in known or all(part in known or _holds(part, known) for part in arith.conjuncts(condition))


def _holds(condition: Expr, facts: Sequence[Expr]) -> bool:
    match condition:
        case Op("lt" | "le" | "eq" as op, (a, b)) if a.dtype is INDEX:
            gap = b - a - (op == "lt")
            gaps = [gap] if op == "eq" else [*_undivided(gap), gap]
            return any(within(one, 0, 0 if op == "eq" else max(one.hi, 0), facts) is PROVED for one in gaps)
    return is_static(opened([condition])[0][0]) and within(arith.select(condition, 0, 1), 0, 0, facts) is PROVED


def _undivided(gap: Expr) -> list[Expr]:
    """An index that is negative wherever `gap` is, if that counts the tiles of a run-time size."""
    terms, offset = index.parts(gap)
    match sorted(terms, key=lambda term: term[1]):
        case [(Op("floordiv", (a, Const(tile))), -1), (Op("floordiv", (b, Const(same))), 1)] if tile == same > 0:
            return [b - a + offset * int(tile)] if sizes_in(gap) else []
    return []


def never(condition: Expr, facts: Sequence[Expr]) -> bool:
    parts = arith.conjuncts(condition)
    return any(holds(~part, [*facts, *parts[:n]]) for n, part in enumerate(parts))


def flattened(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset. Digits of one offset that were simplified apart cancel once no modulus is left."""

    def expanded(node: Expr) -> Expr:
        match node:
            case Op("floormod", (whole, Const(period))) if node.dtype is INDEX:
                return whole - expanded(whole // period) * period
            case Op("floordiv", (Linear(((Op("floordiv", (inner, Const(first))), 1),), offset), Const(second))):
                return (inner + offset * first) // (first * second) if min(first, second) > 0 else node
        return node

    flat = index.flatten(indices, shape)
    return min(flat, transform(flat, expanded), key=lambda one: sum(isinstance(node, Op) for node in nodes(one)))


@dataclass(frozen=True)
class Runs:
    """The points of `free` at which `conditions` hold. `values` and `times` are rewritten along with the indices."""

    free: tuple[Var, ...]  # outermost first
    conditions: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]
    times: tuple[Expr, ...]
    in_order: bool = False  # the points must keep their order

    def changed(self, old: Mapping[Var, Expr], new: Sequence[Var] = (), conditions: Iterable[Expr] = ()) -> "Runs":
        def rewrite(values: Iterable[Expr]) -> tuple[Expr, ...]:
            results = [substitute(value, old) for value in values]
            return tuple(_refitted(value, new[0]) if len(new) == 1 < len(old) else value for value in results)

        first = min(map(self.free.index, old), default=0)
        free = (*self.free[:first], *new, *[var for var in self.free[first:] if var not in old])
        parts = arith.conjuncts(arith.all_of(*rewrite([*conditions, *self.conditions])))
        return Runs(free, tuple(parts), rewrite(self.indices), rewrite(self.values), rewrite(self.times), self.in_order)

    def split(self, value: Expr) -> tuple[Terms, Expr] | None:
        """Its terms in the free variables, and the rest. None unless it is linear in them."""
        own = [(atom, weight) for atom, weight in index.parts(value)[0] if not atom.vars.isdisjoint(self.free)]
        terms = [(atom, weight) for atom, weight in own if isinstance(atom, Var)]
        return (terms, value - index.linear(terms)) if len(terms) == len(own) else None

    def solved(self, terms: Terms, total: Expr, new: Sequence[Var] = ()) -> "Runs | None":
        """Those at which the terms add up to `total`. None if several points may."""
        order = sorted(terms, key=lambda term: -abs(term[1]))
        if new and self.in_order:
            places = [self.free.index(var) for var, weight in order if weight > 0]
            if not places or places != list(range(places[0], places[0] + len(order))):
                return None
        rest = total - index.linear(terms).lo
        values, conditions = {}, [rest >= 0]
        for n, (var, weight) in enumerate(order):
            if abs(weight) <= sum(abs(lighter) * other.hi for other, lighter in order[n + 1 :]):
                return None
            digit, rest = rest // abs(weight), rest % abs(weight)
            values[var] = digit if weight > 0 else var.hi - digit
            conditions.append(digit < var.extent)
        return self.changed(values, new, [*conditions, arith.equal(rest, 0)])

    def divisions(self, roots: Sequence[Expr]) -> list[Op]:
        """Those of free variables, innermost first. TVM reduces the weights inside a modulus, so that comes later."""
        found = [n for n in nodes(*roots) if isinstance(n, Op) and n.op in ("floordiv", "floormod")]
        own = [n for n in found if isinstance(n.args[1], Const) and not n.vars.isdisjoint(self.free)]
        return sorted((n for n in own if n.dtype is INDEX), key=lambda n: (n.depth, n.op == "floormod"))


def straightened(runs: Runs) -> Runs:
    """The same runs, over variables in which the indices are linear and which need few conditions."""
    for _ in range(_MOST_CHANGES):
        if (simpler := _without_a_condition(runs) or _without_a_division(runs)) is None:
            break
        runs = simpler
    return runs


def _without_a_condition(runs: Runs) -> Runs | None:
    """The loops of a split that does not divide become one again, and `k == 0` fixes k."""
    for condition in runs.conditions:
        if not (isinstance(condition, Op) and condition.op in ("lt", "le", "eq") and condition.args[0].dtype is INDEX):
            continue
        gap = condition.args[0] - condition.args[1]
        if not gap.vars or not gap.vars.issubset(runs.free) or (parts := runs.split(gap)) is None:
            continue
        if sizes_in(gap) and (len(parts[0]) == 1 or condition.op != "lt"):
            continue
        if condition.op == "eq":
            simpler = runs.solved(parts[0], -parts[1])
        elif condition.op == "lt" or len(parts[0]) == 1:
            terms = parts[0] if condition.op == "lt" else [(parts[0][0][0], -parts[0][0][1])]
            total = index.linear(terms)
            low, end = (total.lo, -parts[1].lo) if condition.op == "lt" else (parts[1].lo, total.hi + 1)
            whole = tensor.axis(terms[0][0].name, end - low)
            simpler = runs.solved(terms, whole + low, [whole]) if _is_dense(terms) else None
            if simpler and len(simpler.divisions(simpler.indices)) > len(runs.divisions(runs.indices)):
                continue
        else:
            continue
        if simpler and condition not in simpler.conditions:
            return simpler
    return None


def _is_dense(terms: Terms) -> bool:
    total = index.linear(terms)
    return total.hi - total.lo + 1 == index.volume(var for var, _ in terms)


def _without_a_division(runs: Runs) -> Runs | None:
    needed = runs.divisions(runs.indices)
    for division in needed or runs.divisions([one for one in runs.conditions if is_static(one)]):
        inner, divisor = division.args[0], division.args[1].lo
        if (parts := runs.split(inner)) is None or divisor < 2:
            continue
        if isinstance(inner, Var):
            if needed or inner.extent % divisor == 0:
                high, low = tensor.axis(inner.name, -(-inner.extent // divisor)), tensor.axis(inner.name, divisor)
                whole = high * divisor + low
                return runs.changed({inner: whole}, [high, low], [whole < inner.extent])
        elif needed or (parts[1] is ZERO and _is_dense(parts[0])):
            first = inner.lo // divisor * divisor
            whole = tensor.axis(parts[0][0][0].name, inner.hi - first + 1)
            if is_static(inner) and (simpler := runs.solved(parts[0], whole + first - parts[1], [whole])):
                return simpler
    return None


def _refitted(root: Expr, var: Var) -> Expr:
    """Each function of `var` alone as a weighted sum of its digits, if a table of its values shows that it is one."""

    def refit(node: Expr) -> Expr:
        if node.dtype is not INDEX or node.depth < 3 or node.vars != {var} or not is_static(node):
            return node
        points = {var: np.arange(var.extent)}
        table, fitted, radix = np.broadcast_to(tabulate(node, points), var.extent), arith.lift(0), 1
        while radix < var.extent:
            steps = np.diff(table[::radix])
            count = int(np.argmax(np.append(steps != steps[0], True))) + 1
            fitted, radix = fitted + var // radix % count * int(steps[0]), radix * count
        fitted += int(table[0])
        return fitted if (tabulate(fitted, points) == table).all() else node

    return transform(root, refit) if var.extent <= MOST_ENUMERATED and var in root.vars else root


def storing_to(runs: Runs, element: Sequence[Expr]) -> Runs | None:
    """Those that store to `element`, over the variables that this leaves free. None if the indices do not tell."""
    for dim, wanted in enumerate(element):
        if (parts := runs.split(runs.indices[dim])) is None:
            return None
        terms, rest = parts
        if not terms:
            found = runs.changed({}, (), [arith.equal(rest, wanted)])
        elif (found := runs.solved(terms, wanted - rest)) is None:  # type: ignore[assignment]
            return None
        runs = found
    return replace(runs, indices=()) if FALSE in runs.conditions else straightened(replace(runs, indices=()))


def without_overlap(runs: Runs) -> Runs:
    """Tiles may overlap if all that store to an element store the same: then one loop over their union will do."""
    for position in runs.indices:
        terms = sorted((runs.split(position) or ([], ZERO))[0], key=lambda term: term[1])
        for (inner, small), (outer, large) in pairwise(terms):
            step = large // small
            if small > 0 and large % small == 0 and step < inner.extent:
                union = tensor.axis(outer.name, outer.hi * step + inner.extent)
                merged = runs.changed({inner: union - outer * step}, [union])
                if all(outer not in one.vars for one in (*merged.conditions, *merged.indices, *merged.values)):
                    unknown = {outer: tensor.axis(outer.name, outer.extent)}  # when it happens stays open
                    return without_overlap(merged.changed(unknown))
    return runs
