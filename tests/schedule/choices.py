"""Kernels that reach each path of the `choose` family."""

from compiler.ir import arith, tensor
from compiler.ir.choice import Rivalry, choose
from compiler.ir.dtype import FLOAT16, FLOAT32, INT32, INT64
from compiler.ops.sorting import order_key, top_k


def ordered(shape, k, axis, dtype=FLOAT32, largest=True):
    """The choice within a TopK."""
    return top_k(tensor.placeholder(shape, dtype, "x"), k, axis, largest)[1].producers[0]


def spaced(rows, items, most, gap, dtype=FLOAT32):
    """Points on a line, no two within `gap`, from rows whose length and limit come from data."""
    scores, places = tensor.placeholder((rows, items), dtype, "scores"), tensor.placeholder((items,), FLOAT32, "places")
    cuts, item = tensor.placeholder((rows, 2), INT32, "cuts"), tensor.axis("item", items)
    rivalry = Rivalry([places[item]], lambda kept, later: arith.apply("abs", kept[0] - later[0]) < gap)

    def position(row, rank):
        score, wanted, length = scores[row, item], cuts[row, 0] + most, cuts[row, 1] * 8 + items
        return choose(item, order_key(score), rank, wanted, length, score > -1, rivalry)

    return tensor.compute((rows, most), position, "kept")


CHOICES = {
    "best_of_many": lambda: ordered((2, 5003), 37, 1),
    "sorted_columns": lambda: ordered((203, 3), 203, 0, FLOAT16, largest=False),
    "wide_keys": lambda: ordered((3, 2, 301), 9, 2, INT64),
    "suppressed": lambda: spaced(5, 701, 90, 0.03),
    "one_of_one": lambda: spaced(3, 1, 1, 0.25),
    "suppressed_wide": lambda: spaced(1, 45, 45, 0.25, INT64),
}
