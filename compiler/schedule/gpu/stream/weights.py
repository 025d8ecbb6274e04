"""One product's weights in a thread's registers: how they get there, and how they become operands."""

from abc import ABC, abstractmethod
from functools import partial, reduce
from operator import or_
from typing import cast

from compiler.ir import arith, intrinsics, rewrite, words
from compiler.ir.builder import Builder
from compiler.ir.dtype import FLOAT32, DType
from compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Load
from compiler.ir.index import as_index, flatten
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads, substitute
from compiler.ir.tensor_cores import WARP
from compiler.schedule.gpu.access import vector_width
from compiler.schedule.gpu.fetch import fetch
from compiler.schedule.gpu.stream.coding import Coding, run_length
from compiler.schedule.gpu.stream.plan import BYTES, COLUMNS, QUAD, WORDS, Plan
from compiler.schedule.stages import ceil_div
from compiler.targets import Target

WORD = DType.UINT32


class Weights(ABC):
    """A thread holds 16 bytes for each slot and tile. They are used a piece at a time: see `Problem.piece`."""

    def __init__(self, builder: Builder, target: Target, plan: Plan, first_tile: Expr, lane: Expr) -> None:
        self.builder, self.target, self.plan, self.problem = builder, target, plan, plan.problem
        self.first_tile, self.lane, self.vector = first_tile, lane, plan.problem.vector
        self.on_cores = plan.problem.instruction(target) is not None

    def start(self) -> None:  # noqa: B027
        """Fetches what is the same at every step."""

    @abstractmethod
    def fetch(self, slot: Expr, tile: Expr, step: Expr) -> None: ...

    @abstractmethod
    def floats(self, slot: Expr, step: Expr, piece: Expr) -> Region:
        """A piece of each tile, one after another."""

    @abstractmethod
    def pairs(self, slot: Expr, step: Expr, piece: Expr) -> Region:
        """The same for the tensor cores: two in a word, in the order of `Problem.pairing`."""

    def _number(self, tile: Expr) -> Expr:
        return arith.minimum(self.first_tile + tile, ceil_div(self.problem.n.extent, COLUMNS) - 1)

    def _column(self, tile: Expr) -> Expr:
        """Past the edge, the last is repeated."""
        return arith.minimum(self._number(tile) * COLUMNS + self.lane // QUAD, self.problem.n.extent - 1)

    def _first(self, step: Expr) -> Expr:
        return (step * QUAD + self.lane % QUAD) * self.vector

    def _load_once(self, to: Region, first: Load) -> None:
        once = intrinsics.LOAD_ONCE if intrinsics.LOAD_ONCE.runs_on(self.target) else intrinsics.COPY
        self.builder.intrinsic(once, [to, Region(first.buffer, first.index, self.vector)])


class Plain(Weights):
    """Floats: from `packed`, or else from where they lie."""

    def __init__(
        self,
        builder: Builder,
        target: Target,
        plan: Plan,
        first_tile: Expr,
        lane: Expr,
        value: Expr,
        packed: Load | None,
    ) -> None:
        super().__init__(builder, target, plan, first_tile, lane)
        self.value, self.packed, dtype = value, packed, WORD if self.on_cores else value.dtype
        self.count = BYTES // dtype.bytes
        self.held = builder.allocate("weights", dtype, plan.depth * plan.tiles * self.count)

    def _place(self, slot: Expr, tile: Expr) -> Region:
        return Region(self.held, (slot * self.plan.tiles + tile) * self.count, self.count)

    def fetch(self, slot: Expr, tile: Expr, step: Expr) -> None:
        builder, n, k, weights, to = self.builder, self.problem.n, self.problem.k, self.value, self._place(slot, tile)
        if self.packed is not None:
            shape = [ceil_div(n.extent, COLUMNS), self.problem.steps, WARP]
            self._load_once(to, self.packed.buffer[flatten([self._number(tile), step, self.lane], shape) * self.vector])
            return
        column, first = self._column(tile), self._first(step)
        is_whole = (
            isinstance(weights, Load) and not loads(weights.index) and vector_width(weights, TRUE, [k]) == self.vector
        )
        is_ragged = k.extent % (QUAD * self.vector) > 0
        with builder.either((first < k.extent if is_ragged else TRUE) if is_whole else FALSE) as sides:
            for at_once in sides:
                if at_once:
                    self._load_once(to, cast(Load, substitute(weights, {n: column, k: first})))
                    continue
                run = builder.allocate("gathered", weights.dtype, self.vector)
                with builder.loop("lane", self.vector, Loop.UNROLL) as lane:
                    element = substitute(weights, {n: column, k: first + lane})
                    builder.store(run, lane, 0 if is_whole else arith.select(first + lane < k.extent, element, 0))
                builder.intrinsic(intrinsics.COPY, [to, Region(run, ZERO, self.vector)])

    def floats(self, slot: Expr, step: Expr, piece: Expr) -> Region:
        return Region(self.held, self._place(slot, ZERO).offset, self.plan.tiles * self.count)

    pairs = floats


class Coded(Weights):
    """Codes, which stay as they lie in `source` until they are multiplied. Past the end of k the last are repeated.

    No code is converted. It is written into the fraction of a float in which its lowest bit stands for 1, and that
    float's leading power of two is subtracted along with the zero point. All of this is exact.
    """

    def __init__(
        self, builder: Builder, target: Target, plan: Plan, first_tile: Expr, lane: Expr, coding: Coding, source: Load
    ) -> None:
        super().__init__(builder, target, plan, first_tile, lane)
        self.coding, self.source, self.bits = coding, source, source.dtype.bits
        self.bias = -source.dtype.limits[0]  # what flipping its sign bit adds to a signed code
        self.held = builder.allocate("codes", WORD, plan.depth * plan.tiles * WORDS)
        self.parameters = {
            load: builder.allocate("parameters", WORD if _is_in_words(load) else load.dtype, size * plan.tiles)
            for load, count in coding.parameters.items()
            for size in [max(count * plan.depth, 1)]
        }

    def _at(self, value: Expr, tile: Expr, k: Expr, length: int = 1) -> Expr:
        """`k` is a multiple of `length`."""
        problem = self.problem
        if problem.k.extent % (QUAD * self.vector):
            k = arith.minimum(k // length, (problem.k.extent - 1) // length) * length
        return substitute(value, {problem.n: self._column(tile), problem.k: k})

    def _parameter(self, load: Load, slot: Expr, tile: Expr, step: Expr, lane: Expr) -> tuple[Expr, Load]:
        """The register that holds it for one of the thread's codes, and where that is loaded from."""
        count = self.coding.parameters[load]
        length = self.vector // max(count, 1)
        source = cast(Load, self._at(load, tile, self._first(step) + lane // length * length, length))
        return (slot * self.plan.tiles + tile) * count + lane // length if count else tile, source

    def _fetch_parameter(self, load: Load, slot: Expr, tile: Expr, step: Expr, lane: Expr) -> None:
        place, source = self._parameter(load, slot, tile, step, lane)
        to, count = Region(self.parameters[load], place, 1), 32 // load.dtype.bits
        if _is_in_words(load):
            self._load_words(to, source.buffer[source.index // count * count])
        else:
            fetch(self.builder, self.target, to, lambda _: source)

    def _load_words(self, to: Region, first: Load) -> None:
        if to.count == WORDS and intrinsics.LOAD_ONCE.runs_on(self.target):
            self._load_once(to, first)
            return
        signature = words.FETCH_WORDS if words.FETCH_WORDS.runs_on(self.target) else words.LOAD_WORDS
        self.builder.intrinsic(signature, [to, Region(first.buffer, first.index, to.count * 32 // first.dtype.bits)])

    def start(self) -> None:
        with self.builder.loop("tile", self.plan.tiles, Loop.UNROLL) as tile:
            for load in (load for load, count in self.coding.parameters.items() if not count):
                self._fetch_parameter(load, ZERO, tile, ZERO, ZERO)

    def fetch(self, slot: Expr, tile: Expr, step: Expr) -> None:
        builder, first, piece = self.builder, self._first(step), self.problem.piece
        length, start = run_length(self.source, self.problem.k), (slot * self.plan.tiles + tile) * WORDS
        for offset in range(0, self.vector, max(length, piece)):
            if length >= piece:
                run = cast(Load, self._at(self.source, tile, first + offset, length))
                self._load_words(Region(self.held, start + offset // piece, length // piece), run)
            else:
                codes = [arith.cast(self._at(self.source, tile, first + offset + n), WORD) for n in range(piece)]
                fields = [(code & (1 << self.bits) - 1) * (1 << n * self.bits) for n, code in enumerate(codes)]
                builder.store(self.held, start + offset // piece, reduce(or_, fields))
        for load, count in self.coding.parameters.items():
            for number in range(count):
                self._fetch_parameter(load, slot, tile, step, as_index(number * self.vector // count))

    def _known(self, value: Expr, slot: Expr, tile: Expr, step: Expr, lane: Expr, given: dict[Expr, Expr]) -> Expr:
        """`value` for one of the thread's codes, from its registers."""
        for load, held in self.parameters.items():
            place, source = self._parameter(load, slot, tile, step, lane)
            given = {
                **given,
                load: _field(held[place], source.index, load.dtype) if _is_in_words(load) else held[place],
            }
        return self._at(rewrite.replace(value, given), tile, self._first(step) + lane)

    def _planted(self, word: Expr, shift: Expr, dtype: DType) -> Expr:
        """Floats of `dtype`, each with the code that starts at bit `shift` of its own bits in `word`."""
        planted, copies = self.builder.allocate("planted", WORD, 1), _copies(dtype)
        mask, flipped = (_shifted(arith.const(n * copies, WORD), shift) for n in ((1 << self.bits) - 1, self.bias))
        args = [word, mask, _leading(shift, dtype) * copies | flipped]
        if words.MASK_AND_FLIP.runs_on(self.target):
            self.builder.intrinsic(words.MASK_AND_FLIP, [Region(planted, ZERO, 1)], args)
        else:
            self.builder.store(planted, 0, (args[0] & args[1]) ^ args[2])
        return planted[0]

    def _value(self, slot: Expr, tile: Expr, step: Expr, piece: Expr, lane: Expr) -> Expr:
        coding, word = self.coding, self.held[(slot * self.plan.tiles + tile) * WORDS + piece]
        known = partial(self._known, slot=slot, tile=tile, step=step, lane=piece * self.problem.piece + lane)
        given: dict[Expr, Expr] = {coding.code: _field(word, lane, coding.code.dtype)}
        if coding.steps is not None:
            half, shift = lane * self.bits // 16, lane * self.bits % 16
            planted = arith.bitcast(self._planted(_shifted(word, half * 16, "shr"), shift, FLOAT32), FLOAT32)
            zero = arith.cast(known(coding.zero, given={}), FLOAT32)
            given[coding.steps] = planted - (zero + (arith.bitcast(_leading(shift, FLOAT32), FLOAT32) + self.bias))
        return known(coding.value, given=given)

    def floats(self, slot: Expr, step: Expr, piece: Expr) -> Region:
        builder, tiles, count = self.builder, self.plan.tiles, self.problem.piece
        made = builder.allocate("decoded", self.coding.value.dtype, tiles * count)
        with builder.loop("tile", tiles, Loop.UNROLL) as tile, builder.loop("lane", count, Loop.UNROLL) as lane:
            which = self.problem.pairing(lane) if self.on_cores else lane
            builder.store(made, tile * count + lane, self._value(slot, tile, step, piece, which))
        return Region(made, ZERO, made.size)

    def pairs(self, slot: Expr, step: Expr, piece: Expr) -> Region:
        builder, tiles, count = self.builder, self.plan.tiles, self.problem.piece // 2
        made = builder.allocate("decoded", WORD, tiles * count)
        singly = self.floats(slot, step, piece).buffer if self.coding.scale is None else None
        with builder.loop("tile", tiles, Loop.UNROLL) as tile:
            to = Region(made, tile * count, count)
            if singly is None:
                self._decode_pairs(to, slot, tile, step, piece)
            else:
                builder.intrinsic(intrinsics.COPY, [to, Region(singly, tile * 2 * count, 2 * count)])
        return Region(made, ZERO, made.size)

    def _decode_pairs(self, made: Region, slot: Expr, tile: Expr, step: Expr, piece: Expr) -> None:
        builder, dtype = self.builder, self.coding.value.dtype
        assert self.coding.scale is not None
        word, copies = self.held[(slot * self.plan.tiles + tile) * WORDS + piece], _copies(dtype)
        known = partial(self._known, slot=slot, tile=tile, step=step, lane=piece * self.problem.piece, given={})
        zero, scale = arith.cast(known(self.coding.zero), WORD) + self.bias, known(self.coding.scale)
        reach = dtype.fraction_bits // self.bits * self.bits  # of the codes that fit in a fraction as they lie
        one, nothing = (arith.const(dtype.bit_pattern(value), WORD) for value in (1.0, -0.0))
        for number in range(made.count):
            to, start = Region(made.buffer, made.offset + number, 1), number * self.bits
            moved, shift = as_index(start - start % reach), as_index(start % reach)
            offset = _shifted(zero, shift) + (_leading(shift, dtype) + nothing)
            planted = self._planted(_shifted(word, moved, "shr"), shift, dtype)
            builder.intrinsic(words.fma_pairs(dtype), [to], [planted, one * copies, offset * copies])
            if not (isinstance(scale, Const) and scale.value == 1):
                factor = arith.cast(arith.bitcast(scale, DType.UINT16), WORD)
                builder.intrinsic(
                    words.fma_pairs(dtype), [to], [to.buffer[to.offset], factor * copies, nothing * copies]
                )


def _is_in_words(load: Load) -> bool:
    """A small integer is fetched with its neighbours, and picked out later, so that no load is waited for early."""
    return load.dtype.is_integer and load.dtype.bits < 32 and load.buffer.size * load.dtype.bits % 32 == 0


def _shifted(word: Expr, count: Expr, op: str = "shl") -> Expr:
    return word if count is ZERO else arith.apply(op, word, arith.cast(count, WORD))


def _field(word: Expr, index: Expr, dtype: DType) -> Expr:
    """The element with this index, from the aligned word that holds it."""
    return arith.cast(_shifted(word, index % (32 // dtype.bits) * dtype.bits, "shr"), dtype)


def _copies(dtype: DType) -> int:
    """The factor that repeats a float's bits all over a word."""
    return (2**32 - 1) // (2**dtype.bits - 1)


def _leading(shift: Expr, dtype: DType) -> Expr:
    """The bits of the power of two in whose fraction bit `shift` stands for 1."""
    return arith.cast(dtype.bit_pattern(2.0**dtype.fraction_bits) - shift * (1 << dtype.fraction_bits), WORD)
