"""The rewrites of a workload that come before fusion. Each gives a workload with the same inputs and results.

A pass recognises the structure of tensor expressions, and never a name.
"""

from collections.abc import Callable
from functools import partial

from compiler.graph.passes.batch_norm import fold_batch_norms
from compiler.graph.passes.broadcasts import delay_broadcasts
from compiler.graph.passes.byte_tables import tabulate_bytes
from compiler.graph.passes.constants import fold_constants
from compiler.graph.passes.integer_products import integer_products
from compiler.graph.passes.masks import build_masks
from compiler.graph.passes.normalise import normalise
from compiler.graph.passes.oversized import split_oversized
from compiler.graph.passes.requantise import fold_requantisation
from compiler.graph.passes.scales import hoist_scales
from compiler.graph.passes.signs import choose_signs
from compiler.graph.passes.unread import trim_unread
from compiler.ir.tensor import Workload
from compiler.targets import Target

Pass = Callable[[Workload], Workload]


def passes(target: Target) -> tuple[Pass, ...]:
    return (
        # These see tensors as `compiler.ops` writes them, with narrow arithmetic and constant expressions intact.
        fold_batch_norms,
        partial(choose_signs, target=target),
        partial(integer_products, target=target),
        fold_requantisation,
        *[tabulate_bytes] * (not target.is_gpu),
        hoist_scales,
        build_masks,
        # Fusion needs the form that this gives, so the passes after it must keep that form.
        normalise,
        fold_constants,
        delay_broadcasts,
        trim_unread,
        split_oversized,
    )
