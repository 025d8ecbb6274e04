"""Branches and loops. The compiled model has no control flow: loops are written out, and branches are picked.

Where the number of steps varies, the most are written out, and results are taken from those that count.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from compiler.frontend.ladder import NeedsFlag
from compiler.frontend.onnx.node import Node, TooLarge, Unsupported, converts
from compiler.frontend.onnx.operators.shape import scalar
from compiler.ir import arith, sizes
from compiler.ir.dtype import BOOL, INT64
from compiler.ir.expr import Expr
from compiler.ir.rewrite import sizes_in
from compiler.ir.sizes import Size, Undecided
from compiler.ir.tensor import Tensor, compute
from compiler.ops import shape as ops
from compiler.ops.along import along
from compiler.ops.compaction import count_of
from compiler.ops.shape import normal_axis

MAX_STEPS = 512
UNROLLED = f"written out, for at most {MAX_STEPS} steps"


def require_steps(count: int) -> range:
    if sizes.most(count) > MAX_STEPS:
        raise TooLarge(f"it takes more than {MAX_STEPS} steps, and each is compiled by itself")
    return range(sizes.most(count))


def at_most_steps(x: Tensor, axis: int, backwards: bool, name: str) -> Tensor:
    """An axis that varies, in the order of the steps and with the last one repeated up to the most."""
    last = x.shape[axis] - 1

    def element(*at: Expr) -> Expr:
        step = last - at[axis] if backwards else arith.minimum(at[axis], last)
        return x[along(at, axis, arith.maximum(step, 0))]

    return compute(along(x.shape, axis, sizes.most(x.shape[axis])), element, name)


def counted_steps(parts: Sequence[Tensor], count: int, axis: int, backwards: bool, name: str) -> Tensor:
    """The first `count` results, stacked."""
    if not isinstance(count, Size):
        return stack(parts[::-1] if backwards else parts, axis, name)
    if any(part.shape != parts[0].shape for part in parts):
        raise Undecided(count.expr)
    every = stack(parts, axis, name)
    axis = normal_axis(axis, len(every.shape))

    def element(*at: Expr) -> Expr:
        return every[along(at, axis, count - 1 - at[axis] if backwards else at[axis])]

    return compute(along(every.shape, axis, count), element, name)


def state_after(history: Sequence[Sequence[Tensor]], count: int, name: str) -> list[Tensor]:
    """`history` has the state before each step, and after the last."""
    if not isinstance(count, Size):
        return list(history[-1])
    first, results = sizes.least(count), []
    for values in zip(*history[first:]):
        if any(value.shape != values[0].shape for value in values):
            raise Undecided(count.expr)
        results.append(step_of(stack(values, 0, name), 0, count - first, name))
    return results


@contextmanager
def _perhaps_taken(step: int, count: int) -> Iterator[None]:
    """A step that only some runs take may require nothing of their length, since that would refuse the others."""
    with sizes.assuming() as pairs:
        yield
    for a, b in pairs:
        lengths = set(sizes_in(sizes.expression(count))) if step >= sizes.least(count) else set()
        if lengths.intersection(sizes_in(sizes.expression(a - b))):
            raise Undecided(sizes.expression(count))
        if not sizes.agree(a, b):
            raise ValueError(f"the extents {a} and {b} differ")


def step_of(x: Tensor, axis: int, step: int, name: str) -> Tensor:
    return compute(x.shape[:axis] + x.shape[axis + 1 :], lambda *at: x[(*at[:axis], step, *at[axis:])], name)


def stack(parts: Sequence[Tensor], axis: int, name: str) -> Tensor:
    if not parts:
        raise Unsupported("it takes no steps, so the shape of its result is unknown")
    return ops.stack(parts, axis, name)


@converts("If", limits="unless shapes or an input of one bool decide it, both branches run and must give equal ranks")
def branch(node: Node, condition: Tensor) -> list[Tensor]:
    try:
        taken = node.constants.condition(condition)
    except NeedsFlag:
        with suppress(Unsupported, ValueError):
            pairs = _both(node) if node.constants.capturable else []
            if pairs and all(a.shape == b.shape for a, b in pairs):
                return _either(scalar(condition), pairs, node.name)
        raise
    if taken is None:
        try:
            pairs = _both(node)
            if any(len(a.shape) != len(b.shape) for a, b in pairs):
                raise Unsupported("its condition depends on the data, and its branches give different ranks")
        except (Unsupported, ValueError):
            if (known := node.constants.value(condition, specialise=True)) is None:
                raise
        else:
            same = all(a.shape == b.shape for a, b in pairs)
            if same or (known := node.constants.value(condition, specialise=True)) is None:
                return _either(scalar(condition), pairs, node.name)
        taken = bool(known.item())
    return node.run(node["then_branch" if taken else "else_branch"], [])


def _both(node: Node) -> list[tuple[Tensor, Tensor]]:
    return list(zip(node.run(node["then_branch"], []), node.run(node["else_branch"], []), strict=True))


def _either(condition: Expr, pairs: Sequence[tuple[Tensor, Tensor]], name: str) -> list[Tensor]:
    """One tensor of each pair. An extent in which the two differ depends on the data."""

    @cache
    def extent(a: int, b: int) -> int:
        own = arith.select(condition, sizes.expression(a), sizes.expression(b))
        return a if a == b else count_of(own, max(sizes.most(a), sizes.most(b)), f"{name}_size")

    def element(x: Tensor, at: Sequence[Expr]) -> Expr:
        last = [sizes.most(n) - 1 for n in x.shape]
        return arith.const(0, x.dtype) if -1 in last else x[list(map(arith.minimum, at, last))]

    def picked(a: Tensor, b: Tensor) -> Tensor:
        shape = list(map(extent, a.shape, b.shape))
        return compute(shape, lambda *at: arith.select(condition, element(a, at), element(b, at)), name)

    return [picked(a, b) for a, b in pairs]


@converts("Loop", limits=f"{UNROLLED}; when it ends must not depend on the data")
def loop(node: Node, _limit: Tensor | None = None, condition: Tensor | None = None, *carried: Tensor) -> list[Tensor]:
    limit = MAX_STEPS + 1 if node.input("m") is None else node.number("m")
    count, history, going = sizes.maximum(limit, 0), [list(carried)], condition or node.constant(True, BOOL)
    collected: list[list[Tensor]] = [[] for _ in node["body"].output[1 + len(carried) :]]
    for step in range(sizes.most(count)):
        if condition is not None and (count := _steps_if(node, going, step, count)) == sizes.minimum(count, step):
            break
        require_steps(step + 1)
        with _perhaps_taken(step, count):
            going, *results = node.run(node["body"], [node.constant(step, INT64), going, *history[-1]])
        history.append(results[: len(carried)])
        for parts, result in zip(collected, results[len(carried) :]):
            parts.append(result)
    stacked = [counted_steps(parts, count, 0, False, node.name) for parts in collected]
    return state_after(history, count, node.name) + stacked


def _steps_if(node: Node, going: Tensor, step: int, count: int) -> int:
    """The most steps that a loop can take, once it is known whether it goes on to `step`."""
    if (known := node.constants.value(going, specialise=True)) is not None:
        return count if known.item() else sizes.minimum(count, step)
    if (decided := node.constants.condition(going)) is None:
        raise Unsupported("the number of its steps depends on the data")
    return count if decided else sizes.minimum(count, step)


@converts("Scan", limits=UNROLLED)
def scan(node: Node, *inputs: Tensor) -> list[Tensor]:
    if node.version < 9:
        raise Unsupported("in opset 8 it had another form; raise the opset with onnx.version_converter")
    count = node["num_scan_inputs"]
    state, scanned = list(inputs[:-count]), inputs[-count:]
    axes = [normal_axis(a, len(x.shape)) for x, a in zip(scanned, node["scan_input_axes"] or [0] * count, strict=True)]
    length, *others = sorted([x.shape[axis] for x, axis in zip(scanned, axes)], key=lambda n: isinstance(n, Size))
    if not all(sizes.agree(length, other) for other in others):
        raise ValueError("the scanned inputs differ in length")
    steps, directions = require_steps(length), node["scan_input_directions"] or [0] * count
    orders = [steps[::-1] if backwards and not isinstance(length, Size) else steps for backwards in directions]
    if isinstance(length, Size):
        scanned = tuple(at_most_steps(*each, node.name) for each in zip(scanned, axes, directions))
    history = [state]
    collected: list[list[Tensor]] = [[] for _ in node["body"].output[len(state) :]]
    for step in steps:
        slices = [step_of(x, axis, order[step], node.name) for x, axis, order in zip(scanned, axes, orders)]
        results = node.run(node["body"], history[-1] + slices)
        history.append(results[: len(state)])
        for parts, result in zip(collected, results[len(state) :]):
            parts.append(result)
    layout = [node[key] or [0] * len(collected) for key in ("scan_output_axes", "scan_output_directions")]
    return state_after(history, length, node.name) + [
        counted_steps(parts, length, axis, backwards, node.name) for parts, axis, backwards in zip(collected, *layout)
    ]
