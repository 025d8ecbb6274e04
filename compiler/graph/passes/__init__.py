"""The rewrites of a workload that come before fusion. Each gives a workload with the same inputs and results.

A pass recognises the structure of tensor expressions, and never a name.
"""

from collections.abc import Callable

from compiler.graph.passes.batch_norm import fold_batch_norms
from compiler.graph.passes.broadcasts import delay_broadcasts
from compiler.graph.passes.byte_products import hoist_zero_points
from compiler.graph.passes.constants import fold_constants
from compiler.graph.passes.masks import build_masks
from compiler.graph.passes.normalise import normalise
from compiler.graph.passes.oversized import split_oversized
from compiler.graph.passes.scales import hoist_scales
from compiler.graph.passes.unread import trim_unread
from compiler.graph.passes.zero_points import drop_zero_points
from compiler.ir.tensor import Workload

Pass = Callable[[Workload], Workload]

PASSES: tuple[Pass, ...] = (
    # These see tensors as `compiler.ops` writes them, with float16 arithmetic and constant expressions intact.
    fold_batch_norms,
    hoist_zero_points,
    drop_zero_points,
    hoist_scales,
    build_masks,
    # Fusion needs the form that this gives, so the passes after it must keep that form.
    normalise,
    fold_constants,
    delay_broadcasts,
    trim_unread,
    split_oversized,
)
