"""Writes one LLVM function. Equal instructions are written once, outside every loop that they do not depend on.

Doing that here leaves LLVM almost nothing to optimise, which is most of what makes a candidate quick to compile.
"""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

from compiler.ir.dtype import BOOL, FLOAT32, FLOAT64, DType

Line = tuple[str, int]  # text, and the line of the loop IR that it comes from, or 0

_NATIVE_TYPES = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """A narrow float travels as its bits, since not every target has instructions for it."""
    return _NATIVE_TYPES.get(dtype) or ("i32" if dtype.is_nibble else f"i{dtype.bits}")


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    """An operand. One lane means a scalar, which stands for the same value in every lane."""

    text: str
    element: str
    lanes: int = 1
    depth: int = 0  # of the scope that defines it
    known: tuple[Any, ...] | None = None  # a constant's lanes

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type as the name of an intrinsic spells it."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.element} {self.text}" if self.lanes == 1 else f"<{self.lanes} x {self.element}> {self.text}"


def _literal(element: str, number: float) -> str:
    if element == "i64" and number < 2**63:
        return str(int(number))
    if element in ("float", "double"):
        rounded = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
        return "0x" + struct.pack(">d", rounded).hex().upper()
    if element == "i1":
        return "true" if number else "false"
    half = 1 << int(element[1:]) - 1
    return str((int(number) + half) % (2 * half) - half)


def constant(element: str, *numbers: float) -> Value:
    """A scalar, or one number for each lane."""
    if len(set(numbers)) == 1:
        return Value(_literal(element, numbers[0]), element, known=numbers[:1])
    listed = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
    return Value(f"<{listed}>", element, len(numbers), known=numbers)


@dataclass
class _Scope:
    floor: int  # the outermost depth that an instruction may move to: nothing leaves the arm of a branch
    lines: list[Line] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Function:
    def __init__(self, declarations: dict[str, None]) -> None:
        self.ir_line = 0
        self._declarations = declarations
        self._scopes = [_Scope(0)]
        self._numbered: dict[Hashable, Value] = {}
        self._parts: dict[tuple[str, Value], tuple[Value, Value]] = {}  # of `joined`: a vector and a scalar
        self._count = 0

    @property
    def lines(self) -> list[Line]:
        return self._scopes[0].lines

    def declare(self, line: str) -> None:
        self._declarations[line] = None

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}.{self._count}"

    def effect(self, text: str) -> None:
        self._scopes[-1].lines.append((f"  {text}", self.ir_line))

    def _label(self, name: str) -> None:
        self._scopes[-1].lines.append((f"{name}:", self.ir_line))

    def define(self, element: str, lanes: int, text: str, *operands: Value, version: int | None = None) -> Value:
        """The result of an instruction that cannot trap. A read gives its memory's `version`, and stays where it is."""
        key = text if version is None else (text, version)
        if (value := self._numbered.get(key)) is None:
            depth = len(self._scopes) - 1
            if version is None:
                depth = max([self._scopes[-1].floor, *[operand.depth for operand in operands]])
            value = self._numbered[key] = Value("%" + self._name("v"), element, lanes, depth)
            self._scopes[depth].lines.append((f"  {value.text} = {text}", self.ir_line))
            self._scopes[depth].keys.append(key)
        return value

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Saves working out again a value that takes several instructions, for as long as it is in scope."""
        if (value := self._numbered.get(key)) is None:
            value = self._numbered[key] = compute()
            self._scopes[value.depth].keys.append(key)
        return value

    @contextmanager
    def _scope(self, floor: int) -> Iterator[list[Line]]:
        scope = _Scope(floor)
        self._scopes.append(scope)
        yield scope.lines
        self._scopes.pop()
        for key in scope.keys:
            del self._numbered[key]

    @contextmanager
    def loop(self, stem: str, count: Value) -> Iterator[Value]:
        """Runs its body `count` times, which must be at least once."""
        name, ir_line = self._name(stem), self.ir_line
        with self._scope(self._scopes[-1].floor) as body:
            yield Value(f"%{name}", "i64", depth=len(self._scopes) - 1)
        self.ir_line = ir_line
        self._jump(f"{name}.enter")
        self._jump(f"{name}.body")
        self.effect(f"%{name} = phi i64 [0, %{name}.enter], [%{name}.next, %{name}.latch]")
        self._scopes[-1].lines.extend(body)
        self._jump(f"{name}.latch")
        self.effect(f"%{name}.next = add nuw nsw i64 %{name}, 1")
        self.effect(f"%{name}.done = icmp eq i64 %{name}.next, {count.text}")
        self.effect(f"br i1 %{name}.done, label %{name}.exit, label %{name}.body")
        self._label(f"{name}.exit")

    def _jump(self, label: str) -> None:
        self.effect(f"br label %{label}")
        self._label(label)

    def branch(self, condition: Value) -> Iterator[bool]:
        """Both arms in turn: `for holds in function.branch(condition): ...`."""
        name = self._name("if")
        self.effect(f"br {condition}, label %{name}.then, label %{name}.else")
        for holds, arm in ((True, "then"), (False, "else")):
            self._label(f"{name}.{arm}")
            with self._scope(len(self._scopes)) as body:
                yield holds
            self._scopes[-1].lines.extend(body)
            self.effect(f"br label %{name}.end")
        self._label(f"{name}.end")

    def spread(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane."""
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return Value(f"splat ({value})", value.element, lanes, known=value.known * lanes)
        return self.once((value, lanes), lambda: self.shuffle(self.insert(None, value, 0, lanes), None, [0] * lanes))

    def align(self, *operands: Value | float) -> list[Value]:
        """The operands with equally many lanes. A number takes the first value's type."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(value.lanes for value in values)
        return [self.spread(x if isinstance(x, Value) else constant(values[0].element, x), lanes) for x in operands]

    def binary(self, opcode: str, a: Value | float, b: Value | float) -> Value:
        if not (isinstance(a, Value) and isinstance(b, Value) and a.lanes == b.lanes):
            a, b = self.align(a, b)
        element = "i1" if opcode.startswith(("icmp", "fcmp")) else a.element
        return self.define(element, a.lanes, f"{opcode} {a}, {b.text}", a, b)

    def joined(self, opcode: str, a: Value, b: Value) -> Value:
        """The `and` or `or` of conditions. All the scalars in a chain of them meet first, and are spread once.

        Given two spread conditions in one chain, LLVM 22 can lose one of them on AVX-512.
        """
        parts = [part for operand in (a, b) for part in self._parts.get((opcode, operand), (operand,))]
        vectors, scalars = ([part for part in parts if (part.lanes > 1) == wide] for wide in (True, False))
        if not vectors or not scalars:
            return self.binary(opcode, a, b)
        vector, scalar = (reduce(partial(self.binary, opcode), group) for group in (vectors, scalars))
        result = self.binary(opcode, vector, scalar)
        self._parts[opcode, result] = (vector, scalar)
        return result

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.define(element, value.lanes, f"{opcode} {value} to {vector_type(element, value.lanes)}", value)

    def resize(self, value: Value, element: str, signed: bool) -> Value:
        """An integer in another width."""
        wider = int(element[1:]) > int(value.element[1:])
        return self.convert(("sext" if signed else "zext") if wider else "trunc", value, element)

    def select(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        a, b = self.align(a, b)
        if condition.lanes > 1:
            a, b = self.spread(a, condition.lanes), self.spread(b, condition.lanes)
        return self.define(a.element, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def call_text(self, result: str, name: str, *operands: Value) -> str:
        self.declare(f"declare {result} @{name}({', '.join(operand.type for operand in operands)})")
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def intrinsic(self, name: str, *operands: Value | float) -> Value:
        """One whose operands and result all have one type."""
        values = self.align(*operands)
        first = values[0]
        text = self.call_text(first.type, f"llvm.{name}.{first.suffix}", *values)
        return self.define(first.element, first.lanes, text, *values)

    def extract(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.define(vector.element, 1, f"extractelement {vector}, i32 {lane}", vector)

    def insert(self, vector: Value | None, value: Value, lane: int, lanes: int) -> Value:
        vector = vector or Value("poison", value.element, lanes)
        return self.define(value.element, lanes, f"insertelement {vector}, {value}, i32 {lane}", vector, value)

    def pack(self, scalars: Sequence[Value]) -> Value:
        vector = None
        for lane, scalar in enumerate(scalars if len(scalars) > 1 else ()):
            vector = self.insert(vector, scalar, lane, len(scalars))
        return vector or scalars[0]

    def shuffle(self, a: Value, b: Value | None, picks: Sequence[int]) -> Value:
        """Lanes of `a` followed by `b`, by number."""
        if list(picks) == list(range(a.lanes)):
            return a
        b = b or Value("poison", a.element, a.lanes)
        mask = f"<{', '.join(f'i32 {pick}' for pick in picks)}>" if any(picks) else "zeroinitializer"
        return self.define(a.element, len(picks), f"shufflevector {a}, {b}, <{len(picks)} x i32> {mask}", a, b)

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one width end to end, the last repeated to make their number a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return vectors[0]

    def in_registers(self, most: int, instruction: Callable[..., Value], *operands: Value) -> Value:
        """An instruction that takes whole registers of 4 to `most` lanes, on any number of lanes."""
        values = self.align(*operands)
        lanes = values[0].lanes
        width = min(max(1 << (lanes - 1).bit_length(), 4), most)
        pieces = []
        for first in range(0, lanes, width):
            picks = [min(first + lane, lanes - 1) for lane in range(width)]
            parts = [self.shuffle(value, None, picks) if lanes > 1 else self.spread(value, width) for value in values]
            pieces.append(instruction(*parts))
        return self.shuffle(self.concatenate(pieces), None, range(lanes)) if lanes > 1 else self.extract(pieces[0], 0)
