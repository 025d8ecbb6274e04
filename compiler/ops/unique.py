"""The distinct elements of a vector."""

from compiler.ir import arith, sizes
from compiler.ir.dtype import INT32, INT64
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor, compute
from compiler.ops.compaction import is_live, marked, within
from compiler.ops.elementwise import cast, elementwise, full
from compiler.ops.scan import cumulative
from compiler.ops.sorting import order_key, top_k


def unique(x: Tensor, rising: bool = True, name: str = "unique") -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The values; and in int64 where each first occurs, which of them each element is, and how often each occurs.

    They are in `rising` order, or else in that of their first occurrences. NaNs count as one value, the greatest.
    """
    (extent,) = x.shape
    if not sizes.most(extent):
        nothing = full((0,), 0, INT64, name)
        return x, nothing, nothing, nothing
    order = _order(x, name)

    def starts_run(place: Expr) -> Expr:
        earlier, own = (order_key(x[within(order[at], extent)]) for at in (arith.maximum(place - 1, 0), place))
        return arith.select(is_live((place,), x.shape), (place < 1) | (earlier < own), False)

    is_start = compute((sizes.most(extent),), starts_run, f"{name}_starts")
    starts = marked(is_start, name)
    (count,) = starts.shape

    def length(run: Expr) -> Expr:
        following = starts[arith.minimum(run + 1, sizes.most(count) - 1)]
        return arith.select(is_live((run + 1,), (count,)), following, arith.cast(extent, INT32)) - starts[run]

    firsts, lengths = _pick(order, starts, f"{name}_first"), compute((count,), length, f"{name}_length")
    runs = elementwise(lambda begun: begun - 1, cumulative("sum", cast(is_start, INT32), 0, name=name), name=name)
    which = _pick(runs, _order(order, name), f"{name}_which")  # the order of a permutation is its inverse
    if not rising:
        early = _order(firsts, name)
        firsts, lengths, which = (
            _pick(firsts, early, name),
            _pick(lengths, early, name),
            _pick(_order(early, name), which, name),
        )
    return _pick(x, firsts, name), cast(firsts, INT64, name), cast(which, INT64, name), cast(lengths, INT64, name)


def _order(x: Tensor, name: str) -> Tensor:
    return cast(top_k(x, x.shape[0], 0, False, name)[1], INT32, name)


def _pick(x: Tensor, positions: Tensor, name: str) -> Tensor:
    return compute(positions.shape, lambda i: x[within(positions[i], x.shape[0])], name)
