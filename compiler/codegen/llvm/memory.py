"""Loads and stores: broadcast, contiguous, shuffled, transposed, gathered and masked."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, pairwise

from compiler.codegen.llvm.function import Function, Value, constant, element_type, vector_type
from compiler.codegen.llvm.indices import Index, materialise
from compiler.codegen.llvm.operations import logic
from compiler.ir.buffer import Buffer, Scope
from compiler.ir.dtype import BOOL, UINT8
from compiler.ir.loop import MOST_LANES
from compiler.targets import Target

_MOST_PIECES = 4  # of a strided load, before single elements are cheaper than shuffles
_ZEROS = Value("@.zeros", "ptr")
_STREAM_ALIGNMENT = 16
_CACHE_LINE = 64


def stored_type(buffer: Buffer) -> str:
    return "i8" if buffer.dtype is BOOL else element_type(buffer.dtype)


def _runs(offsets: Sequence[int]) -> list[range]:
    """The lanes, cut wherever their offsets are not consecutive."""
    cuts = [lane for lane in range(1, len(offsets)) if offsets[lane] != offsets[lane - 1] + 1]
    return [range(first, end) for first, end in pairwise([0, *cuts, len(offsets)])]


def _pieces(offsets: Sequence[int]) -> tuple[int, list[int]]:
    """The width and starts of loads that cover `offsets`, and reach neither below the least nor above the greatest."""
    span = max(offsets) - min(offsets) + 1
    width = 1 << min(span, len(offsets)).bit_length() - 1
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(min(offset, max(offsets) + 1 - width))
    return width, starts


class Memory:
    """A guard is a condition, for each lane or for all. Where it fails, a buffer is not touched and a load gives 0."""

    def __init__(self, function: Function, written: frozenset[Buffer], target: Target) -> None:
        self.f = function
        self._register_bytes = 64 if "avx512f" in target.features else 32
        self.streaming = False
        self._clock = count(1)
        self._versions = dict.fromkeys(written, 0)

    def forget(self) -> None:
        """At the top of a loop: an earlier iteration may have changed whatever the launch writes."""
        self._versions = dict.fromkeys(self._versions, next(self._clock))

    def _offset(self, buffer: Buffer, pointer: Value, offset: Value) -> Value:
        if offset.known == (0,):
            return pointer
        text = f"getelementptr {stored_type(buffer)}, {pointer}, {offset}"
        return self.f.define("ptr", offset.lanes, text, pointer, offset)

    def address(self, buffer: Buffer, index: Index, offset: int) -> Value:
        """Of the element at the index's run-time terms plus `offset`."""
        base = self.f.once((buffer.name, buffer.dtype, index.terms), lambda: self._base(buffer, index))
        return self._offset(buffer, base, constant("i64", offset))

    def _base(self, buffer: Buffer, index: Index) -> Value:
        pointer = Value(f"%{buffer.name}", "ptr")
        for depth in sorted({value.depth for value, _ in index.terms}):
            terms = tuple(term for term in index.terms if term[0].depth == depth)
            pointer = self._offset(buffer, pointer, materialise(self.f, Index(terms)))
        return pointer

    def _read(self, buffer: Buffer, pointer: Value, lanes: int, guard: Value | None = None, element: str = "") -> Value:
        element, version = element or stored_type(buffer), self._versions.get(buffer, 0)
        if guard is not None and guard.lanes > 1:
            if lanes * buffer.dtype.bytes > self._register_bytes:
                guard = self._opaque(guard)
            zeros = self.f.spread(constant(element, 0), lanes)
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            text = self.f.call_text(zeros.type, name, pointer, constant("i32", buffer.dtype.bytes), guard, zeros)
            return self.f.define(element, lanes, text, version=version)
        if guard is not None:
            self.f.declare(f"{_ZEROS.text} = private constant [{MOST_LANES} x i64] zeroinitializer, align 64")
            pointer = self.f.select(guard, pointer, _ZEROS)
        text = f"load {vector_type(element, lanes)}, {pointer}, align {buffer.dtype.bytes}"
        return self.f.define(element, lanes, text, version=version)

    def _opaque(self, guard: Value) -> Value:
        """When LLVM 22 splits a masked load, a half whose mask it finds constant may lose the mask, or abort LLVM."""
        f, bits = self.f, self._bits(guard)
        wide = bits if guard.lanes == 64 else f.convert("zext", bits, "i64")
        hidden = f.define("i64", 1, f'call i64 asm "", "=r,0"({wide})', wide)
        bits = hidden if guard.lanes == 64 else f.convert("trunc", hidden, bits.element)
        return f.define("i1", guard.lanes, f"bitcast {bits} to {guard.type}", bits)

    def _loaded(self, buffer: Buffer, value: Value) -> Value:
        return self.f.binary("icmp ne", value, 0) if buffer.dtype is BOOL else value

    def load(self, buffer: Buffer, index: Index, guard: Value | None) -> Value:
        if index.lanes == 1 and guard is not None and guard.lanes > 1:
            value = self._read(buffer, self.address(buffer, index, index.offsets[0]), 1, self._any(guard))
            return self._loaded(buffer, self.f.select(guard, value, 0))
        if index.scattered:
            return self._loaded(buffer, self._gather(buffer, index, guard))
        if len(_runs(index.offsets)) == 1:
            pointer = self.address(buffer, index, index.offsets[0])
            return self._loaded(buffer, self._read(buffer, pointer, index.lanes, guard))
        return self._loaded(buffer, self._strided(buffer, index, guard))

    def load_words(self, buffer: Buffer, index: Index, guard: Value | None) -> Value:
        """A run of narrow elements as i32. The guard is for all lanes."""
        return self._read(buffer, self.address(buffer, index, index.offsets[0]), index.lanes, guard, "i32")

    def _strided(self, buffer: Buffer, index: Index, guard: Value | None) -> Value:
        offsets = index.offsets
        width, starts = _pieces(offsets)
        masked = guard is not None and guard.lanes > 1
        if len(starts) > min(_MOST_PIECES, len(offsets) // 2) or (masked and len(set(offsets)) < len(offsets)):
            return self._gather(buffer, index, guard)
        pieces = []
        for start in starts:
            mask = guard
            if guard is not None and masked:
                lanes = [offsets.index(at) if at in offsets else guard.lanes for at in range(start, start + width)]
                mask = self.f.shuffle(guard, self.f.spread(constant("i1", False), guard.lanes), lanes)
            pieces.append(self._read(buffer, self.address(buffer, index, start), width, mask))
        holders = [next(n for n, start in enumerate(starts) if offset < start + width) for offset in offsets]
        picks = [n * width + offset - starts[n] for n, offset in zip(holders, offsets)]
        return self.f.shuffle(self.f.concatenate(pieces), None, picks)

    def _lane_addresses(self, buffer: Buffer, index: Index, lanes: int) -> list[Value]:
        offsets = index.offsets * (lanes // len(index.offsets))
        own = [tuple((self.f.extract(value, lane), weight) for value, weight in index.terms) for lane in range(lanes)]
        return [self.address(buffer, Index(terms), offset) for terms, offset in zip(own, offsets)]

    def _gather(self, buffer: Buffer, index: Index, guard: Value | None) -> Value:
        """One element at a time, which on most processors is as quick as their gather instruction."""
        pointers = self._lane_addresses(buffer, index, index.lanes)
        guards = [guard and self.f.extract(guard, lane) for lane in range(index.lanes)]
        return self.f.pack([self._read(buffer, pointer, 1, own) for pointer, own in zip(pointers, guards)])

    @staticmethod
    def transposable(index: Index) -> bool:
        return not index.scattered and index.lanes in (4, 8, 16) and len(_pieces(index.offsets)[1]) > 2

    def load_column(self, buffer: Buffer, index: Index, column: int) -> Value:
        """One of four loads whose indices follow each other, which all get their lanes from one transposition.

        Every shuffle stays within groups of four lanes, where all vector units have a cheap instruction for it.
        """
        f, lanes = self.f, index.lanes
        rows = [self._read(buffer, self.address(buffer, index, offset - column), 4) for offset in index.offsets]
        a, b, c, d = [f.concatenate(rows[first::4]) for first in range(4)]
        half, side = column // 2 * 2, column % 2 * 2
        interleave = [g + pick for g in range(0, lanes, 4) for pick in (half, lanes + half, half + 1, lanes + half + 1)]
        join = [g + pick for g in range(0, lanes, 4) for pick in (side, side + 1, lanes + side, lanes + side + 1)]
        return self._loaded(buffer, f.shuffle(f.shuffle(a, b, interleave), f.shuffle(c, d, interleave), join))

    def _bits(self, guard: Value) -> Value:
        return self.f.define(f"i{guard.lanes}", 1, f"bitcast {guard} to i{guard.lanes}", guard)

    def _any(self, guard: Value) -> Value:
        return self.f.binary("icmp ne", self._bits(guard), 0)

    def store(self, buffer: Buffer, index: Index, value: Value, mask: Value | None) -> None:
        self._store(buffer, index, value, mask)
        self._versions[buffer] = next(self._clock)

    def _store(self, buffer: Buffer, index: Index, value: Value, mask: Value | None) -> None:
        f = self.f
        lanes = max(index.lanes, value.lanes, mask.lanes if mask else 1)
        value = f.spread(f.resize(value, "i8", signed=False) if buffer.dtype is BOOL else value, lanes)
        runs = [] if index.scattered or len(index.offsets) < lanes else _runs(index.offsets)
        if mask is None and 1 < len(runs) <= lanes // 4:
            for run in runs:
                part = f.shuffle(value, None, run) if len(run) > 1 else f.extract(value, run.start)
                self._write(buffer, self.address(buffer, index, index.offsets[run.start]), part)
            return
        if len(runs) != 1:
            for lane, pointer in enumerate(self._lane_addresses(buffer, index, lanes)):
                for active in f.branch(f.extract(mask, lane)) if mask else [True]:
                    if active:
                        self._write(buffer, pointer, f.extract(value, lane))
            return
        pointer = self.address(buffer, index, index.offsets[0])
        if mask is None:
            self._write(buffer, pointer, value)
        elif buffer.scope is Scope.LOCAL and not index.terms and 0 <= index.offsets[0] <= buffer.size - lanes:
            self._write(buffer, pointer, f.select(mask, value, self._read(buffer, pointer, lanes)))  # stays a register
        else:
            # A masked store is slow on many processors, and most masks have every lane set.
            for partial in f.branch(logic(f, "not", f.binary("icmp eq", self._bits(mask), -1))):
                if partial:
                    operands = (value, pointer, constant("i32", buffer.dtype.bytes), mask)
                    f.effect(f.call_text("void", f"llvm.masked.store.{value.suffix}.p0", *operands))
                else:
                    self._write(buffer, pointer, value)

    def _write(self, buffer: Buffer, pointer: Value, value: Value) -> None:
        f, plain = self.f, f"store {value}, {pointer}, align {buffer.dtype.bytes}"
        if (
            not self.streaming
            or buffer.scope is not Scope.GLOBAL
            or value.lanes * buffer.dtype.bytes % _STREAM_ALIGNMENT
        ):
            f.effect(plain)
            return
        low = f.binary("and", f.convert("ptrtoint", pointer, "i64"), _STREAM_ALIGNMENT - 1)
        for aligned in f.branch(f.binary("icmp eq", low, 0)):
            f.effect(
                f"store {value}, {pointer}, align {_STREAM_ALIGNMENT}, !nontemporal !{{i32 1}}" if aligned else plain
            )

    def prefetch(self, buffer: Buffer, index: Index, level: int) -> None:
        """Into the cache of that level. It cannot fault, wherever it points."""
        if buffer.dtype.is_nibble:
            buffer, index = (
                replace(buffer, dtype=UINT8),
                Index(((self.f.binary("ashr", materialise(self.f, index), 1), 1),)),
            )
        read, locality, data = constant("i32", 0), constant("i32", 4 - level), constant("i32", 1)
        for offset in () if index.scattered else index.offsets[:: _CACHE_LINE // buffer.dtype.bytes]:
            pointer = self.address(buffer, index, offset)
            self.f.effect(self.f.call_text("void", "llvm.prefetch.p0", pointer, read, locality, data))
