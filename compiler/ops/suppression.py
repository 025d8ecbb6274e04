"""Non-maximum suppression, with ONNX Runtime's arithmetic and order."""

from collections.abc import Sequence

from compiler.ir import arith, sizes, tensor
from compiler.ir.choice import Rivalry, choose
from compiler.ir.dtype import FLOAT32, INT32, INT64
from compiler.ir.expr import TRUE, Expr
from compiler.ir.index import unflatten
from compiler.ir.tensor import Tensor, compute
from compiler.ops.compaction import end_to_end, is_live, one_of, within
from compiler.ops.elementwise import full
from compiler.ops.sorting import order_key

_MEASURES = 5  # of a box: its low corner, its high corner and its area


def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: int | Expr,
    overlap: Expr,
    least_score: Expr | None = None,
    centred: bool = False,
    name: str = "suppress",
) -> Tensor:
    """Rows of int64 (batch, class, box), by batch, by class and then by falling score, the earlier of equals first.

    `boxes` is [batches, boxes, 4] and `scores` [batches, classes, boxes]. A class keeps up to `most` boxes that score
    above `least_score`, and whose intersection over union with those kept before them does not exceed `overlap`.
    """
    if len(boxes.shape) != 3 or len(scores.shape) != 3 or boxes.shape[2] != 4:
        raise ValueError("the boxes must have the shape [batches, boxes, 4], and the scores [batches, classes, boxes]")
    batches, classes, count = scores.shape
    if not sizes.agree(boxes.shape[0], batches):
        raise ValueError("the boxes and the scores differ in their number of batches")
    count = _common(boxes.shape[1], count)
    room = count if isinstance(most, Expr) else sizes.minimum(sizes.maximum(most, 0), count)
    rows, item = (sizes.most(batches), sizes.most(classes)), tensor.axis("box", sizes.most(count))
    if 0 in (*rows, sizes.most(room)):
        return full((0, 3), 0, INT64, name)
    wanted = arith.clamp(arith.cast(most, INT64), 0, item.extent) if isinstance(most, Expr) else sizes.expression(room)
    measures = _measures(boxes, centred, f"{name}_boxes")

    def position(batch: Expr, kind: Expr, rank: Expr) -> Expr:
        score = arith.cast(scores[batch, kind, item], FLOAT32)
        present = TRUE if least_score is None else score > arith.cast(least_score, FLOAT32)
        features = [*[measures[batch, n, item] for n in range(_MEASURES)], arith.cast(overlap, FLOAT32)]
        length = arith.select(is_live((batch, kind), (batches, classes)), sizes.expression(count), 0)
        return choose(item, order_key(score), rank, wanted, length, present, Rivalry(features, _overlaps))

    kept, rank = compute((*rows, room), position, f"{name}_order"), tensor.axis("rank", room)

    def kept_count(row: Expr) -> Expr:
        return tensor.reduce("sum", arith.cast(kept[(*unflatten(row, rows), rank)] >= 0, INT32), [rank])

    counts = compute((rows[0] * rows[1],), kept_count, f"{name}_counts")
    groups = end_to_end(counts, counts.size * sizes.most(room), name)

    def element(place: Expr, column: Expr) -> Expr:
        row, number = groups.member(place)
        at = unflatten(row, rows)
        return one_of(column, [arith.cast(value, INT64) for value in (*at, kept[(*at, within(number, room))])])

    return compute((groups.total, 3), element, name)


def _common(boxes: int, scored: int) -> int:
    """Two filters by one mask give counts that only the data shows to be equal."""
    if sizes.agree(boxes, scored):
        return scored
    if sizes.most(boxes) < sizes.least(scored) or sizes.most(scored) < sizes.least(boxes):
        raise ValueError("the boxes and the scores differ in their number of boxes")
    return sizes.minimum(boxes, scored)


def _measures(boxes: Tensor, centred: bool, name: str) -> Tensor:
    def element(batch: Expr, which: Expr, box: Expr) -> Expr:
        a, b, c, d = (arith.cast(boxes[batch, box, n], FLOAT32) for n in range(4))
        if centred:
            low, high = [a - c * 0.5, b - d * 0.5], [a + c * 0.5, b + d * 0.5]
        else:
            low, high = [arith.minimum(a, c), arith.minimum(b, d)], [arith.maximum(a, c), arith.maximum(b, d)]
        return one_of(which, [*low, *high, (high[0] - low[0]) * (high[1] - low[1])])

    return compute((boxes.shape[0], _MEASURES, boxes.shape[1]), element, name)


def _overlaps(kept: Sequence[Expr], later: Sequence[Expr]) -> Expr:
    """A box with a NaN in it has NaN for its area, so that it overlaps nothing."""

    def side(n: int) -> Expr:
        high, low = (kept[n + 2], later[n + 2]), (kept[n], later[n])
        return arith.select(high[0] < high[1], *high) - arith.select(low[0] > low[1], *low)

    width, height = side(0), side(1)
    # The select also keeps the product from being fused into the union, which would round otherwise.
    shared = arith.select((width > 0) & (height > 0), width * height, 0)
    union = kept[4] + later[4] - shared
    return (shared > 0) & (kept[4] > 0) & (later[4] > 0) & (union > 0) & (shared / union > later[5])
