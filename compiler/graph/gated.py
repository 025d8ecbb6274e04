"""Finds a gated pair in a chain: two products of one tensor with weights, and a function of both at each point."""

from dataclasses import replace
from functools import lru_cache

from compiler.graph.axes import canonical
from compiler.graph.links import Mismatch, is_product, point_at
from compiler.graph.traits import FEW_ROWS
from compiler.ir.chain import Chain
from compiler.ir.expr import Expr, Load, Op, Var
from compiler.ir.index import bind, volume
from compiler.ir.kernel import Kernel, Reduction
from compiler.ir.rewrite import is_constant, loads, substitute, transform
from compiler.ir.tensor_cores import find_instruction
from compiler.targets import Target


def may_begin(kernel: Kernel) -> bool:
    return is_product(kernel) and operands(kernel.reductions[0].sources[0]) is not None


def holds(chain: Chain, target: Target) -> bool:
    return (kernel := merged(chain)) is not None and pays(kernel, target)


def pays(kernel: Kernel, target: Target) -> bool:
    """Whether a family of the target can run both sums at once. Elsewhere the products are better tuned apart.

    With many rows the two weights are packed into one, which is not for those that other sizes' kernels share.
    """
    (source,) = kernel.reductions[0].sources
    pair = operands(source)
    if target.is_gpu and pair and volume(pair[0].vars & {*kernel.axes}) <= FEW_ROWS:
        return True
    dtype = loads(source)[0].dtype
    is_half = dtype.is_narrow_float and all(load.dtype is dtype and not load.buffer.shared for load in loads(source))
    return is_half and find_instruction("wgmma", dtype, source.dtype, target) is not None


@lru_cache(maxsize=64)
def merged(chain: Chain) -> Kernel | None:
    """The chain as one kernel with two sums. They run over the same axes, and only their weights differ."""
    if len(chain.parts) != 2 or not may_begin(chain.parts[0]):
        return None
    first, last = chain.parts
    if any(write.axes for write in last.writes) or (last.reductions and not may_begin(last)):
        return None
    if any(load.buffer in chain.inner for one in last.reductions for load in loads(*one.sources)):
        return None
    depth = Var("depth", volume(first.reductions[0].axes))
    results: dict[Expr, Var] = {}  # by their sums' terms

    def with_sums(value: Expr, part: Kernel, point: dict[Var, Expr]) -> Expr:
        for one in part.reductions:
            if volume(one.axes) != depth.extent:
                raise Mismatch
            term = substitute(one.sources[0], {**point, **bind(one.axes, depth)})
            point = {**point, one.results[0]: results.setdefault(term, Var(f"t{len(results)}", dtype=term.dtype))}
        return substitute(value, point)

    def element(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in chain.inner:
            return node
        write = next(write for write in first.writes if write.buffer == node.buffer)
        return with_sums(write.value, first, point_at(write.index, first.axes, node.index))

    try:
        writes = tuple(replace(w, value=transform(with_sums(w.value, last, {}), element)) for w in last.writes)
    except Mismatch:
        return None
    pairs = [pair for term in results if (pair := operands(term)) is not None]
    if not len(pairs) == len(results) == 2 or pairs[0][0] is not pairs[1][0] or pairs[0][1].vars != pairs[1][1].vars:
        return None
    sums = tuple(Reduction(first.reductions[0].reducer, (depth,), (term,), (t,)) for term, t in results.items())
    limits = {axis: last.limits[axis] for axis in last.axes if axis in last.limits}
    kernel = canonical(
        Kernel(chain.name, chain.inputs, chain.outputs, last.axes, sums, writes, chain.origins, {}, limits)
    )
    return replace(kernel, labels=chain.labels) if kernel.reductions[0].axes == kernel.reductions[1].axes else None


def operands(term: Expr) -> tuple[Expr, Expr] | None:
    """The factor that is known only at run time, and the weight."""
    if isinstance(term, Op) and term.op == "mul" and all(loads(factor) for factor in term.args):
        a, b = map(is_constant, term.args)
        return None if a == b else (term.args[a], term.args[b])
    return None
