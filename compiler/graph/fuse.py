"""Decides which tensors are stored. Each of those roots a kernel; the rest are computed where they are read.

Tensors are visited consumers first, so each is decided knowing every index at which each kernel reads it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from compiler.graph.traits import (
    MOST_DEPTH,
    MOST_OPERANDS,
    arithmetic,
    decoded_tensors,
    is_contraction,
    is_dequantised,
    is_requantised,
    is_view,
    operands,
)
from compiler.ir.choice import is_choice
from compiler.ir.dtype import INT32
from compiler.ir.expr import Expr, Op, Read, Reduce, Var
from compiler.ir.index import volume
from compiler.ir.prove import is_static
from compiler.ir.rewrite import nodes, sizes_in, substitute
from compiler.ir.tensor import Tensor, topological

# These keep one kernel's expression, and so its compile time, bounded.
_DEEPEST, _MOST_NODES, _MOST_USES = 40, 1500, 4
_CHEAP = 3  # operations that a prologue may repeat for every tile
_THINNESS = 32
# One thread or block takes a whole row, so rows must be short, and either many or very short.
_LONGEST_ROW, _SHORT_ROW, _MANY_ROWS = 1 << 16, 1 << 13, 16

Points = Callable[[Tensor], tuple[tuple[Var, ...], tuple[Expr, ...]]]


@dataclass(eq=False)
class _Group:
    root: Tensor
    axes: frozenset[Var]
    rows: frozenset[Var] | None = None  # the axes that its reductions vary over
    contracts: bool = False
    size: int = 0
    operands: dict[Tensor, int] = field(default_factory=dict)  # what it reads so far, and at most how far from its root


@dataclass(frozen=True)
class _Use:
    group: _Group
    indices: tuple[Expr, ...]
    reduction: Tensor | None  # the reduction whose source this read is in
    count: int  # how many times the kernel evaluates it
    depth: int = field(compare=False)

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*[index.vars for index in self.indices])


def stored_tensors(outputs: Sequence[Tensor], points: Points) -> list[Tensor]:
    """The tensors that root kernels, producers first. `points` is as in `Varying`."""
    order = [tensor for tensor in topological(outputs) if tensor.body is not None and tensor.size]
    forced, decoded = set(outputs), decoded_tensors(topological(outputs))
    while True:
        fusion = _Fusion(order, forced, decoded, points)
        if not (regretted := fusion.regretted()):
            return [tensor for tensor in order if tensor in fusion.stored]
        forced |= regretted


class _Fusion:
    def __init__(self, order: list[Tensor], forced: set[Tensor], decoded: set[Tensor], points: Points) -> None:
        self.order, self.decoded = order, decoded
        self.stored: set[Tensor] = set()
        self.hopeful: set[Tensor] = set()  # repeated along a row, in the hope of reaching a reduction of that row
        self.uses: dict[Tensor, dict[_Use, None]] = {}
        self.epilogues, self.thin = _epilogues(order, forced), _thin(order)
        # An integer product's corrections would take its place in the kernel of its epilogue.
        exact = (tensor for tensor in self.epilogues if tensor.dtype is INT32)
        self.corrections = {one for tensor in exact for one in tensor.producers if one.size < tensor.size}
        for tensor in reversed(order):
            uses = list(self.uses.get(tensor, ()))
            if tensor in forced or not self._inlines(tensor, uses):
                self.stored.add(tensor)
                axes, indices = points(tensor)
                group = _Group(tensor, frozenset(axis for axis in axes if axis.extent > 1))
                if axes != tensor.axes:  # a product keeps its own kernel, and so its siblings
                    group.rows = frozenset()
                uses = [_Use(group, indices, None, volume(axes), 0)]
            for use in uses:
                self._expand(tensor, use)
            for use in uses:
                use.group.operands.pop(tensor, None)

    def regretted(self) -> set[Tensor]:
        """The last of each chain of hopeful tensors that reached no reduction after all."""
        reaches: dict[Tensor, bool] = {}
        for tensor in self.order:
            found = isinstance(tensor.body, Reduce) or any(reaches.get(p, False) for p in tensor.producers)
            reaches[tensor] = found and tensor not in self.stored
        failed = {tensor for tensor in self.hopeful if not reaches[tensor]}
        covered: set[Tensor] = set()
        for tensor in reversed(self.order):
            if tensor in failed or (tensor in covered and tensor not in self.stored):
                covered.update(tensor.producers)
        return failed - covered

    def _expand(self, tensor: Tensor, use: _Use) -> None:
        assert tensor.body is not None
        group, reduction, count = use.group, use.reduction, use.count
        if isinstance(tensor.body, Reduce):
            group.rows, group.contracts = use.vars, is_contraction(tensor)
            reduction, count = tensor, volume(use.vars) * volume(tensor.body.axes)
        point, parts = dict(zip(tensor.axes, use.indices)), nodes(tensor.body)
        group.size += len(parts)
        above = group.operands.get(tensor, 0)
        for read in parts:
            if isinstance(read, Read):
                distance = above + max(tensor.body.depth - read.depth, 1)  # inlining recurses through a view too
                group.operands[read.tensor] = max(distance, group.operands.get(read.tensor, 0))
                indices = tuple(substitute(index, point) for index in read.args)
                self.uses.setdefault(read.tensor, {})[_Use(group, indices, reduction, count, use.depth + 1)] = None

    def _inlines(self, tensor: Tensor, uses: list[_Use]) -> bool:
        if not uses:  # its reads were simplified away
            return True
        if not all(_has_room(tensor, use) for use in uses):
            return False
        if is_view(tensor):
            return True
        if is_choice(tensor.body) or any(is_choice(use.group.root.body) for use in uses):
            return False  # a choice has a kernel to itself, and reads its items again and again
        if tensor in self.decoded or is_dequantised(tensor):
            return True
        if any(_divides_by_size(index) for use in uses for index in use.indices):
            return False  # its reader's axes would hide its own
        if isinstance(tensor.body, Reduce):
            return tensor not in self.corrections and _joins(tensor, uses)
        if tensor in self.epilogues and tensor.size <= uses[0].count:
            return _can_contract(tensor, uses)
        if is_requantised(tensor) and any(use.reduction is not None for use in uses):
            return False  # else the sums before it would be stored
        # Far larger than what it is made from, as an outer product is: storing it costs more than redoing it.
        expands = tensor.size > _MOST_USES * sum(producer.size for producer in operands(tensor)) or tensor in self.thin
        if expands and (arithmetic(tensor) <= _CHEAP or sum(use.count for use in uses) <= _MOST_USES * tensor.size):
            return True
        if len({use.group for use in uses}) > 1:
            return False
        if len(uses) <= _MOST_USES and all(use.count <= tensor.size for use in uses):
            per_loop = Counter(use.reduction for use in uses)
            return all(sum(u.count for u in uses if u.reduction is reduction) <= tensor.size for reduction in per_loop)
        # A part of a concatenation is counted at every point of the whole, but computed only at its own.
        is_part = len(uses) == 1 and uses[0].reduction is None and uses[0].count <= _MOST_USES * tensor.size
        if is_part and arithmetic(tensor) <= _CHEAP:
            return True
        if len({use.indices for use in uses}) == 1 and _is_row_level(tensor, uses[0]):
            self.hopeful.add(tensor)
            return True
        is_prologue = len(uses) == 1 and all(producer.body is None for producer in tensor.producers)
        return is_prologue and arithmetic(tensor) <= _CHEAP


def _divides_by_size(index: Expr) -> bool:
    divisions = (node for node in nodes(index) if isinstance(node, Op) and node.op in ("floordiv", "floormod"))
    return any(node.vars and sizes_in(node.args[1]) for node in divisions)


def _has_room(tensor: Tensor, use: _Use) -> bool:
    """Whether the kernel stays within its limits with `tensor` computed in it."""
    assert tensor.body is not None
    read = use.group.operands
    depth = read[tensor] + tensor.body.depth + max((index.depth for index in use.indices), default=0)
    count = len(read) - 1 + sum(producer not in read for producer in tensor.producers)
    return use.depth <= _DEEPEST and use.group.size <= _MOST_NODES and depth <= MOST_DEPTH and count <= MOST_OPERANDS


def _epilogues(order: list[Tensor], forced: set[Tensor]) -> set[Tensor]:
    """The elementwise tensors that can be computed in the kernel of a contraction before them."""
    consumers = Counter(producer for tensor in order for producer in tensor.producers)
    chains: set[Tensor] = set()
    for tensor in order:
        follows = any(
            p in chains and consumers[p] == 1 and p.size == tensor.size and p not in forced for p in tensor.producers
        )
        if is_contraction(tensor) or (follows and not isinstance(tensor.body, Reduce)):
            chains.add(tensor)
    return chains


def _thin(order: list[Tensor]) -> set[Tensor]:
    """Masks and the like: cheap functions, through any number of steps, of indices and of about one of their rows."""
    behind: dict[Tensor, tuple[int, int]] = {}  # the elements of the tensors that it is made from, and the arithmetic
    for tensor in order:
        sources = [behind.get(producer, (producer.size, 0)) for producer in tensor.producers]
        elements, cost = sum(count for count, _ in sources), arithmetic(tensor) + sum(cost for _, cost in sources)
        if not isinstance(tensor.body, Reduce) and elements * _THINNESS < tensor.size and cost <= _CHEAP:
            behind[tensor] = elements, cost
    return set(behind)


def _is_row_level(tensor: Tensor, use: _Use) -> bool:
    """Whether the read is once per point of some of its kernel's axes, and safe outside the selects around it."""
    safe = all(is_static(i) and i.lo >= 0 and i.hi < extent for i, extent in zip(use.indices, tensor.shape))
    return safe and use.vars <= use.group.axes and volume(use.vars) <= tensor.size and not use.group.contracts


def _can_contract(tensor: Tensor, uses: list[_Use]) -> bool:
    use = uses[0]
    alone = len(uses) == 1 and use.reduction is None and use.group.rows is None
    return alone and use.vars == use.group.axes and _is_row_level(tensor, use)


def _has_phases(tensor: Tensor) -> bool:
    """Whether its outputs take turns, as a transposed convolution's do. Cut short, the turns would not be an axis."""
    assert tensor.body is not None
    remainders = (node for node in nodes(tensor.body) if isinstance(node, Op) and node.op == "floormod")
    return any(node.vars and node.vars.issubset(tensor.axes) for node in remainders)


def _joins(tensor: Tensor, uses: list[_Use]) -> bool:
    """Whether a reduction can run inside the kernel that reads it."""
    assert isinstance(tensor.body, Reduce)
    if is_contraction(tensor):
        return _can_contract(tensor, uses) and not (volume(uses[0].vars) < tensor.size and _has_phases(tensor))
    use, group = uses[0], uses[0].group
    if len({(other.group, other.indices) for other in uses}) > 1 or not _is_row_level(tensor, use):
        return False
    if group.rows is None and use.vars == group.axes:
        return True
    length = max(volume(tensor.body.axes), volume(group.axes - use.vars))
    return group.rows in (None, use.vars) and length <= (_LONGEST_ROW if volume(use.vars) >= _MANY_ROWS else _SHORT_ROW)
