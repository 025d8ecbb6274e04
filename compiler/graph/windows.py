"""Chains of a window over channels-last pixels and stages over each pixel: a depthwise convolution and a layer norm."""

from compiler.ir.chain import Chain
from compiler.ir.index import flatten, volume
from compiler.ir.kernel import Kernel
from compiler.ir.rewrite import loads
from compiler.ir.sliding import slides
from compiler.targets import Target


def may_begin(kernel: Kernel) -> bool:
    """Whether it sums only over windows, of an operand that has the innermost axis."""
    if len(kernel.reductions) != 1 or len(kernel.writes) != 1 or kernel.writes[0].axes or not kernel.axes[1:]:
        return False
    (reduction,) = kernel.reductions
    for load in loads(*reduction.sources):
        found = slides([load], kernel.axes[:-1], reduction.axes) if load.vars.issuperset(kernel.axes) else []
        if len(found) == len(reduction.axes) and any(slide.overlaps for slide in found):
            return True
    return False


def feeds_rows(chain: Chain) -> bool:
    """Whether each row of the second link reads just the channels of one of the first's pixels, in their order."""
    if len(chain.parts) != 2 or not may_begin(chain.parts[0]) or not chain.parts[1].reductions:
        return False
    first, second = chain.parts
    (write,), row = first.writes, second.reductions[0].axes
    if chain.inner != (write.buffer,) or len(row) != 1 or row[0].extent != first.axes[-1].extent:
        return False
    written, read = (flatten(axes, [axis.extent for axis in axes]) for axes in (first.axes, (*second.axes, *row)))
    passed = [load for load in loads(*second.expressions) if load.buffer == write.buffer]
    same_rows = write.index is written and volume(second.axes) == volume(first.axes[:-1])
    return same_rows and all(load.index is read for load in passed)


def holds(chain: Chain, target: Target) -> bool:
    return target.is_gpu and feeds_rows(chain) and any(write.axes for write in chain.parts[1].writes)
