"""Results that hold only some of the elements, so that the data decides their size.

They are written from the side of the result: each place searches running counts for the element that lands there.
"""

from dataclasses import dataclass
from math import prod
from weakref import WeakValueDictionary

from compiler.ir import arith, sizes, tensor
from compiler.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from compiler.ir.expr import FALSE, Expr, Op, Read
from compiler.ir.index import unflatten
from compiler.ir.tensor import Tensor, compute
from compiler.ops.along import along
from compiler.ops.elementwise import elementwise, full
from compiler.ops.scan import cumulative

_WORD = 32  # elements whose marks share one integer
_marked: WeakValueDictionary[Tensor, Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class Groups:
    """Groups of members, laid end to end. `owners` has each place's group, and its extent is their total."""

    counts: Tensor
    ends: Tensor
    owners: Tensor

    @property
    def total(self) -> int:
        return self.owners.shape[0]

    def member(self, place: Expr) -> tuple[Expr, Expr]:
        """The index of a place's group, and the int32 number of its member within that."""
        group = within(self.owners[place], self.counts.size)
        return group, arith.cast(place, INT32) - (self.ends[group] - self.counts[group])


def end_to_end(counts: Tensor, most: int, name: str) -> Groups:
    """For a fixed number of groups with these int32 `counts`, which add up to at most `most`."""
    if sizes.most(most) > INT32.limits[1]:
        raise ValueError(f"its result may have {sizes.most(most):,} places, and the limit is {INT32.limits[1]:,}")
    ends = cumulative("sum", counts, 0, name=f"{name}_ends")
    total = sizes.counted(compute((), lambda: ends[counts.size - 1], f"{name}_count"), most)

    def owner(place: Expr) -> Expr:
        passed: Expr = arith.const(0, INT32)
        for bit in reversed(range((counts.size - 1).bit_length())):
            ended = ends[within(passed + ((1 << bit) - 1), counts.size)] <= arith.cast(place, INT32)
            passed += arith.cast(ended, INT32) * (1 << bit)
        return passed

    return Groups(counts, ends, compute((total,), owner, f"{name}_group"))


def count_of(number: Expr, most: int, name: str) -> int:
    """An integer from data as a size, which is clamped to lie from 0 to `most`."""
    return sizes.counted(compute((), lambda: arith.clamp(arith.cast(number, INT64), 0, most), name), most)


def within(number: Expr, extent: int) -> Expr:
    """An int32 from data, as an index that cannot leave an axis."""
    return arith.cast(arith.clamp(number, 0, sizes.most(extent) - 1), INDEX)


def is_live(at: tuple[Expr, ...], shape: tuple[int, ...]) -> Expr:
    """Whether a place within a shape's capacity lies within its true extents."""
    return arith.all_of(*[index < sizes.expression(extent) for index, extent in zip(at, shape)])


def marked(x: Tensor, name: str) -> Tensor:
    """The int32 positions of the elements that are not zero, in order. They are row-major in the capacity of `x`.

    All that one mask filters gets the same positions, and so an extent that operators can see to be the same.
    """
    x = _mask(x)
    if (found := _marked.get(x)) is None:
        found = _marked[x] = _positions(x, name)
    return found


def _mask(x: Tensor) -> Tensor:
    """Back through copies, and through casts to and from bool."""
    while True:
        body = x.body
        if isinstance(body, Op) and body.op == "cast" and BOOL in (body.dtype, body.args[0].dtype):
            body = body.args[0]
        if not (isinstance(body, Read) and body.args == x.axes and body.tensor.shape == x.shape):
            return x
        x = body.tensor


def _positions(x: Tensor, name: str) -> Tensor:
    capacity, bit = [sizes.most(extent) for extent in x.shape], tensor.axis("bit", _WORD)

    def marks(word: Expr) -> Expr:
        flat = word * _WORD + bit
        at = unflatten(flat, capacity)
        is_set = arith.select((flat < prod(capacity)) & is_live(at, x.shape), arith.cast(x[at], BOOL), FALSE)
        mark = arith.apply("shl", arith.cast(is_set, DType.UINT32), arith.cast(bit, DType.UINT32))
        return tensor.reduce("sum", mark, [bit])

    words = compute((-(-prod(capacity) // _WORD),), marks, f"{name}_marks")
    groups = end_to_end(elementwise(_ones, words, name=f"{name}_counts"), prod(capacity), name)

    def position(place: Expr) -> Expr:
        word, number = groups.member(place)
        passed: Expr = arith.const(0, DType.UINT32)
        for step in (16, 8, 4, 2, 1):
            below = words[word] & (arith.apply("shl", 1, passed + step) - 1)
            passed += arith.cast(_ones(below) <= number, DType.UINT32) * step
        return arith.cast(word * _WORD, INT32) + arith.cast(passed, INT32)

    return compute((groups.total,), position, f"{name}_position")


def _ones(word: Expr) -> Expr:
    """How many bits of a uint32 are set, as an int32."""
    pairs = word - (arith.apply("shr", word, 1) & 0x55555555)
    fours = (pairs & 0x33333333) + (arith.apply("shr", pairs, 2) & 0x33333333)
    eights = (fours + arith.apply("shr", fours, 4)) & 0x0F0F0F0F
    return arith.cast(arith.apply("shr", eights * 0x01010101, 24), INT32)


def one_of(which: Expr, values: list[Expr]) -> Expr:
    """`values[which]`, for an index."""
    result = values[-1]
    for number in reversed(range(len(values) - 1)):
        result = arith.select(which <= number, values[number], result)
    return result


def non_zero(x: Tensor, name: str = "non_zero") -> Tensor:
    """The int64 indices of the elements that are not zero, with a row for each axis. NaN is not zero."""
    capacity = [sizes.most(extent) for extent in x.shape]
    if 0 in capacity:
        return full((len(capacity), 0), 0, INT64, name)
    found = marked(x, name)

    def index(axis: Expr, place: Expr) -> Expr:
        return arith.cast(one_of(axis, list(unflatten(within(found[place], prod(capacity)), capacity))), INT64)

    return compute((len(capacity), found.shape[0]), index, name)


def compress(x: Tensor, condition: Tensor, axis: int, name: str = "compress") -> Tensor:
    """The slices along an axis for which `condition` holds. Where either is longer, its rest is left out."""
    extent = sizes.minimum(x.shape[axis], condition.shape[0])
    if not sizes.most(extent):
        return full(along(x.shape, axis, 0), 0, x.dtype, name)
    found = marked(compute((extent,), lambda i: condition[i], name), name)
    shape = along(x.shape, axis, found.shape[0])
    return compute(shape, lambda *at: x[along(at, axis, within(found[at[axis]], extent))], name)
