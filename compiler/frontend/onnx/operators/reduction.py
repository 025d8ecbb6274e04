"""Reductions and running sums."""

import math
from collections.abc import Callable

from compiler.frontend.onnx.node import Node, converts
from compiler.frontend.onnx.operators.shape import KNOWN
from compiler.ir import arith, tensor
from compiler.ir.arith import apply
from compiler.ir.dtype import FLOAT64, INT64
from compiler.ir.expr import Expr
from compiler.ir.tensor import Tensor
from compiler.ops.elementwise import cast, elementwise
from compiler.ops.reduce import arg_reduce, mean, over, reduce
from compiler.ops.scan import cumulative
from compiler.ops.shape import normal_axis, reshape

REDUCERS = {"ReduceSum": "sum", "ReduceProd": "prod", "ReduceMax": "max", "ReduceMin": "min"}
# What is applied to each term, and then the function of their sum.
SUMS: dict[str, tuple[Callable[[Expr], Expr], str | None]] = {
    "ReduceL1": (lambda x: apply("abs", x), None),
    "ReduceL2": (lambda x: x * x, "sqrt"),
    "ReduceLogSum": (lambda x: x, "log"),
    "ReduceSumSquare": (lambda x: x * x, None),
}


def _axes(node: Node) -> list[int] | None:
    return node.ints("axes") or ([] if node["noop_with_empty_axes"] else None)


@converts(*REDUCERS, limits=KNOWN("axes"))
def reduction(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    axes = _axes(node)
    return x if axes == [] else reduce(REDUCERS[node.proto.op_type], x, axes, bool(node["keepdims"]), node.name)


@converts("ReduceMean", limits=KNOWN("axes"))
def average(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    axes = _axes(node)
    return x if axes == [] else mean(x, axes, bool(node["keepdims"]), node.name)


@converts(*SUMS, limits=KNOWN("axes"))
def sum_of_terms(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    term, last = SUMS[node.proto.op_type]
    wide = FLOAT64 if last and not x.dtype.is_float else x.dtype.working

    def element(at: list[Expr], inner: list) -> Expr:
        value = term(arith.cast(x[at], wide))
        total = tensor.reduce("sum", value, inner) if inner else value
        return arith.cast(apply(last, total) if last else total, x.dtype)

    return over(x.shape, _axes(node), bool(node["keepdims"]), element, node.name)


@converts("ReduceLogSumExp", limits=KNOWN("axes"))
def log_sum_exp(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    if (axes := _axes(node)) == []:
        return x
    name, wide = node.name, cast(x, x.dtype.working if x.dtype.is_float else FLOAT64, node.name)
    top = reduce("max", wide, axes, True, name)
    shift = elementwise(lambda m: arith.select(apply("abs", m) < math.inf, m, 0), top, name=name)
    raised = elementwise(lambda v, m: apply("exp", v - m), wide, shift, name=name)
    total = reduce("sum", raised, axes, bool(node["keepdims"]), name)
    shift = reshape(shift, total.shape, name)
    return elementwise(lambda t, m: arith.cast(apply("log", t) + m, x.dtype), total, shift, name=name)


@converts("ArgMax", "ArgMin")
def position(node: Node, x: Tensor) -> Tensor:
    op, last = node.proto.op_type[3:].lower(), bool(node["select_last_index"])
    return arg_reduce(op, x, [node["axis"]], bool(node["keepdims"]), last, INT64, node.name)


@converts("CumSum", "CumProd", limits=KNOWN("axis"))
def running(node: Node, x: Tensor, _: Tensor) -> Tensor:
    op, axis = node.proto.op_type[3:].lower(), normal_axis(node.number("axis"), len(x.shape))
    return cumulative(op, x, axis, bool(node["exclusive"]), bool(node["reverse"]), node.name)
