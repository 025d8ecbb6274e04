"""Operators that only move elements."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from math import prod
from weakref import WeakKeyDictionary, WeakValueDictionary

from compiler.ir import arith, index, sizes
from compiler.ir.dtype import INDEX
from compiler.ir.expr import TRUE, ZERO, Expr, Value, Var
from compiler.ir.rewrite import sizes_in
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import full

# A concatenation of more parts is made of runs of them. Where each of many extends the one before, as in a DenseNet,
# they share their full runs, so that the work of compiling them grows with their number and not with its square.
_MOST_PARTS, _RUN = 50, 16
_FAR = 1 << 41  # past every extent, and far from overflow
_runs: WeakValueDictionary[tuple[tuple[Tensor, ...], int], Tensor] = WeakValueDictionary()
# Indices that a run-time size divides do not cancel, so a reshape of such a reshape reads the first one's source.
_reshaped: WeakKeyDictionary[Tensor, Tensor] = WeakKeyDictionary()


def normal_axis(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one from the start."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not exist in a tensor of {rank} dimensions")
    return int(axis) % rank


def normal_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """In the order given. None stands for all."""
    result = tuple(range(rank)) if axes is None else tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"axes {list(axes or ())} name one dimension twice")
    return result


def transpose(x: Tensor, order: Sequence[int] | None = None, name: str = "transpose") -> Tensor:
    rank = len(x.shape)
    axes = normal_axes(range(rank)[::-1] if order is None else order, rank)
    if len(axes) != rank:
        raise ValueError(f"{list(axes)} is not an order of the {rank} dimensions of {x.name}")
    return compute([x.shape[a] for a in axes], lambda *at: x[[at[axes.index(a)] for a in range(rank)]], name)


def reshape(x: Tensor, shape: Sequence[int], name: str = "reshape") -> Tensor:
    """One size may be -1, for whatever is left."""
    new = list(map(sizes.whole, shape))
    if new.count(-1) == 1 and sizes.most(known := -prod(new)) > 0:
        new[new.index(-1)] = x.size // known
    if any(sizes.most(extent) < 0 for extent in new) or not sizes.agree(prod(new), x.size):
        count = x.size if isinstance(x.size, sizes.Size) else f"{x.size:,}"
        raise ValueError(f"the {count} elements of shape {x.shape} do not fill shape {tuple(map(sizes.whole, shape))}")
    if not x.size:
        return full(new, 0, x.dtype, name)
    if not isinstance(x.size, sizes.Size):
        return compute(new, lambda *at: x[index.unflatten(index.flatten(at, new), x.shape)], name)
    source = _reshaped.get(x, x)

    def element(*at: Expr) -> Expr:
        runs = _runs_of_equal_size(new, source.shape)
        return source[[i for a, b in runs for i in index.unflatten(index.flatten(at[a], new[a]), source.shape[b])]]

    _reshaped[result := compute(new, element, name)] = source
    return result


def _runs_of_equal_size(a: Sequence[int], b: Sequence[int]) -> list[tuple[slice, slice]]:
    """Two shapes, cut wherever they have as many elements so far. Sizes that vary then stay out of the other runs."""
    cuts = [(0, 0)]
    for i, j in product(range(1, len(a)), range(1, len(b))):
        if i > cuts[-1][0] and j > cuts[-1][1] and prod(a[cuts[-1][0] : i]) == prod(b[cuts[-1][1] : j]):
            cuts.append((i, j))
    return [(slice(i, m), slice(j, n)) for (i, j), (m, n) in pairwise([*cuts, (len(a), len(b))])]


def squeeze(x: Tensor, axes: Sequence[int] | None = None, name: str = "squeeze") -> Tensor:
    gone = [a for a in normal_axes(axes, len(x.shape)) if axes is not None or 1 <= x.shape[a] <= 1]
    if not all(sizes.agree(x.shape[a], 1) for a in gone):
        raise ValueError(f"axes {gone} of shape {x.shape} are not all of size 1")
    kept = [a for a in range(len(x.shape)) if a not in gone]
    if isinstance(x.size, sizes.Size):
        places = [kept.index(a) if a in kept else None for a in range(len(x.shape))]
        return compute([x.shape[a] for a in kept], lambda *at: x[[0 if n is None else at[n] for n in places]], name)
    return reshape(x, [x.shape[a] for a in kept], name)


def unsqueeze(x: Tensor, axes: Sequence[int], name: str = "unsqueeze") -> Tensor:
    """`axes` are the new dimensions' places in the result."""
    rank, extents = len(x.shape) + len(axes), iter(x.shape)
    new = normal_axes(axes, rank)
    return reshape(x, [1 if a in new else next(extents) for a in range(rank)], name)


def along_axis(vector: Tensor, shape: Sequence[int], axis: int, name: str = "reshape") -> Tensor:
    """A vector, shaped to broadcast along one axis of `shape`."""
    axis = normal_axis(axis, len(shape))
    return reshape(vector, (shape[axis], *[1] * (len(shape) - axis - 1)), name)


def concat(parts: Sequence[Tensor], axis: int = 0, name: str = "concat") -> Tensor:
    if not parts:
        raise ValueError("there is nothing to concatenate")
    axis = normal_axis(axis, len(parts[0].shape))
    others = [along(x.shape, axis, 0) if len(x.shape) > axis else () for x in parts]
    if not all(sizes.all_agree(others[0], other) for other in others):
        raise ValueError(f"shapes {', '.join(str(x.shape) for x in parts)} differ outside axis {axis}")
    filled = [x for x in parts if x.shape[axis]] or [parts[0]]
    while len(filled) > _MOST_PARTS:
        whole = len(filled) - len(filled) % _RUN
        filled[:whole] = [_run(tuple(filled[start : start + _RUN]), axis, name) for start in range(0, whole, _RUN)]
    starts = [0, *accumulate(x.shape[axis] for x in filled)]

    def pick(at: Sequence[Expr], low: int, high: int) -> Expr:
        if high - low == 1:
            return filled[low][(*at[:axis], at[axis] - starts[low], *at[axis + 1 :])]
        middle = (low + high) // 2
        return arith.select(at[axis] < starts[middle], pick(at, low, middle), pick(at, middle, high))

    shape = (*parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :])
    return compute(shape, lambda *at: pick(at, 0, len(filled)), name)


def _run(parts: tuple[Tensor, ...], axis: int, name: str) -> Tensor:
    if (run := _runs.get((parts, axis))) is None:
        run = _runs[parts, axis] = concat(parts, axis, name)
    return run


def stack(parts: Sequence[Tensor], axis: int = 0, name: str = "stack") -> Tensor:
    """`axis` is the new dimension's place in the result."""
    return concat([unsqueeze(part, [axis], name) for part in parts], axis, name)


def strided_slice(x: Tensor, slices: Sequence[slice], name: str = "slice") -> Tensor:
    """As Python slices the leading dimensions."""
    if len(slices) > len(x.shape):
        raise ValueError(f"{x.name} has {len(x.shape)} dimensions, but {len(slices)} are sliced")
    runs = [_sliced(size, slices[a] if a < len(slices) else slice(None)) for a, size in enumerate(x.shape)]
    shape = [count for _, _, count in runs]
    return compute(shape, lambda *at: x[[start + i * step for (start, step, _), i in zip(runs, at)]], name)


def _sliced(size: int, part: slice) -> tuple[int, int, int]:
    """The first index, the step and the count."""
    if not any(isinstance(number, sizes.Size) for number in (size, part.start, part.stop)):
        run = range(size)[part]
        return run.start, run.step, len(run)
    if not (step := 1 if part.step is None else int(part.step)):
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def inside(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = bound if isinstance(bound, sizes.Size) else min(max(int(bound), -_FAR), _FAR)
        if sizes.least(bound) < 0:
            at = sizes.expression(bound)
            bound = sizes.of(arith.select(at < 0, at + size, at))
        return sizes.minimum(sizes.maximum(bound, low), high)

    start, stop = inside(part.start, low if step > 0 else high), inside(part.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    return start, step, sizes.maximum((span + abs(step) - 1) // abs(step), 0)


def split(x: Tensor, extents: Sequence[int], axis: int = 0, name: str = "split") -> list[Tensor]:
    axis = normal_axis(axis, len(x.shape))
    if not sizes.agree(sum(extents), x.shape[axis]) or any(sizes.falls_short(extent, 0) for extent in extents):
        raise ValueError(f"parts of sizes {list(extents)} do not make up the {x.shape[axis]} of axis {axis}")
    return [
        compute(along(x.shape, axis, n), lambda *at, start=end - n: x[along(at, axis, at[axis] + start)], name)
        for n, end in zip(extents, accumulate(extents))
    ]


def pad(
    x: Tensor, before: Sequence[int], after: Sequence[int], value: Value = 0, mode: str = "constant", name: str = "pad"
) -> Tensor:
    """`mode` is constant, edge, reflect, symmetric or wrap, as in NumPy. A negative amount crops."""
    if not len(before) == len(after) == len(x.shape):
        raise ValueError(f"{x.name} has {len(x.shape)} dimensions; padding {list(before)}, {list(after)} does not fit")
    shape = [sizes.whole(low + size + high) for low, size, high in zip(before, x.shape, after)]
    lacks_edge = mode != "constant" and all(shape) and any(is_empty(n) for n, m in zip(x.shape, shape) if n != m)
    if any(sizes.most(extent) < 0 for extent in shape) or lacks_edge:
        raise ValueError(f"shape {x.shape} cannot be padded by {list(before)}, {list(after)}")

    def element(*at: Expr) -> Expr:
        inner = [i - sizes.whole(low) for i, low in zip(at, before)]
        if mode != "constant":
            return x[[_padded_index(i, size, mode) for i, size in zip(inner, x.shape)]]
        inside = arith.all_of(*[bound for i, size in zip(inner, x.shape) for bound in (i >= 0, _below(i, size))])
        return arith.select(inside, x[inner], arith.cast(value, x.dtype))

    return compute(shape, element, name)


def _below(i: Expr, size: int) -> Expr:
    """Whether an index is below a size. An axis is, where that is its own extent."""
    return TRUE if isinstance(i, Var) and i.extent == size else i < size


def _padded_index(i: Expr, size: int, mode: str) -> Expr:
    if i.lo >= 0 and _below(i, size) is TRUE:
        return i
    match mode:
        case "edge":
            return arith.clamp(i, 0, size - 1)
        case "wrap":
            return i % size
        case "reflect" if size == 1:
            return ZERO
        case "reflect" | "symmetric":
            period = 2 * size - 2 if mode == "reflect" else 2 * size
            mirrored = arith.minimum(i % period, period - (mode == "symmetric") - i % period)
            return arith.minimum(mirrored, size - 1)  # changes nothing, but makes the range provable
    raise ValueError(f"{mode!r} is not a padding mode")


def tile(x: Tensor, repeats: Sequence[int], name: str = "tile") -> Tensor:
    if len(repeats) != len(x.shape) or any(sizes.falls_short(count, 0) for count in repeats):
        raise ValueError(f"shape {x.shape} cannot be tiled {list(repeats)} times")
    shape = [size * count for size, count in zip(x.shape, repeats)]
    return compute(shape, lambda *at: x[[i if _below(i, n) is TRUE else i % n for i, n in zip(at, x.shape)]], name)


def is_empty(extent: int) -> bool:
    """For an operator that needs an element. A size from the data passes, since no run can be refused for it."""
    return all(map(sizes.is_given, sizes_in(sizes.expression(extent)))) and sizes.falls_short(extent, 1)


def safe_index(value: Expr, size: int, mode: str = "negative") -> Expr:
    """An index from data, kept inside `range(size)`. `mode` is clip, wrap, or negative: from the end, then clip."""
    i = arith.cast(value, INDEX)
    if mode == "wrap":
        return i % size
    return arith.clamp(arith.select(i < 0, i + size, i) if mode == "negative" else i, 0, size - 1)


def take(x: Tensor, indices: Tensor, axis: int = 0, mode: str = "negative", name: str = "take") -> Tensor:
    """NumPy's `take`. `mode` is as for `safe_index`."""
    axis = normal_axis(axis, len(x.shape))
    end = axis + len(indices.shape)
    if not indices.dtype.is_integer:
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    if (sizes.least(indices.size) and is_empty(x.shape[axis])) or (indices.size and not x.shape[axis]):
        raise ValueError(f"nothing can be taken from the empty axis {axis} of {x.name}")

    def element(*at: Expr) -> Expr:
        return x[(*at[:axis], safe_index(indices[at[axis:end]], x.shape[axis], mode), *at[end:])]

    return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element, name)
