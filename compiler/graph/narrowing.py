"""What stays float32 under a narrow precision: by structure, and by the user's patterns.

Everything else is rounded where it is stored and where it enters a contraction. Nothing saturates, so a value that
does not fit becomes infinite and shows.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from compiler.findings import Code, Finding, finding
from compiler.graph.traits import is_contraction, is_view
from compiler.ir.choice import is_choice
from compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from compiler.ir.expr import Const, Expr, Op, Read, Reduce
from compiler.ir.index import volume
from compiler.ir.rewrite import nodes
from compiler.ir.tensor import Tensor
from compiler.targets import Precision

# Their result follows their operand's absolute value, of which a narrow type keeps little: 2,049 rounds to 2,048,
# and in bfloat16 257 to 256.
_PERIODIC = frozenset({"sin", "cos", "tan", "rem"})
_STEPS = frozenset({"floor", "ceil", "round", "trunc"})
_GROWING = frozenset({"exp", "expm1", "sinh", "cosh", "pow"})
NARROW_TYPES: dict[Precision | None, DType] = {"fp16": FLOAT16, "bf16": BFLOAT16}
_FEW_TERMS = 16  # a contraction this short, such as positions times frequencies, gains nothing from tensor cores

ANGLE, INTEGER, SQUARE, MASK, ORDER, SCORE = (
    "angles and coordinates",
    "values made from integers",
    "squares and exponentials before a sum",
    "values that a huge constant or a mask is part of",
    "the order of scores and the overlap of boxes",
    "the scores of a softmax",
)


def matches(name: str | None, patterns: Iterable[str]) -> bool:
    return name is not None and any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Narrowing:
    """For normalised tensors, producers first."""

    def __init__(self, order: Sequence[Tensor], dtype: DType, keep: Sequence[str] = ()) -> None:
        self.dtype, self._order = dtype, order
        self._shallow = self._forward(lambda t, done: not _is_deep(t) and all(p in done for p in t.producers))
        angles, huge = self._angles(), self._huge()
        self._reasons = {
            **dict.fromkeys(self._before_softmaxes() if dtype is BFLOAT16 else (), SCORE),
            **dict.fromkeys(self._before_choices(), ORDER),
            **dict.fromkeys(self._from_integers(), INTEGER),
            **dict.fromkeys(self._before_sums(), SQUARE),
            **dict.fromkeys(huge | self._masked_by_inputs(), MASK),
            **dict.fromkeys(angles, ANGLE),
        }
        in_nodes = {tensor for tensor in order if tensor.body is not None and matches(tensor.origin.node, keep)}
        named = in_nodes | {tensor for tensor in order if matches(tensor.name, keep)}
        operands = {producer for tensor in in_nodes for producer in tensor.producers}
        self._asked = self._backward(named | operands, is_view)
        exact = self._forward(lambda t, done: t in named or t in huge or (is_view(t) and _reads_any(t, done)))
        self._unrounded = (
            in_nodes | (angles & self._shallow) | {t for t in order if not exact.isdisjoint(operands_of(t))}
        )

    def may_store(self, tensor: Tensor) -> bool:
        """Whether a float32 intermediate may be stored in the narrow type."""
        return tensor not in self._reasons and tensor not in self._asked

    def may_round(self, contraction: Tensor) -> bool:
        """Whether its operands may be rounded to the narrow type."""
        return contraction not in self._unrounded

    def notes(self, spared: Sequence[Tensor]) -> list[Finding]:
        """One for each reason of structure that kept some of these tensors, or their operands, from being rounded."""
        grouped: dict[str, list[Tensor]] = {}
        for tensor in dict.fromkeys(spared):
            causes = (self._reasons.get(one) for one in (tensor, *tensor.producers))
            if tensor not in self._asked and (reason := next(filter(None, causes), None)):
                grouped.setdefault(reason, []).append(tensor)
        notes = []
        for reason, (first, *others) in grouped.items():
            message = f"{first.name}{f' and {len(others):,} more stay' if others else ' stays'} in float32"
            message += f", since {self.dtype} would damage {reason}."
            notes.append(finding(Code.PRECISION, message, "", first.origin, "note"))
        return notes

    def _forward(self, holds: Callable[[Tensor, set[Tensor]], bool]) -> set[Tensor]:
        found: set[Tensor] = set()
        for tensor in self._order:
            if holds(tensor, found):
                found.add(tensor)
        return found

    def _backward(self, start: Iterable[Tensor], through: Callable[[Tensor], bool]) -> set[Tensor]:
        found = set(start)
        for tensor in reversed(self._order):
            if tensor in found and through(tensor):
                found.update(tensor.producers)
        return found

    def _operands_of(self, is_wanted: Callable[[Op], bool]) -> set[Tensor]:
        """The tensors that some operations read, directly or within one expression."""
        bodies = (tensor.body for tensor in self._order if tensor.body is not None)
        operations = [node for body in bodies for node in nodes(body) if isinstance(node, Op) and is_wanted(node)]
        return {node.tensor for node in nodes(*operations) if isinstance(node, Read)}

    def _angles(self) -> set[Tensor]:
        """What feeds a periodic function or an index, back to the inputs if no deep contraction lies between."""

        def is_step(op: Op) -> bool:
            return op.args[0].dtype.is_float and (
                op.op in _STEPS or (op.op == "cast" and op.dtype.bits > 8 and op.dtype.is_integer)
            )

        periodic = self._operands_of(lambda op: op.op in _PERIODIC and op.dtype.is_float)
        coordinates = self._operands_of(is_step) & self._shallow
        return self._backward(periodic | coordinates, lambda tensor: tensor in self._shallow or is_view(tensor))

    def _from_integers(self) -> set[Tensor]:
        """Positions, counts and lengths as floats, until they meet other data."""

        def holds(tensor: Tensor, done: set[Tensor]) -> bool:
            if tensor.body is None or tensor not in self._shallow:
                return False
            casts = any(_widens_integer(node) for node in nodes(tensor.body))
            floats = [one for one in tensor.producers if one.dtype.is_float and one.data is None]
            return (casts or bool(floats)) and done.issuperset(floats)

        return self._forward(holds)

    def _before_choices(self) -> set[Tensor]:
        """Rounding makes ties of close scores, and the area of a box in pixels does not fit."""
        choices = [tensor for tensor in self._order if is_choice(tensor.body)]
        return self._backward(choices, lambda tensor: not is_contraction(tensor))

    def _before_softmaxes(self) -> set[Tensor]:
        """An exponential turns an absolute error into a relative one, and from 32 on bfloat16's steps are a quarter."""
        sums = [t for t in self._order if isinstance(t.body, Reduce) and t.body.reducer.name == "sum"]
        totals = [total for total in sums if not is_contraction(total)]
        terms = self._backward((one for total in totals for one in total.producers), is_view)
        raised = [tensor for tensor in (*totals, *terms) if _is_exponential(tensor.body)]
        scores = (one for tensor in raised for one in tensor.producers)
        return self._backward(scores, lambda tensor: not is_contraction(tensor))

    def _before_sums(self) -> set[Tensor]:
        """A sum of squares or exponentials fits where its terms do not."""
        sums = [t for t in self._order if isinstance(t.body, Reduce) and t.body.reducer.name == "sum"]
        terms = [producer for total in sums if not is_contraction(total) for producer in total.producers]
        summed = self._backward(terms, lambda tensor: not isinstance(tensor.body, Reduce))
        return self._carried(_grows, lambda tensor: tensor in summed and not isinstance(tensor.body, Reduce))

    def _huge(self) -> set[Tensor]:
        """What a constant beyond the narrow range may show in, such as scores plus a mask of -1e30."""
        least = self.dtype.largest / 2  # a mask at the type's very end overflows once a score is added

        def is_huge(node: Expr) -> bool:
            return isinstance(node, Const) and node.dtype.is_float and least <= abs(node.value) < np.inf

        tables = [
            t for t in self._order if t.data is not None and t.dtype.is_float and _largest_finite(t.data) >= least
        ]
        return self._carried(is_huge, lambda tensor: True, tables)

    def _masked_by_inputs(self) -> set[Tensor]:
        """A float input that is added on the way to a softmax may be a mask of any size."""
        exponents = self._operands_of(lambda op: op.op == "exp")
        scores = self._backward(exponents, lambda tensor: not is_contraction(tensor))
        inputs = [t for t in self._order if t.body is None and t.data is None and t.dtype.is_float]
        return self._carried(lambda node: False, scores.__contains__, inputs)

    def _carried(
        self, is_source: Callable[[Expr], bool], within: Callable[[Tensor], bool], sources: Iterable[Tensor] = ()
    ) -> set[Tensor]:
        """The sources, and the tensors that may be as large as one, up to the next contraction."""
        found = set(sources)
        for tensor in self._order:
            if tensor.body is not None and within(tensor) and not is_contraction(tensor):
                found.update([tensor] if _carries(tensor.body, found, is_source) else [])
        return found


def operands_of(contraction: Tensor) -> tuple[Tensor, ...]:
    match contraction.body:
        case Reduce(_, (Read(products),)):  # spelled as a tensor
            return products.producers
    return contraction.producers


def _is_deep(tensor: Tensor) -> bool:
    return is_contraction(tensor) and isinstance(tensor.body, Reduce) and volume(tensor.body.axes) > _FEW_TERMS


def _reads_any(tensor: Tensor, others: Collection[Tensor]) -> bool:
    return any(producer in others for producer in tensor.producers)


def _widens_integer(node: Expr) -> bool:
    """Bytes are exact in every float type."""
    source = node.args[0].dtype if isinstance(node, Op) and node.op == "cast" else node.dtype
    return node.dtype.is_float and source.is_integer and source.bits > 8


def _grows(node: Expr) -> bool:
    match node:
        case Op("mul", (Read(a, at), Read(b, other))):
            return a is b and at == other and node.dtype.is_float
        case Op(op, operands) if node.dtype.is_float:
            return op in _GROWING or (op == "mul" and operands[0] is operands[1])
    return False


def _is_exponential(body: Expr | None) -> bool:
    match body:
        case Reduce() | Op("select" | "cast"):
            return any(map(_is_exponential, body.args))
    return isinstance(body, Op) and body.op in ("exp", "exp2")


def _largest_finite(data: np.ndarray) -> float:
    if data.itemsize == 2:  # NumPy compares these slowly, but their bits are in the order of their sizes
        sizes, infinite = data.view(np.uint16) & 0x7FFF, np.array(np.inf, data.dtype).view(np.uint16)
        return float(np.max(sizes, initial=0, where=sizes < infinite).view(data.dtype))
    largest = float(max(data.max(initial=0), -data.min(initial=0)))
    return largest if np.isfinite(largest) else float(np.abs(data).max(initial=0, where=np.isfinite(data)))


def _carries(body: Expr, large: Collection[Tensor], is_source: Callable[[Expr], bool]) -> bool:
    """Whether the value may be as large as one of these tensors, or as a source within it."""
    found: set[Expr] = set()
    for node in nodes(body):
        match node:
            case Read(tensor):
                carried = tensor in large
            case Op("min" | "max", operands):  # a constant here is a bound, such as a clip's default
                carried = any(one in found and not _is_constant(one) for one in operands)
            case Op("div", (numerator, _)):
                carried = numerator in found
            case Op("add" | "sub" | "mul" | "fma" | "neg" | "abs" | "select" | "cast") | Reduce():
                carried = node.dtype.is_float and not found.isdisjoint(node.args)
            case _:
                carried = False
        if carried or is_source(node):
            found.add(node)
    return body in found


def _is_constant(node: Expr) -> bool:
    return isinstance(node, Const) or (
        isinstance(node, Read) and node.tensor.data is not None and node.tensor.size == 1
    )
