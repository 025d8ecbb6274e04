"""Decides whether an index stays in a range, given the conditions that enclose it.

Ranges and linear reasoning settle most questions. What is left is split into independent groups of variables, and
each group is enumerated if it is small, or sampled for a counterexample if not.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import gcd, prod
from typing import Any, Literal

import numpy as np

from compiler.ir import arith
from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import FALSE, Const, Expr, Linear, Op, Var
from compiler.ir.index import linear, parts
from compiler.ir.rewrite import nodes, ordered, replace, sizes_in

MOST_ENUMERATED = 1 << 19
_SAMPLES = 1 << 13
_FUNCTIONS: dict[str, Any] = {
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "mul": np.multiply,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@dataclass(frozen=True)
class Verdict:
    status: Literal["proved", "refuted", "undecided"]
    example: Mapping[Var, int] = field(default_factory=dict)  # when refuted
    value: int = 0  # of the index, at the example


PROVED, UNDECIDED = Verdict("proved"), Verdict("undecided")


@lru_cache(maxsize=1 << 12)
def is_static(root: Expr) -> bool:
    """Whether an index or condition depends on axes alone, and not on data."""
    for node in nodes(root):
        computable = node.op in _FUNCTIONS if isinstance(node, Op) else isinstance(node, Linear | Const | Var)
        if not computable or not (node.dtype is INDEX or (node.dtype is BOOL and not isinstance(node, Var))):
            return False
    return True


def tabulate(root: Expr, values: Mapping[Var, np.ndarray]) -> np.ndarray:
    """A static index or condition at many points."""
    known: dict[Expr, Any] = dict(values.items())
    with np.errstate(all="ignore"):
        for node in nodes(root):
            match node:
                case Const(value):
                    known[node] = np.asarray(value)
                case Linear(terms, offset):
                    known[node] = sum((known[atom] * weight for atom, weight in terms), offset)
                case Op(op, args):
                    known[node] = _FUNCTIONS[op](*[known[arg] for arg in args])
    return np.asarray(known[root])


def opened(roots: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Var]]:
    """With a variable for each run-time size, which counts from the least of its range; and those variables."""
    free: dict[Expr, Var] = {
        leaf: Var(f"size{number}", leaf.hi - leaf.lo + 1, uid=1) for number, leaf in enumerate(sizes_in(*roots))
    }
    values: dict[Expr, Expr] = {leaf: var + leaf.lo for leaf, var in free.items()}
    return [replace(root, values) if values else root for root in roots], free


def within(index: Expr, low: int, high: int, facts: Iterable[Expr] = ()) -> Verdict:
    """Whether `low <= index <= high` wherever all of `facts` hold, at every run-time size."""
    if low <= index.lo and index.hi <= high:
        return PROVED
    known = tuple(dict.fromkeys(part for fact in facts for part in arith.conjuncts(fact)))
    above, below = _at_most(index, high, known), _at_most(-index, -low, known)
    if below.status == "refuted":
        return Verdict("refuted", below.example, -below.value)
    return below if above is PROVED else above


@lru_cache(maxsize=1 << 12)
def _at_most(index: Expr, limit: int, facts: tuple[Expr, ...]) -> Verdict:
    if index.hi <= limit or FALSE in facts:
        return PROVED
    bounds = _Bounds(facts)
    if bounds.by_atoms(index) <= limit or bounds.upper(index) <= limit:
        return PROVED
    if _Bounds(facts[::-1]).upper(index) <= limit:  # the innermost facts are usually the tightest
        return PROVED
    apart, restated = _digits_apart(index, facts)
    if apart is not index and _Bounds(restated).upper(apart) <= limit:
        return PROVED
    (free, *known), sizes = opened([index, *facts])
    verdict = _search(free, limit, known)
    # Sizes multiply the points to enumerate, and often the facts say enough without them.
    if verdict is UNDECIDED and sizes and _holds_at_any_size(index, limit, facts):
        return PROVED
    return verdict


def _holds_at_any_size(index: Expr, limit: int, facts: Sequence[Expr]) -> bool:
    """With a variable for each digit in a run-time radix, and only what follows from the facts at every size."""
    digits: dict[Expr, Expr] = {}
    for node in nodes(index, *facts):
        match node:
            case Op("floormod", (_, part)) | Op("min", (part, Const())) if (
                node.dtype is INDEX and node.lo == 0 and node.vars and sizes_in(part)
            ):
                digits[node] = Var(f"digit{len(digits)}", node.hi + 1, uid=1)
    index, *facts = (replace(root, digits) for root in (index, *facts))
    slacks = [slack for fact in facts if sizes_in(fact) for slack in _consequences(fact)[0]]
    moving = [linear(term for term in parts(slack)[0] if is_static(term[0])) for slack in slacks]
    known = [*filter(is_static, facts), *[own + (slack - own).hi >= 0 for own, slack in zip(moving, slacks)]]
    return _search(index, limit, known) is PROVED


def _digits_apart(index: Expr, facts: Sequence[Expr]) -> tuple[Expr, Sequence[Expr]]:
    """Where facts speak of `x % c` or `x // c` and the index has joined those up, `x % c` becomes a variable."""
    weights = dict(parts(index)[0])
    for node in nodes(*facts):
        match node:
            case Op("floormod", (Op("floordiv", (whole, Const(unit))), Const(radix))) if (
                node.dtype is INDEX and min(unit, radix) > 0 and (joined := whole % (unit * radix)) in weights
            ):
                digit = Var(f"digit{node.digest}", int(radix), uid=1)
                index += (digit * unit + whole % unit - joined) * weights[joined]
                return _digits_apart(index, [replace(fact, {node: digit}) for fact in facts])
            case Op("floormod", (whole, Const(radix))) if node.dtype is INDEX and radix > 0 and node not in weights:
                atom, weight = parts(whole)[0][0]
                if scale := int(weights.get(atom, 0) / weight):
                    digit = Var(f"digit{node.digest}", int(radix), uid=1)
                    index += (whole // radix * radix + digit - whole) * scale
                    return _digits_apart(index, [replace(fact, {node: digit}) for fact in facts])
            case Op("floordiv", (Var() as whole, Const(radix))) if radix > 0 and whole in weights:
                digit = Var(f"digit{node.digest}", int(radix), uid=1)
                return _digits_apart(index + (node * radix + digit - whole) * weights[whole], facts)
    return index, facts


@lru_cache(maxsize=1 << 12)
def _consequences(fact: Expr) -> tuple[list[Expr], list[tuple[Expr, int]]]:
    """The indices that a fact keeps from being negative, and the upper bounds of their signed atoms."""
    slacks = []
    match fact:
        case Op("lt" | "le" | "eq" as op, (a, b)) if a.dtype is INDEX:
            slacks = [b - a, a - b] if op == "eq" else [b - a - (op == "lt")]
    return slacks, [
        (atom if weight < 0 else -atom, (slack - atom * weight).hi // abs(weight))
        for slack in slacks
        for atom, weight in parts(slack)[0]
    ]


class _Bounds:
    """Upper bounds under facts, each of which is kept as an index that is not negative."""

    def __init__(self, facts: Sequence[Expr]) -> None:
        self.facts = facts
        self.slacks: list[Expr] = []
        self.tightened: dict[Expr, int] = {}  # the upper bound of an atom, or of its negation
        for slacks, bounds in map(_consequences, facts):
            self.slacks += slacks
            for signed, bound in bounds:
                self.tightened[signed] = min(bound, self.tightened.get(signed, bound))
        self.known: dict[Expr, int] = {}

    def upper(self, index: Expr) -> int:
        best, improved = self.by_atoms(index), True
        while improved:  # adding a multiple of a slack can only raise the index, and may cancel its worst terms
            improved = False
            for slack in self.slacks:
                weights = dict(parts(index)[0])
                scales = {-weights.get(atom, 0) // weight for atom, weight in parts(slack)[0]}
                for other in [linear([(index, 1), (slack, scale)]) for scale in sorted(scales) if scale > 0]:
                    if (bound := self.by_atoms(other)) < best:
                        index, best, improved = other, bound, True
        return best

    def by_atoms(self, index: Expr) -> int:
        terms, offset = parts(index)
        return offset + sum(abs(weight) * self._atom(atom, 1 if weight > 0 else -1) for atom, weight in terms)

    def _atom(self, atom: Expr, sign: int) -> int:
        """The upper bound of `sign * atom`."""
        signed = atom if sign > 0 else -atom
        if signed not in self.known:
            bound = self.known[signed] = min(signed.hi, self.tightened.get(signed, signed.hi))
            match atom:
                case Op("floordiv", (inner, Const(divisor))):
                    bound = min(bound, sign * (sign * self.upper(inner * sign) // divisor))
                    for finer, most in self.tightened.items() if sign > 0 and sizes_in(*self.facts) else ():
                        unit = finer.args[1].lo if isinstance(finer, Op) and finer.op == "floordiv" else 0
                        if 0 < unit < divisor and divisor % unit == 0 and finer // (divisor // unit) is atom:
                            bound = min(bound, most // (divisor // unit))
                case Op("min" | "max" as op, args):
                    pick = min if (op == "min") == (sign > 0) else max
                    bound = min(bound, pick(self.upper(arg * sign) for arg in args))
                case Op("mul", args):
                    left, right = ((-self.upper(-arg), self.upper(arg)) for arg in args)
                    bound = min(bound, max(sign * x * y for x in left for y in right))
                case Op("select", (condition, a, b)):
                    arms = [(a, arith.conjuncts(condition)), (b, arith.conjuncts(~condition))]
                    bound = min(bound, max(_Bounds(known).upper(arm * sign) for arm, known in arms))
            self.known[signed] = bound
        return self.known[signed]


def _search(index: Expr, limit: int, facts: Sequence[Expr]) -> Verdict:
    terms, offset = parts(index)
    static_facts = [fact for fact in facts if is_static(fact)]
    static_terms = [term for term in terms if is_static(term[0])]
    certain = len(static_facts) == len(facts) and len(static_terms) == len(terms)
    bounds = _Bounds(facts)
    upper = reached = bounds.upper(linear([term for term in terms if term not in static_terms], offset))
    example: dict[Var, int] = {}
    for group in _groups([atom for atom, _ in static_terms] + static_facts):
        part = linear([term for term in static_terms if term[0].vars <= group])
        allowed = arith.all_of(*[fact for fact in static_facts if fact.vars <= group])
        values, complete = _points({var: _step(var, part, allowed) for var in ordered(group)})
        totals, valid, *columns = np.broadcast_arrays(
            tabulate(part, values), tabulate(allowed, values), *values.values()
        )
        if not valid.any():
            if complete:
                return PROVED
            upper, certain = upper + bounds.upper(part), False
            continue
        best = np.unravel_index(np.where(valid, totals, np.iinfo(np.int64).min).argmax(), totals.shape)
        example.update({var: int(column[best]) for var, column in zip(values, columns)})
        reached += int(totals[best])
        upper += int(totals[best]) if complete else bounds.upper(part)
    if upper <= limit:
        return PROVED
    return Verdict("refuted", example, reached) if certain and reached > limit else UNDECIDED


def _groups(roots: Sequence[Expr]) -> list[frozenset[Var]]:
    """The variables, split so that no expression has some from two groups."""
    groups: list[frozenset[Var]] = []
    for root in roots:
        joined = root.vars.union(*[group for group in groups if group & root.vars])
        groups = [group for group in groups if not group & root.vars] + ([joined] if joined else [])
    return groups


def _step(var: Var, *roots: Expr) -> int:
    """Where only its quotients are used, the values between their multiples show nothing new."""
    users = [node for node in nodes(*roots) if var in node.args]
    quotients = [node for node in users if isinstance(node, Op) and node.op == "floordiv" and not node.args[1].vars]
    return 1 if var in roots or len(quotients) < len(users) else gcd(*[node.args[1].lo for node in quotients]) or 1


def _points(steps: Mapping[Var, int]) -> tuple[dict[Var, np.ndarray], bool]:
    """Every point if there are few, else samples that favour the ends; and whether that was every point."""
    variables, counts = list(steps), [var.hi // step + 1 for var, step in steps.items()]
    if prod(counts) <= MOST_ENUMERATED:
        return {var: at * steps[var] for var, at in zip(variables, np.indices(counts, sparse=True))}, True
    extents = [var.hi + 1 for var in variables]
    rng = np.random.default_rng(0)
    draws: list[Any] = [(rng.integers(0, n, _SAMPLES), 0, n - 1, rng.integers(-8, 8, _SAMPLES) % n) for n in extents]
    return {var: np.choose(rng.integers(0, 4, _SAMPLES), options) for var, options in zip(variables, draws)}, False
