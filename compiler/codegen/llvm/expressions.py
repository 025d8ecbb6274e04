"""Evaluates the loop IR's expressions, in one lane or in all of a vector loop's."""

from dataclasses import dataclass

from compiler.codegen.llvm import dots as instructions
from compiler.codegen.llvm import nibbles, operations
from compiler.codegen.llvm.function import Function, Value, constant, element_type
from compiler.codegen.llvm.indices import FOLDS, Index, lanewise, materialise, weighted_sum
from compiler.codegen.llvm.memory import Memory
from compiler.ir import arith, dots
from compiler.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, UINT8, DType
from compiler.ir.expr import Const, Expr, Linear, Load, Op, Var
from compiler.ir.index import stride
from compiler.ir.saturation import saturated_source
from compiler.targets import Target


@dataclass(frozen=True, eq=False)
class Guard:
    """What must hold for an access to happen: its own condition and those of `outer`."""

    condition: Value
    outer: "Guard | None" = None


class Evaluator:
    def __init__(self, function: Function, memory: Memory, target: Target) -> None:
        self.f, self.memory, self.target = function, memory, target
        self._is_x86 = "sse2" in target.features
        self.indices: dict[Var, Index] = {}
        self.values: dict[Var, Value] = {}
        self.unrolled: tuple[Var, ...] = ()  # the enclosing unrolled loops whose every iteration gets this far
        self._done: dict[tuple[Expr, Guard | None], Value] = {}
        self._risky: dict[Expr, bool] = {}

    def begin_statement(self) -> None:
        self._done.clear()

    def narrow(self, guard: Guard | None, condition: Value) -> Guard:
        return Guard(operations.logic(self.f, "and", guard.condition, condition) if guard else condition, guard)

    def _needs_guard(self, node: Expr) -> bool:
        """Whether it has a load that ranges alone do not keep within its buffer."""
        if (risky := self._risky.get(node)) is None:
            risky = self._risky[node] = _may_stray(node) or any(map(self._needs_guard, node.args))
        return risky

    def value(self, node: Expr, guard: Guard | None) -> Value:
        if isinstance(node, Const):
            bits = node.dtype.bit_pattern(node.value) if node.dtype.is_narrow_float else node.value
            return constant(element_type(node.dtype), bits)
        if node.dtype is INDEX:
            return self._whole(node, self.index(node, guard))
        return self.values[node] if isinstance(node, Var) else self._once(node, guard)

    def _once(self, node: Expr, guard: Guard | None) -> Value:
        """A value from under a weaker guard serves as well, which keeps nested selects from multiplying the work."""
        guard = guard if guard and self._needs_guard(node) else None
        weaker = guard
        while (found := self._done.get((node, weaker))) is None and weaker is not None:
            weaker = weaker.outer
        if found is None:
            found = self._done[node, guard] = self._compute(node, guard)
        return found

    def index(self, node: Expr, guard: Guard | None) -> Index:
        if isinstance(node, Var):
            return self.indices[node]
        if isinstance(node, Linear):
            return weighted_sum([(self.index(atom, guard), weight) for atom, weight in node.terms], node.offset)
        if isinstance(node, Const):
            return Index((), (node.value,))
        atom = self._once(node, guard)
        return Index((), atom.known) if atom.known else Index(((atom, 1),))

    def _whole(self, node: Expr, index: Index) -> Value:
        return materialise(self.f, index, _index_type(index.lanes, node))

    def _compute(self, node: Expr, guard: Guard | None) -> Value:
        match node:
            case Load():
                return self._load(node, guard if _may_stray(node) else None, guard)
            case Op("select", (condition, a, b)):
                return self._select(node, self.value(condition, guard), a, b, guard)
            case Op("cast") if rounded := self._rounded(node, guard):
                return rounded
            case Op("cast", (operand,)):
                value = self.value(operand, guard)
                return operations.cast(self.f, self.target, value, operand.dtype, node.dtype)
            case Op("size", (element, low, high)):
                return self.value(arith.clamp(arith.cast(element, INDEX), low, high), None)
            case Op("bitcast", (operand,)):
                return self.f.convert("bitcast", self.value(operand, guard), element_type(node.dtype))
            case Op("word"):
                return self.f.convert("bitcast", self._word(node, guard), element_type(node.dtype))
            case Op("add" | "mul") if product := self._narrow_product(node, guard):
                return product
            case Op(op, (a, b)) if a.dtype is INDEX:
                return self._on_indices(node, op, self.index(a, guard), self.index(b, guard))
            case Op("min" | "max" as op, args) if node.dtype.is_float and any(map(_is_number, args)):
                values = [self.value(arg, guard) for arg in sorted(args, key=_is_number, reverse=True)]
                return operations.operate(self.f, self.target, f"bound_{op}", node.dtype, values)
            case Op(op, args):
                values = [self.value(arg, guard) for arg in args]
                return operations.operate(self.f, self.target, op, args[0].dtype, values)
        raise TypeError(f"{type(node).__name__} cannot appear in the loop IR")

    def _rounded(self, node: Op, guard: Guard | None) -> Value | None:
        """Casts of a float32 that is rounded to an integer, in fewer instructions than their parts would take."""
        match node.args[0]:
            case Op("cast", (whole,)) as byte if (node.dtype, whole.dtype) == (FLOAT32, INT32):
                if (steps := saturated_source(byte)) is None:
                    return None
                low, high = byte.dtype.limits  # with a bound of 0, LLVM would make two instructions of the maximum
                return self.value(arith.apply("round", arith.clamp(steps, low + 0.25, high)), guard)
            case Op("round", (source,)) if self._is_x86 and (source.dtype, node.dtype) == (FLOAT32, INT32):
                return operations.nearest_integer(self.f, self.value(source, guard))
        if self._is_x86 and (steps := _saturated(node)) is not None:
            return operations.saturated(self.f, self.value(steps, guard), node.dtype)
        return None

    def _word(self, node: Op, guard: Guard | None) -> Value:
        f, count, first = self.f, len(node.args), dots.neighbours(node)
        if first is None or (index := self.index(first.index, guard)).scattered:
            return instructions.word(f, [self.value(part, guard) for part in node.args])
        condition = guard.condition if guard and self._needs_guard(node) else None
        is_run = index.offsets == tuple(range(index.offsets[0], index.offsets[0] + count * index.lanes, count))
        if is_run and first is node.args[0] and (condition is None or condition.lanes == 1):
            return self.memory.load_words(first.buffer, index, condition)
        lanes = max(index.lanes, condition.lanes if condition else 1)
        if condition and condition.lanes > 1:
            condition = f.shuffle(condition, None, [lane // count for lane in range(lanes * count)])
        offsets = [offset + step for offset in index.offsets * (lanes // index.lanes) for step in range(count)]
        parts = self.memory.load(first.buffer, Index(index.terms, tuple(offsets)), condition)
        parts = f.resize(parts, element_type(node.args[0].dtype), first.dtype.is_signed)
        return instructions.recast(f, parts, "i32", lanes)

    def _narrow_product(self, node: Op, guard: Guard | None) -> Value | None:
        """With one instruction for several products, or a quicker one for factors of 16 bits."""
        f, target, (first, term) = self.f, self.target, node.args

        def values(*operands: Expr) -> list[Value]:
            return [self.value(operand, guard) for operand in operands]

        if node.op == "mul":
            short = node.dtype is INT32 and all(arith.holds(DType.INT16, factor) for factor in node.args)
            if not (short and self._is_x86 and max(first.lo, term.lo) >= 0):
                return None
            factors = f.align(*values(first, term))  # the upper half of one is 0
            return instructions.of_pairs(f, target, *factors) if factors[0].lanes >= 4 else None
        if (found := dots.find_bytes(term)) and instructions.takes_bytes(target, found[2]):
            return instructions.add_bytes(f, target, found[2], *values(first, *found[:2]))
        if "avx512bf16" in target.features and (pairs := dots.find_bfloats(term)):
            return instructions.add_bfloats(f, *values(first, *pairs))
        if self._is_x86 and (pairs := dots.find_pairs(node)):
            return instructions.of_pairs(f, target, *values(*pairs))
        return None

    def _on_indices(self, node: Expr, op: str, a: Index, b: Index) -> Value:
        if not a.terms and not b.terms:
            return constant(element_type(node.dtype), *lanewise(FOLDS[op], a.offsets, b.offsets))
        element = _index_type(max(a.lanes, b.lanes), node, *node.args)
        divides = op in ("floordiv", "floormod")
        if divides and _index_type(2, *node.args) == "i32":
            element = "i32"  # division by a constant then takes one short multiplication
        signed = not divides or any(arg.lo < 0 for arg in node.args)
        return operations.on_integers(self.f, op, signed, *[materialise(self.f, x, element) for x in (a, b)])

    def _select(self, node: Expr, condition: Value, a: Expr, b: Expr, guard: Guard | None) -> Value:
        if condition.known and condition.lanes == 1:
            return self.value(a if condition.known[0] else b, guard)
        arms = []
        for arm, holds in ((a, True), (b, False)):
            inner = guard
            if self._needs_guard(arm):
                inner = self.narrow(guard, condition if holds else operations.logic(self.f, "not", condition))
            if holds and _is_zero(b) and isinstance(a, Load) and _may_stray(a):
                return self._load(a, inner, inner)  # a guarded load gives the zero itself
            value = self.value(arm, inner)
            arms.append(operations.cast(self.f, self.target, value, INDEX, INT64) if node.dtype is INDEX else value)
        return self.f.select(condition, *arms)

    def _load(self, node: Load, own: Guard | None, guard: Guard | None) -> Value:
        index = self.index(node.index, guard)
        if node.dtype.is_nibble:
            return nibbles.load(self.memory, node.buffer, index, own.condition if own else None)
        if own is None and not (guard and self._needs_guard(node)) and self.memory.transposable(index):
            for var in self.unrolled:
                (step,) = self.indices[var].offsets
                if step < var.extent // 4 * 4 and stride(node.index, var) == 1:
                    return self.memory.load_column(node.buffer, index, step % 4)
        return self.memory.load(node.buffer, index, own.condition if own else None)


def _may_stray(node: Expr) -> bool:
    return isinstance(node, Load) and not 0 <= node.index.lo <= node.index.hi < node.buffer.size


def _saturated(node: Expr) -> Expr | None:
    """As `saturated_source`, where a NaN may give the lowest byte."""
    source = saturated_source(node)
    return source if source is not None and (node.dtype is UINT8 or node.args[0].dtype is INT32) else None


def _is_zero(node: Expr) -> bool:
    return isinstance(node, Const) and (node.dtype is BOOL or repr(node.value)[0] != "-") and node.value == 0


def _index_type(lanes: int, *nodes: Expr) -> str:
    """Vectors of indices are narrow where their ranges allow, so that they fill no more registers than float32 does."""
    return "i32" if lanes > 1 and all(node.lo >= -(2**31) and node.hi < 2**31 for node in nodes) else "i64"


def _is_number(node: Expr) -> bool:
    """Whether it is a scalar constant, such as a clip's bound, which is never NaN."""
    node = node.args[0] if isinstance(node, Op) and node.op == "cast" else node
    return isinstance(node, Load) and node.buffer.constant and node.buffer.size == 1
