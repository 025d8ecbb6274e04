"""Arithmetic, comparison, logic, activations and casts."""

import functools
import math
import operator
from collections.abc import Callable

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.ir import arith
from compiler.ir.arith import apply, select
from compiler.ir.dtype import BOOL, FLOAT16, FLOAT64
from compiler.ir.expr import FALSE, Expr, Op
from compiler.ir.tensor import Tensor
from compiler.ops import elementwise as ops
from compiler.ops.elementwise import elementwise
from compiler.ops.logarithm import log

Scalar = Callable[..., Expr]
SAME_NAME = arith.MATHS - {"exp2", "log", "log2", "log10", "trunc"} | {"abs", "neg"}
MAX_MULTIPLICATIONS = 8  # a small whole exponent is multiplied out, which is quicker than pow and exact
# log2 P(X > a) for a standard normal X, highest power first: to 3e-6 of that probability up to 2, and 6e-5 up to 6.
# Beyond, it keeps falling, all the way to minus infinity.
NORMAL_TAIL = (
    *(-1.51243229e-06, 5.57419268e-05, -0.000890028056, 0.00837433141),
    *(-0.0537442716, -0.458621879, -1.15121034, -0.999996909),
)
# The same, to 9e-5 wherever float16 can show it.
SHORT_NORMAL_TAIL = (-0.000320509054, 0.0058272984, -0.0482374574, -0.46412022, -1.14917661, -1.00012059)


def _softplus(x: Expr) -> Expr:
    return ops.relu(x) + apply("log1p", apply("exp", -apply("abs", x)))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return arith.clamp(x * alpha + beta, 0, 1)


def _gelu(x: Expr, approximate: str) -> Expr:
    """For a negative x, 1 + erf and 1 + tanh cancel, so the tail is computed directly."""
    if approximate == "tanh":
        return x * ops.sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    if x.dtype is FLOAT64:
        return ops.gelu(x)
    if isinstance(x, Op) and x.op == "cast" and x.args[0].dtype is FLOAT16:
        size = arith.minimum(apply("abs", x), 6)
        return ops.relu(x) - size * apply("exp2", arith.polynomial(SHORT_NORMAL_TAIL, size))
    tail = apply("exp2", arith.polynomial(NORMAL_TAIL, apply("abs", x)))
    return x * select(x < 0, tail, 1 - tail)


def _shrink(x: Expr, lambd: float, bias: float) -> Expr:
    wide = x if x.dtype.is_float else arith.cast(x, FLOAT64)
    return select(wide < -lambd, wide + bias, select(wide > lambd, wide - bias, 0))


PLAIN: dict[str, Scalar] = {
    **{name.capitalize(): functools.partial(apply, name) for name in SAME_NAME},
    "Add": operator.add,
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": operator.truediv,
    "Equal": arith.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": ops.is_nan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *values: functools.reduce(arith.maximum, values),
    "Mean": lambda *values: functools.reduce(arith.add, values) / len(values),
    "Min": lambda *values: functools.reduce(arith.minimum, values),
    "Mul": operator.mul,
    "Not": operator.invert,
    "Or": operator.or_,
    "PRelu": ops.leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Sign": lambda x: select(arith.equal(x, 0), 0, ops.sign(x)) if x.dtype.is_float else ops.sign(x),  # +0 at -0
    "Sub": operator.sub,
    "Sum": lambda *values: functools.reduce(arith.add, values),
    "Where": select,
    "Xor": operator.xor,
}
# These take their attributes by name.
ACTIVATIONS: dict[str, Scalar] = {
    "Celu": lambda x, alpha: select(x > 0, x, apply("expm1", x / alpha) * alpha),
    "Elu": lambda x, alpha: select(x < 0, apply("expm1", x) * alpha, x),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, alpha: ops.leaky_relu(x, alpha),
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Selu": lambda x, alpha, gamma: select(x > 0, x, apply("expm1", x) * alpha) * gamma,
    "Shrink": _shrink,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + apply("abs", x)),
    "Swish": lambda x, alpha: x * ops.sigmoid(x * alpha),
    "ThresholdedRelu": lambda x, alpha: select(x > alpha, x, 0),
}


@converts(*PLAIN)
def plain(node: Node, *operands: Tensor) -> Tensor:
    return elementwise(PLAIN[node.proto.op_type], *operands, name=node.name)


@converts(*ACTIVATIONS)
def activation(node: Node, x: Tensor) -> Tensor:
    function = functools.partial(ACTIVATIONS[node.proto.op_type], **{key: node[key] for key in node.schema.attributes})
    # Widened first, so that the function's constants are not rounded to float16.
    return elementwise(lambda v: arith.cast(function(arith.cast(v, v.dtype.working)), v.dtype), x, name=node.name)


@converts("Log")
def logarithm(node: Node, x: Tensor) -> Tensor:
    return log(x, node.name)


@converts("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    fixed = exponent.data.item() if exponent.data is not None and exponent.size == 1 else math.nan

    def element(x: Expr, y: Expr) -> Expr:
        if fixed in range(1, MAX_MULTIPLICATIONS + 1):
            return functools.reduce(arith.mul, [x] * int(fixed))
        if x.dtype.is_float and fixed in (0.5, -0.5, -1):
            return 1 / x if fixed == -1 else _half_power(x) if fixed > 0 else 1 / _half_power(x)
        if x.dtype.is_integer and y.dtype.is_integer:
            return _integer_power(x, y)
        wide = x.dtype.working if x.dtype.is_float else FLOAT64
        return arith.cast(apply("pow", arith.cast(x, wide), arith.cast(y, wide)), x.dtype)

    return elementwise(element, base, exponent, name=node.name)


def _half_power(x: Expr) -> Expr:
    """Unlike a square root, it is +inf at -inf and +0 at -0."""
    return apply("abs", select(arith.equal(x, -math.inf), x, apply("sqrt", x)))


def _integer_power(x: Expr, y: Expr) -> Expr:
    """By squaring. Past an exponent of 63 only the powers of 0, 1 and -1 fit any type, and they follow its parity."""
    bounded = select((y < 0) | (y > 63), (y & 1) + 62, y)
    result: Expr = arith.const(1, x.dtype)
    square = x
    for bit in range(6):
        result = result * select(arith.equal(bounded & (1 << bit), 0), 1, square)
        square = square * square
    return select((y < 0) & (apply("abs", x) > 1), 0, result)


@converts("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        if node["fmod"] or x.dtype.is_integer:
            return apply("rem" if node["fmod"] else "floormod", x, y)
        rest = apply("rem", x, y)
        zero = select(y < 0, -0.0, arith.const(0.0, x.dtype))
        return select(arith.equal(rest, 0), zero, select((rest < 0) ^ (y < 0), rest + y, rest))

    return elementwise(element, a, b, name=node.name)


@converts("BitShift")
def bit_shift(node: Node, a: Tensor, b: Tensor) -> Tensor:
    op, bits = {"LEFT": "shl", "RIGHT": "shr"}[node["direction"]], 8 * a.dtype.bytes

    def element(x: Expr, count: Expr) -> Expr:
        emptied = apply("shr", x, bits - 1) if op == "shr" and x.dtype.is_signed else 0
        return select((count >= 0) & (count < bits), apply(op, x, count), emptied)

    return elementwise(element, a, b, name=node.name)


@converts("Clip")
def clip(node: Node, x: Tensor, *_: Tensor | None) -> Tensor:
    bounds = {}
    for side, op in (("min", arith.maximum), ("max", arith.minimum)):
        if (bound := node.input(side)) is not None:
            bounds[op] = bound
        elif any(attribute.name == side for attribute in node.proto.attribute):
            bounds[op] = ops.full((), node[side], x.dtype, node.name)

    def element(value: Expr, *limits: Expr) -> Expr:
        for op, limit in zip(bounds, limits):
            value = op(value, limit)
        return value

    return elementwise(element, x, *bounds.values(), name=node.name)


@converts("IsInf")
def is_infinite(node: Node, x: Tensor) -> Tensor:
    signs = [sign for sign, key in ((math.inf, "detect_positive"), (-math.inf, "detect_negative")) if node[key]]
    return elementwise(lambda v: arith.any_of(FALSE, *[arith.equal(v, sign) for sign in signs]), x, name=node.name)


@converts("Cast")
def cast(node: Node, x: Tensor) -> Tensor:
    return ops.cast(x, node.dtype("to"), node.name)


@converts("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return (
        node.constants.fold(ops.cast(x, like.dtype, node.name))
        if x.data is not None
        else ops.cast(x, like.dtype, node.name)
    )


@converts("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = node.dtype("to")
    if BOOL in (dtype, x.dtype) and dtype.bytes == x.dtype.bytes:
        return ops.cast(x, dtype, node.name)
    return elementwise(lambda value: arith.bitcast(value, dtype), x, name=node.name)


@converts("Identity")
def identity(node: Node, x: Tensor) -> Tensor:
    return x


@converts("Dropout", limits="not in training mode")
def dropout(node: Node, x: Tensor, *_: Tensor | None) -> list[Tensor]:
    if (
        node.input("training_mode")
        and node.number("training_mode")
        and (node.input("ratio") is None or node.number("ratio"))
    ):
        raise Unsupported("in training mode it draws random numbers")
    return [x, ops.full(x.shape, 1, BOOL if node.version >= 10 else x.dtype, node.name)]
