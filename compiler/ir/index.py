"""Index algebra: every index is kept as a constant plus a weighted sum of atoms, each with a range.

An atom is a variable or an operation that is not linear: floor division, modulus, min, max, or something opaque.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod

from compiler.ir.dtype import BOOL, INDEX
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Linear, Op, Symbolic, Var


def as_index(value: Expr | int) -> Expr:
    if isinstance(value, Symbolic):
        return value.expr
    return value if isinstance(value, Expr) else Const(int(value), INDEX)


def parts(index: Expr) -> tuple[tuple[tuple[Expr, int], ...], int]:
    """The (atom, weight) terms and the constant of an index."""
    if isinstance(index, Linear):
        return index.terms, index.offset
    return ((), index.lo) if index.lo == index.hi else (((index, 1),), 0)


def linear(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The canonical form of `offset + sum(index * weight)`."""
    weights: dict[Expr, int] = {}
    for index, scale in terms:
        inner, constant = parts(index)
        offset += constant * scale
        for atom, weight in inner:
            weights[atom] = weights.get(atom, 0) + weight * scale
    if len(weights) > 1 and (joined := _join_digits(weights)) is not None:
        return linear(joined, offset)
    kept = [term for term in weights.items() if term[1]]
    if not kept:
        return Const(offset, INDEX)
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    kept.sort(key=lambda term: (-abs(term[1]), term[0].digest))
    return Linear(tuple(kept), offset)


def _join_digits(weights: dict[Expr, int]) -> list[tuple[Expr, int]] | None:
    """Undo one split: `x // c * c + x % c` is `x`, and `x // c % d * c + x % c` is `x % (c * d)`."""
    for low, weight in weights.items():
        if not (weight and isinstance(low, Op) and low.op == "floormod" and isinstance(low.args[1], Const)):
            continue
        whole, radix = low.args[0], low.args[1].lo
        for high, high_weight in weights.items():
            if radix <= 0 or high_weight != weight * radix or not isinstance(high, Op):
                continue
            if high.op not in ("floordiv", "floormod") or not isinstance(high.args[1], Const):
                continue
            quotient, period = floordiv(whole, radix), high.args[1].lo
            if high is quotient:
                joined = whole
            elif high.op == "floormod" and period > 0 and high.args[0] is quotient:
                joined = floormod(whole, radix * period)
                if low in joined.args:
                    continue
            else:
                continue
            return [(joined, weight), *[term for term in weights.items() if term[0] not in (low, high)]]
    return None


def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Write `index` as `divisor * quotient + rest`, with as much in the quotient as divides exactly."""
    terms, offset = parts(index)
    quotient = linear([(atom, weight // divisor) for atom, weight in terms if weight % divisor == 0], offset // divisor)
    rest = linear([term for term in terms if term[1] % divisor], offset % divisor)
    if (whole := rest.lo // divisor) and whole == rest.hi // divisor:
        return linear([(quotient, 1)], whole), linear([(rest, 1)], -whole * divisor)
    return quotient, rest


def _low_digit(index: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """Write `index` as `radix * high + low` with `0 <= low < radix`, for a radix that divides `divisor`."""
    radix = divisor
    for _, weight in parts(index)[0]:
        if (radix := gcd(radix, weight)) == 1:
            break
        high, low = _divide(index, radix)
        if low.lo >= 0 and low.hi < radix:
            return radix, high, low
    return None


def floordiv(index: Expr, divisor: int) -> Expr:
    """`index // divisor` for a positive divisor."""
    quotient, rest = _divide(index, divisor)
    if rest.lo >= 0 and rest.hi < divisor:
        return quotient
    return linear([(quotient, 1), (_floordiv_rest(rest, divisor), 1)])


def _floordiv_rest(rest: Expr, divisor: int) -> Expr:
    if digit := _low_digit(rest, divisor):
        return floordiv(digit[1], divisor // digit[0])
    match rest:
        case Op("floordiv", (inner, Const(first))) if first > 0:
            return floordiv(inner, first * divisor)
        case Op("floormod", (inner, Const(period))) if period > 0 and period % divisor == 0:
            return floormod(floordiv(inner, divisor), period // divisor)
    return Op("floordiv", (rest, Const(divisor, INDEX)), INDEX, (rest.lo // divisor, rest.hi // divisor))


def floormod(index: Expr, divisor: int) -> Expr:
    """`index % divisor` for a positive divisor."""
    _, rest = _divide(index, divisor)
    if rest.lo >= 0 and rest.hi < divisor:
        return rest
    if digit := _low_digit(rest, divisor):
        radix, high, low = digit
        return linear([(floormod(high, divisor // radix), radix), (low, 1)])
    match rest:
        case Op("floormod", (inner, Const(period))) if period > 0 and period % divisor == 0:
            return floormod(inner, divisor)
    return Op("floormod", (rest, Const(divisor, INDEX)), INDEX, (0, divisor - 1))


def extreme(op: str, a: Expr, b: Expr) -> Expr:
    """The "min" or "max" of two indices."""
    gap = linear([(a, 1), (b, -1)])
    if gap.hi <= 0 or gap.lo >= 0:
        return a if (gap.hi <= 0) == (op == "min") else b
    pick = min if op == "min" else max
    return Op(op, (b, a) if isinstance(a, Const) else (a, b), INDEX, (pick(a.lo, b.lo), pick(a.hi, b.hi)))


def negative(index: Expr) -> Expr:
    """The condition `index < 0`, as `terms < constant` or `constant <= terms` with the heaviest weight positive."""
    if index.hi < 0 or index.lo >= 0:
        return TRUE if index.hi < 0 else FALSE
    terms, offset = parts(index)
    sign = 1 if terms[0][1] > 0 else -1
    total, limit = linear([(atom, sign * weight) for atom, weight in terms]), -offset if sign > 0 else offset + 1
    # Light terms that cannot carry the sum across the limit are dropped, so that a mask is uniform over a vector.
    if (digit := _low_digit(total, abs(limit) or abs(terms[0][1]))) is not None:
        total, limit = digit[1], limit // digit[0]
    elif (common := gcd(*[weight for _, weight in terms])) > 1:
        total, limit = floordiv(total, common), -(-limit // common)
    bound = Const(limit, INDEX)
    return Op("lt", (total, bound), BOOL) if sign > 0 else Op("le", (bound, total), BOOL)


def is_zero(index: Expr) -> Expr:
    """The condition `index == 0`."""
    terms, offset = parts(index)
    if not terms or index.lo > 0 or index.hi < 0 or offset % gcd(*[weight for _, weight in terms]):
        return FALSE if terms or offset else TRUE
    sign = 1 if terms[0][1] > 0 else -1
    return Op("eq", (linear([(atom, sign * weight) for atom, weight in terms]), Const(-sign * offset, INDEX)), BOOL)


def stride(index: Expr, axis: Var) -> int | None:
    """How far `index` moves for one step of `axis`; None if that is not constant."""
    step = 0
    if axis in index.vars:
        for atom, weight in parts(index)[0]:
            if atom is axis:
                step = weight
            elif axis in atom.vars:
                return None
    return step


def alignment(index: Expr, most: int = 1 << 30) -> int:
    """The largest power of two, up to `most`, that `index` is always a multiple of."""
    terms, offset = parts(index)
    return gcd(most, offset, *[weight for _, weight in terms])


def flatten(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset of an element."""
    steps = [prod(shape[dim + 1 :]) for dim in range(len(indices))]
    return linear((i * step, 1) if isinstance(step, Symbolic) else (i, step) for i, step in zip(indices, steps))


def unflatten(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The inverse of `flatten`. The first index does not wrap: past the end, it is out of range."""
    if 0 in shape:
        return (ZERO,) * len(shape)
    digits = [flat // prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return tuple(digit % shape[dim] if dim else digit for dim, digit in enumerate(digits))


def bind(axes: Sequence[Var], flat: Expr | int) -> Mapping[Var, Expr]:
    """The value of each axis at position `flat` of their row-major product, for `rewrite.substitute`."""
    return dict(zip(axes, unflatten(as_index(flat), [axis.extent for axis in axes])))


def volume(axes: Iterable[Var]) -> int:
    return prod(axis.extent for axis in axes)
