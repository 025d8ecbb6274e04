"""Sums of a convolution's weights over the taps that lie inside the image. They differ only near its borders."""

import numpy as np

from compiler.graph.passes.editing import apart
from compiler.graph.passes.quantised import is_known, values_of
from compiler.ir import arith
from compiler.ir.expr import Expr, Read, Reduce, Var
from compiler.ir.index import volume
from compiler.ir.rewrite import substitute
from compiler.ir.tensor import Tensor, reduce


def by_border(mask: Expr, weight: Expr, product: Tensor, most: int) -> Read | None:
    """The sum of `weight` where `mask` holds, from a table of at most so many entries with one for all the interior."""
    assert isinstance(product.body, Reduce)
    tests = arith.conjuncts(mask)
    if not is_known(mask, ()) or any(len(test.vars.intersection(product.axes)) > 1 for test in tests):
        return None
    axes, examples, places = list(product.axes), {}, {}
    for dim, axis in enumerate(product.axes):
        if axis in mask.vars and axis not in weight.vars:
            holds = values_of(arith.all_of(*[test for test in tests if axis in test.vars]), product)
            interior = np.flatnonzero(holds.reshape(axis.extent, -1).all(1)).tolist()
            if len(interior) > 1 and (skipped := interior[-1] - interior[0]) == len(interior) - 1:
                kind = axes[dim] = Var(f"border{dim}", axis.extent - skipped)
                examples[axis] = kind + arith.select(kind > interior[0], arith.lift(skipped), 0)
                places[kind] = arith.minimum(axis, interior[0]) + arith.maximum(axis - interior[-1], 0)
    total = reduce("sum", substitute(arith.select(mask, weight, 0), examples), product.body.axes)
    if volume(total.vars) > most:
        return None
    axes.sort(key=lambda axis: axis not in places)  # so that a pixel's channels lie together
    outline = Tensor(product.name, tuple(axis.extent for axis in axes), total.dtype, tuple(axes), origin=product.origin)
    table = apart(total, outline)
    return Read(table.tensor, tuple(substitute(index, places) for index in table.args), table.origin)
