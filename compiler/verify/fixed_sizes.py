"""A launch at particular run-time sizes. Who owns an element is found by enumeration, which needs numbers."""

import numpy as np

from compiler.ir import rewrite
from compiler.ir.expr import Expr, Var
from compiler.ir.index import as_index, volume
from compiler.ir.loop import For, Launch, expressions, walk
from compiler.ir.prove import MOST_ENUMERATED, is_static, tabulate
from compiler.ir.renaming import launch_with


def at_fixed_sizes(launch: Launch, quick: bool) -> list[Launch]:
    """Itself if it has no run-time sizes. Else at odd ones near the least, and unless `quick` also at the least."""
    if not (sizes := rewrite.sizes_in(*[value for one in walk(launch.body) for value in expressions(one)])):
        return [launch]
    picks = [[min((size.lo + 1) | 1, size.hi) for size in sizes], [size.lo for size in sizes]][: 2 - quick]
    return [_shortened(_with(launch, dict(zip(sizes, map(as_index, values))))) for values in picks]


def _with(launch: Launch, values: dict[Expr, Expr]) -> Launch:
    return launch_with(launch, lambda value: rewrite.replace(value, values))


def _shortened(launch: Launch) -> Launch:
    """With each loop's extent cut to the most steps that it takes."""
    shorter: dict[Expr, Expr] = {}
    for loop in walk(launch.body):
        if isinstance(loop, For) and loop.stop is not None:
            stop = rewrite.replace(loop.stop, shorter)
            if is_static(stop) and volume(axes := rewrite.ordered(stop.vars)) <= MOST_ENUMERATED:
                steps = tabulate(stop, dict(zip(axes, np.indices([axis.extent for axis in axes], sparse=True)))).max()
                if steps < loop.var.extent:
                    shorter[loop.var] = Var(loop.var.name, max(int(steps), 2), uid=loop.var.uid)
    return _with(launch, shorter)
