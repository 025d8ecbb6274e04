"""Branches and loops. The compiled model has no control flow: loops are written out, and branches are picked."""

from collections.abc import Sequence

from compiler.frontend.onnx.node import Node, TooLarge, Unsupported, converts
from compiler.frontend.onnx.operators.shape import scalar
from compiler.ir import arith
from compiler.ir.dtype import BOOL, INT64
from compiler.ir.tensor import Tensor, compute
from compiler.ops import shape as ops
from compiler.ops.shape import normal_axis

MAX_STEPS = 512
UNROLLED = f"written out, for at most {MAX_STEPS} steps"


def require_steps(count: int) -> range:
    if count > MAX_STEPS:
        raise TooLarge(f"it takes more than {MAX_STEPS} steps, and each is compiled by itself")
    return range(count)


def step_of(x: Tensor, axis: int, step: int, name: str) -> Tensor:
    return compute(x.shape[:axis] + x.shape[axis + 1 :], lambda *at: x[(*at[:axis], step, *at[axis:])], name)


def stack(parts: Sequence[Tensor], axis: int, name: str) -> Tensor:
    if not parts:
        raise Unsupported("it takes no steps, so the shape of its result is unknown")
    return ops.stack(parts, axis, name)


@converts("If", limits="unless shapes or an input of one bool decide it, both branches run and must give equal shapes")
def branch(node: Node, condition: Tensor) -> list[Tensor]:
    if (taken := node.constants.condition(condition)) is None:
        try:
            return _both_branches(node, condition)
        except (Unsupported, ValueError):
            if (known := node.constants.value(condition, specialise=True)) is None:
                raise
            taken = bool(known.item())
    return node.run(node["then_branch" if taken else "else_branch"], [])


def _both_branches(node: Node, condition: Tensor) -> list[Tensor]:
    pairs = list(zip(node.run(node["then_branch"], []), node.run(node["else_branch"], []), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise Unsupported("its condition depends on the data, and its branches give different shapes")
    return [
        compute(a.shape, lambda *at, a=a, b=b: arith.select(scalar(condition), a[at], b[at]), node.name)
        for a, b in pairs
    ]


@converts("Loop", limits=f"{UNROLLED}; when it ends must not depend on the data")
def loop(node: Node, _limit: Tensor | None = None, condition: Tensor | None = None, *carried: Tensor) -> list[Tensor]:
    limit = MAX_STEPS + 1 if node.input("m") is None else node.number("m")
    state, going = list(carried), condition or node.constant(True, BOOL)
    collected: list[list[Tensor]] = [[] for _ in node["body"].output[1 + len(state) :]]
    for step in range(limit):
        if condition is not None:
            if (known := node.constants.value(going, specialise=True)) is None:
                raise Unsupported("the number of its steps depends on the data")
            if not known.item():
                break
        require_steps(step + 1)
        going, *results = node.run(node["body"], [node.constant(step, INT64), going, *state])
        state = results[: len(state)]
        for parts, result in zip(collected, results[len(state) :]):
            parts.append(result)
    return state + [stack(parts, 0, node.name) for parts in collected]


@converts("Scan", limits=UNROLLED)
def scan(node: Node, *inputs: Tensor) -> list[Tensor]:
    if node.version < 9:
        raise Unsupported("in opset 8 it had another form; raise the opset with onnx.version_converter")
    count = node["num_scan_inputs"]
    state, scanned = list(inputs[:-count]), inputs[-count:]
    axes = [normal_axis(a, len(x.shape)) for x, a in zip(scanned, node["scan_input_axes"] or [0] * count, strict=True)]
    if len(lengths := {x.shape[axis] for x, axis in zip(scanned, axes)}) != 1:
        raise ValueError("the scanned inputs differ in length")
    steps = require_steps(lengths.pop())
    orders = [steps[::-1] if backwards else steps for backwards in node["scan_input_directions"] or [0] * count]
    collected: list[list[Tensor]] = [[] for _ in node["body"].output[len(state) :]]
    for step in steps:
        slices = [step_of(x, axis, order[step], node.name) for x, axis, order in zip(scanned, axes, orders)]
        results = node.run(node["body"], state + slices)
        state = results[: len(state)]
        for parts, result in zip(collected, results[len(state) :]):
            parts.append(result)
    layout = [node[key] or [0] * len(collected) for key in ("scan_output_axes", "scan_output_directions")]
    return state + [
        stack(parts[::-1] if backwards else parts, axis, node.name)
        for parts, axis, backwards in zip(collected, *layout)
    ]
