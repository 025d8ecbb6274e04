"""Proves that an element has one writer, by reading the writer's position back from the digits of its index."""

from collections.abc import Iterator, Sequence
from math import gcd, prod

import numpy as np

from compiler.ir import arith
from compiler.ir.expr import Const, Expr, Linear, Op, Var
from compiler.ir.index import floordiv, floormod, linear, parts
from compiler.ir.prove import PROVED, is_static, tabulate, within
from compiler.ir.rewrite import nodes, replace, transform

_MOST_POINTS = 1 << 20  # of one digit that is enumerated
_MOST_STEP = 64  # by which a quotient is taken first


def determines(index: Expr, axes: Sequence[Var], facts: Sequence[Expr]) -> bool:
    """Whether equal values of `index` imply equal values of `axes`, wherever `facts` hold."""
    return _determines(index, axes, facts, thorough=False) or _determines(
        *_unwrapped(index, axes, facts), thorough=True
    )


def _determines(index: Expr, axes: Sequence[Var], facts: Sequence[Expr], thorough: bool) -> bool:
    known: set[Expr] = {axis for axis in axes if thorough and _pinned(axis, facts)}
    pending = [index, *[fact.args[0] for fact in facts if isinstance(fact, Op) and fact.op == "eq"]]
    sums: list[list[Expr]] = []  # the atoms of each digit
    while pending:
        for digit in _digits(pending.pop(), facts):
            atoms = [atom for atom, _ in parts(digit)[0]]
            sums.append(atoms)
            known.update(atoms if len(atoms) == 1 else ())
            if thorough and (len(atoms) > 1 or not _is_leaf(atoms[0])):
                known.update(_enumerated(digit, facts))
        for atoms in sums:  # A sum fixes the one term that does not follow from what is known.
            unknown = [atom for atom in atoms if atom not in known and not (is_static(atom) and atom.vars <= known)]
            known.update(unknown if len(unknown) == 1 else ())
        pending += [whole for whole in dict.fromkeys(_rejoined(known)) if whole not in known]
        known.update(pending)
    return known.issuperset(axes)


def _unwrapped(index: Expr, axes: Sequence[Var], facts: Sequence[Expr]) -> tuple[Expr, Sequence[Var], list[Expr]]:
    """Without each modulus that the facts keep from wrapping."""

    def plain(node: Expr) -> Expr:
        match node:
            case Op("floormod", (whole, Const(radix))) if (
                whole.hi < 2 * radix and within(whole, 0, int(radix) - 1, facts) is PROVED
            ):
                return whole
        return node

    return transform(index, plain), axes, [transform(fact, plain) for fact in facts]


def _pinned(axis: Var, facts: Sequence[Expr]) -> bool:
    own = [fact for fact in facts if fact.vars == {axis}]
    return bool(own) and int(np.sum(tabulate(arith.all_of(*own), {axis: np.arange(axis.extent)}))) <= 1


def _digits(index: Expr, facts: Sequence[Expr]) -> list[Expr]:
    """The sums that the value of `index` fixes: split it wherever the light terms stay below the heavy ones' step."""
    terms, _ = parts(index)
    for cut in range(1, len(terms)):
        for step in dict.fromkeys([abs(terms[cut - 1][1]), abs(terms[0][1])]):
            heavy = [term for term in terms if term[1] % step == 0]
            light = linear([term for term in terms if term[1] % step])
            if len(heavy) < len(terms) and within(light, light.lo, light.lo + step - 1, facts) is PROVED:
                high = linear([(atom, weight // step) for atom, weight in heavy])
                return _digits(high, facts) + _digits(light, facts)
    return [index] if terms else []


def _is_leaf(node: Expr) -> bool:
    return isinstance(node, Var) or (isinstance(node, Op) and node.op in ("floordiv", "floormod"))


def _leaves(node: Expr) -> Iterator[Expr]:
    if _is_leaf(node):
        yield node
    else:
        for arg in node.args:
            yield from _leaves(arg)


def _enumerated(digit: Expr, facts: Sequence[Expr]) -> list[Expr]:
    """The leaves that a digit's value fixes even if they all vary freely, as with a last tile that is moved back."""
    bent = {atom for atom, _ in parts(digit)[0] if not _is_leaf(atom)}
    leaves = dict.fromkeys(
        x for root in (digit, *facts) if root is digit or bent & set(nodes(root)) for x in _leaves(root)
    )
    if prod(leaf.hi - leaf.lo + 1 for leaf in leaves) > _MOST_POINTS:
        return []
    free = {leaf: Var(f"leaf{n}", leaf.hi - leaf.lo + 1) for n, leaf in enumerate(leaves)}
    renamed = {leaf: var + leaf.lo for leaf, var in free.items()}
    own = [replace(fact, renamed) for fact in facts if leaves.keys() >= set(_leaves(fact))]
    values = dict(zip(free.values(), np.ix_(*[np.arange(var.extent) for var in free.values()])))
    valid, digits, *columns = np.broadcast_arrays(
        tabulate(arith.all_of(*own), values), tabulate(replace(digit, renamed), values), *values.values()
    )
    _, first, same = np.unique(digits[valid], return_index=True, return_inverse=True)
    return [leaf for leaf, column in zip(free, columns) if ((kept := column[valid])[first][same] == kept).all()]


def _rejoined(known: set[Expr]) -> list[Expr]:
    """Each `x` of which both `x // c` and `x % c` are known, and each known quotient as a quotient of a quotient."""
    wholes = []
    for value in known:
        match value:
            case Op("floormod", (whole, Const(radix))) if radix > 0:
                pieces = [floordiv(whole, radix), floormod(whole, radix)]
                if all(piece in known or all(atom in known for atom, _ in parts(piece)[0]) for piece in pieces):
                    wholes.append(whole)
            case Op("floordiv", (Linear(terms) as whole, Const(radix))) if radix > 0:
                common = gcd(int(radix), terms[0][1])
                steps = (step for step in range(2, min(common, _MOST_STEP) + 1) if common % step == 0)
                wholes += [floordiv(floordiv(whole, step), int(radix) // step) for step in steps]
    return wholes
