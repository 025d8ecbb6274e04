"""RNN, GRU and LSTM, written out over time. The inputs' share of many steps is one matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.frontend.onnx.node import Node, Unsupported, converts
from compiler.frontend.onnx.operators import control
from compiler.frontend.onnx.operators.control import UNROLLED, require_steps, stack, step_of
from compiler.ir import arith
from compiler.ir.expr import Expr
from compiler.ir.sizes import Size, all_agree
from compiler.ir.tensor import Tensor, compute
from compiler.ops import shape as ops
from compiler.ops.elementwise import elementwise, full, relu, sigmoid
from compiler.ops.linalg import matmul

Activation = Callable[[Expr], Expr]
Rounding = Callable[[Tensor], Tensor]  # of the hidden state, on its way into a product
State = list[Tensor]  # the hidden state, and an LSTM's cell; each [batch, hidden]
ACTIVATIONS: dict[str, Activation] = {"sigmoid": sigmoid, "tanh": lambda x: arith.apply("tanh", x), "relu": relu}
# A step's kernels hold its offset in the inputs' product. A long sequence has one product for each block of steps, so
# that the offsets repeat, and with them the kernels: 512 steps of an LSTM are about 70 tasks, and not 1,000.
MANY_STEPS, BLOCK = 120, 16


@dataclass(frozen=True)
class Cell:
    """One direction's parameters. Gates lie side by side along the last axis of `given` and of `bias`."""

    node: Node
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    rounded: Rounding

    @property
    def width(self) -> int:
        return self.recurrence.shape[1]

    def fed_back(self, hidden: Tensor, first: int, count: int) -> Tensor:
        """The share that the previous step has in some of the gates."""
        name, start = self.node.name, first * self.width
        rows = ops.strided_slice(self.recurrence, [slice(start, start + count * self.width)], name)
        product = matmul(self.rounded(hidden), rows, transpose_b=True, name=name)
        return compute(product.shape, lambda n, j: product[n, j] + self.bias[start + j], name)

    def activate(self, which: int, value: Expr) -> Expr:
        limit = self.node["clip"]
        return self.activations[which](value if limit is None else arith.clamp(value, -limit, limit))


def _plain_step(cell: Cell, given: Tensor, state: State) -> State:
    back = cell.fed_back(state[0], 0, 1)
    return [elementwise(lambda a, b: cell.activate(0, a + b), given, back, name=cell.node.name)]


def _gru_step(cell: Cell, given: Tensor, state: State) -> State:
    (hidden,), width, name = state, cell.width, cell.node.name
    resets_last = cell.node["linear_before_reset"]
    back = cell.fed_back(hidden, 0, 3 if resets_last else 2)

    def gate(which: int, n: Expr, j: Expr) -> Expr:
        return cell.activate(0, given[n, which * width + j] + back[n, which * width + j])

    if resets_last:
        share = compute(hidden.shape, lambda n, j: gate(1, n, j) * back[n, 2 * width + j], name)
    else:
        share = cell.fed_back(compute(hidden.shape, lambda n, j: gate(1, n, j) * hidden[n, j], name), 2, 1)

    def element(n: Expr, j: Expr) -> Expr:
        kept = gate(0, n, j)
        return (1 - kept) * cell.activate(1, given[n, 2 * width + j] + share[n, j]) + kept * hidden[n, j]

    return [compute(hidden.shape, element, name)]


def _lstm_step(cell: Cell, given: Tensor, state: State) -> State:
    (hidden, memory), width, name = state, cell.width, cell.node.name
    back = cell.fed_back(hidden, 0, 4)

    def total(which: int, n: Expr, j: Expr) -> Expr:
        return given[n, which * width + j] + back[n, which * width + j]

    def gate(which: int, seen: Tensor, n: Expr, j: Expr) -> Expr:
        peep = 0 if cell.peepholes is None else cell.peepholes[which * width + j] * seen[n, j]
        return cell.activate(0, total(which, n, j) + peep)

    def remembered(n: Expr, j: Expr) -> Expr:
        let_in = gate(0, memory, n, j)
        kept = 1 - let_in if cell.node["input_forget"] else gate(2, memory, n, j)
        return kept * memory[n, j] + let_in * cell.activate(1, total(3, n, j))

    fresh = compute(hidden.shape, remembered, name)
    return [compute(hidden.shape, lambda n, j: gate(1, fresh, n, j) * cell.activations[2](fresh[n, j]), name), fresh]


# The step, the number of gates, the default activations, and the inputs that hold the first state.
KINDS = {
    "RNN": (_plain_step, 1, ["Tanh"], ["initial_h"]),
    "GRU": (_gru_step, 3, ["Sigmoid", "Tanh"], ["initial_h"]),
    "LSTM": (_lstm_step, 4, ["Sigmoid", "Tanh", "Tanh"], ["initial_h", "initial_c"]),
}


@converts(*KINDS, limits=f"{UNROLLED}; Sigmoid, Tanh and Relu as activations")
def recurrent(node: Node, x: Tensor, w: Tensor, r: Tensor, *_optional: Tensor | None) -> list[Tensor]:
    return unrolled(node, x, w, r, lambda hidden: hidden)


def unrolled(node: Node, x: Tensor, w: Tensor, r: Tensor, rounded: Rounding) -> list[Tensor]:
    name, (_, gates, _, state_names) = node.name, KINDS[node.schema.name]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node["direction"]]

    def time_first(t: Tensor) -> Tensor:
        return ops.transpose(t, (1, 0, 2), name) if node["layout"] else t

    x = time_first(x)
    (batch, features), width, count = x.shape[1:], r.shape[-1], len(backwards)
    zeros = full((count, batch, width), 0, x.dtype, name)
    first = [zeros if (given := node.input(key)) is None else time_first(given) for key in state_names]
    bias = node.input("b") or full((count, 2 * gates * width), 0, x.dtype, name)
    shapes: list[tuple[Tensor, tuple[int, ...]]] = [
        (w, (count, gates * width, features)),
        (r, (count, gates * width, width)),
    ]
    shapes += [(bias, (count, 2 * gates * width)), *((state, zeros.shape) for state in first)]
    for given, shape in (*shapes, (node.input("p"), (count, 3 * width)), (node.input("sequence_lens"), (batch,))):
        if given is not None and not all_agree(given.shape, shape):
            raise ValueError(f"{given.name!r} must have the shape {list(shape)}")
    runs = [_run(node, x, [w, r, bias, *first], side, reverse, rounded) for side, reverse in enumerate(backwards)]
    outputs = stack([sequence for sequence, _ in runs], 1, name)
    last = [time_first(stack(states, 0, name)) for states in zip(*[state for _, state in runs])]
    return [ops.transpose(outputs, (2, 0, 1, 3), name) if node["layout"] else outputs, *last]


def _run(
    node: Node, x: Tensor, parameters: Sequence[Tensor], side: int, reverse: bool, rounded: Rounding
) -> tuple[Tensor, State]:
    """One direction: its outputs over time, and its last state."""
    name, (step, _, defaults, _) = node.name, KINDS[node.schema.name]
    w, r, bias, *state = (step_of(t, 0, side, name) for t in parameters)
    names = (node["activations"] or defaults * 2)[side * len(defaults) :][: len(defaults)]
    if unknown := [key for key in names if key.lower() not in ACTIVATIONS]:
        raise Unsupported(f"it has the activation {unknown[0]}")
    input_bias, recurrent_bias = ops.split(bias, [r.shape[0]] * 2, 0, name)
    peepholes = None if (both := node.input("p")) is None else step_of(both, 0, side, name)
    cell = Cell(node, r, recurrent_bias, peepholes, [ACTIVATIONS[key.lower()] for key in names], rounded)
    steps = require_steps(count := x.shape[0])
    order = steps[::-1] if reverse and not isinstance(count, Size) else steps
    x = control.at_most_steps(x, 0, reverse, name) if isinstance(count, Size) else x
    block = BLOCK if len(steps) > MANY_STEPS else MANY_STEPS
    blocks = [x] if len(steps) <= block else [ops.strided_slice(x, [slice(t, t + block)], name) for t in steps[::block]]
    products = [matmul(part, w, transpose_b=True, name=name) for part in blocks]
    given = [elementwise(arith.add, product, input_bias, name=name) for product in products]
    lengths = node.input("sequence_lens")
    outputs, history = [], [state]
    for taken, row in enumerate(order):
        time = count - 1 - taken if reverse else taken
        fresh = step(cell, step_of(given[row // block], 0, row % block, name), state)
        if lengths is None:
            state, output = fresh, fresh[0]
        else:
            state = [_while_running(lengths, time, new, old) for new, old in zip(fresh, state)]
            output = _while_running(lengths, time, fresh[0], None)
        outputs.append(output)
        history.append(state)
    return control.counted_steps(outputs, count, 0, reverse, name), control.state_after(history, count, name)


def _while_running(lengths: Tensor, time: int, new: Tensor, old: Tensor | None) -> Tensor:
    def element(n: Expr, j: Expr) -> Expr:
        return arith.select(lengths[n] > time, new[n, j], 0 if old is None else old[n, j])

    return compute(new.shape, element, new.name)
