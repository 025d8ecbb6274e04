"""Fetches quantised weights as they are stored, and decodes them once the products have hidden the wait."""

from collections.abc import Callable

from compiler.ir import arith, words
from compiler.ir.buffer import Buffer
from compiler.ir.dtype import DType
from compiler.ir.expr import ZERO, Expr, Load, Var
from compiler.ir.index import alignment, stride
from compiler.ir.loop import Loop, Region
from compiler.ir.rewrite import loads, replace, substitute
from compiler.schedule.contraction import is_enlarged
from compiler.schedule.gpu.access import always_safe
from compiler.schedule.gpu.contract.loaders import Loader
from compiler.schedule.gpu.contract.matrix import Matrix
from compiler.schedule.gpu.contract.tiling import Feed

_NIBBLES = 8  # in a word


def loader_for(matrix: Matrix, feed: Feed) -> type[Loader]:
    is_whole = feed.width <= matrix.vector and all(map(always_safe, loads(matrix.stored)))
    return _Decoder if is_enlarged(matrix.stored) and not matrix.plain and is_whole else Loader


class _Decoder(Loader):
    """Each `start` must be followed by its `finish`, before any other."""

    def start(self, step: Expr, slot: Expr, reach: int) -> None:
        builder, item, lane = self.builder, Var("chunk", self.items, uid=2), Var("within", self.feed.width, uid=2)
        value, inside = self._element(step, item, lane, reach)[0], self._element(step, item, ZERO, reach)[1]
        inside &= self._chunk(item) < self.chunks
        ways = {load: self._way(load, item, lane) for load in loads(value)}
        with (
            builder.loop("item", self.items, Loop.UNROLL) as number,
            builder.when(substitute(inside, {item: number})),
        ):
            for fetch, _ in ways.values():
                fetch(number)
        decoded = arith.select(inside, replace(value, {load: held for load, (_, held) in ways.items()}), 0)
        self._decoded: Callable[[Expr, Expr], Expr] = lambda number, at: substitute(decoded, {item: number, lane: at})

    def _way(self, load: Load, item: Var, lane: Var) -> tuple[Callable[[Expr], None], Expr]:
        """What fetches an item's share of one load, and the load's value from the registers that then hold it."""
        builder, first = self.builder, substitute(load.index, {lane: ZERO})
        count = lane.extent if lane in load.vars else 1
        at = item * count + (lane if count > 1 else 0)
        is_word = count == _NIBBLES and stride(load.index, lane) == 1 and alignment(first, _NIBBLES) == _NIBBLES
        if load.dtype.is_nibble and load.buffer.size % _NIBBLES == 0 and (is_word or count == 1):
            held = builder.allocate("codes", DType.UINT32, self.items)
            shift = arith.cast(load.index % _NIBBLES * 4, DType.UINT32)
            code = arith.cast(arith.apply("shr", held[item], shift), load.dtype)
            return lambda number: self._fetch_word(held, number, load.buffer, substitute(first, {item: number})), code
        held = builder.allocate("stored", load.dtype, self.items * count)

        def fetch(number: Expr) -> None:
            with builder.loop("lane", count, Loop.VECTOR) as within:
                builder.store(held, number * count + within, substitute(load, {item: number, lane: within}))

        return fetch, held[at]

    def _fetch_word(self, held: Buffer, number: Expr, source: Buffer, index: Expr) -> None:
        regions = [Region(held, number, 1), Region(source, index // _NIBBLES * _NIBBLES, _NIBBLES)]
        self.builder.intrinsic(words.LOAD_WORDS, regions)

    def finish(self, slot: Expr) -> None:
        builder, width = self.builder, self.feed.width
        with builder.loop("item", self.items, Loop.UNROLL) as item, builder.loop("lane", width, Loop.UNROLL) as lane:
            builder.store(self.held, item * width + lane, self._decoded(item, lane))
        super().finish(slot)
